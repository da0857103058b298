//! A node's end of its cable.

mod receive;
mod rejoin;
mod send;

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Instant;

use ferrib_runtime::{Runtime, earliest};
use ferrib_wire::Guid;
use ferrib_wire::packet::LinkLayer;
use rustix::event::epoll;

use super::control::{self, Message, Received, Socket, TIMEOUT};
use super::error::{Cause, FabricError};
use super::flow_control::{RxRing, TxRing};
use super::region::Region;
use super::tables::{SWITCH, Waker};
use super::{named_socket, naming};
use receive::RxRings;
use rejoin::Rejoin;
use send::TxRings;
pub use send::{Destination, Slot};

/// What has crossed a link. Bytes do not count the CRCs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LinkCounters {
    /// Packets sent.
    pub xmit_packets: u64,
    /// Bytes sent.
    pub xmit_bytes: u64,
    /// Packets received.
    pub rcv_packets: u64,
    /// Bytes received.
    pub rcv_bytes: u64,
    /// Packets dropped because the link was down or their ring stayed blocked.
    pub xmit_discards: u64,
    /// Times that a packet had to wait for room.
    pub xmit_waits: u64,
    /// Packets dropped for a bad CRC.
    pub rcv_errors: u64,
    /// Times that the link went down.
    pub link_downed: u64,
}

/// A node's end of its cable.
///
/// Packets pass as they are on the wire, without their CRCs. To sleep, call [`Self::wake`], do all
/// the work there is, and if [`Self::sleep`] agrees, wait for the descriptor or [`Self::deadline`].
pub struct Link {
    tx_rings: TxRings,
    rx_rings: RxRings,
    waker: Waker,
    /// By port, so that the rings to and from a peer share one descriptor.
    peers: BTreeMap<u8, Waker>,
    counters: LinkCounters,
    /// What the switch has been told of them.
    reported: LinkCounters,
    up: bool,
    enabled: bool,
    /// Edges that [`Self::take_change`] has yet to report.
    changes: VecDeque<bool>,
    /// Absent while the switch is gone.
    switch: Option<Socket>,
    /// The fabric's name. A private one has none, and cannot return.
    fabric: Option<String>,
    /// Present while a named fabric is awaited.
    rejoin: Option<Rejoin>,
    /// Watches the waker and the socket.
    epoll: OwnedFd,
    layer: LinkLayer,
    name: String,
    runtime: Runtime,
}

/// What a switch gives a node that joins.
struct Welcome {
    layer: LinkLayer,
    waker: Waker,
    tx_ring: TxRing,
    rx_ring: RxRing,
}

impl Welcome {
    fn map((message, files): Received) -> Result<Self, Cause> {
        let (port, layer) = match message {
            Message::Welcome { port, layer } => (port, layer),
            Message::Refused(why) => return Err(Cause::Refused(why)),
            _ => return Err(Cause::Garbled),
        };
        let [tables, own_event, switch_event, outward, inward] = control::files(files)?;
        let tables = Arc::new(Region::map(tables)?);
        let switch_waker = Waker::adopt(&tables, SWITCH, switch_event);
        Ok(Self {
            layer,
            waker: Waker::adopt(&tables, port, own_event),
            tx_ring: TxRing::map(outward, switch_waker.clone())?,
            rx_ring: RxRing::map(inward, switch_waker)?,
        })
    }
}

fn watch(epoll: &OwnedFd, source: impl AsFd) -> Result<(), Cause> {
    Ok(epoll::add(epoll, source, epoll::EventData::new_u64(0), epoll::EventFlags::IN)?)
}

impl Link {
    /// Plugs a node into the running fabric called `fabric`. With no name it gets a fresh one.
    ///
    /// If the fabric ends, the link is down until another of that name starts.
    pub fn join(runtime: &Runtime, fabric: &str, node: Option<&str>) -> Result<Self, FabricError> {
        let fresh = || format!("node-{:08x}", runtime.random() as u32);
        let node = node.map_or_else(fresh, str::to_owned);
        FabricError::during(format_args!("join fabric {fabric:?}"), || {
            let switch = named_socket::connect_once_started(runtime, fabric)?;
            Self::plug_in(runtime, switch, Some(fabric), &node)
        })
    }

    pub(super) fn plug_in(
        runtime: &Runtime,
        switch: Socket,
        fabric: Option<&str>,
        node: &str,
    ) -> Result<Self, Cause> {
        naming::check(node)?;
        let answer = switch.ask(runtime, &Message::Join(node.to_owned()), TIMEOUT)?;
        let Welcome { layer, waker, tx_ring, rx_ring } = Welcome::map(answer)?;
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        watch(&epoll, &waker)?;
        watch(&epoll, &switch)?;
        let mut link = Self {
            tx_rings: TxRings::default(),
            rx_rings: RxRings::default(),
            waker,
            peers: BTreeMap::new(),
            counters: LinkCounters::default(),
            reported: LinkCounters::default(),
            up: false,
            enabled: false,
            changes: VecDeque::new(),
            switch: Some(switch),
            fabric: fabric.map(str::to_owned),
            rejoin: None,
            epoll,
            layer,
            name: node.to_owned(),
            runtime: runtime.clone(),
        };
        link.tx_rings.open(tx_ring);
        link.rx_rings.add(rx_ring);
        Ok(link)
    }

    /// What the cable carries.
    #[inline]
    pub fn layer(&self) -> LinkLayer {
        self.layer
    }

    /// The node's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The GUID that the node's name gives it. Its low byte is zero.
    pub fn guid(&self) -> Guid {
        naming::guid(&self.name)
    }

    /// The MAC address that the node's name gives it.
    pub fn mac(&self) -> [u8; 6] {
        naming::mac(&self.name)
    }

