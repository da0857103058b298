//! The side that listens.

use std::net::IpAddr;
use std::time::{Duration, Instant};

use ferrib_wire::ServiceId;
use ferrib_wire::cm::RejectReason;
use ferrib_wire::internal::cm::{
    CommId, IpHeader, ReadyToUse, Receipt, Reject, Reply, Request, Subject, Transport,
};

use super::{
    Conn, End, Event, Machine, Offer, Origin, QpParams, Remote, RetryPolicy, SERVICE_TIMEOUT,
    Service, State,
};
use crate::options::reasonable;

/// A listener's accepted requests whose clients have not confirmed.
const MAX_UNCONFIRMED: usize = 2 * MAX_UNCONFIRMED_BY_ONE;
/// Those of one adapter, so that a client that dies in a burst of requests keeps no other out.
const MAX_UNCONFIRMED_BY_ONE: usize = 4096;
/// A backlog that has been full and unmoved for this long is stuck, so requests are rejected.
const STUCK: Duration = Duration::from_secs(2);

/// Which requests for its service ID a service takes.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Admission {
    Any,
    /// Any, and the look-ups of a datagram service too.
    AlsoLookups,
    /// Those of the IP service for this address, or for any of the port's if it is unspecified.
    Ip(IpAddr),
}

/// Says whether the port has an address now. A stale ATS record brings requests for others.
pub(crate) type HasAddress<'a> = &'a dyn Fn(IpAddr) -> bool;

impl Admission {
    pub(super) fn admits(self, private_data: &[u8], has_address: HasAddress<'_>) -> bool {
        let Self::Ip(address) = self else { return true };
        let Ok((header, _)) = IpHeader::parse(private_data) else { return false };
        let wanted = header.destination();
        (address.is_unspecified() || address == wanted) && has_address(wanted.to_canonical())
    }
}

#[derive(Debug)]
pub(super) struct Listener {
    pub admission: Admission,
    backlog: usize,
    /// When a request first found the backlog full, if none has been taken since.
    full_since: Option<Instant>,
}

impl<A: Clone> Machine<A> {
    /// Takes requests for `service`, while fewer than `backlog` are undecided.
    pub fn listen(&mut self, service: ServiceId, admission: Admission, backlog: usize) {
        self.services
            .insert(service, Service::Listener(Listener { admission, backlog, full_since: None }));
    }

    /// The REP that would accept a request, and the settings that the QP must have before
    /// [`Self::accept`] sends it. `None` if the request has ended.
    pub fn prepare(&mut self, id: CommId, offer: &Offer) -> Option<(Reply, QpParams)> {
        let psn = self.random_psn();
        let State::ReqReceived(request) = &self.table.get(id)?.state else { return None };
        let reply = offer.reply(self.adapter, id, request).with_starting_psn(psn);
        Some((reply, QpParams::passive(request, &reply)))
    }

    pub fn accept(&mut self, now: Instant, reply: Reply) {
        let id = reply.local_id();
        if let Some(Conn { state: State::ReqReceived(request), qpn, .. }) = self.table.get_mut(id) {
            *qpn = reply.qpn();
            let service = request.service_id();
            self.table.enter(id, State::RepSent(service));
            self.send_until_answered(now, id, reply);
        }
    }

    pub fn reject(&mut self, now: Instant, id: CommId, reason: RejectReason, data: [u8; 148]) {
        let reject = Reject::new().with_reason(reason).with_private_data(data);
        match self.table.get(id) {
            Some(Conn { state: State::RepReceived, .. }) => {
                self.refuse_reply(now, id, reject, End::Local);
            }
            _ => self.refuse(now, id, reject, End::Local),
        }
    }

    /// Establishes an accepted connection: on its RTU, or on data that has overtaken the RTU.
    pub fn establish(&mut self, id: CommId) {
        if let Some(Conn { state: State::RepSent(_), .. }) = self.table.get(id) {
            self.table.enter(id, State::Established);
            self.report(id, Event::Established);
        }
    }

    pub(super) fn on_rtu(&mut self, ready: &ReadyToUse) {
        if self.table.pair(ready.remote_id(), ready.local_id()).is_some() {
            self.establish(ready.remote_id());
        }
    }

    /// Rejects an undecided request, and keeps the REJ for as long as a repeat may come.
    pub(super) fn refuse(&mut self, now: Instant, id: CommId, mut reject: Reject, end: End) {
        let Some(conn @ Conn { state: State::ReqReceived(_), .. }) = self.table.get(id) else {
            return;
        };
        reject.set_local_id(id).set_remote_id(conn.remote.id).set_subject(Subject::REQUEST);
        self.send(id, reject);
        self.report(id, Event::Ended(end));
        self.time_wait(now, id, Some(reject));
    }

