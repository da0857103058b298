//! Reservations on channels: whom they stop, what they wait for, and what outlasts the target.

use std::io::ErrorKind;
use std::sync::Arc;
use std::time::Duration;

use ferrib::srp::internal::iu::TaskFunction;
use ferrib::srp::{FileBackend, Target};
use ferrib::verbs::{Port, SharedRegion};

use super::channel::{CONFLICT, Channel, GOOD, Outcome, POWER_ON, TEST_UNIT_READY, WAS_RESET};
use super::commands::{WRITE, cdb, copy};
use super::luns::wait_until;
use crate::rig::Rig;
use crate::srp::memory::{Call, Memory};
use crate::srp::{SIZE, assert_says, serve};

const REGISTER: u8 = 0;
const RESERVE: u8 = 1;
const PREEMPT_AND_ABORT: u8 = 5;
const WRITE_EXCLUSIVE: u8 = 1;
const EXCLUSIVE_ACCESS: u8 = 3;
const RESERVE_6: u8 = 0x16;

const ABORTED: Outcome = (0x40, None);
const PREEMPTED: Outcome = (2, Some((0x2a, 5)));
const MOMENT: Duration = Duration::from_millis(100);

/// Sends a PERSISTENT RESERVE OUT, with APTPL.
fn start(channel: &mut Channel, lun: u64, action: u8, kind: u8, keys: [u64; 2]) -> SharedRegion {
    let list = [keys[0].to_be_bytes(), keys[1].to_be_bytes(), [0, 0, 0, 0, 1, 0, 0, 0]];
    channel.start_out(lun, &[0x5f, action, kind, 0, 0, 0, 0, 0, 24], list.as_flattened())
}

fn run(channel: &mut Channel, lun: u64, action: u8, kind: u8, keys: [u64; 2]) -> Outcome {
    let _list = start(channel, lun, action, kind, keys);
    channel.response()
}

fn hold(channel: &mut Channel, lun: u64, key: u64, kind: u8) {
    assert_eq!(run(channel, lun, REGISTER, 0, [0, key]), GOOD);
    assert_eq!(run(channel, lun, RESERVE, kind, [key, 0]), GOOD);
}

fn read(channel: &mut Channel) -> Outcome {
    let _data = channel.start_read(0, 0, 1, 512);
    channel.response()
}

fn write(channel: &mut Channel) -> Outcome {
    channel.start_write(0, 9);
    channel.response()
}

struct Scene {
    a: Channel,
    b: Channel,
    memory: Arc<Memory>,
    _target: Target,
    client: Port,
    server: Port,
}

impl Scene {
    /// Two hosts, and two LUNs whose reads are at hand. `memory` is the first.
    fn new(rig: &Rig) -> Self {
        let (client, server, memory) =
            (rig.port("client"), rig.port("server"), Memory::new(SIZE, 1));
        memory.state().is_quick = true;
        let builder = Target::builder().port(&server).allow_any();
        let _target = builder.lun(memory.clone()).lun(Memory::new(SIZE, 2)).start().unwrap();
        let [a, b] = [1, 2].map(|host| Channel::ready(&client, &server, host, false));
        Self { a, b, memory, _target, client, server }
    }
}

#[test]
fn preempt_and_abort_is_answered_only_once_no_write_of_its_victim_can_land() {
    for victim_is_gone in [false, true] {
        let rig = Rig::threaded();
        let Scene { mut a, mut b, memory, _target, client, server } = Scene::new(&rig);
        let mut second = Channel::ready(&client, &server, 1, true);
        hold(&mut a, 0, 1, WRITE_EXCLUSIVE);
        assert_eq!(run(&mut b, 0, REGISTER, 0, [0, 2]), GOOD);
        memory.state().stall_next = Some(Call::Write);
        second.start_write(0, 1);
        wait_until(&rig, || memory.state().is_stalled);
        let second = (!victim_is_gone).then_some(second);

        let _list = start(&mut b, 0, PREEMPT_AND_ABORT, WRITE_EXCLUSIVE, [2, 1]);
        // The change is in effect once the victim hears of it, and only the answer waits.
        assert!(victim_is_gone || (0..100_000).any(|_| a.run(0, TEST_UNIT_READY) == PREEMPTED));
        assert_eq!(b.response_within(MOMENT), None);
        memory.release();
        assert_eq!(b.response(), GOOD);
        assert_eq!(memory.state().writes, 1);
        second.into_iter().for_each(|mut it| assert_eq!(it.response(), ABORTED));
        assert!(!victim_is_gone || write(&mut a) == PREEMPTED);
        assert_eq!(write(&mut a), CONFLICT);
        assert_eq!((read(&mut a), write(&mut b)), (GOOD, GOOD));
    }
}

