//! The switch under a subnet manager's SMPs.

use ferrib_wire::internal::{
    DirectedRoute, LinearForwardingTable, MulticastForwardingTable, SwitchInfo,
};
use ferrib_wire::mad::perf::PortCounters;
use ferrib_wire::mad::smp::{NodeInfo, NodeType, PhysicalState, PortInfo, PortState};
use ferrib_wire::mad::{Attribute, Class, Mad, Method, Notice, Status, Trap};
use ferrib_wire::packet::{Bth, Deth, Lrh, Packet, Route};
use ferrib_wire::{Lid, QKey, Qpn};
use proptest::prelude::*;

use super::*;
use crate::fabric::LinkLayer;

pub(super) const SWITCH_LID: Lid = Lid(9);

pub(super) fn datagram(vl: u8, dlid: Lid, payload: &[u8]) -> Vec<u8> {
    let lrh = Lrh::default().with_vl(vl).with_slid(Lid(1)).with_dlid(dlid);
    let route = Route::InfiniBand { lrh, grh: None };
    Packet::datagram(route, Bth::default(), Deth::default(), payload).to_vec()
}

fn mad_in(packet: &[u8]) -> Mad {
    Mad::parse(Packet::parse(LinkLayer::InfiniBand, packet).unwrap().payload).unwrap()
}

fn send_directed(link: &mut Link, mut smp: Mad) {
    smp.route_outgoing(false);
    send(link, Destination::Switch, &datagram(15, Lid::PERMISSIVE, &smp.emit()));
}

pub(super) fn request<A: Attribute>(method: Method, modifier: u32, attribute: &A) -> Mad {
    let smp = Mad::request::<A>(Class::SMP_DIRECTED, method).with_attribute(attribute);
    *smp.with_modifier(modifier).set_route(&[1])
}

fn ask<A: Attribute>(link: &mut Link, method: Method, modifier: u32, attribute: &A) -> Mad {
    send_directed(link, request(method, modifier, attribute));
    mad_in(&receive(link))
}

fn set<A: Attribute>(link: &mut Link, modifier: u32, attribute: A) -> A {
    let response = ask(link, Method::SET, modifier, &attribute);
    assert_eq!(response.status(), Status::OK);
    response.attribute()
}

/// Three nodes, each with its port's number as its LID. The first is the manager.
pub(super) fn managed(fabric: &Fabric) -> [Link; 3] {
    let mut nodes = ["a", "b", "c"].map(|node| plug(fabric, node));
    let manager = &mut nodes[0];
    let mut ports = [LinearForwardingTable::NO_PORT; 64];
    ports[1..4].copy_from_slice(&[1, 2, 3]);
    set(manager, 0, LinearForwardingTable::new().with_ports(ports));
    set(manager, 0, SwitchInfo::new().with_linear_top(SWITCH_LID).with_port_state_change(true));
    set(manager, 0, PortInfo::new().with_lid(SWITCH_LID).with_sm_lid(Lid(1)));
    for port in 1..4 {
        set(manager, port, PortInfo::new().with_state(PortState::ARMED));
        set(manager, port, PortInfo::new().with_state(PortState::ACTIVE));
    }
    nodes
}

pub(super) fn send_data(link: &mut Link, dlid: Lid) {
    send(link, Destination::Lid(dlid), &datagram(0, dlid, b"data"));
}

pub(super) fn counters_request(method: Method, port: u8) -> Vec<u8> {
    let asked = PortCounters::new().with_port(port).with_select(u16::MAX);
    let mad = Mad::with_header(Class::PERF, method, 0).with_attribute(&asked).emit();
    let route = Route::InfiniBand { lrh: Lrh::default().with_dlid(SWITCH_LID), grh: None };
    let (bth, deth) = (Bth::default().with_dest_qp(Qpn::GSI), Deth::default().with_qkey(QKey::GSI));
    Packet::datagram(route, bth, deth, &mad).to_vec()
}

fn counts(nodes: &mut [Link; 3]) -> [usize; 3] {
    nodes.each_mut().map(|node| receive_all(node).len())
}

