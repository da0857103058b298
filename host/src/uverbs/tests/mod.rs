//! What can be shown without rdma-core. The lab has the real library, and Linux to compare with.

mod fuzz;
mod program;

use std::io::Read;
use std::sync::Arc;

use ferrib::sim::{Profile, Testbed};
use ferrib_hca::mlx5::layout::segments::{opcode, record, syndrome};
use ferrib_sim::internal::{Monitor, ProfileExt};
use ferrib_verbs::lock;
use program::{Program, Queue, command, connect, create_cq, create_qp, page, register, until};
use rustix::io::Errno;
use zerocopy::IntoBytes;

use super::Adapter;
use super::abi::{self, command::*, event, qp_mask};
use crate::server::DeviceFile;

/// Dropping it fails the test if the model has blamed the driver for anything.
struct Bench {
    adapter: Arc<Adapter>,
    lid: u16,
    monitor: Monitor,
    _testbed: Testbed,
}

impl Bench {
    fn new() -> Self {
        let testbed = Testbed::new().unwrap();
        let profile = Profile::default();
        let monitor = profile.monitor();
        let port = testbed.port_with("a", profile).unwrap();
        let lid = port.attributes().unwrap().lid.get();
        Self { adapter: Adapter::new(&port), lid, monitor, _testbed: testbed }
    }

    /// A program with a CQ on channel 1, a looped QP, and a key to the pages from 8 to 15.
    fn program(&self) -> (Program, Queue, Queue, u32) {
        let mut program = Program::start(&self.adapter);
        let channel = program.ask(&command(CREATE_COMP_CHANNEL, &[])).unwrap();
        let cq = program.create_cq(3, channel);
        let qp = program.create_looped_qp(4, cq, self.lid);
        let key = program.register(page(8), page(8));
        (program, cq, qp, key)
    }
}

/// The segments of an RDMA write or read under one key.
fn transfer(key: u32, local: u64, remote: u64, len: u32) -> [[u8; 16]; 2] {
    let remote = u128::from(remote) << 64 | u128::from(key) << 32;
    let local = u128::from(len) << 96 | u128::from(key) << 64 | u128::from(local);
    [remote.to_be_bytes(), local.to_be_bytes()]
}

fn destroy(code: u32, handle: u32) -> Vec<u8> {
    command(code, &[[handle, 0].as_bytes()])
}

#[test]
fn writes_reads_and_atomics_reach_the_programs_memory() {
    let bench = Bench::new();
    let (program, cq, qp, key) = bench.program();
    let bytes: [u8; 5000] = std::array::from_fn(|at| (at % 251) as u8);
    program.store(page(8) + 3, &bytes);
    program.post(qp, 0, opcode::WRITE, &transfer(key, page(8) + 3, page(10) + 77, 5000));
    program.post(qp, 1, opcode::READ, &transfer(key, page(12) + 1, page(10) + 77, 5000));
    program.store(page(15), &40_u64);
    let [remote, result] = transfer(key, page(15) + 8, page(15), 8);
    program.post(qp, 2, opcode::FETCH_ADD, &[remote, (2_u128 << 64).to_be_bytes(), result]);
    assert_eq!([0, 1, 2].map(|index| program.completion(cq, index)), [None; 3]);
    assert!(program.load::<[u8; 5000]>(page(12) + 1) == bytes);
    assert_eq!(program.load::<[u64; 2]>(page(15)), [42, 40]);
}

#[test]
fn a_long_read_fills_each_segment_and_fails_at_a_page_that_has_gone() {
    let bench = Bench::new();
    let (mut program, cq, qp, key) = bench.program();
    let bytes: [u8; 8000] = std::array::from_fn(|at| (at % 251) as u8);
    program.store(page(8), &bytes);
    let [remote, _] = transfer(key, 0, page(8), 0);
    let segment = |at, len| transfer(key, at, 0, len)[1];
    program.post(qp, 0, opcode::READ, &[remote, segment(page(13), 3500), segment(page(10), 4500)]);
    assert_eq!(program.completion(cq, 0), None);
    assert!(program.load::<[u8; 3500]>(page(13)) == bytes[..3500]);
    assert!(program.load::<[u8; 4500]>(page(10)) == bytes[3500..]);

    program.file.munmap(page(15), 1);
    program.post(qp, 1, opcode::READ, &[remote, segment(page(15) - 3072, 4096)]);
    assert_eq!(program.completion(cq, 1), Some(syndrome::LOCAL_PROTECTION));
    assert!(program.load::<[u8; 3072]>(page(15) - 3072) == bytes[..3072]);
}

