//! Every way for a connection to end: rejects, timeouts, disconnects, and the timewait after them.

use std::time::Instant;

use ferrib_wire::Guid;
use ferrib_wire::cm::RejectReason;
use ferrib_wire::internal::cm::{
    CommId, DisconnectReply, DisconnectRequest, Reject, Subject, padded,
};

use super::{Conn, End, Event, Machine, Origin, State};
use crate::options::reasonable;

/// How many "stale connection" rejects a REQ outlasts. With each, the peer disconnects what it
/// remembers of our QP number from an earlier run, so the next resend succeeds.
const STALE_REJECTS: u8 = 2;
/// Requests that came to nothing are remembered, to repeat their REJ or DREQ. Past this many, the
/// oldest is forgotten, so that they cannot fill the table.
const MAX_FAILED: usize = 4096;

impl<A: Clone> Machine<A> {
    /// Ends a connection in whatever state it is, and tells the peer.
    pub fn close(&mut self, now: Instant, id: CommId) {
        self.abandon(now, id, End::Local);
    }

    pub(super) fn abandon(&mut self, now: Instant, id: CommId, end: End) {
        let Some(conn) = self.table.get(id) else { return };
        let reject = Reject::new().with_local_id(id).with_remote_id(conn.remote.id);
        match conn.state {
            State::ReqSent { .. } => {
                // Knowing no ID of the peer's, we name the request by our GUID and ID.
                let info = padded(&self.adapter.guid.0.to_be_bytes()).unwrap_or([0; 72]);
                let reject = reject.with_subject(Subject::OTHER).with_reason(RejectReason::TIMEOUT);
                self.send(id, reject.with_info(info).with_info_length(8));
                self.forget(id, end);
            }
            State::SidrReqSent => self.forget(id, end),
            State::ReqReceived(_) => {
                let reason = match end {
                    End::Local => RejectReason::CONSUMER,
                    _ => RejectReason::NO_RESOURCES,
                };
                self.refuse(now, id, reject.with_reason(reason), end);
            }
            State::RepReceived => {
                self.refuse_reply(now, id, reject.with_reason(RejectReason::CONSUMER), end);
            }
            // A peer that has our REP thinks itself connected. Unlike a REJ, a DREQ is resent.
            State::RepSent(_) | State::Established => self.disconnect(now, id, end),
            State::DreqSent | State::TimeWait(_) => {}
        }
    }

    pub(super) fn refuse_reply(&mut self, now: Instant, id: CommId, mut reject: Reject, end: End) {
        let Some(conn) = self.table.get(id) else { return };
        reject.set_local_id(id).set_remote_id(conn.remote.id).set_subject(Subject::REPLY);
        self.send(id, reject);
        self.report(id, Event::Ended(end));
        self.time_wait(now, id, None);
    }

    fn disconnect(&mut self, now: Instant, id: CommId, end: End) {
        let Some(conn) = self.table.get_mut(id) else { return };
        conn.transaction_id = self.random.u64(..);
        let mut request = DisconnectRequest::new().with_local_id(id);
        request.set_remote_id(conn.remote.id).set_remote_qpn(conn.remote.qpn);
        self.report(id, Event::Ended(end));
        self.table.enter(id, State::DreqSent);
        self.send_until_answered(now, id, request);
        self.release_oldest_failed();
    }

    pub(super) fn time_out(&mut self, now: Instant, id: CommId) {
        let Some(conn) = self.table.get(id) else { return };
        match (&conn.state, &conn.resend) {
            (State::TimeWait(_), _) => self.release(id),
            (State::DreqSent, _) => self.time_wait(now, id, None),
            (_, Some(resend)) => {
                let message = resend.message.name();
                let waited = now - resend.since;
                self.abandon(now, id, End::Unanswered { message, sent: resend.sent, waited });
            }
            (_, None) => self.abandon(now, id, End::Undecided),
        }
    }

