//! Fetches send WQEs, checks them, and gives each its packet numbers.

use ferrib_hca::mlx5::layout::segments::{
    AddressVector, Atomic, Control, OCTWORD, OCTWORDS_PER_WQEBB, RemoteAddress, WQEBB, XrcSegment,
    control, opcode, syndrome,
};
use ferrib_wire::Qpn;
use zerocopy::FromBytes;

use super::{Kind, Qp, State};
use crate::engine::Context;
use crate::engine::ring::{DoorbellRecord, Ring};
use crate::engine::sg_list::{Failure, Scope, SgList};
use crate::monitor::WqeRecord;

const fn octwords_of<T>() -> u32 {
    (size_of::<T>() / OCTWORD) as u32
}

#[derive(Debug)]
pub(in crate::engine) struct SendQueue {
    pub(in crate::engine) ring: Ring,
    pub(in crate::engine) record: DoorbellRecord,
    pub(in crate::engine) wqebbs: u32,
    /// The WQEBB counter of the next WQE.
    pub(in crate::engine) fetched: u16,
    /// The record's count when it was last read.
    pub(in crate::engine) posted: u16,
    /// The doorbell register that the queue has been rung through.
    pub(in crate::engine) register: Option<u64>,
}

impl SendQueue {
    pub(in crate::engine) fn new(ring: Ring, record: DoorbellRecord, wqebbs: u32) -> Self {
        Self { ring, record, wqebbs, fetched: 0, posted: 0, register: None }
    }

    pub(in crate::engine) fn reset(&mut self) {
        self.fetched = 0;
        self.posted = 0;
    }

    #[inline(always)]
    pub(in crate::engine) fn waiting(&self) -> u16 {
        self.posted.wrapping_sub(self.fetched)
    }

    /// The next WQE's control segment.
    #[inline(always)]
    pub(in crate::engine) fn peek(&mut self, cx: &Context) -> Option<Control> {
        let at = u32::from(self.fetched) * WQEBB as u32;
        (self.waiting() > 0).then(|| self.ring.read(cx.iommu, at).unwrap_or_default())
    }

    /// Steps over the WQE that `control` starts. Returns whether all of it had been posted.
    #[inline(always)]
    pub(in crate::engine) fn skip(&mut self, control: &Control) -> bool {
        let wqebbs = control.units().div_ceil(OCTWORDS_PER_WQEBB) as u16;
        let whole = (1..=self.waiting()).contains(&wqebbs);
        self.fetched = self.fetched.wrapping_add(if whole { wqebbs } else { 1 });
        whole
    }

    /// Gives the monitor the WQEs that a record with the count `posted` adds.
    #[cold]
    fn log_wqes(&mut self, cx: &Context, posted: u16, service_type: u8) {
        let mut index = self.posted;
        while posted.wrapping_sub(index) as i16 > 0 {
            let at = u32::from(index) * WQEBB as u32;
            let control: Control = self.ring.read(cx.iommu, at).unwrap_or_default();
            let mut bytes = vec![0; control.units() * OCTWORD];
            self.ring.copy(cx.iommu, at, bytes.as_mut_slice().into());
            index = index.wrapping_add(bytes.len().div_ceil(WQEBB).max(1) as u16);
            cx.verdicts.monitor().record_wqe(WqeRecord { service_type, bytes });
        }
    }
}

/// A WQE between its fetch and its completion. As in hardware, its segments stay in the ring.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct SendWqe {
    /// Its first packet, on the requester's count.
    pub(super) start: u32,
    /// The packet after its last. Work that sends nothing ends where it starts.
    pub(super) end: u32,
    pub(super) len: u32,
    pub(super) immediate: u32,
    pub(super) list: SgList,
    pub(super) index: u16,
    pub(super) opcode: u8,
    pub(super) flags: u8,
    /// Reported once all earlier work is complete.
    pub(super) failure: Option<Failure>,
}

