//! The owner's side of one client's connections.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Mutex, Weak};
use std::time::Instant;

use ferrib_inet::Network;
use ferrib_verbs::internal::ipc::{Notifier, Request, check_limit, encode, reply};
use ferrib_verbs::internal::services::{self, ServiceHandle};
use ferrib_verbs::{Error, Port, lock};
use ferrib_wire::cm::RejectReason;
use ferrib_wire::internal::cm::{CommId, SidrReply};
use ferrib_wire::{PKey, Qpn, ServiceId};

use super::resolver::{ClientResolver, Questions, Timer};
use super::{Call, Notice};
use crate::agent::{self, Agent, CmState, ConnContext, ConnectParams, DEFAULT_BACKLOG, Observer};
use crate::ats::{self, AtsClient, Reservation};
use crate::binding::Local;
use crate::internal::Resolver;
use crate::machine::{Admission, Offer};
use crate::progress::Progress;
use crate::{Cause, Peer};

/// One counts until its timewait is over.
const MAX_CONNECTIONS: usize = 16_384;
const MAX_SERVICES: usize = 1024;
const MAX_INTERFACES: usize = 64;
const MAX_ATS_RECORDS: usize = 256;

/// One of a client's connections, for `ferrib status`.
#[derive(Clone, Debug)]
pub struct ConnectionStatus {
    /// Its state in the protocol, such as `ESTABLISHED`.
    pub state: &'static str,
    /// Our QP, once it has one.
    pub qpn: Option<Qpn>,
    /// The other end, as far as that is known.
    pub peer: Peer,
}

/// A client's connections. A request that it has not taken has its listener's service ID.
type Conns = Mutex<BTreeMap<CommId, Option<ServiceId>>>;

/// Answers one client's requests on one port. Dropping it ends all that the client has had.
pub struct Session {
    port: Port,
    agent: Arc<Agent>,
    observer: Observer,
    /// Taken after the CM's lock.
    conns: Arc<Conns>,
    /// With how each is known, and whom a listener admits.
    services: BTreeMap<ServiceId, (Option<SocketAddr>, Option<Admission>)>,
    resolvers: BTreeMap<u64, Arc<ClientResolver>>,
    questions: Arc<Questions>,
    timer: Option<ServiceHandle>,
    reservations: Vec<(Reservation, Arc<AtsClient>)>,
}

impl Session {
    /// `notifier` is the client's, for this port.
    pub fn new(port: &Port, notifier: Notifier) -> crate::Result<Self> {
        let device = port.device();
        let agent = Agent::open(port)?;
        let conns = Arc::default();
        let runtime = device.runtime().clone();
        Ok(Self {
            port: port.clone(),
            observer: observer(&agent, Arc::downgrade(&conns), notifier.clone()),
            agent,
            conns,
            services: BTreeMap::new(),
            resolvers: BTreeMap::new(),
            questions: Questions::new(notifier, runtime, services::waker(device)),
            timer: None,
            reservations: Vec::new(),
        })
    }

    /// Its connections.
    pub fn connections(&self) -> Vec<ConnectionStatus> {
        self.agent
            .with(|state, _| lock(&self.conns).keys().filter_map(|&id| state.status(id)).collect())
    }

    /// The addresses or IDs of its services.
    pub fn services(&self) -> Vec<String> {
        let services = self.services.iter();
        services
            .map(|(id, (address, _))| address.map_or(id.to_string(), |it| it.to_string()))
            .collect()
    }

