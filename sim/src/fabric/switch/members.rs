//! Nodes joining and leaving, their cables, and the rings between them.

use std::collections::BTreeSet;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Instant;

use rustix::event::epoll;

use super::{MAX_PORTS, Switch};
use crate::fabric::control::{Message, Socket};
use crate::fabric::error::Cause;
use crate::fabric::flow_control::{RxRing, TxRing};
use crate::fabric::tables::Waker;
use crate::fabric::{LinkLayer, naming, ring};

/// Beyond this many connections that have said nothing, the oldest is closed.
const MAX_NEW_CONNECTIONS: usize = 512;
/// So that one busy node cannot keep the switch from the others.
const MESSAGE_BUDGET: usize = 64;

/// A port's cable, and the node that last had it.
#[derive(Clone, Default)]
pub(super) struct PortRecord {
    node: String,
    pulled: bool,
}

pub(super) struct Node {
    connection: u64,
    socket: Socket,
    enabled: bool,
    /// A message to it was lost, so it no longer knows the state of the fabric.
    missed_message: bool,
    pub up: bool,
    pub rx_ring: RxRing,
    pub tx_ring: TxRing,
}

impl Switch {
    pub(super) fn accept(&mut self) -> io::Result<()> {
        while let Some(socket) = self.listener.as_ref().map_or(Ok(None), |it| it.accept())? {
            self.admit(socket)?;
        }
        Ok(())
    }

    /// Takes a new connection, whose first message will say what it is for.
    pub fn admit(&mut self, socket: Socket) -> io::Result<()> {
        self.next_connection += 1;
        self.watch(&socket, self.next_connection)?;
        self.new_connections.insert(self.next_connection, socket);
        if self.new_connections.len() > MAX_NEW_CONNECTIONS {
            self.new_connections.pop_first();
        }
        Ok(())
    }

    pub(super) fn serve(&mut self, connection: u64, now: Instant) {
        if let Some(socket) = self.new_connections.remove(&connection) {
            self.serve_new_connection(connection, socket);
        } else if let Some((&port, _)) = self.nodes.iter().find(|it| it.1.connection == connection)
        {
            self.serve_node(port, now);
        } else {
            // A listener sends nothing, so its socket has closed.
            self.capture.remove_listener(connection);
            self.update_bypass();
        }
    }

    fn serve_new_connection(&mut self, connection: u64, socket: Socket) {
        let done = Message::Done(self.layer);
        let outcome = match socket.receive().map(|received| received.map(|(message, _)| message)) {
            Ok(None) => return drop(self.new_connections.insert(connection, socket)),
            Ok(Some(Message::Join(name))) => match self.welcome(&socket, &name) {
                Ok((port, rx_ring, tx_ring)) => {
                    let enabled = false;
                    let missed_message = false;
                    let up = false;
                    let node =
                        Node { connection, socket, enabled, missed_message, up, rx_ring, tx_ring };
                    return drop(self.nodes.insert(port, node));
                }
                Err(cause) => Err(cause),
            },
            Ok(Some(Message::Listen)) => {
                self.capture.add_listener(connection, socket);
                return self.update_bypass();
            }
            Ok(Some(Message::Cable { node, plugged })) => self.set_cable(&node, plugged),
            Ok(Some(Message::Diagnose(node))) => {
                self.obstacle(&node).map_or(Ok(()), |why| Err(Cause::Refused(why)))
            }
            Ok(Some(_)) => Err(Cause::Garbled),
            Err(cause) => Err(cause),
        };
        let answer = outcome.map_or_else(|cause| Message::Refused(cause.to_string()), |()| done);
        _ = socket.send(&answer, &[]);
        _ = epoll::delete(&self.epoll, &socket);
    }

    fn welcome(&mut self, socket: &Socket, name: &str) -> Result<(u8, RxRing, TxRing), Cause> {
        naming::check(name)?;
        let port = self.choose_port(name)?;
        let waker = Waker::new(self.waker.tables(), port)?;
        let (inward, outward) = (ring::allocate()?, ring::allocate()?);
        let ends =
            (port, RxRing::map(&inward, waker.clone())?, TxRing::map(&outward, waker.clone())?);
        let tables = self.tables_file.as_fd();
        let own_waker = self.waker.as_fd();
        let files = [tables, waker.as_fd(), own_waker, inward.as_fd(), outward.as_fd()];
        socket.send(&Message::Welcome { port, layer: self.layer }, &files)?;
        if self.record_of(port).node != name {
            self.port_records[usize::from(port) - 1] =
                PortRecord { node: name.to_owned(), pulled: false };
        }
        tracing::info!("node {name} has joined at port {port}");
        Ok(ends)
    }

