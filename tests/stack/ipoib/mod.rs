//! IPoIB interfaces whose host is the test.

mod addresses;
mod advice;
mod dhcp;
mod own_addresses;

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use etherparse::PacketBuilder;
use ferrib::cm::{Ats, Connector, Listener};
use ferrib::ipoib::{
    Counters, DropReason, Error, Interface, InterfaceBuilder, Mode, Packets, Status,
};
use ferrib::mad::{MadPort, Partitions};
use ferrib::sim::{Fabric, Faults, Profile, Testbed};
use ferrib::verbs::Port;
use ferrib::verbs::internal::{self, MadOutcome};
use ferrib::verbs::runtime::Runtime;
use ferrib::wire::mad::sa::{McMemberRecord, Query};
use ferrib::wire::mad::smp::PortInfo;
use ferrib::wire::mad::{Class, Mad, Method};
use ferrib::wire::packet::LinkLayer;
use ferrib::wire::{Lid, PKey};
use ferrib_hca::mlx5::layout::Opcode;
use ferrib_sim::internal::ProfileExt;

use crate::rig::{PATIENCE, Rig, noise};

const MODES: [Mode; 2] = [Mode::Datagram, Mode::Connected];
const MOMENT: Duration = Duration::from_millis(100);

/// An interface with the addresses 192.0.2.N and 2001:db8::N.
struct Node {
    interface: Interface,
    packets: Packets,
    number: u8,
}

fn describe(port: &Port, number: u8, mode: Mode) -> InterfaceBuilder {
    let networks = [format!("192.0.2.{number}/24"), format!("2001:db8::{number}/64")];
    networks
        .iter()
        .map(|it| it.parse().unwrap())
        .fold(Interface::builder(port), InterfaceBuilder::address)
        .mode(mode)
}

fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

impl Node {
    fn new(port: &Port, number: u8, mode: Mode) -> Self {
        Self::from(describe(port, number, mode), number)
    }

    fn from(builder: InterfaceBuilder, number: u8) -> Self {
        let (interface, packets) = builder.start().unwrap();
        interface.wait_up(PATIENCE).unwrap();
        Self { interface, packets, number }
    }

    /// A UDP packet of `len` bytes in all, which may not be fragmented.
    fn packet(&self, to: &str, len: usize) -> Vec<u8> {
        let (builder, headers) = match (ip(to), ip(&format!("2001:db8::{}", self.number))) {
            (IpAddr::V6(to), IpAddr::V6(from)) => {
                (PacketBuilder::ipv6(from.octets(), to.octets(), 64), 48)
            }
            (IpAddr::V4(to), _) => {
                (PacketBuilder::ipv4([192, 0, 2, self.number], to.octets(), 64), 28)
            }
            _ => unreachable!(),
        };
        let mut packet = Vec::new();
        builder.udp(1, 2).write(&mut packet, &noise(len - headers, len as u64)).unwrap();
        packet
    }

    #[track_caller]
    fn reaches(&self, peer: &Node, to: &str, len: usize) {
        let packet = self.packet(to, len);
        self.packets.send(&packet).unwrap();
        let received = peer.packets.receive(PATIENCE).unwrap();
        assert!(received == Some(packet), "{len} bytes to {to}: {}", self.interface.counters());
    }

    /// Sends until a packet arrives.
    #[track_caller]
    fn soon_reaches(&self, peer: &Node, to: &str) {
        let arrives = |_| {
            self.packets.send(&self.packet(to, 100)).unwrap();
            peer.packets.receive(MOMENT * 5).unwrap().is_some()
        };
        assert!((0..40).any(arrives), "{}: {}", self.interface.status(), self.interface.counters());
    }

    #[track_caller]
    fn stop(self) -> Counters {
        let counters = self.interface.stop();
        assert_eq!(counters.accepted, counters.completed + counters.failed + counters.dropped());
        counters
    }
}

fn pair(rig: &Rig, modes: [Mode; 2]) -> (Node, Node) {
    (Node::new(&rig.port("a"), 1, modes[0]), Node::new(&rig.port("b"), 2, modes[1]))
}

fn memberships(port: &Port) -> Vec<McMemberRecord> {
    let query = Query::new().with(McMemberRecord::PORT_GID, port.gid(0).unwrap());
    MadPort::open(port).unwrap().sa().unwrap().table(query).wait().unwrap()
}

