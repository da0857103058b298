//! Sends the usual WQE in one pass: an RC SEND or WRITE of one segment that makes one packet.
//!
//! It judges nothing. At the first thing that is unusual or wrong it has changed nothing, and
//! leaves the WQE to `send_queue` and `requester`.

use ferrib_hca::mlx5::layout::segments::{
    Control, OCTWORD, OCTWORDS_PER_WQEBB, RemoteAddress, WQEBB, control, opcode,
};
use ferrib_wire::Psn;
use ferrib_wire::packet::{Operation, Reth};

use super::send_queue::Work;
use super::{Kind, Qp, State};
use crate::engine::Context;
use crate::engine::list::{List, lone_segment};
use crate::fabric::Link;

#[cfg(test)]
thread_local! {
    pub(in crate::engine) static PREDICTIONS: std::cell::Cell<u32> = const { std::cell::Cell::new(0) };
}

impl Qp {
    /// Whether new RC work may start, with none before it left to send.
    #[inline(always)]
    pub(super) fn is_caught_up(&self) -> bool {
        let requester = &self.requester;
        (self.kind, self.state) == (Kind::Rc, State::ReadyToSend)
            && requester.pause.is_none()
            && requester.cursor == requester.flight.len()
    }

    /// Sends the next WQE of a QP that [is caught up](Self::is_caught_up), if it is the usual sort.
    #[inline(always)]
    pub(super) fn send_predicted(&mut self, cx: &mut Context, link: &mut Link) -> Option<()> {
        let (queue, requester) = (self.sends.as_mut()?, &mut self.requester);
        let (index, next) = (queue.fetched, requester.next);
        if queue.waiting() == 0 || requester.is_full() || !requester.has_window() {
            return None;
        }
        let at = u32::from(index) * WQEBB as u32;
        let mut wqe = queue.ring.view(cx.iommu, at)?;
        let control: Control = wqe.take()?;
        let blocks = control.units().div_ceil(OCTWORDS_PER_WQEBB) as u16;
        let fence = control.flags & control::FENCE_MASK;
        let may_go = fence == control::SMALL_FENCE || (fence == 0 && !requester.needs_fence);
        let is_ours = control.index() == index && control.qpn().get() == self.number;
        if !may_go || !is_ours || blocks > queue.waiting() {
            return None;
        }

        let mut wqe = wqe.exactly(control.units().checked_sub(1)? * OCTWORD)?;
        let (operation, remote) = match control.opcode() {
            opcode::SEND => (Operation::SendOnly, None),
            opcode::WRITE => (Operation::WriteOnly, Some(wqe.take::<RemoteAddress>()?)),
            _ => return None,
        };
        let units = (wqe.len() / OCTWORD) as u32;
        let payload = lone_segment(wqe, &mut cx.shared.keys, cx.iommu, self.settings.pd)?;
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
        packet.payload().copy_outbound(payload, &mut cx.shared.keys.1);
        packet.send();

        let work = Work {
            start: next,
            end: next.wrapping_add(1),
            len,
            immediate: 0,
            list: List { at: at + (control.units() as u32 - units) * OCTWORD as u32, units },
            index,
            opcode: control.opcode(),
            flags: control.flags,
            failure: None,
        };
        self.sends.as_mut()?.fetched = index.wrapping_add(blocks);
        self.requester.needs_fence = false;
        self.requester.admit(work);
        self.note_sent(cx, &work);
        #[cfg(test)]
        PREDICTIONS.set(PREDICTIONS.get() + 1);
        Some(())
    }
}
