//! The addresses that the kernel has on an interface, as `ip address` and `ip monitor` see them.

use std::io;
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use ferrib_inet::Network;
use rustix::io::Errno;
use rustix::net::RecvFlags;
use rustix::net::netlink::SocketAddrNetlink;

use super::netlink_message::{dump, socket, values};

/// A busy interface looks for notifications only this often, which spares each batch a system call.
const CHECK_PERIOD: Duration = Duration::from_millis(2);
/// How many notifications are read at once.
const BATCH: usize = 256;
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
        let notifications = socket(None)?;
        let groups = libc::RTMGRP_IPV4_IFADDR | libc::RTMGRP_IPV6_IFADDR;
        rustix::net::bind(&notifications, &SocketAddrNetlink::new(0, groups as u32))?;
        Ok(Self { index, notifications, queries: socket(None)?, checked: None })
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
        let replies = dump(&self.queries, libc::RTM_GETADDR, &[0; IFADDRMSG_LEN])?;
        Ok(replies.iter().filter_map(|body| network(body, self.index)).collect())
    }
}

impl AsFd for HostAddresses {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.notifications.as_fd()
    }
}

/// The address in an `ifaddrmsg` and its attributes, if it is one of the interface `index`.
fn network(body: &[u8], index: u32) -> Option<Network> {
    let (&[family, prefix_len, _, _], rest) = body.split_first_chunk()?;
    let (&interface, rest) = rest.split_first_chunk()?;
    if u32::from_ne_bytes(interface) != index {
        return None;
    }
    // Where there are both, `IFA_ADDRESS` may be a peer's.
    let find = |wanted| values(rest, wanted).next();
    let octets = find(libc::IFA_LOCAL).or_else(|| find(libc::IFA_ADDRESS))?;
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
    use crate::tun::netlink;
    use crate::tun::netlink_message::{message, messages};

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
            message(libc::RTM_NEWADDR, 0, &body)
        });
        run(target, &samples, 5000, &["IPv4", "IPv6"]);
    }
}
