//! Moving the packets that come through the switch.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ferrib_runtime::earliest;
use ferrib_wire::packet::{self, LinkLayer, Route};

use super::{Action, Switch, UPLINK};
use crate::fabric::faults::Effect;
use crate::fabric::flow_control::{Room, Stall};
use crate::fabric::tables::SWITCH;

/// How many packets a port may bring in before the next has its turn.
const BATCH: usize = 64;
/// More batches than a ring holds.
const BATCHES_TO_DRAIN: usize = 16;
/// How long a packet waits to be overtaken.
const DELAY: Duration = Duration::from_millis(1);
/// The switch's own packets have no sender to hold back, so beyond this they are dropped.
const MAX_OWN: usize = 1024;

/// A packet in the switch's own memory.
#[derive(Clone)]
pub(in crate::fabric) struct OwnedPacket {
    pub bytes: Vec<u8>,
    /// Whether it ends in its CRCs, which its receiver must then check.
    pub sealed: bool,
}

impl OwnedPacket {
    /// The packet as a wire would carry it. What is not an RDMA packet has no CRCs to add.
    pub fn to_wire(&self, layer: LinkLayer) -> Vec<u8> {
        let mut bytes = self.bytes.clone();
        if !self.sealed {
            _ = packet::seal(layer, &mut bytes);
        }
        bytes
    }
}

/// What came in by one port and has not left.
#[derive(Default)]
pub(super) struct Queue {
    /// Packets and their ways out. While there are any, the port is not read.
    waiting: VecDeque<(u8, Arc<OwnedPacket>)>,
    /// A packet that is to be overtaken, and when it stops waiting for that.
    delayed: Option<(OwnedPacket, Instant)>,
}

impl Switch {
    /// Gives each port a turn. Says whether anything moved, and when a waiting packet is due.
    pub(super) fn forward(&mut self, now: Instant) -> (bool, Option<Instant>) {
        let mut moved = false;
        let mut due = None;
        let mut ports: Vec<u8> = self.nodes.keys().chain(self.queues.keys()).copied().collect();
        ports.extend(self.uplink.is_some().then_some(UPLINK));
        ports.sort_unstable();
        ports.dedup();
        for port in ports {
            moved |= self.forward_from(port, now);
            let was_backed_up = self.is_backed_up(port);
            due = earliest(due, self.pump(port, now));
            moved |= was_backed_up && !self.is_backed_up(port);
        }
        moved |= self.run_actions(now);
        (moved, due)
    }

    /// Passes on what a node sent before it fell silent.
    pub(super) fn drain(&mut self, port: u8, now: Instant) {
        (0..BATCHES_TO_DRAIN).all(|_| self.forward_from(port, now));
    }

    pub(super) fn is_backed_up(&self, port: u8) -> bool {
        self.queues.get(&port).is_some_and(|queue| !queue.waiting.is_empty())
    }

    fn forward_from(&mut self, port: u8, now: Instant) -> bool {
        for count in 0..BATCH {
            self.pump(port, now);
            let next = if self.is_backed_up(port) { None } else { self.receive(port) };
            let Some(packet) = next else { return count > 0 };
            self.admit_packet(port, packet, now);
        }
        true
    }

    fn receive(&mut self, port: u8) -> Option<OwnedPacket> {
        if port == UPLINK {
            let bytes = self.uplink.as_mut()?.receive()?;
            return Some(OwnedPacket { sealed: Route::parse(self.layer, &bytes).is_ok(), bytes });
        }
        let node = self.nodes.get_mut(&port)?;
        let (bytes, head) = node.rx_ring.reader.copy()?;
        node.rx_ring.release(head.len);
        Some(OwnedPacket { bytes, sealed: head.sealed })
    }