#[test]
fn every_pairing_of_modes_carries_the_smallest_and_largest_packets() {
    for modes in MODES.into_iter().flat_map(|a| MODES.map(|b| [a, b])) {
        let rig = Rig::new();
        let (a, b) = pair(&rig, modes);
        for len in [48, if modes == [Mode::Connected; 2] { 65_520 } else { 2044 }] {
            ["192.0.2.2", "2001:db8::2"].into_iter().for_each(|to| a.reaches(&b, to, len));
            ["192.0.2.1", "2001:db8::1"].into_iter().for_each(|to| b.reaches(&a, to, len));
        }
        let counters = a.stop();
        assert_eq!((counters.completed, counters.received, counters.receive_errors), (4, 4, 0));
    }
}

#[test]
fn interfaces_work_on_threads_and_on_adapters_that_work_late() {
    for rig in [Rig::threaded(), Rig::threaded().late()] {
        let (a, b) = pair(&rig, [Mode::Connected; 2]);
        a.reaches(&b, "192.0.2.2", 30_000);
        b.reaches(&a, "192.0.2.255", 100);
    }
}

#[test]
fn a_packet_too_big_for_a_datagram_peer_gets_an_error_or_is_fragmented() {
    let rig = Rig::new();
    let (a, b) = pair(&rig, [Mode::Connected, Mode::Datagram]);
    a.packets.send(&a.packet("192.0.2.2", 2045)).unwrap();
    assert_eq!(a.packets.receive(PATIENCE).unwrap().unwrap()[20..28].split_at(2).0, [3, 4]);
    a.packets.send(&a.packet("2001:db8::2", 2045)).unwrap();
    let error = a.packets.receive(PATIENCE).unwrap().unwrap();
    assert_eq!((error[40], &error[44..48]), (2, &2044u32.to_be_bytes()[..]));

    let mut packet = a.packet("192.0.2.2", 65_520);
    packet[6] = 0;
    a.packets.send(&packet).unwrap();
    let fragments = std::iter::from_fn(|| b.packets.receive(MOMENT).unwrap());
    assert!(fragments.flat_map(|it| it[20..].to_vec()).eq(packet[20..].iter().copied()));
    a.reaches(&b, "192.0.2.2", 2044);
    assert_eq!(a.stop().dropped_for(DropReason::TooBig), 2);
}

#[test]
fn multicast_reaches_members_only_and_never_its_sender() {
    let rig = Rig::new();
    let (a, b) = pair(&rig, MODES);
    for group in ["239.1.2.3", "ff05::123"] {
        let is_heard = || {
            rig.runtime().sleep(MOMENT);
            a.packets.send(&a.packet(group, 100)).unwrap();
            b.packets.receive(MOMENT).unwrap().is_some()
        };
        assert!(!is_heard());
        b.packets.join(ip(group)).unwrap();
        assert!(is_heard(), "as a send-only member");
        a.packets.join(ip(group)).unwrap();
        assert!(is_heard(), "as a full member");
        b.packets.leave(ip(group));
        assert!(!is_heard());
    }
    assert_eq!(a.packets.receive(MOMENT).unwrap(), None);
}

#[test]
fn packets_beyond_the_network_go_to_the_gateway() {
    let rig = Rig::new();
    let a = Node::from(describe(&rig.port("a"), 1, Mode::Datagram).gateway(ip("192.0.2.2")), 1);
    a.reaches(&Node::new(&rig.port("b"), 2, Mode::Datagram), "198.51.100.7", 100);
}

#[test]
fn a_silent_neighbour_holds_a_bounded_queue_and_delays_no_other() {
    let rig = Rig::new();
    let (a, b) = pair(&rig, MODES);
    (0..100).for_each(|_| a.packets.send(&a.packet("192.0.2.9", 100)).unwrap());
    a.packets.send(b"junk").unwrap();
    a.reaches(&b, "192.0.2.2", 100);
    rig.runtime().sleep(Duration::from_secs(5));
    let dropped: Vec<_> = a.stop().drops().filter(|&(_, count)| count > 0).collect();
    assert_eq!(
        dropped,
        [(DropReason::Malformed, 1), (DropReason::Unresolved, 64), (DropReason::QueueFull, 36)]
    );
}

