//! Runs a port's dispatcher on the control task, between its queues and its users.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, Sender};
use ferrib_verbs::internal::{self, ipc, services::Service};
use ferrib_verbs::runtime::earliest;
use ferrib_verbs::{Event, Port, PortChange, lock};
use ferrib_wire::Lid;
use ferrib_wire::internal::{DirectedRoute, Hop};
use ferrib_wire::mad::smp::{Capabilities, PortState};
use ferrib_wire::mad::{Class, Mad, Method};

use crate::agent::{AgentId, Owner};
use crate::cached_port::CachedPort;
use crate::dispatch::Dispatcher;
use crate::engine::{Destination, QUEUE_LIMIT};
use crate::held::{Call, Client, Clients, OwnerLink};
use crate::internal::Agent;
use crate::pending::Promise;
use crate::queues::Queues;
use crate::sa::{LeaseCommand, LeaseRenewal};
use crate::trace::{Direction, Observer, Observers};
use crate::{Address, Claim, Error, Message, Received, Result, Retry, firmware};

/// How much of each kind of work one step does, so that a flood starves no other service.
const BATCH: usize = 64;
/// Not every adapter raises an event when its link comes up.
const LINK_POLL: Duration = Duration::from_secs(1);
const CAPABILITIES_RETRY: Duration = Duration::from_secs(1);
/// When the port is closed, the last MADs get this many pauses in which to leave.
const DRAIN_ROUNDS: u32 = 100;
const DRAIN_PAUSE: Duration = Duration::from_micros(500);
/// Directed routes treat the port as an adapter's.
const IS_SWITCH: bool = false;

pub(crate) enum Command {
    Send { to: Address, message: Box<Message> },
    Request { to: Destination, request: Box<Message>, retry: Retry, promise: Promise<Received> },
    Add { id: AgentId, claims: Vec<Claim>, agent: Box<dyn Agent> },
    Remove(AgentId),
    Lease(LeaseCommand),
    Observe(Weak<Observer>),
    AddClient(u32, Weak<Client>),
}

/// The way to the wire.
enum Link {
    /// This process has the queue pairs, and the built-in agent [`LeaseRenewal`].
    Queues(Box<Queues>, Sender<LeaseCommand>),
    Owner(Box<OwnerLink>),
}

impl Link {
    fn has_room(&self) -> bool {
        if let Self::Queues(queues, _) = self { queues.has_room() } else { true }
    }

    fn is_drained(&self) -> bool {
        match self {
            Self::Queues(queues, _) => queues.is_drained(),
            Self::Owner(owner) => owner.is_drained(),
        }
    }
}

pub(crate) struct MadService {
    port: Port,
    link: Link,
    clients: Clients,
    dispatcher: Dispatcher,
    commands: Receiver<Command>,
    shared_cache: Arc<Mutex<CachedPort>>,
    /// When the port must next be read.
    refresh: Option<Instant>,
    /// Whether the SA may have forgotten the port since it was last read.
    reregister: bool,
    advertised: Capabilities,
    /// When to try again, after the firmware has refused to change them.
    advertise_at: Option<Instant>,
    observers: Observers,
    /// On Ethernet, MADs that wait for a neighbour's address.
    unresolved: VecDeque<(Address, Mad)>,
}

impl MadService {
    /// `seed` is for its transaction IDs.
    pub fn new(port: Port, commands: Receiver<Command>, seed: u64) -> Result<Self> {
        let cached = firmware::read_port(&port)?;
        let runtime = port.device().runtime();
        let (link, dispatcher) = if let Some(owner) = internal::owner(port.device()) {
            let (link, prefix) = OwnerLink::open(owner, port.number())?;
            let seed = u64::from(prefix) << 32 | u64::from(seed as u32);
            (Link::Owner(Box::new(link)), Dispatcher::new(cached.clone(), seed))
        } else {
            let mut dispatcher = Dispatcher::new(cached.clone(), seed);
            let (lease_commands, received) = crossbeam_channel::unbounded();
            let reports = Claim::class(Class::SA).methods([Method::REPORT]);
            dispatcher.add(0, vec![reports], Box::new(LeaseRenewal::new(received)));
            (Link::Queues(Box::new(Queues::open(port.clone())?), lease_commands), dispatcher)
        };
        Ok(Self {
            link,
            clients: Clients::default(),
            dispatcher,
            commands,
            shared_cache: Arc::new(Mutex::new(cached)),
            // Events from before the first step are not seen.
            refresh: Some(runtime.now()),
            reregister: false,
            advertised: Capabilities::empty(),
            advertise_at: None,
            observers: Observers::default(),
            unresolved: VecDeque::new(),
            port,
        })
    }

