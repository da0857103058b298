//! The SA client against the embedded SA.

use std::time::Duration;

use ferrib::mad::{Claim, Partitions, Retry};
use ferrib::verbs::internal;
use ferrib::verbs::{Address, GlobalRoute, Port, QpKind, SendRequest};
use ferrib::wire::internal::{
    InformInfoRecord, LinearForwardingRecord, MulticastForwardingRecord, SmInfoRecord,
    capabilities_notice, gid_notice, link_state_notice,
};
use ferrib::wire::mad::sa::*;
use ferrib::wire::mad::smp::{Capabilities, NodeInfo, PhysicalState, PortInfo, PortState, SmState};
use ferrib::wire::mad::{Class, Mad, Method, Notice, Status, Text, Trap};
use ferrib::wire::{Gid, Guid, Mtu, PKey, QKey, Qpn, ServiceId};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;

use crate::management::{mad, sa};
use crate::rig::{End, PATIENCE, Rig};

fn gid(port: &Port) -> Gid {
    port.gid(0).unwrap()
}

fn service(port: &Port, id: u64) -> Query<ServiceRecord> {
    let query =
        Query::new().with(ServiceRecord::ID, ServiceId(id)).with(ServiceRecord::GID, gid(port));
    query.with(ServiceRecord::PKEY, PKey::DEFAULT).with(ServiceRecord::NAME, Text::new("test"))
}

pub fn new_group() -> Query<McMemberRecord> {
    let query = Query::new().with(McMemberRecord::QKEY, QKey(5)).with(McMemberRecord::SL, 0);
    let query = query.with(McMemberRecord::PKEY, PKey::DEFAULT).with(McMemberRecord::FLOW_LABEL, 0);
    query.with(McMemberRecord::TRAFFIC_CLASS, 0)
}

#[test]
fn records_describe_the_fabric() {
    let rig = Rig::new();
    let (a, b) = (rig.port("a"), rig.port("b"));
    let (sa, b) = (sa(&a), b.attributes().unwrap());
    assert_eq!(sa.table(Query::<NodeRecord>::new()).wait().unwrap().len(), 4);
    let node = sa.get(Query::new().with(NodeRecord::INFO.then(NodeInfo::PORT_GUID), b.guid));
    assert_eq!(node.wait().unwrap().lid(), b.lid);
    let port = sa.get(Query::new().with(PortInfoRecord::LID, b.lid)).wait().unwrap();
    assert_eq!((port.port(), port.info().state()), (1, b.state));
    let managers = sa.ports_with(Capabilities::SM).wait().unwrap();
    assert_eq!(managers.iter().map(PortInfoRecord::lid).collect::<Vec<_>>(), [b.sm_lid]);
    assert_eq!(
        sa.get(Query::<SmInfoRecord>::new()).wait().unwrap().info().state(),
        SmState::MASTER
    );
    assert_eq!(sa.table(Query::<PathRecord>::new()).wait().unwrap().len(), 16);

    let link = sa.get(Query::new().with(LinkRecord::FROM_LID, b.lid)).wait().unwrap();
    let routes = sa.get(Query::<LinearForwardingRecord>::new()).wait().unwrap();
    assert_eq!(routes.table().ports()[usize::from(b.lid.get())], link.to_port());
    let many = sa.get(Query::<NodeRecord>::new()).wait().unwrap_err();
    assert_eq!(many.status(), Some(Status::TOO_MANY_RECORDS));
}

#[test]
fn path_follows_the_query() {
    let rig = Rig::new();
    let (a, b) = (rig.port("a"), rig.port("b"));
    let query =
        Query::new().with(PathRecord::DGID, gid(&b)).with(PathRecord::MTU, Some(Mtu::Bytes2048));
    let path = sa(&a).path_for(query.with(PathRecord::MTU_SELECTOR, Selector::LESS)).wait();
    assert_eq!(path.unwrap().mtu(), Some(Mtu::Bytes1024));
    let error = sa(&a).path(Gid::link_local(Guid(1))).wait().unwrap_err().to_string();
    assert!(error.starts_with("the SA knows no path to fe80::1"), "{error}");
}

