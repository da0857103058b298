//! The buffers and the completion queue of an interface, and the sends that are in flight.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use ferrib_verbs::{
    Buffer, BufferPool, Completion, CompletionQueue, DATAGRAM_HEADER_LEN, ProtectionDomain, QpKind,
    QueuePair, SendRequest, SharedReceiveQueue,
};
use ferrib_wire::{Mtu, Qpn};

use super::connections::MOST_CONNECTIONS;
use super::{Exit, Services};
use crate::address::HEADER_LEN;
use crate::ledger::Ticket;
use crate::{MAX_MTU, Mode, Result};

const DATAGRAM_LEN: usize = Mtu::Bytes4096.bytes();
const DATAGRAM_RECEIVES: u32 = 1024;
const DATAGRAM_SENDS: u32 = 256;
const CONNECTED_RECEIVES: u32 = 64;
pub(super) const CONNECTED_SENDS: u32 = 32;
/// Further buffers, so that a connection that has stopped holds up no other peer.
const SPARE_SENDS: u32 = 16;
/// A connection that has this many sends in flight gets no spare buffer.
const SHARE: usize = 8;
/// The host is held back no longer than this for one send.
const SLOW: Duration = Duration::from_millis(200);
/// A connection whose send takes this long is closed.
const STALL: Duration = Duration::from_secs(3);

struct Flight {
    ticket: Ticket,
    qp: Qpn,
    posted: Instant,
}

/// Each send queue is as deep as the buffers that it may hold, so whoever has one can post it.
pub(crate) struct Queues {
    pub(crate) cq: CompletionQueue,
    pub(crate) send_buffers: BufferPool,
    datagram_buffers: BufferPool,
    shared: Option<(SharedReceiveQueue, BufferPool)>,
    /// By tag, and so oldest first.
    flights: BTreeMap<u64, Flight>,
    next_tag: u64,
}

impl Queues {
    pub(crate) fn new(pd: &ProtectionDomain, mode: Mode) -> Result<Self> {
        // A closed QP keeps its room until its sends have been flushed, hence twice the need.
        let mut entries = 2 * (DATAGRAM_RECEIVES + DATAGRAM_SENDS);
        let (send_buffers, shared) = match mode {
            Mode::Datagram => (pd.pool(DATAGRAM_LEN, DATAGRAM_SENDS as usize)?, None),
            Mode::Connected => {
                entries += 2 * MOST_CONNECTIONS as u32 * (CONNECTED_SENDS + 1) + CONNECTED_RECEIVES;
                let pool = |count: u32| pd.pool(HEADER_LEN + MAX_MTU, count as usize);
                let receives = pd.shared_receive_queue(CONNECTED_RECEIVES, 1)?;
                (pool(CONNECTED_SENDS + SPARE_SENDS)?, Some((receives, pool(CONNECTED_RECEIVES)?)))
            }
        };
        Ok(Self {
            cq: pd.device().create_cq(entries)?,
            send_buffers,
            datagram_buffers: pd
                .pool(DATAGRAM_HEADER_LEN + DATAGRAM_LEN, DATAGRAM_RECEIVES as usize)?,
            shared,
            flights: BTreeMap::new(),
            next_tag: 0,
        })
    }

    /// Whether only the spare buffers are left.
    pub(crate) fn is_crowded(&self) -> bool {
        self.shared.is_some() && self.flights.len() >= CONNECTED_SENDS as usize
    }

    pub(crate) fn has_had_its_share(&self, connection: Qpn) -> bool {
        self.flights.values().filter(|flight| flight.qp == connection).count() >= SHARE
    }

    /// Until when the host's packets are left with it, unless a send ends before.
    pub(crate) fn holds_host_until(&self, now: Instant) -> Option<Instant> {
        let oldest = self.is_crowded().then(|| self.flights.values().next())??;
        Some(oldest.posted + SLOW).filter(|&until| until > now)
    }

    pub(super) fn shared_receives(&self) -> Option<&SharedReceiveQueue> {
        self.shared.as_ref().map(|(queue, _)| queue)
    }

    pub(crate) fn datagram_qp(&self, services: &Services, pkey_index: u16) -> Result<QueuePair> {
        let qp = services.pd.queue_pair(QpKind::Datagram).pkey_index(pkey_index).max_inline(0);
        let sends = self.send_buffers.capacity() as u32;
        Ok(qp.depth(sends, DATAGRAM_RECEIVES).build(&services.port, &self.cq)?)
    }

    /// Posts every receive buffer that is free.
    pub(crate) fn refill(&mut self, datagrams: &mut QueuePair) {
        while let Some(buffer) = self.datagram_buffers.take()
            && datagrams.post_receive(buffer, 0).is_ok()
        {}
        while let Some((queue, pool)) = &mut self.shared
            && let Some(buffer) = pool.take()
            && queue.post_receive(buffer, 0).is_ok()
        {}
    }

    /// A frame that the queue rejects has failed.
    pub(crate) fn post(
        &mut self,
        qp: &mut QueuePair,
        exit: &Exit,
        frame: Buffer,
        ticket: Ticket,
        now: Instant,
    ) {
        self.next_tag += 1;
        let (ticket, request) = (ticket.hand_over(), SendRequest::send(frame).tag(self.next_tag));
        let posted = match exit {
            Exit::Datagram(handle, qpn, qkey) => qp.post_send(request.to(handle, *qpn, *qkey)),
            Exit::Connection(_) => qp.post_send(request),
        };
        match posted {
            Ok(()) => {
                _ = self
                    .flights
                    .insert(self.next_tag, Flight { ticket, qp: qp.number(), posted: now })
            }
            Err(rejected) => tracing::debug!("{rejected}"),
        }
    }

    /// Books the end of a send.
    pub(crate) fn land(&mut self, send: &Completion) {
        if let Some(flight) = self.flights.remove(&send.tag()).filter(|_| send.status().is_ok()) {
            flight.ticket.complete();
        }
    }

    /// The QP of the oldest send, and when that counts as stalled.
    pub(crate) fn oldest(&self) -> Option<(Qpn, Instant)> {
        self.flights.values().next().map(|flight| (flight.qp, flight.posted + STALL))
    }
}
