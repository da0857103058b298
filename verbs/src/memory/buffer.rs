//! Owned pieces of registered memory.

use std::fmt;
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::sync::Arc;

use ferrib_hca::bus::Iova;
use ferrib_hca::provider::{ReceiveSge, Sge};

use super::free_buffers::{FreeBuffers, Home};
use super::{Backing, Registration, Span};
use crate::pd::PdId;
use crate::{Error, PostError, ProtectionDomain, Result};

/// Registered bytes with one owner: the program, or a queue.
///
/// A buffer dereferences to its *contents*, a window within its capacity. Sends and writes
/// transmit the contents, reads fill them, and a receive uses the whole capacity and makes the
/// message the contents. Peers cannot reach a buffer unless it is
/// [exposed](crate::QueuePair::expose).
///
/// Posting moves the buffer, so it cannot be touched while the device has it:
///
/// ```compile_fail,E0382
/// # use ferrib_verbs::*;
/// fn send(qp: &mut QueuePair, mut buffer: Buffer) {
///     let _ = qp.post_send(SendRequest::send(buffer));
///     buffer[0] = 1;
/// }
/// ```
///
/// ```compile_fail,E0505
/// # use ferrib_verbs::*;
/// fn receive(qp: &mut QueuePair, buffer: Buffer) -> u8 {
///     let bytes = &buffer[..];
///     let _ = qp.post_receive(buffer, 0);
///     bytes[0]
/// }
/// ```
///
/// [Chained](Self::chain) buffers are a scatter or gather list, and travel together. A buffer
/// can be [split](Self::split_off) into pieces that travel apart, or [shared](Self::share).
pub struct Buffer(pub(super) ManuallyDrop<Box<Descriptor>>);

/// What a buffer knows. It is boxed so that a buffer moves through queues as one word.
pub(super) struct Descriptor {
    pub base: NonNull<u8>,
    pub address: Iova,
    /// Changed only by `set_capacity`.
    pub capacity: u32,
    capacity_sge: ReceiveSge,
    /// The contents. `start + len` never exceeds `capacity`.
    pub start: u32,
    pub len: u32,
    pub key: u32,
    pd: PdId,
    pub next: Option<Buffer>,
    /// Where the descriptor goes when its buffer is dropped.
    pub pool: Option<Home>,
    pub backing: Arc<Backing>,
}

// SAFETY: a descriptor is the only way to its bytes, as a `Vec` is to its own.
unsafe impl Send for Descriptor {}
// SAFETY: as for `Send`; a shared descriptor only reads.
unsafe impl Sync for Descriptor {}

impl Descriptor {
    /// # Safety
    ///
    /// `backing` must keep the `len` bytes at `base`, and no other descriptor may reach them.
    pub(super) unsafe fn new(
        backing: &Arc<Backing>,
        base: NonNull<u8>,
        address: Iova,
        key: u32,
        len: u32,
    ) -> Box<Self> {
        let (pd, backing) = (backing.pd().id(), Arc::clone(backing));
        Box::new(Self {
            base,
            address,
            capacity: len,
            capacity_sge: Sge { address: address.0, len, key }.into(),
            start: 0,
            len,
            key,
            pd,
            next: None,
            pool: None,
            backing,
        })
    }

    /// Cuts a registration into pieces of at most `len` bytes, one in each `stride`, which is no less.
    pub(super) fn cut(
        registration: Registration,
        stride: usize,
        len: u32,
    ) -> impl DoubleEndedIterator<Item = Box<Self>> {
        let (start, address) = (registration.start(), registration.address());
        let (key, size) = (registration.key(), registration.size());
        let backing = Arc::new(Backing::Registration(registration));
        (0..size).step_by(stride).map(move |at| {
            let len = (size - at).min(stride).min(len as usize) as u32;
            // SAFETY: each piece has its own stride of the registration, which nothing else has.
            unsafe { Self::new(&backing, start.add(at), address + at, key, len) }
        })
    }

    pub(super) fn set_capacity(&mut self, len: u32) {
        self.capacity = len;
        self.capacity_sge = Sge { address: self.address.0, len, key: self.key }.into();
    }

    #[inline(always)]
    fn list(&self) -> impl Iterator<Item = &Self> {
        std::iter::successors(Some(self), |descriptor| {
            descriptor.next.as_ref().map(|next| &**next.0)
        })
    }

