//! The frames that a RoCE host answers itself, with ARP and neighbour discovery in one form.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use etherparse::icmpv6::{NdpOptionSlice, NdpOptionsIterator, NeighborAdvertisementHeader};
use etherparse::{
    ArpEthIpv4Packet, ArpOperation, EtherType, Ethernet2Header, IcmpEchoHeader, Icmpv4Slice,
    Icmpv4Type, Icmpv6Slice, Icmpv6Type, Ipv4HeaderSlice, Ipv6HeaderSlice, LinkSlice, NetSlice,
    PacketBuilder, SingleVlanHeader, SlicedPacket, TransportSlice, VlanId,
};

pub(super) type Mac = [u8; 6];

pub(super) const BROADCAST: Mac = [0xff; 6];
pub(super) const ALL_NODES: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1);
pub(super) const HOP_LIMIT: u8 = 64;
/// Neighbour discovery bears this hop limit, to show that no router has forwarded it.
const DISCOVERY_HOP_LIMIT: u8 = 255;
const SOURCE_OPTION: u8 = 1;
const TARGET_OPTION: u8 = 2;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Frame {
    pub source: Mac,
    pub destination: Mac,
    pub vlan: Option<u16>,
    pub message: Message,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Message {
    /// An ARP request or a neighbour solicitation. A probe for a duplicate has no asker.
    WhoHas {
        target: IpAddr,
        asker: Option<IpAddr>,
        mac: Mac,
    },
    /// An ARP reply or a neighbour advertisement. The answer to a probe has no asker.
    IsAt {
        target: IpAddr,
        asker: Option<IpAddr>,
        mac: Mac,
    },
    Echo {
        is_reply: bool,
        from: IpAddr,
        to: IpAddr,
        header: IcmpEchoHeader,
        data: Vec<u8>,
    },
}

/// The group to which solicitations for `address` are sent.
pub(super) fn solicited_node(address: Ipv6Addr) -> Ipv6Addr {
    let prefix = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 1, 0xff00, 0);
    Ipv6Addr::from_bits(prefix.to_bits() | address.to_bits() & 0xff_ffff)
}

pub(super) fn group_mac(group: Ipv6Addr) -> Mac {
    let [.., a, b, c, d] = group.octets();
    [0x33, 0x33, a, b, c, d]
}

/// Where questions about `address` are sent.
pub(super) fn question_mac(address: IpAddr) -> Mac {
    match address {
        IpAddr::V4(_) => BROADCAST,
        IpAddr::V6(address) => group_mac(solicited_node(address)),
    }
}

impl Frame {
    /// `None` for a frame that is damaged, or of another kind.
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let packet = SlicedPacket::from_ethernet(bytes).ok()?;
        let Some(LinkSlice::Ethernet2(link)) = &packet.link else { return None };
        let vlan = match packet.vlan_ids()[..] {
            [] => None,
            // VLAN 0 only gives a priority.
            [id] => Some(id.value()).filter(|id| *id != 0),
            _ => return None,
        };
        let message = match (packet.net.as_ref()?, &packet.transport) {
            (NetSlice::Arp(arp), _) => parse_arp(&arp.to_packet().try_eth_ipv4().ok()?),
            (NetSlice::Ipv4(ip), Some(TransportSlice::Icmpv4(icmp))) => {
                parse_icmp(&ip.header(), icmp)
            }
            (NetSlice::Ipv6(ip), Some(TransportSlice::Icmpv6(icmp))) => {
                parse_icmpv6(&ip.header(), icmp, link.source())
            }
            _ => None,
        };
        Some(Self {
            source: link.source(),
            destination: link.destination(),
            vlan,
            message: message?,
        })
    }

    /// `None` if the message mixes IP versions or is too long.
    pub fn emit(&self) -> Option<Vec<u8>> {
        let (ether_type, payload) = self.message.emit(self.destination)?;
        let (source, destination) = (self.source, self.destination);
        let outer = if self.vlan.is_some() { EtherType::VLAN_TAGGED_FRAME } else { ether_type };
        let mut bytes =
            Ethernet2Header { source, destination, ether_type: outer }.to_bytes().to_vec();
        if let Some(vlan) = self.vlan {
            let vlan_id = VlanId::try_new(vlan).ok()?;
            bytes.extend(SingleVlanHeader { vlan_id, ether_type, ..Default::default() }.to_bytes());
        }
        bytes.extend(payload);
        Some(bytes)
    }
}

