//! Asks for neighbours and answers them. Messages and the time go in; messages come out.

use std::collections::VecDeque;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::time::Instant;

use ferrib_verbs::ip::discovery::{self, ALL_NODES, question_group};
use ferrib_verbs::ip::neighbours::{Action, Lookup, Neighbours};

use crate::LinkAddress;
use crate::network::{Hop, Routes};

pub(crate) type Message = discovery::Message<LinkAddress>;

/// Answers that wait to be sent. Further questions get none.
const MOST_ANSWERS: usize = 256;

pub(crate) struct Resolution {
    own: LinkAddress,
    routes: Routes,
    neighbours: Neighbours<LinkAddress>,
    outbox: VecDeque<(Hop, Message)>,
}

impl Resolution {
    /// Starts by announcing our addresses, for neighbours that remember another QP or LID.
    pub(crate) fn new(own: LinkAddress, routes: Routes) -> Self {
        let announce = |target: IpAddr| {
            let link = Some(own);
            let (group, asker) = match target {
                IpAddr::V4(_) => (Ipv4Addr::BROADCAST.into(), target),
                IpAddr::V6(_) => (ALL_NODES.into(), Ipv6Addr::UNSPECIFIED.into()),
            };
            (Hop::Group(group), Message { is_answer: target.is_ipv6(), target, asker, link })
        };
        let outbox = routes.addresses().map(announce).collect();
        Self { own, routes, neighbours: Neighbours::default(), outbox }
    }

    pub(crate) fn lookup(&mut self, address: IpAddr, now: Instant) -> Lookup<LinkAddress> {
        self.neighbours.lookup(address, now)
    }

    /// Takes a message from the interface `sender`. Call [`poll`](Self::poll) afterwards.
    pub(crate) fn receive(&mut self, message: Message, sender: Option<LinkAddress>, now: Instant) {
        let Message { is_answer, target, asker, link } = message;
        let is_ours = |address| self.routes.addresses().any(|own| own == address);
        let (speaker, for_us) = if is_answer { (target, false) } else { (asker, is_ours(target)) };
        match link {
            Some(link) if is_ours(speaker) => tracing::debug!("{link} also claims {speaker}"),
            Some(link) if for_us && !speaker.is_unspecified() => {
                self.neighbours.learn(speaker, link, now);
            }
            Some(link) => _ = self.neighbours.update(speaker, link, now),
            None => {}
        }
        let to = match link.or(sender) {
            _ if !for_us || self.outbox.len() >= MOST_ANSWERS => return,
            _ if asker == Ipv6Addr::UNSPECIFIED => Hop::Group(ALL_NODES.into()),
            Some(link) => Hop::Interface(link),
            None => Hop::Neighbour(asker),
        };
        self.outbox.push_back((to, Message { is_answer: true, link: Some(self.own), ..message }));
    }

    /// The next message to send.
    pub(crate) fn poll(&mut self, now: Instant) -> Option<(Hop, Message)> {
        while let Some(action) = self.neighbours.poll(now) {
            if let Action::Ask(target) = action
                && let Some(asker) = self.routes.source_for(target)
            {
                let question = Message { is_answer: false, target, asker, link: Some(self.own) };
                return Some((Hop::Group(question_group(target)), question));
            }
        }
        self.outbox.pop_front()
    }

    pub(crate) fn deadline(&self) -> Option<Instant> {
        self.neighbours.deadline()
    }
}

#[cfg(test)]
mod tests {
    use etherparse::EtherType;
    use ferrib_wire::{Gid, Guid, Qpn};

    use super::*;

    fn interface(network: &str, qpn: u32) -> Resolution {
        let own =
            LinkAddress { gid: Gid::link_local(Guid(1)), qpn: Qpn::new(qpn), connected: false };
        Resolution::new(
            own,
            Routes {
                networks: vec![network.parse::<crate::Network>().unwrap().0],
                gateways: vec![],
            },
        )
    }

    fn exchange(from: &mut Resolution, to: &mut Resolution, now: Instant) {
        while let Some((_, message)) = from.poll(now) {
            to.receive(message, None, now);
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
