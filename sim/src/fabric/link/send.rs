//! Building a packet in the ring of the port that it is for.

use std::collections::BTreeMap;
use std::ptr::NonNull;
use std::time::Instant;

use ferrib_runtime::earliest;
use ferrib_wire::Lid;
use zerocopy::{Immutable, IntoBytes};

use super::Link;
use crate::fabric::control::Message;
use crate::fabric::flow_control::{Room, RxRing, Stall, TxRing};
use crate::fabric::ring;
use crate::fabric::tables::{SWITCH, Waker};

/// Where a packet is to go.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Destination {
    /// A port or a group on InfiniBand. A group's packets do not return to their sender.
    Lid(Lid),
    /// A port or a group on Ethernet. A group's frames do not return to their sender.
    Mac([u8; 6]),
    /// The other end of the cable, for a directed route.
    Switch,
    /// This node, whether or not the link is up.
    Loopback,
}

/// Where a packet is built, and the port that it is for. Two whole words, so that it stays in
/// registers: on the stack, reading a word back from single bytes waits for every earlier store.
type Place = (NonNull<u8>, usize);
/// The port of a packet that is dropped.
const NO_PORT: usize = usize::MAX;

/// The rings out of a node, by the switch port that they lead to.
pub(super) struct TxRings {
    open: Box<[Option<TxRing>; 256]>,
    /// Rings that the switch has been asked for.
    awaited: BTreeMap<u8, Stall>,
    /// The one ring whose reader may not know of all its packets.
    unsynced: Option<u8>,
    /// Where a packet that is to be dropped is built.
    discard_buffer: Vec<u8>,
    pub retry_at: Option<Instant>,
}

impl Default for TxRings {
    fn default() -> Self {
        Self {
            open: Box::new([const { None }; 256]),
            awaited: BTreeMap::new(),
            unsynced: None,
            discard_buffer: Vec::new(),
            retry_at: None,
        }
    }
}

impl TxRings {
    pub fn open(&mut self, tx_ring: TxRing) {
        let port = tx_ring.peer.port();
        self.awaited.remove(&port);
        *self.get(port) = Some(tx_ring);
    }

    pub fn sync(&mut self) {
        if let Some(tx_ring) = self.unsynced.take().and_then(|port| self.get(port).as_ref()) {
            tx_ring.notify();
        }
    }

    pub fn close(&mut self, port: u8) {
        self.awaited.remove(&port);
        *self.get(port) = None;
    }

    /// Closes all but the loopback, which moves from the port `old` to that of `waker`.
    pub fn keep_loopback(&mut self, old: u8, waker: &Waker) {
        let loopback = self.get(old).take();
        *self = Self::default();
        if let Some(mut tx_ring) = loopback {
            tx_ring.peer = waker.clone();
            self.open(tx_ring);
        }
    }

    #[inline(always)]
    fn get(&mut self, port: u8) -> &mut Option<TxRing> {
        &mut self.open[usize::from(port)]
    }
}