#[test]
fn attribute_offset_zero_is_one_record_to_get_and_none_to_get_table() {
    let rig = Rig::new();
    let (a, manager) = (rig.port("a"), rig.port("manager"));
    let requests = mad(&manager).listen(Claim::class(Class::SA)).unwrap();
    redirect_to(&a, &manager);
    let answer = || {
        let request = requests.wait(PATIENCE).unwrap().unwrap();
        let record = NodeRecord::new().with_lid(77.into());
        let response = request.mad().response(Status::OK).with_attribute(&record);
        mad(&manager).send(request.source(), response.with_attribute_offset(0)).unwrap();
    };
    let (one, all) =
        (sa(&a).get(Query::<NodeRecord>::new()), sa(&a).table(Query::<NodeRecord>::new()));
    answer();
    answer();
    assert_eq!((one.wait().unwrap().lid().get(), all.wait().unwrap().len()), (77, 0));
}

/// Tells `port` that its subnet manager is at `manager`.
pub fn redirect_to(port: &Port, manager: &Port) {
    let smp = |method| Mad::request::<PortInfo>(Class::SMP_DIRECTED, method).with_modifier(1);
    let ask = |smp| *mad(port).request(&ferrib::mad::Address::DIRECTED, smp).wait().unwrap().mad();
    let mut info: PortInfo = ask(smp(Method::GET)).attribute();
    info.set_state(PortState::NO_CHANGE).set_physical_state(PhysicalState::NO_CHANGE);
    info.set_sm_lid(manager.attributes().unwrap().lid).set_client_reregister(true);
    ask(smp(Method::SET).with_attribute(&info));
    port.device().runtime().sleep(Duration::from_millis(10));
}

#[test]
fn service_lasts_as_long_as_its_lease() {
    let rig = Rig::new();
    let (a, b) = (rig.port("a"), rig.port("b"));
    let ids = || {
        let records = sa(&b).table(Query::new().with(ServiceRecord::NAME, Text::new("test")));
        records.wait().unwrap().iter().map(|record| record.id().get()).collect::<Vec<_>>()
    };
    let [first, twin, second] =
        [1, 1, 2].map(|id| sa(&a).register(service(&a, id)).wait().unwrap());
    sa(&a).set(service(&a, 3).with(ServiceRecord::LEASE, 5)).wait().unwrap();
    twin.release().wait().unwrap();
    assert_eq!(ids(), [1, 2, 3]);
    first.release().wait().unwrap();
    assert_eq!(ids(), [2, 3]);
    drop(second);
    rig.runtime().sleep(Duration::from_secs(6));
    assert_eq!(ids(), []);
}

#[test]
fn records_return_with_the_cable() {
    let rig = Rig::new();
    let (a, b) = (rig.port("a"), rig.port("b"));
    let _lease = sa(&a).register(service(&a, 1)).wait().unwrap();
    let counts = [false, true].map(|plugged| {
        rig.testbed.fabric().set_cable("a", plugged).unwrap();
        rig.runtime().sleep(Duration::from_secs(1));
        sa(&b).table(Query::<ServiceRecord>::new()).wait().unwrap().len()
    });
    assert_eq!(counts, [0, 1]);
}

