//! Rings a program's doorbells on an adapter that has no registers to map.
//!
//! The program gets a page of memory for its doorbells, and its preloaded library marks in that
//! which queues it has rung: see [`Doorbells`]. A thread of the program that polls in vain gives up
//! its core, and the relay runs the adapter meanwhile. So two programs that poll need no more than
//! two cores, and an idle one needs none.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Arc, Mutex};
use std::thread::{Builder, JoinHandle};
use std::time::Duration;

use ferrib_hca::page_size;
use ferrib_hca::provider::{Registers, UserCq, UserQp};
use ferrib_verbs::lock;
use memmap2::MmapRaw;
use rustix::io::Errno;
use rustix::thread::futex::{self, Flags, Timespec};

use super::pages::shared_pages;
use crate::Result;
use crate::call::Call;
use crate::protocol::{self, DOORBELLS_OFFSET, Doorbells, Marks};

/// A program that writes WQEs by itself marks nothing, so all queues are also looked at now and
/// then. The interval doubles between these while that finds nothing.
const SHORTEST_SLEEP: Duration = Duration::from_micros(50);
const LONGEST_SLEEP: Duration = Duration::from_secs(1);
/// A thread that has not yielded for so long has stopped polling.
const LINGER: Duration = Duration::from_micros(100);

pub struct Relay {
    shared: Arc<Shared>,
    file: OwnedFd,
    /// Where the program has mapped the page.
    address: Option<u64>,
    thread: Option<JoinHandle<()>>,
}

struct Shared {
    page: MmapRaw,
    queues: Mutex<Queues>,
    is_stopping: AtomicBool,
}

/// By handle.
#[derive(Default)]
struct Queues {
    cqs: Vec<Option<Arc<UserCq>>>,
    qps: Vec<Option<Arc<UserQp>>>,
}

impl Relay {
    pub fn start(registers: Registers) -> Result<Self> {
        let (file, page) = shared_pages("ferrib-doorbells", page_size() as u64)?;
        let shared = Arc::new(Shared {
            page: page.into(),
            queues: Mutex::default(),
            is_stopping: false.into(),
        });
        let running = Arc::clone(&shared);
        let log = tracing::dispatcher::get_default(Clone::clone);
        let thread = Builder::new().name("ferrib-relay".into()).spawn(move || {
            tracing::dispatcher::with_default(&log, || running.run(&registers));
        });
        let thread = thread.map_err(|error| {
            tracing::warn!("cannot start a thread for a program: {error}");
            Errno::NOMEM
        })?;
        Ok(Self { shared, file, address: None, thread: Some(thread) })
    }

    /// Has the program map the page, and returns where.
    pub fn map(&mut self, call: &Call<'_>) -> Result<u64> {
        let arguments = [0, page_size() as u64, 0];
        let (address, _) = call.caller.order(protocol::MAP, arguments, Some(self.file.as_fd()))?;
        self.address.get_or_insert(address);
        Ok(address)
    }

    /// Has the program mark what it does to the `ibv_qp` at `qp` and to its CQs.
    pub fn watch(&self, call: &Call<'_>, qp: u64) -> Result<()> {
        let Some(page) = self.address else { return Ok(()) };
        let doorbells = page.wrapping_add(DOORBELLS_OFFSET as u64);
        call.caller.order(protocol::WATCH_QP, [qp, doorbells], None)?;
        // Its CQs may have been armed already.
        self.ring_all();
        Ok(())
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

    pub fn add_cq(&self, handle: u32, cq: &Arc<UserCq>) {
        set(&mut lock(&self.shared.queues).cqs, handle, Some(Arc::clone(cq)));
    }

    pub fn remove_cq(&self, handle: u32) {
        set(&mut lock(&self.shared.queues).cqs, handle, None);
    }

    pub fn add_qp(&self, handle: u32, qp: &Arc<UserQp>) {
        set(&mut lock(&self.shared.queues).qps, handle, Some(Arc::clone(qp)));
    }

    pub fn remove_qp(&self, handle: u32) {
        set(&mut lock(&self.shared.queues).qps, handle, None);
    }
}

fn set<T>(queues: &mut Vec<Option<T>>, handle: u32, queue: Option<T>) {
    queues.resize_with(queues.len().max(handle as usize + 1), || None);
    queues[handle as usize] = queue;
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.shared.is_stopping.store(true, SeqCst);
        let sleeps = &self.shared.doorbells().relay_sleeps;
        sleeps.store(0, SeqCst);
        _ = futex::wake(sleeps, Flags::empty(), 1);
        _ = self.thread.take().map(JoinHandle::join);
        self.catch_up();
    }
}

