//! Receive queues, a QP's own and shared.

use std::ptr::NonNull;

use super::Sge;
use super::registers::Record;
use crate::barrier;
use crate::mlx5::layout::segments::{Data, OCTWORD, SrqLink, record};

/// What both kinds have: equal WQEs, and a record that counts them.
struct Strides {
    ring: NonNull<u8>,
    /// The number of WQEs, less one.
    mask: u16,
    stride: usize,
    terminator: Data,
    posted: u16,
    record: Record,
}

// SAFETY: the pointers name DMA memory, which belongs to no thread.
unsafe impl Send for Strides {}

/// Where a receive queue lies.
#[derive(Clone, Copy, Debug)]
pub struct ReceiveGeometry {
    pub ring: NonNull<u8>,
    /// A power of two, at most 32,768.
    pub entries: u32,
    /// The size of a WQE in bytes.
    pub stride: usize,
    pub record: NonNull<u8>,
    /// The key that ends a short list.
    pub terminator: u32,
}

impl Strides {
    /// # Safety
    ///
    /// The memory must outlive the value, and have no other producer.
    unsafe fn new(geometry: ReceiveGeometry) -> Self {
        Self {
            ring: geometry.ring,
            mask: (geometry.entries - 1) as u16,
            stride: geometry.stride,
            terminator: Data { key: geometry.terminator.into(), ..Data::default() },
            posted: 0,
            // SAFETY: every record has this word, and the caller keeps it alive.
            record: unsafe { Record::new(geometry.record, record::RECEIVE) },
        }
    }

    #[inline(always)]
    fn wqe(&self, index: u16) -> NonNull<u8> {
        // SAFETY: a masked index is one of the ring's WQEs.
        unsafe { self.ring.add(usize::from(index & self.mask) * self.stride) }
    }

    /// Writes a scatter list from byte `at` of a WQE on.
    ///
    /// # Safety
    ///
    /// The WQE must be free, and have room for the pieces.
    #[inline(always)]
    unsafe fn write(&mut self, index: u16, mut at: usize, pieces: impl Iterator<Item = Sge>) {
        let wqe = self.wqe(index);
        for piece in pieces {
            // SAFETY: the caller vouches for the room, and that the device is not reading it.
            unsafe { wqe.add(at).cast::<Data>().write(piece.into()) };
            at += OCTWORD;
        }
        if at < self.stride {
            // SAFETY: a stride is a whole number of units, so this one lies in the same free WQE.
            unsafe { wqe.add(at).cast::<Data>().write(self.terminator) };
        }
        self.posted = self.posted.wrapping_add(1);
    }

    #[inline(always)]
    fn publish(&self) {
        barrier::dma_write();
        self.record.publish(self.posted.into());
    }
}

/// The producer's side of a QP's receive queue, whose WQEs complete in order.
pub struct ReceiveRing(Strides);

impl ReceiveRing {
    /// # Safety
    ///
    /// `geometry` must describe a new queue, whose memory outlives the value and has no other
    /// producer.
    pub unsafe fn new(geometry: ReceiveGeometry) -> Self {
        // SAFETY: the caller makes the same promise.
        Self(unsafe { Strides::new(geometry) })
    }

    /// Starts over, as the device does when the QP is reset.
    pub fn restart(&mut self) {
        self.0.posted = 0;
        self.0.publish();
    }

    /// Hands the device all that was written.
    #[inline(always)]
    pub fn publish(&self) {
        self.0.publish();
    }

    /// # Safety
    ///
    /// The ring must have a free WQE with room for the pieces, and the device must be free to
    /// write them until the WQE has completed or the QP has been reset.
    #[inline(always)]
    pub unsafe fn write(&mut self, pieces: impl Iterator<Item = Sge>) {
        // SAFETY: WQEs are freed in order, so the caller's free one is the next.
        unsafe { self.0.write(self.0.posted, 0, pieces) }
    }
}

/// The producer's side of a shared receive queue.
///
/// Its WQEs complete in any order, so they form a list. Each posted WQE names its successor
/// already, which is why one WQE is always spare.
pub struct SharedRing {
    strides: Strides,
    next: u16,
}

impl SharedRing {
    /// WQE 0 is the spare; the caller holds the others as free.
    ///
    /// # Safety
    ///
    /// As for [`ReceiveRing::new`].
    pub unsafe fn new(geometry: ReceiveGeometry) -> Self {
        // SAFETY: the caller makes the same promise.
        Self { strides: unsafe { Strides::new(geometry) }, next: 0 }
    }

    /// What a CQE will call the next WQE.
    #[inline]
    pub fn next_index(&self) -> u16 {
        self.next
    }

    /// Hands the device all that was written.
    #[inline(always)]
    pub fn publish(&self) {
        self.strides.publish();
    }

    /// Fills the spare WQE, and makes `free` the spare.
    ///
    /// # Safety
    ///
    /// `free` must be neither posted nor the spare. The rest is as for [`ReceiveRing::write`].
    #[inline]
    pub unsafe fn write(&mut self, free: u16, pieces: impl Iterator<Item = Sge>) {
        let index = std::mem::replace(&mut self.next, free);
        let link = SrqLink { next: free.into(), ..SrqLink::default() };
        // SAFETY: the spare is not posted, and the caller vouches for the room after its link.
        unsafe {
            self.strides.wqe(index).cast::<SrqLink>().write(link);
            self.strides.write(index, size_of::<SrqLink>(), pieces);
        }
    }
}
