//! The CM protocol, with no I/O and no clock.
//!
//! MADs, calls and `now` go in; [`Output`]s and a deadline come out. `A` is whatever the caller
//! sends MADs to. Every operation takes time logarithmic in the number of connections.
//!
//! ```text
//! active:   ReqSent ─────REP──▶ RepReceived ──confirm──▶ Established ──▶ DreqSent
//! passive:  ReqReceived ──accept──▶ RepSent ──RTU, data──▶    │             │
//!                                                            DREQ ─▶ TimeWait ◀─ DREP
//! ```

mod active;
mod datagram;
mod negotiation;
mod passive;
mod table;
mod teardown;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use ferrib_wire::internal::cm::{
    CommId, Message, Receipt, Reject, Reply, Request, SidrReply, SidrRequest, Subject,
};
use ferrib_wire::mad::{Mad, Timeout};
use ferrib_wire::{Guid, Qpn, ServiceId};

use crate::options::reasonable;
pub(crate) use negotiation::Adapter;
pub use negotiation::{Offer, QpParams};
pub(crate) use passive::{Admission, HasAddress};
use table::Table;

/// The most connections of a port, counting half-open ones and those in timewait.
pub(crate) const MAX_CONNECTIONS: usize = 65_536;
/// How long an application may take over a request or a reply: 69 s, as under Linux's RDMA-CM.
const SERVICE_TIMEOUT: Timeout = Timeout::new(24);

/// Something for the caller to do.
#[derive(Debug)]
pub(crate) enum Output<A> {
    Send(A, Mad),
    Event(CommId, Event<A>),
    /// A look-up for a listener that answers each itself, with [`Machine::answer`].
    Lookup(Origin<A>, SidrRequest),
}

/// What happened to a connection. Each one gets `Ended` once and then `Released`, last of all.
#[derive(Debug)]
pub(crate) enum Event<A> {
    /// A listener has a request. Answer with `accept` or `reject`.
    Requested(Request, A),
    /// The peer accepted. Make the QP ready, and then `confirm` or `close`.
    Replied(Reply, QpParams),
    /// The peer has confirmed our reply.
    Established,
    /// The QP must carry no more traffic.
    Ended(End),
    /// The peer knows of the end, or has been given up.
    Closed,
    /// No packet of the connection is left in the fabric, so its QP number may be used again.
    Released,
}

/// Why a connection, or an attempt at one, ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum End {
    /// This side closed or rejected it.
    Local,
    /// The peer sent a DREQ.
    Disconnected,
    Rejected(Box<Reject>),
    /// A message got no answer.
    Unanswered {
        message: &'static str,
        sent: u8,
        waited: Duration,
    },
    /// The application left a request undecided for longer than the peer waits.
    Undecided,
    /// The peer's QP is claimed by two connections.
    Stale,
    /// A datagram service answered, which is all that a look-up waits for.
    Located(Box<SidrReply>),
}

#[derive(Debug)]
enum State {
    ReqSent {
        request: Box<Request>,
        offer: Offer,
        stale_rejects: u8,
    },
    RepReceived,
    ReqReceived(Box<Request>),
    RepSent(ServiceId),
    Established,
    DreqSent,
    /// Holds the REJ, if any, with which to answer a repeated REQ.
    TimeWait(Option<Box<Reject>>),
    SidrReqSent,
}

/// How often, and how far apart, a message is sent again.
#[derive(Clone, Copy, Debug)]
struct RetryPolicy {
    interval: Duration,
    retries: u8,
}

/// A message that waits for its answer.
#[derive(Debug)]
struct Resend {
    message: Box<Message>,
    left: RetryPolicy,
    sent: u8,
    since: Instant,
    extended: bool,
}

/// The other end of a connection.
#[derive(Clone, Copy, Debug, Default)]
struct Remote {
    id: CommId,
    guid: Guid,
    qpn: Qpn,
}

/// One connection, as the protocol sees it.
#[derive(Debug)]
struct Conn<A> {
    state: State,
    address: A,
    transaction_id: u64,
    qpn: Qpn,
    remote: Remote,
    retry_policy: RetryPolicy,
    /// How long the connection's packets may live on.
    ack_timeout: Timeout,
    resend: Option<Resend>,
    /// Whether a peer asked for it, and it has never been established.
    half_open: bool,
}

#[derive(Debug)]
enum Service {
    Listener(passive::Listener),
    Datagram(datagram::Advertised),
}

/// The CM of one port.
#[derive(Debug)]
pub(crate) struct Machine<A> {
    adapter: Adapter,
    random: fastrand::Rng,
    last_id: u32,
    table: Table<A>,
    services: BTreeMap<ServiceId, Service>,
    outputs: VecDeque<Output<A>>,
}

