//! IP addresses on InfiniBand.

use std::net::IpAddr;
use std::sync::Arc;

use ferrib::cm::internal::{Answer, Resolved, Resolver, add_resolver};
use ferrib::cm::{Advertisement, Ats};
use ferrib::mad::MadPort;
use ferrib::wire::internal::ComponentMask;
use ferrib::wire::mad::Text;
use ferrib::wire::mad::sa::{Query, ServiceRecord};
use ferrib::wire::{Gid, Guid, PKey};
use ferrib_sim::internal::FabricExt;

use super::*;

pub const PRIMARY: u64 = 0x1000_0CE1_0041_5453;

fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

/// Stores a record of 192.0.2.`host` as another stack would, and leaves it there.
pub fn plant(port: &Port, id: u64, gid: Gid, pkey: u16, host: u8) {
    let mut record =
        ServiceRecord::new().with_id(ServiceId(id)).with_gid(gid).with_pkey(PKey(pkey));
    record.set_lease(u32::MAX).set_name(Text::new("DAPL Address Translation Service"));
    record.set_data8([0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 192, 0, 2, host]);
    MadPort::open(port)
        .unwrap()
        .sa()
        .unwrap()
        .set(Query::masked(record, 0x78_0057))
        .wait()
        .unwrap();
}

fn stored(port: &Port) -> Vec<(u64, u16)> {
    let table = MadPort::open(port).unwrap().sa().unwrap().table(Query::<ServiceRecord>::new());
    let mut all: Vec<_> = table.wait().unwrap().iter().map(|it| (it.id().0, it.pkey().0)).collect();
    all.sort_unstable();
    all
}

/// A scene whose connector names the server by `to`.
fn scene_by_ip(rig: &Rig, to: &str) -> Scene {
    let scene = Scene::new(rig);
    let listener = Listener::bind_ip(&scene.server, address("0.0.0.0:7471")).unwrap();
    Scene { listener, connector: Connector::new(&scene.client, address(to)), ..scene }
}

#[test]
fn several_addresses_of_both_families_resolve_in_both_directions() {
    let rig = Rig::new();
    let (a, b) = (rig.port("a"), rig.port("b"));
    let (owner, asker, gid) = (Ats::open(&a).unwrap(), Ats::open(&b).unwrap(), a.gid(0).unwrap());
    let addresses = ["192.0.2.9", "2001:db8::1", "192.0.2.1"].map(ip);
    let [first, second, third] = addresses.map(|address| owner.register(address).unwrap());
    assert_eq!(stored(&b), [0, 1, 2].map(|index| (PRIMARY + index, 0xffff)));
    assert_eq!(asker.addresses(gid).unwrap(), addresses);
    assert!(addresses.into_iter().all(|address| asker.resolve(address).unwrap() == [gid]));
    owner.register(first.address()).unwrap().unregister().unwrap();
    assert_says(owner.register(ip("224.0.0.1")).unwrap_err(), &["cannot register 224.0.0.1"]);

    second.unregister().unwrap();
    drop(third);
    rig.runtime().sleep(seconds(1));
    assert_eq!(asker.addresses(gid).unwrap(), addresses[..1]);
    assert_says(asker.resolve(addresses[1]).unwrap_err(), &["2001:db8::1", "no ATS record"]);
}

#[test]
fn a_connection_by_address_goes_through_ats() {
    for (client_ip, to) in [("192.0.2.2", "192.0.2.1:7471"), ("2001:db8::2", "[2001:db8::1]:7471")]
    {
        let rig = Rig::new();
        let mut scene = scene_by_ip(&rig, to);
        let missing = scene.connector.connect(&end(&scene.client).qp).unwrap_err();
        assert_says(&missing, &[to, "ferrib ats register"]);

        let _server_ip = Ats::open(&scene.server).unwrap().register(address(to).ip()).unwrap();
        let _client_ip = Ats::open(&scene.client).unwrap().register(ip(client_ip)).unwrap();
        scene.connector = scene.connector.private_data(&[7; 56]);
        let [(mut client, connected), (mut server, accepted)] = scene.connect();
        assert_eq!(connected.peer().address(), Some(address(to)));
        assert_eq!(accepted.peer().address().unwrap().ip(), ip(client_ip));
        assert_eq!(accepted.private_data(), [7; 56]);
        assert_delivers(&mut client, &mut server);
    }
}

