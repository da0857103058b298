//! A flush succeeds only if every write before it is on stable storage.

use std::time::Duration;

use ferrib::srp::{Disk, Error, Initiator, Request};

use super::scripted::{Scripted, Settings, paths_to};
use super::{SIZE, Setup, filled, serve};
use crate::rig::Rig;

const SYNCHRONIZE_CACHE: [u8; 10] = [0x35, 0, 0, 0, 0, 0, 0, 0, 0, 0];

#[track_caller]
fn assert_lost<T: std::fmt::Debug>(result: Result<T, Error>) {
    assert!(matches!(result, Err(Error::WritesLost { .. })), "{result:?}");
}

fn write(initiator: &mut Initiator, disk: &Disk) {
    initiator.write_at(disk, 0, &[1; 512]).unwrap();
}

fn with_verifier(rig: &Rig) -> Setup {
    let setup = Setup::new(rig);
    setup.memory.state().verifier = Some(1);
    restart(setup, false)
}

/// Restarts the target, with its cache or without.
fn restart(mut setup: Setup, crash: bool) -> Setup {
    // Before it stops, since it then flushes.
    if crash {
        setup.memory.crash();
    }
    drop(setup.target);
    setup.target = serve(&setup.server, setup.memory.clone());
    setup
}

/// What a flush says after `work` and a crash.
fn flush_after_a_crash(work: impl FnOnce(&mut Initiator, &Disk)) -> Result<(), Error> {
    let rig = Rig::new();
    let mut setup = with_verifier(&rig);
    work(&mut setup.initiator, &setup.disk);
    let mut setup = restart(setup, true);
    setup.initiator.flush(&setup.disk)
}

#[test]
fn a_crash_fails_the_flush_only_if_something_was_unflushed() {
    assert_lost(flush_after_a_crash(write));
    assert_lost(flush_after_a_crash(|it, disk| it.unmap(disk, 0, 4096).unwrap()));
    let raw = |it: &mut Initiator, cdb: &[u8]| drop(it.execute(Request::raw(0, cdb)).unwrap());
    assert_lost(flush_after_a_crash(|it, _| {
        let cdb = [0x2a, 0, 0, 0, 0, 0, 0, 0, 1, 0];
        drop(it.execute(Request::raw_out(0, &cdb, filled(it, 512, 1))).unwrap());
    }));
    assert_lost(flush_after_a_crash(|it, disk| {
        write(it, disk);
        raw(it, &[0x35, 0, 0, 0, 0, 9, 0, 0, 1, 0]);
    }));

    flush_after_a_crash(|it, disk| it.read_at(disk, 0, &mut [0; 512]).unwrap()).unwrap();
    let fua = |it: &mut Initiator, disk: &Disk| {
        drop(it.execute(Request::write(disk, 0, filled(it, 512, 1)).fua(true)).unwrap());
    };
    flush_after_a_crash(fua).unwrap();
    let flushed = |it: &mut Initiator, disk: &Disk| {
        write(it, disk);
        it.flush(disk).unwrap();
    };
    flush_after_a_crash(flushed).unwrap();
    let flushed_raw = |it: &mut Initiator, disk: &Disk| {
        write(it, disk);
        raw(it, &SYNCHRONIZE_CACHE);
    };
    flush_after_a_crash(flushed_raw).unwrap();
}

#[test]
fn a_backend_that_drops_its_cache_under_a_live_session_fails_the_flush() {
    let rig = Rig::new();
    let Setup { mut initiator, disk, memory, target: _target, .. } = with_verifier(&rig);
    write(&mut initiator, &disk);
    memory.crash();
    assert_lost(initiator.flush(&disk));
}

#[test]
fn a_target_that_restarts_with_its_cache_fails_no_flush() {
    let rig = Rig::new();
    let mut setup = with_verifier(&rig);
    write(&mut setup.initiator, &setup.disk);
    let mut setup = restart(setup, false);
    setup.initiator.flush(&setup.disk).unwrap();
}

#[test]
fn every_flush_fails_until_a_reported_loss_is_accepted() {
    let rig = Rig::new();
    let mut setup = with_verifier(&rig);
    write(&mut setup.initiator, &setup.disk);
    let Setup { mut initiator, disk, target: _target, .. } = restart(setup, true);
    // Nobody has heard of the loss yet, so neither of these may hide it.
    let again = initiator.open(0).unwrap();
    initiator.accept_lost_writes(&disk);
    assert_lost(initiator.flush(&again));
    write(&mut initiator, &disk);
    assert_lost(initiator.flush(&disk));
    assert_lost(initiator.execute(Request::raw(0, &SYNCHRONIZE_CACHE)));
    assert_lost(initiator.execute(Request::unmap(&disk, 0, 4096).fua(true)));
    initiator.open(0).unwrap();
    initiator.flush(&disk).unwrap();
}

#[test]
fn a_disk_that_has_grown_answers_for_the_writes_of_its_earlier_handle() {
    let rig = Rig::new();
    let mut setup = with_verifier(&rig);
    write(&mut setup.initiator, &setup.disk);
    setup.memory.state().stable.resize(2 * SIZE, 0);
    let mut setup = restart(setup, true);
    let grown = setup.initiator.open(0).unwrap();
    assert_eq!(grown.size(), 2 * SIZE as u64);
    assert_lost(setup.initiator.flush(&grown));
}

fn written_to(rig: &Rig, targets: &[&Scripted]) -> (Initiator, Disk) {
    let mut initiator = paths_to(&rig.port("client"), targets).connect().unwrap();
    let disk = initiator.open(0).unwrap();
    write(&mut initiator, &disk);
    assert!(initiator.wait_timeout(Duration::from_secs(1)).is_none());
    (initiator, disk)
}

