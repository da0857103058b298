//! NBD's formats, and the fixed newstyle negotiation. No I/O.

use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::disk::{Geometry, Operation};

/// The longest read or write. Clients that are told no limit keep to this one.
pub const MAX_PAYLOAD: u32 = 32 << 20;
/// The longest option: a name of 4096 bytes, and room for what goes with it.
pub const MAX_OPTION: u32 = 8192;

/// The two magic numbers, then the flags FIXED_NEWSTYLE and NO_ZEROES.
pub const GREETING: &[u8] = b"NBDMAGICIHAVEOPT\0\x03";
const CLIENT_FLAGS: u32 = 3;
const NO_ZEROES: u32 = 2;

const OPTION_MAGIC: [u8; 8] = *b"IHAVEOPT";
const OPTION_REPLY_MAGIC: u64 = 0x3_e889_0455_65a9;
const REQUEST_MAGIC: u32 = 0x2560_9513;
const REPLY_MAGIC: u32 = 0x6744_6698;

const OPT_EXPORT_NAME: u32 = 1;
const OPT_ABORT: u32 = 2;
const OPT_LIST: u32 = 3;
const OPT_INFO: u32 = 6;
const OPT_GO: u32 = 7;

const REP_ACK: u32 = 1;
const REP_SERVER: u32 = 2;
const REP_INFO: u32 = 3;
const REP_ERR_UNSUP: u32 = 0x8000_0001;
const REP_ERR_INVALID: u32 = 0x8000_0003;

const INFO_EXPORT: u16 = 0;
const INFO_BLOCK_SIZE: u16 = 3;

const FLAG_HAS_FLAGS: u16 = 1 << 0;
const FLAG_READ_ONLY: u16 = 1 << 1;
const FLAG_SEND_FLUSH: u16 = 1 << 2;
const FLAG_SEND_FUA: u16 = 1 << 3;
const FLAG_SEND_TRIM: u16 = 1 << 5;
const FLAG_CAN_MULTI_CONN: u16 = 1 << 8;

const CMD_READ: u16 = 0;
const CMD_WRITE: u16 = 1;
const CMD_DISC: u16 = 2;
const CMD_FLUSH: u16 = 3;
const CMD_TRIM: u16 = 4;
const CMD_FLAG_FUA: u16 = 1;

/// The errors that a reply can carry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    ReadOnly = 1,
    Io = 5,
    Invalid = 22,
    NoSpace = 28,
}

/// Why a client must be dropped.
pub type Violation = &'static str;

#[derive(FromBytes)]
#[repr(C)]
pub struct OptionHeader {
    magic: [u8; 8],
    option: U32,
    len: U32,
}

impl OptionHeader {
    /// The option, and the length of its data.
    pub fn check(&self) -> Result<(u32, usize), Violation> {
        match (self.magic, self.len.get()) {
            (OPTION_MAGIC, len @ ..=MAX_OPTION) => Ok((self.option.get(), len as usize)),
            (OPTION_MAGIC, _) => Err("an option is too long"),
            _ => Err("an option has the wrong magic number"),
        }
    }
}

/// What follows an option.
#[derive(Debug, PartialEq, Eq)]
pub enum Then {
    Negotiate,
    Transmit,
    Close,
}

/// Returns whether the client wants the old padding after the export's description.
pub fn check_client_flags(flags: U32) -> Result<bool, Violation> {
    let known = flags.get() & !CLIENT_FLAGS == 0;
    known.then_some(flags.get() & NO_ZEROES == 0).ok_or("it set unknown handshake flags")
}

