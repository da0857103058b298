//! An interface that leases its address from a server which the test plays.

use ferrib::cm::Cause;

use super::*;

const SECOND: Duration = Duration::from_secs(1);
const DISCOVER: u8 = 1;
const OFFER: u8 = 2;
const REQUEST: u8 = 3;
const DECLINE: u8 = 4;
const ACK: u8 = 5;
const NAK: u8 = 6;
const EVERYONE: [u8; 4] = [255; 4];

/// A DHCP server at 192.0.2.1, which is also the router. Its leases last 100 s.
struct Server(Node);

/// The IP packet of a client's message.
struct Request(Vec<u8>);

impl Request {
    fn destination(&self) -> &[u8] {
        &self.0[16..20]
    }

    fn option(&self, code: u8) -> &[u8] {
        let mut rest = &self.0[28 + 240..];
        while rest[0] != code {
            rest = &rest[2 + usize::from(rest[1])..];
        }
        &rest[2..][..rest[1].into()]
    }
}

impl Server {
    fn new(rig: &Rig, mode: Mode) -> Self {
        Self(Node::new(&rig.port("server"), 1, mode))
    }

    #[track_caller]
    fn expect(&self, kind: u8) -> Request {
        let request = Request(self.0.packets.receive(PATIENCE * 2).unwrap().unwrap());
        assert_eq!(request.option(53), [kind]);
        request
    }

    /// Unicasts to a client that has an address, as RFC 2131, 4.1 has it.
    fn answer(&self, request: &Request, kind: u8, number: u8) {
        let mut message = request.0[28..][..240].to_vec();
        message[0] = 2;
        message[16..20].copy_from_slice(&[192, 0, 2, number]);
        message.extend([53, 1, kind, 54, 4, 192, 0, 2, 1, 51, 4, 0, 0, 0, 100]);
        message.extend([1, 4, 255, 255, 255, 0, 3, 4, 192, 0, 2, 1, 255]);
        let is_broadcast = message[10] & 0x80 != 0 || kind == NAK;
        let to = if is_broadcast { EVERYONE } else { message[12..16].try_into().unwrap() };
        let mut packet = Vec::new();
        let headers = PacketBuilder::ipv4([192, 0, 2, 1], to, 64).udp(67, 68);
        headers.write(&mut packet, &message).unwrap();
        self.0.packets.send(&packet).unwrap();
    }

    /// Leases 192.0.2.N, and returns the client's identifier.
    #[track_caller]
    fn lease(&self, number: u8) -> Vec<u8> {
        self.answer(&self.expect(DISCOVER), OFFER, number);
        let request = self.expect(REQUEST);
        self.answer(&request, ACK, number);
        request.option(61).to_vec()
    }

    fn finds_in_ats(&self, rig: &Rig, address: &str) -> bool {
        rig.runtime().sleep(MOMENT);
        Ats::open(&rig.port("observer")).unwrap().resolve(ip(address)).is_ok()
    }
}

fn client(builder: InterfaceBuilder) -> Node {
    let (interface, packets) = builder.dhcp().start().unwrap();
    Node { interface, packets, number: 50 }
}

/// A client with the lease of 192.0.2.50.
fn bound(server: &Server, builder: InterfaceBuilder) -> Node {
    let node = client(builder);
    server.lease(50);
    node.interface.wait_up(PATIENCE).unwrap();
    node
}

fn leased(node: &Node) -> Option<String> {
    node.interface.lease().map(|lease| lease.network().to_string())
}

