//! Finding the way to a peer. On InfiniBand, resolvers turn an IP address into a GID, and the SA
//! turns that into a path. Ethernet has [its own way](super::ethernet).
//!
//! No step waits. Each hands its result to the next through the job queue, and the last calls
//! [`CmState::routed`].

use std::net::IpAddr;
use std::sync::Weak;
use std::time::Instant;

use ferrib_inet as inet;
use ferrib_mad::Address;
use ferrib_mad::internal::{AddressExt, MadPortExt, PendingExt};
use ferrib_verbs::Port;
use ferrib_wire::cm::RejectReason;
use ferrib_wire::internal::cm::{CommId, Request};
use ferrib_wire::mad::sa::{PathRecord, Query};
use ferrib_wire::packet::LinkLayer;
use ferrib_wire::{Gid, Lid, Mtu};

use super::resolution::{Lookup, Resolution};
use super::state::CmState;
use crate::ats::AtsClient;
use crate::destination::Name;
use crate::error::Cause;
use crate::internal::Resolver;

/// A path, and what a QP needs to take it.
#[derive(Clone, Copy, Debug)]
pub struct Route {
    /// From our end.
    pub path: PathRecord,
    /// The same, for the adapter.
    pub address: ferrib_verbs::Address,
    /// Where the port's table has the path's P_Key.
    pub pkey_index: u16,
    /// The path's.
    pub mtu: Mtu,
}

impl CmState {
    pub fn add_resolver(&mut self, resolver: &Weak<dyn Resolver>) {
        if !self.resolvers.iter().any(|known| known.ptr_eq(resolver)) {
            self.resolvers.push(resolver.clone());
        }
        self.resolvers.retain(|resolver| resolver.strong_count() > 0);
    }

    /// Refuses an address to listen on, unless it is the port's or stands for any.
    pub fn check_own_address(&self, address: IpAddr) -> Result<(), Cause> {
        if address.is_unspecified() {
            return Ok(());
        }
        if let Some(problem) = inet::address_problem(address) {
            return Err(Cause::Invalid(problem));
        }
        if has_address(&self.port, &self.resolvers, address) {
            return Ok(());
        }
        let cure = match self.is_ethernet() {
            true => "Give it with the device's option ip=ADDRESS/PREFIX",
            false => "Give it with the device's option ip=ADDRESS/PREFIX, register it with ATS",
        };
        Err(Cause::ForeignAddress { address, cure })
    }

    pub(super) fn resolution(&mut self, id: CommId) -> Result<&mut Resolution, Cause> {
        self.conns.get_mut(&id).and_then(|conn| conn.resolution.as_deref_mut()).ok_or(Cause::Closed)
    }

    pub(super) fn find_route(&mut self, id: CommId) -> Result<(), Cause> {
        let name = self.resolution(id)?.params.destination.name;
        match name {
            Name::Service(gid, _) if self.is_ethernet() => {
                self.find_ethernet_route(id, gid.to_ip())
            }
            Name::Service(gid, _) => self.ask_for_path(id, gid),
            Name::Ip(address) if self.is_ethernet() => self.find_ethernet_route(id, address.ip()),
            Name::Ip(address) => {
                if let Some(problem) = inet::address_problem(address.ip()) {
                    return Err(Cause::Invalid(problem));
                }
                let brief = self.resolvers.iter().cloned().map(Lookup::Brief);
                let full = self.resolvers.iter().cloned().map(Lookup::Full);
                self.resolution(id)?.lookups =
                    brief.chain([Lookup::Ats]).chain(full).rev().collect();
                self.try_next(id)
            }
        }
    }

    /// Tries the next port that may be the peer, or looks for more.
    pub(super) fn try_next(&mut self, id: CommId) -> Result<(), Cause> {
        let resolution = self.resolution(id)?;
        if let Some(gid) = resolution.candidates.pop() {
            return self.ask_for_path(id, gid);
        }
        match resolution.lookups.pop().zip(resolution.params.destination.socket_address()) {
            Some((lookup, address)) => self.look_up(id, &lookup, address.ip()),
            None => Err(resolution.failure()),
        }
    }

    fn look_up(&mut self, id: CommId, lookup: &Lookup, address: IpAddr) -> Result<(), Cause> {
        let resolver = match lookup {
            Lookup::Ats => Some(AtsClient::open(&self.port)? as _),
            Lookup::Brief(resolver) | Lookup::Full(resolver) => resolver.upgrade(),
        };
        let Some(resolver) = resolver else { return self.try_next(id) };
        let is_brief = matches!(lookup, Lookup::Brief(_));
        let resolution = self.resolution(id)?;
        resolution.is_from_ats = matches!(lookup, Lookup::Ats);
        let pkey = resolution.params.destination.pkey;
        let next = Box::new(self.continuation(id, move |state, _, answer| {
            match answer {
                Ok(found) => state.resolution(id)?.take_answer(found),
                Err(_) if is_brief => {}
                Err(miss) => state.resolution(id)?.misses.push(miss),
            }
            state.try_next(id)
        }));
        match is_brief {
            true => resolver.resolve_briefly(address, pkey, next),
            false => resolver.resolve(address, pkey, next),
        }
        Ok(())
    }

    pub(super) fn ask_for_path(&mut self, id: CommId, gid: Gid) -> Result<(), Cause> {
        let resolution = self.resolution(id)?;
        let service = resolution.params.service;
        let query = Query::new().with(PathRecord::DGID, gid).with(PathRecord::SERVICE_ID, service);
        let query = resolution.pkey.map_or(query, |pkey| query.with(PathRecord::PKEY, pkey));
        let next = self.continuation(id, move |state, now, answer| match answer {
            Err(error @ ferrib_mad::Error::NoPath { .. }) => {
                state.resolution(id)?.no_path.get_or_insert(error.into());
                state.try_next(id)
            }
            answer => {
                state.take_infiniband_path(now, id, PathRecord::with_service_id(answer?, service))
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
        self.take_infiniband_path(now, id, path)
    }

    pub(super) fn take_infiniband_path(
        &mut self,
        now: Instant,
        id: CommId,
        path: PathRecord,
    ) -> Result<(), Cause> {
        self.take_path(now, id, path, self.mad.route(&Address::from(&path))?)
    }

    pub(super) fn take_path(
        &mut self,
        now: Instant,
        id: CommId,
        path: PathRecord,
        address: ferrib_verbs::Address,
    ) -> Result<(), Cause> {
        let mtu = path.mtu().ok_or(Cause::Invalid("the SA's path has no valid MTU"))?;
        let pkey_index = self.mad.pkey_index(path.pkey())?;
        self.routed(now, id, Route { path, address, pkey_index, mtu })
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
        let queue = self.queue.clone();
        move |value| {
            queue.push(move |state, now| {
                if state.conns.get(&id).is_some_and(|conn| !conn.progress.has_ended())
                    && let Err(cause) = step(state, now, value)
                {
                    state.unroutable(now, id, cause);
                }
            });
        }
    }
}

pub(super) fn has_address(port: &Port, resolvers: &[Weak<dyn Resolver>], address: IpAddr) -> bool {
    if port.link_layer() == LinkLayer::Ethernet {
        return port.ip_addresses().contains(&address);
    }
    resolvers.iter().filter_map(Weak::upgrade).any(|resolver| resolver.has_address(address))
        || AtsClient::open(port).is_ok_and(|client| client.has_address(address))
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
