//! Asks for neighbours and answers them. Messages and the time go in; messages come out.

use std::collections::VecDeque;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::time::{Duration, Instant};

use ferrib_inet::conflict::{self, ConflictDetector, Seen};
use ferrib_inet::discovery::{self, ALL_NODES, question_group};
use ferrib_inet::neighbours::{Action, Lookup, Neighbours};
use ferrib_verbs::runtime::earliest;
use ferrib_wire::Gid;

use crate::LinkAddress;
use crate::address::link_local;
use crate::network::{NextHop, Routes};

pub(crate) type Message = discovery::Message<LinkAddress>;

/// Answers that wait to be sent. Further questions get none.
const MAX_ANSWERS: usize = 256;

/// Longer than on Ethernet: an address's owner must ask the SA for a path before it can answer.
pub(crate) const PROBE_INTERVAL: Duration = Duration::from_millis(70);

/// Another host's word that it has or wants an address.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Claim {
    pub(crate) address: IpAddr,
    pub(crate) seen: Seen,
    pub(crate) port: Option<Gid>,
}

impl Claim {
    pub(crate) fn host(&self) -> String {
        self.port.map_or("another host".into(), |gid| format!("the port {gid}"))
    }
}

pub(crate) struct Resolution {
    own: LinkAddress,
    routes: Routes,
    /// The addresses at the start of the link, which `detector` watches.
    first_addresses: Vec<IpAddr>,
    detector: ConflictDetector,
    /// Watches those that came later. It only warns, so they cannot fail the interface.
    later_detector: ConflictDetector,
    neighbours: Neighbours<LinkAddress>,
    outbox: VecDeque<(NextHop, Message)>,
    /// The latest neighbour that did not answer.
    silent: Option<IpAddr>,
}

impl Resolution {
    /// Probes for our addresses unless they are `held` from an earlier link. Then announces them,
    /// for neighbours that remember another QP or LID.
    pub(crate) fn new(own: LinkAddress, routes: Routes, held: bool, now: Instant) -> Self {
        // The link-local address is as unique as the GUID that it is made of.
        let is_unique = routes.addresses().all(|address| address == link_local(own.gid.guid()));
        let mut detector = if held || is_unique {
            ConflictDetector::held()
        } else {
            ConflictDetector::new(PROBE_INTERVAL)
        };
        detector.set_link(true, now);
        Self {
            own,
            first_addresses: routes.addresses().collect(),
            routes,
            detector,
            later_detector: ConflictDetector::held(),
            neighbours: Neighbours::default(),
            outbox: VecDeque::new(),
            silent: None,
        }
    }

    pub(crate) fn detector(&self) -> &ConflictDetector {
        &self.detector
    }

    pub(crate) fn take_silent(&mut self) -> Option<IpAddr> {
        self.silent.take()
    }

    pub(crate) fn lookup(&mut self, address: IpAddr, now: Instant) -> Lookup<LinkAddress> {
        self.neighbours.lookup(address, now)
    }

    /// Takes a message from the interface `sender`. Call [`poll`](Self::poll) afterwards.
    pub(crate) fn receive(&mut self, message: Message, sender: Option<LinkAddress>, now: Instant) {
        let Message { is_answer, target, asker, link } = message;
        let sender_ip = if is_answer { target } else { asker };
        let for_us = !is_answer && self.routes.has(target);
        if let Some(claim) = self.claim(&message, sender) {
            self.note_conflict(claim, now);
        }
        if !self.detector.is_held() {
            return;
        }
        match link {
            Some(_) if self.routes.has(sender_ip) => {}
            Some(link) if for_us && !sender_ip.is_unspecified() => {
                self.neighbours.learn(sender_ip, link, now);
            }
            Some(link) => _ = self.neighbours.update(sender_ip, link, now),
            None => {}
        }
        let to = match link.or(sender) {
            _ if !for_us || self.outbox.len() >= MAX_ANSWERS => return,
            _ if asker == Ipv6Addr::UNSPECIFIED => NextHop::Group(ALL_NODES.into()),
            Some(link) => NextHop::Interface(link),
            None => NextHop::Neighbour(asker),
        };
        self.outbox.push_back((to, Message { is_answer: true, link: Some(self.own), ..message }));
    }