#[test]
fn a_directed_route_finds_the_switch_and_what_lies_behind_it() {
    let fabric = virtual_fabric().build().unwrap();
    let [mut a, mut b] = ["a", "b"].map(|node| plug(&fabric, node));
    let info: NodeInfo = ask(&mut b, Method::GET, 0, &NodeInfo::new()).attribute();
    assert_eq!((info.node_type(), info.port_count(), info.local_port()), (NodeType::SWITCH, 36, 2));

    send_directed(&mut a, *request(Method::GET, 0, &NodeInfo::new()).set_route(&[1, 2]));
    let mut smp = mad_in(&receive(&mut b));
    smp.route_incoming(1, false);
    send_directed(&mut b, smp.response(Status::OK));
    let response = mad_in(&receive(&mut a));
    assert_eq!((response.hop_pointer(), &response.return_path()[1..3]), (1, &[1, 1][..]));
}

#[test]
fn data_follows_the_tables_and_only_between_active_ports() {
    for fabric in [virtual_fabric(), virtual_fabric().record(true)] {
        let fabric = fabric.build().unwrap();
        let mut nodes = managed(&fabric);
        [2, 3, 3, 4].into_iter().for_each(|lid| send_data(&mut nodes[0], Lid(lid)));
        assert_eq!(counts(&mut nodes), [0, 1, 2]);

        set(&mut nodes[0], 0, PortInfo::new().with_lid(SWITCH_LID));
        let port = set(&mut nodes[0], 2, PortInfo::new().with_state(PortState::DOWN));
        assert_eq!(port.physical_state(), PhysicalState::LINK_UP);
        send_data(&mut nodes[0], Lid(2));
        send_data(&mut nodes[1], Lid(3));
        assert_eq!(counts(&mut nodes), [0, 0, 0]);
        assert_eq!(nodes[1].counters().link_downed, 1);
    }
}

#[test]
fn a_group_reaches_its_members_but_not_its_sender() {
    let fabric = virtual_fabric().build().unwrap();
    let mut nodes = managed(&fabric);
    let mut masks = [0; 32];
    masks[1] = 0b1010;
    let block = MulticastForwardingTable::modifier(1, 0);
    set(&mut nodes[0], block, MulticastForwardingTable::new().with_masks(masks));
    send_data(&mut nodes[0], Lid(0xc021));
    send_data(&mut nodes[1], Lid(0xc021));
    send_data(&mut nodes[1], Lid(0xc020));
    assert_eq!(counts(&mut nodes), [1, 0, 2]);
}

#[test]
fn the_switch_counts_even_the_packets_that_bypass_it() {
    let fabric = virtual_fabric().build().unwrap();
    let mut nodes = managed(&fabric);
    (0..3).for_each(|_| send_data(&mut nodes[1], Lid(3)));
    assert_eq!(counts(&mut nodes), [0, 0, 3]);

    let mut count = |method, port| {
        send(&mut nodes[0], Destination::Lid(SWITCH_LID), &counters_request(method, port));
        let counters: PortCounters = mad_in(&receive(&mut nodes[0])).attribute();
        (counters.receive_packets(), counters.transmit_packets(), counters.transmit_data())
    };
    assert_eq!([count(Method::GET, 2), count(Method::GET, 3)], [(3, 0, 0), (0, 3, 3 * 9)]);
    assert_eq!([count(Method::SET, 3), count(Method::GET, 3)], [(0, 0, 0); 2]);
}

#[test]
fn a_link_change_is_trapped_until_the_manager_represses_it() {
    let fabric = virtual_fabric().build().unwrap();
    let [mut manager, _b, c] = managed(&fabric);
    drop(c);
    let trap = mad_in(&receive(&mut manager));
    let notice: Notice = trap.attribute();
    assert_eq!((notice.trap(), notice.switch_lid()), (Trap::LINK_STATE_CHANGED, SWITCH_LID));
    assert_eq!(mad_in(&receive(&mut manager)), trap);

    let repress = datagram(15, SWITCH_LID, &trap.response(Status::OK).emit());
    send(&mut manager, Destination::Lid(SWITCH_LID), &repress);
    assert_eq!(wait_for(&mut manager, Duration::from_secs(10), take), None);
    let info: SwitchInfo = ask(&mut manager, Method::GET, 0, &SwitchInfo::new()).attribute();
    assert!(info.port_state_change());
}

