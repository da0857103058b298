//! An XRC target. Each request names a shared receive queue, which lends it a PD and a CQ.

use ferrib_wire::packet::XrcEth;

use super::responder::INVALID;
use super::{Kind, Qp, Receives};
use crate::engine::Context;
use crate::engine::ingress::Incoming;
use crate::engine::receive_queue::SrqContext;

impl Qp {
    #[inline(never)]
    pub(in crate::engine) fn take_xrc_request(&mut self, cx: &mut Context, mut packet: Incoming) {
        let Some(number) = packet.body.take::<XrcEth>().map(|header| header.srq()) else { return };
        let named = cx.shared.srqs.get(number).and_then(|srq| match srq.context {
            SrqContext::Xrc { context, name } if context.xrcd() == self.context.xrcd() => {
                Some((context, name))
            }
            _ => None,
        });
        let is_next = packet.bth.psn() == self.responder.expected;
        let changes_queue = self.responder.receive.is_some() && !self.is_served_by(number);
        match named {
            Some((context, name)) if is_next && !changes_queue => {
                self.receives = Receives::Shared(number);
                self.settings.receive_cq = context.cqn();
                self.settings.user_index_or_srq = name;
                self.settings.pd = context.pd();
                self.take_request(cx, packet);
            }
            _ if is_next => self.reject(cx, INVALID.into()),
            // It is answered, but not carried out. The next request brings its own PD.
            Some((context, _)) => {
                self.settings.pd = context.pd();
                self.take_request(cx, packet);
            }
            None => {}
        }
    }

    /// Ends the connection if a message is on its way into this queue, which is being destroyed.
    pub(in crate::engine) fn lose_xrc_srq(&mut self, cx: &mut Context, number: u32) {
        if self.kind == Kind::Xrc
            && self.is_served_by(number)
            && self.responder.receive.take().is_some()
        {
            self.begin_failing(cx);
        }
    }

    fn is_served_by(&self, srq: u32) -> bool {
        matches!(self.receives, Receives::Shared(number) if number == srq)
    }
}
