//! Connections of QPs that another process owns, and moves through their states by itself.
//!
//! That process takes each step in its own time, so an observer hears of each as a [`Notice`].

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Instant;

use ferrib_mad::Address;
use ferrib_verbs::Port;
use ferrib_wire::cm::RejectReason;
use ferrib_wire::internal::cm::{CommId, Reply, Request, SidrReply, SidrRequest};
use ferrib_wire::mad::sa::PathRecord;
use ferrib_wire::{Qpn, ServiceId};

use super::routing::{Route, has_address};
use super::{Agent, CmState, ConnContext, ConnectParams};
use crate::error::{Cause, private_data};
use crate::held::ConnectionStatus;
use crate::machine::{Admission, MAX_CONNECTIONS, Offer, Origin, QpParams};
use crate::progress::Progress;
use crate::{Destination, Error, Options, Result};

/// It is called under the CM's lock, so it must only queue what it is told.
pub(crate) type Observer = Arc<dyn Fn(CommId, Notice) + Send + Sync>;

/// What has happened to a connection.
#[derive(Debug)]
pub enum Notice {
    /// The way to the peer is known, and so is our address, if it was named by one.
    Routed(Route, Option<IpAddr>),
    /// A peer asks for a connection. The settings are those of accepting all that it asks.
    Requested(Box<Request>, Route, QpParams),
    /// A peer asks for a datagram service. The ID is the peer's.
    LookedUp(Box<Lookup>),
    /// The peer has accepted. Make the QP ready, and then confirm or close.
    Replied(Box<Reply>, Route, QpParams),
    /// A datagram service has answered, or refused.
    Located(Box<SidrReply>, Route),
    /// The peer has confirmed our reply.
    Established,
    /// The connection or the attempt is over.
    Ended(Error),
    /// The peer knows that, or has been given up.
    Closed,
    /// Its timewait is over too. This is the last notice.
    Released,
}

/// A SIDR_REQ that waits for its answer.
#[derive(Debug)]
pub struct Lookup {
    /// As it came.
    pub request: SidrRequest,
    origin: Origin<Address>,
}

impl Lookup {
    /// What its repeats have in common with it.
    pub fn identity(&self) -> (u64, CommId) {
        (self.origin.transaction_id, self.request.request_id())
    }
}

/// A port's CM, for external QPs. Every connection that it begins or reports must be closed.
pub struct ExternalCm {
    agent: Arc<Agent>,
    observer: Observer,
}

impl ExternalCm {
    /// `observer` is called under the CM's lock, so it must only queue what it is told.
    pub fn open(
        port: &Port,
        observer: impl Fn(CommId, Notice) + Send + Sync + 'static,
    ) -> Result<Self> {
        let agent = Agent::open(port)?;
        agent.with(|state, _| state.early.are_held = true);
        Ok(Self { agent, observer: Arc::new(observer) })
    }

    /// Whether the port answers for `address` now.
    pub fn has_address(&self, address: IpAddr) -> bool {
        self.agent.with(|state, _| has_address(&state.port, &state.resolvers, address))
    }

    /// Starts to find the way to `service` at `destination`, and sends nothing there yet.
    pub fn resolve(
        &self,
        destination: Destination,
        service: ServiceId,
        source: Option<SocketAddr>,
    ) -> Result<CommId> {
        let progress = Progress::new(format!("a program cannot connect to {destination}"));
        let options = Options::default();
        let private_data = Vec::new();
        let params =
            ConnectParams { destination, service, source, options, private_data, offer: None };
        let mut conn = ConnContext::connecting(progress.clone(), params);
        conn.resolution.iter_mut().for_each(|resolution| resolution.is_held = true);
        conn.observer = Some(self.observer.clone());
        self.agent.with(|state, _| state.begin(conn)).map_err(|cause| progress.error(cause))
    }

    /// Takes an InfiniBand path of the caller's in place of the one that was found.
    pub fn use_path(&self, id: CommId, path: PathRecord) -> Result<(), Cause> {
        self.agent.with(|state, now| {
            let path = path.with_service_id(state.resolution(id)?.params.service);
            state.take_infiniband_path(now, id, path)
        })
    }

    /// Sends the REQ along `route`, which has been reported, or with no `offer` the SIDR_REQ.
    pub fn connect(
        &self,
        id: CommId,
        route: Route,
        offer: Option<Offer>,
        data: &[u8],
    ) -> Result<(), Cause> {
        self.agent.with(|state, now| {
            let resolution = state.resolution(id)?;
            resolution.params.destination.check_private_data(offer.is_some(), data)?;
            resolution.params.offer = offer;
            resolution.params.private_data = data.to_vec();
            resolution.is_held = false;
            state.send_request(now, id, route)
        })
    }

    /// Has the observer hear of every request and look-up for `service`.
    pub fn listen(&self, service: ServiceId) -> Result<(), Cause> {
        self.agent.with(|state, now| {
            state.check_free(service)?;
            state.observe(service, Admission::AlsoLookups, MAX_CONNECTIONS, &self.observer);
            state.release_early(now);
            Ok(())
        })
    }

