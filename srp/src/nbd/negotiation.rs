//! The fixed newstyle negotiation. No I/O.

use std::task::{Poll, ready};

use zerocopy::big_endian::{U16, U32};
use zerocopy::{FromBytes, IntoBytes};

use super::protocol::{ALLOCATION_ID, MAX_PAYLOAD, Terms, Violation};
use super::storage::{Catalog, Export};

/// The longest option: a name of 4096 bytes, and room for what goes with it.
pub const MAX_OPTION: u32 = 8192;

/// The two magic numbers, then the flags FIXED_NEWSTYLE and NO_ZEROES.
const GREETING: &[u8] = b"NBDMAGICIHAVEOPT\0\x03";
const CLIENT_FLAGS: u32 = 3;
const NO_ZEROES: u32 = 2;

const OPTION_MAGIC: [u8; 8] = *b"IHAVEOPT";
const OPTION_REPLY_MAGIC: u64 = 0x3_e889_0455_65a9;

const OPT_EXPORT_NAME: u32 = 1;
const OPT_ABORT: u32 = 2;
const OPT_LIST: u32 = 3;
const OPT_INFO: u32 = 6;
const OPT_GO: u32 = 7;
const OPT_STRUCTURED_REPLY: u32 = 8;
const OPT_LIST_META_CONTEXT: u32 = 9;
const OPT_SET_META_CONTEXT: u32 = 10;

const REP_ACK: u32 = 1;
const REP_SERVER: u32 = 2;
const REP_INFO: u32 = 3;
const REP_META_CONTEXT: u32 = 4;
const REP_ERR_UNSUP: u32 = 0x8000_0001;
const REP_ERR_INVALID: u32 = 0x8000_0003;
const REP_ERR_UNKNOWN: u32 = 0x8000_0006;

const INFO_EXPORT: u16 = 0;
const INFO_BLOCK_SIZE: u16 = 3;

const FLAG_HAS_FLAGS: u16 = 1 << 0;
const FLAG_READ_ONLY: u16 = 1 << 1;
const FLAG_SEND_FLUSH: u16 = 1 << 2;
const FLAG_SEND_FUA: u16 = 1 << 3;
const FLAG_SEND_TRIM: u16 = 1 << 5;
const FLAG_SEND_WRITE_ZEROES: u16 = 1 << 6;
const FLAG_CAN_MULTI_CONN: u16 = 1 << 8;
const FLAG_SEND_FAST_ZERO: u16 = 1 << 11;

const ALLOCATION: &[u8] = b"base:allocation";
const ALL_OF_BASE: &[u8] = b"base:";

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
pub enum Then {
    Negotiate,
    Transmit(Terms),
    Close,
}

pub struct Negotiation {
    client: usize,
    /// Whether the client wants the old padding after the export's description.
    is_padded: bool,
    is_structured: bool,
    /// The name of the export for which `base:allocation` has been chosen.
    allocation_of: Option<Vec<u8>>,
    /// What is yet to be sent.
    pub answers: Vec<u8>,
}

impl Negotiation {
    pub fn new(client: usize) -> Self {
        let answers = GREETING.into();
        Self { client, is_padded: false, is_structured: false, allocation_of: None, answers }
    }

    pub fn take_flags(&mut self, flags: U32) -> Result<(), Violation> {
        self.is_padded = flags.get() & NO_ZEROES == 0;
        (flags.get() & !CLIENT_FLAGS == 0).then_some(()).ok_or("it set unknown handshake flags")
    }

    /// Answers an option. After `Pending` nothing has changed, and it is to be called again.
    pub fn answer(&mut self, option: u32, data: &[u8], catalog: &mut impl Catalog) -> Poll<Then> {
        let mut then = Then::Negotiate;
        let last = match option {
            OPT_EXPORT_NAME => {
                let export = ready!(catalog.find(self.client, data));
                return Poll::Ready(self.take_export_name(data, export));
            }
            OPT_ABORT => {
                then = Then::Close;
                Ok(REP_ACK)
            }
            OPT_LIST if data.is_empty() => ready!(catalog.list(self.client)).map(|names| {
                for name in names {
                    let len = U32::new(name.len() as u32);
                    self.reply(option, REP_SERVER, &[len.as_bytes(), name.as_bytes()]);
                }
                REP_ACK
            }),
            OPT_INFO | OPT_GO if let Some(name) = parse_info_request(data) => {
                ready!(catalog.find(self.client, name)).map(|export| {
                    self.inform(option, &export);
                    if option == OPT_GO {
                        then = Then::Transmit(self.terms(name, export));
                    }
                    REP_ACK
                })
            }
            OPT_STRUCTURED_REPLY if data.is_empty() => {
                self.is_structured = true;
                Ok(REP_ACK)
            }
            OPT_LIST_META_CONTEXT | OPT_SET_META_CONTEXT => {
                Ok(self.match_contexts(option, data).map_or(REP_ERR_INVALID, |()| REP_ACK))
            }
            OPT_LIST | OPT_INFO | OPT_GO | OPT_STRUCTURED_REPLY => Ok(REP_ERR_INVALID),
            _ => Ok(REP_ERR_UNSUP),
        };
        match last {
            Ok(kind) => self.reply(option, kind, &[]),
            Err(why) => self.reply(option, REP_ERR_UNKNOWN, &[why.as_bytes()]),
        }
        Poll::Ready(then)
    }

