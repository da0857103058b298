//! A check that memory is left, since Rust aborts when a small allocation fails.

use std::{io, ptr};

use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous, munmap};

/// Enough for a thread's stack, a channel's tables, and what commands allocate as they run.
const HEADROOM: usize = 8 << 20;

/// Fails unless the process could still map several MiB. Call it around anything large.
pub(crate) fn check() -> io::Result<()> {
    probe(HEADROOM, ProtFlags::READ | ProtFlags::WRITE)
}

/// Fails unless the address space still has room for all the channels that a target usually allows.
pub(crate) fn check_for_channels() -> io::Result<()> {
    probe(1 << 30, ProtFlags::empty())
}

fn probe(len: usize, access: ProtFlags) -> io::Result<()> {
    // SAFETY: the kernel picks an unused address, and the mapping is removed without being used.
    let result = unsafe {
        mmap_anonymous(ptr::null_mut(), len, access, MapFlags::PRIVATE)
            .and_then(|start| munmap(start, len))
    };
    result.map_err(|_| {
        io::Error::new(
            io::ErrorKind::OutOfMemory,
            "memory is short; free some, or raise `ulimit -v`",
        )
    })
}
