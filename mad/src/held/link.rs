//! What a client has in place of QP0, QP1 and the agent that keeps leases.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use ferrib_verbs::internal::ipc::Connection;
use ferrib_wire::mad::Mad;

use super::{Call, Notice};
use crate::pending::Promise;
use crate::sa::{LeaseCommand, LeaseRequests, Listeners};
use crate::trace::Observers;
use crate::{Address, Error, Result};

pub(crate) struct OwnerLink {
    owner: Arc<Connection>,
    port: u8,
    /// Those of one step of the control task, which is bounded.
    pub received: VecDeque<(Address, Mad)>,
    leases: BTreeMap<u64, Box<LeaseRequests>>,
    /// Who waits for a lease to be stored, and who for one to be withdrawn.
    holding: BTreeMap<u64, Promise<()>>,
    releasing: BTreeMap<u64, Promise<()>>,
    listeners: Listeners,
}

impl OwnerLink {
    /// Also returns the upper half of our transaction IDs.
    pub fn open(owner: &Arc<Connection>, port: u8) -> Result<(Self, u32)> {
        let link = Self {
            owner: owner.clone(),
            port,
            received: VecDeque::new(),
            leases: BTreeMap::new(),
            holding: BTreeMap::new(),
            releasing: BTreeMap::new(),
            listeners: Listeners::default(),
        };
        Ok((link, owner.call(port, &Call::Open)?))
    }

    pub fn post(&self, call: &Call) {
        self.owner.post(self.port, call);
    }

    pub fn is_drained(&self) -> bool {
        self.owner.call(self.port, &Call::IsDrained).unwrap_or(true)
    }

    pub fn lease_command(&mut self, command: LeaseCommand) {
        self.listeners.prune();
        match command {
            LeaseCommand::Hold { id, requests, done } => {
                self.post(&Call::Hold { id, store: requests.store, withdraw: requests.withdraw });
                self.leases.insert(id, requests);
                self.holding.insert(id, done);
            }
            LeaseCommand::Release { id, done } if self.leases.remove(&id).is_some() => {
                self.post(&Call::Release { id });
                self.releasing.extend(done.map(|done| (id, done)));
            }
            LeaseCommand::Release { done, .. } => done.into_iter().for_each(|it| it.fulfil(Ok(()))),
            LeaseCommand::Listen(trap, inbox_sender) => {
                self.post(&Call::Listen);
                self.listeners.add(trap, inbox_sender);
            }
        }
    }

    /// Returns a MAD that could not be sent, and why.
    pub fn take_notice(
        &mut self,
        notice: Notice,
        observers: &mut Observers,
    ) -> Option<(Mad, Error)> {
        match notice {
            Notice::Received { source, mad } => self.received.push_back((source, mad)),
            Notice::NotSent { mad, error } => return Some((mad, error)),
            Notice::Confirmed { id, answer } => (self.leases.get(&id)?.confirmed)(answer),
            Notice::Held { id, outcome } => self.holding.remove(&id)?.fulfil(outcome),
            Notice::Released { id, outcome } => self.releasing.remove(&id)?.fulfil(outcome),
            Notice::Report { notice } => self.listeners.report(notice),
            Notice::Packet { bytes } => observers.show_packet(&bytes),
        }
        None
    }

    /// Ends whoever waits.
    pub fn fail(&mut self, error: &Error) {
        let waiting = [&mut self.holding, &mut self.releasing].map(std::mem::take);
        waiting.into_iter().flatten().for_each(|(_, done)| done.fulfil(Err(error.clone())));
        self.listeners = Listeners::default();
    }
}

impl Drop for OwnerLink {
    fn drop(&mut self) {
        self.leases.keys().for_each(|&id| self.post(&Call::Release { id }));
    }
}
