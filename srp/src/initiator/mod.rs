//! The initiator: the state machine of [`crate::nexus`], tied to verbs and the connection manager.
//!
//! A command has a slot number. Under it, the nexus keeps a `Task` and the initiator a [`Slot`] with
//! the buffers. A channel likewise has a `ChannelState` in the nexus, and a `Channel` with its QP.
//!
//! # One read
//!
//! [`queue`] drives all of it, and reads from top to bottom in this order. [`Initiator::submit`]
//! does steps 1 and 2, and [`Initiator::poll`] the rest, and step 2 for a command that had to wait.
//!
//! | | In `queue` | Calls | To |
//! |---|---|---|---|
//! | 1 | `queue_request` | `Request::check` | make the CDB |
//! | | `queue_command` | `Nexus::submit` | take a slot, where the buffer is put |
//! | 2 | `dispatch` | `Nexus::next_ready_command` | choose a channel, and spend a credit |
//! | | | `Channel::send_commands` | bind a key to the buffer, and send SRP_CMD |
//! | | | | *The target writes into the buffer, and sends SRP_RSP* |
//! | 3 | `poll_cq` | `Channel::receive`, `Nexus::receive` | find the task, and record its outcome |
//! | | `run_actions` | `Slot::invalidate` | post the key's invalidation |
//! | 4 | `poll_cq` | `Nexus::invalidated` | finish the task, since the target cannot reach the buffer |
//! | 5 | `complete` | `Slot::take_buffer` | return the buffer in a [`Completion`] |
//!
//! [`blocking`] has the calls that wait for their own commands, [`survey`] finds and opens disks, and
//! [`file`] shares the queue between threads. [`multipath`] provides the
//! [`session`] that commands go to, and replaces it after a failure. Commands stay queued until
//! that session is *admitted*: until queries have shown that it leads to the right disks.

mod blocking;
mod builder;
mod channel;
mod disk;
mod file;
mod multipath;
mod queue;
mod request;
mod reservations;
mod session;
mod slot;
mod survey;

use std::collections::VecDeque;
use std::fmt;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::time::Instant;

pub use builder::InitiatorBuilder;
pub(crate) use disk::STATUS_LEN;
pub use disk::{Disk, Extent};
use ferrib_verbs::runtime::Runtime;
use ferrib_verbs::{Buffer, BufferPool, Port, ProtectionDomain};
pub use file::DiskFile;
use multipath::{Multipath, Path};
pub(crate) use queue::BATCH;
pub use request::{Completion, Rejected, Request};
pub use reservations::ReservationType;
use slot::Slot;
pub(crate) use survey::{Survey, Wanted};

use crate::nexus::identity::Directory;
use crate::nexus::{Nexus, ReadyCommand};
use crate::scsi::block::unmap_list_len;
use crate::{Error, TargetAddress, status};

/// The slots beyond the user's depth: those of the blocking calls, and one for admission.
const OWN_SLOTS: usize = blocking::DEPTH + 1;

/// A session with an SRP target, which survives the loss of its connection.
///
/// [`submit`](Self::submit) and [`poll`](Self::poll) keep many commands in flight with no copy,
/// allocation or system call. [`read_at`](Self::read_at) and its like block, copy, and take any
/// range of bytes. The two kinds may be mixed.
///
/// It has no thread. Data, timeouts and recovery all move inside its calls, so keep polling while
/// requests are pending. Every request that is accepted ends in exactly one completion, whatever
/// the target does. Dropping the initiator logs out, and drops the buffers that it still has.
///
/// A [`DiskFile`] does the polling itself, and can be shared.
pub struct Initiator {
    nexus: Nexus,
    /// Numbered as the nexus's tasks are.
    slots: Box<[Slot]>,
    multipath: Multipath,
    runtime: Runtime,
    /// Where buffers are registered: on the adapter of the first path that worked.
    pd: ProtectionDomain,
    settings: InitiatorBuilder,
    disks: Vec<Disk>,
    /// As of the last [`open`](Self::open), so that opening every LUN does not ask each many times.
    directory: Directory,
    depth: usize,
    pending: usize,
    /// The commands that are being sent. It is a field so that it is allocated once.
    batch: Vec<ReadyCommand>,
    /// Completions that came while a blocking call was waiting for its own.
    deferred: VecDeque<Completion>,
    next_tick: Instant,
    /// How often the CQ has been polled for a completion. It wraps.
    polls: u32,
    unmap_lists: BufferPool,
    /// For the blocking calls, made on first use.
    blocking_pool: Option<BufferPool>,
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