#[test]
fn a_victims_stalled_write_lands_before_the_holders_even_if_the_preemption_is_aborted() {
    let rig = Rig::threaded();
    let Scene { mut a, mut b, memory, _target, .. } = Scene::new(&rig);
    hold(&mut a, 0, 1, WRITE_EXCLUSIVE);
    assert_eq!(run(&mut b, 0, REGISTER, 0, [0, 2]), GOOD);
    memory.state().stall_next = Some(Call::Write);
    a.start_write(0, 1);
    wait_until(&rig, || memory.state().is_stalled);
    let _list = start(&mut b, 0, PREEMPT_AND_ABORT, WRITE_EXCLUSIVE, [2, 1]);
    assert!((0..100_000).any(|_| a.run(0, TEST_UNIT_READY) == PREEMPTED));
    b.manage(TaskFunction::ABORT_TASK);
    b.start_write(0, 2);
    assert_eq!(b.response_within(MOMENT), None);
    memory.release();
    assert_eq!((b.response(), memory.state().cached[0]), (GOOD, 2));
}

#[test]
fn a_preemption_waits_for_its_victims_copy_out_of_the_lun() {
    let rig = Rig::threaded();
    let Scene { mut a, mut b, memory, _target, .. } = Scene::new(&rig);
    assert_eq!(a.run(1, TEST_UNIT_READY), POWER_ON);
    hold(&mut a, 0, 1, EXCLUSIVE_ACCESS);
    assert_eq!(run(&mut b, 0, REGISTER, 0, [0, 2]), GOOD);
    memory.state().stall_next = Some(Call::Read);
    std::thread::scope(|scope| {
        scope.spawn(|| assert_eq!(copy(&mut a, &[((1, 0), (2, 0), 1)]), ABORTED));
        wait_until(&rig, || memory.state().is_stalled);
        let _list = start(&mut b, 0, PREEMPT_AND_ABORT, EXCLUSIVE_ACCESS, [2, 1]);
        assert_eq!(b.response_within(5 * MOMENT), None);
        memory.release();
        assert_eq!(b.response(), GOOD);
    });
}

#[test]
fn a_victims_writes_stop_wherever_they_are() {
    for seed in 0..8 {
        let rig = Rig::seeded(seed);
        let Scene { mut a, mut b, memory, _target, .. } = Scene::new(&rig);
        hold(&mut a, 0, 1, WRITE_EXCLUSIVE);
        assert_eq!(run(&mut b, 0, REGISTER, 0, [0, 2]), GOOD);
        // They need more buffers than a channel has.
        let _data = [1; 8].map(|byte| a.start_out(0, &cdb(WRITE, 0, 0, 2048), &vec![byte; SIZE]));
        assert_eq!(run(&mut b, 0, PREEMPT_AND_ABORT, WRITE_EXCLUSIVE, [2, 1]), GOOD);
        let landed = memory.state().writes;
        let outcomes = [(); 8].map(|()| a.response());
        assert!(outcomes.contains(&ABORTED), "seed {seed}: {outcomes:?}");
        assert_eq!(memory.state().writes, landed, "seed {seed}");
    }
}

#[test]
fn exclusive_access_stops_short_reads_and_copies_through_another_lun() {
    let rig = Rig::new();
    let Scene { mut a, mut b, _target, .. } = Scene::new(&rig);
    assert_eq!(a.run(1, TEST_UNIT_READY), POWER_ON);
    hold(&mut a, 1, 1, WRITE_EXCLUSIVE);
    assert_eq!(copy(&mut b, &[((2, 0), (1, 0), 1)]), GOOD);
    assert_eq!(copy(&mut b, &[((1, 0), (2, 0), 1)]), CONFLICT);
    assert_eq!(run(&mut a, 1, PREEMPT_AND_ABORT, EXCLUSIVE_ACCESS, [1, 1]), GOOD);
    assert_eq!((copy(&mut b, &[((2, 0), (1, 0), 1)]), read(&mut b)), (CONFLICT, GOOD));
    hold(&mut a, 0, 1, EXCLUSIVE_ACCESS);
    assert_eq!((read(&mut a), read(&mut b), b.run(0, TEST_UNIT_READY)), (GOOD, CONFLICT, GOOD));
}

