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

use super::counters::LunCounters;
use super::{LunConfig, MAX_LUNS};
use crate::disk::Unit;
use crate::scsi::Sense;

/// Everything that a target keeps for one LUN.
pub(super) struct ServedLun {
    pub config: LunConfig,
    pub counters: LunCounters,
    transfers: Arc<JobQueue>,
    flushes: Arc<JobQueue>,
}

/// A job's unit and its number.
type JobId = (usize, u64);

pub(super) struct Storage {
    pub runtime: Runtime,
    pool: Pool,
    luns: [Option<Box<ServedLun>>; MAX_LUNS],
    /// The jobs that may yet change a block. They outlast a LUN that is taken out.
    changes: BTreeMap<JobId, Arc<Client>>,
    /// Those of them whose channel has been closed.
    abandoned: BTreeSet<JobId>,
    done: Arc<Done>,
    jobs_started: u64,
    /// The write verifier of backends that have none.
    own_verifier: u128,
}

impl Storage {
    pub fn new(runtime: &Runtime, luns: Vec<LunConfig>) -> io::Result<Self> {
        let (sender, receiver) = unbounded();
        let mut storage = Self {
            runtime: runtime.clone(),
            done: Arc::new(Done { sender, receiver, signal: Signal::new()? }),
            pool: Pool::new(runtime)?,
            luns: [const { None }; MAX_LUNS],
            changes: BTreeMap::new(),
            abandoned: BTreeSet::new(),
            jobs_started: 0,
            own_verifier: u128::from(runtime.random()) << 64 | u128::from(runtime.random()),
        };
        storage.configure(luns);
        Ok(storage)
    }

    /// Serves exactly these LUNs. A number that stays must have the same backend.
    pub fn configure(&mut self, configs: Vec<LunConfig>) {
        let mut old = std::mem::replace(&mut self.luns, [const { None }; MAX_LUNS]);
        for config in configs {
            let number = config.number;
            self.luns[number] = Some(Box::new(match old[number].take() {
                Some(lun) => ServedLun { config, ..*lun },
                None => ServedLun {
                    transfers: JobQueue::new(&config.backend, TRANSFER_THREADS, &self.done),
                    flushes: JobQueue::new(&config.backend, FLUSH_THREADS, &self.done),
                    counters: LunCounters::default(),
                    config,
                },
            }));
        }
    }

    #[inline]
    pub fn lun(&self, unit: usize) -> Option<&ServedLun> {
        self.luns.get(unit)?.as_deref()
    }

    #[inline]
    pub fn lun_mut(&mut self, unit: usize) -> Option<&mut ServedLun> {
        self.luns.get_mut(unit)?.as_deref_mut()
    }

    #[inline]
    pub fn unit(&self, unit: usize) -> Option<&Unit> {
        self.lun(unit).map(|lun| &lun.config.unit)
    }

    /// In the order of their numbers.
    pub fn luns(&self) -> impl Iterator<Item = &ServedLun> {
        self.luns.iter().filter_map(Option::as_deref)
    }

    pub fn configs(&self) -> impl Iterator<Item = &LunConfig> {
        self.luns().map(|lun| &lun.config)
    }

    /// Starts and stops threads, and says when to be called again.
    #[inline]
    pub fn adjust_threads(&mut self, now: Instant) -> Option<Instant> {
        self.pool.adjust(now)
    }

    #[inline]
    pub fn try_read(&self, unit: usize, buffer: &mut [u8], offset: u64) -> bool {
        self.lun(unit).is_some_and(|lun| lun.config.backend.try_read_at(buffer, offset))
    }

    /// The same for a read that is then answered at once, which it counts.
    #[inline]
    pub fn serve_short_read(&mut self, unit: usize, buffer: &mut [u8], offset: u64) -> bool {
        let Some(Some(lun)) = self.luns.get_mut(unit) else { return false };
        let started = lun.counters.wants_sample().then(|| self.runtime.now());
        if !lun.config.backend.try_read_at(buffer, offset) {
            return false;
        }
        if let Some(started) = started {
            lun.counters.set_sample(self.runtime.now().saturating_duration_since(started));
        }
        lun.counters.count_short_read(buffer.len() as u32);
        true
    }

    #[inline]
    pub fn prefetch(&self, unit: usize, offset: u64, len: u32) {
        if let Some(lun) = self.lun(unit) {
            lun.config.backend.prefetch(offset, len.into());
        }
    }

    pub fn write_verifier(&self, unit: usize) -> u128 {
        self.lun(unit)
            .and_then(|lun| lun.config.backend.write_verifier())
            .unwrap_or(self.own_verifier)
    }

    pub fn start(&mut self, unit: usize, client: &Arc<Client>, slot: usize, work: Work) {
        let number = self.jobs_started;
        self.jobs_started += 1;
        let job = Job { client: Arc::clone(client), slot, work, result: Ok(()), unit, number };
        let Some(Some(lun)) = self.luns.get(unit) else {
            return self.done.push(Job { result: Err(Sense::NO_SUCH_LUN), ..job });
        };
        if job.work.writes() {
            self.changes.insert((unit, number), Arc::clone(client));
        }
        let queue = if matches!(job.work, Work::Flush) { &lun.flushes } else { &lun.transfers };
        let needs_thread = queue.push(job);
        if needs_thread {
            self.pool.submit(queue);
        }
    }

    /// Notes that a client's channel is closed, though its writes may still be running.
    pub fn abandon(&mut self, client: &Arc<Client>) {
        let own = self.changes.iter().filter(|(_, owner)| Arc::ptr_eq(owner, client));
        self.abandoned.extend(own.map(|(id, _)| id));
    }

    /// Whether a write of a closed channel could still land on top of a newer one.
    #[inline]
    pub fn has_abandoned_writes(&self, unit: usize) -> bool {
        !self.abandoned.is_empty()
            && self.abandoned.range((unit, 0)..=(unit, u64::MAX)).next().is_some()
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
        self.changes.remove(&(job.unit, job.number));
        self.abandoned.remove(&(job.unit, job.number));
        Some(job)
    }

    /// A mark that stands for every job started so far.
    pub fn mark(&self) -> u64 {
        self.jobs_started
    }

    /// Whether no job from before `mark` can change the unit any more, whoever started it.
    pub fn is_settled(&self, unit: usize, mark: u64) -> bool {
        self.changes.range((unit, 0)..(unit, mark)).next().is_none()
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
