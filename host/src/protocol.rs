//! What the preloaded library and the owner say to each other. Both compile this file.
//!
//! An open device file is a connection to the owner. For each system call on it, the library sends
//! a request with one end of a new socket pair. On that the owner gives orders, for what the kernel
//! would do in the caller's name, and the library answers each. The last order is [`RETURN`].
//!
//! The connection carries nothing the other way, but for a token that makes the file readable.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::time::Duration;

/// Raise it when anything in this file changes.
pub const VERSION: u32 = 1;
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

// Devices.

/// `/dev/infiniband/uverbs0`.
pub const VERBS: u64 = 1;
/// `/dev/infiniband/rdma_cm`.
pub const CM: u64 = 2;

// Orders. An answer has the kind of its order, and its first argument is the value.

/// `[value]`: the system call is over.
pub const RETURN: u32 = 16;
/// Send the file of the process's memory.
pub const SEND_MEMORY: u32 = 17;
/// `[fd]`: send that descriptor.
pub const SEND_FILE: u32 = 18;
/// Keep the descriptor that comes with this, and answer with its number.
pub const KEEP_FILE: u32 = 19;
/// `[address, len, offset]`: map the file that comes with this, or else private pages, and answer
/// with the address. Address 0 is anywhere.
pub const MAP: u32 = 20;
/// `[address, len, is_writable]`: fault these pages in, and report with [`MUNMAP`] if they go.
pub const FAULT_IN: u32 = 21;
/// `[address, len, is_writable, iova]`: map these pages in the VFIO container that comes with this.
pub const MAP_DMA: u32 = 22;
/// `[qp, doorbells]`: from now on mark the posts and polls of this `ibv_qp` and its CQs in the
/// [`Doorbells`] at that address.
pub const WATCH_QP: u32 = 23;

/// Where [`Doorbells`] lie in the page that stands for a doorbell page. No register is there.
pub const DOORBELLS_OFFSET: usize = 0x400;

/// The longest that a thread sleeps for a completion, before it polls again.
pub const WAIT: Duration = Duration::from_micros(200);

/// A set of handles. Those that are equal modulo [`Marks::LEN`] share a bit.
#[repr(C, align(64))]
pub struct Marks(pub [AtomicU64; 8]);

impl Marks {
    pub const LEN: u32 = 512;

    /// The word and the bit of `handle`.
    #[inline]
    #[allow(dead_code, reason = "only the library marks")]
    pub fn place(&self, handle: u32) -> (&AtomicU64, u64) {
        (&self.0[(handle % Self::LEN / 64) as usize], 1 << (handle % 64))
    }
}

/// How a program's doorbells reach an adapter that has no registers to map.
///
/// A store to memory wakes nobody, and the next one overwrites it. So the library marks the queue
/// here, and the owner's relay rings the doorbell that the queue's record describes.
///
/// A thread that polls in vain needs the relay to run, perhaps on its own core. Yielding to each
/// other is ten times as quick as sleeping and waking, but hands a whole time slice to anyone else
/// who wants the core. So both yield until that happens twice running, and then sleep for a while.
#[repr(C)]
pub struct Doorbells {
    /// The QPs with new sends, and the CQs that were armed.
    pub rung: Marks,
    /// The CQs that threads have found empty.
    pub awaited: Marks,
    /// A futex. The relay sleeps while it is 1, and whoever clears it wakes the relay.
    pub relay_sleeps: AtomicU32,
    /// How many threads are sleeping on `completions`. The relay runs the adapter meanwhile.
    pub waiters: AtomicU32,
    /// The value of `completions` that the latest of them has seen. With another they are waking.
    pub seen: AtomicU32,
    /// A futex that the relay moves on when an awaited CQ has a completion.
    pub completions: AtomicU32,
    /// By [`now`]: when a thread last began to sleep, when one last yielded to the relay, when a
    /// yield last came back late, and until when nobody is to yield.
    pub waited_at: AtomicU64,
    pub yielded_at: AtomicU64,
    delayed_at: AtomicU64,
    sleep_until: AtomicU64,
}

impl Doorbells {
    #[inline]
    pub fn may_yield(&self, now: u64) -> bool {
        now >= self.sleep_until.load(Relaxed)
    }

    /// Notes that a thread which may have yielded at `start` ran again at `end`.
    #[inline]
    pub fn note_turn(&self, start: u64, end: u64) {
        const LATE: u64 = Duration::from_micros(500).as_nanos() as u64;
        const SLEEPING: u64 = Duration::from_millis(100).as_nanos() as u64;
        if end.saturating_sub(start) > LATE {
            let pause = start.checked_sub(self.delayed_at.swap(end, Relaxed));
            if pause.is_some_and(|pause| pause < LATE) {
                self.sleep_until.store(end + SLEEPING, Relaxed);
            }
        }
    }
}

/// Nanoseconds of a clock that all processes share.
#[inline]
pub fn now() -> u64 {
    unsafe extern "C" {
        safe fn clock_gettime(clock: i32, seconds_and_nanoseconds: &mut [u64; 2]) -> i32;
    }
    const CLOCK_MONOTONIC: i32 = 1;
    let mut time = [0; 2];
    clock_gettime(CLOCK_MONOTONIC, &mut time);
    time[0] * 1_000_000_000 + time[1]
}
