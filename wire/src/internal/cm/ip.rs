//! The IP service (RDMA-CM): socket addresses as service IDs and private data.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use crate::mad::Record;
use crate::{ParseError, ServiceId};

crate::codes! {
    /// A range of service IDs that stand for port numbers.
    pub struct PortSpace(u16) {
        TCP = 0x0106, "TCP";
        UDP = 0x0111, "UDP";
    }
}

impl PortSpace {
    /// The service ID of a port number.
    pub const fn service_id(self, port: u16) -> ServiceId {
        ServiceId((self.0 as u64) << 16 | port as u64)
    }

    /// The space and the port number that a service ID stands for, if any.
    pub fn split(id: ServiceId) -> Option<(Self, u16)> {
        let port = id.0 as u16;
        let space = [Self::TCP, Self::UDP].into_iter().find(|space| space.service_id(port) == id);
        Some((space?, port))
    }
}

crate::record! {
    /// The header, field by field.
    pub struct IpHeaderFields(36) {
        /// Zero.
        version: u8 = 8;
        /// 4 or 6.
        ip_version: u8 = 4;
        reserved = 4;
        /// The requester's port.
        source_port: u16 = 16;
        /// Its address, as [`address_bytes`] gives it.
        source: [u8; 16] = 128;
        /// The address that it asked for, likewise.
        destination: [u8; 16] = 128;
    }
}

/// What opens the private data of a REQ or a SIDR_REQ. The destination port is in the service ID.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct IpHeader {
    source: SocketAddr,
    destination: IpAddr,
}

impl IpHeader {
    /// The size in bytes.
    pub const SIZE: usize = IpHeaderFields::SIZE;

    /// `None` if the addresses are of different families.
    pub fn new(source: SocketAddr, destination: IpAddr) -> Option<Self> {
        (source.is_ipv4() == destination.is_ipv4()).then_some(Self { source, destination })
    }

    /// The requester's address and port.
    pub fn source(&self) -> SocketAddr {
        self.source
    }

    /// The address that it asked for.
    pub fn destination(&self) -> IpAddr {
        self.destination
    }

    /// Splits private data into the header and the application's part.
    pub fn parse(data: &[u8]) -> Result<(Self, &[u8]), ParseError> {
        let rest = data.get(Self::SIZE..).ok_or(ParseError::Truncated {
            what: "the RDMA-CM header",
            needed: Self::SIZE,
            found: data.len(),
        })?;
        let header = IpHeaderFields::from_prefix(data);
        let invalid = |what, value: u8| ParseError::Invalid { what, value: value.into() };
        let address = match (header.version(), header.ip_version()) {
            (0, 4) => |[.., a, b, c, d]: [u8; 16]| IpAddr::V4(Ipv4Addr::new(a, b, c, d)),
            (0, 6) => |bytes: [u8; 16]| IpAddr::V6(Ipv6Addr::from(bytes)),
            (0, other) => return Err(invalid("the IP version of the RDMA-CM header", other)),
            (other, _) => return Err(invalid("the version of the RDMA-CM header", other)),
        };
        let source = SocketAddr::new(address(header.source()), header.source_port());
        Ok((Self { source, destination: address(header.destination()) }, rest))
    }

    /// The bytes as they are sent.
    pub fn emit(&self) -> [u8; Self::SIZE] {
        IpHeaderFields::new()
            .with_ip_version(if self.source.is_ipv4() { 4 } else { 6 })
            .with_source_port(self.source.port())
            .with_source(address_bytes(self.source.ip()))
            .with_destination(address_bytes(self.destination))
            .emit()
    }
}

/// An address as the IP service and ATS store it: IPv4 follows twelve zeros, unlike in a GID.
pub fn address_bytes(address: IpAddr) -> [u8; 16] {
    match address {
        IpAddr::V4(v4) => v4.to_ipv6_compatible().octets(),
        IpAddr::V6(v6) => v6.octets(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ipv4_addresses_follow_zeros() {
        let header = IpHeader::new("192.0.2.1:258".parse().unwrap(), [192, 0, 2, 2].into());
        let bytes = header.unwrap().emit();
        assert_eq!(bytes[..4], [0, 0x40, 1, 2]);
        assert_eq!(bytes[4..20], [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 192, 0, 2, 1]);
        assert_eq!(IpHeader::parse(&bytes), Ok((header.unwrap(), &[][..])));
    }

    #[test]
    fn foreign_private_data_is_no_header() {
        for data in [&[0; 35][..], &[0; 36], &[0x40; 36]] {
            assert!(IpHeader::parse(data).is_err());
        }
    }

    #[test]
    fn only_the_two_port_spaces_are_ports() {
        assert_eq!(PortSpace::split(ServiceId(0x0106_1c06)), Some((PortSpace::TCP, 7174)));
        assert_eq!(PortSpace::split(ServiceId(0x1000_0000_0106_1c06)), None);
    }
}
