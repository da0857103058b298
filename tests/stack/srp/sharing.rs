//! Several initiators with one ID, living and dead.

use std::time::Duration;

use ferrib::srp::{Initiator, Request};

use super::memory::Call;
use super::scripted::{Scripted, Settings, paths_to};
use super::storage::stall;
use super::{Setup, assert_says, filled, read, serve};
use crate::rig::Rig;

#[test]
fn only_an_initiator_that_is_alone_has_the_target_close_older_channels() {
    let rig = Rig::new();
    let (client, target) =
        (rig.port("client"), Scripted::start(&rig.port("x"), Settings::default()));
    let connect = || paths_to(&client, &[&target]).connect().unwrap();
    drop([connect(), connect()]);
    drop(connect());
    assert_eq!(target.puppet.story(&["multichannel", "LOGIN"]), ["LOGIN", "multichannel", "LOGIN"]);
}

#[test]
fn initiators_in_two_clients_of_a_held_adapter_know_of_each_other() {
    let rig = Rig::held();
    let target = Scripted::start(&rig.port("x"), Settings::default());
    let connect = || paths_to(&rig.port("client"), &[&target]).connect().unwrap();
    drop([connect(), connect()]);
    drop(connect());
    assert_eq!(target.puppet.story(&["multichannel", "LOGIN"]), ["LOGIN", "multichannel", "LOGIN"]);
}

#[test]
fn writers_with_one_id_keep_their_sessions_and_both_outlast_a_restart() {
    let rig = Rig::new();
    let Setup { initiator, disk, mut target, memory, client, server } = Setup::new(&rig);
    let mut second = Initiator::connect(&client, target.address()).unwrap();
    let other = second.open(0).unwrap();
    let mut writers = [(initiator, disk), (second, other)];
    for round in 1..=6 {
        for (index, (initiator, disk)) in writers.iter_mut().enumerate() {
            initiator.write_at(disk, index as u64 * 512, &[round; 512]).unwrap();
        }
        for (initiator, _) in &mut writers {
            assert!(initiator.poll().is_none() && initiator.active_path().is_some());
        }
        assert_eq!(memory.state().cached[..1024], [round; 1024]);
        if round == 3 {
            drop(target);
            target = serve(&server, memory.clone());
        }
    }
}

#[test]
fn a_reader_resets_nothing_and_a_writer_does_so_once() {
    let rig = Rig::new();
    let target = Scripted::start(&rig.port("x"), Settings::default());
    let mut initiator = paths_to(&rig.port("client"), &[&target]).connect().unwrap();
    let disk = initiator.open(0).unwrap();
    read(&mut initiator, &disk, 0, 512);
    initiator.flush(&disk).unwrap();
    drop(
        initiator
            .execute(Request::raw_in(0, &[0x12, 0, 0, 0, 36, 0], filled(&initiator, 36, 0)))
            .unwrap(),
    );
    assert_eq!(target.puppet.count("RESET"), 0);
    (0..2).for_each(|_| initiator.write_at(&disk, 0, &[1; 512]).unwrap());
    assert_eq!(target.puppet.story(&["RESET", "WRITE"]), ["RESET", "WRITE", "WRITE"]);
}

#[test]
fn the_first_write_breaks_no_reservation_and_does_without_a_reset_that_the_target_lacks() {
    let write = |settings| {
        let rig = Rig::new();
        let target = Scripted::start(&rig.port("x"), settings);
        let mut initiator = paths_to(&rig.port("client"), &[&target]).connect().unwrap();
        let disk = initiator.open(0).unwrap();
        (initiator.write_at(&disk, 0, &[1; 512]), target.puppet.story(&["RESET", "LOGIN"]))
    };
    let (written, story) = write(Settings { is_reserved: true, ..Settings::default() });
    assert_says(written.unwrap_err(), &["RESERVATION CONFLICT"]);
    assert_eq!(story, ["LOGIN"]);
    let (written, story) = write(Settings { can_reset: false, ..Settings::default() });
    assert_eq!((written.is_ok(), story), (true, vec!["LOGIN", "RESET"]));
}

/// The dead one's channel stays open, as it does when its host has only stopped.
#[test]
fn a_write_that_a_dead_initiator_left_cannot_undo_its_successors() {
    let rig = Rig::threaded();
    let Setup { initiator: mut dead, disk, memory, target, client, .. } = Setup::new(&rig);
    let old = Request::write(&disk, 0, filled(&dead, 512, 1));
    stall(&mut dead, &memory, Call::Write, old);

    let mut initiator = Initiator::connect(&client, target.address()).unwrap();
    let disk = initiator.open(0).unwrap();
    initiator.submit(Request::write(&disk, 0, filled(&initiator, 512, 2))).unwrap();
    assert!(initiator.wait_timeout(Duration::from_millis(700)).is_none());
    memory.release();
    assert!(initiator.wait().unwrap().status().is_ok());
    let state = memory.state();
    assert_eq!((state.writes, state.cached[0]), (2, 2));
}