#[test]
fn a_manager_can_disable_a_port_and_enable_it_again() {
    let fabric = virtual_fabric().build().unwrap();
    let [mut a, mut b] = ["a", "b"].map(|node| plug(&fabric, node));
    for (physical, up) in [(PhysicalState::DISABLED, false), (PhysicalState::POLLING, true)] {
        set(&mut a, 2, PortInfo::new().with_physical_state(physical));
        assert_eq!(until(&mut b, Link::take_change), up);
    }
}

#[test]
fn wrong_requests_get_their_status_and_a_wrong_key_gets_silence() {
    let fabric = virtual_fabric().build().unwrap();
    let mut a = plug(&fabric, "a");
    let skip_armed = PortInfo::new().with_state(PortState::ACTIVE);
    assert_eq!(ask(&mut a, Method::SET, 1, &skip_armed).status(), Status::INVALID_FIELD);
    assert_eq!(ask(&mut a, Method::GET, 37, &PortInfo::new()).status(), Status::INVALID_FIELD);
    assert_eq!(ask(&mut a, Method::SET, 0, &NodeInfo::new()).status(), Status::UNSUPPORTED);

    set(&mut a, 0, PortInfo::new().with_m_key(7));
    send_directed(&mut a, request(Method::SET, 0, &PortInfo::new()));
    assert!(receive_all(&mut a).is_empty());
    let port: PortInfo = ask(&mut a, Method::GET, 0, &PortInfo::new()).attribute();
    assert_eq!(port.m_key_violations(), 1);
}

#[test]
fn the_answer_to_a_set_shows_the_new_key_and_a_stranger_neither_reads_it_nor_represses() {
    let fabric = virtual_fabric().build().unwrap();
    let [mut a, _b, c] = managed(&fabric);
    let own = PortInfo::new().with_lid(SWITCH_LID).with_sm_lid(Lid(1));
    assert_eq!(set(&mut a, 0, own.with_m_key(7).with_m_key_protection(1)).m_key(), 7);
    assert_eq!(ask(&mut a, Method::GET, 0, &own).attribute::<PortInfo>().m_key(), 0);

    drop(c);
    let trap = mad_in(&receive(&mut a));
    for (key, repeats) in [(0, true), (7, false)] {
        let repress = trap.response(Status::OK).with_m_key(key).emit();
        send(&mut a, Destination::Lid(SWITCH_LID), &datagram(15, SWITCH_LID, &repress));
        assert_eq!(wait_for(&mut a, Duration::from_secs(10), take).is_some(), repeats);
    }
}

prop_compose! {
    /// A directed Set of one of the switch's attributes, with one byte changed, perhaps cut short.
    fn damaged_smp()(
        attribute in 0x10..0x1c_u16,
        (modifier, shift) in (any::<u32>(), 0..32),
        data in any::<[u8; 64]>(),
        (position, byte) in (0..100_usize, any::<u8>()),
        len in 0..3000_usize,
    ) -> Vec<u8> {
        let mut smp = request(Method::SET, modifier >> shift, &NodeInfo::new());
        smp.set_attribute_id(attribute);
        smp.data_mut()[..64].copy_from_slice(&data);
        smp.route_outgoing(false);
        let mut packet = datagram(15, Lid::PERMISSIVE, &smp.emit());
        packet[position] = byte;
        packet.truncate(len);
        packet
    }
}

proptest! {
    #![proptest_config(crate::seeded(10))]

    #[test]
    fn the_switch_outlives_random_smps(packets in prop::collection::vec(damaged_smp(), 0..600)) {
        let fabric = virtual_fabric().build().unwrap();
        let [mut a, ..] = managed(&fabric);
        for packet in packets {
            send(&mut a, Destination::Switch, &packet);
            fabric.runtime().relax();
            while take(&mut a).is_some() {}
        }
        prop_assert!(fabric.link("late").is_ok());
    }
}
