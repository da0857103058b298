//! Paths on RoCE, which has no SA: they are made here, once the port has found the next hop.

use std::collections::BTreeMap;
use std::net::IpAddr;

use ferrib_inet as inet;
use ferrib_verbs::internal;
use ferrib_verbs::{Address, Result};
use ferrib_wire::PKey;
use ferrib_wire::internal::cm::CommId;
use ferrib_wire::mad::Timeout;
use ferrib_wire::mad::sa::PathRecord;
use ferrib_wire::packet::LinkLayer;

use super::state::CmState;
use crate::error::Cause;

/// What Linux assumes of Ethernet: 268 ms.
const PACKET_LIFE: Timeout = Timeout::new(16);

/// The peer whose way each connection waits for, from a given address of ours or from any.
pub(super) type Waiting = BTreeMap<CommId, (IpAddr, Option<IpAddr>, Waiter)>;
type Waiter = Box<dyn FnOnce(Result<Address>) + Send>;

impl CmState {
    pub(super) fn is_ethernet(&self) -> bool {
        self.port.link_layer() == LinkLayer::Ethernet
    }

    pub(super) fn find_ethernet_route(&mut self, id: CommId, peer: IpAddr) -> Result<(), Cause> {
        let attributes = self.port.attributes()?;
        if let Some(obstacle) = internal::obstacle(&attributes) {
            return Err(Cause::PortDown(obstacle));
        }
        if let Some(problem) = inet::address_problem(peer) {
            return Err(Cause::Invalid(problem));
        }
        let resolution = self.resolution(id)?;
        let path = PathRecord::new()
            .with_service_id(resolution.params.service)
            .with_dgid(peer.into())
            .with_pkey(resolution.pkey.unwrap_or(PKey::DEFAULT))
            .with_mtu(Some(attributes.active_mtu))
            .with_packet_life(PACKET_LIFE)
            // The label picks the UDP source port, by which switches spread flows over links.
            .with_flow_label(id.0);
        let source = resolution.params.source_ip();
        let next = self.continuation(id, move |state, now, address: Result<Address>| {
            let mut address = address?;
            let route = address.global.as_mut().ok_or(Cause::Invalid("the route has no GID"))?;
            route.flow_label = path.flow_label();
            let sgid = state.port.gid(route.source_index)?;
            let path = path.with_sgid(sgid).with_hop_limit(route.hop_limit);
            let path = path.with_traffic_class(route.traffic_class).with_sl(address.service_level);
            state.resolution(id)?.source = Some(sgid.to_ip());
            state.take_path(now, id, path, address)
        });
        self.await_neighbour(id, peer, source, Box::new(next));
        Ok(())
    }

    /// Both directions have the class, the label and the rate that the request names.
    pub(super) fn find_ethernet_route_back(&mut self, id: CommId, path: PathRecord) {
        let next = self.continuation(id, move |state, now, address: Result<Address>| {
            let mut address = address?;
            if let Some(route) = &mut address.global {
                route.traffic_class = path.traffic_class();
                route.flow_label = path.flow_label();
            }
            address.rate = Some(path.rate());
            state.take_path(now, id, path, address)
        });
        self.await_neighbour(id, path.dgid().to_ip(), Some(path.sgid().to_ip()), Box::new(next));
    }

    fn await_neighbour(
        &mut self,
        id: CommId,
        peer: IpAddr,
        source: Option<IpAddr>,
        waiter: Waiter,
    ) {
        self.neighbours.insert(id, (peer, source, waiter));
        self.queue.waker.wake();
    }

    /// Passes on what the port has found, or has given up.
    pub(super) fn poll_neighbours(&mut self) {
        for (id, (peer, source, waiter)) in std::mem::take(&mut self.neighbours) {
            match internal::try_resolve(&self.port, peer, source).transpose() {
                Some(found) => waiter(found),
                None => _ = self.neighbours.insert(id, (peer, source, waiter)),
            }
        }
    }
}
