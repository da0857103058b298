//! What a queue owns while the device works: the place where C keeps a `wr_id`.
//!
//! A QP fills slots and its CQ empties them, perhaps on another thread, so they form a ring with
//! one producer and one consumer. Dropping the last end drops what is left, so whoever lets the
//! device use a slot's buffer keeps an end alive until the device has stopped.

use std::cell::UnsafeCell;
use std::mem::MaybeUninit;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Weak};

use crate::{Buffer, Exposed, Operation};

/// What a work request has taken from the program.
#[derive(Debug, Default)]
pub(crate) enum Held {
    #[default]
    Nothing,
    Buffer(Buffer),
    Exposed(Exposed),
}

/// One outstanding work request.
pub(crate) struct Slot {
    pub tag: u64,
    pub held: Held,
    /// What a CQE calls the request.
    pub index: u16,
    pub operation: Operation,
    /// The device was asked for a CQE.
    pub signalled: bool,
    /// The program wants to hear of success.
    pub reported: bool,
}

impl Slot {
    #[inline(always)]
    pub(crate) fn receive(buffer: Buffer, tag: u64) -> Self {
        let (held, operation) = (Held::Buffer(buffer), Operation::Receive);
        Self { tag, held, index: 0, operation, signalled: true, reported: true }
    }
}

struct Ring {
    /// Those from `taken` up to `filled` are initialised.
    slots: Box<[UnsafeCell<MaybeUninit<Slot>>]>,
    filled: AtomicU32,
    taken: AtomicU32,
}

// SAFETY: a slot is the producer's until `filled` passes it, then the consumer's until `taken` does.
unsafe impl Sync for Ring {}

impl Ring {
    #[inline(always)]
    fn at(&self, position: u32) -> *mut Slot {
        let index = position as usize & (self.slots.len() - 1);
        // SAFETY: the length is a power of two, so the masked index is below it.
        unsafe { self.slots.get_unchecked(index) }.get().cast()
    }
}

impl Drop for Ring {
    fn drop(&mut self) {
        let (taken, filled) = (*self.taken.get_mut(), *self.filled.get_mut());
        for offset in 0..filled.wrapping_sub(taken) {
            // SAFETY: the slot is initialised, and both ends are gone.
            unsafe { self.at(taken.wrapping_add(offset)).drop_in_place() }
        }
    }
}

/// Makes a ring that holds `depth` requests.
pub(crate) fn ring(depth: u32) -> (Producer, Consumer) {
    let slots = (0..depth.next_power_of_two()).map(|_| UnsafeCell::new(MaybeUninit::uninit()));
    let ring = Arc::new(Ring { slots: slots.collect(), filled: 0.into(), taken: 0.into() });
    (Producer { ring: Arc::clone(&ring), filled: 0, depth }, Consumer { ring, taken: 0 })
}

pub(crate) struct Producer {
    ring: Arc<Ring>,
    filled: u32,
    depth: u32,
}

impl Producer {
    #[inline(always)]
    pub(crate) fn outstanding(&self) -> u32 {
        self.filled.wrapping_sub(self.ring.taken.load(Ordering::Acquire))
    }

    #[inline(always)]
    pub(crate) fn room(&self) -> u32 {
        self.depth - self.outstanding()
    }

    /// The number of the next request, which wraps.
    #[inline(always)]
    pub(crate) fn position(&self) -> u32 {
        self.filled
    }

    pub(crate) fn gauge(&self) -> Gauge {
        Gauge(Arc::downgrade(&self.ring))
    }

    /// # Safety
    ///
    /// There must be [`room`](Self::room).
    #[inline(always)]
    pub(crate) unsafe fn push(&mut self, slot: Slot) {
        // SAFETY: with room, the consumer has taken whatever was here before.
        unsafe { self.ring.at(self.filled).write(slot) };
        self.filled = self.filled.wrapping_add(1);
        self.ring.filled.store(self.filled, Ordering::Release);
    }
}

/// Lets a third party see how far the consumer has come.
pub(crate) struct Gauge(Weak<Ring>);

impl Gauge {
    pub(crate) fn is_outstanding(&self, position: u32) -> bool {
        self.0.upgrade().is_some_and(|ring| {
            let taken = ring.taken.load(Ordering::Acquire);
            position.wrapping_sub(taken) < ring.filled.load(Ordering::Acquire).wrapping_sub(taken)
        })
    }
}

pub(crate) struct Consumer {
    ring: Arc<Ring>,
    taken: u32,
}

impl Consumer {
    /// The oldest request and the newest.
    #[inline(always)]
    pub(crate) fn ends(&self) -> Option<(&Slot, &Slot)> {
        let filled = self.ring.filled.load(Ordering::Acquire);
        let (oldest, newest) = (self.ring.at(self.taken), self.ring.at(filled.wrapping_sub(1)));
        // SAFETY: both are initialised, and stay so until `take`, which needs `&mut self`.
        (filled != self.taken).then(|| unsafe { (&*oldest, &*newest) })
    }

    /// Takes the oldest request, if `accept` says so. That runs before the producer can reuse it.
    #[inline(always)]
    pub(crate) fn take_if(&mut self, accept: impl FnOnce(&Slot, &Slot) -> bool) -> Option<Slot> {
        self.ends().filter(|(oldest, newest)| accept(oldest, newest))?;
        // SAFETY: `ends` found the slot initialised, and `taken` now moves past it.
        let slot = unsafe { self.ring.at(self.taken).read() };
        self.taken = self.taken.wrapping_add(1);
        self.ring.taken.store(self.taken, Ordering::Release);
        Some(slot)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slots_cross_threads_once_and_in_order() {
        const COUNT: u64 = 5000;
        let (mut producer, mut consumer) = ring(3);
        let filling = std::thread::spawn(move || {
            for tag in 0..COUNT {
                while producer.room() == 0 {
                    std::thread::yield_now();
                }
                let (held, operation) = (Held::Nothing, Operation::Send);
                let slot = Slot { tag, held, index: 0, operation, signalled: true, reported: true };
                // SAFETY: the loop above has seen room.
                unsafe { producer.push(slot) };
            }
        });
        let taken = std::iter::repeat_with(|| consumer.take_if(|_, _| true));
        let tags = taken.inspect(|_| std::thread::yield_now()).flatten().map(|slot| slot.tag);
        assert!(tags.take(COUNT as usize).eq(0..COUNT));
        filling.join().unwrap();
        assert!(consumer.ends().is_none());
    }
}
