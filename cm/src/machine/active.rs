//! The side that connects.

use std::time::Instant;

use ferrib_wire::Psn;
use ferrib_wire::cm::RejectReason;
use ferrib_wire::internal::cm::{CommId, ReadyToUse, Reject, Reply, Subject};
use ferrib_wire::mad::sa::PathRecord;

use super::{End, Event, Link, Machine, Offer, Origin, Patience, Remote, State, Terms};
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
        let state = State::Requesting { request: Box::new(request), offer, stale_rejects: 0 };
        let link = self.outgoing(state, address, &offer.options);
        let ack_timeout = request.primary().ack_timeout();
        self.table.insert(id, Link { qpn: offer.qpn, ack_timeout, ..link });
        self.send_until_answered(now, id, request);
    }

    /// Tells the peer that the QP is ready, after [`Event::Replied`].
    pub fn confirm(&mut self, id: CommId) {
        if let Some(Link { state: State::Replied, remote, .. }) = self.table.get(id) {
            let ready = ReadyToUse::new().with_local_id(id).with_remote_id(remote.id);
            self.table.enter(id, State::Established);
            self.send(id, ready);
        }
    }

    pub(super) fn outgoing(&mut self, state: State, address: A, options: &Options) -> Link<A> {
        let interval = options.response_timeout.duration();
        Link {
            state,
            address,
            transaction_id: self.random.u64(..),
            qpn: Default::default(),
            remote: Remote::default(),
            patience: Patience { interval, retries: options.retries },
            ack_timeout: Default::default(),
            resend: None,
            half_open: false,
        }
    }

    pub(super) fn random_psn(&mut self) -> Psn {
        Psn::new(self.random.u32(..))
    }

    pub(super) fn on_reply(&mut self, now: Instant, origin: Origin<A>, reply: &Reply) {
        let (id, remote_id) = (reply.remote_id(), reply.local_id());
        let link = self.table.get(id);
        match link.map(|link| (&link.state, link.remote.id == remote_id)) {
            Some((State::Requesting { request, offer, .. }, _)) => {
                let terms = Terms::active(offer, request, reply);
                self.take_reply(now, origin, reply, terms);
            }
            // Our RTU was lost.
            Some((State::Established, true)) => {
                self.answer(origin, ReadyToUse::new().with_local_id(id).with_remote_id(remote_id));
            }
            Some((State::Replied | State::Disconnecting, true)) => {}
            // The peer holds a QP for an attempt that is over.
            _ => self.answer(origin, refusal(reply, RejectReason::INVALID_COMM_ID)),
        }
    }

    fn take_reply(&mut self, now: Instant, origin: Origin<A>, reply: &Reply, terms: Terms) {
        let id = reply.remote_id();
        let remote = Remote { id: reply.local_id(), guid: reply.ca_guid(), qpn: reply.qpn() };
        if let Some(old) = self.table.with_remote_qp(remote.guid, remote.qpn) {
            self.answer(origin, refusal(reply, RejectReason::STALE_CONNECTION));
            self.abandon(now, old, End::Stale);
            return self.forget(id, End::Stale);
        }
        self.table.bind(id, remote);
        self.table.enter(id, State::Replied);
        if let Some(link) = self.table.get_mut(id) {
            link.ack_timeout = terms.ack_timeout;
        }
        self.report(id, Event::Replied(*reply, terms));
    }
}

fn refusal(reply: &Reply, reason: RejectReason) -> Reject {
    let reject = Reject::new().with_local_id(reply.remote_id()).with_remote_id(reply.local_id());
    reject.with_subject(Subject::REPLY).with_reason(reason)
}
