//! When a caller that polls in vain gives up its CPU.
//!
//! If its peer shares the core, nothing comes until it does. If not, the system call only delays
//! what does come. So it yields soon only while its yields let others run. What it does where a yield
//! would cost a time slice is for [`polling`] to say.

use std::cell::Cell;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::time::Duration;

use ferrib_runtime::{Runtime, polling};

/// Empty polls before a yield: a quarter of a microsecond at least, and sixteen at most.
const MIN_SPINS: u32 = 16;
const MAX_SPINS: u32 = 1024;
/// Asking the kernel what the yields achieved costs as much as one of them.
const YIELDS_PER_SAMPLE: u32 = 16;

/// Its counts are not exact when several threads poll, which does no harm.
pub(super) struct Backoff {
    empty_polls: AtomicU32,
    spin_limit: AtomicU32,
    yields: AtomicU32,
    /// Whether a poll has found work since the caller last gave way.
    has_worked: AtomicBool,
}

impl Backoff {
    pub fn new() -> Self {
        Self {
            empty_polls: 0.into(),
            spin_limit: MIN_SPINS.into(),
            yields: 0.into(),
            has_worked: false.into(),
        }
    }

    #[inline(always)]
    pub fn note_work(&self) {
        self.empty_polls.store(0, Relaxed);
        self.has_worked.store(true, Relaxed);
    }

    #[inline(always)]
    pub fn note_idleness(&self, runtime: &Runtime) {
        let empty = self.empty_polls.load(Relaxed) + 1;
        self.empty_polls.store(empty, Relaxed);
        if empty >= self.spin_limit.load(Relaxed) || runtime.is_virtual() {
            self.yield_cpu(runtime);
        }
    }

    #[cold]
    fn yield_cpu(&self, runtime: &Runtime) {
        self.empty_polls.store(0, Relaxed);
        if runtime.is_virtual() {
            return runtime.pause(Duration::ZERO);
        }
        if !polling::give_way(self.has_worked.swap(false, Relaxed)) {
            self.spin_limit.store(MIN_SPINS, Relaxed);
        } else if self.yields.fetch_add(1, Relaxed).is_multiple_of(YIELDS_PER_SAMPLE) {
            let shared = involuntary_switches() >= (YIELDS_PER_SAMPLE / 4).into();
            self.spin_limit.store(if shared { MIN_SPINS } else { MAX_SPINS }, Relaxed);
        }
    }
}

/// How often this thread has lost its core to another since it last asked.
///
/// The time that a yield takes cannot tell: on some machines an idle one is slower than a switch
/// is on others.
fn involuntary_switches() -> libc::c_long {
    thread_local!(static SWITCHES: Cell<libc::c_long> = const { Cell::new(0) });
    // SAFETY: zeros are a valid `rusage`, and the kernel writes no more than one.
    let usage = unsafe {
        let mut usage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_THREAD, &mut usage);
        usage
    };
    usage.ru_nivcsw.wrapping_sub(SWITCHES.replace(usage.ru_nivcsw))
}

#[cfg(test)]
mod tests {
    use rustix::thread::{CpuSet, sched_getcpu, sched_setaffinity};

    use super::*;

    #[test]
    fn a_core_is_shared_when_another_thread_ran_on_it_and_only_then() {
        let mut core = CpuSet::new();
        core.set(sched_getcpu());
        sched_setaffinity(None, &core).unwrap();
        assert!((0..1000).any(|_| involuntary_switches() == 0));

        let turns = AtomicU32::new(0);
        let done = AtomicBool::new(false);
        let shared = std::thread::scope(|scope| {
            scope.spawn(|| {
                while !done.load(Relaxed) {
                    turns.fetch_add(1, Relaxed);
                    std::thread::yield_now();
                }
            });
            involuntary_switches();
            let before = turns.load(Relaxed);
            while turns.load(Relaxed) == before {
                std::thread::yield_now();
            }
            let shared = involuntary_switches() > 0;
            done.store(true, Relaxed);
            shared
        });
        assert!(shared);
    }
}