    /// Undoes [`listen`](Self::listen).
    pub fn withdraw(&self, service: ServiceId) {
        self.agent.with(|state, now| state.withdraw(now, service));
    }

    /// Sends the REP, and returns the settings that follow from it.
    pub fn accept(&self, id: CommId, offer: Offer, data: &[u8]) -> Result<QpParams, Cause> {
        let data = private_data("REP", &[], data)?;
        self.agent.with(|state, now| state.accept_external(now, id, &offer, data))
    }

    /// Refuses a request, or a reply that has not been confirmed.
    pub fn reject(&self, id: CommId, reason: RejectReason, data: &[u8]) -> Result<(), Cause> {
        let data = private_data("REJ", &[], data)?;
        self.agent.with(|state, now| state.reject(now, id, reason, data));
        Ok(())
    }

    /// Sends `reply`, with the look-up's IDs.
    pub fn answer(&self, Lookup { request, origin }: Lookup, mut reply: SidrReply) {
        reply.set_request_id(request.request_id()).set_service_id(request.service_id());
        self.agent.with(|state, _| state.machine.answer(origin, reply));
    }

    /// Sends the RTU.
    pub fn confirm(&self, id: CommId) {
        self.agent.with(|state, _| state.confirm(id));
    }

    /// What `ferrib status` shows of a connection.
    pub fn status(&self, id: CommId) -> Option<ConnectionStatus> {
        self.agent.with(|state, _| state.status(id))
    }

    /// Establishes an accepted connection whose data has overtaken its RTU.
    pub fn establish(&self, id: CommId) {
        self.agent.with(|state, _| state.establish(id));
    }

    /// Ends a connection in whatever state it is, and tells the peer.
    pub fn close(&self, id: CommId) {
        self.agent.with(|state, now| state.fail(now, id, Cause::Closed));
    }
}

impl Agent {
    /// What an observer calls for a request that its process has no room for.
    pub fn refuser(&self) -> impl Fn(CommId) + Send + Sync + use<> {
        let queue = self.with(|state, _| state.queue.clone());
        move |id| {
            queue.push(move |cm, now| cm.reject(now, id, RejectReason::NO_RESOURCES, [0; 148]))
        }
    }
}

impl CmState {
    /// Has `observer` hear of the requests for `service`, or changes how many may be undecided.
    pub fn observe(
        &mut self,
        service: ServiceId,
        admission: Admission,
        backlog: usize,
        observer: &Observer,
    ) {
        self.machine.listen(service, admission, backlog);
        self.observed.insert(service, observer.clone());
    }

    /// The REP that would accept a request with `offer`, and the settings that follow from it.
    pub fn prepare_external(
        &mut self,
        id: CommId,
        offer: &Offer,
    ) -> Result<(Reply, QpParams), Cause> {
        let (reply, qp_params) = self.machine.prepare(id, offer).ok_or(Cause::Closed)?;
        let announced = self.conns.get(&id).and_then(|conn| conn.qp_params);
        let receive_psn = announced.ok_or(Cause::Closed)?.receive_psn;
        Ok((reply.with_starting_psn(receive_psn), QpParams { receive_psn, ..qp_params }))
    }

    /// Sends that REP.
    pub fn accept_external(
        &mut self,
        now: Instant,
        id: CommId,
        offer: &Offer,
        data: [u8; 196],
    ) -> Result<QpParams, Cause> {
        let (reply, qp_params) = self.prepare_external(id, offer)?;
        self.machine.accept(now, reply.with_private_data(data));
        Ok(qp_params)
    }

    /// Sends the RTU.
    pub fn confirm(&mut self, id: CommId) {
        self.machine.confirm(id);
    }

    pub fn status(&self, id: CommId) -> Option<ConnectionStatus> {
        let peer = self.conns.get(&id)?.outcome.peer;
        let (state, qpn) = self.machine.describe(id).unwrap_or(("RESOLVING", Qpn::default()));
        Some(ConnectionStatus { state, qpn: (qpn != Qpn::default()).then_some(qpn), peer })
    }

    pub(super) fn pass_on_request(&mut self, id: CommId, route: Route) -> Result<(), Cause> {
        let conn = self.conns.get_mut(&id).ok_or(Cause::Closed)?;
        let request = conn.request.take().ok_or(Cause::Closed)?;
        let options = Options::default().responder_resources(u8::MAX).initiator_depth(u8::MAX);
        let offer =
            Offer { qpn: Qpn::default(), transport: request.transport(), srq: false, options };
        let (_, qp_params) = self.machine.prepare(id, &offer).ok_or(Cause::Closed)?;
        conn.observer = self.observed.get(&request.service_id()).cloned();
        conn.route = Some(route);
        conn.qp_params = Some(qp_params);
        conn.notify(id, || Notice::Requested(request, route, qp_params));
        Ok(())
    }

    pub(super) fn pass_on_lookup(&self, origin: Origin<Address>, request: SidrRequest) {
        if let Some(observer) = self.observed.get(&request.service_id()) {
            observer(request.request_id(), Notice::LookedUp(Box::new(Lookup { request, origin })));
        }
    }
}