    /// Returns the reply. `has_qp` says whether a QP is the client's.
    pub fn serve(
        &mut self,
        request: &Request,
        has_qp: &dyn Fn(Qpn) -> bool,
    ) -> Result<Vec<u8>, Error> {
        let own = |qpn| if has_qp(qpn) { Ok(()) } else { Err(Cause::UnusableQp(qpn)) };
        match request.read()? {
            Call::Begin { params } => reply(
                params.offer.map_or(Ok(()), |it| own(it.qpn)).and_then(|()| self.begin(params)),
            ),
            Call::Prepare { id, offer } => reply(
                self.act(id, |state, _| Ok(state.prepare_external(id, &within_limits(offer))?.1)),
            ),
            Call::Accept { id, offer, data } => reply(self.act(id, |state, now| {
                own(offer.qpn)?;
                state.accept_external(now, id, &within_limits(offer), data).map(drop)
            })),
            Call::Reject { id, reason, data } => {
                self.apply(id, |cm, now| cm.reject(now, id, reason, data))
            }
            Call::Confirm { id } => self.apply(id, |state, _| state.confirm(id)),
            Call::Establish { id } => self.apply(id, |state, _| state.establish(id)),
            Call::Close { id } => self.apply(id, |state, now| state.fail(now, id, Cause::Closed)),
            Call::Take { id } => reply(_ = lock(&self.conns).get_mut(&id).map(Option::take)),
            Call::Bind { local, reply: answer } => reply(
                answer.map_or(Ok(()), |it| own(it.qpn())).and_then(|()| self.bind(local, answer)),
            ),
            Call::SetBacklog { service, limit } => {
                if let Some(&(_, Some(admission))) = self.services.get(&service) {
                    self.observe(service, admission, limit);
                }
                reply(())
            }
            Call::Withdraw { service } => {
                self.withdraw(service);
                reply(())
            }
            Call::SetResolver { resolver, networks } => {
                reply(self.set_resolver(resolver, &networks))
            }
            Call::Resolved { question, answer } => {
                self.questions.answer(question, answer);
                reply(())
            }
            Call::Reserve { pkey, address } => reply(self.reserve(pkey, address)),
            Call::Unreserve { key } => {
                let place = self.reservations.iter().position(|it| it.0.key == key);
                reply(_ = place.map(|place| self.reservations.swap_remove(place)))
            }
            Call::IsReserved { key } => {
                reply(AtsClient::open(&self.port).is_ok_and(|client| client.is_reserved(key)))
            }
        }
    }

    /// Acts on a connection, if it is the client's.
    fn act<T>(
        &self,
        id: CommId,
        act: impl FnOnce(&mut CmState, Instant) -> Result<T, Cause>,
    ) -> Result<T, Cause> {
        self.agent.with(|state, now| {
            let is_ours = lock(&self.conns).contains_key(&id);
            if is_ours { act(state, now) } else { Err(Cause::Closed) }
        })
    }

    /// The same, for a request that has no reply.
    fn apply(&self, id: CommId, act: impl FnOnce(&mut CmState, Instant)) -> Result<Vec<u8>, Error> {
        reply(self.act(id, |state, now| {
            act(state, now);
            Ok(())
        }))
    }

    fn begin(&self, mut params: ConnectParams) -> Result<CommId, Cause> {
        check_limit(lock(&self.conns).len(), MAX_CONNECTIONS, "connections")?;
        params.destination.check_private_data(params.offer.is_some(), &params.private_data)?;
        params.offer = params.offer.map(within_limits);
        params.options = params.options.within_limits();
        let progress = Progress::new(format!("a client cannot connect to {}", params.destination));
        let mut conn = ConnContext::connecting(progress, params);
        conn.observer = Some(self.observer.clone());
        self.agent.with(|state, _| {
            state.begin(conn).inspect(|&id| _ = lock(&self.conns).insert(id, None))
        })
    }

    fn bind(
        &mut self,
        local: Local,
        answer: Option<SidrReply>,
    ) -> Result<(ServiceId, Option<SocketAddr>), Cause> {
        check_limit(self.services.len(), MAX_SERVICES, "listeners and datagram services")?;
        self.agent.with(|state, _| {
            let (service, admission, address) = state.choose_service(local)?;
            match answer {
                Some(answer) => state.advertise(admission, answer.with_service_id(service)),
                None => state.observe(service, admission, DEFAULT_BACKLOG, &self.observer),
            }
            self.services.insert(service, (address, answer.is_none().then_some(admission)));
            Ok((service, address))
        })
    }

