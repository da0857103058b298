//! Moving the packets that come through the switch.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ferrib_runtime::earliest;
use ferrib_wire::packet::{self, LinkLayer, Route};

use super::{Switch, UPLINK, Wish};
use crate::fabric::faults::Fate;
use crate::fabric::lane::{Room, Stall};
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
pub(in crate::fabric) struct Parcel {
    pub bytes: Vec<u8>,
    /// Whether it ends in its CRCs, which its receiver must then check.
    pub sealed: bool,
}

impl Parcel {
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
    waiting: VecDeque<(u8, Arc<Parcel>)>,
    /// A packet that is to be overtaken, and when it stops waiting for that.
    delayed: Option<(Parcel, Instant)>,
}

impl Switch {
    /// Gives each port a turn. Says whether anything moved, and when a waiting packet is due.
    pub(super) fn forward(&mut self, now: Instant) -> (bool, Option<Instant>) {
        let (mut moved, mut due) = (false, None);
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
        moved |= self.grant_wishes(now);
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
            let Some(parcel) = next else { return count > 0 };
            self.admit_parcel(port, parcel, now);
        }
        true
    }

    fn receive(&mut self, port: u8) -> Option<Parcel> {
        if port == UPLINK {
            let bytes = self.uplink.as_mut()?.receive()?;
            return Some(Parcel { sealed: Route::parse(self.layer, &bytes).is_ok(), bytes });
        }
        let node = self.nodes.get_mut(&port)?;
        let (bytes, head) = node.inlet.reader.copy()?;
        node.inlet.release(head.len);
        Some(Parcel { bytes, sealed: head.sealed })
    }

    fn admit_parcel(&mut self, port: u8, mut parcel: Parcel, now: Instant) {
        if self.nodes.get(&port).is_some_and(|node| !node.up) {
            return;
        }
        let delayed = &mut self.queues.entry(port).or_default().delayed;
        let overtaken = delayed.take();
        match self.injector.strike(&mut parcel) {
            Fate::Lost => {}
            Fate::Delayed if overtaken.is_none() => *delayed = Some((parcel, now + DELAY)),
            Fate::Passed | Fate::Delayed => self.route(port, parcel, now),
            Fate::Doubled => {
                self.route(port, parcel.clone(), now);
                self.route(port, parcel, now);
            }
        }
        if let Some((parcel, _)) = overtaken {
            self.route(port, parcel, now);
        }
    }

    fn route(&mut self, ingress: u8, mut parcel: Parcel, now: Instant) {
        self.capture.see(&parcel, now);
        let mut exits = self.router.route(ingress, &mut parcel, now);
        // A node may send to itself, but the outside must not hear its own frames.
        exits.retain(|exit| (ingress, *exit) != (UPLINK, UPLINK));
        let parcel = Arc::new(parcel);
        let queue = self.queues.entry(ingress).or_default();
        queue.waiting.extend(exits.into_iter().map(|exit| (exit, Arc::clone(&parcel))));
        // Before the next packet, which may rely on what this one has set.
        self.grant_wishes(now);
    }

    fn grant_wishes(&mut self, now: Instant) -> bool {
        let mut granted = false;
        while let Some(wish) = self.router.next_wish(now) {
            granted = true;
            match wish {
                Wish::Reconsider => self.reconsider(),
                Wish::Retrain(port) => {
                    self.set_carrier(port, false);
                    self.train(port);
                }
                Wish::Send(exit, bytes) => {
                    let parcel = Parcel { bytes, sealed: false };
                    self.capture.see(&parcel, now);
                    let queue = self.queues.entry(SWITCH).or_default();
                    if queue.waiting.len() < MAX_OWN {
                        queue.waiting.push_back((exit, Arc::new(parcel)));
                    }
                    self.pump(SWITCH, now);
                }
            }
        }
        granted
    }

    /// Sends what a port's queue can send, and says when to try the rest at the latest.
    fn pump(&mut self, port: u8, now: Instant) -> Option<Instant> {
        let overdue = self.queues.get_mut(&port)?.delayed.take_if(|(_, due)| *due <= now);
        if let Some((parcel, _)) = overdue {
            self.route(port, parcel, now);
        }
        let mut queue = self.queues.remove(&port)?;
        let mut blocked = None;
        while let Some((exit, parcel)) = queue.waiting.front() {
            blocked = self.deliver(*exit, parcel, now);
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
    fn deliver(&mut self, exit: u8, parcel: &Parcel, now: Instant) -> Option<Instant> {
        if exit == UPLINK {
            return self.deliver_outside(parcel, now);
        }
        let outlet = &mut self.nodes.get_mut(&exit).filter(|node| node.up)?.outlet;
        let len = parcel.bytes.len();
        match outlet.room(len, || now) {
            Room::At(start) => {
                // SAFETY: the outlet has just given room for `len` bytes, in a ring that it maps.
                unsafe { start.copy_from_nonoverlapping(parcel.bytes.as_ptr(), len) };
                outlet.writer.commit(len, parcel.sealed);
                outlet.notify();
                None
            }
            Room::Wait(until) => Some(until),
            Room::Never => None,
        }
    }

    fn deliver_outside(&mut self, parcel: &Parcel, now: Instant) -> Option<Instant> {
        if self.uplink.as_mut()?.send(&parcel.to_wire(self.layer)) {
            self.uplink_stall = Stall::default();
            return None;
        }
        match self.uplink_stall.wait(UPLINK, now) {
            Room::Wait(until) => Some(until),
            _ => None,
        }
    }
}
