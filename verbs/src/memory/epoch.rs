//! How old a peer's invalidation can be.
//!
//! A key's value comes round again, so a completion that names it proves something only if the
//! invalidation happened during the value's present use. A message can invalidate nothing before its
//! receive has been posted, so the time of that posting is the bound. It rests on no order or
//! promptness of the device's.

use std::sync::atomic::{AtomicU64, Ordering};

use crate::slots::{Consumer, Receive};

/// A reading of a [`KeyClock`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct KeyEpoch(pub u64);

/// Orders the uses of a device's keys and the posting of its receives.
#[derive(Default)]
pub(crate) struct KeyClock(AtomicU64);

impl KeyClock {
    /// Begins an epoch that is later than every reading so far.
    pub(crate) fn tick(&self) -> KeyEpoch {
        KeyEpoch(self.0.fetch_add(1, Ordering::SeqCst) + 1)
    }

    #[inline]
    pub(crate) fn now(&self) -> KeyEpoch {
        KeyEpoch(self.0.load(Ordering::SeqCst))
    }
}

/// When a QP's receives were posted. The CQ works this out, so that posting pays nothing for it.
pub(crate) struct ReceiveEpochs {
    /// Began before any outstanding receive was posted.
    older: KeyEpoch,
    /// Began before the receives from position `newer_from` on were posted.
    newer: KeyEpoch,
    newer_from: u32,
}

impl ReceiveEpochs {
    /// For a queue that has had no receive yet.
    pub(crate) fn new(clock: &KeyClock) -> Self {
        let now = clock.now();
        Self { older: now, newer: now, newer_from: 0 }
    }

    /// Returns an epoch that began before the oldest of `receives` was posted.
    pub(crate) fn of_oldest(&mut self, receives: &Consumer<Receive>, clock: &KeyClock) -> KeyEpoch {
        // Read first, so that whatever is not among `outstanding` is posted later.
        let now = clock.now();
        let (oldest, outstanding) = receives.outstanding();
        let older_left = self.newer_from.wrapping_sub(oldest);
        if !(1..=outstanding).contains(&older_left) {
            self.older = self.newer;
            self.newer = now;
            self.newer_from = oldest.wrapping_add(outstanding);
        }
        self.older
    }
}
