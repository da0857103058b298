//! Socket addresses of the three families that an ID can have.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};

use ferrib_wire::internal::padded;
use ferrib_wire::{Gid, PKey, ServiceId};
use rustix::io::Errno;
use zerocopy::IntoBytes;

use super::abi::{IbAddress, Ipv4Address, Ipv6Address};
use crate::Result;

const AF_INET: u16 = libc::AF_INET as u16;
const AF_INET6: u16 = libc::AF_INET6 as u16;
const AF_IB: u16 = libc::AF_IB as u16;

#[derive(Clone, Copy, Debug, Default)]
pub enum Address {
    #[default]
    None,
    Ip(SocketAddr),
    Ib(IbAddress),
}

impl Address {
    /// The address at the start of `bytes`, which must hold all of it.
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let address = match padded(bytes) {
            0 => Self::None,
            AF_INET => {
                let Ipv4Address { port, ip, .. } = padded(bytes);
                Self::Ip((ip, u16::from_be_bytes(port)).into())
            }
            AF_INET6 => {
                let Ipv6Address { port, flow_info, ip, scope, .. } = padded(bytes);
                let port = u16::from_be_bytes(port);
                Self::Ip(SocketAddrV6::new(ip.into(), port, flow_info, scope).into())
            }
            AF_IB => Self::Ib(padded(bytes)),
            _ => return Err(Errno::INVAL),
        };
        if address.emit().len() > bytes.len() { Err(Errno::INVAL) } else { Ok(address) }
    }

    /// The same, where the program has also given the size.
    pub fn parse_sized(bytes: &[u8], size: u16) -> Result<Self> {
        let address = Self::parse(bytes)?;
        if address.emit().len() == size.into() { Ok(address) } else { Err(Errno::INVAL) }
    }

    pub fn emit(&self) -> Vec<u8> {
        let family = self.family();
        let port = self.port().to_be_bytes();
        match self {
            Self::None => Vec::new(),
            Self::Ip(SocketAddr::V4(v4)) => {
                Ipv4Address { family, port, ip: v4.ip().octets(), zero: [0; 8] }.as_bytes().into()
            }
            Self::Ip(SocketAddr::V6(v6)) => {
                let (flow_info, scope) = (v6.flowinfo(), v6.scope_id());
                Ipv6Address { family, port, flow_info, ip: v6.ip().octets(), scope }
                    .as_bytes()
                    .into()
            }
            Self::Ib(address) => address.as_bytes().into(),
        }
    }

    pub fn ib(gid: Gid, pkey: PKey, service: ServiceId) -> Self {
        Self::Ib(IbAddress {
            family: AF_IB,
            pkey: pkey.get().to_be_bytes(),
            gid: gid.0,
            service: service.0.to_be_bytes(),
            service_mask: [0xff; 8],
            ..IbAddress::default()
        })
    }

    /// The address of the same family that stands for any, with port 0.
    pub fn wildcard(&self) -> Self {
        match *self {
            Self::None => Self::None,
            Self::Ip(SocketAddr::V4(_)) => Self::Ip((Ipv4Addr::UNSPECIFIED, 0).into()),
            Self::Ip(SocketAddr::V6(_)) => Self::Ip((Ipv6Addr::UNSPECIFIED, 0).into()),
            Self::Ib(IbAddress { family, pkey, .. }) => {
                Self::Ib(IbAddress { family, pkey, ..IbAddress::default() })
            }
        }
    }

    pub fn family(&self) -> u16 {
        match self {
            Self::None => 0,
            Self::Ip(SocketAddr::V4(_)) => AF_INET,
            Self::Ip(SocketAddr::V6(_)) => AF_INET6,
            Self::Ib(_) => AF_IB,
        }
    }

    /// The host. A GID counts as an IPv6 address.
    pub fn host(&self) -> IpAddr {
        match self {
            Self::None => Ipv4Addr::UNSPECIFIED.into(),
            Self::Ip(address) => address.ip(),
            Self::Ib(address) => address.gid.into(),
        }
    }

    /// Whether it names no port of any adapter. As in Linux, loopback does not.
    pub fn is_wildcard(&self) -> bool {
        self.host().is_unspecified() || self.host().is_loopback()
    }

    pub fn port(&self) -> u16 {
        match self {
            Self::None => 0,
            Self::Ip(address) => address.port(),
            Self::Ib(address) => (address.service().0 & address.mask()) as u16,
        }
    }

    pub fn ip(&self) -> Option<SocketAddr> {
        if let Self::Ip(address) = *self { Some(address) } else { None }
    }
}

impl IbAddress {
    pub fn service(&self) -> ServiceId {
        ServiceId(u64::from_be_bytes(self.service))
    }

    /// The bits of the service ID that the program has chosen.
    pub fn mask(&self) -> u64 {
        u64::from_be_bytes(self.service_mask)
    }

    pub fn pkey(&self) -> PKey {
        PKey(u16::from_be_bytes(self.pkey))
    }
}
