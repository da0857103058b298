//! The embedded subnet manager, on the software switch.

use std::sync::Arc;
use std::time::Duration;

use ferrib::mad::{Address, Claim, Partitions, SubnetManager};
use ferrib::sim::{Fabric, Faults, Profile};
use ferrib::verbs::Port;
use ferrib::verbs::internal;
use ferrib::verbs::runtime::Runtime;
use ferrib::wire::internal::SmInfo;
use ferrib::wire::mad::sa::{JoinState, McMemberRecord, Query, ServiceRecord};
use ferrib::wire::mad::smp::{Capabilities, PortState, SmState};
use ferrib::wire::mad::{Class, Mad, Method, Status};
use ferrib::wire::{PKey, ServiceId};
use ferrib_sim::internal::FabricExt;

use crate::management::{mad, sa};
use crate::rig::{PATIENCE, Rig};

/// A fabric in virtual time that nobody manages.
pub fn unmanaged() -> Fabric {
    Fabric::builder().runtime(Runtime::virtual_time(1)).record(true).build().unwrap()
}

/// A port that need not be active.
pub fn plug(fabric: &Fabric, node: &str) -> Port {
    let adapter = fabric.adapter(node, Profile::default()).unwrap();
    ferrib::verbs::internal::open(Arc::new(adapter), fabric.runtime().clone())
        .unwrap()
        .port(1)
        .unwrap()
}

fn state(manager: &SubnetManager) -> SmState {
    manager.settled().wait().unwrap()
}

#[test]
fn ports_become_active_and_find_paths_to_each_other() {
    Rig::every_way(|rig| {
        let (a, b) = (rig.port("a"), rig.port("b"));
        let path = sa(&a).path(b.gid(0).unwrap()).wait().unwrap();
        let (a, b) = (a.attributes().unwrap(), b.attributes().unwrap());
        assert_ne!(a.lid, b.lid);
        assert_eq!((path.slid(), path.dlid(), path.mtu()), (a.lid, b.lid, Some(a.max_mtu)));
    });
}

#[test]
fn trap_and_not_a_sweep_brings_up_a_new_node() {
    let rig = Rig::new();
    rig.runtime().sleep(Duration::from_secs(1));
    let port = plug(rig.testbed.fabric(), "a");
    let booted = rig.runtime().now();
    port.wait_active(PATIENCE).unwrap();
    assert!(rig.runtime().now() - booted < Duration::from_millis(10));
}

#[test]
fn guid_keeps_its_lid() {
    let rig = Rig::new();
    let lid = |node| rig.port(node).attributes().unwrap().lid;
    let (first, other, again) = (lid("a"), lid("b"), lid("a"));
    assert!(first == again && first != other, "{first} {other} {again}");
}

#[test]
fn idle_manager_sends_one_smp_in_ten_seconds() {
    let fabric = unmanaged();
    let manager = SubnetManager::start(&plug(&fabric, "sm")).unwrap();
    let node = plug(&fabric, "a");
    node.wait_active(PATIENCE).unwrap();
    assert_eq!(state(&manager), SmState::MASTER);
    fabric.runtime().sleep(Duration::from_secs(1));
    fabric.take_packets();
    fabric.runtime().sleep(Duration::from_secs(60));
    assert_eq!(fabric.take_packets().len(), 2 * 6);
}

#[test]
fn ports_come_up_on_a_faulty_fabric() {
    for seed in 0..4 {
        let faults = Faults::default().loss(0.1).duplicate(0.1).reorder(0.1);
        let rig = Rig::on(
            Fabric::builder().runtime(Runtime::virtual_time(seed)).seed(seed).faults(faults),
        );
        let (a, b) = (rig.port("a"), rig.port("b"));
        assert_ne!(a.attributes().unwrap().lid, b.attributes().unwrap().lid);
    }
}

#[test]
fn any_cable_can_be_pulled_and_plugged_in_again() {
    let rig = Rig::new();
    let (a, b, fabric) = (rig.port("a"), rig.port("b"), rig.testbed.fabric());
    let lid = b.attributes().unwrap().lid;
    for (node, absence) in [("b", 0), ("b", 20), ("subnet-manager", 0), ("subnet-manager", 20)] {
        fabric.set_cable(node, false).unwrap();
        rig.runtime().sleep(Duration::from_secs(absence));
        fabric.set_cable(node, true).unwrap();
        rig.runtime().sleep(Duration::from_secs(2));
        assert_eq!(b.attributes().unwrap().state, PortState::ACTIVE, "{node} {absence}");
        assert_eq!(sa(&a).path(b.gid(0).unwrap()).wait().unwrap().dlid(), lid);
    }
}