#[test]
fn a_doorbell_that_nobody_marks_is_found_in_its_record() {
    let bench = Bench::new();
    let (program, cq, qp, key) = bench.program();
    program.post(qp, 1, opcode::WRITE, &transfer(key, page(8), page(9), 8));
    // That has failed on the empty block before it, so what follows is flushed.
    assert_eq!(program.completion(cq, 1), Some(syndrome::FLUSHED));
    program.store(qp.record(record::SEND), &3_u32.to_be());
    assert_eq!(program.completion(cq, 2), Some(syndrome::FLUSHED));
}

#[test]
fn a_request_that_is_posted_just_before_its_qp_is_destroyed_still_leaves() {
    let bench = Bench::new();
    let (mut program, cq, _, key) = bench.program();
    let [sender, receiver] = [5, 6].map(|page| {
        let [handle, number] = program.ask(&create_qp(page, 2, cq.handle)).unwrap();
        Queue { handle, number, page }
    });
    for (qp, peer) in [(sender, receiver), (receiver, sender)] {
        for change in connect(qp.handle, bench.lid, peer.number) {
            program.give(&command(MODIFY_QP, &[change.as_bytes()])).unwrap();
        }
    }
    program.store(page(8), &7_u64);
    program.write_wqe(sender, 0, opcode::WRITE, &transfer(key, page(8), page(9), 8));
    program.relay().mark(sender.handle);
    program.give(&destroy(DESTROY_QP, sender.handle)).unwrap();
    until(|| program.load::<u64>(page(9)) == 7);
}

#[test]
fn what_is_mapped_in_place_of_registered_memory_is_never_written() {
    let bench = Bench::new();
    let (mut program, cq, qp, key) = bench.program();
    program.store(page(8), &1_u64);
    program.file.munmap(page(10), 1);
    program.post(qp, 0, opcode::WRITE, &transfer(key, page(8), page(11), 8));
    program.post(qp, 1, opcode::WRITE, &transfer(key, page(8), page(11) - 8, 8));
    assert_eq!([0, 1].map(|index| program.completion(cq, index).is_some()), [false, true]);
    assert_eq!(program.load::<[u64; 2]>(page(11) - 8), [0, 1]);
}

#[test]
fn a_dying_programs_peer_meets_silence_and_no_access_error() {
    for operation in [opcode::WRITE, opcode::READ] {
        let bench = Bench::new();
        let mut ends = [(); 2].map(|()| {
            let (mut program, cq, _, key) = bench.program();
            let [handle, number] = program.ask(&create_qp(5, 2, cq.handle)).unwrap();
            (program, cq, Queue { handle, number, page: 5 }, key)
        });
        for (at, peer) in [ends[1].2, ends[0].2].into_iter().enumerate() {
            for mut change in connect(ends[at].2.handle, bench.lid, peer.number) {
                change.fields.timeout = 12;
                ends[at].0.give(&command(MODIFY_QP, &[change.as_bytes()])).unwrap();
            }
        }
        let [(program, cq, qp, key), (dying, _, _, its_key)] = ends;
        dying.lose_memory();
        let [remote, _] = transfer(its_key, 0, page(8), 8);
        program.post(qp, 0, operation, &[remote, transfer(key, page(8), 0, 8)[1]]);
        assert_eq!(program.completion(cq, 0), Some(syndrome::RETRIES_EXCEEDED));
    }
}

#[test]
fn one_programs_key_reaches_nothing_for_another() {
    let bench = Bench::new();
    let (_owner, _, _, key) = bench.program();
    let (program, cq, qp, _) = bench.program();
    program.post(qp, 0, opcode::WRITE, &transfer(key, page(8), page(9), 8));
    assert_eq!(program.completion(cq, 0), Some(syndrome::LOCAL_PROTECTION));
}

#[test]
fn a_program_that_overruns_its_cq_hears_of_it_and_harms_no_other() {
    let bench = Bench::new();
    let (program, cq, qp, key) = bench.program();
    (0..5).for_each(|index| {
        program.post(qp, index, opcode::WRITE, &transfer(key, page(8), page(9), 8))
    });
    until(|| program.unread(0) > 0);
    let mut first = abi::AsyncEvent::default();
    lock(&program.files).kept[0].read_exact(first.as_mut_bytes()).unwrap();
    assert_eq!((first.element, first.event_type), (cq.page, event::CQ_ERR));

    let (other, cq, qp, key) = bench.program();
    other.post(qp, 0, opcode::WRITE, &transfer(key, page(8), page(9), 8));
    assert_eq!(other.completion(cq, 0), None);
}

