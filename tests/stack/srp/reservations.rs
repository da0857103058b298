//! Two hosts that fence each other, one of them with two paths.

use std::time::Duration;

use ferrib::srp::ReservationType::*;
use ferrib::srp::scsi::Status;
use ferrib::srp::{Disk, Error, Initiator, Target};

use super::memory::Memory;
use super::recovery::{cable, over_both};
use super::target::channel::{Channel, GOOD, TEST_UNIT_READY, WAS_RESET};
use super::{SIZE, assert_says, serve};
use crate::rig::Rig;

const OURS: u64 = 0xa1;
const THEIRS: u64 = 0xb2;

struct Host(Initiator, Disk);

impl Host {
    fn may_write(&mut self) -> bool {
        match self.0.write_at(&self.1, 0, &[1; 512]) {
            Err(Error::Status { status: Status::RESERVATION_CONFLICT, .. }) => false,
            result => result.map(|()| true).unwrap(),
        }
    }

    fn keys(&mut self) -> Vec<u64> {
        let mut keys = self.0.registered_keys(&self.1).unwrap();
        keys.sort_unstable();
        keys
    }

    /// Moves to the other path, and mends the first.
    fn fail_over(&mut self, rig: &Rig) {
        let path = self.0.active_path().unwrap();
        cable(rig, ["a", "b"][path], false);
        self.0.wait_timeout(Duration::from_secs(2));
        assert_eq!(self.0.active_path(), Some(1 - path));
        cable(rig, ["a", "b"][path], true);
        self.0.wait_timeout(Duration::from_secs(3));
    }
}

fn scene(rig: &Rig) -> (Host, Host, Target) {
    let [a, b, c, x, y] = ["a", "b", "c", "x", "y"].map(|node| rig.port(node));
    let target = Target::builder().port(&x).port(&y).lun(Memory::new(SIZE, 1));
    let target = target.allow_any().start().unwrap();
    let (ours, disk) = over_both([&a, &b], [&target.addresses()[0], &target.addresses()[1]]);
    let mut theirs = Initiator::connect(&c, target.address()).unwrap();
    let their_disk = theirs.open(0).unwrap();
    (Host(ours, disk), Host(theirs, their_disk), target)
}

#[test]
fn a_reservation_of_any_type_follows_its_holder_from_path_to_path() {
    let rig = Rig::new();
    let (mut we, mut they, _target) = scene(&rig);
    assert_says(we.0.reserve(&we.1, WriteExclusive).unwrap_err(), &["`register`"]);
    assert_says(we.0.register(&we.1, 0, false).unwrap_err(), &["cannot be 0"]);
    for kind in [WriteExclusive, ExclusiveAccessRegistrantsOnly, WriteExclusiveAllRegistrants] {
        we.0.register(&we.1, OURS, false).unwrap();
        assert_eq!(they.keys(), [OURS, OURS]);
        we.0.reserve(&we.1, kind).unwrap();
        for _ in 0..3 {
            we.fail_over(&rig);
            assert_eq!((we.may_write(), they.may_write()), (true, false), "{kind:?}");
        }
        we.0.reserve(&we.1, kind).unwrap();
        let holder = if kind == WriteExclusiveAllRegistrants { 0 } else { OURS };
        assert_eq!(they.0.reservation(&they.1).unwrap(), Some((holder, kind)));
        we.0.release(&we.1).unwrap();
        assert!(they.may_write(), "{kind:?}");
        we.0.unregister(&we.1).unwrap();
        assert_eq!(they.keys(), []);
    }
}

#[test]
fn a_reservation_returns_to_the_first_path_if_the_second_fails_as_it_takes_over() {
    let rig = Rig::new().late();
    let (mut we, mut they, _target) = scene(&rig);
    we.0.register(&we.1, OURS, false).unwrap();
    we.0.reserve(&we.1, WriteExclusive).unwrap();
    assert!(we.may_write());
    cable(&rig, "a", false);
    // Taking over unregisters the first path, and more queries follow before the second is used.
    let has_taken_over = (0..2000).any(|_| {
        rig.runtime().sleep(Duration::from_millis(1));
        assert!(we.0.poll().is_none());
        _ = we.0.arm();
        rig.runtime().sleep(Duration::from_millis(1));
        they.keys() == [OURS]
    });
    assert!(has_taken_over);
    cable(&rig, "b", false);
    cable(&rig, "a", true);
    we.0.wait_timeout(Duration::from_secs(5));
    assert_eq!(we.0.active_path(), Some(0));
    assert_eq!((we.may_write(), they.may_write()), (true, false));
}

