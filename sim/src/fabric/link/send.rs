//! Building a packet in the ring of the port that it is for.

use std::collections::BTreeMap;
use std::ptr::NonNull;
use std::time::Instant;

use ferrib_runtime::earliest;
use ferrib_wire::Lid;
use zerocopy::{Immutable, IntoBytes};

use super::Link;
use crate::fabric::control::Message;
use crate::fabric::lane::{Inlet, Outlet, Room, Stall};
use crate::fabric::ring;
use crate::fabric::tables::{Bell, SWITCH};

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

/// The ways out of a node, by the switch port that they lead to.
pub(super) struct Outlets {
    open: Box<[Option<Outlet>; 256]>,
    /// Rings that the switch has been asked for.
    awaited: BTreeMap<u8, Stall>,
    /// The one outlet whose reader may not know of all its packets.
    unsettled: Option<u8>,
    /// Where a packet that is to be dropped is built.
    bin: Vec<u8>,
    pub retry_at: Option<Instant>,
}

impl Default for Outlets {
    fn default() -> Self {
        Self {
            open: Box::new([const { None }; 256]),
            awaited: BTreeMap::new(),
            unsettled: None,
            bin: Vec::new(),
            retry_at: None,
        }
    }
}

impl Outlets {
    pub fn open(&mut self, outlet: Outlet) {
        let port = outlet.peer.port();
        self.awaited.remove(&port);
        *self.get(port) = Some(outlet);
    }

    pub fn settle(&mut self) {
        if let Some(outlet) = self.unsettled.take().and_then(|port| self.get(port).as_ref()) {
            outlet.notify();
        }
    }

    pub fn close(&mut self, port: u8) {
        self.awaited.remove(&port);
        *self.get(port) = None;
    }

    /// Closes all but the loopback, which moves from the port `old` to that of `bell`.
    pub fn keep_loopback(&mut self, old: u8, bell: &Bell) {
        let loopback = self.get(old).take();
        *self = Self::default();
        if let Some(mut outlet) = loopback {
            outlet.peer = bell.clone();
            self.open(outlet);
        }
    }

    #[inline(always)]
    fn get(&mut self, port: u8) -> &mut Option<Outlet> {
        &mut self.open[usize::from(port)]
    }
}

impl Link {
    /// Room for a packet of exactly `len` bytes, or `None` while the way is full or being made.
    ///
    /// A packet that cannot be delivered gets room too, and is dropped and counted.
    #[inline(always)]
    pub fn reserve(&mut self, to: Destination, len: usize) -> Option<Slot<'_>> {
        let (start, port) = self.place(to, len)?;
        Some(Slot { link: self, start: start.as_ptr(), len, port })
    }

    #[inline(always)]
    fn place(&mut self, to: Destination, len: usize) -> Option<Place> {
        let (tables, own) = (self.bell.tables(), self.bell.port());
        let port = match to {
            Destination::Lid(lid) if self.up => tables.next_hop_to_lid(own, lid),
            Destination::Mac(mac) if self.up => tables.next_hop_to_mac(own, mac),
            Destination::Switch if self.up => SWITCH,
            Destination::Loopback => own,
            _ => return self.discard(len),
        };
        match self.outlets.get(port).as_ref().and_then(|outlet| outlet.writer.reserve(len)) {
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
    /// moment. The next [`Self::peek`] all but certainly notices, and [`Self::settle`] does for sure.
    #[inline(always)]
    pub fn flush(&mut self) {
        if let Some(port) = self.outlets.unsettled
            && let Some(outlet) = self.outlets.get(port)
        {
            outlet.notify_if_seen();
        }
    }

    /// Flushes, and gets ready for the next packet to the port that had the last one.
    #[inline(always)]
    pub(super) fn idle(&mut self) {
        if let Some(port) = self.outlets.unsettled
            && let Some(outlet) = self.outlets.get(port)
        {
            outlet.notify_if_seen();
            outlet.writer.prepare();
        }
    }

    /// After a packet that came alone, gets ready for the answer, whose slot then crosses between
    /// the cores while the answer is made. In a stream that would only slow the peer's polls.
    #[inline(always)]
    pub(crate) fn expect_answer(&mut self, came_alone: bool) {
        if came_alone
            && let Some(port) = self.outlets.unsettled
            && let Some(outlet) = self.outlets.get(port)
        {
            outlet.writer.claim_slot();
        }
    }

    #[cold]
    fn discard(&mut self, len: usize) -> Option<Place> {
        self.outlets.bin.resize(len, 0);
        Some((NonNull::new(self.outlets.bin.as_mut_ptr())?, NO_PORT))
    }

    #[cold]
    fn place_slowly(&mut self, port: u8, len: usize) -> Option<Place> {
        if self.outlets.get(port).is_none() && !self.outlets.awaited.contains_key(&port) {
            self.make_way(port);
        }
        let room = match self.outlets.get(port) {
            Some(outlet) => outlet.room(len, || self.runtime.now()),
            None => self.outlets.awaited.entry(port).or_default().wait(port, self.runtime.now()),
        };
        match room {
            Room::At(start) => Some((NonNull::new(start)?, port.into())),
            Room::Wait(until) => {
                self.counters.xmit_waits += 1;
                self.outlets.retry_at = earliest(self.outlets.retry_at, Some(until));
                None
            }
            // The ring could not be made, but there is still the slow way.
            Room::Never if port != SWITCH && self.outlets.get(port).is_none() => {
                self.place_slowly(SWITCH, len)
            }
            Room::Never => self.discard(len),
        }
    }

    fn make_way(&mut self, port: u8) {
        if port != self.bell.port() {
            return self.tell_switch(&Message::Connect(port));
        }
        let opened = ring::allocate().and_then(|ring| {
            self.inlets.add(Inlet::map(&ring, self.bell.clone())?);
            self.open_outlet(ring, self.bell.clone())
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
        let link = self.link;
        let Ok(port) = u8::try_from(self.port) else {
            link.counters.xmit_discards += 1;
            return;
        };
        if let Some(outlet) = link.outlets.get(port) {
            outlet.writer.commit(self.len, false);
        }
        link.counters.xmit_packets += 1;
        link.counters.xmit_bytes += self.len as u64;
        if link.outlets.unsettled != Some(port) {
            link.outlets.settle();
            link.outlets.unsettled = Some(port);
        }
    }
}
