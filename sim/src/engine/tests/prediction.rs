//! The short way through the send queue against the long one.

use fastrand::Rng;
use ferrib_hca::mlx5::layout::segments::*;
use ferrib_hca::mlx5::layout::{service_type, uar};
use zerocopy::IntoBytes;

use super::host::{Host, data, inline, remote};
use crate::engine::qp::PREDICTIONS;

/// What a driver can see of one WQE: completions, memory, and the counts of packets.
type Trace = (Vec<Vec<u8>>, Vec<u8>, String);

/// Posts a WQE at or near the usual sort, and returns whether it succeeded and all that came of it.
fn post(host: &mut Host, (key, page): (u32, u64), fence: u8, seed: u64) -> (bool, Trace) {
    let mut random = Rng::with_seed(seed);
    let (mut a, mut b) = host.pair(service_type::RC);
    let received = host.post_receive(&mut b, 256);
    host.put(page, &std::iter::repeat_with(|| random.u8(..)).take(4096).collect::<Vec<_>>());
    // Only a queue and a key whose translations are at hand can go the short way.
    let warming = [remote(key, page + 8), data(key, page, 8)].concat();
    host.post_with(&mut a, (opcode::WRITE, control::FENCE, 0), &warming);
    assert!(host.completions().is_empty());
    let len = [0, 1, 8, 12, 13, 64, 255, 256, 257][random.usize(..9)];
    let segment = match random.u8(..8) {
        0 => data(key ^ 1, page, len),
        1 => data(key, page + 4096 - u64::from(len) + random.u64(..2), len),
        2 => inline(&vec![7; len as usize % 100])[..OCTWORD].to_vec(),
        3 | 4 => inline(&vec![7; len as usize % 100]),
        _ => data(key, page + random.u64(..1000), len),
    };
    let (code, header) = match random.bool() {
        true => (opcode::SEND, Vec::new()),
        false => (opcode::WRITE, remote(key, page + random.u64(2000..3000))),
    };
    let flags = random.u8(..) & control::SOLICITED | control::SIGNALLED | fence;
    let doorbell = host.write_wqe(&mut a, (code, flags, 0), &[header, segment].concat());
    // Now and then a bit is wrong in the WQE's index, or in its QP's number.
    if let Some(byte) = [2, 6].get(random.usize(..16)) {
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

/// A fence sends a WQE the long way, and with no read in flight it changes nothing else.
#[test]
fn a_predicted_wqe_has_the_same_effects_as_any_other() {
    let mut hosts = [Host::new(), Host::new()];
    let regions = hosts.each_mut().map(Host::region);
    let (mut successes, mut predicted) = (0, 0);
    for seed in 0..120 {
        let short = post(&mut hosts[0], regions[0], 0, seed);
        predicted += PREDICTIONS.take();
        assert!(short == post(&mut hosts[1], regions[1], control::FENCE, seed), "seed {seed}");
        assert_eq!(PREDICTIONS.get(), 0);
        successes += usize::from(short.0);
    }
    assert!((50..110).contains(&successes), "{successes} succeeded");
    assert!(predicted >= 40, "{predicted} went the short way");
}