fn specified(address: impl Into<IpAddr>) -> Option<IpAddr> {
    Some(address.into()).filter(|address| !address.is_unspecified())
}

fn parse_arp(arp: &ArpEthIpv4Packet) -> Option<Message> {
    let (sender, target, mac) = (arp.sender_ipv4_addr(), arp.target_ipv4_addr(), arp.sender_mac);
    match arp.operation {
        ArpOperation::REQUEST => {
            Some(Message::WhoHas { target: target.into(), asker: specified(sender), mac })
        }
        ArpOperation::REPLY => {
            Some(Message::IsAt { target: sender.into(), asker: specified(target), mac })
        }
        _ => None,
    }
}

fn parse_icmp(ip: &Ipv4HeaderSlice<'_>, icmp: &Icmpv4Slice<'_>) -> Option<Message> {
    let intact = ip.to_header().calc_header_checksum() == ip.header_checksum()
        && icmp.icmp_type().calc_checksum(icmp.payload()) == icmp.checksum();
    let (is_reply, header) = match icmp.icmp_type() {
        Icmpv4Type::EchoRequest(header) if intact => (false, header),
        Icmpv4Type::EchoReply(header) if intact => (true, header),
        _ => return None,
    };
    let (from, to) = (ip.source_addr().into(), ip.destination_addr().into());
    Some(Message::Echo { is_reply, from, to, header, data: icmp.payload().to_vec() })
}

fn parse_icmpv6(ip: &Ipv6HeaderSlice<'_>, icmp: &Icmpv6Slice<'_>, source: Mac) -> Option<Message> {
    let (from, to) = (ip.source_addr(), ip.destination_addr());
    let echo = |is_reply, header| {
        let data = icmp.payload().to_vec();
        Some(Message::Echo { is_reply, from: from.into(), to: to.into(), header, data })
    };
    let discovery = || {
        parse_discovery(icmp.payload(), source).filter(|_| ip.hop_limit() == DISCOVERY_HOP_LIMIT)
    };
    match icmp.icmp_type() {
        _ if !icmp.is_checksum_valid(ip.source(), ip.destination()) => None,
        Icmpv6Type::EchoRequest(header) => echo(false, header),
        Icmpv6Type::EchoReply(header) => echo(true, header),
        Icmpv6Type::NeighborSolicitation => {
            discovery().map(|(target, mac)| Message::WhoHas { target, asker: specified(from), mac })
        }
        Icmpv6Type::NeighborAdvertisement(_) => {
            let asker = (!to.is_multicast()).then_some(to.into());
            discovery().map(|(target, mac)| Message::IsAt { target, asker, mac })
        }
        _ => None,
    }
}

/// The target, and the link address in the options or else `source`.
fn parse_discovery(payload: &[u8], mut source: Mac) -> Option<(IpAddr, Mac)> {
    let (target, options) = payload.split_first_chunk::<16>()?;
    for option in NdpOptionsIterator::from_slice(options) {
        match option.ok()? {
            NdpOptionSlice::SourceLinkLayerAddress(option) => {
                source = option.link_layer_address().try_into().ok()?
            }
            NdpOptionSlice::TargetLinkLayerAddress(option) => {
                source = option.link_layer_address().try_into().ok()?
            }
            _ => {}
        }
    }
    Some((IpAddr::from(*target), source))
}