    pub fn shared_cache(&self) -> Arc<Mutex<CachedPort>> {
        self.shared_cache.clone()
    }

    fn read_port(&mut self, now: Instant) {
        match firmware::read_port(&self.port) {
            Ok(cached) => {
                self.refresh = (cached.state == PortState::DOWN).then(|| now + LINK_POLL);
                lock(&self.shared_cache).clone_from(&cached);
                let reregister = std::mem::take(&mut self.reregister);
                self.dispatcher.port_changed(now, cached, reregister);
            }
            Err(error) => {
                tracing::debug!("{error}");
                self.refresh = Some(now + LINK_POLL);
            }
        }
    }

    fn take_commands(&mut self, now: Instant) {
        let commands: Vec<_> = self.commands.try_iter().take(self.commands.len()).collect();
        // The caller may have seen the port become ACTIVE before its event reached us.
        let may_be_stale = !commands.is_empty() && !self.dispatcher.engine.port.is_active();
        if may_be_stale || self.refresh.is_some_and(|due| due <= now) {
            self.read_port(now);
        }
        for command in commands {
            let engine = &mut self.dispatcher.engine;
            match command {
                Command::Send { to, message } => engine.send(now, to, *message),
                Command::Request { to, request, retry, promise } => {
                    engine.request(now, to, *request, retry, Owner::Caller(promise));
                }
                Command::Add { id, claims, agent } => self.dispatcher.add(id, claims, agent),
                Command::Remove(id) => self.dispatcher.remove(id),
                Command::AddClient(prefix, client) => self.clients.add(prefix, client),
                Command::Observe(observer) => {
                    self.observers.add(observer);
                    if let Link::Owner(owner) = &self.link {
                        owner.post(&Call::Observe);
                    }
                }
                Command::Lease(command) => match &mut self.link {
                    Link::Queues(_, lease_commands) => _ = lease_commands.send(command),
                    Link::Owner(owner) => owner.lease_command(command),
                },
            }
        }
    }

    /// Delivers a batch of received MADs. Returns whether more may be waiting.
    fn receive(&mut self, now: Instant) -> bool {
        for _ in 0..BATCH {
            let queues = match &mut self.link {
                Link::Queues(queues, _) => queues,
                Link::Owner(owner) => {
                    let received = owner.received.drain(..);
                    received.for_each(|(source, mad)| self.dispatcher.receive(now, source, mad));
                    return false;
                }
            };
            let Some((source, mut mad)) = queues.receive() else { return false };
            // An agent that was added before this MAD came must not miss it.
            if !self.commands.is_empty() {
                self.take_commands(now);
            }
            self.observers.show(&self.dispatcher.engine.port, Direction::Received, &source, &mad);
            let hop = match mad.class() {
                Class::SMP_DIRECTED => mad.route_incoming(self.port.number(), IS_SWITCH),
                _ => Hop::Local,
            };
            // An adapter forwards nothing.
            if hop == Hop::Local {
                self.deliver(now, source, mad, true);
            }
        }
        true
    }

    /// Gives a MAD to the firmware's agents, or else to a client or to ours.
    fn deliver(&mut self, now: Instant, source: Address, mad: Mad, from_wire: bool) {
        match firmware::try_answer(&self.port, &mad, from_wire) {
            Ok(Some(response)) => self.dispatcher.engine.send(now, source, response.into()),
            Ok(None) => {
                let engine = &self.dispatcher.engine;
                if engine.expects(&source, &mad)
                    || !self.clients.deliver(source, mad, engine.port.sm_lid)
                {
                    self.dispatcher.receive(now, source, mad);
                }
            }
            Err(error) if from_wire => tracing::debug!("{error}"),
            Err(error) => self.send_failed(mad, error),
        }
    }

    fn send_failed(&mut self, mad: Mad, error: Error) {
        self.clients.send_failed(mad, &error);
        self.dispatcher.engine.send_failed(&mad, error);
    }

