//! Completion queues.

use std::mem::offset_of;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU8, Ordering};

use ferrib_wire::{Lid, PKey, Qpn};

use super::Registers;
use super::registers::{DoorbellRegister, Record};
use crate::mlx5::layout::segments::{
    CqArm, Cqe, INLINE_32_LEN, Ownership, cqe_kind, record, syndrome, uar,
};
use crate::provider::{Outcome, SendIndex, Source};
use crate::{WorkError, barrier};

/// Where a CQ lies, and how it is armed.
#[derive(Clone, Copy, Debug)]
pub struct CompletionGeometry {
    pub number: u32,
    /// Filled with [`Ownership::EMPTY`].
    pub ring: NonNull<u8>,
    /// A power of two.
    pub entries: u32,
    pub record: NonNull<u8>,
    /// The offset of the CQ's UAR page in the BAR.
    pub uar: usize,
}

/// The consumer's side of a CQ.
pub struct CompletionRing {
    ring: Range<NonNull<Cqe>>,
    /// The oldest entry that is not consumed.
    next: NonNull<Cqe>,
    /// Whether the device writes that on an odd lap.
    odd_lap: bool,
    consumed: u32,
    consumed_record: Record,
    arm_record: Record,
    number: u32,
    arm: DoorbellRegister,
    registers: Registers,
}

// SAFETY: the pointers name DMA memory, which belongs to no thread.
unsafe impl Send for CompletionRing {}

impl CompletionRing {
    /// # Safety
    ///
    /// `geometry` must describe a new CQ of the device behind `registers`. Its memory must outlive
    /// the value, and have no other consumer.
    pub(in crate::mlx5) unsafe fn new(geometry: CompletionGeometry, registers: Registers) -> Self {
        // SAFETY: a CQ's record has both words, and the caller keeps it alive.
        let word = |index| unsafe { Record::new(geometry.record, index) };
        let first = geometry.ring.cast::<Cqe>();
        Self {
            // SAFETY: the ring has so many entries.
            ring: first..unsafe { first.add(geometry.entries as usize) },
            next: first,
            odd_lap: false,
            consumed: 0,
            consumed_record: word(record::CONSUMED),
            arm_record: word(record::ARM),
            number: geometry.number,
            // SAFETY: the register lies in the CQ's UAR page.
            arm: unsafe { registers.doorbell(geometry.uar + uar::CQ_ARM) },
            registers,
        }
    }

    /// A copy of the oldest entry, which stays in the ring.
    #[inline(always)]
    pub fn peek(&self) -> Option<WorkCompletion> {
        // SAFETY: the byte lies in that entry, and is read atomically since the device writes it.
        let ownership = Ownership(unsafe {
            AtomicU8::from_ptr(self.next.cast::<u8>().add(offset_of!(Cqe, ownership)).as_ptr())
                .load(Ordering::Acquire)
        });
        if ownership.odd_lap() != self.odd_lap {
            return None;
        }
        barrier::dma_read();
        // SAFETY: the device leaves an entry alone from its ownership byte until `consume`.
        Some(WorkCompletion { cqe: unsafe { self.next.read() }, ownership })
    }

    /// The room for a message in the oldest entry. If that [is inline](WorkCompletion::is_inline),
    /// it can be read until it is consumed.
    #[inline(always)]
    pub fn inline(&self) -> NonNull<[u8; WorkCompletion::MAX_INLINE]> {
        self.next.cast()
    }

    /// Gives the oldest entry back to the device.
    #[inline(always)]
    pub fn consume(&mut self) {
        // SAFETY: `next` is an entry of the ring, so this is at most its end.
        self.next = unsafe { self.next.add(1) };
        if self.next == self.ring.end {
            std::hint::cold_path();
            self.next = self.ring.start;
            self.odd_lap = !self.odd_lap;
        }
        self.consumed = self.consumed.wrapping_add(1);
        barrier::dma_read();
        self.consumed_record.publish(self.consumed & record::CQ_COUNTER_MASK);
    }

    /// Gives back all that is waiting. The device must have stopped.
    pub fn discard(&mut self) {
        while self.peek().is_some() {
            self.consume();
        }
    }

    /// See [`Registers::progress`].
    #[inline(always)]
    pub fn progress(&self) -> bool {
        self.registers.progress()
    }

    /// Asks for one event when there is an entry that has not been consumed.
    ///
    /// `events` counts the events of this CQ so far, and may wrap.
    pub fn arm(&mut self, events: u8, solicited_only: bool) {
        let cq = self.number;
        let consumed = self.consumed;
        let arm = CqArm { cq, sequence: events, solicited_only, consumed };
        self.arm_record.publish(arm.record());
        self.arm.ring(arm.doorbell());
    }
}

