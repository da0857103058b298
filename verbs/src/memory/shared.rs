//! Memory that peers may read and write at any time.

use std::fmt;
use std::ops::Range;
use std::sync::atomic::{AtomicU8, AtomicU64, Ordering};
use std::time::Duration;

use ferrib_hca::mlx5::queue::Registers;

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
        Ok(Self { registration, registers: pd.device().adapter().registers() })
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
    pub fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        let range = self.range(offset, bytes.len())?;
        let (head, rest) = bytes.split_at_mut(Self::unaligned(&range));
        let (words, tail) = rest.as_chunks_mut::<WORD>();
        for (word, at) in words.iter_mut().zip((offset + head.len()..).step_by(WORD)) {
            *word = self.word(at)?.load(Ordering::Acquire).to_ne_bytes();
        }
        for (byte, at) in
            head.iter_mut().zip(range.clone()).chain(tail.iter_mut().rev().zip(range.rev()))
        {
            // SAFETY: `at` comes from a range that was checked against the size.
            *byte = unsafe { self.byte(at) }.load(Ordering::Acquire);
        }
        Ok(())
    }

    /// Copies into the region.
    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        let range = self.range(offset, bytes.len())?;
        let (head, rest) = bytes.split_at(Self::unaligned(&range));
        let (words, tail) = rest.as_chunks::<WORD>();
        for (word, at) in words.iter().zip((offset + head.len()..).step_by(WORD)) {
            self.store(at, u64::from_ne_bytes(*word))?;
        }
        for (byte, at) in head.iter().zip(range.clone()).chain(tail.iter().rev().zip(range.rev())) {
            // SAFETY: `at` comes from a range that was checked against the size.
            unsafe { self.byte(at) }.store(*byte, Ordering::Release);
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
            if !spin.again(device.runtime()) {
                device.check()?;
                return Err(crate::timed_out("a peer's write to a shared region", timeout));
            }
        }
    }

    /// How many bytes of `range` come before its first aligned word.
    fn unaligned(range: &Range<usize>) -> usize {
        (range.start.next_multiple_of(WORD) - range.start).min(range.len())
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
        // SAFETY: the word is aligned, lies in memory that `self` owns, and is only used atomically.
        Ok(unsafe { AtomicU64::from_ptr(self.registration.start().add(offset).cast().as_ptr()) })
    }

    /// # Safety
    ///
    /// `offset` must be less than the size.
    unsafe fn byte(&self, offset: usize) -> &AtomicU8 {
        // SAFETY: the byte lies in memory that `self` owns, and is only used atomically.
        unsafe { AtomicU8::from_ptr(self.registration.start().add(offset).as_ptr()) }
    }
}

impl fmt::Debug for SharedRegion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("SharedRegion").field(&self.remote()).finish()
    }
}
