//! Floods of an IPoIB interface, and of the neighbours of a RoCE port.

use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

use etherparse::{ArpHardwareId, ArpOperation, ArpPacket, EtherType, PacketBuilder};
use ferrib::ipoib::{Interface, LinkAddress, Mode, Packets, Status};
use ferrib::sim::{Fabric, LinkLayer};
use ferrib::verbs::Port;
use ferrib::verbs::runtime::Runtime;
use ferrib::wire::internal::cm::{Message, padded};
use ferrib::wire::packet::Packet;
use ferrib::wire::{Gid, Guid, QKey, Qpn, ServiceId};
use ferrib_sim::internal::{Destination, FabricExt};

use crate::cm::{mad, request};
use crate::datagrams::{Flooder, at};
use crate::gauge::Gauge;
use crate::rig::{PATIENCE, Rig};

const WAVE: usize = 256;
/// That of the embedded subnet manager's broadcast groups.
const QKEY: QKey = QKey(0x0b1b);

/// An interface with the address 10.0.0.N.
pub struct Node {
    interface: Interface,
    pub packets: Packets,
    pub port: Port,
    number: u8,
}

impl Node {
    pub fn new(rig: &Rig, number: u8, mode: Mode) -> Self {
        let port = rig.port(&format!("node{number}"));
        let builder =
            Interface::builder(&port).address(format!("10.0.0.{number}/8").parse().unwrap());
        let (interface, packets) = builder.mode(mode).start().unwrap();
        interface.wait_up(PATIENCE).unwrap();
        Self { interface, packets, port, number }
    }

    pub fn address(&self) -> LinkAddress {
        let Status::Up { address, .. } = self.interface.status() else { panic!("it is down") };
        address
    }

    pub fn flooder(&self, rig: &Rig) -> Flooder {
        Flooder::new(rig.port("flooder"), &at(&self.port), self.address().qpn(), QKEY)
    }

    /// The first packet arrives, with no second try.
    #[track_caller]
    pub fn reaches(&self, peer: &Self, len: usize) {
        let packet = udp(self.number, peer.number, len);
        self.packets.send(&packet).unwrap();
        let arrived = peer.packets.receive(Duration::from_secs(1)).unwrap();
        assert!(arrived == Some(packet), "{}", self.interface.counters());
    }
}

pub fn udp(from: u8, to: u8, len: usize) -> Vec<u8> {
    let (builder, mut packet) = (PacketBuilder::ipv4([10, 0, 0, from], [10, 0, 0, to], 64), vec![]);
    builder.udp(1, 2).write(&mut packet, &vec![0; len]).unwrap();
    packet
}

/// Host number `id` asks who has 10.0.0.1.
pub fn who_has(kind: ArpHardwareId, link: &[u8], id: u32) -> Vec<u8> {
    let (from, to) = (Ipv4Addr::from_bits(0x0a01_0000 + id).octets(), [10, 0, 0, 1]);
    let arp = ArpPacket::new(kind, EtherType::IPV4, ArpOperation::REQUEST, link, &from, link, &to);
    arp.unwrap().to_bytes().to_vec()
}

#[test]
fn arp_from_ports_that_are_not_there_keeps_no_real_neighbour_out() {
    let (gauge, rig) = (Gauge::take(), Rig::new());
    let node = Node::new(&rig, 1, Mode::Datagram);
    let (mut flooder, mut ids) = (node.flooder(&rig), 1..);
    let question = |id: u32| {
        let link = [&[0, 0, 0, 9][..], &Gid::link_local(Guid(id.into())).0].concat();
        [vec![8, 6, 0, 0], who_has(ArpHardwareId::INFINIBAND, &link, id)].concat()
    };
    let mut send = |count| flooder.send(ids.by_ref().take(count).map(question));
    send(4096);
    gauge.assert_flat(|| _ = send(WAVE));
    assert_eq!(node.interface.counters().receive_errors, 0);
    let newcomer = Node::new(&rig, 2, Mode::Datagram);
    node.reaches(&newcomer, 100);
    newcomer.reaches(&node, 100);
}

