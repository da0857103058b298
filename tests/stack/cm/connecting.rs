//! Making, refusing and using connections.

use std::os::fd::AsFd;

use ferrib::cm::{Advertisement, Cause, Options, RejectReason};
use ferrib::verbs::Access;
use ferrib::wire::{Gid, Guid, PKey, QKey};

use super::*;
use crate::rig::noise;

#[test]
fn both_sides_get_a_ready_qp_and_the_private_data_of_the_other() {
    Rig::every_way(|rig| {
        let scene = Scene::new(rig);
        let (mut client, mut server) = (end(&scene.client), end(&scene.server));
        let (asked, answered) = (noise(92, 1), noise(196, 2));
        let connecting = scene.connector.clone().private_data(&asked).start(&client.qp).unwrap();
        let request = scene.request();
        assert_eq!(request.private_data(), asked);
        assert_eq!(request.peer().gid(), scene.client.gid(0).unwrap());
        let accepted = request.reply_data(&answered).accept(&server.qp).unwrap();
        let connected = connecting.wait().unwrap();
        assert_eq!(connected.private_data(), answered);
        assert_eq!(connected.peer().guid(), scene.server.device().attributes().node_guid);
        assert_eq!(connected.peer().qpn(), server.qp.number());
        assert_eq!(accepted.peer().qpn(), client.qp.number());
        assert_delivers(&mut client, &mut server);
        assert_delivers(&mut server, &mut client);
    });
}

#[test]
fn open_makes_the_queues_and_posts_receives() {
    let rig = Rig::threaded();
    let scene = Scene::new(&rig);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let mut server = scene.request().open(4, 64).unwrap();
            (0..4).for_each(|n| server.qp.post_send(SendRequest::send_inline(&[n])).unwrap());
            assert!(server.connection.wait_for_end(PATIENCE).unwrap());
        });
        let mut client = scene.connector.open(4, 64).unwrap();
        for n in 0..4 {
            let received = client.cq.wait(PATIENCE).unwrap();
            assert_eq!((received.tag(), received.bytes()), (n.into(), &[n][..]));
        }
    });
}

#[test]
fn a_read_is_served_while_the_responders_program_sleeps() {
    Rig::every_way(|rig| {
        let [(mut client, _connected), (server, _accepted)] = Scene::new(rig).connect();
        let bytes = noise(100_000, 3);
        let region = server.pd.shared_region(bytes.len(), Access::REMOTE_READ).unwrap();
        region.write(0, &bytes).unwrap();
        // From here on, nothing of the server's is polled or called.
        rig.runtime().sleep(Duration::from_millis(20));
        let buffer = client.pd.buffer(bytes.len()).unwrap();
        let read = client.run(SendRequest::read(buffer, region.remote())).into_result().unwrap();
        assert!(read.into_buffer().unwrap()[..] == bytes);
    });
}

#[test]
fn read_depths_are_agreed_and_reach_the_qps() {
    let rig = Rig::new();
    let mut scene = Scene::new(&rig);
    let options = Options::default().responder_resources(2).initiator_depth(255).retry_count(3);
    scene.connector = scene.connector.options(options);
    let settings = scene.connect().map(|(end, _connection)| {
        let it = end.qp.control().attributes().unwrap();
        (it.responder_resources, it.initiator_depth, it.retries)
    });
    assert_eq!(settings, [(2, 16, 3), (16, 2, 3)]);
}

#[test]
fn unreliable_qps_connect_only_to_their_own_kind() {
    let rig = Rig::new();
    let scene = Scene::new(&rig);
    let [client, server] =
        [&scene.client, &scene.server].map(|it| end_of_kind(it, QpKind::Unreliable));
    let connecting = scene.connector.start(&client.qp).unwrap();
    let request = scene.request();
    assert_eq!(request.kind(), QpKind::Unreliable);
    assert_says(request.accept(&end(&scene.server).qp).unwrap_err(), &["is RC", "needs UC"]);
    let refused = connecting.wait().unwrap_err();
    assert_eq!(refused.rejection().unwrap().reason(), RejectReason::INVALID_TRANSPORT);

    let [(mut client, _connected), (mut server, _accepted)] = scene.connect_ends(client, server);
    assert_delivers(&mut client, &mut server);
}

#[test]
fn a_port_connects_to_itself() {
    let rig = Rig::new();
    let scene = Scene::new(&rig);
    let here = Destination::service(scene.server.gid(0).unwrap(), SERVICE);
    let connector = Connector::new(&scene.server, here);
    let scene = Scene { connector, client: scene.server.clone(), ..scene };
    let [(mut client, _connected), (mut server, _accepted)] = scene.connect();
    assert_delivers(&mut client, &mut server);
}

