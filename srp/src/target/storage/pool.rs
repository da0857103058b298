//! Threads that all LUNs share. There are a few, and more only while slow disks occupy those.

use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU8, AtomicU64, fence};
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, Sender, unbounded};
use ferrib_verbs::runtime::{Runtime, Signal, Task, TaskHandle, Watch, earliest};

use super::queue::{JobQueue, THREADS_PER_LUN};
use crate::headroom;

/// How long a queue waits for a thread before another is started.
const GROW_AFTER: Duration = Duration::from_millis(2);
/// How long an additional thread is kept without work.
const IDLE_TIMEOUT: Duration = Duration::from_secs(10);

/// The states of a thread.
const IDLE: u8 = 0;
const LOOKING: u8 = 1;
const WORKING: u8 = 2;
const RETIRED: u8 = 3;

/// Queues that wait for a thread. Each is here at most as often as it may have threads.
struct Ready {
    sender: Sender<Arc<JobQueue>>,
    receiver: Receiver<Arc<JobQueue>>,
    taken: AtomicU64,
}

struct Status {
    state: AtomicU8,
    signal: Signal,
}

impl Status {
    fn wake(&self) -> bool {
        let was_idle = self.state.compare_exchange(IDLE, LOOKING, SeqCst, SeqCst).is_ok();
        if was_idle {
            self.signal.raise();
        }
        was_idle
    }

    /// Succeeds only if the thread has no job, and then it takes none, so joining it cannot block.
    fn retire(&self) -> bool {
        self.state.compare_exchange(IDLE, RETIRED, SeqCst, SeqCst).is_ok()
    }
}

struct Worker {
    ready: Arc<Ready>,
    status: Arc<Status>,
}

impl Task for Worker {
    fn step(&mut self, now: Instant) -> Option<Instant> {
        let Status { state, signal } = &*self.status;
        if state.load(SeqCst) != WORKING {
            signal.clear();
        }
        if matches!(state.load(SeqCst), IDLE | RETIRED) {
            return None;
        }
        let Ok(queue) = self.ready.receiver.try_recv() else {
            state.store(IDLE, SeqCst);
            // Pairs with the fence in `submit`: it sees this thread idle, or this sees its queue.
            fence(SeqCst);
            if !self.ready.receiver.is_empty() {
                self.status.wake();
            }
            return None;
        };
        state.store(WORKING, SeqCst);
        self.ready.taken.fetch_add(1, SeqCst);
        let has_more = queue.run_next();
        if has_more {
            _ = self.ready.sender.send(queue);
        }
        Some(now)
    }

    fn watch<'a>(&'a self, watch: &mut Watch<'a>) {
        watch.readable(self.status.signal.as_fd());
    }
}

struct Thread {
    status: Arc<Status>,
    was_needed: bool,
    _task: TaskHandle,
}

pub(super) struct Pool {
    runtime: Runtime,
    ready: Arc<Ready>,
    threads: Vec<Thread>,
    /// When the queues that now wait should have been taken, and what `taken` will be then.
    expected: Option<(Instant, u64)>,
    shrink_at: Option<Instant>,
    has_warned: bool,
}

impl Pool {
    pub fn new(runtime: &Runtime) -> io::Result<Self> {
        let (sender, receiver) = unbounded();
        let mut pool = Self {
            runtime: runtime.clone(),
            ready: Arc::new(Ready { sender, receiver, taken: AtomicU64::new(0) }),
            threads: Vec::new(),
            expected: None,
            shrink_at: None,
            has_warned: false,
        };
        (0..THREADS_PER_LUN).try_for_each(|_| pool.spawn())?;
        Ok(pool)
    }

    fn spawn(&mut self) -> io::Result<()> {
        headroom::check()?;
        let status = Arc::new(Status { state: AtomicU8::new(LOOKING), signal: Signal::new()? });
        let worker = Worker { ready: Arc::clone(&self.ready), status: Arc::clone(&status) };
        let _task = self.runtime.spawn("srp-storage", worker)?;
        self.threads.push(Thread { status, was_needed: true, _task });
        Ok(())
    }

    /// Has a thread serve `queue`.
    pub fn submit(&mut self, queue: &Arc<JobQueue>) {
        // It cannot be closed while this holds a receiver.
        _ = self.ready.sender.send(Arc::clone(queue));
        fence(SeqCst);
        self.wake_one();
    }

    /// The first threads are preferred, so that the last stay idle and can be stopped.
    fn wake_one(&mut self) {
        if let Some(thread) = self.threads.iter_mut().find(|thread| thread.status.wake()) {
            thread.was_needed = true;
        }
    }

    /// Starts and stops threads, and says when to be called again.
    #[inline]
    pub fn adjust(&mut self, now: Instant) -> Option<Instant> {
        if self.expected.is_none_or(|(due, _)| due <= now) {
            let taken = self.ready.taken.load(SeqCst);
            let waiting = self.ready.receiver.len() as u64;
            if waiting > 0 && self.expected.is_some_and(|(_, count)| taken < count) {
                self.grow(now);
            }
            self.expected = (waiting > 0).then(|| (now + GROW_AFTER, taken + waiting));
        }
        if self.shrink_at.is_some_and(|due| due <= now) {
            self.shrink(now);
        }
        earliest(self.expected.map(|(due, _)| due), self.shrink_at)
    }

    #[cold]
    fn grow(&mut self, now: Instant) {
        if self.threads.iter().any(|thread| thread.status.state.load(SeqCst) != WORKING) {
            return self.wake_one();
        }
        let result = self.spawn();
        if let (Err(error), false) = (&result, self.has_warned) {
            tracing::warn!("slow LUNs hold up others, for want of another thread: {error}");
        }
        self.has_warned = result.is_err();
        self.shrink_at.get_or_insert(now + IDLE_TIMEOUT);
    }

    #[cold]
    fn shrink(&mut self, now: Instant) {
        let mut index = 0;
        self.threads.retain_mut(|thread| {
            index += 1;
            let was_needed = std::mem::take(&mut thread.was_needed);
            index <= THREADS_PER_LUN || was_needed || !thread.status.retire()
        });
        self.shrink_at = (self.threads.len() > THREADS_PER_LUN).then(|| now + IDLE_TIMEOUT);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn additional_threads_end_once_they_have_had_no_work_for_a_while() {
        let runtime = Runtime::virtual_time(1);
        let mut pool = Pool::new(&runtime).unwrap();
        let start = runtime.now();
        for _ in 0..2 {
            pool.threads.iter().for_each(|thread| thread.status.state.store(WORKING, SeqCst));
            pool.grow(start);
        }
        runtime.sleep(GROW_AFTER);
        assert_eq!(pool.adjust(start + IDLE_TIMEOUT), Some(start + 2 * IDLE_TIMEOUT));
        assert_eq!(pool.threads.len(), THREADS_PER_LUN + 2);

        pool.threads[THREADS_PER_LUN].status.state.store(WORKING, SeqCst);
        pool.adjust(start + 2 * IDLE_TIMEOUT);
        assert_eq!(pool.threads.len(), THREADS_PER_LUN + 1, "one that has a job is kept");
        pool.threads[THREADS_PER_LUN].status.state.store(IDLE, SeqCst);
        assert_eq!(pool.adjust(start + 3 * IDLE_TIMEOUT), None);
        assert_eq!(pool.threads.len(), THREADS_PER_LUN);
    }
}
