//! Lost messages, silent peers and crowds.

use std::collections::BTreeSet;

use ferrib::cm::Options;

use super::*;

#[test]
fn a_peer_that_never_answers_gives_one_error_that_says_what_went_where() {
    let rig = Rig::new();
    let scene = Scene::new(&rig);
    lose(&rig, |_| true);
    let (start, client) = (rig.runtime().now(), end(&scene.client));
    let error = scene.connector.connect(&client.qp).unwrap_err();
    let (gid, lid) = (scene.server.gid(0).unwrap(), scene.server.attributes().unwrap().lid);
    assert!(error.is_timeout());
    assert_says(&error, &[&gid.to_string(), &format!("LID {lid} "), "REQ, sent 16 times"]);
    assert!((17..23).contains(&(rig.runtime().now() - start).as_secs()));
    assert_eq!(state(&client), QpState::Init);
}

#[test]
fn a_slow_server_keeps_an_impatient_client_waiting() {
    let rig = Rig::new();
    let mut scene = Scene::new(&rig);
    scene.connector = scene.connector.options(Options::default().retries(1));
    let ((_client, connecting), server) = (scene.start(), end(&scene.server));
    rig.runtime().sleep(seconds(50));
    let _accepted = scene.request().accept(&server.qp).unwrap();
    assert!(connecting.wait().unwrap().is_connected());
}

#[test]
fn a_first_message_that_overtakes_a_lost_rtu_establishes_the_connection() {
    Rig::every_way(|rig| {
        let scene = Scene::new(rig);
        lose(rig, |name| name == "RTU");
        let ((mut client, connecting), mut server) = (scene.start(), end(&scene.server));
        let mut accepting = scene.request().start(&server.qp).unwrap();
        let _connected = connecting.wait().unwrap();
        assert!(accepting.poll().unwrap().is_none());

        client.run(SendRequest::send_inline(b"first")).status().unwrap();
        let _accepted = accepting.wait().unwrap();
        assert_eq!(server.done().bytes(), b"first");
        assert_delivers(&mut server, &mut client);
    });
}

#[test]
fn a_server_that_sees_the_message_first_can_reply_at_once() {
    Rig::every_way(|rig| {
        let scene = Scene::new(rig);
        lose(rig, |name| name == "RTU");
        let ((mut client, connecting), mut server) = (scene.start(), end(&scene.server));
        let mut accepting = scene.request().start(&server.qp).unwrap();
        let _connected = connecting.wait().unwrap();
        client.qp.post_send(SendRequest::send_inline(b"first").unsignalled()).unwrap();
        assert_eq!(server.done().bytes(), b"first");
        let _accepted = accepting.establish().unwrap();
        assert_delivers(&mut server, &mut client);
    });
}

/// Moves finished attempts to `open`, and counts those that failed.
fn settle(attempts: &mut Vec<(Qpn, Connecting)>, open: &mut Vec<(Qpn, Connection)>) -> usize {
    let mut failures = 0;
    attempts.retain_mut(|(qpn, connecting)| {
        match connecting.poll() {
            Ok(None) => return true,
            Ok(Some(connection)) => open.push((*qpn, connection)),
            Err(_) => failures += 1,
        }
        false
    });
    failures
}

#[test]
fn two_hundred_clients_pass_a_backlog_of_eight_despite_losses() {
    let rig = Rig::new();
    let scene = Scene::new(&rig);
    scene.listener.set_backlog(8);
    let mut random = fastrand::Rng::with_seed(7);
    lose(&rig, move |name| ["REQ", "REP", "RTU"].contains(&name) && random.f32() < 0.3);
    let [(client, mut client_qps), (server, mut server_qps)] =
        [&scene.client, &scene.server].map(|port| (end(port), Vec::new()));
    let new_qp = |on: &End| on.pd.queue_pair(QpKind::Reliable).depth(1, 1).build(&on.port, &on.cq);

    client_qps.extend((0..200).map(|_| new_qp(&client).unwrap()));
    let start = |qp| (ferrib::verbs::QueuePair::number(qp), scene.connector.start(qp).unwrap());
    let (mut connecting, mut accepting) =
        (client_qps.iter().map(start).collect::<Vec<_>>(), vec![]);
    let (mut connected, mut accepted, mut failures) = (Vec::new(), Vec::new(), 0);
    while !connecting.is_empty() || !accepting.is_empty() {
        rig.runtime().sleep(seconds(1) / 20);
        let requests: Vec<_> = std::iter::from_fn(|| scene.listener.poll().unwrap()).collect();
        assert!(requests.len() <= 8);
        for request in requests {
            let qp = new_qp(&server).unwrap();
            accepting.push((qp.number(), request.start(&qp).unwrap()));
            server_qps.push(qp);
        }
        failures += settle(&mut connecting, &mut connected);
        settle(&mut accepting, &mut accepted);
    }
    rig.runtime().sleep(seconds(60));

    assert!(connected.len() + failures == 200 && failures < 10, "{failures} failed");
    let open = |side: &[(Qpn, Connection)], order: fn(Qpn, Qpn) -> [Qpn; 2]| {
        let open = side.iter().filter(|(_, connection)| connection.is_connected());
        open.map(|(qpn, it)| order(*qpn, it.peer().qpn())).collect::<BTreeSet<_>>()
    };
    assert_eq!(open(&connected, |a, b| [a, b]), open(&accepted, |a, b| [b, a]));
    assert!(open(&connected, |a, b| [a, b]).len() > 190);
}