#[test]
fn a_filer_that_registered_under_pkey_0_is_reached_with_no_option() {
    let rig = Rig::new();
    let scene = scene_by_ip(&rig, "192.0.2.1:7471");
    let _owner = own(&scene.server, "192.0.2.1");
    plant(&scene.server, PRIMARY, scene.server.gid(0).unwrap(), 0, 1);
    let [(mut client, connected), (mut server, _accepted)] = scene.connect();
    assert_eq!(connected.peer().pkey(), PKey::DEFAULT);
    assert_delivers(&mut client, &mut server);
}

#[test]
fn an_option_registers_under_pkey_0() {
    let rig = Rig::new();
    let port = rig.port("a");
    let registration = Ats::open(&port).unwrap().pkey(PKey(0)).register(ip("192.0.2.1")).unwrap();
    assert_eq!(stored(&port), [(PRIMARY, 0)]);
    registration.unregister().unwrap();
    assert_eq!(stored(&port), []);
}

#[test]
fn records_of_dead_ports_and_earlier_programs_do_no_harm() {
    let rig = Rig::new();
    let scene = scene_by_ip(&rig, "192.0.2.1:7471");
    let (gid, dead) = (scene.server.gid(0).unwrap(), Gid::link_local(Guid(1)));
    plant(&scene.client, PRIMARY, dead, 0xffff, 1);
    plant(&scene.server, PRIMARY + 5, gid, 0xffff, 77);
    let ats = Ats::open(&scene.server).unwrap();
    let addresses = ["192.0.2.8", "192.0.2.1"].map(ip);
    let _registrations = addresses.map(|address| ats.register(address).unwrap());
    assert_eq!(ats.addresses(gid).unwrap(), addresses);
    assert_eq!(ats.resolve(addresses[1]).unwrap(), [dead, gid]);
    let [(_, connected), _] = scene.connect();
    assert_eq!(connected.peer().gid(), gid);
}

#[test]
fn a_claimant_that_is_silent_or_lacks_the_service_gives_way_to_the_next() {
    let rig = Rig::new();
    let scene = scene_by_ip(&rig, "192.0.2.1:7471");
    let [silent, idle] = ["silent", "idle"].map(|node| rig.port(node));
    let _cm = Listener::bind(&idle, SERVICE).unwrap();
    let _owner = own(&scene.server, "192.0.2.1");
    for (index, port) in (0..).zip([&silent, &idle, &scene.server]) {
        plant(&scene.client, PRIMARY + index, port.gid(0).unwrap(), 0xffff, 1);
    }
    let [(mut client, connected), (mut server, _accepted)] = scene.connect();
    assert_eq!(connected.peer().gid(), scene.server.gid(0).unwrap());
    assert_delivers(&mut client, &mut server);

    let Scene { listener, connector, client, server: _server } = scene;
    drop(listener);
    assert!(connector.connect(&end(&client).qp).unwrap_err().is_timeout());
}

#[test]
fn a_wildcard_service_takes_nothing_for_an_address_that_its_port_has_lost() {
    let rig = Rig::new();
    let former = rig.port("former");
    let (any, datagrams) = (address("0.0.0.0:7471"), end_of_kind(&former, QpKind::Datagram));
    let listener = Listener::bind_ip(&former, any).unwrap();
    let _advertisement = Advertisement::bind_ip(&datagrams.qp, any, &[]).unwrap();
    let scene = scene_by_ip(&rig, "192.0.2.1:7471");
    plant(&former, PRIMARY, former.gid(0).unwrap(), 0xffff, 1);
    assert_says(scene.connector.locate().unwrap_err(), &["no such service"]);

    let ats = Ats::open(&scene.server).unwrap();
    let _registrations = ["192.0.2.8", "192.0.2.1"].map(|it| ats.register(ip(it)).unwrap());
    assert_eq!(ats.resolve(ip("192.0.2.1")).unwrap()[0], former.gid(0).unwrap());
    let [(_, connected), _] = scene.connect();
    assert_eq!(connected.peer().gid(), scene.server.gid(0).unwrap());
    assert!(listener.poll().unwrap().is_none());
}

