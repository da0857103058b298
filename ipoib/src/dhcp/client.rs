//! The states of RFC 2131's figure 5. Replies and the time go in; packets and a lease come out.

use std::net::Ipv4Addr;
use std::time::{Duration, Instant};

use dhcproto::v4::MessageType;
use ferrib_inet::conflict::{self, ConflictDetector};
use ferrib_verbs::runtime::earliest;

use super::lease::Binding;
use super::message::Request;
use super::{ClientId, Lease, Reply};
use crate::resolution::{Claim, PROBE_INTERVAL};

const SECOND: Duration = Duration::from_secs(1);
/// Retransmissions start at the first and double to the second (RFC 2131, 4.1).
const FIRST_TIMEOUT: Duration = Duration::from_secs(4);
const LONGEST_TIMEOUT: Duration = Duration::from_secs(64);
/// How often a request is sent in the states Requesting and Rebooting.
const MAX_REQUESTS: u32 = 4;
const SHORTEST_RENEWAL_TIMEOUT: Duration = Duration::from_secs(60);
/// RFC 2131, 3.1, step 5.
const PAUSE_AFTER_DECLINE: Duration = Duration::from_secs(10);

/// What the interface is to do.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Action {
    /// Send this IP packet.
    Send(Vec<u8>),
    /// Ask by ARP whether a host has this address.
    Probe(Ipv4Addr),
    /// Use this lease, which is new or has been extended, or else none.
    Configure(Option<Lease>),
}

#[derive(Clone, Copy, Debug)]
enum State {
    Selecting,
    Requesting(Lease),
    /// The server has agreed, and ARP asks whether the address is free.
    Probing(Binding),
    Declining(Lease),
    Bound(Binding),
    /// Past T1. Past T2 it is rebinding, which differs only in whom it asks.
    Renewing(Binding),
    /// The link is new, and may be another network. The lease is used meanwhile.
    Rebooting(Binding),
}

pub(crate) struct Client {
    id: ClientId,
    random: fastrand::Rng,
    has_link: bool,
    state: State,
    /// When the state next sends or ends.
    due: Instant,
    /// How many messages the state has sent.
    sent: u32,
    xid: u32,
    /// When the client began to ask for this lease or extension.
    began: Instant,
    /// When the request that an acknowledgement would answer was first sent.
    requested: Instant,
    /// Watches the address, from its acknowledgement on.
    detector: ConflictDetector,
    /// Refusals since the last lease. Each doubles the pause before the next attempt.
    refusals: u32,
    must_configure: bool,
    has_warned: bool,
}

impl Client {
    /// A client with no link yet.
    pub(crate) fn new(id: ClientId, seed: u64, now: Instant) -> Self {
        Self {
            id,
            random: fastrand::Rng::with_seed(seed),
            has_link: false,
            state: State::Selecting,
            due: now,
            sent: 0,
            xid: 0,
            began: now,
            requested: now,
            detector: ConflictDetector::held(),
            refusals: 0,
            must_configure: false,
            has_warned: false,
        }
    }

    pub(crate) fn id(&self) -> ClientId {
        self.id
    }

    fn binding(&self) -> Option<Binding> {
        match self.state {
            State::Bound(it) | State::Renewing(it) | State::Rebooting(it) => Some(it),
            _ => None,
        }
    }

    fn enter(&mut self, state: State, due: Instant) {
        let had_lease = self.binding().is_some();
        self.state = state;
        self.due = due;
        self.sent = 0;
        self.must_configure |= had_lease && self.binding().is_none();
    }

    /// Follows the carrier. A lease outlasts it, and is verified when it is back (RFC 2131, 3.7).
    pub(crate) fn set_link(&mut self, up: bool, now: Instant) {
        if up != self.has_link {
            self.has_link = up;
            self.enter(self.binding().map_or(State::Selecting, State::Rebooting), now);
        }
    }

    /// Takes a server's message. Returns whether it was for this client.
    pub(crate) fn receive(&mut self, reply: &Reply, now: Instant) -> bool {
        // A server that echoes the identifier must echo ours (RFC 6842).
        let is_others = reply.client_id.as_ref().is_some_and(|id| *id != self.id.bytes());
        if reply.xid != self.xid || is_others {
            return false;
        }
        let is_awaited = match self.state {
            State::Selecting => reply.kind == MessageType::Offer,
            State::Requesting(offer) if offer.server() != reply.server => false,
            State::Requesting(_) | State::Renewing(_) | State::Rebooting(_) => {
                matches!(reply.kind, MessageType::Ack | MessageType::Nak)
            }
            State::Probing(_) | State::Declining(_) | State::Bound(_) => false,
        };
        if is_awaited && self.sent > 0 {
            self.take_answer(reply, now);
        }
        true
    }

    fn take_answer(&mut self, reply: &Reply, now: Instant) {
        let server = reply.server;
        match (reply.kind, Lease::of(reply)) {
            (MessageType::Nak, _) => {
                tracing::warn!(
                    "the DHCP server {server} has refused our address; asking for another"
                );
                let pause = doubled(SECOND, self.refusals);
                self.refusals = self.refusals.saturating_add(1);
                self.enter(State::Selecting, now + pause);
            }
            (_, Err(problem)) if !self.has_warned => {
                self.has_warned = true;
                tracing::warn!(
                    "ignoring the DHCP server {server}: {problem}; correct its settings"
                );
            }
            (_, Err(_)) => {}
            (MessageType::Offer, Ok(offer)) => self.enter(State::Requesting(offer), now),
            (_, Ok(lease)) => {
                let binding = Binding::new(lease, reply, self.requested, &mut self.random);
                if self.binding().is_some_and(|held| held.lease.address == lease.address) {
                    return self.bind(binding);
                }
                self.detector = ConflictDetector::new(PROBE_INTERVAL);
                self.detector.set_link(true, now);
                self.enter(State::Probing(binding), now);
            }
        }
    }

