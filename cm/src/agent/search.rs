//! What the side that connects has tried, and has yet to try, until a peer accepts.

use std::net::IpAddr;
use std::sync::Weak;

use ferrib_wire::internal::cm::PortSpace;
use ferrib_wire::{Gid, PKey, Qpn, ServiceId};

use crate::error::Cause;
use crate::machine::Offer;
use crate::{Destination, Options, Resolved, Resolver};

/// A connection or look-up, as its caller describes it.
#[derive(Debug)]
pub(crate) struct Plan {
    pub destination: Destination,
    pub options: Options,
    pub private_data: Vec<u8>,
    /// `None` for the look-up of a datagram service.
    pub offer: Option<Offer>,
}

impl Plan {
    pub(super) fn service_id(&self) -> ServiceId {
        let space = if self.offer.is_some() { PortSpace::TCP } else { PortSpace::UDP };
        self.destination.service_id(space)
    }
}

/// One way to learn which port has an IP address.
pub(super) enum Lookup {
    Brief(Weak<dyn Resolver>),
    Ats,
    Full(Weak<dyn Resolver>),
}

pub(super) struct Search {
    pub plan: Plan,
    /// Those that have not been made, last first.
    pub lookups: Vec<Lookup>,
    /// The ports that the latest look-up gave and that have not been tried, last first.
    pub candidates: Vec<Gid>,
    /// Whether they come from ATS, whose records may be stale.
    pub is_doubtful: bool,
    pub pkey: Option<PKey>,
    /// Our address, if the peer was named by one and we have one.
    pub source: Option<IpAddr>,
    /// The QP of the peer's CM.
    pub cm_qpn: Qpn,
    pub redirects: u8,
    /// That of the message that waits for its answer.
    pub transaction_id: Option<u64>,
    /// The ports that did not take the request.
    pub refusers: Vec<Gid>,
    /// Why the first candidate to fail did. A refusal says more than a missing path.
    pub refusal: Option<Cause>,
    pub no_path: Option<Cause>,
    /// What the look-ups that found nothing said.
    pub misses: Vec<String>,
}

impl Search {
    pub fn new(plan: Plan) -> Self {
        Self {
            pkey: plan.destination.pkey,
            plan,
            lookups: Vec::new(),
            candidates: Vec::new(),
            is_doubtful: false,
            source: None,
            cm_qpn: Qpn::GSI,
            redirects: 0,
            transaction_id: None,
            refusers: Vec::new(),
            refusal: None,
            no_path: None,
            misses: Vec::new(),
        }
    }

    pub fn take_answer(&mut self, Resolved { gid, fallbacks, pkey, source }: Resolved) {
        let all = std::iter::once(gid).chain(fallbacks);
        self.candidates = all.rev().filter(|gid| !self.refusers.contains(gid)).collect();
        self.pkey = self.plan.destination.pkey.or(pkey);
        self.source = source;
    }

    /// Why nothing is left to try.
    pub fn failure(&mut self) -> Cause {
        let address = self.plan.destination.socket_address().map(|address| address.ip());
        let unresolved =
            address.map(|address| Cause::Unresolved { address, details: self.misses.join("; ") });
        self.refusal.take().or(self.no_path.take()).or(unresolved).unwrap_or(Cause::Closed)
    }
}
