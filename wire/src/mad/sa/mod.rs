//! Subnet administration (SA): the records that describe a subnet, and queries for them.

mod query;
mod records;
mod topology;

pub use query::Query;
pub use records::{JoinState, McMemberRecord, PathRecord, Selector, ServiceRecord};
#[doc(hidden)]
pub use topology::{
    GuidInfoRecord, InformInfoRecord, LinearForwardingRecord, MulticastForwardingRecord,
    PKeyTableRecord, SmInfoRecord, SwitchInfoRecord,
};
pub use topology::{LinkRecord, NodeRecord, PortInfoRecord};
