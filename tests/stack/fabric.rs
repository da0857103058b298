//! The software fabric under whole adapters: who runs the model, cables, and replay.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use ferrib::DeviceName;
use ferrib::internal::DeviceNameExt;
use ferrib::sim::{Fabric, Faults, LinkLayer, Profile, Testbed};
use ferrib::verbs::internal::{self, MadOutcome};
use ferrib::verbs::runtime::Runtime;
use ferrib::verbs::{Access, Device, ErrorKind, QpKind, SendRequest};
use ferrib::wire::mad::smp::{Capabilities, PhysicalState, PortInfo, PortState};
use ferrib::wire::mad::{Class, Mad, Method};
use ferrib::wire::packet::{self, Packet};
use ferrib_hca::bus::Bus;
use ferrib_sim::internal::{FabricExt, ProfileExt};

use crate::rig::{End, PATIENCE, Rig, noise};

/// Polls for long enough that the adapter's own task stands down.
fn poll_a_while(end: &mut End) {
    assert!((0..200).all(|_| end.cq.poll().is_none()));
}

fn send_and_receive(a: &mut End, b: &mut End, message: &[u8]) {
    b.qp.post_receive(b.pd.buffer(message.len()).unwrap(), 0).unwrap();
    a.run(SendRequest::send(a.buffer(message))).status().unwrap();
    assert_eq!(b.done().bytes(), message);
}

#[test]
fn an_adapter_takes_over_each_time_its_application_stops_polling() {
    let rig = Rig::threaded();
    let (mut a, mut b) = rig.pair();
    let region = b.pd.shared_region(8, Access::REMOTE_READ).unwrap();
    for round in 0..50_u64 {
        region.store(0, round).unwrap();
        poll_a_while(&mut b);
        let read = a.run(SendRequest::read(a.pd.buffer(8).unwrap(), region.remote()));
        assert_eq!(read.into_result().unwrap().into_buffer().unwrap()[..], round.to_ne_bytes());
    }
}

#[test]
fn a_caller_that_polls_and_then_sleeps_is_always_woken() {
    let rig = Rig::threaded();
    let (mut a, mut b) = rig.pair();
    for round in 0..200_u8 {
        b.qp.post_receive(b.pd.buffer(1).unwrap(), 0).unwrap();
        poll_a_while(&mut b);
        b.cq.arm();
        a.qp.post_send(SendRequest::send(a.buffer(&[round]))).unwrap();
        assert!(rig.runtime().wait(&[b.cq.as_fd()], rig.runtime().deadline(PATIENCE)));
        assert_eq!(b.done().bytes(), [round]);
        drop(a.done());
    }
}

#[test]
fn a_message_larger_than_a_ring_reaches_an_application_that_is_away() {
    Rig::every_way(|rig| {
        let (mut a, mut b) = rig.pair();
        send_and_receive(&mut a, &mut b, &noise(2 << 20, 1));
    });
}

#[test]
fn a_connection_outlives_a_cable_pull() {
    let rig = Rig::new();
    let (mut a, mut b) = rig.pair();
    let lid = b.port.attributes().unwrap().lid;
    rig.testbed.fabric().set_cable("b", false).unwrap();
    b.qp.post_receive(b.pd.buffer(4).unwrap(), 0).unwrap();
    a.qp.post_send(SendRequest::send(a.buffer(b"late"))).unwrap();
    assert!(a.cq.wait(Duration::from_secs(1)).is_err());
    assert!(b.port.wait_active(Duration::ZERO).is_err());

    rig.testbed.fabric().set_cable("b", true).unwrap();
    assert_eq!(b.port.wait_active(PATIENCE).unwrap().lid, lid);
    assert_eq!(b.done().bytes(), b"late");
    drop(a.done());
}

#[test]
fn a_seed_replays_every_packet_of_a_faulty_fabric() {
    let run = |seed| {
        let fabric = Fabric::builder().runtime(Runtime::virtual_time(seed)).record(true);
        let rig =
            Rig::on(fabric.faults(Faults::default().loss(0.03).reorder(0.03).duplicate(0.03)));
        let (mut a, mut b) = rig.pair();
        send_and_receive(&mut a, &mut b, &noise(200_000, 2));
        rig.testbed.fabric().take_packets()
    };
    let packets = run(1);
    assert!(packets == run(1) && packets != run(2));
    for captured in &packets {
        let body = packet::verify(LinkLayer::InfiniBand, captured.bytes()).unwrap();
        assert_eq!(Packet::parse(LinkLayer::InfiniBand, body).unwrap().to_vec(), body);
    }
}

#[test]
fn private_fabrics_with_the_same_node_names_do_not_meet() {
    let [first, second] = [(); 2].map(|()| Testbed::new().unwrap());
    let (pulled, other) = (first.port("a").unwrap(), second.port("a").unwrap());
    assert_eq!(pulled.gid(0).unwrap(), other.gid(0).unwrap());
    first.fabric().set_cable("a", false).unwrap();
    other.wait_active(Duration::ZERO).unwrap();
    assert!(first.port("a").unwrap_err().to_string().contains("already attached"));
}

