//! Reading a file's cached pages through a mapping, without the crash that a fault would bring.
//!
//! A page that has left the file, or cannot be read, raises SIGBUS. The handler lets the copy end,
//! and the copy is then thrown away.

use std::fs::File;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::{io, ptr};

use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};

use super::residency::{Residency, SMALLEST_PAGE, WINDOW};
use super::sigbus;

const CACHE_LINE: usize = 64;

#[derive(Debug)]
pub(super) struct Mapping {
    base: *mut u8,
    len: usize,
    page: usize,
    residency: Residency,
    /// Set if pages of zeros could not be replaced by the file's again.
    spoiled: bool,
}

// SAFETY: the mapping is this value's own, and is read only through `&mut self`.
unsafe impl Send for Mapping {}

impl Mapping {
    pub fn new(file: &File, len: u64) -> io::Result<Self> {
        let len = usize::try_from(len).map_err(io::Error::other)?;
        sigbus::install();
        let page = ferrib_verbs::internal::page_size();
        let residency = Residency::new(len, page).map_err(io::Error::other)?;
        // SAFETY: the kernel picks an unused address, and no reference into the mapping is made.
        let base =
            unsafe { mmap(ptr::null_mut(), len, ProtFlags::READ, MapFlags::SHARED, file, 0) }?;
        Ok(Self { base: base.cast(), len, page, residency, spoiled: false })
    }

    /// Fills `buffer` if the page cache has the bytes, and says whether it did.
    #[inline]
    pub fn read(&mut self, file: &File, buffer: &mut [u8], offset: u64) -> bool {
        let start = usize::try_from(offset).unwrap_or(usize::MAX);
        let end = start.saturating_add(buffer.len());
        if self.spoiled || buffer.is_empty() || end > self.len || !self.is_cached(start..end) {
            return false;
        }
        // SAFETY: the range lies within the mapping, whose faults the handler absorbs. Others may
        // write the file meanwhile, but any bytes are valid and none is relied upon.
        let copy = |base: *mut u8| unsafe {
            ptr::copy_nonoverlapping(base.add(start), buffer.as_mut_ptr(), buffer.len());
        };
        self.survives(file, copy) && (buffer.last() != Some(&0) || self.has_page_after(file, end))
    }

    /// To be called when pages have been dropped from the file.
    pub fn forget(&mut self, offset: u64, len: u64) {
        self.residency.forget(offset as usize..offset.saturating_add(len) as usize);
    }

    /// Gives `access` the mapping's address, and says whether it ran without a fault.
    #[inline]
    fn survives(&mut self, file: &File, access: impl FnOnce(*mut u8)) -> bool {
        let addresses = self.base.addr()..self.base.addr() + self.len;
        // SAFETY: the mapping is this value's own, and `restore` puts the file's pages back.
        let ((), faulted) = unsafe { sigbus::guarded(addresses, || access(self.base)) };
        if faulted {
            self.restore(file);
        }
        !faulted
    }

    /// The rest of a truncated file's last page reads as zeros with no fault; the next page faults.
    fn has_page_after(&mut self, file: &File, end: usize) -> bool {
        let next = end.next_multiple_of(self.page);
        // SAFETY: the byte is read only if it lies within the mapping, whose faults are absorbed.
        let touch = |base: *mut u8| _ = unsafe { base.add(next).read_volatile() };
        next < self.len && self.is_cached(next..next + 1) && self.survives(file, touch)
    }

    #[cold]
    #[inline(never)]
    fn restore(&mut self, file: &File) {
        let flags = MapFlags::SHARED | MapFlags::FIXED;
        // SAFETY: this replaces exactly the mapping that this value owns.
        let remapped = unsafe { mmap(self.base.cast(), self.len, ProtFlags::READ, flags, file, 0) };
        self.spoiled = remapped.is_err();
        self.residency.forget(0..self.len);
    }

    #[inline]
    fn is_cached(&mut self, bytes: Range<usize>) -> bool {
        let base = self.base;
        self.residency.has(bytes, |window| {
            let mut pages = [0_u8; WINDOW / SMALLEST_PAGE];
            // SAFETY: the window lies within the mapping, and `pages` has a byte for each page.
            let result = unsafe {
                libc::mincore(base.add(window.start).cast(), window.len(), pages.as_mut_ptr())
            };
            (result == 0).then_some(pages)
        })
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the mapping is this value's own, and nothing points into it.
        _ = unsafe { munmap(self.base.cast(), self.len) };
    }
}

/// Where a mapping lies, which is all that a prefetch needs. One of a stale address does no harm.
#[derive(Debug, Default)]
pub(super) struct Prefetcher(AtomicUsize);

impl Prefetcher {
    pub fn follow(&self, mapping: &Mapping) {
        self.0.store(mapping.base.addr(), Relaxed);
    }

    /// Starts to bring the first page's worth of a range into the CPU's cache.
    #[inline]
    pub fn prefetch(&self, start: usize, len: usize) {
        let start = self.0.load(Relaxed).wrapping_add(start);
        let fetch = |lines| {
            (0..lines).for_each(|line| {
                prefetch_line(ptr::without_provenance(start.wrapping_add(line * CACHE_LINE)))
            });
        };
        // A constant count needs no loop.
        match len {
            ..=CACHE_LINE => fetch(1),
            SMALLEST_PAGE.. => fetch(SMALLEST_PAGE / CACHE_LINE),
            _ => fetch(len.div_ceil(CACHE_LINE)),
        }
    }
}

#[inline(always)]
fn prefetch_line(_address: *const u8) {
    // SAFETY: a prefetch never faults, and changes nothing that a program can see.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::x86_64::_mm_prefetch(_address.cast(), std::arch::x86_64::_MM_HINT_T1);
    }
}
