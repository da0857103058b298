//! What an adapter creates. Dropping an object destroys it, and it keeps those that it names.

use std::any::Any;
use std::ops::Range;
use std::sync::Arc;

use ferrib_wire::{Gid, Qpn};

use super::{CompletionRing, QpChange, ReceiveRing, SendRing, SharedRing};
use crate::Result;
use crate::attributes::{Access, QpAttributes, QpKind, QpState};
use crate::dma::DmaMemory;

/// A protection domain: the keys and queues that may be used together.
pub trait Pd: Any + Send + Sync {
    /// The adapter's number for it.
    fn number(&self) -> u32;
}

/// What a key is to admit.
#[derive(Clone, Debug)]
pub struct KeyConfig {
    /// The mapping, which many keys may share. The key keeps it.
    pub memory: Arc<DmaMemory>,
    /// The bytes of it that the key covers.
    pub range: Range<usize>,
    /// The address by which work requests and peers name the first of those bytes.
    ///
    /// It must lie as far into a 4 KiB page as that byte does.
    pub start: u64,
    /// What may be done besides local reads. Any writing needs a writable mapping.
    pub access: Access,
    /// Whether the bytes of a transfer may move in any order, so that nobody can poll on them.
    pub is_relaxed: bool,
}

impl KeyConfig {
    /// A key to all of `memory`, whose addresses are its IOVAs.
    pub fn whole(memory: Arc<DmaMemory>, access: Access) -> Self {
        Self { range: 0..memory.len(), start: memory.iova().0, memory, access, is_relaxed: false }
    }
}

/// The right to a range of memory.
pub trait Key: Any + Send + Sync {
    /// The L_Key and R_Key that it was created with.
    fn value(&self) -> u32;

    /// What all its values have in common. The adapter reuses it once the key is destroyed.
    fn index(&self) -> u32;

    /// Ends the key. After `Ok` nothing can reach memory through it.
    fn destroy(self: Box<Self>) -> Result<()>;
}

/// The longest that an event can be [put off](Cq::moderate), in microseconds.
pub const MAX_MODERATION_PERIOD: u16 = 4095;

/// A completion queue.
pub trait Cq: Any + Send + Sync {
    /// The number by which events name it.
    fn number(&self) -> u32;

    /// Lets an event wait until there are `count` completions, for at most `microseconds`.
    fn moderate(&self, count: u16, microseconds: u16) -> Result<()>;

    /// If it has a vector of its own: how many events that has brought since the last call. It may
    /// then interrupt again. `has_interrupted` says whether the eventfd was raised meanwhile.
    fn take_events(&self, _has_interrupted: bool) -> u8 {
        0
    }

    /// Its consumer's side.
    ///
    /// # Safety
    ///
    /// It may be asked for once, and the CQ must outlive it.
    unsafe fn ring(&self) -> CompletionRing;
}

/// A shared receive queue.
pub trait Srq: Any + Send + Sync {
    /// The number by which events name it.
    fn number(&self) -> u32;

    /// Its producer's side.
    ///
    /// # Safety
    ///
    /// It may be asked for once, and the SRQ must outlive it.
    unsafe fn ring(&self) -> SharedRing;

    /// Asks for one event when it holds fewer than `limit` receives.
    fn set_limit(&self, limit: u32) -> Result<()>;

    /// The limit, which is 0 once its event has come.
    fn limit(&self) -> Result<u32>;
}

/// What a queue pair is to be: `ibv_qp_init_attr` in libibverbs.
#[derive(Clone)]
pub struct QpConfig {
    /// Its transport service.
    pub kind: QpKind,
    /// The port that it uses.
    pub port: u8,
    /// Where its sends complete.
    pub send_cq: Arc<dyn Cq>,
    /// Where its receives complete.
    pub receive_cq: Arc<dyn Cq>,
    /// How many requests of any sort its send queue holds. With none it has no such queue.
    pub send_depth: u32,
    /// How many its receive queue holds. With none it has no such queue.
    pub receive_depth: u32,
    /// The most SGEs in one send or receive.
    pub max_sges: u32,
    /// The most bytes in one inline send.
    pub max_inline: u32,
    /// Whether a connected QP's short messages may come [in their completions](super::WorkCompletion::is_inline).
    pub inline_receives: bool,
    /// The queue that it takes its receives from, instead of having its own.
    pub srq: Option<Arc<dyn Srq>>,
    /// Whether its datagrams name QP1 as their source.
    pub sends_as_qp1: bool,
}

/// A queue pair.
pub trait Qp: Send + Sync {
    /// The number in its completions and events. QP0 and QP1 have others on the wire.
    fn number(&self) -> Qpn;

    /// Its transport service.
    fn kind(&self) -> QpKind;

    /// The state that it was last put in. A failure may have moved it on.
    fn state(&self) -> QpState;

    /// Asks the adapter for its state and attributes.
    fn query(&self) -> Result<QpAttributes>;

    /// Changes it. After an error it is as it was.
    fn modify(&self, change: &QpChange) -> Result<()>;

    /// Lets it receive the datagrams of a multicast group. Doing so twice changes nothing.
    fn attach(&self, group: Gid) -> Result<()>;

    /// Undoes [`attach`](Self::attach).
    fn detach(&self, group: Gid) -> Result<()>;

    /// The producer's side of its send queue, if it has one.
    ///
    /// # Safety
    ///
    /// It may be asked for once, and the QP must outlive it. It must be restarted after each reset
    /// of the QP, before its next use, and at no other time.
    unsafe fn send_ring(&self) -> Option<SendRing>;

    /// The producer's side of its own receive queue, if it has one.
    ///
    /// # Safety
    ///
    /// It may be asked for once, and the QP must outlive it. It must be restarted after each reset
    /// of the QP, before its next use, and at no other time.
    unsafe fn receive_ring(&self) -> Option<ReceiveRing>;
}

/// Whole Ethernet frames, for what RoCE leaves to the host: ARP, ICMP and ICMPv6.
///
/// It sends any frame, and receives the control frames that are addressed to the port. Those
/// include its own broadcasts and multicasts, which the adapter loops back.
pub trait RawQueue: Send {
    /// The number by which notifications name its CQ.
    fn cq_number(&self) -> u32;

    /// Asks for a notification when there is more to receive. `events` counts those so far.
    fn arm(&mut self, events: u8);

    /// The next frame that has arrived. An error has failed the adapter.
    fn receive(&mut self) -> Result<Option<Vec<u8>>>;

    /// Whether [`send`](Self::send) has room. Receiving makes more.
    fn can_send(&self) -> bool;

    /// Sends a frame, which has no checksum yet.
    fn send(&mut self, frame: Vec<u8>) -> Result<()>;
}
