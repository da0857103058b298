//! The initiator: [`crate::nexus`] tied to verbs and the connection manager.

mod admission;
mod blocking;
mod buffers;
mod builder;
mod channel;
mod disk;
mod engine;
mod logins;
mod path;
mod recovery;
mod request;
mod session;
mod sleeper;
mod standby;

use std::collections::VecDeque;
use std::fmt;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

pub use builder::InitiatorBuilder;
pub use disk::Disk;
use engine::{Done, Engine};
use ferrib_verbs::runtime::{Runtime, earliest};
use ferrib_verbs::{Buffer, BufferPool, Port};
use request::Checked;
pub use request::{Completion, Rejected, Request};

use crate::nexus::identity::Directory;
use crate::nexus::{Job, Outcome, Unit};
use crate::scsi::block::{emit_unmap_list, unmap_list_len};
use crate::{Error, TargetAddress};

/// The slots that the user's depth leaves alone: those of the blocking calls, and admission's.
const OWN_SLOTS: usize = blocking::DEPTH + 1;

/// What the initiator remembers of the request in a slot.
#[derive(Default)]
struct Ticket {
    tag: u64,
    is_blocking: bool,
    is_unmap: bool,
    then_flush: bool,
    /// A write that has succeeded, while the flush that follows it is in this slot.
    written: Option<Completion>,
}

/// A session with an SRP target, which survives the loss of its connection.
///
/// [`submit`](Self::submit) and [`poll`](Self::poll) keep many commands in flight with no copy,
/// allocation or system call. [`read_at`](Self::read_at) and its like block, copy, and take any
/// range of bytes. The two kinds may be mixed.
///
/// It has no thread. Data, timeouts and recovery all move inside its calls, so keep polling while
/// requests are pending. Every request that is accepted ends in exactly one completion, whatever
/// the target does. Dropping the initiator logs out, and drops the buffers that it still has.
pub struct Initiator {
    engine: Engine,
    settings: InitiatorBuilder,
    disks: Vec<Disk>,
    /// As of the last [`open`](Self::open), so that opening every LUN does not ask each many times.
    directory: Directory,
    tickets: Box<[Ticket]>,
    depth: usize,
    pending: usize,
    /// Completions that came while a blocking call was waiting for its own.
    ready: VecDeque<Completion>,
    unmap_lists: BufferPool,
    /// For the blocking calls, made on first use.
    staging: Option<BufferPool>,
}

impl Initiator {
    /// Logs in to `target` through `port`, which should be active, with the default settings.
    pub fn connect(port: &Port, target: &TargetAddress) -> Result<Self, Error> {
        Self::builder().path(port, target).connect()
    }

    /// Starts describing an initiator with other settings, or with several paths.
    pub fn builder() -> InitiatorBuilder {
        InitiatorBuilder::new()
    }

    fn new(engine: Engine, depth: usize, settings: InitiatorBuilder) -> Result<Self, Error> {
        Ok(Self {
            unmap_lists: engine.pd.pool(unmap_list_len(1), depth + OWN_SLOTS)?,
            tickets: (0..depth + OWN_SLOTS).map(|_| Ticket::default()).collect(),
            ready: VecDeque::with_capacity(depth),
            disks: Vec::new(),
            directory: Directory::default(),
            pending: 0,
            staging: None,
            engine,
            settings,
            depth,
        })
    }

    /// A buffer for requests. Any other buffer of the same adapter does as well.
    pub fn buffer(&self, len: usize) -> Result<Buffer, Error> {
        Ok(self.engine.pd.buffer(len)?)
    }

    /// `count` buffers for requests, which go back to the pool when they are dropped.
    pub fn pool(&self, buffer_size: usize, count: usize) -> Result<BufferPool, Error> {
        Ok(self.engine.pd.pool(buffer_size, count)?)
    }

    /// How many requests may be pending.
    pub fn depth(&self) -> usize {
        self.depth
    }

    /// How many requests have been submitted whose completions have not been collected.
    #[inline]
    pub fn pending(&self) -> usize {
        self.pending
    }

    /// The path in use, counted in the order in which they were given; `None` while reconnecting.
    pub fn active_path(&self) -> Option<usize> {
        self.engine.working_path()
    }

    pub(crate) fn check_own(&self, disk: &Disk) -> Result<(), Error> {
        disk.binding_in(&self.disks).map(drop)
    }

    /// Lets flushes of `disk` succeed again after one has failed with [`Error::WritesLost`].
    ///
    /// The caller then repeats, or gives up, every write since the last flush that succeeded. A
    /// loss that no flush has reported yet is still reported, and flushes that are pending still fail.
    pub fn accept_lost_writes(&mut self, disk: &Disk) {
        if let Ok(binding) = disk.binding_in(&self.disks) {
            self.engine.nexus.accept_loss(binding);
        }
    }

    /// The clock and the waiting that the initiator goes by.
    #[doc(hidden)]
    pub fn runtime(&self) -> &Runtime {
        &self.engine.runtime
    }

    /// Starts a request. It never blocks.
    ///
    /// # Errors
    ///
    /// A request that is invalid, or that finds the queue full, gives its buffer back.
    #[inline]
    pub fn submit(&mut self, request: Request<'_>) -> Result<(), Rejected> {
        self.enqueue(request)?;
        self.engine.send_off();
        Ok(())
    }

