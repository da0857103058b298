//! Agents: the state machines that serve requests on the control task.

use std::time::Instant;

use ferrib_wire::mad::smp::Capabilities;
use ferrib_wire::mad::{Class, Mad, Method};

use crate::cached_port::CachedPort;
use crate::engine::{Destination, Engine};
use crate::pending::Promise;
use crate::{Address, Message, Received, Result, Retry};

/// Later agents have higher numbers.
pub(crate) type AgentId = u64;

/// Who waits for a request.
pub(crate) enum Owner {
    Agent(AgentId),
    Caller(Promise<Received>),
}

impl Owner {
    pub fn is_agent(&self, id: AgentId) -> bool {
        matches!(*self, Self::Agent(agent) if agent == id)
    }
}

/// Which requests an agent serves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Claim {
    pub(crate) class: Class,
    oui: Option<u32>,
    /// Bit n stands for method n.
    methods: u128,
}

ferrib_verbs::internal::codec!(struct Claim { class, oui, methods });

impl Claim {
    /// Every request of `class`.
    pub const fn class(class: Class) -> Self {
        Self { class, oui: None, methods: u128::MAX }
    }

    /// Every request of a vendor class, 0x30 to 0x4F, that carries `oui`.
    pub const fn vendor(class: Class, oui: u32) -> Self {
        Self { oui: Some(oui), ..Self::class(class) }
    }

    /// Only those of the requests that have one of `methods`.
    #[must_use]
    pub fn methods(self, methods: impl IntoIterator<Item = Method>) -> Self {
        Self { methods: methods.into_iter().fold(0, |mask, method| mask | bit(method)), ..self }
    }

    /// Why no request could ever match it.
    pub(crate) fn problem(&self) -> Option<&'static str> {
        match self.oui {
            Some(_) if !self.class.has_oui() => Some("only the classes 0x30 to 0x4F carry an OUI"),
            Some(0x100_0000..) => Some("an OUI has 24 bits"),
            _ => (self.methods == 0).then_some("the claim names no method of a request"),
        }
    }

    pub(crate) fn covers(&self, mad: &Mad) -> bool {
        let oui = self.oui.is_none_or(|oui| mad.oui() == oui);
        mad.class() == self.class && oui && self.methods & bit(mad.method()) != 0
    }

    pub(crate) fn overlaps(&self, other: &Self) -> bool {
        let oui = self.oui.zip(other.oui).is_none_or(|(a, b)| a == b);
        self.class == other.class && oui && self.methods & other.methods != 0
    }
}

fn bit(method: Method) -> u128 {
    1u128.checked_shl(method.get().into()).unwrap_or(0)
}

/// A state machine with no I/O and no clock. It never blocks.
pub trait Agent: Send + 'static {
    /// Takes a request that it has claimed.
    fn receive(&mut self, cx: &mut Context<'_>, request: Received);

    /// Takes the outcome of its own request with the transaction ID `id`.
    fn outcome(&mut self, _cx: &mut Context<'_>, _id: u64, _outcome: Result<Received>) {}

    /// Learns that the port changed. With `reregister`, the SA may have forgotten it.
    fn port_changed(&mut self, _cx: &mut Context<'_>, _reregister: bool) {}

    /// Does what is due, and says when it next has work. It runs after each of the above.
    fn step(&mut self, _cx: &mut Context<'_>) -> Option<Instant> {
        None
    }
}

impl<F: FnMut(&mut Context<'_>, Received) + Send + 'static> Agent for F {
    fn receive(&mut self, cx: &mut Context<'_>, request: Received) {
        self(cx, request);
    }
}

/// What an agent can see and do.
pub struct Context<'a> {
    pub(crate) now: Instant,
    pub(crate) agent: AgentId,
    pub(crate) engine: &'a mut Engine<Owner>,
    pub(crate) capabilities: &'a mut Capabilities,
}

impl Context<'_> {
    /// The time.
    pub fn now(&self) -> Instant {
        self.now
    }

    /// Sends a message that expects no answer.
    pub fn send(&mut self, to: &Address, message: impl Into<Message>) {
        self.engine.send(self.now, *to, message.into());
    }

    /// Sends `response` to whoever sent `request`.
    pub fn respond(&mut self, request: &Received, response: impl Into<Message>) {
        self.send(&request.source, response);
    }

    /// Sets the port capabilities that stand for this agent, for as long as it runs.
    pub fn advertise(&mut self, capabilities: Capabilities) {
        *self.capabilities = capabilities;
    }

    pub(crate) fn port(&self) -> &CachedPort {
        &self.engine.port
    }

    /// Starts a request, whose outcome goes to [`Agent::outcome`] with the returned ID.
    pub(crate) fn request(&mut self, to: Destination, mad: Mad, retry: Retry) -> u64 {
        self.engine.request(self.now, to, mad.into(), retry, Owner::Agent(self.agent))
    }

    /// Repeats no more those of this agent's requests whose IDs `unwanted` picks.
    pub(crate) fn cancel(&mut self, unwanted: impl Fn(u64) -> bool) {
        self.engine.cancel(|owner, id| owner.is_agent(self.agent) && unwanted(id));
    }
}
