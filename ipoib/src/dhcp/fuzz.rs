//! Fuzzes the client with a server's messages, rivals, a link that comes and goes, and time.

use std::time::Duration;

use ferrib_fuzz::{reached, run};
use ferrib_inet::conflict::Seen;

use super::Reply;
use super::tests::{ACK, NAK, OFFER, Rig, USUAL, message};

/// A step is an event, a pause, and a message.
const STEP_LEN: usize = 2 + 300;

/// The client sends only what RFC 2131 allows, never spins or floods, takes only a lease that an
/// interface can have, and always has a next thing to do.
fn client_target(input: &[u8]) {
    assert!(Reply::parse(input).is_none() || input.len() >= 28 + 240);
    let mut rig = Rig::new();
    for step in input.chunks(STEP_LEN) {
        let [event, pause, message @ ..] = step else { break };
        let pause = Duration::from_millis((1 << (pause % 22)) / 2);
        match event % 8 {
            1 => [false, true].into_iter().for_each(|up| rig.set_link(up)),
            2 => rig.hear(Seen::Reply),
            _ => _ = rig.receive(message.to_vec()),
        }
        rig.run(pause);
        assert!(rig.sent.len() as u64 <= 4 + pause.as_secs());
        rig.sent.drain(..).for_each(|sent| reached(sent.name()));
        assert!(rig.client.deadline().is_some_and(|deadline| deadline > rig.now));
        if let Some(lease) = rig.lease {
            reached("lease");
            let router = Vec::from_iter(lease.router().map(Into::into));
            assert_eq!(ferrib_inet::problem(&[lease.network().0], &router), None);
        }
    }
}

#[test]
fn fuzz_client() {
    let step = |event, pause, kind| {
        let mut step = [&[event, pause][..], &message(kind, USUAL)].concat();
        step.resize(STEP_LEN, 0);
        step
    };
    let samples = [
        [step(0, 0, OFFER), step(0, 20, ACK), step(0, 21, ACK)].concat(),
        [step(0, 0, OFFER), step(0, 10, ACK), step(1, 0, ACK), step(0, 12, NAK)].concat(),
        [step(0, 0, OFFER), step(0, 0, ACK), step(2, 15, ACK)].concat(),
    ];
    let paths = ["discover", "select", "reboot", "renew", "rebind", "decline", "lease"];
    run(client_target, &samples, 5000, &paths);
}
