//! What a server has leased, and for how long.

use std::fmt;
use std::net::Ipv4Addr;
use std::time::{Duration, Instant};

use ferrib_inet as inet;

use super::Reply;
use crate::Network;

/// A shorter lease would keep the client and the server busy with renewals.
const SHORTEST: Duration = Duration::from_secs(10);

/// An address from a DHCP server.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lease {
    pub(super) address: Ipv4Addr,
    prefix_len: u8,
    router: Option<Ipv4Addr>,
    server: Ipv4Addr,
}

impl Lease {
    /// The address, with its prefix.
    pub fn network(&self) -> Network {
        Network(inet::Network { address: self.address.into(), prefix_len: self.prefix_len })
    }

    /// The first router that the server named, if that is on the network.
    pub fn router(&self) -> Option<Ipv4Addr> {
        self.router
    }

    /// The server.
    pub fn server(&self) -> Ipv4Addr {
        self.server
    }

    /// What an offer or an acknowledgement gives, or why no interface can use that.
    pub(super) fn of(reply: &Reply) -> Result<Self, String> {
        let &Reply { address, server, .. } = reply;
        let prefix_len = reply.mask.map_or(Ok(class_prefix_len(address)), mask_prefix_len)?;
        let network = Network::new(address.into(), prefix_len).map_err(|it| it.to_string())?;
        if !inet::is_unicast(server.into()) || server == address {
            return Err(format!("{server} cannot be the server's address"));
        }
        if reply.lease_time.is_none_or(|time| time < SHORTEST) {
            return Err(format!("a lease must last at least {SHORTEST:?}"));
        }
        let is_gateway = |&it: &Ipv4Addr| inet::problem(&[network.0], &[it.into()]).is_none();
        Ok(Self { address, prefix_len, router: reply.router.filter(is_gateway), server })
    }
}

impl fmt::Display for Lease {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} from {}", self.network(), self.server)?;
        self.router.map_or(Ok(()), |router| write!(f, ", with the router {router}"))
    }
}

fn mask_prefix_len(mask: Ipv4Addr) -> Result<u8, String> {
    let ones = mask.to_bits().leading_ones();
    let is_prefix = ones > 0 && ones == mask.to_bits().count_ones();
    is_prefix.then_some(ones as u8).ok_or_else(|| format!("{mask} is no subnet mask"))
}

fn class_prefix_len(address: Ipv4Addr) -> u8 {
    match address.to_bits().leading_ones() {
        0 => 8,
        1 => 16,
        _ => 24,
    }
}

/// A lease with its times (RFC 2131, 4.4.5).
#[derive(Clone, Copy, Debug)]
pub(super) struct Binding {
    pub(super) lease: Lease,
    pub(super) t1: Instant,
    pub(super) t2: Instant,
    pub(super) expiry: Instant,
}

impl Binding {
    /// The times count from the request. One that never ends, 2^32 - 1 s, needs no special case.
    pub(super) fn new(
        lease: Lease,
        ack: &Reply,
        requested: Instant,
        random: &mut fastrand::Rng,
    ) -> Self {
        let time = ack.lease_time.unwrap_or(SHORTEST);
        let before = |limit| move |it: &Duration| !it.is_zero() && *it < limit;
        let t2 = ack.t2.filter(before(time)).unwrap_or(time * 7 / 8);
        let t1 = [ack.t1, Some(time / 2)].into_iter().flatten().find(before(t2)).unwrap_or(t2 / 2);
        // Hosts that boot together then do not renew together.
        let early = 1.0 - random.f64() / 32.0;
        let [t1, t2] = [t1, t2].map(|it| requested + it.mul_f64(early));
        Self { lease, t1, t2, expiry: requested + time }
    }
}
