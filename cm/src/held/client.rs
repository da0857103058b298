//! What a client has in place of the CM.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Mutex, Weak};
use std::time::Instant;

use ferrib_verbs::internal::ipc::{self, Codec, Connection};
use ferrib_verbs::internal::services::{self, Service, ServiceHandle};
use ferrib_verbs::runtime::Runtime;
use ferrib_verbs::{Event, Port, QpControl, QpEvent, lock};
use ferrib_wire::internal::cm::{CommId, SidrStatus};
use ferrib_wire::{PKey, Qpn, ServiceId};

use super::{Call, Notice};
use crate::Cause;
use crate::agent::{Backlog, ConnContext, ConnectParams, Incoming};
use crate::binding::Local;
use crate::internal::Resolver;
use crate::machine::Offer;
use crate::manager::{Action, Manager, Role};
use crate::progress::Progress;

pub(crate) struct Client {
    _worker: ServiceHandle,
    /// It is held from a request to its reply, so no notice is taken about an ID that is not known.
    state: Arc<Mutex<State>>,
    runtime: Runtime,
}

struct State {
    owner: Arc<Connection>,
    port: u8,
    conns: BTreeMap<CommId, ConnContext>,
    by_qpn: BTreeMap<Qpn, CommId>,
    backlogs: BTreeMap<ServiceId, Backlog>,
    /// By their addresses in memory, which these references keep from being used again.
    resolvers: BTreeMap<u64, Weak<dyn Resolver>>,
}

impl Client {
    pub fn start(owner: &Arc<Connection>, port: &Port) -> Self {
        let state = Arc::new(Mutex::new(State {
            owner: owner.clone(),
            port: port.number(),
            conns: BTreeMap::new(),
            by_qpn: BTreeMap::new(),
            backlogs: BTreeMap::new(),
            resolvers: BTreeMap::new(),
        }));
        let _worker = services::start(port.device(), Worker(state.clone()));
        Self { _worker, state, runtime: port.device().runtime().clone() }
    }
}

impl Manager for Client {
    fn runtime(&self) -> &Runtime {
        &self.runtime
    }

    fn begin(
        &self,
        progress: Arc<Progress>,
        params: ConnectParams,
        qp: Option<QpControl>,
    ) -> Result<CommId, Cause> {
        let mut state = lock(&self.state);
        qp.iter().try_for_each(|qp| state.expect_unused(qp))?;
        let mut conn = ConnContext::new(progress);
        conn.outcome.peer.address = params.destination.socket_address();
        let id = state.call(&Call::Begin { params })?;
        state.by_qpn.extend(qp.as_ref().map(|qp| (qp.number(), id)));
        conn.qp = qp;
        state.conns.insert(id, conn);
        Ok(id)
    }

    fn act(&self, id: CommId, progress: &Progress, action: Action) -> Option<Result<(), Cause>> {
        let mut state = lock(&self.state);
        if progress.has_ended() {
            return None;
        }
        match action {
            Action::Accept(qp, offer, data) => return Some(state.accept(id, qp, offer, data)),
            Action::Reject(reason, data) => {
                state.post(&Call::Reject { id, reason, data });
                state.end(id, Cause::Closed);
            }
            Action::Establish => state.establish(id),
            Action::Close => state.fail(id, Cause::Closed),
        }
        Some(Ok(()))
    }

    fn bind(&self, local: Local, role: Role) -> Result<(ServiceId, Option<SocketAddr>), Cause> {
        let mut state = lock(&self.state);
        let signal = match role {
            Role::Datagrams(reply) => {
                return state.call(&Call::Bind { local, reply: Some(*reply) });
            }
            Role::Listener(signal) => signal,
        };
        let (service, address) = state.call(&Call::Bind { local, reply: None })?;
        let backlog = Backlog { admission: local.admission(), waiting: BTreeSet::new(), signal };
        state.backlogs.insert(service, backlog);
        Ok((service, address))
    }

    fn set_backlog(&self, service: ServiceId, limit: usize) {
        lock(&self.state).tell(&Call::SetBacklog { service, limit });
    }

    fn next_request(&self, service: ServiceId) -> Result<Option<Incoming>, Cause> {
        let state = &mut *lock(&self.state);
        state.owner.check()?;
        let incoming = state.backlogs.get_mut(&service).and_then(|it| it.next(&mut state.conns));
        Ok(incoming.inspect(|incoming| state.post(&Call::Take { id: incoming.id })))
    }

    fn withdraw(&self, service: ServiceId) {
        let mut state = lock(&self.state);
        state.backlogs.remove(&service);
        state.tell(&Call::Withdraw { service });
    }

    fn update_resolver(&self, resolver: &Weak<dyn Resolver>) -> Result<(), Cause> {
        let networks = resolver.upgrade().map(|resolver| resolver.networks()).unwrap_or_default();
        let networks = networks.iter().map(|it| (it.address, it.prefix_len)).collect();
        let key = resolver.as_ptr().addr() as u64;
        let mut state = lock(&self.state);
        state.resolvers.insert(key, resolver.clone());
        state.resolvers.retain(|_, resolver| resolver.strong_count() > 0);
        state.call(&Call::SetResolver { resolver: key, networks })
    }
}

impl State {
    fn call<R: Codec>(&self, call: &Call) -> Result<R, Cause> {
        self.owner.call(self.port, call)?
    }

    /// Returns once it is done, so that other processes see that too.
    fn tell(&self, call: &Call) {
        _ = self.owner.call::<()>(self.port, call);
    }

