//! When a caller that polls in vain gives up its CPU.
//!
//! If its peer shares the core, nothing comes until it does. If not, the system call only delays
//! what does come. So each yield that lets nobody else run doubles the wait for the next.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use ferrib_hca::runtime::Runtime;

/// Empty polls before a yield: about a microsecond at least, and sixteen at most.
const LEAST_PATIENCE: u32 = 64;
const MOST_PATIENCE: u32 = 1024;
/// A yield that takes less has not run another thread.
const SHORTEST_SWITCH: Duration = Duration::from_micros(1);

/// Its counts are not exact when several threads poll, which does no harm.
pub(super) struct Courtesy {
    empty_polls: AtomicU32,
    patience: AtomicU32,
}

impl Courtesy {
    pub fn new() -> Self {
        Self { empty_polls: AtomicU32::new(0), patience: AtomicU32::new(LEAST_PATIENCE) }
    }

    #[inline(always)]
    pub fn note_work(&self) {
        self.empty_polls.store(0, Relaxed);
    }

    #[inline(always)]
    pub fn note_idleness(&self, runtime: &Runtime) {
        let empty = self.empty_polls.load(Relaxed) + 1;
        self.empty_polls.store(empty, Relaxed);
        if empty >= self.patience.load(Relaxed) || runtime.is_virtual() {
            self.give_way(runtime);
        }
    }

    #[cold]
    fn give_way(&self, runtime: &Runtime) {
        let start = runtime.now();
        runtime.pause(Duration::ZERO);
        let alone = runtime.now() - start < SHORTEST_SWITCH;
        let patience = if alone { 2 * self.patience.load(Relaxed) } else { LEAST_PATIENCE };
        self.patience.store(patience.min(MOST_PATIENCE), Relaxed);
        self.empty_polls.store(0, Relaxed);
    }
}
