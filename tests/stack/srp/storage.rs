//! The target and its storage: durability, failures, and stalls.

use std::io::ErrorKind;
use std::time::Duration;

use ferrib::srp::internal;
use ferrib::srp::{FileBackend, Initiator, Request};

use super::memory::{Call, Memory};
use super::{SIZE, Setup, assert_says, filled, read, serve};
use crate::rig::{PATIENCE, Rig, noise};

/// Polls until `condition` holds. Nothing may complete meanwhile.
pub fn poll_until(initiator: &mut Initiator, condition: impl Fn(&Initiator) -> bool) {
    let deadline = internal::runtime(initiator).deadline(PATIENCE);
    while !condition(initiator) {
        assert!(internal::runtime(initiator).now() < deadline);
        assert!(initiator.wait_timeout(Duration::from_millis(5)).is_none());
    }
}

/// Submits a request, and returns once the storage holds it up.
pub fn stall(initiator: &mut Initiator, memory: &Memory, call: Call, request: Request) {
    memory.state().stall_next = Some(call);
    initiator.submit(request).unwrap();
    poll_until(initiator, |_| memory.state().is_stalled);
}

#[test]
fn a_backend_that_panics_fails_one_command() {
    let rig = Rig::new();
    let Setup { mut initiator, disk, memory, target: _target, .. } = Setup::new(&rig);
    memory.state().panic_next = true;
    assert_says(initiator.write_at(&disk, 0, &[1; 512]).unwrap_err(), &["MEDIUM ERROR"]);
    initiator.write_at(&disk, 0, &[2; 512]).unwrap();
    assert_eq!(read(&mut initiator, &disk, 0, 512), [2; 512]);
}

#[test]
fn flush_and_fua_are_stable_when_answered_and_a_plain_write_is_not() {
    let rig = Rig::new();
    let Setup { mut initiator, disk, memory, target, .. } = Setup::new(&rig);
    let is_stable = |byte| memory.state().stable[..512] == [byte; 512];
    initiator.write_at(&disk, 0, &[1; 512]).unwrap();
    assert!(!is_stable(1));
    initiator.flush(&disk).unwrap();
    assert!(is_stable(1));
    drop(
        initiator.execute(Request::write(&disk, 0, filled(&initiator, 512, 2)).fua(true)).unwrap(),
    );
    assert!(is_stable(2));
    initiator.write_at(&disk, 0, &[3; 512]).unwrap();
    target.stop().unwrap();
    assert!(is_stable(3));
}

#[test]
fn a_full_or_failing_disk_becomes_the_right_sense() {
    let rig = Rig::new();
    let Setup { mut initiator, disk, memory, target, .. } = Setup::new(&rig);
    for (call, kind, expected) in [
        (Call::Read, ErrorKind::Other, (3, (0x11, 0))),
        (Call::Write, ErrorKind::Other, (3, (0x0c, 0))),
        (Call::Write, ErrorKind::StorageFull, (7, (0x27, 7))),
        (Call::Write, ErrorKind::ReadOnlyFilesystem, (7, (0x27, 0))),
        (Call::Flush, ErrorKind::Other, (3, (0x0c, 0))),
    ] {
        memory.state().failure = Some((call, kind));
        let buffer = filled(&initiator, 512, 1);
        let request = if call == Call::Read {
            Request::read(&disk, 0, buffer)
        } else {
            Request::write(&disk, 0, buffer).fua(true)
        };
        let sense = initiator.execute(request).unwrap_err().sense().unwrap();
        assert_eq!((sense.key().0, sense.code()), expected, "{call:?} {kind:?}");
    }
    assert_says(target.stop().unwrap_err(), &["final flush of LUN 0"]);
}

#[test]
fn a_mapped_read_only_file_refuses_writes_and_survives_truncation() {
    let (rig, image) = (Rig::new(), tempfile::NamedTempFile::new().unwrap());
    std::fs::write(&image, noise(SIZE, 2)).unwrap();
    let target = serve(&rig.port("server"), FileBackend::open_read_only(&image).unwrap().mapped());
    let mut initiator = Initiator::connect(&rig.port("client"), target.address()).unwrap();
    let disk = initiator.open(0).unwrap();
    assert!(disk.is_read_only());
    assert_says(initiator.write_at(&disk, 0, &[0; 512]).unwrap_err(), &["write protected"]);
    assert_eq!(read(&mut initiator, &disk, 65536, 512), noise(SIZE, 2)[65536..66048]);
    image.as_file().set_len(4096).unwrap();
    assert_says(initiator.read_at(&disk, 65536, &mut [0; 512]).unwrap_err(), &["MEDIUM ERROR"]);
    assert_eq!(read(&mut initiator, &disk, 0, 4096), noise(SIZE, 2)[..4096]);
}

#[test]
fn a_slow_flush_stalls_nobody_else() {
    let rig = Rig::threaded();
    let Setup { mut initiator, disk, memory, target, .. } = Setup::new(&rig);
    stall(&mut initiator, &memory, Call::Flush, Request::flush(&disk));
    for node in ["b", "c"] {
        let mut other = Initiator::connect(&rig.port(node), target.address()).unwrap();
        let disk = other.open(0).unwrap();
        other.write_at(&disk, 0, node.as_bytes()).unwrap();
        assert_eq!(read(&mut other, &disk, 0, 1), node.as_bytes());
    }
    assert!(initiator.poll().is_none() && memory.state().is_stalled);
    memory.release();
    assert!(initiator.wait().unwrap().status().is_ok());
}

/// The second initiator resets the LUN because it loses its session under a write of its own.
#[test]
fn a_reset_waits_for_every_initiators_writes_and_they_are_sent_again() {
    let rig = Rig::threaded();
    let Setup { mut initiator, disk, memory, target, .. } = Setup::new(&rig);
    let write = Request::write(&disk, 0, filled(&initiator, 512, 1));
    stall(&mut initiator, &memory, Call::Write, write);

    let port = rig.port("other");
    let mut other = Initiator::connect(&port, target.address()).unwrap();
    let its_disk = other.open(0).unwrap();
    drop(Initiator::connect(&port, target.address()).unwrap());
    other.submit(Request::write(&its_disk, 512, filled(&other, 512, 2))).unwrap();
    assert!(other.wait_timeout(Duration::from_millis(700)).is_none());
    memory.release();
    assert!(other.wait().unwrap().status().is_ok() && initiator.wait().unwrap().status().is_ok());
    assert_eq!(read(&mut other, &its_disk, 0, 1024), [[1; 512], [2; 512]].concat());
}

#[test]
fn an_abort_is_answered_only_once_its_write_can_do_no_more() {
    let rig = Rig::threaded();
    let timeout = Duration::from_millis(300);
    let Setup { mut initiator, disk, memory, target: _target, .. } =
        Setup::with(&rig, |it| it.command_timeout(timeout));
    let write = Request::write(&disk, 0, filled(&initiator, 512, 1));
    stall(&mut initiator, &memory, Call::Write, write);
    assert!(initiator.wait_timeout(4 * timeout).is_none());
    assert_eq!(memory.state().writes, 0, "nothing was sent again");
    memory.release();
    assert!(initiator.wait().unwrap().status().is_ok());
    assert_eq!(read(&mut initiator, &disk, 0, 512), [1; 512]);
}
