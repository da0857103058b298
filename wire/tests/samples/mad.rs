//! MADs from real adapters. The expected values are those that Wireshark shows.

use ferrib_wire::internal::{ComponentMask, DirectedRoute, Hop, SmInfo};
use ferrib_wire::mad::sa::{PathRecord, Query, Selector};
use ferrib_wire::mad::smp::SmState;
use ferrib_wire::mad::{Class, Mad, Method, Rate, Record, Status, Timeout};
use ferrib_wire::packet::Packet;
use ferrib_wire::{Gid, Guid, Lid, Mtu, PKey};

/// The MAD in a frame of the InfiniBand capture, numbered as Wireshark does.
fn frame(number: usize) -> Mad {
    let (layer, frames) = crate::capture("wireshark-sample-infiniband");
    Mad::parse(Packet::parse(layer, &frames[number - 1]).unwrap().payload).unwrap()
}

#[test]
fn every_captured_mad_is_emitted_as_it_came() {
    let mut count = 0;
    for name in ["wireshark-sample-infiniband", "rocev2-cm-send", "rocev2-cm-write"] {
        let (layer, frames) = crate::capture(name);
        let packets = frames.iter().map(|frame| Packet::parse(layer, frame).unwrap());
        for packet in packets.filter(|packet| packet.bth.dest_qp().get() <= 1) {
            let mad = Mad::parse(packet.payload).unwrap();
            assert_eq!((mad.base_version(), mad.class_version()), (1, mad.class().version()));
            assert_eq!(mad.emit(), packet.payload);
            count += 1;
        }
    }
    assert!(count > 20, "only {count} MADs");
}

#[test]
fn path_query_and_answer_are_rebuilt_from_their_fields() {
    let query = Query::new()
        .with(PathRecord::DGID, Gid::link_local(Guid(0x0002_c903_0000_1895)))
        .with(PathRecord::SGID, Gid::link_local(Guid(0x0002_c902_0024_f636)))
        .with(PathRecord::TRAFFIC_CLASS, 0)
        .with(PathRecord::PATH_COUNT, 1)
        .with(PathRecord::PKEY, PKey::DEFAULT);
    let request = query.to_mad(Method::GET).with_transaction_id(frame(32).transaction_id());
    assert_eq!(request.bytes(), frame(32).bytes());

    let mut path = query.record().with_dlid(Lid(2)).with_slid(Lid(4));
    path.set_path_count(0).set_reversible(true);
    path.set_mtu_selector(Selector::EXACTLY).set_mtu(Some(Mtu::Bytes2048));
    path.set_rate_selector(Selector::EXACTLY).set_rate(Rate::at_most(10_000));
    path.set_packet_life_selector(Selector::EXACTLY).set_packet_life(Timeout::new(0x12));
    let response = request.response(Status::OK).with_attribute_offset(8).with_attribute(&path);
    assert_eq!(response.bytes(), frame(33).bytes());
}

#[test]
fn directed_smp_is_rebuilt_and_its_answer_comes_home() {
    let seen = frame(1);
    let mut request = Mad::request::<SmInfo>(Class::SMP_DIRECTED, Method::GET);
    request.set_transaction_id(seen.transaction_id()).set_route(&seen.initial_path()[1..=2]);
    assert_eq!(request.route_outgoing(false), Hop::Port(seen.initial_path()[1]));
    assert_eq!(request.bytes(), seen.bytes());

    let mut answer = frame(2);
    assert_eq!((answer.route_incoming(1, false), answer.status()), (Hop::Local, Status::OK));
    let info: SmInfo = answer.attribute();
    assert_eq!(info.guid(), Guid(0x0002_c902_0020_b4dd));
    assert_eq!((info.activity(), info.state()), (0x923a, SmState::MASTER));
}
