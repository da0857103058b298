//! The handle through which everything in a process shares a port's QP0 and QP1.

use std::fmt;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use crossbeam_channel::Sender;
use ferrib_verbs::internal;
use ferrib_verbs::internal::services::{self, ServiceHandle};
use ferrib_verbs::runtime::Runtime;
use ferrib_verbs::{Port, lock};
use ferrib_wire::PKey;
use ferrib_wire::internal::rmpp::has_rmpp;
use ferrib_wire::mad::{Mad, Method, Status};

use crate::agent::AgentId;
use crate::cached_port::CachedPort;
use crate::engine::{Destination, QUEUE_LIMIT};
use crate::held::Call;
use crate::internal::{Agent, Context, PendingExt};
use crate::sa::LeaseCommand;
use crate::service::{Command, MadService};
use crate::{Address, Claim, Error, Inbox, Message, Pending, Received, Result, Retry, Summary};

/// Sends and serves management datagrams on one port. Clones share it.
///
/// While it is open, the port answers counter queries, and refuses at once what nobody serves.
#[derive(Clone)]
pub struct MadPort(Arc<Shared>);

struct Shared {
    service: ServiceHandle,
    commands: Sender<Command>,
    port: Port,
    cached: Arc<Mutex<CachedPort>>,
    claims: Mutex<Vec<(AgentId, Claim)>>,
    last_id: AtomicU64,
    /// The upper half of the transaction IDs of the latest client, or else of our own.
    last_prefix: AtomicU32,
}

impl MadPort {
    /// The management side of `port`. Every call for the same port gives the same one.
    pub fn open(port: &Port) -> Result<Self> {
        let shared = services::shared(port.device(), port.number(), || {
            let (commands, inbox) = crossbeam_channel::unbounded();
            let seed = port.device().runtime().random();
            let service = MadService::new(services::detached(port), inbox, seed)?;
            let cached = service.shared_cache();
            let service = services::start(port.device(), service);
            let port = services::detached(port);
            Ok::<_, Error>(Shared {
                service,
                commands,
                port,
                cached,
                claims: Default::default(),
                // The owner of a held adapter may remember those of a port that was closed.
                last_id: (seed >> 1).into(),
                last_prefix: ((seed >> 32) as u32).into(),
            })
        })?;
        services::keep(port, shared.clone());
        Ok(Self(shared))
    }

    /// Gives this port back while it is open. A request that held it would keep it open.
    pub(crate) fn weak(&self) -> impl Fn() -> Option<Self> + Send + use<> {
        let shared = Arc::downgrade(&self.0);
        move || shared.upgrade().map(Self)
    }

    /// The port.
    pub fn port(&self) -> &Port {
        &self.0.port
    }

    /// Sends a request under a new transaction ID, and repeats it for about 8 s.
    ///
    /// A response whose status is not zero is an [`Error::Status`]. For a directed SMP, `to` is
    /// [`Address::DIRECTED`].
    pub fn request(&self, to: &Address, request: impl Into<Message>) -> Pending<Received> {
        self.request_with(to, request, Retry::default())
    }

    /// [`request`](Self::request), repeated as `retry` says.
    pub fn request_with(
        &self,
        to: &Address,
        request: impl Into<Message>,
        retry: Retry,
    ) -> Pending<Received> {
        self.ask(Destination::Port(*to), request.into(), retry)
    }

    /// [`request_with`](Self::request_with), which gives the response whatever its status is.
    pub fn exchange(
        &self,
        to: &Address,
        request: impl Into<Message>,
        retry: Retry,
    ) -> Pending<Received> {
        self.start(Destination::Port(*to), request.into(), retry)
    }

    pub(crate) fn ask(&self, to: Destination, request: Message, retry: Retry) -> Pending<Received> {
        let summary = Summary::from(request.mad());
        if request.mad().method().is_response() {
            let problem = "nothing answers a response. Use `send`";
            let error = Error::Unsendable { request: summary, problem };
            return Pending::ready(self.runtime(), Err(error));
        }
        self.start(to, request, retry).map(move |response| response?.accepted(summary))
    }