#[test]
fn a_reject_carries_data_and_leaves_the_qp_for_another_try() {
    let rig = Rig::new();
    let scene = Scene::new(&rig);
    let (client, connecting) = scene.start();
    scene.request().reject(&noise(148, 4)).unwrap();
    let error = connecting.wait().unwrap_err();
    assert_eq!(error.rejection().unwrap().private_data(), noise(148, 4));
    assert_says(&error, &["cannot connect to service 0x0000000000001234 at fe80::", "REJ 28"]);

    let [(mut client, _connected), (mut server, _accepted)] =
        scene.connect_ends(client, end(&scene.server));
    assert_delivers(&mut server, &mut client);
}

#[test]
fn a_dropped_request_or_listener_rejects() {
    let rig = Rig::new();
    let scene = Scene::new(&rig);
    let [first, second] = [scene.start(), scene.start()];
    drop(scene.request());
    rig.runtime().sleep(seconds(1));
    drop(scene.listener);
    let third = scene.connector.start(&end(&scene.client).qp).unwrap();
    let errors = [first.1, second.1, third].map(|connecting| connecting.wait().unwrap_err());
    assert_eq!(errors.each_ref().map(|it| it.rejection().unwrap().reason().get()), [28, 8, 8]);
    assert_says(&errors[2], &["Nothing there listens"]);
}

#[test]
fn descriptors_are_readable_exactly_when_there_is_news() {
    let rig = Rig::new();
    let (scene, runtime) = (Scene::new(&rig), rig.runtime());
    let readable = |it: &dyn AsFd| runtime.wait(&[it.as_fd()], runtime.deadline(seconds(1) / 10));
    assert!(!readable(&scene.listener));
    let [(_client, mut connecting), _other] = [scene.start(), scene.start()];
    assert!(!readable(&connecting) && connecting.poll().unwrap().is_none());

    let requests = [(); 2].map(|()| {
        assert!(readable(&scene.listener));
        scene.listener.poll().unwrap().unwrap()
    });
    assert!(!readable(&scene.listener));
    let ([request, _], server) = (requests, end(&scene.server));
    let mut accepting = request.start(&server.qp).unwrap();
    assert!(readable(&connecting) && readable(&accepting));
    assert!(connecting.poll().unwrap().is_some() && accepting.poll().unwrap().is_some());
    assert_says(connecting.poll().unwrap_err(), &["handed out already"]);
}

#[test]
fn bad_arguments_are_named_and_change_nothing() {
    let rig = Rig::new();
    let scene = Scene::new(&rig);
    let (client, connector) = (end(&scene.client), &scene.connector);
    let refusal = |connector: &Connector, end: &End| connector.connect(&end.qp).unwrap_err();
    let to = |destination| Connector::new(&scene.client, destination);
    let server = Destination::service(scene.server.gid(0).unwrap(), SERVICE);
    let nobody = Destination::service(Gid::link_local(Guid(5)), SERVICE);
    let by_ip = to(address("192.0.2.1:7").into());

    assert_says(refusal(&connector.clone().private_data(&[1; 93]), &client), &["93", "holds 92"]);
    assert_says(refusal(&by_ip.private_data(&[1; 57]), &client), &["57", "holds 56"]);
    assert_says(refusal(connector, &end_of_kind(&scene.client, QpKind::Datagram)), &["is UD"]);
    assert_says(refusal(connector, &end(&scene.server)), &["another port"]);
    assert_says(refusal(&to(nobody), &client), &["no path to fe80::5"]);
    assert_says(refusal(&to(server.pkey(PKey(0x8123))), &client), &["0x0123"]);
    assert_says(Listener::bind(&scene.server, SERVICE).unwrap_err(), &["already serves"]);
    assert!(scene.listener.poll().unwrap().is_none());

    let [(mut client, _connected), (mut server, _accepted)] =
        scene.connect_ends(client, end(&scene.server));
    assert!(matches!(refusal(connector, &client).cause(), Cause::UnusableQp(_)));
    assert_delivers(&mut client, &mut server);
}

#[test]
fn a_datagram_service_is_located_and_reached() {
    let rig = Rig::new();
    let (client, server) = (rig.port("client"), rig.port("server"));
    let connector = Connector::new(&client, Destination::service(server.gid(0).unwrap(), SERVICE));
    let [mut client, mut server] = [client, server].map(|it| end_of_kind(&it, QpKind::Datagram));
    let _other = Listener::bind(&server.port, ServiceId(1)).unwrap();
    assert_says(connector.locate().unwrap_err(), &["no such service"]);

    server.qp.control().set_qkey(QKey(77)).unwrap();
    let _advertisement = Advertisement::bind(&server.qp, SERVICE, b"v1").unwrap();
    let found = connector.locate().unwrap();
    assert!(found.private_data().starts_with(b"v1\0"));
    let handle = client.pd.address_handle(&client.port, found.address()).unwrap();
    let datagram = SendRequest::send_inline(b"hello").to(&handle, found.peer().qpn(), found.qkey());
    client.run(datagram).status().unwrap();
    assert_eq!(server.done().bytes(), b"hello");
}
