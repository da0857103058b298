//! Named exports, structured replies, zeroing, block status, and parts of blocks.

use std::io::Write;

use super::*;

const NO_HOLE: u16 = 2;
const REQ_ONE: u16 = 8;
const FAST_ZERO: u16 = 16;
const ACK: u32 = 1;
const INVALID: u32 = 0x8000_0003;

impl Peer {
    /// Sends an option, and returns the kind and the body of each answer.
    fn haggle(&mut self, number: u8, data: &[u8]) -> Vec<(u32, Vec<u8>)> {
        self.0.write_all(&option(number, data)).unwrap();
        let mut answers = Vec::new();
        while answers.last().is_none_or(|(kind, _)| (2..=4).contains(kind)) {
            let header = self.take(20);
            answers
                .push((number_in(&header[12..16]), self.take(number_in(&header[16..]) as usize)));
        }
        answers
    }

    /// The next chunk's flags, type and payload.
    fn chunk(&mut self) -> (u32, u32, Vec<u8>) {
        let header = self.take(20);
        assert_eq!(header[..4], [0x66, 0x8e, 0x33, 0xef]);
        let payload = self.take(number_in(&header[16..]) as usize);
        (number_in(&header[4..6]), number_in(&header[6..8]), payload)
    }

    /// The lengths and the states of some extents.
    fn status(&mut self, flags: u16, offset: u64, len: u32) -> Vec<u32> {
        self.send(BLOCK_STATUS, flags, offset, len, 0);
        let (flags, kind, payload) = self.chunk();
        assert_eq!((flags, kind, number_in(&payload[..4])), (1, 5, 1));
        payload[4..].chunks(4).map(number_in).collect()
    }
}

fn number_in(bytes: &[u8]) -> u32 {
    bytes.iter().fold(0, |number, &byte| number << 8 | u32::from(byte))
}

fn haggling(rig: &Rig) -> Peer {
    let mut peer = rig.greeted();
    peer.0.write_all(&[0, 0, 0, 3]).unwrap();
    peer
}

fn structured(rig: &Rig) -> Peer {
    let mut peer = haggling(rig);
    assert_eq!(peer.haggle(8, &[]), [(ACK, vec![])]);
    assert_eq!(peer.haggle(10, CONTEXT)[0], (4, b"\0\0\0\x01base:allocation".into()));
    assert_eq!(peer.haggle(7, INFO).last(), Some(&(ACK, vec![])));
    peer
}

#[test]
fn exports_are_listed_and_an_unknown_one_is_refused_with_the_reason() {
    let rig = Rig::new(EXPORT);
    let mut peer = haggling(&rig);
    assert_eq!(peer.haggle(3, &[]), [(2, b"\0\0\0\x017".into()), (ACK, vec![])]);
    assert_eq!(peer.haggle(7, b"\0\0\0\x018\0\0"), [(0x8000_0006, b"no such".into())]);
    peer.0.write_all(&option(1, b"8")).unwrap();
    assert!(peer.is_closed());
    rig.stop();
}

#[test]
fn block_status_needs_its_context_chosen_for_the_same_export() {
    let rig = Rig::new(EXPORT);
    let mut peer = haggling(&rig);
    assert_eq!(peer.haggle(10, CONTEXT), [(INVALID, vec![])]);
    peer.haggle(8, &[]);
    let wildcard = b"\0\0\0\0\0\0\0\x01\0\0\0\x05base:";
    assert_eq!([9, 10].map(|number| peer.haggle(number, wildcard).len()), [2, 1]);
    assert_eq!(peer.haggle(10, &CONTEXT[..12]), [(INVALID, vec![])]);
    peer.haggle(10, CONTEXT);
    peer.haggle(7, b"\0\0\0\x01y\0\0");
    peer.send(BLOCK_STATUS, 0, 0, 512, 0);
    assert_eq!(peer.chunk(), (1, 0x8001, vec![0, 0, 0, 22, 0, 0]));
    rig.stop();
}

#[test]
fn block_status_covers_no_more_than_was_asked() {
    let rig = Rig::new(EXPORT);
    let mut peer = structured(&rig);
    assert_eq!(peer.call(WRITE, 0, 512, 512), 0);
    assert_eq!(peer.status(0, 500, 600), [12, 3, 512, 0, 76, 3]);
    assert_eq!(peer.status(REQ_ONE, 512, 4096), [512, 0]);
    rig.stop();

    let thick = Rig::new(Export { has_holes: false, ..EXPORT });
    assert_eq!(structured(&thick).status(0, 0, 40 << 20), [40 << 20, 0]);
    thick.stop();
}

