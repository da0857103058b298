//! Send queues.

use std::ptr::NonNull;

use ferrib_wire::Qpn;

use super::Registers;
use super::registers::{DoorbellRegister, Record};
use super::wqe::Wqe;
use crate::attributes::QpKind;
use crate::error::at_most;
use crate::mlx5::layout::Mkc;
use crate::mlx5::layout::segments::{
    AddressVector, Atomic, Control, MAX_OCTWORDS, OCTWORD, OCTWORDS_PER_WQEBB, RemoteAddress,
    UmrControl, WQEBB, control, opcode, record, umr,
};
use crate::provider::{
    self, Binding, QpConfig, SendFlags, SendIndex, SendOpcode, Sge, WorkRequest,
};
use crate::{Result, barrier};

/// Where a send queue lies, and how it is rung.
#[derive(Clone, Copy, Debug)]
pub struct SendGeometry {
    pub qpn: Qpn,
    pub ring: NonNull<u8>,
    /// A power of two.
    pub wqebbs: u32,
    pub record: NonNull<u8>,
    /// The offset of the doorbell register in the BAR.
    pub doorbell: usize,
    /// The fence that this device needs before a key is bound.
    pub bind_fence: u8,
}

/// The size of the largest WQE that such a QP can be given. `max_wqe_len` is the device's limit.
pub fn wqebbs_per_request(config: &QpConfig, max_wqe_len: usize) -> Result<u32> {
    /// An RDMA read's WQE may be no longer than this, whatever the device allows for others.
    const MAX_READ_LEN: usize = 512;
    const UMR_LEN: usize = size_of::<UmrControl>() + size_of::<Mkc>() + umr::ALIGNMENT;
    const INLINE_HEADER_LEN: usize = size_of::<u32>();

    let headers = match config.kind.is_connected() {
        true => size_of::<RemoteAddress>(),
        false => size_of::<AddressVector>(),
    };
    let room = |len: usize| len.saturating_sub(size_of::<Control>() + headers);
    let max_len = max_wqe_len.min(MAX_OCTWORDS * OCTWORD);
    let max_sges = room(max_len.min(MAX_READ_LEN)) / OCTWORD;
    let max_inline = room(max_len).saturating_sub(INLINE_HEADER_LEN);
    at_most("the number of pieces", config.max_sges, max_sges as u64)?;
    at_most("the inline size", config.max_inline, max_inline as u64)?;

    let gather_len = config.max_sges as usize * OCTWORD;
    let payload = gather_len.max(INLINE_HEADER_LEN + config.max_inline as usize);
    let least = if config.kind == QpKind::Reliable { UMR_LEN } else { 0 };
    Ok((size_of::<Control>() + least.max(headers + payload)).div_ceil(WQEBB) as u32)
}

/// The way to a datagram's destination, in the form that the device reads.
///
/// Posting copies it.
#[derive(Clone, Copy, Debug)]
pub struct Ah(pub(in crate::mlx5) AddressVector);

/// The producer's side of a send queue. The device sees what is added at the next doorbell.
pub struct SendRing {
    ring: NonNull<u8>,
    /// The ring's size in bytes, less one.
    mask: usize,
    /// WQEBBs written so far.
    head: u16,
    /// The fence that the next WQE owes to a UMR before it.
    owed_fence: u8,
    bind_fence: u8,
    /// What the first 8 bytes of all the QP's control segments have in common.
    control_template: u64,
    /// The first 8 bytes of the newest WQE's control segment, which the doorbell is written with.
    doorbell_value: [u8; 8],
    record: Record,
    /// Only BlueFlame needs the two halves of a register in turn. Linux's mlx5e keeps to one too.
    doorbell: DoorbellRegister,
}

// SAFETY: the pointers name DMA memory, which belongs to no thread.
unsafe impl Send for SendRing {}

