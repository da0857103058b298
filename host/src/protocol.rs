//! What the preloaded library and the owner say to each other. Both compile this file.
//!
//! An open device file is a connection to the owner. For each system call on it, the library sends
//! a request with one end of a new socket pair. On that the owner gives orders, for what the kernel
//! would do in the caller's name, and the library answers each. The last order is [`RETURN`].
//!
//! The connection carries nothing the other way, but for a token that makes the file readable.

/// Raise it when anything in this file changes.
pub const VERSION: u32 = 5;
/// The variable that names the owner's directory.
pub const DIRECTORY: &str = "FERRIB_HOST";
/// The socket in that directory.
pub const SOCKET: &str = "devices";
/// The file there that names the port's network interface, and then gives `ADDRESS/PREFIX` a line.
pub const ADDRESSES: &str = "addresses";
/// The most bytes that follow a request.
pub const MAX_DATA: usize = 4096;

/// A request, an order or an answer. Each kind says what its arguments are.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Message {
    pub kind: u32,
    /// Of a request, the descriptor that it is made on. Of [`RETURN`] and answers, `errno` or 0.
    pub number: i32,
    pub arguments: [u64; 4],
}

pub const MESSAGE_LEN: usize = size_of::<Message>();

impl Message {
    pub fn new<const N: usize>(kind: u32, number: i32, given: [u64; N]) -> Self {
        let arguments = std::array::from_fn(|index| given.get(index).copied().unwrap_or(0));
        Self { kind, number, arguments }
    }

    pub fn to_bytes(self) -> [u8; MESSAGE_LEN] {
        // SAFETY: it is integers with no padding.
        unsafe { std::mem::transmute(self) }
    }

    pub fn from_bytes(bytes: [u8; MESSAGE_LEN]) -> Self {
        // SAFETY: any bytes make integers.
        unsafe { std::mem::transmute(bytes) }
    }
}

// Requests.

/// `[VERSION, device]`. It is the first on a connection.
pub const OPEN: u32 = 1;
/// The bytes follow.
pub const WRITE: u32 = 2;
/// `[offset, len]`. It returns the address.
pub const MMAP: u32 = 3;
/// `[address, len]`: the program is about to unmap these pages.
pub const MUNMAP: u32 = 4;
/// `[is_entered]`, and a path follows: the program is about to use it. This needs no [`OPEN`].
pub const REFRESH: u32 = 5;
/// `[address, len]`. It returns whether any of these bytes is in a registered page.
pub const IS_REGISTERED: u32 = 6;

// Devices.

/// `/dev/infiniband/uverbs0`.
pub const VERBS: u64 = 1;
/// `/dev/infiniband/rdma_cm`.
pub const CM: u64 = 2;

// Orders. An answer has the kind of its order, and its first argument is the value.

/// `[value]`: the system call is over.
pub const RETURN: u32 = 16;
/// `[address]`: send the file of the process's memory. Answer with the address of its marker, a page
/// that children do not inherit: an earlier one, or a new one at this address, or else 0.
pub const SEND_MEMORY: u32 = 17;
/// `[fd]`: send that descriptor.
pub const SEND_FILE: u32 = 18;
/// Keep the descriptor that comes with this, and answer with its number.
pub const KEEP_FILE: u32 = 19;
/// `[address, len, offset, keeps_bytes]`: map the file that comes with this, or else private pages,
/// and answer with the address. Address 0 is anywhere.
pub const MAP: u32 = 20;
/// `[address, len, is_writable]`: fault these pages in, and report with [`MUNMAP`] if they go.
pub const FAULT_IN: u32 = 21;
/// `[address, len, is_writable, iova]`: map these pages in the VFIO container that comes with this.
pub const MAP_DMA: u32 = 22;
/// `[qp, doorbells]`: from now on mark the posts and polls of this `ibv_qp` and its CQs in the
/// `Doorbells` at that address. Answer whether it reads the timestamps of those CQs.
pub const WATCH_QP: u32 = 23;
/// `[cq, doorbells]`: the same for this `ibv_cq` alone.
pub const WATCH_CQ: u32 = 24;
