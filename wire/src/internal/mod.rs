//! What only ferrib's other crates use. Any of it may change in any release.
//!
//! These are the formats that a program never meets, because ferrib speaks them on its behalf: CM
//! messages, RMPP, directed routes, and the attributes that only a subnet manager and its agents
//! exchange.

pub mod cm;
mod directed_route;
mod ip_groups;
mod notice;
mod perf;
pub mod rmpp;
pub mod vendor;

pub use directed_route::{DirectedRoute, Hop};
pub use ip_groups::group_gid;
pub use notice::{capabilities_notice, gid_notice, link_state_notice};
// For the expansion of `record!`.
pub use pastey::paste;
pub use perf::{PERF_EXTENDED, PERF_EXTENDED_NO_IETF, PERF_TRANSMIT_WAIT};

pub use crate::mad::common::InformInfo;
pub use crate::mad::header::data_offset;
pub use crate::mad::sa::query::ComponentMask;
pub use crate::mad::sa::topology::{
    GuidInfoRecord, InformInfoRecord, LinearForwardingRecord, MulticastForwardingRecord,
    PKeyTableRecord, SmInfoRecord, SwitchInfoRecord,
};
pub use crate::mad::smp::node::{
    LinearForwardingTable, MulticastForwardingTable, SmInfo, SwitchInfo,
};
pub use crate::mad::smp::port::{GuidInfo, PKeyTable, SlToVlTable, VlArbitrationTable};
pub use crate::record::{FieldInfo, Span, debug_fields, parse_record, show};
pub use crate::text::{colon_hex, escape};

/// The structure at the start of `bytes`. What they lack of it is zero.
#[inline]
pub fn padded<T: zerocopy::FromBytes + zerocopy::IntoBytes>(bytes: &[u8]) -> T {
    let mut value = T::new_zeroed();
    let len = bytes.len().min(size_of::<T>());
    value.as_mut_bytes()[..len].copy_from_slice(&bytes[..len]);
    value
}
