//! ARP and IPv6 neighbour discovery with 20-byte link addresses, in one form.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use etherparse::icmpv6::{NdpOptionSlice, NdpOptionsIterator, NeighborAdvertisementHeader};
use etherparse::{
    ArpHardwareId, ArpOperation, ArpPacket, EtherType, Icmpv6Slice, Icmpv6Type, IpNumber,
    Ipv6HeaderSlice, PacketBuilder,
};

use crate::LinkAddress;

pub(crate) const ALL_NODES: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1);
/// It shows that no router has forwarded the message.
const HOP_LIMIT: u8 = 255;
/// An option's type, its length in units of 8 bytes, and the padding before the address.
const SOURCE_OPTION: [u8; 4] = [1, 3, 0, 0];
const TARGET_OPTION: [u8; 4] = [2, 3, 0, 0];

/// An ARP request or a neighbour solicitation, or else the answer to one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Message {
    pub(crate) is_answer: bool,
    /// The address that is asked for.
    pub(crate) target: IpAddr,
    /// Unspecified in a probe for a duplicate, and in an answer to everybody.
    pub(crate) asker: IpAddr,
    /// The sender's. Neighbour discovery may leave it out.
    pub(crate) link: Option<LinkAddress>,
}

/// The group to which questions about `address` are sent.
pub(crate) fn question_group(address: IpAddr) -> IpAddr {
    match address {
        IpAddr::V4(_) => Ipv4Addr::BROADCAST.into(),
        IpAddr::V6(address) => solicited_node(address).into(),
    }
}

fn solicited_node(address: Ipv6Addr) -> Ipv6Addr {
    let prefix = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 1, 0xff00, 0);
    Ipv6Addr::from_bits(prefix.to_bits() | address.to_bits() & 0xff_ffff)
}

impl Message {
    /// `None` for a packet that is damaged, or of another kind.
    pub(crate) fn parse(kind: EtherType, packet: &[u8]) -> Option<Self> {
        match kind {
            EtherType::ARP => Self::parse_arp(&ArpPacket::from_slice(packet).ok()?),
            EtherType::IPV6 => Self::parse_ipv6(packet),
            _ => None,
        }
    }

    fn parse_arp(arp: &ArpPacket) -> Option<Self> {
        let ip = |bytes: &[u8]| <[u8; 4]>::try_from(bytes).ok().map(IpAddr::from);
        let (from, to) = (ip(arp.sender_protocol_addr())?, ip(arp.target_protocol_addr())?);
        let link = Some(LinkAddress::parse(arp.sender_hw_addr())?);
        match arp.operation {
            _ if arp.proto_addr_type != EtherType::IPV4 => None,
            ArpOperation::REQUEST => Some(Self { is_answer: false, target: to, asker: from, link }),
            ArpOperation::REPLY => Some(Self { is_answer: true, target: from, asker: to, link }),
            _ => None,
        }
    }

    fn parse_ipv6(packet: &[u8]) -> Option<Self> {
        let ip = Ipv6HeaderSlice::from_slice(packet).ok()?;
        if ip.next_header() != IpNumber::IPV6_ICMP || ip.hop_limit() != HOP_LIMIT {
            return None;
        }
        let payload = packet[ip.slice().len()..].get(..ip.payload_length().into())?;
        let icmp = Icmpv6Slice::from_slice(payload).ok()?;
        let (is_answer, asker) = match icmp.icmp_type() {
            Icmpv6Type::NeighborSolicitation => (false, ip.source_addr()),
            Icmpv6Type::NeighborAdvertisement(_) => (true, ip.destination_addr()),
            _ => return None,
        };
        let asker = if asker.is_multicast() { Ipv6Addr::UNSPECIFIED } else { asker }.into();
        let (&target, options) = icmp.payload().split_first_chunk::<16>()?;
        let padded =
            NdpOptionsIterator::from_slice(options).find_map(|option| match option.ok()? {
                NdpOptionSlice::SourceLinkLayerAddress(option) => Some(option.link_layer_address()),
                NdpOptionSlice::TargetLinkLayerAddress(option) => Some(option.link_layer_address()),
                _ => None,
            });
        let link = padded.and_then(|padded| LinkAddress::parse(padded.get(2..)?));
        let message = Self { is_answer, target: target.into(), asker, link };
        icmp.is_checksum_valid(ip.source(), ip.destination()).then_some(message)
    }

