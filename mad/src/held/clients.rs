//! Passes MADs between a port's queue pairs and its clients, on the owner's control task.

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};

use ferrib_verbs::internal::ipc::Notifier;
use ferrib_verbs::lock;
use ferrib_wire::Lid;
use ferrib_wire::internal::rmpp::{Kind, is_rmpp};
use ferrib_wire::mad::{Class, Mad, Method};

use super::Notice;
use crate::{Address, Claim, Error};

/// One client, as its session and the control task share it.
pub(crate) struct Client {
    pub notifier: Notifier,
    /// By the client's name for each agent.
    pub claims: Mutex<BTreeMap<u64, Vec<Claim>>>,
    pub outbox: Mutex<VecDeque<(Address, Mad)>>,
    pub wants_reports: AtomicBool,
}

/// By the upper half of their transaction IDs.
#[derive(Default)]
pub(crate) struct Clients {
    all: BTreeMap<u32, Weak<Client>>,
    /// The one that has sent last.
    turn: u32,
}

impl Clients {
    pub fn add(&mut self, prefix: u32, client: Weak<Client>) {
        self.all.retain(|_, client| client.strong_count() > 0);
        self.all.insert(prefix, client);
    }

    fn each(&self) -> impl Iterator<Item = Arc<Client>> {
        self.all.values().filter_map(Weak::upgrade)
    }

    fn requester(&self, mad: &Mad) -> Option<Arc<Client>> {
        self.all.get(&((mad.transaction_id() >> 32) as u32))?.upgrade()
    }

    /// Gives `mad` to the client that it is for, and says whether there is one.
    pub fn deliver(&self, source: Address, mad: Mad, sm_lid: Lid) -> bool {
        let claims = |client: &Arc<Client>| {
            lock(&client.claims).values().flatten().any(|claim| claim.covers(&mad))
        };
        let client = if mad.method().is_response() {
            self.requester(&mad)
        } else {
            self.each().find(claims)
        };
        let received = Notice::Received { source, mad };
        if let Some(client) = client {
            client.notifier.offer(&received);
            return true;
        }
        // The acknowledgement of a long response may have a method that nobody has claimed.
        if is_rmpp(&mad) && mad.rmpp().kind() != Kind::DATA {
            self.each().for_each(|client| client.notifier.offer(&received));
        }
        if (mad.class(), mad.method(), source.lid()) == (Class::SA, Method::REPORT, sm_lid) {
            let listeners = self.each().filter(|it| it.wants_reports.load(Ordering::Relaxed));
            listeners.for_each(|it| it.notifier.offer(&Notice::Report { notice: mad.attribute() }));
        }
        false
    }

    /// Tells whoever has sent the request `mad`, if that is a client.
    pub fn send_failed(&self, mad: Mad, error: &Error) {
        if let Some(client) = self.requester(&mad) {
            client.notifier.offer(&Notice::NotSent { mad, error: error.clone() });
        }
    }

    /// The next MAD to send. The clients take turns.
    pub fn next_transmit(&mut self) -> Option<(Address, Mad)> {
        let later = self.all.iter().filter(|(prefix, _)| **prefix > self.turn);
        let (turn, next) =
            later.chain(self.all.range(..=self.turn)).find_map(|(prefix, client)| {
                Some((*prefix, lock(&client.upgrade()?.outbox).pop_front()?))
            })?;
        self.turn = turn;
        Some(next)
    }
}
