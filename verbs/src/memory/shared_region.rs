//! Memory that peers may read and write at any time.

use std::fmt;
use std::ops::{Range, RangeBounds};
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use ferrib_hca::provider::Registers;

use super::atomic_bytes::{AtomicBytes, WORD};
use super::{Registration, RemoteBuffer, Span};
use crate::spin::Spin;
use crate::{Error, Result};

/// A long-lived region that peers reach with one key, until it and its [spans](Self::span) are gone.
///
/// A peer may change it at any moment, so it safely offers copies and words, never slices of
/// bytes. A copy can see half of a peer's write; an aligned word cannot.
pub struct SharedRegion {
    span: Span,
    start: NonNull<u8>,
    registers: Registers,
}

// SAFETY: the bytes belong to no thread, and are safely reached only as atomics.
unsafe impl Send for SharedRegion {}
// SAFETY: as for `Send`.
unsafe impl Sync for SharedRegion {}

impl SharedRegion {
    pub(crate) fn whole(registration: Registration) -> Self {
        let registers = registration.pd().device().provider().registers();
        Self { start: registration.start(), span: Span::whole(registration), registers }
    }

    /// The size in bytes.
    #[inline]
    pub fn size(&self) -> usize {
        self.span.len
    }

    /// What a peer needs to reach the region, on any QP of its domain.
    pub fn remote(&self) -> RemoteBuffer {
        RemoteBuffer::new(self.span.address, self.span.key, self.size() as u64)
    }

    /// A part of the region, for a request to send from or to fill.
    ///
    /// # Errors
    ///
    /// If `range` does not lie within.
    pub fn span(&self, range: impl RangeBounds<usize>) -> Result<Span> {
        self.span.slice(range)
    }

    /// The region's whole words, in place.
    ///
    /// The processor's atomic operations are not atomic against a peer's.
    ///
    /// # Errors
    ///
    /// If it is the program's own memory, and does not start at a multiple of 8.
    pub fn words(&self) -> Result<&[AtomicU64]> {
        if self.misalignment() != 0 {
            return Err(self.refuse(0, self.size(), "do not start at an aligned word"));
        }
        // SAFETY: these aligned words lie within, and are used only as atomic words.
        Ok(unsafe { NonNull::slice_from_raw_parts(self.start.cast(), self.size() / WORD).as_ref() })
    }

    /// The bytes, in place. They stay there for as long as the region.
    ///
    /// The rule for using the pointer: while the program reads some bytes through it, nothing may
    /// write them, and while it writes some, nothing else may use them. That includes peers,
    /// requests with a span, and this region's safe methods on the words that hold those bytes.
    /// A peer's later send on the same QP shows that its write has ended, if the peer is trusted.
    pub fn as_ptr(&self) -> NonNull<[u8]> {
        NonNull::slice_from_raw_parts(self.start, self.size())
    }

    /// Some of the bytes, in place.
    ///
    /// # Errors
    ///
    /// If `range` does not lie within.
    ///
    /// # Safety
    ///
    /// Nothing may write them while the slice lives: see [`as_ptr`](Self::as_ptr).
    pub unsafe fn as_slice(&self, range: impl RangeBounds<usize>) -> Result<&[u8]> {
        // SAFETY: the bytes are initialised, and the caller keeps writers away.
        Ok(unsafe { self.pointer(range)?.as_ref() })
    }

    /// The same, to be changed.
    ///
    /// # Errors
    ///
    /// If `range` does not lie within.
    ///
    /// # Safety
    ///
    /// No peer or request may use them while the slice lives.
    pub unsafe fn as_mut_slice(&mut self, range: impl RangeBounds<usize>) -> Result<&mut [u8]> {
        // SAFETY: `&mut self` keeps the program away, and the caller the device.
        Ok(unsafe { self.pointer(range)?.as_mut() })
    }

    fn pointer(&self, range: impl RangeBounds<usize>) -> Result<NonNull<[u8]>> {
        let range = self.span.within(range)?;
        // SAFETY: the range lies within, as just checked.
        Ok(NonNull::slice_from_raw_parts(unsafe { self.start.add(range.start) }, range.len()))
    }

    /// Copies from the region.
    pub fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        self.bytes().read(self.range(offset, bytes.len())?.start, bytes);
        Ok(())
    }

    /// Copies into the region.
    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        self.bytes().write(self.range(offset, bytes.len())?.start, bytes);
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
        let device = self.span.pd().device();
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

    fn bytes(&self) -> AtomicBytes {
        // SAFETY: it is used while `self` keeps the memory, which has no other safe access.
        unsafe { AtomicBytes::new(self.start, self.size()) }
    }

    #[inline]
    fn misalignment(&self) -> usize {
        self.start.addr().get() % WORD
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
        if !(self.misalignment() + offset).is_multiple_of(WORD) {
            return Err(self.refuse(offset, WORD, "are not an aligned word"));
        }
        // SAFETY: the word is aligned and lies within. `self` keeps it, and uses it only as an atomic.
        Ok(unsafe { self.start.add(offset).cast().as_ref() })
    }
}

impl fmt::Debug for SharedRegion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("SharedRegion").field(&self.remote()).finish()
    }
}
