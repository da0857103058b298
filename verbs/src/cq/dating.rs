//! How old a peer's invalidation can be.
//!
//! A key's value comes round again, so a completion that names it proves something only if it was
//! written during the value's present use. It may have waited in its ring for any length of time,
//! and so is dated by when its place there was last seen empty.

use std::sync::atomic::{AtomicU64, Ordering};

use ferrib_hca::mlx5::queue::CompletionRing;

/// A reading of a [`KeyClock`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Moment(u64);

/// Orders the uses of a device's keys and the looks at its CQs.
#[derive(Default)]
pub(crate) struct KeyClock(AtomicU64);

impl KeyClock {
    /// A moment later than every reading so far.
    pub(crate) fn tick(&self) -> Moment {
        Moment(self.0.fetch_add(1, Ordering::SeqCst) + 1)
    }

    fn now(&self) -> Moment {
        Moment(self.0.load(Ordering::SeqCst))
    }
}

/// What a CQ remembers of its last two looks along the ring.
pub(super) struct Dating {
    /// The positions that the last look found filled, as the first and a count.
    filled: (u32, u32),
    last_look: Moment,
    look_before: Moment,
}

impl Dating {
    /// For a ring that is still empty.
    pub(super) fn new(clock: &KeyClock) -> Self {
        Self { filled: (0, 0), last_look: clock.now(), look_before: Moment::default() }
    }

    /// A moment before the entry that was consumed last was written.
    pub(super) fn date(&mut self, ring: &CompletionRing, clock: &KeyClock) -> Moment {
        let (first, count) = self.filled;
        if ring.consumed().wrapping_sub(1).wrapping_sub(first) >= count {
            self.look_before = std::mem::replace(&mut self.last_look, clock.now());
            self.filled = (ring.consumed(), ring.waiting());
        }
        self.look_before
    }
}
