//! The threads that wait for disks, so that the one which serves initiators never does.
//!
//! Each LUN has its own for reads and writes, and another for flushes. So neither a slow flush nor
//! a stalled neighbour holds anything else up.

use std::collections::BTreeSet;
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use crossbeam_channel::{Receiver, Sender, unbounded};
use ferrib_verbs::Buffer;
use ferrib_verbs::runtime::{Runtime, Signal, Task, TaskHandle, Watch};

use super::exchange::Piece;
use crate::disk::{Backend, Unit, failure_sense};
use crate::scsi::Sense;

const WORKERS_PER_LUN: usize = 2;

/// A channel, as its jobs know it. It lives until the last of them has ended.
#[derive(Debug, Default)]
pub(super) struct Client {
    is_gone: AtomicBool,
}

/// A channel's hold on its client. Once it is dropped, jobs that have not started are skipped.
#[derive(Debug, Default)]
pub(super) struct Presence(pub Arc<Client>);

impl Drop for Presence {
    fn drop(&mut self) {
        self.0.is_gone.store(true, Ordering::Relaxed);
    }
}

#[derive(Debug)]
pub(super) enum Work {
    Read { buffer: Buffer, offset: u64, piece: Piece },
    Write { buffer: Buffer, offset: u64 },
    Discard(Vec<Range<u64>>),
    Flush,
}

#[derive(Debug)]
pub(super) struct Job {
    pub client: Arc<Client>,
    pub slot: usize,
    pub work: Work,
    pub result: Result<(), Sense>,
    unit: usize,
    number: u64,
}

/// Jobs on their way to a thread. Each holds a buffer or a slot of its channel, which bounds them.
#[derive(Clone)]
struct Queue {
    sender: Sender<Job>,
    receiver: Receiver<Job>,
    signal: Arc<Signal>,
}

impl Queue {
    fn new() -> io::Result<Self> {
        let (sender, receiver) = unbounded();
        Ok(Self { sender, receiver, signal: Arc::new(Signal::new()?) })
    }

    fn push(&self, job: Job) {
        // It cannot be closed while this holds a receiver.
        _ = self.sender.send(job);
        self.signal.raise();
    }
}

struct Worker {
    unit: usize,
    backend: Arc<dyn Backend>,
    jobs: Queue,
    done: Queue,
    has_warned: bool,
}

impl Worker {
    fn run(&mut self, work: &mut Work) -> Result<(), Sense> {
        let is_read = matches!(work, Work::Read { .. });
        let otherwise = if is_read { Sense::READ_ERROR } else { Sense::WRITE_ERROR };
        let backend = &self.backend;
        let call = || match work {
            Work::Read { buffer, offset, .. } => backend.read_at(buffer, *offset),
            Work::Write { buffer, offset } => backend.write_at(buffer, *offset),
            Work::Flush => backend.flush(),
            Work::Discard(ranges) => {
                ranges.iter().try_for_each(|it| backend.discard(it.start, it.end - it.start))
            }
        };
        // A job that never came back would hold up every later reset of the LUN.
        let result = catch_unwind(AssertUnwindSafe(call))
            .unwrap_or_else(|_| Err(io::Error::other("its backend panicked")));
        // One line for each run of failures.
        if let (Err(error), false) = (&result, self.has_warned) {
            tracing::warn!("the storage of LUN {} failed: {error}", self.unit);
        }
        self.has_warned = result.is_err();
        result.map_err(|error| failure_sense(&error, otherwise))
    }
}

impl Task for Worker {
    fn step(&mut self, now: Instant) -> Option<Instant> {
        self.jobs.signal.clear();
        let mut job = self.jobs.receiver.try_recv().ok()?;
        let waiting = self.jobs.receiver.len();
        if matches!(job.work, Work::Flush) {
            // One flush serves all that were asked for before it starts.
            job.result = self.run(&mut job.work);
            for other in self.jobs.receiver.try_iter().take(waiting) {
                self.done.push(Job { result: job.result, ..other });
            }
        } else if !job.client.is_gone.load(Ordering::Relaxed) {
            if waiting > 0 {
                self.jobs.signal.raise();
            }
            job.result = self.run(&mut job.work);
        }
        self.done.push(job);
        Some(now)
    }

