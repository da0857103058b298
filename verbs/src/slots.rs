//! What a queue owns while the device works: the place where C keeps a `wr_id`.
//!
//! A QP fills slots and its CQ empties them, perhaps on another thread, so they form a ring with
//! one producer and one consumer. Dropping the last end drops what is left, so whoever lets the
//! device use a slot's buffer keeps an end alive until the device has stopped.

use std::cell::UnsafeCell;
use std::mem::MaybeUninit;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, Weak};

use ferrib_hca::provider::SendIndex;

use crate::{Buffer, Exposed, Operation, lock};

/// One outstanding request of a send queue, with what it has taken from the program.
pub(crate) struct SendSlot {
    /// It may [stand in for a span](Buffer::stand_in_for).
    pub buffer: Option<Buffer>,
    /// Only an invalidation has this.
    pub exposed: Option<Exposed>,
    pub info: SendInfo,
}

/// What is known of such a request.
#[derive(Clone, Copy)]
pub(crate) struct SendInfo {
    pub tag: u64,
    /// What a completion calls the request.
    pub index: SendIndex,
    pub operation: Operation,
    /// The device was asked for a completion.
    pub signalled: bool,
    /// The program wants to hear of success. Others are `signalled` only to free slots.
    pub reported: bool,
    /// It is `reported`, has no key, and its completion takes its buffer as that is.
    pub is_plain: bool,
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
    /// The position of the first request after the queue was last started again, until the
    /// consumer has asked about it.
    restarted_at: Mutex<Option<u32>>,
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
        let taken = *self.taken.get_mut();
        let filled = *self.filled.get_mut();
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
    let ring = Arc::new(Ring {
        slots,
        mask,
        filled: 0.into(),
        taken: 0.into(),
        restarted_at: Mutex::default(),
    });
    let producer = Producer { ring: Arc::clone(&ring), filled: 0, limit: depth, depth };
    (producer, Consumer { ring })
}

pub(crate) struct Producer<T> {
    ring: Arc<Ring<T>>,
    filled: u32,
    /// How far `filled` could go when the consumer's progress was last looked at.
    limit: u32,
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

    /// Whether there is any [`room`](Self::room).
    #[inline(always)]
    pub(crate) fn has_room(&mut self) -> bool {
        if self.filled == self.limit {
            std::hint::cold_path();
            self.limit = self.ring.taken.load(Ordering::Acquire).wrapping_add(self.depth);
        }
        self.filled != self.limit
    }

    /// The number of the next request, which wraps.
    #[inline(always)]
    pub(crate) fn position(&self) -> u32 {
        self.filled
    }

    pub(crate) fn observer(&self) -> Observer<T> {
        Observer(Arc::downgrade(&self.ring))
    }

    /// # Safety
    ///
    /// [`has_room`](Self::has_room) must have said so since the last call.
    #[inline(always)]
    pub(crate) unsafe fn push(&mut self, slot: T) {
        // SAFETY: with room, the consumer has taken whatever was here before.
        unsafe { self.ring.at(self.filled).write(slot) };
        self.filled = self.filled.wrapping_add(1);
        self.ring.filled.store(self.filled, Ordering::Release);
    }
}

/// A view of the ring for those who neither fill nor empty it.
pub(crate) struct Observer<T>(Weak<Ring<T>>);

impl<T> Observer<T> {
    pub(crate) fn is_outstanding(&self, position: u32) -> bool {
        self.0.upgrade().is_some_and(|ring| {
            let taken = ring.taken.load(Ordering::Acquire);
            position.wrapping_sub(taken) < ring.filled.load(Ordering::Acquire).wrapping_sub(taken)
        })
    }

    /// Notes that the queue works again, from the next request on.
    pub(crate) fn note_restart(&self) {
        if let Some(ring) = self.0.upgrade() {
            *lock(&ring.restarted_at) = Some(ring.filled.load(Ordering::Acquire));
        }
    }
}

pub(crate) struct Consumer<T> {
    ring: Arc<Ring<T>>,
}

