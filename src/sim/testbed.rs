//! A fabric that is ready for tests.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use ferrib_mad::SubnetManager;
use ferrib_sim::internal::FabricExt;
use ferrib_sim::{Fabric, LinkLayer, Profile};
use ferrib_verbs::{Error, Port, Result, internal};

use crate::name::{DeviceName, DeviceNameExt};

/// The node that the subnet manager runs on.
const MANAGER: &str = "subnet-manager";
/// Far longer than a sweep takes, so that only a fault can exhaust it.
pub(super) const ACTIVATION: Duration = Duration::from_secs(60);

/// A software fabric with, on InfiniBand, its subnet manager.
///
/// # Panics
///
/// When it is dropped, if one of its adapters has been used as a card must not be. That fails the
/// test, and the message has the model's verdicts. An adapter that outlives its testbed fails at a
/// verdict instead.
pub struct Testbed {
    manager: Option<SubnetManager>,
    fabric: Fabric,
}

impl Testbed {
    /// A private InfiniBand fabric, which no other testbed or process can meet.
    pub fn new() -> Result<Self> {
        Self::on(Fabric::builder().build().map_err(Error::system)?)
    }

    /// Manages a fabric that was [built](Fabric::builder) with faults, a capture, a name or
    /// virtual time.
    pub fn on(fabric: Fabric) -> Result<Self> {
        let mut testbed = Self { manager: None, fabric };
        if testbed.fabric.layer() == LinkLayer::InfiniBand {
            testbed.fabric.reserve_for_manager(MANAGER);
            let port = testbed.open(MANAGER, Profile::default())?;
            testbed.manager = Some(SubnetManager::start(&port).map_err(Error::system)?);
        }
        Ok(testbed)
    }

    /// The fabric, for pulling cables and changing faults.
    pub fn fabric(&self) -> &Fabric {
        &self.fabric
    }

    /// The subnet manager, for setting partitions. Ethernet has none.
    pub fn manager(&self) -> Option<&SubnetManager> {
        self.manager.as_ref()
    }

    /// Plugs in an adapter named `node`, boots it, and waits until its port is active.
    ///
    /// The options of a [device's name](DeviceName) may follow, as in `"a,ip=192.0.2.1/24"`.
    pub fn port(&self, node: &str) -> Result<Port> {
        self.port_with(node, Profile::default())
    }

    /// The same for an adapter that behaves as `profile` says.
    pub fn port_with(&self, node: &str, profile: Profile) -> Result<Port> {
        let port = self.open(node, profile)?;
        port.wait_active(ACTIVATION)?;
        Ok(port)
    }

    fn open(&self, node: &str, profile: Profile) -> Result<Port> {
        let name: DeviceName = format!("sim:{}/{node}", self.fabric.name()).parse()?;
        let node = name.software().and_then(|(_, node)| node).unwrap_or(node);
        let adapter = self.fabric.adapter(node, profile).map_err(Error::system)?;
        name.port_of(&internal::open(Arc::new(adapter), self.fabric.runtime().clone())?)
    }

    /// Stops the subnet manager, and fails if the model has objected to the use of any adapter.
    fn close(&mut self) -> Result<(), String> {
        self.manager = None;
        let verdicts = self.fabric.collect_verdicts();
        let lines = verdicts.iter().map(|(node, verdict)| format!("\n{node}: {verdict}"));
        match verdicts.is_empty() {
            true => Ok(()),
            false => Err(format!("the model objects:{}", String::from_iter(lines))),
        }
    }
}

/// Drops a testbed, with an error in place of the panic.
pub fn close_testbed(mut testbed: Testbed) -> Result<(), String> {
    testbed.close()
}

impl Drop for Testbed {
    fn drop(&mut self) {
        if let Err(verdicts) = self.close() {
            assert!(std::thread::panicking(), "{verdicts}");
        }
    }
}

impl fmt::Debug for Testbed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Testbed").field(&self.fabric.name()).finish()
    }
}
