//! Rings a program's doorbells on an adapter that has no registers to map.
//!
//! The program gets a page of memory for its doorbells, and marks in that
//! which queues it has rung: see [`Doorbells`]. A thread of the program that polls in vain gives up
//! its core, and the relay runs the adapter meanwhile. So two programs that poll need no more than
//! two cores, and an idle one needs none.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Arc, Mutex};
use std::thread::{Builder, JoinHandle};
use std::time::Duration;

use ferrib_hca::bus::Sending;
use ferrib_hca::ipc::doorbells::{self, Doorbells, Marks};
use ferrib_hca::page_size;
use ferrib_hca::provider::{Registers, UserCq, UserQp};
use ferrib_verbs::lock;
use ferrib_verbs::runtime::polling;
use memmap2::MmapRaw;
use rustix::io::Errno;
use rustix::thread::futex::{self, Flags, Timespec};

use crate::Result;
use crate::shared_pages::shared_pages;

const STACK: usize = 256 << 10;
/// A program that writes WQEs by itself marks nothing, so all queues are also looked at now and
/// then. The interval doubles between these while that finds nothing.
const SHORTEST_SLEEP: Duration = Duration::from_micros(50);
const LONGEST_SLEEP: Duration = Duration::from_secs(1);
/// A thread that has not yielded for so long has stopped polling.
const LINGER: Duration = Duration::from_micros(100);
/// In the midst of a stream it may only have lacked its core. The adapter's task would take the
/// stream to another, perhaps the peer's, and so is given it only after this time.
const STREAM_LINGER: Duration = Duration::from_millis(4);

pub struct Relay {
    shared: Arc<Shared>,
    file: OwnedFd,
    thread: Option<JoinHandle<()>>,
}

struct Shared {
    page: MmapRaw,
    queues: Mutex<Queues>,
    is_stopping: AtomicBool,
}

#[derive(Default)]
struct Queues {
    cqs: ByMark<UserCq>,
    qps: ByMark<UserQp>,
}

/// By their bits in the [`Marks`], and then by handle.
type ByMark<T> = BTreeMap<(u32, u64), Arc<T>>;

fn key(handle: impl Into<u64>) -> (u32, u64) {
    let handle = handle.into();
    (handle as u32 % Marks::LEN, handle)
}

impl Relay {
    /// A client `marks_all` its doorbells, so its queues are looked at only then.
    pub fn start(registers: Registers, marks_all: bool) -> io::Result<Self> {
        let (file, page) = shared_pages("ferrib-doorbells", page_size() as u64)?;
        let shared = Arc::new(Shared {
            page: page.into(),
            queues: Mutex::default(),
            is_stopping: false.into(),
        });
        let running = Arc::clone(&shared);
        let log = tracing::dispatcher::get_default(Clone::clone);
        let thread =
            Builder::new().name("ferrib-relay".into()).stack_size(STACK).spawn(move || {
                tracing::dispatcher::with_default(&log, || running.run(&registers, marks_all));
            })?;
        Ok(Self { shared, file, thread: Some(thread) })
    }

    /// The page, for the program to map.
    pub fn file(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }

    /// Rings the marked doorbells, which on a card would be ahead of whatever the program does next.
    pub fn catch_up(&self) {
        self.shared.ring_marked();
        drop(lock(&self.shared.queues));
    }

    /// Does what the program's library does, but leaves the relay asleep.
    #[cfg(test)]
    pub fn mark(&self, handle: u32) {
        let (word, bit) = self.shared.doorbells().rung.place(handle);
        word.fetch_or(bit, SeqCst);
    }

    /// Rings every doorbell that is due, marked or not.
    pub fn ring_all(&self) {
        lock(&self.shared.queues).ring_all();
    }

    pub fn add_cq(&self, handle: impl Into<u64>, cq: &Arc<UserCq>) {
        lock(&self.shared.queues).cqs.insert(key(handle), Arc::clone(cq));
    }

    pub fn remove_cq(&self, handle: impl Into<u64>) {
        lock(&self.shared.queues).cqs.remove(&key(handle));
    }

