//! The little that the interface reads of an IP packet.

use std::net::IpAddr;

use etherparse::{EtherType, Ipv4HeaderSlice, Ipv6HeaderSlice};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Addresses {
    pub(crate) source: IpAddr,
    pub(crate) destination: IpAddr,
}

impl Addresses {
    pub(crate) fn ether_type(self) -> EtherType {
        if self.source.is_ipv4() { EtherType::IPV4 } else { EtherType::IPV6 }
    }

    /// Those of a packet that starts with a whole IP header.
    pub(crate) fn of(packet: &[u8]) -> Option<Self> {
        if let Ok(ip) = Ipv4HeaderSlice::from_slice(packet) {
            let source = ip.source_addr().into();
            let destination = ip.destination_addr().into();
            return Some(Self { source, destination });
        }
        let ip = Ipv6HeaderSlice::from_slice(packet).ok()?;
        Some(Self { source: ip.source_addr().into(), destination: ip.destination_addr().into() })
    }
}