    /// The clock that the link lives by.
    #[inline]
    pub fn runtime(&self) -> &Runtime {
        &self.runtime
    }

    /// What has crossed the link so far.
    pub fn counters(&self) -> LinkCounters {
        self.counters
    }

    /// Whether the link is physically up.
    #[inline]
    pub fn is_up(&self) -> bool {
        self.up
    }

    /// The next change of [`Self::is_up`] that has not been reported.
    #[inline]
    pub fn take_change(&mut self) -> Option<bool> {
        self.changes.pop_front()
    }

    /// Turns the transmitter, which starts off, on or off.
    pub fn set_enabled(&mut self, enabled: bool) {
        if self.enabled != enabled {
            self.enabled = enabled;
            self.set_carrier(false);
            self.tell_switch(&Message::Enable(enabled));
        }
    }

    /// Consumes whatever made the descriptor ready, and spares senders the cost of waking it.
    pub fn wake(&mut self) {
        self.stay_awake();
        self.waker.clear_event();
        self.tx_rings.retry_at = None;
        self.read_messages();
        self.hear_from_new_switch();
        self.seek_new_switch();
    }

    /// Like [`Self::wake`], but if a peer has woken the link, the rest is left to the next poll.
    pub fn wake_briefly(&mut self) {
        self.stay_awake();
        self.tx_rings.retry_at = None;
        if !self.waker.clear_event() {
            self.wake();
        }
    }

    /// Spares senders the cost of waking the descriptor, with no system call.
    pub fn stay_awake(&self) {
        self.waker.stay_awake();
    }

    /// Makes the next packet or message wake the descriptor. Returns `false` if one has come.
    pub fn sleep(&mut self) -> bool {
        self.sync();
        self.rx_rings.cool_all() && self.waker.sleep()
    }

    /// Makes sure that receivers know of all packets, and the switch of the counters. A node that
    /// never sleeps should call it every millisecond or so.
    pub fn sync(&mut self) {
        self.tx_rings.sync();
        self.waker.tables().report_traffic(self.waker.port(), &self.reported, &self.counters);
        self.reported = self.counters;
        self.seek_new_switch();
    }

    /// When to try again a packet that found no room or a fabric that has gone, if nothing wakes
    /// the descriptor before.
    pub fn deadline(&self) -> Option<Instant> {
        earliest(self.tx_rings.retry_at, self.rejoin.as_ref().and_then(Rejoin::deadline))
    }

    #[cold]
    fn handle_wake_up(&mut self) {
        if self.waker.take_reasons() & Waker::MESSAGES != 0 {
            self.read_messages();
        }
        self.rx_rings.warm_notified();
    }

    fn read_messages(&mut self) {
        while let Some(switch) = &self.switch {
            match switch.receive() {
                Ok(None) => break,
                Ok(Some(received)) => {
                    if let Err(cause) = self.handle_message(received) {
                        tracing::error!(
                            "node {} has no ring to or from a peer: {cause}",
                            self.name
                        );
                    }
                }
                Err(cause) => self.lose_switch(&cause),
            }
        }
    }

    fn handle_message(&mut self, (message, files): Received) -> Result<(), Cause> {
        let ring_and_waker = |port| {
            let [ring, event] = control::files(files)?;
            let adopt = || Waker::adopt(self.waker.tables(), port, event);
            io::Result::Ok((ring, self.peers.entry(port).or_insert_with(adopt).clone()))
        };
        match message {
            Message::Carrier(up) => self.set_carrier(up && self.enabled),
            Message::TxRing(port) => {
                let (ring, peer) = ring_and_waker(port)?;
                self.open_tx_ring(ring, peer)?;
            }
            Message::RxRing(port) => {
                let (ring, peer) = ring_and_waker(port)?;
                self.rx_rings.add(RxRing::map(ring, peer)?);
            }
            Message::Gone(port) => {
                self.peers.remove(&port);
                self.tx_rings.close(port);
                self.rx_rings.close(port);
            }
            Message::Refused(why) => return Err(Cause::Refused(why)),
            _ => return Err(Cause::Garbled),
        }
        Ok(())
    }

    fn open_tx_ring(&mut self, ring: OwnedFd, peer: Waker) -> io::Result<()> {
        self.tx_rings.open(TxRing::map(ring, peer)?);
        Ok(())
    }

    fn set_carrier(&mut self, up: bool) {
        if self.up != up {
            self.up = up;
            self.counters.link_downed += u64::from(!up);
            // Of many unreported flaps, the last says all that matters.
            if self.changes.len() >= 4 {
                self.changes.drain(..2);
            }
            self.changes.push_back(up);
        }
    }

    fn tell_switch(&mut self, message: &Message) {
        if let Some(Err(error)) = self.switch.as_ref().map(|switch| switch.send(message, &[])) {
            let closed = self.switch.as_ref().is_some_and(Socket::is_closed);
            self.lose_switch(&if closed { Cause::Closed } else { error.into() });
        }
    }

    fn lose_switch(&mut self, cause: &Cause) {
        if let Some(fabric) = &self.fabric {
            tracing::warn!(
                "node {} has lost fabric {fabric}, and waits for it: {cause}",
                self.name
            );
            self.rejoin = Some(Rejoin::new(self.runtime.now()));
        } else if self.up {
            // A private fabric that is dropped just before its idle adapters deserves no warning.
            tracing::warn!("the link of node {} is down for good: {cause}", self.name);
        }
        if let Some(switch) = self.switch.take() {
            _ = epoll::delete(&self.epoll, &switch);
        }
        self.set_carrier(false);
    }
}

impl AsFd for Link {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.sync();
    }
}

impl std::fmt::Debug for Link {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Link").field("name", &self.name).field("up", &self.up).finish()
    }
}
