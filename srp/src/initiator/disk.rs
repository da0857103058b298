//! An open disk: what it is, and what it takes.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use crate::Error;
use crate::nexus::identity::Description;
use crate::scsi::block::Blocks;
use crate::scsi::provisioning::LbaStatus;
use crate::scsi::{Identifier, Inquiry, Lun};

/// For a disk that states no limit. Linux's own default is about the same.
const USUAL_TRANSFER: u64 = 1 << 20;
const LONGEST_TRANSFER: u64 = 16 << 20;
/// A target may have to write it all, and a full queue of them is to end within the timeout.
const LONGEST_WRITE_SAME: u64 = 32 << 20;
/// An answer to GET LBA STATUS with 255 descriptors.
pub(crate) const STATUS_LEN: usize = 4088;

/// A run of bytes that begins where the one before it ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Extent {
    /// The offset of the first byte after it.
    pub end: u64,
    /// Whether it takes no space, and reads as zeros.
    pub is_hole: bool,
}

/// A disk that an [`Initiator`](crate::Initiator) has [opened](crate::Initiator::open).
///
/// It stands for the disk itself and not for its number: after a reconnect, and on every other
/// path, the initiator finds it by its identifier. Clones are cheap.
#[derive(Clone)]
pub struct Disk(Arc<Inner>);

struct Inner {
    index: usize,
    /// Its index in the nexus, which it shares with earlier descriptions of the same disk.
    nexus_index: usize,
    description: Description,
    max_transfer: usize,
}

impl Disk {
    /// `limit` is the longest transfer that the target strings allow.
    pub(super) fn new(
        index: usize,
        nexus_index: usize,
        description: Description,
        limit: u64,
    ) -> Self {
        let block_size = u64::from(description.identity.capacity.block_size);
        let stated = description.limits.max_transfer().map(|blocks| u64::from(blocks) * block_size);
        let bytes = stated.unwrap_or(USUAL_TRANSFER).min(limit).min(LONGEST_TRANSFER);
        let max_transfer = ((bytes / block_size).max(1) * block_size) as usize;
        Self(Arc::new(Inner { index, nexus_index, description, max_transfer }))
    }

    /// Its number on the path where it was opened.
    pub fn lun(&self) -> Lun {
        self.0.description.lun
    }

    /// Its size in bytes, when it was opened.
    #[inline]
    pub fn size(&self) -> u64 {
        self.0.description.identity.capacity.bytes()
    }

    /// How many blocks it has.
    pub fn blocks(&self) -> u64 {
        self.0.description.identity.capacity.blocks
    }

    /// The size of a block in bytes, a power of two.
    #[inline]
    pub fn block_size(&self) -> u32 {
        self.0.description.identity.capacity.block_size
    }

    /// The most bytes that one [`Request`](crate::Request) may read or write.
    #[inline]
    pub fn max_transfer(&self) -> usize {
        self.0.max_transfer
    }

    /// The most bytes that one request may unmap, if the disk can do that at all.
    pub fn max_unmap(&self) -> Option<u64> {
        let Description { limits, identity, .. } = &self.0.description;
        let blocks = limits.max_unmap().filter(|_| identity.capacity.thin)?;
        Some(u64::from(blocks) * u64::from(self.block_size()))
    }

    /// The most bytes that one WRITE SAME may cover, if the disk is known to have that command.
    pub(crate) fn max_write_same(&self) -> Option<u64> {
        let Description { limits, has_write_same, .. } = &self.0.description;
        let block_size = u64::from(self.block_size());
        // Linux, too, sends no more than the ten-byte form could to a disk that states no limit.
        let blocks = limits.max_write_same().unwrap_or(u16::MAX.into());
        has_write_same.then(|| blocks.min(LONGEST_WRITE_SAME / block_size) * block_size)
    }

    /// Whether it has holes, and they read as zeros.
    pub(crate) fn reports_holes(&self) -> bool {
        self.0.description.identity.capacity.reads_zeros
    }

    /// What an answer to GET LBA STATUS says from `offset` on, as far as it makes sense. If that
    /// is nothing, all the rest counts as data.
    pub(crate) fn extents(&self, offset: u64, answer: &[u8]) -> impl Iterator<Item = Extent> {
        let block_size = u64::from(self.block_size());
        let list = LbaStatus::parse_list(answer).into_iter().flatten();
        let extents = list.scan(offset, move |at, LbaStatus { blocks, is_mapped }| {
            let end = blocks.first.saturating_add(blocks.count.into()).min(self.blocks());
            let follows = blocks.first <= *at / block_size && end * block_size > *at;
            *at = end * block_size;
            follows.then_some(Extent { end: *at, is_hole: !is_mapped })
        });
        let mut extents = extents.peekable();
        let rest = extents.peek().is_none().then_some(Extent { end: self.size(), is_hole: false });
        rest.into_iter().chain(extents.take_while(move |_| rest.is_none()))
    }