    pub(super) fn on_rej(&mut self, now: Instant, reject: &Reject) {
        let Some(id) = self.rejected(reject) else { return };
        let Some(conn) = self.table.get_mut(id) else { return };
        let end = End::Rejected(Box::new(*reject));
        let will_resend = conn.resend.as_ref().is_some_and(|resend| resend.left.retries > 0);
        let stale = reject.reason() == RejectReason::STALE_CONNECTION;
        match &mut conn.state {
            State::ReqSent { stale_rejects: count @ ..STALE_REJECTS, .. }
                if stale && will_resend =>
            {
                *count += 1;
            }
            State::ReqSent { .. } => self.forget(id, end),
            State::ReqReceived(_) | State::RepReceived | State::RepSent(_) | State::Established => {
                self.report(id, Event::Ended(end));
                self.time_wait(now, id, None);
            }
            State::DreqSent => self.time_wait(now, id, None),
            State::TimeWait(_) | State::SidrReqSent => {}
        }
    }

    /// The connection that a REJ is about.
    fn rejected(&self, reject: &Reject) -> Option<CommId> {
        let id = reject.remote_id();
        match self.table.get(id) {
            Some(Conn { state: State::ReqSent { .. }, .. }) => Some(id),
            Some(conn) if conn.remote.id == reject.local_id() => Some(id),
            _ if reject.reason() == RejectReason::TIMEOUT => {
                let guid = Guid(u64::from_be_bytes(*reject.info().first_chunk()?));
                self.table.with_remote_id(guid, reject.local_id())
            }
            _ => None,
        }
    }

    pub(super) fn on_dreq(&mut self, now: Instant, origin: Origin<A>, request: &DisconnectRequest) {
        let id = request.remote_id();
        let remote_id = request.local_id();
        let early = self.table.get(id).filter(|it| matches!(it.state, State::ReqSent { .. }));
        match self.table.pair(id, remote_id).or(early) {
            Some(conn) if conn.qpn != request.remote_qpn() => return,
            // It overtook the REP, which must not connect us to a QP that is gone.
            Some(Conn { state: State::ReqSent { .. }, .. }) => self.forget(id, End::Disconnected),
            Some(Conn {
                state: State::RepReceived | State::RepSent(_) | State::Established,
                ..
            }) => {
                self.report(id, Event::Ended(End::Disconnected));
                self.time_wait(now, id, None);
            }
            // The two requests crossed.
            Some(Conn { state: State::DreqSent, .. }) => self.time_wait(now, id, None),
            // Our DREP was lost, or the connection is one of an earlier run.
            _ => {}
        }
        self.answer(origin, DisconnectReply::new().with_local_id(id).with_remote_id(remote_id));
    }

    pub(super) fn on_drep(&mut self, now: Instant, reply: &DisconnectReply) {
        let conn = self.table.pair(reply.remote_id(), reply.local_id());
        if let Some(Conn { state: State::DreqSent, .. }) = conn {
            self.time_wait(now, reply.remote_id(), None);
        }
    }

    /// Keeps the connection until its packets have left the fabric, and a REJ until the peer
    /// would have repeated its REQ.
    pub(super) fn time_wait(&mut self, now: Instant, id: CommId, reject: Option<Reject>) {
        let Some(conn) = self.table.get(id) else { return };
        let wait = match reject {
            Some(_) => conn.retry_policy.interval * 3,
            None => reasonable(conn.ack_timeout).duration(),
        };
        self.table.enter(id, State::TimeWait(reject.map(Box::new)));
        self.table.set_deadline(id, Some(now + wait));
        self.report(id, Event::Closed);
        self.release_oldest_failed();
    }

    fn release_oldest_failed(&mut self) {
        if let Some(id) = self.table.failed_beyond(MAX_FAILED) {
            self.release(id);
        }
    }

    /// Ends an attempt whose QP was never connected, and so needs no timewait.
    pub(super) fn forget(&mut self, id: CommId, end: End) {
        self.report(id, Event::Ended(end));
        self.release(id);
    }

    fn release(&mut self, id: CommId) {
        self.table.remove(id);
        self.report(id, Event::Released);
    }
}