#[test]
fn group_carries_datagrams_as_soon_as_it_is_joined() {
    let rig = Rig::new();
    let end = |node| End::new(rig.port(node), |pd| pd.queue_pair(QpKind::Datagram).qkey(QKey(5)));
    let (mut sender, mut receiver) = (end("a"), end("b"));
    let member =
        sa(&receiver.port).join(Gid::default(), JoinState::FULL, new_group()).wait().unwrap();
    let group = member.record();
    receiver.qp.control().attach_multicast(group.mgid()).unwrap();
    receiver.qp.post_receive(receiver.pd.buffer(100).unwrap(), 0).unwrap();
    let address = Address::new(group.mlid()).with_global(GlobalRoute::new(group.mgid()));
    let address = sender.pd.address_handle(&sender.port, &address).unwrap();
    sender
        .run(SendRequest::send_inline(b"all").to(&address, Qpn::MULTICAST, group.qkey()))
        .status()
        .unwrap();
    assert_eq!(receiver.done().bytes(), b"all");

    receiver.qp.control().detach_multicast(group.mgid()).unwrap();
    receiver.qp.post_receive(receiver.pd.buffer(100).unwrap(), 0).unwrap();
    let unheard = SendRequest::send_inline(b"all").to(&address, Qpn::MULTICAST, group.qkey());
    sender.run(unheard).status().unwrap();
    assert!(receiver.cq.wait(Duration::from_secs(1)).is_err());

    member.release().wait().unwrap();
    let groups = sa(&sender.port).table(Query::new().with(McMemberRecord::MGID, group.mgid()));
    assert_eq!(groups.wait().unwrap(), []);
    assert_eq!(
        sa(&sender.port).table(Query::<MulticastForwardingRecord>::new()).wait().unwrap(),
        []
    );
}

#[test]
fn leases_on_one_group_keep_what_each_other_needs_and_leave_nothing() {
    let rig = Rig::new();
    let (a, mgid) = (rig.port("a"), "ff12::1".parse().unwrap());
    let held = || {
        let query = Query::new().with(McMemberRecord::MGID, mgid);
        let records = sa(&a).table(query.with(McMemberRecord::PORT_GID, gid(&a))).wait().unwrap();
        records.first().map(|record| record.join_state().bits())
    };
    let join =
        |bits| sa(&a).join(mgid, JoinState::from_bits_retain(bits), new_group()).wait().unwrap();
    // OpenSM loses a group whose last member goes from 9 to 8, so 8 alone is never what is left.
    for (first, second, between) in
        [(1, 9, 9), (9, 1, 1), (1, 8, 9), (8, 1, 1), (3, 5, 5), (8, 8, 8)]
    {
        let [first, second] = [first, second].map(join);
        first.release().wait().unwrap();
        assert_eq!(held(), Some(between));
        second.release().wait().unwrap();
        assert_eq!(held(), None);
    }

    // After the SA has lost them, only the states of live leases come back.
    let [full, send_only] = [1, 8].map(join);
    full.release().wait().unwrap();
    for plugged in [false, true] {
        rig.testbed.fabric().set_cable("a", plugged).unwrap();
        rig.runtime().sleep(Duration::from_secs(1));
    }
    assert_eq!(held(), Some(8));
    send_only.release().wait().unwrap();
    assert_eq!(held(), None);
}

#[test]
fn a_port_can_report_only_on_itself() {
    let rig = Rig::new();
    let (a, b) = (rig.port("a"), rig.port("b"));
    let notices = sa(&a).subscribe(Trap::ANY).wait().unwrap();
    let (theirs, own) = (a.attributes().unwrap(), b.attributes().unwrap().lid);
    let is_relayed = |notice: Notice| {
        let trap = Mad::request::<Notice>(Class::SMP_LID, Method::TRAP).with_attribute(&notice);
        mad(&b).send(&ferrib::mad::Address::from_lid(theirs.sm_lid), trap).unwrap();
        notices.wait(Duration::from_secs(1)).unwrap().is_some()
    };
    let changed = |lid| capabilities_notice(lid, Capabilities::empty());
    for forged in [
        gid_notice(Trap::GID_OUT_OF_SERVICE, gid(&a)),
        gid_notice(Trap::GID_OUT_OF_SERVICE, gid(&a)).with_issuer_lid(own),
        gid_notice(Trap::GROUP_DELETED, "ff12::1".parse().unwrap()).with_issuer_lid(own),
        link_state_notice(own),
        changed(theirs.lid),
        changed(theirs.lid).with_issuer_lid(own),
    ] {
        assert!(!is_relayed(forged), "{forged:?}");
    }
    // A vendor's notice has a device ID where others have their number.
    let vendors = gid_notice(Trap::GID_OUT_OF_SERVICE, gid(&a)).with_generic(false);
    assert!(!is_relayed(vendors.with_issuer_lid(own)));
    assert!(is_relayed(changed(own)));
}

