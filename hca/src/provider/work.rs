//! Work requests, and what their completions say.

use std::fmt;

use ferrib_wire::{Lid, QKey, Qpn};

use super::Ah;

/// A scatter or gather element: registered memory that a request names.
#[derive(Clone, Copy, Debug)]
pub struct Sge {
    /// The first byte's address under the key.
    pub address: u64,
    /// From 1 to `i32::MAX`.
    pub len: u32,
    /// The L_Key.
    pub key: u32,
}

/// Memory of a peer.
#[derive(Clone, Copy, Debug)]
pub struct RemoteAddress {
    /// The first byte's address under the key.
    pub address: u64,
    /// The R_Key.
    pub key: u32,
}

/// What a request asks for.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs, reason = "these are the specification's operations and operands")]
pub enum SendOpcode {
    Send,
    SendImmediate { immediate: u32 },
    SendInvalidate { key: u32 },
    Write { remote: RemoteAddress },
    WriteImmediate { remote: RemoteAddress, immediate: u32 },
    Read { remote: RemoteAddress },
    CompareSwap { remote: RemoteAddress, compare: u64, swap: u64 },
    FetchAdd { remote: RemoteAddress, add: u64 },
}

/// How a request is to be carried out.
#[derive(Clone, Copy, Debug, Default)]
pub struct SendFlags {
    /// Success, too, gets a completion.
    pub signalled: bool,
    /// The message wakes a peer that waits for solicited ones.
    pub solicited: bool,
    /// It waits for earlier reads and atomics.
    pub fence: bool,
}

/// Where a datagram goes.
#[derive(Clone, Copy, Debug)]
pub struct Destination<'a> {
    /// The way to the port.
    pub ah: &'a Ah,
    /// The QP there.
    pub qpn: Qpn,
    /// That QP's Q_Key.
    pub qkey: QKey,
}

/// All of a request but its payload: `ibv_send_wr` in libibverbs.
#[derive(Clone, Copy, Debug)]
pub struct WorkRequest<'a> {
    /// What to do.
    pub opcode: SendOpcode,
    /// How.
    pub flags: SendFlags,
    /// Datagrams have one, and nothing else has.
    pub destination: Option<Destination<'a>>,
}

/// The memory and the rights that an unbound key is given.
#[derive(Clone, Copy, Debug)]
pub struct Binding {
    /// The key's [next value](next_key_value).
    pub key: u32,
    /// The first byte, which peers name by this same address.
    pub address: crate::bus::Iova,
    /// The size in bytes.
    pub len: u32,
    /// Whether peers may read it.
    pub remote_read: bool,
    /// Whether peers may write it.
    pub remote_write: bool,
}

/// How many values a key has. Its bindings take them in turn.
pub const KEY_VALUES: u32 = 256;

/// The value that a key's next binding takes, after `value`.
#[inline]
pub fn next_key_value(value: u32) -> u32 {
    value & !(KEY_VALUES - 1) | value.wrapping_add(1) & (KEY_VALUES - 1)
}

/// What a completion calls a request of a send queue. No two outstanding requests share one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SendIndex(pub(crate) u16);

impl SendIndex {
    /// Whether it lies from `oldest` to `newest`, which are outstanding together.
    #[inline(always)]
    pub fn is_among(self, oldest: Self, newest: Self) -> bool {
        self.0.wrapping_sub(oldest.0) <= newest.0.wrapping_sub(oldest.0)
    }
}

impl fmt::Display for SendIndex {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// What a completion reports.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// The request that it names succeeded, and so did all before it in the send queue.
    Sent,
    /// A message filled a receive.
    Received,
    /// So did one with immediate data.
    ReceivedImmediate,
    /// So did one that invalidated a key.
    ReceivedInvalidate,
    /// An RDMA write with immediate data used up a receive.
    WrittenImmediate,
    /// The request that it names failed. Completions of earlier ones may have been left out.
    SendFailed,
    /// A receive failed.
    ReceiveFailed,
    /// Nothing that the driver has asked for.
    Unexpected,
}

/// Where a datagram came from.
#[derive(Clone, Copy, Debug)]
pub struct Source {
    /// The sender's QP.
    pub qpn: Qpn,
    /// The sender's port, on InfiniBand.
    pub lid: Lid,
    /// The service level that it travelled on.
    pub service_level: u8,
    /// Which of our LIDs it was sent to.
    pub path_bits: u8,
    /// On InfiniBand, whether the buffer starts with a GRH.
    pub has_grh: bool,
    /// On Ethernet, whether the network header is IPv4's.
    pub is_ipv4: bool,
}
