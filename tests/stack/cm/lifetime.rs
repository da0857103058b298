//! How connections end.

use std::os::fd::AsFd;
use std::sync::Arc;

use ferrib::cm::Cause;
use ferrib::verbs::WorkError;
use ferrib::verbs::runtime::Signal;

use super::*;

#[test]
fn a_disconnect_flushes_both_qps_and_says_why() {
    Rig::every_way(|rig| {
        let scene = Scene::new(rig);
        let [(mut client, connected), (mut server, accepted)] = scene.connect();
        let signal = Arc::new(Signal::new().unwrap());
        accepted.notify(&signal);
        assert!(accepted.is_connected() && accepted.ended().is_none() && !signal.clear());

        assert!(connected.close(PATIENCE));
        assert!(rig.runtime().wait(&[signal.as_fd()], rig.runtime().deadline(PATIENCE)));
        assert!(matches!(accepted.ended().unwrap().cause(), Cause::Disconnected));
        assert_eq!([client.next().status(), server.next().status()], [Err(WorkError::Flushed); 2]);
    });
}

#[test]
fn crossed_disconnects_both_finish() {
    let rig = Rig::new();
    let scene = Scene::new(&rig);
    let [(_client, connected), (_server, accepted)] = scene.connect();
    accepted.disconnect();
    assert!(connected.close(seconds(1) / 2) && accepted.close(seconds(1) / 2));
}

#[test]
fn a_lost_dreq_is_resent_after_every_handle_but_the_port_is_gone() {
    let rig = Rig::new();
    let scene = Scene::new(&rig);
    let [client, (_server, accepted)] = scene.connect();
    let mut losses = 0..2;
    lose(&rig, move |name| name == "DREQ" && losses.next().is_some());
    drop((client, scene.connector));
    assert!(!accepted.wait_for_end(seconds(2)).unwrap());
    assert!(accepted.wait_for_end(seconds(2)).unwrap());
}

#[test]
fn a_peer_hears_of_a_program_that_drops_everything() {
    Rig::every_way(|rig| {
        let scene = Scene::new(rig);
        let [client, (_server, accepted)] = scene.connect();
        drop((client, scene.connector, scene.client));
        assert!(accepted.wait_for_end(PATIENCE).unwrap());
        // Nothing has kept the adapter open, so its name is free.
        rig.port("client");
    });
}

#[test]
fn a_qp_is_held_through_timewait_and_no_longer() {
    let rig = Rig::new();
    let scene = Scene::new(&rig);
    let [(mut client, connected), _server] = scene.connect();
    assert!(connected.close(PATIENCE));
    assert!(client.next().status().is_err());
    client.qp.reset().unwrap();
    assert!(matches!(scene.connector.start(&client.qp).unwrap_err().cause(), Cause::UnusableQp(_)));

    rig.runtime().sleep(seconds(20));
    let [(mut client, _connected), (mut server, _accepted)] =
        scene.connect_ends(client, end(&scene.server));
    assert_delivers(&mut client, &mut server);
}

#[test]
fn a_cancelled_request_leaves_the_backlog_or_fails_its_accept() {
    let rig = Rig::new();
    let scene = Scene::new(&rig);
    let attempts = [scene.start(), scene.start()];
    let taken = scene.request();
    rig.runtime().sleep(seconds(1) / 10);
    drop(attempts);
    rig.runtime().sleep(seconds(1) / 10);
    assert!(scene.listener.poll().unwrap().is_none());
    let server = end(&scene.server);
    assert_says(taken.accept(&server.qp).unwrap_err(), &["cannot accept", "given up"]);
    assert_eq!(state(&server), QpState::Init);
}
