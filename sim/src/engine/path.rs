//! Where packets go, and the headers that take them there.

use ferrib_hca::mlx5::layout::segments::AddressVector;
use ferrib_wire::packet::{
    Bth, Ethernet, Frame, Grh, ICRC_LEN, Ip, Ipv4, Lrh, Route, Udp, VlanTag,
};
use ferrib_wire::{Gid, Lid};

use super::copy::Copier;
use super::ingress::Origin;
use super::span::Sink;
use crate::fabric::{Destination, Link, Slot};
use crate::port::{Port, PortState};

/// RoCE v2 source ports start here.
const MIN_UDP_SOURCE_PORT: u16 = 0xc000;
/// No switch forwards to the reserved LID, so the link discards and counts what goes there.
const NOWHERE: Destination = Destination::Lid(Lid::new(0));
/// Both ends of a RoCE connection that forces loopback, which needs no entry in the GID table.
pub(super) const LOOPBACK_GID: Gid = Gid(std::net::Ipv6Addr::LOCALHOST.octets());

/// A destination as a QP context or a WQE names it.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Address {
    pub(super) loopback: bool,
    pub(super) lid: u16,
    pub(super) path_bits: u8,
    /// On Ethernet, the priority.
    pub(super) service_level: u8,
    pub(super) global: bool,
    pub(super) gid: [u8; 16],
    pub(super) source_index: u8,
    pub(super) traffic_class: u8,
    pub(super) flow_label: u32,
    pub(super) hop_limit: u8,
    pub(super) mac: [u8; 6],
    pub(super) udp_source_port: u16,
}

impl Address {
    pub(super) fn of_datagram(vector: &AddressVector, ethernet: bool) -> Self {
        Self {
            loopback: vector.forces_loopback(),
            lid: vector.lid.get(),
            path_bits: vector.path_bits(),
            service_level: if ethernet {
                vector.ethernet_priority()
            } else {
                vector.service_level()
            },
            global: vector.has_grh(),
            gid: vector.gid,
            source_index: vector.source_gid_index(),
            traffic_class: vector.traffic_class,
            flow_label: vector.flow_label(),
            hop_limit: vector.hop_limit,
            mac: vector.mac,
            udp_source_port: vector.lid.get(),
        }
    }

    fn grh(&self, source: Gid) -> Grh {
        Grh::default()
            .with_traffic_class(self.traffic_class)
            .with_flow_label(self.flow_label)
            .with_hop_limit(self.hop_limit)
            .with_sgid(source)
            .with_dgid(Gid(self.gid))
    }
}

/// An [`Address`] resolved against the port's tables.
#[derive(Clone, Copy, Debug)]
pub(super) struct Path {
    pub(super) to: Destination,
    /// Its source LID holds only the path bits, because the base LID can change at any time.
    route: Route,
    route_len: usize,
    /// The least port state in which packets leave.
    needs: PortState,
}

impl Default for Path {
    fn default() -> Self {
        let route = Route::InfiniBand { lrh: Lrh::default(), grh: None };
        Self { to: NOWHERE, route, route_len: Lrh::LEN, needs: PortState::Active }
    }
}

