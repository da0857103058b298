//! A function with two ports.

use std::sync::Arc;

use ferrib::sim::Profile;
use ferrib::verbs::*;
use ferrib_sim::internal::{FabricExt, ProfileExt};

use super::{Scene, assert_delivers};
use crate::rig::{PATIENCE, Rig, on_chosen_card};

fn ports(rig: &Rig, profile: Profile) -> [Port; 2] {
    let fabric = rig.testbed.fabric();
    let adapter = fabric.adapter_with_two_ports(["first", "second"], on_chosen_card(profile));
    let device = internal::open(Arc::new(adapter.unwrap()), fabric.runtime().clone()).unwrap();
    assert_eq!(device.attributes().ports, 2);
    [1, 2].map(|number| device.port(number).unwrap()).map(|port| {
        port.wait_active(PATIENCE).unwrap();
        port
    })
}

/// Connects by the CM, so QP1 and the path query are those of each port too.
fn exchange(from: &Port, to: &Port) {
    let scene = Scene::between(from.clone(), to.clone());
    let [(mut client, _connection), (mut server, _accepted)] = scene.connect();
    assert_delivers(&mut client, &mut server);
    assert_delivers(&mut server, &mut client);
}

#[test]
fn each_port_has_its_own_address_traffic_and_link() {
    for ib_virt in [false, true] {
        let rig = Rig::new();
        let [first, second] = ports(&rig, Profile::default().ib_virt(ib_virt));
        let [one, two] = [&first, &second].map(|port| port.attributes().unwrap());
        assert!(one.lid != two.lid && one.guid != two.guid, "{one:?} {two:?}");
        exchange(&first, &second);
        exchange(&second, &first);

        let peer = rig.port("peer");
        let events = first.device().events().unwrap();
        rig.testbed.fabric().set_cable("first", false).unwrap();
        let event = events.wait(PATIENCE).unwrap();
        assert!(matches!(event, Event::Port { port: 1, change: PortChange::Down, .. }), "{event}");
        assert_eq!(second.attributes().unwrap().state, PortState::ACTIVE);
        exchange(&second, &peer);
        exchange(&peer, &second);
    }
}
