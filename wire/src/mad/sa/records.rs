//! The records that applications use: paths, multicast groups and services.

use crate::mad::{Rate, Text, Timeout};
use crate::{Gid, Lid, Mtu, PKey, QKey, ServiceId};

crate::codes! {
    /// How a query's MTU, rate or lifetime is compared.
    pub struct Selector(u8) {
        GREATER = 0, "greater than";
        LESS = 1, "less than";
        EXACTLY = 2, "exactly";
        BEST = 3, "best available";
    }
}

crate::flags! {
    /// The ways in which a port belongs to a multicast group.
    pub struct JoinState: u8 {
        /// Sends, receives, and keeps the group alive.
        const FULL = 1;
        /// Sends and receives.
        const NON_MEMBER = 2;
        /// Only sends.
        const SEND_ONLY = 4;
        /// Only sends, and keeps the group alive.
        const SEND_ONLY_FULL = 8;
    }
}

crate::number_value!(JoinState: |n| JoinState::from_bits_retain(n as u8), |v| v.bits().into(););

crate::record! {
    /// How to get from one port to another.
    pub struct PathRecord(64) = 0x0035 {
        /// The service that the path is for.
        service_id: ServiceId = 64 / 2;
        /// Where it ends.
        dgid: Gid = 128;
        /// Where it starts.
        sgid: Gid = 128;
        /// The LID to send to.
        dlid: Lid = 16;
        /// The LID to send from.
        slid: Lid = 16;
        /// Whether it is for raw packets.
        raw_traffic: bool = 1;
        reserved = 3;
        /// The flow label of a GRH.
        flow_label: u32 = 20;
        /// The hop limit of a GRH. Unless it is zero, the path uses one.
        hop_limit: u8 = 8;
        /// The traffic class of a GRH.
        traffic_class: u8 = 8;
        /// Whether it works in both directions.
        reversible: bool = 1;
        /// In a query, the most paths wanted for each pair of ports.
        path_count: u8 = 7;
        /// The partition.
        pkey: PKey = 16;
        /// The class of service asked for.
        qos_class: u16 = 12;
        /// The service level.
        sl: u8 = 4;
        /// How the MTU is compared.
        mtu_selector: Selector = 2;
        /// The largest payload.
        mtu: Option<Mtu> = 6;
        /// How the rate is compared.
        rate_selector: Selector = 2;
        /// The speed of the slowest link.
        rate: Rate = 6;
        /// How the lifetime is compared.
        packet_life_selector: Selector = 2;
        /// How long a packet may take.
        packet_life: Timeout = 6;
        /// Zero is the best.
        preference: u8 = 8;
        reserved = 48;
    }

    /// A multicast group, and one port's part in it.
    pub struct McMemberRecord(52) = 0x0038 {
        /// The group. Zero asks the SA to choose one.
        mgid: Gid = 128;
        /// The member.
        port_gid: Gid = 128;
        /// The group's Q_Key.
        qkey: QKey = 32;
        /// The LID to send to.
        mlid: Lid = 16;
        /// How the MTU is compared.
        mtu_selector: Selector = 2;
        /// The largest payload.
        mtu: Option<Mtu> = 6;
        /// The traffic class of the GRH.
        traffic_class: u8 = 8;
        /// The partition.
        pkey: PKey = 16;
        /// How the rate is compared.
        rate_selector: Selector = 2;
        /// The speed that every member manages.
        rate: Rate = 6;
        /// How the lifetime is compared.
        packet_life_selector: Selector = 2;
        /// How long a packet may take.
        packet_life: Timeout = 6;
        /// The service level.
        sl: u8 = 4;
        /// The flow label of the GRH.
        flow_label: u32 = 20;
        /// The hop limit of the GRH.
        hop_limit: u8 = 8;
        /// How far the group reaches; 2 is this subnet.
        scope: u8 = 4;
        /// How the port belongs.
        join_state: JoinState = 4;
        /// Whether another port joined for it.
        proxy_join: bool = 1;
        reserved = 23;
    }

    /// A service that a port offers. Its ID, GID and P_Key identify it.
    pub struct ServiceRecord(176) = 0x0031 {
        /// The service.
        id: ServiceId = 64;
        /// The port that offers it.
        gid: Gid = 128;
        /// The partition that may see it.
        pkey: PKey = 16;
        reserved = 16;
        /// Seconds until it lapses, or [`Self::FOR_EVER`].
        lease: u32 = 32;
        /// Proves the right to the name.
        key: [u8; 16] = 128;
        /// The name.
        name: Text<64> = 512;
        /// Data that the service defines.
        data8: [u8; 16] = 128 / 16;
        /// More such data.
        data16: [u16; 8] = 128 / 8;
        /// More such data.
        data32: [u32; 4] = 128 / 4;
        /// More such data.
        data64: [u64; 2] = 128 / 2;
    }
}

impl ServiceRecord {
    /// The lease of a record that never lapses.
    pub const FOR_EVER: u32 = u32::MAX;
}
