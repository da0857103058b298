//! Packets on their way between the host and the link.

use std::time::Instant;

use etherparse::EtherType;
use ferrib_verbs::{Buffer, Completion, WorkError};

use super::Running;
use crate::address::{self, HEADER_LEN};
use crate::host::Taken;
use crate::ip::Addresses;
use crate::ledger::Ticket;
use crate::link::{Exit, Obstacle, Way};
use crate::network::Hop;
use crate::resolution::Message;
use crate::{DropReason, Error, Result, oversize};

/// How many packets move in one direction before the other has its turn.
const BATCH: usize = 64;
const MOST_WAITING: usize = 256;
/// Enough for the fragments of the longest packet.
const MOST_WAITING_FOR_ONE: usize = 64;

/// What travels with a packet.
pub(super) struct Label {
    kind: EtherType,
    hop: Hop,
    /// ARP and neighbour discovery always go by datagram.
    bulk: bool,
    ticket: Ticket,
}

/// A packet that waits for an answer or a buffer. It holds no buffer, so it blocks no other.
pub(super) struct Outgoing {
    label: Label,
    packet: Vec<u8>,
}

impl Running {
    /// Returns whether anything moved, in which case there may be more.
    pub(super) fn move_packets(&mut self, now: Instant) -> Result<bool> {
        let completions =
            std::iter::from_fn(|| self.queues.cq.poll().map(|it| self.finish(&it, now)));
        let mut moved = completions.take(BATCH).count() > 0;
        if let Some((qp, _)) = self.queues.oldest().filter(|&(_, stall)| stall <= now) {
            self.link.iter_mut().for_each(|link| link.close(qp));
        }
        if let Some(membership) = &mut self.membership {
            self.queues.refill(&mut membership.datagrams);
        }
        if self.draining_until.is_none() {
            moved |= self.answer_neighbours(now);
            std::mem::take(&mut self.waiting).into_iter().for_each(|it| self.send_copy(it, now));
            moved |= self.take_from_host(now)?;
        }
        self.host.flush();
        Ok(moved)
    }

    fn finish(&mut self, completion: &Completion, now: Instant) {
        if !completion.is_receive() {
            self.queues.land(completion);
        }
        match completion.status() {
            Ok(()) if completion.is_receive() => self.receive(completion, now),
            Ok(()) => {}
            Err(error) => self.recover(completion, error),
        }
    }

    /// A failed send stops a datagram QP until it is resumed, and any failure ends a connection.
    fn recover(&mut self, completion: &Completion, error: WorkError) {
        self.link.iter_mut().for_each(|link| link.close(completion.qp()));
        if error == WorkError::Flushed {
            return;
        }
        tracing::debug!(
            "IPoIB: a {} on QP {} failed: {error}",
            completion.operation(),
            completion.qp()
        );
        let control = self.membership.as_ref().map(|membership| membership.datagrams.control());
        let datagrams = control.filter(|qp| qp.number() == completion.qp());
        if datagrams.is_some_and(|qp| completion.is_receive() || qp.resume().is_err()) {
            self.drop_membership();
            self.stale = true;
        }
    }

    fn receive(&mut self, completion: &Completion, now: Instant) {
        let sender = completion.sender();
        let Some(link) = &mut self.link else { return };
        if sender.as_ref().is_some_and(|sender| link.is_echo(sender)) {
            return;
        }
        let ledger = &self.shared.ledger;
        let Some((kind, packet)) = address::split(completion.bytes()) else {
            return ledger.count_receive_error();
        };
        if let Some(message) = Message::parse(kind, packet) {
            link.receive(message, sender.as_ref(), now);
        } else if Addresses::of(packet).map(Addresses::kind) == Some(kind)
            && self.host.deliver(packet)
        {
            ledger.count_received();
        } else {
            ledger.count_receive_error();
        }
    }

    /// Returns whether there was anything to send.
    fn answer_neighbours(&mut self, now: Instant) -> bool {
        let mut any = false;
        while let Some((hop, message)) =
            self.link.as_mut().and_then(|it| it.resolution()?.poll(now))
        {
            let to = if let Hop::Interface(peer) = hop { Some(peer) } else { None };
            if let Some((kind, packet)) = message.emit(to) {
                let label = Label { kind, hop, bulk: false, ticket: Ticket::none() };
                self.send_copy(Outgoing { label, packet }, now);
            }
            any = true;
        }
        // Last, since a neighbour that has just been given up has no timer to bring the task back.
        self.questions.answer(self.link.as_mut(), now);
        any
    }

