//! What the server needs of the storage behind it.

use std::os::fd::BorrowedFd;
use std::time::Instant;

use super::protocol::Failure;

/// A disk's shape, in bytes. The limits are multiples of the block size.
#[derive(Clone, Copy, Debug)]
pub struct Geometry {
    pub size: u64,
    pub block_size: u32,
    pub read_only: bool,
    pub max_transfer: u32,
    /// Zero if it cannot trim.
    pub max_trim: u32,
}

impl Geometry {
    pub fn can_trim(&self) -> bool {
        self.max_trim > 0 && !self.read_only
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    Read,
    Write { fua: bool },
    Flush,
    Trim { fua: bool },
}

/// A part of a request that the disk can do in one command.
#[derive(Clone, Copy, Debug)]
pub struct Piece {
    /// Names the piece in its completion.
    pub tag: u64,
    pub operation: Operation,
    pub offset: u64,
    pub len: u32,
}

pub trait Disk {
    /// Starts a piece, with `data` if it is a write. Returns `false` if there is no room now.
    fn start(&mut self, piece: Piece, data: &[u8]) -> bool;

    /// Reports each piece that has ended, with its data if it is a read. Every piece ends.
    fn reap(&mut self, ended: impl FnMut(u64, Result<&[u8], Failure>));

    /// Whether the disk can be reached now.
    fn has_path(&self) -> bool {
        true
    }

    /// Sleeps until the disk has news, `other` is readable, or the deadline.
    fn wait(&mut self, other: BorrowedFd<'_>, deadline: Instant);
}
