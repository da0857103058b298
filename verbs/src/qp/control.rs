//! A QP's state, which any thread may change.

use std::fmt;
use std::sync::atomic::{AtomicU8, AtomicU32, Ordering};
use std::sync::{Arc, Mutex};

use ferrib_hca::provider::{Key, Qp, Transition};
use ferrib_wire::{Gid, QKey, Qpn};

use crate::slots::{Observer, SendSlot};
use crate::{
    Access, DeviceAttributes, Error, Peer, Port, PostError, QpAttributes, QpKind, QpState, Result,
    Sending, lock,
};

bitflags::bitflags! {
    /// What a send queue can do, and what a request needs of it.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub(super) struct SendCaps: u8 {
        const CONNECTED = 1 << 0;
        const DATAGRAM = 1 << 1;
        const WRITE = 1 << 2;
        /// Reads, and invalidation of the peer's keys.
        const RELIABLE = 1 << 3;
        const ATOMIC = 1 << 4;
        const KEYS = 1 << 5;
    }
}

impl SendCaps {
    pub(super) fn of(kind: QpKind, device: &DeviceAttributes) -> Self {
        let mut caps = match kind {
            QpKind::Reliable => Self::all() - Self::DATAGRAM,
            QpKind::Unreliable => Self::CONNECTED | Self::WRITE,
            _ => Self::DATAGRAM,
        };
        if !device.atomics {
            caps -= Self::ATOMIC;
        }
        if !device.fast_registration {
            caps -= Self::KEYS;
        }
        caps
    }
}

/// What a QP's handles share. While it lives, the QP's number is not given to another.
pub(crate) struct QpCore {
    pub(super) hardware: Box<dyn Qp>,
    pub(super) number: Qpn,
    pub(super) kind: QpKind,
    pub(super) caps: SendCaps,
    /// `caps` in the states that take sends, and otherwise none.
    pub(super) allowed: AtomicU8,
    /// Held during a transition. False once the `QueuePair` has been dropped.
    pub(super) open: Mutex<bool>,
    pub(super) sends: Observer<SendSlot>,
    pub(super) resets: AtomicU32,
    /// Keys whose index must not go to another key, each with the request that may yet bind it.
    pub(super) disabled_keys: Mutex<Vec<(u32, Box<dyn Key>)>>,
    pub(super) has_srq: bool,
    pub(super) port: Port,
}

impl QpCore {
    #[inline(always)]
    pub(crate) fn number(&self) -> Qpn {
        self.number
    }

    #[inline(always)]
    pub(super) fn allows(&self, needs: SendCaps) -> Result<(), PostError> {
        let allowed = SendCaps::from_bits_retain(self.allowed.load(Ordering::Relaxed));
        if allowed.contains(needs) { Ok(()) } else { Err(self.refusal(needs)) }
    }

    #[cold]
    fn refusal(&self, needs: SendCaps) -> PostError {
        let lacking = needs - self.caps;
        if lacking.is_empty() {
            PostError::NotReady
        } else if (SendCaps::CONNECTED | SendCaps::DATAGRAM).contains(lacking) {
            PostError::Destination
        } else {
            PostError::Unsupported
        }
    }

