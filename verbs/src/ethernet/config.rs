//! What an Ethernet port is told about its network.

use std::net::IpAddr;

use crate::{Error, Result};

/// Each IPv6 address costs a multicast group, of which a port may have few.
const MOST_ADDRESSES: usize = 8;

/// The IP settings of an Ethernet port, for [`Port::configure_ip`](crate::Port::configure_ip).
///
/// ```
/// use ferrib_verbs::IpConfig;
///
/// let config = IpConfig::new().address("192.0.2.2".parse()?, 24).gateway("192.0.2.1".parse()?).tos(104);
/// # Ok::<(), std::net::AddrParseError>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct IpConfig {
    pub(super) networks: Vec<Network>,
    pub(super) gateways: Vec<IpAddr>,
    pub(super) mtu: u16,
    pub(super) vlan: Option<u16>,
    pub(super) tos: u8,
}

impl Default for IpConfig {
    fn default() -> Self {
        Self { networks: Vec::new(), gateways: Vec::new(), mtu: 1500, vlan: None, tos: 0 }
    }
}

impl IpConfig {
    /// Only the link-local IPv6 address that every port has, an MTU of 1,500, and no VLAN.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds an address, and the length of its network's prefix. There can be eight.
    pub fn address(mut self, address: IpAddr, prefix_len: u8) -> Self {
        self.networks.push(Network { address: address.to_canonical(), prefix_len });
        self
    }

    /// Names the router to all other networks. IPv4 and IPv6 can each have one.
    pub fn gateway(mut self, gateway: IpAddr) -> Self {
        self.gateways.push(gateway.to_canonical());
        self
    }

    /// Sets the length of the largest IP packet. RoCE's largest MTU needs 4,192.
    pub fn mtu(self, mtu: u16) -> Self {
        Self { mtu, ..self }
    }

    /// Tags every frame with a VLAN, from 1 to 4,094, and ignores the frames of others.
    pub fn vlan(self, vlan: u16) -> Self {
        Self { vlan: Some(vlan), ..self }
    }

    /// Sets the type of service, or traffic class, of the addresses that the port resolves.
    pub fn tos(self, tos: u8) -> Self {
        Self { tos, ..self }
    }

    /// Refuses settings that cannot work on any port.
    #[doc(hidden)]
    pub fn check(&self) -> Result<()> {
        let problem = self.address_problem().or_else(|| self.gateway_problem()).or_else(|| {
            let vlan = self.vlan.filter(|vlan| !(1..=4094).contains(vlan))?;
            Some(format!("a VLAN is from 1 to 4094, not {vlan}"))
        });
        problem.map_or(Ok(()), |problem| Err(Error::invalid(problem)))
    }

    fn address_problem(&self) -> Option<String> {
        if self.networks.len() > MOST_ADDRESSES {
            return Some(format!("a port can have {MOST_ADDRESSES} addresses"));
        }
        self.networks.iter().enumerate().find_map(|(index, network)| {
            let Network { address, prefix_len } = *network;
            if prefix_len > bits(address).1 {
                Some(format!("the prefix of {address} cannot have {prefix_len} bits"))
            } else if !is_unicast(address) || network.is_broadcast(address) {
                Some(format!("{address} cannot be a port's address"))
            } else {
                let repeated = self.networks[..index].iter().any(|other| other.address == address);
                repeated.then(|| format!("{address} is given twice"))
            }
        })
    }

    fn gateway_problem(&self) -> Option<String> {
        self.gateways.iter().enumerate().find_map(|(index, &gateway)| {
            let on_link =
                is_link_local(gateway) || self.networks.iter().any(|it| it.contains(gateway));
            if !on_link || !is_unicast(gateway) {
                Some(format!("the gateway {gateway} is on none of the port's networks"))
            } else {
                let second =
                    self.gateways[..index].iter().any(|other| other.is_ipv4() == gateway.is_ipv4());
                second.then(|| format!("{gateway} is the second gateway of its IP version"))
            }
        })
    }
}

/// One of our addresses, and the network that it is on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Network {
    pub address: IpAddr,
    pub prefix_len: u8,
}

impl Network {
    pub fn contains(&self, other: IpAddr) -> bool {
        let ((ours, width), (theirs, other_width)) = (bits(self.address), bits(other));
        let host_bits = width.saturating_sub(self.prefix_len).into();
        width == other_width && (ours ^ theirs).checked_shr(host_bits).unwrap_or(0) == 0
    }

    fn is_broadcast(&self, address: IpAddr) -> bool {
        let host_bits = 32_u32.saturating_sub(self.prefix_len.into());
        address.is_ipv4() && host_bits > 1 && bits(address).0.trailing_ones() >= host_bits
    }
}

/// The address as a number, and its width.
fn bits(address: IpAddr) -> (u128, u8) {
    match address {
        IpAddr::V4(address) => (address.to_bits().into(), 32),
        IpAddr::V6(address) => (address.to_bits(), 128),
    }
}

/// Whether a host on a network can have this address.
pub(super) fn is_unicast(address: IpAddr) -> bool {
    let broadcast = matches!(address, IpAddr::V4(address) if address.is_broadcast());
    !(address.is_unspecified() || address.is_multicast() || address.is_loopback() || broadcast)
}

pub(super) fn is_link_local(address: IpAddr) -> bool {
    matches!(address, IpAddr::V6(address) if address.is_unicast_link_local())
}