    /// A node's earlier port if it is free, else a fresh one, else any free one.
    fn choose_port(&mut self, name: &str) -> Result<u8, Cause> {
        let guid = naming::guid(name);
        let rival =
            self.nodes.keys().find(|port| naming::guid(&self.record_of(**port).node) == guid);
        if let Some(&port) = rival {
            let other = &self.record_of(port).node;
            if !self.nodes[&port].socket.is_closed() {
                let same = if other == name { "" } else { ", whose GUID is the same," };
                let why = format!("node {other:?}{same} is already attached. Choose another name");
                return Err(Cause::Refused(why));
            }
            self.remove(port);
        }
        if let Some(why) = self.lack_of_room(name) {
            return Err(Cause::Refused(why));
        }
        let free =
            (1..=self.port_records.len() as u8).filter(|port| !self.nodes.contains_key(port));
        let rank = |record: &PortRecord| (record.node != name, !record.node.is_empty());
        Ok(free.min_by_key(|port| rank(self.record_of(*port))).expect("there is room"))
    }

    fn lack_of_room(&self, name: &str) -> Option<String> {
        let awaited =
            self.manager.as_deref().filter(|it| *it != name && self.port_of(it).is_none());
        if self.nodes.len() + usize::from(awaited.is_some()) < self.port_records.len() {
            return None;
        }
        let room = self.port_records.len() - usize::from(self.manager.is_some());
        let cure = match self.port_records.len() < MAX_PORTS.into() {
            true => "Stop a node, or start the fabric with more `--ports`",
            false => "No switch has more, so stop a node",
        };
        Some(format!("all {room} ports are in use. {cure}"))
    }

    /// Keeps a port free for the node `name`, and adds one for that purpose if it can.
    pub fn reserve_for_manager(&mut self, name: &str) {
        if self.manager.replace(name.to_owned()).is_none()
            && self.port_records.len() < MAX_PORTS.into()
        {
            self.port_records.push(PortRecord::default());
            self.router.add_port();
        }
    }

    /// What the port of the node `name`, which is not active, waits for, if the switch can tell.
    fn obstacle(&self, name: &str) -> Option<String> {
        let Some(port) = self.port_of(name) else {
            return self.lack_of_room(name).map(|why| format!("its link is down, since {why}"));
        };
        if self.record_of(port).pulled {
            let cure = format!("`ferrib link --fabric {} {name} up`", self.name);
            return Some(format!("its link is down, since its cable is pulled. Run {cure}"));
        }
        if self.router.is_disabled(port) {
            let cause = format!("port {port} of the switch is disabled");
            return Some(format!("its link is down, since {cause}. Enable it with ibportstate"));
        }
        if !self.nodes[&port].up || self.layer == LinkLayer::Ethernet {
            return None;
        }
        let manager = self.router.manager_port().filter(|port| self.nodes.contains_key(port));
        Some(match (self.manager.as_deref(), manager.map(|port| &*self.record_of(port).node)) {
            (own, Some(node)) if own != Some(node) => format!(
                "it has a link, but the subnet manager on node {node} has yet to set it up. \
                 If that lasts, see that it still runs, and read its log"
            ),
            (Some(own), _) if self.port_of(own).is_some_and(|port| self.record_of(port).pulled) => {
                let cure = format!("`ferrib link --fabric {} {own} up`", self.name);
                format!("it has a link, but the subnet manager's cable is pulled. Run {cure}")
            }
            (Some(_), _) => {
                "it has a link, but the fabric's own subnet manager has yet to reach it".to_owned()
            }
            (None, _) => "it has a link, but no subnet manager has set it up; \
                          start one, such as opensm, on this fabric"
                .to_owned(),
        })
    }

    fn port_of(&self, name: &str) -> Option<u8> {
        self.nodes.keys().copied().find(|port| self.record_of(*port).node == name)
    }

