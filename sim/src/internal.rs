//! What ferrib's root crate, program, tests and lab use of the model and the fabric.
//!
//! Programs need none of it, and any of it may change in any release.

pub use crate::adapter::Adapter;
pub use crate::fabric::{
    Destination, Link, MAX_PORTS, Tap, capture_until, check_name, obstacle, set_cable,
};
pub use crate::model::Model;
pub use crate::monitor::{CommandRecord, Fault, Monitor, When, WqeRecord};
pub use crate::profile::ProfileExt;
pub use crate::verdict::{Refusal, Status, Verdict};
pub use crate::vfio_user::Server;
use crate::{Fabric, FabricError, Profile};

/// Plugs nodes into a [`Fabric`] of this process.
pub trait FabricExt {
    /// The name that other processes join it by, or "private".
    fn name(&self) -> &str;

    /// Plugs in a bare cable for a node. Fails if the name is in use or the switch is full.
    fn link(&self, node: &str) -> Result<Link, FabricError>;

    /// Plugs in a software adapter, whose verdicts [`Self::collect_verdicts`] will return.
    fn adapter(&self, node: &str, profile: Profile) -> Result<Adapter, FabricError>;

    /// The same for an InfiniBand adapter with two ports on one function, each a node of the fabric.
    fn adapter_with_two_ports(
        &self,
        nodes: [&str; 2],
        profile: Profile,
    ) -> Result<Adapter, FabricError>;

    /// Gives the node of the fabric's own subnet manager a port that takes no other node's room.
    fn reserve_for_manager(&self, node: &str);

    /// The verdicts on the adapters that were plugged in since the last call, each with its node.
    ///
    /// Those of them that still run will stop at their next verdict, which nobody else would see.
    fn collect_verdicts(&self) -> Vec<(String, Verdict)>;
}

impl FabricExt for Fabric {
    fn name(&self) -> &str {
        Self::name(self)
    }

    fn link(&self, node: &str) -> Result<Link, FabricError> {
        Self::link(self, node)
    }

    fn adapter(&self, node: &str, profile: Profile) -> Result<Adapter, FabricError> {
        plug(self, node, Model::new(profile, self.link(node)?))
    }

    fn adapter_with_two_ports(
        &self,
        [first, second]: [&str; 2],
        profile: Profile,
    ) -> Result<Adapter, FabricError> {
        plug(
            self,
            first,
            Model::new(profile, self.link(first)?).with_second_port(self.link(second)?),
        )
    }

    fn reserve_for_manager(&self, node: &str) {
        Self::reserve_for_manager(self, node);
    }

    fn collect_verdicts(&self) -> Vec<(String, Verdict)> {
        let mut collected = Vec::new();
        for (node, log) in self.verdict_logs().drain(..) {
            log.make_fatal();
            collected.extend(log.monitor().verdicts().into_iter().map(|it| (node.clone(), it)));
        }
        collected
    }
}

fn plug(fabric: &Fabric, node: &str, model: Model) -> Result<Adapter, FabricError> {
    let mut logs = fabric.verdict_logs();
    logs.retain(|(_, log)| !log.monitor().has_ended_blameless());
    logs.push((node.to_owned(), model.verdicts().clone()));
    drop(logs);
    Adapter::start(format!("sim:{}/{node}", fabric.name()), model)
}
