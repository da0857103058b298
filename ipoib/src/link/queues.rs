//! The buffers and the completion queue of an interface, and the sends that are in flight.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use ferrib_verbs::{
    Buffer, BufferPool, Completion, CompletionQueue, DATAGRAM_HEADER_LEN, ProtectionDomain, QpKind,
    QueuePair, SendRequest, SharedReceiveQueue,
};
use ferrib_wire::{Mtu, Qpn};

use super::connections::MAX_CONNECTIONS;
use super::types::{Resources, Via};
use crate::address::HEADER_LEN;
use crate::counters::CountGuard;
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

struct PostedSend {
    guard: CountGuard,
    qp: Qpn,
    posted: Instant,
}

/// Each send queue has room for all the buffers that it can be given, so a post finds room.
pub(crate) struct Queues {
    pub(crate) cq: CompletionQueue,
    pub(crate) send_buffers: BufferPool,
    datagram_buffers: BufferPool,
    /// Where all connections receive, and its buffers. Absent in datagram mode.
    srq: Option<(SharedReceiveQueue, BufferPool)>,
    /// By tag, and so oldest first.
    posted: BTreeMap<u64, PostedSend>,
    next_tag: u64,
}

impl Queues {
    pub(crate) fn new(pd: &ProtectionDomain, mode: Mode) -> Result<Self> {
        // A closed QP keeps its room until its sends have been flushed, hence twice the need.
        let mut entries = 2 * (DATAGRAM_RECEIVES + DATAGRAM_SENDS);
        let (send_buffers, srq) = match mode {
            Mode::Datagram => (pd.pool(DATAGRAM_LEN, DATAGRAM_SENDS as usize)?, None),
            Mode::Connected => {
                entries += 2 * MAX_CONNECTIONS as u32 * (CONNECTED_SENDS + 1) + CONNECTED_RECEIVES;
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
            srq,
            posted: BTreeMap::new(),
            next_tag: 0,
        })
    }

    /// Whether only the spare buffers are left.
    pub(crate) fn has_only_spares(&self) -> bool {
        self.srq.is_some() && self.posted.len() >= CONNECTED_SENDS as usize
    }

    pub(crate) fn has_had_its_share(&self, connection: Qpn) -> bool {
        self.posted.values().filter(|send| send.qp == connection).count() >= SHARE
    }

    /// Until when no packets are taken from the host, unless a send completes before.
    pub(crate) fn holds_host_until(&self, now: Instant) -> Option<Instant> {
        let oldest = self.has_only_spares().then(|| self.posted.values().next())??;
        Some(oldest.posted + SLOW).filter(|&until| until > now)
    }

    pub(super) fn shared_receives(&self) -> Option<&SharedReceiveQueue> {
        self.srq.as_ref().map(|(queue, _)| queue)
    }

    pub(crate) fn datagram_qp(&self, resources: &Resources, pkey_index: u16) -> Result<QueuePair> {
        let qp = resources.pd.queue_pair(QpKind::Datagram).pkey_index(pkey_index).max_inline(0);
        let sends = self.send_buffers.capacity() as u32;
        Ok(qp.depth(sends, DATAGRAM_RECEIVES).build(&resources.port, &self.cq)?)
    }

    /// Posts every receive buffer that is free. One that is rejected returns to its pool.
    pub(crate) fn refill(&mut self, ud_qp: &mut QueuePair) {
        while let Some(buffer) = self.datagram_buffers.take()
            && ud_qp.post_receive(buffer, 0).is_ok()
        {}
        while let Some((queue, pool)) = &mut self.srq
            && let Some(buffer) = pool.take()
            && queue.post_receive(buffer, 0).is_ok()
        {}
    }

    /// A frame that the queue rejects has failed.
    pub(crate) fn post(
        &mut self,
        qp: &mut QueuePair,
        via: &Via,
        frame: Buffer,
        guard: CountGuard,
        now: Instant,
    ) {
        self.next_tag += 1;
        let guard = guard.posted();
        let request = SendRequest::send(frame).tag(self.next_tag);
        let posted = match via {
            Via::Datagram(handle, qpn, qkey) => qp.post_send(request.to(handle, *qpn, *qkey)),
            Via::Connection(_) => qp.post_send(request),
        };
        match posted {
            Ok(()) => {
                _ = self
                    .posted
                    .insert(self.next_tag, PostedSend { guard, qp: qp.number(), posted: now })
            }
            Err(rejected) => tracing::debug!("{rejected}"),
        }
    }

    /// Counts the packet of a completed send. One that failed is counted by dropping its guard.
    pub(crate) fn complete_send(&mut self, send: &Completion) {
        if let Some(send) = self.posted.remove(&send.tag()).filter(|_| send.status().is_ok()) {
            send.guard.complete();
        }
    }

    /// The QP of the oldest send, and when that counts as stalled.
    pub(crate) fn oldest_send(&self) -> Option<(Qpn, Instant)> {
        self.posted.values().next().map(|send| (send.qp, send.posted + STALL))
    }
}
