//! Changing a queue pair by attributes and a mask, as `ibv_modify_qp` does.

use crate::attributes::{Address, QpAttributes, QpKind, QpState};
use crate::{Error, Result};

bitflags::bitflags! {
    /// Which fields of a [`QpAttributes`] a change sets.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct QpMask: u32 {
        /// [`QpAttributes::state`].
        const STATE = 1 << 0;
        /// [`QpAttributes::pkey_index`].
        const PKEY_INDEX = 1 << 1;
        /// [`QpAttributes::qkey`].
        const QKEY = 1 << 2;
        /// [`QpAttributes::access`].
        const ACCESS = 1 << 3;
        /// [`QpAttributes::address`].
        const ADDRESS = 1 << 4;
        /// [`QpAttributes::peer_qpn`].
        const PEER_QPN = 1 << 5;
        /// [`QpAttributes::mtu`].
        const MTU = 1 << 6;
        /// [`QpAttributes::send_psn`].
        const SEND_PSN = 1 << 7;
        /// [`QpAttributes::receive_psn`].
        const RECEIVE_PSN = 1 << 8;
        /// [`QpAttributes::ack_timeout`].
        const ACK_TIMEOUT = 1 << 9;
        /// [`QpAttributes::retries`].
        const RETRIES = 1 << 10;
        /// [`QpAttributes::rnr_retries`].
        const RNR_RETRIES = 1 << 11;
        /// [`QpAttributes::min_rnr_timer`].
        const MIN_RNR_TIMER = 1 << 12;
        /// [`QpAttributes::initiator_depth`].
        const INITIATOR_DEPTH = 1 << 13;
        /// [`QpAttributes::responder_resources`].
        const RESPONDER_RESOURCES = 1 << 14;
    }
}

impl QpMask {
    /// What names a connection's peer.
    pub const PEER: Self =
        Self::ADDRESS.union(Self::PEER_QPN).union(Self::MTU).union(Self::RECEIVE_PSN);

    /// The attributes that a QP of this kind has.
    pub fn of(kind: QpKind) -> Self {
        let common = Self::STATE | Self::PKEY_INDEX | Self::SEND_PSN;
        match kind {
            QpKind::Reliable => Self::all() - Self::QKEY,
            QpKind::XrcInitiator => {
                Self::all() - Self::QKEY - Self::RESPONDER_RESOURCES - Self::MIN_RNR_TIMER
            }
            QpKind::XrcTarget => {
                Self::all() - Self::QKEY - Self::RETRIES - Self::RNR_RETRIES - Self::INITIATOR_DEPTH
            }
            QpKind::Unreliable => common | Self::ACCESS | Self::PEER,
            QpKind::Datagram | QpKind::Smi | QpKind::Gsi => common | Self::QKEY,
        }
    }

    fn names(self) -> String {
        Vec::from_iter(self.iter_names().map(|(name, _)| name)).join(", ")
    }
}

/// One change of a queue pair.
#[derive(Clone, Debug)]
pub struct QpChange {
    /// The new values.
    pub attributes: QpAttributes,
    /// Which of them count.
    pub mask: QpMask,
    /// The state that the QP is in, if a failure has moved it there: `IBV_QP_CUR_STATE`.
    pub current: Option<QpState>,
    /// Whether the peer is on this adapter, and is reached without the link. The address is then
    /// ignored.
    pub forced_loopback: bool,
}

impl QpChange {
    /// A change to `state`, which sets nothing else yet.
    pub fn to(state: QpState) -> Self {
        let attributes = QpAttributes::blank(state);
        Self { attributes, mask: QpMask::STATE, current: None, forced_loopback: false }
    }

    /// The states before and after, for a QP that was last put in `last`.
    pub fn states(&self, last: QpState) -> (QpState, QpState) {
        let from = self.current.unwrap_or(last);
        let to = if self.mask.contains(QpMask::STATE) { self.attributes.state } else { from };
        (from, to)
    }

    /// Refuses what the specification does not allow a QP that was last put in `last`.
    pub fn check(&self, kind: QpKind, last: QpState) -> Result<()> {
        let (from, to) = self.states(last);
        let has_failed = (last, from) == (QpState::ReadyToSend, QpState::SendError);
        let rule = rule(from, to).filter(|_| from == last || has_failed);
        let Some((required, optional)) = rule else { return Err(Error::invalid(ORDER)) };
        let missing = (required & QpMask::of(kind)) - self.mask;
        let excess = self.mask - ((required | optional | QpMask::STATE) & QpMask::of(kind));
        if !missing.is_empty() {
            return Err(Error::invalid(format_args!("that needs {}; {ORDER}", missing.names())));
        }
        if !excess.is_empty() {
            let excess = excess.names();
            return Err(Error::invalid(format_args!("that cannot set {excess}; {ORDER}")));
        }
        Ok(())
    }
}

/// The path that a connection is to take when its own fails.
#[derive(Clone, Copy, Debug)]
pub struct AlternatePath {
    /// The way to the peer.
    pub address: Address,
    /// The entry of the port's partition table to use.
    pub pkey_index: u16,
    /// As [`QpAttributes::ack_timeout`].
    pub ack_timeout: u8,
}

/// How ready a connection is to take its [`AlternatePath`]: `ibv_mig_state`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MigrationState {
    /// It has none, or has taken it. Asking for this moves an armed connection.
    Migrated,
    /// It has one, and has not heard that the peer has.
    Rearm,
    /// Both ends have one.
    Armed,
}

/// What goes with a [`QpChange`] to RTR or RTS, or a query, for automatic path migration.
#[derive(Clone, Copy, Debug, Default)]
pub struct Migration {
    /// The path.
    pub path: Option<AlternatePath>,
    /// The state, which a change to RTR cannot set.
    pub state: Option<MigrationState>,
}

pub(super) const ORDER: &str =
    "the order is RESET, INIT, RTR, RTS; only SQE can resume, and ERROR needs a reset";

/// The required and the optional attributes of a legal change, for kinds that have them.
///
/// These are the rules of Linux's `ib_modify_qp_is_ok`, but that RESET may go to ERROR too.
fn rule(from: QpState, to: QpState) -> Option<(QpMask, QpMask)> {
    use QpState::{Error, Init, ReadyToReceive, ReadyToSend, Reset, SendError};

    let nothing = QpMask::empty();
    let admission = QpMask::QKEY | QpMask::ACCESS;
    let responder = QpMask::RESPONDER_RESOURCES | QpMask::MIN_RNR_TIMER;
    let requester = QpMask::SEND_PSN
        | QpMask::ACK_TIMEOUT
        | QpMask::RETRIES
        | QpMask::RNR_RETRIES
        | QpMask::INITIATOR_DEPTH;
    Some(match (from, to) {
        (_, Reset | Error) => (nothing, nothing),
        (Reset, Init) => (admission | QpMask::PKEY_INDEX, nothing),
        (Init, Init) => (nothing, admission | QpMask::PKEY_INDEX),
        (Init, ReadyToReceive) => (QpMask::PEER | responder, admission | QpMask::PKEY_INDEX),
        (ReadyToReceive, ReadyToSend) => (requester, admission | QpMask::MIN_RNR_TIMER),
        (ReadyToSend, ReadyToSend) => (nothing, admission | QpMask::MIN_RNR_TIMER),
        (SendError, ReadyToSend) => (nothing, admission),
        _ => return None,
    })
}
