//! Target ports that serve a disk well, badly or not at all.

use std::time::Duration;

use ferrib::srp::{Disk, Initiator};

use super::assert_says;
use super::scripted::*;
use super::storage::poll_until;
use crate::rig::Rig;

fn ports_in<const N: usize>(rig: &Rig, states: [u8; N]) -> ([Scripted; N], Initiator, Disk) {
    let targets: [_; N] = std::array::from_fn(|index| {
        let settings = Settings { port_state: states[index], ..Settings::default() };
        Scripted::start(&rig.port(&format!("port{index}")), settings)
    });
    let mut initiator = paths_to(&rig.port("client"), &targets.each_ref()).connect().unwrap();
    let disk = initiator.open(0).unwrap();
    (targets, initiator, disk)
}

fn change(target: &Scripted, state: u8) {
    let mut settings = target.settings();
    settings.port_state = state;
    settings.attention = Some([0x2a, 0x06]);
}

#[test]
fn ports_that_do_not_serve_are_passed_over_at_the_start() {
    let rig = Rig::new();
    let (targets, mut initiator, disk) = ports_in(&rig, [UNAVAILABLE, STANDBY, OPTIMISED]);
    initiator.write_at(&disk, 0, &[1; 512]).unwrap();
    assert_eq!(targets.each_ref().map(|it| it.puppet.count("WRITE")), [0, 0, 1]);
}

#[test]
fn a_port_that_stops_serving_is_left_and_no_flush_fails() {
    let rig = Rig::new();
    let (targets, mut initiator, disk) = ports_in(&rig, [OPTIMISED, STANDBY]);
    initiator.write_at(&disk, 0, &[1; 512]).unwrap();
    assert!(initiator.wait_timeout(Duration::from_secs(1)).is_none());
    for (old, state) in [(0, STANDBY), (1, UNAVAILABLE), (0, UNAVAILABLE)] {
        // Another initiator with our ID may have taken the unit attention.
        targets[old].settings().port_state = state;
        targets[1 - old].settings().port_state = OPTIMISED;
        initiator.write_at(&disk, 0, &[2; 512]).unwrap();
        assert_eq!(initiator.active_path(), Some(1 - old));
    }
    initiator.flush(&disk).unwrap();
    assert_eq!(targets.each_ref().map(|it| it.puppet.count("LOGIN")), [1, 1]);
}

#[test]
fn a_failover_does_not_stop_at_a_port_on_standby() {
    let rig = Rig::new();
    let (targets, mut initiator, disk) = ports_in(&rig, [OPTIMISED, STANDBY, NON_OPTIMISED]);
    rig.testbed.fabric().set_cable("port0", false).unwrap();
    initiator.read_at(&disk, 0, &mut [0; 512]).unwrap();
    assert_eq!(targets.each_ref().map(|it| it.puppet.count("READ of")), [0, 0, 1]);
}

#[test]
fn the_optimised_port_is_preferred_and_followed() {
    let rig = Rig::new();
    let (targets, mut initiator, disk) = ports_in(&rig, [NON_OPTIMISED, STANDBY, OPTIMISED]);
    poll_until(&mut initiator, |it| it.active_path() == Some(2));
    initiator.write_at(&disk, 0, &[1; 512]).unwrap();
    change(&targets[0], OPTIMISED);
    change(&targets[2], NON_OPTIMISED);
    initiator.write_at(&disk, 0, &[2; 512]).unwrap();
    poll_until(&mut initiator, |it| it.active_path() == Some(0));
    initiator.flush(&disk).unwrap();
    assert!(initiator.wait_timeout(Duration::from_secs(100)).is_none());
    assert_eq!(initiator.active_path(), Some(0));
}

#[test]
fn a_slow_port_serves_until_the_optimised_one_is_back() {
    let rig = Rig::new();
    let (_targets, mut initiator, disk) = ports_in(&rig, [OPTIMISED, NON_OPTIMISED]);
    rig.testbed.fabric().set_cable("port0", false).unwrap();
    for _ in 0..30 {
        initiator.write_at(&disk, 0, &[1; 512]).unwrap();
        assert_eq!(initiator.active_path(), Some(1));
        assert!(initiator.wait_timeout(Duration::from_secs(1)).is_none());
    }
    rig.testbed.fabric().set_cable("port0", true).unwrap();
    poll_until(&mut initiator, |it| it.active_path() == Some(0));
    initiator.flush(&disk).unwrap();
}

#[test]
fn with_every_port_on_standby_io_fails_in_time_and_works_again_later() {
    let rig = Rig::new();
    let ([target], mut initiator, disk) = ports_in(&rig, [OPTIMISED]);
    initiator.write_at(&disk, 0, &[1; 512]).unwrap();
    change(&target, STANDBY);
    assert_says(initiator.flush(&disk).unwrap_err(), &["no path", "on standby"]);
    change(&target, OPTIMISED);
    initiator.flush(&disk).unwrap();
}
