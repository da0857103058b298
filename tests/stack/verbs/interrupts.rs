//! Sleeping until a completion: arming, vectors and moderation.

use std::os::fd::AsFd;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::{Duration, Instant};

use ferrib::verbs::internal::services::{self, Service};
use ferrib::verbs::*;

use crate::rig::{End, PATIENCE, Rig};

fn wakes_within(rig: &Rig, cq: &CompletionQueue, timeout: Duration) -> bool {
    rig.runtime().wait(&[cq.as_fd()], rig.runtime().deadline(timeout))
}

#[test]
fn no_wake_up_is_lost_between_threads() {
    for rig in [Rig::threaded(), Rig::threaded().late()] {
        let (a, b) = rig.pair();
        let play = |mut end: End, serves: bool| {
            let mut buffer = end.pd.buffer(1).unwrap();
            for turn in 0..300 {
                end.qp.post_receive(buffer, 0).unwrap();
                if serves || turn > 0 {
                    end.qp.post_send(SendRequest::send_inline(b"x").unsignalled()).unwrap();
                }
                buffer = loop {
                    if let Some(received) = end.cq.poll() {
                        break received.into_result().unwrap().into_buffer().unwrap();
                    }
                    end.cq.arm();
                    assert!(wakes_within(&rig, &end.cq, PATIENCE));
                };
            }
            if !serves {
                assert_eq!(end.run(SendRequest::send_inline(b"x")).status(), Ok(()));
            }
            end
        };
        std::thread::scope(|scope| {
            let server = scope.spawn(|| play(a, true));
            drop((play(b, false), server.join().unwrap()));
        });
    }
}

#[test]
fn a_sleeper_for_solicited_messages_sleeps_through_others() {
    let rig = Rig::new();
    let (mut a, mut b) = rig.pair();
    let wakes = |cq: &CompletionQueue| wakes_within(&rig, cq, Duration::from_secs(1));
    (0..2).for_each(|_| b.qp.post_receive(b.pd.buffer(1).unwrap(), 0).unwrap());
    assert!(b.cq.poll().is_none());
    b.cq.arm_solicited();
    a.qp.post_send(SendRequest::send_inline(b"1")).unwrap();
    assert!(!wakes(&b.cq));
    a.qp.post_send(SendRequest::send_inline(b"2").solicited()).unwrap();
    assert!(wakes(&b.cq));
}

/// Holds up the control task, as a slow command would, until its receiver's sender is dropped.
struct Stall(Sender<()>, Receiver<()>);

impl Service for Stall {
    fn step(&mut self, _now: Instant) -> Option<Instant> {
        _ = self.0.send(());
        _ = self.1.recv();
        None
    }
}

#[test]
fn sixteen_cqs_wake_their_waiters_without_the_control_task_and_the_others_through_it() {
    let rig = Rig::threaded();
    let port = rig.port("a");
    let new_end = || {
        let end = End::new(port.clone(), |pd| pd.queue_pair(QpKind::Reliable));
        connect_to_itself(&end);
        end
    };
    let mut ends = Vec::from_iter(std::iter::repeat_with(new_end).take(17));
    ends.swap_remove(3);
    ends.insert(0, new_end());
    // The one that was made last has the vector that fell free. The seventeenth has none.
    let without_vector = 4;

    let ((began, has_begun), (end_stall, has_ended)) = (channel(), channel());
    let _stall = services::start(port.device(), Stall(began, has_ended));
    has_begun.recv().unwrap();
    for (index, end) in ends.iter_mut().enumerate() {
        let has_vector = index != without_vector;
        for _ in 0..if has_vector { 5 } else { 1 } {
            assert!(end.cq.poll().is_none());
            end.cq.arm();
            assert!(!wakes_within(&rig, &end.cq, Duration::ZERO));
            end.qp.post_send(SendRequest::write_inline(&[], RemoteBuffer::default())).unwrap();
            let timeout = if has_vector { PATIENCE } else { Duration::from_millis(50) };
            assert_eq!(wakes_within(&rig, &end.cq, timeout), has_vector, "CQ {index}");
            if has_vector {
                end.cq.poll().unwrap().check().unwrap();
            }
        }
    }
    drop(end_stall);
    assert!(wakes_within(&rig, &ends[without_vector].cq, PATIENCE));
}

fn connect_to_itself(end: &End) {
    let (here, sending) = (end.port.attributes().unwrap(), Sending::new(0.into()));
    let peer = Peer::new(Address::new(here.lid), end.qp.number(), sending.psn, here.active_mtu);
    end.qp.control().connect(&peer, &sending).unwrap();
}

#[test]
fn a_moderated_cq_wakes_after_its_count_or_its_period() {
    const PERIOD: Duration = Duration::from_millis(4);
    for rig in [Rig::new().synchronous(), Rig::new().late()] {
        let (mut a, mut b) = rig.pair();
        let mut time_to_wake = |count, period, messages| {
            b.cq.moderate(count, period).unwrap();
            assert!(b.cq.poll().is_none());
            b.cq.arm();
            let start = rig.runtime().now();
            for _ in 0..messages {
                b.qp.post_receive(b.pd.buffer(1).unwrap(), 0).unwrap();
                a.qp.post_send(SendRequest::send_inline(b"x").unsignalled()).unwrap();
            }
            assert!(wakes_within(&rig, &b.cq, PATIENCE));
            let waited = rig.runtime().now() - start;
            (0..messages).for_each(|_| drop(b.done()));
            waited
        };
        time_to_wake(0, Duration::ZERO, 1);
        assert!((PERIOD..2 * PERIOD).contains(&time_to_wake(3, PERIOD, 2)));
        assert!(time_to_wake(3, PERIOD, 3) < PERIOD / 2);
        assert!((PERIOD..2 * PERIOD).contains(&time_to_wake(0, PERIOD, 5)));
        assert!(time_to_wake(3, Duration::ZERO, 1) < PERIOD / 2);
    }
}

#[test]
fn a_client_moderates_too_and_a_period_that_is_too_long_is_refused() {
    let rig = Rig::held();
    let (mut a, mut b) = rig.pair();
    let error = b.cq.moderate(1, Duration::from_micros(4096)).unwrap_err();
    assert!(error.to_string().contains("at most 4095 µs"), "{error}");
    b.cq.moderate(100, Duration::from_micros(4095)).unwrap();
    b.qp.post_receive(b.pd.buffer(1).unwrap(), 0).unwrap();
    b.cq.arm();
    a.qp.post_send(SendRequest::send_inline(b"x")).unwrap();
    assert!(wakes_within(&rig, &b.cq, PATIENCE));
    assert_eq!(b.done().bytes(), b"x");
}
