//! The commands beyond reads and writes that move or compare blocks.

use std::time::Duration;

use ferrib::srp::scsi::SenseKey;
use ferrib::srp::{FileBackend, Request, Target};

use super::channel::{Channel, GOOD, Outcome};
use super::luns::wait_until;
use crate::rig::{Rig, noise};
use crate::srp::memory::{Call, Memory};
use crate::srp::{SIZE, Setup, serve};

const READ: u8 = 0x88;
const COMPARE_AND_WRITE: u8 = 0x89;
pub const WRITE: u8 = 0x8a;
const WRITE_AND_VERIFY: u8 = 0x8e;
const VERIFY: u8 = 0x8f;
const WRITE_SAME: u8 = 0x93;

const MISCOMPARE: Outcome = (2, Some((0x1d, 0)));
const BAD_FIELD: Outcome = (2, Some((0x24, 0)));

pub fn cdb(opcode: u8, flags: u8, first: u64, count: u32) -> Vec<u8> {
    [&[opcode, flags][..], &first.to_be_bytes(), &count.to_be_bytes(), &[0, 0]].concat()
}

/// A segment's source and destination, each an identity and a block, and its count of blocks.
pub type Segment = ((u8, u64), (u8, u64), u16);

/// Sends an EXTENDED COPY to LUN 0, among the disks with the identities 1 to 3.
pub fn copy(channel: &mut Channel, segments: &[Segment]) -> Outcome {
    let mut list = vec![0, 0x18, 0, 96, 0, 0, 0, 0, 0, 0, 0, 28 * segments.len() as u8, 0, 0, 0, 0];
    for identity in 1..=3 {
        list.extend([0xe4, 0, 0, 0, 1, 3, 0, 8, 0x30, 0, 0, 0, 0, 0, 0, identity]);
        list.extend([0; 16]);
    }
    for ((source, from), (destination, to), count) in segments {
        list.extend([2, 0, 0, 24, 0, source - 1, 0, destination - 1, 0, 0]);
        list.extend([&count.to_be_bytes()[..], &from.to_be_bytes(), &to.to_be_bytes()].concat());
    }
    channel.run_out(0, &cdb(0x83, 0, 0, list.len() as u32), &list)
}

#[test]
fn a_miscompare_says_where_and_changes_nothing() {
    let rig = Rig::new();
    let Setup { mut initiator, memory, target: _target, .. } = Setup::new(&rig);
    let disk = memory.state().cached.clone();
    let mut run = |cdb: &[u8], data: &[u8]| {
        let mut buffer = initiator.buffer(data.len()).unwrap();
        buffer.copy_from_slice(data);
        let sense = initiator.execute(Request::raw_out(0, cdb, buffer)).err()?.sense().unwrap();
        assert_eq!(sense.key(), SenseKey(0xe));
        sense.information()
    };
    let mut data = disk[512..].to_vec();
    assert_eq!(run(&cdb(VERIFY, 2, 1, 2047), &data), None);
    [700, 300_000, 900_000].into_iter().for_each(|at| data[at] ^= 1);
    assert_eq!(run(&cdb(VERIFY, 2, 1, 2047), &data), Some(700));
    assert_eq!(run(&cdb(COMPARE_AND_WRITE, 0, 1, 2), &data[..2048]), Some(700));
    data[700] ^= 1;
    assert_eq!(run(&cdb(VERIFY, 2, 1, 2047), &data), Some(300_000));
    assert_eq!(memory.state().writes, 0);

    assert_eq!(run(&cdb(WRITE_AND_VERIFY, 2, 1, 2047), &data), None);
    assert!(memory.state().stable[512..] == data);
    assert_eq!(run(&cdb(COMPARE_AND_WRITE, 8, 1, 2), &data[..2048]), None);
    assert_eq!(memory.state().stable[512..1536], data[1024..2048]);
    assert_eq!(run(&cdb(WRITE_SAME, 8, 4, 600), &[0; 512]), None);
    assert_eq!(run(&cdb(VERIFY, 6, 4, 600), &[0; 512]), None);
    assert_eq!(run(&cdb(VERIFY, 6, 4, 601), &[0; 512]), Some(0));
}