impl Message {
    fn emit(&self, destination: Mac) -> Option<(EtherType, Vec<u8>)> {
        let v4 = |address: Option<IpAddr>| match address {
            Some(IpAddr::V4(address)) => address,
            _ => Ipv4Addr::UNSPECIFIED,
        };
        let v6 = |address: Option<IpAddr>| match address {
            Some(IpAddr::V6(address)) => Some(address),
            _ => None,
        };
        match *self {
            Self::WhoHas { target: IpAddr::V4(target), asker, mac } => {
                Some(arp(ArpOperation::REQUEST, (mac, v4(asker)), ([0; 6], target)))
            }
            Self::IsAt { target: IpAddr::V4(target), asker, mac } => {
                Some(arp(ArpOperation::REPLY, (mac, target), (destination, v4(asker))))
            }
            Self::WhoHas { target: IpAddr::V6(target), asker, mac } => {
                let ends = (v6(asker).unwrap_or(Ipv6Addr::UNSPECIFIED), solicited_node(target));
                discovery(
                    ends,
                    Icmpv6Type::NeighborSolicitation,
                    target,
                    asker.map(|_| (SOURCE_OPTION, mac)),
                )
            }
            Self::IsAt { target: IpAddr::V6(target), asker, mac } => {
                let flags = NeighborAdvertisementHeader {
                    router: false,
                    solicited: asker.is_some(),
                    r#override: true,
                };
                let ends = (target, v6(asker).unwrap_or(ALL_NODES));
                discovery(
                    ends,
                    Icmpv6Type::NeighborAdvertisement(flags),
                    target,
                    Some((TARGET_OPTION, mac)),
                )
            }
            Self::Echo {
                is_reply,
                from: IpAddr::V4(from),
                to: IpAddr::V4(to),
                header,
                ref data,
            } => {
                let kind = if is_reply {
                    Icmpv4Type::EchoReply(header)
                } else {
                    Icmpv4Type::EchoRequest(header)
                };
                let mut bytes = Vec::new();
                PacketBuilder::ipv4(from.octets(), to.octets(), HOP_LIMIT)
                    .icmpv4(kind)
                    .write(&mut bytes, data)
                    .ok()?;
                Some((EtherType::IPV4, bytes))
            }
            Self::Echo { is_reply, from, to, header, ref data } => {
                let kind = if is_reply {
                    Icmpv6Type::EchoReply(header)
                } else {
                    Icmpv6Type::EchoRequest(header)
                };
                icmpv6((v6(Some(from))?, v6(Some(to))?), HOP_LIMIT, kind, data)
            }
        }
    }
}

fn arp(
    operation: ArpOperation,
    sender: (Mac, Ipv4Addr),
    target: (Mac, Ipv4Addr),
) -> (EtherType, Vec<u8>) {
    let (sender_mac, sender_ipv4) = (sender.0, sender.1.octets());
    let (target_mac, target_ipv4) = (target.0, target.1.octets());
    let packet = ArpEthIpv4Packet { operation, sender_mac, sender_ipv4, target_mac, target_ipv4 };
    (EtherType::ARP, packet.to_bytes().to_vec())
}

fn discovery(
    ends: (Ipv6Addr, Ipv6Addr),
    kind: Icmpv6Type,
    target: Ipv6Addr,
    option: Option<(u8, Mac)>,
) -> Option<(EtherType, Vec<u8>)> {
    let mut payload = target.octets().to_vec();
    if let Some((kind, mac)) = option {
        // The length counts units of 8 bytes.
        payload.extend([kind, 1].into_iter().chain(mac));
    }
    icmpv6(ends, DISCOVERY_HOP_LIMIT, kind, &payload)
}

fn icmpv6(
    (from, to): (Ipv6Addr, Ipv6Addr),
    hop_limit: u8,
    kind: Icmpv6Type,
    payload: &[u8],
) -> Option<(EtherType, Vec<u8>)> {
    let mut bytes = Vec::new();
    PacketBuilder::ipv6(from.octets(), to.octets(), hop_limit)
        .icmpv6(kind)
        .write(&mut bytes, payload)
        .ok()?;
    Some((EtherType::IPV6, bytes))
}