impl SendWqe {
    /// Whether only its own response, and no ACK, can complete it.
    #[inline(always)]
    pub(super) fn is_read_or_atomic(&self) -> bool {
        is_read_or_atomic(self.opcode)
    }

    /// The position in the ring of an octword of the WQE.
    #[inline(always)]
    pub(super) fn position(&self, octword: u32) -> u32 {
        u32::from(self.index) * WQEBB as u32 + octword * OCTWORD as u32
    }
}

#[inline(always)]
fn is_read_or_atomic(code: u8) -> bool {
    matches!(code, opcode::READ | opcode::COMPARE_SWAP | opcode::FETCH_ADD)
}

/// How many octwords precede the data, if a QP of this kind can send such a WQE.
#[inline(always)]
fn header_octwords(kind: Kind, code: u8) -> Option<u32> {
    use opcode::*;
    let (kind, names_srq) = match kind {
        Kind::Xrc => (Kind::Rc, octwords_of::<XrcSegment>()),
        _ => (kind, 0),
    };
    let between = match (kind, code) {
        (Kind::Rc | Kind::Uc, SEND | SEND_IMMEDIATE) | (Kind::Rc, SEND_INVALIDATE) => 0,
        (Kind::Rc | Kind::Uc, WRITE | WRITE_IMMEDIATE) | (Kind::Rc, READ) => {
            octwords_of::<RemoteAddress>()
        }
        (Kind::Rc, COMPARE_SWAP | FETCH_ADD) => {
            octwords_of::<RemoteAddress>() + octwords_of::<Atomic>()
        }
        (Kind::Ud | Kind::Smi | Kind::Gsi, SEND | SEND_IMMEDIATE) => octwords_of::<AddressVector>(),
        _ => return None,
    };
    Some(octwords_of::<Control>() + names_srq + between)
}

impl Qp {
    /// Reads the doorbell record, and says whether it counts new WQEs.
    #[inline(always)]
    pub(in crate::engine) fn read_send_record(&mut self, cx: &mut Context) -> bool {
        let Some(queue) = &mut self.sends else { return false };
        let Some(posted) = queue.record.load(cx.iommu).map(|word| word as u16) else {
            return false;
        };
        if posted == queue.posted || self.state == State::Reset {
            return false;
        }
        let oldest = self.requester.in_flight.front().map_or(queue.fetched, |work| work.index);
        if u32::from(posted.wrapping_sub(oldest)) > queue.wqebbs {
            self.overflow(cx, posted, oldest);
            return false;
        }
        if cx.shared.logs_wqes {
            queue.log_wqes(cx, posted, self.context.st());
        }
        queue.posted = posted;
        true
    }

    #[cold]
    fn overflow(&mut self, cx: &mut Context, posted: u16, oldest: u16) {
        if self.state != State::Error {
            self.verdicts(cx).refused(format!(
                "QP {:#x}: the send record says block {posted} while block {oldest} is not \
                 complete, which is more than the queue holds",
                self.number
            ));
            self.begin_failing(cx);
        }
    }

    /// The next WQE, unless there is none or it must wait for earlier ones.
    #[inline(always)]
    pub(super) fn fetch(&mut self, cx: &mut Context) -> Option<SendWqe> {
        let queue = self.sends.as_mut()?;
        let control = queue.peek(cx)?;
        let requester = &mut self.requester;
        let blocked = match control.flags & control::FENCE_MASK {
            0 | control::SMALL_FENCE => false,
            control::STRONG_ORDERING => {
                requester.skips_ack_requests = false;
                !requester.in_flight.is_empty()
            }
            _ => requester.reads > 0,
        };
        let too_many =
            is_read_or_atomic(control.opcode()) && requester.reads >= requester.max_reads;
        if blocked || too_many || requester.is_full() {
            return None;
        }
        let mut work = SendWqe {
            start: requester.assigned,
            end: requester.assigned,
            len: 0,
            immediate: control.immediate.get(),
            list: SgList::default(),
            index: queue.fetched,
            opcode: control.opcode(),
            flags: control.flags,
            failure: None,
        };
        let whole = queue.skip(&control);
        work.failure =
            if whole && control.index() == work.index && control.qpn().get() == self.number {
                self.decode(cx, &mut work, control.units() as u32).err()
            } else {
                Some(self.misplaced(cx, control, work.index))
            };
        self.requester.admit(work);
        Some(work)
    }

