//! The memory of a queue, and where the datapath finds its parts.

use std::mem::offset_of;
use std::ptr::NonNull;
use std::sync::Arc;

use ferrib_wire::Qpn;
use zerocopy::IntoBytes;

use super::firmware::{Capabilities, Firmware};
use super::layout::segments::{Cqe, Ownership, WQEBB, control};
use super::layout::{ADAPTER_PAGE_LEN, Command, Layout, uar, umr_fence};
use super::queue::{CompletionGeometry, ReceiveGeometry, SendGeometry};
use crate::Result;
use crate::dma::{Dma, DmaMemory};

/// The pages of a ring.
pub(super) fn allocate_ring(dma: &Dma, len: usize) -> Result<Arc<DmaMemory>> {
    Ok(Arc::new(dma.alloc(len.max(1).next_multiple_of(ADAPTER_PAGE_LEN), ADAPTER_PAGE_LEN)?))
}

/// The addresses of a ring's pages, as commands list them.
pub(super) fn page_list(ring: &DmaMemory) -> Vec<u8> {
    let offsets = (0..ring.len()).step_by(ADAPTER_PAGE_LEN);
    offsets.flat_map(|offset| (ring.iova() + offset).0.to_be_bytes()).collect()
}

/// A ring, and the doorbell record that counts its entries.
pub(super) struct QueueMemory {
    pub ring: Arc<DmaMemory>,
    pub record: Arc<DmaMemory>,
}

impl QueueMemory {
    pub const RECORD_LEN: usize = 8;

    pub fn new(dma: &Dma, ring_len: usize) -> Result<Self> {
        let record = Arc::new(dma.alloc(Self::RECORD_LEN, Self::RECORD_LEN)?);
        Ok(Self { ring: allocate_ring(dma, ring_len)?, record })
    }

    /// An empty CQ of `entries`.
    pub fn for_completions(dma: &Dma, entries: u32) -> Result<Self> {
        let memory = Self::new(dma, entries as usize * size_of::<Cqe>())?;
        for entry in (0..memory.ring.len()).step_by(size_of::<Cqe>()) {
            memory.ring.write(entry + offset_of!(Cqe, ownership), Ownership::EMPTY.as_bytes());
        }
        Ok(memory)
    }

    /// Runs the command that creates the queue.
    pub fn create<In: Layout, Out: Layout>(
        &self,
        firmware: &Firmware,
        command: Command<In, Out>,
        request: &In,
    ) -> Result<Out> {
        Ok(firmware.run_with(command, request, &page_list(&self.ring), 0)?.0)
    }

    pub fn both(&self) -> [&Arc<DmaMemory>; 2] {
        [&self.ring, &self.record]
    }

    /// Zeroes the record, as a QP that has been reset needs. Another process does so by itself.
    pub fn clear_record(&self) {
        if self.record.is_here() {
            (0..Self::RECORD_LEN).for_each(|offset| self.record.store(offset, 0));
        }
    }

    fn record_start(&self) -> NonNull<u8> {
        self.record.at(0, Self::RECORD_LEN)
    }

    /// The CQ `number`, whose UAR page starts at `uar`.
    pub fn completion_geometry(&self, uar: usize, number: u32, entries: u32) -> CompletionGeometry {
        let ring = self.ring.at(0, entries as usize * size_of::<Cqe>());
        CompletionGeometry { number, ring, entries, record: self.record_start(), uar }
    }

    /// The receive queue at the start of the ring.
    pub fn receive_geometry(
        &self,
        terminator: u32,
        entries: u32,
        stride: usize,
    ) -> ReceiveGeometry {
        let ring = self.ring.at(0, entries as usize * stride);
        ReceiveGeometry { ring, entries, stride, record: self.record_start(), terminator }
    }

    /// The send queue of `wqebbs` that starts at `offset`, and whose UAR page at `uar`.
    pub fn send_geometry(
        &self,
        capabilities: &Capabilities,
        uar: usize,
        qpn: Qpn,
        offset: usize,
        wqebbs: u32,
    ) -> SendGeometry {
        let general = &capabilities.general;
        SendGeometry {
            qpn,
            ring: self.ring.at(offset, wqebbs as usize * WQEBB),
            wqebbs,
            record: self.record_start(),
            doorbell: uar + uar::SEND_DOORBELL,
            bind_fence: match general.umr_fence() {
                umr_fence::NONE => 0,
                umr_fence::SMALL => control::SMALL_FENCE,
                _ => control::STRONG_ORDERING,
            },
        }
    }
}