    fn observe(&self, service: ServiceId, admission: Admission, backlog: usize) {
        let backlog = backlog.clamp(1, MAX_CONNECTIONS);
        self.agent.with(|state, _| state.observe(service, admission, backlog, &self.observer));
    }

    fn withdraw(&mut self, service: ServiceId) {
        if self.services.remove(&service).is_none() {
            return;
        }
        self.agent.with(|state, now| {
            state.withdraw(now, service);
            let conns = lock(&self.conns).clone();
            for (id, _) in conns.into_iter().filter(|(_, listener)| *listener == Some(service)) {
                state.reject(now, id, RejectReason::INVALID_SERVICE_ID, [0; 148]);
            }
        });
    }

    fn set_resolver(&mut self, name: u64, networks: &[(IpAddr, u8)]) -> Result<(), Cause> {
        let networks =
            networks.iter().map(|&(address, prefix_len)| Network { address, prefix_len });
        let networks = Vec::from_iter(networks.filter(|network| network.problem().is_none()));
        if networks.is_empty() {
            self.resolvers.remove(&name);
            return Ok(());
        }
        if !self.resolvers.contains_key(&name) {
            check_limit(self.resolvers.len(), MAX_INTERFACES, "IPoIB interfaces")?;
        }
        let questions = self.questions.clone();
        self.timer
            .get_or_insert_with(|| services::start(self.port.device(), Timer(questions.clone())));
        let new = || Arc::new(ClientResolver { name, networks: Mutex::default(), questions });
        let resolver = self.resolvers.entry(name).or_insert_with(new);
        *lock(&resolver.networks) = networks;
        let resolver: Weak<dyn Resolver> = Arc::<ClientResolver>::downgrade(resolver);
        self.agent.with(|state, _| state.add_resolver(&resolver));
        Ok(())
    }

    fn reserve(&mut self, pkey: PKey, address: IpAddr) -> Result<ats::Key, Cause> {
        check_limit(self.reservations.len(), MAX_ATS_RECORDS, "ATS addresses")?;
        let client = AtsClient::open(&self.port)?;
        let reservation = client.reserve(pkey, address)?;
        let key = reservation.key;
        self.reservations.push((reservation, client));
        Ok(key)
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        Vec::from_iter(self.services.keys().copied()).into_iter().for_each(|it| self.withdraw(it));
        let ids = Vec::from_iter(lock(&self.conns).keys().copied());
        // One at a time, so that other clients get the lock in between.
        ids.into_iter()
            .for_each(|id| _ = self.apply(id, |cm, now| cm.fail(now, id, Cause::Closed)));
    }
}

fn within_limits(offer: Offer) -> Offer {
    Offer { options: offer.options.within_limits(), ..offer }
}

/// Tells a client what happens to its connections.
fn observer(agent: &Agent, conns: Weak<Conns>, notifier: Notifier) -> Observer {
    use agent::Notice::{Closed, Ended, Established, Located, Released, Replied, Requested};

    let refuse = agent.refuser();
    Arc::new(move |id, notice| {
        let Some(conns) = conns.upgrade() else { return };
        let mut conns = lock(&conns);
        notifier.send(&match notice {
            Requested(..) if conns.len() >= MAX_CONNECTIONS || notifier.is_congested() => {
                return refuse(id);
            }
            Requested(request, route, _) => {
                conns.insert(id, Some(request.service_id()));
                Notice::Requested { id, request: *request, route }
            }
            _ if !conns.contains_key(&id) => return,
            Replied(reply, route, qp_params) => {
                Notice::Replied { id, reply: *reply, route, qp_params }
            }
            Located(reply, route) => Notice::Located { id, reply: *reply, route },
            Established => Notice::Established { id },
            Ended(error) => Notice::Ended { id, cause: encode(error.cause()) },
            Closed => Notice::Closed { id },
            Released => {
                conns.remove(&id);
                Notice::Released { id }
            }
            agent::Notice::Routed(..) | agent::Notice::LookedUp(_) => return,
        });
    })
}
