//! Fuzzes a whole node, from its port up: the MAD service, the CM with its QPs, and IPoIB.

use std::cell::RefCell;
use std::time::Duration;

use etherparse::ArpHardwareId;
use ferrib::cm::{Connecting, Listener};
use ferrib::ipoib::Mode;
use ferrib::mad::MadPort;
use ferrib::mad::ping::Responder;
use ferrib::verbs::QpKind;
use ferrib::wire::internal::cm::{Message, SidrRequest, padded};
use ferrib::wire::internal::vendor::OPENIB_OUI;
use ferrib::wire::mad::perf::PortCounters;
use ferrib::wire::mad::{Class, Mad, Method, Notice, Record};
use ferrib::wire::{Gid, Guid, ServiceId};
use ferrib_fuzz::{reached, run};

use crate::cm::{SERVICE, assert_connects, mad, request};
use crate::datagrams::{Flooder, at};
use crate::gauge::Gauge;
use crate::ip::{Node, udp, who_has};
use crate::rig::{End, Rig};

struct Scene {
    node: Node,
    listener: Listener,
    /// One that sends to QP1, and one that sends to the interface.
    flooders: [Flooder; 2],
    accepted: Option<(Connecting, End)>,
    sent: u32,
}

thread_local! {
    /// It lasts from one input to the next, so only the seed replays a failure.
    static SCENE: RefCell<Option<Scene>> = const { RefCell::new(None) };
}

/// Nothing panics, and the model has no complaint about what we ask of the adapter.
fn target(input: &[u8]) {
    SCENE.with_borrow_mut(|scene| {
        let Scene { node, listener, flooders, accepted, sent } = scene.as_mut().unwrap();
        *sent += 1;
        if input.len() == Mad::SIZE {
            let mut bytes = Mad::from_prefix(input);
            // Otherwise nearly every request would be a repeat.
            if let Ok(Message::Request(request)) = Message::parse(&bytes) {
                bytes = mad(request.with_ca_guid(Guid(u64::from(*sent))));
            }
            flooders[0].send_mads([bytes]).iter().for_each(|_| reached("MAD answered"));
        } else {
            flooders[1].send([&input[..input.len().min(500)]]);
        }
        while let Some(request) = listener.poll().unwrap() {
            let end = End::new(node.port.clone(), |pd| pd.queue_pair(QpKind::Reliable));
            *accepted = request.start(&end.qp).ok().map(|connecting| (connecting, end));
            if let Some((connecting, _)) = accepted {
                reached(if connecting.establish().is_ok() { "connected" } else { "failed" });
            }
        }
        while node.packets.receive(Duration::ZERO).unwrap().is_some() {
            reached("IP packet");
        }
    });
}

#[test]
fn fuzz_a_node_that_then_still_serves() {
    let (_gauge, rig) = (Gauge::take(), Rig::new());
    let (node, port) = (Node::new(&rig, 1, Mode::Connected), rig.port("peer"));
    let _responder = Responder::start(&MadPort::open(&node.port).unwrap()).unwrap();
    let listener = Listener::bind(&node.port, SERVICE).unwrap();

    let service = ServiceId(0x10 << 56 | u64::from(node.address().qpn().get()));
    let data = padded([9, 65_524].map(u32::to_be_bytes).as_flattened()).unwrap();
    let mads = [
        mad(request(9)),
        mad(request(9).with_service_id(service).with_private_data(data)),
        mad(SidrRequest::new().with_service_id(SERVICE)),
        Mad::request::<PortCounters>(Class::PERF, Method::GET),
        Mad::request::<Notice>(Class::SA, Method::REPORT),
        Mad::with_header(Class::SYSSTAT, Method::GET, 0x12).with_oui(OPENIB_OUI),
    ];
    let Gid(gid) = port.gid(0).unwrap();
    let link = [&[0x80, 0, 0, 9][..], &gid].concat();
    let mut samples = mads.map(|mad| mad.bytes().to_vec()).to_vec();
    samples.push([vec![8, 6, 0, 0], who_has(ArpHardwareId::INFINIBAND, &link, 1)].concat());
    samples.push([vec![8, 0, 0, 0], udp(9, 1, 20)].concat());

    let flooders = [Flooder::of_mads(port, &at(&node.port)), node.flooder(&rig)];
    SCENE.set(Some(Scene { node, listener, flooders, accepted: None, sent: 0 }));
    run(target, &samples, 500, &["MAD answered", "connected", "IP packet"]);
    let Scene { node, listener, .. } = SCENE.take().unwrap();
    assert_connects(rig.port("client"), &node.port, &listener);
    let newcomer = Node::new(&rig, 2, Mode::Connected);
    newcomer.reaches(&node, 60_000);
    node.reaches(&newcomer, 60_000);
}
