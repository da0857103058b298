//! Cutting a request into pieces that a disk can do, and that fit a buffer.

use std::ops::Range;

use super::protocol::Operation;
use super::storage::{BUFFER_LEN, Command, Export};

/// Where the new bytes of a part of a block wait, while the block is read into the same buffer.
const PATCH_AT: usize = BUFFER_LEN / 2;

#[derive(Clone, Copy, Debug)]
pub struct Piece {
    pub command: Command,
    /// How many of the command's bytes come before the request's, and how many are the request's.
    skip: u32,
    pub len: u32,
    /// For a write to a part of a block: what is to follow once `command` has read the block.
    then: Option<Operation>,
}

impl Piece {
    /// The first piece of `range`, which lies within the export. A trim's is whole blocks.
    pub fn first_of(range: &Range<u64>, operation: Operation, export: &Export) -> Self {
        let block = u64::from(export.block_size);
        let skip = range.start % block;
        let left = range.end - range.start;
        let piece = |operation, len: u64, then| Self {
            command: Command {
                export: export.id,
                operation,
                offset: range.start - skip,
                len: len as u32,
            },
            skip: skip as u32,
            len: len.saturating_sub(skip).min(left) as u32,
            then,
        };
        let whole =
            |operation, limit: u32| piece(operation, (left - left % block).min(limit.into()), None);
        match operation {
            Operation::Read => {
                let len = (skip + left).next_multiple_of(block);
                piece(Operation::Read, len.min(export.max_transfer.into()), None)
            }
            Operation::Write { fua } | Operation::Zero { fua, .. } if skip > 0 || left < block => {
                piece(Operation::Read, block, Some(Operation::Write { fua }))
            }
            Operation::Zero { .. } if export.max_zeroes > 0 => whole(operation, export.max_zeroes),
            Operation::Write { fua } | Operation::Zero { fua, .. } => {
                whole(Operation::Write { fua }, export.max_transfer)
            }
            Operation::Trim { .. } => whole(operation, export.max_trim),
            Operation::BlockStatus { .. } => Self { len: left as u32, ..piece(operation, 0, None) },
            Operation::Flush | Operation::Other => piece(Operation::Flush, 0, None),
        }
    }

    /// Takes some of the data of a write that has failed. It is never started.
    pub fn discarding(left: u64) -> Self {
        let command = Command { export: 0, operation: Operation::Read, offset: 0, len: 0 };
        Self { command, skip: 0, len: left.min(BUFFER_LEN as u64) as u32, then: None }
    }

    /// How many pieces a read of `range` has.
    pub fn count_in_read(range: &Range<u64>, export: &Export) -> usize {
        let len = range.end - range.start + range.start % u64::from(export.block_size);
        len.div_ceil(export.max_transfer.into()) as usize
    }

    /// The request's bytes, on the disk.
    pub fn range(&self) -> Range<u64> {
        let start = self.command.offset + u64::from(self.skip);
        start..start + u64::from(self.len)
    }

    /// The request's bytes, in the buffer.
    pub fn data(&self) -> Range<usize> {
        let start = if self.then.is_some() { PATCH_AT } else { self.skip as usize };
        start..start + self.len as usize
    }

    /// Whether it changes a part of a block, so that nothing else may change the block meanwhile.
    pub fn is_patch(&self) -> bool {
        self.then.is_some() || self.command.writes() && self.len < self.command.len
    }

    /// Follows a command that has succeeded. Says whether the piece now has another.
    pub fn go_on(&mut self, buffer: &mut [u8]) -> bool {
        let patch = self.data();
        let Some(operation) = self.then.take() else { return false };
        buffer.copy_within(patch, self.skip as usize);
        self.command.operation = operation;
        true
    }
}
