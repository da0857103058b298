//! Receives that many QPs draw on.

use std::cell::UnsafeCell;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use crossbeam_queue::ArrayQueue;
use ferrib_hca::provider::{SharedRing, Srq};

use crate::memory::KeyEpoch;
use crate::qp::ReceiveLimits;
use crate::slots::Receive;
use crate::{Buffer, Error, PostError, ProtectionDomain, Rejected, Result, Span};

/// A queue of receives for every QP that is [built on it](crate::QueuePairBuilder::shared_receives).
///
/// A receive completes on the CQ of the QP that drew it. Those that no QP draws are dropped when
/// the queue and all its QPs are gone.
pub struct SharedReceiveQueue {
    ring: SharedRing,
    limits: ReceiveLimits,
    slots: Arc<SharedSlots>,
}

/// The posted receives, which any CQ's thread may take.
pub(crate) struct SharedSlots {
    /// First, so that the device has let go of the buffers before they are dropped.
    pub hardware: Arc<dyn Srq>,
    pub depth: u32,
    cells: Box<[Cell]>,
    /// The slots that are neither posted nor held by the ring.
    free: ArrayQueue<usize>,
    pub pd: ProtectionDomain,
}

#[derive(Default)]
struct Cell {
    posted: AtomicBool,
    /// The key epoch in which it was posted.
    epoch: AtomicU64,
    slot: UnsafeCell<Option<Receive>>,
}

// SAFETY: `slot` belongs to the poster until it sets `posted`, then to the one thread that clears
// `posted`, until that thread puts the index into `free`.
unsafe impl Sync for Cell {}

impl SharedSlots {
    /// Takes receive `index` if it is posted. `before_reuse` runs before it can be posted again.
    #[inline]
    pub(crate) fn take(&self, index: usize, before_reuse: impl FnOnce()) -> Option<Receive> {
        let cell = self.cells.get(index)?;
        if !cell.posted.swap(false, Ordering::Acquire) {
            return None;
        }
        // SAFETY: this thread has cleared `posted`, and has not yet freed the index.
        let slot = unsafe { (*cell.slot.get()).take() };
        before_reuse();
        _ = self.free.push(index);
        slot
    }

    /// Returns an epoch that began before receive `index` was posted.
    pub(crate) fn epoch_of(&self, index: usize) -> Option<KeyEpoch> {
        Some(KeyEpoch(self.cells.get(index)?.epoch.load(Ordering::Relaxed)))
    }

    pub(crate) fn take_any(&self) -> Option<Receive> {
        (0..self.cells.len()).find_map(|index| self.take(index, || {}))
    }
}

impl SharedReceiveQueue {
    pub(crate) fn new(pd: &ProtectionDomain, depth: u32, max_pieces: u32) -> Result<Self> {
        let provider = pd.device().provider();
        let most = provider.attributes().max_srq_entries;
        if !(1..=most).contains(&depth) {
            let problem = format_args!("its depth must be from 1 to {most}, not {depth}");
            return Err(Error::invalid(problem).during("creating a shared receive queue"));
        }
        let limits = ReceiveLimits::new(pd, max_pieces, false);
        let hardware = provider.create_srq(pd.hardware(), depth, limits.max_pieces)?;
        // SAFETY: the SRQ is new, and `slots` keeps it for as long as the ring.
        let ring = unsafe { hardware.ring() };
        let last = depth as usize;
        let free = ArrayQueue::new(last);
        (1..=last).for_each(|index| _ = free.push(index));
        let cells = (0..=last).map(|_| Cell::default()).collect();
        let slots = Arc::new(SharedSlots { hardware, depth, cells, free, pd: pd.clone() });
        Ok(Self { ring, limits, slots })
    }

    /// The number that its events bear.
    pub fn number(&self) -> u32 {
        self.slots.hardware.number()
    }

    /// How many more receives can be posted.
    pub fn room(&self) -> u32 {
        self.slots.free.len() as u32
    }

    /// Posts a receive, as [`QueuePair::post_receive`](crate::QueuePair::post_receive) does.
    #[inline]
    pub fn post_receive(&mut self, buffer: Buffer, tag: u64) -> Result<(), Rejected<Buffer>> {
        let checked = self.limits.check(&buffer);
        let free = match checked.and_then(|()| self.slots.free.pop().ok_or(PostError::Full)) {
            Ok(free) => free,
            Err(error) => return Err(Rejected::new(error, None, buffer)),
        };
        let cell = self.ring.next_slot();
        // SAFETY: `free` is free, the SGEs were counted, and the cell keeps the buffer until a
        // completion.
        unsafe {
            self.ring.write(free, buffer.capacity_sges());
            self.publish(cell, Receive { tag, buffer });
        }
        Ok(())
    }

    /// The same for [`QueuePair::post_receive_into`](crate::QueuePair::post_receive_into).
    pub fn post_receive_into(&mut self, span: &Span, tag: u64) -> Result<(), Rejected<()>> {
        let free = self
            .limits
            .check_span(span)
            .and_then(|()| self.slots.free.pop().ok_or(PostError::Full));
        let free = free.map_err(|error| Rejected::new(error, None, ()))?;
        let cell = self.ring.next_slot();
        // SAFETY: as in `post_receive`. The stand-in is a list, and so completes on the general path,
        // which drops it.
        unsafe {
            self.ring.write(free, span.sges().map(Into::into));
            self.publish(cell, Receive { tag, buffer: Buffer::stand_in_for(span, true) });
        }
        Ok(())
    }

    /// # Safety
    ///
    /// `cell` must be the slot that the ring has just written.
    #[inline(always)]
    unsafe fn publish(&mut self, cell: usize, receive: Receive) {
        let cell = &self.slots.cells[cell];
        // SAFETY: the ring held that slot, so the cell is this thread's until `posted` is set.
        unsafe { *cell.slot.get() = Some(receive) };
        cell.epoch.store(self.slots.pd.device().key_clock().now().0, Ordering::Relaxed);
        cell.posted.store(true, Ordering::Release);
        self.ring.publish();
    }

    /// Asks for one [`LimitReached`](crate::SrqEvent::LimitReached) event, when fewer than `limit`
    /// receives are left.
    pub fn set_limit(&self, limit: u32) -> Result<()> {
        self.slots.hardware.set_limit(limit)
    }

    /// The limit, or 0 if there is none or it has been reached.
    pub fn limit(&self) -> Result<u32> {
        self.slots.hardware.limit()
    }

    pub(crate) fn slots(&self) -> &Arc<SharedSlots> {
        &self.slots
    }
}

impl fmt::Debug for SharedReceiveQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "SharedReceiveQueue({:#x})", self.number())
    }
}