    #[inline(always)]
    fn decode(
        &mut self,
        cx: &mut Context,
        work: &mut SendWqe,
        octwords: u32,
    ) -> Result<(), Failure> {
        let Some(header) = header_octwords(self.kind, work.opcode) else {
            return self.execute_locally(cx, *work, octwords);
        };
        if self.requester.needs_fence {
            self.check_fence(cx, work.flags);
        }
        let octwords = octwords.checked_sub(header).ok_or(syndrome::LOCAL_OPERATION)?;
        work.list = SgList { at: work.position(header), octwords };
        let queue = self.sends.as_mut().ok_or(syndrome::LOCAL_OPERATION)?;
        let len = work.list.measure(&mut queue.ring, cx.iommu)?;
        let atomic = matches!(work.opcode, opcode::COMPARE_SWAP | opcode::FETCH_ADD);
        if len > self.settings.max_message || (atomic && len != 8) {
            return Err(syndrome::LOCAL_LENGTH);
        }
        work.len = len as u32;
        work.end = work.start.wrapping_add(self.packets(work.len));
        Ok(())
    }

    #[inline(never)]
    fn execute_locally(
        &mut self,
        cx: &mut Context,
        work: SendWqe,
        octwords: u32,
    ) -> Result<(), Failure> {
        // Such work completes only once all before it is acknowledged, and asks for no ACK itself.
        self.requester.skips_ack_requests = false;
        match (self.kind, work.opcode) {
            (_, opcode::NOP) => Ok(()),
            (Kind::Rc | Kind::Uc | Kind::Xrc | Kind::Umr, opcode::UMR) => {
                self.change_key(cx, &work, octwords)
            }
            _ => Err(syndrome::LOCAL_OPERATION),
        }
    }

    #[inline(never)]
    fn check_fence(&mut self, cx: &Context, flags: u8) {
        self.requester.needs_fence = false;
        if flags & control::FENCE_MASK == 0 && cx.shared.needs_umr_fence {
            let number = self.number;
            self.verdicts(cx).unproven(format!("QP {number:#x}: the WQE after a UMR has no fence"));
        }
    }

    #[cold]
    fn misplaced(&self, cx: &Context, control: Control, index: u16) -> Failure {
        self.verdicts(cx).refused(format!(
            "QP {}: block {index} holds a WQE for block {} of QP {}, of {} units, \
             or the record counts only part of it",
            Qpn::new(self.number),
            control.index(),
            control.qpn(),
            control.units()
        ));
        syndrome::LOCAL_OPERATION
    }

    /// The segment that starts at this octword of a WQE.
    #[inline(always)]
    pub(super) fn segment<T: FromBytes>(
        &mut self,
        cx: &Context,
        work: &SendWqe,
        octword: u32,
    ) -> Result<T, Failure> {
        let queue = self.sends.as_mut();
        queue
            .and_then(|queue| queue.ring.read(cx.iommu, work.position(octword)))
            .ok_or(syndrome::LOCAL_OPERATION)
    }

    /// The memory that this QP's send WQEs can name.
    #[inline(always)]
    pub(super) fn send_scope<'a>(&'a mut self, cx: &'a mut Context) -> Result<Scope<'a>, Failure> {
        let ring = &mut self.sends.as_mut().ok_or(syndrome::LOCAL_OPERATION)?.ring;
        Ok(Scope { ring, keys: &mut cx.shared.keys, iommu: cx.iommu, pd: self.settings.pd })
    }
}
