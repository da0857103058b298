//! The kinds, states and rights of queue pairs.

use std::fmt;

use ferrib_wire::{Mtu, Psn, QKey, Qpn};

use super::Address;

ferrib_wire::flags! {
    /// What peers may do to memory, or ask of a queue pair.
    pub struct Access: u32 {
        /// The local device may write it.
        #[doc(hidden)]
        const LOCAL_WRITE = 1 << 0;
        /// Peers may write it.
        const REMOTE_WRITE = 1 << 1;
        /// Peers may read it.
        const REMOTE_READ = 1 << 2;
        /// Peers may change its words atomically.
        const REMOTE_ATOMIC = 1 << 3;
    }
}

/// The transport service of a queue pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum QpKind {
    /// A reliable connection (RC).
    Reliable,
    /// An unreliable connection (UC).
    Unreliable,
    /// Unreliable datagrams (UD).
    Datagram,
    /// QP0, which carries subnet management.
    #[doc(hidden)]
    Smi,
    /// QP1, which carries all other management.
    #[doc(hidden)]
    Gsi,
    /// The sending end of an extended reliable connection. Only rdma-core's programs have one.
    #[doc(hidden)]
    XrcInitiator,
    /// Its other end, whose messages each name a shared receive queue.
    #[doc(hidden)]
    XrcTarget,
}

impl QpKind {
    /// Whether it talks to one peer.
    #[inline]
    pub const fn is_connected(self) -> bool {
        !matches!(self, Self::Datagram | Self::Smi | Self::Gsi)
    }

    pub(crate) const fn is_xrc(self) -> bool {
        matches!(self, Self::XrcInitiator | Self::XrcTarget)
    }
}

impl fmt::Display for QpKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Reliable => "RC",
            Self::Unreliable => "UC",
            Self::Datagram => "UD",
            Self::Smi => "QP0",
            Self::Gsi => "QP1",
            Self::XrcInitiator => "XRC-INI",
            Self::XrcTarget => "XRC-TGT",
        })
    }
}

/// The state of a queue pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum QpState {
    /// As created. It takes no work.
    Reset,
    /// It takes receives, but no packets.
    Init,
    /// It receives (RTR).
    ReadyToReceive,
    /// It sends and receives (RTS).
    ReadyToSend,
    /// An unreliable send failed. It still receives, and flushes its sends (SQE).
    SendError,
    /// It flushes all its work.
    Error,
}

impl fmt::Display for QpState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Reset => "RESET",
            Self::Init => "INIT",
            Self::ReadyToReceive => "RTR",
            Self::ReadyToSend => "RTS",
            Self::SendError => "SQE",
            Self::Error => "ERROR",
        })
    }
}

/// A queue pair as the device sees it: `ibv_qp_attr` in libibverbs.
///
/// Fields that its kind or state does not use are zero.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct QpAttributes {
    /// Its state.
    pub state: QpState,
    /// The entry of the port's partition table that it uses.
    pub pkey_index: u16,
    /// The key that datagrams must bear.
    pub qkey: QKey,
    /// What the peer may do.
    pub access: Access,
    /// The way to the peer, without its rate.
    pub address: Address,
    /// The peer's queue pair.
    pub peer_qpn: Qpn,
    /// The path's MTU.
    pub mtu: Option<Mtu>,
    /// The sequence number of the next packet to send.
    pub send_psn: Psn,
    /// The sequence number that the next packet received should have.
    pub receive_psn: Psn,
    /// It waits 4.096 µs × 2 to this power for an acknowledgement; 0 is for ever.
    pub ack_timeout: u8,
    /// How often it repeats a packet that is not acknowledged.
    pub retries: u8,
    /// How often it repeats one for which the peer has no receive; 7 is for ever.
    pub rnr_retries: u8,
    /// The code for how long the peer should then wait for us.
    pub min_rnr_timer: u8,
    /// How many RDMA reads and atomics it may have outstanding.
    pub initiator_depth: u8,
    /// How many of them it serves at once.
    pub responder_resources: u8,
}

impl QpAttributes {
    /// All zeros, but for the state.
    pub(crate) fn blank(state: QpState) -> Self {
        Self {
            state,
            pkey_index: 0,
            qkey: QKey(0),
            access: Access::empty(),
            address: Address::default(),
            peer_qpn: Qpn::new(0),
            mtu: None,
            send_psn: Psn::new(0),
            receive_psn: Psn::new(0),
            ack_timeout: 0,
            retries: 0,
            rnr_retries: 0,
            min_rnr_timer: 0,
            initiator_depth: 0,
            responder_resources: 0,
        }
    }
}

/// The other end of a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Peer {
    /// The way there.
    pub address: Address,
    /// Its queue pair.
    pub qpn: Qpn,
    /// The sequence number of its first packet.
    pub psn: Psn,
    /// The path's MTU.
    pub mtu: Mtu,
    /// How many of its RDMA reads and atomics to serve at once.
    pub responder_resources: u8,
    /// The code for how long it waits when we have no receive.
    pub min_rnr_timer: u8,
    /// Replaces the index that was chosen in INIT.
    pub pkey_index: Option<u16>,
    /// Replaces the rights that were chosen in INIT.
    pub access: Option<Access>,
    /// Whether it is on this adapter, and is reached without the link. `address` is then ignored.
    #[doc(hidden)]
    pub forced_loopback: bool,
}

impl Peer {
    /// A peer for which we serve 4 reads at once, and which waits 0.64 ms when we have no receive.
    pub fn new(address: Address, qpn: Qpn, psn: Psn, mtu: Mtu) -> Self {
        Self {
            address,
            qpn,
            psn,
            mtu,
            responder_resources: 4,
            min_rnr_timer: 12,
            pkey_index: None,
            access: None,
            forced_loopback: false,
        }
    }
}

/// How to send.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Sending {
    /// The sequence number of the first packet.
    pub psn: Psn,
    /// To wait 4.096 µs × 2 to this power for an acknowledgement; 0 is for ever.
    pub ack_timeout: u8,
    /// How often to repeat a packet that is not acknowledged.
    pub retries: u8,
    /// How often to repeat one for which the peer has no receive; 7 is for ever.
    pub rnr_retries: u8,
    /// How many RDMA reads and atomics to have outstanding.
    pub initiator_depth: u8,
}

impl Sending {
    /// Starts at `psn`, repeats a packet 7 times at 67 ms, waits for the peer's receives for ever,
    /// and has up to 4 reads outstanding.
    pub fn new(psn: Psn) -> Self {
        Self { psn, ack_timeout: 14, retries: 7, rnr_retries: 7, initiator_depth: 4 }
    }
}
