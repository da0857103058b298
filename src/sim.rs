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
use std::sync::{Arc, Mutex};
use std::time::Duration;

use ferrib_mad::SubnetManager;
use ferrib_sim::Monitor;
pub use ferrib_sim::Profile;
pub use ferrib_sim::fabric::{Captured, Fabric, FabricBuilder, FabricError, Faults, LinkLayer};
use ferrib_verbs::{Address, Error, GlobalRoute, Peer, Port, QueuePair, Result, Sending, lock};
use ferrib_wire::Psn;

use crate::DeviceName;

/// The node that the subnet manager runs on.
const MANAGER: &str = "subnet-manager";
/// Far longer than a sweep takes, so that only a fault can exhaust it.
const ACTIVATION: Duration = Duration::from_secs(60);

/// A software fabric with, on InfiniBand, its subnet manager.
///
/// # Panics
///
/// When it is dropped, if one of its adapters has been used as a card must not be. That fails the
/// test, and the message has the model's verdicts.
pub struct Testbed {
    manager: Option<SubnetManager>,
    /// Each adapter's node, and where its verdicts go.
    monitors: Mutex<Vec<(String, Monitor)>>,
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
        let mut testbed = Self { manager: None, monitors: Mutex::default(), fabric };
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
        let mut monitors = lock(&self.monitors);
        monitors.retain(|(_, monitor)| !monitor.has_ended_blameless());
        monitors.push((node.to_owned(), profile.monitor()));
        drop(monitors);
        let adapter = self.fabric.adapter(node, profile).map_err(Error::system)?;
        name.port_of(&crate::verbs::internal::open(
            Arc::new(adapter),
            self.fabric.runtime().clone(),
        )?)
    }
}

impl Drop for Testbed {
    fn drop(&mut self) {
        self.manager = None;
        let mut verdicts = String::new();
        for (node, monitor) in lock(&self.monitors).iter() {
            verdicts
                .extend(monitor.verdicts().iter().map(|verdict| format!("\n{node}: {verdict}")));
        }
        assert!(verdicts.is_empty() || std::thread::panicking(), "the model objects:{verdicts}");
    }
}

impl fmt::Debug for Testbed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Testbed").field(&self.fabric.name()).finish()
    }
}

/// Connects two new RC or UC queue pairs of this process to each other, on either link layer.
///
/// It needs no listener and no second thread, so it suits tests, in virtual time too. The two wait
/// 2 s for an acknowledgement before they repeat a packet, which a busy machine does not reach.
pub fn connect(a: &QueuePair, b: &QueuePair) -> Result<()> {
    const ACK_TIMEOUT: u8 = 19;

    let (a, b) = (a.control(), b.control());
    if (a.kind(), a.port().link_layer()) != (b.kind(), b.port().link_layer()) {
        let problem = "they differ in kind or in link layer";
        return Err(Error::invalid(format_args!("cannot connect {a:?} to {b:?}: {problem}")));
    }
    for (ours, theirs) in [(a, b), (b, a)] {
        let (here, there) = (ours.port().attributes()?, theirs.port().attributes()?);
        let gid = theirs.port().gid(0)?;
        let address = match here.link_layer {
            LinkLayer::Ethernet => ours.port().resolve(gid.to_ip(), ACTIVATION)?,
            _ if here.grh_required || there.grh_required => {
                Address::new(there.lid).with_global(GlobalRoute::new(gid))
            }
            LinkLayer::InfiniBand => Address::new(there.lid),
        };
        let mut sending = Sending::new(Psn::new(0));
        sending.ack_timeout = ACK_TIMEOUT;
        let mtu = here.active_mtu.min(there.active_mtu);
        ours.connect(&Peer::new(address, theirs.number(), sending.psn, mtu), &sending)?;
    }
    Ok(())
}
