//! Describing and making a QP.

use std::fmt;
use std::sync::{Arc, Mutex};

use ferrib_hca::mlx5::queue::{ReceiveRing, SendRing};
use ferrib_hca::mlx5::{Qp, QpConfig};
use ferrib_wire::QKey;

use super::control::Abilities;
use super::receive::ReceiveQueue;
use super::send::SendQueue;
use super::{QpControl, QpCore, QueuePair, ReceiveLimits, Start};
use crate::cq::{Member, Need, Room};
use crate::memory::ReceiveEpochs;
use crate::slots::{self, Consumer, Receive, Slot};
use crate::srq::SharedSlots;
use crate::{Access, CqHandle, Error, Port, ProtectionDomain, QpKind, Result, SharedReceiveQueue};

/// The description of a queue pair, from [`ProtectionDomain::queue_pair`]. It can build many.
#[derive(Clone)]
#[must_use = "a builder makes nothing until `build` is called"]
pub struct QueuePairBuilder {
    pd: ProtectionDomain,
    kind: QpKind,
    send_depth: u32,
    receive_depth: u32,
    max_pieces: u32,
    max_inline: u32,
    start: Start,
    receive_cq: Option<CqHandle>,
    shared: Option<Arc<SharedSlots>>,
    sends_as_qp1: bool,
}

impl QueuePairBuilder {
    pub(crate) fn new(pd: ProtectionDomain, kind: QpKind) -> Self {
        let qkey = if kind == QpKind::Gsi { QKey::GSI } else { QKey(0) };
        let mut access = match kind {
            QpKind::Reliable => Access::REMOTE_READ | Access::REMOTE_WRITE,
            QpKind::Unreliable => Access::REMOTE_WRITE,
            _ => Access::empty(),
        };
        access.set(
            Access::REMOTE_ATOMIC,
            kind == QpKind::Reliable && pd.device().attributes().atomics,
        );
        Self {
            pd,
            kind,
            send_depth: 64,
            receive_depth: 64,
            max_pieces: 1,
            max_inline: 64,
            start: Start { pkey_index: 0, qkey, access },
            receive_cq: None,
            shared: None,
            sends_as_qp1: false,
        }
    }

    /// How many sends and how many receives can be outstanding. The default is 64 of each.
    ///
    /// Exposing a buffer and invalidating its key each count as a send.
    pub fn depth(self, sends: u32, receives: u32) -> Self {
        Self { send_depth: sends, receive_depth: receives, ..self }
    }

    /// How many buffers can be [chained](crate::Buffer::chain) in one request. The default is 1.
    pub fn max_pieces(self, max_pieces: u32) -> Self {
        Self { max_pieces: max_pieces.max(1), ..self }
    }

    /// How many bytes can be sent [inline](crate::SendRequest::send_inline). The default is 64.
    pub fn max_inline(self, max_inline: u32) -> Self {
        Self { max_inline, ..self }
    }

    /// The entry of the port's partition table to use. The default is 0.
    pub fn pkey_index(mut self, index: u16) -> Self {
        self.start.pkey_index = index;
        self
    }

    /// The key that arriving datagrams must bear. The default is 0.
    pub fn qkey(mut self, qkey: QKey) -> Self {
        self.start.qkey = qkey;
        self
    }

    /// Which RDMA operations a connected peer may ask for. The default is all that the transport
    /// has, which is safe because the peer also needs a key.
    pub fn access(mut self, access: Access) -> Self {
        self.start.access = access;
        self
    }

    /// Has receives complete on another CQ than sends.
    pub fn receive_cq(self, cq: impl AsRef<CqHandle>) -> Self {
        Self { receive_cq: Some(cq.as_ref().clone()), ..self }
    }

    /// Draws receives from `queue`, in place of a queue of its own.
    pub fn shared_receives(self, queue: &SharedReceiveQueue) -> Self {
        Self { shared: Some(Arc::clone(queue.slots())), ..self }
    }

    /// Makes a datagram QP's packets come from QP1.
    #[doc(hidden)]
    pub fn sends_as_qp1(self) -> Self {
        Self { sends_as_qp1: true, ..self }
    }

    /// Makes the QP on `port`, and reserves its room in `cq`.
    ///
    /// A datagram QP is ready at once. A connected one takes receives, and waits to be connected.
    pub fn build(&self, port: &Port, cq: impl AsRef<CqHandle>) -> Result<QueuePair> {
        let built = self.try_build(port, cq.as_ref());
        built.map_err(|error| error.during(format_args!("building a queue pair ({})", self.kind)))
    }

