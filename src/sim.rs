//! The software ConnectX and its fabric, for programs and tests that have no adapter.
//!
//! A [`Testbed`] is a fabric that is ready for use:
//!
//! ```
//! let testbed = ferrib::sim::Testbed::new()?;
//! let (a, b) = (testbed.port("a")?, testbed.port("b")?);
//! assert_ne!(a.attributes()?.lid, b.attributes()?.lid);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use ferrib_mad::SubnetManager;
pub use ferrib_sim::Profile;
pub use ferrib_sim::fabric::{Fabric, FabricBuilder, FabricError, Faults};
use ferrib_verbs::{Device, Error, Port, Result};
use ferrib_wire::packet::LinkLayer;

/// The node that the subnet manager runs on.
const MANAGER: &str = "subnet-manager";
/// Far longer than a sweep takes, so that only a fault can exhaust it.
const ACTIVATION: Duration = Duration::from_secs(60);

/// A software fabric with, on InfiniBand, its subnet manager.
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
            let port = testbed.device(MANAGER, Profile::default())?.port(1)?;
            testbed.manager = Some(SubnetManager::start(&port).map_err(Error::system)?);
        }
        Ok(testbed)
    }

    /// The fabric, for pulling cables and changing faults.
    pub fn fabric(&self) -> &Fabric {
        &self.fabric
    }

    /// Plugs in an adapter named `node`, boots it, and waits until its port is active.
    pub fn port(&self, node: &str) -> Result<Port> {
        self.port_with(node, Profile::default())
    }

    /// The same for an adapter that behaves as `profile` says.
    pub fn port_with(&self, node: &str, profile: Profile) -> Result<Port> {
        let port = self.device(node, profile)?.port(1)?;
        port.wait_active(ACTIVATION)?;
        Ok(port)
    }

    fn device(&self, node: &str, profile: Profile) -> Result<Device> {
        let adapter = self.fabric.adapter(node, profile).map_err(Error::system)?;
        Device::open(Arc::new(adapter), self.fabric.runtime().clone())
    }
}

impl fmt::Debug for Testbed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Testbed").field(&self.fabric.name()).finish()
    }
}
