//! An interface's addresses, and the next hop that they imply.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr};
use std::str::FromStr;

use ferrib_inet as inet;

use crate::{Error, Result};

/// An address of an interface, with the length of its network's prefix, as in `192.0.2.1/24`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Network(pub(crate) inet::Network);

impl Network {
    /// Fails if the prefix is too long, or no single interface can have the address.
    pub fn new(address: IpAddr, prefix_len: u8) -> Result<Self> {
        let network = inet::Network { address: address.to_canonical(), prefix_len };
        network.problem().map_or(Ok(Self(network)), |problem| Err(Error::Invalid(problem)))
    }

    /// The address.
    pub fn address(&self) -> IpAddr {
        self.0.address
    }

    /// The length of the prefix.
    pub fn prefix_len(&self) -> u8 {
        self.0.prefix_len
    }
}

impl FromStr for Network {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let parts =
            text.split_once('/').and_then(|(ip, len)| ip.parse().ok().zip(len.parse().ok()));
        let unreadable = || format!("{text:?} is no address with a prefix, such as 192.0.2.1/24");
        let (address, prefix_len) = parts.ok_or_else(|| Error::Invalid(unreadable()))?;
        Self::new(address, prefix_len)
    }
}

impl fmt::Display for Network {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.address(), self.prefix_len())
    }
}

/// Where a packet goes on this link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum NextHop {
    Neighbour(IpAddr),
    /// An interface whose address is known, by datagram.
    Interface(crate::LinkAddress),
    /// An IP multicast group, or the IPv4 broadcast address.
    Group(IpAddr),
}

/// What an interface knows of its link's addresses.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Routes {
    pub(crate) networks: Vec<inet::Network>,
    pub(crate) gateways: Vec<IpAddr>,
}

impl Routes {
    pub(crate) fn addresses(&self) -> impl Iterator<Item = IpAddr> + use<'_> {
        self.networks.iter().map(|network| network.address)
    }

    pub(crate) fn has(&self, address: IpAddr) -> bool {
        self.addresses().any(|own| own == address)
    }

    pub(crate) fn is_on_link(&self, address: IpAddr) -> bool {
        self.networks.iter().any(|network| network.contains(address))
    }

    /// A destination beyond our networks goes to the gateway. With none, it is asked for itself.
    pub(crate) fn next_hop(&self, to: IpAddr) -> NextHop {
        if to.is_multicast() {
            return NextHop::Group(to);
        }
        if self.networks.iter().any(|network| network.is_broadcast(to)) {
            return NextHop::Group(Ipv4Addr::BROADCAST.into());
        }
        let gateway = self.gateways.iter().find(|gateway| gateway.is_ipv4() == to.is_ipv4());
        NextHop::Neighbour(gateway.copied().filter(|_| !self.is_on_link(to)).unwrap_or(to))
    }

    /// Our address on `peer`'s network, or else any of its family.
    pub(crate) fn source_for(&self, peer: IpAddr) -> Option<IpAddr> {
        let near = self.networks.iter().find(|network| network.contains(peer));
        near.map(|network| network.address)
            .or(self.addresses().find(|own| own.is_ipv4() == peer.is_ipv4()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_next_hop_follows_the_networks_and_the_gateway() {
        let ip = |text: &str| text.parse::<IpAddr>().unwrap();
        let networks = vec!["192.0.2.1/24".parse::<Network>().unwrap().0];
        let routes = Routes { networks, gateways: vec![ip("192.0.2.9")] };
        for (to, hop) in [
            ("192.0.2.7", NextHop::Neighbour(ip("192.0.2.7"))),
            ("198.51.100.255", NextHop::Neighbour(ip("192.0.2.9"))),
            ("2001:db8::1", NextHop::Neighbour(ip("2001:db8::1"))),
            ("192.0.2.255", NextHop::Group(ip("255.255.255.255"))),
            ("224.0.0.251", NextHop::Group(ip("224.0.0.251"))),
        ] {
            assert_eq!(routes.next_hop(ip(to)), hop);
        }
    }

    #[test]
    fn addresses_that_no_interface_can_have_are_refused() {
        for text in ["192.0.2.1", "192.0.2.1/33", "192.0.2.255/24", "ff02::1/64", "0.0.0.0/0"] {
            assert!(text.parse::<Network>().is_err(), "{text}");
        }
        assert!("192.0.2.255/31".parse::<Network>().is_ok());
    }
}
