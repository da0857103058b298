//! SCSI's own formats, which know nothing of SRP.
//!
//! [`Sense::parse`] and [`Inquiry::parse`] also serve those who send
//! [raw commands](crate::Request::raw). Neither panics.

pub(crate) mod alua;
pub(crate) mod block;
pub(crate) mod cdb;
pub(crate) mod copy;
pub(crate) mod inquiry;
mod lun;
pub(crate) mod opcodes;
pub(crate) mod persistent;
pub(crate) mod provisioning;
mod sense;
pub(crate) mod served;

use std::fmt;

pub(crate) use block::BlockLimits;
pub(crate) use ferrib_wire::internal::padded;
pub use inquiry::{Identifier, Inquiry};
pub use lun::Lun;
pub use sense::{Sense, SenseKey};

/// How a command ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Status(pub u8);

impl Status {
    /// Success.
    pub const GOOD: Self = Self(0x00);
    /// Failure, explained by [`Sense`].
    pub const CHECK_CONDITION: Self = Self(0x02);
    /// Success of a PRE-FETCH.
    pub const CONDITION_MET: Self = Self(0x04);
    /// Not started; try later.
    pub const BUSY: Self = Self(0x08);
    /// Another initiator holds a reservation.
    pub const RESERVATION_CONFLICT: Self = Self(0x18);
    /// Not started, for lack of room.
    pub const TASK_SET_FULL: Self = Self(0x28);
    /// Ended by another initiator's task management.
    pub const TASK_ABORTED: Self = Self(0x40);
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = match *self {
            Self::GOOD => "GOOD",
            Self::CHECK_CONDITION => "CHECK CONDITION",
            Self::CONDITION_MET => "CONDITION MET",
            Self::BUSY => "BUSY",
            Self::RESERVATION_CONFLICT => "RESERVATION CONFLICT",
            Self::TASK_SET_FULL => "TASK SET FULL",
            Self::TASK_ABORTED => "TASK ABORTED",
            _ => "unknown status",
        };
        write!(f, "{name} ({:#04x})", self.0)
    }
}

/// At most the first `len` bytes.
pub(crate) fn clip(bytes: &[u8], len: usize) -> &[u8] {
    bytes.get(..len).unwrap_or(bytes)
}

/// Declares structures that are laid out exactly as they travel.
macro_rules! wire_structs {
    ($($item:item)*) => {$(
        #[derive(
            Clone, Copy, Debug, Default, PartialEq, Eq,
            zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable,
            zerocopy::KnownLayout, zerocopy::Unaligned,
        )]
        #[repr(C)]
        $item
    )*};
}
pub(crate) use wire_structs;