#[test]
fn a_lease_is_used_renewed_rebound_and_given_up_at_its_end() {
    for mode in MODES {
        let rig = Rig::new();
        let (server, port) = (Server::new(&rig, mode), rig.port("a"));
        let bind = || Listener::bind_ip(&port, "192.0.2.50:7471".parse().unwrap());
        let node = bound(&server, Interface::builder(&port).mode(mode));
        assert_eq!(leased(&node).as_deref(), Some("192.0.2.50/24"));
        server.0.reaches(&node, "192.0.2.50", 100);
        node.reaches(&server.0, "198.51.100.7", 100);
        assert!(server.finds_in_ats(&rig, "192.0.2.50"));
        bind().unwrap();

        for _ in 0..3 {
            let renewal = server.expect(REQUEST);
            assert_eq!(renewal.destination(), [192, 0, 2, 1]);
            server.answer(&renewal, ACK, 50);
        }
        let renewed = rig.runtime().now();
        assert_eq!(server.expect(REQUEST).destination(), [192, 0, 2, 1]);
        assert_eq!(server.expect(REQUEST).destination(), EVERYONE);
        assert!(leased(&node).is_some());
        server.expect(DISCOVER);
        assert!((rig.runtime().now() - renewed).abs_diff(SECOND * 100) < SECOND);

        assert_eq!(leased(&node), None);
        assert!(matches!(node.interface.status(), Status::WaitingForLease { .. }));
        assert!(!server.finds_in_ats(&rig, "192.0.2.50"));
        assert!(matches!(bind().unwrap_err().cause(), Cause::ForeignAddress { .. }));
        let stranger = Node::new(&rig.port("b"), 2, mode);
        stranger.packets.send(&stranger.packet("192.0.2.50", 100)).unwrap();
        assert_eq!(node.packets.receive(SECOND * 10).unwrap(), None);
        let counters = node.stop();
        assert_eq!((counters.accepted, counters.received), (1, 1), "DHCP is not counted");
    }
}

#[test]
fn the_client_identifier_is_the_ports_across_restarts() {
    let rig = Rig::new();
    let server = Server::new(&rig, Mode::Datagram);
    let (a, b) = (rig.port("a"), rig.port("b"));
    let [first, again, other] = [&a, &a, &b].map(|port| {
        let _node = client(Interface::builder(port));
        server.lease(50)
    });
    assert_eq!(first[12..], a.gid(0).unwrap().0[8..]);
    assert!(first == again && first != other);
}

#[test]
fn an_address_in_use_is_declined_and_another_is_taken() {
    let rig = Rig::new();
    let server = Server::new(&rig, Mode::Datagram);
    let owner = Node::new(&rig.port("owner"), 50, Mode::Datagram);
    let node = client(Interface::builder(&rig.port("a")));
    server.lease(50);
    assert_eq!(server.expect(DECLINE).option(50), [192, 0, 2, 50]);
    assert_eq!(leased(&node), None);
    server.lease(51);
    node.interface.wait_up(PATIENCE).unwrap();
    server.0.reaches(&node, "192.0.2.51", 100);
    while owner.packets.receive(MOMENT).unwrap().is_some() {}
    server.0.reaches(&owner, "192.0.2.50", 100);
}

#[test]
fn a_lease_is_verified_after_a_pulled_cable_and_replaced_if_it_is_refused() {
    let rig = Rig::new();
    let server = Server::new(&rig, Mode::Datagram);
    let node = bound(&server, Interface::builder(&rig.port("a")));
    let replug = || {
        rig.testbed.fabric().set_cable("a", false).unwrap();
        rig.runtime().sleep(SECOND * 5);
        assert!(leased(&node).is_some());
        rig.testbed.fabric().set_cable("a", true).unwrap();
        let request = server.expect(REQUEST);
        assert_eq!(request.option(50), [192, 0, 2, 50]);
        request
    };
    server.answer(&replug(), ACK, 50);
    server.0.reaches(&node, "192.0.2.50", 100);

    server.answer(&replug(), NAK, 0);
    server.lease(51);
    node.interface.wait_up(PATIENCE).unwrap();
    server.0.reaches(&node, "192.0.2.51", 100);
    assert!(server.finds_in_ats(&rig, "192.0.2.51") && !server.finds_in_ats(&rig, "192.0.2.50"));
}

#[test]
fn fixed_addresses_work_while_no_server_answers() {
    let rig = Rig::new();
    let node = client(describe(&rig.port("a"), 50, Mode::Datagram));
    let error = node.interface.wait_up(PATIENCE).unwrap_err().to_string();
    assert!(error.contains("waiting for a DHCP server"), "{error}");
    Node::new(&rig.port("b"), 2, Mode::Datagram).reaches(&node, "192.0.2.50", 100);
}

#[test]
fn a_named_gateway_goes_before_the_servers_router() {
    let rig = Rig::new();
    let (server, port) = (Server::new(&rig, Mode::Datagram), rig.port("a"));
    let through = |gateway| Interface::builder(&port).gateway(ip(gateway));
    let node = bound(&server, through("192.0.2.2"));
    node.reaches(&Node::new(&rig.port("b"), 2, Mode::Datagram), "198.51.100.7", 100);
    for builder in [through("224.0.0.1"), through("192.0.2.2").gateway(ip("192.0.2.3"))] {
        assert!(matches!(builder.dhcp().start(), Err(Error::Invalid(_))));
    }
}
