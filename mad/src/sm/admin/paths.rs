//! Path records. With one switch, two ports have one path in each partition that they share.

use ferrib_wire::internal::ComponentMask;
use ferrib_wire::mad::sa::{PathRecord, Query, Selector};
use ferrib_wire::mad::{Mad, Method, Timeout};
use ferrib_wire::{Gid, Lid};

use super::selection::Constraint;
use super::{Answer, found};
use crate::sm::subnet::{Endpoint, Subnet};

/// About 67 ms. It sets RC timeouts, and a software node on a busy machine can stall for long.
pub(super) const PACKET_LIFE: Timeout = Timeout::new(14);

pub(super) fn find(subnet: &Subnet, requester: &Endpoint, request: &Mad) -> Answer {
    let query = Query::<PathRecord>::from_mad(request);
    let named = |gid: Option<Gid>, lid: Option<Lid>| {
        subnet.endpoints.values().filter(move |port| {
            let named = gid.is_none_or(|gid| gid == port.gid());
            named && lid.is_none_or(|lid| lid == port.lid()) && requester.sees(port)
        })
    };
    let sources = named(query.get(PathRecord::SGID), query.get(PathRecord::SLID));
    let ends = named(query.get(PathRecord::DGID), query.get(PathRecord::DLID));
    let paths = sources.flat_map(|from| ends.clone().filter_map(|to| path(from, to, &query)));
    // A Get takes any one path, where other records would be "too many".
    found(request, paths.take(if request.method() == Method::GET { 1 } else { usize::MAX }))
}

fn path(from: &Endpoint, to: &Endpoint, query: &Query<PathRecord>) -> Option<PathRecord> {
    let wanted = query.get(PathRecord::PKEY);
    let mut shared = from.shared_pkeys(to);
    let ours =
        shared.find(|ours| wanted.is_none_or(|pkey| pkey.partition() == ours.partition()))?;
    let mtu = Constraint(query.get(PathRecord::MTU_SELECTOR), query.get(PathRecord::MTU));
    let mtu = mtu.best(from.port.neighbor_mtu().min(to.port.neighbor_mtu()))?;
    let rate = Constraint(query.get(PathRecord::RATE_SELECTOR), query.get(PathRecord::RATE));
    let rate =
        rate.best(std::cmp::min_by_key(from.port.rate(), to.port.rate(), |rate| rate.mbps()))?;

    let mut path = PathRecord::new().with_reversible(true).with_pkey(wanted.unwrap_or(ours));
    path.set_service_id(query.get(PathRecord::SERVICE_ID).unwrap_or_default());
    path.set_sl(query.get(PathRecord::SL).unwrap_or_default());
    path.set_sgid(from.gid()).set_slid(from.lid()).set_dgid(to.gid()).set_dlid(to.lid());
    path.set_mtu_selector(Selector::EXACTLY).set_mtu(Some(mtu));
    path.set_rate_selector(Selector::EXACTLY).set_rate(rate);
    Some(*path.set_packet_life_selector(Selector::EXACTLY).set_packet_life(PACKET_LIFE))
}
