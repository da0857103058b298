//! Fuzzes a client's requests, and what it writes in its rings and records.

use std::cell::RefCell;
use std::net::{IpAddr, SocketAddr};

use ferrib::cm::Options;
use ferrib::mad::{Address as MadAddress, Claim};
use ferrib::wire::internal::ComponentMask;
use ferrib::wire::internal::cm::Transport;
use ferrib::wire::mad::{Class, Mad, Method};
use ferrib::wire::{Mtu, PKey, Psn, Qpn};
use ferrib_fuzz::{reached, run};
use ferrib_hca::ipc::verbs::Call;
use ferrib_hca::ipc::{Codec, Message, Topic, encode};
use ferrib_hca::provider::{QpChange, QpMask};

use super::raw::{Bytes, Raw};
use super::*;
use crate::rig::noise;

const VERBS: u8 = 0;
const PORT: u8 = 1;
pub const MAD: u8 = 2;
const CM: u8 = 3;
const STORE: u8 = 4;

/// Any bytes, as a request of one topic.
pub struct For<const TOPIC: u8>(pub Vec<u8>);

impl<const TOPIC: u8> Codec for For<TOPIC> {
    fn put(&self, bytes: &mut Vec<u8>) {
        bytes.extend(&self.0);
    }

    fn take(_: &mut &[u8]) -> Option<Self> {
        None
    }
}

impl<const TOPIC: u8> Message for For<TOPIC> {
    const TOPIC: Topic = [Topic::Verbs, Topic::Port, Topic::Mad, Topic::Cm][TOPIC as usize];
}

thread_local! {
    static RIG: RefCell<Option<Rig>> = const { RefCell::new(None) };
}

/// Each step is its length, a topic or `STORE`, and its bytes. The first two of those to store say
/// where.
fn steps(mut input: &[u8]) {
    RIG.with_borrow(|rig| {
        let rig = rig.as_ref().unwrap();
        let raw = Raw::new(rig, "a");
        while let [low, high, topic, rest @ ..] = input {
            let bytes;
            (bytes, input) =
                rest.split_at(rest.len().min(u16::from_le_bytes([*low, high & 3]).into()));
            let (outcome, path) = match (topic % 5, bytes) {
                (VERBS, _) => (raw.owner.call(1, &For::<VERBS>(bytes.into())), "verbs"),
                (PORT, _) => (raw.owner.call(1, &For::<PORT>(bytes.into())), "port"),
                (MAD, _) => (raw.owner.call(1, &For::<MAD>(bytes.into())), "mad"),
                (CM, _) => (raw.owner.call(1, &For::<CM>(bytes.into())), "cm"),
                (_, [low, high, bytes @ ..]) => {
                    raw.store(u16::from_le_bytes([*low, *high]).into(), bytes);
                    (raw.owner.call(1, &Call::Port), "stored")
                }
                _ => continue,
            };
            reached(outcome.map_or("refused", |Bytes(_)| path));
        }
        raw.owner.check().unwrap();
        drop(raw);
        rig.holder("a").port.device().check().unwrap();
        assert!(status(rig, "a").is_empty());
    });
}

fn step(topic: u8, bytes: Vec<u8>) -> Vec<u8> {
    [&(bytes.len() as u16).to_le_bytes()[..], &[topic], &bytes].concat()
}

/// The request with this place in its topic's list.
fn request(number: u8, fields: impl Codec) -> Vec<u8> {
    encode(&(number, fields))
}

fn begin(to: Destination, qpn: Option<Qpn>) -> Vec<u8> {
    let options = Options::default().response_timeout(PATIENCE);
    let offer = qpn.map(|qpn| (qpn, (Transport::RC, (false, options))));
    request(0, (to, (SERVICE, (None::<SocketAddr>, (options, (vec![1_u8], offer))))))
}

pub fn begin_lookup(to: IpAddr) -> For<CM> {
    For(begin(SocketAddr::new(to, 7).into(), None))
}

