//! From the host to the fabric.
//!
//! The host writes a packet straight into a send buffer. If the link knows the path to its next
//! hop, that buffer is posted. Otherwise the packet is copied out, and tried again at each step.

use std::time::Instant;

use etherparse::EtherType;
use ferrib_verbs::Buffer;

use super::{BATCH, Running};
use crate::address::{self, HEADER_LEN};
use crate::counters::CountGuard;
use crate::host::HostPacket;
use crate::ip::Addresses;
use crate::link::{Blocked, TxPath, Via};
use crate::network::NextHop;
use crate::{DropReason, Error, Result, oversize};

const MAX_WAITING: usize = 256;
/// Enough for the fragments of the longest packet.
const MAX_WAITING_FOR_ONE: usize = 64;

/// What is known of a packet to send, beside its bytes.
pub(super) struct TxInfo {
    ether_type: EtherType,
    hop: NextHop,
    /// False for our own ARP, neighbour discovery and DHCP, which always go by datagram.
    from_host: bool,
    guard: CountGuard,
}

/// A packet that waits for an answer or a buffer. It holds no buffer, so it blocks no other.
pub(super) struct Outgoing {
    info: TxInfo,
    packet: Vec<u8>,
}

impl Running {
    /// Sends what there is to send. Returns whether anything new came up.
    pub(super) fn transmit(&mut self, now: Instant) -> Result<bool> {
        let resolving = self.send_resolution(now);
        for outgoing in std::mem::take(&mut self.waiting) {
            self.send_copy(outgoing, now);
        }
        let from_host = self.take_from_host(now)?;
        Ok(resolving || from_host)
    }

    /// Closes the connection of the oldest send, if that has taken too long.
    pub(super) fn close_stalled_connection(&mut self, now: Instant) {
        if let Some((qp, _)) = self.queues.oldest_send().filter(|&(_, stall)| stall <= now) {
            self.link.iter_mut().for_each(|link| link.close_connection(qp));
        }
    }

    /// Sends ARP and neighbour discovery, and answers the CM. Returns whether anything was sent.
    fn send_resolution(&mut self, now: Instant) -> bool {
        let mut any = false;
        while let Some((hop, message)) =
            self.link.as_mut().and_then(|it| it.resolution()?.poll(now))
        {
            let to = if let NextHop::Interface(peer) = hop { Some(peer) } else { None };
            if let Some((ether_type, packet)) = message.emit(to) {
                let info =
                    TxInfo { ether_type, hop, from_host: false, guard: CountGuard::uncounted() };
                self.send_copy(Outgoing { info, packet }, now);
            }
            any = true;
        }
        // Last, since a neighbour that has just been given up has no timer to bring the task back.
        self.cm_resolver.answer(self.link.as_mut(), now);
        any
    }

    /// Sends an IP packet that is the interface's own.
    pub(super) fn send_own(&mut self, packet: Vec<u8>, now: Instant) {
        if let Some(info) = self.classify(&packet, CountGuard::uncounted()) {
            self.send_copy(Outgoing { info: TxInfo { from_host: false, ..info }, packet }, now);
        }
    }

    /// Takes packets for as long as there are buffers, which is the back-pressure on the host.
    fn take_from_host(&mut self, now: Instant) -> Result<bool> {
        for count in 0..BATCH {
            if self.queues.holds_host_until(now).is_some() {
                return Ok(count > 0);
            }
            let Some(mut frame) = self.queues.send_buffers.take() else { return Ok(count > 0) };
            let packet = self.host.next_packet(&mut frame[HEADER_LEN..]);
            let gone = |error| Error::Invalid(format!("its network device is gone: {error}"));
            match packet.map_err(gone)? {
                None => return Ok(count > 0),
                Some((HostPacket::InBuffer(len), guard)) => {
                    frame.truncate(HEADER_LEN + len);
                    self.send_in_place(frame, guard, now);
                }
                Some((HostPacket::Owned(packet), guard)) => {
                    drop(frame);
                    if let Some(info) = self.classify(&packet, guard) {
                        self.send_copy(Outgoing { info, packet }, now);
                    }
                }
            }
        }
        Ok(true)
    }