#[test]
fn packets_that_the_program_does_not_read_are_counted_and_dropped() {
    let (gauge, rig) = (Gauge::take(), Rig::new());
    let node = Node::new(&rig, 1, Mode::Datagram);
    let (mut flooder, frame) = (node.flooder(&rig), [vec![8, 0, 0, 0], udp(9, 1, 400)].concat());
    flooder.send(std::iter::repeat_n(&frame, 1024));
    gauge.assert_flat(|| _ = flooder.send(std::iter::repeat_n(&frame, WAVE)));
    let counters = node.interface.counters();
    assert_eq!((counters.received, counters.receive_errors), (1024, 6 * WAVE as u64));
    assert_eq!(std::iter::from_fn(|| node.packets.receive(Duration::ZERO).unwrap()).count(), 1024);
    Node::new(&rig, 2, Mode::Datagram).reaches(&node, 100);
}

#[test]
fn connections_that_are_never_confirmed_displace_only_each_other() {
    let (gauge, rig) = (Gauge::take(), Rig::new());
    let [node, peer] = [1, 2].map(|number| Node::new(&rig, number, Mode::Connected));
    peer.reaches(&node, 60_000);
    let (mut flooder, mut ids) = (Flooder::of_mads(rig.port("flooder"), &at(&node.port)), 1..);
    let service = ServiceId(0x10 << 56 | u64::from(node.address().qpn().get()));
    let data = padded([9, 65_524].map(u32::to_be_bytes).as_flattened()).unwrap();
    let ask = |id| mad(request(id).with_service_id(service).with_private_data(data));
    let mut send = |count| {
        let answers = flooder.send_mads(ids.by_ref().take(count).map(ask));
        let accepted =
            answers.iter().filter(|it| matches!(Message::parse(it), Ok(Message::Reply(_))));
        assert_eq!(accepted.count(), count);
    };
    send(128 + 4096);
    gauge.assert_flat(|| send(64));
    // With no CM, only the connection that it had can carry this.
    rig.testbed.fabric().drop_packets(|bytes| {
        Packet::parse(LinkLayer::InfiniBand, bytes).is_ok_and(|it| it.bth.dest_qp() == Qpn::GSI)
    });
    peer.reaches(&node, 60_000);
    rig.testbed.fabric().drop_packets(|_| false);
    Node::new(&rig, 3, Mode::Connected).reaches(&node, 60_000);
}

#[test]
fn arp_on_ethernet_keeps_no_real_neighbour_out() {
    let fabric = Fabric::builder().layer(LinkLayer::Ethernet).runtime(Runtime::virtual_time(1));
    let (gauge, rig) = (Gauge::take(), Rig::on(fabric));
    let (port, mut link) = (rig.port("a,ip=10.0.0.1/8"), rig.testbed.fabric().link("b").unwrap());
    link.set_enabled(true);
    rig.runtime().sleep(Duration::from_secs(1));
    link.wake();
    assert!(link.is_up());
    let (mac, mut ids) = (link.mac(), 1..);
    let mut send = |count| {
        let mut answers = 0;
        for id in ids.by_ref().take(count) {
            let arp = who_has(ArpHardwareId::ETHERNET, &mac, id);
            let frame = [&[0xff; 6][..], &mac, &[8, 6], &arp, &[0; 18]].concat();
            while !link.send(Destination::Mac([0xff; 6]), &frame) {
                rig.runtime().sleep(Duration::from_micros(100));
                link.wake();
            }
            link.flush();
            rig.runtime().sleep(Duration::from_micros(100));
            link.wake();
            answers += std::iter::from_fn(|| link.peek().map(|it| it.release())).count();
        }
        answers
    };
    assert!(send(4096) > 4000);
    gauge.assert_flat(|| assert_eq!(send(WAVE), WAVE));
    let _newcomer = rig.port("c,ip=10.0.0.3/8");
    port.resolve(IpAddr::from([10, 0, 0, 3]), Duration::from_millis(100)).unwrap();
}
