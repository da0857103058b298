//! The times at which requests end, by the device's clock.

use std::time::Duration;

use ferrib::sim::Profile;
use ferrib::verbs::*;
use ferrib_sim::internal::ProfileExt;

use crate::rig::{End, PATIENCE, Rig};

fn next(end: &mut End, clock: &Clock) -> (Completion, Option<Duration>) {
    let runtime = end.port.device().runtime();
    let deadline = runtime.deadline(PATIENCE);
    loop {
        if let Some(found) = end.cq.poll_timestamped(clock) {
            return found;
        }
        assert!(runtime.now() < deadline, "nothing completes");
        runtime.sleep(Duration::from_micros(100));
    }
}

#[test]
fn a_completion_has_the_time_at_which_it_came_however_late_it_is_polled() {
    Rig::every_way(|rig| {
        let (mut a, mut b) = rig.pair();
        let clock = b.port.device().clock().unwrap();
        let mut moments = vec![clock.now().unwrap()];
        for _ in 0..3 {
            b.qp.post_receive(b.buffer(&[0; 64]), 0).unwrap();
            a.run(SendRequest::send_inline(b"now")).check().unwrap();
            moments.push(clock.now().unwrap());
        }
        for &[before, after] in moments.array_windows() {
            let time = next(&mut b, &clock).1.unwrap();
            assert!((before..=after).contains(&time), "{time:?} in {moments:?}");
        }

        a.qp.post_send(SendRequest::send_inline(b"too long")).unwrap();
        b.qp.post_receive(b.buffer(b"x"), 0).unwrap();
        let (failed, time) = next(&mut b, &clock);
        assert_eq!((failed.status(), time), (Err(WorkError::LocalLength), None));
    });
}

#[test]
fn the_clock_keeps_the_runtime_s_time_and_stamps_only_its_own_device() {
    let rig = Rig::new();
    let (mut a, mut b) = rig.pair();
    let [own, foreign] = [&a, &b].map(|end| end.port.device().clock().unwrap());
    let start = own.now().unwrap();
    a.port.device().runtime().sleep(Duration::from_secs(40));
    assert_eq!((own.now().unwrap() - start).as_secs(), 40);

    b.qp.post_receive(b.buffer(b"room"), 0).unwrap();
    a.qp.post_send(SendRequest::send_inline(b"data")).unwrap();
    let (done, time) = next(&mut a, &foreign);
    assert_eq!((done.status(), time), (Ok(()), None));
}

#[test]
fn a_device_that_states_no_frequency_has_no_clock() {
    let rig = Rig::new();
    let port = rig.port_with("a", Profile::default().capability("device_frequency_khz", 0));
    assert_eq!(port.device().clock().unwrap_err().kind(), ErrorKind::Unsupported);
}
