//! Helps connections by IP address: publishes our addresses in ATS, and lends the CM our ARP.

use std::net::IpAddr;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use ferrib_cm::{Answer, Ats, AtsRegistration, Resolved, Resolver};
use ferrib_verbs::ip::is_link_local;
use ferrib_verbs::ip::neighbours::Lookup;
use ferrib_verbs::lock;
use ferrib_verbs::runtime::Signal;
use ferrib_wire::PKey;

use crate::LinkAddress;
use crate::awaited::{Awaited, Withdrawals};
use crate::network::{Hop, Routes};

const RETRY: Duration = Duration::from_secs(4);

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

/// The CM's questions about addresses on our networks.
pub(crate) struct Questions {
    routes: Routes,
    wake: Arc<Signal>,
    open: Mutex<Vec<(IpAddr, Option<PKey>, Answer)>>,
}

impl Questions {
    pub(crate) fn new(routes: Routes, wake: &Arc<Signal>) -> Arc<Self> {
        Arc::new(Self { routes, wake: Arc::clone(wake), open: Mutex::default() })
    }

    /// Answers those that `lookup` can, for an interface in the partition `ours`.
    pub(crate) fn answer(
        &self,
        ours: Option<PKey>,
        mut lookup: impl FnMut(IpAddr) -> Option<Lookup<LinkAddress>>,
    ) {
        let open = std::mem::take(&mut *lock(&self.open));
        for (address, wanted, answer) in open {
            let partitions = wanted.zip(ours).map(|(a, b)| (a.partition(), b.partition()));
            let elsewhere = partitions.is_some_and(|(wanted, ours)| wanted != ours);
            match if elsewhere { None } else { lookup(address) } {
                Some(Lookup::Pending) => lock(&self.open).push((address, wanted, answer)),
                Some(Lookup::Found(link)) => {
                    let (gid, source) = (link.gid, self.routes.source_for(address));
                    answer(Ok(Resolved { gid, fallbacks: Vec::new(), pkey: ours, source }));
                }
                Some(_) => answer(Err("no IPoIB neighbour answers for it".into())),
                None => answer(Err("its IPoIB interface is down, or in another partition".into())),
            }
        }
    }
}

impl Resolver for Questions {
    fn resolve(&self, address: IpAddr, pkey: Option<PKey>, answer: Answer) {
        if !self.routes.is_on_link(address)
            || self.routes.next_hop(address) != Hop::Neighbour(address)
        {
            return answer(Err("it is on no network of an IPoIB interface".into()));
        }
        lock(&self.open).push((address, pkey, answer));
        self.wake.raise();
    }
}

impl Drop for Questions {
    fn drop(&mut self) {
        self.answer(None, |_| None);
    }
}
