//! Bytes that someone else may be changing: a packet in a link, or a run of host memory.

use std::marker::PhantomData;
use std::sync::atomic::{AtomicU8, AtomicU64, Ordering};

use ferrib_hca::ProcessPages;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::copy::{self, Copier};

/// Readable bytes, consumed from the front. They are only ever copied.
#[derive(Clone, Copy, Debug)]
pub(super) struct Source<'a> {
    start: *const u8,
    len: usize,
    lifetime: PhantomData<&'a [u8]>,
}

impl<'a> From<&'a [u8]> for Source<'a> {
    fn from(bytes: &'a [u8]) -> Self {
        Self { start: bytes.as_ptr(), len: bytes.len(), lifetime: PhantomData }
    }
}

impl Source<'_> {
    /// # Safety
    ///
    /// `len` bytes from `start` must stay readable while the value lives.
    #[inline(always)]
    pub(super) unsafe fn new(start: *const u8, len: usize) -> Self {
        Self { start, len, lifetime: PhantomData }
    }

    #[inline(always)]
    pub(super) fn len(&self) -> usize {
        self.len
    }

    /// Splits off the first `len` bytes, or all if there are fewer.
    #[inline(always)]
    pub(super) fn split(&mut self, len: usize) -> Self {
        let front = Self { len: len.min(self.len), ..*self };
        *self =
            Self { start: self.start.wrapping_add(front.len), len: self.len - front.len, ..*self };
        front
    }

    /// The first `len` bytes, if there are so many.
    #[inline(always)]
    pub(super) fn exactly(self, len: usize) -> Option<Self> {
        (len <= self.len).then_some(Self { len, ..self })
    }

    #[inline(always)]
    pub(super) fn take<T: FromBytes>(&mut self) -> Option<T> {
        // SAFETY: enough bytes are readable, and any bytes make a `T`.
        let read = |front: Self| unsafe { front.start.cast::<T>().read_unaligned() };
        (self.len >= size_of::<T>()).then(|| read(self.split(size_of::<T>())))
    }

    pub(super) fn copy_to(self, pages: &ProcessPages, offset: u64) -> Option<()> {
        // SAFETY: the bytes are readable.
        unsafe { pages.write(offset, self.start, self.len) }
    }

    /// Copies a payload out of a ring, by an inbound `way`.
    pub(super) fn append_payload(self, bytes: &mut Vec<u8>, way: &mut Copier) {
        append(bytes, self.len, |mut sink| {
            sink.copy_payload(self, way);
            Some(())
        });
    }

    pub(super) fn append_to(self, bytes: &mut Vec<u8>) {
        append(bytes, self.len, |mut sink| {
            sink.copy(self);
            Some(())
        });
    }

    pub(super) fn to_vec(self) -> Vec<u8> {
        let mut bytes = Vec::new();
        self.append_to(&mut bytes);
        bytes
    }
}

/// Adds `len` bytes of another process's memory to a vector, or none.
pub(super) fn append_from(
    pages: &ProcessPages,
    offset: u64,
    len: usize,
    bytes: &mut Vec<u8>,
) -> Option<()> {
    append(bytes, len, |sink| sink.fill_from(pages, offset))
}

#[inline(always)]
fn append(bytes: &mut Vec<u8>, len: usize, fill: impl FnOnce(Sink) -> Option<()>) -> Option<()> {
    bytes.reserve(len);
    // SAFETY: the vector has room for the bytes, and each `fill` here that succeeds writes them all.
    unsafe {
        fill(Sink::new(bytes.as_mut_ptr().add(bytes.len()), len))?;
        bytes.set_len(bytes.len() + len);
    }
    Some(())
}

/// Writable bytes, filled from the front. What does not fit is left out.
#[derive(Debug)]
pub(super) struct Sink<'a> {
    start: *mut u8,
    len: usize,
    lifetime: PhantomData<&'a mut [u8]>,
}

impl<'a> From<&'a mut [u8]> for Sink<'a> {
    fn from(bytes: &'a mut [u8]) -> Self {
        Self { start: bytes.as_mut_ptr(), len: bytes.len(), lifetime: PhantomData }
    }
}

impl Sink<'_> {
    /// # Safety
    ///
    /// `len` bytes from `start` must stay writable while the value lives.
    #[inline(always)]
    pub(super) unsafe fn new(start: *mut u8, len: usize) -> Self {
        Self { start, len, lifetime: PhantomData }
    }

    #[inline(always)]
    pub(super) fn len(&self) -> usize {
        self.len
    }

    /// Splits off the first `len` bytes, or all if there are fewer.
    #[inline(always)]
    pub(super) fn split(&mut self, len: usize) -> Self {
        let front = Self { len: len.min(self.len), ..*self };
        *self =
            Self { start: self.start.wrapping_add(front.len), len: self.len - front.len, ..*self };
        front
    }

    #[inline(always)]
    pub(super) fn put<T: IntoBytes + Immutable>(&mut self, value: T) {
        if self.len >= size_of::<T>() {
            // SAFETY: enough bytes are writable.
            unsafe { self.split(size_of::<T>()).start.cast::<T>().write_unaligned(value) }
        }
    }

    #[inline(always)]
    pub(super) fn copy(&mut self, source: Source) {
        let front = self.split(source.len);
        // SAFETY: both sides hold `front.len` bytes.
        unsafe { copy::copy(source.start, front.start, front.len) }
    }

    pub(super) fn fill_from(self, pages: &ProcessPages, offset: u64) -> Option<()> {
        // SAFETY: the bytes are writable.
        unsafe { pages.read(offset, self.start, self.len) }
    }

    /// Copies a payload into a ring or out of one. An outbound `way` then owes a fence.
    #[inline(always)]
    pub(super) fn copy_payload(&mut self, source: Source, way: &mut Copier) {
        let front = self.split(source.len);
        // SAFETY: both sides hold `front.len` bytes.
        unsafe { way.copy(source.start, front.start, front.len) }
    }

    /// Copies so that the last word or byte lands once and last, because programs poll on it.
    #[inline(always)]
    pub(super) fn copy_in_order(&mut self, mut source: Source, way: &mut Copier) {
        let mut front = self.split(source.len);
        let whole_word = front.len >= 8 && (front.start as usize + front.len).is_multiple_of(8);
        let body = front.len.saturating_sub(if whole_word { 8 } else { 1 });
        if body > 0 {
            front.copy_payload(source.split(body), way);
        }
        if whole_word && let Some(word) = source.take() {
            // SAFETY: eight aligned bytes remain.
            unsafe { AtomicU64::from_ptr(front.start.cast()) }.store(word, Ordering::Release);
        } else if front.len > 0
            && let Some(byte) = source.take()
        {
            // SAFETY: a byte remains.
            unsafe { AtomicU8::from_ptr(front.start) }.store(byte, Ordering::Release);
        }
    }

    /// Replaces the first word atomically and returns what it held, if it is an aligned word.
    pub(super) fn update(self, change: impl Fn(u64) -> Option<u64>) -> Option<u64> {
        let word = self.start.cast::<u64>();
        // SAFETY: the word is writable and aligned.
        let word =
            (self.len >= 8 && word.is_aligned()).then(|| unsafe { AtomicU64::from_ptr(word) })?;
        let (Ok(old) | Err(old)) = word.fetch_update(Ordering::AcqRel, Ordering::Acquire, change);
        Some(old)
    }
}