    /// Like [`submit`](Self::submit), for a caller that keeps polling. It is much faster with many
    /// small requests.
    ///
    /// While others are in flight, requests wait to leave together: when there are enough, or at the
    /// next `submit`, [`arm`](Self::arm), or poll that finds no completion.
    ///
    /// # Errors
    ///
    /// As for `submit`.
    #[inline]
    pub fn enqueue(&mut self, request: Request<'_>) -> Result<(), Rejected> {
        if self.pending == self.depth {
            return Err(Rejected { error: Error::QueueFull, buffer: request.buffer });
        }
        self.start(request, false)?;
        self.pending += 1;
        Ok(())
    }

    #[inline]
    fn start(&mut self, request: Request<'_>, is_blocking: bool) -> Result<(), Rejected> {
        let (Checked { job, unmap, then_flush }, mut buffer) = match request.check(&self.disks) {
            Ok(checked) => (checked, request.buffer),
            Err(error) => return Err(Rejected { error, buffer: request.buffer }),
        };
        if let Some(blocks) = unmap {
            // The pool has a list for every slot.
            buffer = self.unmap_lists.take();
            buffer.iter_mut().for_each(|list| list.copy_from_slice(&emit_unmap_list(blocks)));
        }
        let ticket = Ticket {
            tag: request.tag,
            is_blocking,
            is_unmap: unmap.is_some(),
            then_flush,
            written: None,
        };
        self.tickets[self.engine.enqueue(job, buffer)] = ticket;
        Ok(())
    }

    /// The next completion, if there is one. It never blocks.
    #[inline]
    pub fn poll(&mut self) -> Option<Completion> {
        let completion = self.ready.pop_front().or_else(|| Some(self.next()?.0))?;
        self.pending -= 1;
        Some(completion)
    }

    /// The next completion of any request, and whether that was a blocking call's.
    #[inline]
    fn next(&mut self) -> Option<(Completion, bool)> {
        loop {
            let Done { slot, outcome, buffer } = self.engine.poll()?;
            let Ticket { tag, is_blocking, is_unmap, then_flush, written } =
                std::mem::take(&mut self.tickets[slot]);
            let completion = match written {
                Some(write) => Completion {
                    outcome: Outcome { error: outcome.error, ..write.outcome },
                    ..write
                },
                None => Completion { tag, outcome, buffer: buffer.filter(|_| !is_unmap) },
            };
            if !then_flush || completion.status().is_err() {
                return Some((completion, is_blocking));
            }
            self.flush_after(self.engine.nexus.job(slot).unit, completion, is_blocking);
        }
    }

    #[cold]
    fn flush_after(&mut self, unit: Unit, write: Completion, is_blocking: bool) {
        self.tickets[self.engine.start(Job::flush(unit), None)] =
            Ticket { is_blocking, written: Some(write), ..Ticket::default() };
    }

    /// The next completion. It polls for a moment, then sleeps.
    ///
    /// It returns `None` only if nothing is pending: every request ends within the timeouts.
    #[inline]
    pub fn wait(&mut self) -> Option<Completion> {
        if self.pending == 0 {
            return None;
        }
        self.wait_timeout(Duration::MAX)
    }

    /// The next completion, or `None` after `timeout`. It waits even if nothing is pending, and
    /// meanwhile answers the target and reconnects.
    #[inline]
    pub fn wait_timeout(&mut self, timeout: Duration) -> Option<Completion> {
        self.poll().or_else(|| self.wait_for(timeout, Self::poll))
    }

    fn wait_for<T>(
        &mut self,
        timeout: Duration,
        mut attempt: impl FnMut(&mut Self) -> Option<T>,
    ) -> Option<T> {
        const POLLS_PER_LOOK: usize = 16;
        let mut limits = None;
        loop {
            _ = self.engine.nexus.has_finished() || (0..POLLS_PER_LOOK).any(|_| self.engine.turn());
            if let Some(found) = attempt(self) {
                return Some(found);
            }
            let (runtime, now) = (&self.engine.runtime, self.engine.runtime.now());
            let (sleep_at, deadline) = *limits
                .get_or_insert_with(|| (now + runtime.worth_polling(), runtime.deadline(timeout)));
            if now >= deadline {
                return None;
            }
            if now >= sleep_at {
                let wake_at = earliest(self.engine.arm(), Some(deadline)).unwrap_or(deadline);
                self.engine.runtime.wait(&[self.as_fd()], wake_at);
            }
        }
    }

    /// Prepares for sleeping in an event loop. Call it when [`poll`](Self::poll) has returned `None`.
    ///
    /// Then poll again once the initiator's descriptor is readable, or after the time that this
    /// returns, if it returns one. The descriptor stays the same over reconnects.
    pub fn arm(&mut self) -> Option<Duration> {
        if !self.ready.is_empty() {
            return Some(Duration::ZERO);
        }
        Some(self.engine.arm()?.saturating_duration_since(self.engine.runtime.now()))
    }
}

impl AsFd for Initiator {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.engine.as_fd()
    }
}

impl fmt::Debug for Initiator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Initiator");
        fields.field("active_path", &self.active_path()).field("pending", &self.pending);
        fields.field("disks", &self.disks).finish_non_exhaustive()
    }
}
