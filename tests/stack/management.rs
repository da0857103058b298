//! Requests and agents of any class, SMPs, ping and counters.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use ferrib::mad::internal::{Agent, Context, MadPortExt};
use ferrib::mad::ping::{self, Responder};
use ferrib::mad::{
    Address, Claim, Counters, Error, MadPort, Message, Partitions, Received, Sa, SubnetManager,
};
use ferrib::sim::{Fabric, Profile};
use ferrib::verbs::Port;
use ferrib::verbs::runtime::Runtime;
use ferrib::wire::internal::vendor::{OPENIB_OUI, Sysstat};
use ferrib::wire::mad::sa::{NodeRecord, PathRecord, Query};
use ferrib::wire::mad::smp::{Capabilities, NodeInfo, NodeType};
use ferrib::wire::mad::{Class, Mad, Method, Status};
use ferrib::wire::packet::{LinkLayer, Packet};
use ferrib::wire::{Lid, PKey};
use ferrib_sim::internal::{Fault, ProfileExt, When};

use crate::rig::{PATIENCE, Rig, noise};
use crate::subnet_manager::{plug, unmanaged};

const VENDOR: Class = Class::new(0x40);
const OUI: u32 = 0x12_3456;

pub fn mad(port: &Port) -> MadPort {
    MadPort::open(port).unwrap()
}

pub fn sa(port: &Port) -> Sa {
    mad(port).sa().unwrap()
}

fn address(port: &Port) -> Address {
    Address::from_lid(port.attributes().unwrap().lid)
}

fn recorded(layer: LinkLayer) -> Rig {
    Rig::on(Fabric::builder().runtime(Runtime::virtual_time(1)).layer(layer).record(true))
}

#[test]
fn vendor_agent_gets_and_sends_long_messages() {
    Rig::every_way(|rig| {
        let (a, b) = (rig.port("a"), rig.port("b"));
        let requests = mad(&b).listen(Claim::vendor(VENDOR, OUI)).unwrap();
        let header = Mad::with_header(VENDOR, Method::SET, 1).with_oui(OUI);
        let pending = mad(&a).request(&address(&b), Message::long(header, noise(10_000, 1)));
        let request = requests.wait(PATIENCE).unwrap().unwrap();
        assert_eq!(request.message().data(), noise(10_000, 1));
        let response = Message::long(request.mad().response(Status::OK), noise(20_001, 2));
        mad(&b).send(request.source(), response).unwrap();
        assert_eq!(pending.wait().unwrap().message().data(), noise(20_001, 2));
    });
}

#[test]
fn requests_have_one_agent_at_a_time() {
    let rig = Rig::new();
    let port = mad(&rig.port("a"));
    let first = port.listen(Claim::vendor(VENDOR, OUI).methods([Method::GET])).unwrap();
    port.listen(Claim::vendor(VENDOR, OUI).methods([Method::SET])).unwrap();
    port.listen(Claim::vendor(VENDOR, OUI + 1)).unwrap();
    assert!(matches!(port.listen(Claim::class(VENDOR)), Err(Error::Claimed(VENDOR))));
    drop(first);
    port.listen(Claim::class(VENDOR)).unwrap();
}

#[test]
fn class_that_nobody_serves_is_refused_at_once() {
    let rig = Rig::new();
    let (a, b) = (mad(&rig.port("a")), mad(&rig.port("b")));
    let start = rig.runtime().now();
    for (class, method) in
        [(VENDOR, Method::GET), (Class::DEVICE, Method::SET), (Class::SA, Method::GET)]
    {
        let refusal = a.request(&address(b.port()), Mad::with_header(class, method, 0x10)).wait();
        assert_eq!(refusal.unwrap_err().status(), Some(Status::UNSUPPORTED), "{class}");
    }
    assert!(rig.runtime().now() - start < Duration::from_millis(100));
}

