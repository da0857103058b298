//! Finding the way to a peer. On InfiniBand, resolvers turn an IP address into a GID, and the SA
//! turns that into a path. Ethernet has [its own way](super::ethernet).
//!
//! No step waits. Each hands its result to the next through the inbox, and the last calls
//! [`Core::routed`].

use std::net::IpAddr;
use std::sync::{Arc, Weak};
use std::time::Instant;

use ferrib_mad::Address;
use ferrib_wire::cm::{CommId, RejectReason, Request};
use ferrib_wire::mad::sa::{PathRecord, Query};
use ferrib_wire::{Gid, Lid, Mtu, PKey, ServiceId};

use super::Core;
use crate::ats::Directory;
use crate::destination::Name;
use crate::error::Cause;
use crate::{Destination, Resolver};

/// A path, and what a QP needs to take it.
#[derive(Debug)]
pub(super) struct Route {
    pub path: PathRecord,
    pub address: ferrib_verbs::Address,
    pub pkey_index: u16,
    pub mtu: Mtu,
    /// Our address, if the peer was named by one and we have one.
    pub source: Option<IpAddr>,
}

/// How far the search for one connection's route has come.
struct Search {
    id: CommId,
    service: ServiceId,
    pkey: Option<PKey>,
    source: Option<IpAddr>,
}

impl Core {
    pub fn add_resolver(&mut self, resolver: Weak<dyn Resolver>) {
        self.resolvers.retain(|resolver| resolver.strong_count() > 0);
        self.resolvers.push(resolver);
    }

    pub(super) fn find_route(
        &mut self,
        id: CommId,
        destination: Destination,
        service: ServiceId,
    ) -> Result<(), Cause> {
        if self.is_ethernet() {
            return self.find_ethernet_route(id, destination, service);
        }
        let search = Search { id, service, pkey: destination.pkey, source: None };
        match destination.name {
            Name::Service(gid, _) => self.ask_for_path(search, gid, Vec::new()),
            Name::Ip(address) => {
                let mut resolvers: Vec<Arc<dyn Resolver>> =
                    self.resolvers.iter().rev().filter_map(Weak::upgrade).collect();
                resolvers.push(Directory::open(&self.port)?);
                self.ask_resolver(search, address.ip(), resolvers, Vec::new())
            }
        }
    }

    /// Asks the last of `resolvers`, and then the others in turn.
    fn ask_resolver(
        &mut self,
        search: Search,
        address: IpAddr,
        mut resolvers: Vec<Arc<dyn Resolver>>,
        mut misses: Vec<String>,
    ) -> Result<(), Cause> {
        let unresolved = || Cause::Unresolved { address, details: misses.join("; ") };
        let (resolver, wanted) = (resolvers.pop().ok_or_else(unresolved)?, search.pkey);
        let next = self.continuation(search.id, move |core, _, answer| match answer {
            Ok(crate::Resolved { gid, mut fallbacks, pkey, source }) => {
                fallbacks.reverse();
                let search = Search { pkey: search.pkey.or(pkey), source, ..search };
                core.ask_for_path(search, gid, fallbacks)
            }
            Err(miss) => {
                misses.push(miss);
                core.ask_resolver(search, address, resolvers, misses)
            }
        });
        resolver.resolve(address, wanted, Box::new(next));
        Ok(())
    }

    /// Asks for a path to `gid`, and then to each of `fallbacks`, last first.
    fn ask_for_path(
        &mut self,
        search: Search,
        gid: Gid,
        mut fallbacks: Vec<Gid>,
    ) -> Result<(), Cause> {
        let query = Query::new().with(PathRecord::DGID, gid);
        let query = query.with(PathRecord::SERVICE_ID, search.service);
        let query = search.pkey.map_or(query, |pkey| query.with(PathRecord::PKEY, pkey));
        let next = self.continuation(search.id, move |core, now, answer| {
            match (answer, fallbacks.pop()) {
                (Err(ferrib_mad::Error::NoPath { .. }), Some(gid)) => {
                    core.ask_for_path(search, gid, fallbacks)
                }
                (answer, _) => {
                    let path = PathRecord::with_service_id(answer?, search.service);
                    let address = core.mad.route(&Address::from(&path))?;
                    core.take_path(now, search.id, (path, address), search.source)
                }
            }
        });
        self.mad.sa()?.path_for(query).then(next);
        Ok(())
    }

    /// Starts to find the way back to the sender of `request`.
    pub(super) fn find_route_back(
        &mut self,
        now: Instant,
        id: CommId,
        request: &Request,
        from: &Address,
    ) -> Result<(), Cause> {
        let largest = self.port.attributes()?.active_mtu;
        if request.mtu().is_none_or(|mtu| mtu > largest) {
            self.reject(now, id, RejectReason::INVALID_MTU, [0; 148]);
            return Ok(());
        }
        let path = path_back(request, from);
        if self.is_ethernet() {
            self.find_ethernet_route_back(id, path);
            return Ok(());
        }
        self.take_path(now, id, (path, self.mad.route(&Address::from(&path))?), None)
    }

    pub(super) fn take_path(
        &mut self,
        now: Instant,
        id: CommId,
        (path, address): (PathRecord, ferrib_verbs::Address),
        source: Option<IpAddr>,
    ) -> Result<(), Cause> {
        let mtu = path.mtu().ok_or(Cause::Invalid("the SA's path has no valid MTU"))?;
        let pkey_index = self.mad.pkey_index(path.pkey())?;
        self.routed(now, id, Route { path, address, pkey_index, mtu, source })
    }

    /// A callback that has the control task run `step`, unless the connection has ended.
    pub(super) fn continuation<T, F>(
        &self,
        id: CommId,
        step: F,
    ) -> impl FnOnce(T) + Send + use<T, F>
    where
        T: Send + 'static,
        F: FnOnce(&mut Self, Instant, T) -> Result<(), Cause> + Send + 'static,
    {
        let inbox = self.inbox.clone();
        move |value| {
            inbox.push(move |core, now| {
                if core.slots.get(&id).is_some_and(|slot| !slot.progress.has_ended())
                    && let Err(cause) = step(core, now, value)
                {
                    core.unroutable(now, id, cause);
                }
            });
        }
    }
}

/// The path of a request, seen from our end. A routed one names no LIDs, so the packet's count.
fn path_back(request: &Request, from: &Address) -> PathRecord {
    let theirs = request.primary();
    let path = PathRecord::new()
        .with_dgid(theirs.local_gid())
        .with_sgid(theirs.remote_gid())
        .with_flow_label(theirs.flow_label())
        .with_traffic_class(theirs.traffic_class())
        .with_hop_limit(theirs.hop_limit())
        .with_pkey(request.pkey())
        .with_mtu(request.mtu())
        .with_rate(theirs.rate());
    if theirs.local_lid().is_unicast() && from.lid().is_unicast() {
        path.with_dlid(theirs.local_lid()).with_slid(theirs.remote_lid()).with_sl(theirs.sl())
    } else {
        path.with_dlid(from.lid()).with_slid(Lid(from.path_bits().into())).with_sl(from.sl())
    }
}
