//! Floods of a port's MAD service, and of the embedded SA.

use std::collections::BTreeSet;
use std::time::Duration;

use ferrib::mad::{Address, Claim, MadPort, Message, Sa};
use ferrib::verbs::{self, Port};
use ferrib::wire::internal::rmpp::{Header, Kind};
use ferrib::wire::internal::{ComponentMask, InformInfo};
use ferrib::wire::mad::sa::{JoinState, McMemberRecord, NodeRecord, Query, ServiceRecord};
use ferrib::wire::mad::{Class, Mad, Method, Status, Trap};
use ferrib::wire::{Gid, Guid, Lid, PKey, QKey, ServiceId};

use crate::datagrams::{Flooder, at};
use crate::gauge::Gauge;
use crate::rig::{PATIENCE, Rig};

const VENDOR: Class = Class::new(0x40);
const WAVE: usize = 256;

fn vendor(method: Method, id: u64) -> Mad {
    Mad::with_header(VENDOR, method, 1).with_transaction_id(id)
}

fn count(answers: &[Mad], status: Status) -> usize {
    answers.iter().filter(|mad| mad.method().is_response() && mad.status() == status).count()
}

fn sa(port: &Port) -> Sa {
    MadPort::open(port).unwrap().sa().unwrap()
}

fn flooder_of_sa(rig: &Rig) -> Flooder {
    let port = rig.port("flooder");
    let manager = verbs::Address::new(port.attributes().unwrap().sm_lid);
    Flooder::of_mads(port, &manager)
}

#[test]
fn transfers_that_never_end_are_stopped_and_then_forgotten() {
    let (gauge, rig) = (Gauge::take(), Rig::new());
    let [server, client] = ["server", "client"].map(|it| MadPort::open(&rig.port(it)).unwrap());
    let requests = server.listen(Claim::class(VENDOR)).unwrap();
    let (mut flooder, mut ids) = (Flooder::of_mads(rig.port("flooder"), &at(server.port())), 0..);
    let first = Header::of_kind(Kind::DATA).with_first(true).with_segment(1);
    let mut wave = |method| {
        let mads = ids.by_ref().take(WAVE).map(|id| vendor(method, id).with_rmpp(first));
        flooder.send_mads(mads).iter().filter(|mad| mad.rmpp().kind() == Kind::STOP).count()
    };
    assert_eq!(wave(Method::SET), WAVE - 64);
    // A TrapRepress is a response, and yet a claim of the class covers it.
    gauge.assert_flat(|| assert_eq!((wave(Method::SET), wave(Method::TRAP_REPRESS)), (WAVE, 0)));

    rig.runtime().sleep(Duration::from_secs(40));
    let to = Address::from_lid(server.port().attributes().unwrap().lid);
    client.send(&to, Message::long(vendor(Method::SET, 0), vec![7; 1000])).unwrap();
    assert_eq!(requests.wait(PATIENCE).unwrap().unwrap().message().data(), [7; 1000]);
}

#[test]
fn an_inbox_that_nobody_reads_answers_busy_until_it_is_read() {
    let (gauge, rig) = (Gauge::take(), Rig::new());
    let server = MadPort::open(&rig.port("server")).unwrap();
    let requests = server.listen(Claim::class(VENDOR)).unwrap();
    let mut flooder = Flooder::of_mads(rig.port("flooder"), &at(server.port()));
    let mut refused =
        |sent| count(&flooder.send_mads((0..sent).map(|id| vendor(Method::GET, id))), Status::BUSY);
    assert_eq!(refused(4097), 1);
    gauge.assert_flat(|| assert_eq!(refused(WAVE as u64), WAVE));
    assert_eq!(std::iter::from_fn(|| requests.poll().unwrap()).count(), 4096);
    assert_eq!(refused(1), 0);
    assert!(requests.poll().unwrap().is_some());
}

#[test]
fn tables_that_nobody_takes_make_the_sa_busy_for_a_while() {
    let (gauge, rig) = (Gauge::take(), Rig::new());
    let (user, mut flooder, mut ids) = (sa(&rig.port("user")), flooder_of_sa(&rig), 0..);
    let table = Query::<ServiceRecord>::new().to_mad(Method::GET_TABLE);
    let mut refused = |sent| {
        let mads = ids.by_ref().take(sent).map(|id| table.with_transaction_id(id));
        count(&flooder.send_mads(mads), Status::BUSY)
    };
    assert_eq!(refused(1025), 1);
    gauge.assert_flat(|| assert_eq!(refused(WAVE), WAVE));
    rig.runtime().sleep(Duration::from_secs(7));
    assert_eq!(user.table(Query::<NodeRecord>::new()).wait().unwrap().len(), 4);
}