    fn classify(&self, packet: &[u8], guard: CountGuard) -> Option<TxInfo> {
        let Some(addresses) = Addresses::of(packet) else {
            guard.discard(DropReason::Malformed);
            return None;
        };
        let hop = self.routes.next_hop(addresses.destination);
        Some(TxInfo { ether_type: addresses.ether_type(), hop, from_host: true, guard })
    }

    fn resolve(&mut self, info: &TxInfo, now: Instant) -> Result<TxPath, Blocked> {
        let link = self.link.as_mut().ok_or(Blocked::Drop(DropReason::NoCarrier))?;
        let path = link.resolve(&self.resources, info.hop, info.from_host, now)?;
        if let Via::Connection(peer) = path.via
            && self.queues.has_only_spares()
            && link.connection(peer).is_some_and(|qp| self.queues.has_had_its_share(qp.number()))
        {
            return Err(Blocked::Wait);
        }
        Ok(path)
    }

    fn send_in_place(&mut self, frame: Buffer, guard: CountGuard, now: Instant) {
        let packet = &frame[HEADER_LEN..];
        let Some(info) = self.classify(packet, guard) else { return };
        match self.resolve(&info, now) {
            Ok(path) if packet.len() <= path.mtu => self.post(&path.via, frame, info, now),
            _ => {
                let packet = packet.to_vec();
                drop(frame);
                self.send_copy(Outgoing { info, packet }, now);
            }
        }
    }

    fn send_copy(&mut self, outgoing: Outgoing, now: Instant) {
        match (self.resolve(&outgoing.info, now), self.queues.send_buffers.take()) {
            (Err(Blocked::Drop(reason)), _) => outgoing.info.guard.discard(reason),
            (Ok(path), frame) if outgoing.packet.len() > path.mtu => {
                drop(frame);
                self.fragment_or_refuse(outgoing, path.mtu, now);
            }
            (Ok(path), Some(mut frame)) => {
                frame.truncate(HEADER_LEN + outgoing.packet.len());
                frame[HEADER_LEN..].copy_from_slice(&outgoing.packet);
                self.post(&path.via, frame, outgoing.info, now);
            }
            (Err(Blocked::Wait), _) | (Ok(_), None) => self.enqueue(outgoing),
        }
    }

    /// Sends fragments, of which only the last is counted, or else tells the host the MTU.
    fn fragment_or_refuse(
        &mut self,
        Outgoing { info, packet }: Outgoing,
        mtu: usize,
        now: Instant,
    ) {
        let mut fragments = oversize::fragments(&packet, mtu).unwrap_or_default();
        let Some(last) = fragments.pop() else {
            if let Some(error) = oversize::too_big(&packet, mtu) {
                self.host.deliver(&error);
            }
            return info.guard.discard(DropReason::TooBig);
        };
        for packet in fragments {
            self.send_copy(
                Outgoing { info: TxInfo { guard: CountGuard::uncounted(), ..info }, packet },
                now,
            );
        }
        self.send_copy(Outgoing { info, packet: last }, now);
    }

    fn enqueue(&mut self, outgoing: Outgoing) {
        let same_hop = self.waiting.iter().filter(|other| other.info.hop == outgoing.info.hop);
        if self.waiting.len() < MAX_WAITING && same_hop.count() < MAX_WAITING_FOR_ONE {
            self.waiting.push_back(outgoing);
        } else {
            outgoing.info.guard.discard(DropReason::QueueFull);
        }
    }

    fn post(&mut self, via: &Via, mut frame: Buffer, info: TxInfo, now: Instant) {
        frame[..HEADER_LEN].copy_from_slice(&address::header(info.ether_type));
        let qp = match via {
            Via::Datagram(..) => self.membership.as_mut().map(|it| &mut it.ud_qp),
            Via::Connection(peer) => self.link.as_mut().and_then(|link| link.connection(*peer)),
        };
        match qp {
            Some(qp) => self.queues.post(qp, via, frame, info.guard, now),
            None => info.guard.discard(DropReason::NoCarrier),
        }
    }
}
