//! Helps connections by IP address: publishes our addresses in ATS, and lends the CM our ARP.

use std::net::IpAddr;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use ferrib_cm::{Answer, Ats, AtsRegistration, Resolved, Resolver};
use ferrib_inet::is_link_local;
use ferrib_verbs::lock;
use ferrib_verbs::runtime::Signal;
use ferrib_wire::PKey;

use crate::awaited::{Awaited, Withdrawals};
use crate::link::{Link, NO_CARRIER};
use crate::network::{Hop, Routes};

const RETRY: Duration = Duration::from_secs(4);
/// Time for two questions. A host that only ATS knows costs each connection about this long.
const BRIEF: Duration = Duration::from_millis(250);

enum Record {
    Due(Instant),
    Storing(Awaited<AtsRegistration>),
    Stored(AtsRegistration),
}

/// Our addresses in ATS.
pub(crate) struct Publication {
    ats: Ats,
    records: Vec<(IpAddr, Record)>,
}

impl Publication {
    /// A link-local address is the same in every partition, and is left out.
    pub(crate) fn new(ats: Ats, routes: &Routes, now: Instant) -> Self {
        let addresses = routes.addresses().filter(|&address| !is_link_local(address));
        Self { ats, records: addresses.map(|address| (address, Record::Due(now))).collect() }
    }

    /// Returns when to come back.
    pub(crate) fn step(&mut self, wake: &Arc<Signal>, now: Instant) -> Option<Instant> {
        for (address, record) in &mut self.records {
            let next = match record {
                Record::Due(due) if *due <= now => (self.ats.begin_registration(*address))
                    .map(|pending| Record::Storing(Awaited::new(pending, wake)))
                    .map_err(crate::Error::from),
                Record::Storing(awaited) => match awaited.take() {
                    Some(answer) => answer.map(Record::Stored).map_err(crate::Error::from),
                    None => continue,
                },
                _ => continue,
            };
            *record = next.unwrap_or_else(|error| {
                tracing::debug!("{address} is not in ATS yet: {error}");
                Record::Due(now + RETRY)
            });
        }
        let due = |(_, record): &(_, Record)| {
            if let Record::Due(due) = record { Some(*due) } else { None }
        };
        self.records.iter().filter_map(due).min()
    }

    pub(crate) fn withdraw(self, withdrawals: &mut Withdrawals) {
        for (_, record) in self.records {
            match record {
                Record::Due(_) => {}
                Record::Storing(awaited) => {
                    withdrawals.add_later(awaited, AtsRegistration::release)
                }
                Record::Stored(registration) => withdrawals.add(registration.release()),
            }
        }
    }
}

struct Question {
    address: IpAddr,
    pkey: Option<PKey>,
    is_brief: bool,
    /// When the interface first saw it.
    since: Option<Instant>,
    answer: Answer,
}

/// The CM's questions about addresses on our networks.
pub(crate) struct Questions {
    routes: Routes,
    wake: Arc<Signal>,
    open: Mutex<Vec<Question>>,
}

impl Questions {
    pub(crate) fn new(routes: Routes, wake: &Arc<Signal>) -> Arc<Self> {
        Arc::new(Self { routes, wake: Arc::clone(wake), open: Mutex::default() })
    }

    /// Answers those that `link` can. Its neighbours' timers bring the task back for the others.
    pub(crate) fn answer(&self, mut link: Option<&mut Link>, now: Instant) {
        let open = std::mem::take(&mut *lock(&self.open));
        for mut question in open {
            let outcome = match &mut link {
                Some(link) => self.resolve_on(link, &mut question, now),
                None => Err(NO_CARRIER.into()),
            };
            match outcome.transpose() {
                Some(outcome) => (question.answer)(outcome),
                None => lock(&self.open).push(question),
            }
        }
    }

    fn resolve_on(
        &self,
        link: &mut Link,
        question: &mut Question,
        now: Instant,
    ) -> Result<Option<Resolved>, String> {
        let ours = link.pkey();
        if let Some(wanted) = question.pkey.filter(|wanted| wanted.full() != ours) {
            return Err(format!(
                "the IPoIB interface on its network has P_Key {ours}, not {wanted}"
            ));
        }
        let since = *question.since.get_or_insert(now);
        match link.locate(question.address, &self.routes, now)? {
            Some(peer) => {
                let source = self.routes.source_for(question.address);
                Ok(Some(Resolved {
                    gid: peer.gid,
                    fallbacks: Vec::new(),
                    pkey: Some(ours),
                    source,
                }))
            }
            None if question.is_brief && now >= since + BRIEF => {
                Err("no IPoIB neighbour has answered yet".into())
            }
            None => Ok(None),
        }
    }

    fn ask(&self, address: IpAddr, pkey: Option<PKey>, is_brief: bool, answer: Answer) {
        if !self.routes.is_on_link(address)
            || self.routes.next_hop(address) != Hop::Neighbour(address)
        {
            return answer(Err("it is on no network of an IPoIB interface".into()));
        }
        lock(&self.open).push(Question { address, pkey, is_brief, since: None, answer });
        self.wake.raise();
    }
}

impl Resolver for Questions {
    fn resolve(&self, address: IpAddr, pkey: Option<PKey>, answer: Answer) {
        self.ask(address, pkey, false, answer);
    }

    fn resolve_briefly(&self, address: IpAddr, pkey: Option<PKey>, answer: Answer) {
        self.ask(address, pkey, true, answer);
    }

    fn has_address(&self, address: IpAddr) -> bool {
        self.routes.has(address)
    }
}

impl Drop for Questions {
    fn drop(&mut self) {
        for question in std::mem::take(&mut *lock(&self.open)) {
            (question.answer)(Err("the IPoIB interface on its network has stopped".into()));
        }
    }
}
