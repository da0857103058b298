//! The formats of NBD's requests and replies. No I/O.

use std::ops::{Deref, Range};

use zerocopy::FromBytes;
use zerocopy::big_endian::{U16, U32, U64};

use super::storage::Export;
use crate::initiator::Extent;

/// The longest read or write. Clients that are told no limit keep to this one.
pub const MAX_PAYLOAD: u32 = 32 << 20;
/// The ID of the context `base:allocation`.
pub const ALLOCATION_ID: u32 = 1;

const REQUEST_MAGIC: u32 = 0x2560_9513;
const SIMPLE_REPLY_MAGIC: u32 = 0x6744_6698;
const STRUCTURED_REPLY_MAGIC: u32 = 0x668e_33ef;

const CMD_READ: u16 = 0;
const CMD_WRITE: u16 = 1;
const CMD_DISC: u16 = 2;
const CMD_FLUSH: u16 = 3;
const CMD_TRIM: u16 = 4;
const CMD_CACHE: u16 = 5;
const CMD_WRITE_ZEROES: u16 = 6;
const CMD_BLOCK_STATUS: u16 = 7;

const CMD_FLAG_FUA: u16 = 1 << 0;
const CMD_FLAG_NO_HOLE: u16 = 1 << 1;
const CMD_FLAG_REQ_ONE: u16 = 1 << 3;
const CMD_FLAG_FAST_ZERO: u16 = 1 << 4;

const REPLY_TYPE_NONE: u16 = 0;
const REPLY_TYPE_OFFSET_DATA: u16 = 1;
const REPLY_TYPE_BLOCK_STATUS: u16 = 5;
const REPLY_TYPE_ERROR: u16 = 1 << 15 | 1;

const STATE_HOLE: u32 = 1 << 0;
const STATE_ZERO: u32 = 1 << 1;

/// The errors that a reply can carry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    ReadOnly = 1,
    Io = 5,
    Invalid = 22,
    NoSpace = 28,
    NotSupported = 95,
}

/// Why a client must be dropped.
pub type Violation = &'static str;

/// What a negotiation has settled.
#[derive(Clone, Copy, Debug)]
pub struct Terms {
    pub export: Export,
    pub is_structured: bool,
    pub has_allocation: bool,
}

/// What a client asks for, or a disk is asked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    Read,
    Write {
        fua: bool,
    },
    Zero {
        fua: bool,
        may_unmap: bool,
    },
    Trim {
        fua: bool,
    },
    Flush,
    BlockStatus {
        only_one: bool,
    },
    /// A hint that is of no use here, or an unknown command. No disk gets it.
    Other,
}

#[derive(Clone, Copy, FromBytes)]
#[repr(C)]
pub struct RequestHeader {
    magic: U32,
    flags: U16,
    kind: U16,
    pub cookie: [u8; 8],
    pub offset: U64,
    pub len: U32,
}

impl RequestHeader {
    /// A flush that no client has sent.
    pub fn flush() -> Self {
        Self { kind: CMD_FLUSH.into(), ..zerocopy::FromZeros::new_zeroed() }
    }

    /// Fails if the stream cannot be followed past this request.
    pub fn check(&self) -> Result<(), Violation> {
        if self.magic != REQUEST_MAGIC {
            return Err("a request has the wrong magic number");
        }
        if self.payload_len() > MAX_PAYLOAD {
            return Err("a write is longer than 32 MiB");
        }
        Ok(())
    }

    pub fn is_disconnect(&self) -> bool {
        self.kind == CMD_DISC
    }

    pub fn payload_len(&self) -> u32 {
        if self.kind == CMD_WRITE { self.len.get() } else { 0 }
    }

    fn has(&self, flag: u16) -> bool {
        self.flags.get() & flag != 0
    }

    pub fn operation(&self) -> Operation {
        let fua = self.has(CMD_FLAG_FUA);
        match self.kind.get() {
            CMD_READ => Operation::Read,
            CMD_WRITE => Operation::Write { fua },
            CMD_FLUSH => Operation::Flush,
            CMD_TRIM => Operation::Trim { fua },
            CMD_WRITE_ZEROES => Operation::Zero { fua, may_unmap: !self.has(CMD_FLAG_NO_HOLE) },
            CMD_BLOCK_STATUS => Operation::BlockStatus { only_one: self.has(CMD_FLAG_REQ_ONE) },
            _ => Operation::Other,
        }
    }

