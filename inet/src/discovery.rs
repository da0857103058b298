//! ARP and IPv6 neighbour discovery in one form, for link addresses of any kind.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use etherparse::icmpv6::{NdpOptionSlice, NdpOptionsIterator, NeighborAdvertisementHeader};
use etherparse::{
    ArpHardwareId, ArpOperation, ArpPacket, EtherType, Icmpv6Slice, Icmpv6Type, IpNumber,
    Ipv6HeaderSlice, PacketBuilder,
};

/// The IPv6 group of all hosts on a link.
pub const ALL_NODES: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1);
/// It shows that no router has forwarded the message.
const HOP_LIMIT: u8 = 255;
const SOURCE_OPTION: u8 = 1;
const TARGET_OPTION: u8 = 2;

/// A link address.
pub trait Link: Copy {
    /// What ARP calls its kind.
    const HARDWARE: ArpHardwareId;
    /// The zeros before it that make a neighbour discovery option a multiple of 8 bytes.
    const PADDING: usize;

    /// `None` unless `bytes` is exactly one.
    fn parse(bytes: &[u8]) -> Option<Self>;

    /// Its bytes.
    fn emit(&self) -> Vec<u8>;
}

impl Link for [u8; 6] {
    const HARDWARE: ArpHardwareId = ArpHardwareId::ETHERNET;
    const PADDING: usize = 0;

    fn parse(bytes: &[u8]) -> Option<Self> {
        bytes.try_into().ok()
    }

    fn emit(&self) -> Vec<u8> {
        self.to_vec()
    }
}

/// An ARP request or a neighbour solicitation, or else the answer to one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Message<L> {
    /// Whether it is the answer.
    pub is_answer: bool,
    /// The address that is asked for.
    pub target: IpAddr,
    /// Unspecified in a probe for a duplicate, and in an answer to everybody.
    pub asker: IpAddr,
    /// The sender's. Neighbour discovery may leave it out.
    pub link: Option<L>,
}

/// The group to which questions about `address` are sent.
pub fn question_group(address: IpAddr) -> IpAddr {
    match address {
        IpAddr::V4(_) => Ipv4Addr::BROADCAST.into(),
        IpAddr::V6(address) => solicited_node(address).into(),
    }
}

fn solicited_node(address: Ipv6Addr) -> Ipv6Addr {
    let prefix = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 1, 0xff00, 0);
    Ipv6Addr::from_bits(prefix.to_bits() | address.to_bits() & 0xff_ffff)
}

impl<L: Link> Message<L> {
    /// `None` for a packet that is damaged, or of another kind.
    pub fn parse(kind: EtherType, packet: &[u8]) -> Option<Self> {
        match kind {
            EtherType::ARP => Self::parse_arp(&ArpPacket::from_slice(packet).ok()?),
            EtherType::IPV6 => Self::parse_ipv6(packet),
            _ => None,
        }
    }

    fn parse_arp(arp: &ArpPacket) -> Option<Self> {
        let ip = |bytes: &[u8]| <[u8; 4]>::try_from(bytes).ok().map(IpAddr::from);
        let from = ip(arp.sender_protocol_addr())?;
        let to = ip(arp.target_protocol_addr())?;
        let link = Some(L::parse(arp.sender_hw_addr())?);
        match arp.operation {
            _ if (arp.hw_addr_type, arp.proto_addr_type) != (L::HARDWARE, EtherType::IPV4) => None,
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
        let mut link = None;
        for option in NdpOptionsIterator::from_slice(options) {
            let padded = match option.ok()? {
                NdpOptionSlice::SourceLinkLayerAddress(option) => option.link_layer_address(),
                NdpOptionSlice::TargetLinkLayerAddress(option) => option.link_layer_address(),
                _ => continue,
            };
            link = Some(L::parse(padded.get(L::PADDING..)?)?);
        }
        let message = Self { is_answer, target: target.into(), asker, link };
        icmp.is_checksum_valid(ip.source(), ip.destination()).then_some(message)
    }

    /// The packet for the interface `to`, or for a group. `None` if it mixes IP versions.
    pub fn emit(&self, to: Option<L>) -> Option<(EtherType, Vec<u8>)> {
        match (self.target, self.asker) {
            (IpAddr::V4(target), IpAddr::V4(asker)) => {
                let (operation, from, about) = match self.is_answer {
                    true => (ArpOperation::REPLY, target.octets(), asker.octets()),
                    false => (ArpOperation::REQUEST, asker.octets(), target.octets()),
                };
                let link = self.link?.emit();
                let to = to.map_or(vec![0; link.len()], |to| to.emit());
                let arp = ArpPacket::new(
                    L::HARDWARE,
                    EtherType::IPV4,
                    operation,
                    &link,
                    &from,
                    &to,
                    &about,
                );
                Some((EtherType::ARP, arp.ok()?.to_bytes().to_vec()))
            }
            (IpAddr::V6(target), IpAddr::V6(asker)) => {
                Some((EtherType::IPV6, self.emit_ipv6(target, asker)?))
            }
            _ => None,
        }
    }

    fn emit_ipv6(&self, target: Ipv6Addr, asker: Ipv6Addr) -> Option<Vec<u8>> {
        let solicited = !asker.is_unspecified();
        let (from, to, kind, option) = if self.is_answer {
            let flags = NeighborAdvertisementHeader { router: false, solicited, r#override: true };
            let to = if solicited { asker } else { ALL_NODES };
            (target, to, Icmpv6Type::NeighborAdvertisement(flags), TARGET_OPTION)
        } else {
            (asker, solicited_node(target), Icmpv6Type::NeighborSolicitation, SOURCE_OPTION)
        };
        let mut payload = target.octets().to_vec();
        if let Some(link) = self.link {
            let padded = [vec![0; L::PADDING], link.emit()].concat();
            // The length counts units of 8 bytes, with the type and itself.
            payload.extend([option, (2 + padded.len() as u8) / 8].into_iter().chain(padded));
        }
        let builder = PacketBuilder::ipv6(from.octets(), to.octets(), HOP_LIMIT);
        let mut packet = vec![];
        builder.icmpv6(kind).write(&mut packet, &payload).ok()?;
        Some(packet)
    }
}
