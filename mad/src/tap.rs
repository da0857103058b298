//! Rebuilds the packet that carried a MAD, for captures.
//!
//! An adapter reports neither PSNs nor MAC addresses, so those are zero.

use std::net::IpAddr;

use ferrib_wire::mad::{Mad, Record};
use ferrib_wire::packet::{
    self, Bth, Deth, Frame, Grh, Ip, Ipv4, LinkLayer, Lrh, Packet, Route, Udp,
};
use ferrib_wire::{Gid, Lid, QKey, Qpn};

use crate::view::PortView;
use crate::{Address, Global};

/// Takes each packet, and says whether it wants more.
pub(crate) type Tap = Box<dyn FnMut(&[u8]) -> bool + Send>;

#[derive(Clone, Copy)]
pub(crate) enum Direction {
    Sent,
    Received,
}

impl Direction {
    /// The source and the destination.
    fn ends<T>(self, ours: T, theirs: T) -> (T, T) {
        match self {
            Self::Sent => (ours, theirs),
            Self::Received => (theirs, ours),
        }
    }
}

pub(crate) fn packet(port: &PortView, direction: Direction, peer: &Address, mad: &Mad) -> Vec<u8> {
    let (queues, qkey) = match mad.class().is_smp() {
        true => ((Qpn::SMI, Qpn::SMI), QKey(0)),
        false => (direction.ends(Qpn::GSI, peer.qpn), peer.qkey),
    };
    let pkey = match direction {
        Direction::Sent => port.membership(peer.pkey).map_or(peer.pkey, |(_, ours)| ours),
        Direction::Received => peer.pkey,
    };
    let grh = peer.global.map(|global| global_header(port, direction, global));
    let (layer, route) = match grh.filter(|_| port.ethernet) {
        Some(grh) => (LinkLayer::Ethernet, routed(grh)),
        None => (
            LinkLayer::InfiniBand,
            Route::InfiniBand { lrh: local_header(port, direction, peer, mad), grh },
        ),
    };
    let bth = Bth::default().with_pkey(pkey).with_dest_qp(queues.1);
    let deth = Deth::default().with_qkey(qkey).with_source_qp(queues.0);
    let mut bytes = Packet::datagram(route, bth, deth, mad.bytes()).to_vec();
    // It was just built, so it is well formed.
    _ = packet::seal(layer, &mut bytes);
    bytes
}

fn local_header(port: &PortView, direction: Direction, peer: &Address, mad: &Mad) -> Lrh {
    let ours = if peer.lid == Lid::PERMISSIVE { peer.lid } else { port.lid };
    let (slid, dlid) = direction.ends(ours, peer.lid);
    let vl = if mad.class().is_smp() { Lrh::MANAGEMENT_VL } else { 0 };
    Lrh::default().with_vl(vl).with_sl(peer.sl).with_slid(slid).with_dlid(dlid)
}

fn global_header(port: &PortView, direction: Direction, global: Global) -> Grh {
    let ours = if global.sgid == Gid::default() { port.gid } else { global.sgid };
    let (sgid, dgid) = direction.ends(ours, global.dgid);
    let grh = Grh::default().with_sgid(sgid).with_dgid(dgid).with_hop_limit(global.hop_limit);
    grh.with_traffic_class(global.traffic_class).with_flow_label(global.flow_label)
}

fn routed(grh: Grh) -> Route {
    let ip = match (grh.sgid().to_ip(), grh.dgid().to_ip()) {
        (IpAddr::V4(source), IpAddr::V4(destination)) => {
            let ip = Ipv4::default().with_source(source).with_destination(destination);
            Ip::V4(ip.with_tos(grh.traffic_class()).with_ttl(grh.hop_limit()))
        }
        _ => Ip::V6(grh),
    };
    Route::RoceV2 { frame: Frame::default(), ip, udp: Udp::default() }
}
