//! Registered bytes that nobody changes.

use std::fmt;
use std::ops::{Deref, RangeBounds};
use std::ptr::NonNull;
use std::sync::Arc;

use super::{Backing, Registration, RemoteBuffer, Span};
use crate::{Buffer, Result};

/// Read-only registered bytes with any number of owners. Clones and slices copy no bytes.
///
/// It stays readable as a slice while requests on any number of QPs send it, and while peers read
/// it. It comes from [`Buffer::share`], or, at any size, from
/// [`ProtectionDomain::shared_buffer_in`](crate::ProtectionDomain::shared_buffer_in).
///
/// ```
/// # use ferrib_verbs::*;
/// fn replicate(replicas: &mut [QueuePair], record: Buffer) -> Result<()> {
///     let record = record.share();
///     for qp in replicas {
///         qp.post_send(SendRequest::send(&record))?;
///     }
///     Ok(())
/// }
/// ```
///
/// Neither the program nor a request can write to it:
///
/// ```compile_fail,E0594
/// fn change(mut record: ferrib_verbs::SharedBuffer) {
///     record[0] = 1;
/// }
/// ```
///
/// ```compile_fail,E0277
/// # use ferrib_verbs::*;
/// fn fetch(record: SharedBuffer, from: RemoteBuffer) {
///     let _ = SendRequest::read(&record, from);
/// }
/// ```
#[derive(Clone)]
pub struct SharedBuffer {
    /// It is never handed out, since a request can write to a span.
    span: Span,
    start: NonNull<u8>,
    is_remote: bool,
}

// SAFETY: it only reads bytes that nothing changes, as an `Arc<[u8]>` does.
unsafe impl Send for SharedBuffer {}
// SAFETY: as for `Send`.
unsafe impl Sync for SharedBuffer {}

impl SharedBuffer {
    /// # Safety
    ///
    /// Nothing may change the bytes while the registration lives.
    pub(super) unsafe fn whole(registration: Registration, is_remote: bool) -> Self {
        Self { start: registration.start(), span: Span::whole(registration), is_remote }
    }

    /// A part of it, without any buffers that are chained to it.
    ///
    /// # Errors
    ///
    /// If `range` does not lie within.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Self> {
        let range = self.span.within(range)?;
        // SAFETY: the range lies within, as just checked.
        let start = unsafe { self.start.add(range.start) };
        Ok(Self { span: self.span.part(range), start, is_remote: self.is_remote })
    }

    /// What a peer needs to read it, if it was registered with that right.
    ///
    /// A slice has the key of the whole, so a peer that is given one can read the rest too.
    pub fn remote(&self) -> Option<RemoteBuffer> {
        let Span { address, key, len, .. } = self.span;
        self.is_remote.then_some(RemoteBuffer::new(address, key, len as u64))
    }

    /// Undoes [`Buffer::share`].
    ///
    /// # Errors
    ///
    /// If a clone, a slice or a request still has it, or it never was a buffer.
    pub fn into_buffer(mut self) -> Result<Buffer, Self> {
        let Some(backing @ Backing::Buffer(_)) = Arc::get_mut(&mut self.span.backing) else {
            return Err(self);
        };
        match std::mem::replace(backing, Backing::Raw(backing.pd().clone())) {
            Backing::Buffer(buffer) => Ok(buffer),
            _ => unreachable!("it has just matched"),
        }
    }

    pub(crate) fn span(&self) -> &Span {
        &self.span
    }
}

impl Buffer {
    /// Makes the contents read-only, so that several requests can send them at once.
    ///
    /// Buffers that are chained to it go with it. A buffer of a pool returns there when its last
    /// owner is dropped.
    pub fn share(self) -> SharedBuffer {
        let (start, contents, is_list) =
            (self.window().cast(), self.contents_sge(), self.is_chained());
        let span =
            Span::new(Backing::Buffer(self), contents.address, contents.key, contents.len as usize);
        SharedBuffer { span: Span { is_list, ..span }, start, is_remote: false }
    }
}

impl Deref for SharedBuffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the backing keeps the bytes, and gives nobody a way to write them. Requests take
        // a shared buffer only to gather from, and its key gives peers no right but to read.
        unsafe { NonNull::slice_from_raw_parts(self.start, self.span.len).as_ref() }
    }
}

impl AsRef<[u8]> for SharedBuffer {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl fmt::Debug for SharedBuffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "SharedBuffer({} bytes)", self.span.len)
    }
}