impl Path {
    /// Fails with what is wrong with the address.
    pub(super) fn new(address: &Address, port: &Port) -> Result<Self, &'static str> {
        let path = if port.ethernet {
            Self::roce(address, port)
        } else {
            Self::infiniband(address, port)
        }?;
        Ok(if address.loopback { path.looped_back() } else { path })
    }

    /// The path of a connection that forces loopback. Nothing that the port is given changes it.
    pub(super) fn forced_loopback(port: &Port) -> Self {
        let path = if port.ethernet {
            let ethernet = Ethernet::default().with_destination(port.mac).with_source(port.mac);
            let ip = Ip::V6(Grh::default().with_sgid(LOOPBACK_GID).with_dgid(LOOPBACK_GID));
            let udp = Udp::default().with_source_port(MIN_UDP_SOURCE_PORT);
            let route = Route::RoceV2 { frame: Frame { ethernet, vlan: None }, ip, udp };
            Self { route, route_len: Ethernet::LEN + Grh::LEN + Udp::LEN, ..Self::default() }
        } else {
            let lrh = Lrh::default().with_next_header(Lrh::NEXT_BTH);
            let lrh = lrh.with_dlid(Lid::PERMISSIVE).with_slid(Lid::PERMISSIVE);
            Self { route: Route::InfiniBand { lrh, grh: None }, ..Self::default() }
        };
        path.looped_back()
    }

    fn infiniband(address: &Address, port: &Port) -> Result<Self, &'static str> {
        let lid = if address.loopback { port.lid } else { Lid::new(address.lid) };
        let source = || port.gid(address.source_index.into()).ok_or("its source GID is not set");
        let grh = address.global.then(source).transpose()?.map(|source| address.grh(source));
        let lrh = Lrh::default()
            .with_sl(address.service_level)
            .with_next_header(Lrh::NEXT_BTH)
            .with_dlid(lid)
            .with_slid(Lid::new(u16::from(address.path_bits) & ((1 << port.lmc) - 1)));
        let route_len = Lrh::LEN + grh.map_or(0, |_| Grh::LEN);
        let route = Route::InfiniBand { lrh, grh };
        Ok(Self { to: Destination::Lid(lid), route, route_len, needs: PortState::Active })
    }

    fn roce(address: &Address, port: &Port) -> Result<Self, &'static str> {
        if !port.roce_enabled {
            return Err("RoCE is not enabled on the port");
        }
        if address.udp_source_port < MIN_UDP_SOURCE_PORT {
            return Err("its UDP source port is below 0xc000");
        }
        let source = port.roce_address(address.source_index.into());
        let source = source.ok_or("its source index is not in the RoCE address table")?;
        let (ip, ip_len) = match (source.gid.to_ip(), Gid(address.gid).to_ip()) {
            (std::net::IpAddr::V4(from), std::net::IpAddr::V4(to)) => {
                let ip = Ipv4::default().with_tos(address.traffic_class).with_dont_fragment(true);
                let ip = ip.with_ttl(address.hop_limit).with_source(from).with_destination(to);
                (Ip::V4(ip), Ipv4::LEN)
            }
            (std::net::IpAddr::V6(_), std::net::IpAddr::V6(_)) => {
                (Ip::V6(address.grh(source.gid)), Grh::LEN)
            }
            _ => return Err("its source and destination are of different IP versions"),
        };
        let tag = |id| VlanTag::default().with_id(id).with_priority(address.service_level);
        let ethernet = Ethernet::default().with_destination(address.mac).with_source(source.mac);
        let frame = Frame { ethernet, vlan: source.vlan.map(tag) };
        let udp = Udp::default().with_source_port(address.udp_source_port);
        Ok(Self {
            to: Destination::Mac(address.mac),
            route: Route::RoceV2 { frame, ip, udp },
            route_len: Ethernet::LEN + source.vlan.map_or(0, |_| VlanTag::LEN) + ip_len + Udp::LEN,
            needs: PortState::Active,
        })
    }

    /// The same headers, for packets that never leave the adapter.
    pub(super) fn looped_back(self) -> Self {
        Self { to: Destination::Loopback, needs: PortState::Down, ..self }
    }

    /// The same path on the management lane, which works before the port is configured.
    pub(super) fn for_smps(mut self) -> Self {
        let Route::InfiniBand { lrh, .. } = &mut self.route else { return self };
        lrh.set_vl(Lrh::MANAGEMENT_VL);
        self.needs = self.needs.min(PortState::Init);
        if lrh.dlid() == Lid::PERMISSIVE {
            lrh.set_slid(Lid::PERMISSIVE);
            self.to = Destination::Switch;
        }
        self
    }

    /// Whether a packet is from this path's far end.
    #[inline(always)]
    pub(super) fn leads_to_sender_of(&self, origin: Origin) -> bool {
        match (&self.route, origin) {
            (
                Route::InfiniBand { lrh: ours, .. },
                Origin::Local(theirs) | Origin::Routed(&Route::InfiniBand { lrh: theirs, .. }),
            ) => ours.dlid() == theirs.slid(),
            (_, Origin::Local(_)) => false,
            (ours, Origin::Routed(theirs)) => {
                gids(ours).map(|(_, to)| to) == gids(theirs).map(|(from, _)| from)
            }
        }
    }

    /// Starts a packet with `body_len` bytes of extension headers and payload, and writes all but
    /// those. Returns `None` while the link has no room.
    #[inline(always)]
    pub(super) fn begin<'a>(
        &self,
        link: &'a mut Link,
        port: &Port,
        bth: Bth,
        body_len: usize,
    ) -> Option<Outgoing<'a>> {
        let pad = Bth::pad_for(body_len);
        let transport_len = Bth::LEN + body_len + usize::from(pad);
        let len = self.route_len + transport_len;
        let mut slot =
            link.reserve(if port.state >= self.needs { self.to } else { NOWHERE }, len)?;
        if pad > 0 {
            slot.write(len - 4, &0_u32);
        }
        // SAFETY: the slot holds `len` bytes, and lives as long as the sink in the `Outgoing`.
        let mut sink = unsafe { Sink::new(slot.as_mut_ptr(), len - usize::from(pad)) };
        if let Route::InfiniBand { lrh, grh: None } = self.route {
            sink.put(from_port(lrh, port).with_packet_words(((len + ICRC_LEN) / 4) as u16));
        } else {
            self.put_long_route(sink.split(self.route_len), port, transport_len);
        }
        sink.put(bth.with_pad(pad));
        Some(Outgoing { slot, body: sink })
    }

    #[inline(never)]
    fn put_long_route(&self, mut sink: Sink, port: &Port, transport_len: usize) {
        match self.route.completed(transport_len) {
            Route::InfiniBand { lrh, grh } => {
                sink.put(from_port(lrh, port));
                grh.into_iter().for_each(|grh| sink.put(grh));
            }
            Route::RoceV2 { frame, ip, udp } => {
                sink.put(frame.ethernet);
                frame.vlan.into_iter().for_each(|tag| sink.put(tag));
                match ip {
                    Ip::V4(ip) => sink.put(ip),
                    Ip::V6(ip) => sink.put(ip),
                }
                sink.put(udp);
            }
            Route::RoceV1 { .. } => {}
        }
    }
}

