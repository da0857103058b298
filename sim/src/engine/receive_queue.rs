//! Receive queues: a QP's own, which is cyclic, and shared ones, which are linked lists.

use ferrib_hca::mlx5::layout::segments::{OCTWORD, SrqLink};
use ferrib_hca::mlx5::layout::{Rmpc, XrcSrqc, event_type};

use super::Context;
use super::ring::{DoorbellRecord, Ring};
use super::sg_list::SgList;
use crate::iommu::Iommu;
use crate::verdict::{Refusal, require};

/// A receive WQE that the adapter has taken and must complete.
#[derive(Clone, Copy, Debug)]
pub(super) struct Receive {
    pub(super) list: SgList,
    /// What the CQE calls it.
    pub(super) counter: u16,
}

#[derive(Debug)]
pub(super) struct ReceiveQueue {
    pub(super) ring: Ring,
    pub(super) record: DoorbellRecord,
    pub(super) pd: u32,
    log_stride: u8,
    log_len: u8,
    pub(super) taken: u16,
    /// The record's count when it was last read.
    pub(super) posted: u16,
    /// In a linked list, the next WQE.
    head: Option<u16>,
}

impl ReceiveQueue {
    pub(super) fn new(
        ring: Ring,
        record: DoorbellRecord,
        pd: u32,
        log_stride: u8,
        log_len: u8,
    ) -> Self {
        Self { ring, record, pd, log_stride, log_len, taken: 0, posted: 0, head: None }
    }

    pub(super) fn linked(self) -> Self {
        Self { head: Some(0), ..self }
    }

    pub(super) fn reset(&mut self) {
        self.taken = 0;
        self.posted = 0;
    }

    /// How many WQEs wait, by the record as it is now. A count beyond the queue's size is garbage.
    #[inline(always)]
    pub(super) fn available(&mut self, iommu: &Iommu) -> u16 {
        if let Some(posted) = self.record.load(iommu)
            && u32::from((posted as u16).wrapping_sub(self.taken)) <= 1 << self.log_len
        {
            self.posted = posted as u16;
        }
        self.posted.wrapping_sub(self.taken)
    }

    #[inline(always)]
    pub(super) fn take(&mut self, iommu: &Iommu) -> Option<Receive> {
        if self.taken == self.posted && self.available(iommu) == 0 {
            return None;
        }
        let counter = self.head.unwrap_or(self.taken);
        let at = u32::from(counter) << self.log_stride;
        let mut list = SgList { at, octwords: (1 << self.log_stride) / OCTWORD as u32 };
        if self.head.is_some() {
            let link: SrqLink = self.ring.read(iommu, at)?;
            self.head = Some(link.next.get() & ((1_u32 << self.log_len) - 1) as u16);
            list = SgList { at: at + OCTWORD as u32, octwords: list.octwords - 1 };
        }
        self.taken = self.taken.wrapping_add(1);
        Some(Receive { list, counter })
    }
}

/// A shared receive queue.
#[derive(Debug)]
pub(super) struct Srq {
    pub(super) queue: ReceiveQueue,
    /// Fewer WQEs than this raise an event, which clears it.
    pub(super) limit: u16,
    pub(super) context: SrqContext,
}

/// As the driver gave it.
#[derive(Debug)]
pub(super) enum SrqContext {
    Rmp(Rmpc),
    /// `name` is what CQEs call it: its user index or its number.
    Xrc {
        context: XrcSrqc,
        name: u32,
    },
}

impl Srq {
    pub(super) fn arm(&mut self, limit: u16) -> Result<(), Refusal> {
        require!(limit >> self.queue.log_len == 0, BadParameter, "the limit is beyond the queue");
        self.limit = limit;
        Ok(())
    }
}

impl Context<'_> {
    /// Takes a WQE from a shared queue, and reports once when fewer than its limit are left.
    pub(super) fn take_shared_receive(&mut self, number: u32) -> Option<Receive> {
        let srq = self.shared.srqs.get_mut(number)?;
        let receive = srq.queue.take(self.iommu)?;
        if srq.limit > 0 && srq.queue.available(self.iommu) < srq.limit {
            srq.limit = 0;
            self.report(event_type::SRQ_LIMIT, number);
        }
        Some(receive)
    }
}