    fn log_in(paths: Vec<Path>, depth: usize, settings: InitiatorBuilder) -> Result<Self, Error> {
        let slots = depth + OWN_SLOTS;
        let mut nexus = Nexus::new(slots, settings.timeouts);
        let (multipath, pd) = Multipath::connect(paths, &mut nexus)?;
        let runtime = pd.device().runtime().clone();
        Ok(Self {
            nexus,
            slots: (0..slots).map(|_| Slot::new()).collect(),
            multipath,
            settings,
            disks: Vec::new(),
            directory: Directory::default(),
            depth,
            pending: 0,
            batch: Vec::with_capacity(BATCH),
            deferred: VecDeque::with_capacity(depth),
            next_tick: runtime.now(),
            polls: 0,
            unmap_lists: pd.pool(unmap_list_len(1), slots)?,
            blocking_pool: None,
            runtime,
            pd,
        })
    }

    /// A buffer for requests. Any other buffer of the same adapter does as well.
    pub fn buffer(&self, len: usize) -> Result<Buffer, Error> {
        Ok(self.pd.buffer(len)?)
    }

    /// `count` buffers for requests, which go back to the pool when they are dropped.
    pub fn pool(&self, buffer_size: usize, count: usize) -> Result<BufferPool, Error> {
        Ok(self.pd.pool(buffer_size, count)?)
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
        self.multipath.active_path()
    }

    /// How often the target has said that its LUNs, or the size of one, have changed.
    ///
    /// It says so in its response to some command. When this number has risen, [`luns`](Self::luns)
    /// and [`open`](Self::open) show what is new.
    pub fn lun_changes(&self) -> u64 {
        self.nexus.lun_changes
    }

    /// Whether a disk has gone for good, and a flush had vouched for all that was written to it.
    pub(crate) fn has_gone_flushed(&self, disk: &Disk) -> bool {
        let state = &self.nexus.disks[disk.nexus_index()];
        state.stopped.is_some() && !state.cache.owes_flush()
    }

    /// Its session, with these LUNs, unless no adapter answers.
    pub(crate) fn sessions(&self, luns: &[u64]) -> Vec<status::Session> {
        Vec::from_iter(self.multipath.status(luns))
    }

    /// The clock and the waiting that the initiator goes by.
    pub(crate) fn runtime(&self) -> &Runtime {
        &self.runtime
    }

    pub(crate) fn check_own(&self, disk: &Disk) -> Result<(), Error> {
        disk.nexus_index_in(&self.disks).map(drop)
    }

    /// Lets flushes of `disk` succeed again after one has failed with [`Error::WritesLost`].
    ///
    /// The caller then repeats, or gives up, every write since the last flush that succeeded. A
    /// loss that no flush has reported yet is still reported, and flushes that are pending still fail.
    pub fn accept_lost_writes(&mut self, disk: &Disk) {
        if let Ok(index) = disk.nexus_index_in(&self.disks) {
            self.nexus.accept_loss(index);
        }
    }
}

impl Drop for Initiator {
    fn drop(&mut self) {
        self.multipath.log_out(&mut self.slots);
    }
}

impl AsFd for Initiator {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.multipath.as_fd()
    }
}

impl AsRawFd for Initiator {
    fn as_raw_fd(&self) -> RawFd {
        self.as_fd().as_raw_fd()
    }
}

impl fmt::Debug for Initiator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Initiator");
        fields.field("active_path", &self.active_path()).field("pending", &self.pending);
        fields.field("disks", &self.disks).finish_non_exhaustive()
    }
}