#[test]
fn a_connected_peer_that_has_stopped_does_not_hold_up_another() {
    let rig = Rig::new();
    let (a, b) = pair(&rig, [Mode::Connected; 2]);
    let port = rig.port("c");
    let c = Node::new(&port, 3, Mode::Connected);
    a.reaches(&c, "192.0.2.3", 100);
    let lid = port.attributes().unwrap().lid.get().to_be_bytes();
    rig.testbed.fabric().drop_packets(move |packet| packet[2..4] == lid);
    (0..200).for_each(|_| a.packets.send(&a.packet("192.0.2.3", 100)).unwrap());
    let start = rig.runtime().now();
    a.reaches(&b, "192.0.2.2", 9000);
    assert!(rig.runtime().now() - start < MOMENT * 3, "in virtual time");
}

#[test]
fn a_full_send_queue_restarts_by_itself_and_keeps_the_order() {
    let rig = Rig::new().late();
    let (a, b) = pair(&rig, [Mode::Connected; 2]);
    a.reaches(&b, "192.0.2.2", 100);
    let accepted =
        (100..).take_while(|&len| a.packets.send(&a.packet("192.0.2.2", len)).is_ok()).count();
    assert!(matches!(a.packets.send(&a.packet("192.0.2.2", 99)), Err(Error::Full)));
    let lengths = std::iter::from_fn(|| b.packets.receive(MOMENT * 10).unwrap()).map(|it| it.len());
    assert!(lengths.eq(100..100 + accepted));
}

#[test]
fn a_stop_with_a_dead_peer_and_no_administrator_is_bounded_and_adds_up() {
    let rig = Rig::new();
    let (a, b) = pair(&rig, [Mode::Connected; 2]);
    a.reaches(&b, "192.0.2.2", 100);
    rig.testbed.fabric().drop_packets(|_| true);
    while a.packets.send(&a.packet("192.0.2.2", 9000)).is_ok() {}
    rig.runtime().sleep(Duration::from_millis(1));
    let (start, packets) = (rig.runtime().now(), a.packets.clone());
    let counters = a.stop();
    assert!(rig.runtime().now() - start < Duration::from_secs(5));
    assert_eq!((counters.completed, counters.failed), (1, 32));
    assert_eq!(counters.dropped_for(DropReason::Stopped), 256 - 32);
    assert!(matches!(packets.send(&[]), Err(Error::NotUp(Status::Stopped))));
}

#[test]
fn an_interface_waits_for_its_pkey_and_keeps_to_its_partition() {
    let rig = Rig::new();
    let (ports, manager) = (["a", "b"].map(|it| rig.port(it)), rig.testbed.manager().unwrap());
    let partitioned = |number: u8| {
        describe(&ports[usize::from(number) - 1], number, Mode::Connected).pkey(PKey(0x8001))
    };
    let (interface, packets) = partitioned(1).start().unwrap();
    let error = interface.wait_up(Duration::from_secs(20)).unwrap_err().to_string();
    assert!(error.contains("waiting for P_Key 0x8001"), "{error}");
    assert_eq!(memberships(&ports[0]), []);

    let partitions = Partitions::default().others([PKey::DEFAULT, PKey(0x8001)]);
    manager.set_partitions(partitions).wait().unwrap();
    interface.wait_up(PATIENCE).unwrap();
    let (a, b) = (Node { interface, packets, number: 1 }, Node::from(partitioned(2), 2));
    let outsider = Node::new(&ports[1], 3, Mode::Connected);
    a.reaches(&b, "192.0.2.2", 9000);
    a.reaches(&b, "192.0.2.255", 100);
    assert_eq!(outsider.packets.receive(MOMENT).unwrap(), None);
}

#[test]
fn an_empty_pkey_table_is_waited_for() {
    let rig = Rig::new();
    let (port, manager) = (rig.port("a"), rig.testbed.manager().unwrap());
    let guid = port.attributes().unwrap().guid;
    manager.set_partitions(Partitions::default().port(guid, [])).wait().unwrap();
    let (interface, _packets) = Interface::builder(&port).start().unwrap();
    rig.runtime().sleep(Duration::from_secs(20));
    assert_eq!(interface.status(), Status::WaitingForPKey(None));
    manager.set_partitions(Partitions::default()).wait().unwrap();
    interface.wait_up(PATIENCE).unwrap();
}

