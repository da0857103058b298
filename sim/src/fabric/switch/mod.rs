//! The switch.
//!
//! Unicast between active ports never comes here: senders read the switch's tables and write
//! straight into the receiver's ring. The switch gets the rest (directed routes, groups, unknown
//! addresses), and everything while packets are being captured or damaged.

mod bridge;
mod forward;
mod members;
mod sma;
mod subnet;

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use ferrib_runtime::lock;
use ferrib_runtime::{Task, Watch, earliest};
use rustix::event::{Timespec, epoll};

use super::LinkLayer;
use super::capture::Capture;
use super::control::Socket;
use super::faults::Injector;
use super::flow_control::Stall;
use super::named_socket::Listener;
use super::region::Region;
use super::tables::{SWITCH, Tables, Waker};
use super::uplink::Uplink;
use bridge::Bridge;
pub(super) use forward::OwnedPacket;
use forward::Queue;
use members::{Node, PortRecord};
use subnet::Subnet;

/// How soon to try again what no descriptor will announce.
const RETRY: Duration = Duration::from_millis(5);

/// What a descriptor in the switch's epoll set stands for. Any other number is a connection.
const WAKER: u64 = 0;
const LISTENER: u64 = 1;
const UPLINK_READY: u64 = 2;

/// InfiniBand numbers a switch's ports in a byte, in which 0 and 255 have other meanings.
pub const MAX_PORTS: u8 = 254;

/// The number of an uplink's port, which no sender can bypass the switch to.
const UPLINK: u8 = u8::MAX;

/// How a switch of one link layer chooses ports. It does no I/O.
trait Router: Send {
    /// The ports by which a packet leaves. A directed route is advanced in place.
    fn route(&mut self, ingress: u8, packet: &mut OwnedPacket, now: Instant) -> Vec<u8>;

    /// Notes that the link to the node called `node` has gone up or down.
    fn link_changed(&mut self, port: u8, node: &str, up: bool);

    /// Whether a port passes ordinary traffic.
    fn is_open(&self, port: u8) -> bool;

    /// Whether management holds a port's link down.
    fn is_disabled(&self, _port: u8) -> bool {
        false
    }

    /// The port behind which the last subnet manager to set up the switch was.
    fn manager_port(&self) -> Option<u8> {
        None
    }

    /// Notes that the switch has one port more.
    fn add_port(&mut self) {}

    /// The next thing that the switch must do for the router.
    fn next_action(&mut self, _now: Instant) -> Option<Action> {
        None
    }

    /// When it will next have an action that no packet caused.
    fn deadline(&self) -> Option<Instant> {
        None
    }
}

enum Action {
    /// Send the switch's own packet out of a port.
    Send(u8, Vec<u8>),
    /// Take a port's link down, and up again unless it is disabled.
    Retrain(u8),
    /// [`Router::is_open`] has changed.
    UpdateBypass,
}

pub(super) struct Switch {
    name: String,
    layer: LinkLayer,
    epoll: Arc<OwnedFd>,
    tables_file: OwnedFd,
    waker: Waker,
    listener: Option<Listener>,
    /// Set while the listener has connections that there was no descriptor for.
    accept_again: bool,
    /// Connections that have not said what they want.
    new_connections: BTreeMap<u64, Socket>,
    next_connection: u64,
    /// What is remembered of each port from 1 on, even when its node has left.
    port_records: Vec<PortRecord>,
    nodes: BTreeMap<u8, Node>,
    /// The node of the fabric's own subnet manager, for which a port is kept free.
    manager: Option<String>,
    /// The pairs of ports that have a ring, sender first.
    rings: BTreeSet<(u8, u8)>,
    /// What has come in by each port and cannot leave yet.
    queues: BTreeMap<u8, Queue>,
    uplink: Option<Uplink>,
    /// Set while the uplink takes no frames.
    uplink_stall: Stall,
    router: Box<dyn Router>,
    pub injector: Injector,
    pub capture: Capture,
}