#[test]
fn with_no_verifier_a_new_session_fails_the_flush_unless_the_cache_is_off() {
    for has_write_cache in [true, false] {
        let (rig, settings) = (Rig::new(), Settings { has_write_cache, ..Settings::default() });
        let port = rig.port("server");
        let target = Scripted::start(&port, settings.clone());
        let (mut initiator, disk) = written_to(&rig, &[&target]);
        drop(target);
        let _target = Scripted::start(&port, settings);
        let flushed = initiator.flush(&disk);
        if has_write_cache { assert_lost(flushed) } else { flushed.unwrap() }
    }
}

#[test]
fn turning_the_cache_off_makes_no_earlier_write_safe() {
    for is_flushed in [false, true] {
        let rig = Rig::new();
        let port = rig.port("server");
        let target = Scripted::start(&port, Settings::default());
        let (mut initiator, disk) = written_to(&rig, &[&target]);
        let settings = Settings { has_write_cache: false, ..Settings::default() };
        *target.settings() = Settings { attention: Some([0x2a, 0x01]), ..settings.clone() };
        write(&mut initiator, &disk);
        if is_flushed {
            initiator.flush(&disk).unwrap();
            write(&mut initiator, &disk);
        }
        drop(target);
        let _target = Scripted::start(&port, settings);
        let flushed = initiator.flush(&disk);
        if is_flushed { flushed.unwrap() } else { assert_lost(flushed) }
    }
}

/// LIO and SCST pass on the result of `fsync`, which reports a failed writeback only once.
#[test]
fn a_failed_writeback_is_not_forgotten_by_the_next_flush() {
    type Work = fn(&mut Initiator, &Disk) -> Result<(), Error>;
    let read: Work = |it, disk| it.read_at(disk, 0, &mut [0; 512]);
    let fua: Work =
        |it, disk| it.execute(Request::write(disk, 0, filled(it, 512, 1)).fua(true)).map(drop);
    let cases: [(Work, _, _, _); 6] = [
        (Initiator::flush, 0x35, [0x72, 2, 0x08], true),
        (Initiator::flush, 0x35, [0x72, 3, 0x0c], true),
        (fua, 0x2a, [0x72, 3, 0x0c], true),
        (read, 0x28, [0x73, 3, 0x0c], true),
        (read, 0x28, [0x72, 3, 0x11], false),
        (Initiator::flush, 0x35, [0x72, 2, 0x04], false),
    ];
    for (work, opcode, [format, key, asc], is_lost) in cases {
        let rig = Rig::new();
        let target = Scripted::start(&rig.port("server"), Settings::default());
        let (mut initiator, disk) = written_to(&rig, &[&target]);
        target.settings().failure = Some((opcode, [format, key, asc, 0, 0, 0, 0, 0]));
        assert!(matches!(work(&mut initiator, &disk), Err(Error::Check { .. })));
        let flushed = initiator.flush(&disk);
        if is_lost { assert_lost(flushed) } else { flushed.unwrap() }
    }
}

#[test]
fn a_power_on_under_a_live_session_fails_the_flush_and_a_mere_reset_does_not() {
    let cases = [
        (b"Gateway ", [0x29, 0x00], true),
        (b"Gateway ", [0x29, 0x01], true),
        (b"LIO-ORG ", [0x29, 0x03], false),
        (b"SCST_FIO", [0x29, 0x00], false),
    ];
    for (vendor, attention, is_lost) in cases {
        let rig = Rig::new();
        let target =
            Scripted::start(&rig.port("server"), Settings { vendor, ..Settings::default() });
        let (mut initiator, disk) = written_to(&rig, &[&target]);
        target.settings().attention = Some(attention);
        let flushed = initiator.flush(&disk);
        if is_lost { assert_lost(flushed) } else { flushed.unwrap() }
    }
}

#[test]
fn a_failover_fails_no_flush_if_a_session_on_the_other_path_has_lived_through_it() {
    for has_restarted in [false, true] {
        let rig = Rig::new();
        let ports = ["x", "y"].map(|node| rig.port(node));
        let [first, mut second] =
            ports.each_ref().map(|it| Scripted::start(it, Settings::default()));
        let (mut initiator, disk) = written_to(&rig, &[&first, &second]);
        rig.testbed.fabric().set_cable("x", false).unwrap();
        if has_restarted {
            // It says no farewell.
            rig.testbed.fabric().set_cable("y", false).unwrap();
            drop(second);
            rig.runtime().sleep(Duration::from_secs(60));
            rig.testbed.fabric().set_cable("y", true).unwrap();
            second = Scripted::start(&ports[1], Settings::default());
        }
        let flushed = initiator.flush(&disk);
        assert_eq!(second.puppet.count("SYNCHRONIZE"), 1);
        if has_restarted { assert_lost(flushed) } else { flushed.unwrap() }
    }
}

#[test]
fn a_session_with_another_target_says_nothing_of_the_cache() {
    let rig = Rig::new();
    let [first, mut second] =
        ["x", "y"].map(|it| Scripted::start(&rig.port(it), Settings::default()));
    let address = second.puppet.address.to_string().replacen("id_ext=0", "id_ext=f", 1);
    second.puppet.address = address.parse().unwrap();
    let (mut initiator, disk) = written_to(&rig, &[&first, &second]);
    drop(first);
    assert_lost(initiator.flush(&disk));
}
