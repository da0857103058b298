//! A running target's LUNs and ACLs change, and it says how it stands.

use std::sync::Arc;
use std::time::Duration;

use ferrib::srp::internal::status::PathState;
use ferrib::srp::internal::{Acl, LunConfig, control, reconfigure, start_target};
use ferrib::srp::{InitiatorId, RejectReason, Target};
use ferrib::verbs::Port;
use ferrib::wire::Guid;

use super::channel::{Channel, GOOD, Outcome, POWER_ON, TEST_UNIT_READY};
use super::luns::wait_until;
use crate::rig::Rig;
use crate::srp::assert_says;
use crate::srp::memory::{Call, Memory};

const NO_SUCH_LUN: Outcome = (2, Some((0x25, 0)));
const CAPACITY_CHANGED: Outcome = (2, Some((0x2a, 9)));
const LUNS_CHANGED: Outcome = (2, Some((0x3f, 0x0e)));
const TASK_ABORTED: Outcome = (0x40, None);

fn host(guid: u64) -> InitiatorId {
    InitiatorId::new(0, Guid(guid))
}

fn lun(number: u8, disk: &Arc<Memory>, hosts: &[u64]) -> LunConfig {
    let acl = Acl { anyone: false, allowed: hosts.iter().copied().map(host).collect() };
    LunConfig::new(number, disk.clone(), 512, acl).unwrap()
}

fn start(rig: &Rig, luns: Vec<LunConfig>) -> (Target, Port, Port) {
    let (client, server) = (rig.port("client"), rig.port("server"));
    (start_target(Target::builder().port(&server), luns).unwrap(), client, server)
}

fn disks<const N: usize>() -> [Arc<Memory>; N] {
    std::array::from_fn(|index| Memory::new(4096, index as u64))
}

#[test]
fn a_host_sees_only_the_luns_that_admit_it() {
    let (rig, [a, b, c]) = (Rig::new(), disks());
    a.state().is_quick = true;
    let luns = vec![lun(255, &c, &[1, 2]), lun(0, &a, &[1]), lun(7, &b, &[])];
    let (_target, client, server) = start(&rig, luns);
    assert_eq!(Channel::open(&client, &server, 3, false).err(), Some(RejectReason::CHANNEL_LIMIT));
    assert_eq!(Channel::ready(&client, &server, 1, false).luns(), [0, 255]);

    let mut other = Channel::ready(&client, &server, 2, false);
    assert_eq!(other.luns(), [255]);
    let _room = other.start_read(0, 0, 1, 512);
    assert_eq!(other.response(), NO_SUCH_LUN);
    for number in [0, 7, 256] {
        other.start_write(number, 1);
        assert_eq!(other.response(), NO_SUCH_LUN);
    }
    assert_eq!([255; 2].map(|number| other.run(number, TEST_UNIT_READY)), [POWER_ON, GOOD]);
}

#[test]
fn each_change_is_told_once_and_only_to_those_whom_it_concerns() {
    let (rig, [a, b, c]) = (Rig::new(), disks());
    let kept = || vec![lun(0, &a, &[1, 2]), lun(1, &b, &[1])];
    let (mut target, client, server) = start(&rig, kept());
    let [mut first, mut second] = [1, 2].map(|host| Channel::ready(&client, &server, host, false));
    let mut ask = |numbers: [u64; 3]| numbers.map(|number| first.run(number, TEST_UNIT_READY));
    assert_eq!(ask([1, 1, 2]), [POWER_ON, GOOD, NO_SUCH_LUN]);

    reconfigure(&mut target, [kept(), vec![lun(2, &c, &[1])]].concat()).unwrap();
    assert_eq!(ask([1, 0, 2]), [LUNS_CHANGED, GOOD, POWER_ON]);
    b.state().cached.resize(8192, 0);
    reconfigure(&mut target, kept()).unwrap();
    assert_eq!(ask([1, 1, 1]), [CAPACITY_CHANGED, LUNS_CHANGED, GOOD]);
    reconfigure(&mut target, kept()).unwrap();
    assert_eq!(ask([0, 1, 2]), [GOOD, GOOD, NO_SUCH_LUN]);
    assert_eq!(second.run(0, TEST_UNIT_READY), GOOD);

    reconfigure(&mut target, vec![lun(0, &a, &[1, 2]), lun(1, &b, &[1, 2])]).unwrap();
    assert_eq!(second.luns(), [0, 1]);
    assert_eq!(second.run(0, TEST_UNIT_READY), GOOD, "reading the list clears its attention");
}