#[inline(always)]
fn from_port(lrh: Lrh, port: &Port) -> Lrh {
    lrh.with_slid(Lid::new(lrh.slid().get() | port.lid.get()))
}

/// A route's source and destination GIDs, if it has any.
pub(super) fn gids(route: &Route) -> Option<(Gid, Gid)> {
    let mapped = |ip: std::net::Ipv4Addr| Gid(ip.to_ipv6_mapped().octets());
    match route {
        Route::InfiniBand { grh: None, .. } => None,
        Route::InfiniBand { grh: Some(grh), .. }
        | Route::RoceV1 { grh, .. }
        | Route::RoceV2 { ip: Ip::V6(grh), .. } => Some((grh.sgid(), grh.dgid())),
        Route::RoceV2 { ip: Ip::V4(ip), .. } => {
            Some((mapped(ip.source()), mapped(ip.destination())))
        }
    }
}

/// A packet that is being built in the link's own memory. Dropping it sends nothing.
pub(super) struct Outgoing<'a> {
    slot: Slot<'a>,
    body: Sink<'a>,
}

impl Outgoing<'_> {
    #[inline(always)]
    pub(super) fn put<T: zerocopy::IntoBytes + zerocopy::Immutable>(&mut self, header: T) {
        self.body.put(header);
    }

    /// All that follows the headers put so far.
    #[inline(always)]
    pub(super) fn payload(&mut self) -> Sink<'_> {
        self.body.split(usize::MAX)
    }

    #[inline(always)]
    pub(super) fn send(self) {
        self.slot.commit();
    }

    /// Sends a packet whose payload `outbound` may have copied.
    #[inline(always)]
    pub(super) fn send_copied(self, outbound: &mut Copier) {
        self.slot.commit_with(outbound.take_unfenced());
    }
}
