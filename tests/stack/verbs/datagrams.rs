//! Unreliable datagrams.

use ferrib::verbs::*;
use ferrib::wire::QKey;

use crate::rig::{End, Rig, noise};

const KEY: QKey = QKey(0x1234);

fn end(rig: &Rig, node: &str) -> End {
    End::new(rig.port(node), |pd| pd.queue_pair(QpKind::Datagram).qkey(KEY))
}

fn address(of: &End) -> Address {
    Address::new(of.port.attributes().unwrap().lid)
}

fn send(
    from: &mut End,
    address: &Address,
    qpn: ferrib::wire::Qpn,
    key: QKey,
    bytes: &[u8],
) -> Result<(), WorkError> {
    let handle = from.pd.address_handle(&from.port, address).unwrap();
    from.run(SendRequest::send(from.buffer(bytes)).to(&handle, qpn, key)).status()
}

#[test]
fn a_datagram_names_the_way_back() {
    Rig::every_way(|rig| {
        let (mut a, mut b) = (end(rig, "a"), end(rig, "b"));
        let (gid_a, gid_b) = (a.port.gid(0).unwrap(), b.port.gid(0).unwrap());
        for way in
            [address(&b).with_service_level(3), address(&b).with_global(GlobalRoute::new(gid_b))]
        {
            let message = noise(2048, 1);
            b.qp.post_receive(b.pd.buffer(DATAGRAM_HEADER_LEN + 2048).unwrap(), 0).unwrap();
            send(&mut a, &way, b.qp.number(), KEY, &message).unwrap();
            let received = b.done();
            assert!(received.bytes() == message && received.received_len() == 2048);
            let sender = received.sender().unwrap();
            assert_eq!((sender.qpn, sender.address.lid), (a.qp.number(), address(&a).lid));
            assert_eq!(sender.address.service_level, way.service_level);
            assert_eq!(sender.sent_to, way.global.map(|_| gid_b));
            assert_eq!(sender.address.global.map(|route| route.gid), way.global.map(|_| gid_a));

            a.qp.post_receive(a.pd.buffer(100).unwrap(), 0).unwrap();
            send(&mut b, &sender.address, sender.qpn, KEY, b"pong").unwrap();
            assert_eq!(a.done().bytes(), b"pong");
        }
    });
}

#[test]
fn a_datagram_with_the_wrong_key_is_dropped() {
    let rig = Rig::new();
    let (mut a, mut b) = (end(&rig, "a"), end(&rig, "b"));
    b.qp.post_receive(b.pd.buffer(100).unwrap(), 0).unwrap();
    b.qp.control().set_qkey(QKey(9)).unwrap();
    send(&mut a, &address(&b), b.qp.number(), KEY, b"old key").unwrap();
    send(&mut a, &address(&b), b.qp.number(), QKey(9), b"new key").unwrap();
    assert_eq!(b.done().bytes(), b"new key");
    assert_eq!(b.port.attributes().unwrap().qkey_violations, 1);
}

#[test]
fn sending_resumes_after_an_oversized_datagram() {
    let rig = Rig::new();
    let (mut a, b) = (end(&rig, "a"), end(&rig, "b"));
    let (way, qpn) = (address(&b), b.qp.number());
    assert_eq!(send(&mut a, &way, qpn, KEY, &[0; 4097]), Err(WorkError::LocalLength));
    assert_eq!(send(&mut a, &way, qpn, KEY, b"x"), Err(WorkError::Flushed));
    a.qp.control().resume().unwrap();
    assert_eq!(send(&mut a, &way, qpn, KEY, b"x"), Ok(()));
}

#[test]
fn a_datagram_needs_a_destination_and_room_for_its_header() {
    let rig = Rig::new();
    let mut a = end(&rig, "a");
    assert_eq!(
        a.qp.post_send(SendRequest::send_inline(b"x")).unwrap_err().error(),
        PostError::Destination
    );
    assert_eq!(
        a.qp.post_receive(a.buffer(&[0; 39]), 0).unwrap_err().error(),
        PostError::NoHeaderRoom
    );
}

#[test]
fn a_setting_for_another_kind_of_queue_pair_is_refused() {
    let rig = Rig::new();
    let port = rig.port("a");
    let [datagram, reliable, unreliable] = [QpKind::Datagram, QpKind::Reliable, QpKind::Unreliable]
        .map(|kind| End::new(port.clone(), |pd| pd.queue_pair(kind)));
    let connect = |a: &End, b: &End| ferrib::sim::connect(&a.qp, &b.qp);
    for (outcome, expected) in [
        (connect(&reliable, &unreliable), "differ in kind"),
        (connect(&datagram, &datagram), "give each datagram its destination"),
        (datagram.qp.control().set_access(Access::REMOTE_READ), "serves no RDMA"),
        (reliable.qp.control().set_qkey(QKey(1)), "has no Q_Key"),
    ] {
        let error = outcome.unwrap_err();
        assert!(
            error.kind() == ErrorKind::InvalidInput && error.to_string().contains(expected),
            "{error}"
        );
    }
}