    /// Why it must be refused, if it must.
    pub fn refusal(&self, terms: &Terms) -> Option<Failure> {
        let export = &terms.export;
        let end = self.offset.get().checked_add(self.len.get().into());
        let is_inside = end.is_some_and(|end| end <= export.size);
        let own_flags = match self.kind.get() {
            CMD_WRITE_ZEROES => CMD_FLAG_NO_HOLE | CMD_FLAG_FAST_ZERO,
            CMD_BLOCK_STATUS => CMD_FLAG_REQ_ONE,
            _ => 0,
        };
        // Only unmapping is sure to be quicker than a write.
        let unmaps = export.max_zeroes > 0 && export.has_holes && !self.has(CMD_FLAG_NO_HOLE);
        match self.kind.get() {
            _ if self.has(!(CMD_FLAG_FUA | own_flags)) => Some(Failure::Invalid),
            CMD_FLUSH => None,
            CMD_WRITE | CMD_WRITE_ZEROES | CMD_TRIM if export.read_only => Some(Failure::ReadOnly),
            CMD_WRITE | CMD_WRITE_ZEROES if !is_inside => Some(Failure::NoSpace),
            _ if !is_inside => Some(Failure::Invalid),
            _ if self.has(CMD_FLAG_FAST_ZERO) && !unmaps => Some(Failure::NotSupported),
            CMD_WRITE | CMD_WRITE_ZEROES | CMD_CACHE => None,
            CMD_READ if self.len <= MAX_PAYLOAD => None,
            CMD_TRIM if export.can_trim() => None,
            CMD_BLOCK_STATUS if terms.has_allocation && self.len > 0 => None,
            _ => Some(Failure::Invalid),
        }
    }
}

/// A reply or a chunk of one, but for any data that follow it. By default it is empty.
#[derive(Clone, Copy, Default)]
pub struct ReplyHeader {
    bytes: [u8; 32],
    len: u8,
}

impl ReplyHeader {
    pub fn simple(cookie: [u8; 8], failure: Option<Failure>) -> Self {
        let error = failure.map_or(0, |failure| failure as u32);
        Self::default().and(SIMPLE_REPLY_MAGIC.to_be_bytes()).and(error.to_be_bytes()).and(cookie)
    }

    fn chunk(cookie: [u8; 8], kind: u16, is_last: bool, len: usize) -> Self {
        let flags = u16::from(is_last);
        let start = Self::default().and(STRUCTURED_REPLY_MAGIC.to_be_bytes());
        let start = start.and(flags.to_be_bytes()).and(kind.to_be_bytes());
        start.and(cookie).and((len as u32).to_be_bytes())
    }

    /// The chunk that ends a structured reply, and has no data.
    pub fn last_chunk(cookie: [u8; 8], failure: Option<Failure>) -> Self {
        let Some(failure) = failure else { return Self::chunk(cookie, REPLY_TYPE_NONE, true, 0) };
        let no_message = [0; 2];
        let start = Self::chunk(cookie, REPLY_TYPE_ERROR, true, 6);
        start.and((failure as u32).to_be_bytes()).and(no_message)
    }

    /// `len` bytes of the disk are to follow.
    pub fn data_chunk(cookie: [u8; 8], offset: u64, len: usize, is_last: bool) -> Self {
        Self::chunk(cookie, REPLY_TYPE_OFFSET_DATA, is_last, 8 + len).and(offset.to_be_bytes())
    }

    /// `len` bytes from [`emit_extents`] are to follow.
    pub fn block_status(cookie: [u8; 8], len: usize) -> Self {
        Self::chunk(cookie, REPLY_TYPE_BLOCK_STATUS, true, 4 + len).and(ALLOCATION_ID.to_be_bytes())
    }

    /// The whole reply that calls `len` bytes data.
    pub fn all_data(cookie: [u8; 8], len: u32) -> Self {
        Self::block_status(cookie, 8).and(len.to_be_bytes()).and([0; 4])
    }

    fn and<const N: usize>(mut self, field: [u8; N]) -> Self {
        self.bytes[self.len.into()..][..N].copy_from_slice(&field);
        self.len += N as u8;
        self
    }
}

impl Deref for ReplyHeader {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.bytes[..self.len.into()]
    }
}

/// Describes as much of `range` as `extents` cover and `out` holds, and returns that length.
pub fn emit_extents(
    extents: impl Iterator<Item = Extent>,
    mut range: Range<u64>,
    out: &mut [u8],
) -> usize {
    let mut len = 0;
    for (extent, descriptor) in extents.zip(out.as_chunks_mut::<8>().0) {
        if range.is_empty() {
            break;
        }
        let end = extent.end.min(range.end);
        let state = if extent.is_hole { STATE_HOLE | STATE_ZERO } else { 0 };
        *descriptor = zerocopy::transmute!([(end - range.start) as u32, state].map(U32::new));
        range.start = end;
        len += descriptor.len();
    }
    len
}