    /// Takes packets for as long as there are buffers, which is the back-pressure on the host.
    fn take_from_host(&mut self, now: Instant) -> Result<bool> {
        for count in 0..BATCH {
            if self.queues.holds_host_until(now).is_some() {
                return Ok(count > 0);
            }
            let Some(mut frame) = self.queues.send_buffers.take() else { return Ok(count > 0) };
            let taken = self.host.take(&mut frame[HEADER_LEN..]);
            let gone = |error| Error::Invalid(format!("its network device is gone: {error}"));
            match taken.map_err(gone)? {
                None => return Ok(count > 0),
                Some((Taken::InPlace(len), ticket)) => {
                    frame.truncate(HEADER_LEN + len);
                    self.send_in_place(frame, ticket, now);
                }
                Some((Taken::Apart(packet), ticket)) => {
                    drop(frame);
                    if let Some(label) = self.label(&packet, ticket) {
                        self.send_copy(Outgoing { label, packet }, now);
                    }
                }
            }
        }
        Ok(true)
    }

    fn label(&self, packet: &[u8], ticket: Ticket) -> Option<Label> {
        let Some(addresses) = Addresses::of(packet) else {
            ticket.discard(DropReason::Malformed);
            return None;
        };
        let hop = self.routes.next_hop(addresses.destination);
        Some(Label { kind: addresses.kind(), hop, bulk: true, ticket })
    }

    fn way(&mut self, label: &Label, now: Instant) -> Result<Way, Obstacle> {
        let link = self.link.as_mut().ok_or(Obstacle::Drop(DropReason::NoCarrier))?;
        let way = link.way(&self.services, label.hop, label.bulk, now)?;
        if let Exit::Connection(peer) = way.exit
            && self.queues.is_crowded()
            && link.connection(peer).is_some_and(|qp| self.queues.has_had_its_share(qp.number()))
        {
            return Err(Obstacle::Wait);
        }
        Ok(way)
    }

    fn send_in_place(&mut self, frame: Buffer, ticket: Ticket, now: Instant) {
        let packet = &frame[HEADER_LEN..];
        let Some(label) = self.label(packet, ticket) else { return };
        match self.way(&label, now) {
            Ok(way) if packet.len() <= way.mtu => self.post(&way.exit, frame, label, now),
            _ => {
                let packet = packet.to_vec();
                drop(frame);
                self.send_copy(Outgoing { label, packet }, now);
            }
        }
    }

    fn send_copy(&mut self, outgoing: Outgoing, now: Instant) {
        match (self.way(&outgoing.label, now), self.queues.send_buffers.take()) {
            (Err(Obstacle::Drop(reason)), _) => outgoing.label.ticket.discard(reason),
            (Ok(way), frame) if outgoing.packet.len() > way.mtu => {
                drop(frame);
                self.shrink(outgoing, way.mtu, now);
            }
            (Ok(way), Some(mut frame)) => {
                frame.truncate(HEADER_LEN + outgoing.packet.len());
                frame[HEADER_LEN..].copy_from_slice(&outgoing.packet);
                self.post(&way.exit, frame, outgoing.label, now);
            }
            (Err(Obstacle::Wait), _) | (Ok(_), None) => self.hold(outgoing),
        }
    }

    /// Sends fragments, of which the last bears the ticket, or else tells the host the MTU.
    fn shrink(&mut self, Outgoing { label, packet }: Outgoing, mtu: usize, now: Instant) {
        let mut fragments = oversize::fragments(&packet, mtu).unwrap_or_default();
        let Some(last) = fragments.pop() else {
            if let Some(error) = oversize::too_big(&packet, mtu) {
                self.host.deliver(&error);
            }
            return label.ticket.discard(DropReason::TooBig);
        };
        for packet in fragments {
            self.send_copy(
                Outgoing { label: Label { ticket: Ticket::none(), ..label }, packet },
                now,
            );
        }
        self.send_copy(Outgoing { label, packet: last }, now);
    }

    fn hold(&mut self, outgoing: Outgoing) {
        let same_hop = self.waiting.iter().filter(|other| other.label.hop == outgoing.label.hop);
        if self.waiting.len() < MOST_WAITING && same_hop.count() < MOST_WAITING_FOR_ONE {
            self.waiting.push_back(outgoing);
        } else {
            outgoing.label.ticket.discard(DropReason::QueueFull);
        }
    }

    fn post(&mut self, exit: &Exit, mut frame: Buffer, label: Label, now: Instant) {
        frame[..HEADER_LEN].copy_from_slice(&address::header(label.kind));
        let qp = match exit {
            Exit::Datagram(..) => self.membership.as_mut().map(|it| &mut it.datagrams),
            Exit::Connection(peer) => self.link.as_mut().and_then(|link| link.connection(*peer)),
        };
        match qp {
            Some(qp) => self.queues.post(qp, exit, frame, label.ticket, now),
            None => label.ticket.discard(DropReason::NoCarrier),
        }
    }
}