impl SendRing {
    /// # Safety
    ///
    /// `geometry` must describe a new or reset QP of the device behind `registers`. Its memory
    /// must outlive the value, and have no other producer.
    pub(in crate::mlx5) unsafe fn new(geometry: SendGeometry, registers: Registers) -> Self {
        Self {
            ring: geometry.ring,
            mask: geometry.wqebbs as usize * WQEBB - 1,
            head: 0,
            owed_fence: 0,
            bind_fence: geometry.bind_fence,
            control_template: Control::halves(0, 0, geometry.qpn, 0, 0, 0)[0],
            doorbell_value: [0; 8],
            // SAFETY: a QP's record has both words, and the caller keeps it alive.
            record: unsafe { Record::new(geometry.record, record::SEND) },
            // SAFETY: the register lies in the QP's UAR page.
            doorbell: unsafe { registers.doorbell(geometry.doorbell) },
        }
    }

    /// Starts over, as the device does when the QP is reset.
    pub fn restart(&mut self) {
        self.head = 0;
        self.owed_fence = 0;
        self.record.publish(0);
    }

    /// Adds a request whose payload is in registered memory.
    ///
    /// # Safety
    ///
    /// The queue must have room for the request and its SGEs, and the request must suit the QP's
    /// kind. The device must be free to use the SGEs until it has completed or the QP is reset.
    #[inline(always)]
    pub unsafe fn write(
        &mut self,
        request: WorkRequest<'_>,
        sges: impl Iterator<Item = Sge>,
    ) -> SendIndex {
        // SAFETY: the caller vouches for the room.
        unsafe { self.write_with(request, |wqe| sges.for_each(|sge| wqe.data(sge))) }
    }

    /// Adds a request whose payload is copied now.
    ///
    /// # Safety
    ///
    /// The queue must have room for the request and its bytes, and the request must suit the QP's
    /// kind.
    #[inline(always)]
    pub unsafe fn write_inline(&mut self, request: WorkRequest<'_>, bytes: &[u8]) -> SendIndex {
        // SAFETY: the caller vouches for the room.
        unsafe {
            self.write_with(
                request,
                #[inline(always)]
                |wqe| wqe.inline(bytes),
            )
        }
    }

    /// Adds a request that binds an unbound key.
    ///
    /// # Safety
    ///
    /// The queue must be an RC QP's, and have room. The device must be free to use the memory
    /// until the key is dead.
    #[inline]
    pub unsafe fn bind(&mut self, binding: &Binding, signalled: bool) -> SendIndex {
        // SAFETY: the caller vouches for the room.
        let mut wqe = unsafe { self.begin() };
        wqe.bind(binding);
        self.owed_fence = control::SMALL_FENCE;
        self.finish(wqe, opcode::UMR, self.bind_fence, signalled, binding.key)
    }

    /// Adds a request that makes a bound key unbound.
    ///
    /// # Safety
    ///
    /// The queue must be an RC QP's, and have room.
    #[inline]
    pub unsafe fn invalidate(&mut self, key: u32, signalled: bool) -> SendIndex {
        // SAFETY: the caller vouches for the room.
        let mut wqe = unsafe { self.begin() };
        wqe.invalidate();
        let fence = std::mem::take(&mut self.owed_fence);
        self.finish(wqe, opcode::UMR, fence, signalled, key)
    }

    /// Adds a signalled request that gives a key the fields of `context` that are in `mask`.
    ///
    /// # Safety
    ///
    /// The queue must be of the type REG_UMR, and have room.
    pub(in crate::mlx5) unsafe fn change_key(&mut self, key: u32, mask: u64, context: &Mkc) {
        // SAFETY: the caller vouches for the room.
        let mut wqe = unsafe { self.begin() };
        wqe.change_key(mask, context);
        self.finish(wqe, opcode::UMR, control::SMALL_FENCE, true, key);
    }

    /// Adds a signalled frame, whose start is copied now, to a raw send queue.
    ///
    /// # Safety
    ///
    /// As for [`write`](Self::write).
    pub(in crate::mlx5) unsafe fn write_frame(&mut self, start: &[u8], rest: Option<Sge>) {
        // SAFETY: the caller vouches for the room.
        let mut wqe = unsafe { self.begin() };
        wqe.ethernet(start);
        rest.into_iter().for_each(|sge| wqe.data(sge));
        self.finish(wqe, opcode::SEND, 0, true, 0);
    }