fn service(gid: Gid, id: u64) -> Query<ServiceRecord> {
    Query::new().with(ServiceRecord::ID, ServiceId(id)).with(ServiceRecord::GID, gid)
}

fn new_group() -> Query<McMemberRecord> {
    let query = Query::new().with(McMemberRecord::QKEY, QKey(5)).with(McMemberRecord::SL, 0);
    let query = query.with(McMemberRecord::PKEY, PKey::DEFAULT).with(McMemberRecord::FLOW_LABEL, 0);
    query.with(McMemberRecord::TRAFFIC_CLASS, 0)
}

fn membership(port: Gid, group: u64) -> Query<McMemberRecord> {
    let query = new_group().with(McMemberRecord::MGID, Gid::new(0xff12 << 48, Guid(group)));
    query.with(McMemberRecord::PORT_GID, port).with(McMemberRecord::JOIN_STATE, JoinState::FULL)
}

fn subscription(trap: Trap) -> Mad {
    let mut info = InformInfo::new().with_generic(1).with_subscribe(1).with_trap(trap);
    info.set_first_lid(Lid::PERMISSIVE).set_severity(u16::MAX).set_producer(u32::MAX);
    Mad::request::<InformInfo>(Class::SA, Method::SET).with_attribute(&info)
}

/// Has one port store `limit` things and more, and then has `others_work` try another port.
fn assert_quota(limit: usize, store: fn(Gid, u64) -> Mad, others_work: fn(&Rig, &Port)) {
    let (gauge, rig) = (Gauge::take(), Rig::new());
    let (user, mut flooder, mut ids) = (rig.port("user"), flooder_of_sa(&rig), 1..);
    let gid = flooder.port().gid(0).unwrap();
    let mut refused = |sent| {
        let mads = ids.by_ref().take(sent).map(|id| store(gid, id));
        count(&flooder.send_mads(mads), Status::NO_RESOURCES)
    };
    assert_eq!(refused(limit + 1), 1);
    gauge.assert_flat(|| assert_eq!(refused(WAVE), WAVE));
    others_work(&rig, &user);
}

#[test]
fn service_records_of_one_port_leave_room_for_others_and_go_with_it() {
    let foreign = |_, id| service(Gid::link_local(Guid(id)), id).to_mad(Method::SET);
    assert_quota(2048, foreign, |rig, user| {
        let _lease = sa(user).register(service(user.gid(0).unwrap(), 1)).wait().unwrap();
        rig.testbed.fabric().set_cable("flooder", false).unwrap();
        rig.runtime().sleep(Duration::from_secs(1));
        assert_eq!(sa(user).table(Query::<ServiceRecord>::new()).wait().unwrap().len(), 1);
    });
}

#[test]
fn groups_of_one_port_leave_room_for_others() {
    assert_quota(
        1536,
        |gid, id| membership(gid, id).to_mad(Method::SET),
        |_, user| {
            drop(sa(user).join(Gid::default(), JoinState::FULL, new_group()).wait().unwrap());
        },
    );
}

#[test]
fn subscriptions_of_one_port_leave_room_for_others() {
    assert_quota(
        256,
        |_, id| subscription(Trap::new(id as u16)),
        |rig, user| {
            let notices = sa(user).subscribe(Trap::GID_IN_SERVICE).wait().unwrap();
            let gid = rig.port("new").gid(0).unwrap();
            assert_eq!(notices.wait(PATIENCE).unwrap().unwrap().gid(), gid);
        },
    );
}

#[test]
fn reports_that_nobody_answers_neither_pile_up_nor_starve_other_subscribers() {
    let (gauge, rig) = (Gauge::take(), Rig::new());
    let (user, mut flooder, mut groups) = (rig.port("user"), flooder_of_sa(&rig), 1..);
    let notices = sa(&user).subscribe(Trap::GID_IN_SERVICE).wait().unwrap();
    let gid = flooder.port().gid(0).unwrap();
    flooder.send_mads([subscription(Trap::ANY)]);
    let mut reports = Vec::with_capacity(8192);
    gauge.assert_flat(|| {
        let come_and_go =
            |id| [Method::SET, Method::DELETE].map(|it| membership(gid, id).to_mad(it));
        let answers = flooder.send_mads(groups.by_ref().take(WAVE / 2).flat_map(come_and_go));
        let new = answers.iter().filter(|mad| mad.method() == Method::REPORT);
        reports.extend(new.map(Mad::transaction_id));
    });
    assert_eq!(BTreeSet::from_iter(reports).len(), 512);
    let gid = rig.port("new").gid(0).unwrap();
    assert_eq!(notices.wait(PATIENCE).unwrap().unwrap().gid(), gid);
}