    /// The address that the sender of a message has or wants, unless that is no rival of ours.
    pub(crate) fn claim(&self, message: &Message, sender: Option<LinkAddress>) -> Option<Claim> {
        let (address, seen) = match message {
            Message { is_answer: true, .. } => (message.target, Seen::Reply),
            _ if message.asker.is_unspecified() => (message.target, Seen::Probe),
            _ => (message.asker, Seen::Request),
        };
        let port = message.link.or(sender).map(|link| link.gid);
        // The interfaces of a port share its link-local address. And a question from our own port
        // may be one that we sent before a restart; only a live interface answers.
        let is_shared = address == link_local(self.own.gid.guid());
        let is_harmless = port == Some(self.own.gid) && (is_shared || seen != Seen::Reply);
        (!is_harmless).then_some(Claim { address, seen, port })
    }

    /// Tells a detector if another host claims one of our addresses.
    fn note_conflict(&mut self, claim: Claim, now: Instant) {
        if !self.routes.has(claim.address) {
            return;
        }
        let is_first = self.first_addresses.contains(&claim.address);
        let detector = if is_first { &mut self.detector } else { &mut self.later_detector };
        if let Some(warning) = detector.note_conflict(claim.address, claim.host(), claim.seen, now)
        {
            tracing::warn!("{warning}");
        }
    }

    /// Answers for these addresses from now on, and announces the new ones.
    pub(crate) fn set_routes(&mut self, routes: Routes) {
        let before = std::mem::replace(&mut self.routes, routes);
        // Probing ends with an announcement of all.
        if self.detector.is_held() {
            let new = self.routes.addresses().filter(|&address| !before.has(address));
            let announce = |it| self.probe_or_announcement(it, conflict::Action::Announce);
            let announcements = Vec::from_iter(new.map(announce));
            self.outbox.extend(announcements);
        }
    }

    /// Asks once whether a host has an address that is not ours yet.
    pub(crate) fn probe(&mut self, address: IpAddr) {
        self.outbox.push_back(self.probe_or_announcement(address, conflict::Action::Probe));
    }

    /// The probe for one of our addresses, or its announcement.
    fn probe_or_announcement(
        &self,
        target: IpAddr,
        action: conflict::Action,
    ) -> (NextHop, Message) {
        let question = Message { is_answer: false, target, asker: target, link: Some(self.own) };
        let nobody = Ipv6Addr::UNSPECIFIED.into();
        let message = match (action, target) {
            (conflict::Action::Probe, IpAddr::V4(_)) => {
                Message { asker: Ipv4Addr::UNSPECIFIED.into(), ..question }
            }
            // A solicitation from the unspecified address is invalid with a link address.
            (conflict::Action::Probe, IpAddr::V6(_)) => {
                Message { asker: nobody, link: None, ..question }
            }
            (conflict::Action::Announce, IpAddr::V4(_)) => question,
            (conflict::Action::Announce, IpAddr::V6(_)) => {
                Message { is_answer: true, asker: nobody, ..question }
            }
        };
        let group = if message.is_answer { ALL_NODES.into() } else { question_group(target) };
        (NextHop::Group(group), message)
    }

    /// The next message to send.
    pub(crate) fn poll(&mut self, now: Instant) -> Option<(NextHop, Message)> {
        if let Some(action) = self.detector.poll(now) {
            let messages: Vec<_> =
                self.routes.addresses().map(|it| self.probe_or_announcement(it, action)).collect();
            self.outbox.extend(messages);
        }
        while let Some(action) = self.neighbours.poll(now) {
            match action {
                Action::GiveUp(address) => self.silent = Some(address),
                Action::Ask(target) => {
                    let Some(asker) = self.routes.source_for(target) else { continue };
                    let question =
                        Message { is_answer: false, target, asker, link: Some(self.own) };
                    return Some((NextHop::Group(question_group(target)), question));
                }
            }
        }
        self.outbox.pop_front()
    }

    pub(crate) fn deadline(&self) -> Option<Instant> {
        earliest(self.detector.deadline(), self.neighbours.deadline())
    }
}

#[cfg(test)]
mod tests {
    use etherparse::EtherType;
    use ferrib_wire::{Guid, Qpn};

    use super::*;

    fn starting(network: &str, guid: u64, qpn: u32, held: bool, now: Instant) -> Resolution {
        let own =
            LinkAddress { gid: Gid::link_local(Guid(guid)), qpn: Qpn::new(qpn), connected: false };
        let networks = vec![network.parse::<crate::Network>().unwrap().0];
        Resolution::new(own, Routes { networks, gateways: vec![] }, held, now)
    }

    fn interface(network: &str, qpn: u32) -> Resolution {
        starting(network, 1, qpn, true, Instant::now())
    }

    fn exchange(from: &mut Resolution, to: &mut Resolution, now: Instant) {
        while let Some((_, message)) = from.poll(now) {
            to.receive(message, Some(from.own), now);
        }
    }

