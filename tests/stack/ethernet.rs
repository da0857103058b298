//! Ethernet ports: addresses, neighbours and RoCE traffic between them.

use std::net::IpAddr;
use std::time::Duration;

use ferrib::internal::DeviceNameExt;
use ferrib::sim::{Fabric, LinkLayer, Profile};
use ferrib::verbs::internal;
use ferrib::verbs::runtime::Runtime;
use ferrib::verbs::*;
use ferrib::wire::{Mtu, QKey, Qpn};
use ferrib_sim::internal::ProfileExt;

use crate::rig::{End, PATIENCE, Rig, noise};

fn ethernet(runtime: Runtime) -> Rig {
    Rig::on(Fabric::builder().layer(LinkLayer::Ethernet).runtime(runtime).record(true))
}

fn rig() -> Rig {
    ethernet(Runtime::virtual_time(1))
}

fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

/// Connects two ports by their first addresses, and sends a message of many packets.
fn transfer(a: Port, b: Port) {
    let reliable = |pd: &ProtectionDomain| pd.queue_pair(QpKind::Reliable);
    let (mut a, mut b) = (End::new(a, reliable), End::new(b, reliable));
    ferrib::sim::connect(&a.qp, &b.qp).unwrap();
    let message = noise(20_000, 1);
    b.qp.post_receive(b.pd.buffer(message.len()).unwrap(), 0).unwrap();
    a.run(SendRequest::send(a.buffer(&message))).status().unwrap();
    assert!(b.done().bytes() == message);
}

#[test]
fn a_connection_works_over_either_ip_version_and_in_a_vlan() {
    for rig in [rig().synchronous(), rig().late(), ethernet(Runtime::system())] {
        transfer(rig.port("a,ip=192.0.2.1/24"), rig.port("b,ip=192.0.2.2/24"));
        transfer(rig.port("c,ip=2001:db8::1/64,vlan=7"), rig.port("d,ip=2001:db8::2/64,vlan=7"));
    }
}

#[test]
fn link_local_addresses_need_no_settings_and_a_virtual_function_works() {
    let rig = rig();
    let ports = [rig.port("a"), rig.port_with("b", Profile::default().virtual_function(true))];
    for port in &ports {
        port.configure_ip(&IpConfig::new()).unwrap();
        assert_eq!(port.gid(0).unwrap().prefix(), 0xfe80 << 48);
        assert_eq!(port.gid(1).unwrap(), Default::default());
    }
    let [a, b] = ports;
    transfer(a, b);
}

#[test]
fn an_uplink_that_linux_left_down_is_raised() {
    let rig = rig();
    transfer(rig.port_with("a", Profile::default().uplink_down(true)), rig.port("b"));
}

#[test]
fn a_function_that_does_not_own_its_port_works_within_the_ports_mtu() {
    let profiles = [
        Profile::default().refuses_optional_commands(true),
        Profile::default().virtual_function(true),
    ];
    for profile in profiles {
        let rig = rig();
        let a = rig.port_with("a,ip=192.0.2.1/24,vlan=7,mtu=9000", profile);
        assert_eq!(a.attributes().unwrap().active_mtu, Mtu::Bytes1024);
        transfer(a, rig.port("b,ip=192.0.2.2/24,vlan=7"));
    }
}

#[test]
fn a_virtual_function_receives_the_groups_of_either_ip_version() {
    let rig = rig();
    let datagram = |pd: &ProtectionDomain| pd.queue_pair(QpKind::Datagram).qkey(QKey(1));
    let mut a = End::new(rig.port("a,ip=192.0.2.1/24"), datagram);
    let member = rig.port_with("b,ip=192.0.2.2/24", Profile::default().virtual_function(true));
    let mut b = End::new(member, datagram);
    for group in ["239.129.2.3", "ff0e::1:203"] {
        b.qp.control().attach_multicast(ip(group).into()).unwrap();
        b.qp.post_receive(b.pd.buffer(64).unwrap(), 0).unwrap();
        let address = a.port.resolve(ip(group), PATIENCE).unwrap();
        let handle = a.pd.address_handle(&a.port, &address).unwrap();
        let request =
            SendRequest::send_inline(group.as_bytes()).to(&handle, Qpn::MULTICAST, QKey(1));
        a.run(request).status().unwrap();
        assert_eq!(b.done().bytes(), group.as_bytes());
    }
}

#[test]
fn the_mtu_and_the_type_of_service_reach_the_wire() {
    let rig = rig();
    let [a, b] =
        ["a,ip=192.0.2.1/24,mtu=9000,tos=104", "b,ip=192.0.2.2/24,mtu=4192"].map(|it| rig.port(it));
    assert_eq!(rig.port("c").attributes().unwrap().active_mtu, Mtu::Bytes1024);
    assert_eq!(b.attributes().unwrap().active_mtu, Mtu::Bytes4096);
    transfer(a, b);
    let packets = rig.testbed.fabric().take_packets();
    let full: Vec<_> = packets.iter().filter(|packet| packet.bytes().len() > 4096).collect();
    assert_eq!(full.iter().map(|packet| packet.bytes()[15] >> 2).collect::<Vec<_>>(), [26; 4]);
}

