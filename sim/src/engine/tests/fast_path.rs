//! The fast path through the send queue against the general one.

use std::cell::Cell;

use ferrib_hca::mlx5::layout::segments::*;
use ferrib_hca::mlx5::layout::{service_type, uar};
use proptest::prelude::*;
use proptest::sample::select;
use zerocopy::IntoBytes;

use super::host::{Host, data, inline, remote};
use crate::engine::qp::FAST_SENDS;

/// What a driver can see of one WQE: completions, memory, and the counts of packets.
type Trace = (Vec<Vec<u8>>, Vec<u8>, String);

/// A WQE's data segment.
#[derive(Clone, Copy, Debug)]
enum Payload {
    At(u64),
    WrongKey,
    /// It ends this far beyond its key.
    AtEnd(u64),
    Inline,
    InlineCutShort,
}

#[derive(Clone, Copy, Debug)]
struct Wqe {
    len: u32,
    payload: Payload,
    /// A WRITE's offset in the page. Otherwise it is a SEND.
    write_at: Option<u64>,
    solicited: bool,
    /// A byte of the WQE's index or of its QP's number in which a bit is wrong.
    damaged_byte: Option<u64>,
}

prop_compose! {
    fn wqe()(
        len in select(&[0, 1, 8, 12, 13, 64, 255, 256, 257][..]),
        payload in prop_oneof![
            3 => (0..1000_u64).prop_map(Payload::At),
            1 => Just(Payload::WrongKey),
            1 => (0..2_u64).prop_map(Payload::AtEnd),
            2 => Just(Payload::Inline),
            1 => Just(Payload::InlineCutShort),
        ],
        write_at in prop::option::of(2000..3000_u64),
        solicited in any::<bool>(),
        damaged_byte in prop::option::weighted(0.125, select(&[2, 6][..])),
    ) -> Wqe {
        Wqe { len, payload, write_at, solicited, damaged_byte }
    }
}

/// Posts a WQE at or near the usual sort, and returns whether it succeeded and all that came of it.
fn post(host: &mut Host, (key, page): (u32, u64), fence: u8, wqe: Wqe) -> (bool, Trace) {
    let (mut a, mut b) = host.pair(service_type::RC);
    let received = host.post_receive(&mut b, 256);
    host.put(page, &Vec::from_iter((0..4096).map(|at| (at % 251) as u8)));
    // Only a queue and a key whose translations are cached can take the fast path.
    let warming = [remote(key, page + 8), data(key, page, 8)].concat();
    host.post_with(&mut a, (opcode::WRITE, control::FENCE, 0), &warming);
    assert!(host.completions().is_empty());
    let len = wqe.len;
    let segment = match wqe.payload {
        Payload::At(offset) => data(key, page + offset, len),
        Payload::WrongKey => data(key ^ 1, page, len),
        Payload::AtEnd(beyond) => data(key, page + 4096 - u64::from(len) + beyond, len),
        Payload::Inline => inline(&vec![7; len as usize % 100]),
        Payload::InlineCutShort => inline(&vec![7; len as usize % 100])[..OCTWORD].to_vec(),
    };
    let (code, header) = match wqe.write_at {
        None => (opcode::SEND, Vec::new()),
        Some(offset) => (opcode::WRITE, remote(key, page + offset)),
    };
    let flags = control::SIGNALLED | fence | if wqe.solicited { control::SOLICITED } else { 0 };
    let doorbell = host.write_wqe(&mut a, (code, flags, 0), &[header, segment].concat());
    if let Some(byte) = wqe.damaged_byte {
        let at = a.buffer + 4096 + WQEBB as u64 + byte;
        host.put(at, &[host.get(at, 1)[0] ^ 2]);
    }
    host.write_uar(uar::SEND_DOORBELL, &doorbell);

    let completions = host.completions();
    let succeeded = completions.iter().any(|cqe| cqe.ownership.kind() == cqe_kind::SEND);
    let completions = completions.iter().map(|cqe| cqe.as_bytes().to_vec()).collect();
    let memory = [host.get(page, 4096), host.get(received, 4096)].concat();
    let verdicts = host.model.monitor().take_verdicts().len();
    let counters = format!("{:?}, {verdicts} verdicts", host.model.link().counters());
    (succeeded, (completions, memory, counters))
}

/// A fence keeps a WQE off the fast path, and with no read in flight it changes nothing else.
#[test]
fn the_fast_path_has_the_same_effects_as_the_general_one() {
    let successes = Cell::new(0);
    let fast_sends = Cell::new(0);
    let run = |wqe, fence| {
        let mut host = Host::new();
        let region = host.region();
        (post(&mut host, region, fence, wqe), FAST_SENDS.take())
    };
    proptest!(crate::seeded(120), |(wqe in wqe())| {
        let (outcome, fast) = run(wqe, 0);
        successes.set(successes.get() + u32::from(outcome.0));
        fast_sends.set(fast_sends.get() + fast);
        prop_assert!(run(wqe, control::FENCE) == (outcome, 0));
    });
    assert!((50..110).contains(&successes.get()), "{successes:?} succeeded");
    assert!(fast_sends.get() >= 40, "{fast_sends:?} took the fast path");
}