    pub fn add_qp(&self, handle: impl Into<u64>, qp: &Arc<UserQp>) {
        lock(&self.shared.queues).qps.insert(key(handle), Arc::clone(qp));
    }

    pub fn remove_qp(&self, handle: impl Into<u64>) {
        lock(&self.shared.queues).qps.remove(&key(handle));
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.shared.is_stopping.store(true, SeqCst);
        let sleeps = &self.shared.doorbells().relay_sleeps;
        sleeps.store(0, SeqCst);
        doorbells::futex_wake(sleeps);
        _ = self.thread.take().map(JoinHandle::join);
        self.catch_up();
    }
}

impl Shared {
    fn doorbells(&self) -> &Doorbells {
        // SAFETY: `page` is one, and lives as long as `self`.
        unsafe { Doorbells::in_page(self.page.as_ptr()) }
    }

    fn run(&self, registers: &Registers, marks_all: bool) {
        // The program's doorbells are words of memory.
        polling::never_nap();
        let mut sleep = LONGEST_SLEEP;
        let mut stream = Stream::default();
        while !self.is_stopping.load(SeqCst) {
            self.ring_marked();
            if self.is_wanted(doorbells::now()) {
                self.run_adapter(registers, &mut stream);
            }
            if self.sleep((!marks_all).then_some(sleep)) == Err(Errno::TIMEDOUT) {
                let has_rung = lock(&self.queues).ring_all();
                sleep = if has_rung { SHORTEST_SLEEP } else { LONGEST_SLEEP.min(2 * sleep) };
            }
        }
    }

    /// Runs the adapter while a thread of the program polls in vain, and through pauses in that
    /// while the program sends a stream.
    fn run_adapter(&self, registers: &Registers, stream: &mut Stream) {
        let is_ours =
            |number| lock(&self.queues).qps.values().any(|it| it.qp().number().get() == number);
        let mut is_streaming = |now| stream.moves(now, registers.sending(), is_ours);
        let mut now = doorbells::now();
        let mut wanted_at = now;
        while !self.is_stopping.load(Relaxed) {
            if self.is_wanted(now) {
                wanted_at = now;
            } else if now - wanted_at > STREAM_LINGER.as_nanos() as u64
                || self.has_armed()
                || !is_streaming(now)
            {
                break;
            }
            if self.has_waiters() && self.has_awaited_completion() {
                if !is_streaming(now) {
                    // First, since the thread that wakes may take this core and keep it.
                    registers.end_progress();
                    return self.wake_waiters();
                }
                self.wake_waiters();
                // The time that the program then runs is no late turn.
                now = doorbells::now();
            }
            self.ring_marked();
            registers.progress();
            let start = std::mem::replace(&mut now, doorbells::now());
            self.doorbells().note_turn(start, now);
        }
        registers.end_progress();
    }

    fn is_wanted(&self, now: u64) -> bool {
        let doorbells = self.doorbells();
        let since_yield = now.abs_diff(doorbells.yielded_at.load(SeqCst));
        // A thread that is stopped or killed in its sleep stays counted.
        let since_wait = now.abs_diff(doorbells.waited_at.load(SeqCst));
        (doorbells.may_yield(now) && since_yield < LINGER.as_nanos() as u64)
            || (self.has_waiters() && since_wait < (doorbells::WAIT + LINGER).as_nanos() as u64)
    }

    /// Whether a thread has gone to sleep for an interrupt since one last yielded.
    fn has_armed(&self) -> bool {
        self.doorbells().yielded_at.load(SeqCst) == 0
    }

    fn has_waiters(&self) -> bool {
        let Doorbells { waiters, seen, completions, .. } = self.doorbells();
        waiters.load(SeqCst) > 0 && seen.load(SeqCst) == completions.load(SeqCst)
    }

