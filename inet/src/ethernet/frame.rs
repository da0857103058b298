//! The frames that a RoCE host answers itself.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use etherparse::{EtherType, Ethernet2Header, LinkSlice, SingleVlanHeader, SlicedPacket, VlanId};

use crate::discovery::{self, question_group};
use crate::echo::Echo;

pub(super) type Mac = [u8; 6];

pub(super) const BROADCAST: Mac = [0xff; 6];

/// An Ethernet frame of a kind that a host deals with.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Frame {
    pub(super) source: Mac,
    pub(super) destination: Mac,
    pub(super) vlan: Option<u16>,
    pub(super) message: Message,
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
    Echo(Echo),
}

pub(super) fn group_mac(group: Ipv6Addr) -> Mac {
    let [.., a, b, c, d] = group.octets();
    [0x33, 0x33, a, b, c, d]
}

/// Where questions about `address` are sent.
pub(super) fn question_mac(address: IpAddr) -> Mac {
    match question_group(address) {
        IpAddr::V4(_) => BROADCAST,
        IpAddr::V6(group) => group_mac(group),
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
        let echo = Echo::parse(&packet).map(Message::Echo);
        let payload = packet.ether_payload()?;
        let source = link.source();
        let message =
            echo.or_else(|| parse_discovery(payload.ether_type, payload.payload, source))?;
        Some(Self { source, destination: link.destination(), vlan, message })
    }

    /// `None` if the message mixes IP versions or is too long.
    pub fn emit(&self) -> Option<Vec<u8>> {
        let (ether_type, payload) = self.message.emit(self.destination)?;
        let source = self.source;
        let destination = self.destination;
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

/// A message that gives no link address speaks for the frame's `source`.
fn parse_discovery(kind: EtherType, packet: &[u8], source: Mac) -> Option<Message> {
    let discovery::Message { is_answer, target, asker, link } =
        discovery::Message::parse(kind, packet)?;
    let asker = (!asker.is_unspecified()).then_some(asker);
    let mac = link.unwrap_or(source);
    Some(match is_answer {
        true => Message::IsAt { target, asker, mac },
        false => Message::WhoHas { target, asker, mac },
    })
}

impl Message {
    fn emit(&self, destination: Mac) -> Option<(EtherType, Vec<u8>)> {
        let (is_answer, target, asker, mac) = match *self {
            Self::WhoHas { target, asker, mac } => (false, target, asker, mac),
            Self::IsAt { target, asker, mac } => (true, target, asker, mac),
            Self::Echo(ref echo) => return echo.emit(),
        };
        // A solicitation from nobody may carry no link address.
        let link = (is_answer || asker.is_some() || target.is_ipv4()).then_some(mac);
        let asker = asker.unwrap_or(match target {
            IpAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
            IpAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
        });
        discovery::Message { is_answer, target, asker, link }.emit(is_answer.then_some(destination))
    }
}