#[test]
fn reserve_ends_with_a_reset_or_its_last_channel_and_a_persistent_reservation_with_neither() {
    let rig = Rig::new();
    let Scene { mut a, mut b, _target, client, server, .. } = Scene::new(&rig);
    assert_eq!((a.run(0, RESERVE_6), read(&mut b)), (GOOD, CONFLICT));
    b.manage(TaskFunction::LUN_RESET);
    assert_eq!([read(&mut b), read(&mut b), read(&mut a)], [WAS_RESET, GOOD, WAS_RESET]);

    let second = Channel::ready(&client, &server, 1, true);
    assert_eq!(a.run(0, RESERVE_6), GOOD);
    drop(second);
    rig.runtime().sleep(MOMENT);
    assert_eq!(read(&mut b), CONFLICT);
    let mut a = Channel::ready(&client, &server, 1, false);
    assert_eq!(read(&mut b), GOOD);

    hold(&mut a, 0, 1, EXCLUSIVE_ACCESS);
    let mut a = Channel::ready(&client, &server, 1, false);
    b.manage(TaskFunction::LUN_RESET);
    assert_eq!([read(&mut b), read(&mut b)], [WAS_RESET, CONFLICT]);
    assert_eq!([read(&mut a), read(&mut a)], [WAS_RESET, GOOD]);
}

#[test]
fn changes_take_turns_and_count_only_once_they_are_saved() {
    let rig = Rig::threaded();
    let Scene { mut a, mut b, memory, _target, .. } = Scene::new(&rig);
    assert_eq!(run(&mut a, 0, REGISTER, 0, [0, 1]), GOOD);
    assert_eq!(run(&mut b, 0, REGISTER, 0, [0, 2]), GOOD);
    memory.state().failure = Some((Call::SaveReservations, ErrorKind::StorageFull));
    assert_eq!(run(&mut b, 0, RESERVE, EXCLUSIVE_ACCESS, [2, 0]), (2, Some((0x55, 4))));
    memory.state().failure = None;

    memory.state().stall_next = Some(Call::SaveReservations);
    let _first = start(&mut a, 0, RESERVE, EXCLUSIVE_ACCESS, [1, 0]);
    wait_until(&rig, || memory.state().is_stalled);
    assert_eq!(read(&mut b), GOOD);
    let _second = start(&mut b, 0, RESERVE, EXCLUSIVE_ACCESS, [2, 0]);
    assert_eq!((a.response_within(MOMENT), b.response_within(MOMENT)), (None, None));
    // What has been saved takes effect, though nobody is left to be told.
    drop(a);
    memory.release();
    assert_eq!((b.response(), read(&mut b)), (CONFLICT, CONFLICT));
}

#[test]
fn a_file_keeps_its_reservations_beside_it_and_is_not_served_if_they_are_damaged() {
    let (rig, folder) = (Rig::new(), tempfile::tempdir().unwrap());
    let [first, image] = ["first", "renamed"].map(|name| folder.path().join(name));
    std::fs::write(&first, [0; 512]).unwrap();
    let (client, server) = (rig.port("client"), rig.port("server"));
    let target = serve(&server, FileBackend::open(&first).unwrap());
    hold(&mut Channel::ready(&client, &server, 1, false), 0, 1, WRITE_EXCLUSIVE);
    drop(target);

    // The file has another name now, and the port another number.
    std::fs::rename(&first, &image).unwrap();
    let builder = || Target::builder().lun(FileBackend::open(&image).unwrap()).allow_any();
    let other = rig.port("other");
    let target = builder().port(&other).port(&server).start().unwrap();
    let writes = [(&server, 1), (&server, 2), (&other, 1)]
        .map(|(port, host)| write(&mut Channel::ready(&client, port, host, false)));
    assert_eq!(writes, [GOOD, CONFLICT, CONFLICT]);
    drop(target);

    let files = std::fs::read_dir(&folder).unwrap().map(|entry| entry.unwrap().path());
    let [record] = &Vec::from_iter(files.filter(|path| *path != image))[..] else {
        panic!("the folder has other files")
    };
    let text = std::fs::read_to_string(record).unwrap();
    std::fs::write(record, &text[..text.len() / 2]).unwrap();
    let error = builder().port(&server).start().unwrap_err();
    assert_says(error, &["LUN 0", record.to_str().unwrap(), "damaged", "delete it"]);
}
