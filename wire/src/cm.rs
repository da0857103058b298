//! What programs see of the communication manager's (CM's) messages.

crate::codes! {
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
}
