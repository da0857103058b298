//! Sends the usual WQE in one pass: an RC SEND or WRITE of one segment that makes one packet.
//!
//! It reports no errors. At the first thing that is unusual or wrong it has changed nothing, and
//! leaves the WQE to `send_queue` and `requester`.

use ferrib_hca::mlx5::layout::segments::{
    Control, OCTWORD, OCTWORDS_PER_WQEBB, RemoteAddress, WQEBB, control, opcode,
};
use ferrib_wire::Psn;
use ferrib_wire::packet::{Operation, Reth};

use super::send_queue::SendWqe;
use super::{Kind, Qp, State};
use crate::engine::Context;
use crate::engine::sg_list::{SgList, single_segment};
use crate::fabric::Link;

#[cfg(test)]
thread_local! {
    pub(in crate::engine) static FAST_SENDS: std::cell::Cell<u32> = const { std::cell::Cell::new(0) };
}

impl Qp {
    /// Whether new RC work may start, with none before it left to send.
    #[inline(always)]
    pub(super) fn is_caught_up(&self) -> bool {
        let requester = &self.requester;
        (self.kind, self.state) == (Kind::Rc, State::ReadyToSend)
            && requester.rnr_wait.is_none()
            && requester.cursor == requester.in_flight.len()
    }

    /// Sends the WQE that has just been rung, if it is the usual sort. Says whether that was all.
    #[inline(always)]
    pub(in crate::engine) fn send_at_once(&mut self, cx: &mut Context, link: &mut Link) -> bool {
        self.is_caught_up()
            && self.send_fast(cx, link).is_some()
            && self.sends.as_ref().is_some_and(|queue| queue.waiting() == 0)
    }

    /// Sends the next WQE of a QP that [is caught up](Self::is_caught_up), if it is the usual sort.
    #[inline(always)]
    pub(super) fn send_fast(&mut self, cx: &mut Context, link: &mut Link) -> Option<()> {
        let queue = self.sends.as_mut()?;
        let requester = &mut self.requester;
        let index = queue.fetched;
        let next = requester.next;
        if queue.waiting() == 0 || requester.is_full() || !requester.has_window() {
            return None;
        }
        let at = u32::from(index) * WQEBB as u32;
        let mut wqe = queue.ring.view(cx.iommu, at)?;
        let control: Control = wqe.take()?;
        let wqebbs = control.units().div_ceil(OCTWORDS_PER_WQEBB) as u16;
        let fence = control.flags & control::FENCE_MASK;
        let may_go = fence == control::SMALL_FENCE || (fence == 0 && !requester.needs_fence);
        let is_ours = control.index() == index && control.qpn().get() == self.number;
        if !may_go || !is_ours || wqebbs > queue.waiting() {
            return None;
        }

        let mut wqe = wqe.exactly(control.units().checked_sub(1)? * OCTWORD)?;
        let (operation, remote) = match control.opcode() {
            opcode::SEND => (Operation::SendOnly, None),
            opcode::WRITE => (Operation::WriteOnly, Some(wqe.take::<RemoteAddress>()?)),
            _ => return None,
        };
        let octwords = (wqe.len() / OCTWORD) as u32;
        let payload = single_segment(wqe, &mut cx.shared.keys, cx.iommu, self.settings.pd)?;
        let len = payload.len() as u32;
        if len > self.mtu() || u64::from(len) > self.settings.max_message {
            return None;
        }

        let solicited = remote.is_none() && control.flags & control::SOLICITED != 0;
        let bth = self
            .bth(cx.port, operation, Psn::new(next))
            .with_solicited(solicited)
            .with_ack_request(self.requester.wants_ack(control.flags, true));
        let body_len = remote.map_or(0, |_| Reth::LEN) + payload.len();
        let mut packet = self.settings.path.begin(link, cx.port, bth, body_len)?;
        if let Some(remote) = remote {
            packet.put(super::requester::reth(remote, 0, len));
        }
        packet.payload().copy_payload(payload, &mut cx.shared.keys.outbound);
        packet.send_copied(&mut cx.shared.keys.outbound);

        let work = SendWqe {
            start: next,
            end: next.wrapping_add(1),
            len,
            immediate: 0,
            list: SgList {
                at: at + (control.units() as u32 - octwords) * OCTWORD as u32,
                octwords,
            },
            index,
            opcode: control.opcode(),
            flags: control.flags,
            failure: None,
        };
        self.sends.as_mut()?.fetched = index.wrapping_add(wqebbs);
        self.requester.needs_fence = false;
        self.requester.admit(work);
        self.note_sent(cx, &work);
        #[cfg(test)]
        FAST_SENDS.set(FAST_SENDS.get() + 1);
        Some(())
    }
}
