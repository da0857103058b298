//! The short way through the send queue against the long one.

use fastrand::Rng;
use ferrib_hca::mlx5::layout::segments::*;
use ferrib_hca::mlx5::layout::service_type;
use zerocopy::IntoBytes;

use super::host::{Host, data, inline, remote};

/// What a driver can see of one WQE: completions, memory, and the counts of packets.
type Trace = (Vec<Vec<u8>>, Vec<u8>, String);

/// Posts a WQE at or near the usual sort, and returns whether it succeeded and all that came of it.
fn post(host: &mut Host, (key, page): (u32, u64), fence: u8, seed: u64) -> (bool, Trace) {
    let mut random = Rng::with_seed(seed);
    let (mut a, mut b) = host.pair(service_type::RC);
    let received = host.post_receive(&mut b, 256);
    host.put(page, &std::iter::repeat_with(|| random.u8(..)).take(4096).collect::<Vec<_>>());
    let len = [0, 1, 8, 12, 13, 64, 255, 256, 257][random.usize(..9)];
    let segment = match random.u8(..8) {
        0 => data(key ^ 1, page, len),
        1 => data(key, page + 4096 - u64::from(len) + random.u64(..2), len),
        2 => inline(&vec![7; len as usize % 100])[..UNIT].to_vec(),
        3 | 4 => inline(&vec![7; len as usize % 100]),
        _ => data(key, page + random.u64(..1000), len),
    };
    let (code, header) = match random.bool() {
        true => (opcode::SEND, Vec::new()),
        false => (opcode::WRITE, remote(key, page + random.u64(2000..3000))),
    };
    let flags = random.u8(..) & control::SOLICITED | control::SIGNALLED | fence;
    host.post_with(&mut a, (code, flags, 0), &[header, segment].concat());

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
    let mut successes = 0;
    for seed in 0..120 {
        let short = post(&mut hosts[0], regions[0], 0, seed);
        assert!(short == post(&mut hosts[1], regions[1], control::FENCE, seed), "seed {seed}");
        successes += usize::from(short.0);
    }
    assert!((50..110).contains(&successes), "{successes} succeeded");
}
