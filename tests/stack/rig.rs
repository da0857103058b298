//! What the tests share: fabrics, nodes and hand-connected queue pairs.

use std::time::Duration;

use ferrib::sim::{Fabric, FabricBuilder, Profile, Testbed};
use ferrib::verbs::runtime::Runtime;
use ferrib::verbs::*;
use ferrib::wire::Psn;

/// Only a fault takes this long, however busy the machine is.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// A private fabric whose adapters must earn no verdict from the model.
pub struct Rig {
    pub testbed: Testbed,
    profile: fn() -> Profile,
}

impl Rig {
    /// One thread, in virtual time. The seed, which `FERRIB_SEED` can change, makes most of its
    /// adapters work late.
    pub fn new() -> Self {
        Self::seeded(std::env::var("FERRIB_SEED").map_or(1, |seed| seed.parse().unwrap()))
    }

    pub fn seeded(seed: u64) -> Self {
        Self::on(Fabric::builder().runtime(Runtime::virtual_time(seed)).seed(seed))
    }

    /// Real threads, in real time.
    pub fn threaded() -> Self {
        Self::on(Fabric::builder())
    }

    pub fn on(fabric: FabricBuilder) -> Self {
        let testbed = Testbed::on(fabric.build().unwrap()).unwrap();
        Self { testbed, profile: Profile::default }
    }

    /// Its adapters work on their own task only, as hardware does.
    pub fn late(mut self) -> Self {
        self.profile = || Profile::default().late_work(true);
        self
    }

    /// Its adapters work within the doorbell, and within a poll.
    pub fn synchronous(mut self) -> Self {
        self.profile = || Profile::default().late_work(false);
        self
    }

    /// Runs `test` in virtual and in real time, on adapters that work at once and that work late.
    pub fn every_way(test: impl Fn(&Self)) {
        for rig in [Self::new, Self::threaded] {
            test(&rig().synchronous());
            test(&rig().late());
        }
    }

    pub fn runtime(&self) -> &Runtime {
        self.testbed.fabric().runtime()
    }

    /// An active port.
    pub fn port(&self, node: &str) -> Port {
        self.port_with(node, (self.profile)())
    }

    pub fn port_with(&self, node: &str, profile: Profile) -> Port {
        self.testbed.port_with(node, profile).unwrap()
    }

    /// Nodes "a" and "b", each with one RC queue pair, connected.
    pub fn pair(&self) -> (End, End) {
        self.pair_with(|pd| pd.queue_pair(QpKind::Reliable))
    }

    pub fn pair_with(
        &self,
        describe: impl Fn(&ProtectionDomain) -> QueuePairBuilder,
    ) -> (End, End) {
        let (a, b) = (End::new(self.port("a"), &describe), End::new(self.port("b"), &describe));
        connect(&a.qp, &b.qp);
        (a, b)
    }
}

/// A queue pair with all that it needs.
pub struct End {
    pub qp: QueuePair,
    pub cq: CompletionQueue,
    pub pd: ProtectionDomain,
    pub port: Port,
}

impl End {
    pub fn new(port: Port, describe: impl Fn(&ProtectionDomain) -> QueuePairBuilder) -> Self {
        let pd = port.device().create_pd().unwrap();
        let cq = port.device().create_cq(1024).unwrap();
        Self { qp: describe(&pd).build(&port, &cq).unwrap(), cq, pd, port }
    }

    /// A buffer that holds `bytes`.
    pub fn buffer(&self, bytes: &[u8]) -> Buffer {
        let mut buffer = self.pd.buffer(bytes.len().max(1)).unwrap();
        buffer.set_contents(bytes).unwrap();
        buffer
    }

    /// The next completion, whatever its status.
    pub fn next(&mut self) -> Completion {
        self.cq.wait(PATIENCE).unwrap()
    }

    /// The next completion, which must be a success.
    pub fn done(&mut self) -> Completion {
        self.next().into_result().unwrap()
    }

    /// Posts a request, and waits for it to end.
    pub fn run(&mut self, request: SendRequest<'_>) -> Completion {
        self.qp.post_send(request).unwrap();
        self.next()
    }
}

/// Connects two queue pairs by hand.
pub fn connect(a: &QueuePair, b: &QueuePair) {
    connect_with(a, b, |_, _| {});
}

pub fn connect_with(a: &QueuePair, b: &QueuePair, adjust: impl Fn(&mut Peer, &mut Sending)) {
    for (ours, theirs) in [(a, b), (b, a)] {
        let there = theirs.control().port().attributes().unwrap();
        let psn = Psn::new(0xff_fff0);
        let mut peer = Peer::new(Address::new(there.lid), theirs.number(), psn, there.active_mtu);
        let mut sending = Sending::new(psn);
        // A loaded machine may keep a peer off the CPU for longer than the usual retries last.
        sending.ack_timeout = 19;
        adjust(&mut peer, &mut sending);
        ours.control().connect(&peer, &sending).unwrap();
    }
}

/// Bytes in which no two blocks are alike.
pub fn noise(len: usize, seed: u64) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}
