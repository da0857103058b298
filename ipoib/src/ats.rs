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

/// Our addresses in ATS.
pub(crate) struct AtsRecords {
    ats: Ats,
    records: Vec<(IpAddr, Record)>,
}

impl AtsRecords {
    /// A link-local address is the same in every partition, and is left out.
    pub(crate) fn new(ats: Ats, routes: &Routes, now: Instant) -> Self {
        let addresses = routes.addresses().filter(|&address| !is_link_local(address));
        Self { ats, records: addresses.map(|address| (address, Record::Due(now))).collect() }
    }

    /// Registers what is due, and takes the answers. Returns when to come back.
    pub(crate) fn step(&mut self, wake: &Arc<Signal>, now: Instant) -> Option<Instant> {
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
        for (_, record) in self.records {
            match record {
                Record::Due(_) => {}
                Record::Storing(query) => withdrawals.add_later(query, begin_unregistration),
                Record::Stored(registration) => withdrawals.add(begin_unregistration(registration)),
            }
        }
    }
}