#[test]
fn a_connection_outlives_a_restart_of_its_fabric() {
    for layer in [LinkLayer::InfiniBand, LinkLayer::Ethernet] {
        let name = format!("restart-{}-{layer}", std::process::id());
        let builder = Fabric::builder().name(name).layer(layer).runtime(Runtime::virtual_time(1));
        let rig = Rig::on(builder.clone());
        let [mut a, mut b] = [1, 2].map(|number| {
            let ip = format!(",ip=192.0.2.{number}/24");
            let options = if layer == LinkLayer::Ethernet { &*ip } else { "" };
            End::new(rig.port(&format!("n{number}{options}")), |pd| pd.queue_pair(QpKind::Reliable))
        });
        ferrib::sim::connect(&a.qp, &b.qp).unwrap();
        send_and_receive(&mut a, &mut b, b"before");

        drop(rig);
        b.qp.post_receive(b.pd.buffer(4).unwrap(), 0).unwrap();
        a.qp.post_send(SendRequest::send(a.buffer(b"late"))).unwrap();
        assert!(a.cq.wait(Duration::from_secs(1)).is_err());
        assert!(b.port.wait_active(Duration::ZERO).is_err());

        let _rig = Rig::on(builder);
        assert_eq!(b.done().bytes(), b"late");
        a.done().status().unwrap();
    }
}

#[test]
fn the_subnet_manager_takes_no_nodes_port() {
    let rig = Rig::on(Fabric::builder().runtime(Runtime::virtual_time(1)).ports(2));
    let _ports = ["a", "b"].map(|node| rig.port(node));
    assert!(rig.testbed.port("c").unwrap_err().to_string().contains("all 2 ports are in use"));
}

#[test]
fn a_ports_traps_do_not_give_away_its_m_key() {
    let rig = Rig::on(Fabric::builder().runtime(Runtime::virtual_time(1)).record(true));
    let port = rig.port("a");
    let ask = |mad: Mad| match internal::process_mad(&port, &mad, true).unwrap() {
        MadOutcome::Reply(answer) => answer.attribute::<PortInfo>(),
        other => panic!("{other:?}"),
    };
    let get = Mad::request::<PortInfo>(Class::SMP_LID, Method::GET);
    let mut wanted = ask(get).with_m_key(42).with_m_key_protection(2);
    wanted.set_state(PortState::NO_CHANGE).set_physical_state(PhysicalState::NO_CHANGE);
    assert_eq!(ask(get.with_method(Method::SET).with_attribute(&wanted)).m_key(), 42);

    rig.testbed.fabric().take_packets();
    internal::set_capabilities(&port, Capabilities::VENDOR_CLASS, Capabilities::empty()).unwrap();
    rig.runtime().sleep(Duration::from_millis(100));
    let packets = rig.testbed.fabric().take_packets();
    let packets =
        packets.iter().map(|it| Packet::parse(LinkLayer::InfiniBand, it.bytes()).unwrap());
    let mut mads = packets.map(|packet| Mad::parse(packet.payload).unwrap());
    assert_eq!(mads.find(|mad| mad.method() == Method::TRAP).unwrap().m_key(), 0);
}

#[test]
#[should_panic(expected = "the model objects:\na: unproven: the profile's capability nonsense")]
fn a_verdict_fails_the_test_even_after_its_adapter_has_gone() {
    let rig = Rig::new();
    drop(rig.port_with("a", Profile::default().capability("nonsense", 1)));
    rig.port("b");
}

/// Writes a register that no driver writes. A card might ignore that, and so does the model.
fn earn_a_verdict(bus: &dyn Bus) {
    bus.write32(0x100, [0; 4]);
}

fn assert_fails_at_a_verdict(device: &Device, bus: &dyn Bus) {
    device.create_pd().unwrap();
    earn_a_verdict(bus);
    assert_eq!(device.create_pd().unwrap_err().kind(), ErrorKind::DeviceFailed);
}

#[test]
#[should_panic(expected = "the model objects:\na: refused: BAR write at 0x100 with decoding off")]
fn a_testbed_reports_the_verdicts_of_an_adapter_that_it_did_not_open() {
    let rig = Rig::new();
    earn_a_verdict(&rig.testbed.fabric().adapter("a", Profile::default()).unwrap());
}

#[test]
fn a_verdict_fails_a_device_that_has_outlived_its_testbed() {
    let rig = Rig::new();
    let bus = Arc::new(rig.testbed.fabric().adapter("a", Profile::default()).unwrap());
    let device = internal::open(bus.clone(), rig.runtime().clone()).unwrap();
    drop(rig);
    assert_fails_at_a_verdict(&device, &*bus);
}

#[test]
fn a_verdict_fails_a_device_that_was_opened_by_name() {
    let fabric = format!("verdict-{}", std::process::id());
    let rig = Rig::on(Fabric::builder().name(&fabric).runtime(Runtime::virtual_time(1)));
    let name: DeviceName = format!("sim:{fabric}/a").parse().unwrap();
    let bus = name.bus(rig.runtime()).unwrap();
    let device = internal::open(bus.clone(), rig.runtime().clone()).unwrap();
    assert_fails_at_a_verdict(&device, &*bus);
}
