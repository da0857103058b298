//! The usual changes of a queue pair, by name.

use ferrib_wire::QKey;

use super::modify::ORDER;
use super::{Qp, QpChange, QpMask};
use crate::attributes::{Access, Peer, QpKind, QpState, Sending};
use crate::{Error, Result};

/// A change of state. Fields that a kind of queue pair has no use for are ignored.
#[derive(Clone, Copy, Debug)]
pub enum Transition {
    /// From any state. Its rings must then be restarted.
    Reset,
    /// From any state.
    Error,
    /// From RESET; or from INIT, to change these fields.
    Init {
        /// The entry of the port's partition table to use.
        pkey_index: u16,
        /// The key that datagrams must bear.
        qkey: QKey,
        /// What the peer may do.
        access: Access,
    },
    /// From INIT. Connections name their peer.
    ReadyToReceive(Option<Peer>),
    /// From RTR.
    ReadyToSend(Sending),
    /// From SQE back to RTS.
    Resume,
    /// In RTS.
    Update {
        /// The key that datagrams must bear.
        qkey: Option<QKey>,
        /// What the peer may do.
        access: Option<Access>,
        /// The code for how long the peer waits when we have no receive.
        min_rnr_timer: Option<u8>,
    },
}

impl dyn Qp {
    /// Makes one of the usual changes. After an error the QP is as it was.
    pub fn transition(&self, transition: &Transition) -> Result<()> {
        if matches!(transition, Transition::Resume) && self.query()?.state != QpState::SendError {
            let operation = format_args!("resuming queue pair {}", self.number());
            return Err(Error::invalid(ORDER).during(operation));
        }
        self.modify(&transition.change(self.kind()))
    }
}

impl Transition {
    fn change(&self, kind: QpKind) -> QpChange {
        let mut change = match *self {
            Self::Reset => QpChange::to(QpState::Reset),
            Self::Error => QpChange::to(QpState::Error),
            Self::Init { pkey_index, qkey, access } => QpChange::to(QpState::Init)
                .with_pkey_index(Some(pkey_index))
                .with_qkey(Some(qkey))
                .with_access(Some(access)),
            Self::ReadyToReceive(None) => QpChange::to(QpState::ReadyToReceive),
            Self::ReadyToReceive(Some(peer)) => ready_to_receive(&peer),
            Self::ReadyToSend(sending) => ready_to_send(&sending),
            Self::Resume => {
                QpChange { current: Some(QpState::SendError), ..QpChange::to(QpState::ReadyToSend) }
            }
            Self::Update { qkey, access, min_rnr_timer } => QpChange::to(QpState::ReadyToSend)
                .with_qkey(qkey)
                .with_access(access)
                .with_min_rnr_timer(min_rnr_timer),
        };
        // A peer is not ignored: a datagram QP that is given one must refuse it.
        change.mask &= QpMask::of(kind) | QpMask::PEER;
        change
    }
}

fn ready_to_receive(peer: &Peer) -> QpChange {
    let mut change = QpChange::to(QpState::ReadyToReceive);
    change.mask |= QpMask::PEER | QpMask::RESPONDER_RESOURCES;
    change.attributes.address = peer.address;
    change.attributes.peer_qpn = peer.qpn;
    change.attributes.mtu = Some(peer.mtu);
    change.attributes.receive_psn = peer.psn;
    change.attributes.responder_resources = peer.responder_resources;
    change.forced_loopback = peer.forced_loopback;
    change
        .with_min_rnr_timer(Some(peer.min_rnr_timer))
        .with_pkey_index(peer.pkey_index)
        .with_access(peer.access)
}

fn ready_to_send(sending: &Sending) -> QpChange {
    let mut change = QpChange::to(QpState::ReadyToSend);
    change.mask |= QpMask::SEND_PSN | QpMask::ACK_TIMEOUT | QpMask::INITIATOR_DEPTH;
    change.mask |= QpMask::RETRIES | QpMask::RNR_RETRIES;
    change.attributes.send_psn = sending.psn;
    change.attributes.ack_timeout = sending.ack_timeout;
    change.attributes.initiator_depth = sending.initiator_depth;
    change.attributes.retries = sending.retries;
    change.attributes.rnr_retries = sending.rnr_retries;
    change
}

/// Each sets an attribute and its bit of the mask, if there is a value.
impl QpChange {
    fn with_pkey_index(mut self, index: Option<u16>) -> Self {
        self.mask.set(QpMask::PKEY_INDEX, index.is_some());
        self.attributes.pkey_index = index.unwrap_or(0);
        self
    }

    fn with_qkey(mut self, qkey: Option<QKey>) -> Self {
        self.mask.set(QpMask::QKEY, qkey.is_some());
        self.attributes.qkey = qkey.unwrap_or(QKey(0));
        self
    }

    fn with_access(mut self, access: Option<Access>) -> Self {
        self.mask.set(QpMask::ACCESS, access.is_some());
        self.attributes.access = access.unwrap_or(Access::empty());
        self
    }

    fn with_min_rnr_timer(mut self, code: Option<u8>) -> Self {
        self.mask.set(QpMask::MIN_RNR_TIMER, code.is_some());
        self.attributes.min_rnr_timer = code.unwrap_or(0);
        self
    }
}
