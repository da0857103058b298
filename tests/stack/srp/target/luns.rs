//! The threads that serve LUNs.

use std::time::Duration;

use ferrib::srp::{Initiator, Request, Target};

use super::channel::{Channel, FLUSH, GOOD, TEST_UNIT_READY};
use crate::rig::{PATIENCE, Rig};
use crate::srp::memory::{Call, Memory};
use crate::srp::{assert_says, filled, serve};

pub fn wait_until(rig: &Rig, condition: impl Fn() -> bool) {
    let deadline = rig.runtime().deadline(PATIENCE);
    while !condition() {
        assert!(rig.runtime().now() < deadline);
        rig.runtime().sleep(Duration::from_millis(2));
    }
}

#[test]
fn more_stalled_luns_than_threads_hold_up_no_other() {
    const STALLED: u64 = 12;
    let rig = Rig::threaded();
    let (client, server) = (rig.port("client"), rig.port("server"));
    let disks: Vec<_> = (0..=STALLED).map(|lun| Memory::new(512, lun)).collect();
    let builder = Target::builder().port(&server).allow_any();
    let _target = disks.iter().fold(builder, |it, disk| it.lun(disk.clone())).start().unwrap();
    let mut channel = Channel::open(&client, &server, 1, false).unwrap();
    (0..=STALLED).for_each(|lun| _ = channel.run(lun, TEST_UNIT_READY));

    let stalled = &disks[..STALLED as usize];
    for (lun, disk) in (0..).zip(stalled) {
        disk.state().stall_next = Some(if lun % 2 == 0 { Call::Write } else { Call::Flush });
        if lun % 2 == 0 { channel.start_write(lun, 1) } else { channel.start(lun, FLUSH) }
    }
    wait_until(&rig, || stalled.iter().all(|disk| disk.state().is_stalled));
    channel.start_write(STALLED, 7);
    assert_eq!([channel.response(), channel.run(STALLED, FLUSH)], [GOOD; 2]);
    assert_eq!(disks[STALLED as usize].state().stable, [7; 512]);
    stalled.iter().for_each(|disk| disk.release());
    (0..STALLED).for_each(|_| assert_eq!(channel.response(), GOOD));
}

#[test]
fn a_panic_on_the_serving_thread_is_reported_and_the_disk_is_still_flushed() {
    let (rig, disk) = (Rig::threaded(), Memory::new(512, 1));
    let (client, server) = (rig.port("client"), rig.port("server"));
    let target = serve(&server, disk.clone());
    let mut channel = Channel::ready(&client, &server, 1, false);
    channel.start_write(0, 7);
    assert_eq!(channel.response(), GOOD);
    target.check().unwrap();

    let mut initiator = Initiator::connect(&client, target.address()).unwrap();
    let opened = initiator.open(0).unwrap();
    disk.state().panic_in_server = true;
    initiator.submit(Request::read(&opened, 0, filled(&initiator, 512, 0))).unwrap();
    let deadline = rig.runtime().deadline(PATIENCE);
    while target.check().is_ok() {
        assert!(rig.runtime().now() < deadline);
        _ = initiator.wait_timeout(Duration::from_millis(2));
    }
    assert_says(target.stop().unwrap_err(), &["panicked", "a bug in the backend"]);
    assert_eq!(disk.state().stable[..512], [7; 512]);
}
