//! The way through an InfiniBand switch: by LID, by group, or by directed route.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ferrib_wire::internal::{DirectedRoute, Hop, link_state_notice};
use ferrib_wire::mad::{Class, Mad, Method, Notice, Status};
use ferrib_wire::packet::{Bth, Deth, LinkLayer, Lrh, Opcode, Packet, Route};
use ferrib_wire::{Lid, PKey, Qpn};
use zerocopy::FromBytes;

use super::sma::Sma;
use super::{Action, OwnedPacket, Router};
use crate::fabric::LinkCounters;
use crate::fabric::region::Region;
use crate::fabric::tables::{SWITCH, Tables};
use crate::pma::{self, Reading, Totals};

const TRAP_INTERVAL: Duration = Duration::from_secs(1);

pub(super) struct Subnet {
    sma: Sma,
    actions: VecDeque<Action>,
    /// The transaction of the latest link change's trap.
    trap_id: u64,
    trap: Trap,
    /// For each port, how often its link has gone down, and its counters when they were cleared.
    counts: Vec<(u64, Totals)>,
    tables: Arc<Region<Tables>>,
}

/// Whether the subnet manager has yet to hear of a link change.
#[derive(Clone, Copy)]
enum Trap {
    Repressed,
    New,
    RepeatAt(Instant),
}

impl Subnet {
    pub fn new(name: &str, ports: u8, tables: Arc<Region<Tables>>) -> Self {
        Self {
            sma: Sma::new(name, ports, Arc::clone(&tables)),
            actions: VecDeque::new(),
            trap_id: 0,
            trap: Trap::Repressed,
            counts: vec![Default::default(); usize::from(ports) + 1],
            tables,
        }
    }

    fn route_data(&mut self, ingress: u8, lrh: Lrh, owned: &OwnedPacket) -> Vec<u8> {
        let mut exits = match lrh.dlid() {
            _ if !self.is_open(ingress) => Vec::new(),
            dlid if dlid.is_multicast() => self.sma.group(dlid).filter(|p| *p != ingress).collect(),
            dlid if dlid == self.sma.lid() => {
                self.serve_mad(ingress, owned);
                Vec::new()
            }
            dlid => vec![self.sma.port_of(dlid)],
        };
        exits.retain(|exit| self.is_open(*exit));
        exits
    }

    /// The switch's only general service is its counters. Others are refused, not left to time out.
    fn serve_mad(&mut self, ingress: u8, owned: &OwnedPacket) {
        let Some((request, _)) = parse_mad(owned, Qpn::GSI) else { return };
        let reply = pma::reply(&request, request.bth.pkey().full(), |mad| {
            Some(
                self.count(mad)
                    .map_or_else(|status| mad.response(status), |it| it.response(Status::OK)),
            )
        });
        self.actions.extend(reply.map(|(_, bytes)| Action::Send(ingress, bytes)));
    }

    fn count(&mut self, mad: &Mad) -> Result<Mad, Status> {
        if mad.class() != Class::PERF {
            return Err(Status::UNSUPPORTED);
        }
        let port = pma::port_of(mad);
        let Some((link_downed, cleared)) = self.counts.get_mut(usize::from(port)) else {
            return pma::answer(mad, None);
        };
        let link = LinkCounters { link_downed: *link_downed, ..self.tables.traffic(port) };
        let mut reading = Reading { port, totals: pma::totals(&link, 0), cleared: *cleared };
        pma::answer(mad, Some(&mut reading)).inspect(|_| *cleared = reading.cleared)
    }

    fn route_smp(
        &mut self,
        ingress: u8,
        lrh: Lrh,
        owned: &mut OwnedPacket,
        now: Instant,
    ) -> Option<u8> {
        if lrh.dlid() != Lid::PERMISSIVE && lrh.dlid() != self.sma.lid() {
            return Some(self.sma.port_of(lrh.dlid()));
        }
        let (_, mut smp) = parse_mad(owned, Qpn::SMI)?;
        let hop = match smp.class() {
            Class::SMP_DIRECTED => smp.route_incoming(ingress, true),
            Class::SMP_LID => Hop::Local,
            _ => Hop::Discard,
        };
        if hop == Hop::Local {
            self.serve(ingress, lrh.slid(), &smp, now);
            return None;
        }
        let (exit, bytes) = self.pack(&smp, hop)?;
        owned.bytes = bytes;
        Some(exit)
    }