#[test]
fn a_listener_gets_only_an_address_that_its_port_has() {
    let rig = Rig::new();
    let (port, other) = (rig.port("a"), rig.port("b"));
    let bind = |text: &str| Listener::bind_ip(&port, address(text));
    let _theirs = Ats::open(&other).unwrap().register(ip("192.0.2.2")).unwrap();
    let ours = Ats::open(&port).unwrap().register(ip("192.0.2.1")).unwrap();
    for text in ["192.0.2.1:1", "[::ffff:192.0.2.1]:1", "0.0.0.0:1", "[::]:1"] {
        bind(text).unwrap();
    }
    ours.unregister().unwrap();
    for text in ["192.0.2.1:1", "192.0.2.2:1"] {
        let error = bind(text).unwrap_err();
        assert_says(&error, &["does not have the address", "register it"]);
        assert_eq!(std::io::Error::from(error).kind(), std::io::ErrorKind::AddrNotAvailable);
    }
}

#[test]
fn an_address_that_no_host_can_have_is_refused_wherever_it_is_given() {
    let rig = Rig::new();
    let port = rig.port("a");
    let (ats, end) = (Ats::open(&port).unwrap(), end(&port));
    for (text, reason) in
        [("127.0.0.1", "loopback"), ("255.255.255.255", "broadcast"), ("ff02::1", "multicast")]
    {
        let address = SocketAddr::new(ip(text), 1);
        assert_says(ats.register(ip(text)).unwrap_err(), &[reason]);
        assert_says(ats.resolve(ip(text)).unwrap_err(), &[reason]);
        assert_says(Listener::bind_ip(&port, address).unwrap_err(), &[reason]);
        assert_says(Connector::new(&port, address).connect(&end.qp).unwrap_err(), &[reason]);
    }
}

#[test]
fn a_registration_that_nobody_awaits_does_not_keep_the_adapter_open() {
    let rig = Rig::new();
    let port = rig.port("a");
    rig.testbed.fabric().drop_packets(|_| true);
    drop(
        ferrib::cm::internal::begin_registration(&Ats::open(&port).unwrap(), ip("192.0.2.1"))
            .unwrap(),
    );
    rig.runtime().sleep(seconds(1));
    drop(port);
    rig.testbed.fabric().link("a").unwrap();
}

struct Table(IpAddr, Gid);

impl Resolver for Table {
    fn resolve(&self, address: IpAddr, _: Option<PKey>, answer: Answer) {
        let found = Resolved { gid: self.1, fallbacks: Vec::new(), pkey: None, source: None };
        answer((address == self.0).then_some(found).ok_or("not in the table".into()));
    }

    fn has_address(&self, address: IpAddr) -> bool {
        address == self.0
    }
}

/// Gives `port` an address, with no record in ATS.
fn own(port: &Port, address: &str) -> Arc<Table> {
    let table = Arc::new(Table(ip(address), port.gid(0).unwrap()));
    add_resolver(port, &table).unwrap();
    table
}

#[test]
fn other_resolvers_are_asked_after_ats_for_as_long_as_they_live() {
    let rig = Rig::new();
    let scene = scene_by_ip(&rig, "192.0.2.1:7471");
    let _owner = own(&scene.server, "192.0.2.1");
    let table = |text| Arc::new(Table(ip(text), scene.server.gid(0).unwrap()));
    let (other, right) = (table("192.0.2.5"), table("192.0.2.1"));
    [&other, &right].into_iter().for_each(|it| _ = add_resolver(&scene.client, it).unwrap());
    let [(_, connected), _] = scene.connect();
    assert_eq!(connected.peer().gid(), right.1);
    drop(right);
    let error = scene.connector.connect(&end(&scene.client).qp).unwrap_err();
    assert_says(&error, &["the SA has no ATS record", "; not in the table"]);
}