    fn start(&self, to: Destination, request: Message, retry: Retry) -> Pending<Received> {
        if let Err(error) = self.admit(&request) {
            return Pending::ready(self.runtime(), Err(error));
        }
        let (promise, pending) = Pending::new(self.runtime());
        self.command(Command::Request { to, request: Box::new(request), retry, promise });
        pending.lasting(retry.longest())
    }

    /// Sends a message once, under its own transaction ID. Success means only that it is queued.
    pub fn send(&self, to: &Address, message: impl Into<Message>) -> Result<()> {
        let message = message.into();
        self.admit(&message)?;
        self.command(Command::Send { to: *to, message: Box::new(message) });
        Ok(())
    }

    fn admit(&self, message: &Message) -> Result<()> {
        let class = message.mad().class();
        if class.is_smp() {
            self.require_infiniband("an SMP")?;
        }
        if message.is_long() && !has_rmpp(class) {
            let problem = "its class has no RMPP, so it must fit in one MAD";
            return Err(Error::Unsendable { request: message.mad().into(), problem });
        }
        self.port().device().check()?;
        if self.0.commands.len() < QUEUE_LIMIT { Ok(()) } else { Err(Error::Overloaded) }
    }

    /// Receives the requests that `claim` names, for as long as the inbox is kept.
    ///
    /// Answer each with [`send`](Self::send), to its [`source`](Received::source). A request whose
    /// answer is slow or lost arrives again, under the same transaction ID.
    pub fn listen(&self, claim: Claim) -> Result<Inbox<Received>> {
        if let Some(problem) = claim.problem() {
            return Err(Error::BadClaim { class: claim.class, problem });
        }
        let (inbox_sender, inbox) = Inbox::new(self.runtime())?;
        let agent = move |cx: &mut Context<'_>, request: Received| {
            let mad = *request.mad();
            let source = request.source;
            let size = request.message().data().len();
            // A Send has no answer, and the answer to a trap would mean that it was heard.
            if !inbox_sender.push(request, size)
                && !matches!(mad.method(), Method::SEND | Method::TRAP)
            {
                cx.send(&source, mad.response(Status::BUSY));
            }
        };
        Ok(inbox.holding(self.serve(claim, agent)?))
    }

    pub(crate) fn serve_all(&self, claims: Vec<Claim>, agent: impl Agent) -> Result<Registration> {
        if claims.iter().any(|claim| claim.class.is_smp()) {
            self.require_infiniband("an SMP agent")?;
        }
        let id = self.unique_id();
        self.claim(id, &claims)?;
        // First, so that it misses nothing that the owner of a held adapter passes on.
        let registration = self.add(id, claims.clone(), agent);
        if let Some(owner) = internal::owner(self.port().device()) {
            owner.call::<Result<()>>(self.port().number(), &Call::Claim { id, claims })??;
        }
        Ok(registration)
    }

    /// Keeps others in this process, and its clients, from claiming the same.
    pub(crate) fn claim(&self, id: AgentId, claims: &[Claim]) -> Result<()> {
        let mut taken = lock(&self.0.claims);
        let is_taken = |claim: &&Claim| taken.iter().any(|(_, other)| other.overlaps(claim));
        if let Some(claim) = claims.iter().find(is_taken) {
            return Err(Error::Claimed(claim.class));
        }
        taken.extend(claims.iter().map(|&claim| (id, claim)));
        Ok(())
    }

    pub(crate) fn unclaim(&self, id: AgentId) {
        if let Some(owner) = internal::owner(self.port().device()) {
            owner.post(self.port().number(), &Call::Unclaim { id });
        }
        lock(&self.0.claims).retain(|&(other, _)| other != id);
    }

    /// Runs an agent without keeping others from claiming the same. In a client it hears nothing.
    pub(crate) fn add(&self, id: AgentId, claims: Vec<Claim>, agent: impl Agent) -> Registration {
        self.command(Command::Add { id, claims, agent: Box::new(agent) });
        Registration { port: self.clone(), id }
    }

    /// A caller can learn that the port is ACTIVE before the control task does.
    pub(crate) fn cached(&self) -> Result<CachedPort> {
        let cached = lock(&self.0.cached).clone();
        if cached.is_active() { Ok(cached) } else { crate::firmware::read_port(self.port()) }
    }

    /// Has the port's own firmware answer `request`.
    pub(crate) fn ask_firmware(&self, request: &Mad) -> Result<Mad> {
        let response = crate::firmware::try_answer(self.port(), request, false)?;
        let response = response.unwrap_or(request.response(Status::UNSUPPORTED));
        let source = Address::from_lid(lock(&self.0.cached).lid);
        Ok(*Received { message: response.into(), source }.accepted(request.into())?.mad())
    }

    pub(crate) fn runtime(&self) -> &Runtime {
        self.port().device().runtime()
    }

    /// Never zero, which is the number of the built-in agent.
    pub(crate) fn unique_id(&self) -> u64 {
        self.0.last_id.fetch_add(1, Ordering::Relaxed) + 1
    }

    /// The upper half of a new client's transaction IDs.
    pub(crate) fn unique_prefix(&self) -> u32 {
        self.0.last_prefix.fetch_add(1, Ordering::Relaxed).wrapping_add(1)
    }

    pub(crate) fn wake(&self) {
        self.0.service.wake();
    }

    pub(crate) fn lease_command(&self, command: LeaseCommand) {
        self.command(Command::Lease(command));
    }

    /// A command that cannot be delivered is dropped, which ends whoever waits for it.
    pub(crate) fn command(&self, command: Command) {
        _ = self.0.commands.send(command);
        self.wake();
    }
}

