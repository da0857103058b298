//! The layout of each message.

use super::{CommId, SidrStatus, Subject, Transport};
use crate::cm::RejectReason;
use crate::mad::{Rate, Timeout};
use crate::{Gid, Guid, Lid, Mtu, PKey, Psn, QKey, Qpn, ServiceId};

crate::record! {
    /// A path, as a [`Request`] describes it.
    pub struct Path(44) {
        /// The requester's LID, or the permissive one if the path is routed.
        local_lid: Lid = 16;
        /// The listener's LID, likewise.
        remote_lid: Lid = 16;
        /// The requester's GID.
        local_gid: Gid = 128;
        /// The listener's GID.
        remote_gid: Gid = 128;
        /// The flow label of a GRH.
        flow_label: u32 = 20;
        reserved = 6;
        /// The speed of the slowest link.
        rate: Rate = 6;
        /// The traffic class of a GRH.
        traffic_class: u8 = 8;
        /// The hop limit of a GRH.
        hop_limit: u8 = 8;
        /// The service level.
        sl: u8 = 4;
        /// Whether both ends are in one subnet.
        subnet_local: bool = 1;
        reserved = 3;
        /// How long the listener's QP should wait for an acknowledgement.
        ack_timeout: Timeout = 5;
        reserved = 3;
    }

    /// REQ: asks for a connection.
    pub struct Request(232) = 0x0010 {
        /// The sender's ID for the connection.
        local_id: CommId = 32;
        reserved = 32;
        /// Which listener is wanted.
        service_id: ServiceId = 64;
        /// The sender's node GUID.
        ca_guid: Guid = 64;
        reserved = 64;
        /// The sender's QP.
        qpn: Qpn = 24;
        /// How many reads and atomics the sender can serve at once.
        responder_resources: u8 = 8;
        reserved = 24;
        /// How many it may have outstanding.
        initiator_depth: u8 = 8;
        reserved = 24;
        /// How long the sender waits for the receiver's CM.
        remote_response_timeout: Timeout = 5;
        /// The kind of QP.
        transport: Transport = 2;
        /// Whether the sender gives end-to-end credits.
        flow_control: bool = 1;
        /// The first PSN that the sender expects to *receive*.
        starting_psn: Psn = 24;
        /// How long the receiver should wait for the sender's CM.
        local_response_timeout: Timeout = 5;
        /// How often either QP resends after a timeout or a sequence error.
        retry_count: u8 = 3;
        /// The partition.
        pkey: PKey = 16;
        /// The path MTU.
        mtu: Option<Mtu> = 4;
        reserved = 1;
        /// How often the receiver's QP resends after an RNR NAK.
        rnr_retry_count: u8 = 3;
        /// How often either CM resends a message.
        max_cm_retries: u8 = 4;
        /// Whether the sender's QP takes its receives from a shared queue.
        srq: bool = 1;
        reserved = 3;
        /// The path to use.
        primary: Path = 352;
        /// The path to fail over to, or zeros.
        alternate: Path = 352;
        /// For the application.
        private_data: [u8; 92] = 736;
    }

    /// MRA: a message has arrived, and its answer will take time.
    pub struct Receipt(232) = 0x0011 {
        /// The sender's ID for the connection.
        local_id: CommId = 32;
        /// The receiver's ID for it.
        remote_id: CommId = 32;
        /// The message that arrived.
        subject: Subject = 2;
        reserved = 6;
        /// How long the answer may take.
        service_timeout: Timeout = 5;
        reserved = 3;
        /// For the application.
        private_data: [u8; 222] = 1776;
    }

    /// REJ: refuses or abandons a connection.
    pub struct Reject(232) = 0x0012 {
        /// The sender's ID for the connection.
        local_id: CommId = 32;
        /// The receiver's ID for it.
        remote_id: CommId = 32;
        /// The message that is refused.
        subject: Subject = 2;
        reserved = 6;
        /// How many bytes of `info` count.
        info_length: u8 = 7;
        reserved = 1;
        /// Why.
        reason: RejectReason = 16;
        /// Details that depend on the reason. For a timeout, the sender's node GUID.
        info: [u8; 72] = 576;
        /// For the application.
        private_data: [u8; 148] = 1184;
    }

    /// REP: accepts a request.
    pub struct Reply(232) = 0x0013 {
        /// The sender's ID for the connection.
        local_id: CommId = 32;
        /// The receiver's ID for it.
        remote_id: CommId = 32;
        reserved = 32;
        /// The sender's QP.
        qpn: Qpn = 24;
        reserved = 40;
        /// The first PSN that the sender expects to *receive*.
        starting_psn: Psn = 24;
        reserved = 8;
        /// How many reads and atomics the sender can serve at once.
        responder_resources: u8 = 8;
        /// How many it may have outstanding.
        initiator_depth: u8 = 8;
        /// How long the sender's adapter may take to acknowledge a packet.
        target_ack_delay: Timeout = 5;
        /// Zero if the alternate path, if any, is accepted.
        failover: u8 = 2;
        /// Whether the sender gives end-to-end credits.
        flow_control: bool = 1;
        /// How often the receiver's QP resends after an RNR NAK.
        rnr_retry_count: u8 = 3;
        /// Whether the sender's QP takes its receives from a shared queue.
        srq: bool = 1;
        reserved = 4;
        /// The sender's node GUID.
        ca_guid: Guid = 64;
        /// For the application.
        private_data: [u8; 196] = 1568;
    }

    /// RTU: confirms a reply.
    pub struct ReadyToUse(232) = 0x0014 {
        /// The sender's ID for the connection.
        local_id: CommId = 32;
        /// The receiver's ID for it.
        remote_id: CommId = 32;
        /// For the application.
        private_data: [u8; 224] = 1792;
    }

    /// DREQ: ends a connection.
    pub struct DisconnectRequest(232) = 0x0015 {
        /// The sender's ID for the connection.
        local_id: CommId = 32;
        /// The receiver's ID for it.
        remote_id: CommId = 32;
        /// The receiver's QP.
        remote_qpn: Qpn = 24;
        reserved = 8;
        /// For the application.
        private_data: [u8; 220] = 1760;
    }

    /// DREP: confirms the end.
    pub struct DisconnectReply(232) = 0x0016 {
        /// The sender's ID for the connection.
        local_id: CommId = 32;
        /// The receiver's ID for it.
        remote_id: CommId = 32;
        /// For the application.
        private_data: [u8; 224] = 1792;
    }

    /// SIDR_REQ: asks which datagram QP offers a service.
    pub struct SidrRequest(232) = 0x0017 {
        /// Pairs the reply with this request.
        request_id: CommId = 32;
        /// The partition.
        pkey: PKey = 16;
        reserved = 16;
        /// The service.
        service_id: ServiceId = 64;
        /// For the application.
        private_data: [u8; 216] = 1728;
    }

    /// SIDR_REP: names that QP.
    pub struct SidrReply(232) = 0x0018 {
        /// The request's ID.
        request_id: CommId = 32;
        /// Whether there is such a QP.
        status: SidrStatus = 8;
        reserved = 24;
        /// The QP.
        qpn: Qpn = 24;
        reserved = 8;
        /// The service.
        service_id: ServiceId = 64;
        /// The QP's key.
        qkey: QKey = 32;
        reserved = 576;
        /// For the application.
        private_data: [u8; 136] = 1088;
    }
}
