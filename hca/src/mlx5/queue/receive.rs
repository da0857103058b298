//! Receive queues, a QP's own and shared.

use std::ptr::NonNull;

use super::registers::Record;
use crate::barrier;
use crate::mlx5::layout::segments::{Data, OCTWORD, SrqLink, record};
use crate::provider::Sge;

/// An [`Sge`] in the form that the device reads, for memory that is posted again and again.
#[derive(Clone, Copy, Debug)]
pub struct ReceiveSge(Data);

impl From<Sge> for ReceiveSge {
    #[inline]
    fn from(sge: Sge) -> Self {
        Self(sge.into())
    }
}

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
    /// The WQE must be free, and have room for the SGEs.
    #[inline(always)]
    unsafe fn write(&mut self, index: u16, mut at: usize, sges: impl Iterator<Item = ReceiveSge>) {
        let wqe = self.wqe(index);
        for sge in sges {
            // SAFETY: the caller vouches for the room, and that the device is not reading it.
            unsafe { wqe.add(at).cast::<Data>().write(sge.0) };
            at += OCTWORD;
        }
        if at < self.stride {
            // SAFETY: a stride is a whole number of octwords, so this one lies in the same free WQE.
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

/// The producer's side of a QP's receive queue, whose receives complete in order.
pub struct ReceiveRing(Strides);

impl ReceiveRing {
    /// # Safety
    ///
    /// `geometry` must describe a new queue, whose memory outlives the value and has no other
    /// producer.
    pub(in crate::mlx5) unsafe fn new(geometry: ReceiveGeometry) -> Self {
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

    /// Adds a receive, which the device sees once it is published.
    ///
    /// # Safety
    ///
    /// The queue must have room for it and its SGEs, and the device must be free to write those
    /// until the receive has completed or the QP has been reset.
    #[inline(always)]
    pub unsafe fn write(&mut self, sges: impl Iterator<Item = ReceiveSge>) {
        // SAFETY: WQEs are freed in order, so the caller's free one is the next.
        unsafe { self.0.write(self.0.posted, 0, sges) }
    }
}

/// The producer's side of a shared receive queue.
///
/// Its receives complete in any order, so each has a slot. One of `depth` receives has the slots
/// `0..=depth`: the ring always holds one, at first slot 0, and the caller keeps the free ones.
// The WQEs form a list, and each posted WQE names its successor already.
pub struct SharedRing {
    strides: Strides,
    next: u16,
}

impl SharedRing {
    /// # Safety
    ///
    /// As for [`ReceiveRing::new`].
    pub(in crate::mlx5) unsafe fn new(geometry: ReceiveGeometry) -> Self {
        // SAFETY: the caller makes the same promise.
        Self { strides: unsafe { Strides::new(geometry) }, next: 0 }
    }

    /// The slot that it holds, which the next receive takes.
    #[inline]
    pub fn next_slot(&self) -> usize {
        self.next.into()
    }

    /// Hands the device all that was written.
    #[inline(always)]
    pub fn publish(&self) {
        self.strides.publish();
    }

    /// Adds a receive in the [next slot](Self::next_slot), and holds `free` in its place.
    ///
    /// # Safety
    ///
    /// `free` must be a free slot. The rest is as for [`ReceiveRing::write`].
    #[inline]
    pub unsafe fn write(&mut self, free: usize, sges: impl Iterator<Item = ReceiveSge>) {
        let index = std::mem::replace(&mut self.next, free as u16);
        let link = SrqLink { next: self.next.into(), ..SrqLink::default() };
        // SAFETY: that WQE is not posted, and the caller vouches for the room after its link.
        unsafe {
            self.strides.wqe(index).cast::<SrqLink>().write(link);
            self.strides.write(index, size_of::<SrqLink>(), sges);
        }
    }
}
