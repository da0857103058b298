//! Many connections, and seeded faults.

use std::collections::BTreeSet;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

impl Pair {
    /// Loses, repeats and delays messages.
    fn with_faults(mut self, seed: u64, loss: f32) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        self.wire = Box::new(move |_| {
            let copies = if random.f32() < loss { 0 } else { 1 + usize::from(random.f32() < 0.1) };
            (0..copies).map(|_| LATENCY * random.u32(1..3000)).collect()
        });
        self
    }

    /// The first PSNs, client's then server's, of each connection that a side has up.
    fn open(&self, side: usize) -> BTreeSet<[u32; 2]> {
        let up = self.seen[side].iter().filter(|(id, _)| self.is_up(side, **id));
        let psns = up.filter_map(|(_, seen)| seen.qp_params).map(|qp_params| match side {
            CLIENT => [qp_params.send_psn.get(), qp_params.receive_psn.get()],
            _ => [qp_params.receive_psn.get(), qp_params.send_psn.get()],
        });
        psns.collect()
    }

    pub(super) fn close_all(&mut self, side: usize) {
        let ids: Vec<_> = self.seen[side].keys().copied().collect();
        ids.into_iter().for_each(|id| self.close(side, id));
    }
}

#[test]
fn two_hundred_clients_pass_a_backlog_of_eight_on_a_lossy_wire() {
    for seed in 0..5 {
        let mut pair = Pair::new().undecided().with_faults(seed, 0.3);
        pair.machines[SERVER].listen(SERVICE, Admission::Any, 8);
        let clients: Vec<_> = (0..200).map(|_| pair.connect()).collect();
        for _ in 0..1200 {
            pair.run(SECOND / 10);
            let requests = pair.undecided.replace(Vec::new()).unwrap();
            assert!(pair.machines[SERVER].table.undecided(SERVICE) <= 8);
            requests.into_iter().for_each(|id| pair.accept(id));
        }
        let settled = |id| pair.is_up(CLIENT, id) || pair.seen[CLIENT][&id].released.is_some();
        assert!(clients.into_iter().all(settled), "seed {seed}");
        assert_eq!(pair.open(CLIENT), pair.open(SERVER), "seed {seed}");
        assert_eq!(pair.machines[SERVER].table.len(), pair.open(SERVER).len(), "seed {seed}");
        assert!(pair.open(CLIENT).len() > 190, "seed {seed}");
        pair.close_all(CLIENT);
        pair.assert_drains();
    }
}

#[derive(Clone, Debug)]
enum Step {
    Connect,
    /// Closes one of a side's four newest connections.
    Close {
        side: usize,
        age: usize,
    },
}

/// Each with how many latencies pass after it.
fn any_steps() -> impl Strategy<Value = Vec<(Step, u32)>> {
    let close = (0..2usize, 0..4usize).prop_map(|(side, age)| Step::Close { side, age });
    proptest::collection::vec((prop_oneof![Just(Step::Connect), close], 0..5000u32), 1..200)
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 40,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn closing_at_any_moment_leaves_nothing_half_open(steps in any_steps(), seed in any::<u64>()) {
        let mut pair = Pair::new().with_faults(seed, 0.25);
        for (step, latencies) in steps {
            match step {
                Step::Connect => _ = pair.connect(),
                Step::Close { side, age } => {
                    if let Some(&id) = pair.seen[side].keys().nth_back(age) {
                        pair.close(side, id);
                    }
                }
            }
            pair.run(LATENCY * latencies);
        }
        pair.run(SECOND * 200);
        prop_assert_eq!(pair.open(CLIENT), pair.open(SERVER));
        pair.close_all(SERVER);
        pair.assert_drains();
    }
}

#[test]
fn four_thousand_connections_come_and_go() {
    let mut pair = Pair::new();
    (0..4000).for_each(|_| _ = pair.connect());
    pair.run(SECOND);
    assert_eq!((pair.open(CLIENT).len(), pair.sent.len()), (4000, 12_000));
    pair.close_all(CLIENT);
    pair.assert_drains();
}
