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

    /// Why a connection was refused.
    pub struct RejectReason(u16) {
        NO_QP = 1, "no QP available";
        NO_EEC = 2, "no EE context available";
        NO_RESOURCES = 3, "no resources available";
        TIMEOUT = 4, "timeout";
        UNSUPPORTED = 5, "unsupported request";
        INVALID_COMM_ID = 6, "invalid communication ID";
        INVALID_COMM_INSTANCE = 7, "invalid communication instance";
        INVALID_SERVICE_ID = 8, "invalid service ID";
        INVALID_TRANSPORT = 9, "invalid transport type";
        STALE_CONNECTION = 10, "stale connection";
        NO_RDC = 11, "RDC does not exist";
        INVALID_GID = 12, "invalid GID";
        INVALID_LID = 13, "invalid LID";
        INVALID_SL = 14, "invalid SL";
        INVALID_TRAFFIC_CLASS = 15, "invalid traffic class";
        INVALID_HOP_LIMIT = 16, "invalid hop limit";
        INVALID_PACKET_RATE = 17, "invalid packet rate";
        INVALID_ALTERNATE_GID = 18, "invalid alternate GID";
        INVALID_ALTERNATE_LID = 19, "invalid alternate LID";
        INVALID_ALTERNATE_SL = 20, "invalid alternate SL";
        INVALID_ALTERNATE_TRAFFIC_CLASS = 21, "invalid alternate traffic class";
        INVALID_ALTERNATE_HOP_LIMIT = 22, "invalid alternate hop limit";
        INVALID_ALTERNATE_PACKET_RATE = 23, "invalid alternate packet rate";
        CM_REDIRECT = 24, "port and CM redirection";
        PORT_REDIRECT = 25, "port redirection";
        INVALID_MTU = 26, "invalid path MTU";
        INSUFFICIENT_RESPONDER_RESOURCES = 27, "insufficient responder resources";
        CONSUMER = 28, "consumer reject";
        INVALID_RNR_RETRY = 29, "invalid RNR retry count";
        DUPLICATE_COMM_ID = 30, "duplicate communication ID";
        INVALID_CLASS_VERSION = 31, "unsupported class version";
        INVALID_FLOW_LABEL = 32, "invalid flow label";
        INVALID_ALTERNATE_FLOW_LABEL = 33, "invalid alternate flow label";
        UNSUPPORTED_VENDOR_OPTION = 35, "unsupported vendor option";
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
