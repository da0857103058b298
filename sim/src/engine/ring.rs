//! Queues and doorbell records in host memory.

use std::ptr;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::span::{Sink, Source};
use crate::iommu::{Access, Iommu, Window};
use crate::verdict::{Refusal, require};

/// Queue page sizes are logarithms relative to this.
const LOG_BASE_PAGE: u8 = 12;
/// Larger than any queue, so that contiguous pages can stand as one.
const LOG_WHOLE_BUFFER: u8 = 48;

/// The pages that a command gave for a queue.
#[derive(Clone, Debug)]
pub(super) struct Buffer {
    pages: Box<[u64]>,
    log_page: u8,
    /// Where the queue starts in the first page.
    offset: u64,
    len: u64,
}

impl Buffer {
    /// Reads a list of page addresses that must hold `len` bytes. `page_offset` counts 64ths.
    pub(super) fn new(
        list: &[u8],
        log_page_size: u8,
        page_offset: u8,
        len: u64,
    ) -> Result<Self, Refusal> {
        let log_page = LOG_BASE_PAGE + (log_page_size & 0x1f);
        let size = 1 << log_page;
        let offset = u64::from(page_offset) * (size / 64);
        let count = (offset + len).div_ceil(size) as usize;
        let given = list.as_chunks().0.iter().map(|&page| u64::from_be_bytes(page));
        let pages: Box<[u64]> = given.take(count).collect();
        require!(
            pages.len() == count,
            BadInputLength,
            "a queue of {len} bytes needs {count} pages of {size} bytes, but has {}",
            pages.len()
        );
        require!(
            pages.iter().all(|page| page.is_multiple_of(size)),
            BadParameter,
            "a queue's pages are not aligned to their size, 4 KiB << {log_page_size}"
        );
        if pages.windows(2).all(|pair| pair[0].wrapping_add(size) == pair[1]) {
            let pages = pages.iter().copied().take(1).collect();
            return Ok(Self { pages, log_page: LOG_WHOLE_BUFFER, offset, len });
        }
        Ok(Self { pages, log_page, offset, len })
    }

    /// All from `start` on, which must be `least` bytes or more.
    pub(super) fn part(&self, start: u64, least: u64) -> Result<Self, Refusal> {
        let len = self.len.saturating_sub(start);
        require!(len >= least.max(1), BadParameter, "{least} bytes at {start} leave the memory");
        Ok(Self { offset: self.offset + start, len, ..self.clone() })
    }

    pub(super) fn start(&self) -> Option<u64> {
        self.locate(0).map(|(iova, _)| iova)
    }

    /// The IOVA of the queue's byte `at`, and how far into its page that is.
    fn locate(&self, at: u64) -> Option<(u64, u64)> {
        let position = self.offset + at;
        let within = position % (1 << self.log_page);
        let page = self.pages.get((position >> self.log_page) as usize)?;
        Some((page.wrapping_add(within), within))
    }

    /// The ring of `2^log_len` bytes that starts `start` bytes into the queue.
    pub(super) fn ring(&self, start: u64, log_len: u8) -> Ring {
        let buffer = Self { offset: self.offset + start, ..self.clone() };
        Ring { window: Window::default(), mask: ((1_u64 << log_len) - 1) as u32, buffer }
    }
}

/// A circular queue. Positions are in bytes, and wrap by themselves.
///
/// Every access returns `None` if the IOMMU blocks it, which the IOMMU records.
#[derive(Debug)]
pub(super) struct Ring {
    window: Window,
    mask: u32,
    buffer: Buffer,
}

impl Ring {
    /// Reads an entry that does not straddle a page.
    #[inline(always)]
    pub(super) fn read<T: FromBytes>(&mut self, iommu: &Iommu, at: u32) -> Option<T> {
        let Some(host) = self.entry(iommu, at, size_of::<T>(), Access::Read) else {
            return self.read_process(iommu, at);
        };
        // SAFETY: the bytes are mapped, and any bytes make a `T`.
        Some(unsafe { host.cast::<T>().read_unaligned() })
    }

    #[cold]
    fn read_process<T: FromBytes>(&self, iommu: &Iommu, at: u32) -> Option<T> {
        let (iova, _) = self.buffer.locate((at & self.mask).into())?;
        let (pages, offset) = iommu.process_pages(iova, Access::Read)?;
        let mut entry = T::new_zeroed();
        // SAFETY: the sink is the entry's own bytes, and any bytes make a `T`.
        unsafe { Sink::new((&raw mut entry).cast(), size_of::<T>()) }.fill_from(pages, offset)?;
        Some(entry)
    }

