//! Takes packets off the link, checks that they are for this port, and finds their QP.
//!
//! `Engine::receive` peeks at a packet in the link's ring, and `dispatch` or `receive_fast` parses
//! it. `Qp::take_packet` gives a datagram to `qp::datagram`, a request to `qp::responder` and a
//! response to `qp::completer`. The first two copy the payload from the ring into host memory, and
//! write a receive's CQE with `Context::complete`. Only then is the packet released from the ring.

use ferrib_hca::mlx5::layout::segments::{Cqe, header_type, roce_header};
use ferrib_wire::mad::{Class, Mad, Method};
use ferrib_wire::packet::{
    Bth, Deth, Ethernet, Grh, Ip, LinkLayer, Lrh, Opcode, Operation, Route, Transport, Udp, VlanTag,
};
use ferrib_wire::{Lid, Qpn};

use super::path::{LOOPBACK_GID, gids};
use super::qp::{Kind, Qp};
use super::span::{Sink, Source};
use super::{Context, Engine, Queues};
use crate::board::Board;
use crate::port::{Port, PortState};

/// How many packets one poll takes from a stream.
const BUDGET: usize = 32;
const LONGEST_ROUTE: usize = Ethernet::LEN + VlanTag::LEN + Grh::LEN + Udp::LEN;

/// The headers before a BTH.
#[derive(Clone, Copy, Debug)]
pub(super) enum Origin<'a> {
    /// A lone LRH, which is the usual case and fits a register.
    Local(Lrh),
    Routed(&'a Route),
}

impl Origin<'_> {
    #[inline(always)]
    pub(super) fn route(self) -> Route {
        match self {
            Self::Local(lrh) => Route::InfiniBand { lrh, grh: None },
            Self::Routed(route) => *route,
        }
    }
}

/// A packet with a well-formed BTH.
#[derive(Clone, Copy, Debug)]
pub(super) struct Incoming<'a> {
    pub(super) origin: Origin<'a>,
    pub(super) bth: Bth,
    pub(super) operation: Operation,
    /// The extension headers and the payload, without padding.
    pub(super) body: Source<'a>,
}

impl<'a> Incoming<'a> {
    #[inline(always)]
    fn parse(origin: Origin<'a>, mut bytes: Source<'a>) -> Option<Self> {
        let bth = bytes.take::<Bth>().filter(|bth| bth.version() == 0)?;
        let body = bytes.split(bytes.len().checked_sub(bth.pad().into())?);
        Some(Self { origin, bth, operation: bth.opcode().operation()?, body })
    }

    /// Whether the packet comes from this very port.
    pub(super) fn is_from(&self, port: &Port) -> bool {
        match self.origin.route() {
            Route::InfiniBand { lrh, .. } => port.has_lid(lrh.slid()),
            route => gids(&route).is_some_and(|(source, _)| port.has_gid(source)),
        }
    }

    /// Tells a receive's completion where the packet came from.
    #[inline(always)]
    pub(super) fn write_source(&self, cqe: &mut Cqe, port: &Port, qpn: Qpn) {
        let (frame, header) = match self.origin.route() {
            Route::InfiniBand { lrh, grh } => {
                cqe.source_lid = lrh.slid().get().into();
                let path_bits = (lrh.dlid().get() & ((1 << port.lmc) - 1)) as u8;
                cqe.mark_and_path_bits = port.congestion_mark | path_bits;
                return cqe.set_source(qpn, lrh.sl(), grh.is_some());
            }
            Route::RoceV1 { frame, .. } => (frame, roce_header::GRH),
            Route::RoceV2 { frame, ip: Ip::V4(_), .. } => (frame, roce_header::IPV4),
            Route::RoceV2 { frame, ip: Ip::V6(_), .. } => (frame, roce_header::IPV6),
        };
        cqe.set_source(qpn, header, true);
        if let Some(tag) = frame.vlan {
            cqe.header_types = header_type::VLAN;
            cqe.vlan = (u16::from(tag.priority()) << 13 | tag.id()).into();
        }
    }
}

