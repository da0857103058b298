//! The fabric, its three nodes, and what befalls them.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use fastrand::Rng;
use ferrib::cm::Listener;
use ferrib::mad::SubnetManager;
use ferrib::sim::{Fabric, Faults};
use ferrib::verbs::runtime::Runtime;
use ferrib::wire::ServiceId;
use ferrib::wire::mad::smp::PortState;
use ferrib_sim::internal::FabricExt;

use super::directory::Directory;
use super::fencing::Fencing;
use super::messages::Messages;
use super::network::Network;
use super::nfs::Nfs;
use super::node::Node;
use super::storage::Storage;
use super::streams::Streams;
use super::tasks::Executor;
use super::{CLIENT, SERVER, Workload};

pub const MANAGER: usize = 2;
/// Longer than any protocol's timeouts and back-off together.
const RECOVERY: Duration = Duration::from_secs(240);

/// How often each kind of blow has fallen, and each protocol has succeeded.
pub type Tally = BTreeMap<&'static str, u64>;

pub struct World {
    pub workloads: Vec<(&'static str, Box<dyn Workload>)>,
    /// The server's and the client's.
    executors: [Executor; 2],
    manager: Option<SubnetManager>,
    pub nodes: [Node; 3],
    /// The objects of each node before its programs started.
    baselines: [BTreeMap<String, i64>; 3],
    pub fabric: Fabric,
    pub random: Rng,
    blows: Tally,
    start: Instant,
}

impl World {
    /// With `record`, the fabric keeps every packet.
    pub fn new(runtime: Runtime, seed: u64, record: bool) -> Self {
        let executors = [(); 2].map(|()| Executor::new(&runtime));
        let (start, fabric) = (runtime.now(), Fabric::builder().runtime(runtime).seed(seed));
        Self {
            start,
            workloads: vec![
                ("ATS", Box::new(Directory::default())),
                ("SRP", Box::new(Storage::new(seed))),
                ("IPoIB", Box::new(Network::new(seed))),
                ("CM", Box::new(Messages::default())),
                ("streams", Box::new(Streams::default())),
                ("fencing", Box::new(Fencing::default())),
                ("NFS", Box::new(Nfs::new(seed))),
            ],
            executors,
            manager: None,
            nodes: ["server", "client", "manager"].map(Node::new),
            baselines: Default::default(),
            fabric: fabric.ports(3).record(record).build().unwrap(),
            random: Rng::with_seed(seed),
            blows: Tally::new(),
        }
    }

    pub fn tally(&self) -> Tally {
        let successes = self.workloads.iter().map(|(name, it)| (*name, it.successes()));
        self.blows.clone().into_iter().chain(successes).collect()
    }

    /// Gives loss, repetition, reordering and damage each one of `chances`.
    pub fn spoil_packets(&mut self, chances: &[f64]) {
        let mut chance = || *self.random.choice(chances).unwrap();
        let faults = Faults::default().loss(chance()).duplicate(chance());
        let faults = faults.reorder(chance()).corrupt(chance());
        self.blow("new packet faults", format_args!("{faults:?}"));
        self.fabric.set_faults(faults).unwrap();
    }

    pub fn pull_cable(&mut self, node: usize) {
        if self.nodes[node].port().is_some() {
            self.blow("cable pulled", self.nodes[node].name);
            self.fabric.set_cable(self.nodes[node].name, false).unwrap();
        }
    }

    /// Ends a node's programs: with the adapter gone, with the cable out, or in good order.
    pub fn kill(&mut self, node: usize) {
        if self.nodes[node].port().is_none() {
            return;
        }
        let (how, name) = (self.random.usize(..3), self.nodes[node].name);
        self.blow(["adapter gone", "silent death", "orderly exit"][how], name);
        match how {
            0 => self.nodes[node].vanish(),
            1 => self.fabric.set_cable(name, false).unwrap(),
            _ => {}
        }
        self.stop_programs(node);
        self.nodes[node].halt();
    }

    pub fn stop_programs(&mut self, node: usize) {
        match node {
            MANAGER => self.manager = None,
            side => {
                self.workloads.iter_mut().for_each(|(_, workload)| workload.stop(side));
                self.executors[side] = Executor::new(self.fabric.runtime());
            }
        }
    }

    /// Stops one program, which the next round starts again.
    pub fn restart_program(&mut self, side: usize) {
        let index = self.random.usize(..self.workloads.len());
        self.workloads[index].1.stop(side);
        let (name, node) = (self.workloads[index].0, self.nodes[side].name);
        self.blow("program restarted", format_args!("{name} on the {node}"));
    }