    /// # Safety
    ///
    /// The queue must have room for the request and what `payload` adds.
    #[inline(always)]
    unsafe fn write_with(
        &mut self,
        request: WorkRequest<'_>,
        payload: impl FnOnce(&mut Wqe),
    ) -> SendIndex {
        // SAFETY: the caller vouches for the room.
        let mut wqe = unsafe { self.begin() };
        if let Some(destination) = request.destination {
            let mut vector = destination.ah.0;
            vector.set_qpn(destination.qpn);
            vector.qkey = destination.qkey.0.into();
            wqe.push(&vector);
        }
        let (opcode, immediate) = push_operands(&mut wqe, request.opcode);
        payload(&mut wqe);
        let SendFlags { signalled, solicited, fence } = request.flags;
        let fence = match (fence, std::mem::take(&mut self.owed_fence)) {
            (false, owed) => owed,
            (true, 0) => control::FENCE,
            (true, _) => control::SMALL_FENCE_AND_FENCE,
        };
        let solicited = if solicited { control::SOLICITED } else { 0 };
        self.finish(wqe, opcode, fence | solicited, signalled, immediate)
    }

    /// # Safety
    ///
    /// The queue must have room for all that is added to the WQE.
    #[inline(always)]
    unsafe fn begin(&self) -> Wqe {
        let start = (usize::from(self.head) * WQEBB) & self.mask;
        // SAFETY: `start` is the first free WQEBB, and the caller vouches for the room.
        unsafe { Wqe::new(self.ring, self.mask, start) }
    }

    /// Writes the WQE's control segment, and moves `head` past it. Returns the index of its first
    /// WQEBB, by which a CQE names it.
    #[inline(always)]
    fn finish(
        &mut self,
        wqe: Wqe,
        opcode: u8,
        flags: u8,
        signalled: bool,
        immediate: u32,
    ) -> SendIndex {
        let flags = flags | if signalled { control::SIGNALLED } else { 0 };
        let index = self.head;
        let octwords = wqe.octwords;
        let [first, second] =
            Control::halves(opcode, index, Qpn::new(0), octwords as u8, flags, immediate);
        let first = first | self.control_template;
        wqe.finish([first, second]);
        self.doorbell_value = first.to_ne_bytes();
        self.head = index.wrapping_add(octwords.div_ceil(OCTWORDS_PER_WQEBB) as u16);
        SendIndex(index)
    }

    /// Hands the device all that was written: first in the doorbell record, then by the register.
    #[inline(always)]
    pub fn ring_doorbell(&mut self) {
        // The adapter may fetch a WQE as soon as the record names it, before any doorbell.
        barrier::dma_write();
        self.record.publish(self.head.into());
        self.doorbell.ring(self.doorbell_value);
    }
}

/// Adds the segments that an operation has before its payload. Returns its opcode, and the word
/// that goes into the control segment.
#[inline(always)]
fn push_operands(wqe: &mut Wqe, operation: SendOpcode) -> (u8, u32) {
    let segment = |provider::RemoteAddress { address, key }| RemoteAddress {
        address: address.into(),
        key: key.into(),
        reserved: [0; 4],
    };
    match operation {
        SendOpcode::Send => (opcode::SEND, 0),
        SendOpcode::SendImmediate { immediate } => (opcode::SEND_IMMEDIATE, immediate),
        SendOpcode::SendInvalidate { key } => (opcode::SEND_INVALIDATE, key),
        SendOpcode::Write { remote } => {
            wqe.push(&segment(remote));
            (opcode::WRITE, 0)
        }
        SendOpcode::WriteImmediate { remote, immediate } => {
            wqe.push(&segment(remote));
            (opcode::WRITE_IMMEDIATE, immediate)
        }
        SendOpcode::Read { remote } => {
            wqe.push(&segment(remote));
            (opcode::READ, 0)
        }
        SendOpcode::CompareSwap { remote, compare, swap } => {
            wqe.push(&segment(remote));
            wqe.push(&Atomic { swap_or_add: swap.into(), compare: compare.into() });
            (opcode::COMPARE_SWAP, 0)
        }
        SendOpcode::FetchAdd { remote, add } => {
            wqe.push(&segment(remote));
            wqe.push(&Atomic { swap_or_add: add.into(), compare: 0.into() });
            (opcode::FETCH_ADD, 0)
        }
    }
}