    fn admit_packet(&mut self, port: u8, mut packet: OwnedPacket, now: Instant) {
        if self.nodes.get(&port).is_some_and(|node| !node.up) {
            return;
        }
        let delayed = &mut self.queues.entry(port).or_default().delayed;
        let overtaken = delayed.take();
        match self.injector.apply(&mut packet) {
            Effect::Lost => {}
            Effect::Delayed if overtaken.is_none() => *delayed = Some((packet, now + DELAY)),
            Effect::Passed | Effect::Delayed => self.route(port, packet, now),
            Effect::Doubled => {
                self.route(port, packet.clone(), now);
                self.route(port, packet, now);
            }
        }
        if let Some((packet, _)) = overtaken {
            self.route(port, packet, now);
        }
    }

    fn route(&mut self, ingress: u8, mut packet: OwnedPacket, now: Instant) {
        self.capture.see(&packet, now);
        let mut exits = self.router.route(ingress, &mut packet, now);
        // A node may send to itself, but the outside must not hear its own frames.
        exits.retain(|exit| (ingress, *exit) != (UPLINK, UPLINK));
        let packet = Arc::new(packet);
        let queue = self.queues.entry(ingress).or_default();
        queue.waiting.extend(exits.into_iter().map(|exit| (exit, Arc::clone(&packet))));
        // Before the next packet, which may rely on what this one has set.
        self.run_actions(now);
    }

    fn run_actions(&mut self, now: Instant) -> bool {
        let mut acted = false;
        while let Some(action) = self.router.next_action(now) {
            acted = true;
            match action {
                Action::UpdateBypass => self.update_bypass(),
                Action::Retrain(port) => {
                    self.set_carrier(port, false);
                    self.train(port);
                }
                Action::Send(exit, bytes) => {
                    let packet = OwnedPacket { bytes, sealed: false };
                    self.capture.see(&packet, now);
                    let queue = self.queues.entry(SWITCH).or_default();
                    if queue.waiting.len() < MAX_OWN {
                        queue.waiting.push_back((exit, Arc::new(packet)));
                    }
                    self.pump(SWITCH, now);
                }
            }
        }
        acted
    }

    /// Sends what a port's queue can send, and says when to try the rest at the latest.
    fn pump(&mut self, port: u8, now: Instant) -> Option<Instant> {
        let overdue = self.queues.get_mut(&port)?.delayed.take_if(|(_, due)| *due <= now);
        if let Some((packet, _)) = overdue {
            self.route(port, packet, now);
        }
        let mut queue = self.queues.remove(&port)?;
        let mut blocked = None;
        while let Some((exit, packet)) = queue.waiting.front() {
            blocked = self.deliver(*exit, packet, now);
            if blocked.is_some() {
                break;
            }
            queue.waiting.pop_front();
        }
        let due = earliest(blocked, queue.delayed.as_ref().map(|(_, due)| *due));
        if due.is_some() {
            self.queues.insert(port, queue);
        }
        due
    }

    /// Sends or drops a packet, or says until when it may have to wait.
    fn deliver(&mut self, exit: u8, packet: &OwnedPacket, now: Instant) -> Option<Instant> {
        if exit == UPLINK {
            return self.deliver_outside(packet, now);
        }
        let tx_ring = &mut self.nodes.get_mut(&exit).filter(|node| node.up)?.tx_ring;
        let len = packet.bytes.len();
        match tx_ring.room(len, || now) {
            Room::At(start) => {
                // SAFETY: the outlet has just given room for `len` bytes, in a ring that it maps.
                unsafe { start.copy_from_nonoverlapping(packet.bytes.as_ptr(), len) };
                tx_ring.writer.commit(len, packet.sealed);
                tx_ring.notify();
                None
            }
            Room::Wait(until) => Some(until),
            Room::Never => None,
        }
    }

    fn deliver_outside(&mut self, packet: &OwnedPacket, now: Instant) -> Option<Instant> {
        if self.uplink.as_mut()?.send(&packet.to_wire(self.layer)) {
            self.uplink_stall = Stall::default();
            return None;
        }
        match self.uplink_stall.wait(UPLINK, now) {
            Room::Wait(until) => Some(until),
            _ => None,
        }
    }
}
