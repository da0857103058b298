//! The side that connects.

use std::time::Instant;

use ferrib_wire::Psn;
use ferrib_wire::cm::RejectReason;
use ferrib_wire::internal::cm::{CommId, ReadyToUse, Receipt, Reject, Reply, Subject};
use ferrib_wire::mad::sa::PathRecord;

use super::{
    Conn, End, Event, Machine, Offer, Origin, QpParams, Remote, RetryPolicy, SERVICE_TIMEOUT, State,
};
use crate::Options;

impl<A: Clone> Machine<A> {
    /// Asks for the service that `path` names. `id` comes from [`Self::allocate`].
    pub fn connect(
        &mut self,
        now: Instant,
        id: CommId,
        (address, path): (A, &PathRecord),
        offer: Offer,
        private_data: [u8; 92],
    ) {
        let mut request = offer.request(self.adapter, path);
        request.set_local_id(id).set_starting_psn(self.random_psn()).set_private_data(private_data);
        let state = State::ReqSent { request: Box::new(request), offer, stale_rejects: 0 };
        let conn = self.outgoing(state, address, &offer.options);
        let ack_timeout = request.primary().ack_timeout();
        self.table.insert(id, Conn { qpn: offer.qpn, ack_timeout, ..conn });
        self.send_until_answered(now, id, request);
    }

    /// Tells the peer that the QP is ready, after [`Event::Replied`].
    pub fn confirm(&mut self, id: CommId) {
        if let Some(Conn { state: State::RepReceived, remote, .. }) = self.table.get(id) {
            let ready = ReadyToUse::new().with_local_id(id).with_remote_id(remote.id);
            self.table.enter(id, State::Established);
            self.send(id, ready);
        }
    }

    pub(super) fn outgoing(&mut self, state: State, address: A, options: &Options) -> Conn<A> {
        let interval = options.response_timeout.duration();
        Conn {
            state,
            address,
            transaction_id: self.random.u64(..),
            qpn: Default::default(),
            remote: Remote::default(),
            retry_policy: RetryPolicy { interval, retries: options.retries },
            ack_timeout: Default::default(),
            resend: None,
            half_open: false,
        }
    }

    pub(super) fn random_psn(&mut self) -> Psn {
        Psn::new(self.random.u32(..))
    }

    pub(super) fn on_rep(&mut self, now: Instant, origin: Origin<A>, reply: &Reply) {
        let id = reply.remote_id();
        let remote_id = reply.local_id();
        let conn = self.table.get(id);
        match conn.map(|conn| (&conn.state, conn.remote.id == remote_id)) {
            Some((State::ReqSent { request, offer, .. }, _)) => {
                let qp_params = QpParams::active(offer, request, reply);
                self.take_reply(now, origin, reply, qp_params);
            }
            // Our RTU was lost.
            Some((State::Established, true)) => {
                self.answer(origin, ReadyToUse::new().with_local_id(id).with_remote_id(remote_id));
            }
            // The application has yet to make its QP ready.
            Some((State::RepReceived, true)) => {
                let mut receipt = Receipt::new().with_service_timeout(SERVICE_TIMEOUT);
                receipt.set_local_id(id).set_remote_id(remote_id);
                self.answer(origin, receipt.with_subject(Subject::REPLY));
            }
            Some((State::DreqSent, true)) => {}
            // The peer holds a QP for an attempt that is over.
            _ => self.answer(origin, refusal(reply, RejectReason::INVALID_COMM_ID)),
        }
    }

    fn take_reply(&mut self, now: Instant, origin: Origin<A>, reply: &Reply, qp_params: QpParams) {
        let id = reply.remote_id();
        let remote = Remote { id: reply.local_id(), guid: reply.ca_guid(), qpn: reply.qpn() };
        if let Some(old) = self.table.with_remote_qp(remote.guid, remote.qpn) {
            self.answer(origin, refusal(reply, RejectReason::STALE_CONNECTION));
            self.abandon(now, old, End::Stale);
            return self.forget(id, End::Stale);
        }
        self.table.bind(id, remote);
        self.table.enter(id, State::RepReceived);
        if let Some(conn) = self.table.get_mut(id) {
            conn.ack_timeout = qp_params.ack_timeout;
        }
        self.report(id, Event::Replied(*reply, qp_params));
    }
}

fn refusal(reply: &Reply, reason: RejectReason) -> Reject {
    let reject = Reject::new().with_local_id(reply.remote_id()).with_remote_id(reply.local_id());
    reject.with_subject(Subject::REPLY).with_reason(reason)
}