impl Engine {
    /// Takes up to a budget of packets, and returns whether there were any.
    #[inline(always)]
    pub(super) fn receive(&mut self, board: &mut Board) -> bool {
        // Looking for a second packet can miss the cache, which delays the first.
        let budget = if self.streaming { BUDGET } else { 1 };
        // It stays set if the budget runs out, so the poll after a lone packet looks for more.
        self.streaming = true;
        for count in 0..budget {
            let (mut cx, link) = Context::split(&mut self.shared, board);
            let Some(arrived) = link.peek() else {
                self.streaming = count > 1;
                return count > 0;
            };
            // SAFETY: the link keeps the packet in place until it is released, below.
            let bytes = unsafe { Source::new(arrived.as_ptr(), arrived.len()) };
            if self.queues.receive_fast(&mut cx, bytes).is_some() {
                arrived.release();
                link.prefetch_for_reply(budget == 1);
                continue;
            }
            let mad = self.queues.dispatch(&mut cx, bytes);
            arrived.release();
            link.prefetch_for_reply(budget == 1);
            if let Some(mad) = mad {
                self.take_mad(board, &mad);
            }
        }
        true
    }

    /// Offers a MAD to the port's own agents, and an SMP then to the host's QP0.
    #[cold]
    fn take_mad(&mut self, board: &mut Board, bytes: &[u8]) -> Option<()> {
        let (route @ Route::InfiniBand { lrh, .. }, rest) =
            Route::parse(LinkLayer::InfiniBand, bytes).ok()?
        else {
            return None;
        };
        if lrh.vl() != Lrh::MANAGEMENT_VL {
            return crate::sma::answer_for_counters(board, bytes);
        }
        let packet = Incoming::parse(Origin::Routed(&route), rest.into())?;
        let is_ours = lrh.dlid() == Lid::PERMISSIVE || board.port.has_lid(lrh.dlid());
        let is_datagram = packet.bth.opcode().transport() == Some(Transport::Ud);
        if !is_ours || !is_datagram || packet.bth.dest_qp() != Qpn::SMI {
            return None;
        }
        let mad = rest.get(Bth::LEN + Deth::LEN..)?;
        if crate::sma::receive(board, lrh.slid(), lrh.dlid(), mad) {
            return Some(());
        }
        let (mut cx, _) = Context::split(&mut self.shared, board);
        let smi = self
            .queues
            .special(Kind::Smi, cx.port)
            .and_then(|number| self.queues.qps.get_mut(number));
        let taken = smi.and_then(|qp| qp.take_datagram(&mut cx, packet));
        cx.port.counters.vl15_dropped += u64::from(taken.is_none());
        taken
    }
}

/// On InfiniBand these never reach the host: Linux would answer them with no MAD header.
#[cold]
fn asks_for_counters(mut packet: Incoming) -> bool {
    let Route::InfiniBand { lrh, .. } = packet.origin.route() else { return false };
    let mad = packet.body.take::<Deth>().and_then(|_| Mad::parse(&packet.body.to_vec()).ok());
    lrh.vl() != Lrh::MANAGEMENT_VL
        && mad.is_some_and(|it| {
            it.class() == Class::PERF && matches!(it.method(), Method::GET | Method::SET)
        })
}

impl Queues {
    /// The number in the table of a port's QP0 or QP1.
    fn special(&self, kind: Kind, port: &Port) -> Option<u32> {
        let is_it = |qp: &Qp| (qp.kind, qp.port) == (kind, port.number) && qp.is_receiving();
        self.special.iter().copied().find(|&number| self.qps.get(number).is_some_and(is_it))
    }

