//! The addresses that the kernel has on an interface, as `ip address` and `ip monitor` see them.

use std::io;
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use ferrib_inet::Network;
use rustix::io::Errno;
use rustix::net::netlink::SocketAddrNetlink;
use rustix::net::{RecvFlags, SendFlags};

use super::netlink::{self, HEADER_LEN};

/// A busy interface looks for notifications only this often, which spares each batch a system call.
const CHECK_PERIOD: Duration = Duration::from_millis(2);
/// How many notifications are read at once.
const BATCH: usize = 256;
/// The kernel makes no part of a dump longer.
const DUMP_PART_LEN: usize = 32 << 10;
const IFADDRMSG_LEN: usize = 8;

pub(super) struct HostAddresses {
    index: u32,
    /// Gets a message for each change of any interface's addresses.
    notifications: OwnedFd,
    /// It stays in the interface's network namespace, whichever thread asks.
    queries: OwnedFd,
    /// When notifications were last looked for. `None` has the addresses read at once.
    checked: Option<Instant>,
}

impl HostAddresses {
    pub(super) fn watch(index: u32) -> io::Result<Self> {
        let notifications = netlink::socket()?;
        let groups = libc::RTMGRP_IPV4_IFADDR | libc::RTMGRP_IPV6_IFADDR;
        rustix::net::bind(&notifications, &SocketAddrNetlink::new(0, groups as u32))?;
        Ok(Self { index, notifications, queries: netlink::socket()?, checked: None })
    }

    /// Has the next [`changes`](Self::changes) read them.
    pub(super) fn invalidate(&mut self) {
        self.checked = None;
    }

    /// All the addresses, if any may have changed.
    pub(super) fn changes(&mut self, now: Instant) -> io::Result<Option<Vec<Network>>> {
        if self.checked.is_some_and(|checked| now < checked + CHECK_PERIOD) {
            return Ok(None);
        }
        let is_invalid = self.checked.replace(now).is_none();
        let is_notified = self.take_notifications();
        (is_invalid || is_notified).then(|| self.dump()).transpose()
    }

    /// Returns whether there were any. `ENOBUFS` stands for some that were lost.
    fn take_notifications(&self) -> bool {
        let take = || rustix::net::recv(&self.notifications, &mut [0; 1], RecvFlags::DONTWAIT);
        (0..BATCH).take_while(|_| matches!(take(), Ok(_) | Err(Errno::NOBUFS))).count() > 0
    }

    /// A change that disturbs the dump also brings a notification, and so another dump.
    fn dump(&self) -> io::Result<Vec<Network>> {
        let request = netlink::message(libc::RTM_GETADDR, libc::NLM_F_DUMP, &[0; IFADDRMSG_LEN]);
        rustix::net::send(&self.queries, &request, SendFlags::empty())?;
        let mut networks = Vec::new();
        let mut part = vec![0; DUMP_PART_LEN];
        loop {
            // The kernel writes each part as the one before is read.
            let (len, _) = rustix::net::recv(&self.queries, &mut part[..], RecvFlags::DONTWAIT)?;
            for (kind, body) in messages(&part[..len]) {
                match libc::c_int::from(kind) {
                    libc::NLMSG_DONE | libc::NLMSG_ERROR => {
                        let code = body.first_chunk().copied().unwrap_or_default();
                        return netlink::outcome(code).map(|()| networks);
                    }
                    _ => networks.extend(network(body, self.index)),
                }
            }
        }
    }
}

impl AsFd for HostAddresses {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.notifications.as_fd()
    }
}

/// Takes a record of `len` bytes and its padding off `bytes`. Returns what follows its header.
fn take_record<'a>(bytes: &mut &'a [u8], header_len: usize, len: usize) -> Option<&'a [u8]> {
    let body = bytes.get(header_len..len)?;
    *bytes = bytes.get(len.next_multiple_of(4)..).unwrap_or_default();
    Some(body)
}

/// The type and the body of each `nlmsghdr`.
fn messages(mut bytes: &[u8]) -> impl Iterator<Item = (u16, &[u8])> {
    std::iter::from_fn(move || {
        let (&len, rest) = bytes.split_first_chunk()?;
        let kind = u16::from_ne_bytes(*rest.first_chunk()?);
        Some((kind, take_record(&mut bytes, HEADER_LEN, u32::from_ne_bytes(len) as usize)?))
    })
}

/// The type and the value of each `rtattr`.
fn attributes(mut bytes: &[u8]) -> impl Iterator<Item = (u16, &[u8])> {
    std::iter::from_fn(move || {
        let (&len, rest) = bytes.split_first_chunk()?;
        let kind = u16::from_ne_bytes(*rest.first_chunk()?);
        Some((kind, take_record(&mut bytes, 4, u16::from_ne_bytes(len).into())?))
    })
}

/// The address in an `ifaddrmsg` and its attributes, if it is one of the interface `index`.
fn network(body: &[u8], index: u32) -> Option<Network> {
    let (&[family, prefix_len, _, _], rest) = body.split_first_chunk()?;
    let (&interface, rest) = rest.split_first_chunk()?;
    if u32::from_ne_bytes(interface) != index {
        return None;
    }
    // Where there are both, `IFA_ADDRESS` may be a peer's.
    let find = |wanted| attributes(rest).find(|&(kind, _)| kind == wanted);
    let (_, octets) = find(libc::IFA_LOCAL).or_else(|| find(libc::IFA_ADDRESS))?;
    let address = match family.into() {
        libc::AF_INET => IpAddr::from(<[u8; 4]>::try_from(octets).ok()?),
        libc::AF_INET6 => IpAddr::from(<[u8; 16]>::try_from(octets).ok()?),
        _ => return None,
    };
    Some(Network { address, prefix_len })
}

#[cfg(test)]
mod tests {
    use ferrib_fuzz::{reached, run};

    use super::*;

    #[test]
    fn fuzz_dumps() {
        let target = |input: &[u8]| {
            for network in messages(input).filter_map(|(_, body)| network(body, 7)) {
                reached(if network.address.is_ipv4() { "IPv4" } else { "IPv6" });
                assert!(input.windows(4).any(|it| it == 7u32.to_ne_bytes()));
            }
        };
        let samples = [("192.0.2.1", 24), ("2001:db8::1", 64)].map(|(address, prefix_len)| {
            let expected = Network { address: address.parse().unwrap(), prefix_len };
            let body = netlink::address_body(7, expected);
            assert_eq!((network(&body, 7), network(&body, 8)), (Some(expected), None));
            netlink::message(libc::RTM_NEWADDR, 0, &body)
        });
        run(target, &samples, 5000, &["IPv4", "IPv6"]);
    }
}
