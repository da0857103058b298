//! An open adapter.

use std::fmt;
use std::net::IpAddr;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Instant;

use ferrib_runtime::Runtime;
use ferrib_wire::mad::Mad;
use ferrib_wire::mad::smp::Capabilities;
use ferrib_wire::{Gid, PKey};

use super::{Ah, Cq, Key, KeyConfig, Pd, Qp, QpConfig, RawQueue, Registers, Srq, UserContext};
use crate::attributes::{Access, Address, DeviceAttributes, Event, PortAttributes};
use crate::dma::Dma;
use crate::ipc::{Connection, Notice};
use crate::{Error, Result};

/// What an adapter reports unasked.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Notification {
    /// The armed CQ with this number has a completion.
    Completion(u32),
    /// Something has happened in the adapter.
    Event(Event),
    /// Its owner has something to say to a layer above.
    Notice(Notice),
}

/// What became of a MAD that was offered to the adapter.
#[derive(Clone, Debug)]
#[allow(clippy::large_enum_variant, reason = "it is matched at once and never stored")]
pub enum MadOutcome {
    /// This is to be sent back.
    Reply(Mad),
    /// It needs no answer.
    Consumed,
    /// It is for software.
    Unhandled,
}

/// An open adapter. Every object keeps it open, and the last to go tears it down.
///
/// Any thread may call any method. Objects of another adapter are refused.
///
/// # Safety
///
/// The safety of every buffer rests on these:
///
/// - The adapter reaches memory only as its keys, and the requests in its rings, allow.
/// - It reaches none through a QP that has been reset, a key that has been destroyed or disabled,
///   or at all once [`check`](Self::check) fails.
/// - An object keeps the memory of its rings for as long as it lives.
pub unsafe trait Provider: Send + Sync {
    /// What the user calls it.
    fn name(&self) -> &str;

    /// What it is, and its limits.
    fn attributes(&self) -> &DeviceAttributes;

    /// The runtime that it waits on.
    fn runtime(&self) -> &Runtime;

    /// The source of memory that it can reach.
    fn dma(&self) -> &Dma;

    /// What a loop that polls memory calls on each turn.
    fn registers(&self) -> Registers;

    /// The node's name on the subnet, escaped.
    fn node_description(&self) -> Result<String>;

    /// Reads the clock that stamps completions. It counts at [`DeviceAttributes::clock_khz`].
    fn ticks(&self) -> Result<u64>;

    /// The present state of a port.
    fn port(&self, port: u8) -> Result<PortAttributes>;

    /// An entry of a port's GID table. An unused one has GUID 0.
    fn gid(&self, port: u8, index: u16) -> Result<Gid>;

    /// A port's whole partition table.
    fn pkeys(&self, port: u8) -> Result<Vec<PKey>>;

    /// Changes what a port tells the subnet that it can do. On Ethernet nobody would ask.
    fn set_capabilities(&self, port: u8, set: Capabilities, clear: Capabilities) -> Result<()>;

    /// Offers a MAD to the adapter's own agents. `check_keys` is for a MAD from the wire.
    fn process_mad(&self, port: u8, mad: &Mad, check_keys: bool) -> Result<MadOutcome>;

    /// Sets the length of the largest IP packet on an Ethernet port. It starts at 1500.
    ///
    /// Whoever owns the physical port may keep it lower, and the port's attributes then say so.
    fn set_ethernet_mtu(&self, port: u8, mtu: u16) -> Result<()>;

    /// Makes an entry of an Ethernet port's GID table stand for `address`, or for none.
    fn set_roce_address(
        &self,
        port: u8,
        index: u16,
        address: Option<IpAddr>,
        vlan: Option<u16>,
    ) -> Result<()>;

    /// A new protection domain.
    fn create_pd(&self) -> Result<Arc<dyn Pd>>;

    /// A new key to some memory.
    fn create_key(&self, pd: &Arc<dyn Pd>, config: KeyConfig) -> Result<Box<dyn Key>>;

    /// A new key to nothing, for a work request to bind. The caller keeps what it is bound to.
    fn create_unbound_key(&self, pd: &Arc<dyn Pd>) -> Result<Box<dyn Key>>;

    /// Ends all access through `key`, and all binding of it, while it keeps its index.
    fn disable_key(&self, key: &mut dyn Key) -> Result<()>;

    /// Gives `key` other rights and the domain `pd`, while it keeps its value. Writing needs a
    /// writable mapping. Not every adapter can do it, and no client.
    fn change_key(&self, _key: &mut dyn Key, _pd: &Arc<dyn Pd>, _access: Access) -> Result<()> {
        Err(Error::unsupported("only an adapter's owner changes keys"))
    }

    /// A new CQ that holds at least `completions`.
    fn create_cq(&self, completions: u32) -> Result<Arc<dyn Cq>>;

    /// The same, whose interrupts raise `eventfd`, if a vector is free for it. Its events are then
    /// [taken](Cq::take_events) from it, and are no notifications.
    fn create_cq_with_vector(
        &self,
        completions: u32,
        _eventfd: BorrowedFd<'_>,
    ) -> Result<Arc<dyn Cq>> {
        self.create_cq(completions)
    }

    /// A new SRQ that holds at least `receives`, each of up to `max_sges`.
    fn create_srq(&self, pd: &Arc<dyn Pd>, receives: u32, max_sges: u32) -> Result<Arc<dyn Srq>>;

    /// A new QP, in the state RESET.
    fn create_qp(&self, pd: &Arc<dyn Pd>, config: QpConfig) -> Result<Box<dyn Qp>>;

    /// Prepares the way from `port` to `address`, for datagrams.
    fn create_ah(&self, port: u8, address: &Address) -> Result<Ah>;

    /// Opens the raw queue of an Ethernet port, which then also listens to the multicast `groups`.
    fn create_raw_queue(&self, port: u8, groups: &[[u8; 6]]) -> Result<Box<dyn RawQueue>>;

    /// Starts to serve a program that has its own datapath. `request` and `response` are as in
    /// [`UserData`](super::UserData).
    fn create_user_context(&self, request: &[u8], response: &mut Vec<u8>) -> Result<UserContext>;

    /// Starts to serve a client: another process that is linked with ferrib.
    fn create_client_context(&self) -> Result<UserContext>;

    /// The way to the process that holds the adapter, unless this one does.
    fn owner(&self) -> Option<&Arc<Connection>> {
        None
    }

    /// Descriptors whose readiness calls for [`service`](Self::service).
    fn interrupts(&self) -> Vec<BorrowedFd<'_>>;

    /// Adds what has happened to `notifications`, does the adapter's upkeep, and says when to call again.
    fn service(&self, now: Instant, notifications: &mut Vec<Notification>) -> Option<Instant>;

    /// Fails with the cause if the adapter has stopped working. Its DMA was stopped first.
    fn check(&self) -> Result<()>;

    /// Stops the adapter's DMA for good, and returns the error that every call gives from now on.
    fn fail(&self, cause: &dyn fmt::Display) -> Error;
}