#[test]
fn smps_go_by_route_and_by_lid() {
    let rig = Rig::new();
    let (a, b) = (rig.port("a"), rig.port("b"));
    let ask = |to, smp| mad(&a).request(&to, smp).wait().map(|it| it.mad().attribute::<NodeInfo>());
    let directed = |route: &[u8]| {
        ask(
            Address::DIRECTED,
            *Mad::request::<NodeInfo>(Class::SMP_DIRECTED, Method::GET).set_route(route),
        )
    };
    assert_eq!(directed(&[]).unwrap().port_guid(), a.attributes().unwrap().guid);
    let switch = directed(&[1]).unwrap();
    assert_eq!(switch.node_type(), NodeType::SWITCH);
    let by_lid = ask(address(&b), Mad::request::<NodeInfo>(Class::SMP_LID, Method::GET)).unwrap();
    assert_eq!(by_lid.port_guid(), b.attributes().unwrap().guid);
    assert_eq!(directed(&[1, switch.local_port() + 1]).unwrap(), by_lid);
    assert!(matches!(directed(&[2]), Err(Error::Unsendable { .. })));
}

#[test]
fn down_port_missing_manager_and_silent_sa_are_three_errors() {
    let fabric = unmanaged();
    let (port, runtime) = (plug(&fabric, "a"), fabric.runtime());
    let fail = || {
        runtime.sleep(Duration::from_secs(1));
        let start = runtime.now();
        let error = sa(&port).table(Query::<NodeRecord>::new()).wait().unwrap_err();
        (error, (runtime.now() - start).as_secs())
    };
    assert!(matches!(fail(), (Error::NoSubnetManager { .. }, 0)));
    let manager = SubnetManager::start(&plug(&fabric, "sm")).unwrap();
    port.wait_active(PATIENCE).unwrap();
    drop(manager);
    assert!(matches!(fail(), (Error::SaSilent { .. }, 7)));
    fabric.set_cable("a", false).unwrap();
    assert!(matches!(fail(), (Error::PortDown { .. }, 0)));
}

#[test]
fn each_partition_is_used_with_our_own_membership() {
    let rig = recorded(LinkLayer::InfiniBand);
    let [a, full, limited] = ["a", "full", "limited"].map(|node| rig.port(node));
    let guid = |port: &Port| port.attributes().unwrap().guid;
    let partitions = Partitions::default()
        .port(guid(&a), [0x8001, 0x7fff, 0x0123].map(PKey))
        .port(guid(&full), [0x7fff, 0x8123].map(PKey))
        .port(guid(&limited), [0x7fff, 0x0123].map(PKey));
    rig.testbed.manager().unwrap().set_partitions(partitions).wait().unwrap();
    let _responder = Responder::start(&mad(&full)).unwrap();
    let path = |to: &Port| {
        let query = Query::new().with(PathRecord::DGID, to.gid(0).unwrap());
        sa(&a).path_for(query.with(PathRecord::PKEY, PKey(0x0123))).wait()
    };

    rig.testbed.fabric().take_packets();
    ping::ping(&mad(&a), &Address::from(&path(&full).unwrap()), PATIENCE).wait().unwrap();
    let packets = rig.testbed.fabric().take_packets();
    let headers =
        packets.iter().map(|it| Packet::parse(LinkLayer::InfiniBand, it.bytes()).unwrap().bth);
    let pkeys: Vec<_> =
        headers.filter(|bth| bth.dest_qp().get() == 1).map(|bth| bth.pkey().get()).collect();
    assert_eq!(pkeys, [0x7fff, 0xffff, 0x0123, 0x8123]);

    let error = path(&limited).unwrap_err().to_string();
    assert!(error.contains("limited membership"), "{error}");
    let outside = ping::ping(&mad(&a), &address(&full).with_pkey(PKey(0x8002)), PATIENCE).wait();
    assert!(matches!(outside, Err(Error::NoPartition { .. })));
}

