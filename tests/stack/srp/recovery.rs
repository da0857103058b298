//! Targets that go away, cables that are pulled, and disks that are swapped.

use std::time::Duration;

use ferrib::srp::{Disk, Error, Initiator, Request, Target};
use ferrib::verbs::Port;
use ferrib_sim::Profile;
use ferrib_sim::internal::{Fault, ProfileExt, When};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::memory::{Call, Memory};
use super::storage::{poll_until, stall};
use super::{SIZE, Setup, assert_says, filled, read, serve};
use crate::rig::{Rig, noise};

pub fn cable(rig: &Rig, node: &str, plugged: bool) {
    rig.testbed.fabric().set_cable(node, plugged).unwrap();
}

/// Two paths, through the given adapters of the initiator.
pub fn over_both(
    ports: [&Port; 2],
    addresses: [&ferrib::srp::TargetAddress; 2],
) -> (Initiator, Disk) {
    let builder = Initiator::builder().path(ports[0], addresses[0]).path(ports[1], addresses[1]);
    let mut initiator = builder.depth(8).connect().unwrap();
    let disk = initiator.open(0).unwrap();
    (initiator, disk)
}

#[test]
fn restarts_at_any_moment_lose_no_acknowledged_write() {
    let config = ProptestConfig {
        cases: 3,
        rng_seed: RngSeed::Fixed(5),
        failure_persistence: None,
        ..ProptestConfig::default()
    };
    proptest!(config, |(restarts in vec((0..6_usize, 0..500_u64), 2..5))| restart(&restarts));
}

/// Each restart comes after so many of eight writes have completed, and takes so many milliseconds.
fn restart(restarts: &[(usize, u64)]) {
    let rig = Rig::seeded(5);
    let Setup { mut initiator, disk, mut target, memory, server, .. } = Setup::new(&rig);
    for (round, &(early, outage)) in (1..).zip(restarts) {
        for block in 0..8 {
            initiator
                .submit(Request::write(&disk, block * 4096, filled(&initiator, 4096, round)))
                .unwrap();
        }
        (0..early).for_each(|_| assert!(initiator.wait().unwrap().status().is_ok()));
        drop(target);
        rig.runtime().sleep(Duration::from_millis(outage));
        target = serve(&server, memory.clone());
        (early..8).for_each(|_| drop(initiator.wait().unwrap().into_result().unwrap()));
        assert!(memory.state().cached[..8 * 4096].iter().all(|&byte| byte == round));
    }
}

#[test]
fn a_cut_path_fails_over_to_another_adapter_and_back() {
    let (rig, memory) = (Rig::new(), Memory::new(SIZE, 1));
    let [a, b, x, y] = ["a", "b", "x", "y"].map(|node| rig.port(node));
    let target =
        Target::builder().port(&x).port(&y).lun(memory.clone()).allow_any().start().unwrap();
    let (mut initiator, disk) =
        over_both([&a, &b], [&target.addresses()[0], &target.addresses()[1]]);
    assert!(initiator.check_paths(&disk).iter().all(Result::is_ok));
    for (turn, (node, survivor)) in [("a", 1), ("y", 0)].into_iter().enumerate() {
        let data = noise(20_000, turn as u64 + 7);
        cable(&rig, node, false);
        let start = rig.runtime().now();
        initiator.write_at(&disk, 512, &data).unwrap();
        assert_eq!(initiator.active_path(), Some(survivor));
        assert!(rig.runtime().now() - start < Duration::from_secs(10));
        assert!(memory.state().cached[512..][..data.len()] == data);
        assert!(read(&mut initiator, &disk, 512, data.len()) == data);
        cable(&rig, node, true);
    }
}

#[test]
fn a_disk_is_found_by_its_identifier_under_another_number() {
    let (rig, ours, theirs) = (Rig::new(), Memory::new(SIZE, 1), Memory::new(SIZE, 2));
    let client = rig.port("client");
    let first = serve(&rig.port("x"), ours.clone());
    let second = Target::builder().port(&rig.port("y")).lun(theirs.clone()).lun(ours.clone());
    let second = second.allow_any().start().unwrap();
    let (mut initiator, disk) = over_both([&client; 2], [first.address(), second.address()]);
    drop(first);
    initiator.write_at(&disk, 0, &[7; 512]).unwrap();
    assert_eq!((ours.state().cached[0], theirs.state().writes), (7, 0));
}

#[test]
fn a_path_to_another_disk_is_reported_and_never_used() {
    let (rig, ours, theirs) = (Rig::new(), Memory::new(SIZE, 1), Memory::new(SIZE, 2));
    let (client, x) = (rig.port("client"), rig.port("x"));
    let (first, second) = (serve(&x, ours.clone()), serve(&rig.port("y"), theirs.clone()));
    let (mut initiator, disk) = over_both([&client; 2], [first.address(), second.address()]);
    assert!(matches!(initiator.check_paths(&disk)[..], [Ok(()), Err(Error::DifferentDisk { .. })]));
    drop(first);
    initiator.submit(Request::write(&disk, 0, filled(&initiator, 512, 7))).unwrap();
    assert!(initiator.wait_timeout(Duration::from_millis(300)).is_none());
    let _first = serve(&x, ours.clone());
    assert!(initiator.wait().unwrap().status().is_ok());
    assert_eq!((ours.state().cached[0], theirs.state().writes), (7, 0));
}

