//! Connections on RoCE ports, which have QP1 but no SA.

use ferrib::cm::{Advertisement, Ats, RejectReason};
use ferrib::sim::Fabric;
use ferrib::verbs::IpConfig;
use ferrib::verbs::runtime::Runtime;
use ferrib::wire::packet::LinkLayer;

use super::*;

fn rig() -> Rig {
    Rig::on(Fabric::builder().layer(LinkLayer::Ethernet).runtime(Runtime::virtual_time(1)))
}

/// A port with the addresses 192.0.2.`host` and 2001:db8::`host`.
fn port(rig: &Rig, host: u8, config: IpConfig) -> Port {
    let port = rig.port(&format!("host{host}"));
    let config = config.address([192, 0, 2, host].into(), 24);
    port.configure_ip(&config.address([0x2001, 0xdb8, 0, 0, 0, 0, 0, host.into()].into(), 64))
        .unwrap();
    port
}

fn scene(rig: &Rig, to: &str, client: IpConfig) -> Scene {
    let (server, client) = (port(rig, 1, IpConfig::new()), port(rig, 2, client));
    let listener = Listener::bind_ip(&server, address("0.0.0.0:7471")).unwrap();
    Scene { listener, connector: Connector::new(&client, address(to)), client, server }
}

#[test]
fn both_families_connect_with_the_clients_type_of_service() {
    for (to, from) in [("192.0.2.1:7471", "192.0.2.2"), ("[2001:db8::1]:7471", "2001:db8::2")] {
        let rig = rig();
        let scene = scene(&rig, to, IpConfig::new().tos(104));
        let [(mut client, connected), (mut server, accepted)] = scene.connect();
        assert_eq!(accepted.peer().address().unwrap().ip().to_string(), from);
        assert_delivers(&mut client, &mut server);
        assert_delivers(&mut server, &mut client);
        for end in [&client, &server] {
            let settings = end.qp.control().attributes().unwrap();
            assert_eq!(settings.address.global.unwrap().traffic_class, 104);
            assert_eq!(settings.mtu.unwrap().bytes(), 1024);
        }
        assert!(connected.close(seconds(1)) && !accepted.is_connected());
    }
}

#[test]
fn a_port_connects_to_its_own_address() {
    let rig = rig();
    let scene = scene(&rig, "192.0.2.1:7471", IpConfig::new());
    let connector = Connector::new(&scene.server, address("192.0.2.1:7471"));
    let scene = Scene { connector, client: scene.server.clone(), ..scene };
    let [(mut client, _connected), (mut server, _accepted)] = scene.connect();
    assert_delivers(&mut client, &mut server);
}

#[test]
fn a_datagram_service_is_located_by_address() {
    let rig = rig();
    let scene = scene(&rig, "192.0.2.1:7471", IpConfig::new());
    let server = end_of_kind(&scene.server, QpKind::Datagram);
    let advertisement = Advertisement::bind_ip(&server.qp, address("192.0.2.1:0"), &[]).unwrap();
    let found = Connector::new(&scene.client, advertisement.local_address().unwrap()).locate();
    assert_eq!(found.unwrap().peer().qpn(), server.qp.number());
    assert_says(scene.connector.locate().unwrap_err(), &["no such service"]);
}

#[test]
fn unreachable_peers_and_unequal_mtus_are_named() {
    let rig = rig();
    let scene = scene(&rig, "192.0.2.1:7471", IpConfig::new().mtu(9000));
    let client = end(&scene.client);
    let refusal = |to| Connector::new(&scene.client, address(to)).connect(&client.qp).unwrap_err();
    let too_large = refusal("192.0.2.1:7471");
    assert_eq!(too_large.rejection().unwrap().reason(), RejectReason::INVALID_MTU);
    assert_says(refusal("192.0.2.9:7471"), &["cannot connect to 192.0.2.9:7471", "ARP"]);
    assert_says(refusal("198.51.100.1:7471"), &["gateway"]);
    assert_says(refusal("224.0.0.1:7471"), &["one host"]);
    assert_says(Ats::open(&scene.client).unwrap_err(), &["ATS", "Ethernet"]);

    rig.testbed.fabric().set_cable("host2", false).unwrap();
    rig.runtime().sleep(seconds(1));
    assert_says(refusal("192.0.2.1:7471"), &["link is down"]);
}

#[test]
fn a_listener_gets_only_an_address_that_its_port_has() {
    let rig = rig();
    let port = port(&rig, 1, IpConfig::new());
    let bind = |text| Listener::bind_ip(&port, address(text));
    bind("[2001:db8::1]:7471").unwrap();
    assert_says(bind("192.0.2.2:7471").unwrap_err(), &["does not have", "ip=ADDRESS/PREFIX"]);
}