#[test]
fn a_structured_read_comes_in_chunks_and_may_fail_after_some() {
    let rig = Rig::new(EXPORT);
    let stalled = stalled_clients(&rig);
    let mut peer = structured(&rig);
    peer.send(READ, 0, 8, 131_072, 0);
    let shape = |(flags, kind, payload): (_, _, Vec<u8>)| {
        (flags, kind, number_in(&payload[..8]), payload.len() - 8)
    };
    assert_eq!([peer.chunk(), peer.chunk()].map(shape), [(0, 1, 8, 131_064), (1, 1, 131_072, 8)]);
    peer.send(READ, 0, 0, 0, 0);
    assert_eq!(peer.chunk(), (1, 0, vec![]));
    peer.send(READ, 0, SIZE - (1 << 20), 1 << 20, 0);
    assert_eq!(peer.chunk().0, 0);
    let last = std::iter::repeat_with(|| peer.chunk()).find(|chunk| chunk.0 == 1);
    assert_eq!(last, Some((1, 0x8001, vec![0, 0, 0, 5, 0, 0])));
    assert_eq!(peer.call(FLUSH, 0, 0, 0), 0);
    drop(stalled);
    rig.stop();
}

#[test]
fn zeroing_unmaps_where_it_may_and_is_fast_only_then() {
    let rig = Rig::new(EXPORT);
    let (mut peer, _) = rig.connect();
    let errors =
        [FAST_ZERO, NO_HOLE | 1, FAST_ZERO | NO_HOLE].map(|it| peer.call(ZERO, it, 0, 512));
    assert_eq!((errors, peer.call(ZERO, 0, SIZE, 512)), ([0, 0, 95], 28));
    let zero = |fua, may_unmap| Operation::Zero { fua, may_unmap };
    assert_eq!(rig.stop().history, [zero(false, true), zero(true, false), Operation::Flush]);

    let plain = Rig::new(Export { max_zeroes: 0, ..EXPORT });
    let (mut peer, _) = plain.connect();
    assert_eq!([FAST_ZERO, 0].map(|it| peer.call(ZERO, it, 0, 512)), [95, 0]);
    assert_eq!(plain.stop().history, [Operation::Write { fua: false }, Operation::Flush]);
}

#[test]
fn a_trim_spares_the_blocks_that_it_covers_in_part() {
    let rig = Rig::new(EXPORT);
    let (mut peer, _) = rig.connect();
    assert_eq!(peer.call(WRITE, 0, 0, 2048), 0);
    assert_eq!([(1, 1100), (1600, 9)].map(|(at, len)| peer.call(TRIM, 0, at, len)), [0, 0]);
    assert!(rig.stop().bytes[..2048] == [[0xab; 512], [0; 512], [0xab; 512], [0xab; 512]].concat());
}

#[test]
fn writes_to_parts_of_one_block_undo_nothing_of_each_other() {
    for max_zeroes in [0, 1024] {
        let rig = Rig::new(Export { max_zeroes, ..EXPORT });
        let (mut peer, _) = rig.connect();
        let mut random = fastrand::Rng::with_seed(3);
        let mut expected = Vec::new();
        assert_eq!(peer.call(WRITE, 0, 0, 1 << 18), 0);
        for fill in 1..=120 {
            let len = if fill % 8 == 0 { random.u32(1..5000) } else { random.u32(1..300) };
            let is_zero = fill % 3 == 0;
            peer.send(if is_zero { ZERO } else { WRITE }, 0, expected.len() as u64, len, fill);
            expected.extend(std::iter::repeat_n(if is_zero { 0 } else { fill }, len as usize));
        }
        (0..120).for_each(|_| assert_eq!(peer.reply().1, 0));
        expected.extend([0xab; 700]);
        assert_eq!(peer.call(READ, 0, 3, expected.len() as u32 - 3), 0);
        assert!(peer.take(expected.len() - 3) == expected[3..]);
        rig.stop();
    }
}

#[test]
fn a_write_to_part_of_a_block_does_not_undo_one_to_all_of_it() {
    let rig = Rig::new(EXPORT);
    let (mut peer, _) = rig.connect();
    for at in (0..50).map(|block| block * 512) {
        let part = [request(WRITE, 0, at, 1), vec![1]].concat();
        peer.0.write_all(&[part, request(WRITE, 0, at, 512), vec![2; 512]].concat()).unwrap();
    }
    (0..100).for_each(|_| assert_eq!(peer.reply().1, 0));
    assert!(rig.stop().bytes.chunks(512).take(50).all(|block| block[1..] == [2; 511]));
}

#[test]
fn the_rest_of_a_dead_clients_zeroing_undoes_no_write_of_the_next() {
    const END: u64 = 32 << 20;
    let rig = Rig::with_room(Export { max_zeroes: 0, max_transfer: 4096, ..EXPORT }, 1);
    let (mut dead, _) = rig.connect();
    dead.send(ZERO, 0, 0, END as u32, 0);
    drop(dead);
    let (mut peer, _) = rig.connect();
    assert_eq!(peer.call(WRITE, 0, END - 512, 512), 0);
    assert!(rig.stop().bytes[..END as usize].ends_with(&[0xab; 512]));
}