    /// Whether it said that it is write protected.
    pub fn is_read_only(&self) -> bool {
        self.0.description.read_only
    }

    /// Its vendor, product and revision.
    pub fn inquiry(&self) -> &Inquiry {
        &self.0.description.identity.inquiry
    }

    /// Its worldwide name. A disk with none, or whose names are all another LUN's too, is used only
    /// on the path and at the number where it was opened.
    pub fn identifier(&self) -> Option<&Identifier> {
        self.0.description.identity.names.first()
    }

    /// Checks that a range of bytes lies within the disk.
    #[inline]
    pub(crate) fn check_range(&self, offset: u64, len: u64) -> Result<(), Error> {
        let size = self.size();
        if offset.checked_add(len).is_none_or(|end| end > size) {
            return Err(Error::OutOfRange { lun: self.lun(), offset, len, size });
        }
        Ok(())
    }

    /// The bytes of the blocks that `range` touches.
    pub(super) fn blocks_around(&self, range: Range<u64>) -> Range<u64> {
        let block = u64::from(self.block_size());
        let end = if range.is_empty() { 0 } else { range.end.next_multiple_of(block) };
        range.start / block * block..end
    }

    /// Splits what is to be written at `offset` into a part of one block, whole blocks, and a part
    /// of one block. Each has its offset, and may be empty.
    pub(super) fn split_at_blocks<'a>(&self, offset: u64, bytes: &'a [u8]) -> [(u64, &'a [u8]); 3] {
        let block = self.block_size() as usize;
        let to_boundary = (offset.next_multiple_of(block as u64) - offset) as usize;
        let (head, rest) = bytes.split_at(to_boundary.min(bytes.len()));
        let (whole, tail) = rest.split_at(rest.len() / block * block);
        let start = offset + head.len() as u64;
        [(offset, head), (start, whole), (start + whole.len() as u64, tail)]
    }

    /// The blocks of a range that one command can name.
    #[inline]
    pub(super) fn locate(&self, offset: u64, len: u64, limit: u64) -> Result<Blocks, Error> {
        self.check_range(offset, len)?;
        let block_size = self.block_size();
        if (offset | len) & u64::from(block_size - 1) != 0 || len == 0 || len > limit {
            return Err(Error::invalid(format_args!(
                "a request to LUN {} covers whole blocks of {block_size} bytes, and at most {limit} \
                 bytes; {len} bytes at offset {offset} do not. The blocking calls take any range",
                self.lun()
            )));
        }
        let shift = block_size.trailing_zeros();
        Ok(Blocks { first: offset >> shift, count: (len >> shift) as u32 })
    }

    pub(crate) fn description(&self) -> &Description {
        &self.0.description
    }

    /// What all descriptions of one disk have in common.
    pub(crate) fn nexus_index(&self) -> usize {
        self.0.nexus_index
    }

    /// The same, if it is one of `disks`.
    #[inline]
    pub(super) fn nexus_index_in(&self, disks: &[Self]) -> Result<usize, Error> {
        let own = disks.get(self.0.index).is_some_and(|disk| Arc::ptr_eq(&disk.0, &self.0));
        own.then_some(self.0.nexus_index)
            .ok_or_else(|| Error::invalid("the disk was opened by another initiator"))
    }
}

/// Copies what two runs of a disk's bytes have in common. Each comes with its offset, and they meet.
pub(super) fn copy_overlap((from_at, from): (u64, &[u8]), (to_at, to): (u64, &mut [u8])) {
    let start = from_at.max(to_at);
    let end = (from_at + from.len() as u64).min(to_at + to.len() as u64);
    let within = |base: u64| (start - base) as usize..(end - base) as usize;
    to[within(to_at)].copy_from_slice(&from[within(from_at)]);
}

impl fmt::Display for Disk {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "LUN {}: {}, {}", self.lun(), self.inquiry(), self.0.description.identity)?;
        f.write_str(if self.is_read_only() { ", read-only" } else { "" })
    }
}

impl fmt::Debug for Disk {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Disk({self})")
    }
}
