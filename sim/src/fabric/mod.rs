//! The software fabric: one switch, and a cable to each adapter.
//!
//! | Module | Job |
//! |---|---|
//! | `region`, `ring`, `flow_control` | Shared memory, a queue of packets in it, and its flow control |
//! | `tables` | The forwarding tables that senders read, and a waker for each port |
//! | `link` | A node's end of its cable |
//! | `switch` | Membership, and every packet that cannot go straight to its port |
//! | `control`, `naming`, `named_socket`, `remote` | Finding a switch and talking to it |
//! | `faults`, `capture`, `capture_pipe` | Damaging packets, and recording them |
//! | `uplink` | The way from an Ethernet switch to a network interface |

mod builder;
mod capture;
mod capture_pipe;
mod control;
mod error;
mod faults;
mod flow_control;
mod link;
mod named_socket;
mod naming;
mod region;
mod remote;
mod ring;
mod switch;
mod tables;
#[cfg(test)]
mod tests;
mod uplink;

use std::sync::{Arc, Mutex, MutexGuard};

use ferrib_runtime::lock;
use ferrib_runtime::{Runtime, TaskHandle};
pub use ferrib_wire::packet::LinkLayer;

pub use builder::{FabricBuilder, capture_until};
pub use capture::Captured;
use control::Socket;
pub use error::FabricError;
pub use faults::Faults;
pub use link::{Destination, Link, LinkCounters, Slot};
pub use naming::check_name;
pub use remote::{Tap, obstacle, set_cable};
pub(crate) use ring::fence_streams;
pub use switch::MAX_PORTS;
use switch::Switch;

use crate::verdict_log::Verdicts;

const PRIVATE: &str = "private";

/// A running switch. When the last clone is dropped it stops, and every link goes down.
///
/// If it has a name, its nodes then join the next fabric of that name.
#[derive(Clone)]
pub struct Fabric(Arc<Running>);

struct Running {
    _task: TaskHandle,
    switch: Arc<Mutex<Switch>>,
    name: Option<String>,
    layer: LinkLayer,
    runtime: Runtime,
    /// Of the adapters in this process, by node.
    verdict_logs: Mutex<Vec<(String, Verdicts)>>,
}

impl Fabric {
    /// Starts describing a fabric: by default InfiniBand, private to this process, and faultless.
    pub fn builder() -> FabricBuilder {
        FabricBuilder::default()
    }

    /// The name that other processes join it by, or "private".
    pub(crate) fn name(&self) -> &str {
        self.0.name.as_deref().unwrap_or(PRIVATE)
    }

    /// What its cables carry.
    pub fn layer(&self) -> LinkLayer {
        self.0.layer
    }

    /// The clock that it lives by.
    pub fn runtime(&self) -> &Runtime {
        &self.0.runtime
    }

    /// Plugs in a cable for a node. Fails if the name is in use or the switch is full.
    pub(crate) fn link(&self, node: &str) -> Result<Link, FabricError> {
        FabricError::during("join the fabric", || {
            let (near, far) = Socket::pair()?;
            self.change(|switch| switch.admit(far))?;
            Link::plug_in(self.runtime(), near, self.0.name.as_deref(), node)
        })
    }

    /// Gives the node of the fabric's own subnet manager a port that takes no other node's room.
    pub(crate) fn reserve_for_manager(&self, node: &str) {
        self.change(|switch| switch.reserve_for_manager(node));
    }

    /// Pulls a node's cable, or plugs it in again.
    pub fn set_cable(&self, node: &str, plugged: bool) -> Result<(), FabricError> {
        FabricError::during(remote::cable_operation(node, plugged), || {
            self.change(|switch| switch.set_cable(node, plugged))
        })
    }

    /// Changes what goes wrong from now on.
    pub fn set_faults(&self, faults: Faults) -> Result<(), FabricError> {
        FabricError::during("change the fabric's faults", || {
            faults.check()?;
            self.change(|switch| switch.injector.set_faults(faults));
            Ok(())
        })
    }

    /// From now on drops each packet that `filter` picks, in place of any earlier filter.
    ///
    /// It runs in the switch, so it must neither block nor use this fabric.
    pub fn drop_packets(&self, filter: impl FnMut(&[u8]) -> bool + Send + 'static) {
        self.change(|switch| switch.injector.set_filter(Box::new(filter)));
    }

    /// The packets since the last call, if the fabric was built to [record](FabricBuilder::record).
    pub fn take_packets(&self) -> Vec<Captured> {
        self.change(|switch| switch.capture.take_recorded())
    }

    /// Writes out the capture file, and fails if any packet could not be written to it.
    pub fn flush_capture(&self) -> Result<(), FabricError> {
        FabricError::during("capture the fabric's packets", || {
            self.change(|switch| switch.capture.finish())
        })
    }

    pub(crate) fn verdict_logs(&self) -> MutexGuard<'_, Vec<(String, Verdicts)>> {
        lock(&self.0.verdict_logs)
    }

    fn change<T>(&self, change: impl FnOnce(&mut Switch) -> T) -> T {
        let mut switch = lock(&self.0.switch);
        let result = change(&mut switch);
        switch.update_bypass();
        result
    }
}

impl std::fmt::Debug for Fabric {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Fabric").field("layer", &self.layer()).finish_non_exhaustive()
    }
}
