//! One LUN's jobs of one kind, of which only so many run at once.

use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};

use crossbeam_channel::{Receiver, Sender, unbounded};

use super::job::{Done, Job, Work};
use crate::disk::{Backend, failure_sense};
use crate::scsi::Sense;

pub(super) const TRANSFER_THREADS: usize = 2;
pub(super) const FLUSH_THREADS: usize = 1;
pub(super) const THREADS_PER_LUN: usize = TRANSFER_THREADS + FLUSH_THREADS;

/// Each job holds a buffer or a slot of its channel, which bounds them.
pub(super) struct JobQueue {
    backend: Arc<dyn Backend>,
    sender: Sender<Job>,
    receiver: Receiver<Job>,
    /// The jobs that wait or run. As many threads are due to the queue, up to `most_threads`.
    unfinished: AtomicUsize,
    most_threads: usize,
    done: Arc<Done>,
    has_warned: AtomicBool,
}

impl JobQueue {
    pub fn new(backend: &Arc<dyn Backend>, most_threads: usize, done: &Arc<Done>) -> Arc<Self> {
        let (sender, receiver) = unbounded();
        Arc::new(Self {
            backend: Arc::clone(backend),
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
        } else if !job.client.is_gone.load(Relaxed) {
            job.result = self.run(&mut job);
        }
        let left = self.unfinished.fetch_sub(count, SeqCst) - count;
        self.done.push(job);
        left >= self.most_threads
    }

    fn run(&self, job: &mut Job) -> Result<(), Sense> {
        let is_read = !job.work.writes() && !matches!(job.work, Work::Flush);
        let otherwise = if is_read { Sense::READ_ERROR } else { Sense::WRITE_ERROR };
        let backend = &self.backend;
        let call = || match &mut job.work {
            Work::Read { buffer, offset, .. } => backend.read_at(buffer, *offset),
            Work::Write { buffer, offset } => backend.write_at(buffer, *offset),
            Work::Flush => backend.flush(),
            Work::Other { operation, answer } => operation.run(&**backend).map(|it| *answer = it),
        };
        // A job that never came back would hold up every later reset of the LUN.
        let result = catch_unwind(AssertUnwindSafe(call))
            .unwrap_or_else(|_| Err(io::Error::other("its backend panicked")));
        // One line for each run of failures.
        let has_warned = self.has_warned.swap(result.is_err(), Relaxed);
        if let (Err(error), false) = (&result, has_warned) {
            tracing::warn!("the storage of LUN {} failed: {error}", job.unit);
        }
        result.map_err(|error| failure_sense(&error, otherwise))
    }
}
