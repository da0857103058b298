//! Configures an interface, as `ip link` and `ip address` do.
//!
//! tun-rs cannot stop the kernel from adding a random link-local address, for which the interface
//! would not answer. netlink-packet-route can, but is 20,000 lines for these few fixed requests.

use std::io;
use std::net::IpAddr;
use std::os::fd::OwnedFd;

use ferrib_inet::Network;
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};

pub(super) const HEADER_LEN: usize = 16;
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
        let socket = socket()?;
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
        self.request(libc::RTM_NEWADDR, flags, &address_body(self.index, network))
    }

    /// Succeeds too if the address is gone already.
    pub(super) fn remove_address(&self, network: Network) -> io::Result<()> {
        match self.request(libc::RTM_DELADDR, 0, &address_body(self.index, network)) {
            Err(error) if error.kind() == io::ErrorKind::AddrNotAvailable => Ok(()),
            outcome => outcome,
        }
    }

    /// Sets the interface flags `flags`, and the attributes.
    fn change_link(&self, flags: u32, attributes: &[u8]) -> io::Result<()> {
        let ifinfomsg = [0, self.index, flags, flags].map(u32::to_ne_bytes);
        self.request(libc::RTM_SETLINK, 0, &[ifinfomsg.as_flattened(), attributes].concat())
    }

    /// The kernel has answered by the time that the request is sent.
    fn request(&self, kind: u16, flags: libc::c_int, body: &[u8]) -> io::Result<()> {
        let message = message(kind, flags | libc::NLM_F_ACK, body);
        rustix::net::send(&self.socket, &message, SendFlags::empty())?;
        let mut answer = [[0; 4]; HEADER_LEN / 4 + 1];
        rustix::net::recv(&self.socket, answer.as_flattened_mut(), RecvFlags::DONTWAIT)?;
        outcome(answer[HEADER_LEN / 4])
    }
}

/// A routing socket in this thread's network namespace.
pub(super) fn socket() -> io::Result<OwnedFd> {
    let family = AddressFamily::NETLINK;
    Ok(rustix::net::socket_with(family, SocketType::RAW, SocketFlags::CLOEXEC, None)?)
}

pub(super) fn message(kind: u16, flags: libc::c_int, body: &[u8]) -> Vec<u8> {
    let len = ((HEADER_LEN + body.len()) as u32).to_ne_bytes();
    let flags = ((flags | libc::NLM_F_REQUEST) as u16).to_ne_bytes();
    [&len[..], &kind.to_ne_bytes(), &flags, &[0; 8], body].concat()
}

/// What the code that ends an answer says.
pub(super) fn outcome(code: [u8; 4]) -> io::Result<()> {
    match i32::from_ne_bytes(code) {
        0 => Ok(()),
        negative => Err(io::Error::from_raw_os_error(-negative)),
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

fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let len = (4 + value.len()) as u16;
    let mut bytes = [&len.to_ne_bytes(), &kind.to_ne_bytes(), value].concat();
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes
}