#[test]
fn destroying_a_cq_withdraws_its_unread_events_and_counts_the_others() {
    let bench = Bench::new();
    let (mut program, cq, qp, key) = bench.program();
    let other_cq = program.create_cq(5, 1);
    let other_qp = program.create_looped_qp(6, other_cq, bench.lid);
    for (cq, qp, index, unread) in [(cq, qp, 0, 8), (cq, qp, 1, 16), (other_cq, other_qp, 0, 24)] {
        // Both its sequence number and what it has consumed.
        program.store(cq.record(record::ARM), &(u32::from(index) * 0x1000_0001).to_be());
        program.post(qp, index, opcode::WRITE, &transfer(key, page(8), page(9), 8));
        until(|| program.unread(1) == unread);
    }
    let next_event = |program: &Program| {
        let mut object = 0_u64;
        lock(&program.files).kept[1].read_exact(object.as_mut_bytes()).unwrap();
        object
    };
    assert_eq!(next_event(&program), cq.page);
    assert_eq!(program.give(&destroy(DESTROY_CQ, cq.handle)), Err(Errno::BUSY));
    program.give(&destroy(DESTROY_QP, qp.handle)).unwrap();
    assert_eq!(program.ask(&destroy(DESTROY_CQ, cq.handle)), Ok([1_u32, 0]));
    assert_eq!((next_event(&program), program.unread(1)), (other_cq.page, 0));
}

#[test]
fn pages_become_private_again_with_their_last_queue() {
    let bench = Bench::new();
    let (mut program, cq, qp, _) = bench.program();
    let shared = |program: &Program| Vec::from_iter(lock(&program.files).mapped.keys().copied());
    assert_eq!(shared(&program), [2, 3, 4].map(page));
    program.give(&destroy(DESTROY_QP, qp.handle)).unwrap();
    assert_eq!(shared(&program), [2, 3].map(page));
    program.give(&destroy(DESTROY_CQ, cq.handle)).unwrap();
    assert_eq!(shared(&program), [0_u64; 0]);
    assert_eq!(program.give(&create_cq(64, -1)), Err(Errno::FAULT));
    assert_eq!(shared(&program), [0_u64; 0]);
}

/// The numbers are those of Linux's `uverbs_main.c`, `uverbs_cmd.c` and `verbs.c`.
#[test]
fn wrong_commands_get_the_error_numbers_of_linux() {
    let bench = Bench::new();
    let (mut program, cq, qp, _) = bench.program();
    let [fresh, _] = program.ask::<[u32; 2]>(&create_qp(5, 2, cq.handle)).unwrap();
    let [init, receive, _] = connect(fresh, bench.lid, qp.number);
    let modify = |change: abi::ModifyQp| command(MODIFY_QP, &[change.as_bytes()]);
    for (index, (command, error)) in [
        (vec![0; 4], Errno::INVAL),
        (command(0x100, &[]), Errno::INVAL),
        (command(0xff, &[]), Errno::OPNOTSUPP),
        (command(REG_MR, &[&[0; 8]]), Errno::NOSPC),
        ([command(ALLOC_PD, &[]), vec![0; 4]].concat(), Errno::INVAL),
        (command(DEALLOC_PD, &[0_u32.as_bytes()]), Errno::BUSY),
        (command(DEALLOC_PD, &[1_u32.as_bytes()]), Errno::NOENT),
        (register(0, page(8), 0, 1), Errno::INVAL),
        (register(0, page(8), u64::MAX, 1), Errno::INVAL),
        (register(0, page(63), page(2), 1), Errno::FAULT),
        (register(0, page(8), 1, 2), Errno::INVAL),
        (register(0, page(8), 1, 1 << 6), Errno::OPNOTSUPP),
        (create_cq(6, 0), Errno::BADF),
        (create_qp(6, 1, cq.handle), Errno::INVAL),
        (modify(receive), Errno::INVAL),
        (
            modify(abi::ModifyQp { attr_mask: init.attr_mask & !qp_mask::PORT, ..init }),
            Errno::INVAL,
        ),
        (modify(abi::ModifyQp { attr_mask: init.attr_mask | qp_mask::QKEY, ..init }), Errno::INVAL),
    ]
    .into_iter()
    .enumerate()
    {
        assert_eq!(program.give(&command), Err(error), "command {index}");
    }
    assert_eq!(program.give(&modify(init)), Ok(()));
}
