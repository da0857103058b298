//! Memory of another process, which a device can be given.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::fs::FileExt;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use crate::bus::Iova;
use crate::lock;

/// From this size on, cross-memory attach is worth its second system call.
const LONG_COPY: usize = 16 << 10;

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
pub struct ProcessMemory {
    file: File,
    attach: Option<Attach>,
}

/// What cross-memory attach needs. It copies once, where the file copies each page twice.
///
/// It names the process by its ID, which `exec` or an exit can give to another address space. So each
/// copy begins with a byte of the marker, a page at a random address that only this space has. The
/// kernel looks the ID up once for the whole call, and stops at the first fault.
#[derive(Debug)]
struct Attach {
    pid: libc::pid_t,
    marker: u64,
    /// It needs the right to trace, which many containers withhold.
    is_refused: AtomicBool,
}

#[derive(Clone, Copy)]
enum Direction {
    Read,
    Write,
}

impl ProcessMemory {
    /// `file` is the `/proc/self/mem` that the process has opened.
    pub fn new(file: File) -> Self {
        Self { file, attach: None }
    }

    /// Speeds up long copies. The process `pid` has a page of no other use at `marker`, a random
    /// address, and its children do not inherit that.
    #[must_use]
    pub fn with_marker(self, pid: u32, marker: u64) -> Self {
        Self { attach: Some(Attach { pid: pid as _, marker, is_refused: false.into() }), ..self }
    }

    /// Fills `bytes` from `address`.
    pub fn read(&self, address: u64, bytes: &mut [u8]) -> io::Result<()> {
        self.file.read_exact_at(bytes, address)
    }

    /// Copies `bytes` to `address`.
    pub fn write(&self, address: u64, bytes: &[u8]) -> io::Result<()> {
        self.file.write_all_at(bytes, address)
    }

    /// # Safety
    ///
    /// `len` bytes at `ours` must allow the copy.
    unsafe fn copy(&self, way: Direction, address: u64, ours: *mut u8, len: usize) -> Option<()> {
        let (fd, at) = (self.file.as_raw_fd(), address as i64);
        // SAFETY: the caller vouches for the memory.
        let copied = unsafe {
            if len >= LONG_COPY && self.copy_attached(way, address, ours, len).is_some() {
                return Some(());
            }
            match way {
                Direction::Read => libc::pread(fd, ours.cast(), len, at),
                Direction::Write => libc::pwrite(fd, ours.cast(), len, at),
            }
        };
        (copied == len as isize).then_some(())
    }

    /// Unlike the file, and unlike a card, it fails on pages that the process has protected since.
    ///
    /// # Safety
    ///
    /// `len` bytes at `ours` must allow the copy.
    unsafe fn copy_attached(
        &self,
        way: Direction,
        address: u64,
        ours: *mut u8,
        len: usize,
    ) -> Option<()> {
        let attach = self.attach.as_ref().filter(|it| !it.is_refused.load(Relaxed))?;
        // So only a race is left to the marker, which another space may have by chance.
        let mut byte = [0];
        self.read(attach.marker, &mut byte).ok()?;
        let part = |start: *mut u8, iov_len| libc::iovec { iov_base: start.cast(), iov_len };
        let local = [part(byte.as_mut_ptr(), 1), part(ours, len)];
        let remote = [part(attach.marker as _, 1), part(address as _, len)];
        let copy = match way {
            Direction::Read => libc::process_vm_readv,
            Direction::Write => libc::process_vm_writev,
        };
        // SAFETY: of this process's memory it uses only `byte`, and what the caller vouches for.
        let copied = unsafe { copy(attach.pid, local.as_ptr(), 2, remote.as_ptr(), 2, 0) };
        if copied < 0 {
            attach.is_refused.store(true, Relaxed);
        }
        (copied == 1 + len as isize).then_some(())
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

    /// Whether any of these addresses is within reach.
    pub fn overlaps(&self, addresses: &Range<u64>) -> bool {
        let overlaps = |it: &Range<u64>| addresses.start < it.end && it.start < addresses.end;
        overlaps(&self.addresses) && lock(&self.reachable).iter().any(overlaps)
    }

    /// Ends all copying at these addresses, where something else is about to be mapped.
    pub fn exclude(&self, gone: Range<u64>) {
        if self.overlaps(&gone) {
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
        self.reach(offset, len, |memory, at| unsafe { memory.copy(Direction::Read, at, to, len) })
    }

    /// Copies `len` bytes to `offset`, and fails as [`read`](Self::read) does.
    ///
    /// # Safety
    ///
    /// `len` bytes must be readable at `from`.
    pub unsafe fn write(&self, offset: u64, from: *const u8, len: usize) -> Option<()> {
        let from = from.cast_mut();
        // SAFETY: the caller vouches for the memory.
        self.reach(offset, len, |memory, at| unsafe {
            memory.copy(Direction::Write, at, from, len)
        })
    }

    /// Whether the address space is gone. Reading it then gives no error, and no byte.
    pub fn has_ended(&self) -> bool {
        let is_empty =
            |it: &ProcessMemory| matches!(it.file.read_at(&mut [0], self.address()), Ok(0));
        self.memory.as_deref().is_none_or(is_empty)
    }

    /// Whether the process has reported unmapping none of `len` bytes at `offset`.
    pub fn reaches(&self, offset: u64, len: usize) -> bool {
        self.reach(offset, len, |_, _| Some(())).is_some()
    }

    fn reach(
        &self,
        offset: u64,
        len: usize,
        copy: impl FnOnce(&ProcessMemory, u64) -> Option<()>,
    ) -> Option<()> {
        let start = self.addresses.start.checked_add(offset)?;
        let end = start.checked_add(len as u64)?;
        let reachable = lock(&self.reachable);
        reachable.iter().find(|range| range.start <= start && end <= range.end)?;
        copy(self.memory.as_ref()?, start)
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
        assert!(pages.overlaps(&(0..3 * page)) && !pages.overlaps(&(2 * page..3 * page)));
        // SAFETY: the text has two bytes.
        let reaches = |offset| unsafe { pages.write(offset, b"ab".as_ptr(), 2) }.is_some();
        let offsets = [page - 2, page - 1, page, 2 * page - 1, 2 * page, 3 * page - 1];
        assert_eq!(offsets.map(reaches), [true, false, false, false, true, false]);
    }

    /// A plain file stands for the address space, and this process for whoever has its ID now.
    #[test]
    fn a_long_copy_never_reaches_another_address_space_with_the_same_id() {
        let mut stranger = vec![0u8; LONG_COPY];
        let address = stranger.as_mut_ptr().expose_provenance() as u64;
        let file = rustix::fs::memfd_create("space", rustix::fs::MemfdFlags::CLOEXEC).unwrap();
        let file = File::from(file);
        file.set_len(address + LONG_COPY as u64).unwrap();
        // No process has this page.
        let memory = ProcessMemory::new(file).with_marker(std::process::id(), 4096);
        let mut bytes = vec![7; LONG_COPY];
        // SAFETY: the vector has so many bytes.
        unsafe { memory.copy(Direction::Write, address, bytes.as_mut_ptr(), LONG_COPY) }.unwrap();
        assert!(std::hint::black_box(stranger).iter().all(|&byte| byte == 0));
        bytes.fill(0);
        memory.read(address, &mut bytes).unwrap();
        assert!(bytes.iter().all(|&byte| byte == 7));
    }
}
