//! What a port has only once, and its clients share.

use std::net::SocketAddr;

use ferrib::cm::{Advertisement, Ats, Cause, RejectReason};
use ferrib::ipoib::Interface;
use ferrib::mad::{Address, Claim, Error as MadError, ping};
use ferrib::sim::Fabric;
use ferrib::wire::mad::smp::{Capabilities, NodeInfo};
use ferrib::wire::mad::{Class, Mad, Method, Status, Trap};
use ferrib::wire::{PKey, QKey};

use super::*;

const VENDOR: Class = Class::new(0x40);

fn address(text: &str) -> SocketAddr {
    text.parse().unwrap()
}

#[test]
fn a_service_has_one_listener_and_two_clients_connect_to_each_other() {
    let rig = Rig::held();
    let (first, second) = (rig.port("a"), rig.port("a"));
    let listener = Listener::bind(&first, SERVICE).unwrap();
    let error = Listener::bind(&second, SERVICE).unwrap_err();
    assert!(matches!(error.cause(), Cause::ServiceInUse(SERVICE)), "{error}");
    let [(mut near, connection), (mut far, accepted)] = connect(&second, &first, &listener);
    assert_delivers(&mut near, &mut far);
    assert!(connection.close(PATIENCE) && accepted.wait_for_end(PATIENCE).unwrap());
    assert!(matches!(accepted.ended().unwrap().cause(), Cause::Disconnected));
    drop(listener);
    Listener::bind(&second, SERVICE).unwrap();
}

#[test]
fn a_refused_qp_can_try_again_at_once_and_a_dropped_listener_refuses_its_backlog() {
    let rig = Rig::held();
    let (client, server) = (rig.port("a"), rig.port("b"));
    let connector = Connector::new(&client, Destination::service(server.gid(0).unwrap(), SERVICE));
    let near = end(&client);
    for _ in 0..50 {
        let listener = Listener::bind(&server, SERVICE).unwrap();
        let connecting = connector.start(&near.qp).unwrap();
        eventually(|| !status(&rig, "b")[0].connections.iter().all(|it| it.state == "TIMEWAIT"));
        drop(listener);
        let error = connecting.wait().unwrap_err();
        assert_eq!(error.rejection().unwrap().reason(), RejectReason::INVALID_SERVICE_ID);
    }
}

#[test]
fn a_datagram_service_is_found_only_while_it_is_offered() {
    let rig = Rig::held();
    let (client, server) = (rig.port("a"), rig.port("b"));
    let far = End::new(server.clone(), |pd| pd.queue_pair(QpKind::Datagram).qkey(QKey(9)));
    let offer = Advertisement::bind(&far.qp, SERVICE, b"hi").unwrap();
    let connector = Connector::new(&client, Destination::service(server.gid(0).unwrap(), SERVICE));
    let found = connector.locate().unwrap();
    assert_eq!((found.peer().qpn(), found.qkey()), (far.qp.number(), QKey(9)));
    drop(offer);
    assert!(matches!(connector.locate().unwrap_err().cause(), Cause::NotOffered { .. }));
}

#[test]
fn each_client_gets_its_own_responses_and_the_requests_that_it_has_claimed() {
    let rig = Rig::held();
    let [first, second, third] = [(); 3].map(|()| MadPort::open(&rig.port("a")).unwrap());
    let own = Address::from_lid(first.port().attributes().unwrap().lid);
    let requests = first.listen(Claim::vendor(VENDOR, 1)).unwrap();
    assert!(matches!(second.listen(Claim::class(VENDOR)), Err(MadError::Claimed(VENDOR))));
    let ask = |port: &MadPort, attribute| {
        port.request(&own, Mad::with_header(VENDOR, Method::GET, attribute).with_oui(1))
    };
    let pending = [(2, ask(&second, 2)), (3, ask(&third, 3))];
    for _ in 0..2 {
        let request = requests.wait(PATIENCE).unwrap().unwrap();
        first.send(request.source(), request.mad().response(Status::OK)).unwrap();
    }
    for (attribute, pending) in pending {
        assert_eq!(pending.wait().unwrap().mad().attribute_id(), attribute);
    }
    drop(requests);
    first.port().attributes().unwrap();
    second.listen(Claim::class(VENDOR)).unwrap();

    ping::ping(&third, &own, PATIENCE).wait().unwrap();
    let smp = Mad::request::<NodeInfo>(Class::SMP_DIRECTED, Method::GET);
    let smp = smp.with_route_slid(ferrib::wire::Lid::PERMISSIVE);
    let smp = smp.with_route_dlid(ferrib::wire::Lid::PERMISSIVE);
    let info: NodeInfo = third.request(&Address::DIRECTED, smp).wait().unwrap().mad().attribute();
    assert_eq!(info.node_guid(), third.port().device().attributes().node_guid);
    let stranger = own.with_pkey(PKey(0x8123));
    let error = third.request(&stranger, Mad::with_header(VENDOR, Method::GET, 1)).wait();
    assert!(matches!(error, Err(MadError::NoPartition { .. })), "{error:?}");
}

