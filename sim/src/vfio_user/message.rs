//! vfio-user's messages, which are in the host's byte order.

use std::os::fd::OwnedFd;

use rustix::io::Errno;
use zerocopy::{FromBytes, Immutable, IntoBytes};

pub const VERSION: u16 = 1;
pub const DMA_MAP: u16 = 2;
pub const DMA_UNMAP: u16 = 3;
pub const DEVICE_GET_INFO: u16 = 4;
pub const DEVICE_GET_REGION_INFO: u16 = 5;
pub const DEVICE_GET_IRQ_INFO: u16 = 7;
pub const DEVICE_SET_IRQS: u16 = 8;
pub const REGION_READ: u16 = 9;
pub const REGION_WRITE: u16 = 10;
pub const DEVICE_RESET: u16 = 13;

pub const REPLY: u32 = 0x01;
pub const NO_REPLY: u32 = 0x10;
pub const ERROR: u32 = 0x20;

/// The most bytes in one access to a region.
pub const MAX_TRANSFER: usize = 4096;
pub const MAX_MESSAGE: usize = size_of::<Header>() + size_of::<RegionAccess>() + MAX_TRANSFER;

/// A reply's body, or its error.
pub type Outcome = Result<Vec<u8>, Errno>;

pub struct Request {
    pub header: Header,
    pub body: Vec<u8>,
    pub files: Vec<OwnedFd>,
}

macro_rules! formats {
    ($($(#[$doc:meta])* $name:ident { $($field:ident: $type:ty),* })*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
        #[repr(C)]
        pub struct $name { $(pub $field: $type),* }
    )*};
}

formats! {
    /// `size` counts the header too.
    Header { id: u16, command: u16, size: u32, flags: u32, error: u32 }
    /// Capabilities follow, as a C string of JSON.
    Version { major: u16, minor: u16 }
    DmaMap { argsz: u32, flags: u32, offset: u64, address: u64, size: u64 }
    DmaUnmap { argsz: u32, flags: u32, address: u64, size: u64 }
    DeviceInfo { argsz: u32, flags: u32, regions: u32, irqs: u32 }
    RegionInfo { argsz: u32, flags: u32, index: u32, capabilities: u32, size: u64, offset: u64 }
    IrqInfo { argsz: u32, flags: u32, index: u32, count: u32 }
    IrqSet { argsz: u32, flags: u32, index: u32, start: u32, count: u32 }
    /// The data follows, in a write's request and a read's reply.
    RegionAccess { offset: u64, region: u32, count: u32 }
}

impl Header {
    /// The bytes that answer this request: none, if it was posted.
    pub fn reply(self, outcome: Outcome) -> Vec<u8> {
        if self.flags & NO_REPLY != 0 {
            return Vec::new();
        }
        let (flags, error, body) = match outcome {
            Ok(body) => (REPLY, 0, body),
            Err(errno) => (REPLY | ERROR, errno.raw_os_error() as u32, Vec::new()),
        };
        let size = (size_of::<Self>() + body.len()) as u32;
        [Self { size, flags, error, ..self }.as_bytes(), &body].concat()
    }
}

/// A body's leading structure, and what follows it.
pub fn parse<T: FromBytes>(body: &[u8]) -> Result<(T, &[u8]), Errno> {
    T::read_from_prefix(body).map_err(|_| Errno::INVAL)
}
