//! Finding the next packet among a node's rings.
//!
//! A poll looks only at the *warm* rings, those in recent use, and at the node's waker. The writer
//! of a *cold* ring uses the waker, so the cost of a poll does not grow with the fabric.

use ferrib_wire::packet;
use zerocopy::FromBytes;

use super::Link;
use crate::fabric::flow_control::RxRing;
use crate::fabric::ring::{self, Head, Position};
use crate::fabric::tables::Waker;

/// Each time this many polls have found nothing, the rings that have not moved meanwhile go cold.
const POLLS_TO_COOL: u32 = 2048;
/// One that takes longer to copy than the next takes to start coming.
const LONG_PACKET: usize = 2048;

struct PacketSource {
    rx_ring: RxRing,
    /// Where the ring was when idle ones were last cooled.
    seen_at: Position,
    /// Its writer has left, so it is dropped once empty.
    closed: bool,
}

#[derive(Default)]
pub(super) struct RxRings {
    warm: Vec<PacketSource>,
    cold: Vec<PacketSource>,
    empty_polls: u32,
}

impl RxRings {
    pub fn add(&mut self, rx_ring: RxRing) {
        self.warm.push(PacketSource { rx_ring, seen_at: Position::default(), closed: false });
        // So that moving a ring between the two never allocates.
        self.warm.reserve(self.cold.len());
        self.cold.reserve(self.warm.len());
    }

    /// Lets the last packets from `port` be read, then drops its ring.
    pub fn close(&mut self, port: u8) {
        let from_port = |source: &mut PacketSource| source.rx_ring.peer.port() == port;
        self.warm.extend(self.cold.extract_if(.., from_port));
        self.warm.iter_mut().for_each(|source| source.closed |= from_port(source));
    }

    /// Drops all rings but the loopback, which moves from the port `old` to that of `waker`.
    pub fn keep_loopback(&mut self, old: u8, waker: &Waker) {
        self.warm.append(&mut self.cold);
        self.warm.retain(|source| source.rx_ring.peer.port() == old);
        self.warm.iter_mut().for_each(|source| source.rx_ring.peer = waker.clone());
    }

    /// Warms the rings whose writers have woken this node.
    pub fn warm_notified(&mut self) {
        self.warm.extend(self.cold.extract_if(.., |source| !source.rx_ring.reader.is_wanting()));
    }

    /// Cools every empty ring, and says whether that was all of them.
    pub fn cool_all(&mut self) -> bool {
        self.cool(|_| true);
        self.warm.is_empty()
    }

    #[cold]
    fn cool_idle(&mut self) {
        self.empty_polls = 0;
        self.cool(|source| {
            let position = source.rx_ring.reader.position();
            std::mem::replace(&mut source.seen_at, position) == position
        });
    }

    /// Asks the writer of each `idle` ring for a wake-up, and makes the ring cold if it is still
    /// empty then. One that is closed is dropped instead.
    fn cool(&mut self, mut idle: impl FnMut(&mut PacketSource) -> bool) {
        let cooled = self.warm.extract_if(.., |it| idle(it) && it.rx_ring.reader.want_packets());
        self.cold.extend(cooled.filter(|source| !source.closed));
    }

    #[inline(always)]
    fn find(&mut self) -> Option<(usize, Head)> {
        for (index, source) in self.warm.iter().enumerate() {
            if let Some(head) = source.rx_ring.reader.peek() {
                if head.len >= LONG_PACKET {
                    source.rx_ring.reader.prefetch_after(head.len);
                }
                return Some((index, head));
            }
        }
        if self.warm.len() > 1 {
            self.empty_polls += 1;
            if self.empty_polls == POLLS_TO_COOL {
                self.cool_idle();
            }
        }
        None
    }

    #[inline(always)]
    fn release(&mut self, index: usize, len: usize) {
        // A ring goes last whenever it returns room to its writer, so that it starves no other.
        if self.warm[index].rx_ring.release(len) {
            self.warm[index..].rotate_left(1);
        }
    }
}

impl Link {
    /// The next packet that has arrived. This also handles the switch's messages, so call it often.
    #[inline(always)]
    pub fn peek(&mut self) -> Option<Arrived<'_>> {
        if self.waker.is_woken() {
            self.handle_wake_up();
        }
        let Some((index, head)) = self.rx_rings.find() else {
            self.idle();
            return None;
        };
        let len = if head.sealed { self.verify(index, head)? } else { head.len };
        Some(Arrived { link: self, index, start: head.start, len, stored_len: head.len })
    }

    /// The length of a packet without its CRCs. If they are wrong, the packet is dropped.
    #[cold]
    fn verify(&mut self, index: usize, head: Head) -> Option<usize> {
        // SAFETY: `head` has just come from a ring that is still in `self.rx_rings`.
        let bytes = unsafe { ring::copy_out(head.start, head.len) };
        let body = packet::verify(self.layer, &bytes).ok();
        if body.is_none() {
            self.counters.rcv_errors += 1;
            self.rx_rings.release(index, head.len);
        }
        body.map(<[u8]>::len)
    }
}

/// A packet in its ring. Its sender can still change it, so check only what has been copied out.
///
/// Unless it is released, it stays in the ring.
pub struct Arrived<'a> {
    link: &'a mut Link,
    index: usize,
    start: *const u8,
    len: usize,
    stored_len: usize,
}

impl Arrived<'_> {
    /// The length in bytes.
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether the packet has no bytes at all.
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// A copy of the header at `offset`, if the packet is long enough.
    #[inline(always)]
    pub fn read<T: FromBytes>(&self, offset: usize) -> Option<T> {
        (offset.checked_add(size_of::<T>())? <= self.len).then(|| {
            // SAFETY: the range lies within the packet, which the borrowed link keeps mapped, and
            // any bytes are a `T`.
            let value = unsafe { self.start.add(offset).cast::<T>().read_unaligned() };
            // Keeps the compiler from reading the ring again in place of the copy.
            std::sync::atomic::compiler_fence(std::sync::atomic::Ordering::SeqCst);
            value
        })
    }

    /// The first of the packet's bytes.
    #[inline(always)]
    pub fn as_ptr(&self) -> *const u8 {
        self.start
    }

    /// A copy of the whole packet.
    pub fn to_vec(&self) -> Vec<u8> {
        // SAFETY: the borrowed link keeps the packet mapped.
        unsafe { ring::copy_out(self.start, self.len) }
    }

    /// Takes the packet out of its ring.
    #[inline(always)]
    pub fn release(self) {
        self.link.counters.rcv_packets += 1;
        self.link.counters.rcv_bytes += self.len as u64;
        self.link.rx_rings.release(self.index, self.stored_len);
    }
}