    fn try_build(&self, port: &Port, send_cq: &CqHandle) -> Result<QueuePair> {
        let (pd, device) = (&self.pd, self.pd.device());
        let receive_cq = self.receive_cq.as_ref().unwrap_or(send_cq);
        self.check(port, [send_cq, receive_cq])?;
        let receive_depth = if self.shared.is_some() { 0 } else { self.receive_depth };
        let max_len = device.adapter().max_send_wqe_len();
        let send_blocks = SendRing::blocks_for(
            self.kind,
            self.send_depth,
            self.max_pieces,
            self.max_inline,
            max_len,
        )?;
        let rooms = self.reserve(send_cq, receive_cq, receive_depth)?;
        let hardware = Qp::new(
            pd.hardware(),
            QpConfig {
                kind: self.kind,
                port: port.number(),
                send_cq: Arc::clone(send_cq.hardware()),
                receive_cq: Arc::clone(receive_cq.hardware()),
                send_blocks,
                receive_entries: receive_depth,
                receive_segments: self.max_pieces,
                srq: self.shared.as_ref().map(|shared| Arc::clone(&shared.hardware)),
                sends_as_qp1: self.sends_as_qp1,
            },
        )?;

        let (slots, sends) = slots::ring(self.send_depth);
        let core = Arc::new(QpCore {
            hardware,
            kind: self.kind,
            abilities: Abilities::of(self.kind, device.attributes()),
            allowed: 0.into(),
            open: Mutex::new(true),
            sends: slots.gauge(),
            resets: 0.into(),
            disabled_keys: Mutex::default(),
            has_srq: self.shared.is_some(),
            port: port.detached(),
        });
        let send = SendQueue {
            // SAFETY: the QP is new, and `core` keeps its memory for as long as this one producer.
            ring: unsafe {
                SendRing::new(core.hardware.send_geometry(), device.adapter().registers())
            },
            slots,
            pd: pd.id(),
            max_pieces: self.max_pieces,
            max_inline: self.max_inline,
            unsignalled: 0,
            max_unsignalled: (self.send_depth - 1) / 2,
            core: Arc::clone(&core),
        };
        let (receive, receives) = self.receive_queue(&core.hardware).unzip();
        self.join(&core, &rooms, sends, receives);

        let (start, _shared) = (self.start, self.shared.clone());
        let qp = QueuePair {
            send,
            receive,
            rooms,
            start,
            control: QpControl(core),
            _shared,
            pd: pd.clone(),
        };
        qp.control.0.change(|hardware| start.apply(hardware, self.kind))?;
        Ok(qp)
    }

    fn check(&self, port: &Port, cqs: [&CqHandle; 2]) -> Result<()> {
        port.expect_on(self.pd.device())?;
        let problem = if cqs.iter().any(|cq| cq.device() != self.pd.device()) {
            "its completion queue belongs to another device"
        } else if self.shared.as_ref().is_some_and(|shared| shared.pd != self.pd) {
            "its shared receive queue belongs to another protection domain"
        } else if self.send_depth == 0 {
            "its send depth must be at least 1"
        } else {
            return Ok(());
        };
        Err(Error::invalid(problem))
    }

    /// One room, or if the CQs differ one for sends and then one for receives.
    fn reserve(
        &self,
        send_cq: &CqHandle,
        receive_cq: &CqHandle,
        receives: u32,
    ) -> Result<Vec<Room>> {
        let shared = self.shared.as_ref().map(|shared| (shared.hardware.number(), shared.depth));
        if send_cq == receive_cq {
            return Ok(vec![
                send_cq.reserve(Need { own: self.send_depth.saturating_add(receives), shared })?,
            ]);
        }
        let sends = send_cq.reserve(Need { own: self.send_depth, shared: None })?;
        Ok(vec![sends, receive_cq.reserve(Need { own: receives, shared })?])
    }

    fn receive_queue(&self, hardware: &Qp) -> Option<(ReceiveQueue, Consumer<Receive>)> {
        // SAFETY: the QP is new, and the `QueuePair` keeps its memory for this one producer.
        let ring = unsafe { ReceiveRing::new(hardware.receive_geometry()?) };
        let limits = ReceiveLimits::new(&self.pd, self.max_pieces, !self.kind.is_connected());
        let (slots, consumer) = slots::ring(self.receive_depth);
        Some((ReceiveQueue { ring, slots, limits }, consumer))
    }

    /// Gives each CQ its ends of the QP's queues.
    fn join(
        &self,
        core: &QpCore,
        rooms: &[Room],
        sends: Consumer<Slot>,
        mut receives: Option<Consumer<Receive>>,
    ) {
        let mut sends = Some(sends);
        for (at, room) in rooms.iter().enumerate() {
            let last = at + 1 == rooms.len();
            room.join(Member {
                qpn: core.number(),
                kind: self.kind,
                link_layer: core.port.link_layer(),
                pd: self.pd.id(),
                sends: sends.take(),
                receives: receives.take_if(|_| last),
                shared: self.shared.clone().filter(|_| last),
                receive_epochs: ReceiveEpochs::new(self.pd.device().key_clock()),
                earlier_succeeded: None,
            });
        }
    }
}

impl fmt::Debug for QueuePairBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { kind, send_depth, receive_depth, .. } = self;
        write!(f, "QueuePairBuilder({kind}, {send_depth} sends, {receive_depth} receives)")
    }
}
