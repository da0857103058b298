//! The owner's side of one client's management datagrams.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use ferrib_verbs::internal::ipc::{Notifier, Request, check_limit, reply};
use ferrib_verbs::lock;
use ferrib_wire::mad::Mad;

use super::{Call, Client, Notice};
use crate::engine::QUEUE_LIMIT;
use crate::internal::{MadPortExt, Observer};
use crate::pending::Promise;
use crate::sa::{LeaseCommand, LeaseRequests};
use crate::service::Command;
use crate::{Claim, MadPort, Result};

/// Of groups, records and subscriptions. One counts until it has been withdrawn.
const MAX_LEASES: usize = 1024;
const MAX_CLAIMS: usize = 256;

/// Answers one client's requests on one port. Dropping it withdraws all that the client has held.
pub struct Session {
    port: MadPort,
    client: Arc<Client>,
    prefix: u32,
    /// The port's IDs of the client's agents and leases, by the client's.
    agents: BTreeMap<u64, u64>,
    leases: BTreeMap<u64, u64>,
    /// Has a clone for each lease that is being withdrawn.
    withdrawals: Arc<()>,
    observer: Option<Arc<Observer>>,
}

impl Session {
    /// `notifier` is the client's, for this port.
    pub fn new(port: &MadPort, notifier: Notifier) -> Self {
        let client = Arc::new(Client {
            notifier,
            claims: Default::default(),
            outbox: Default::default(),
            wants_reports: false.into(),
        });
        let prefix = port.unique_prefix();
        port.command(Command::AddClient(prefix, Arc::downgrade(&client)));
        Self {
            port: port.clone(),
            client,
            prefix,
            agents: BTreeMap::new(),
            leases: BTreeMap::new(),
            withdrawals: Arc::default(),
            observer: None,
        }
    }

    /// How many groups, records and subscriptions it holds.
    pub fn leases(&self) -> usize {
        self.leases.len()
    }

    /// Returns the reply.
    pub fn serve(&mut self, request: &Request) -> ferrib_verbs::Result<Vec<u8>> {
        match request.read()? {
            Call::Open => return reply(self.prefix),
            Call::IsDrained => return reply(lock(&self.client.outbox).is_empty()),
            Call::Claim { id, claims } => return reply(self.claim(id, claims)),
            Call::Unclaim { id } => self.unclaim(id),
            Call::Send { to, mad } => {
                let mut outbox = lock(&self.client.outbox);
                // Past the limit, MADs are lost, as on a wire.
                if outbox.len() < QUEUE_LIMIT {
                    outbox.push_back((to, mad));
                }
                self.port.wake();
            }
            Call::Hold { id, store, withdraw } => self.hold(id, store, withdraw),
            Call::Release { id } => self.release(id),
            Call::Listen => self.client.wants_reports.store(true, Ordering::Relaxed),
            Call::Observe if self.observer.is_some() => {}
            Call::Observe => {
                let notifier = self.client.notifier.clone();
                let show =
                    move |bytes: &[u8]| notifier.offer(&Notice::Packet { bytes: bytes.into() });
                self.port.observe(self.observer.insert(Arc::new(show)));
            }
        }
        reply(())
    }

    fn claim(&mut self, id: u64, claims: Vec<Claim>) -> Result<()> {
        self.unclaim(id);
        let held: usize = lock(&self.client.claims).values().map(Vec::len).sum();
        check_limit(self.agents.len().max(held + claims.len().max(1) - 1), MAX_CLAIMS, "claims")?;
        let agent = self.port.unique_id();
        self.port.claim(agent, &claims)?;
        self.agents.insert(id, agent);
        lock(&self.client.claims).insert(id, claims);
        Ok(())
    }

    fn unclaim(&mut self, id: u64) {
        lock(&self.client.claims).remove(&id);
        self.agents.remove(&id).inspect(|&agent| self.port.unclaim(agent));
    }

    fn hold(&mut self, id: u64, store: Mad, withdraw: Mad) {
        let notifier = self.client.notifier.clone();
        let done = Promise::new(move |outcome| notifier.send(&Notice::Held { id, outcome }));
        let count = self.leases.len() + Arc::strong_count(&self.withdrawals) - 1;
        if let Err(error) = check_limit(count, MAX_LEASES, "groups, records and subscriptions") {
            return done.fulfil(Err(error.into()));
        }
        if self.leases.contains_key(&id) {
            return;
        }
        let notifier = self.client.notifier.clone();
        let confirmed = Box::new(move |answer| notifier.send(&Notice::Confirmed { id, answer }));
        let requests = Box::new(LeaseRequests { store, withdraw, confirmed });
        let id = *self.leases.entry(id).or_insert(self.port.unique_id());
        self.port.lease_command(LeaseCommand::Hold { id, requests, done });
    }

    fn release(&mut self, id: u64) {
        let notifier = self.client.notifier.clone();
        let counted = self.withdrawals.clone();
        let done = Promise::new(move |outcome| {
            drop(counted);
            notifier.send(&Notice::Released { id, outcome });
        });
        match self.leases.remove(&id) {
            Some(id) => self.port.lease_command(LeaseCommand::Release { id, done: Some(done) }),
            None => done.fulfil(Ok(())),
        }
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.agents.values().for_each(|&agent| self.port.unclaim(agent));
        for &id in self.leases.values() {
            self.port.lease_command(LeaseCommand::Release { id, done: None });
        }
    }
}
