//! Describing and making a QP.

use std::fmt;
use std::sync::{Arc, Mutex};

use ferrib_hca::provider::{Qp, QpConfig};
use ferrib_wire::QKey;

use super::control::SendCaps;
use super::receive::ReceiveQueue;
use super::send::SendQueue;
use super::{InitAttributes, QpControl, QpCore, QueuePair, ReceiveLimits};
use crate::cq::{AttachedQp, Demand, Reservation};
use crate::memory::ReceiveEpochs;
use crate::services;
use crate::slots::{self, Consumer, Receive, SendSlot};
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
    inline_receives: bool,
    init: InitAttributes,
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
            inline_receives: true,
            init: InitAttributes { pkey_index: 0, qkey, access },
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

    /// Whether the device may put a message of up to 32 bytes in its completion, from which polling
    /// copies it. That spares it a write to memory. It is on by default, and applies to a connected
    /// QP's own receive queue. Turn it off to receive into a [raw span](ProtectionDomain::raw_span).
    pub fn inline_receives(self, inline_receives: bool) -> Self {
        Self { inline_receives, ..self }
    }

    /// The entry of the port's partition table to use. The default is 0.
    pub fn pkey_index(mut self, index: u16) -> Self {
        self.init.pkey_index = index;
        self
    }

    /// The key that arriving datagrams must bear. The default is 0.
    pub fn qkey(mut self, qkey: QKey) -> Self {
        self.init.qkey = qkey;
        self
    }

    /// Which RDMA operations a connected peer may ask for. The default is all that the transport
    /// has, which is safe because the peer also needs a key.
    pub fn access(mut self, access: Access) -> Self {
        self.init.access = access;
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
    pub(crate) fn sends_as_qp1(self) -> Self {
        Self { sends_as_qp1: true, ..self }
    }

    /// Makes the QP on `port`, and reserves its room in `cq`.
    ///
    /// A datagram QP is ready at once. A connected one takes receives, and waits to be connected.
    pub fn build(&self, port: &Port, cq: impl AsRef<CqHandle>) -> Result<QueuePair> {
        let send_cq = cq.as_ref();
        let receive_cq = self.receive_cq.as_ref().unwrap_or(send_cq);
        let receive_depth = if self.shared.is_some() { 0 } else { self.receive_depth };
        let explain = |error: Error| error.during(format!("creating a queue pair ({})", self.kind));
        self.check(port, [send_cq, receive_cq]).map_err(explain)?;
        let config = QpConfig {
            kind: self.kind,
            port: port.number(),
            send_cq: Arc::clone(send_cq.hardware()),
            receive_cq: Arc::clone(receive_cq.hardware()),
            send_depth: self.send_depth,
            receive_depth,
            max_sges: self.max_pieces,
            max_inline: self.max_inline,
            inline_receives: self.has_inline_receives(),
            srq: self.shared.as_ref().map(|shared| Arc::clone(&shared.hardware)),
            sends_as_qp1: self.sends_as_qp1,
        };
        let hardware = self.pd.device().provider().create_qp(self.pd.hardware(), config)?;
        let reservations = self.reserve(send_cq, receive_cq, receive_depth).map_err(explain)?;
        self.assemble(port, hardware, reservations).map_err(explain)
    }

    /// Gives a new QP its slots, attaches it to its CQs, and starts it.
    fn assemble(
        &self,
        port: &Port,
        hardware: Box<dyn Qp>,
        reservations: Vec<Reservation>,
    ) -> Result<QueuePair> {
        // SAFETY: the QP is new, and the `SendQueue` keeps it for as long as the ring.
        let ring = unsafe { hardware.send_ring() };
        let ring = ring.ok_or_else(|| Error::invalid("its send depth must be at least 1"))?;
        let (slots, sends) = slots::ring(self.send_depth);
        let core = Arc::new(QpCore {
            number: hardware.number(),
            hardware,
            kind: self.kind,
            caps: SendCaps::of(self.kind, self.pd.device().attributes()),
            allowed: 0.into(),
            open: Mutex::new(true),
            sends: slots.observer(),
            resets: 0.into(),
            disabled_keys: Mutex::default(),
            has_srq: self.shared.is_some(),
            port: services::detached(port),
        });
        let send = SendQueue {
            ring,
            slots,
            pd: self.pd.id(),
            max_pieces: self.max_pieces,
            max_inline: self.max_inline,
            unsignalled: 0,
            max_unsignalled: (self.send_depth - 1) / 2,
            core: Arc::clone(&core),
        };
        let (receive, receives) = self.receive_queue(&*core.hardware).unzip();
        self.attach(&core, &reservations, sends, receives);

        let qp = QueuePair {
            send,
            receive,
            reservations,
            init: self.init,
            control: QpControl(core),
            _shared: self.shared.clone(),
            pd: self.pd.clone(),
        };
        qp.control.0.change(|hardware| self.init.apply(hardware))?;
        Ok(qp)
    }

    fn check(&self, port: &Port, cqs: [&CqHandle; 2]) -> Result<()> {
        port.expect_on(self.pd.device())?;
        let problem = if cqs.iter().any(|cq| cq.device() != self.pd.device()) {
            "its completion queue belongs to another device"
        } else if self.shared.as_ref().is_some_and(|shared| shared.pd != self.pd) {
            "its shared receive queue belongs to another protection domain"
        } else {
            return Ok(());
        };
        Err(Error::invalid(problem))
    }

    /// One reservation, or if the CQs differ one for sends and then one for receives.
    fn reserve(
        &self,
        send_cq: &CqHandle,
        receive_cq: &CqHandle,
        receives: u32,
    ) -> Result<Vec<Reservation>> {
        let shared = self.shared.as_ref().map(|shared| (shared.hardware.number(), shared.depth));
        if send_cq == receive_cq {
            return Ok(vec![
                send_cq
                    .reserve(Demand { own: self.send_depth.saturating_add(receives), shared })?,
            ]);
        }
        let sends = send_cq.reserve(Demand { own: self.send_depth, shared: None })?;
        Ok(vec![sends, receive_cq.reserve(Demand { own: receives, shared })?])
    }

    fn receive_queue(&self, hardware: &dyn Qp) -> Option<(ReceiveQueue, Consumer<Receive>)> {
        // SAFETY: the QP is new, and the `QueuePair` keeps it for as long as the ring.
        let ring = unsafe { hardware.receive_ring() }?;
        let limits = ReceiveLimits::new(&self.pd, self.max_pieces, !self.kind.is_connected());
        let (slots, consumer) = slots::ring(self.receive_depth);
        Some((
            ReceiveQueue { ring, slots, limits, is_inline: self.has_inline_receives() },
            consumer,
        ))
    }

    fn has_inline_receives(&self) -> bool {
        self.inline_receives && self.kind.is_connected() && self.shared.is_none()
    }

    /// Gives each CQ its ends of the QP's queues.
    fn attach(
        &self,
        core: &QpCore,
        reservations: &[Reservation],
        sends: Consumer<SendSlot>,
        mut receives: Option<Consumer<Receive>>,
    ) {
        let mut sends = Some(sends);
        for (at, reservation) in reservations.iter().enumerate() {
            let last = at + 1 == reservations.len();
            reservation.attach(AttachedQp {
                qpn: core.number(),
                kind: self.kind,
                link_layer: core.port.link_layer(),
                pd: self.pd.id(),
                sends: sends.take().unwrap_or_else(Consumer::idle),
                receives: receives.take_if(|_| last).unwrap_or_else(Consumer::idle),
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