#[test]
fn a_group_and_a_capability_stay_until_their_last_client_lets_go() {
    let rig = Rig::held();
    let [first, second, other] = ["a", "a", "b"].map(|node| rig.port(node));
    let deleted = sa(&other).subscribe(Trap::GROUP_DELETED).wait().unwrap();
    let leases = [&first, &second].map(|port| join(port, GROUP).unwrap());
    assert!(leases[0].record().mlid().is_multicast());
    let [earlier, later] = leases;
    earlier.release().wait().unwrap();
    assert!(group_exists(&other));
    later.release().wait().unwrap();
    assert!(!group_exists(&other));
    assert_eq!(deleted.wait(PATIENCE).unwrap().unwrap().gid(), GROUP);

    let (bit, none) = (Capabilities::DEVICE_MANAGEMENT, Capabilities::empty());
    let is_set = || first.attributes().unwrap().capabilities.contains(bit);
    [&first, &second].iter().for_each(|it| internal::set_capabilities(it, bit, none).unwrap());
    internal::set_capabilities(&first, none, bit).unwrap();
    assert!(is_set());
    drop(second);
    assert!(!is_set());
}

#[test]
fn ats_addresses_of_two_clients_do_not_displace_each_other() {
    let rig = Rig::held();
    let [first, second, other] = ["a", "a", "b"].map(|node| rig.port(node));
    let addresses = [address("192.0.2.1:7"), address("192.0.2.2:7")];
    let one = Ats::open(&first).unwrap().register(addresses[0].ip()).unwrap();
    let _two = Ats::open(&second).unwrap().register(addresses[1].ip()).unwrap();
    let found = Ats::open(&other).unwrap().addresses(first.gid(0).unwrap()).unwrap();
    assert_eq!(found, addresses.map(|it| it.ip()));
    Listener::bind_ip(&second, addresses[0]).unwrap();

    // A program does not know that another has published the port's address.
    let same = Ats::open(&second).unwrap().register(found[0]).unwrap();
    one.unregister().unwrap();
    assert_eq!(Ats::open(&other).unwrap().addresses(first.gid(0).unwrap()).unwrap(), found);
    same.unregister().unwrap();
    assert_eq!(Ats::open(&other).unwrap().addresses(first.gid(0).unwrap()).unwrap(), found[1..]);
}

#[test]
fn one_clients_ipoib_interface_serves_the_connections_of_another() {
    let rig = Rig::held();
    let start = |node, network: &str| {
        let builder = Interface::builder(&rig.port(node)).address(network.parse().unwrap());
        let (interface, packets) = builder.start().unwrap();
        interface.wait_up(PATIENCE).unwrap();
        (interface, packets)
    };
    let (_near, far) = (start("a", "192.0.2.1/24"), start("b", "192.0.2.2/24"));
    let (client, server) = (rig.port("a"), rig.port("b"));
    let listener = Listener::bind_ip(&server, address("192.0.2.2:7")).unwrap();
    let near = end(&client);
    let _connecting = Connector::new(&client, address("192.0.2.2:7")).start(&near.qp).unwrap();
    let request = listener.wait(PATIENCE).unwrap().unwrap();
    assert_eq!(request.peer().address().unwrap().ip(), address("192.0.2.1:0").ip());

    drop(far);
    let error = Listener::bind_ip(&server, address("192.0.2.2:8")).unwrap_err();
    assert!(matches!(error.cause(), Cause::ForeignAddress { .. }), "{error}");
}

#[test]
fn the_addresses_in_an_infiniband_name_last_as_long_as_a_client_has_them() {
    let rig = Rig::held();
    let named = rig.port("a,ip=192.0.2.1/24");
    let other = rig.port("a");
    assert_eq!(other.ip_addresses(), [address("192.0.2.1:0").ip()]);
    drop(named);
    assert!(other.ip_addresses().is_empty());
}

#[test]
fn an_ethernet_port_takes_addresses_only_from_a_sole_client() {
    let rig = Rig::on(Fabric::builder().layer(LinkLayer::Ethernet)).with_owners();
    let (client, server) = (rig.port("a,ip=192.0.2.1/24"), rig.port("b"));
    let config = |host| IpConfig::new().address([192, 0, 2, host].into(), 24);
    server.configure_ip(&config(2)).unwrap();
    let second = rig.port("b");
    assert_says(
        server.configure_ip(&config(3)).unwrap_err(),
        &["other IP settings, ip=192.0.2.2/24"],
    );
    second.configure_ip(&config(2)).unwrap();

    let there = client.resolve([192, 0, 2, 2].into(), PATIENCE).unwrap();
    assert_eq!(there.mac, second.attributes().unwrap().mac);
    let listener = Listener::bind_ip(&second, address("192.0.2.2:7")).unwrap();
    let (mut near, mut far) = (end(&client), end(&second));
    let connecting = Connector::new(&client, address("192.0.2.2:7")).start(&near.qp).unwrap();
    let _accepted = listener.wait(PATIENCE).unwrap().unwrap().accept(&far.qp).unwrap();
    let _connection = connecting.wait().unwrap();
    assert_delivers(&mut near, &mut far);
}

#[test]
fn a_program_registers_its_own_memory() {
    let rig = Rig::held();
    let (mut a, mut b) = rig.pair();
    let mut memory = vec![7; 10_000];
    // SAFETY: the vector outlives the buffer, and is not used meanwhile.
    let buffer = unsafe { b.pd.foreign_buffer(memory[1..].as_mut().into()) }.unwrap();
    b.qp.post_receive(buffer, 0).unwrap();
    a.run(SendRequest::send(a.buffer(&[9; 5000]))).status().unwrap();
    drop(b.done());
    assert_eq!(memory, [&[7][..], &[9; 5000], &[7; 4999]].concat());
}