#[test]
fn ping_and_system_status_name_this_host() {
    let rig = Rig::new();
    let (a, b) = (mad(&rig.port("a")), mad(&rig.port("b")));
    let (responder, to) = (Responder::start(&b).unwrap(), address(b.port()));
    let host = std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap();
    assert!(ping::ping(&a, &to, PATIENCE).wait().unwrap().starts_with(host.trim()));
    for (topic, start) in [(Sysstat::HOST, host.trim()), (Sysstat::CPU, "cpu 0: model")] {
        let request = Mad::with_header(Class::SYSSTAT, Method::GET, topic.get());
        let response = a.request(&to, request.with_oui(OPENIB_OUI)).wait().unwrap();
        assert!(response.data().starts_with(start.as_bytes()), "{topic}");
    }
    drop(responder);
    assert_eq!(
        ping::ping(&a, &to, PATIENCE).wait().unwrap_err().status(),
        Some(Status::UNSUPPORTED)
    );
}

#[test]
fn counters_count_each_packet() {
    for profile in [Profile::default(), Profile::default().capability("vport_counters", 0)] {
        let rig = Rig::new();
        let (a, b) = (mad(&rig.port("a")), mad(&rig.port_with("b", profile)));
        let before = Counters::local(&b).unwrap();
        for _ in 0..10 {
            ping::ping(&a, &address(b.port()), PATIENCE).wait().unwrap_err();
        }
        let after = Counters::local(&b).unwrap();
        assert_eq!(after.received_packets() - before.received_packets(), 10);
        // From the LRH to the ICRC, a MAD's packet has 288 bytes.
        assert_eq!(after.transmitted_bytes() - before.transmitted_bytes(), 10 * 288);
        let remote = Counters::read(&a, &address(b.port()), 0).unwrap();
        assert_eq!(remote.received_packets() - after.received_packets(), 3);
    }
}

#[test]
fn firmware_serves_counters_without_a_qp1() {
    let rig = Rig::new();
    let (a, b) = (mad(&rig.port("a")), rig.port("b"));
    assert!(Counters::read(&a, &address(&b), 1).unwrap().received_packets() > 0);
}

#[test]
fn virtual_function_reaches_the_sa_with_a_grh() {
    let rig = Rig::new();
    let (a, b) = (rig.port_with("a", Profile::default().virtual_function(true)), rig.port("b"));
    assert!(a.attributes().unwrap().grh_required);
    let _responder = Responder::start(&mad(&b)).unwrap();
    let path = sa(&a).path(b.gid(0).unwrap()).wait().unwrap();
    ping::ping(&mad(&a), &Address::from(&path), PATIENCE).wait().unwrap();
}

#[test]
fn ethernet_port_refuses_what_needs_infiniband_and_sends_nothing() {
    let rig = recorded(LinkLayer::Ethernet);
    let port = mad(&rig.port("a,ip=192.0.2.1/24"));
    rig.runtime().sleep(Duration::from_secs(10));
    rig.testbed.fabric().take_packets();
    let start = rig.runtime().now();
    let smp = Mad::request::<NodeInfo>(Class::SMP_DIRECTED, Method::GET);
    let errors = [
        port.sa().unwrap_err(),
        port.request(&Address::DIRECTED, smp).wait().unwrap_err(),
        port.listen(Claim::class(Class::SMP_LID)).unwrap_err(),
        SubnetManager::start(port.port()).unwrap_err(),
        ping::ping(&port, &Address::from_lid(4.into()), PATIENCE).wait().unwrap_err(),
    ];
    for error in errors {
        assert!(error.to_string().contains("is Ethernet"), "{error}");
    }
    assert!(rig.runtime().now() - start < Duration::from_millis(100));
    assert_eq!(rig.testbed.fabric().take_packets().len(), 0);
}

#[test]
fn ping_and_counters_work_on_ethernet() {
    for (ours, theirs) in [("192.0.2.1/24", "192.0.2.2/24"), ("2001:db8::1/64", "2001:db8::2/64")] {
        let rig = recorded(LinkLayer::Ethernet);
        let (a, b) = (rig.port(&format!("a,ip={ours}")), rig.port(&format!("b,ip={theirs}")));
        let (_responder, to) =
            (Responder::start(&mad(&b)).unwrap(), Address::from_gid(b.gid(0).unwrap()));
        ping::ping(&mad(&a), &to, PATIENCE).wait().unwrap();
        let received = || Counters::read(&mad(&a), &to, 0).unwrap().received_packets();
        let before = received();
        assert_eq!(received() - before, 3);
    }
}

