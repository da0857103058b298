//! Work that waits for disks, kept off the thread that serves initiators.
//!
//! Each LUN has a queue for reads and writes and another for flushes, and each queue may occupy only
//! so many threads. So neither a slow flush nor a stalled neighbour holds anything else up.

mod job;
mod pool;
mod queue;

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Instant;

use crossbeam_channel::unbounded;
use ferrib_verbs::runtime::{Runtime, Signal};
use job::Done;
pub(super) use job::{Client, ClientGuard, Job, Work};
use pool::Pool;
use queue::{FLUSH_THREADS, JobQueue, TRANSFER_THREADS};

use crate::disk::{Backend, Unit};

struct LunStorage {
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
    luns: Vec<LunStorage>,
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
        let lun = |backend| LunStorage {
            backend: Arc::clone(backend),
            transfers: JobQueue::new(backend, TRANSFER_THREADS, &done),
            flushes: JobQueue::new(backend, FLUSH_THREADS, &done),
            changes: BTreeMap::new(),
            abandoned: BTreeSet::new(),
        };
        let luns = backends.iter().map(lun).collect();
        let own_verifier = u128::from(runtime.random()) << 64 | u128::from(runtime.random());
        Ok(Self { units, pool, luns, done, jobs_started: 0, own_verifier })
    }

    /// Starts and stops threads, and says when to be called again.
    #[inline]
    pub fn adjust_threads(&mut self, now: Instant) -> Option<Instant> {
        self.pool.adjust(now)
    }

    #[inline]
    pub fn try_read(&self, unit: usize, buffer: &mut [u8], offset: u64) -> bool {
        self.luns[unit].backend.try_read_at(buffer, offset)
    }

    #[inline]
    pub fn prefetch(&self, unit: usize, offset: u64, len: u32) {
        self.luns[unit].backend.prefetch(offset, len.into());
    }

    pub fn write_verifier(&self, unit: usize) -> u128 {
        self.luns[unit].backend.write_verifier().unwrap_or(self.own_verifier)
    }

    pub fn start(&mut self, unit: usize, client: &Arc<Client>, slot: usize, work: Work) {
        let lun = &mut self.luns[unit];
        let number = self.jobs_started;
        self.jobs_started += 1;
        if matches!(work, Work::Write { .. } | Work::Discard(_)) {
            lun.changes.insert(number, Arc::clone(client));
        }
        let queue = if matches!(work, Work::Flush) { &lun.flushes } else { &lun.transfers };
        let job = Job { client: Arc::clone(client), slot, work, result: Ok(()), unit, number };
        let needs_thread = queue.push(job);
        if needs_thread {
            self.pool.submit(queue);
        }
    }

    /// Notes that a client's channel is closed, though its writes may still be running.
    pub fn abandon(&mut self, client: &Arc<Client>) {
        for lun in &mut self.luns {
            let own = lun.changes.iter().filter(|(_, owner)| Arc::ptr_eq(owner, client));
            lun.abandoned.extend(own.map(|(number, _)| number));
        }
    }

    /// Whether a write of a closed channel could still land on top of a newer one.
    #[inline]
    pub fn has_abandoned_writes(&self, unit: usize) -> bool {
        self.luns.get(unit).is_some_and(|lun| !lun.abandoned.is_empty())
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
        let lun = &mut self.luns[job.unit];
        lun.changes.remove(&job.number);
        lun.abandoned.remove(&job.number);
        Some(job)
    }

    /// A mark that stands for every job started so far.
    pub fn mark(&self) -> u64 {
        self.jobs_started
    }

    /// Whether no job from before `mark` can change the unit any more, whoever started it.
    pub fn is_settled(&self, unit: usize, mark: u64) -> bool {
        let oldest = self.luns.get(unit).and_then(|lun| lun.changes.keys().next());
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
