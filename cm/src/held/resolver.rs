//! Stands in the owner for a client's IPoIB interface.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use ferrib_inet::Network;
use ferrib_verbs::internal::ipc::Notifier;
use ferrib_verbs::internal::services::{Service, Waker};
use ferrib_verbs::lock;
use ferrib_verbs::runtime::Runtime;
use ferrib_wire::PKey;

use super::Notice;
use crate::internal::{Answer, Resolved, Resolver};

/// A running interface answers well within these, whether or not the peer does.
const BRIEF_TIMEOUT: Duration = Duration::from_secs(1);
const FULL_TIMEOUT: Duration = Duration::from_secs(10);
const SILENT: &str = "the process of the IPoIB interface on its network does not answer";

/// What one client has been asked. Each connection has one question at most.
pub(super) struct Questions {
    open: Mutex<Open>,
    notifier: Notifier,
    runtime: Runtime,
    waker: Waker,
}

#[derive(Default)]
struct Open {
    last: u64,
    /// Whether it has let a question run out, and has answered none since.
    is_silent: bool,
    waiting: BTreeMap<u64, (Instant, Answer)>,
}

impl Questions {
    pub fn new(notifier: Notifier, runtime: Runtime, waker: Waker) -> Arc<Self> {
        Arc::new(Self { open: Mutex::default(), notifier, runtime, waker })
    }

    pub fn answer(&self, question: u64, outcome: Result<Resolved, String>) {
        let mut open = lock(&self.open);
        open.is_silent = false;
        let waiting = open.waiting.remove(&question);
        drop(open);
        if let Some((_, answer)) = waiting {
            answer(outcome);
        }
    }
}

impl Drop for Questions {
    fn drop(&mut self) {
        let waiting = std::mem::take(&mut lock(&self.open).waiting);
        waiting.into_values().for_each(|(_, answer)| answer(Err(SILENT.into())));
    }
}

/// Gives up the questions that a client leaves open.
pub(super) struct Timer(pub Arc<Questions>);

impl Service for Timer {
    fn step(&mut self, now: Instant) -> Option<Instant> {
        let Open { waiting, is_silent, .. } = &mut *lock(&self.0.open);
        *is_silent |= waiting.values().any(|(deadline, _)| *deadline <= now);
        let late = waiting.extract_if(.., |_, (deadline, _)| *deadline <= now);
        late.for_each(|(_, (_, answer))| answer(Err(SILENT.into())));
        waiting.values().map(|(deadline, _)| *deadline).min()
    }
}

pub(super) struct ClientResolver {
    /// The client's name for it.
    pub name: u64,
    pub networks: Mutex<Vec<Network>>,
    pub questions: Arc<Questions>,
}

impl ClientResolver {
    fn ask(&self, address: IpAddr, pkey: Option<PKey>, is_brief: bool, answer: Answer) {
        if !lock(&self.networks).iter().any(|network| network.contains(address)) {
            return answer(Err("it is on no network of an IPoIB interface".into()));
        }
        let Questions { open, notifier, runtime, waker } = &*self.questions;
        let mut open = lock(open);
        let deadline = runtime.deadline(match is_brief {
            // ATS may know the peer. The full question comes only when nothing else does.
            true if open.is_silent => Duration::ZERO,
            true => BRIEF_TIMEOUT,
            false => FULL_TIMEOUT,
        });
        open.last += 1;
        let question = open.last;
        open.waiting.insert(question, (deadline, answer));
        notifier.offer(&Notice::Resolve { resolver: self.name, question, address, pkey, is_brief });
        waker.wake();
    }
}

impl Resolver for ClientResolver {
    fn resolve(&self, address: IpAddr, pkey: Option<PKey>, answer: Answer) {
        self.ask(address, pkey, false, answer);
    }

    fn resolve_briefly(&self, address: IpAddr, pkey: Option<PKey>, answer: Answer) {
        self.ask(address, pkey, true, answer);
    }

    fn has_address(&self, address: IpAddr) -> bool {
        lock(&self.networks).iter().any(|network| network.address == address)
    }
}