    /// Runs `change` unless the QP is closed, then lets sends in or keeps them out.
    pub(super) fn change(
        &self,
        change: impl FnOnce(&(dyn Qp + 'static)) -> Result<()>,
    ) -> Result<()> {
        let open = lock(&self.open);
        if !*open {
            return Err(Error::invalid(format_args!("QP {} has been dropped", self.number())));
        }
        let outcome = change(&*self.hardware);
        let sends = matches!(self.hardware.state(), QpState::ReadyToSend | QpState::Error);
        self.allowed.store(if sends { self.caps.bits() } else { 0 }, Ordering::Release);
        outcome
    }

    pub(super) fn modify(&self, transition: &Transition) -> Result<()> {
        self.change(|qp| qp.transition(transition))
    }

    pub(crate) fn to_error(&self) -> Result<()> {
        self.modify(&Transition::Error)
            .or_else(|error| if *lock(&self.open) { Err(error) } else { Ok(()) })
    }

    /// Whether software has moved it to the error state, as the adapter also does by itself.
    #[cfg(feature = "tokio")]
    pub(super) fn was_stopped(&self) -> bool {
        let _no_transition = lock(&self.open);
        self.hardware.state() == QpState::Error
    }

    /// Whether request `position` of the send queue is not known to have ended.
    pub(crate) fn may_yet_run(&self, position: u32) -> bool {
        let open = *lock(&self.open);
        open && self.sends.is_outstanding(position)
    }

    /// How often it has been reset. It wraps.
    #[inline]
    pub(crate) fn resets(&self) -> u32 {
        self.resets.load(Ordering::Relaxed)
    }

    /// Keeps a disabled key until request `position` has ended. Each request has at most one.
    pub(crate) fn keep_disabled_key(&self, position: u32, key: Box<dyn Key>) {
        let mut keys = lock(&self.disabled_keys);
        keys.push((position, key));
        keys.retain(|(position, _)| self.may_yet_run(*position));
    }

    /// Moves the device's QP to RESET. The caller holds `open`.
    pub(super) fn reset(&self) -> Result<()> {
        // In error, a shared receive that is half filled is flushed; a reset would lose it.
        let drained =
            if self.has_srq { self.hardware.transition(&Transition::Error) } else { Ok(()) };
        self.hardware.transition(&Transition::Reset).and(drained)
    }

    /// Stops the QP for good. Afterwards the device touches none of its buffers.
    pub(super) fn close(&self) {
        let mut open = lock(&self.open);
        if let Err(error) = self.reset() {
            self.port.device().fail(error);
        }
        *open = false;
        drop(open);
        lock(&self.disabled_keys).clear();
    }
}

/// Changes the state of a [`QueuePair`](crate::QueuePair), from any thread and while another posts.
///
/// Connection managers use this; with one, a program needs only [`to_error`](Self::to_error). The
/// QP's number is not given to another QP while a control lives, even once the QP has been dropped.
#[derive(Clone)]
pub struct QpControl(pub(super) Arc<QpCore>);

impl QpControl {
    /// The QP's number.
    pub fn number(&self) -> Qpn {
        self.0.number()
    }

    /// Its transport service.
    pub fn kind(&self) -> QpKind {
        self.0.kind
    }

    /// The port that it uses.
    pub fn port(&self) -> &Port {
        &self.0.port
    }

    /// Whether it takes its receives from a shared queue.
    pub(crate) fn has_srq(&self) -> bool {
        self.0.has_srq
    }

    /// Asks the device for its state and settings.
    pub fn attributes(&self) -> Result<QpAttributes> {
        self.0.hardware.query()
    }

    /// Connects a new RC or UC queue pair by hand, where no connection manager is used.
    pub fn connect(&self, peer: &Peer, sending: &Sending) -> Result<()> {
        self.to_ready_to_receive(peer)?;
        self.to_ready_to_send(sending)
    }

    /// The first half of [`connect`](Self::connect): INIT to RTR.
    pub fn to_ready_to_receive(&self, peer: &Peer) -> Result<()> {
        self.expect_connected(true, "has no one peer; give each datagram its destination")?;
        self.0.modify(&Transition::ReadyToReceive(Some(*peer)))
    }

    /// The second half of [`connect`](Self::connect): RTR to RTS.
    pub fn to_ready_to_send(&self, sending: &Sending) -> Result<()> {
        self.0.modify(&Transition::ReadyToSend(*sending))
    }

    /// Stops the QP: what is outstanding, or is posted later, completes as flushed.
    ///
    /// It does nothing to a QP that has been dropped.
    pub fn to_error(&self) -> Result<()> {
        self.0.to_error()
    }

    /// Lets an unreliable QP send again after a failed send: SQE to RTS.
    pub fn resume(&self) -> Result<()> {
        self.0.change(|qp| qp.transition(&Transition::Resume).map(|()| self.0.sends.note_restart()))
    }

    /// Changes the key that datagrams must bear.
    pub fn set_qkey(&self, qkey: QKey) -> Result<()> {
        self.expect_connected(false, "has no Q_Key")?;
        self.0.modify(&Transition::Update { qkey: Some(qkey), access: None, min_rnr_timer: None })
    }

    /// Changes which RDMA operations a connected peer may ask for. Keys still decide where.
    pub fn set_access(&self, access: Access) -> Result<()> {
        self.expect_connected(true, "serves no RDMA operations")?;
        self.0.modify(&Transition::Update { qkey: None, access: Some(access), min_rnr_timer: None })
    }

    /// Has a datagram QP receive a multicast group's packets.
    ///
    /// On InfiniBand the port must also join the group, through the subnet administrator.
    pub fn attach_multicast(&self, group: Gid) -> Result<()> {
        self.0.change(|qp| qp.attach(group))
    }

    /// Undoes [`attach_multicast`](Self::attach_multicast). Dropping the QP does so too.
    pub fn detach_multicast(&self, group: Gid) -> Result<()> {
        self.0.change(|qp| qp.detach(group))
    }

    fn expect_connected(&self, connected: bool, otherwise: &str) -> Result<()> {
        if self.kind().is_connected() != connected {
            return Err(Error::invalid(format_args!("{self:?} {otherwise}")));
        }
        Ok(())
    }
}

impl fmt::Debug for QpControl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} QP {} on {}", self.kind(), self.number(), self.port())
    }
}