    /// Does what [`dispatch`](Self::dispatch) does, for an RC SEND Only, WRITE Only or ACK with no
    /// GRH. For any other packet it changes nothing, and returns `None`.
    ///
    /// The same checks run, but the route and the opcode are constants, so most code compiles away.
    #[inline(always)]
    fn receive_fast(&mut self, cx: &mut Context, mut bytes: Source) -> Option<()> {
        const SEND: Opcode = Opcode::new(Transport::Rc, Operation::SendOnly);
        const WRITE: Opcode = Opcode::new(Transport::Rc, Operation::WriteOnly);
        const ACK: Opcode = Opcode::new(Transport::Rc, Operation::Acknowledge);
        let lrh = take_local_route(cx.port, &mut bytes)?;
        let is_ours = lrh.vl() != Lrh::MANAGEMENT_VL && accepts_locally(cx.port, lrh);
        let packet = Incoming::parse(Origin::Local(lrh), bytes).filter(|_| is_ours)?;
        let qp = self.qps.get_mut(packet.bth.dest_qp().get()).filter(|qp| qp.kind == Kind::Rc)?;
        match packet.bth.opcode() {
            SEND => qp.take_packet(cx, Incoming { operation: Operation::SendOnly, ..packet }),
            WRITE => qp.take_packet(cx, Incoming { operation: Operation::WriteOnly, ..packet }),
            ACK => qp.take_packet(cx, Incoming { operation: Operation::Acknowledge, ..packet }),
            _ => return None,
        }
        Some(())
    }

    /// Hands a packet to its QP. An SMP or a request for counters comes back as a copy instead, since
    /// the port's agents need the link, which the packet borrows.
    #[inline(never)]
    fn dispatch(&mut self, cx: &mut Context, whole: Source) -> Option<Vec<u8>> {
        let mut bytes = whole;
        let route = &mut None;
        let origin = match take_local_route(cx.port, &mut bytes) {
            Some(lrh) if lrh.vl() == Lrh::MANAGEMENT_VL => return Some(whole.to_vec()),
            Some(lrh) if accepts_locally(cx.port, lrh) => Origin::Local(lrh),
            Some(_) => return None,
            None => {
                let (long, rest) = self.take_long_route(cx, whole)?;
                bytes = rest;
                Origin::Routed(route.insert(long))
            }
        };
        match Incoming::parse(origin, bytes) {
            Some(packet) if packet.bth.dest_qp() == Qpn::GSI && asks_for_counters(packet) => {
                return Some(whole.to_vec());
            }
            Some(packet) => self.deliver(cx, packet),
            None => cx.port.counters.receive_errors += 1,
        }
        None
    }

    /// Splits off any route but a lone LRH, if it leads to this port.
    #[inline(never)]
    fn take_long_route<'a>(
        &mut self,
        cx: &mut Context,
        mut bytes: Source<'a>,
    ) -> Option<(Route, Source<'a>)> {
        let mut copy = [0; LONGEST_ROUTE];
        Sink::from(&mut copy[..]).copy(bytes);
        let headers = &copy[..bytes.len().min(LONGEST_ROUTE)];
        let layer = if cx.port.ethernet { LinkLayer::Ethernet } else { LinkLayer::InfiniBand };
        let Ok((route, rest)) = Route::parse(layer, headers) else {
            self.raw.receive(cx, bytes);
            return None;
        };
        bytes.split(headers.len() - rest.len());
        accepts_globally(cx, &route).then_some((route, bytes))
    }

    #[inline(always)]
    fn deliver(&mut self, cx: &mut Context, packet: Incoming) {
        match self.qps.get_mut(packet.bth.dest_qp().get()) {
            Some(qp) => qp.take_packet(cx, packet),
            None => self.deliver_to_gsi_or_group(cx, packet),
        }
    }

    /// Delivers to QP1, or to the members of a multicast group.
    #[inline(never)]
    fn deliver_to_gsi_or_group(&mut self, cx: &mut Context, packet: Incoming) {
        let group = gids(&packet.origin.route()).map(|(_, group)| group);
        for index in 0.. {
            let member = match packet.bth.dest_qp() {
                Qpn::GSI => self.special(Kind::Gsi, cx.port).filter(|_| index == 0),
                Qpn::MULTICAST => {
                    group.and_then(|group| cx.shared.groups.get(&group)?.get(index).copied())
                }
                _ => None,
            };
            let Some(qp) = member.and_then(|number| self.qps.get_mut(number)) else { return };
            if qp.accepts(cx.port, &packet) {
                qp.take_datagram(cx, packet);
            }
        }
    }
}