/// A copy of an entry of a CQ: `ibv_wc` in libibverbs.
#[derive(Clone, Copy, Debug)]
pub struct WorkCompletion {
    cqe: Cqe,
    ownership: Ownership,
}

impl WorkCompletion {
    /// The longest message that an entry can hold.
    pub const MAX_INLINE: usize = INLINE_32_LEN;

    /// What it reports.
    #[inline(always)]
    pub fn outcome(&self) -> Outcome {
        match self.ownership.kind() {
            cqe_kind::SEND => Outcome::Sent,
            cqe_kind::RECEIVE => Outcome::Received,
            cqe_kind::RECEIVE_IMMEDIATE => Outcome::ReceivedImmediate,
            cqe_kind::RECEIVE_INVALIDATE => Outcome::ReceivedInvalidate,
            cqe_kind::RECEIVE_WRITE_IMMEDIATE => Outcome::WrittenImmediate,
            cqe_kind::SEND_ERROR => Outcome::SendFailed,
            cqe_kind::RECEIVE_ERROR => Outcome::ReceiveFailed,
            _ => Outcome::Unexpected,
        }
    }

    /// The QP whose request has ended.
    #[inline(always)]
    pub fn qpn(&self) -> Qpn {
        self.cqe.qpn()
    }

    /// The request, if it is of a send queue.
    #[inline(always)]
    pub fn send_index(&self) -> SendIndex {
        SendIndex(self.cqe.wqe_counter.get())
    }

    /// The slot of the receive, if it is of a shared receive queue.
    #[inline(always)]
    pub fn srq_slot(&self) -> usize {
        self.cqe.wqe_counter.get().into()
    }

    /// The bytes received or written. A datagram's count includes the room for its header.
    #[inline(always)]
    pub fn bytes(&self) -> u32 {
        self.cqe.len.get()
    }

    /// Whether the device has left it to the driver to put [the message](CompletionRing::inline) in
    /// the receive's memory.
    #[inline(always)]
    pub fn is_inline(&self) -> bool {
        self.ownership.has_inline_32()
    }

    /// Immediate data, or the key that was invalidated.
    #[inline(always)]
    pub fn immediate(&self) -> u32 {
        self.cqe.immediate.get()
    }

    /// The P_Key of a datagram on QP0 or QP1.
    #[inline(always)]
    pub fn pkey(&self) -> PKey {
        PKey(self.immediate() as u16)
    }

    /// Where a datagram came from.
    #[inline(always)]
    pub fn source(&self) -> Source {
        Source {
            qpn: self.cqe.source_qpn(),
            lid: Lid(self.cqe.source_lid.get()),
            service_level: self.cqe.service_level(),
            path_bits: self.cqe.path_bits(),
            has_grh: self.cqe.has_grh(),
            is_ipv4: self.cqe.roce_header() == crate::mlx5::layout::segments::roce_header::IPV4,
        }
    }

    /// What the adapter's clock showed when a request succeeded.
    #[inline(always)]
    pub fn ticks(&self) -> Option<u64> {
        let has_failed = matches!(self.outcome(), Outcome::SendFailed | Outcome::ReceiveFailed);
        Some(self.cqe.timestamp()).filter(|&ticks| ticks != 0 && !has_failed)
    }

    /// Why a request failed.
    #[cold]
    pub fn error(self) -> WorkError {
        let error = self.cqe.as_error();
        if error.syndrome != syndrome::FLUSHED {
            let syndrome = error.syndrome;
            let vendor_code = error.vendor_code;
            tracing::debug!(qp = %self.qpn(), syndrome, vendor_code, "error completion");
        }
        match error.syndrome {
            syndrome::LOCAL_LENGTH => WorkError::LocalLength,
            syndrome::LOCAL_OPERATION => WorkError::LocalOperation,
            syndrome::LOCAL_PROTECTION => WorkError::LocalProtection,
            syndrome::FLUSHED => WorkError::Flushed,
            syndrome::BIND => WorkError::Key,
            syndrome::BAD_RESPONSE => WorkError::BadResponse,
            syndrome::LOCAL_ACCESS => WorkError::LocalAccess,
            syndrome::REMOTE_INVALID_REQUEST => WorkError::RemoteInvalidRequest,
            syndrome::REMOTE_ACCESS => WorkError::RemoteAccess,
            syndrome::REMOTE_OPERATION => WorkError::RemoteOperation,
            syndrome::RETRIES_EXCEEDED => WorkError::RetriesExceeded,
            syndrome::RNR_RETRIES_EXCEEDED => WorkError::RnrRetriesExceeded,
            syndrome::REMOTE_ABORTED => WorkError::RemoteAborted,
            other => WorkError::Unknown(other),
        }
    }
}