    fn sleep(&self, timeout: Option<Duration>) -> Result<()> {
        let doorbells = self.doorbells();
        doorbells.relay_sleeps.store(1, SeqCst);
        let has_work = doorbells.rung.0.iter().any(|word| word.load(SeqCst) != 0);
        let outcome =
            if has_work || self.is_wanted(doorbells::now()) || self.is_stopping.load(SeqCst) {
                Ok(())
            } else {
                futex::wait(
                    &doorbells.relay_sleeps,
                    Flags::empty(),
                    1,
                    timeout.and_then(|timeout| Timespec::try_from(timeout).ok()).as_ref(),
                )
            };
        doorbells.relay_sleeps.store(0, SeqCst);
        outcome
    }

    fn ring_marked(&self) {
        for (index, word) in self.doorbells().rung.0.iter().enumerate() {
            if word.load(Relaxed) != 0 {
                // First, so that whoever finds the marks gone can wait for the doorbells.
                let queues = lock(&self.queues);
                let bits = word.swap(0, SeqCst);
                marked(&queues.qps, index, bits).for_each(|qp| _ = qp.relay());
                marked(&queues.cqs, index, bits).for_each(|cq| _ = cq.relay());
            }
        }
    }

    fn has_awaited_completion(&self) -> bool {
        let queues = lock(&self.queues);
        self.doorbells().awaited.0.iter().enumerate().any(|(index, word)| {
            marked(&queues.cqs, index, word.load(SeqCst)).any(UserCq::has_completion)
        })
    }

    fn wake_waiters(&self) {
        let doorbells = self.doorbells();
        doorbells.awaited.0.iter().for_each(|word| word.store(0, SeqCst));
        doorbells.completions.fetch_add(1, SeqCst);
        doorbells::futex_wake(&doorbells.completions);
    }
}

/// Tells whether a program's sends keep the adapter busy.
///
/// What arrives does not count: it may be the reply that the program spins for, on the relay's core.
#[derive(Default)]
struct Stream {
    /// When to judge again, by [`doorbells::now`].
    due: u64,
    /// What the adapter had sent at the last verdict.
    bytes: u64,
    moves: bool,
}

impl Stream {
    /// So many bytes between two verdicts are a stream.
    const BYTES: u64 = 32 << 10;

    fn moves(&mut self, now: u64, sending: Option<Sending>, is_ours: impl Fn(u32) -> bool) -> bool {
        let Some(Sending { qp, bytes }) = sending else { return false };
        if now >= self.due {
            let moves = bytes.wrapping_sub(self.bytes) >= Self::BYTES && is_ours(qp);
            *self = Self { due: now + LINGER.as_nanos() as u64, bytes, moves };
        }
        self.moves
    }
}

impl Queues {
    /// Returns whether any doorbell was due.
    fn ring_all(&self) -> bool {
        let cqs = self.cqs.values().filter(|cq| cq.relay()).count();
        cqs + self.qps.values().filter(|qp| qp.relay()).count() > 0
    }
}

/// The queues whose handles have one of `bits` in word `index` of the [`Marks`].
fn marked<T>(queues: &ByMark<T>, index: usize, bits: u64) -> impl Iterator<Item = &T> {
    let rests = std::iter::successors(Some(bits), |rest| Some(rest & rest.wrapping_sub(1)));
    let marks = rests.take_while(|&rest| rest != 0);
    let marks = marks.map(move |rest| 64 * index as u32 + rest.trailing_zeros());
    marks.flat_map(|mark| queues.range((mark, 0)..=(mark, u64::MAX))).map(|(_, queue)| &**queue)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stream_is_the_programs_own_and_gets_on() {
        let mut stream = Stream::default();
        let mut moves = |micros: u64, sending: Option<(u32, u64)>| {
            let sending = sending.map(|(qp, kib)| Sending { qp, bytes: kib << 10 });
            stream.moves(1000 * micros, sending, |qp| qp == 7)
        };
        assert!(moves(0, Some((7, 32))));
        assert!(moves(1, Some((7, 32))), "a second look finds the same");
        assert!(!moves(2, None), "its end is seen at once");
        assert!(!moves(100, Some((7, 63))), "the peer takes nothing");
        assert!(!moves(200, Some((8, 1000))), "it is another program's");
        assert!(moves(300, Some((7, 2000))));
    }
}
