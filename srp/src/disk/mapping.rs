//! Reading a file's cached pages through a mapping, without the crash that a fault would bring.
//!
//! A page that has left the file, or cannot be read, raises SIGBUS. The handler lets the copy end,
//! and the copy is then thrown away.

use std::fs::File;
use std::ops::Range;
use std::{io, ptr};

use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};

use super::sigbus;

/// The unit in which the kernel is asked what it has cached.
const WINDOW: usize = 2 << 20;
const SMALLEST_PAGE: usize = 4096;
const CACHE_LINE: usize = 64;
/// How many windows are remembered as cached.
const REMEMBERED: usize = 8192;
/// After so many reads all is asked anew, since pages get evicted. A stale answer only costs time.
const TRUSTED_READS: u32 = 1 << 22;

#[derive(Debug)]
pub(super) struct Mapping {
    base: *mut u8,
    len: usize,
    page: usize,
    /// Each slot holds the number of a window that was wholly in the page cache.
    cached: Box<[usize]>,
    reads: u32,
    /// Set if pages of zeros could not be replaced by the file's again.
    spoiled: bool,
}

// SAFETY: the mapping is this value's own, and is read only through `&mut self`.
unsafe impl Send for Mapping {}

impl Mapping {
    pub fn new(file: &File, len: u64) -> io::Result<Self> {
        let len = usize::try_from(len).map_err(io::Error::other)?;
        sigbus::install();
        let page = ferrib_verbs::page_size();
        // SAFETY: the kernel picks an unused address, and no reference into the mapping is made.
        let base =
            unsafe { mmap(ptr::null_mut(), len, ProtFlags::READ, MapFlags::SHARED, file, 0) }?;
        let cached = vec![usize::MAX; REMEMBERED].into();
        Ok(Self { base: base.cast(), len, page, cached, reads: 0, spoiled: false })
    }

    /// Fills `buffer` if the page cache has the bytes, and says whether it did.
    pub fn read(&mut self, file: &File, buffer: &mut [u8], offset: u64) -> bool {
        let start = usize::try_from(offset).unwrap_or(usize::MAX);
        let end = start.saturating_add(buffer.len());
        if self.spoiled || buffer.is_empty() || end > self.len || !self.is_cached(start..end) {
            return false;
        }
        let copy = || {
            // SAFETY: the range lies within the mapping, whose faults the handler absorbs. Others
            // may write the file meanwhile, but any bytes are valid and none is relied upon.
            unsafe {
                ptr::copy_nonoverlapping(self.base.add(start), buffer.as_mut_ptr(), buffer.len())
            };
            buffer.last() != Some(&0) || self.touch_page_after(end)
        };
        let addresses = self.base.addr()..self.base.addr() + self.len;
        // SAFETY: the mapping is this value's own, and `restore` puts the file's pages back.
        let (intact, faulted) = unsafe { sigbus::guarded(addresses, copy) };
        if faulted {
            self.restore(file);
        }
        intact && !faulted
    }

    /// Starts to bring the first page's worth of a range into the CPU's cache.
    #[inline]
    pub fn prefetch(&self, start: usize, len: usize) {
        let start = self.base.wrapping_add(start.min(self.len));
        for at in (0..len.min(SMALLEST_PAGE)).step_by(CACHE_LINE) {
            prefetch_line(start.wrapping_add(at));
        }
    }

    /// The rest of a truncated file's last page reads as zeros with no fault; the next page faults.
    fn touch_page_after(&self, end: usize) -> bool {
        let next = end.next_multiple_of(self.page);
        if next < self.len {
            // SAFETY: the byte lies within the mapping, and the caller has armed the handler.
            unsafe { self.base.add(next).read_volatile() };
        }
        next < self.len
    }

    fn restore(&mut self, file: &File) {
        let flags = MapFlags::SHARED | MapFlags::FIXED;
        // SAFETY: this replaces exactly the mapping that this value owns.
        let remapped = unsafe { mmap(self.base.cast(), self.len, ProtFlags::READ, flags, file, 0) };
        self.spoiled = remapped.is_err();
        self.cached.fill(usize::MAX);
    }

    fn is_cached(&mut self, bytes: Range<usize>) -> bool {
        self.reads = (self.reads + 1) % TRUSTED_READS;
        if self.reads == 0 {
            self.cached.fill(usize::MAX);
        }
        (bytes.start / WINDOW..=(bytes.end - 1) / WINDOW)
            .all(|window| self.cached[window % REMEMBERED] == window || self.ask(window, &bytes))
    }

    /// Asks the kernel whether it has those of `bytes` that lie in a window.
    #[cold]
    fn ask(&mut self, window: usize, bytes: &Range<usize>) -> bool {
        let start = window * WINDOW;
        let len = WINDOW.min(self.len - start);
        let mut pages = [0_u8; WINDOW / SMALLEST_PAGE];
        // SAFETY: the range lies within the mapping, and `pages` has a byte for each of its pages.
        if unsafe { libc::mincore(self.base.add(start).cast(), len, pages.as_mut_ptr()) } != 0 {
            return false;
        }
        let has = |from: usize, to: usize| {
            pages[from / self.page..to.div_ceil(self.page)].iter().all(|page| page & 1 != 0)
        };
        if has(0, len) {
            self.cached[window % REMEMBERED] = window;
        }
        has(bytes.start.saturating_sub(start), len.min(bytes.end - start))
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the mapping is this value's own, and nothing points into it.
        _ = unsafe { munmap(self.base.cast(), self.len) };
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