/// What ferrib's other protocols need of a [`MadPort`].
pub trait MadPortExt {
    /// Runs `agent` on the control task, and gives it the requests that `claim` names.
    fn serve(&self, claim: Claim, agent: impl Agent) -> Result<Registration>;

    /// The address in the form that verbs take. On Ethernet it lacks the MAC address.
    fn route(&self, to: &Address) -> Result<ferrib_verbs::Address>;

    /// The entry of the port's table with our best membership of the partition of `pkey`.
    fn pkey_index(&self, pkey: PKey) -> Result<u16>;

    /// An entry of the port's partition table; zero if there is none.
    fn pkey_at(&self, index: u16) -> Result<PKey>;

    /// Refuses an Ethernet port, in words that name `operation`.
    fn require_infiniband(&self, operation: &'static str) -> Result<()>;

    /// Shows `observer`, until it is dropped, each MAD that crosses QP0 or QP1, as a whole packet.
    fn observe(&self, observer: &Arc<crate::internal::Observer>);
}

impl MadPortExt for MadPort {
    fn serve(&self, claim: Claim, agent: impl Agent) -> Result<Registration> {
        self.serve_all(vec![claim], agent)
    }

    fn route(&self, to: &Address) -> Result<ferrib_verbs::Address> {
        Ok(crate::queues::route(self.port(), &self.cached()?, to))
    }

    fn pkey_index(&self, pkey: PKey) -> Result<u16> {
        Ok(self.cached()?.membership(pkey)?.0)
    }

    fn pkey_at(&self, index: u16) -> Result<PKey> {
        Ok(self.cached()?.pkeys.get(usize::from(index)).copied().unwrap_or_default())
    }

    fn require_infiniband(&self, operation: &'static str) -> Result<()> {
        lock(&self.0.cached).require_infiniband(operation)
    }

    fn observe(&self, observer: &Arc<crate::internal::Observer>) {
        self.command(Command::Observe(Arc::downgrade(observer)));
    }
}

impl fmt::Debug for MadPort {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("MadPort").field(&self.0.port).finish()
    }
}

/// Keeps an agent running.
#[derive(Debug)]
#[must_use = "the agent stops when its registration is dropped"]
pub struct Registration {
    port: MadPort,
    id: AgentId,
}

impl Registration {
    /// The port that the agent runs on.
    pub fn port(&self) -> &MadPort {
        &self.port
    }

    /// Asks for a step of the agent soon.
    pub fn wake(&self) {
        self.port.wake();
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        self.port.unclaim(self.id);
        self.port.command(Command::Remove(self.id));
    }
}
