//! Making a message the contents of the buffers that were posted for it.

use std::ptr::{self, NonNull};

use ferrib_hca::provider::WorkCompletion;

use super::Backing;
use super::atomic_bytes::AtomicBytes;
use crate::Buffer;

impl Buffer {
    /// Whether nothing is chained to it, and it has room for `len` bytes.
    #[inline(always)]
    pub(crate) fn holds_alone(&self, len: u32) -> bool {
        !self.is_chained() && len <= self.0.capacity
    }

    /// Makes a message of `len` bytes the contents. It is there already, or else starts `inline`.
    ///
    /// Says whether it could: a device may claim more bytes than `inline` has.
    ///
    /// # Safety
    ///
    /// The buffer must [hold it alone](Self::holds_alone), and `inline` be readable.
    #[inline(always)]
    pub(crate) unsafe fn receive_alone(
        &mut self,
        len: u32,
        inline: Option<NonNull<[u8; WorkCompletion::MAX_INLINE]>>,
    ) -> bool {
        self.0.start = 0;
        self.0.len = len;
        let Some(inline) = inline else { return true };
        let (from, to, len) = (inline.as_ptr().cast(), self.0.base.as_ptr(), len as usize);
        // SAFETY: the bytes are this buffer's, which has room, and no arm reads beyond `inline`.
        unsafe {
            match len {
                8..=16 => copy_ends::<8>(from, to, len),
                17..=32 => copy_ends::<16>(from, to, len),
                4..8 => copy_ends::<4>(from, to, len),
                2..4 => copy_ends::<2>(from, to, len),
                1 => copy_ends::<1>(from, to, len),
                _ => return len == 0,
            }
        }
        true
    }

    /// Spreads a message over the capacity of the list, as the device would. Says whether it fits.
    pub(crate) fn scatter(&mut self, mut message: &[u8]) -> bool {
        if self.is_stand_in() {
            return self.scatter_to_span(message);
        }
        for piece in self.pieces() {
            let (now, later) = message.split_at(message.len().min(piece.capacity()));
            // SAFETY: the bytes are this list's alone, and the piece has room.
            unsafe { ptr::copy_nonoverlapping(now.as_ptr(), piece.0.base.as_ptr(), now.len()) };
            message = later;
        }
        message.is_empty()
    }

    fn scatter_to_span(&self, message: &[u8]) -> bool {
        match (&*self.0.backing, &self.0.next) {
            (Backing::Registration(region), Some(span)) if message.len() <= span.capacity() => {
                // SAFETY: only a shared region gives spans to receive into, and its backing is here.
                let bytes = unsafe { AtomicBytes::new(region.start(), region.size()) };
                bytes.write((span.0.address.0 - region.address().0) as usize, message);
                true
            }
            // The device was not to leave a raw span's message to us.
            _ => message.is_empty(),
        }
    }

    /// Makes the contents of the list the `len` bytes that have been scattered over it.
    ///
    /// Returns how many that is: whatever the device claims, no more has come than the list holds.
    #[inline(always)]
    pub(crate) fn mark_received(&mut self, len: u32) -> u32 {
        let mut stored = 0;
        let mut rest = Some(self);
        while let Some(piece) = rest {
            piece.0.start = 0;
            piece.0.len = (len - stored).min(piece.0.capacity);
            stored += piece.0.len;
            rest = piece.0.next.as_mut();
        }
        stored
    }
}

/// Copies `N` to `2 * N` bytes as two runs that may overlap, which spares a call.
///
/// # Safety
///
/// As for [`ptr::copy_nonoverlapping`], and `len` must be at least `N`.
#[inline(always)]
unsafe fn copy_ends<const N: usize>(from: *const u8, to: *mut u8, len: usize) {
    for at in [0, len - N] {
        // SAFETY: the run ends at or before `len`.
        unsafe { ptr::copy_nonoverlapping(from.add(at), to.add(at), N) }
    }
}
