use std::time::Duration;

use ferrib_hca::mlx5::layout::{self, *};
use ferrib_wire::internal::{DirectedRoute, PKeyTable};
use ferrib_wire::mad::perf::PortCounters;
use ferrib_wire::mad::smp::{self, NodeInfo, PhysicalState, PortInfo, PortState};
use ferrib_wire::mad::{Attribute, Class, Mad, Method, Status};
use ferrib_wire::packet::{Bth, Deth, LinkLayer, Lrh, Packet, Route};
use ferrib_wire::{Gid, Guid, Lid, PKey};

use super::fixture::{EventQueue, Fixture, MOMENT, input};
use crate::Profile;
use crate::fabric::Destination;
use crate::profile::ProfileExt;

fn exchange(fixture: &mut Fixture, mad: Mad, op_mod: u16) -> Result<Mad, layout::Status> {
    let request = *MadIfcIn::new().set_port(1).set_op_mod(op_mod).set_mad(&mad.emit());
    fixture.attempt(command::MAD_IFC, &request).map(|reply| Mad::from(*reply.response_mad_packet()))
}

fn get<A: Attribute>(fixture: &mut Fixture, class: Class) -> A {
    let response = exchange(fixture, Mad::request::<A>(class, Method::GET), 3).unwrap();
    assert_eq!(response.status(), Status::OK);
    response.attribute()
}

fn set<A: Attribute>(fixture: &mut Fixture, class: Class, attribute: &A) -> Status {
    let request = Mad::request::<A>(class, Method::SET).with_attribute(attribute);
    exchange(fixture, request, 3).unwrap().status()
}

fn port(fixture: &mut Fixture) -> PortInfo {
    get(fixture, Class::SMP_LID)
}

fn edit_port(fixture: &mut Fixture, edit: impl FnOnce(PortInfo) -> PortInfo) -> Status {
    let info = port(fixture).with_state(PortState::NO_CHANGE);
    set(fixture, Class::SMP_LID, &edit(info.with_physical_state(PhysicalState::NO_CHANGE)))
}

fn changes(fixture: &mut Fixture, queue: &mut EventQueue) -> Vec<u8> {
    let events = fixture.events(queue);
    assert!(events.iter().all(|event| event.event_data()[8] == 0x10), "each names port 1");
    events.iter().map(Eqe::event_sub_type).collect()
}

#[test]
fn a_port_becomes_active_only_through_a_subnet_manager() {
    let mut fixture = Fixture::running(Profile::default());
    let mut queue = fixture.subscribe(event_type::PORT_CHANGE);
    fixture.pass(Duration::from_secs(60));
    assert_eq!(port(&mut fixture).state(), PortState::INIT);
    let activate = |info: PortInfo| info.with_state(PortState::ACTIVE);
    assert_eq!(edit_port(&mut fixture, activate), Status::INVALID_FIELD);
    edit_port(&mut fixture, |info| info.with_lid(Lid(7)).with_state(PortState::ARMED));
    assert_eq!(edit_port(&mut fixture, activate), Status::OK);
    edit_port(&mut fixture, |info| info.with_client_reregister(true));
    set(&mut fixture, Class::SMP_LID, &PKeyTable::new().with_pkeys([PKey(0x8001); 32]));
    assert_eq!(changes(&mut fixture, &mut queue), [6, 4, 9, 7]);

    fixture.fabric.set_cable("bench", false).unwrap();
    assert_eq!(changes(&mut fixture, &mut queue), [1]);
    fixture.fabric.set_cable("bench", true).unwrap();
    assert_eq!(changes(&mut fixture, &mut queue), [5]);
    assert_eq!(port(&mut fixture).lid(), Lid(7));
}

#[test]
fn a_slow_link_trains_first() {
    let mut fixture = Fixture::running(Profile::default().slow_link(Duration::from_secs(8)));
    assert_eq!(port(&mut fixture).state(), PortState::DOWN);
    fixture.pass(Duration::from_secs(8));
    assert_eq!(port(&mut fixture).state(), PortState::INIT);
}

#[test]
fn a_disabled_port_comes_up_through_paos() {
    let mut fixture = Fixture::running(Profile::default().port_disabled(true));
    let mut paos = *PaosReg::new().set_local_port(1).set_admin_status(1);
    fixture.access(access_register::WRITE, &paos).unwrap();
    assert_eq!(port(&mut fixture).physical_state(), PhysicalState::DISABLED, "ase was not set");
    fixture.access(access_register::WRITE, paos.set_ase(true)).unwrap();
    assert_eq!(port(&mut fixture).physical_state(), PhysicalState::LINK_UP);
}