    /// This old option has no way to fail but to hang up.
    fn take_export_name(&mut self, name: &[u8], export: Result<Export, String>) -> Then {
        match export {
            Ok(export) => {
                self.answers.extend(describe(&export));
                self.answers.extend(std::iter::repeat_n(0, if self.is_padded { 124 } else { 0 }));
                Then::Transmit(self.terms(name, export))
            }
            Err(why) => {
                tracing::warn!("turning an NBD client away: {why}");
                Then::Close
            }
        }
    }

    fn inform(&mut self, option: u32, export: &Export) {
        let sizes = [export.block_size, export.block_size.max(4096), MAX_PAYLOAD].map(U32::new);
        self.reply(option, REP_INFO, &[&INFO_EXPORT.to_be_bytes(), &describe(export)]);
        self.reply(option, REP_INFO, &[&INFO_BLOCK_SIZE.to_be_bytes(), sizes.as_bytes()]);
    }

    /// Every export has the one context. `None` if the option is invalid.
    fn match_contexts(&mut self, option: u32, data: &[u8]) -> Option<()> {
        let is_choice = option == OPT_SET_META_CONTEXT;
        if is_choice {
            self.allocation_of = None;
        }
        let (name, rest) = split_string(data).filter(|_| self.is_structured || !is_choice)?;
        let (count, mut rest) = U32::read_from_prefix(rest).ok()?;
        let mut is_matched = count == 0 && !is_choice;
        for _ in 0..count.get() {
            let (query, after) = split_string(rest)?;
            is_matched |= query == ALLOCATION || (query == ALL_OF_BASE && !is_choice);
            rest = after;
        }
        if is_matched && rest.is_empty() {
            let id = if is_choice { ALLOCATION_ID } else { 0 };
            self.reply(option, REP_META_CONTEXT, &[&id.to_be_bytes(), ALLOCATION]);
            if is_choice {
                self.allocation_of = Some(name.into());
            }
        }
        rest.is_empty().then_some(())
    }

    fn terms(&self, name: &[u8], export: Export) -> Terms {
        let has_allocation = self.allocation_of.as_deref() == Some(name);
        Terms { export, is_structured: self.is_structured, has_allocation }
    }

    fn reply(&mut self, option: u32, kind: u32, body: &[&[u8]]) {
        let body = body.concat();
        self.answers.extend(OPTION_REPLY_MAGIC.to_be_bytes());
        self.answers.extend([option, kind, body.len() as u32].map(U32::new).as_bytes());
        self.answers.extend(body);
    }
}

/// A string after its length, and what follows it.
fn split_string(data: &[u8]) -> Option<(&[u8], &[u8])> {
    let (len, rest) = U32::read_from_prefix(data).ok()?;
    rest.split_at_checked(len.get() as usize)
}

/// The name, if a list of 16-bit requests follows it.
fn parse_info_request(data: &[u8]) -> Option<&[u8]> {
    let (name, rest) = split_string(data)?;
    let (count, requests) = U16::read_from_prefix(rest).ok()?;
    (requests.len() == 2 * usize::from(count.get())).then_some(name)
}

/// The export's size and flags. A flush covers the whole disk, whichever connection sends it.
fn describe(export: &Export) -> Vec<u8> {
    const WRITABLE: u16 =
        FLAG_SEND_FLUSH | FLAG_SEND_FUA | FLAG_SEND_WRITE_ZEROES | FLAG_SEND_FAST_ZERO;
    let mut flags = FLAG_HAS_FLAGS | FLAG_CAN_MULTI_CONN;
    flags |= if export.read_only { FLAG_READ_ONLY } else { WRITABLE };
    flags |= if export.can_trim() { FLAG_SEND_TRIM } else { 0 };
    [&export.size.to_be_bytes()[..], &flags.to_be_bytes()].concat()
}