    fn check_list(&self, pd: PdId, max_pieces: u32) -> Result<(), PostError> {
        if self.list().any(|piece| piece.pd != pd) {
            return Err(PostError::WrongDomain);
        }
        self.list().nth(max_pieces as usize).map_or(Ok(()), |_| Err(PostError::TooManyPieces))
    }
}

impl Buffer {
    /// The largest capacity: what one piece of a work request can name.
    pub const MAX_CAPACITY: usize = i32::MAX as usize;

    pub(crate) fn check_capacity(len: usize) -> Result<u32> {
        if !(1..=Self::MAX_CAPACITY).contains(&len) {
            let most = Self::MAX_CAPACITY;
            let problem = format!("a buffer holds 1 to {most} bytes, not {len}");
            return Err(Error::invalid(problem).during("registering a buffer"));
        }
        Ok(len as u32)
    }

    /// A buffer that is all of a registration, or a chain if that is too large for one.
    pub(crate) fn whole(registration: Registration) -> Self {
        let stride =
            if registration.size() > Self::MAX_CAPACITY { 1 << 30 } else { Self::MAX_CAPACITY };
        let pieces = Descriptor::cut(registration, stride, stride as u32);
        let pieces = pieces.rev().map(Self::from_descriptor);
        pieces.reduce(|rest, piece| piece.chain(rest)).expect("no registration is empty")
    }

    /// What a queue keeps for a span that has passed its check: a buffer with no capacity. For a
    /// receive, another is chained to it that has the span's length.
    ///
    /// # Safety
    ///
    /// Only its head may be dereferenced, and it must never reach the program.
    pub(crate) unsafe fn stand_in_for(span: &Span, is_receive: bool) -> Self {
        let base = NonNull::dangling();
        let piece = |len| {
            // SAFETY: the caller makes no reference to bytes through it.
            let descriptor =
                unsafe { Descriptor::new(&span.backing, base, Iova(span.address), span.key, len) };
            Self::from_descriptor(descriptor)
        };
        if is_receive { piece(0).chain(piece(span.len as u32)) } else { piece(0) }
    }

    /// What the program may be given.
    #[inline]
    pub(crate) fn unless_stand_in(self) -> Option<Self> {
        (!self.is_stand_in()).then_some(self)
    }

    #[inline]
    pub(super) fn is_stand_in(&self) -> bool {
        self.capacity() == 0
    }

    #[inline]
    pub(super) fn from_descriptor(descriptor: Box<Descriptor>) -> Self {
        let mut buffer = Self(ManuallyDrop::new(descriptor));
        buffer.reset();
        buffer
    }

    /// The size of the memory, whatever the contents are.
    #[inline]
    pub fn capacity(&self) -> usize {
        self.0.capacity as usize
    }

    /// How many bytes of the capacity precede the contents.
    #[inline]
    pub fn headroom(&self) -> usize {
        self.0.start as usize
    }

    /// Makes the whole capacity the contents.
    #[inline]
    pub fn reset(&mut self) {
        self.0.start = 0;
        self.0.len = self.0.capacity;
    }

    /// Makes the first `len` bytes of the capacity the contents, whatever they hold.
    ///
    /// # Errors
    ///
    /// If the capacity is smaller. Nothing changes then.
    #[inline]
    pub fn set_len(&mut self, len: usize) -> Result<()> {
        if len > self.capacity() {
            return Err(self.too_small(len));
        }
        self.0.start = 0;
        self.0.len = len as u32;
        Ok(())
    }

    /// Makes a copy of `bytes` the contents.
    ///
    /// # Errors
    ///
    /// If the capacity is smaller. Nothing changes then.
    #[inline]
    pub fn set_contents(&mut self, bytes: &[u8]) -> Result<()> {
        self.set_len(bytes.len())?;
        self.copy_from_slice(bytes);
        Ok(())
    }

    #[cold]
    fn too_small(&self, len: usize) -> Error {
        let problem = format!("{len} bytes do not fit its capacity of {}", self.capacity());
        Error::invalid(problem).during("filling a buffer")
    }

    /// Keeps at most the first `len` bytes of the contents.
    #[inline]
    pub fn truncate(&mut self, len: usize) {
        self.0.len = self.len().min(len) as u32;
    }

