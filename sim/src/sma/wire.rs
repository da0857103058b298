//! MADs that come over the cable, the answers to them, and traps.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use ferrib_wire::internal::{DirectedRoute, Hop, SmInfo, capabilities_notice};
use ferrib_wire::mad::{Attribute, Class, Mad, Method, Notice};
use ferrib_wire::packet::{Bth, Deth, LinkLayer, Lrh, Packet, Route};
use ferrib_wire::{Lid, PKey};

use crate::board::Board;
use crate::fabric::Destination;
use crate::pma;
use crate::port::PortState;

const MANAGEMENT_VL: u8 = 15;
/// SMPs have no flow control, so those beyond this many are dropped.
const OUTBOX_LIMIT: usize = 64;
const SEND_RETRY: Duration = Duration::from_millis(1);
const TRAP_PERIOD: Duration = Duration::from_secs(1);
const TRAP_ATTEMPTS: u8 = 8;

#[derive(Default)]
pub(super) struct Outbox {
    packets: VecDeque<(Destination, Vec<u8>)>,
    retry_at: Option<Instant>,
    /// When the capability trap is next sent, and how many more times.
    trap: Option<(Instant, u8)>,
    trap_id: u64,
}

impl Outbox {
    #[inline]
    pub(super) fn deadline(&self) -> Option<Instant> {
        self.retry_at.into_iter().chain(self.trap.map(|(due, _)| due)).min()
    }

    pub(super) fn repress(&mut self, transaction_id: u64) {
        self.trap.take_if(|_| transaction_id == self.trap_id);
    }
}

/// Takes an SMP from the cable. Returns false if it is for a subnet manager on the host.
pub(crate) fn receive(board: &mut Board, slid: Lid, dlid: Lid, bytes: &[u8]) -> bool {
    let Ok(mut mad) = Mad::parse(bytes) else { return true };
    let is_request = matches!(mad.method(), Method::GET | Method::SET | Method::TRAP_REPRESS);
    if !is_request || mad.attribute_id() == SmInfo::ID {
        return false;
    }
    let directed = mad.class() == Class::SMP_DIRECTED;
    let for_us = match directed {
        true => !mad.returning() && mad.route_incoming(board.port.number, false) == Hop::Local,
        false => mad.class() == Class::SMP_LID,
    };
    let response = for_us.then(|| super::process(board, &mad, true)).flatten();
    let Some(mut response) = response.filter(|_| mad.method() != Method::TRAP_REPRESS) else {
        return true;
    };
    if !directed || response.route_dlid() != Lid::PERMISSIVE {
        let source = if dlid.is_unicast() { dlid } else { board.port.lid };
        post(board, Destination::Lid(slid), source, slid, &response);
    } else if response.route_outgoing(false) == Hop::Port(board.port.number) {
        post(board, Destination::Switch, Lid::PERMISSIVE, Lid::PERMISSIVE, &response);
    }
    true
}

/// Answers a PerfMgt request from the cable, if it is for one of the port's partitions.
pub(crate) fn answer_for_counters(board: &mut Board, bytes: &[u8]) -> Option<()> {
    let request = Packet::parse(LinkLayer::InfiniBand, bytes).ok()?;
    let matching = board.port.pkeys.iter().filter(|ours| ours.matches(request.bth.pkey()));
    let pkey = *matching.max_by_key(|ours| ours.is_full())?;
    let (dlid, packet) = pma::reply(&request, pkey, |mad| super::process(board, mad, true))?;
    enqueue(board, Destination::Lid(dlid), packet);
    Some(())
}

/// Sends trap 144 until the subnet manager represses it.
pub(super) fn report_capabilities(board: &mut Board) {
    board.sma.outbox.trap = Some((board.now(), TRAP_ATTEMPTS));
    board.sma.outbox.trap_id += 1;
}

pub(super) fn run(board: &mut Board) {
    let now = board.now();
    if let Some((_, attempts)) = board.sma.outbox.trap.take_if(|(due, _)| *due <= now) {
        send_trap(board, attempts);
    }
    let outbox = &mut board.sma.outbox;
    outbox.packets.retain(|(to, packet)| !board.link.send(*to, packet));
    outbox.retry_at = (!outbox.packets.is_empty()).then(|| now + SEND_RETRY);
}

/// A port that no manager has brought up sends nothing: its first sweep will read the mask.
fn send_trap(board: &mut Board, attempts: u8) {
    let info = super::port_info(board);
    if board.port.state != PortState::Active || attempts == 0 {
        return;
    }
    let trap = Mad::request::<Notice>(Class::SMP_LID, Method::TRAP)
        .with_transaction_id(board.sma.outbox.trap_id)
        .with_attribute(&capabilities_notice(info.lid(), info.capabilities()));
    post(board, Destination::Lid(info.sm_lid()), info.lid(), info.sm_lid(), &trap);
    board.sma.outbox.trap = Some((board.now() + TRAP_PERIOD, attempts - 1));
}

fn post(board: &mut Board, to: Destination, slid: Lid, dlid: Lid, mad: &Mad) {
    let lrh = Lrh::default().with_vl(MANAGEMENT_VL).with_slid(slid).with_dlid(dlid);
    let route = Route::InfiniBand { lrh, grh: None };
    let bth = Bth::default().with_pkey(PKey::DEFAULT);
    let packet = Packet::datagram(route, bth, Deth::default(), &mad.emit()).to_vec();
    enqueue(board, to, packet);
}

fn enqueue(board: &mut Board, to: Destination, packet: Vec<u8>) {
    if board.sma.outbox.packets.len() < OUTBOX_LIMIT {
        board.sma.outbox.packets.push_back((to, packet));
    } else {
        board.port.counters.vl15_dropped += 1;
    }
    board.firmware_pending = true;
}