#[test]
fn if_a_different_disk_answers_after_a_reconnect_everything_stops() {
    let (rig, impostor) = (Rig::new(), Memory::new(SIZE, 2));
    let Setup { mut initiator, disk, target, server, .. } = Setup::new(&rig);
    drop(target);
    let _target = serve(&server, impostor.clone());
    for _ in 0..2 {
        let error = initiator.write_at(&disk, 0, &[1; 512]).unwrap_err();
        assert_says(error, &["different disk", "naa.3000000000000001", "naa.3000000000000002"]);
    }
    assert_eq!(impostor.state().writes, 0);
    let new = initiator.open(0).unwrap();
    assert_eq!(read(&mut initiator, &new, 0, 512), noise(SIZE, 2)[..512]);
}

#[test]
fn without_a_path_io_fails_in_time_with_the_cause_and_works_again_later() {
    let (rig, timeout) = (Rig::new(), Duration::from_secs(3));
    let Setup { mut initiator, disk, target, memory, server, .. } =
        Setup::with(&rig, |it| it.reconnect_timeout(timeout));
    drop(target);
    let start = rig.runtime().now();
    initiator.submit(Request::read(&disk, 0, filled(&initiator, 512, 1))).unwrap();
    let failed = initiator.wait().unwrap();
    assert!((timeout..timeout + Duration::from_secs(1)).contains(&(rig.runtime().now() - start)));
    assert_says(failed.check().unwrap_err(), &["no path", "3s"]);
    assert_eq!(failed.into_buffer().unwrap().len(), 512);
    let _target = serve(&server, memory);
    poll_until(&mut initiator, |it| it.active_path().is_some());
    assert_eq!(read(&mut initiator, &disk, 0, 512), noise(SIZE, 1)[..512]);
}

#[test]
fn when_the_adapter_vanishes_each_request_fails_once_and_promptly() {
    let rig = Rig::new();
    let (profile, target) = (Profile::default(), serve(&rig.port("server"), Memory::new(SIZE, 1)));
    let monitor = profile.monitor();
    let mut initiator =
        Initiator::connect(&rig.port_with("client", profile), target.address()).unwrap();
    let disk = initiator.open(0).unwrap();
    cable(&rig, "server", false);
    (0..8).for_each(|tag| {
        initiator.submit(Request::read(&disk, 0, filled(&initiator, 512, 0)).tag(tag)).unwrap()
    });
    let start = rig.runtime().now();
    monitor.inject(Fault::Vanish, When::Now);
    let failed = std::iter::from_fn(|| initiator.wait()).filter(|it| it.status().is_err());
    assert_eq!(failed.filter_map(|it| it.into_buffer()).count(), 8);
    assert!(matches!(initiator.flush(&disk), Err(Error::Verbs { .. })));
    assert!(rig.runtime().now() - start < Duration::from_secs(5));
}

#[test]
fn a_write_stalled_in_the_old_session_cannot_undo_a_newer_one() {
    let (rig, memory) = (Rig::threaded(), Memory::new(SIZE, 1));
    let [client, x, y] = ["client", "x", "y"].map(|node| rig.port(node));
    let target =
        Target::builder().port(&x).port(&y).lun(memory.clone()).allow_any().start().unwrap();
    let builder =
        target.addresses().iter().fold(Initiator::builder(), |it, to| it.path(&client, to));
    let mut initiator = builder.path_timeout(Duration::from_secs(1)).connect().unwrap();
    let disk = initiator.open(0).unwrap();
    let old = Request::write(&disk, 0, filled(&initiator, 512, 1));
    stall(&mut initiator, &memory, Call::Write, old);
    // The target sees no end of the old channel, so it has no cause to hold back the new one.
    // On a busy machine the short path timeout may have changed the path, or ended it, already.
    if let Some(path) = initiator.active_path() {
        cable(&rig, ["x", "y"][path], false);
    }
    poll_until(&mut initiator, |it| it.active_path().is_none());

    // Were the write sent again now, it would complete, and the stalled one would land later.
    assert!(initiator.wait_timeout(Duration::from_millis(700)).is_none());
    assert_eq!((memory.state().writes, initiator.active_path()), (0, None));
    memory.release();
    assert!(initiator.wait().unwrap().status().is_ok());
    assert_eq!(memory.state().writes, 2);
    initiator.write_at(&disk, 0, &[2; 512]).unwrap();
    target.stop().unwrap();
    assert_eq!(memory.state().stable[..512], [2; 512]);
}
