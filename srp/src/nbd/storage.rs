//! What the server needs of the disks behind it.

use std::ops::DerefMut;
use std::os::fd::BorrowedFd;
use std::task::Poll;
use std::time::{Duration, Instant};

use super::protocol::{Failure, Operation};
use crate::initiator::Extent;

/// The length of every buffer. It holds two of the longest blocks.
pub const BUFFER_LEN: usize = 128 << 10;

/// A disk as one client knows it. All is in bytes, and the limits are whole blocks.
#[derive(Clone, Copy, Debug)]
pub struct Export {
    /// The same for all clients of one disk, whatever its size was when they came.
    pub id: usize,
    pub size: u64,
    pub block_size: u32,
    pub read_only: bool,
    /// At most [`BUFFER_LEN`].
    pub max_transfer: u32,
    /// Zero if it cannot trim.
    pub max_trim: u32,
    /// Zero if zeros must be written like any other data.
    pub max_zeroes: u32,
    /// Whether it may have holes, which read as zeros.
    pub has_holes: bool,
}

impl Export {
    pub fn can_trim(&self) -> bool {
        self.max_trim > 0 && !self.read_only
    }
}

/// Where the exports are found. Each client has one question at a time, which it repeats until it
/// is answered. An error is for the client's user to read.
pub trait Catalog {
    fn list(&mut self, client: usize) -> Poll<Result<Vec<String>, String>>;

    fn find(&mut self, client: usize, name: &[u8]) -> Poll<Result<Export, String>>;
}

/// What a disk can do in one step, on whole blocks.
#[derive(Clone, Copy, Debug)]
pub struct Command {
    pub export: usize,
    pub operation: Operation,
    pub offset: u64,
    pub len: u32,
}

impl Command {
    pub fn writes(&self) -> bool {
        matches!(
            self.operation,
            Operation::Write { .. } | Operation::Zero { .. } | Operation::Trim { .. }
        )
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        self.export == other.export
            && self.offset < other.offset + u64::from(other.len)
            && other.offset < self.offset + u64::from(self.len)
    }
}

/// Why a command was not started.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    /// No command can be, until one has ended.
    Full,
    /// Its export has its share of the queue.
    Busy,
    Failed(Failure),
}

/// A command that has ended.
pub struct Ended<B> {
    pub tag: usize,
    /// How many bytes it has moved.
    pub result: Result<usize, Failure>,
    pub buffer: Option<B>,
}

pub trait Storage: Catalog {
    /// [`BUFFER_LEN`] bytes that the disks reach with no copy. Dropping it gives it back.
    type Buffer: DerefMut<Target = [u8]>;

    /// There are at least [`BUFFERS`](super::accounts::BUFFERS) in all.
    fn take_buffer(&mut self) -> Option<Self::Buffer>;

    /// Starts a command, and only then takes its buffer. All but a flush and a trim have one.
    fn start(
        &mut self,
        tag: usize,
        command: Command,
        buffer: &mut Option<Self::Buffer>,
    ) -> Result<(), Refusal>;

    /// How many commands of an export have been started, and have not ended.
    fn pending(&self, export: usize) -> usize;

    /// Sends off the commands that have been started, since no more are at hand.
    fn hand_over(&mut self) {}

    /// The next command that has ended. Every command ends.
    fn reap(&mut self) -> Option<Ended<Self::Buffer>>;

    /// Reads the answer to [`Operation::BlockStatus`] at `offset`. There is at least one extent.
    fn extents(&self, export: usize, offset: u64, answer: &[u8]) -> impl Iterator<Item = Extent>;

    /// Counts a client's request, which has moved `bytes` or else has failed.
    fn record(&mut self, export: usize, operation: Operation, bytes: Option<u64>, took: Duration);

    /// Drops the question of a client that has gone.
    fn forget(&mut self, client: usize);

    /// The exports that may have been written.
    fn writable(&self) -> Vec<Export>;

    /// Whether an export has gone, with nothing left to flush.
    fn has_gone_flushed(&self, export: usize) -> bool;

    /// Whether the disks can be reached now.
    fn has_path(&self) -> bool;

    /// Follows an event on the descriptor that the server watches for it.
    fn attend(&mut self) {}

    /// Waits until there may be news, `other` is readable, or the deadline. `has_worked` says that
    /// the server has done something since the last call.
    fn wait(&mut self, has_worked: bool, may_spin: bool, other: BorrowedFd<'_>, deadline: Instant);
}
