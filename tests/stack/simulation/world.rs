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

use super::directory::Directory;
use super::messages::Messages;
use super::network::Network;
use super::node::Node;
use super::storage::Storage;
use super::{CLIENT, SERVER, Workload};

const MANAGER: usize = 2;
const STORM_ROUNDS: u32 = 120;
/// Longer than any protocol's timeouts and back-off together.
const RECOVERY: Duration = Duration::from_secs(240);

pub struct World {
    workloads: Vec<(&'static str, Box<dyn Workload>)>,
    manager: Option<SubnetManager>,
    nodes: [Node; 3],
    /// The objects of each node before its programs started.
    baselines: [BTreeMap<String, i64>; 3],
    fabric: Fabric,
    random: Rng,
    start: Instant,
}

impl World {
    pub fn new(seed: u64, record: bool) -> Self {
        let runtime = Runtime::virtual_time(seed);
        let (start, fabric) = (runtime.now(), Fabric::builder().runtime(runtime).seed(seed));
        Self {
            start,
            workloads: vec![
                ("ATS", Box::new(Directory::default())),
                ("SRP", Box::new(Storage::new(seed))),
                ("IPoIB", Box::new(Network::new(seed))),
                ("CM", Box::new(Messages::default())),
            ],
            manager: None,
            nodes: ["server", "client", "manager"].map(Node::new),
            baselines: Default::default(),
            fabric: fabric.ports(3).record(record).build().unwrap(),
            random: Rng::with_seed(seed),
        }
    }

    /// Returns the packets, if they were recorded.
    pub fn run(mut self) -> Vec<Vec<u8>> {
        self.calm();
        for _ in 0..STORM_ROUNDS {
            if self.random.u8(..6) == 0 {
                self.strike();
            }
            // From one packet's time to seconds, evenly on a logarithmic scale.
            let pause = Duration::from_micros(1 << self.random.u8(..22));
            self.round(pause, true);
        }
        self.calm();
        self.count_what_is_left();
        self.fabric.take_packets().into_iter().map(|packet| packet.bytes().to_vec()).collect()
    }

    fn strike(&mut self) {
        let node = self.random.usize(..self.nodes.len());
        match self.random.u8(..10) {
            0..3 => {
                let mut chance = || [0.0, 0.01, 0.05, 0.2][self.random.usize(..4)];
                let faults = Faults::default().loss(chance()).duplicate(chance());
                let faults = faults.reorder(chance()).corrupt(chance());
                self.note(format_args!("{faults:?}"));
                self.fabric.set_faults(faults).unwrap();
            }
            3 => self.pull_cable(node),
            4 => self.kill(node),
            5 => self.restart_manager(),
            _ => self.mend(),
        }
    }

    fn pull_cable(&self, node: usize) {
        if self.nodes[node].port().is_some() {
            self.note(format_args!("the cable of the {} is pulled", self.nodes[node].name));
            self.fabric.set_cable(self.nodes[node].name, false).unwrap();
        }
    }

    /// Ends a node's programs: with the adapter gone, with the cable out, or in good order.
    fn kill(&mut self, node: usize) {
        let how = self.random.u8(..3);
        self.note(format_args!("{} dies in manner {how}", self.nodes[node].name));
        match how {
            0 => self.nodes[node].vanish(),
            1 => self.pull_cable(node),
            _ => {}
        }
        self.stop_programs(node);
        self.nodes[node].halt();
    }

    fn stop_programs(&mut self, node: usize) {
        match node {
            MANAGER => self.manager = None,
            side => self.workloads.iter_mut().for_each(|(_, workload)| workload.stop(side)),
        }
    }

    /// The new one knows nothing of the old one's records.
    fn restart_manager(&mut self) {
        self.note(format_args!("the subnet manager starts"));
        self.manager = None;
        self.manager = self.nodes[MANAGER].port().map(|port| SubnetManager::start(port).unwrap());
    }

    /// Boots every node that is dead, and plugs in every cable.
    fn mend(&mut self) {
        self.note(format_args!("everything is mended"));
        for node in [SERVER, CLIENT, MANAGER] {
            if self.nodes[node].port().is_none() {
                self.note(format_args!("{} boots", self.nodes[node].name));
                let port = self.nodes[node].boot(&self.fabric, self.random.bool());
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

    fn round(&mut self, pause: Duration, busy: bool) {
        for side in [SERVER, CLIENT] {
            let port = self.nodes[side].port();
            let active = port.filter(|port| port.attributes().unwrap().state == PortState::ACTIVE);
            for (name, workload) in &mut self.workloads {
                if let Some(Err(error)) = active.map(|port| workload.start(side, port)) {
                    tracing::info!("{name} does not start on side {side}: {error}");
                }
            }
        }
        for (_, workload) in &mut self.workloads {
            workload.step(busy.then_some(&mut self.random));
        }
        self.fabric.runtime().sleep(pause);
    }

    /// With no more faults, every protocol must succeed again, and then come to rest.
    fn calm(&mut self) {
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
    fn count_what_is_left(&mut self) {
        [CLIENT, SERVER].into_iter().for_each(|side| self.stop_programs(side));
        self.fabric.runtime().sleep(Duration::from_secs(40));
        for side in [CLIENT, SERVER] {
            let node = &mut self.nodes[side];
            assert_eq!(node.objects(), self.baselines[side], "objects leak on the {}", node.name);
        }
        self.stop_programs(MANAGER);
        for node in &mut self.nodes {
            node.halt();
            self.fabric.link(node.name).expect("a leak keeps the adapter open");
        }
    }

    fn note(&self, what: std::fmt::Arguments<'_>) {
        tracing::info!("at {:.3?}: {what}", self.fabric.runtime().now() - self.start);
    }
}