    /// Says whether anything was taken from the outbox.
    fn transmit(&mut self, now: Instant) -> bool {
        for _ in 0..self.unresolved.len() {
            if self.link.has_room()
                && let Some((to, mad)) = self.unresolved.pop_front()
            {
                self.send_or_fail(now, &to, mad);
            }
        }
        let mut count = 0;
        while count < BATCH
            && self.link.has_room()
            && let Some((to, mad)) =
                self.dispatcher.engine.next_transmit().or_else(|| self.clients.next_transmit())
        {
            self.send_or_fail(now, &to, mad);
            count += 1;
        }
        count > 0
    }

    fn send_or_fail(&mut self, now: Instant, to: &Address, mad: Mad) {
        if let Err(error) = self.send(now, to, mad) {
            self.send_failed(mad, error);
        }
    }

    fn send(&mut self, now: Instant, to: &Address, mut mad: Mad) -> Result<()> {
        let queues = match &mut self.link {
            Link::Queues(queues, _) => queues,
            Link::Owner(owner) => {
                owner.post(&Call::Send { to: *to, mad });
                return Ok(());
            }
        };
        let start = if mad.returning() { mad.route_dlid() } else { mad.route_slid() };
        if mad.class() == Class::SMP_DIRECTED && start == Lid::PERMISSIVE {
            match mad.route_outgoing(IS_SWITCH) {
                Hop::Local => {
                    self.deliver(now, Address::DIRECTED, mad, false);
                    return Ok(());
                }
                Hop::Port(port) if port == self.port.number() => {}
                _ => {
                    let problem = "its directed route does not start at this port";
                    return Err(Error::Unsendable { request: (&mad).into(), problem });
                }
            }
        }
        let cached = &self.dispatcher.engine.port;
        if queues.send(cached, to, &mad)? {
            self.observers.show(cached, Direction::Sent, to, &mad);
        } else if self.unresolved.len() < QUEUE_LIMIT {
            self.unresolved.push_back((*to, mad));
        }
        Ok(())
    }

    fn advertise(&mut self, wanted: Capabilities, now: Instant) {
        let old = self.advertised;
        let is_retry = self.advertise_at.take().is_some();
        if old == wanted {
            return;
        }
        match internal::set_capabilities(&self.port, wanted - old, old - wanted) {
            Ok(()) => self.advertised = wanted,
            Err(error) => {
                if !is_retry {
                    tracing::warn!("{error}; trying again");
                }
                self.advertise_at = Some(now + CAPABILITIES_RETRY);
            }
        }
    }
}

impl Service for MadService {
    fn step(&mut self, now: Instant) -> Option<Instant> {
        self.take_commands(now);
        if let Err(error) = self.port.device().check() {
            let error = error.into();
            if let Link::Owner(owner) = &mut self.link {
                owner.fail(&error);
            }
            self.dispatcher.fail(now, error);
            return None;
        }
        let may_have_more = self.receive(now);
        if let Link::Queues(queues, _) = &mut self.link {
            queues.arm();
        }
        let next = self.dispatcher.step(now);
        if self.advertise_at.is_none_or(|due| due <= now) {
            self.advertise(self.dispatcher.capabilities(), now);
        }
        if self.dispatcher.engine.take_sa_was_silent() {
            self.refresh = Some(now);
        }
        let sent = self.transmit(now);
        if sent || may_have_more {
            Some(now)
        } else {
            earliest(next, earliest(self.refresh, self.advertise_at))
        }
    }

    fn on_notice(&mut self, notice: &ipc::Notice, _now: Instant) {
        if let (Link::Owner(owner), Some(notice)) =
            (&mut self.link, notice.read(self.port.number()))
            && let Some((mad, error)) = owner.take_notice(notice, &mut self.observers)
        {
            self.dispatcher.engine.send_failed(&mad, error);
        }
    }

    fn on_event(&mut self, event: &Event, now: Instant) {
        if let Event::Port { port, change, .. } = *event
            && port == self.port.number()
        {
            self.refresh = Some(now);
            self.reregister |= matches!(change, PortChange::ClientReregister | PortChange::Active);
        }
    }
}

impl Drop for MadService {
    /// Sends what is still queued, such as a disconnect or the withdrawal of a record.
    fn drop(&mut self) {
        let runtime = self.port.device().runtime().clone();
        for _ in 0..DRAIN_ROUNDS {
            let now = runtime.now();
            let idle = self.step(now).is_none_or(|next| next > now);
            if self.port.device().check().is_err() {
                return;
            }
            if idle && self.link.is_drained() {
                break;
            }
            runtime.pause(DRAIN_PAUSE);
        }
        self.advertise(Capabilities::empty(), runtime.now());
    }
}
