//! What the side that connects has tried, and has yet to try, until a peer accepts.

use std::net::{IpAddr, SocketAddr};
use std::sync::Weak;

use ferrib_wire::{Gid, PKey, Qpn, ServiceId};

use crate::error::Cause;
use crate::internal::{Resolved, Resolver};
use crate::machine::Offer;
use crate::{Destination, Options};

/// A connection or look-up, as its caller describes it.
#[derive(Debug)]
pub(crate) struct ConnectParams {
    pub destination: Destination,
    pub service: ServiceId,
    /// Our address, if the caller has chosen one. Its IP address may be unspecified.
    pub source: Option<SocketAddr>,
    pub options: Options,
    pub private_data: Vec<u8>,
    /// `None` for the look-up of a datagram service.
    pub offer: Option<Offer>,
}

impl ConnectParams {
    pub(super) fn source_ip(&self) -> Option<IpAddr> {
        self.source.map(|source| source.ip()).filter(|ip| !ip.is_unspecified())
    }
}

/// One way to learn which port has an IP address.
pub(super) enum Lookup {
    Brief(Weak<dyn Resolver>),
    Ats,
    Full(Weak<dyn Resolver>),
}

pub(super) struct Resolution {
    pub params: ConnectParams,
    /// Whether the request waits for the caller's word, once there is a route.
    pub is_held: bool,
    /// The look-ups that are left to try. The next is at the end.
    pub lookups: Vec<Lookup>,
    /// The ports that the latest look-up gave and that are left to try. The next is at the end.
    pub candidates: Vec<Gid>,
    /// Whether they come from ATS, whose records may be stale.
    pub is_from_ats: bool,
    pub pkey: Option<PKey>,
    /// Our address, if the peer was named by one and we have one.
    pub source: Option<IpAddr>,
    /// The QP of the peer's CM.
    pub cm_qpn: Qpn,
    pub redirects: u8,
    /// The transaction of the REQ or SIDR_REQ that waits for its answer.
    pub transaction_id: Option<u64>,
    /// The ports that did not take the request.
    pub refused_by: Vec<Gid>,
    /// Why the first candidate to fail did. A refusal says more than a missing path.
    pub refusal: Option<Cause>,
    pub no_path: Option<Cause>,
    /// What the look-ups that found nothing said.
    pub misses: Vec<String>,
}

impl Resolution {
    pub fn new(params: ConnectParams) -> Self {
        Self {
            pkey: params.destination.pkey,
            params,
            is_held: false,
            lookups: Vec::new(),
            candidates: Vec::new(),
            is_from_ats: false,
            source: None,
            cm_qpn: Qpn::GSI,
            redirects: 0,
            transaction_id: None,
            refused_by: Vec::new(),
            refusal: None,
            no_path: None,
            misses: Vec::new(),
        }
    }

    pub fn take_answer(&mut self, Resolved { gid, fallbacks, pkey, source }: Resolved) {
        let all = std::iter::once(gid).chain(fallbacks);
        self.candidates = all.rev().filter(|gid| !self.refused_by.contains(gid)).collect();
        self.pkey = self.params.destination.pkey.or(pkey);
        self.source = self.params.source_ip().or(source);
    }

    /// Why nothing is left to try.
    pub fn failure(&mut self) -> Cause {
        let address = self.params.destination.socket_address().map(|address| address.ip());
        let unresolved =
            address.map(|address| Cause::Unresolved { address, details: self.misses.join("; ") });
        self.refusal.take().or(self.no_path.take()).or(unresolved).unwrap_or(Cause::Closed)
    }
}