#[test]
fn reports_stay_within_partitions() {
    let rig = Rig::new();
    let [friend, stranger] = ["friend", "stranger"].map(|node| rig.port(node));
    let partitions = Partitions::default().others([0x7fff, 0x8001].map(PKey));
    let partitions = partitions.port(gid(&stranger).guid(), [0x7fff, 0x8002].map(PKey));
    rig.testbed.manager().unwrap().set_partitions(partitions).wait().unwrap();
    let inboxes = [&friend, &stranger].map(|port| sa(port).subscribe(Trap::ANY).wait().unwrap());

    let port = rig.port("a");
    let settings = new_group().with(McMemberRecord::PKEY, PKey(0x8001));
    let lease = sa(&port).join(Gid::default(), JoinState::FULL, settings).wait().unwrap();
    internal::set_capabilities(&port, Capabilities::DEVICE_MANAGEMENT, Capabilities::empty())
        .unwrap();
    rig.runtime().sleep(Duration::from_secs(1));
    lease.release().wait().unwrap();
    drop(port);
    let heard = inboxes.map(|inbox| {
        let notices = std::iter::from_fn(|| inbox.wait(Duration::from_secs(1)).unwrap());
        // The switch is a full member of the default partition.
        notices.map(|it| it.trap().get()).filter(|&trap| trap != 128).collect::<Vec<_>>()
    });
    assert_eq!(heard, [vec![64, 66, 144, 67, 65], vec![]]);
}

