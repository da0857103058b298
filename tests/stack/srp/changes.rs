//! An initiator whose target adds, removes and grows LUNs, and whose ports go down.

use std::sync::Arc;
use std::time::Duration;

use ferrib::srp::internal::{Acl, LunConfig, reconfigure, start_target};
use ferrib::srp::scsi::Lun;
use ferrib::srp::{Disk, Error, Initiator, Request, Target};

use super::memory::Memory;
use super::recovery::cable;
use super::storage::poll_until;
use super::{SIZE, Setup, filled, read};
use crate::rig::{Rig, noise};

const SECOND: Duration = Duration::from_secs(1);

fn luns(disks: &[(u8, &Arc<Memory>)]) -> Vec<LunConfig> {
    let anyone = || Acl { anyone: true, allowed: Default::default() };
    let config = |&(number, disk): &(u8, &Arc<Memory>)| {
        LunConfig::new(number, disk.clone(), 512, anyone()).unwrap()
    };
    disks.iter().map(config).collect()
}

/// A target with so many ports, and an initiator with a path to each.
fn start(rig: &Rig, ports: usize, luns: Vec<LunConfig>) -> (Target, Initiator) {
    let add = |target: ferrib::srp::TargetBuilder, node| target.port(&rig.port(node));
    let target = ["x", "y"].into_iter().take(ports).fold(Target::builder(), add);
    let (target, client) = (start_target(target, luns).unwrap(), rig.port("client"));
    let paths = target.addresses().iter().fold(Initiator::builder(), |it, to| it.path(&client, to));
    (target, paths.connect().unwrap())
}

fn disks<const N: usize>() -> [Arc<Memory>; N] {
    std::array::from_fn(|index| Memory::new(4096, index as u64))
}

#[test]
fn a_new_lun_and_a_new_size_are_noticed() {
    let (rig, [a, b]) = (Rig::new(), disks());
    let (mut target, mut initiator) = start(&rig, 1, luns(&[(3, &a)]));
    let disk = initiator.open(3).unwrap();
    reconfigure(&mut target, luns(&[(3, &a), (200, &b)])).unwrap();
    assert_eq!(read(&mut initiator, &disk, 0, 4096), noise(4096, 0));
    assert_eq!(initiator.lun_changes(), 1);
    assert_eq!(initiator.luns().unwrap(), [Lun(3), Lun(200)]);

    a.state().cached.resize(8192, 7);
    reconfigure(&mut target, luns(&[(3, &a), (200, &b)])).unwrap();
    read(&mut initiator, &disk, 0, 512);
    assert_eq!(initiator.lun_changes(), 2);
    let grown = initiator.open(3).unwrap();
    assert_eq!(read(&mut initiator, &grown, 4096, 4096), [7; 4096]);
}

#[test]
fn a_lun_that_goes_fails_at_once_and_holds_up_no_other() {
    for ports in [1, 2] {
        let (rig, [a, b, c]) = (Rig::new(), disks());
        let (mut target, mut initiator) = start(&rig, ports, luns(&[(0, &a), (5, &b), (9, &c)]));
        let [gone, kept, idle] = [0, 5, 9].map(|lun| initiator.open(lun).unwrap());
        initiator.write_at(&kept, 0, &[1; 512]).unwrap();
        let before = rig.runtime().now();
        reconfigure(&mut target, luns(&[(5, &b)])).unwrap();
        assert_eq!(read(&mut initiator, &kept, 0, 512), [1; 512]);
        let error = initiator.write_at(&gone, 0, &[1; 512]).unwrap_err();
        assert!(matches!(error, Error::NoSuchDisk { lun: Lun(0), .. }), "{error}");
        initiator.flush(&kept).unwrap();
        assert!(rig.runtime().now() - before < SECOND, "with {ports} ports");

        reconfigure(&mut target, luns(&[(0, &a), (5, &b), (9, &c)])).unwrap();
        assert_eq!(read(&mut initiator, &idle, 0, 4096), noise(4096, 2));
        let back = initiator.open(0).unwrap();
        assert_eq!(read(&mut initiator, &back, 0, 4096), noise(4096, 0));
    }
}

#[test]
fn a_lun_that_goes_while_the_other_path_is_down_holds_up_the_rest_only_briefly() {
    let (rig, [a, b]) = (Rig::new(), disks());
    let (mut target, mut initiator) = start(&rig, 2, luns(&[(0, &a), (1, &b)]));
    let [gone, kept] = [0, 1].map(|lun| initiator.open(lun).unwrap());
    cable(&rig, "y", false);
    reconfigure(&mut target, luns(&[(1, &b)])).unwrap();
    let before = rig.runtime().now();
    assert!(matches!(initiator.read_at(&gone, 0, &mut [0]), Err(Error::NoSuchDisk { .. })));
    assert_eq!(read(&mut initiator, &kept, 0, 4096), noise(4096, 1));
    assert!(rig.runtime().now() - before < 5 * SECOND);
}