    pub(super) fn on_req(
        &mut self,
        now: Instant,
        origin: Origin<A>,
        request: Request,
        has_address: HasAddress<'_>,
    ) {
        if let Some(id) = self.table.with_remote_id(request.ca_guid(), request.local_id()) {
            return self.on_duplicate_req(origin, id, &request);
        }
        if let Some(old) = self.table.with_remote_qp(request.ca_guid(), request.qpn()) {
            self.answer(origin, refusal(&request, RejectReason::STALE_CONNECTION));
            return self.abandon(now, old, End::Stale);
        }
        match self.admit(now, &request, has_address) {
            Ok(Some(id)) => self.take_request(now, id, origin, request),
            Ok(None) => tracing::debug!("the backlog of {} is full", request.service_id()),
            Err(reason) => self.answer(origin, refusal(&request, reason)),
        }
    }

    /// An ID for the request, or `None` if the client must ask again.
    fn admit(
        &mut self,
        now: Instant,
        request: &Request,
        has_address: HasAddress<'_>,
    ) -> Result<Option<CommId>, RejectReason> {
        let service = request.service_id();
        let data = request.private_data();
        let listener = match self.services.get_mut(&service) {
            Some(Service::Listener(it)) if it.admission.admits(&data, has_address) => it,
            _ => return Err(RejectReason::INVALID_SERVICE_ID),
        };
        if ![Transport::RC, Transport::UC].contains(&request.transport()) {
            return Err(RejectReason::INVALID_TRANSPORT);
        }
        if self.table.unconfirmed(service) >= MAX_UNCONFIRMED
            || self.table.unconfirmed_by(service, request.ca_guid()) >= MAX_UNCONFIRMED_BY_ONE
        {
            return Err(RejectReason::NO_RESOURCES);
        }
        if self.table.undecided(service) >= listener.backlog {
            let is_stuck = now >= *listener.full_since.get_or_insert(now) + STUCK;
            return if is_stuck { Err(RejectReason::NO_RESOURCES) } else { Ok(None) };
        }
        listener.full_since = None;
        self.allocate().map(Some).ok_or(RejectReason::NO_RESOURCES)
    }

    fn take_request(&mut self, now: Instant, id: CommId, origin: Origin<A>, request: Request) {
        let remote = Remote { id: request.local_id(), guid: request.ca_guid(), qpn: request.qpn() };
        let interval = reasonable(request.local_response_timeout()).duration();
        // Whatever the client asks for, a message of ours is not repeated for longer.
        let sends = SERVICE_TIMEOUT.duration().div_duration_f32(interval).round() as u32;
        let retries = u32::from(request.max_cm_retries()).min(sends - 1) as u8;
        let conn = Conn {
            state: State::ReqReceived(Box::new(request)),
            address: origin.address.clone(),
            transaction_id: origin.transaction_id,
            qpn: Default::default(),
            remote,
            retry_policy: RetryPolicy { interval, retries },
            ack_timeout: request.primary().ack_timeout(),
            resend: None,
            half_open: true,
        };
        self.table.insert(id, conn);
        self.table.bind(id, remote);
        self.table.set_deadline(id, Some(now + SERVICE_TIMEOUT.duration()));
        self.report(id, Event::Requested(request, origin.address));
    }

    fn on_duplicate_req(&mut self, origin: Origin<A>, id: CommId, request: &Request) {
        match self.table.get(id).map(|conn| &conn.state) {
            Some(State::ReqReceived(_)) => {
                let mut receipt = Receipt::new().with_service_timeout(SERVICE_TIMEOUT);
                receipt.set_local_id(id).set_remote_id(request.local_id());
                self.answer(origin, receipt.with_subject(Subject::REQUEST));
            }
            Some(State::TimeWait(Some(reject))) => self.answer(origin, **reject),
            Some(State::TimeWait(None)) => {
                self.answer(origin, refusal(request, RejectReason::STALE_CONNECTION));
            }
            // The REP has a timer of its own.
            _ => {}
        }
    }
}

fn refusal(request: &Request, reason: RejectReason) -> Reject {
    let reject = Reject::new().with_remote_id(request.local_id());
    reject.with_subject(Subject::REQUEST).with_reason(reason)
}
