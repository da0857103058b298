//! Copying to and from bytes that other threads and peers use meanwhile.

use std::ops::Range;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU8, AtomicU64, Ordering};

pub(super) const WORD: usize = size_of::<u64>();

/// All the bytes of a shared region.
pub(super) struct AtomicBytes {
    start: NonNull<u8>,
    size: usize,
}

/// How some bytes are reached. Threads may not race with atomics of different sizes, so a byte
/// goes by its aligned word, unless part of that word lies outside the region.
enum Unit<'a> {
    Words(&'a [AtomicU64]),
    /// With the part of it that is meant.
    PartOf(&'a AtomicU64, Range<usize>),
    Byte(&'a AtomicU8),
}

impl Unit<'_> {
    fn len(&self) -> usize {
        match self {
            Self::Words(words) => size_of_val(*words),
            Self::PartOf(_, part) => part.len(),
            Self::Byte(_) => 1,
        }
    }
}

impl AtomicBytes {
    /// # Safety
    ///
    /// The bytes must outlive it, and be all of a region that is reached only in this way, or by
    /// its aligned words.
    pub(super) unsafe fn new(start: NonNull<u8>, size: usize) -> Self {
        Self { start, size }
    }

    /// Fills `bytes` from `offset` on, as far as the region goes.
    pub(super) fn read(&self, offset: usize, mut bytes: &mut [u8]) {
        for unit in self.units(offset, bytes.len()) {
            let (now, later) = bytes.split_at_mut(unit.len());
            match unit {
                Unit::Words(words) => {
                    for (word, bytes) in words.iter().zip(now.as_chunks_mut().0) {
                        *bytes = word.load(Ordering::Acquire).to_ne_bytes();
                    }
                }
                Unit::PartOf(word, part) => {
                    now.copy_from_slice(&word.load(Ordering::Acquire).to_ne_bytes()[part])
                }
                Unit::Byte(byte) => now[0] = byte.load(Ordering::Acquire),
            }
            bytes = later;
        }
    }

    /// Stores `bytes` from `offset` on, as far as the region goes.
    pub(super) fn write(&self, offset: usize, mut bytes: &[u8]) {
        for unit in self.units(offset, bytes.len()) {
            let (now, later) = bytes.split_at(unit.len());
            match unit {
                Unit::Words(words) => {
                    for (word, bytes) in words.iter().zip(now.as_chunks().0) {
                        word.store(u64::from_ne_bytes(*bytes), Ordering::Release);
                    }
                }
                Unit::PartOf(word, part) => {
                    _ = word.fetch_update(Ordering::Release, Ordering::Relaxed, |old| {
                        let mut new = old.to_ne_bytes();
                        new[part.clone()].copy_from_slice(now);
                        Some(u64::from_ne_bytes(new))
                    });
                }
                Unit::Byte(byte) => byte.store(now[0], Ordering::Release),
            }
            bytes = later;
        }
    }

    /// The units that hold the `len` bytes from `at` on, in order.
    fn units(&self, mut at: usize, len: usize) -> impl Iterator<Item = Unit<'_>> {
        let end = at.saturating_add(len).min(self.size);
        std::iter::from_fn(move || {
            if at >= end {
                return None;
            }
            let within = (self.start.addr().get() + at) % WORD;
            let word = at.checked_sub(within).filter(|word| word + WORD <= self.size);
            // SAFETY: the byte lies within, and so do the aligned words, if there are any.
            let unit = unsafe {
                match word {
                    Some(_) if within == 0 && end - at >= WORD => {
                        let first = self.start.add(at).cast();
                        Unit::Words(
                            NonNull::slice_from_raw_parts(first, (end - at) / WORD).as_ref(),
                        )
                    }
                    Some(word) => Unit::PartOf(
                        self.start.add(word).cast().as_ref(),
                        within..WORD.min(end - word),
                    ),
                    None => Unit::Byte(self.start.add(at).cast().as_ref()),
                }
            };
            at += unit.len();
            Some(unit)
        })
    }
}
