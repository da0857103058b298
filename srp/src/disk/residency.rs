//! Which pages of a file are in the page cache, as far as the kernel has told us.
//!
//! Touching any other page would wait for the disk, and on tmpfs it would fill a hole.

use std::collections::TryReserveError;
use std::ops::Range;

/// The unit in which the kernel is asked.
pub(super) const WINDOW: usize = 2 << 20;
pub(super) const SMALLEST_PAGE: usize = 4096;
const PAGES: usize = WINDOW / SMALLEST_PAGE;
/// How many windows are remembered that are wholly cached, and how many that are so in part.
const WHOLE_WINDOWS: usize = 8192;
const PARTIAL_WINDOWS: usize = 1024;
/// After so many reads all is asked anew, since pages get evicted.
const TRUSTED_READS: u32 = 1 << 22;
const NONE: usize = usize::MAX;

/// What `mincore` writes for a window: a byte for each page, which is odd if that is cached.
pub(super) type Answer = [u8; PAGES];

#[derive(Clone, Copy, Debug)]
struct Partial {
    window: usize,
    pages: [u64; PAGES / 64],
}

/// Both tables have a power of two of slots, and are indexed by the low bits of a window's number.
#[derive(Debug)]
pub(super) struct Residency {
    whole: Vec<usize>,
    partial: Vec<Partial>,
    len: usize,
    page: usize,
    reads: u32,
}

impl Residency {
    pub fn new(len: usize, page: usize) -> Result<Self, TryReserveError> {
        let windows = len.div_ceil(WINDOW).next_power_of_two();
        let unknown = Partial { window: NONE, pages: [0; PAGES / 64] };
        let whole = table(NONE, windows.min(WHOLE_WINDOWS))?;
        let partial = table(unknown, windows.min(PARTIAL_WINDOWS))?;
        Ok(Self { whole, partial, len, page, reads: 0 })
    }

    /// Whether all of `bytes` are cached. Unless that is known, `ask` is given a window's range.
    #[inline(always)]
    pub fn has(
        &mut self,
        bytes: Range<usize>,
        ask: impl Fn(Range<usize>) -> Option<Answer>,
    ) -> bool {
        self.reads = (self.reads + 1) % TRUSTED_READS;
        if self.reads == 0 {
            self.forget(0..self.len);
        }
        let (first, last) = (bytes.start / WINDOW, (bytes.end - 1) / WINDOW);
        (first == last && self.is_whole(first))
            || (first..=last).all(|it| self.is_whole(it) || self.has_part(it, &bytes, &ask))
    }

    #[inline(always)]
    fn is_whole(&self, window: usize) -> bool {
        self.whole[window & (self.whole.len() - 1)] == window
    }

    #[cold]
    #[inline(never)]
    fn has_part(
        &mut self,
        window: usize,
        bytes: &Range<usize>,
        ask: impl Fn(Range<usize>) -> Option<Answer>,
    ) -> bool {
        let start = window * WINDOW;
        let len = WINDOW.min(self.len - start);
        let first = bytes.start.saturating_sub(start) / self.page;
        let mut wanted = first..len.min(bytes.end - start).div_ceil(self.page);
        let slot = window & (self.partial.len() - 1);
        let known = &mut self.partial[slot];
        let is_known = |page: usize| known.pages[page / 64] >> (page % 64) & 1 != 0;
        if known.window == window && wanted.clone().all(is_known) {
            return true;
        }
        let Some(answer) = ask(start..start + len) else { return false };
        let is_cached = |page: usize| answer[page] & 1 != 0;
        let pages = 0..len.div_ceil(self.page);
        if pages.clone().all(is_cached) {
            let slot = window & (self.whole.len() - 1);
            self.whole[slot] = window;
        } else {
            *known = Partial { window, pages: [0; PAGES / 64] };
            for page in pages.filter(|&page| is_cached(page)) {
                known.pages[page / 64] |= 1 << (page % 64);
            }
        }
        wanted.all(is_cached)
    }

    #[inline(never)]
    pub fn forget(&mut self, bytes: Range<usize>) {
        let windows = bytes.start / WINDOW..bytes.end.div_ceil(WINDOW);
        for window in windows.take(self.whole.len()) {
            let slots = (self.whole.len(), self.partial.len());
            self.whole[window % slots.0] = NONE;
            self.partial[window % slots.1].window = NONE;
        }
    }
}

fn table<T: Copy>(value: T, len: usize) -> Result<Vec<T>, TryReserveError> {
    let mut table = Vec::new();
    table.try_reserve_exact(len)?;
    table.resize(len, value);
    Ok(table)
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    #[test]
    fn the_kernel_is_asked_once_about_cached_pages_even_beside_a_hole() {
        let mut residency = Residency::new(3 * WINDOW, 4096).unwrap();
        let questions = Cell::new(0);
        let ask = |bytes: Range<usize>| {
            questions.set(questions.get() + 1);
            Some(std::array::from_fn(|page| u8::from(bytes.start == 0 || page != 70)))
        };
        let hole = WINDOW + 70 * 4096;
        for _ in 0..3 {
            assert!(residency.has(WINDOW - 512..hole, ask));
        }
        assert_eq!(questions.get(), 2);
        assert!(!residency.has(hole - 512..hole + 1, ask));
        residency.forget(WINDOW - 1..WINDOW + 1);
        assert!(residency.has(WINDOW - 512..hole, ask));
        assert_eq!(questions.get(), 5);
    }
}
