//! What a link and its parts have in common.

use std::sync::Arc;

use ferrib_mad::Sa;
use ferrib_verbs::runtime::Signal;
use ferrib_verbs::{AddressHandle, CqHandle, Port, ProtectionDomain};
use ferrib_wire::{QKey, Qpn};

use crate::sa_query::Withdrawals;
use crate::{DropReason, LinkAddress};

/// What the parts of a link share, for as long as the interface runs.
pub(crate) struct Resources {
    pub(crate) port: Port,
    pub(crate) sa: Sa,
    pub(crate) pd: ProtectionDomain,
    pub(crate) cq: CqHandle,
    pub(crate) wake: Arc<Signal>,
    pub(crate) withdrawals: Withdrawals,
}

/// How far the look-up of a group, a path or a connection has come.
pub(super) enum Progress<T> {
    Done(T),
    Waiting,
    Failed,
}

impl<T> Progress<T> {
    pub(super) fn or_drop(self, reason: DropReason) -> Result<T, Blocked> {
        match self {
            Self::Done(value) => Ok(value),
            Self::Waiting => Err(Blocked::Wait),
            Self::Failed => Err(Blocked::Drop(reason)),
        }
    }
}

/// Why a packet cannot leave now.
#[derive(Clone, Copy)]
pub(crate) enum Blocked {
    Wait,
    Drop(DropReason),
}

/// How a packet leaves, and how long it may be.
pub(crate) struct TxPath {
    pub(crate) via: Via,
    pub(crate) mtu: usize,
}

pub(crate) enum Via {
    Datagram(AddressHandle, Qpn, QKey),
    Connection(LinkAddress),
}
