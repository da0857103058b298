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
        let (ours, width) = bits(self.address);
        let (theirs, other_width) = bits(other);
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
        let problem = address_problem(address).or_else(|| self.reserves(address))?;
        Some(format!("{address} cannot be a port's address: {problem}"))
    }

    /// Why `other` is set aside on this network. One of two addresses, or of one, sets none aside.
    fn reserves(&self, other: IpAddr) -> Option<&'static str> {
        let all_zeros = self.host_bits() > 1 && bits(other).0.trailing_zeros() >= self.host_bits();
        if self.is_broadcast(other) {
            Some("that is its network's broadcast address. Choose a lower one")
        } else if all_zeros && self.contains(other) {
            Some("that names its network as a whole. Choose a higher one")
        } else {
            None
        }
    }
}

/// Why no host on any network can have `address` as its own.
pub fn address_problem(address: IpAddr) -> Option<&'static str> {
    Some(match address.to_canonical() {
        ip if ip.is_unspecified() => "the unspecified address is not that of one host",
        ip if ip.is_multicast() => "a multicast address is not that of one host",
        ip if ip.is_loopback() => "a loopback address never leaves its host",
        IpAddr::V4(ip) if ip.is_broadcast() => "the broadcast address is not that of one host",
        IpAddr::V4(ip) if ip.octets()[0] == 0 => "0.0.0.0/8 is reserved",
        // ATS would also read such an address as one of IPv4.
        IpAddr::V6(ip) if ip.to_ipv4().is_some() => "::/96 is reserved. Write IPv4 without colons",
        _ => return None,
    })
}

/// Why a port that also has a link-local address cannot have these networks and gateways.
pub fn problem(networks: &[Network], gateways: &[IpAddr]) -> Option<String> {
    let of_network = |(index, network): (usize, &Network)| {
        let repeated = networks[..index].iter().any(|other| other.address == network.address);
        network.problem().or(repeated.then(|| format!("{} is given twice", network.address)))
    };
    let of_gateway = |(index, &gateway): (usize, &IpAddr)| {
        if let Some(problem) = gateway_problem(networks, gateway) {
            return Some(format!("{gateway} cannot be the gateway: {problem}"));
        }
        let second = gateways[..index].iter().any(|other| other.is_ipv4() == gateway.is_ipv4());
        second.then(|| format!("{gateway} is the second gateway of its IP version"))
    };
    let first = networks.iter().enumerate().find_map(of_network);
    first.or_else(|| gateways.iter().enumerate().find_map(of_gateway))
}

fn gateway_problem(networks: &[Network], gateway: IpAddr) -> Option<&'static str> {
    if let Some(problem) = address_problem(gateway) {
        Some(problem)
    } else if networks.iter().any(|network| network.address == gateway) {
        Some("that is the port's own address. Name the router's")
    } else if !is_link_local(gateway) && !networks.iter().any(|it| it.contains(gateway)) {
        Some("it is on none of the port's networks")
    } else {
        // In IPv6, the routers of a network answer for its lowest address.
        networks.iter().filter(|_| gateway.is_ipv4()).find_map(|it| it.reserves(gateway))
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
pub fn is_unicast(address: IpAddr) -> bool {
    address_problem(address).is_none()
}

/// Whether it is an IPv6 address that no router forwards.
pub fn is_link_local(address: IpAddr) -> bool {
    matches!(address, IpAddr::V6(address) if address.is_unicast_link_local())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn network(text: &str) -> Network {
        let (address, prefix_len) = text.split_once('/').unwrap();
        Network { address: address.parse().unwrap(), prefix_len: prefix_len.parse().unwrap() }
    }

    #[test]
    fn an_address_that_no_host_can_have_is_told_why() {
        for (text, reason) in [
            ("0.0.0.0/0", "unspecified"),
            ("::/64", "unspecified"),
            ("0.1.2.3/8", "reserved"),
            ("::192.0.2.1/120", "reserved"),
            ("127.1.2.3/8", "loopback"),
            ("::1/128", "loopback"),
            ("239.0.0.1/24", "multicast"),
            ("ff02::1/64", "multicast"),
            ("255.255.255.255/32", "broadcast"),
            ("192.0.2.3/30", "broadcast"),
            ("192.0.2.4/30", "its network as a whole"),
            ("192.0.2.0/24", "its network as a whole"),
            ("2001:db8::/64", "its network as a whole"),
        ] {
            let problem = network(text).problem().unwrap_or_default();
            assert!(problem.contains(reason), "{text}: {problem}");
        }
    }

    /// RFC 3021 and RFC 6164 give both addresses of a point-to-point link to its hosts.
    #[test]
    fn the_smallest_networks_set_no_address_aside() {
        let ipv4 = ["192.0.2.0/31", "192.0.2.255/31", "192.0.2.0/32", "192.0.2.255/32"];
        let ipv6 = ["2001:db8::/127", "2001:db8::/128", "2001:db8::ff/120"];
        let middle = ["10.0.1.0/23", "10.0.0.255/23"];
        for text in [&ipv4[..], &ipv6, &middle].concat() {
            assert_eq!(network(text).problem(), None);
        }
    }

    #[test]
    fn a_gateway_is_another_host_on_one_of_our_networks() {
        let networks = ["192.0.2.1/24", "198.51.100.1/31", "2001:db8::1/64"].map(network);
        let problem = |gateway: &str| problem(&networks, &[gateway.parse().unwrap()]);
        for (gateway, reason) in [
            ("0.0.0.0", "unspecified"),
            ("192.0.2.0", "its network as a whole"),
            ("192.0.2.255", "broadcast"),
            ("192.0.2.1", "own address"),
            ("203.0.113.1", "none of the port's networks"),
        ] {
            assert!(problem(gateway).is_some_and(|it| it.contains(reason)), "{gateway}");
        }
        for gateway in ["192.0.2.254", "198.51.100.0", "2001:db8::", "fe80::1"] {
            assert_eq!(problem(gateway), None);
        }
    }
}
