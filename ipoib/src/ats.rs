//! Keeps the interface's addresses in ATS, so that peers without IPoIB can connect to them.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ferrib_cm::internal::{begin_registration, begin_unregistration};
use ferrib_cm::{Ats, AtsRegistration};
use ferrib_inet::is_link_local;
use ferrib_verbs::runtime::Signal;

use crate::network::Routes;
use crate::sa_query::{SaQuery, Withdrawals};

const RETRY: Duration = Duration::from_secs(4);

enum Record {
    Due(Instant),
    Storing(SaQuery<AtsRegistration>),
    Stored(AtsRegistration),
}

impl Record {
    fn withdraw(self, withdrawals: &mut Withdrawals) {
        match self {
            Self::Due(_) => {}
            Self::Storing(query) => withdrawals.add_later(query, begin_unregistration),
            Self::Stored(registration) => withdrawals.add(begin_unregistration(registration)),
        }
    }
}

/// Our addresses in ATS.
pub(crate) struct AtsRecords {
    ats: Ats,
    records: Vec<(IpAddr, Record)>,
    /// Of addresses that the interface has lost. New records wait for these, which could otherwise
    /// delete the record of an address that has come back.
    removals: Withdrawals,
}

impl AtsRecords {
    pub(crate) fn new(ats: Ats, routes: &Routes, wake: &Arc<Signal>, now: Instant) -> Self {
        let mut records = Self { ats, records: Vec::new(), removals: Withdrawals::new(wake) };
        records.set_addresses(routes, now);
        records
    }

    /// A link-local address is the same in every partition, and is left out.
    pub(crate) fn set_addresses(&mut self, routes: &Routes, now: Instant) {
        for (_, record) in self.records.extract_if(.., |(address, _)| !routes.has(*address)) {
            record.withdraw(&mut self.removals);
        }
        for address in routes.addresses().filter(|&address| !is_link_local(address)) {
            if self.records.iter().all(|&(known, _)| known != address) {
                self.records.push((address, Record::Due(now)));
            }
        }
    }

    /// Registers what is due, and takes the answers. Returns when to come back.
    pub(crate) fn step(&mut self, wake: &Arc<Signal>, now: Instant) -> Option<Instant> {
        if !self.removals.poll() {
            return None;
        }
        for (address, record) in &mut self.records {
            let next = match record {
                Record::Due(due) if *due <= now => begin_registration(&self.ats, *address)
                    .map(|pending| Record::Storing(SaQuery::new(pending, wake)))
                    .map_err(crate::Error::from),
                Record::Storing(query) => match query.take() {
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

    /// Whether a request is waiting for its answer.
    pub(crate) fn is_storing(&self) -> bool {
        self.records.iter().any(|(_, record)| matches!(record, Record::Storing(_)))
    }

    pub(crate) fn withdraw(self, withdrawals: &mut Withdrawals) {
        withdrawals.append(self.removals);
        self.records.into_iter().for_each(|(_, record)| record.withdraw(withdrawals));
    }
}