impl Qp {
    #[inline(always)]
    fn take_packet(&mut self, cx: &mut Context, packet: Incoming) {
        // QP0 and QP1 are addressed as 0 and 1, never by the numbers that they have in the table.
        if matches!(self.kind, Kind::Smi | Kind::Gsi | Kind::Umr) || !self.accepts(cx.port, &packet)
        {
            return;
        }
        if self.kind == Kind::Ud {
            self.take_datagram(cx, packet);
            return;
        }
        if !self.settings.bth.migrated() && !self.follow_migration(cx, &{ packet }) {
            return;
        }
        if !self.settings.path.leads_to_sender_of(packet.origin) {
            cx.port.counters.receive_errors += 1;
        } else if packet.operation.is_response() {
            self.take_response(cx, packet);
        } else if self.kind == Kind::Xrc {
            self.take_xrc_request(cx, packet);
        } else {
            self.take_request(cx, packet);
        }
    }

    /// Checks the state, the port, the transport and the partition. QP1 is in all of its port's partitions.
    #[inline(always)]
    fn accepts(&self, port: &mut Port, packet: &Incoming) -> bool {
        let is_listening = self.is_receiving() && self.port == port.number;
        if !is_listening || packet.bth.opcode().transport() != Some(self.kind.transport()) {
            return false;
        }
        let pkey = packet.bth.pkey();
        let matches = self.pkey(port).matches(pkey)
            || (self.kind == Kind::Gsi && port.pkeys.iter().any(|own| own.matches(pkey)));
        if !matches {
            port.counters.pkey_violations += 1;
        }
        matches
    }
}

/// Splits off an LRH that a BTH follows. Even with `None`, `bytes` may have lost its start.
#[inline(always)]
fn take_local_route(port: &Port, bytes: &mut Source) -> Option<Lrh> {
    bytes.take::<Lrh>().filter(|lrh| !port.ethernet && lrh.next_header() == Lrh::NEXT_BTH)
}

/// Whether data with this LRH is for the port. What it sends to itself needs no active link.
#[inline(always)]
fn accepts_locally(port: &Port, lrh: Lrh) -> bool {
    if port.has_lid(lrh.dlid()) {
        return port.state >= PortState::Armed || port.has_lid(lrh.slid());
    }
    // Only forced loopback gives data these.
    lrh.dlid() == Lid::PERMISSIVE && lrh.slid() == Lid::PERMISSIVE
}

fn accepts_globally(cx: &Context, route: &Route) -> bool {
    let Some((_, destination)) = gids(route) else { return false };
    let port = &*cx.port;
    let joined = cx.shared.groups.contains_key(&destination);
    match route {
        Route::InfiniBand { lrh, .. } if lrh.dlid().is_multicast() => {
            joined && port.state >= PortState::Armed
        }
        Route::InfiniBand { lrh, .. } => accepts_locally(port, *lrh) && port.has_gid(destination),
        Route::RoceV1 { .. } => false,
        Route::RoceV2 { frame, .. } => {
            let wanted = (destination, frame.ethernet.destination());
            let vlan = frame.vlan.map(|tag| tag.id()).filter(|&id| id != 0);
            let mut addresses = port.roce_addresses.iter().flatten();
            let own = addresses
                .any(|own| (own.gid, own.mac) == wanted && own.vlan.filter(|&id| id != 0) == vlan);
            let is_looped_back =
                || wanted == (LOOPBACK_GID, port.mac) && frame.ethernet.source() == port.mac;
            port.roce_enabled && (own || (joined && port.admits(wanted.1)) || is_looped_back())
        }
    }
}
