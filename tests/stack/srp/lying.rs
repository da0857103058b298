//! Targets that are old, slow, talkative or false.

use std::time::Duration;

use ferrib::srp::internal::iu::{CommandIu, Residual, ResponseIu, TargetIu, TaskResult};
use ferrib::srp::scsi::Lun;
use ferrib::srp::{Disk, Error, Initiator, Request};
use ferrib::verbs::RemoteBuffer;

use super::puppet::{Line, Puppet, buffer_of};
use super::{assert_says, filled, read};
use crate::rig::Rig;

/// The script is also told how many reads and writes came before.
fn play(
    rig: &Rig,
    mut script: impl FnMut(&mut Line, &CommandIu, usize) + Send + 'static,
) -> (Puppet, Initiator, Disk) {
    let mut turns = 0..;
    let puppet = Puppet::start(&rig.port("server"), move |line, command| {
        script(line, command, turns.next().unwrap())
    });
    let builder = Initiator::builder().path(&rig.port("client"), &puppet.address).depth(2);
    let mut initiator = builder.command_timeout(Duration::from_secs(2)).connect().unwrap();
    let disk = initiator.open(0).unwrap();
    (puppet, initiator, disk)
}

#[test]
fn an_old_disk_is_understood_and_its_fua_made_up_for() {
    let rig = Rig::new();
    let (puppet, mut initiator, disk) = play(&rig, |line, command, _| line.serve(command, 0));
    assert_eq!(
        (disk.size(), disk.max_unmap(), initiator.luns().unwrap()),
        (1 << 20, None, vec![Lun(0)])
    );
    assert_eq!(disk.inquiry().vendor(), r"Puppet\x1b[");
    let written = initiator
        .execute(Request::write(&disk, 0, filled(&initiator, 512, 1)).fua(true).tag(4))
        .unwrap();
    assert_eq!((written.tag(), written.bytes()), (4, &[1; 512][..]));
    assert_eq!(puppet.story(&["WRITE", "SYNCHRONIZE"]), ["WRITE", "SYNCHRONIZE"]);
}

#[test]
fn an_impossible_response_or_a_logout_brings_a_reconnect() {
    let lies: [fn(u64) -> TargetIu<'static>; 5] = [
        |tag| TargetIu::Response(ResponseIu::good(tag + 1)),
        |tag| TargetIu::Response(ResponseIu { credits: i32::MAX, ..ResponseIu::good(tag) }),
        |tag| {
            TargetIu::Response(ResponseIu {
                data_in: Residual::Under(513),
                ..ResponseIu::good(tag)
            })
        },
        |_| TargetIu::CreditRequest { tag: 1, credits: i32::MIN },
        |_| TargetIu::Logout { reason: 0 },
    ];
    let rig = Rig::new();
    let (puppet, mut initiator, disk) = play(&rig, move |line, command, turn| match turn % 2 {
        0 => line.send(lies[turn / 2](command.tag)),
        _ => line.serve(command, 7),
    });
    for logins in 2..=6 {
        assert_eq!(read(&mut initiator, &disk, 0, 512), [7; 512]);
        assert_eq!(puppet.count("LOGIN"), logins);
    }
}

#[test]
fn a_target_that_always_lies_ends_in_an_error() {
    let rig = Rig::new();
    let (_puppet, mut initiator, disk) =
        play(&rig, |line, command, _| line.respond(ResponseIu::good(!command.tag)));
    let error = initiator.read_at(&disk, 0, &mut [0; 512]).unwrap_err();
    assert_says(error, &["READ of 1 blocks at block 0", "which no command has"]);
}

#[test]
fn a_write_after_the_response_cannot_reach_the_buffer() {
    let (rig, mut old) = (Rig::new(), RemoteBuffer::default());
    let (puppet, mut initiator, disk) = play(&rig, move |line, command, turn| {
        match turn {
            0 => old = buffer_of(command),
            1 => line.write(old, &[0x66; 512]),
            _ => {}
        }
        line.serve(command, 1);
    });
    let first = initiator.execute(Request::read(&disk, 0, filled(&initiator, 512, 0))).unwrap();
    assert_eq!(read(&mut initiator, &disk, 0, 512), [1; 512]);
    assert_eq!((first.bytes(), puppet.count("LOGIN")), (&[1; 512][..], 2));
}

