//! What all members of a fabric share: the switch's forwarding tables, and a waker for each port.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64};

use ferrib_wire::Lid;
use rustix::event::{EventfdFlags, eventfd};

use super::LinkCounters;
use super::region::{Padded, Region, Shared};

/// The number of the switch's own port. Nodes have 1 to 254.
pub(super) const SWITCH: u8 = 0;

const MAC_BUCKETS: usize = 1024;

/// Only the switch writes the routes. Any value is a port, so a wrong one merely misdelivers.
#[repr(C)]
pub(super) struct Tables {
    wakers: [Padded<WakerState>; 256],
    /// All ones for a port whose unicast traffic may bypass the switch, else zero.
    direct: [AtomicU8; 256],
    /// The linear forwarding table.
    lids: [AtomicU8; 1 << 16],
    /// A cache of learnt addresses: a MAC above a port number.
    macs: [AtomicU64; MAC_BUCKETS],
    /// What the nodes at each port say that they have sent and received, in packets and bytes.
    /// The switch sees too little of it to count for itself.
    traffic: [Padded<[AtomicU64; 4]>; 256],
}

// SAFETY: it consists of atomics.
unsafe impl Shared for Tables {}

impl Tables {
    #[cfg(test)]
    pub const TRAFFIC: usize = std::mem::offset_of!(Self, traffic);

    /// Where port `from` should put a packet for `lid`: its port, or else [`SWITCH`].
    #[inline(always)]
    pub fn next_hop_to_lid(&self, from: u8, lid: Lid) -> u8 {
        self.next_hop(from, self.lids[usize::from(lid.0)].load(Relaxed))
    }

    /// Where port `from` should put a frame for `mac`: its port, or else [`SWITCH`].
    #[inline(always)]
    pub fn next_hop_to_mac(&self, from: u8, mac: [u8; 6]) -> u8 {
        let (bucket, key) = self.bucket(mac);
        let entry = bucket.load(Relaxed);
        if entry >> 8 == key { self.next_hop(from, entry as u8) } else { SWITCH }
    }

    #[inline(always)]
    fn next_hop(&self, from: u8, to: u8) -> u8 {
        let direct = |port: u8| self.direct[usize::from(port)].load(Relaxed);
        to & direct(from) & direct(to)
    }

    #[inline(always)]
    fn bucket(&self, [a, b, c, d, e, f]: [u8; 6]) -> (&AtomicU64, u64) {
        let key = u64::from_le_bytes([a, b, c, d, e, f, 0, 0]);
        (&self.macs[(key.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 54) as usize % MAC_BUCKETS], key)
    }

    /// Adds what a node has counted since `before` to its port's traffic.
    pub fn report_traffic(&self, port: u8, before: &LinkCounters, now: &LinkCounters) {
        let counts =
            |it: &LinkCounters| [it.xmit_packets, it.xmit_bytes, it.rcv_packets, it.rcv_bytes];
        let news = counts(now).into_iter().zip(counts(before)).map(|(now, before)| now - before);
        for (total, more) in self.traffic[usize::from(port)].iter().zip(news) {
            total.store(total.load(Relaxed).wrapping_add(more), Relaxed);
        }
    }

    /// A port's traffic as the switch would count it: it receives what the node sends.
    pub fn traffic(&self, port: u8) -> LinkCounters {
        let totals = self.traffic[usize::from(port)].each_ref().map(|total| total.load(Relaxed));
        let [rcv_packets, rcv_bytes, xmit_packets, xmit_bytes] = totals;
        LinkCounters { rcv_packets, rcv_bytes, xmit_packets, xmit_bytes, ..LinkCounters::default() }
    }

    pub fn set_direct(&self, port: u8, direct: bool) {
        self.direct[usize::from(port)].store(if direct { u8::MAX } else { 0 }, Relaxed);
    }

    pub fn set_lid(&self, lid: Lid, port: u8) {
        self.lids[usize::from(lid.0)].store(port, Relaxed);
    }

    pub fn set_mac(&self, mac: [u8; 6], port: u8) {
        let (bucket, key) = self.bucket(mac);
        bucket.store(key << 8 | u64::from(port), Relaxed);
    }
}

/// Only a port's owner clears these, so a sender that dies half-way cannot hide another's wake-up.
#[repr(C)]
struct WakerState {
    reasons: AtomicU32,
    asleep: AtomicU32,
}

/// Wakes a port's owner: by a word while it polls, and by an eventfd while it sleeps.
#[derive(Clone)]
pub(super) struct Waker {
    tables: Arc<Region<Tables>>,
    port: u8,
    event: Arc<OwnedFd>,
}

impl Waker {
    /// A ring has the packets or the room that the owner asked to be told of.
    pub const RINGS: u32 = 1;
    /// The control socket has a message.
    pub const MESSAGES: u32 = 2;

    /// A new waker for `port`, in place of any earlier owner's.
    pub fn new(tables: &Arc<Region<Tables>>, port: u8) -> io::Result<Self> {
        let event = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        Ok(Self::adopt(tables, port, event))
    }

    /// The waker that was made, with `event`, in another process.
    pub fn adopt(tables: &Arc<Region<Tables>>, port: u8, event: OwnedFd) -> Self {
        Self { tables: Arc::clone(tables), port, event: Arc::new(event) }
    }

    #[inline(always)]
    pub fn port(&self) -> u8 {
        self.port
    }

    #[inline(always)]
    pub fn tables(&self) -> &Arc<Region<Tables>> {
        &self.tables
    }

    #[inline(always)]
    fn state(&self) -> &WakerState {
        &self.tables.wakers[usize::from(self.port)]
    }

    #[cold]
    pub fn wake(&self, reason: u32) {
        self.state().reasons.fetch_or(reason, SeqCst);
        if self.state().asleep.load(SeqCst) != 0 {
            // The only failure is a full counter, which is readable already.
            _ = rustix::io::write(&self.event, &1_u64.to_ne_bytes());
            ferrib_runtime::note_activity();
        }
    }

    #[inline(always)]
    pub fn is_woken(&self) -> bool {
        self.state().reasons.load(Relaxed) != 0
    }

    /// Why the port was woken since the last call.
    pub fn take_reasons(&self) -> u32 {
        self.state().reasons.swap(0, SeqCst)
    }

    /// Makes the next wake-up signal the descriptor. Returns `false` if one has come already.
    pub fn sleep(&self) -> bool {
        self.state().asleep.store(1, SeqCst);
        self.state().reasons.load(SeqCst) == 0
    }

    /// Spares senders the system call.
    pub fn stay_awake(&self) {
        self.state().asleep.store(0, Relaxed);
    }

    /// Makes the descriptor unreadable, and says whether it was readable.
    pub fn clear_event(&self) -> bool {
        rustix::io::read(&self.event, &mut [0; 8]).is_ok()
    }
}

impl AsFd for Waker {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.event.as_fd()
    }
}
