//! A disk as a file.

use std::io::{BufWriter, ErrorKind, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::Duration;

use ferrib::srp::{DiskFile, Error, Initiator, Request, Target};
use ferrib::verbs::Port;

use super::memory::{Call, Memory};
use super::{SIZE, Setup, filled, serve};
use crate::rig::{Rig, noise};

pub(super) struct Served {
    pub file: DiskFile,
    pub target: Target,
    pub memory: Arc<Memory>,
    pub server: Port,
}

impl Served {
    pub fn new(rig: &Rig) -> Self {
        let Setup { initiator, disk, target, memory, server, .. } = Setup::new(rig);
        Self { file: DiskFile::new(initiator, disk).unwrap(), target, memory, server }
    }
}

#[test]
fn it_reads_writes_and_seeks_as_a_file_of_its_size_does() {
    Rig::every_way(|rig| {
        let Served { file: mut disk, memory, target: _target, .. } = Served::new(rig);
        let mut file = tempfile::tempfile().unwrap();
        file.write_all_at(&memory.state().cached, 0).unwrap();
        let mut random = fastrand::Rng::with_seed(1);
        for turn in 0..60 {
            let far = random.i64(..2 * SIZE as i64).rem_euclid(SIZE as i64 + 9) >> random.u8(..3);
            let to =
                [SeekFrom::Start(far as u64), SeekFrom::End(-far), SeekFrom::Current(-far / 9)];
            let to = to[random.usize(..3)];
            let kind = |outcome: std::io::Result<u64>| outcome.map_err(|error| error.kind());
            assert_eq!(kind(disk.seek(to)), kind(file.seek(to)));
            let len = random.usize(..700_000) >> random.u8(..14);
            if random.bool() {
                let [mut ours, mut theirs] = [vec![0; len], vec![0; len]];
                assert_eq!(disk.read(&mut ours).unwrap(), file.read(&mut theirs).unwrap());
                assert!(ours == theirs, "turn {turn}");
            } else {
                let room = SIZE.saturating_sub(file.stream_position().unwrap() as usize);
                let data = noise(len.min(room), turn);
                disk.write_all(&data).and(file.write_all(&data)).unwrap();
            }
        }
        disk.flush().unwrap();
        let mut expected = vec![0; SIZE];
        file.read_exact_at(&mut expected, 0).unwrap();
        assert!(memory.state().stable == expected);
    });
}

#[test]
fn the_end_is_that_of_a_block_device_and_clones_have_their_own_position() {
    let rig = Rig::new();
    let Served { mut file, memory, target: _target, .. } = Served::new(&rig);
    let end = SIZE as u64;
    assert_eq!(file.write_at(b"abcde", end - 3).unwrap(), 3);
    for offset in [end, end + 1, u64::MAX] {
        assert_eq!(file.write_at(b"x", offset).unwrap_err().kind(), ErrorKind::StorageFull);
        assert_eq!(file.read_at(&mut [0; 9], offset).unwrap(), 0);
        assert_eq!(file.write_at(b"", offset).unwrap(), 0);
    }
    let mut clone = file.clone();
    file.seek(SeekFrom::End(-3)).unwrap();
    assert_eq!(std::io::read_to_string(&mut file).unwrap(), "abc");
    std::io::copy(&mut &noise(SIZE, 5)[..], &mut BufWriter::new(&mut clone)).unwrap();
    assert!(memory.state().cached == noise(SIZE, 5));
}

#[test]
fn threads_that_share_blocks_undo_nothing_of_each_other() {
    const THREADS: usize = 12;
    const RECORD: usize = 100;
    let rig = Rig::threaded();
    let Served { file, memory, target: _target, .. } = Served::new(&rig);
    let data = noise(THREADS * RECORD * 20, 3);
    std::thread::scope(|scope| {
        for thread in 0..THREADS {
            let (file, records) = (file.clone(), data.chunks(RECORD).enumerate());
            scope.spawn(move || {
                for (number, record) in records.skip(thread).step_by(THREADS) {
                    let (offset, mut read) = ((number * RECORD) as u64, [0; RECORD]);
                    file.write_all_at(record, offset).unwrap();
                    file.read_exact_at(&mut read, offset).unwrap();
                    assert_eq!(read, record);
                }
            });
        }
    });
    assert!(memory.state().cached[..data.len()] == data);
}

#[test]
fn a_slow_call_holds_up_no_other_thread() {
    let rig = Rig::threaded();
    let Served { file, memory, target: _target, .. } = Served::new(&rig);
    memory.state().stall_next = Some(Call::Read);
    std::thread::scope(|scope| {
        let slow = scope.spawn(|| file.read_at(&mut [0; 512], 0).unwrap());
        while !memory.state().is_stalled {
            std::thread::yield_now();
        }
        assert_eq!(file.read_at(&mut [0; 512], 8192).unwrap(), 512);
        assert!(!slow.is_finished());
        memory.release();
    });
}

#[test]
fn a_write_that_fails_has_ended_all_its_requests() {
    let rig = Rig::threaded();
    let Served { file, memory, target: _target, .. } = Served::new(&rig);
    file.write_all_at(&[0; 512], 0).unwrap();
    memory.state().failure = Some((Call::Read, ErrorKind::Other));
    memory.state().stall_next = Some(Call::Write);
    std::thread::scope(|scope| {
        // Its first byte needs a read, and the block after that a write.
        let failing = scope.spawn(|| file.write_at(&[7; 513], 511).unwrap_err());
        while !memory.state().is_stalled {
            std::thread::yield_now();
        }
        std::thread::sleep(Duration::from_millis(100));
        assert!(!failing.is_finished());
        memory.release();
    });
}

#[test]
fn it_logs_in_again_while_nobody_uses_it() {
    let rig = Rig::new();
    let Served { file, target, memory, server } = Served::new(&rig);
    file.read_exact_at(&mut [0; 512], 0).unwrap();
    rig.runtime().sleep(Duration::from_secs(5));
    drop(target);
    rig.runtime().sleep(Duration::from_secs(5));
    assert_eq!(file.active_path(), None);
    let _target = serve(&server, memory);
    rig.runtime().sleep(Duration::from_secs(5));
    assert_eq!(file.active_path(), Some(0));
}

#[test]
fn failures_have_the_right_kind() {
    let rig = Rig::new();
    let Served { file, target, memory, server } = Served::new(&rig);
    for (cause, kind) in [
        (ErrorKind::StorageFull, ErrorKind::StorageFull),
        (ErrorKind::ReadOnlyFilesystem, ErrorKind::PermissionDenied),
        (ErrorKind::Other, ErrorKind::Other),
    ] {
        memory.state().failure = Some((Call::Write, cause));
        for len in [1, 600_000] {
            assert_eq!(file.write_at(&vec![0; len], 0).unwrap_err().kind(), kind);
        }
    }
    memory.state().failure = None;
    let unaligned = file.execute(Request::read(file.disk(), 1, file.pd().buffer(512).unwrap()));
    assert_eq!(unaligned.unwrap_err().into_buffer().unwrap().len(), 512);

    file.write_all_at(b"unflushed", 0).unwrap();
    drop(target);
    memory.crash();
    assert_eq!(file.read_at(&mut [0], 0).unwrap_err().kind(), ErrorKind::TimedOut);
    let _target = serve(&server, memory);
    rig.runtime().sleep(Duration::from_secs(5));
    let lost = file.sync_all().unwrap_err().downcast::<Error>().unwrap();
    assert!(matches!(lost, Error::WritesLost { .. }), "{lost}");
    file.accept_lost_writes();
    file.sync_all().unwrap();
}

#[test]
fn several_disks_share_a_session_and_no_other_is_taken() {
    let rig = Rig::new();
    let (client, server) = (rig.port("client"), rig.port("server"));
    let [first, second] = [1, 2].map(|identity| Memory::new(SIZE, identity));
    let target =
        Target::builder().port(&server).lun(first).lun(second).allow_any().start().unwrap();
    let mut initiator = Initiator::connect(&client, target.address()).unwrap();
    let [first, second] = [0, 1].map(|lun| initiator.open(lun).unwrap());
    let first = DiskFile::new(initiator, first).unwrap();
    let mut second = first.with_disk(second).unwrap();

    let other = DiskFile::open(&client, target.address(), 1).unwrap();
    assert!(first.with_disk(other.disk().clone()).is_err());
    drop(first);
    let mut read = Vec::new();
    second.read_to_end(&mut read).unwrap();
    assert!(read == noise(SIZE, 2));

    let mut busy = Initiator::connect(&client, target.address()).unwrap();
    let disk = busy.open(0).unwrap();
    busy.submit(Request::read(&disk, 0, filled(&busy, 512, 0))).unwrap();
    assert!(DiskFile::new(busy, disk).unwrap_err().to_string().contains("no request pending"));
}
