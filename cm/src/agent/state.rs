//! What callers can do to the connections and services of a port.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::ops::Range;
use std::sync::{Arc, Weak};
use std::time::Instant;

use crossbeam_channel::Sender;
use ferrib_mad::{Address, MadPort};
use ferrib_verbs::internal::services::Waker;
use ferrib_verbs::runtime::{Signal, earliest};
use ferrib_verbs::{Port, QpControl};
use ferrib_wire::cm::RejectReason;
use ferrib_wire::internal::cm::{CommId, PortSpace, Request, SidrReply};
use ferrib_wire::mad::Mad;
use ferrib_wire::{Qpn, ServiceId};

use super::context::ConnContext;
use super::early::EarlyRequests;
use super::external::{Notice, Observer};
use super::routing::has_address;
use crate::binding::Local;
use crate::error::Cause;
use crate::internal::Resolver;
use crate::machine::{Adapter, Admission, MAX_CONNECTIONS, Machine, Offer};
use crate::progress::{Outcome, Progress};

/// The port numbers that are chosen when the caller chooses none.
pub const EPHEMERAL_PORTS: Range<u16> = 32768..61000;
pub(crate) const DEFAULT_BACKLOG: usize = 1024;

pub(super) type Job = Box<dyn FnOnce(&mut CmState, Instant) + Send>;

/// The way into the control task from anywhere. Each connection has at most one job in it.
#[derive(Clone)]
pub(super) struct JobQueue {
    pub jobs: Sender<Job>,
    pub waker: Waker,
}

impl JobQueue {
    pub fn push(&self, job: impl FnOnce(&mut CmState, Instant) + Send + 'static) {
        if self.jobs.send(Box::new(job)).is_ok() {
            self.waker.wake();
        }
    }
}

/// A request, as a listener hands it out.
pub(crate) struct Incoming {
    pub id: CommId,
    pub progress: Arc<Progress>,
    pub request: Request,
    pub outcome: Outcome,
}

/// A listener's requests that it has not handed out. IDs rise, so the first is the oldest.
pub(crate) struct Backlog {
    pub admission: Admission,
    pub waiting: BTreeSet<CommId>,
    pub signal: Arc<Signal>,
}

impl Backlog {
    /// The oldest request. The signal stays raised while there may be more.
    pub fn next(&mut self, conns: &mut BTreeMap<CommId, ConnContext>) -> Option<Incoming> {
        let id = self.waiting.pop_first();
        if self.waiting.is_empty() {
            self.signal.clear();
        }
        let conn = conns.get_mut(&id?)?;
        let progress = conn.progress.clone();
        let outcome = conn.outcome.clone();
        Some(Incoming { id: id?, progress, request: *conn.request.take()?, outcome })
    }
}

/// All that the CM of a port knows. The other files here add a step of a connection's life each.
pub(crate) struct CmState {
    pub(super) machine: Machine<Address>,
    pub(super) port: Port,
    pub(super) mad: MadPort,
    pub(super) resolvers: Vec<Weak<dyn Resolver>>,
    pub(super) neighbours: super::ethernet::Waiting,
    pub(super) queue: JobQueue,
    pub(super) conns: BTreeMap<CommId, ConnContext>,
    pub(super) by_qpn: BTreeMap<Qpn, CommId>,
    pub(super) backlogs: BTreeMap<ServiceId, Backlog>,
    /// The services whose requests go straight to an observer.
    pub(super) observed: BTreeMap<ServiceId, Observer>,
    /// The transactions of attempts that another has replaced. Their late answers are dropped.
    pub(super) superseded: BTreeMap<u64, CommId>,
    pub(super) early: EarlyRequests,
    device_lost: bool,
}

impl CmState {
    pub(super) fn new(port: Port, mad: MadPort, queue: JobQueue) -> Self {
        let device = port.device();
        let attributes = port.device().attributes();
        let adapter = Adapter { guid: attributes.node_guid, ack_delay: attributes.ack_delay };
        let machine = Machine::new(adapter, device.runtime().random());
        Self {
            machine,
            port,
            mad,
            resolvers: Default::default(),
            neighbours: Default::default(),
            queue,
            conns: Default::default(),
            by_qpn: Default::default(),
            backlogs: Default::default(),
            observed: Default::default(),
            superseded: BTreeMap::new(),
            early: EarlyRequests::default(),
            device_lost: false,
        }
    }

    /// Starts a connection or a SIDR look-up, by looking for a route.
    pub fn begin(&mut self, conn: ConnContext) -> Result<CommId, Cause> {
        self.check_device()?;
        let id = self.machine.allocate().filter(|_| self.conns.len() < MAX_CONNECTIONS);
        let id = id.ok_or(Cause::Limit { limit: MAX_CONNECTIONS, what: "connections" })?;
        if let Some(qp) = &conn.qp {
            self.reserve_qp(qp, id)?;
        }
        self.conns.insert(id, conn);
        self.find_route(id).inspect_err(|_| self.release(id))?;
        Ok(id)
    }

    /// Lets the QP receive, and sends the REP.
    pub fn accept(
        &mut self,
        now: Instant,
        id: CommId,
        (control, offer): (QpControl, Offer),
        private_data: [u8; 196],
    ) -> Result<(), Cause> {
        let (reply, qp_params) = self.machine.prepare(id, &offer).ok_or(Cause::Closed)?;
        self.reserve_qp(&control, id)?;
        let conn = self.conns.get_mut(&id).ok_or(Cause::Closed)?;
        conn.qp = Some(control);
        conn.connect(qp_params)?;
        self.machine.accept(now, reply.with_private_data(private_data));
        Ok(())
    }

