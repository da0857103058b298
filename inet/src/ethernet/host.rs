//! An IP host that does only what RoCE needs. Frames and the time go in; frames come out.

use std::collections::VecDeque;
use std::net::{IpAddr, Ipv6Addr};
use std::time::{Duration, Instant};

use super::config::IpConfig;
use super::frame::{BROADCAST, Frame, Mac, Message, group_mac, question_mac};
use super::{Error, Result};
use crate::conflict::{self, ConflictDetector, Seen};
use crate::discovery::ALL_NODES;
use crate::echo::HOP_LIMIT;
use crate::neighbours::{Action, CAPACITY, Lookup, Neighbours};
use crate::{Network, is_link_local, is_unicast};
use ferrib_runtime::earliest;

const PROBE_INTERVAL: Duration = Duration::from_millis(40);
/// Frames that wait for room in the send queue. Further ones are lost.
const MAX_FRAMES: usize = 256;

/// How packets get to a peer.
#[derive(Clone, Copy, Debug)]
pub struct Route {
    /// The next hop's address.
    pub mac: Mac,
    /// Which of the host's [addresses](Host::addresses) they come from.
    pub source_index: u8,
    /// Their time to live.
    pub hop_limit: u8,
    /// Their type of service.
    pub traffic_class: u8,
}

/// An IP host on Ethernet. Frames and the time go in, and frames and deadlines come out.
pub struct Host {
    mac: Mac,
    /// Its networks are in the order of the GID table, and end with the link-local one.
    config: IpConfig,
    detector: ConflictDetector,
    has_link: bool,
    neighbours: Neighbours<Mac>,
    outbox: VecDeque<Frame>,
    /// Whether [`resolve`](Self::resolve) or [`is_ready`](Self::is_ready) may now answer otherwise.
    changed: bool,
}

impl Host {
    /// A host whose link is down.
    pub fn new(mac: Mac, link_local: Ipv6Addr, mut config: IpConfig) -> Self {
        if config.networks.iter().all(|network| network.address != link_local) {
            config = config.address(link_local.into(), 64);
        }
        // The link-local address is as unique as the MAC that it is made of.
        let detector = if config.networks.len() == 1 {
            ConflictDetector::held()
        } else {
            ConflictDetector::new(PROBE_INTERVAL)
        };
        Self {
            mac,
            config,
            detector,
            has_link: false,
            neighbours: Default::default(),
            outbox: Default::default(),
            changed: false,
        }
    }

