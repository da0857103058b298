//! The path that a connection takes: its rate, and where a REJ redirects it.

use ferrib::cm::RejectReason;
use ferrib::mad::{Claim, Inbox, Received};
use ferrib::sim::Profile;
use ferrib::wire::internal::cm::{Reject, padded};
use ferrib::wire::mad::Class;
use ferrib::wire::{Gid, Lid, QKey};
use ferrib_hca::mlx5::layout::Opcode;
use ferrib_sim::internal::ProfileExt;

use super::*;
use crate::management::{mad, sa};

#[test]
fn both_queue_pairs_keep_to_the_rate_of_the_path() {
    let rig = Rig::new();
    let [(client, first), (server, second)] = ["client", "server"].map(|node| {
        let profile = Profile::default().capability("stat_rate_support", 0xffff);
        let monitor = profile.monitor();
        (rig.port_with(node, profile), monitor)
    });
    let gid = server.gid(0).unwrap();
    assert_eq!(sa(&client).path(gid).wait().unwrap().rate().mbps(), Some(100_000));
    let connector = Connector::new(&client, Destination::service(gid, SERVICE));
    let scene =
        Scene { listener: Listener::bind(&server, SERVICE).unwrap(), connector, client, server };
    [&first, &second].into_iter().for_each(|monitor| monitor.log_commands());
    let _ends = scene.connect();
    for monitor in [first, second] {
        let commands = monitor.take_commands();
        let ready = commands.iter().find(|it| Opcode(it.opcode) == Opcode::INIT2RTR_QP).unwrap();
        // In Linux's mlx5_ifc.h, the context is at bit 0xc0, its path at 0xc0 and the rate at 0x54.
        // `ib_to_mlx5_rate_map` gives 100 Gb/s the code 3.
        assert_eq!(ready.input[(0xc0 + 0xc0 + 0x54) / 8] & 0xf, 3);
    }
}

/// A port whose CM is the test.
struct Gateway {
    requests: Inbox<Received>,
    port: Port,
}

impl Gateway {
    /// Also turns the scene's connector to it.
    fn new(rig: &Rig, scene: &mut Scene) -> Self {
        let port = rig.port("gateway");
        let destination = Destination::service(port.gid(0).unwrap(), SERVICE);
        scene.connector = Connector::new(&scene.client, destination).private_data(b"login");
        Self { requests: mad(&port).listen(Claim::class(Class::CM)).unwrap(), port }
    }

    /// Rejects the next REQ, if one comes. A fabric may repeat any packet, so it does so often.
    fn reject(&self, reason: RejectReason, info: &[u8]) -> bool {
        let Some(received) = self.requests.wait(seconds(1) / 2).unwrap() else { return false };
        let Ok(Message::Request(request)) = Message::parse(received.mad()) else { panic!() };
        let mut reject = Reject::new().with_remote_id(request.local_id()).with_reason(reason);
        reject.set_info(padded(info).unwrap()).set_private_data([7; 148]);
        let reject = Message::from(reject).to_mad(received.mad().transaction_id());
        for _ in 0..8 {
            mad(&self.port).send(received.source(), reject).unwrap();
            self.port.device().runtime().sleep(Duration::from_millis(1));
        }
        true
    }
}

/// Linux's `struct ib_class_port_info`, for QP1 in the default partition.
fn class_port_info(gid: Gid, lid: Lid) -> Vec<u8> {
    [&[0; 8][..], &gid.0, &[0; 4], &lid.get().to_be_bytes(), &[0xff, 0xff, 0, 0, 0, 1]].concat()
}

#[test]
fn a_request_goes_where_a_rej_redirects_it() {
    for form in 0..4 {
        let rig = Rig::new();
        let mut scene = Scene::new(&rig);
        let gateway = Gateway::new(&rig, &mut scene);
        let (gid, lid) = (scene.server.gid(0).unwrap(), scene.server.attributes().unwrap().lid);
        // Only a LID that is used as it is can lead to a GID that the SA does not know.
        let alias = "fe80::1".parse().unwrap();
        let (reason, info, expected) = match form {
            0 => (RejectReason::PORT_REDIRECT, gid.0.to_vec(), gid),
            1 => (RejectReason::CM_REDIRECT, class_port_info(gid, Lid(0)), gid),
            2 => (RejectReason::CM_REDIRECT, class_port_info(gid, lid), gid),
            _ => (RejectReason::CM_REDIRECT, class_port_info(alias, lid), alias),
        };
        let ((mut client, connecting), mut server) = (scene.start(), end(&scene.server));
        assert!(gateway.reject(reason, &info));
        let accepted = scene.request().accept(&server.qp).unwrap();
        let connected = connecting.wait().unwrap();
        assert_eq!(
            (connected.peer().gid(), &accepted.private_data()[..5]),
            (expected, &b"login"[..])
        );
        assert_delivers(&mut client, &mut server);
    }
}

#[test]
fn a_request_goes_to_the_queue_pair_that_a_rej_names() {
    let rig = Rig::new();
    let mut scene = Scene::new(&rig);
    let gateway = Gateway::new(&rig, &mut scene);
    let mut other =
        End::new(scene.server.clone(), |pd| pd.queue_pair(QpKind::Datagram).qkey(QKey::GSI));
    other.qp.post_receive(other.pd.buffer(512).unwrap(), 0).unwrap();
    let mut info = class_port_info(scene.server.gid(0).unwrap(), Lid(0));
    info[32..].copy_from_slice(&other.qp.number().get().to_be_bytes());
    let _attempt = scene.start();
    assert!(gateway.reject(RejectReason::CM_REDIRECT, &info));
    let message = Message::parse(&Mad::parse(other.done().bytes()).unwrap());
    assert!(matches!(message, Ok(Message::Request(it)) if it.service_id() == SERVICE));
}

#[test]
fn a_redirect_to_nowhere_or_in_a_circle_is_a_rejection_with_its_private_data() {
    let rig = Rig::new();
    let mut scene = Scene::new(&rig);
    let gateway = Gateway::new(&rig, &mut scene);
    let (itself, client) = (gateway.port.gid(0).unwrap().0, end(&scene.client));
    for (reason, info, requests) in [
        (RejectReason::PORT_REDIRECT, &[][..], 1),
        (RejectReason::CM_REDIRECT, &[], 1),
        (RejectReason::PORT_REDIRECT, &[0xff; 16], 1),
        (RejectReason::CONSUMER, &itself, 1),
        (RejectReason::PORT_REDIRECT, &itself, 5),
    ] {
        let connecting = scene.connector.start(&client.qp).unwrap();
        assert_eq!((0..20).take_while(|_| gateway.reject(reason, info)).count(), requests);
        let error = connecting.wait().unwrap_err();
        let rejection = error.rejection().unwrap();
        assert_eq!((rejection.reason(), rejection.private_data()), (reason, &[7; 148][..]));
    }
}