    fn reserve_qp(&mut self, qp: &QpControl, id: CommId) -> Result<(), Cause> {
        if self.by_qpn.contains_key(&qp.number()) {
            return Err(Cause::UnusableQp(qp.number()));
        }
        self.by_qpn.insert(qp.number(), id);
        Ok(())
    }

    pub fn reject(&mut self, now: Instant, id: CommId, reason: RejectReason, data: [u8; 148]) {
        self.machine.reject(now, id, reason, data);
    }

    pub fn establish(&mut self, id: CommId) {
        self.machine.establish(id);
    }

    /// Ends a connection for a reason of ours.
    pub fn fail(&mut self, now: Instant, id: CommId, cause: Cause) {
        let Some(conn) = self.conns.get_mut(&id) else { return };
        conn.end(id, cause);
        match conn.is_routing() {
            true => self.release(id),
            false => self.machine.close(now, id),
        }
    }

    pub(super) fn release(&mut self, id: CommId) {
        self.neighbours.remove(&id);
        self.superseded.retain(|_, owner| *owner != id);
        let Some(conn) = self.conns.remove(&id) else { return };
        conn.progress.close();
        conn.notify(id, || Notice::Released);
        if let Some(qp) = conn.qp {
            self.by_qpn.remove(&qp.number());
        }
    }

    /// `port`, or a free one in place of zero.
    fn choose_port(&self, space: PortSpace, port: u16) -> Result<u16, Cause> {
        let mut free = EPHEMERAL_PORTS.filter(|&port| !self.machine.serves(space.service_id(port)));
        let chosen = if port == 0 { free.next() } else { Some(port) };
        chosen.ok_or(Cause::Limit { limit: EPHEMERAL_PORTS.len(), what: "automatic port numbers" })
    }

    /// The free service ID that `local` stands for, whom it admits, and its address.
    pub fn choose_service(
        &self,
        local: Local,
    ) -> Result<(ServiceId, Admission, Option<SocketAddr>), Cause> {
        let (service, address) = match local {
            Local::Service(id) => (id, None),
            Local::Ip(space, mut address) => {
                self.check_own_address(address.ip().to_canonical())?;
                address.set_port(self.choose_port(space, address.port())?);
                (space.service_id(address.port()), Some(address))
            }
        };
        self.check_free(service).map(|()| (service, local.admission(), address))
    }

    pub fn listen(&mut self, service: ServiceId, admission: Admission, signal: Arc<Signal>) {
        self.backlogs.insert(service, Backlog { admission, waiting: BTreeSet::new(), signal });
        self.set_backlog(service, DEFAULT_BACKLOG);
    }

    pub fn set_backlog(&mut self, service: ServiceId, limit: usize) {
        if let Some(backlog) = self.backlogs.get(&service) {
            self.machine.listen(service, backlog.admission, limit);
        }
    }

    pub fn advertise(&mut self, admission: Admission, reply: SidrReply) {
        self.machine.advertise(admission, reply);
    }

    /// Ends a service, and refuses the requests that it has not handed out.
    pub fn withdraw(&mut self, now: Instant, service: ServiceId) {
        self.machine.withdraw(service);
        self.observed.remove(&service);
        for id in self.backlogs.remove(&service).into_iter().flat_map(|it| it.waiting) {
            self.reject(now, id, RejectReason::INVALID_SERVICE_ID, [0; 148]);
        }
    }

    pub fn next_request(&mut self, service: ServiceId) -> Result<Option<Incoming>, Cause> {
        self.check_device()?;
        Ok(self.backlogs.get_mut(&service).and_then(|backlog| backlog.next(&mut self.conns)))
    }

    pub(super) fn check_free(&self, service: ServiceId) -> Result<(), Cause> {
        self.check_device()?;
        if self.machine.serves(service) { Err(Cause::ServiceInUse(service)) } else { Ok(()) }
    }

    fn check_device(&self) -> Result<(), Cause> {
        Ok(self.port.device().check()?)
    }

    pub(super) fn receive(&mut self, now: Instant, from: Address, mad: &Mad) {
        if !self.hold_if_early(now, from, mad) {
            self.deliver(now, from, mad);
        }
    }

    pub(super) fn deliver(&mut self, now: Instant, from: Address, mad: &Mad) {
        if !self.device_lost && !self.superseded.contains_key(&mad.transaction_id()) {
            let has_address = |address| has_address(&self.port, &self.resolvers, address);
            self.machine.receive(now, from, mad, &has_address);
        }
    }

    pub(super) fn data_arrived(&mut self, qpn: Qpn) {
        if let Some(&id) = self.by_qpn.get(&qpn) {
            self.establish(id);
        }
    }

    /// Fails everything, once.
    pub(super) fn lose_device(&mut self, error: &ferrib_verbs::Error) {
        for conn in std::mem::take(&mut self.conns).into_values() {
            conn.lose_device(error);
        }
        self.by_qpn.clear();
        self.backlogs.values().for_each(|backlog| backlog.signal.raise());
        self.device_lost = true;
    }

    pub(super) fn expire(&mut self, now: Instant) {
        if !self.device_lost {
            self.release_early(now);
            self.machine.expire(now);
        }
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        earliest(self.machine.deadline(), self.early.deadline()).filter(|_| !self.device_lost)
    }
}
