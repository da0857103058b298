//! Memory that the owner shares with another process. Neither can cut it short under the other.

use std::io;
use std::os::fd::OwnedFd;

use memmap2::{MmapMut, MmapOptions, MmapRaw};
use rustix::fs::{
    FallocateFlags, MemfdFlags, SealFlags, fallocate, fcntl_add_seals, fcntl_get_seals, fstat,
    memfd_create,
};

/// New zeroed pages, none of which can be lacking later.
pub fn shared_pages(name: &str, len: u64) -> io::Result<(OwnedFd, MmapMut)> {
    let file = memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
    fallocate(&file, FallocateFlags::empty(), 0, len)?;
    fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
    // SAFETY: nobody else has the file yet, and callers make no reference once somebody has.
    let mapping = unsafe { MmapOptions::new().len(len as usize).map_mut(&file) }?;
    Ok((file, mapping))
}

/// A part of the other process's `file`.
pub fn map_sealed(file: &OwnedFd, offset: u64, len: u64) -> io::Result<MmapRaw> {
    let is_sealed = fcntl_get_seals(file)?.contains(SealFlags::SHRINK);
    let size = fstat(file)?.st_size as u64;
    if !is_sealed || len == 0 || offset.checked_add(len).is_none_or(|end| end > size) {
        return Err(io::Error::other("the file can shrink, or lacks that part"));
    }
    MmapOptions::new().offset(offset).len(len as usize).map_raw(file)
}
