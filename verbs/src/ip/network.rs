//! Addresses with their prefixes, and the settings that cannot work.

use std::net::{IpAddr, Ipv4Addr};

/// One of our addresses, and the network that it is on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Network {
    /// Ours.
    pub address: IpAddr,
    /// How many of its bits name the network.
    pub prefix_len: u8,
}

impl Network {
    fn host_bits(&self) -> u32 {
        bits(self.address).1.saturating_sub(self.prefix_len).into()
    }

    /// Whether `other` is on it.
    pub fn contains(&self, other: IpAddr) -> bool {
        let ((ours, width), (theirs, other_width)) = (bits(self.address), bits(other));
        width == other_width && (ours ^ theirs).checked_shr(self.host_bits()).unwrap_or(0) == 0
    }

    /// Whether `other` stands for all of its hosts.
    pub fn is_broadcast(&self, other: IpAddr) -> bool {
        let all_ones = self.host_bits() > 1 && bits(other).0.trailing_ones() >= self.host_bits();
        other == Ipv4Addr::BROADCAST || other.is_ipv4() && all_ones && self.contains(other)
    }

    /// Why no port can have it.
    pub fn problem(&self) -> Option<String> {
        let Self { address, prefix_len } = *self;
        if prefix_len > bits(address).1 {
            return Some(format!("the prefix of {address} cannot have {prefix_len} bits"));
        }
        let special = !is_unicast(address) || self.is_broadcast(address);
        special.then(|| format!("{address} cannot be a port's address"))
    }
}

/// Why a port that also has a link-local address cannot have these networks and gateways.
pub fn problem(networks: &[Network], gateways: &[IpAddr]) -> Option<String> {
    let of_network = |(index, network): (usize, &Network)| {
        let repeated = networks[..index].iter().any(|other| other.address == network.address);
        network.problem().or(repeated.then(|| format!("{} is given twice", network.address)))
    };
    let of_gateway = |(index, &gateway): (usize, &IpAddr)| {
        let on_link = is_link_local(gateway) || networks.iter().any(|it| it.contains(gateway));
        if !on_link || !is_unicast(gateway) {
            return Some(format!("the gateway {gateway} is on none of the port's networks"));
        }
        let second = gateways[..index].iter().any(|other| other.is_ipv4() == gateway.is_ipv4());
        second.then(|| format!("{gateway} is the second gateway of its IP version"))
    };
    let first = networks.iter().enumerate().find_map(of_network);
    first.or_else(|| gateways.iter().enumerate().find_map(of_gateway))
}

/// The address as a number, and its width.
fn bits(address: IpAddr) -> (u128, u8) {
    match address {
        IpAddr::V4(address) => (address.to_bits().into(), 32),
        IpAddr::V6(address) => (address.to_bits(), 128),
    }
}

/// Whether a host on a network can have this address.
pub fn is_unicast(address: IpAddr) -> bool {
    let broadcast = address == Ipv4Addr::BROADCAST;
    !(address.is_unspecified() || address.is_multicast() || address.is_loopback() || broadcast)
}

/// Whether it is an IPv6 address that no router forwards.
pub fn is_link_local(address: IpAddr) -> bool {
    matches!(address, IpAddr::V6(address) if address.is_unicast_link_local())
}