    fn bind(&mut self, binding: Binding) {
        self.enter(State::Bound(binding), binding.t1);
        self.must_configure = true;
        self.refusals = 0;
        self.has_warned = false;
    }

    /// Takes what ARP has heard. An address that another host turns out to have is declined.
    pub(crate) fn note_claim(&mut self, claim: &Claim, now: Instant) {
        let (State::Probing(Binding { lease, .. }) | State::Bound(Binding { lease, .. })) =
            self.state
        else {
            return;
        };
        if claim.address != lease.address {
            return;
        }
        // The interface warns of a later conflict, as for any of its addresses.
        _ = self.detector.note_conflict(claim.address, claim.host(), claim.seen, now);
        if self.detector.duplicate().is_some() {
            tracing::warn!(
                "declining the lease of {lease}, since {} has that address",
                claim.host()
            );
            self.enter(State::Declining(lease), now);
        }
    }

    /// The next thing to do.
    pub(crate) fn poll(&mut self, now: Instant) -> Option<Action> {
        if let Some(Binding { lease, .. }) = self.binding().filter(|it| it.expiry <= now) {
            tracing::warn!("the lease of {lease} has expired; check that the DHCP server runs");
            self.enter(State::Selecting, now);
        }
        loop {
            if std::mem::take(&mut self.must_configure) {
                return Some(Action::Configure(self.binding().map(|it| it.lease)));
            }
            if !self.has_link || now < self.due {
                return None;
            }
            if let Some(action) = self.time_out(now) {
                return Some(action);
            }
        }
    }

    /// Does what is due: it sends, or goes to another state.
    fn time_out(&mut self, now: Instant) -> Option<Action> {
        match self.state {
            State::Selecting => return self.retransmit(Request::Discover, now),
            State::Requesting(_) if self.sent == MAX_REQUESTS => self.enter(State::Selecting, now),
            State::Requesting(offer) => {
                let request = Request::Select { address: offer.address, server: offer.server() };
                return self.retransmit(request, now);
            }
            State::Probing(binding) if binding.expiry <= now => self.enter(State::Selecting, now),
            State::Probing(binding) => {
                let action = self.detector.poll(now);
                self.due = self.detector.deadline().unwrap_or(now);
                if action == Some(conflict::Action::Probe) {
                    return Some(Action::Probe(binding.lease.address));
                } else if self.detector.is_held() {
                    self.bind(binding);
                }
            }
            State::Declining(lease) => {
                self.enter(State::Selecting, now + PAUSE_AFTER_DECLINE);
                let decline = Request::Decline { address: lease.address, server: lease.server() };
                return self.send(decline, now);
            }
            State::Bound(binding) => self.enter(State::Renewing(binding), now),
            State::Renewing(binding) => return self.renew(binding, now),
            State::Rebooting(binding)
                if self.sent == MAX_REQUESTS || self.must_renew(binding, now) =>
            {
                self.enter(State::Bound(binding), binding.t1);
            }
            State::Rebooting(binding) => {
                return self.retransmit(Request::Reboot { address: binding.lease.address }, now);
            }
        }
        None
    }

    /// Whether a verification has had a try, and now holds up the renewal.
    fn must_renew(&self, binding: Binding, now: Instant) -> bool {
        self.sent > 0 && binding.t1 <= now
    }

    /// Sends a request that is repeated with the same transaction ID, ever more slowly.
    fn retransmit(&mut self, request: Request, now: Instant) -> Option<Action> {
        if self.sent == 0 {
            self.requested = now;
            // Taking an offer goes on with the transaction that brought it.
            if !matches!(request, Request::Select { .. }) {
                self.xid = self.random.u32(..);
                self.began = now;
            }
        }
        let jitter = Duration::from_millis(self.random.u64(..=2000));
        self.due = now + doubled(FIRST_TIMEOUT, self.sent) - SECOND + jitter;
        self.sent = self.sent.saturating_add(1);
        self.send(request, now)
    }

    /// Each request has its own transaction ID, since hours may pass between two.
    fn renew(&mut self, binding: Binding, now: Instant) -> Option<Action> {
        let address = binding.lease.address;
        let (request, end) = if now < binding.t2 {
            (Request::Renew { address, server: binding.lease.server() }, binding.t2)
        } else {
            (Request::Rebind { address }, binding.expiry)
        };
        if self.sent == 0 {
            self.began = now;
        }
        self.xid = self.random.u32(..);
        self.requested = now;
        self.due = end.min(now + ((end - now) / 2).max(SHORTEST_RENEWAL_TIMEOUT));
        self.sent += 1;
        self.send(request, now)
    }

    fn send(&self, request: Request, now: Instant) -> Option<Action> {
        request.emit(self.id, self.xid, now - self.began).map(Action::Send)
    }

    /// When to [`poll`](Self::poll) again, if nothing is received before.
    pub(crate) fn deadline(&self) -> Option<Instant> {
        earliest(self.has_link.then_some(self.due), self.binding().map(|it| it.expiry))
    }
}

fn doubled(first: Duration, times: u32) -> Duration {
    first.saturating_mul(2u32.saturating_pow(times)).min(LONGEST_TIMEOUT)
}
