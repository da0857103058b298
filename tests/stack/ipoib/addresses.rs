//! Addresses that are in use, and records of those that have moved.

use ferrib::cm::Cause;
use ferrib::verbs::QpKind;
use ferrib::wire::{Gid, Guid};

use super::*;
use crate::cm::ats::{PRIMARY, plant};
use crate::rig::End;

fn start(port: &Port, network: &str) -> Interface {
    Interface::builder(port).address(network.parse().unwrap()).start().unwrap().0
}

#[test]
fn an_address_in_use_is_refused_and_nothing_is_left_or_disturbed() {
    for (address, prefix_len) in [("192.0.2.2", 24), ("2001:db8::2", 64)] {
        let rig = Rig::new();
        let ports = ["a", "owner", "rival"].map(|node| rig.port(node));
        let [a, owner] = [1, 2].map(|it| Node::new(&ports[it - 1], it as u8, Mode::Datagram));
        a.reaches(&owner, address, 100);
        let gid = ports[1].gid(0).unwrap();
        for port in [&ports[2], &ports[1]] {
            let rival = start(port, &format!("{address}/{prefix_len}"));
            let error = rival.wait_up(PATIENCE).unwrap_err().to_string();
            let expected = format!("{address} is already in use, by the port {gid}");
            assert!(error.contains(&expected), "{error}");
            assert_eq!(Ats::open(port).unwrap().resolve(ip(address)).unwrap(), [gid]);
            a.reaches(&owner, address, 100);
        }
        assert_eq!(memberships(&ports[2]), []);
    }
}

#[test]
fn an_interface_neither_sends_nor_publishes_while_it_probes() {
    let rig = Rig::new();
    let (peer, port) = (Node::new(&rig.port("b"), 2, Mode::Datagram), rig.port("a"));
    let (interface, packets) = describe(&port, 1, Mode::Datagram).start().unwrap();
    let node = Node { interface, packets, number: 1 };
    rig.runtime().sleep(MOMENT);
    node.packets.send(&node.packet("192.0.2.255", 100)).unwrap();
    assert_eq!(peer.packets.receive(MOMENT).unwrap(), None);
    assert_eq!(node.interface.status(), Status::Probing);
    assert!(Ats::open(&port).unwrap().resolve(ip("192.0.2.1")).is_err());
    assert_eq!(node.stop().dropped_for(DropReason::NoCarrier), 1);
}

#[test]
fn a_node_that_died_gets_its_addresses_back() {
    let rig = Rig::new();
    let (a, b) = pair(&rig, MODES);
    a.reaches(&b, "192.0.2.2", 100);
    rig.testbed.fabric().drop_packets(|_| true);
    drop(b);
    rig.testbed.fabric().drop_packets(|_| false);
    a.soon_reaches(&Node::new(&rig.port("b"), 2, Mode::Datagram), "192.0.2.2");
}

#[test]
fn an_address_is_not_lost_to_a_host_that_took_it_while_the_cable_was_out() {
    let rig = Rig::new();
    let first = Node::new(&rig.port("a"), 1, Mode::Datagram);
    rig.testbed.fabric().set_cable("a", false).unwrap();
    let second = Node::new(&rig.port("b"), 1, Mode::Datagram);
    rig.runtime().sleep(Duration::from_secs(10));
    rig.testbed.fabric().set_cable("a", true).unwrap();
    rig.runtime().sleep(Duration::from_secs(10));
    for node in [first, second] {
        assert!(matches!(node.interface.status(), Status::Up { .. }));
    }
}

#[test]
fn a_listener_can_have_an_address_of_an_interface_while_that_runs() {
    let rig = Rig::new();
    let port = rig.port("a");
    let bind = || Listener::bind_ip(&port, "192.0.2.1:7471".parse().unwrap());
    let interface = start(&port, "192.0.2.1/24");
    bind().unwrap();
    interface.stop();
    assert!(matches!(bind().unwrap_err().cause(), Cause::ForeignAddress { .. }));
}

/// Whether a connection from `client` to 192.0.2.2 comes to `listener`.
fn arrives(client: &Port, listener: &Listener) -> bool {
    let end = End::new(client.clone(), |pd| pd.queue_pair(QpKind::Reliable));
    let connector = Connector::new(client, SocketAddr::new(ip("192.0.2.2"), 7471));
    let _connecting = connector.start(&end.qp).unwrap();
    listener.wait(PATIENCE).unwrap().is_some()
}

fn listen(port: &Port) -> Listener {
    Listener::bind_ip(port, "0.0.0.0:7471".parse().unwrap()).unwrap()
}

#[test]
fn a_stale_ats_record_does_not_hide_a_host_that_answers_arp() {
    for (is_gone, is_slow) in [(true, false), (false, false), (true, true), (false, true)] {
        let rig = Rig::new();
        let [near, far, former] = ["a", "b", "former"].map(|node| rig.port(node));
        let _b = Node::new(&far, 2, Mode::Datagram);
        let _a = Node::new(&near, 1, Mode::Datagram);
        // Like Linux, the host is not in ATS: its record now names another address.
        plant(&far, PRIMARY, far.gid(0).unwrap(), 0xffff, 99);
        let stale = if is_gone { Gid::link_local(Guid(1)) } else { former.gid(0).unwrap() };
        plant(&former, PRIMARY, stale, 0xffff, 2);
        let _former = listen(&former);
        let mut lost = if is_slow { 3 } else { 0 };
        rig.testbed.fabric().drop_packets(move |packet| {
            let is_lost = lost > 0
                && Lid(u16::from_be_bytes([packet[2], packet[3]])).is_multicast()
                && packet[0] >> 4 != 15;
            lost -= u8::from(is_lost);
            is_lost
        });
        assert!(arrives(&near, &listen(&far)), "gone {is_gone}, slow {is_slow}");
    }
}

#[test]
fn a_host_that_only_ats_knows_does_not_wait_for_arp_to_give_up() {
    let rig = Rig::new();
    let (near, far) = (rig.port("a"), rig.port("b"));
    let _a = Node::new(&near, 1, Mode::Datagram);
    let _registration = Ats::open(&far).unwrap().register(ip("192.0.2.2")).unwrap();
    let start = rig.runtime().now();
    assert!(arrives(&near, &listen(&far)));
    assert!(rig.runtime().now() - start < Duration::from_secs(1), "in virtual time");
}
