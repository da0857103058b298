//! Configures an interface, as `ip link` and `ip address` do.
//!
//! tun-rs cannot stop the kernel from adding a random link-local address, for which the interface
//! would not answer. netlink-packet-route can, but is 20,000 lines for these few fixed requests.

use std::io;
use std::net::IpAddr;
use std::os::fd::OwnedFd;

use ferrib_inet::Network;

use super::netlink_message::{attribute, request, socket};

const IFLA_INET6_ADDR_GEN_MODE: u16 = 8;
const IN6_ADDR_GEN_MODE_NONE: u8 = 1;
const IFA_F_NODAD: u8 = 2;

pub(super) struct Netlink {
    socket: OwnedFd,
    pub(super) index: u32,
}

impl Netlink {
    /// Fails with `ENODEV` unless the interface exists in this thread's network namespace.
    pub(super) fn open(name: &str) -> io::Result<Self> {
        let socket = socket(None)?;
        let index = rustix::net::netdevice::name_to_index(&socket, name)?;
        Ok(Self { socket, index })
    }

    pub(super) fn set_mtu(&self, mtu: usize) -> io::Result<()> {
        self.change_link(0, &attribute(libc::IFLA_MTU, &(mtu as u32).to_ne_bytes()))
    }

    /// Keeps the kernel from inventing a link-local address. Fails if it has no IPv6.
    pub(super) fn suppress_link_local(&self) -> io::Result<()> {
        let mode = attribute(IFLA_INET6_ADDR_GEN_MODE, &[IN6_ADDR_GEN_MODE_NONE]);
        self.change_link(
            0,
            &attribute(libc::IFLA_AF_SPEC, &attribute(libc::AF_INET6 as u16, &mode)),
        )
    }

    pub(super) fn bring_up(&self) -> io::Result<()> {
        self.change_link(libc::IFF_UP as u32, &[])
    }

    pub(super) fn add_address(&self, network: Network) -> io::Result<()> {
        let flags = libc::NLM_F_CREATE | libc::NLM_F_REPLACE;
        request(&self.socket, libc::RTM_NEWADDR, flags, &address_body(self.index, network))
    }

    /// Succeeds too if the address is gone already.
    pub(super) fn remove_address(&self, network: Network) -> io::Result<()> {
        match request(&self.socket, libc::RTM_DELADDR, 0, &address_body(self.index, network)) {
            Err(error) if error.kind() == io::ErrorKind::AddrNotAvailable => Ok(()),
            outcome => outcome,
        }
    }

    /// Sets the interface flags `flags`, and the attributes.
    fn change_link(&self, flags: u32, attributes: &[u8]) -> io::Result<()> {
        let ifinfomsg = [0, self.index, flags, flags].map(u32::to_ne_bytes);
        request(
            &self.socket,
            libc::RTM_SETLINK,
            0,
            &[ifinfomsg.as_flattened(), attributes].concat(),
        )
    }
}

pub(super) fn address_body(index: u32, network: Network) -> Vec<u8> {
    let (family, octets) = match network.address {
        IpAddr::V4(v4) => (libc::AF_INET, v4.octets().to_vec()),
        IpAddr::V6(v6) => (libc::AF_INET6, v6.octets().to_vec()),
    };
    let ifaddrmsg = [[family as u8, network.prefix_len, IFA_F_NODAD, 0], index.to_ne_bytes()];
    [ifaddrmsg.as_flattened(), &attribute(libc::IFA_LOCAL, &octets)].concat()
}
