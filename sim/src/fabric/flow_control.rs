//! The two ends of a ring, each with the waker of the other: flow control and wake-ups.

use std::io;
use std::os::fd::AsFd;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::fence;
use std::time::{Duration, Instant};

use super::ring::{MAX_PACKET, Reader, Writer};
use super::tables::{SWITCH, Waker};

/// How long a receiver that takes nothing holds back its senders. OpenSM gives switches as much.
pub(super) const HEAD_OF_QUEUE_LIFETIME: Duration = Duration::from_secs(1);

/// What becomes of a packet that found no room at first.
pub(super) enum Room {
    /// Build it here.
    At(*mut u8),
    /// Try again when woken, or else at this time.
    Wait(Instant),
    /// Drop it.
    Never,
}

/// Times how long a ring has been blocked.
#[derive(Default)]
pub(super) struct Stall(Option<Instant>);

impl Stall {
    pub fn wait(&mut self, port: u8, now: Instant) -> Room {
        // The switch may itself be blocked for a lifetime, by a packet for another port.
        let lifetimes = if port == SWITCH { 4 } else { 1 };
        let end = *self.0.get_or_insert(now + HEAD_OF_QUEUE_LIFETIME * lifetimes);
        if now < end { Room::Wait(end) } else { Room::Never }
    }
}

/// The writing end of a ring to one port.
pub(super) struct TxRing {
    pub writer: Writer,
    pub peer: Waker,
    stall: Stall,
}

impl TxRing {
    pub fn map(ring: impl AsFd, peer: Waker) -> io::Result<Self> {
        Ok(Self { writer: Writer::map(ring)?, peer, stall: Stall::default() })
    }

    /// Finds room for `len` bytes. The clock is read only if there is none.
    pub fn room(&mut self, len: usize, now: impl FnOnce() -> Instant) -> Room {
        if len > MAX_PACKET {
            return Room::Never;
        }
        let found = self.writer.reserve(len).or_else(|| self.look_again(len)).or_else(|| {
            self.notify();
            self.writer.want_room();
            self.look_again(len)
        });
        found.map_or_else(|| self.stall.wait(self.peer.port(), now()), Room::At)
    }

    fn look_again(&mut self, len: usize) -> Option<*mut u8> {
        if self.writer.refresh() {
            self.stall = Stall::default();
        }
        self.writer.reserve(len)
    }

    /// Tells the receiver of committed packets, if it is not looking for them.
    pub fn notify(&self) {
        self.writer.end_train();
        // The receiver stores its request and then looks for packets; we have stored a packet and
        // now look for a request. With a fence between the two steps on each side, one sees the other.
        fence(SeqCst);
        self.notify_if_seen();
    }

    /// The same, unless the receiver's request is still on its way to this CPU.
    #[inline(always)]
    pub fn notify_if_seen(&self) {
        self.writer.end_train();
        if self.writer.reader_must_be_told() {
            self.peer.wake(Waker::RINGS);
        }
    }
}

/// The reading end of a ring from one port.
pub(super) struct RxRing {
    pub reader: Reader,
    pub peer: Waker,
}

impl RxRing {
    pub fn map(ring: impl AsFd, peer: Waker) -> io::Result<Self> {
        Ok(Self { reader: Reader::map(ring)?, peer })
    }

    /// Moves past the packet at the head. Room goes back to the writer in batches, and this says
    /// whether one has just ended.
    #[inline(always)]
    pub fn release(&mut self, len: usize) -> bool {
        let batch_ended = self.reader.release(len);
        if batch_ended && self.reader.publish() {
            self.peer.wake(Waker::RINGS);
        }
        batch_ended
    }
}