    #[test]
    fn messages_have_infinibands_type_lengths_and_padding() {
        for network in ["192.0.2.1/24", "2001:db8::1/64"] {
            let (_, message) = interface(network, 0x48).poll(Instant::now()).unwrap();
            let (kind, packet) = message.emit(None).unwrap();
            match kind {
                EtherType::ARP => assert_eq!(packet[..6], [0, 32, 0x08, 0, 20, 4]),
                _ => assert_eq!(packet[65..72], [3, 0, 0, 0, 0, 0, 0x48]),
            }
            assert_eq!(Message::parse(kind, &packet), Some(message));
            assert!((0..packet.len()).all(|len| Message::parse(kind, &packet[..len]).is_none()));
        }
    }

    /// RFC 5227, 2.1.1, and RFC 4861, 7.1.1.
    #[test]
    fn a_probe_comes_from_nobody_and_in_ipv6_has_no_link_address() {
        let now = Instant::now();
        let probe = |network| {
            let (_, message) = starting(network, 1, 0x48, false, now).poll(now).unwrap();
            message.emit(None).unwrap().1
        };
        let arp = probe("192.0.2.1/24");
        assert_eq!((arp[7], &arp[28..32], &arp[52..]), (1, &[0; 4][..], &[192, 0, 2, 1][..]));
        let solicitation = probe("2001:db8::1/64");
        assert_eq!((solicitation[40], &solicitation[8..24]), (135, &[0; 16][..]));
        assert_eq!(solicitation.len(), 64);
    }

    #[test]
    fn a_late_probe_is_a_conflict_unless_our_own_port_sent_it() {
        let now = Instant::now();
        for network in ["192.0.2.1/24", "2001:db8::1/64"] {
            for (guid, is_duplicate) in [(1, false), (2, true)] {
                let mut ours = starting(network, 1, 0x10, false, now);
                exchange(&mut starting(network, guid, 0x20, false, now), &mut ours, now);
                assert_eq!(ours.detector.duplicate().is_some(), is_duplicate);
            }
        }
    }

    #[test]
    fn an_added_address_is_announced_and_answered_for_until_it_is_removed() {
        let now = Instant::now();
        for [first, added, peer] in [
            ["192.0.2.1/24", "192.0.2.7/24", "192.0.2.2/24"],
            ["2001:db8::1/64", "2001:db8::7/64", "2001:db8::2/64"],
        ] {
            let mut ours = interface(first, 0x10);
            while ours.poll(now).is_some() {}
            let before = ours.routes.clone();
            let added = added.parse::<crate::Network>().unwrap().0;
            let is_answered = |ours: &mut Resolution| {
                let mut peer = interface(peer, 0x20);
                peer.lookup(added.address, now);
                exchange(&mut peer, ours, now);
                exchange(ours, &mut peer, now);
                peer.lookup(added.address, now) == Lookup::Found(ours.own)
            };
            assert!(!is_answered(&mut ours));
            ours.set_routes(Routes { networks: vec![before.networks[0], added], gateways: vec![] });
            assert_eq!(ours.poll(now).map(|(_, it)| it.target), Some(added.address));
            assert!(ours.poll(now).is_none());
            assert!(is_answered(&mut ours));
            ours.set_routes(before);
            assert!(!is_answered(&mut ours));
        }
    }

    #[test]
    fn a_rival_for_an_added_address_does_not_fail_the_interface() {
        let now = Instant::now();
        let mut ours = starting("2001:db8::1/64", 1, 0x10, false, now);
        let mut rival = starting("2001:db8::7/64", 2, 0x20, true, now);
        ours.set_routes(rival.routes.clone());
        exchange(&mut rival, &mut ours, now);
        assert_eq!(ours.detector.duplicate(), None);
    }

    #[test]
    fn neighbours_find_each_other_and_hear_of_a_new_queue_pair() {
        let now = Instant::now();
        for [near, far] in [["192.0.2.1/24", "192.0.2.2/24"], ["2001:db8::1/64", "2001:db8::2/64"]]
        {
            let (mut a, mut b) = (interface(near, 0x10), interface(far, 0x20));
            let [ours, theirs] = [&a, &b].map(|end| end.routes.networks[0].address);
            assert_eq!(a.lookup(theirs, now), Lookup::Pending);
            exchange(&mut a, &mut b, now);
            exchange(&mut b, &mut a, now);
            assert_eq!(a.lookup(theirs, now), Lookup::Found(b.own));
            assert_eq!(b.lookup(ours, now), Lookup::Found(a.own));

            let mut restarted = interface(far, 0x30);
            exchange(&mut restarted, &mut a, now);
            assert_eq!(a.lookup(theirs, now), Lookup::Found(restarted.own));
        }
    }
}
