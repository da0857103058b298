//! Hands each request to the agent that claims it, and each outcome to whoever waits for it.

use std::collections::BTreeMap;
use std::time::Instant;

use ferrib_verbs::runtime::earliest;
use ferrib_wire::internal::rmpp::is_rmpp;
use ferrib_wire::mad::smp::Capabilities;
use ferrib_wire::mad::{Mad, Method, Status};

use crate::agent::{AgentId, Owner};
use crate::cached_port::CachedPort;
use crate::engine::Engine;
use crate::internal::{Agent, Context};
use crate::{Address, Claim, Error};

struct Entry {
    claims: Vec<Claim>,
    agent: Box<dyn Agent>,
    capabilities: Capabilities,
}

pub(crate) struct Dispatcher {
    pub engine: Engine<Owner>,
    agents: BTreeMap<AgentId, Entry>,
}

impl Dispatcher {
    pub fn new(port: CachedPort, seed: u64) -> Self {
        Self { engine: Engine::new(port, seed), agents: BTreeMap::new() }
    }

    pub fn add(&mut self, id: AgentId, claims: Vec<Claim>, agent: Box<dyn Agent>) {
        self.agents.insert(id, Entry { claims, agent, capabilities: Capabilities::empty() });
    }

    pub fn remove(&mut self, id: AgentId) {
        self.agents.remove(&id);
        self.engine.cancel(|owner, _| owner.is_agent(id));
    }

    /// The port capabilities that stand for the agents.
    pub fn capabilities(&self) -> Capabilities {
        self.agents.values().fold(Capabilities::empty(), |all, entry| all | entry.capabilities)
    }

    /// The latest agent wins, so a user's agent takes over from a built-in one.
    pub fn find_agent(&self, mad: &Mad) -> Option<AgentId> {
        let claims = |entry: &Entry| entry.claims.iter().any(|claim| claim.covers(mad));
        self.agents.iter().rfind(|(_, entry)| claims(entry)).map(|(&id, _)| id)
    }

    fn call(&mut self, now: Instant, id: AgentId, act: impl FnOnce(&mut dyn Agent, &mut Context)) {
        if let Some(Entry { agent, capabilities, .. }) = self.agents.get_mut(&id) {
            act(
                &mut **agent,
                &mut Context { now, agent: id, engine: &mut self.engine, capabilities },
            );
        }
    }

    fn call_all(&mut self, now: Instant, mut act: impl FnMut(&mut dyn Agent, &mut Context)) {
        for (&id, Entry { agent, capabilities, .. }) in &mut self.agents {
            act(
                &mut **agent,
                &mut Context { now, agent: id, engine: &mut self.engine, capabilities },
            );
        }
    }

    /// Takes a MAD that the firmware has left to us.
    pub fn receive(&mut self, now: Instant, source: Address, mad: Mad) {
        if mad.base_version() != 1 {
            tracing::debug!("dropped a MAD of base version {} from {source}", mad.base_version());
            return;
        }
        let agent_id = self.find_agent(&mad);
        if agent_id.is_none() && !self.engine.expects(&source, &mad) {
            return self.refuse(now, source, &mad);
        }
        // The engine keeps responses, which come out in `deliver_outcomes`, and RMPP segments.
        let request = self.engine.receive(now, source, mad);
        if let (Some(request), Some(id)) = (request, agent_id) {
            self.call(now, id, |agent, cx| agent.receive(cx, request));
        }
    }

    /// As in Linux, a Get or Set that nobody serves is answered, and all else is dropped.
    fn refuse(&mut self, now: Instant, source: Address, mad: &Mad) {
        let segment = is_rmpp(mad) && !mad.rmpp().first();
        if matches!(mad.method(), Method::GET | Method::SET) && !segment {
            self.engine.send(now, source, mad.response(Status::UNSUPPORTED).into());
        }
    }

    /// Takes the port's new state. `asked` means that the subnet manager asked to reregister.
    pub fn port_changed(&mut self, now: Instant, port: CachedPort, asked: bool) {
        let old = std::mem::replace(&mut self.engine.port, port);
        let new = &self.engine.port;
        if asked || old != *new {
            let moved = (old.sm_lid, old.lid) != (new.sm_lid, new.lid) || old.pkeys != new.pkeys;
            let reregister = new.is_active() && (asked || moved || !old.is_active());
            self.call_all(now, |agent, cx| agent.port_changed(cx, reregister));
        }
    }

    /// Ends every request with `error`, and then every agent.
    pub fn fail(&mut self, now: Instant, error: Error) {
        self.engine.fail_all(&error);
        self.deliver_outcomes(now);
        self.agents.clear();
    }

    fn deliver_outcomes(&mut self, now: Instant) {
        while let Some((owner, id, outcome)) = self.engine.next_outcome() {
            match owner {
                Owner::Agent(agent) => self.call(now, agent, |it, cx| it.outcome(cx, id, outcome)),
                Owner::Caller(promise) => promise.fulfil(outcome),
            }
        }
    }

    /// Does what is due, and says when to come back.
    pub fn step(&mut self, now: Instant) -> Option<Instant> {
        self.engine.expire(now);
        self.deliver_outcomes(now);
        let mut next = None;
        self.call_all(now, |agent, cx| next = earliest(next, agent.step(cx)));
        if self.engine.has_outcome() { Some(now) } else { earliest(next, self.engine.deadline()) }
    }
}
