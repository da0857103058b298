//! What a queue owns while the device works: the place where C keeps a `wr_id`.
//!
//! A QP fills slots and its CQ empties them, perhaps on another thread, so they form a ring with
//! one producer and one consumer. Dropping the last end drops what is left, so whoever lets the
//! device use a slot's buffer keeps an end alive until the device has stopped.

use std::cell::UnsafeCell;
use std::mem::MaybeUninit;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, Weak};

use ferrib_hca::provider::SendIndex;

use crate::{Buffer, Exposed, Operation, lock};

/// What a work request has taken from the program.
#[derive(Debug, Default)]
pub(crate) enum Held {
    #[default]
    Nothing,
    /// In a slot it may [stand in for a span](Buffer::stand_in_for). A variant for that would keep
    /// every completion out of registers.
    Buffer(Buffer),
    Exposed(Exposed),
}

impl Held {
    /// What may go in a completion.
    pub fn without_stand_in(self) -> Self {
        match self {
            Self::Buffer(buffer) if buffer.capacity() == 0 => Self::Nothing,
            held => held,
        }
    }
}

/// One outstanding request of a send queue.
pub(crate) struct SendSlot {
    pub held: Held,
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
    /// It is `reported`, and its completion takes what it holds as that is.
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

    pub(crate) fn observer(&self) -> Observer<T> {
        Observer(Arc::downgrade(&self.ring))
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
    taken: u32,
}

impl<T> Consumer<T> {
    /// The position of the oldest request, and how many there are.
    pub(crate) fn outstanding(&self) -> (u32, u32) {
        (self.taken, self.ring.filled.load(Ordering::Acquire).wrapping_sub(self.taken))
    }

    /// Says once that the queue was started again before its oldest request was posted.
    #[cold]
    pub(crate) fn take_restart(&self) -> bool {
        let mut restarted_at = lock(&self.ring.restarted_at);
        let (oldest, count) = self.outstanding();
        restarted_at.take_if(|at| !(1..=count).contains(&at.wrapping_sub(oldest))).is_some()
    }

    /// Takes the oldest request, if `accept` says so on seeing it and the newest.
    ///
    /// That runs before the producer can reuse the slot.
    #[inline(always)]
    pub(crate) fn take_if(&mut self, accept: impl FnOnce(&T, &T) -> bool) -> Option<T> {
        let ring = &*self.ring;
        let taken = self.taken;
        let filled = ring.filled.load(Ordering::Acquire);
        let oldest = ring.at(taken);
        let newest = ring.at(filled.wrapping_sub(1));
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

impl Consumer<SendSlot> {
    /// Whether a signalled request comes before the one at `index`.
    #[cold]
    pub(crate) fn has_signalled_before(&self, index: SendIndex) -> bool {
        let (oldest, count) = self.outstanding();
        // SAFETY: the outstanding slots are initialised, and only this end takes them.
        let info = |offset| unsafe { &*self.ring.at(oldest.wrapping_add(offset)) }.info;
        (0..count).map(info).take_while(|info| info.index != index).any(|info| info.signalled)
    }

    /// Drops the oldest requests, up to the one at `index`, while they are unsignalled and hold
    /// nothing. The program hears of none of those.
    #[inline(always)]
    pub(crate) fn skip_unreported(&mut self, index: SendIndex) {
        let ring = &*self.ring;
        let mut taken = self.taken;
        let filled = ring.filled.load(Ordering::Acquire);
        if filled == taken {
            return;
        }
        // SAFETY: the slots from `taken` up to `filled` are initialised, and only this end takes them.
        let slot = |position| unsafe { &*ring.at(position) };
        let oldest = slot(taken).info.index;
        let newest = slot(filled.wrapping_sub(1)).info.index;
        let distance = index.distance_from(oldest);
        // If `index` is outstanding, the loop stops there at the latest.
        while distance <= newest.distance_from(oldest)
            && let SendSlot { held: Held::Nothing, info } = slot(taken)
            && info.index.distance_from(oldest) < distance
            && !info.signalled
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
