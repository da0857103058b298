//! Ping: the echo messages of ICMP and ICMPv6.

use std::net::IpAddr;

use etherparse::{
    EtherType, IcmpEchoHeader, Icmpv4Slice, Icmpv4Type, Icmpv6Slice, Icmpv6Type, Ipv4HeaderSlice,
    Ipv6HeaderSlice, NetSlice, PacketBuilder, SlicedPacket, TransportSlice,
};

use crate::is_unicast;

pub(crate) const HOP_LIMIT: u8 = 64;

/// The answer to an IP packet, if that is a ping for an address that the host `owns`.
pub fn echo_reply(packet: &[u8], owns: impl FnOnce(IpAddr) -> bool) -> Option<Vec<u8>> {
    let request = Echo::parse(&SlicedPacket::from_ip(packet).ok()?)?;
    Some(request.reply(owns)?.emit()?.1)
}

/// An echo request or reply.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Echo {
    pub is_reply: bool,
    pub from: IpAddr,
    pub to: IpAddr,
    pub header: IcmpEchoHeader,
    pub data: Vec<u8>,
}

impl Echo {
    /// `None` for a packet that is damaged, or of another kind.
    pub fn parse(packet: &SlicedPacket<'_>) -> Option<Self> {
        match (packet.net.as_ref()?, packet.transport.as_ref()?) {
            (NetSlice::Ipv4(ip), TransportSlice::Icmpv4(icmp)) => {
                Self::parse_v4(&ip.header(), icmp)
            }
            (NetSlice::Ipv6(ip), TransportSlice::Icmpv6(icmp)) => {
                Self::parse_v6(&ip.header(), icmp)
            }
            _ => None,
        }
    }

    fn parse_v4(ip: &Ipv4HeaderSlice<'_>, icmp: &Icmpv4Slice<'_>) -> Option<Self> {
        let intact = ip.to_header().calc_header_checksum() == ip.header_checksum()
            && icmp.icmp_type().calc_checksum(icmp.payload()) == icmp.checksum();
        let (is_reply, header) = match icmp.icmp_type() {
            Icmpv4Type::EchoRequest(header) if intact => (false, header),
            Icmpv4Type::EchoReply(header) if intact => (true, header),
            _ => return None,
        };
        let from = ip.source_addr().into();
        let to = ip.destination_addr().into();
        Some(Self { is_reply, from, to, header, data: icmp.payload().to_vec() })
    }

    fn parse_v6(ip: &Ipv6HeaderSlice<'_>, icmp: &Icmpv6Slice<'_>) -> Option<Self> {
        let intact = icmp.is_checksum_valid(ip.source(), ip.destination());
        let (is_reply, header) = match icmp.icmp_type() {
            Icmpv6Type::EchoRequest(header) if intact => (false, header),
            Icmpv6Type::EchoReply(header) if intact => (true, header),
            _ => return None,
        };
        let from = ip.source_addr().into();
        let to = ip.destination_addr().into();
        Some(Self { is_reply, from, to, header, data: icmp.payload().to_vec() })
    }

    /// The reply, if this is a request from one host to an address that ours `owns`.
    pub fn reply(self, owns: impl FnOnce(IpAddr) -> bool) -> Option<Self> {
        let is_due = !self.is_reply && is_unicast(self.from) && owns(self.to);
        is_due.then_some(Self { is_reply: true, from: self.to, to: self.from, ..self })
    }

    /// The IP packet. `None` if it mixes IP versions or is too long.
    pub fn emit(&self) -> Option<(EtherType, Vec<u8>)> {
        let mut bytes = Vec::new();
        match (self.from, self.to) {
            (IpAddr::V4(from), IpAddr::V4(to)) => {
                let kind =
                    if self.is_reply { Icmpv4Type::EchoReply } else { Icmpv4Type::EchoRequest };
                let ip = PacketBuilder::ipv4(from.octets(), to.octets(), HOP_LIMIT);
                ip.icmpv4(kind(self.header)).write(&mut bytes, &self.data).ok()?;
                Some((EtherType::IPV4, bytes))
            }
            (IpAddr::V6(from), IpAddr::V6(to)) => {
                let kind =
                    if self.is_reply { Icmpv6Type::EchoReply } else { Icmpv6Type::EchoRequest };
                let ip = PacketBuilder::ipv6(from.octets(), to.octets(), HOP_LIMIT);
                ip.icmpv6(kind(self.header)).write(&mut bytes, &self.data).ok()?;
                Some((EtherType::IPV6, bytes))
            }
            _ => None,
        }
    }
}