#[test]
fn a_datagram_is_answered_from_the_address_that_it_was_sent_to() {
    let rig = rig();
    let datagram = |pd: &ProtectionDomain| pd.queue_pair(QpKind::Datagram).qkey(QKey(1));
    let mut a = End::new(rig.port("a,ip=192.0.2.1/24"), datagram);
    let mut b = End::new(rig.port("b,ip=192.0.2.2/24,ip=192.0.2.3/24"), datagram);
    let send = |from: &mut End, to: &mut End, address: Address| {
        to.qp.post_receive(to.pd.buffer(64).unwrap(), 0).unwrap();
        let handle = from.pd.address_handle(&from.port, &address).unwrap();
        from.run(SendRequest::send_inline(b"hi").to(&handle, to.qp.number(), QKey(1)))
            .status()
            .unwrap();
        to.done().sender().unwrap()
    };
    let there = a.port.resolve(ip("192.0.2.3"), PATIENCE).unwrap();
    let asker = send(&mut a, &mut b, there);
    let back = b.port.address_of(&asker, PATIENCE).unwrap();
    let answerer = send(&mut b, &mut a, back);
    assert_eq!(answerer.address.global.unwrap().gid.to_ip(), ip("192.0.2.3"));
}

#[test]
fn an_address_in_use_is_refused_however_late_the_link_comes_up() {
    let rig = rig();
    let owner = rig.port("a,ip=192.0.2.1/24");
    let slow = Profile::default().slow_link(Duration::from_secs(20));
    for (node, profile) in [("b", Profile::default()), ("c", slow)] {
        let error = rig.testbed.port_with(&format!("{node},ip=192.0.2.1/24"), profile).unwrap_err();
        assert!(error.to_string().contains("192.0.2.1 is already in use"), "{error}");
    }
    transfer(owner, rig.port("d,ip=192.0.2.2/24"));
}

#[test]
fn a_silent_neighbour_is_an_error_and_is_found_once_it_is_there() {
    let rig = rig();
    let (port, start) = (rig.port("a,ip=192.0.2.1/24"), rig.runtime().now());
    let error = port.resolve(ip("192.0.2.2"), PATIENCE).unwrap_err().to_string();
    assert!(
        error.contains("finding 192.0.2.2") && error.contains("does not answer ARP"),
        "{error}"
    );
    assert!(rig.runtime().now() - start < Duration::from_secs(4));
    transfer(port, rig.port("b,ip=192.0.2.2/24"));
}

#[test]
fn the_raw_queue_outlasts_many_laps_and_a_pulled_cable() {
    let rig = rig();
    let (a, b) = (rig.port("a,ip=192.0.2.1/24"), rig.port("b,ip=192.0.2.2/24"));
    (10..250).for_each(|host| {
        _ = internal::try_resolve(&a, IpAddr::from([192, 0, 2, host]), None).unwrap()
    });
    rig.runtime().sleep(Duration::from_secs(5));
    for plugged in [false, true] {
        rig.testbed.fabric().set_cable("a", plugged).unwrap();
        rig.runtime().sleep(Duration::from_secs(1));
    }
    transfer(a, b);
}

#[test]
fn what_a_link_layer_lacks_is_refused_by_its_name() {
    let port = rig().port("a");
    let (pd, cq) = (port.device().create_pd().unwrap(), port.device().create_cq(1024).unwrap());
    let error = pd.queue_pair(QpKind::Smi).build(&port, &cq).unwrap_err().to_string();
    assert!(error.contains("link layer is Ethernet"), "{error}");
    let error = Rig::new()
        .testbed
        .port("a")
        .unwrap()
        .configure_ip(&IpConfig::new())
        .unwrap_err()
        .to_string();
    assert!(error.contains("link layer is InfiniBand"), "{error}");
}

#[test]
fn bad_settings_leave_the_earlier_ones() {
    let port = rig().port("a,ip=192.0.2.1/24");
    for config in [IpConfig::new().mtu(100), IpConfig::new().mtu(65_000), IpConfig::new().vlan(0)] {
        assert_eq!(port.configure_ip(&config).unwrap_err().kind(), ErrorKind::InvalidInput);
        assert_eq!(port.ip_addresses()[0], ip("192.0.2.1"));
    }
}

#[test]
fn a_second_user_of_a_device_cannot_change_its_addresses() {
    let port = rig().port("a,ip=192.0.2.1/24");
    let share = |name: &str| name.parse::<ferrib::DeviceName>().unwrap().port_of(port.device());
    assert!(share("sim:lab/a").is_ok() && share("sim:lab/a,ip=192.0.2.1/24").is_ok());
    assert!(
        share("sim:lab/a,ip=192.0.2.2/24").unwrap_err().to_string().contains("other IP settings")
    );
    assert_eq!(port.ip_addresses()[0], ip("192.0.2.1"));
}

#[test]
fn settings_that_fail_leave_the_earlier_ones_in_place() {
    let rig = rig();
    let (a, b) = (rig.port("a,ip=192.0.2.1/24"), rig.port("b,ip=192.0.2.2/24"));
    let before = (a.ip_addresses(), a.attributes().unwrap().active_mtu);
    let taken = IpConfig::new().address(ip("192.0.2.2"), 24).mtu(9000);
    for config in [taken, IpConfig::new().mtu(1)] {
        a.configure_ip(&config).unwrap_err();
        assert_eq!((a.ip_addresses(), a.attributes().unwrap().active_mtu), before);
    }
    transfer(a, b);
}