    fn watch<'a>(&'a self, watch: &mut Watch<'a>) {
        watch.readable(self.jobs.signal.as_fd());
    }
}

struct Store {
    backend: Arc<dyn Backend>,
    transfers: Queue,
    flushes: Queue,
    /// The numbers of the jobs that may yet change a block.
    changes: BTreeSet<u64>,
}

pub(super) struct Storage {
    pub units: Vec<Unit>,
    stores: Vec<Store>,
    done: Queue,
    jobs_started: u64,
    /// The write verifier of backends that have none.
    own_verifier: u128,
    workers: Vec<TaskHandle>,
}

impl Storage {
    pub fn new(runtime: &Runtime) -> io::Result<Self> {
        let (units, stores, workers) = (Vec::new(), Vec::new(), Vec::new());
        let own_verifier = u128::from(runtime.random()) << 64 | u128::from(runtime.random());
        Ok(Self { units, stores, done: Queue::new()?, jobs_started: 0, own_verifier, workers })
    }

    pub fn add(
        &mut self,
        runtime: &Runtime,
        disk: Unit,
        backend: Arc<dyn Backend>,
    ) -> io::Result<()> {
        let (unit, transfers, flushes) = (self.units.len(), Queue::new()?, Queue::new()?);
        for jobs in std::iter::repeat_n(&transfers, WORKERS_PER_LUN).chain([&flushes]).cloned() {
            let (backend, done) = (Arc::clone(&backend), self.done.clone());
            let worker = Worker { unit, backend, jobs, done, has_warned: false };
            self.workers.push(runtime.spawn(&format!("srp-lun{unit}"), worker)?);
        }
        self.units.push(disk);
        self.stores.push(Store { backend, transfers, flushes, changes: BTreeSet::new() });
        Ok(())
    }

    #[inline]
    pub fn try_read(&self, unit: usize, buffer: &mut [u8], offset: u64) -> bool {
        self.stores[unit].backend.try_read_at(buffer, offset)
    }

    #[inline]
    pub fn prefetch(&self, unit: usize, offset: u64, len: u32) {
        self.stores[unit].backend.prefetch(offset, len.into());
    }

    pub fn write_verifier(&self, unit: usize) -> u128 {
        self.stores[unit].backend.write_verifier().unwrap_or(self.own_verifier)
    }

    pub fn start(&mut self, unit: usize, client: &Arc<Client>, slot: usize, work: Work) {
        let (store, number) = (&mut self.stores[unit], self.jobs_started);
        self.jobs_started += 1;
        if matches!(work, Work::Write { .. } | Work::Discard(_)) {
            store.changes.insert(number);
        }
        let queue = if matches!(work, Work::Flush) { &store.flushes } else { &store.transfers };
        queue.push(Job { client: Arc::clone(client), slot, work, result: Ok(()), unit, number });
    }

    #[inline]
    pub fn has_done(&self) -> bool {
        !self.done.receiver.is_empty()
    }

    #[inline]
    pub fn take_done(&mut self) -> Option<Job> {
        if !self.has_done() {
            return None;
        }
        let job = self.done.receiver.try_recv().ok()?;
        self.stores[job.unit].changes.remove(&job.number);
        Some(job)
    }

    /// A mark that stands for every job started so far.
    pub fn mark(&self) -> u64 {
        self.jobs_started
    }

    /// Whether no job from before `mark` can change the unit any more, whoever started it.
    pub fn is_settled(&self, unit: usize, mark: u64) -> bool {
        let oldest = self.stores.get(unit).and_then(|store| store.changes.first());
        oldest.is_none_or(|&number| number >= mark)
    }

    /// Makes the descriptor unreadable until another job ends.
    pub fn arm(&self) {
        self.done.signal.clear();
    }
}

impl AsFd for Storage {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.done.signal.as_fd()
    }
}
