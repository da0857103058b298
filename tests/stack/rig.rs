//! What the tests share: fabrics, nodes and hand-connected queue pairs.

use std::collections::BTreeMap;
use std::os::unix::net::UnixListener;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use ferrib::internal::opener;
use ferrib::sim::{Fabric, FabricBuilder, Profile, Testbed};
use ferrib::verbs::runtime::Runtime;
use ferrib::verbs::*;
use ferrib::wire::Psn;
use ferrib_hca::ipc::Connection;
use ferrib_host::Owner;
use ferrib_sim::internal::FabricExt;
use tempfile::TempDir;

/// Only a fault takes this long, however busy the machine is.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// `FERRIB_CARD` runs the tests on another generation of adapter.
pub fn on_chosen_card(profile: Profile) -> Profile {
    match std::env::var("FERRIB_CARD") {
        Ok(card) => profile.card(card.parse().unwrap()),
        Err(_) => profile,
    }
}

/// Fails unless the error's text has all these parts.
#[track_caller]
pub fn assert_says(error: impl ToString, parts: &[&str]) {
    let text = error.to_string();
    assert!(parts.iter().all(|part| text.contains(part)), "{text:?} lacks one of {parts:?}");
}

/// A private fabric whose adapters must earn no verdict from the model.
pub struct Rig {
    /// By node, if its ports are those of clients.
    holders: Option<Mutex<BTreeMap<String, Arc<Holder>>>>,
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
        Self { holders: None, testbed, profile: Profile::default }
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

    /// Real threads, and each port is that of a client. A node's owner stays for its next one.
    pub fn held() -> Self {
        Self::threaded().with_owners()
    }

    pub fn with_owners(self) -> Self {
        Self { holders: Some(Mutex::default()), ..self }
    }

    /// Runs `test` in virtual and in real time, on adapters that work at once and that work late,
    /// and in clients of their owners.
    pub fn every_way(test: impl Fn(&Self)) {
        for rig in [Self::new, Self::threaded] {
            test(&rig().synchronous());
            test(&rig().late());
        }
        test(&Self::held());
    }

    pub fn runtime(&self) -> &Runtime {
        self.testbed.fabric().runtime()
    }

    /// An active port.
    pub fn port(&self, node: &str) -> Port {
        self.port_with(node, (self.profile)())
    }

    pub fn port_with(&self, node: &str, profile: Profile) -> Port {
        let profile = on_chosen_card(profile);
        let Some(holders) = &self.holders else {
            return self.testbed.port_with(node, profile).unwrap();
        };
        let name = format!("sim:{}/{node}", self.testbed.fabric().name());
        let start =
            || Arc::new(Holder::start(&self.testbed.port_with(bare(node), profile).unwrap()));
        let holder = holders.lock().unwrap().entry(bare(node).into()).or_insert_with(start).clone();
        let port = internal::join(&holder.connect(), name, 1).unwrap();
        port.wait_active(PATIENCE).unwrap();
        port
    }

    pub fn holder(&self, node: &str) -> Arc<Holder> {
        self.holders.as_ref().unwrap().lock().unwrap()[node].clone()
    }

    /// Stops the owner of a node.
    pub fn stop_holder(&self, node: &str) {
        self.holders.as_ref().unwrap().lock().unwrap().remove(node);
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

fn bare(node: &str) -> &str {
    node.split(',').next().unwrap()
}

/// What `ferrib up` is, on threads of this process.
pub struct Holder {
    _owner: Owner,
    pub port: Port,
    directory: TempDir,
}

impl Holder {
    fn start(port: &Port) -> Self {
        // Not TMPDIR, which may be too long for the path of a socket.
        let directory = tempfile::tempdir_in("/tmp").unwrap();
        let listener = UnixListener::bind(directory.path().join("socket")).unwrap();
        let ports = std::slice::from_ref(port);
        let _owner = Owner::start(ports, listener, opener(ports)).unwrap();
        Self { _owner, port: port.clone(), directory }
    }

    pub fn connect(&self) -> Arc<Connection> {
        let path = self.directory.path().join("socket");
        Connection::open(&path, self.port.device().name(), PATIENCE).unwrap().unwrap()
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
