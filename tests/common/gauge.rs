//! What the process holds: heap, resident memory, mappings and descriptors.

use std::fmt;
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::heap;

#[derive(Clone, Copy, Debug, Default)]
pub struct Footprint {
    pub heap: usize,
    pub resident: usize,
    pub mappings: usize,
    pub descriptors: usize,
}

impl Footprint {
    /// What the test harness may add meanwhile, by starting the threads of tests that then wait.
    pub const NOISE: Self =
        Self { heap: 16 << 10, resident: 4 << 20, mappings: 12, descriptors: 0 };

    /// Panics if any figure is more than `slack` above that of `before`.
    #[track_caller]
    pub fn assert_within(self, before: Self, slack: Self) {
        let figures = |it: Self| [it.heap, it.resident, it.mappings, it.descriptors];
        let (now, then, slack) = (figures(self), figures(before), figures(slack));
        let is_flat = (0..now.len()).all(|index| now[index] <= then[index] + slack[index]);
        assert!(is_flat, "the process has grown from {before} to {self}");
    }
}

impl fmt::Display for Footprint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { heap, resident, mappings, descriptors } = self;
        write!(f, "{heap} bytes of heap, {} KiB resident, ", resident >> 10)?;
        write!(f, "{mappings} mappings and {descriptors} descriptors")
    }
}

/// The process, to oneself. Every test takes this first, so that no other disturbs its figures.
pub struct Gauge {
    _turn: MutexGuard<'static, ()>,
}

impl Gauge {
    pub fn take() -> Self {
        static TURN: Mutex<()> = Mutex::new(());
        Self { _turn: TURN.lock().unwrap_or_else(PoisonError::into_inner) }
    }

    pub fn read(&self) -> Footprint {
        let heap = heap::live_bytes();
        let file = |name| std::fs::read_to_string(name).unwrap();
        let pages: usize = file("/proc/self/statm").split(' ').nth(1).unwrap().parse().unwrap();
        Footprint {
            heap,
            resident: pages * rustix::param::page_size(),
            mappings: file("/proc/self/maps").lines().count(),
            descriptors: std::fs::read_dir("/proc/self/fd").unwrap().count(),
        }
    }

    /// Runs `wave` twice to fill whatever has a limit, and four more times, which must add nothing.
    ///
    /// The heap may grow by 16 KiB, so a wave of 500 shows a leak of 9 bytes in each.
    #[track_caller]
    pub fn assert_flat(&self, mut wave: impl FnMut()) {
        (0..2).for_each(|_| wave());
        let before = self.read();
        (0..4).for_each(|_| wave());
        let after = self.read();
        println!("from {before}\n  to {after}");
        after.assert_within(before, Footprint::NOISE);
    }
}