#[test]
fn carrier_follows_the_cable_and_traffic_returns_unaided() {
    for mode in MODES {
        let rig = Rig::new();
        let (a, b) = pair(&rig, [mode; 2]);
        a.reaches(&b, "192.0.2.2", 100);
        rig.testbed.fabric().set_cable("a", false).unwrap();
        rig.runtime().sleep(MOMENT);
        assert!(matches!(a.interface.status(), Status::WaitingForPort(_)));
        a.packets.send(&a.packet("192.0.2.2", 100)).unwrap();
        rig.runtime().sleep(MOMENT);
        assert_eq!(a.interface.counters().dropped_for(DropReason::NoCarrier), 1);
        rig.testbed.fabric().set_cable("a", true).unwrap();
        a.soon_reaches(&b, "192.0.2.2");
        b.soon_reaches(&a, "2001:db8::1");
    }
}

#[test]
fn a_peer_is_found_again_with_another_queue_pair_or_on_another_port() {
    for mode in MODES {
        let rig = Rig::new();
        let (a, port) = (Node::new(&rig.port("a"), 1, mode), rig.port("b"));
        for port in [&port, &port, &rig.port("c")] {
            a.soon_reaches(&Node::new(port, 2, mode), "192.0.2.2");
        }
    }
}

#[test]
fn addresses_are_in_ats_until_the_stop_and_the_cm_falls_back_to_arp() {
    let rig = Rig::new();
    let (near, far) = (rig.port("a"), rig.port("b"));
    let (_a, b) = (Node::new(&near, 1, Mode::Datagram), Node::new(&far, 2, Mode::Datagram));
    rig.runtime().sleep(MOMENT);
    let (ats, gid) = (Ats::open(&near).unwrap(), far.gid(0).unwrap());
    assert_eq!(ats.addresses(gid).unwrap(), [ip("192.0.2.2"), ip("2001:db8::2")]);

    // Link-local addresses are not in ATS, so only neighbour discovery can find this one.
    let link_local = ferrib::wire::Gid::link_local((gid.guid().get() | 1 << 57).into()).to_ip();
    let listener = Listener::bind_ip(&far, "[::]:7471".parse().unwrap()).unwrap();
    let end = crate::rig::End::new(near, |pd| pd.queue_pair(ferrib::verbs::QpKind::Reliable));
    let _connecting =
        Connector::new(&end.port, SocketAddr::new(link_local, 7471)).start(&end.qp).unwrap();
    assert!(listener.wait(PATIENCE).unwrap().is_some());

    b.stop();
    assert_eq!(ats.addresses(gid).unwrap(), [] as [IpAddr; 0]);
    assert_eq!(memberships(&far), []);
}

#[test]
fn an_ethernet_port_and_bad_settings_are_refused_at_once() {
    let rig =
        Rig::on(Fabric::builder().layer(LinkLayer::Ethernet).runtime(Runtime::virtual_time(1)));
    let error = Interface::builder(&rig.port("a")).start().unwrap_err().to_string();
    assert!(error.contains("Ethernet"), "{error}");
    let rig = Rig::new();
    let builder = describe(&rig.port("a"), 1, Mode::Datagram);
    for (builder, words) in [
        (builder.clone().gateway(ip("198.51.100.1")), "none of the port's networks"),
        (builder.clone().address("192.0.2.1/25".parse().unwrap()), "given twice"),
        (builder.pkey(PKey(0x8000)), "no partition"),
    ] {
        assert!(builder.start().unwrap_err().to_string().contains(words), "{words}");
    }
}

#[test]
fn traffic_returns_unaided_after_a_new_subnet_manager_and_a_new_lid() {
    for mode in MODES {
        let fabric = Fabric::builder().runtime(Runtime::virtual_time(1)).build().unwrap();
        let testbed = Testbed::on(fabric.clone()).unwrap();
        let ports = ["a", "b"].map(|node| testbed.port(node).unwrap());
        let (a, b) = (Node::new(&ports[0], 1, mode), Node::new(&ports[1], 2, mode));
        a.reaches(&b, "192.0.2.2", 100);

        drop(testbed);
        let get = Mad::request::<PortInfo>(Class::SMP_LID, Method::GET);
        let Ok(MadOutcome::Reply(reply)) = internal::process_mad(&ports[1], &get, false) else {
            panic!()
        };
        let mut info = reply.attribute::<PortInfo>().with_lid(Lid(77));
        info.set_state(Default::default()).set_physical_state(Default::default());
        internal::process_mad(
            &ports[1],
            &get.with_method(Method::SET).with_attribute(&info),
            false,
        )
        .unwrap();
        let _testbed = Testbed::on(fabric).unwrap();

        a.soon_reaches(&b, "192.0.2.2");
        b.soon_reaches(&a, "192.0.2.255");
        assert_eq!(ports[1].attributes().unwrap().lid, Lid(77));
    }
}

