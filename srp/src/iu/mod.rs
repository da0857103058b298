//! SRP's information units: bytes only.

#![allow(missing_docs)]

mod command;
mod display;
mod login;
mod response;

pub use command::{CommandIu, Data, Descriptor, InitiatorIu, TaskFunction, TaskIu};
pub use login::{LoginAccept, LoginFormat, LoginRequest, RejectReason};
pub use response::{Residual, ResponseIu, TargetIu, TaskResult};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

mod opcode {
    pub const LOGIN_REQUEST: u8 = 0x00;
    pub const TASK: u8 = 0x01;
    pub const COMMAND: u8 = 0x02;
    pub const INITIATOR_LOGOUT: u8 = 0x03;
    pub const CREDIT_RESPONSE: u8 = 0x41;
    pub const EVENT_RESPONSE: u8 = 0x42;
    pub const TARGET_LOGOUT: u8 = 0x80;
    pub const CREDIT_REQUEST: u8 = 0x81;
    pub const EVENT_REQUEST: u8 = 0x82;
    pub const LOGIN_ACCEPT: u8 = 0xc0;
    pub const RESPONSE: u8 = 0xc1;
    pub const LOGIN_REJECT: u8 = 0xc2;
}

crate::scsi::wire_structs! {
    /// How nearly every IU starts, and all that the shortest ones have.
    struct Header {
        opcode: u8,
        flags: [u8; 3],
        /// A credit or a reason, where the IU has one.
        value: zerocopy::big_endian::U32,
        tag: zerocopy::big_endian::U64,
    }
}

impl Header {
    fn new(opcode: u8, value: u32, tag: u64) -> Self {
        Self { opcode, flags: [0; 3], value: value.into(), tag: tag.into() }
    }
}

/// What is wrong with an IU.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Malformed {
    #[error("an information unit is shorter than its fields say")]
    Truncated,
    #[error("an information unit has the unexpected type {0:#04x}")]
    Opcode(u8),
    #[error("a command has the unsupported buffer formats {0:#04x}")]
    BufferFormat(u8),
    #[error("a command's descriptors are not all in it, or do not add up to its length")]
    Descriptors,
    #[error("a response reports both too much data and too little")]
    Residuals,
}

#[inline]
fn split<T>(bytes: &[u8]) -> Result<(&T, &[u8]), Malformed>
where
    T: FromBytes + KnownLayout + Immutable + Unaligned,
{
    T::ref_from_prefix(bytes).map_err(|_| Malformed::Truncated)
}

/// Fills a buffer that its caller has made large enough.
struct Writer<'a> {
    bytes: &'a mut [u8],
    len: usize,
}

impl<'a> Writer<'a> {
    fn new(bytes: &'a mut [u8]) -> Self {
        Self { bytes, len: 0 }
    }

    #[inline]
    fn put(&mut self, value: &(impl IntoBytes + Immutable + ?Sized)) -> &mut Self {
        let end = self.len + size_of_val(value);
        self.bytes[self.len..end].copy_from_slice(value.as_bytes());
        self.len = end;
        self
    }

    fn pad_to(&mut self, len: usize) -> &mut Self {
        self.bytes[self.len..len].fill(0);
        self.len = len;
        self
    }
}
