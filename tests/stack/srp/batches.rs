//! Requests that are enqueued, and leave together.

use std::os::fd::AsFd;
use std::time::Duration;

use ferrib::srp::{Initiator, Request};
use ferrib::verbs::Buffer;

use super::{Setup, filled, serve};
use crate::rig::{PATIENCE, Rig};

const STRIDE: usize = 16_384;
const TEST_UNIT_READY: [u8; 6] = [0; 6];

fn completed_tags(initiator: &mut Initiator) -> Vec<u64> {
    let completions = std::iter::from_fn(|| initiator.wait());
    let mut tags: Vec<_> = completions.map(|it| it.into_result().unwrap().tag()).collect();
    tags.sort_unstable();
    tags
}

#[test]
fn batches_of_every_sort_of_command_carry_the_right_data() {
    // Immediate, direct and indirect data.
    let shapes: [&[usize]; 3] = [&[512], &[STRIDE], &[8192, 4096, 512]];
    for channels in [1, 2] {
        let rig = Rig::new();
        let Setup { mut initiator, disk, memory, target: _target, .. } =
            Setup::with(&rig, |builder| builder.depth(40).channels(channels).immediate_data(true));
        let buffer = |initiator: &Initiator, tag: u64, byte| {
            let pieces = shapes[tag as usize % 3].iter().map(|&len| filled(initiator, len, byte));
            pieces.reduce(Buffer::chain).unwrap()
        };
        for tag in 0..37 {
            let request = match tag % 5 {
                4 => Request::flush(&disk),
                _ => Request::write(&disk, tag * STRIDE as u64, buffer(&initiator, tag, tag as u8)),
            };
            initiator.enqueue(request.tag(tag)).unwrap();
        }
        assert!(completed_tags(&mut initiator).into_iter().eq(0..37));

        for tag in (0..37).filter(|tag| tag % 5 != 4) {
            let request = Request::read(&disk, tag * STRIDE as u64, buffer(&initiator, tag, 0xff));
            initiator.enqueue(request.tag(tag)).unwrap();
        }
        for _ in 0..30 {
            let completion = initiator.wait().unwrap().into_result().unwrap();
            let (tag, buffer) = (completion.tag() as usize, completion.into_buffer().unwrap());
            let read: Vec<u8> = buffer.pieces().flat_map(|piece| piece.to_vec()).collect();
            assert!(read == vec![tag as u8; shapes[tag % 3].iter().sum()], "request {tag}");
            assert!(memory.state().cached[tag * STRIDE..][..read.len()] == read);
        }
    }
}

#[test]
fn a_part_filled_batch_leaves_when_the_caller_prepares_to_sleep() {
    let rig = Rig::new();
    let Setup { mut initiator, disk, memory, target: _target, .. } = Setup::new(&rig);
    // The first write waits for a reset, and so for polls.
    initiator.write_at(&disk, 0, &[0; 512]).unwrap();
    let written =
        || (0..3).filter(|at| memory.state().cached[at * 512..][..512] == [7; 512]).count();
    for block in 0..3 {
        initiator.enqueue(Request::write(&disk, block * 512, filled(&initiator, 512, 7))).unwrap();
    }
    rig.runtime().sleep(Duration::from_millis(50));
    assert_eq!(written(), 1, "only the first has nothing to wait behind");
    initiator.arm();
    rig.runtime().sleep(Duration::from_millis(50));
    assert_eq!(written(), 3);
}

#[test]
fn the_first_write_wakes_a_caller_that_had_armed_before_it() {
    let rig = Rig::new();
    let Setup { mut initiator, disk, target: _target, .. } = Setup::new(&rig);
    assert!(initiator.poll().is_none() && initiator.arm().is_none());
    initiator.submit(Request::write(&disk, 0, filled(&initiator, 512, 7))).unwrap();
    assert!(rig.runtime().wait(&[initiator.as_fd()], rig.runtime().deadline(PATIENCE)));
    initiator.wait().unwrap().check().unwrap();
}

#[test]
fn a_raw_command_that_never_left_survives_a_lost_session() {
    let rig = Rig::new();
    let Setup { mut initiator, disk, memory, target, server, .. } = Setup::new(&rig);
    drop(target);
    rig.runtime().sleep(Duration::from_millis(50));
    initiator.enqueue(Request::read(&disk, 0, filled(&initiator, 512, 0)).tag(1)).unwrap();
    initiator.enqueue(Request::raw(0, &TEST_UNIT_READY).tag(2)).unwrap();
    let _target = serve(&server, memory);
    assert_eq!(completed_tags(&mut initiator), [1, 2]);
}