    /// Its addresses, in the order of the GID table.
    pub fn addresses(&self) -> impl Iterator<Item = IpAddr> + use<'_> {
        self.config.networks.iter().map(|network| network.address)
    }

    /// The multicast groups that it must hear.
    pub fn groups(&self) -> Vec<Mac> {
        let mut groups = vec![BROADCAST, group_mac(ALL_NODES)];
        groups.extend(self.addresses().map(question_mac));
        groups.sort_unstable();
        groups.dedup();
        groups
    }

    /// Whether its link is up.
    pub fn has_link(&self) -> bool {
        self.has_link
    }

    /// Whether the addresses are ours yet. Fails once another host is known to have one.
    pub fn is_ready(&self) -> Result<bool> {
        self.detector
            .duplicate()
            .map_or(Ok(self.detector.is_held()), |duplicate| Err(Error::invalid(duplicate)))
    }

    /// Tells it that its link is up or down.
    pub fn set_link(&mut self, up: bool, now: Instant) {
        if self.has_link == up {
            return;
        }
        self.has_link = up;
        self.changed = true;
        self.neighbours = Neighbours::default();
        self.detector.set_link(up, now);
        self.probe_or_announce(now);
    }

    /// The way to `peer`, from `source` or whichever address suits. `None` while it is not known.
    pub fn resolve(
        &mut self,
        peer: IpAddr,
        source: Option<IpAddr>,
        now: Instant,
    ) -> Result<Option<Route>> {
        let (source_index, next_hop) = self.route(peer, source)?;
        let mac = match next_hop {
            _ if !self.has_link => {
                return Err(Error::Unreachable("our link is down; check the cable".into()));
            }
            _ if !self.is_ready()? => return Ok(None),
            _ if self.owns(peer) => self.mac,
            IpAddr::V4(group) if group.is_multicast() => {
                let [_, a, b, c] = group.octets();
                [0x01, 0x00, 0x5e, a & 0x7f, b, c]
            }
            IpAddr::V6(group) if group.is_multicast() => group_mac(group),
            _ => match self.neighbours.lookup(next_hop, now) {
                Lookup::Found(mac) => mac,
                Lookup::Pending => return Ok(None),
                Lookup::Silent => return Err(Self::silence(peer, next_hop)),
                Lookup::Full => {
                    let text = format!("{CAPACITY} other neighbours are being asked");
                    return Err(Error::Full(text));
                }
            },
        };
        Ok(Some(Route {
            mac,
            source_index: source_index as u8,
            hop_limit: HOP_LIMIT,
            traffic_class: self.config.tos,
        }))
    }

    /// Has the next [`resolve`](Self::resolve) ask again, instead of reporting an earlier silence.
    pub fn forget_silence(&mut self, peer: IpAddr, now: Instant) {
        if let Ok((_, next_hop)) = self.route(peer, None) {
            self.neighbours.forget_silence(next_hop, now);
        }
    }

    fn silence(peer: IpAddr, next_hop: IpAddr) -> Error {
        let who =
            if next_hop == peer { "it".to_owned() } else { format!("the gateway {next_hop}") };
        let protocol = if peer.is_ipv4() { "ARP" } else { "neighbour discovery" };
        let cure = "check its address, and that it is on this VLAN";
        Error::Unreachable(format!("{who} does not answer {protocol}; {cure}"))
    }

    /// The index of the source address, and the next hop.
    fn route(&self, peer: IpAddr, source: Option<IpAddr>) -> Result<(usize, IpAddr)> {
        if !is_unicast(peer) && !peer.is_multicast() {
            return Err(Error::invalid("no host on a network has that address"));
        }
        let networks = &self.config.networks;
        let usable = |(_, it): &(usize, &Network)| match source {
            Some(source) => it.address == source && source.is_ipv4() == peer.is_ipv4(),
            None => it.address.is_ipv4() == peer.is_ipv4(),
        };
        let rank = |(_, it): &(usize, &Network)| {
            (it.address != peer, !it.contains(peer), is_link_local(it.address))
        };
        let (index, _) = networks.iter().enumerate().filter(usable).min_by_key(rank).ok_or_else(
            || match source {
                Some(source) => Error::invalid(format_args!(
                    "{source} is no address of the port that reaches it"
                )),
                None => Error::invalid(
                    "the port has no IPv4 address; give it one with ip=ADDRESS/PREFIX",
                ),
            },
        )?;
        if peer.is_multicast() || networks.iter().any(|network| network.contains(peer)) {
            return Ok((index, peer));
        }
        let gateway =
            self.config.gateways.iter().find(|gateway| gateway.is_ipv4() == peer.is_ipv4());
        gateway.map(|gateway| (index, *gateway)).ok_or_else(|| {
            Error::invalid(
                "it is on none of the port's networks; name a router with gateway=ADDRESS",
            )
        })
    }

    fn owns(&self, address: IpAddr) -> bool {
        self.addresses().any(|own| own == address)
    }

    /// Takes a frame that has arrived.
    pub fn receive(&mut self, frame: Frame, now: Instant) {
        let (Message::WhoHas { mac, .. } | Message::IsAt { mac, .. }) = frame.message else {
            return self.answer_echo(frame);
        };
        if frame.vlan != self.config.vlan || mac == self.mac || mac[0] & 1 != 0 {
            return;
        }
        match frame.message {
            Message::WhoHas { target, asker: Some(asker), .. } if self.owns(asker) => {
                self.note_conflict(asker, mac, Seen::Request, now);
                self.answer(target, Some(asker), mac);
            }
            Message::WhoHas { target, asker: None, .. } if self.owns(target) => {
                self.note_conflict(target, mac, Seen::Probe, now);
                self.answer(target, None, mac);
            }
            Message::WhoHas { target, asker: Some(asker), .. } if self.owns(target) => {
                self.changed |= is_unicast(asker) && self.neighbours.learn(asker, mac, now);
                self.answer(target, Some(asker), mac);
            }
            Message::IsAt { target, .. } if self.owns(target) => {
                self.note_conflict(target, mac, Seen::Reply, now)
            }
            Message::WhoHas { asker: Some(address), .. }
            | Message::IsAt { target: address, .. } => {
                self.changed |= self.neighbours.update(address, mac, now);
            }
            _ => {}
        }
    }

    /// Another host has, or wants, one of our addresses.
    fn note_conflict(&mut self, address: IpAddr, other_host: Mac, seen: Seen, now: Instant) {
        if let Some(warning) =
            self.detector.note_conflict(address, ferrib_wire::Mac(other_host), seen, now)
        {
            tracing::warn!("{warning}");
        }
        self.changed |= self.detector.duplicate().is_some();
    }

    fn answer(&mut self, target: IpAddr, asker: Option<IpAddr>, asker_mac: Mac) {
        if self.detector.is_held() && self.owns(target) {
            let to_all = asker.is_none() && target.is_ipv6();
            let destination = if to_all { group_mac(ALL_NODES) } else { asker_mac };
            self.send(destination, Message::IsAt { target, asker, mac: self.mac });
        }
    }

    fn answer_echo(&mut self, frame: Frame) {
        if let Message::Echo(request) = frame.message
            && (frame.vlan, frame.destination) == (self.config.vlan, self.mac)
            && self.detector.is_held()
            && frame.source[0] & 1 == 0
            && let Some(reply) = request.reply(|to| self.owns(to))
        {
            // Whichever neighbour brought the request knows the way back.
            self.send(frame.source, Message::Echo(reply));
        }
    }

    /// Whether a neighbour is waiting to be asked.
    pub fn is_due(&self, now: Instant) -> bool {
        self.neighbours.deadline().is_some_and(|due| due <= now)
    }

    /// Runs the timers, and says when they are next due.
    pub fn step(&mut self, now: Instant) -> Option<Instant> {
        self.probe_or_announce(now);
        while let Some(action) = self.neighbours.poll(now) {
            match action {
                Action::Ask(target) => {
                    let own = self
                        .route(target, None)
                        .ok()
                        .and_then(|(index, _)| self.addresses().nth(index));
                    self.ask(target, own);
                }
                Action::GiveUp(_) => self.changed = true,
            }
        }
        earliest(self.detector.deadline(), self.neighbours.deadline())
    }

    /// An announcement corrects the neighbours that remember another MAC for our addresses.
    fn probe_or_announce(&mut self, now: Instant) {
        let Some(action) = self.detector.poll(now) else { return };
        self.changed |= action == conflict::Action::Announce;
        for target in self.addresses().collect::<Vec<_>>() {
            match (action, target) {
                (conflict::Action::Probe, _) => self.ask(target, None),
                (conflict::Action::Announce, IpAddr::V4(_)) => self.ask(target, Some(target)),
                (conflict::Action::Announce, IpAddr::V6(_)) => self.answer(target, None, BROADCAST),
            }
        }
    }

    fn ask(&mut self, target: IpAddr, asker: Option<IpAddr>) {
        self.send(question_mac(target), Message::WhoHas { target, asker, mac: self.mac });
    }

    fn send(&mut self, destination: Mac, message: Message) {
        if self.has_link && self.outbox.len() < MAX_FRAMES {
            self.outbox.push_back(Frame {
                source: self.mac,
                destination,
                vlan: self.config.vlan,
                message,
            });
        }
    }

    /// The oldest frame that waits to be sent.
    pub fn next_frame(&mut self) -> Option<Frame> {
        self.outbox.pop_front()
    }

    /// Whether a caller that waits for a route or for readiness should ask again. Clears that.
    pub fn take_changed(&mut self) -> bool {
        std::mem::take(&mut self.changed)
    }
}