/// Appends the answer to an option. The one export goes by any name.
pub fn answer(disk: &Geometry, padded: bool, option: u32, data: &[u8], out: &mut Vec<u8>) -> Then {
    let mut reply = |kind: u32, body: &[u8]| {
        out.extend(OPTION_REPLY_MAGIC.to_be_bytes());
        out.extend([option, kind, body.len() as u32].map(U32::new).as_bytes());
        out.extend(body);
    };
    match option {
        OPT_EXPORT_NAME => {
            out.extend(describe(disk));
            out.extend(std::iter::repeat_n(0, if padded { 124 } else { 0 }));
        }
        OPT_ABORT => reply(REP_ACK, &[]),
        OPT_LIST if data.is_empty() => {
            reply(REP_SERVER, &0u32.to_be_bytes());
            reply(REP_ACK, &[]);
        }
        OPT_INFO | OPT_GO if is_info_request(data) == Some(true) => {
            let sizes = [disk.block_size, disk.block_size.max(4096), MAX_PAYLOAD].map(U32::new);
            reply(REP_INFO, &[&INFO_EXPORT.to_be_bytes(), &*describe(disk)].concat());
            reply(REP_INFO, &[&INFO_BLOCK_SIZE.to_be_bytes(), sizes.as_bytes()].concat());
            reply(REP_ACK, &[]);
            return if option == OPT_GO { Then::Transmit } else { Then::Negotiate };
        }
        OPT_LIST | OPT_INFO | OPT_GO => reply(REP_ERR_INVALID, &[]),
        _ => reply(REP_ERR_UNSUP, &[]),
    }
    match option {
        OPT_EXPORT_NAME => Then::Transmit,
        OPT_ABORT => Then::Close,
        _ => Then::Negotiate,
    }
}

/// Whether this is a name and a list of 16-bit requests, each after its length.
fn is_info_request(data: &[u8]) -> Option<bool> {
    let (name_len, rest) = U32::read_from_prefix(data).ok()?;
    let (count, requests) = U16::read_from_prefix(rest.get(name_len.get() as usize..)?).ok()?;
    Some(requests.len() == 2 * usize::from(count.get()))
}

/// The export's size and flags. A flush covers the whole disk, whichever connection sends it.
fn describe(disk: &Geometry) -> Vec<u8> {
    let mut flags = FLAG_HAS_FLAGS | FLAG_CAN_MULTI_CONN;
    flags |= if disk.read_only { FLAG_READ_ONLY } else { FLAG_SEND_FLUSH | FLAG_SEND_FUA };
    flags |= if disk.can_trim() { FLAG_SEND_TRIM } else { 0 };
    [&disk.size.to_be_bytes()[..], &flags.to_be_bytes()].concat()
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
    /// Fails if the stream cannot be followed past this request.
    pub fn check(&self) -> Result<(), Violation> {
        if self.magic != REQUEST_MAGIC {
            return Err("a request has the wrong magic number");
        }
        if self.has_payload() && self.len > MAX_PAYLOAD {
            return Err("a write is longer than 32 MiB");
        }
        Ok(())
    }

    pub fn is_disconnect(&self) -> bool {
        self.kind == CMD_DISC
    }

    pub fn has_payload(&self) -> bool {
        self.kind == CMD_WRITE
    }

    /// What it asks of the disk, unless that must be refused.
    pub fn operation(&self, disk: &Geometry) -> Result<Operation, Failure> {
        let offset = self.offset.get();
        let len = u64::from(self.len.get());
        let fua = self.flags.get() & CMD_FLAG_FUA != 0;
        let inside = offset.checked_add(len).is_some_and(|end| end <= disk.size);
        let aligned = [offset, len].iter().all(|n| n.is_multiple_of(disk.block_size.into()));
        match self.kind.get() {
            _ if self.flags.get() & !CMD_FLAG_FUA != 0 => Err(Failure::Invalid),
            CMD_FLUSH => Ok(Operation::Flush),
            CMD_WRITE | CMD_TRIM if disk.read_only => Err(Failure::ReadOnly),
            CMD_WRITE if !inside => Err(Failure::NoSpace),
            _ if !inside || !aligned => Err(Failure::Invalid),
            CMD_READ if self.len <= MAX_PAYLOAD => Ok(Operation::Read),
            CMD_WRITE => Ok(Operation::Write { fua }),
            CMD_TRIM if disk.can_trim() => Ok(Operation::Trim { fua }),
            _ => Err(Failure::Invalid),
        }
    }
}

#[derive(IntoBytes, Immutable)]
#[repr(C)]
pub struct ReplyHeader {
    magic: U32,
    error: U32,
    cookie: [u8; 8],
}

impl ReplyHeader {
    pub fn new(cookie: [u8; 8], failure: Option<Failure>) -> Self {
        let error = failure.map_or(0, |failure| failure as u32);
        Self { magic: REPLY_MAGIC.into(), error: error.into(), cookie }
    }
}