    /// The bytes from `at` on, as far as they are contiguous, if their translation is at hand.
    #[inline(always)]
    pub(super) fn view<'a>(&self, iommu: &'a Iommu, at: u32) -> Option<Source<'a>> {
        let (host, room) = self.window.at(iommu, (at & self.mask).into(), Access::Read)?;
        // SAFETY: the run stays mapped while the IOMMU is borrowed.
        Some(unsafe { Source::new(host, room as usize) })
    }

    /// Writes a 64-byte entry so that its last byte, which passes ownership, is seen last.
    /// `inline` takes the place of its first bytes. Putting the two together first would stall.
    #[inline(always)]
    pub(super) fn publish<T>(
        &mut self,
        iommu: &Iommu,
        at: u32,
        entry: &T,
        inline: Option<Source>,
    ) -> Option<()>
    where
        T: IntoBytes + Immutable,
    {
        const { assert!(size_of::<T>() == 64) };
        let (body, last) = entry.as_bytes().split_last_chunk()?;
        let host = self.entry(iommu, at & !63, 64, Access::Write)?;
        // SAFETY: the 64 bytes are mapped, and aligned because pages and rings are.
        unsafe {
            ptr::copy_nonoverlapping(body.as_ptr(), host, body.len());
            if let Some(inline) = inline {
                Sink::new(host, body.len()).copy(inline);
            }
            let word = AtomicU64::from_ptr(host.add(body.len()).cast());
            word.store(u64::from_ne_bytes(*last), Ordering::Release);
        }
        Some(())
    }

    /// Fills `sink`, across pages and around the end.
    #[inline(always)]
    pub(super) fn copy(&mut self, iommu: &Iommu, mut at: u32, mut sink: Sink) -> Option<()> {
        while sink.len() > 0 {
            let (host, room) = self.run(iommu, at, Access::Read)?;
            // SAFETY: the run stays mapped while the IOMMU is borrowed.
            sink.copy(unsafe { Source::new(host, room as usize) });
            at = at.wrapping_add(room as u32);
        }
        Some(())
    }

    #[inline(always)]
    fn entry(&mut self, iommu: &Iommu, at: u32, len: usize, access: Access) -> Option<*mut u8> {
        let (host, room) = self.run(iommu, at, access)?;
        (room >= len as u64).then_some(host)
    }

    #[inline(always)]
    fn run(&mut self, iommu: &Iommu, at: u32, access: Access) -> Option<(*mut u8, u64)> {
        let at = u64::from(at & self.mask);
        self.window.at(iommu, at, access).or_else(|| self.translate(iommu, at, access))
    }

    #[cold]
    fn translate(&mut self, iommu: &Iommu, at: u64, access: Access) -> Option<(*mut u8, u64)> {
        let (iova, within) = self.buffer.locate(at)?;
        let after = ((1 << self.buffer.log_page) - within).min(u64::from(self.mask) + 1 - at);
        self.window = iommu.window(iova, access).ok()?.relocated(iova, at, within.min(at), after);
        self.window.at(iommu, at, access)
    }
}

/// One big-endian word of a doorbell record.
#[derive(Debug)]
pub(super) struct DoorbellRecord {
    window: Window,
    iova: u64,
}

impl DoorbellRecord {
    /// Word number `word` of the record at `iova`.
    pub(super) fn new(iova: u64, word: usize) -> Result<Self, Refusal> {
        require!(iova.is_multiple_of(4), BadParameter, "doorbell record {iova:#x} is misaligned");
        Ok(Self { window: Window::default(), iova: iova.wrapping_add(4 * word as u64) })
    }

    /// The word. What the driver wrote before it is visible afterwards.
    #[inline(always)]
    pub(super) fn load(&mut self, iommu: &Iommu) -> Option<u32> {
        let run = self.window.at(iommu, self.iova, Access::Read);
        let (host, _) = run.or_else(|| self.translate(iommu))?;
        // SAFETY: the word is aligned, so it lies wholly in the mapped page.
        Some(u32::from_be(unsafe { AtomicU32::from_ptr(host.cast()) }.load(Ordering::Acquire)))
    }

    #[cold]
    fn translate(&mut self, iommu: &Iommu) -> Option<(*mut u8, u64)> {
        self.window = iommu.window(self.iova, Access::Read).ok()?;
        self.window.at(iommu, self.iova, Access::Read)
    }
}