impl Shared {
    fn doorbells(&self) -> &Doorbells {
        // SAFETY: they lie in the page, aligned, and are atomics for which any bytes will do.
        unsafe { &*self.page.as_ptr().add(DOORBELLS_OFFSET).cast() }
    }

    fn run(&self, registers: &Registers) {
        let mut sleep = LONGEST_SLEEP;
        while !self.is_stopping.load(SeqCst) {
            self.ring_marked();
            if self.is_wanted(protocol::now()) {
                self.run_adapter(registers);
            }
            if self.sleep(sleep) == Err(Errno::TIMEDOUT) {
                let has_rung = lock(&self.queues).ring_all();
                sleep = if has_rung { SHORTEST_SLEEP } else { LONGEST_SLEEP.min(2 * sleep) };
            }
        }
    }

    /// Runs the adapter for as long as a thread of the program polls in vain.
    fn run_adapter(&self, registers: &Registers) {
        let mut now = protocol::now();
        while self.is_wanted(now) && !self.is_stopping.load(Relaxed) {
            if self.has_waiters() && self.has_awaited_completion() {
                // First, since the thread that wakes may take this core and keep it.
                registers.end_progress();
                return self.wake_waiters();
            }
            self.ring_marked();
            registers.progress();
            let start = std::mem::replace(&mut now, protocol::now());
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
            || (self.has_waiters() && since_wait < (protocol::WAIT + LINGER).as_nanos() as u64)
    }

    fn has_waiters(&self) -> bool {
        let Doorbells { waiters, seen, completions, .. } = self.doorbells();
        waiters.load(SeqCst) > 0 && seen.load(SeqCst) == completions.load(SeqCst)
    }

    fn sleep(&self, timeout: Duration) -> Result<()> {
        let doorbells = self.doorbells();
        doorbells.relay_sleeps.store(1, SeqCst);
        let has_work = doorbells.rung.0.iter().any(|word| word.load(SeqCst) != 0);
        let outcome =
            if has_work || self.is_wanted(protocol::now()) || self.is_stopping.load(SeqCst) {
                Ok(())
            } else {
                futex::wait(
                    &doorbells.relay_sleeps,
                    Flags::empty(),
                    1,
                    Timespec::try_from(timeout).ok().as_ref(),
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
        _ = futex::wake(&doorbells.completions, Flags::empty(), i32::MAX as u32);
    }
}

impl Queues {
    /// Returns whether any doorbell was due.
    fn ring_all(&self) -> bool {
        let cqs = self.cqs.iter().flatten().filter(|cq| cq.relay()).count();
        cqs + self.qps.iter().flatten().filter(|qp| qp.relay()).count() > 0
    }
}

/// The queues whose handles have one of `bits` in word `index` of the [`Marks`].
fn marked<T>(queues: &[Option<Arc<T>>], index: usize, bits: u64) -> impl Iterator<Item = &T> {
    let rests = std::iter::successors(Some(bits), |rest| Some(rest & rest.wrapping_sub(1)));
    let firsts = rests
        .take_while(|&rest| rest != 0)
        .map(move |rest| 64 * index + rest.trailing_zeros() as usize);
    firsts
        .flat_map(move |first| queues.iter().skip(first).step_by(Marks::LEN as usize))
        .filter_map(Option::as_deref)
}