    fn record_of(&self, port: u8) -> &PortRecord {
        &self.port_records[usize::from(port) - 1]
    }

    fn serve_node(&mut self, port: u8, now: Instant) {
        for _ in 0..MESSAGE_BUDGET {
            let Some(node) = self.nodes.get_mut(&port) else { return };
            match node.socket.receive() {
                Ok(None) => return,
                Ok(Some((Message::Connect(to), _))) => self.connect(port, to),
                Ok(Some((Message::Enable(true), _))) => {
                    node.enabled = true;
                    self.train(port);
                }
                Ok(Some((Message::Enable(false), _))) => {
                    node.enabled = false;
                    self.drain(port, now);
                    self.train(port);
                }
                _ => {
                    self.drain(port, now);
                    self.remove(port);
                }
            }
        }
    }

    fn connect(&mut self, from: u8, to: u8) {
        if from == to || self.rings.contains(&(from, to)) {
            return;
        }
        let waker = |port| self.nodes.get(&port).map(|node| node.tx_ring.peer.clone());
        let (Some(sender), Some(receiver)) = (waker(from), waker(to)) else {
            return self.tell(from, &Message::Gone(to), &[]);
        };
        match ring::allocate() {
            Ok(ring) => {
                self.tell(to, &Message::RxRing(from), &[ring.as_fd(), sender.as_fd()]);
                self.tell(from, &Message::TxRing(to), &[ring.as_fd(), receiver.as_fd()]);
                self.rings.insert((from, to));
            }
            Err(error) => self.tell(from, &Message::Refused(Cause::from(error).to_string()), &[]),
        }
    }

    fn tell(&mut self, port: u8, message: &Message, files: &[BorrowedFd<'_>]) {
        if let Some(node) = self.nodes.get_mut(&port) {
            node.missed_message |= node.socket.send(message, files).is_err();
            node.tx_ring.peer.wake(Waker::MESSAGES);
        }
    }

    /// Unplugs nodes that have died, or been stopped for so long that their sockets are full.
    pub(super) fn remove_unreachable(&mut self) {
        while let Some((&port, _)) = self.nodes.iter().find(|(_, node)| node.missed_message) {
            self.remove(port);
        }
    }

    fn remove(&mut self, port: u8) {
        self.set_carrier(port, false);
        let Some(node) = self.nodes.remove(&port) else { return };
        _ = epoll::delete(&self.epoll, &node.socket);
        let rings = self.rings.extract_if(.., |&(from, to)| from == port || to == port);
        let peers = rings.map(|(from, to)| if from == port { to } else { from });
        for peer in peers.collect::<BTreeSet<u8>>() {
            self.tell(peer, &Message::Gone(port), &[]);
        }
        tracing::info!("node {} has left", self.record_of(port).node);
    }

    pub fn set_cable(&mut self, name: &str, plugged: bool) -> Result<(), Cause> {
        let named = |port: &u8| !name.is_empty() && self.record_of(*port).node == name;
        let Some(port) = (1..=self.port_records.len() as u8).find(named) else {
            let nodes: Vec<_> =
                self.nodes.keys().map(|port| &*self.record_of(*port).node).collect();
            let nodes = if nodes.is_empty() { "none".to_owned() } else { nodes.join(", ") };
            return Err(Cause::Refused(format!("there is no such node. Attached now: {nodes}")));
        };
        self.port_records[usize::from(port) - 1].pulled = !plugged;
        self.train(port);
        Ok(())
    }

    /// Brings a link up or down, as its two ends and its cable allow.
    pub(super) fn train(&mut self, port: u8) {
        if let Some(node) = self.nodes.get(&port) {
            let up = node.enabled && !self.record_of(port).pulled && !self.router.is_disabled(port);
            self.set_carrier(port, up);
        }
    }

    pub(super) fn set_carrier(&mut self, port: u8, up: bool) {
        let Some(node) = self.nodes.get_mut(&port).filter(|node| node.up != up) else { return };
        node.up = up;
        self.router.link_changed(port, &self.port_records[usize::from(port) - 1].node, up);
        self.update_bypass();
        self.tell(port, &Message::Carrier(up), &[]);
    }
}
