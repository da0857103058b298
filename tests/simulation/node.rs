//! A machine that can die and come back.

use std::collections::BTreeMap;
use std::sync::Arc;

use ferrib::sim::{Fabric, Profile};
use ferrib::verbs::Port;
use ferrib_hca::mlx5::layout::command::Opcode;
use ferrib_sim::internal::{FabricExt, Fault, Monitor, ProfileExt, When};

pub struct Node {
    pub name: &'static str,
    running: Option<(Port, Monitor)>,
    /// How many QPs, CQs, keys and domains the firmware holds.
    objects: BTreeMap<String, i64>,
}

impl Node {
    pub fn new(name: &'static str) -> Self {
        Self { name, running: None, objects: BTreeMap::new() }
    }

    pub fn port(&self) -> Option<&Port> {
        self.running.as_ref().map(|(port, _)| port)
    }

    /// Fails if anything has kept the adapter of the last boot open.
    pub fn boot(&mut self, fabric: &Fabric) -> &Port {
        let profile = Profile::default()
            .stale_syndrome(true)
            .congestion_marks(true)
            .refuses_optional_commands(true);
        let monitor = profile.monitor();
        monitor.log_commands();
        let adapter = fabric.adapter(self.name, profile).expect("a leak keeps the adapter open");
        let device =
            ferrib::verbs::internal::open(Arc::new(adapter), fabric.runtime().clone()).unwrap();
        self.objects.clear();
        &self.running.insert((device.port(1).unwrap(), monitor)).0
    }

    /// Takes the adapter off its bus, so that it says no farewell.
    pub fn vanish(&self) {
        self.running.iter().for_each(|(_, monitor)| monitor.inject(Fault::Vanish, When::Now));
    }

    pub fn halt(&mut self) {
        if let Some((port, monitor)) = self.running.take() {
            drop(port);
            assert!(monitor.verdicts().is_empty(), "{}: {:#?}", self.name, monitor.verdicts());
        }
    }

    pub fn objects(&mut self) -> BTreeMap<String, i64> {
        for command in self.running.iter().flat_map(|(_, monitor)| monitor.take_commands()) {
            if command.refusal.is_some() {
                continue;
            }
            let name = Opcode(command.opcode).to_string();
            let (change, kind) = match name.split_once('_') {
                Some(("CREATE" | "ALLOC", kind)) => (1, kind),
                Some(("DESTROY" | "DEALLOC", kind)) => (-1, kind),
                _ => continue,
            };
            *self.objects.entry(kind.to_owned()).or_default() += change;
        }
        self.objects.retain(|kind, count| *count != 0 && kind != "UAR");
        self.objects.clone()
    }
}