impl<A: Clone> Machine<A> {
    pub fn new(adapter: Adapter, seed: u64) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        // A peer may remember the IDs of this program's last run.
        let last_id = random.u32(..);
        Self {
            adapter,
            random,
            last_id,
            table: Default::default(),
            services: Default::default(),
            outputs: Default::default(),
        }
    }

    /// An ID for a new connection, unless the port has too many.
    pub fn allocate(&mut self) -> Option<CommId> {
        while self.table.len() < MAX_CONNECTIONS {
            self.last_id = self.last_id.checked_add(1).unwrap_or(1);
            if self.table.get(CommId(self.last_id)).is_none() {
                return Some(CommId(self.last_id));
            }
        }
        None
    }

    /// The transaction in which a connection sends its messages.
    pub fn transaction_id(&self, id: CommId) -> Option<u64> {
        self.table.get(id).map(|conn| conn.transaction_id)
    }

    /// The name of a connection's state, and our QP.
    pub fn describe(&self, id: CommId) -> Option<(&'static str, Qpn)> {
        let conn = self.table.get(id)?;
        let state = match conn.state {
            State::ReqSent { .. } => "REQ_SENT",
            State::RepReceived => "REP_RECEIVED",
            State::ReqReceived(_) => "REQ_RECEIVED",
            State::RepSent(_) => "REP_SENT",
            State::Established => "ESTABLISHED",
            State::DreqSent => "DREQ_SENT",
            State::TimeWait(_) => "TIMEWAIT",
            State::SidrReqSent => "SIDR_REQ_SENT",
        };
        Some((state, conn.qpn))
    }

    /// Whether something here answers for `service`.
    pub fn serves(&self, service: ServiceId) -> bool {
        self.services.contains_key(&service)
    }

    /// Stops answering for `service`. Requests already made stay.
    pub fn withdraw(&mut self, service: ServiceId) {
        self.services.remove(&service);
    }

    pub fn next_output(&mut self) -> Option<Output<A>> {
        self.outputs.pop_front()
    }

    /// When [`Self::expire`] is next due.
    pub fn deadline(&self) -> Option<Instant> {
        self.table.next_deadline()
    }

    pub fn receive(&mut self, now: Instant, from: A, mad: &Mad, has_address: HasAddress<'_>) {
        let message = match Message::parse(mad) {
            Ok(message) => message,
            Err(error) => return tracing::debug!("dropped a CM MAD: {error}"),
        };
        tracing::debug!("received {message}");
        let origin = Origin { address: from, transaction_id: mad.transaction_id() };
        match message {
            Message::Request(request) => self.on_req(now, origin, request, has_address),
            Message::Receipt(receipt) => self.on_mra(now, &receipt),
            Message::Reject(reject) => self.on_rej(now, &reject),
            Message::Reply(reply) => self.on_rep(now, origin, &reply),
            Message::ReadyToUse(ready) => self.on_rtu(&ready),
            Message::DisconnectRequest(request) => self.on_dreq(now, origin, &request),
            Message::DisconnectReply(reply) => self.on_drep(now, &reply),
            Message::SidrRequest(request) => self.on_sidr_req(origin, &request, has_address),
            Message::SidrReply(reply) => self.on_sidr_rep(&reply),
            _ => {}
        }
    }

    /// Resends, gives up and releases whatever is due.
    pub fn expire(&mut self, now: Instant) {
        while let Some(id) = self.table.take_due(now) {
            let Some(conn) = self.table.get_mut(id) else { continue };
            match &mut conn.resend {
                Some(resend) if resend.left.retries > 0 => {
                    resend.left.retries -= 1;
                    self.transmit(now, id);
                }
                _ => self.time_out(now, id),
            }
        }
    }

    /// Sends `message` until [`Table::enter`] changes the state.
    fn send_until_answered(&mut self, now: Instant, id: CommId, message: impl Into<Message>) {
        let Some(conn) = self.table.get_mut(id) else { return };
        let message = Box::new(message.into());
        conn.resend =
            Some(Resend { message, left: conn.retry_policy, sent: 0, since: now, extended: false });
        self.transmit(now, id);
    }

    fn transmit(&mut self, now: Instant, id: CommId) {
        let Some(resend) = self.table.get_mut(id).and_then(|conn| conn.resend.as_mut()) else {
            return;
        };
        resend.sent += 1;
        let message = *resend.message;
        let interval = resend.left.interval;
        // Clients that a full backlog ignored together must not all come back together.
        let jitter = interval.mul_f32(self.random.f32() / 4.0);
        self.table.set_deadline(id, Some(now + interval + jitter));
        self.send(id, message);
    }

    /// The answer will take longer. Resending goes on meanwhile, in case the answer is lost.
    fn on_mra(&mut self, now: Instant, receipt: &Receipt) {
        const RESENDS: u8 = 16;
        const LONGEST: Timeout = Timeout::new(26);
        let id = receipt.remote_id();
        let Some(conn) = self.table.get_mut(id) else { return };
        let (expected, longest) = match conn.state {
            State::ReqSent { .. } => (Subject::REQUEST, LONGEST),
            State::RepSent(_) if conn.remote.id == receipt.local_id() => {
                (Subject::REPLY, SERVICE_TIMEOUT)
            }
            _ => return,
        };
        let Some(resend) = &mut conn.resend else { return };
        if receipt.subject() == expected && !resend.extended {
            resend.extended = true;
            let wait = receipt.service_timeout().min(longest).duration();
            let wait = wait + reasonable(conn.ack_timeout).duration();
            let interval = resend.left.interval.max(wait / RESENDS.into());
            resend.left = RetryPolicy { interval, retries: RESENDS };
            self.table.set_deadline(id, Some(now + interval));
        }
    }

    fn send(&mut self, id: CommId, message: impl Into<Message>) {
        if let Some(conn) = self.table.get(id) {
            let origin =
                Origin { address: conn.address.clone(), transaction_id: conn.transaction_id };
            self.answer(origin, message);
        }
    }

    pub fn answer(&mut self, origin: Origin<A>, message: impl Into<Message>) {
        let message = message.into();
        tracing::debug!("sending {message}");
        self.outputs.push_back(Output::Send(origin.address, message.to_mad(origin.transaction_id)));
    }

    fn report(&mut self, id: CommId, event: Event<A>) {
        self.outputs.push_back(Output::Event(id, event));
    }
}

/// Where a message came from, and so where its answer goes.
#[derive(Debug)]
pub(crate) struct Origin<A> {
    address: A,
    pub transaction_id: u64,
}