#[test]
fn requests_fail_once_and_promptly_when_the_adapter_vanishes() {
    let (rig, profile) = (Rig::new(), Profile::default());
    let monitor = profile.monitor();
    let port = mad(&rig.port_with("a", profile));
    let requests = port.listen(Claim::class(VENDOR)).unwrap();
    let ping = || ping::ping(&port, &Address::from_lid(999.into()), PATIENCE);
    let pending: Vec<_> = (0..100).map(|_| ping()).collect();
    rig.runtime().sleep(Duration::from_millis(1));
    monitor.inject(Fault::Vanish, When::Now);
    let start = rig.runtime().now();
    for outcome in
        pending.into_iter().map(|it| it.wait()).chain(std::iter::once_with(|| ping().wait()))
    {
        assert!(matches!(outcome, Err(Error::Verbs(_))), "{outcome:?}");
    }
    assert!(matches!(requests.wait(PATIENCE), Err(Error::Stopped)));
    assert!(rig.runtime().now() - start < Duration::from_secs(5));
}

#[test]
fn a_request_may_be_waited_for_as_long_as_its_retry_says() {
    let rig = Rig::new();
    let (port, nobody) = (MadPort::open(&rig.port("a")).unwrap(), Address::from_lid(Lid(99)));
    let error = ping::ping(&port, &nobody, Duration::from_secs(700)).wait().unwrap_err();
    assert!(matches!(error, Error::NoAnswer { waited, .. } if waited.as_secs() == 700), "{error}");
}

#[test]
fn claims_and_requests_that_cannot_work_are_refused() {
    let rig = Rig::new();
    let port = mad(&rig.port("a"));
    for claim in [
        Claim::vendor(Class::PERF, OUI),
        Claim::vendor(VENDOR, 1 << 24),
        Claim::class(VENDOR).methods([Method::GET_RESPONSE]),
    ] {
        assert!(matches!(port.listen(claim), Err(Error::BadClaim { .. })), "{claim:?}");
    }
    let response = Mad::with_header(VENDOR, Method::GET_RESPONSE, 1);
    let mut refused = port.request(&address(port.port()), response);
    assert!(matches!(refused.poll(), Some(Err(Error::Unsendable { .. }))));
}

#[test]
fn capabilities_that_the_firmware_refuses_once_are_changed_later() {
    let (rig, profile) = (Rig::new(), Profile::default());
    let monitor = profile.monitor();
    let port = rig.port_with("a", profile);
    let wanted = Arc::new(Mutex::new(Capabilities::empty()));
    let agent = mad(&port).serve(Claim::class(VENDOR), Advertiser(wanted.clone())).unwrap();
    rig.runtime().sleep(Duration::from_secs(1));
    for capabilities in [Capabilities::DEVICE_MANAGEMENT, Capabilities::empty()] {
        monitor.inject(Fault::Refuse(ferrib_sim::internal::Status::InternalError), When::Now);
        *wanted.lock().unwrap() = capabilities;
        agent.wake();
        for (pause, is_changed) in [(100, false), (2000, true)] {
            rig.runtime().sleep(Duration::from_millis(pause));
            let mask = port.attributes().unwrap().capabilities & Capabilities::DEVICE_MANAGEMENT;
            assert_eq!(mask == capabilities, is_changed);
        }
    }
}

struct Advertiser(Arc<Mutex<Capabilities>>);

impl Agent for Advertiser {
    fn receive(&mut self, _: &mut Context<'_>, _: Received) {}

    fn step(&mut self, cx: &mut Context<'_>) -> Option<std::time::Instant> {
        cx.advertise(*self.0.lock().unwrap());
        None
    }
}