#[test]
fn nothing_comes_between_a_comparison_and_its_write() {
    for opcode in [COMPARE_AND_WRITE, WRITE, READ] {
        let rig = Rig::threaded();
        let (client, server, memory) =
            (rig.port("client"), rig.port("server"), Memory::new(512, 1));
        let _target = serve(&server, memory.clone());
        let [mut first, mut second] =
            [1, 2].map(|host| Channel::ready(&client, &server, host, false));
        let old = memory.state().cached.clone();
        let swap = |byte| [&old[..], &[byte; 512]].concat();
        memory.state().is_quick = true;
        memory.state().stall_next = Some(Call::Write);
        let _data = first.start_out(0, &cdb(COMPARE_AND_WRITE, 0, 0, 1), &swap(1));
        wait_until(&rig, || memory.state().is_stalled);

        let (data, outcome, last) = match opcode {
            READ => (second.start_read(0, 0, 1, 512), GOOD, 1),
            WRITE => (second.start_out(0, &cdb(opcode, 0, 0, 1), &[2; 512]), GOOD, 2),
            _ => (second.start_out(0, &cdb(opcode, 0, 0, 1), &swap(2)), MISCOMPARE, 1),
        };
        assert_eq!(second.response_within(Duration::from_millis(100)), None);
        memory.release();
        assert_eq!((first.response(), second.response()), (GOOD, outcome));
        assert_eq!(memory.state().cached, [last; 512]);
        let mut read = [0; 512];
        data.read(0, &mut read).unwrap();
        assert!(opcode != READ || read == [1; 512]);
    }
}

#[test]
fn each_stated_limit_is_served_and_no_more() {
    for block_size in [512, 65536] {
        let (rig, image) = (Rig::new(), tempfile::NamedTempFile::new().unwrap());
        image.as_file().set_len(2 << 30).unwrap();
        let (client, server) = (rig.port("client"), rig.port("server"));
        let builder = Target::builder().port(&server).block_size(block_size as u32).allow_any();
        let _target = builder.lun(FileBackend::open(&image).unwrap()).start().unwrap();
        let mut channel = Channel::ready(&client, &server, 1, false);
        let (_, page) = channel.run_in(0, &[0x12, 1, 0xb0, 0, 64], 64);
        let field = |at: usize| u32::from_be_bytes(*page[at..].first_chunk().unwrap());
        let zeros = |blocks: u32| vec![0; blocks as usize * block_size];

        for (more, expected) in [(0, GOOD), (1, BAD_FIELD)] {
            let count = u32::from(page[5]) + more;
            let swap = cdb(COMPARE_AND_WRITE, 0, 0, count);
            assert_eq!(channel.run_out(0, &swap, &zeros(2 * count)), expected);
            let count = field(8) + more;
            assert_eq!(channel.run_out(0, &cdb(WRITE, 0, 0, count), &zeros(count)), expected);
            assert_eq!(channel.run_out(0, &cdb(VERIFY, 0, 0, count), &[]), expected);
            let same = cdb(WRITE_SAME, 8, 0, field(40) + more);
            assert_eq!(channel.run_out(0, &same, &zeros(1)), expected);
            let extent = [&[0; 8][..], &(field(20) + more).to_be_bytes(), &[0; 4]].concat();
            let list = [&[0, 22, 0, 16, 0, 0, 0, 0], &extent[..]].concat();
            let unmapped = channel.run_out(0, &[0x42, 0, 0, 0, 0, 0, 0, 0, 24], &list);
            assert_eq!(unmapped.0, expected.0);
        }
        assert_eq!(channel.run_out(0, &cdb(COMPARE_AND_WRITE, 0, 0, 1), &zeros(4)), BAD_FIELD);
    }
}

#[test]
fn a_copy_runs_its_segments_in_order_or_none_of_them() {
    let rig = Rig::new();
    let (client, server) = (rig.port("client"), rig.port("server"));
    let disks = [1, 2].map(|identity| Memory::new(SIZE, identity));
    let builder = Target::builder().port(&server).allow_any();
    let _target = builder.lun(disks[0].clone()).lun(disks[1].clone()).start().unwrap();
    let mut channel = Channel::ready(&client, &server, 1, false);

    let there = ((1, 8), (2, 0), 2000);
    assert_eq!(copy(&mut channel, &[there, ((1, 0), (3, 0), 1)]), (2, Some((0x0d, 2))));
    assert_eq!(copy(&mut channel, &[there, ((1, 0), (2, 2048), 1)]), (2, Some((0, 0))));
    assert_eq!(disks[1].state().writes, 0);
    assert_eq!(copy(&mut channel, &[there, ((2, 1), (1, 0), 1)]), GOOD);
    let first = noise(SIZE, 1);
    assert!(disks[1].state().cached[..2000 * 512] == first[8 * 512..2008 * 512]);
    assert_eq!(disks[0].state().cached[..512], first[9 * 512..10 * 512]);

    disks[1].state().failure = Some((Call::Write, std::io::ErrorKind::StorageFull));
    assert_eq!(copy(&mut channel, &[there]), (2, Some((0x27, 7))));
}
