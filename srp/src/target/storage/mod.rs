//! Work that waits for disks, kept off the thread that serves initiators.
//!
//! Each LUN has a queue for reads and writes and another for flushes, and each queue may occupy only
//! so many threads. So neither a slow flush nor a stalled neighbour holds anything else up.

mod pool;
mod queue;

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use crossbeam_channel::{Receiver, Sender, unbounded};
use ferrib_verbs::Buffer;
use ferrib_verbs::runtime::{Runtime, Signal};
use pool::Pool;
use queue::{FLUSH_THREADS, JobQueue, TRANSFER_THREADS};

use super::exchange::Piece;
use crate::disk::{Backend, Unit};
use crate::scsi::Sense;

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

/// Jobs on their way back.
struct Done {
    sender: Sender<Job>,
    receiver: Receiver<Job>,
    signal: Signal,
}

impl Done {
    fn push(&self, job: Job) {
        // It cannot be closed while this holds a receiver.
        _ = self.sender.send(job);
        self.signal.raise();
    }
}

struct Store {
    backend: Arc<dyn Backend>,
    transfers: Arc<JobQueue>,
    flushes: Arc<JobQueue>,
    /// The jobs that may yet change a block, by number.
    changes: BTreeMap<u64, Arc<Client>>,
    /// Those of them whose channel has been closed.
    abandoned: BTreeSet<u64>,
}

pub(super) struct Storage {
    pub units: Vec<Unit>,
    pool: Pool,
    stores: Vec<Store>,
    done: Arc<Done>,
    jobs_started: u64,
    /// The write verifier of backends that have none.
    own_verifier: u128,
}

impl Storage {
    pub fn new(
        runtime: &Runtime,
        units: Vec<Unit>,
        backends: &[Arc<dyn Backend>],
    ) -> io::Result<Self> {
        let (sender, receiver) = unbounded();
        let done = Arc::new(Done { sender, receiver, signal: Signal::new()? });
        let pool = Pool::new(runtime)?;
        let store = |backend| Store {
            backend: Arc::clone(backend),
            transfers: JobQueue::new(backend, TRANSFER_THREADS, &done),
            flushes: JobQueue::new(backend, FLUSH_THREADS, &done),
            changes: BTreeMap::new(),
            abandoned: BTreeSet::new(),
        };
        let stores = backends.iter().map(store).collect();
        let own_verifier = u128::from(runtime.random()) << 64 | u128::from(runtime.random());
        Ok(Self { units, pool, stores, done, jobs_started: 0, own_verifier })
    }

    /// Starts and stops threads, and says when to be called again.
    #[inline]
    pub fn adjust_threads(&mut self, now: Instant) -> Option<Instant> {
        self.pool.adjust(now)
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
            store.changes.insert(number, Arc::clone(client));
        }
        let queue = if matches!(work, Work::Flush) { &store.flushes } else { &store.transfers };
        let job = Job { client: Arc::clone(client), slot, work, result: Ok(()), unit, number };
        if queue.push(job) {
            self.pool.submit(queue);
        }
    }

    /// Notes that a client's channel is closed, though its writes may still be running.
    pub fn abandon(&mut self, client: &Arc<Client>) {
        for store in &mut self.stores {
            let own = store.changes.iter().filter(|(_, owner)| Arc::ptr_eq(owner, client));
            store.abandoned.extend(own.map(|(number, _)| number));
        }
    }

    /// Whether a write of a closed channel could still land on top of a newer one.
    #[inline]
    pub fn has_abandoned_writes(&self, unit: usize) -> bool {
        self.stores.get(unit).is_some_and(|store| !store.abandoned.is_empty())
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
        let store = &mut self.stores[job.unit];
        store.changes.remove(&job.number);
        store.abandoned.remove(&job.number);
        Some(job)
    }

    /// A mark that stands for every job started so far.
    pub fn mark(&self) -> u64 {
        self.jobs_started
    }

    /// Whether no job from before `mark` can change the unit any more, whoever started it.
    pub fn is_settled(&self, unit: usize, mark: u64) -> bool {
        let oldest = self.stores.get(unit).and_then(|store| store.changes.keys().next());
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
