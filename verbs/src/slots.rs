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

/// One outstanding request of a send queue.
pub(crate) struct Slot {
    pub held: Held,
    pub label: Label,
}

/// What is known of such a request.
#[derive(Clone, Copy)]
pub(crate) struct Label {
    pub tag: u64,
    /// What a CQE calls the request.
    pub index: u16,
    pub operation: Operation,
    /// The device was asked for a CQE.
    pub signalled: bool,
    /// The program wants to hear of success.
    pub reported: bool,
}

/// One posted receive.
pub(crate) struct Receive {
    pub tag: u64,
    pub buffer: Buffer,
}

struct Ring<T> {
    /// Those from `taken` up to `filled` are initialised.
    slots: Box<[UnsafeCell<MaybeUninit<T>>]>,
    mask: u32,
    filled: AtomicU32,
    taken: AtomicU32,
}

// SAFETY: a slot is the producer's until `filled` passes it, then the consumer's until `taken` does.
unsafe impl<T: Send> Sync for Ring<T> {}

impl<T> Ring<T> {
    #[inline(always)]
    fn at(&self, position: u32) -> *mut T {
        let index = (position & self.mask) as usize;
        // SAFETY: `mask` is the length less one.
        unsafe { self.slots.get_unchecked(index) }.get().cast()
    }
}

impl<T> Drop for Ring<T> {
    fn drop(&mut self) {
        let (taken, filled) = (*self.taken.get_mut(), *self.filled.get_mut());
        for offset in 0..filled.wrapping_sub(taken) {
            // SAFETY: the slot is initialised, and both ends are gone.
            unsafe { self.at(taken.wrapping_add(offset)).drop_in_place() }
        }
    }
}

/// Makes a ring that holds `depth` requests.
pub(crate) fn ring<T>(depth: u32) -> (Producer<T>, Consumer<T>) {
    let mask = depth.next_power_of_two() - 1;
    let slots = (0..=mask).map(|_| UnsafeCell::new(MaybeUninit::uninit())).collect();
    let ring = Arc::new(Ring { slots, mask, filled: 0.into(), taken: 0.into() });
    (Producer { ring: Arc::clone(&ring), filled: 0, depth }, Consumer { ring, taken: 0 })
}

pub(crate) struct Producer<T> {
    ring: Arc<Ring<T>>,
    filled: u32,
    depth: u32,
}

impl<T> Producer<T> {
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

    pub(crate) fn gauge(&self) -> Gauge<T> {
        Gauge(Arc::downgrade(&self.ring))
    }

    /// # Safety
    ///
    /// There must be [`room`](Self::room).
    #[inline(always)]
    pub(crate) unsafe fn push(&mut self, slot: T) {
        // SAFETY: with room, the consumer has taken whatever was here before.
        unsafe { self.ring.at(self.filled).write(slot) };
        self.filled = self.filled.wrapping_add(1);
        self.ring.filled.store(self.filled, Ordering::Release);
    }
}

/// Lets a third party see how far the consumer has come.
pub(crate) struct Gauge<T>(Weak<Ring<T>>);

impl<T> Gauge<T> {
    pub(crate) fn is_outstanding(&self, position: u32) -> bool {
        self.0.upgrade().is_some_and(|ring| {
            let taken = ring.taken.load(Ordering::Acquire);
            position.wrapping_sub(taken) < ring.filled.load(Ordering::Acquire).wrapping_sub(taken)
        })
    }
}

pub(crate) struct Consumer<T> {
    ring: Arc<Ring<T>>,
    taken: u32,
}

impl<T> Consumer<T> {
    /// The position of the oldest request, and how many there are.
    pub(crate) fn outstanding(&self) -> (u32, u32) {
        (self.taken, self.ring.filled.load(Ordering::Acquire).wrapping_sub(self.taken))
    }

    /// Takes the oldest request, if `accept` says so on seeing it and the newest.
    ///
    /// That runs before the producer can reuse the slot.
    #[inline(always)]
    pub(crate) fn take_if(&mut self, accept: impl FnOnce(&T, &T) -> bool) -> Option<T> {
        let (ring, taken) = (&*self.ring, self.taken);
        let filled = ring.filled.load(Ordering::Acquire);
        let (oldest, newest) = (ring.at(taken), ring.at(filled.wrapping_sub(1)));
        // SAFETY: unless the ring is empty both are initialised, and only this end takes them.
        if filled == taken || !unsafe { accept(&*oldest, &*newest) } {
            return None;
        }
        // SAFETY: the slot is initialised, and `taken` now moves past it.
        let slot = unsafe { oldest.read() };
        self.taken = taken.wrapping_add(1);
        ring.taken.store(self.taken, Ordering::Release);
        Some(slot)
    }
}

impl Consumer<Slot> {
    /// Whether a signalled request comes before the one at `index`.
    #[cold]
    pub(crate) fn has_signalled_before(&self, index: u16) -> bool {
        let (oldest, count) = self.outstanding();
        // SAFETY: the outstanding slots are initialised, and only this end takes them.
        let label = |offset| unsafe { &*self.ring.at(oldest.wrapping_add(offset)) }.label;
        (0..count).map(label).take_while(|label| label.index != index).any(|label| label.signalled)
    }

    /// Passes the requests before the one at `index` that hold nothing and end in silence.
    #[inline(always)]
    pub(crate) fn pass_silent(&mut self, index: u16) {
        let (ring, mut taken) = (&*self.ring, self.taken);
        let filled = ring.filled.load(Ordering::Acquire);
        if filled == taken {
            return;
        }
        // SAFETY: the slots from `taken` up to `filled` are initialised, and only this end takes them.
        let slot = |position| unsafe { &*ring.at(position) };
        let (oldest, newest) = (slot(taken).label.index, slot(filled.wrapping_sub(1)).label.index);
        let span = index.wrapping_sub(oldest);
        // With `index` among them, the newest is not passed.
        while span <= newest.wrapping_sub(oldest)
            && let Slot { held: Held::Nothing, label } = slot(taken)
            && label.index.wrapping_sub(oldest) < span
            && !label.signalled
        {
            taken = taken.wrapping_add(1);
        }
        self.taken = taken;
        ring.taken.store(taken, Ordering::Release);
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
                // SAFETY: the loop above has seen room.
                unsafe { producer.push(tag) };
            }
        });
        let taken = std::iter::repeat_with(|| consumer.take_if(|_, _| true));
        let tags = taken.inspect(|_| std::thread::yield_now()).flatten();
        assert!(tags.take(COUNT as usize).eq(0..COUNT));
        filling.join().unwrap();
        assert!(consumer.take_if(|_, _| true).is_none());
    }
}