    /// The packet for the interface `to`, or for a group. `None` if it mixes IP versions.
    pub(crate) fn emit(&self, to: Option<LinkAddress>) -> Option<(EtherType, Vec<u8>)> {
        let link = self.link?.emit();
        match (self.target, self.asker) {
            (IpAddr::V4(target), IpAddr::V4(asker)) => {
                let (operation, from, about) = match self.is_answer {
                    true => (ArpOperation::REPLY, target.octets(), asker.octets()),
                    false => (ArpOperation::REQUEST, asker.octets(), target.octets()),
                };
                let (kind, to) = (ArpHardwareId::INFINIBAND, to.map_or([0; _], |to| to.emit()));
                let arp =
                    ArpPacket::new(kind, EtherType::IPV4, operation, &link, &from, &to, &about);
                Some((EtherType::ARP, arp.ok()?.to_bytes().to_vec()))
            }
            (IpAddr::V6(target), IpAddr::V6(asker)) => {
                Some((EtherType::IPV6, self.emit_ipv6(target, asker, &link)?))
            }
            _ => None,
        }
    }

    fn emit_ipv6(&self, target: Ipv6Addr, asker: Ipv6Addr, link: &[u8]) -> Option<Vec<u8>> {
        let solicited = !asker.is_unspecified();
        let (from, to, kind, option) = if self.is_answer {
            let flags = NeighborAdvertisementHeader { router: false, solicited, r#override: true };
            let to = if solicited { asker } else { ALL_NODES };
            (target, to, Icmpv6Type::NeighborAdvertisement(flags), TARGET_OPTION)
        } else {
            (asker, solicited_node(target), Icmpv6Type::NeighborSolicitation, SOURCE_OPTION)
        };
        let (builder, mut packet) =
            (PacketBuilder::ipv6(from.octets(), to.octets(), HOP_LIMIT), vec![]);
        builder
            .icmpv6(kind)
            .write(&mut packet, &[&target.octets()[..], &option, link].concat())
            .ok()?;
        Some(packet)
    }
}

#[cfg(test)]
mod tests {
    use ferrib_wire::{Gid, Guid, Qpn};

    use super::*;

    const LINK: LinkAddress =
        LinkAddress { gid: Gid::link_local(Guid(7)), qpn: Qpn::new(0x48), connected: false };

    fn messages() -> impl Iterator<Item = Message> {
        let pairs = [("192.0.2.2", "192.0.2.1"), ("2001:db8::2", "2001:db8::1")];
        pairs.into_iter().flat_map(|(target, asker)| {
            let (target, asker) = (target.parse().unwrap(), asker.parse().unwrap());
            [false, true].map(|is_answer| Message { is_answer, target, asker, link: Some(LINK) })
        })
    }

    #[test]
    fn messages_have_infinibands_type_lengths_and_padding() {
        for message in messages() {
            let (kind, packet) = message.emit(None).unwrap();
            match kind {
                EtherType::ARP => assert_eq!(packet[..6], [0, 32, 0x08, 0, 20, 4]),
                _ => assert_eq!(packet[65..72], [3, 0, 0, 0, 0, 0, 0x48]),
            }
            assert_eq!(Message::parse(kind, &packet), Some(message));
        }
    }

    #[test]
    fn a_truncated_message_is_not_believed_and_no_damage_panics() {
        let mut random = fastrand::Rng::with_seed(3);
        for message in messages().collect::<Vec<_>>().repeat(500) {
            let (kind, mut packet) = message.emit(Some(LINK)).unwrap();
            let at = random.usize(..packet.len());
            assert_eq!(Message::parse(kind, &packet[..at]), None);
            packet[at] = random.u8(..);
            Message::parse(kind, &packet);
        }
    }
}
