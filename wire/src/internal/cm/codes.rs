//! The numbers that CM messages carry.

use std::fmt;

/// What one side calls a connection. Zero stands for one that is not yet known.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct CommId(pub u32);

impl fmt::Display for CommId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#010x}", self.0)
    }
}

impl fmt::Debug for CommId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "CommId({self})")
    }
}

crate::number_value!(CommId: |n| CommId(n as u32), |id| id.0.into(););

crate::codes! {
    /// The kind of queue pair that a request wants connected.
    pub struct Transport(u8) {
        RC = 0, "RC";
        UC = 1, "UC";
    }

    /// The message that a REJ or an MRA is about.
    pub struct Subject(u8) {
        REQUEST = 0, "REQ";
        REPLY = 1, "REP";
        OTHER = 2, "no message";
    }

    /// How the look-up of a datagram service went.
    pub struct SidrStatus(u8) {
        OK = 0, "success";
        UNSUPPORTED = 1, "no such service";
        REJECTED = 2, "rejected";
        NO_QP = 3, "no QP available";
        REDIRECT = 4, "redirected";
        UNSUPPORTED_VERSION = 5, "unsupported class version";
    }
}
