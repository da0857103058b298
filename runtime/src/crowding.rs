//! When a polling thread should leave its core, and how it does.
//!
//! Two threads that poll share a core well, since each yields as soon as it is idle. One that shares
//! with a busy thread gets its work in convoys. The scheduler cannot tell these cases apart, since
//! all of the threads are runnable, and so leaves them as they fall.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use rustix::thread::{sched_getaffinity, sched_getcpu, sched_setaffinity};

/// A peer that polls gives the core back sooner.
const LONG_YIELD: Duration = Duration::from_micros(128);
/// A core is crowded if long yields have taken most of a period of at least this length.
const PERIOD: Duration = Duration::from_millis(1);

static MAY_CHANGE_CORES: AtomicBool = AtomicBool::new(false);

/// Lets this process's servers [leave a crowded core](crate::polling::leave_crowded_core).
///
/// That is the program's to allow, since it takes `sched_setaffinity`, and the kernel remembers the
/// mask: the thread, and those that it starts, then use no core that they are given later.
pub fn allow_core_changes() {
    MAY_CHANGE_CORES.store(true, Relaxed);
}

pub(crate) fn may_change_cores() -> bool {
    MAY_CHANGE_CORES.load(Relaxed)
}

pub(crate) struct Crowding {
    /// When the period's first long yield began.
    since: Option<Instant>,
    lost: Duration,
    is_crowded: bool,
}

impl Crowding {
    pub const fn new() -> Self {
        Self { since: None, lost: Duration::ZERO, is_crowded: false }
    }

    pub fn note_yield(&mut self, start: Instant, end: Instant) {
        if end - start <= LONG_YIELD {
            return;
        }
        self.lost += end - start;
        let period = end - *self.since.get_or_insert(start);
        if period > PERIOD {
            *self = Self { is_crowded: 2 * self.lost > period, ..Self::new() };
        }
    }

    /// Says once that the last period was crowded.
    pub fn take_verdict(&mut self) -> bool {
        std::mem::take(&mut self.is_crowded)
    }
}

/// Moves this thread to another of the cores that it may use, and leaves it free to use them all.
#[cold]
pub(crate) fn change_core() {
    let Ok(allowed) = sched_getaffinity(None) else { return };
    let mut others = allowed;
    others.unset(sched_getcpu());
    // The kernel refuses an empty set.
    if sched_setaffinity(None, &others).is_ok() {
        _ = sched_setaffinity(None, &allowed);
    }
}

#[cfg(test)]
mod tests {
    use rustix::thread::CpuSet;

    use super::*;

    /// How often a thread is told to move in 20 ms, if it runs and yields for so many microseconds.
    fn moves(running: u64, yielding: u64) -> usize {
        let (mut crowding, start) = (Crowding::new(), Instant::now());
        let at = |micros| start + Duration::from_micros(micros);
        let turns = (0..20_000).step_by((running + yielding) as usize);
        let mut is_told = |&micros: &u64| {
            crowding.note_yield(at(micros), at(micros + yielding));
            crowding.take_verdict()
        };
        turns.filter(&mut is_told).count()
    }

    #[test]
    fn only_long_yields_that_take_most_of_the_time_show_a_crowded_core() {
        assert_eq!(moves(5, 100), 0);
        assert_eq!(moves(700, 300), 0);
        assert_eq!(moves(100, 300), 16);
    }

    #[test]
    fn a_thread_changes_its_core_within_those_that_it_may_use() {
        let allowed = sched_getaffinity(None).unwrap();
        let has_moved = (0..100).any(|_| {
            let before = sched_getcpu();
            change_core();
            sched_getcpu() != before
        });
        assert_eq!((has_moved, sched_getaffinity(None)), (allowed.count() > 1, Ok(allowed)));

        let mut only = CpuSet::new();
        only.set(sched_getcpu());
        sched_setaffinity(None, &only).unwrap();
        change_core();
        assert_eq!(sched_getaffinity(None), Ok(only));
    }
}
