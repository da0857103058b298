//! One LUN's jobs of one kind, of which only so many run at once.

use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};

use crossbeam_channel::{Receiver, Sender, unbounded};

use super::job::{Done, Job, Work};
use crate::disk::{Fault, Medium};
use crate::scsi::Sense;

pub(super) const TRANSFER_THREADS: usize = 2;
pub(super) const FLUSH_THREADS: usize = 1;
pub(super) const THREADS_PER_LUN: usize = TRANSFER_THREADS + FLUSH_THREADS;

/// Each job holds a buffer or a slot of its channel, which bounds them.
pub(super) struct JobQueue {
    medium: Arc<Medium>,
    sender: Sender<Job>,
    receiver: Receiver<Job>,
    /// The jobs that wait or run. As many threads are due to the queue, up to `most_threads`.
    unfinished: AtomicUsize,
    most_threads: usize,
    done: Arc<Done>,
    has_warned: AtomicBool,
}

impl JobQueue {
    pub fn new(medium: &Arc<Medium>, most_threads: usize, done: &Arc<Done>) -> Arc<Self> {
        let (sender, receiver) = unbounded();
        Arc::new(Self {
            medium: Arc::clone(medium),
            sender,
            receiver,
            unfinished: AtomicUsize::new(0),
            most_threads,
            done: Arc::clone(done),
            has_warned: AtomicBool::new(false),
        })
    }

    /// Says whether another call of [`run_next`](Self::run_next) is now due.
    pub fn push(&self, job: Job) -> bool {
        // It cannot be closed while this holds a receiver.
        _ = self.sender.send(job);
        self.unfinished.fetch_add(1, SeqCst) < self.most_threads
    }

    /// Runs a job, and says whether another call is due in place of this one.
    pub fn run_next(&self) -> bool {
        let Ok(mut job) = self.receiver.try_recv() else { return false };
        let mut count = 1;
        if matches!(job.work, Work::Flush) {
            // One flush serves all that were asked for before it starts.
            count = self.unfinished.load(SeqCst);
            job.result = self.run(&mut job);
            for other in self.receiver.try_iter().take(count - 1) {
                self.done.push(Job { result: job.result, ..other });
            }
        } else if job.client.wants(job.slot) || matches!(job.work, Work::Reserve(_)) {
            job.result = self.run(&mut job);
        }
        let left = self.unfinished.fetch_sub(count, SeqCst) - count;
        self.done.push(job);
        left >= self.most_threads
    }

    fn run(&self, job: &mut Job) -> Result<(), Sense> {
        let is_read = !job.work.writes() && !matches!(job.work, Work::Flush);
        let fault = if is_read { Fault::Read } else { Fault::Write };
        // A job that never came back would hold up every later reset of the LUN.
        let result = catch_unwind(AssertUnwindSafe(|| call(&self.medium, &mut job.work)))
            .unwrap_or_else(|_| Err(fault(io::Error::other("its backend panicked"))));
        let error = match &result {
            Err(Fault::Read(error) | Fault::Write(error)) => Some(error),
            Ok(()) | Err(Fault::Miscompare(_)) => None,
        };
        // One line for each run of failures.
        let has_warned = self.has_warned.swap(error.is_some(), Relaxed);
        if let (Some(error), false) = (error, has_warned) {
            tracing::warn!("the storage of LUN {} failed: {error}", job.unit);
        }
        result.map_err(|fault| match &job.work {
            Work::Reserve(_) => Sense::CANNOT_REGISTER,
            Work::Other { operation, .. } => operation.sense(&fault),
            _ => fault.sense(),
        })
    }
}

fn call(medium: &Medium, work: &mut Work) -> Result<(), Fault> {
    match work {
        Work::Read { buffer, offset, .. } => medium.read(buffer, *offset),
        Work::Write { buffer, offset } => medium.write(buffer, *offset),
        Work::Compare { buffer, offset, at, write_first: false } => {
            medium.compare(buffer, *offset, *at)
        }
        Work::Compare { buffer, offset, at, write_first: true } => {
            medium.write_and_compare(buffer, *offset, *at)
        }
        Work::Reserve(change) => {
            let save = |record| medium.backend.save_reservations(record);
            change.record.as_deref().map_or(Ok(()), save).map_err(Fault::Write)
        }
        Work::Other { operation, answer } => operation.run(medium).map(|it| *answer = it),
        Work::Flush => medium.backend.flush().map_err(Fault::Write),
    }
}
