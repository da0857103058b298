//! Memory of another process, which a device can be given.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex};

use crate::bus::Iova;
use crate::lock;

/// What only a process itself can do to its pages.
pub trait Process {
    /// Makes them present, and fails unless they allow what is wanted. The process then reports
    /// each of them that it unmaps.
    fn fault_in(&self, pages: &ProcessPages) -> io::Result<()>;

    /// Pins them, and maps them at `iova` in a VFIO container.
    fn map_dma(
        &self,
        pages: &ProcessPages,
        container: BorrowedFd<'_>,
        iova: Iova,
    ) -> io::Result<()>;
}

/// The address space of another process.
///
/// Unlike a process ID, it needs no right to trace, and never comes to mean another program.
#[derive(Debug)]
pub struct ProcessMemory(File);

impl ProcessMemory {
    /// `file` is the `/proc/self/mem` that the process has opened.
    pub fn new(file: File) -> Self {
        Self(file)
    }

    /// Fills `bytes` from `address`.
    pub fn read(&self, address: u64, bytes: &mut [u8]) -> io::Result<()> {
        self.0.read_exact_at(bytes, address)
    }

    /// Copies `bytes` to `address`.
    pub fn write(&self, address: u64, bytes: &[u8]) -> io::Result<()> {
        self.0.write_all_at(bytes, address)
    }
}

/// Whole pages of another process.
#[derive(Debug)]
pub struct ProcessPages {
    /// A card needs none.
    memory: Option<Arc<ProcessMemory>>,
    addresses: Range<u64>,
    writable: bool,
    /// Those that are still the same pages. The lock is held during each copy.
    reachable: Mutex<Vec<Range<u64>>>,
}

impl ProcessPages {
    /// The pages that `len` bytes at `address` lie in, if that is a range.
    pub fn around(
        memory: Option<Arc<ProcessMemory>>,
        address: u64,
        len: u64,
        writable: bool,
    ) -> Option<Self> {
        let page = crate::page_size() as u64;
        let end = address.checked_add(len)?.checked_next_multiple_of(page)?;
        let addresses = address - address % page..end;
        let reachable = Mutex::new(vec![addresses.clone()]);
        (len > 0).then_some(Self { memory, addresses, writable, reachable })
    }

    /// The first byte's address in the process.
    pub fn address(&self) -> u64 {
        self.addresses.start
    }

    /// The size in bytes.
    pub fn size(&self) -> u64 {
        self.addresses.end - self.addresses.start
    }

    /// Whether a device may write them.
    pub fn is_writable(&self) -> bool {
        self.writable
    }

    /// Ends all copying at these addresses, where something else is about to be mapped.
    pub fn exclude(&self, gone: Range<u64>) {
        if gone.start < self.addresses.end && self.addresses.start < gone.end {
            let mut reachable = lock(&self.reachable);
            let rests = reachable.iter().flat_map(|range| {
                [range.start..range.end.min(gone.start), range.start.max(gone.end)..range.end]
            });
            *reachable = rests.filter(|rest| !rest.is_empty()).collect();
        }
    }

    /// Copies `len` bytes from `offset`. Fails if the process has unmapped any of them, or has ended.
    ///
    /// # Safety
    ///
    /// `len` bytes must be writable at `to`.
    pub unsafe fn read(&self, offset: u64, to: *mut u8, len: usize) -> Option<()> {
        // SAFETY: the caller vouches for the memory.
        self.copy(offset, len, |fd, address| unsafe { libc::pread(fd, to.cast(), len, address) })
    }

    /// Copies `len` bytes to `offset`, and fails as [`read`](Self::read) does.
    ///
    /// # Safety
    ///
    /// `len` bytes must be readable at `from`.
    pub unsafe fn write(&self, offset: u64, from: *const u8, len: usize) -> Option<()> {
        // SAFETY: the caller vouches for the memory.
        self.copy(offset, len, |fd, address| unsafe { libc::pwrite(fd, from.cast(), len, address) })
    }

    /// Whether the address space is gone. Reading it then gives no error, and no byte.
    pub fn has_ended(&self) -> bool {
        let is_empty = |it: &ProcessMemory| matches!(it.0.read_at(&mut [0], self.address()), Ok(0));
        self.memory.as_deref().is_none_or(is_empty)
    }

    /// Whether the process has reported unmapping none of `len` bytes at `offset`.
    pub fn reaches(&self, offset: u64, len: usize) -> bool {
        self.copy(offset, len, |_, _| len as isize).is_some()
    }

    fn copy(&self, offset: u64, len: usize, copy: impl FnOnce(RawFd, i64) -> isize) -> Option<()> {
        let start = self.addresses.start.checked_add(offset)?;
        let end = start.checked_add(len as u64)?;
        let reachable = lock(&self.reachable);
        reachable.iter().find(|range| range.start <= start && end <= range.end)?;
        (copy(self.memory.as_ref()?.0.as_raw_fd(), start as i64) == len as isize).then_some(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_pages_that_were_unmapped_go_out_of_reach() {
        let page = crate::page_size() as u64;
        let file = tempfile::tempfile().unwrap();
        file.set_len(8 * page).unwrap();
        let memory = Arc::new(ProcessMemory::new(file));
        let pages = ProcessPages::around(Some(memory), page + 5, 2 * page, true).unwrap();
        assert_eq!((pages.address(), pages.size()), (page, 3 * page));
        pages.exclude(2 * page..3 * page);
        // SAFETY: the text has two bytes.
        let reaches = |offset| unsafe { pages.write(offset, b"ab".as_ptr(), 2) }.is_some();
        let offsets = [page - 2, page - 1, page, 2 * page - 1, 2 * page, 3 * page - 1];
        assert_eq!(offsets.map(reaches), [true, false, false, false, true, false]);
    }
}