#[test]
fn a_change_that_would_mislead_hosts_changes_nothing() {
    let (rig, [a, b, c]) = (Rig::new(), disks());
    let (mut target, client, server) = start(&rig, vec![lun(0, &a, &[1])]);
    let mut channel = Channel::ready(&client, &server, 1, false);
    let larger_blocks = LunConfig::new(0, a.clone(), 4096, Acl::default()).unwrap();
    a.state().cached.truncate(512);
    for (luns, complaint) in [
        (vec![lun(0, &b, &[1])], "LUN 0 cannot become another disk"),
        (vec![lun(1, &a, &[1])], "LUN 0 cannot become LUN 1"),
        (vec![lun(1, &c, &[1]), larger_blocks], "block size"),
        (vec![lun(0, &a, &[1])], "shrink from 4096 to 512"),
        (vec![lun(1, &b, &[1]), lun(1, &c, &[1])], "two LUNs 1"),
    ] {
        assert_says(reconfigure(&mut target, luns).unwrap_err(), &[complaint]);
        assert_eq!((channel.run(0, TEST_UNIT_READY), channel.luns()), (GOOD, vec![0]));
    }
}

#[test]
fn a_revocation_ends_once_the_hosts_writes_have_and_holds_up_no_other_lun() {
    for is_removed in [false, true] {
        let (rig, [a, b]) = (Rig::threaded(), disks());
        let (mut target, client, server) = start(&rig, vec![lun(0, &a, &[1]), lun(1, &b, &[1])]);
        let mut channel = Channel::ready(&client, &server, 1, false);
        channel.run(1, TEST_UNIT_READY);
        b.state().stall_next = Some(Call::Write);
        channel.start_write(1, 7);
        wait_until(&rig, || b.state().is_stalled);

        let control = control(&target);
        let mut luns = vec![lun(0, &a, &[1])];
        luns.extend((!is_removed).then(|| lun(1, &b, &[2])));
        std::thread::scope(|scope| {
            let change = scope.spawn(|| reconfigure(&mut target, luns));
            wait_until(&rig, || control.status().unwrap().sessions[0].luns == [0]);
            assert_eq!(channel.run(0, TEST_UNIT_READY), LUNS_CHANGED);
            channel.start_write(0, 8);
            assert_eq!(channel.response(), GOOD);
            channel.start_write(1, 9);
            assert_eq!(channel.response(), NO_SUCH_LUN);
            rig.runtime().sleep(Duration::from_millis(20));
            assert!(!change.is_finished());
            b.release();
            change.join().unwrap().unwrap();
        });
        assert_eq!(channel.response(), TASK_ABORTED);
        assert_eq!(b.state().stable[..512] == [7; 512], is_removed, "one that goes is flushed");
    }
}

/// Takes `stalled`, LUN 0, from host 1, and releases it once that is seen to wait for it.
fn revoke_while_stalled(rig: &Rig, target: &mut Target, luns: Vec<LunConfig>, stalled: &Memory) {
    let control = control(target);
    std::thread::scope(|scope| {
        let change = scope.spawn(|| reconfigure(target, luns));
        wait_until(rig, || control.status().unwrap().sessions[0].luns == [1]);
        rig.runtime().sleep(Duration::from_millis(20));
        let has_waited = !change.is_finished();
        stalled.release();
        change.join().unwrap().unwrap();
        assert!(has_waited);
    });
}

