//! The headers that carry a packet to its port.

use std::net::Ipv4Addr;

use crate::{Gid, Lid};

header! {
    /// The local route header, which starts every packet on an InfiniBand link.
    pub struct Lrh(8) {
        /// The virtual lane.
        vl: u8 = 4;
        /// The link version, always 0.
        version: u8 = 4;
        /// The service level.
        sl: u8 = 4;
        reserved = 2;
        /// What follows: [`Self::NEXT_BTH`] or [`Self::NEXT_GRH`].
        next_header: u8 = 2;
        /// The destination.
        dlid: Lid = 16;
        reserved = 5;
        /// The length in 4-byte words, from this header through the ICRC.
        packet_words: u16 = 11;
        /// The source.
        slid: Lid = 16;
    }
}

impl Lrh {
    /// A BTH follows.
    pub const NEXT_BTH: u8 = 2;
    /// A GRH follows.
    pub const NEXT_GRH: u8 = 3;
    /// The lane of subnet management packets.
    pub const MANAGEMENT_VL: u8 = 15;
}

header! {
    /// The global route header. An IPv6 header has the same fields.
    pub struct Grh(40) {
        /// Always [`Self::IP_VERSION`].
        version: u8 = 4;
        /// The traffic class.
        traffic_class: u8 = 8;
        /// The flow label.
        flow_label: u32 = 20;
        /// The bytes after this header, through the ICRC.
        payload_len: u16 = 16;
        /// What follows: [`Self::NEXT_BTH`], or [`Udp::PROTOCOL`] in RoCE v2.
        next_header: u8 = 8;
        /// How many routers the packet may cross.
        hop_limit: u8 = 8;
        /// The source.
        sgid: Gid = 128;
        /// The destination.
        dgid: Gid = 128;
    }
}

impl Grh {
    /// The version of a GRH and of IPv6.
    pub const IP_VERSION: u8 = 6;
    /// A BTH follows.
    pub const NEXT_BTH: u8 = 0x1b;
}

header! {
    /// An Ethernet header.
    pub struct Ethernet(14) {
        /// The destination MAC address.
        destination: [u8; 6] = 48;
        /// The source MAC address.
        source: [u8; 6] = 48;
        /// What follows.
        ether_type: u16 = 16;
    }
}

impl Ethernet {
    /// The EtherType of IPv4.
    pub const IPV4: u16 = 0x0800;
    /// The EtherType of ARP.
    pub const ARP: u16 = 0x0806;
    /// The EtherType of a [`VlanTag`].
    pub const VLAN: u16 = 0x8100;
    /// The EtherType of IPv6.
    pub const IPV6: u16 = 0x86dd;
    /// The EtherType of RoCE v1.
    pub const ROCE_V1: u16 = 0x8915;
}

header! {
    /// What follows an [`Ethernet`] header whose type is [`Ethernet::VLAN`].
    pub struct VlanTag(4) {
        /// The priority code point.
        priority: u8 = 3;
        /// Whether the frame may be dropped first.
        drop_eligible: bool = 1;
        /// The VLAN.
        id: u16 = 12;
        /// What follows.
        ether_type: u16 = 16;
    }
}

header! {
    /// An IPv4 header with no options, as RoCE v2 requires.
    pub struct Ipv4(20) {
        /// Always [`Self::V4_NO_OPTIONS`].
        version_and_len: u8 = 8;
        /// The type of service: DSCP and ECN.
        tos: u8 = 8;
        /// The bytes from this header through the ICRC.
        total_len: u16 = 16;
        /// The identification, which the ICRC covers.
        id: u16 = 16;
        reserved = 1;
        /// Whether routers must not fragment the packet.
        dont_fragment: bool = 1;
        /// The more-fragments flag and the offset: 0 in a whole packet.
        fragment: u16 = 14;
        /// The time to live.
        ttl: u8 = 8;
        /// What follows.
        protocol: u8 = 8;
        /// The header checksum.
        checksum: u16 = 16;
        /// The source.
        source: Ipv4Addr = 32;
        /// The destination.
        destination: Ipv4Addr = 32;
    }
}

impl Ipv4 {
    /// Version 4, and a header of five words.
    pub const V4_NO_OPTIONS: u8 = 0x45;

    /// This header with the checksum that its other fields call for.
    #[inline]
    #[must_use]
    pub fn checksummed(self) -> Self {
        let header = self.with_checksum(0);
        let (pairs, _) = header.0.as_chunks();
        let sum: u32 = pairs.iter().map(|&pair| u32::from(u16::from_be_bytes(pair))).sum();
        let sum = (sum & 0xffff) + (sum >> 16);
        header.with_checksum(!(sum + (sum >> 16)) as u16)
    }
}

header! {
    /// A UDP header.
    pub struct Udp(8) {
        /// The source port, which RoCE v2 uses only to spread flows.
        source_port: u16 = 16;
        /// The destination port.
        destination_port: u16 = 16;
        /// The bytes from this header through the ICRC.
        length: u16 = 16;
        /// The checksum, 0 in RoCE v2.
        checksum: u16 = 16;
    }
}

impl Udp {
    /// UDP's IP protocol number.
    pub const PROTOCOL: u8 = 17;
    /// The destination port of RoCE v2.
    pub const ROCE_V2_PORT: u16 = 4791;
}