    fn post(&self, call: &Call) {
        self.owner.post(self.port, call);
    }

    fn expect_unused(&self, qp: &QpControl) -> Result<(), Cause> {
        let qpn = qp.number();
        if self.by_qpn.contains_key(&qpn) { Err(Cause::UnusableQp(qpn)) } else { Ok(()) }
    }

    fn accept(
        &mut self,
        id: CommId,
        qp: QpControl,
        offer: Offer,
        data: [u8; 196],
    ) -> Result<(), Cause> {
        self.expect_unused(&qp)?;
        let qp_params = self.call(&Call::Prepare { id, offer })?;
        let conn = self.conns.get_mut(&id).ok_or(Cause::Closed)?;
        self.by_qpn.insert(qp.number(), id);
        conn.qp = Some(qp);
        conn.connect(qp_params)?;
        self.call(&Call::Accept { id, offer, data })
    }

    /// Lets an accepted connection's QP send, unless it has ended or can send already.
    fn establish(&mut self, id: CommId) {
        let is_accepted =
            |conn: &&ConnContext| conn.qp_params.is_some() && conn.progress.outcome().is_none();
        let Some(conn) = self.conns.get(&id).filter(is_accepted) else { return };
        self.post(&Call::Establish { id });
        if let Err(cause) = conn.complete() {
            self.fail(id, cause);
        }
    }

    /// Ends a connection for a reason of ours.
    fn fail(&mut self, id: CommId, cause: Cause) {
        self.end(id, cause);
        self.post(&Call::Close { id });
    }

    fn end(&mut self, id: CommId, cause: Cause) -> Option<()> {
        let conn = self.conns.get_mut(&id)?;
        // A QP that was never connected is free for another attempt as soon as the program hears.
        if conn.qp_params.is_none() && !conn.progress.has_ended() {
            conn.qp.take().and_then(|qp| self.by_qpn.remove(&qp.number()));
        }
        conn.end(id, cause);
        self.backlogs.get_mut(&conn.request.take()?.service_id())?.waiting.remove(&id);
        Some(())
    }

    fn open_conn(&mut self, id: CommId) -> Option<&mut ConnContext> {
        self.conns.get_mut(&id).filter(|conn| !conn.progress.has_ended())
    }

    fn take_notice(&mut self, notice: Notice) -> Option<()> {
        match notice {
            Notice::Requested { id, request, route } => {
                let backlog = self.backlogs.get_mut(&request.service_id())?;
                let mut conn = ConnContext::requested(request, Some(backlog.admission));
                conn.route = Some(route);
                self.conns.insert(id, conn);
                backlog.waiting.insert(id);
                backlog.signal.raise();
            }
            Notice::Replied { id, reply, route, qp_params } => {
                let conn = self.open_conn(id)?;
                conn.take_route(route, conn.outcome.peer.address);
                conn.take_reply(&reply);
                match conn.connect(qp_params).and_then(|()| conn.complete()) {
                    Ok(()) => self.post(&Call::Confirm { id }),
                    Err(cause) => self.fail(id, cause),
                }
            }
            Notice::Located { id, reply, route } => {
                let conn = self.open_conn(id).filter(|_| reply.status() == SidrStatus::OK)?;
                conn.take_route(route, conn.outcome.peer.address);
                conn.locate(&reply);
            }
            Notice::Established { id } => self.establish(id),
            Notice::Ended { id, cause } => {
                self.end(id, ipc::decode(&cause).unwrap_or(Cause::Closed))?
            }
            Notice::Closed { id } => self.conns.get(&id)?.progress.close(),
            Notice::Released { id } => {
                let conn = self.conns.remove(&id)?;
                conn.progress.close();
                self.by_qpn.remove(&conn.qp?.number());
            }
            Notice::Resolve { resolver, question, address, pkey, is_brief } => {
                self.resolve(resolver, question, (address, pkey), is_brief);
            }
        }
        Some(())
    }

    fn resolve(&self, resolver: u64, question: u64, to: (IpAddr, Option<PKey>), is_brief: bool) {
        let owner = self.owner.clone();
        let port = self.port;
        let answer = Box::new(move |answer| owner.post(port, &Call::Resolved { question, answer }));
        match self.resolvers.get(&resolver).and_then(Weak::upgrade) {
            Some(resolver) if is_brief => resolver.resolve_briefly(to.0, to.1, answer),
            Some(resolver) => resolver.resolve(to.0, to.1, answer),
            None => answer(Err("the IPoIB interface on its network has stopped".into())),
        }
    }
}

struct Worker(Arc<Mutex<State>>);

impl Service for Worker {
    fn step(&mut self, _now: Instant) -> Option<Instant> {
        None
    }

    fn on_notice(&mut self, notice: &ipc::Notice, _now: Instant) {
        let mut state = lock(&self.0);
        notice.read(state.port).and_then(|notice| state.take_notice(notice));
    }

    fn on_event(&mut self, event: &Event, _now: Instant) {
        let mut state = lock(&self.0);
        match event {
            Event::QueuePair { qpn, event: QpEvent::Established, .. } => {
                state.by_qpn.get(qpn).copied().into_iter().for_each(|id| state.establish(id));
            }
            Event::Fatal(error) => {
                std::mem::take(&mut state.conns).into_values().for_each(|it| it.lose_device(error));
                state.by_qpn.clear();
                state.backlogs.values().for_each(|backlog| backlog.signal.raise());
            }
            _ => {}
        }
    }
}