#[test]
fn an_aborted_write_that_waits_for_a_thread_is_never_made() {
    let (rig, [a, b]) = (Rig::threaded(), disks());
    let (mut target, client, server) = start(&rig, vec![lun(0, &a, &[1]), lun(1, &b, &[1])]);
    let mut channel = Channel::ready(&client, &server, 1, false);
    // A LUN has two threads for its transfers.
    for _ in 0..2 {
        a.state().stall_next = Some(Call::Write);
        channel.start_write(0, 7);
        wait_until(&rig, || a.state().stall_next.is_none());
    }
    channel.start_write(0, 8);
    assert_eq!(channel.run(0, TEST_UNIT_READY), GOOD);
    revoke_while_stalled(&rig, &mut target, vec![lun(0, &a, &[2]), lun(1, &b, &[1])], &a);
    assert_eq!([(); 3].map(|()| channel.response()), [TASK_ABORTED; 3]);
    let writes = a.state().writes;
    assert_eq!(writes, 2);
}

/// Until then its file is open and locked, and could not be served again.
#[test]
fn a_lun_has_been_taken_out_only_once_even_its_reads_have_ended() {
    let (rig, [a, b]) = (Rig::threaded(), disks());
    let (mut target, client, server) = start(&rig, vec![lun(0, &a, &[1]), lun(1, &b, &[1])]);
    let mut channel = Channel::ready(&client, &server, 1, false);
    a.state().stall_next = Some(Call::Read);
    let _room = channel.start_read(0, 0, 1, 512);
    wait_until(&rig, || a.state().is_stalled);
    revoke_while_stalled(&rig, &mut target, vec![lun(1, &b, &[1])], &a);
    assert_eq!(channel.response(), TASK_ABORTED);
}

#[test]
fn a_host_that_no_lun_admits_any_more_is_logged_out() {
    let (rig, [a]) = (Rig::new(), disks());
    let (mut target, client, server) = start(&rig, vec![lun(0, &a, &[1, 2])]);
    let _channels = [1, 2].map(|host| Channel::ready(&client, &server, host, false));
    reconfigure(&mut target, vec![lun(0, &a, &[2])]).unwrap();
    let sessions = control(&target).status().unwrap().sessions;
    assert_eq!(Vec::from_iter(sessions.iter().map(|it| it.initiator)), [host(2)]);
    assert_eq!(Channel::open(&client, &server, 1, false).err(), Some(RejectReason::CHANNEL_LIMIT));
}

#[test]
fn every_command_is_counted_whichever_way_it_is_served() {
    let (rig, [a]) = (Rig::new(), disks());
    let (mut target, client, server) = start(&rig, vec![lun(0, &a, &[1])]);
    let mut channel = Channel::ready(&client, &server, 1, false);
    let _sibling = Channel::ready(&client, &server, 1, true);
    for round in 0..40 {
        a.state().is_quick = round >= 3;
        let _room = channel.start_read(0, 0, 2, 1024);
        assert_eq!(channel.response(), GOOD);
    }
    channel.start_write(0, 1);
    assert_eq!(channel.response(), GOOD);
    a.state().failure = Some((Call::Write, std::io::ErrorKind::Other));
    channel.start_write(0, 1);
    assert_ne!(channel.response(), GOOD);
    reconfigure(&mut target, vec![lun(0, &a, &[1, 2])]).unwrap();

    let status = control(&target).status().unwrap();
    let counters = &status.luns[0].counters;
    let counts = [&counters.read, &counters.write, &counters.other]
        .map(|it| (it.latency.count(), it.bytes, it.errors));
    assert_eq!(counts, [(40, 40 * 1024, 0), (2, 512, 1), (1, 0, 0)]);
    let path = &status.sessions[0].paths[0];
    assert_eq!((path.state, path.channels), (PathState::Active, 2));
}