/// Connects the QP with handle 3 to itself.
fn loopback(port: &Port, qpn: Qpn) -> [Call; 3] {
    let lid = port.attributes().unwrap().lid;
    let responder = QpMask::RESPONDER_RESOURCES | QpMask::MIN_RNR_TIMER;
    let retries = QpMask::ACK_TIMEOUT | QpMask::RETRIES | QpMask::RNR_RETRIES;
    [
        (QpState::Init, QpMask::ACCESS | QpMask::PKEY_INDEX),
        (QpState::ReadyToReceive, QpMask::PEER | responder),
        (QpState::ReadyToSend, QpMask::SEND_PSN | QpMask::INITIATOR_DEPTH | retries),
    ]
    .map(|(state, mask)| {
        let mut change = QpChange::to(state);
        change.mask |= mask;
        let attributes = &mut change.attributes;
        attributes.access = Access::REMOTE_READ | Access::REMOTE_WRITE;
        attributes.address = Address::new(lid);
        attributes.peer_qpn = qpn;
        attributes.mtu = Some(Mtu::Bytes1024);
        attributes.send_psn = Psn::new(0);
        attributes.responder_resources = 1;
        Call::ModifyQp { qp: 3, change }
    })
}

#[test]
fn fuzz_requests_and_rings() {
    let rig = Rig::held();
    drop(rig.port("a"));
    let port = rig.holder("a").port.clone();
    let raw = Raw::new(&rig, "a");
    let create_qp = raw.create_qp(QpKind::Reliable, 2);
    let qpn = Qpn::new(raw.create(&create_qp).unwrap().number);
    let iova = raw.iova;
    let verbs = |calls: &[Call]| calls.iter().flat_map(|it| step(VERBS, encode(it))).collect();
    let all = |topic, requests: &[Vec<u8>]| {
        requests.iter().flat_map(|it| step(topic, it.clone())).collect()
    };
    let objects: Vec<u8> = verbs(&[
        raw.create_qp(QpKind::Datagram, 2),
        Call::Attach { qp: 3, group: GROUP },
        Call::CreateKey {
            pd: 1,
            iova,
            len: 9000,
            start: iova.0,
            access: Access::REMOTE_WRITE,
            is_relaxed: true,
        },
        Call::CreateSrq { pd: 1, receives: 3, max_sges: 1, place: raw.place(3) },
        Call::SetSrqLimit { srq: 5, limit: 1 },
        Call::DisableKey { key: 4 },
        Call::Destroy { object: 4 },
        Call::ModerateCq { cq: 2, count: 4, microseconds: 50 },
        Call::Gid { index: 0 },
        Call::QueryQp { qp: 3 },
    ]);
    let [init, receive, send] = loopback(&port, qpn);
    let connected: Vec<u8> = verbs(&[create_qp, init, receive, send]);
    let store = |offset: u16, bytes: &[u8]| step(STORE, [&offset.to_le_bytes(), bytes].concat());
    let nonsense = store(2 * 4096 + 64, &noise(256, 1));
    let posted = [connected.clone(), nonsense, store(2 * 64, &[0, 0, 0, 1, 0, 0, 0, 4])];
    let own = MadAddress::from_lid(port.attributes().unwrap().lid);
    let member = new_group()
        .with(McMemberRecord::MGID, GROUP)
        .with(McMemberRecord::JOIN_STATE, JoinState::FULL);
    let member = member.with(McMemberRecord::PORT_GID, port.gid(0).unwrap());
    let [store_member, withdraw] = [Method::SET, Method::DELETE].map(|it| member.to_mad(it));
    let mads = all(
        MAD,
        &[
            request(3, (1_u64, vec![Claim::class(Class::new(0x40))])),
            request(1, (own, Mad::with_header(Class::new(0x40), Method::GET, 1))),
            request(5, (2_u64, (store_member, withdraw))),
            request(6, 2_u64),
        ],
    );
    let address = IpAddr::from([192, 0, 2, 1]);
    let connections: Vec<u8> = all(
        CM,
        &[
            request(7, ((0_u8, SERVICE), None::<u8>)),
            begin(Destination::service(port.gid(0).unwrap(), SERVICE), Some(qpn)),
            request(11, (1_u64, vec![(address, 24_u8)])),
            begin_lookup([192, 0, 2, 2].into()).0,
            request(13, (PKey::DEFAULT, address)),
            request(8, (SERVICE, 1_usize)),
            request(10, SERVICE),
        ],
    );
    let names = all(
        PORT,
        &[request(1, ()), request(3, (address, (None::<IpAddr>, true))), request(4, vec![1_u8])],
    );
    drop((raw, port));
    RIG.set(Some(rig));
    let samples = [objects, posted.concat(), mads, [connected, connections].concat(), names];
    run(steps, &samples, 600, &["verbs", "port", "mad", "cm", "stored", "refused"]);
    RIG.take();
}