    fn serve(&mut self, ingress: u8, source: Lid, smp: &Mad, now: Instant) {
        let represses = smp.method() == Method::TRAP_REPRESS && self.sma.admits(smp, now);
        if represses && smp.transaction_id() == self.trap_id {
            self.trap = Trap::Repressed;
        }
        let Some(mut answer) = self.sma.answer(smp, ingress, now, &mut self.actions) else {
            return;
        };
        let directed = answer.class() == Class::SMP_DIRECTED;
        let hop = if directed { answer.route_outgoing(true) } else { Hop::Lid(source) };
        self.send(&answer, hop);
    }

    fn send(&mut self, smp: &Mad, hop: Hop) {
        self.actions.extend(self.pack(smp, hop).map(|(exit, bytes)| Action::Send(exit, bytes)));
    }

    /// The port that an SMP leaves by, and its packet.
    fn pack(&self, smp: &Mad, hop: Hop) -> Option<(u8, Vec<u8>)> {
        let (exit, slid, dlid) = match hop {
            Hop::Port(exit) => (exit, Lid::PERMISSIVE, Lid::PERMISSIVE),
            Hop::Lid(dlid) => (self.sma.port_of(dlid), self.sma.lid(), dlid),
            Hop::Local | Hop::Discard => return None,
        };
        let lrh = Lrh::default().with_vl(Lrh::MANAGEMENT_VL).with_slid(slid).with_dlid(dlid);
        let route = Route::InfiniBand { lrh, grh: None };
        let bth = Bth::default().with_pkey(PKey::DEFAULT);
        Some((exit, Packet::datagram(route, bth, Deth::default(), &smp.emit()).to_vec()))
    }

    fn send_trap(&mut self, now: Instant) {
        if !self.sma.sm_lid().is_unicast() {
            // The first manager to come will look at every port anyway.
            self.trap = Trap::Repressed;
            return;
        }
        self.trap = Trap::RepeatAt(now + TRAP_INTERVAL);
        let trap = Mad::request::<Notice>(Class::SMP_LID, Method::TRAP)
            .with_transaction_id(self.trap_id)
            .with_attribute(&link_state_notice(self.sma.lid()));
        self.send(&trap, Hop::Lid(self.sma.sm_lid()));
    }
}

/// A whole, undamaged MAD for `qpn`.
fn parse_mad(owned: &OwnedPacket, qpn: Qpn) -> Option<(Packet<'_>, Mad)> {
    let packet = Packet::parse(LinkLayer::InfiniBand, &owned.bytes).ok()?;
    let wanted = packet.bth.opcode() == Opcode::UD_SEND && packet.bth.dest_qp() == qpn;
    Mad::parse(packet.payload).ok().filter(|_| wanted && !owned.sealed).map(|mad| (packet, mad))
}

impl Router for Subnet {
    fn route(&mut self, ingress: u8, owned: &mut OwnedPacket, now: Instant) -> Vec<u8> {
        match Lrh::read_from_prefix(&owned.bytes).map(|(lrh, _)| lrh).ok() {
            Some(lrh) if lrh.vl() == Lrh::MANAGEMENT_VL => {
                self.route_smp(ingress, lrh, owned, now).into_iter().collect()
            }
            Some(lrh) => self.route_data(ingress, lrh, owned),
            None => Vec::new(),
        }
    }

    fn link_changed(&mut self, port: u8, _: &str, up: bool) {
        self.sma.link_changed(port, up);
        self.counts[usize::from(port)].0 += u64::from(!up);
        self.trap_id += 1;
        self.trap = Trap::New;
    }

    fn is_open(&self, port: u8) -> bool {
        port != SWITCH && self.sma.passes_data(port)
    }

    fn is_disabled(&self, port: u8) -> bool {
        self.sma.is_disabled(port)
    }

    fn manager_port(&self) -> Option<u8> {
        self.sma.sm_lid().is_unicast().then(|| self.sma.port_of(self.sma.sm_lid()))
    }

    fn add_port(&mut self) {
        self.sma.add_port();
        self.counts.push(Default::default());
    }

    fn next_action(&mut self, now: Instant) -> Option<Action> {
        match self.trap {
            Trap::New => self.send_trap(now),
            Trap::RepeatAt(due) if due <= now => self.send_trap(now),
            _ => {}
        }
        self.actions.pop_front()
    }

    fn deadline(&self) -> Option<Instant> {
        match self.trap {
            Trap::RepeatAt(due) => Some(due),
            _ => None,
        }
    }
}