    /// Leaves out at most the first `count` bytes of the contents.
    #[inline]
    pub fn advance(&mut self, count: usize) {
        let count = self.len().min(count) as u32;
        self.0.start += count;
        self.0.len -= count;
    }

    /// Adds `next` to the end of the list that this buffer heads.
    #[must_use]
    pub fn chain(mut self, next: Self) -> Self {
        let mut link = &mut self.0.next;
        while let Some(buffer) = link {
            link = &mut buffer.0.next;
        }
        *link = Some(next);
        self
    }

    /// Takes off the rest of the list that this buffer heads.
    #[inline]
    pub fn unchain(&mut self) -> Option<Self> {
        self.0.next.take()
    }

    /// This buffer and those chained to it.
    #[inline]
    pub fn pieces(&self) -> impl Iterator<Item = &Self> {
        std::iter::successors(Some(self), |buffer| buffer.0.next.as_ref())
    }

    /// The domain that the buffer is registered with.
    pub fn pd(&self) -> &ProtectionDomain {
        self.0.backing.pd()
    }

    /// The address of the contents, for the device.
    pub fn address(&self) -> u64 {
        self.contents_sge().address
    }

    /// The L_Key, which other buffers may have too.
    pub fn key(&self) -> u32 {
        self.0.key
    }

    /// Whether this is a lone buffer of domain `pd`: the case that the datapath is shaped for.
    #[inline(always)]
    pub(crate) fn is_lone(&self, pd: PdId) -> bool {
        self.0.pd == pd && !self.is_chained()
    }

    /// Whether the list has at most `max_pieces`, which is not zero, and all are of domain `pd`.
    #[inline(always)]
    pub(crate) fn check_list(&self, pd: PdId, max_pieces: u32) -> Result<(), PostError> {
        if self.is_lone(pd) { Ok(()) } else { self.0.check_list(pd, max_pieces) }
    }

    #[inline(always)]
    pub(crate) fn is_chained(&self) -> bool {
        self.0.next.is_some()
    }

    /// The contents, as the device sees them. The length may be zero.
    #[inline(always)]
    pub(crate) fn contents_sge(&self) -> Sge {
        Sge {
            address: (self.0.address + self.0.start as usize).0,
            len: self.0.len,
            key: self.0.key,
        }
    }

    /// The capacity of each piece, as the device sees it.
    #[inline(always)]
    pub(crate) fn capacity_sges(&self) -> impl Iterator<Item = ReceiveSge> {
        self.0.list().map(|it| it.capacity_sge)
    }

    /// The first bytes of the capacity, whatever the contents are.
    pub(crate) fn front<const N: usize>(&self) -> Option<[u8; N]> {
        // SAFETY: the bytes are initialised, lie within the capacity, and are not the device's now.
        (self.capacity() >= N).then(|| unsafe { self.0.base.cast::<[u8; N]>().read() })
    }

    #[inline(always)]
    pub(super) fn window(&self) -> NonNull<[u8]> {
        // SAFETY: `start` never exceeds the capacity.
        let first = unsafe { self.0.base.add(self.0.start as usize) };
        NonNull::slice_from_raw_parts(first, self.0.len as usize)
    }
}

impl Deref for Buffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the bytes are initialised and this buffer's alone. The device touches them only
        // while a queue or a key owns the buffer, and those never dereference it.
        unsafe { self.window().as_ref() }
    }
}

impl DerefMut for Buffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as for `deref`.
        unsafe { self.window().as_mut() }
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl AsMut<[u8]> for Buffer {
    fn as_mut(&mut self) -> &mut [u8] {
        self
    }
}

impl Drop for Buffer {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: the buffer is not used again.
        let descriptor = unsafe { ManuallyDrop::take(&mut self.0) };
        if descriptor.next.is_none() { FreeBuffers::put(descriptor) } else { drop_list(descriptor) }
    }
}

/// Link by link, so that a long list cannot overflow the stack.
#[cold]
#[inline(never)]
fn drop_list(mut first: Box<Descriptor>) {
    let mut rest = first.next.take();
    while let Some(mut buffer) = rest {
        rest = buffer.unchain();
    }
    FreeBuffers::put(first);
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Descriptor { len, capacity, next, .. } = &**self.0;
        write!(
            f,
            "Buffer({len} of {capacity} bytes{})",
            if next.is_some() { ", chained" } else { "" }
        )
    }
}