#[test]
fn new_manager_keeps_the_lids_and_gets_every_record_back() {
    let fabric = unmanaged();
    let (first, second, node) = (plug(&fabric, "sm1"), plug(&fabric, "sm2"), plug(&fabric, "a"));
    let manager = SubnetManager::start(&first).unwrap();
    let before = node.wait_active(PATIENCE).unwrap();
    let service = Query::new().with(ServiceRecord::ID, ServiceId(7));
    let service = service.with(ServiceRecord::GID, node.gid(0).unwrap());
    let _service = sa(&node).register(service).wait().unwrap();
    let broadcast = "ff12:401b:ffff::ffff:ffff".parse().unwrap();
    let _member = sa(&node).join(broadcast, JoinState::FULL, Query::new()).wait().unwrap();

    drop((manager, first));
    let _manager = SubnetManager::start(&second).unwrap();
    fabric.runtime().sleep(Duration::from_secs(1));
    let after = node.attributes().unwrap();
    assert_eq!((after.lid, after.sm_lid), (before.lid, second.attributes().unwrap().lid));
    assert_eq!(sa(&second).table(service).wait().unwrap().len(), 1);
    let member = Query::new().with(McMemberRecord::PORT_GID, node.gid(0).unwrap());
    assert_eq!(sa(&second).get(member).wait().unwrap().mgid(), broadcast);
}

#[test]
fn second_manager_changes_nothing_until_the_first_has_gone() {
    let fabric = unmanaged();
    let (first, second) = (plug(&fabric, "sm1"), plug(&fabric, "sm2"));
    let master = SubnetManager::start(&first).unwrap();
    let sm_lid = second.wait_active(PATIENCE).unwrap().sm_lid;
    let spare = SubnetManager::start(&second).unwrap();
    fabric.runtime().sleep(Duration::from_secs(30));
    assert_eq!((state(&master), state(&spare)), (SmState::MASTER, SmState::NOT_ACTIVE));
    assert_eq!(second.attributes().unwrap().sm_lid, sm_lid);
    drop(master);
    fabric.runtime().sleep(Duration::from_secs(12));
    assert_eq!(first.attributes().unwrap().sm_lid, second.attributes().unwrap().lid);
}

#[test]
fn master_hands_over_to_a_manager_that_waits_in_standby() {
    let rig = Rig::new();
    let rival = rig.port("rival");
    let smps = mad(&rival).listen(Claim::class(Class::SMP_DIRECTED)).unwrap();
    internal::set_capabilities(&rival, Capabilities::SM, Capabilities::empty()).unwrap();
    let poll = smps.wait(PATIENCE).unwrap().unwrap();
    let standby = SmInfo::new().with_state(SmState::STANDBY);
    mad(&rival)
        .send(poll.source(), poll.mad().response(Status::OK).with_attribute(&standby))
        .unwrap();
    let handover = *smps.wait(PATIENCE).unwrap().unwrap().mad();
    assert_eq!((handover.method(), handover.modifier()), (Method::SET, SmInfo::HANDOVER));

    let embedded = Address::from_lid(rival.attributes().unwrap().sm_lid);
    let info = mad(&rival).request(&embedded, Mad::request::<SmInfo>(Class::SMP_LID, Method::GET));
    assert_eq!(info.wait().unwrap().mad().attribute::<SmInfo>().state(), SmState::NOT_ACTIVE);
}

#[test]
fn partitions_change_while_ports_are_up() {
    let rig = Rig::new();
    let (a, manager) = (rig.port("a"), rig.testbed.manager().unwrap());
    let guid = a.attributes().unwrap().guid;
    for table in [&[0x8001, 0x7fff, 0x0123][..], &[], &[0xffff]] {
        let wanted: Vec<_> = table.iter().map(|&pkey| PKey(pkey)).collect();
        manager.set_partitions(Partitions::default().port(guid, wanted.clone())).wait().unwrap();
        let (pkeys, zeros) = (a.pkeys().unwrap(), PKey(0));
        assert_eq!(pkeys[..wanted.len()], wanted);
        assert!(pkeys[wanted.len()..].iter().all(|&pkey| pkey == zeros));
    }
}

#[test]
fn a_table_that_an_earlier_master_never_delivered_does_not_replace_a_later_one() {
    /// The MAD follows the LRH, BTH and DETH. Method 2 is Set, and 0x0019 is LinearForwardingTable.
    fn sets_table(packet: &[u8]) -> bool {
        packet[0] >> 4 == 15 && packet[31] == 2 && packet[44..46] == [0, 0x19]
    }
    for restarts in [false, true] {
        let fabric = unmanaged();
        let (own, node) = (plug(&fabric, "sm"), plug(&fabric, "a"));
        let mut manager = Some(SubnetManager::start(&own).unwrap());
        node.wait_active(PATIENCE).unwrap();
        let pause = |millis| fabric.runtime().sleep(Duration::from_millis(millis));
        pause(1000);

        fabric.drop_packets(sets_table);
        fabric.set_cable("a", false).unwrap();
        pause(10);
        match restarts {
            true => manager = None,
            false => fabric.set_cable("sm", false).unwrap(),
        }
        pause(10);
        fabric.drop_packets(|_| false);
        ["sm", "a"].into_iter().for_each(|node| fabric.set_cable(node, true).unwrap());
        manager.get_or_insert_with(|| SubnetManager::start(&own).unwrap());
        pause(5000);
        sa(&node).path(own.gid(0).unwrap()).wait().unwrap();
    }
}