#[test]
fn a_target_reaches_only_the_bytes_and_the_direction_of_its_command() {
    let rig = Rig::new();
    let (puppet, mut initiator, disk) = play(&rig, |line, command, turn| match turn % 2 {
        0 => line.write(buffer_of(command), &vec![0x66; if turn == 0 { 513 } else { 512 }]),
        _ => line.serve(command, 1),
    });
    let mut buffer = filled(&initiator, 1024, 0);
    buffer.truncate(512);
    let buffer = initiator.execute(Request::read(&disk, 0, buffer)).unwrap().into_buffer().unwrap();
    let mut buffer =
        initiator.execute(Request::write(&disk, 0, buffer)).unwrap().into_buffer().unwrap();
    buffer.reset();
    assert_eq!((&buffer[..512], &buffer[512..]), (&[1; 512][..], &[0; 512][..]));
    assert_eq!(puppet.count("LOGIN"), 3);
}

#[test]
fn bytes_past_a_residual_are_never_returned() {
    let rig = Rig::new();
    let (_puppet, mut initiator, disk) = play(&rig, |line, command, _| {
        line.write(buffer_of(command), &[0x66; 1024]);
        line.respond(ResponseIu {
            data_in: Residual::Under(1000),
            ..ResponseIu::good(command.tag)
        });
    });
    initiator.submit(Request::read(&disk, 0, filled(&initiator, 1024, 9))).unwrap();
    let short = initiator.wait().unwrap();
    assert!(matches!(short.status(), Err(Error::Incomplete { residual: 1000, .. })));
    assert_eq!(short.bytes(), [0x66; 24]);
    assert_eq!(short.into_buffer().unwrap()[24..], [0; 1000]);

    let mut untouched = [9; 1024];
    assert!(initiator.read_at(&disk, 0, &mut untouched).is_err() && untouched == [9; 1024]);
}

#[test]
fn the_targets_own_requests_are_answered_and_its_news_checked() {
    let rig = Rig::new();
    let (puppet, mut initiator, disk) = play(&rig, |line, command, turn| {
        if turn == 0 {
            line.send(TargetIu::CreditRequest { tag: 0x11, credits: 1 });
            let sense = &[0x72, 6, 0x3f, 0x0e, 0, 0, 0, 0];
            line.send(TargetIu::Event { tag: 0x22, credits: 0, lun: Lun(0), sense });
        }
        line.serve(command, 1);
    });
    (0..2).for_each(|_| drop(read(&mut initiator, &disk, 0, 512)));
    let story = puppet.story(&[
        "LOGIN",
        "CRED_RSP tag 0x11",
        "AER_RSP tag 0x22",
        "READ of",
        "READ CAPACITY",
    ]);
    let asked = ["READ CAPACITY"; 2];
    assert_eq!(
        story,
        [
            &["LOGIN"],
            &asked[..],
            &["READ of", "CRED_RSP tag 0x11", "AER_RSP tag 0x22"],
            &asked,
            &["READ of"]
        ]
        .concat()
    );
}

#[test]
fn a_disk_that_is_getting_ready_is_waited_for() {
    let rig = Rig::new();
    let (puppet, mut initiator, disk) = play(&rig, |line, command, turn| match turn {
        0 => line.fail(command, [6, 0x29, 0]),
        1..4 => line.fail(command, [2, 4, 1]),
        _ => line.serve(command, 3),
    });
    assert_eq!((read(&mut initiator, &disk, 0, 512), puppet.count("READ of")), (vec![3; 512], 5));
}

#[test]
fn a_silent_command_is_aborted_and_failing_that_its_lun_is_reset() {
    let rig = Rig::new();
    let (puppet, mut initiator, disk) = play(&rig, |line, command, turn| match turn {
        0 => {}
        1 => line.abort_result = TaskResult::FAILED,
        _ => line.serve(command, 0),
    });
    initiator.write_at(&disk, 0, &[1; 512]).unwrap();
    let story = puppet.story(&["LOGIN", "WRITE", "ABORT", "RESET"]);
    assert_eq!(story, ["LOGIN", "RESET", "WRITE", "ABORT", "WRITE", "ABORT", "RESET", "WRITE"]);
}

#[test]
fn a_raw_command_that_times_out_is_not_repeated() {
    let rig = Rig::new();
    let (puppet, mut initiator, _) = play(&rig, |_, _, _| {});
    let write = Request::raw_out(0, &[0x2a, 0, 0, 0, 0, 0, 0, 0, 1, 0], filled(&initiator, 512, 1));
    assert_says(initiator.execute(write).unwrap_err(), &["no answer within 2s"]);
    assert_eq!(puppet.count("WRITE"), 1);
}