#[test]
fn a_new_lun_can_be_opened_after_the_only_one_has_gone_with_the_session() {
    let (rig, [a, b]) = (Rig::new(), disks());
    let (mut target, mut initiator) = start(&rig, 1, luns(&[(0, &a)]));
    initiator.open(0).unwrap();
    reconfigure(&mut target, Vec::new()).unwrap();
    initiator.wait_timeout(SECOND);
    assert_eq!(initiator.active_path(), None);
    reconfigure(&mut target, luns(&[(1, &b)])).unwrap();
    let disk = initiator.open(1).unwrap();
    assert_eq!(read(&mut initiator, &disk, 0, 4096), noise(4096, 1));
}

#[test]
fn a_disk_that_takes_anothers_number_is_never_read_in_its_place() {
    for lists_first in [false, true] {
        let (rig, [a, b, impostor]) = (Rig::new(), disks());
        let (mut target, mut initiator) = start(&rig, 1, luns(&[(0, &a), (1, &b)]));
        let [_, disk] = [0, 1].map(|lun| initiator.open(lun).unwrap());
        reconfigure(&mut target, luns(&[(0, &a)])).unwrap();
        reconfigure(&mut target, luns(&[(0, &a), (1, &impostor)])).unwrap();
        if lists_first {
            assert_eq!(initiator.luns().unwrap().len(), 2);
        }
        let error = initiator.read_at(&disk, 0, &mut [0]).unwrap_err();
        assert!(matches!(error, Error::DifferentDisk { .. }), "{error}");
    }
}

#[test]
fn a_disk_that_returns_smaller_is_a_new_one_and_its_old_handle_stays_dead() {
    let (rig, [a, b]) = (Rig::new(), disks());
    let (mut target, mut initiator) = start(&rig, 1, luns(&[(0, &a), (1, &b)]));
    let [_, old] = [0, 1].map(|lun| initiator.open(lun).unwrap());
    reconfigure(&mut target, luns(&[(0, &a)])).unwrap();
    b.state().cached.truncate(2048);
    reconfigure(&mut target, luns(&[(0, &a), (1, &b)])).unwrap();
    let refuses_old = |initiator: &mut Initiator| {
        let error = initiator.write_at(&old, 0, &[1; 512]).unwrap_err();
        assert!(matches!(error, Error::DifferentDisk { .. }), "{error}");
    };
    refuses_old(&mut initiator);
    let new = initiator.open(1).unwrap();
    refuses_old(&mut initiator);
    assert_eq!(read(&mut initiator, &new, 0, new.size() as usize), noise(4096, 1)[..2048]);
}

/// Two paths that share no port, and that no timeout ends.
fn over_four_ports(rig: &Rig) -> (Initiator, Disk, Target) {
    let [a, b, x, y] = ["a", "b", "x", "y"].map(|node| rig.port(node));
    let target = Target::builder().port(&x).port(&y).lun(Memory::new(SIZE, 1));
    let target = target.allow_any().start().unwrap();
    let paths = Initiator::builder().path(&a, target.address()).path(&b, &target.addresses()[1]);
    let patient = paths.path_timeout(3000 * SECOND).command_timeout(3000 * SECOND);
    let mut initiator = patient.connect().unwrap();
    let disk = initiator.open(0).unwrap();
    (initiator, disk, target)
}

#[test]
fn a_path_is_left_within_a_second_of_either_port_going_down() {
    for is_busy in [true, false] {
        let rig = Rig::new();
        let (mut initiator, disk, _target) = over_four_ports(&rig);
        for (node, survivor) in [("a", 1), ("y", 0), ("x", 1), ("b", 0)] {
            assert!(initiator.wait_timeout(3 * SECOND).is_none());
            cable(&rig, node, false);
            if is_busy {
                initiator.submit(Request::write(&disk, 0, filled(&initiator, 512, 7))).unwrap();
            }
            let written = initiator.wait_timeout(SECOND).map(|it| it.check().unwrap());
            assert_eq!(written.is_some(), is_busy, "{node}");
            assert_eq!(initiator.active_path(), Some(survivor), "{node}");
            cable(&rig, node, true);
        }
    }
}

#[test]
fn the_client_of_a_held_adapter_hears_of_either_port_too() {
    for node in ["a", "x"] {
        let rig = Rig::held();
        let (mut initiator, _disk, _target) = over_four_ports(&rig);
        cable(&rig, node, false);
        poll_until(&mut initiator, |it| it.active_path() == Some(1));
    }
}

#[test]
fn the_only_path_keeps_its_session_over_a_short_loss_of_its_link() {
    let rig = Rig::new();
    let Setup { mut initiator, disk, target: _target, .. } = Setup::new(&rig);
    cable(&rig, "client", false);
    initiator.submit(Request::read(&disk, 0, filled(&initiator, 512, 0))).unwrap();
    assert!(initiator.wait_timeout(SECOND / 2).is_none());
    assert_eq!(initiator.active_path(), Some(0));
    cable(&rig, "client", true);
    initiator.wait().unwrap().check().unwrap();
}