/// Starts two interfaces on one port, floods them through a faulty fabric, and stops them.
/// Returns how many packets were sent.
fn cycle(rig: &Rig, port: &Port, number: u64, random: &mut fastrand::Rng) -> u64 {
    let (runtime, fabric) = (rig.runtime(), rig.testbed.fabric());
    let nodes = [1, 2].map(|number| {
        let (interface, packets) =
            describe(port, number, MODES[random.usize(..2)]).start().unwrap();
        Node { interface, packets, number }
    });
    // The flood begins as they come up, as they join, or as they probe.
    let pause = [300, 0, 150][number as usize % 3];
    runtime.sleep(Duration::from_millis(pause + random.u64(..20)));
    fabric.set_faults(Faults::default().loss(0.02).duplicate(0.02).reorder(0.02)).unwrap();
    let destinations = ["192.0.2.9", "2001:db8::9", "192.0.2.1", "192.0.2.7", "239.0.0.1"];
    for _ in 0..100 {
        let (node, to) = (&nodes[random.usize(..2)], destinations[random.usize(..5)]);
        node.packets.send(&node.packet(to, random.usize(48..3000))).unwrap();
        runtime.sleep(Duration::from_micros(random.u64(..2) * 500));
    }
    let completed = nodes.map(|node| {
        let (start, counters) = (runtime.now(), node.stop());
        assert!(runtime.now() - start < Duration::from_secs(5));
        counters.completed
    });
    fabric.set_faults(Faults::default()).unwrap();
    runtime.sleep(Duration::from_secs(20));
    completed.iter().sum()
}

/// How many more objects the logged commands have made than destroyed.
fn objects_gained(monitor: &ferrib_sim::internal::Monitor) -> isize {
    let log = monitor.take_commands();
    let count = |verbs: [&str; 3]| {
        let names = log.iter().map(|record| Opcode(record.opcode).to_string());
        names.filter(|name| verbs.iter().any(|verb| name.starts_with(verb))).count() as isize
    };
    count(["CREATE", "ALLOC", "ATTACH"]) - count(["DESTROY", "DEALLOC", "DETACH"])
}

/// `FERRIB_CYCLES=1000` asks for a long run, in a process of its own so that descriptors count too.
#[test]
fn cycles_of_start_flood_and_stop_are_bounded_and_leak_nothing() {
    let long_run = std::env::var("FERRIB_CYCLES").ok().map(|count| count.parse().unwrap());
    let descriptors = || long_run.map(|_| std::fs::read_dir("/proc/self/fd").unwrap().count());
    let (rig, profile, mut random) = (Rig::new(), Profile::default(), fastrand::Rng::with_seed(7));
    let (monitor, port) = (profile.monitor(), rig.port_with("a", profile));
    let peer = Node::new(&rig.port("b"), 9, Mode::Connected);
    // The fabric's rings between the two ports, and the port's agents, are made once and stay.
    let first = Node::new(&port, 1, Mode::Connected);
    first.reaches(&peer, "192.0.2.9", 100);
    peer.reaches(&first, "192.0.2.1", 100);
    first.stop();
    let mut completed = cycle(&rig, &port, 0, &mut random);
    let (cycles, open) = (long_run.unwrap_or(2), descriptors());
    monitor.log_commands();
    for number in 0..cycles {
        completed += cycle(&rig, &port, number + 1, &mut random);
        assert_eq!((objects_gained(&monitor), memberships(&port)), (0, vec![]), "cycle {number}");
        while peer.packets.receive(Duration::ZERO).unwrap().is_some() {}
    }
    assert_eq!(descriptors(), open);
    assert!(completed > 10 * cycles, "{completed} packets were sent");
}
