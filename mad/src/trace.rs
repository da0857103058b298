//! Showing MADs as packets, on adapters whose wire cannot be tapped.

use std::net::IpAddr;
use std::sync::Weak;

use ferrib_wire::mad::Mad;
use ferrib_wire::packet::{
    self, Bth, Deth, Frame, Grh, Ip, Ipv4, LinkLayer, Lrh, Packet, Route, Udp,
};
use ferrib_wire::{Gid, Lid, QKey, Qpn};

use crate::Address;
use crate::cached_port::CachedPort;

/// Is shown packets, on the device's control task, so it must not take long.
pub type Observer = dyn Fn(&[u8]) + Send + Sync;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Direction {
    Sent,
    Received,
}

#[derive(Default)]
pub(crate) struct Observers(Vec<Weak<Observer>>);

impl Observers {
    pub fn add(&mut self, observer: Weak<Observer>) {
        self.0.retain(|observer| observer.strong_count() > 0);
        self.0.push(observer);
    }

    pub fn show(&mut self, cached: &CachedPort, direction: Direction, peer: &Address, mad: &Mad) {
        if !self.0.is_empty() {
            self.show_packet(&rebuild(cached, direction, peer, mad));
        }
    }

    pub fn show_packet(&mut self, bytes: &[u8]) {
        self.0.retain(|observer| observer.upgrade().map(|show| show(bytes)).is_some());
    }
}

/// The packet that carried a MAD. What the adapter does not tell, such as PSNs and MACs, is zero.
fn rebuild(cached: &CachedPort, direction: Direction, peer: &Address, mad: &Mad) -> Vec<u8> {
    fn ends<T>(direction: Direction, ours: T, theirs: T) -> (T, T) {
        if direction == Direction::Sent { (ours, theirs) } else { (theirs, ours) }
    }

    let is_smp = mad.class().is_smp();
    let grh = peer.global.map(|global| {
        let ours = if global.sgid == Gid::default() { cached.gid } else { global.sgid };
        let (sgid, dgid) = ends(direction, ours, global.dgid);
        let grh = Grh::default().with_sgid(sgid).with_dgid(dgid).with_hop_limit(global.hop_limit);
        grh.with_traffic_class(global.traffic_class).with_flow_label(global.flow_label)
    });
    let (layer, route) = if cached.ethernet {
        let frame = Frame::default();
        let ip = ip_header(grh.unwrap_or_default());
        (LinkLayer::Ethernet, Route::RoceV2 { frame, ip, udp: Udp::default() })
    } else {
        let own_lid = if peer.lid == Lid::PERMISSIVE { Lid::PERMISSIVE } else { cached.lid };
        let (slid, dlid) = ends(direction, own_lid, peer.lid);
        let lrh = Lrh::default().with_slid(slid).with_dlid(dlid).with_sl(peer.sl);
        let lrh = lrh.with_vl(if is_smp { Lrh::MANAGEMENT_VL } else { 0 });
        (LinkLayer::InfiniBand, Route::InfiniBand { lrh, grh })
    };
    let ((source_qp, dest_qp), qkey) = match is_smp {
        true => ((Qpn::SMI, Qpn::SMI), QKey(0)),
        false => (ends(direction, Qpn::GSI, peer.qpn), peer.qkey),
    };
    let bth = Bth::default().with_pkey(peer.pkey).with_dest_qp(dest_qp);
    let deth = Deth::default().with_qkey(qkey).with_source_qp(source_qp);
    let mut bytes = Packet::datagram(route, bth, deth, &mad.emit()).to_vec();
    _ = packet::seal(layer, &mut bytes);
    bytes
}

fn ip_header(grh: Grh) -> Ip {
    match (grh.sgid().to_ip(), grh.dgid().to_ip()) {
        (IpAddr::V4(source), IpAddr::V4(destination)) => {
            let ip = Ipv4::default().with_source(source).with_destination(destination);
            Ip::V4(ip.with_tos(grh.traffic_class()).with_ttl(grh.hop_limit()))
        }
        _ => Ip::V6(grh),
    }
}