impl Switch {
    pub fn new(
        name: &str,
        layer: LinkLayer,
        ports: u8,
        injector: Injector,
        capture: Capture,
    ) -> io::Result<Self> {
        let tables_file = Region::<Tables>::allocate("ferrib-tables")?;
        let tables = Arc::new(Region::map(&tables_file)?);
        let switch = Self {
            name: name.to_owned(),
            layer,
            epoll: Arc::new(epoll::create(epoll::CreateFlags::CLOEXEC)?),
            tables_file,
            waker: Waker::new(&tables, SWITCH)?,
            listener: None,
            accept_again: false,
            new_connections: BTreeMap::new(),
            next_connection: 16,
            port_records: vec![PortRecord::default(); ports.into()],
            nodes: BTreeMap::new(),
            manager: None,
            rings: BTreeSet::new(),
            queues: BTreeMap::new(),
            uplink: None,
            uplink_stall: Stall::default(),
            router: match layer {
                LinkLayer::InfiniBand => Box::new(Subnet::new(name, ports, tables)),
                LinkLayer::Ethernet => Box::new(Bridge::new(tables)),
            },
            injector,
            capture,
        };
        switch.watch(&switch.waker, WAKER)?;
        Ok(switch)
    }

    pub fn listen(&mut self, listener: Listener) -> io::Result<()> {
        self.watch_edges(&listener, LISTENER)?;
        self.listener = Some(listener);
        Ok(())
    }

    pub fn add_uplink(&mut self, uplink: Uplink) -> io::Result<()> {
        self.watch_edges(&uplink, UPLINK_READY)?;
        self.uplink = Some(uplink);
        self.router.link_changed(UPLINK, "", true);
        Ok(())
    }

    /// For a source that may stay ready when nothing can be done about it.
    fn watch_edges(&self, source: impl AsFd, token: u64) -> io::Result<()> {
        let flags = epoll::EventFlags::IN | epoll::EventFlags::OUT | epoll::EventFlags::ET;
        Ok(epoll::add(&self.epoll, source, epoll::EventData::new_u64(token), flags)?)
    }

    fn watch(&self, source: impl AsFd, token: u64) -> io::Result<()> {
        let data = epoll::EventData::new_u64(token);
        Ok(epoll::add(&self.epoll, source, data, epoll::EventFlags::IN)?)
    }

    /// Works out which ports may bypass the switch, and has the task look at what changed.
    pub fn update_bypass(&mut self) {
        let unseen = !self.injector.is_active() && !self.capture.is_active();
        for port in 1..=self.port_records.len() as u8 {
            self.waker.tables().set_direct(port, unseen && self.router.is_open(port));
        }
        self.waker.wake(Waker::MESSAGES);
    }

    fn step(&mut self, now: Instant) -> Option<Instant> {
        self.waker.stay_awake();
        self.waker.take_reasons();
        for token in self.ready() {
            match token {
                WAKER => _ = self.waker.clear_event(),
                LISTENER => self.accept_again = true,
                UPLINK_READY => {}
                connection => self.serve(connection, now),
            }
        }
        if self.accept_again {
            self.accept_again = self.accept().is_err();
        }
        let (moved, due) = self.forward(now);
        self.remove_unreachable();
        let retry = (self.capture.flush() || self.accept_again).then(|| now + RETRY);
        if moved || !self.prepare_to_sleep() {
            return Some(now);
        }
        earliest(earliest(due, retry), self.router.deadline())
    }

    fn ready(&self) -> Vec<u64> {
        let mut events = Vec::with_capacity(64);
        let buffer = rustix::buffer::spare_capacity(&mut events);
        // After an interruption the descriptors are still ready, and the next step comes at once.
        _ = epoll::wait(&self.epoll, buffer, Some(&Timespec::default()));
        events.iter().map(|event| event.data.u64()).collect()
    }

    fn prepare_to_sleep(&self) -> bool {
        let mut reading = self.nodes.iter().filter(|(port, _)| !self.is_backed_up(**port));
        reading.all(|(_, node)| node.rx_ring.reader.want_packets()) && self.waker.sleep()
    }
}

/// Runs a switch.
pub(super) struct SwitchTask {
    switch: Arc<Mutex<Switch>>,
    epoll: Arc<OwnedFd>,
}

impl SwitchTask {
    pub fn new(switch: &Arc<Mutex<Switch>>) -> Self {
        Self { switch: Arc::clone(switch), epoll: Arc::clone(&lock(switch).epoll) }
    }
}

impl Task for SwitchTask {
    fn step(&mut self, now: Instant) -> Option<Instant> {
        lock(&self.switch).step(now)
    }

    fn watch<'a>(&'a self, watch: &mut Watch<'a>) {
        watch.readable(self.epoll.as_fd());
    }
}
