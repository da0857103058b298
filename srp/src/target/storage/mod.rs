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
use ferrib_wire::Guid;
use job::Done;
pub(super) use job::{Client, ClientGuard, Job, Work};
use pool::Pool;
use queue::{FLUSH_THREADS, JobQueue, TRANSFER_THREADS};

use super::counters::LunCounters;
use super::{LunConfig, MAX_LUNS};
use crate::disk::{Medium, Registrant, Reservations, Unit};
use crate::scsi::Sense;
use crate::scsi::opcodes::Access;

/// Everything that a target keeps for one LUN.
pub(super) struct ServedLun {
    pub config: LunConfig,
    pub counters: LunCounters,
    pub medium: Arc<Medium>,
    /// To be changed by [`Storage::change_reservations`] alone.
    pub reservations: Reservations,
    /// The number of the job that is to commit their change.
    committing_job: Option<u64>,
    transfers: Arc<JobQueue>,
    flushes: Arc<JobQueue>,
}

/// A job's unit and its number.
type JobId = (usize, u64);

pub(super) struct Storage {
    pub runtime: Runtime,
    /// The GUIDs of the target's ports.
    pub ports: Arc<[Guid]>,
    pool: Pool,
    luns: [Option<Box<ServedLun>>; MAX_LUNS],
    /// The jobs that may yet change a block. They outlast a LUN that is taken out.
    changes: BTreeMap<JobId, Arc<Client>>,
    /// Those of them whose channel has been closed, or whose host has lost the unit.
    abandoned: BTreeSet<JobId>,
    /// Those of them that no read may overlap. Only the storage threads can wait for them.
    atomic: BTreeSet<JobId>,
    /// Whether a reservation keeps anybody from reading any LUN.
    bars_reading: bool,
    /// Whether any of those three holds, so that the usual read has one thing to ask.
    restricts_reads: bool,
    done: Arc<Done>,
    jobs_started: u64,
    /// How many jobs of any kind each unit's storage has.
    unfinished: [usize; MAX_LUNS],
    /// The write verifier of backends that have none.
    own_verifier: u128,
}

