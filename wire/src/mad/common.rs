//! Attributes that every class has.

use super::Timeout;
use super::smp::Capabilities;
use crate::{Gid, Lid, PKey, QKey, Qpn};

crate::codes! {
    /// The number of a generic notice.
    pub struct Trap(u16) {
        GID_IN_SERVICE = 64, "GID in service";
        GID_OUT_OF_SERVICE = 65, "GID out of service";
        GROUP_CREATED = 66, "multicast group created";
        GROUP_DELETED = 67, "multicast group deleted";
        LINK_STATE_CHANGED = 128, "link state changed";
        LOCAL_CHANGES = 144, "local changes";
        ANY = 0xFFFF, "any trap";
    }
}

crate::record! {
    /// What an agent supports, and where it redirects requests and sends traps.
    pub struct ClassPortInfo(72) = 0x0001 {
        /// The MAD format version.
        base_version: u8 = 8;
        /// The class version.
        class_version: u8 = 8;
        /// Capability bits; the high byte belongs to the class.
        capabilities: u16 = 16;
        /// More capability bits.
        capabilities2: u32 = 27;
        /// How long the agent may take to answer.
        response_time: Timeout = 5;
        /// The GID to ask instead.
        redirect_gid: Gid = 128;
        /// The traffic class to ask with.
        redirect_traffic_class: u8 = 8;
        /// The service level to ask with.
        redirect_sl: u8 = 4;
        /// The flow label to ask with.
        redirect_flow_label: u32 = 20;
        /// The LID to ask instead.
        redirect_lid: Lid = 16;
        /// The partition to ask in.
        redirect_pkey: PKey = 16;
        reserved = 8;
        /// The queue pair to ask instead.
        redirect_qpn: Qpn = 24;
        /// Its Q_Key.
        redirect_qkey: QKey = 32;
        /// The GID that traps go to.
        trap_gid: Gid = 128;
        /// The traffic class of traps.
        trap_traffic_class: u8 = 8;
        /// The service level of traps.
        trap_sl: u8 = 4;
        /// The flow label of traps.
        trap_flow_label: u32 = 20;
        /// The LID that traps go to.
        trap_lid: Lid = 16;
        /// The partition of traps.
        trap_pkey: PKey = 16;
        /// The hop limit of traps.
        trap_hop_limit: u8 = 8;
        /// The queue pair that traps go to.
        trap_qpn: Qpn = 24;
        /// Its Q_Key.
        trap_qkey: QKey = 32;
    }

    /// An event, as a trap or a report carries it. An SMP has no room for the issuer's GID.
    pub struct Notice(80) = 0x0002 {
        /// Whether the specification defines it, rather than a vendor.
        generic: bool = 1;
        /// 0 fatal, 1 urgent, 2 security, 3 subnet management, 4 information.
        severity: u8 = 7;
        /// 1 adapter, 2 switch, 3 router, 4 class manager; or the vendor's ID.
        producer: u32 = 24;
        /// What happened; or the vendor's device ID.
        trap: Trap = 16;
        /// Who noticed it.
        issuer_lid: Lid = 16;
        /// Alternates in a queue of notices.
        toggle: bool = 1;
        /// How many notices are queued.
        count: u16 = 15;
        /// Laid out as the trap number says.
        details: [u8; 54] = 432;
        /// Who noticed it.
        issuer_gid: Gid = 128;
    }

    /// A subscription to notices.
    pub struct InformInfo(36) = 0x0003 {
        /// The port or group of interest, or zero to go by the LID range.
        gid: Gid = 128;
        /// The first LID of interest; 0xFFFF means all.
        first_lid: Lid = 16;
        /// The last LID of interest; zero means only the first.
        last_lid: Lid = 16;
        reserved = 16;
        /// 1 for generic notices, 0 for a vendor's.
        generic: u8 = 8;
        /// 1 subscribes, 0 cancels.
        subscribe: u8 = 8;
        /// The severity of interest; 0xFFFF means all.
        severity: u16 = 16;
        /// The trap of interest.
        trap: Trap = 16;
        /// When cancelling, the queue pair that subscribed.
        qpn: Qpn = 24;
        reserved = 3;
        /// How long the subscriber may take to answer a report.
        response_time: Timeout = 5;
        reserved = 8;
        /// The producer of interest; 0xFFFFFF means all.
        producer: u32 = 24;
    }
}

const _: () = {
    crate::fields!(Notice {
        reserved = 128;
        /// In traps 64 to 67: the port or group that came or went.
        gid: Gid = 128;
    });
};

const _: () = {
    crate::fields!(Notice {
        reserved = 80;
        /// In trap 128: the switch.
        switch_lid: Lid = 16;
        /// In trap 144: the port that changed.
        port_lid: Lid = 16;
        reserved = 16;
        /// In trap 144: its new capabilities.
        capabilities: Capabilities = 32;
    });
};