    /// The new one knows nothing of the old one's records.
    pub fn restart_manager(&mut self) {
        if self.manager.take().is_some() {
            self.blow("SM restarted", "");
        }
        self.manager = self.nodes[MANAGER].port().map(|port| SubnetManager::start(port).unwrap());
    }

    /// Boots every node that is dead, and plugs in every cable.
    pub fn mend(&mut self) {
        self.note(format_args!("everything is mended"));
        for node in [SERVER, CLIENT, MANAGER] {
            if self.nodes[node].port().is_none() {
                self.note(format_args!("{} boots", self.nodes[node].name));
                let port = self.nodes[node].boot(&self.fabric);
                // The CM and QP1 stay for as long as the port does, once anything has used them.
                drop(Listener::bind(port, ServiceId(1)).unwrap());
                self.baselines[node] = self.nodes[node].objects();
            }
            self.fabric.set_cable(self.nodes[node].name, true).unwrap();
        }
        if self.manager.is_none() {
            self.restart_manager();
        }
    }

    /// Gives each program a turn, in which it starts more if `busy`, and then lets time pass.
    pub fn round(&mut self, pause: Duration, busy: bool) {
        for side in [SERVER, CLIENT] {
            let port = self.nodes[side].port();
            let active = port.filter(|port| port.attributes().unwrap().state == PortState::ACTIVE);
            let executor = self.executors[side].handle();
            for (name, workload) in &mut self.workloads {
                if let Some(Err(error)) = active.map(|port| workload.start(side, port, executor)) {
                    tracing::info!("{name} does not start on side {side}: {error}");
                }
            }
        }
        for (_, workload) in &mut self.workloads {
            workload.step(busy.then_some(&mut self.random));
        }
        let end = self.fabric.runtime().deadline(pause);
        self.executors.iter().for_each(|executor| executor.run_for(pause / 3));
        self.fabric.runtime().wait(&[], end);
    }

    /// With no more faults, every protocol must succeed again, and then come to rest.
    pub fn calm(&mut self) {
        self.note(format_args!("calm"));
        self.fabric.set_faults(Faults::default()).unwrap();
        self.mend();
        let before: Vec<_> = self.workloads.iter().map(|(_, it)| it.successes()).collect();
        self.until(true, |index, workload| {
            (workload.successes() < before[index] + 3).then(|| "does not work".into())
        });
        self.until(false, |_, workload| workload.unsettled());
    }

    fn until(&mut self, busy: bool, complaint: impl Fn(usize, &dyn Workload) -> Option<String>) {
        let deadline = self.fabric.runtime().deadline(RECOVERY);
        for round in 0.. {
            let mut workloads = self.workloads.iter().enumerate();
            let Some((name, complaint)) =
                workloads.find_map(|(index, (name, it))| Some((name, complaint(index, &**it)?)))
            else {
                return;
            };
            assert!(self.fabric.runtime().now() < deadline, "in the calm, {name} {complaint}");
            self.round(Duration::from_millis(1 << u32::min(round / 3, 10)), busy);
        }
    }

    /// With the programs gone, their adapters hold what they held before, and can be closed.
    pub fn count_what_is_left(&mut self) {
        [CLIENT, SERVER].into_iter().for_each(|side| self.stop_programs(side));
        let runtime = self.fabric.runtime();
        let deadline = runtime.deadline(Duration::from_secs(40));
        for side in [CLIENT, SERVER] {
            let (node, baseline) = (&mut self.nodes[side], &self.baselines[side]);
            while node.objects() != *baseline && runtime.now() < deadline {
                runtime.sleep(Duration::from_millis(100));
            }
            assert_eq!(node.objects(), *baseline, "objects leak on the {}", node.name);
        }
        self.stop_programs(MANAGER);
        for node in &mut self.nodes {
            node.halt();
            self.fabric.link(node.name).expect("a leak keeps the adapter open");
        }
    }

    fn blow(&mut self, kind: &'static str, detail: impl std::fmt::Display) {
        *self.blows.entry(kind).or_default() += 1;
        self.note(format_args!("{kind}: {detail}"));
    }

    fn note(&self, what: std::fmt::Arguments<'_>) {
        // Reading the virtual clock moves it, so that must not depend on whether anyone listens.
        let elapsed = self.fabric.runtime().now() - self.start;
        tracing::info!("at {elapsed:.3?}: {what}");
    }
}
