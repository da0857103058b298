//! What one client cannot do to another.

use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use ferrib::wire::PKey;
use ferrib::wire::mad::{Class, Mad, Method};
use ferrib_cm::internal::{Answer, Resolver, add_resolver};
use ferrib_hca::ipc::verbs::{Call, QueuePlace};
use ferrib_hca::provider::QpChange;

use super::raw::Raw;
use super::*;

#[test]
fn a_client_cannot_name_the_objects_or_the_memory_of_another() {
    let rig = Rig::held();
    let (mut a, mut b) = rig.pair();
    let theirs = a.pd.shared_region(8192, Access::REMOTE_WRITE).unwrap();
    let iova = ferrib_hca::bus::Iova(theirs.remote().address());
    let raw = Raw::new(&rig, "a");
    let refuses =
        |call: Call, why| assert_says(raw.owner.call::<()>(0, &call).unwrap_err(), &[why]);
    // Handles count from 1 for each client, and this one has two.
    for handle in 3..8 {
        refuses(Call::Destroy { object: handle }, "no such object");
        refuses(Call::DisableKey { key: handle }, "no such object");
        refuses(
            Call::ModifyQp { qp: handle, change: QpChange::to(QpState::Error) },
            "no such object",
        );
    }
    for (iova, len) in [(iova, 8), (raw.iova, 2 << 20)] {
        let access = Access::REMOTE_READ;
        let key = Call::CreateKey { pd: 1, iova, len, start: iova.0, access, is_relaxed: false };
        refuses(key, "no such memory");
    }
    let place = QueuePlace { ring: iova, ..raw.place(2) };
    refuses(Call::CreateCq { completions: 1, place }, "no such memory");
    refuses(Call::Unmap { iova: ferrib_hca::bus::Iova(iova.0 >> 21 << 21) }, "no such memory");
    refuses(Call::Unmap { iova: raw.iova }, "in use");
    refuses(raw.create_qp(QpKind::Gsi, 2), "owner has QP1");
    raw.create(&raw.create_qp(QpKind::Reliable, 2)).unwrap();
    (1..=2).for_each(|object| refuses(Call::Destroy { object }, "in use"));
    assert_delivers(&mut a, &mut b);
}

#[test]
fn one_clients_key_is_of_no_use_on_the_qp_of_another() {
    let rig = Rig::held();
    let victim = rig.port("a").device().create_pd().unwrap();
    let region = victim.shared_region(8, Access::REMOTE_WRITE | Access::REMOTE_READ).unwrap();
    let (_near, mut far) = rig.pair();
    let write = SendRequest::write_inline(&[1; 8], region.remote());
    assert_eq!(far.run(write).status(), Err(WorkError::RemoteAccess));
    assert_eq!(region.load(0).unwrap(), 0);
}

#[test]
fn clients_that_babble_or_never_listen_hold_up_nobody() {
    let rig = Rig::held();
    let [port, flooder, peer] = ["a", "a", "b"].map(|node| rig.port(node));
    let listener = Listener::bind(&peer, SERVICE).unwrap();
    // It asks to see every packet, and reads none.
    let deaf = Raw::new(&rig, "a");
    deaf.owner.post(1, &fuzz::For::<{ fuzz::MAD }>(vec![8]));
    let is_done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let mad = MadPort::open(&flooder).unwrap();
            let nobody = ferrib::mad::Address::from_lid(ferrib::wire::Lid(99));
            while !is_done.load(Ordering::Relaxed) {
                _ = mad.send(&nobody, Mad::with_header(Class::new(0x40), Method::SEND, 1));
            }
        });
        scope.spawn(|| {
            while !is_done.load(Ordering::Relaxed) {
                deaf.owner.post(1, &Call::Port);
            }
        });
        let work = scope.spawn(|| {
            for _ in 0..10 {
                let [(mut near, _near), (mut far, _far)] = connect(&port, &peer, &listener);
                assert_delivers(&mut near, &mut far);
                join(&port, GROUP).unwrap().release().wait().unwrap();
            }
        });
        let outcome = work.join();
        is_done.store(true, Ordering::Relaxed);
        outcome.unwrap();
    });
}

/// It keeps its questions, and answers none.
#[derive(Default)]
struct SilentInterface(Mutex<Vec<Answer>>);

impl Resolver for SilentInterface {
    fn resolve(&self, _: IpAddr, _: Option<PKey>, answer: Answer) {
        lock(&self.0).push(answer);
    }

    fn resolve_briefly(&self, address: IpAddr, pkey: Option<PKey>, answer: Answer) {
        self.resolve(address, pkey, answer);
    }

    fn networks(&self) -> Vec<ferrib_inet::Network> {
        vec![ferrib_inet::Network { address: [192, 0, 2, 1].into(), prefix_len: 24 }]
    }
}

#[test]
fn connections_go_by_ats_while_another_clients_interface_is_silent() {
    let rig = Rig::held();
    let [stopped, client, server] = ["a", "a", "b"].map(|node| rig.port(node));
    let interface = Arc::<SilentInterface>::default();
    let _handle = add_resolver(&stopped, &interface).unwrap();
    let to: SocketAddr = "192.0.2.2:7".parse().unwrap();
    let _record = ferrib::cm::Ats::open(&server).unwrap().register(to.ip()).unwrap();
    let _own = ferrib::cm::Ats::open(&client).unwrap().register([192, 0, 2, 3].into()).unwrap();
    let listener = Listener::bind_ip(&server, to).unwrap();
    for round in 1..=3 {
        let near = end(&client);
        let _connecting = Connector::new(&client, to).start(&near.qp).unwrap();
        assert!(listener.wait(PATIENCE).unwrap().is_some());
        // It is still asked, so that it can show when it is back.
        eventually(|| lock(&interface.0).len() == round);
    }
}