impl Link {
    /// Room for a packet of exactly `len` bytes, or `None` while the ring is full or being made.
    ///
    /// A packet that cannot be delivered gets room too, and is dropped and counted.
    #[inline(always)]
    pub fn reserve(&mut self, to: Destination, len: usize) -> Option<Slot<'_>> {
        let (start, port) = self.place(to, len)?;
        Some(Slot { link: self, start: start.as_ptr(), len, port })
    }

    #[inline(always)]
    fn place(&mut self, to: Destination, len: usize) -> Option<Place> {
        let tables = self.waker.tables();
        let own = self.waker.port();
        let port = match to {
            Destination::Lid(lid) if self.up => tables.next_hop_to_lid(own, lid),
            Destination::Mac(mac) if self.up => tables.next_hop_to_mac(own, mac),
            Destination::Switch if self.up => SWITCH,
            Destination::Loopback => own,
            _ => return self.discard(len),
        };
        match self.tx_rings.get(port).as_ref().and_then(|tx_ring| tx_ring.writer.reserve(len)) {
            Some(start) => Some((NonNull::new(start)?, port.into())),
            None => self.place_slowly(port, len),
        }
    }

    /// Copies a whole packet into the link. Returns `false` if it must be offered again.
    pub fn send(&mut self, to: Destination, packet: &[u8]) -> bool {
        let Some(mut slot) = self.reserve(to, packet.len()) else { return false };
        slot.write(0, packet);
        slot.commit();
        true
    }

    /// Wakes whoever sleeps on the packets that were committed. Call it after each batch.
    ///
    /// It spares the sender a fence, and so can miss a receiver that is falling asleep at this very
    /// moment. The next [`Self::peek`] all but certainly notices, and [`Self::sync`] does for sure.
    #[inline(always)]
    pub fn flush(&mut self) {
        if let Some(port) = self.tx_rings.unsynced
            && let Some(tx_ring) = self.tx_rings.get(port)
        {
            tx_ring.notify_if_seen();
        }
    }

    /// Flushes, and gets ready for the next packet to the port that had the last one.
    #[inline(always)]
    pub(super) fn idle(&mut self) {
        if let Some(port) = self.tx_rings.unsynced
            && let Some(tx_ring) = self.tx_rings.get(port)
        {
            tx_ring.notify_if_seen();
            tx_ring.writer.prepare();
        }
    }

    /// After a packet that came alone, prefetches the next slot to the port last sent to, so that its
    /// cache line arrives while the reply is made. In a stream that would only slow the peer's polls.
    #[inline(always)]
    pub(crate) fn prefetch_for_reply(&mut self, came_alone: bool) {
        if came_alone
            && let Some(port) = self.tx_rings.unsynced
            && let Some(tx_ring) = self.tx_rings.get(port)
        {
            tx_ring.writer.prefetch_slot();
        }
    }

    #[cold]
    fn discard(&mut self, len: usize) -> Option<Place> {
        self.tx_rings.discard_buffer.resize(len, 0);
        Some((NonNull::new(self.tx_rings.discard_buffer.as_mut_ptr())?, NO_PORT))
    }

    #[cold]
    fn place_slowly(&mut self, port: u8, len: usize) -> Option<Place> {
        if self.tx_rings.get(port).is_none() && !self.tx_rings.awaited.contains_key(&port) {
            self.request_ring(port);
        }
        let room = match self.tx_rings.get(port) {
            Some(tx_ring) => tx_ring.room(len, || self.runtime.now()),
            None => self.tx_rings.awaited.entry(port).or_default().wait(port, self.runtime.now()),
        };
        match room {
            Room::At(start) => Some((NonNull::new(start)?, port.into())),
            Room::Wait(until) => {
                self.counters.xmit_waits += 1;
                self.tx_rings.retry_at = earliest(self.tx_rings.retry_at, Some(until));
                None
            }
            // The ring could not be made, but the switch can still forward the packet.
            Room::Never if port != SWITCH && self.tx_rings.get(port).is_none() => {
                self.place_slowly(SWITCH, len)
            }
            Room::Never => self.discard(len),
        }
    }

    fn request_ring(&mut self, port: u8) {
        if port != self.waker.port() {
            return self.tell_switch(&Message::Connect(port));
        }
        let opened = ring::allocate().and_then(|ring| {
            self.rx_rings.add(RxRing::map(&ring, self.waker.clone())?);
            self.open_tx_ring(ring, self.waker.clone())
        });
        if let Err(error) = opened {
            tracing::error!("node {} cannot make its loopback ring: {error}", self.name);
        }
    }
}

/// Room for one packet. Dropping it sends nothing.
pub struct Slot<'a> {
    link: &'a mut Link,
    start: *mut u8,
    len: usize,
    port: usize,
}

impl Slot<'_> {
    /// Stores a header or some bytes. Panics if they end beyond the reserved length.
    #[inline(always)]
    pub fn write<T: IntoBytes + Immutable + ?Sized>(&mut self, offset: usize, value: &T) {
        let bytes = value.as_bytes();
        assert!(offset <= self.len && bytes.len() <= self.len - offset);
        // SAFETY: the range lies within the slot, which the borrowed link keeps mapped, and no
        // reference such as `value` ever points into a slot.
        unsafe { self.start.add(offset).copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
    }

    /// The first of the reserved bytes. Another process can see and change them.
    #[inline(always)]
    pub fn as_mut_ptr(&mut self) -> *mut u8 {
        self.start
    }

    /// Sends the packet.
    #[inline(always)]
    pub fn commit(self) {
        self.commit_with(false);
    }

    /// The same. If it `is_unfenced`, it may wait for the link's [flush](Link::flush).
    #[inline(always)]
    pub(crate) fn commit_with(self, is_unfenced: bool) {
        let link = self.link;
        let Ok(port) = u8::try_from(self.port) else {
            ring::fence_streams();
            link.counters.xmit_discards += 1;
            return;
        };
        match link.tx_rings.get(port) {
            Some(tx_ring) if is_unfenced => tx_ring.writer.commit_to_train(self.len),
            Some(tx_ring) => tx_ring.writer.commit(self.len, false),
            None => {}
        }
        link.counters.xmit_packets += 1;
        link.counters.xmit_bytes += self.len as u64;
        if link.tx_rings.unsynced != Some(port) {
            link.tx_rings.sync();
            link.tx_rings.unsynced = Some(port);
        }
    }
}
