//! Memory that peers may read and write at any time.

use std::fmt;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use ferrib_hca::provider::Registers;

use super::{Registration, RemoteBuffer};
use crate::spin::Spin;
use crate::{Access, Error, ProtectionDomain, Result};

const WORD: usize = size_of::<u64>();

/// A long-lived region that peers reach with one key, until it is dropped.
///
/// A peer may change it at any moment, so it offers copies and words, never slices. A copy can
/// see half of a peer's write; an aligned word cannot.
pub struct SharedRegion {
    registration: Registration,
    registers: Registers,
}

impl SharedRegion {
    pub(crate) fn new(pd: &ProtectionDomain, len: usize, access: Access) -> Result<Self> {
        let registration = Registration::new(pd, len, access | Access::LOCAL_WRITE)?;
        Ok(Self { registration, registers: pd.device().provider().registers() })
    }

    /// The size in bytes.
    pub fn size(&self) -> usize {
        self.registration.size()
    }

    /// What a peer needs to reach the region, on any QP of its domain.
    pub fn remote(&self) -> RemoteBuffer {
        let Self { registration, .. } = self;
        RemoteBuffer::new(registration.address().0, registration.key(), self.size() as u64)
    }

    /// Copies from the region.
    pub fn read(&self, offset: usize, mut bytes: &mut [u8]) -> Result<()> {
        for (word, part) in self.words(offset, bytes.len())? {
            let (now, later) = bytes.split_at_mut(part.len());
            now.copy_from_slice(&word.load(Ordering::Acquire).to_ne_bytes()[part]);
            bytes = later;
        }
        Ok(())
    }

    /// Copies into the region.
    pub fn write(&self, offset: usize, mut bytes: &[u8]) -> Result<()> {
        for (word, part) in self.words(offset, bytes.len())? {
            let (now, later) = bytes.split_at(part.len());
            match now.try_into() {
                Ok(whole) => word.store(u64::from_ne_bytes(whole), Ordering::Release),
                Err(_) => {
                    _ = word.fetch_update(Ordering::Release, Ordering::Relaxed, |old| {
                        let mut new = old.to_ne_bytes();
                        new[part.clone()].copy_from_slice(now);
                        Some(u64::from_ne_bytes(new))
                    });
                }
            }
            bytes = later;
        }
        Ok(())
    }

    /// Reads the word at `offset`, a multiple of 8, in this machine's byte order.
    #[inline]
    pub fn load(&self, offset: usize) -> Result<u64> {
        Ok(self.word(offset)?.load(Ordering::Acquire))
    }

    /// Writes the word at `offset`, a multiple of 8, in this machine's byte order.
    #[inline]
    pub fn store(&self, offset: usize, value: u64) -> Result<()> {
        self.word(offset)?.store(value, Ordering::Release);
        Ok(())
    }

    /// Polls the word at `offset` until it is no longer `seen`, and returns it.
    ///
    /// A peer's write raises no event, so this keeps the CPU busy for up to `timeout`.
    pub fn wait_for_change(&self, offset: usize, seen: u64, timeout: Duration) -> Result<u64> {
        let word = self.word(offset)?;
        let device = self.registration.pd().device();
        let mut spin = Spin::new(timeout);
        loop {
            self.registers.progress();
            let value = word.load(Ordering::Acquire);
            if value != seen {
                ferrib_hca::barrier::dma_read();
                return Ok(value);
            }
            device.check()?;
            if !spin.again(device.runtime()) {
                return Err(crate::timed_out("a peer's write to a shared region", timeout));
            }
        }
    }

    /// The words that hold the `len` bytes at `offset`, each with the part of it that is meant.
    ///
    /// Threads may not race with atomics of different sizes, so even one byte is reached by its word.
    fn words(
        &self,
        offset: usize,
        len: usize,
    ) -> Result<impl Iterator<Item = (&AtomicU64, Range<usize>)>> {
        let Range { start, end } = self.range(offset, len)?;
        Ok((start - start % WORD..end).step_by(WORD).map(move |at| {
            // SAFETY: `at` is aligned, and less than an end that was checked against the size.
            (unsafe { self.word_at(at) }, start.saturating_sub(at)..WORD.min(end - at))
        }))
    }

    #[inline]
    fn range(&self, offset: usize, len: usize) -> Result<Range<usize>> {
        match offset.checked_add(len) {
            Some(end) if end <= self.size() => Ok(offset..end),
            _ => Err(self.refuse(offset, len, "lie beyond its end")),
        }
    }

    #[cold]
    fn refuse(&self, offset: usize, len: usize, why: &str) -> Error {
        let problem =
            format!("it has {} bytes, and the {len} at offset {offset} {why}", self.size());
        Error::invalid(problem).during("using a shared region")
    }

    #[inline]
    fn word(&self, offset: usize) -> Result<&AtomicU64> {
        self.range(offset, WORD)?;
        if !offset.is_multiple_of(WORD) {
            return Err(self.refuse(offset, WORD, "are not an aligned word"));
        }
        // SAFETY: the offset is aligned and within the size, as just checked.
        Ok(unsafe { self.word_at(offset) })
    }

    /// # Safety
    ///
    /// `offset` must be a multiple of 8, and less than the size.
    #[inline]
    unsafe fn word_at(&self, offset: usize) -> &AtomicU64 {
        // SAFETY: `self` owns the memory in whole cache lines, and uses it only as atomic words.
        unsafe { AtomicU64::from_ptr(self.registration.start().add(offset).cast().as_ptr()) }
    }
}

impl fmt::Debug for SharedRegion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("SharedRegion").field(&self.remote()).finish()
    }
}
