//! `ip=` in the name of an InfiniBand port.

use etherparse::{Icmpv4Type, Icmpv6Type, SlicedPacket, TransportSlice};
use ferrib::internal::DeviceNameExt;
use ferrib::verbs::{ErrorKind, QpKind};

use super::*;
use crate::rig::End;

const SERVER: &str = "a,ip=192.0.2.1/24,ip=2001:db8::1/64";

#[test]
fn peers_connect_to_it_with_and_without_addresses_of_their_own() {
    let rig = Rig::new();
    let server = rig.port(SERVER);
    assert_eq!(server.ip_addresses(), [ip("192.0.2.1"), ip("2001:db8::1")]);
    let gid = server.gid(0).unwrap();
    assert_eq!(Ats::open(&server).unwrap().resolve(ip("192.0.2.1")).unwrap(), [gid]);
    let address = SocketAddr::from(([192, 0, 2, 1], 7471));
    let listener = Listener::bind_ip(&server, address).unwrap();
    for client in ["b,ip=192.0.2.2/24", "c"] {
        let [ours, theirs] = [rig.port(client), server.clone()]
            .map(|port| End::new(port, |pd| pd.queue_pair(QpKind::Reliable)));
        let connecting = Connector::new(&ours.port, address).start(&ours.qp).unwrap();
        let _accepted = listener.wait(PATIENCE).unwrap().unwrap().accept(&theirs.qp).unwrap();
        let _connected = connecting.wait().unwrap();
        assert_eq!(ours.qp.control().attributes().unwrap().peer_qpn, theirs.qp.number());
    }
}

#[test]
fn it_answers_ping_and_nothing_else() {
    let rig = Rig::new();
    let _server = rig.port(SERVER);
    let peer = Node::new(&rig.port("b"), 2, Mode::Datagram);
    let data = noise(1000, 1);
    let v6 = |text: &str| text.parse::<std::net::Ipv6Addr>().unwrap().octets();
    let (mut over_v4, mut over_v6) = (Vec::new(), Vec::new());
    let builder = PacketBuilder::ipv4([192, 0, 2, 2], [192, 0, 2, 1], 64);
    builder.icmpv4_echo_request(7, 9).write(&mut over_v4, &data).unwrap();
    let builder = PacketBuilder::ipv6(v6("2001:db8::2"), v6("2001:db8::1"), 64);
    builder.icmpv6_echo_request(7, 9).write(&mut over_v6, &data).unwrap();
    for request in [over_v4, over_v6] {
        peer.packets.send(&request).unwrap();
        let reply = peer.packets.receive(PATIENCE).unwrap().unwrap();
        let (header, payload) = match SlicedPacket::from_ip(&reply).unwrap().transport {
            Some(TransportSlice::Icmpv4(it))
                if let Icmpv4Type::EchoReply(header) = it.icmp_type() =>
            {
                (header, it.payload())
            }
            Some(TransportSlice::Icmpv6(it))
                if let Icmpv6Type::EchoReply(header) = it.icmp_type() =>
            {
                (header, it.payload())
            }
            other => panic!("{other:?}"),
        };
        assert_eq!((header.id, header.seq, payload), (7, 9, &data[..]));
    }
    peer.packets.send(&peer.packet("192.0.2.1", 100)).unwrap();
    assert_eq!(peer.packets.receive(MOMENT).unwrap(), None);
}

#[test]
fn its_addresses_and_its_adapter_go_with_its_last_clone() {
    let rig = Rig::new();
    let ats = Ats::open(&rig.port("b")).unwrap();
    for _ in 0..2 {
        let name: ferrib::DeviceName = format!("sim:any/{SERVER}").parse().unwrap();
        let plain = rig.port("a");
        let port = name.port_of(plain.device()).unwrap();
        // This port is the first to ask for the client of ATS, which the interface then shares.
        let own_ats = Ats::open(&port).unwrap();
        port.wait_active(PATIENCE).unwrap();
        assert_eq!(ats.resolve(ip("192.0.2.1")).unwrap(), [port.gid(0).unwrap()]);
        drop((own_ats, port));
        assert!(ats.resolve(ip("192.0.2.1")).is_err());
        assert_eq!(plain.ip_addresses(), [] as [IpAddr; 0]);
    }
}

#[test]
fn settings_that_cannot_hold_are_refused_with_their_cause() {
    let rig = Rig::new();
    let owner = rig.port(SERVER);
    let error = rig.testbed.port("b,ip=192.0.2.1/24").unwrap_err().to_string();
    let expected = format!("192.0.2.1 is already in use, by the port {}", owner.gid(0).unwrap());
    assert!(error.contains(&expected), "{error}");

    let error = rig.testbed.port("c,ip=192.0.2.3/24,vlan=7").unwrap_err();
    assert!(error.kind() == ErrorKind::Unsupported && error.to_string().contains("vlan="));

    let error = Interface::builder(&owner).start().unwrap_err().to_string();
    assert!(error.contains("leave ip= out"), "{error}");

    let other: ferrib::DeviceName = "sim:any/a,ip=192.0.2.9/24".parse().unwrap();
    let error = other.port_of(owner.device()).unwrap_err().to_string();
    assert!(error.contains("has other IP settings"), "{error}");
}
