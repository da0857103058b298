//! Floods of connection requests and look-ups.

use std::time::Duration;

use ferrib::cm::{Connector, Destination, Listener, RejectReason};
use ferrib::sim::{Fabric, LinkLayer};
use ferrib::verbs::runtime::Runtime;
use ferrib::verbs::{Port, QpKind};
use ferrib::wire::internal::cm::{CommId, Message, Path, Reject, Request, SidrRequest, SidrStatus};
use ferrib::wire::mad::{Mad, Timeout};
use ferrib::wire::{Gid, Guid, Mtu, PKey, Qpn, ServiceId};

use crate::datagrams::{Flooder, at};
use crate::gauge::Gauge;
use crate::rig::{End, PATIENCE, Rig};

pub const SERVICE: ServiceId = ServiceId(0x1234);
const WAVE: usize = 256;

/// The request of a client that does not exist, and asks to be remembered for as long as it can.
pub fn request(id: u32) -> Request {
    let path = Path::new().with_local_gid(Gid::link_local(Guid(id.into())));
    let mut request = Request::new().with_service_id(SERVICE).with_pkey(PKey::DEFAULT);
    request.set_local_id(CommId(id)).set_qpn(Qpn::new(id)).set_mtu(Some(Mtu::Bytes1024));
    request.set_local_response_timeout(Timeout::new(31)).set_max_cm_retries(15);
    request.with_primary(path.with_ack_timeout(Timeout::new(31)))
}

pub fn mad(message: impl Into<Message>) -> Mad {
    message.into().to_mad(1)
}

fn rejects(answers: &[Mad], reason: RejectReason) -> usize {
    let is_it = |mad: &&Mad| matches!(Message::parse(mad), Ok(Message::Reject(it)) if it.reason() == reason);
    answers.iter().filter(is_it).count()
}

pub fn assert_connects(client: Port, server: &Port, listener: &Listener) {
    let destination = Destination::service(server.gid(0).unwrap(), SERVICE);
    let client = End::new(client, |pd| pd.queue_pair(QpKind::Reliable));
    let connecting = Connector::new(&client.port, destination).start(&client.qp).unwrap();
    let _server = listener.wait(PATIENCE).unwrap().unwrap().open(1, 64).unwrap();
    assert!(connecting.wait().unwrap().is_connected());
}

#[test]
fn a_listener_that_takes_nothing_rejects_what_its_backlog_cannot_hold() {
    let (gauge, rig) = (Gauge::take(), Rig::new());
    let server = rig.port("server");
    let listener = Listener::bind(&server, SERVICE).unwrap();
    let (mut flooder, mut ids) = (Flooder::of_mads(rig.port("flooder"), &at(&server)), 1..);
    let mut send = |count| flooder.send_mads(ids.by_ref().take(count).map(request).map(mad));
    assert_eq!(send(1025), []);
    rig.runtime().sleep(Duration::from_secs(2));
    gauge.assert_flat(|| assert_eq!(rejects(&send(WAVE), RejectReason::NO_RESOURCES), WAVE));
    assert_eq!(std::iter::from_fn(|| listener.poll().unwrap()).count(), 1024);
    assert_connects(rig.port("client"), &server, &listener);
}

#[test]
fn rejected_requests_do_not_fill_the_table_with_their_timewait() {
    let (gauge, rig) = (Gauge::take(), Rig::new());
    let server = rig.port("server");
    let listener = Listener::bind(&server, SERVICE).unwrap();
    let (mut flooder, mut ids) = (Flooder::of_mads(rig.port("flooder"), &at(&server)), 1..);
    let mut send = |count| {
        let requests = ids.by_ref().take(count).map(|id| mad(request(id).with_mtu(None)));
        assert_eq!(rejects(&flooder.send_mads(requests), RejectReason::INVALID_MTU), count);
    };
    send(4096);
    gauge.assert_flat(|| send(WAVE));
    assert_connects(rig.port("client"), &server, &listener);
}

#[test]
fn look_ups_of_datagram_services_leave_nothing() {
    let (gauge, rig) = (Gauge::take(), Rig::new());
    let server = rig.port("server");
    let _listener = Listener::bind(&server, SERVICE).unwrap();
    let (mut flooder, mut ids) = (Flooder::of_mads(rig.port("flooder"), &at(&server)), 1..);
    gauge.assert_flat(|| {
        let ask = |id| mad(SidrRequest::new().with_request_id(CommId(id)));
        let answers = flooder.send_mads(ids.by_ref().take(WAVE).map(ask));
        let refused = |mad: &&Mad| matches!(Message::parse(mad), Ok(Message::SidrReply(it)) if it.status() == SidrStatus::UNSUPPORTED);
        assert_eq!(answers.iter().filter(refused).count(), WAVE);
    });
}

#[test]
fn cancelled_requests_from_hosts_that_are_not_there_leave_roce_usable() {
    let fabric = Fabric::builder().layer(LinkLayer::Ethernet).runtime(Runtime::virtual_time(1));
    let (gauge, rig) = (Gauge::take(), Rig::on(fabric));
    let [server, flooder] =
        ["server,ip=10.0.0.1/8", "flooder,ip=10.0.0.2/8"].map(|it| rig.port(it));
    let listener = Listener::bind(&server, SERVICE).unwrap();
    let (gid, address) = (server.gid(0).unwrap(), server.ip_addresses()[0]);
    let address = flooder.resolve(address, PATIENCE).unwrap();
    let (mut flooder, mut ids) = (Flooder::of_mads(flooder, &address), 1..);
    let ask_and_cancel = |id: u32| {
        let host = std::net::IpAddr::from([10, 1, 0, id as u8]);
        let path = request(id).primary().with_local_gid(host.into()).with_remote_gid(gid);
        let cancel = Reject::new().with_local_id(CommId(id)).with_reason(RejectReason::TIMEOUT);
        [mad(request(id).with_primary(path)), mad(cancel)]
    };
    let mut send = |count| flooder.send_mads(ids.by_ref().take(count).flat_map(ask_and_cancel));
    send(4096);
    gauge.assert_flat(|| _ = send(WAVE));
    assert_connects(rig.port("client,ip=10.0.0.3/8"), &server, &listener);
}
