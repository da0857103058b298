//! Messages into another process's pages, whose packets share their copies.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use ferrib_hca::mlx5::layout::segments::*;
use ferrib_hca::mlx5::layout::*;
use ferrib_hca::{ProcessMemory, ProcessPages};
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};
use zerocopy::IntoBytes;

use super::host::{Host, data, remote};
use crate::iommu::{Access, Memory};

const IOVA: u64 = 0x7_0000_0000;
const SPACE: u64 = 64 << 10;
/// Of each half of a message. Two packets, so that the gap falls between packets.
const HALF: u32 = 512;
/// Where the second half lands. The first ends a page, which is not the one before.
const SECOND: u64 = 4096;
const FIRST: u64 = 3 * 4096 - HALF as u64;

/// What sends the second half of a message elsewhere.
#[derive(Clone, Copy, Debug)]
enum Gap {
    ScatterList,
    PageList,
    IndirectKey,
}

/// Maps a process, for which a file stands. It has unmapped all from `end` on, and told nobody.
fn map_process(host: &mut Host, end: u64) -> File {
    let file = File::from(memfd_create("space", MemfdFlags::ALLOW_SEALING).unwrap());
    file.set_len(end).unwrap();
    fcntl_add_seals(&file, SealFlags::GROW).unwrap();
    let memory = Arc::new(ProcessMemory::new(file.try_clone().unwrap()));
    let pages = Arc::new(ProcessPages::around(Some(memory), 0, SPACE, true).unwrap());
    host.model.dma_map(IOVA, Memory::Process(pages), Access::ReadWrite).unwrap();
    file
}

/// The key, address and length of each segment that a message lands in.
fn segments(host: &mut Host, gap: Gap) -> Vec<(u32, u64, u32)> {
    let halves = [FIRST, SECOND].map(|offset| (host.key, IOVA + offset, HALF));
    let mut request = host.describe_region(FIRST, (2 * HALF).into(), 2);
    let list = match gap {
        Gap::ScatterList => return halves.into(),
        Gap::PageList => vec![IOVA + FIRST / 4096 * 4096, IOVA + SECOND],
        Gap::IndirectKey => {
            let context = request.set_translations_octword_actual_size(2).mkc_mut();
            context.set_access_mode_1_0(access_mode::KLM).set_translations_octword_size(4);
            let entry = |(key, address, len)| [u64::from(len) << 32 | u64::from(key), address];
            halves.into_iter().flat_map(entry).collect()
        }
    };
    vec![(host.create_key(&request, &list).unwrap(), FIRST, 2 * HALF)]
}

/// Moves `message` into the process, and says whether any completion reports success.
fn deliver(host: &mut Host, code: u8, gap: Gap, message: &[u8]) -> bool {
    let (mut qp, mut peer) = host.pair(service_type::RC);
    let (key, page) = host.region();
    host.put(page, message);
    let segments = segments(host, gap);
    let list = segments.iter().flat_map(|&(key, address, len)| data(key, address, len));
    let (list, source) = (list.collect::<Vec<u8>>(), data(key, page, 2 * HALF));
    match code {
        opcode::SEND => {
            host.post_receive_list(&mut peer, &[list, data(TERMINATOR_KEY, 0, 0)].concat());
            host.post(&mut qp, code, &[source]);
        }
        opcode::READ => host.post(&mut qp, code, &[remote(key, page), list]),
        _ => host.post(&mut qp, code, &[remote(segments[0].0, segments[0].1), source]),
    }
    let outcomes = host.outcomes();
    assert_eq!(outcomes.len(), if code == opcode::SEND { 2 } else { 1 });
    outcomes.iter().any(|&(_, syndrome)| syndrome == 0)
}

/// An RDMA write has one segment at the responder.
fn cases() -> impl Iterator<Item = (u8, Gap)> {
    let gaps = [Gap::ScatterList, Gap::PageList, Gap::IndirectKey];
    let all = [opcode::SEND, opcode::READ, opcode::WRITE].map(|code| gaps.map(|gap| (code, gap)));
    all.into_iter().flatten().filter(|case| !matches!(case, (opcode::WRITE, Gap::ScatterList)))
}

#[test]
fn each_part_of_a_message_lands_in_its_place() {
    let message: Vec<u16> = (1..=HALF as u16).collect();
    let (first, second) = message.as_bytes().split_at(HALF as usize);
    let mut expected = vec![0; SPACE as usize];
    expected[FIRST as usize..][..first.len()].copy_from_slice(first);
    expected[SECOND as usize..][..second.len()].copy_from_slice(second);
    for (code, gap) in cases() {
        let mut host = Host::new();
        let process = map_process(&mut host, SPACE);
        assert!(deliver(&mut host, code, gap, message.as_bytes()), "opcode {code}, {gap:?}");
        let mut found = vec![0; SPACE as usize];
        process.read_exact_at(&mut found, 0).unwrap();
        assert!(found == expected, "opcode {code}, {gap:?}");
    }
}

#[test]
fn a_message_fails_if_the_part_before_a_gap_is_lost() {
    for (code, gap) in cases() {
        let mut host = Host::new();
        map_process(&mut host, 2 * 4096);
        let succeeded = deliver(&mut host, code, gap, &[7; 2 * HALF as usize]);
        assert!(!succeeded, "opcode {code}, {gap:?}");
    }
}