#[test]
fn the_m_key_protects_the_port_until_its_lease_ends() {
    let mut fixture = Fixture::running(Profile::default());
    edit_port(&mut fixture, |info| {
        info.with_m_key(42).with_m_key_protection(2).with_m_key_lease(5)
    });
    let request = Mad::request::<PortInfo>(Class::SMP_LID, Method::GET);
    assert!(exchange(&mut fixture, request.with_m_key(42), 0).is_ok());
    assert_eq!(exchange(&mut fixture, request, 0), Err(layout::Status::BAD_PACKET));
    assert_eq!(port(&mut fixture).m_key_violations(), 1);
    fixture.pass(Duration::from_secs(5));
    assert_eq!(exchange(&mut fixture, request, 0).unwrap().attribute::<PortInfo>().m_key(), 42);
}

#[test]
fn the_driver_changes_only_the_capabilities_of_its_own_agents() {
    let mut fixture = Fixture::running(Profile::default());
    let before = port(&mut fixture).capabilities();
    let mut register = *PcapReg::new().set_local_port(1);
    register.port_capability_mask_mut()[3] = 0x02;
    fixture.access(access_register::WRITE, &register).unwrap();
    assert_eq!(port(&mut fixture).capabilities(), before | smp::Capabilities::SM);
}

#[test]
fn vport_queries_need_ib_virt_and_no_port_number() {
    let mut request = QueryHcaVportContextIn::new();
    let unsupported = (layout::Status::BAD_OPERATION, "not supported");
    let table = QueryHcaVportGidIn::new();
    Fixture::running(Profile::default()).refuses(command::QUERY_HCA_VPORT_GID, &table, unsupported);

    let guid = Guid(0x0002_c903_0000_1235);
    let mut fixture = Fixture::running(Profile::default().ib_virt(true).guid(guid));
    let context = *fixture.run(command::QUERY_HCA_VPORT_CONTEXT, &request).hca_vport_context();
    assert_eq!((context.port_guid(), context.vport_state()), (guid.get(), 2));
    let gids = input(Opcode::QUERY_HCA_VPORT_GID, &QueryHcaVportGidIn::new(), &[]);
    assert_eq!(fixture.execute(&gids, 32).unwrap()[16..], Gid::link_local(guid).0);
    let pkeys = input(Opcode::QUERY_HCA_VPORT_PKEY, &QueryHcaVportPkeyIn::new(), &[]);
    assert_eq!(fixture.execute(&pkeys, 20).unwrap()[16..], [0, 0, 0xff, 0xff]);
    let reserved = (layout::Status::BAD_PARAMETER, "reserved with a single port");
    fixture.refuses(command::QUERY_HCA_VPORT_CONTEXT, request.set_port_num(1), reserved);
}

#[test]
fn a_directed_smp_is_answered_and_counted_without_a_qp0() {
    let mut fixture = Fixture::running(Profile::default());
    let mut manager = fixture.fabric.link("manager").unwrap();
    manager.set_enabled(true);
    fixture.pass(MOMENT);
    manager.wake();
    assert!(manager.peek().is_none() && manager.is_up());
    let mut smp = *Mad::request::<NodeInfo>(Class::SMP_DIRECTED, Method::GET).set_route(&[1, 1]);
    smp.route_outgoing(false);
    let lrh = Lrh::default().with_vl(15).with_slid(Lid::PERMISSIVE).with_dlid(Lid::PERMISSIVE);
    let route = Route::InfiniBand { lrh, grh: None };
    let request = Packet::datagram(route, Bth::default(), Deth::default(), &smp.emit()).to_vec();
    let mut sent = false;
    let answer = (0..10).find_map(|_| {
        sent = sent || manager.send(Destination::Switch, &request);
        manager.flush();
        fixture.pass(MOMENT);
        manager.wake();
        manager.peek().map(|packet| packet.to_vec())
    });
    let answer = answer.expect("an answer");
    let mad = Mad::parse(Packet::parse(LinkLayer::InfiniBand, &answer).unwrap().payload).unwrap();
    assert!(mad.returning());
    assert_eq!(mad.attribute::<NodeInfo>().port_guid(), fixture.model.link().guid());

    let counted = |fixture: &mut Fixture| {
        let counters: PortCounters = get(fixture, Class::PERF);
        (counters.receive_packets(), counters.transmit_packets())
    };
    assert_eq!(counted(&mut fixture), (1, 1));
    set(&mut fixture, Class::PERF, &PortCounters::new().with_select(1 << 15));
    assert_eq!(counted(&mut fixture), (0, 1));
}