impl Storage {
    pub fn new(runtime: &Runtime, ports: Arc<[Guid]>, luns: Vec<LunConfig>) -> io::Result<Self> {
        let (sender, receiver) = unbounded();
        let mut storage = Self {
            runtime: runtime.clone(),
            done: Arc::new(Done { sender, receiver, signal: Signal::new()? }),
            pool: Pool::new(runtime)?,
            luns: [const { None }; MAX_LUNS],
            changes: BTreeMap::new(),
            abandoned: BTreeSet::new(),
            ports,
            atomic: BTreeSet::new(),
            bars_reading: false,
            restricts_reads: false,
            jobs_started: 0,
            unfinished: [0; MAX_LUNS],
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
                None => {
                    let medium = Arc::new(Medium::new(Arc::clone(&config.backend)));
                    ServedLun {
                        transfers: JobQueue::new(&medium, TRANSFER_THREADS, &self.done),
                        flushes: JobQueue::new(&medium, FLUSH_THREADS, &self.done),
                        medium,
                        reservations: config.saved_reservations.clone(),
                        committing_job: None,
                        counters: LunCounters::default(),
                        config,
                    }
                }
            }));
        }
        self.review_reservations();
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
        !has_job_of(&self.atomic, unit)
            && self.lun(unit).is_some_and(|lun| lun.config.backend.try_read_at(buffer, offset))
    }

    #[inline]
    pub fn try_write(&self, unit: usize, data: &[u8], offset: u64) -> bool {
        !has_job_of(&self.atomic, unit)
            && self.lun(unit).is_some_and(|lun| lun.config.backend.try_write_at(data, offset))
    }

    /// Whether a read may be answered with no storage thread and no further check.
    #[inline]
    pub fn allows_short_read(&self, unit: usize, nexus: &Registrant) -> bool {
        !self.restricts_reads || self.allows_restricted_read(unit, nexus)
    }

    #[cold]
    #[inline(never)]
    fn allows_restricted_read(&self, unit: usize, nexus: &Registrant) -> bool {
        !self.has_abandoned_writes(unit)
            && !has_job_of(&self.atomic, unit)
            && self.lun(unit).is_some_and(|lun| lun.reservations.admits(*nexus, Access::Read))
    }

    /// Reads what is at hand for a read that is then answered at once, and counts that.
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
        self.start_across(unit, None, client, slot, work);
    }

    /// The same for a job that `other_units` must wait for too.
    pub fn start_across(
        &mut self,
        unit: usize,
        other_units: Option<[usize; 2]>,
        client: &Arc<Client>,
        slot: usize,
        work: Work,
    ) {
        let number = self.jobs_started;
        self.jobs_started += 1;
        self.unfinished[unit] += 1;
        let job = Job {
            client: Arc::clone(client),
            slot,
            work,
            result: Ok(()),
            unit,
            other_units,
            number,
        };
        let Some(Some(lun)) = self.luns.get_mut(unit) else {
            return self.done.push(Job { result: Err(Sense::NO_SUCH_LUN), ..job });
        };
        if job.work.writes() {
            self.changes.extend(job.ids().map(|id| (id, Arc::clone(client))));
        }
        if job.work.is_atomic() {
            self.atomic.insert((unit, number));
            self.restricts_reads = true;
        }
        if let Work::Reserve(change) = &job.work {
            lun.committing_job = Some(number);
            if change.record.is_none() {
                return self.done.push(job);
            }
        }
        let queue = if matches!(job.work, Work::Flush) { &lun.flushes } else { &lun.transfers };
        let needs_thread = queue.push(job);
        if needs_thread {
            self.pool.submit(queue);
        }
    }

    /// Notes that a client has lost a unit, or with `None` all, though its writes may still be running.
    pub fn abandon(&mut self, client: &Arc<Client>, unit: Option<usize>) {
        let own = self.changes.iter().filter(|(_, owner)| Arc::ptr_eq(owner, client));
        let own = own.filter(|((of, _), _)| unit.is_none_or(|unit| unit == *of));
        self.abandoned.extend(own.map(|(id, _)| id));
        self.review_restrictions();
    }

    /// Whether a write of a closed channel, or of a host that has lost the unit, could still land on top of a newer one.
    #[inline]
    pub fn has_abandoned_writes(&self, unit: usize) -> bool {
        has_job_of(&self.abandoned, unit)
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
        let mut job = self.done.receiver.try_recv().ok()?;
        self.unfinished[job.unit] -= 1;
        job.ids().for_each(|id| _ = self.changes.remove(&id));
        if self.restricts_reads {
            job.ids().for_each(|id| _ = self.abandoned.remove(&id));
            self.atomic.remove(&(job.unit, job.number));
            self.review_restrictions();
        }
        if matches!(job.work, Work::Reserve(_)) {
            self.commit(&mut job);
        }
        Some(job)
    }

    #[cold]
    fn commit(&mut self, job: &mut Job) {
        // The LUN may have been taken out meanwhile, and its number given to another.
        if self.lun(job.unit).is_some_and(|lun| lun.committing_job == Some(job.number)) {
            self.change_reservations(job.unit, |it| it.commit(job.result.is_ok()));
        } else {
            job.result = Err(Sense::NO_SUCH_LUN);
        }
    }

    /// `None` if there is no such LUN.
    pub fn change_reservations<T>(
        &mut self,
        unit: usize,
        change: impl FnOnce(&mut Reservations) -> T,
    ) -> Option<T> {
        let result = change(&mut self.lun_mut(unit)?.reservations);
        self.review_reservations();
        Some(result)
    }

    /// Ends each RESERVE of an I_T nexus that has no channel left.
    pub fn forget_nexus(&mut self, nexus: Registrant) {
        self.luns.iter_mut().flatten().for_each(|lun| lun.reservations.end_reserve(Some(nexus)));
        self.review_reservations();
    }

    fn review_reservations(&mut self) {
        let bars_reading = self.luns().any(|lun| lun.reservations.bars_reading());
        self.bars_reading = bars_reading;
        self.review_restrictions();
    }

    fn review_restrictions(&mut self) {
        self.restricts_reads =
            self.bars_reading || !self.abandoned.is_empty() || !self.atomic.is_empty();
    }

    /// A mark that stands for every job started so far.
    pub fn mark(&self) -> u64 {
        self.jobs_started
    }

    /// Whether no job from before `mark` can change the unit any more, whoever started it.
    pub fn is_settled(&self, unit: usize, mark: u64) -> bool {
        self.changes.range((unit, 0)..(unit, mark)).next().is_none()
    }

    /// Whether the unit has been taken out, and a job still has its file open.
    pub fn is_draining(&self, unit: usize) -> bool {
        self.lun(unit).is_none() && self.unfinished[unit] > 0
    }

    /// Makes the descriptor unreadable until another job ends.
    pub fn arm(&self) {
        self.done.signal.clear();
    }
}

#[inline]
fn has_job_of(jobs: &BTreeSet<JobId>, unit: usize) -> bool {
    !jobs.is_empty() && jobs.range((unit, 0)..=(unit, u64::MAX)).next().is_some()
}

impl AsFd for Storage {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.done.signal.as_fd()
    }
}