#[test]
fn a_host_that_is_preempted_stays_out_on_every_path() {
    let rig = Rig::new();
    let (mut we, mut they, _target) = scene(&rig);
    we.0.register(&we.1, OURS, false).unwrap();
    we.0.reserve(&we.1, WriteExclusiveRegistrantsOnly).unwrap();
    they.0.register(&they.1, THEIRS, false).unwrap();
    they.0.preempt(&they.1, OURS, WriteExclusiveRegistrantsOnly).unwrap();
    for _ in 0..2 {
        assert_eq!((we.may_write(), they.may_write()), (false, true));
        we.fail_over(&rig);
    }
    assert_eq!(we.keys(), [THEIRS]);
}

#[test]
fn a_path_that_was_down_gets_the_present_key_or_loses_its_old_one() {
    for is_preempted in [false, true] {
        let rig = Rig::new();
        let (mut we, mut they, _target) = scene(&rig);
        we.0.register(&we.1, 1, false).unwrap();
        cable(&rig, "b", false);
        we.0.wait_timeout(Duration::from_secs(1));
        we.0.register(&we.1, OURS, false).unwrap();
        cable(&rig, "b", true);
        we.0.wait_timeout(Duration::from_secs(3));
        they.0.register(&they.1, THEIRS, false).unwrap();
        they.0.reserve(&they.1, WriteExclusiveRegistrantsOnly).unwrap();
        assert_eq!(they.keys(), [1, OURS, THEIRS]);
        if is_preempted {
            they.0.preempt(&they.1, OURS, WriteExclusiveRegistrantsOnly).unwrap();
        }
        we.fail_over(&rig);
        assert_eq!(we.may_write(), !is_preempted);
        assert_eq!(they.keys(), if is_preempted { &[THEIRS][..] } else { &[OURS, OURS, THEIRS] });
    }
}

#[test]
fn a_host_resets_a_lun_before_its_first_write_only_if_it_may_write() {
    for is_registered in [false, true] {
        let rig = Rig::new();
        let (client, server) = (rig.port("client"), rig.port("server"));
        let target = serve(&server, Memory::new(SIZE, 1));
        let [mut we, mut they] = ["a", "b"].map(|node| {
            let mut initiator = Initiator::connect(&rig.port(node), target.address()).unwrap();
            let disk = initiator.open(0).unwrap();
            Host(initiator, disk)
        });
        we.0.register(&we.1, OURS, false).unwrap();
        we.0.reserve(&we.1, WriteExclusiveRegistrantsOnly).unwrap();
        if is_registered {
            they.0.register(&they.1, THEIRS, false).unwrap();
        }
        let mut witness = Channel::ready(&client, &server, 9, false);
        assert_eq!(they.may_write(), is_registered);
        assert_eq!(witness.run(0, TEST_UNIT_READY), if is_registered { WAS_RESET } else { GOOD });
    }
}

#[test]
fn a_holder_that_starts_again_on_its_other_path_may_write_once_it_has_reserved() {
    let rig = Rig::new();
    let (mut we, mut they, target) = scene(&rig);
    we.0.register(&we.1, OURS, false).unwrap();
    we.0.reserve(&we.1, WriteExclusive).unwrap();
    drop(we);
    let mut again = Initiator::connect(&rig.port("d"), &target.addresses()[1]).unwrap();
    let disk = again.open(0).unwrap();
    again.register(&disk, OURS, false).unwrap();
    again.reserve(&disk, WriteExclusive).unwrap();
    assert_eq!((Host(again, disk).may_write(), they.may_write()), (true, false));
}