impl<T> Consumer<T> {
    /// Of a ring that nobody fills.
    pub(crate) fn idle() -> Self {
        ring(1).1
    }

    /// The position of the oldest request, and how many there are.
    pub(crate) fn outstanding(&self) -> (u32, u32) {
        let taken = self.ring.taken.load(Ordering::Relaxed);
        (taken, self.ring.filled.load(Ordering::Acquire).wrapping_sub(taken))
    }

    /// Says once that the queue was started again before its oldest request was posted.
    #[cold]
    pub(crate) fn take_restart(&self) -> bool {
        let mut restarted_at = lock(&self.ring.restarted_at);
        let (oldest, count) = self.outstanding();
        restarted_at.take_if(|at| !(1..=count).contains(&at.wrapping_sub(oldest))).is_some()
    }

    /// The oldest request.
    #[inline(always)]
    pub(crate) fn oldest(&mut self) -> Option<Oldest<'_, T>> {
        let ring = &*self.ring;
        let position = ring.taken.load(Ordering::Relaxed);
        let is_filled = ring.filled.load(Ordering::Acquire) != position;
        is_filled.then(|| Oldest { slot: ring.at(position), position, ring })
    }
}

/// A request that is still in its slot, which the producer therefore cannot reuse.
pub(crate) struct Oldest<'a, T> {
    /// It is initialised, and the consumer's alone.
    slot: *mut T,
    position: u32,
    ring: &'a Ring<T>,
}

impl<T> Oldest<'_, T> {
    /// Empties the slot.
    #[inline(always)]
    pub(crate) fn take(self) -> T {
        // SAFETY: the slot is initialised, and `taken` now moves past it.
        let slot = unsafe { self.slot.read() };
        self.ring.taken.store(self.position.wrapping_add(1), Ordering::Release);
        slot
    }

    /// The request that was posted last, which may be this one.
    #[inline(always)]
    pub(crate) fn newest(&self) -> &T {
        // SAFETY: the slots up to `filled` are initialised, and only this end takes them.
        unsafe { &*self.ring.at(self.ring.filled.load(Ordering::Acquire).wrapping_sub(1)) }
    }
}

impl<T> Deref for Oldest<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: the slot is initialised, and this value has borrowed the consumer.
        unsafe { &*self.slot }
    }
}

impl<T> DerefMut for Oldest<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: as for `deref`.
        unsafe { &mut *self.slot }
    }
}

impl Oldest<'_, SendSlot> {
    /// Drops it and moves to the next, if it is unsignalled, holds nothing, and comes before the
    /// request at `index`. The program hears nothing of it.
    #[inline(always)]
    pub(crate) fn skip_unreported(&mut self, index: SendIndex) -> bool {
        let SendSlot { buffer: None, info, .. } = **self else { return false };
        if info.signalled
            || info.index == index
            || !index.is_among(info.index, self.newest().info.index)
        {
            return false;
        }
        // It is not the newest, or `index` would have been its own.
        self.position = self.position.wrapping_add(1);
        self.slot = self.ring.at(self.position);
        self.ring.taken.store(self.position, Ordering::Release);
        true
    }
}

impl Consumer<SendSlot> {
    /// Whether a signalled request comes before the one at `index`.
    #[cold]
    pub(crate) fn has_signalled_before(&self, index: SendIndex) -> bool {
        let (oldest, count) = self.outstanding();
        // SAFETY: the outstanding slots are initialised, and only this end takes them.
        let info = |offset| unsafe { &*self.ring.at(oldest.wrapping_add(offset)) }.info;
        (0..count).map(info).take_while(|info| info.index != index).any(|info| info.signalled)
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
                while !producer.has_room() {
                    std::thread::yield_now();
                }
                // SAFETY: the loop above has seen room.
                unsafe { producer.push(tag) };
            }
        });
        let taken = std::iter::repeat_with(|| consumer.oldest().map(Oldest::take));
        let tags = taken.inspect(|_| std::thread::yield_now()).flatten();
        assert!(tags.take(COUNT as usize).eq(0..COUNT));
        filling.join().unwrap();
        assert!(consumer.oldest().is_none());
    }
}