#[test]
fn a_missing_path_is_told_its_real_cause() {
    let rig = Rig::new();
    let [a, tenant, stranger] = ["a", "tenant", "stranger"].map(|node| rig.port(node));
    let partitions = Partitions::default().others([0x7fff, 0x8042].map(PKey));
    let partitions = partitions.port(gid(&stranger).guid(), [PKey(0x7fff)]);
    rig.testbed.manager().unwrap().set_partitions(partitions).wait().unwrap();
    for (from, to, pkey, cause) in [
        (&a, &tenant, Some(0xffff), "can talk with P_Key 0x8042, but not with 0xffff"),
        (&a, &stranger, Some(0x8042), "in the partition of P_Key 0x8042"),
        (&a, &stranger, None, "P_Key 0x8042. With P_Key 0x7fff this port has only limited"),
        (&stranger, &a, None, "two limited members cannot talk"),
        (&stranger, &a, Some(0x8042), "has no P_Key for partition 0x0042"),
    ] {
        let query = Query::new().with(PathRecord::DGID, gid(to));
        let query = pkey.map_or(query, |pkey| query.with(PathRecord::PKEY, PKey(pkey)));
        let error = sa(from).path_for(query).wait().unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
    let by_lid = ferrib::mad::Address::from_lid(a.attributes().unwrap().lid);
    let error = ferrib::mad::ping::ping(&mad(&stranger), &by_lid, PATIENCE).wait().unwrap_err();
    assert!(error.to_string().contains("only limited membership (P_Key 0x7fff)"), "{error}");
}

#[test]
fn joins_are_refused_as_opensm_refuses_them() {
    let rig = Rig::new();
    let a = rig.port("a");
    let (fresh, broadcast) =
        ("ff12::1".parse().unwrap(), "ff12:401b:ffff::ffff:ffff".parse().unwrap());
    let foreign = new_group().with(McMemberRecord::PKEY, PKey(0x8001));
    for (mgid, state, settings, status) in [
        (fresh, JoinState::FULL, Query::new(), Status::INSUFFICIENT_COMPONENTS),
        (fresh, JoinState::SEND_ONLY, new_group(), Status::REQUEST_INVALID),
        (fresh, JoinState::FULL, foreign, Status::REQUEST_INVALID),
        (broadcast, JoinState::FULL, new_group(), Status::REQUEST_INVALID),
    ] {
        assert_eq!(sa(&a).join(mgid, state, settings).wait().unwrap_err().status(), Some(status));
    }
    let group = sa(&a).join(broadcast, JoinState::FULL, Query::new()).wait().unwrap().record();
    assert_eq!((group.qkey(), group.mtu()), (QKey(0x0b1b), Some(Mtu::Bytes2048)));
}

#[test]
fn subscriber_hears_of_ports_that_come_and_go() {
    let rig = Rig::new();
    let a = rig.port("a");
    let [came, went] = [Trap::GID_IN_SERVICE, Trap::GID_OUT_OF_SERVICE]
        .map(|trap| sa(&a).subscribe(trap).wait().unwrap());
    let b = gid(&rig.port("b"));
    assert_eq!(came.wait(PATIENCE).unwrap().unwrap().gid(), b);
    assert_eq!(went.wait(PATIENCE).unwrap().unwrap().gid(), b);
    assert!(came.wait(PATIENCE).unwrap().is_none());
    drop((came, went));
    rig.runtime().sleep(Duration::from_secs(1));
    assert_eq!(sa(&a).table(Query::<InformInfoRecord>::new()).wait().unwrap(), []);
}

#[test]
fn limited_members_do_not_see_each_other() {
    let rig = Rig::new();
    let (a, b) = (rig.port("a"), rig.port("b"));
    let limited = Partitions::default().others([PKey(0x7fff)]);
    rig.testbed.manager().unwrap().set_partitions(limited).wait().unwrap();
    let nodes = sa(&a).table(Query::<NodeRecord>::new()).wait().unwrap();
    let sees = |port: &Port| nodes.iter().any(|node| node.info().port_guid() == gid(port).guid());
    assert_eq!((sees(&a), sees(&b), nodes.len()), (true, false, 3));
}

/// Any request to the SA, and whether to make it one that names the asker's own port.
fn any_request() -> impl Strategy<Value = (Mad, bool)> {
    let method = select(vec![Method::GET, Method::SET, Method::GET_TABLE, Method::DELETE]);
    let others = [1, 2, 3, 0x11, 0x12, 0x14, 0x15, 0x17, 0x18, 0x20, 0x30, 0x33, 0x35, 0xf3];
    let attribute = select([&others[..], &[0x31, 0x38].repeat(5)].concat());
    let sparse = any::<[u64; 3]>().prop_map(|[a, b, c]| a & b & c);
    let mask = prop_oneof![Just(0), Just(u64::MAX), any::<u64>(), sparse];
    let request = (method, attribute, mask, any::<u32>(), vec(any::<u8>(), 200)).prop_map(
        |(method, attribute, mask, modifier, data)| {
            let header = Mad::with_header(Class::SA, method, attribute);
            header.with_component_mask(mask).with_modifier(modifier).with_data(&data)
        },
    );
    (request, any::<bool>())
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 10,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn every_random_request_gets_an_answer(requests in vec(any_request(), 1..100)) {
        let rig = Rig::new();
        let a = rig.port("a");
        let manager = ferrib::mad::Address::from_lid(a.attributes().unwrap().sm_lid);
        for (mut request, is_own) in requests {
            if request.attribute_id() == 0x38 && is_own {
                let join = request.attribute::<McMemberRecord>().with_mgid(Gid::default());
                let join = join.with_port_gid(gid(&a)).with_pkey(PKey::DEFAULT);
                request = request.with_attribute(&join);
            }
            mad(&a).exchange(&manager, request, Retry::default()).wait()?;
        }
    }
}
