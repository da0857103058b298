//! Describing a fabric, and starting it.

use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use ferrib_runtime::Runtime;

use super::capture::Capture;
use super::error::{Cause, FabricError};
use super::faults::Injector;
use super::named_socket::Listener;
use super::switch::{MAX_PORTS, Switch, SwitchTask};
use super::uplink::Uplink;
use super::{Fabric, Faults, LinkLayer, PRIVATE, Running};

/// What a fabric is to be like.
#[derive(Clone, Debug)]
#[must_use]
pub struct FabricBuilder {
    name: Option<String>,
    layer: LinkLayer,
    ports: u8,
    runtime: Runtime,
    faults: Faults,
    seed: Option<u64>,
    capture: Option<PathBuf>,
    stop: Option<Arc<OwnedFd>>,
    record: bool,
    uplink: Option<String>,
}

impl Default for FabricBuilder {
    fn default() -> Self {
        Self {
            name: None,
            layer: LinkLayer::InfiniBand,
            ports: 36,
            runtime: Runtime::system(),
            faults: Faults::default(),
            seed: None,
            capture: None,
            stop: None,
            record: false,
            uplink: None,
        }
    }
}

impl FabricBuilder {
    /// Lets this user's other processes join the fabric by `name`.
    pub fn name(self, name: impl Into<String>) -> Self {
        Self { name: Some(name.into()), ..self }
    }

    /// What the cables carry.
    pub fn layer(self, layer: LinkLayer) -> Self {
        Self { layer, ..self }
    }

    /// How many nodes the switch has room for: 1 to 254, by default 36.
    ///
    /// The subnet manager of a `Testbed` has a port beside these, unless there are 254.
    pub fn ports(self, ports: u8) -> Self {
        Self { ports, ..self }
    }

    /// The clock and threads of the switch and its adapters.
    pub fn runtime(self, runtime: Runtime) -> Self {
        Self { runtime, ..self }
    }

    /// What goes wrong.
    pub fn faults(self, faults: Faults) -> Self {
        Self { faults, ..self }
    }

    /// Decides which packets the faults strike. By default it is drawn from the runtime.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed: Some(seed), ..self }
    }

    /// Writes every packet to a pcap file.
    pub fn capture(self, path: impl Into<PathBuf>) -> Self {
        Self { capture: Some(path.into()), ..self }
    }

    /// Keeps every packet for [`Fabric::take_packets`], up to the latest 256 MiB.
    pub fn record(self, record: bool) -> Self {
        Self { record, ..self }
    }

    /// Joins an Ethernet fabric to a tap, a veth or a real interface.
    pub fn uplink(self, interface: impl Into<String>) -> Self {
        Self { uplink: Some(interface.into()), ..self }
    }

    /// Starts the switch.
    pub fn build(self) -> Result<Fabric, FabricError> {
        let operation = match &self.name {
            Some(name) => format!("start fabric {name:?}"),
            None => "start a private fabric".to_owned(),
        };
        FabricError::during(operation, || self.start())
    }

    fn start(self) -> Result<Fabric, Cause> {
        let Self { layer, ports, runtime, .. } = self;
        if !(1..=MAX_PORTS).contains(&ports) {
            return Err(Cause::Refused(format!(
                "a switch has 1 to {MAX_PORTS} ports, not {ports}"
            )));
        }
        if self.uplink.is_some() && layer != LinkLayer::Ethernet {
            return Err(Cause::Refused("only an Ethernet fabric can have an uplink".to_owned()));
        }
        self.faults.check()?;
        let listener = self.name.as_deref().map(Listener::bind).transpose()?;
        let name = self.name;
        let uplink = self.uplink.as_deref().map(Uplink::open).transpose()?;
        let injector = Injector::new(layer, self.faults, self.seed.unwrap_or(runtime.random()));
        // Last, so that a fabric which cannot start does not empty the file.
        let capture = Capture::new(layer, self.capture, self.stop, self.record, runtime.now())?;

        let mut switch =
            Switch::new(name.as_deref().unwrap_or(PRIVATE), layer, ports, injector, capture)?;
        if let Some(listener) = listener {
            switch.listen(listener)?;
        }
        if let Some(uplink) = uplink {
            switch.add_uplink(uplink)?;
        }
        let switch = Arc::new(Mutex::new(switch));
        let _task = runtime.spawn_hardware("ferrib-switch", SwitchTask::new(&switch))?;
        let verdict_logs = Mutex::default();
        Ok(Fabric(Arc::new(Running { _task, switch, name, layer, runtime, verdict_logs })))
    }
}

/// Makes the capture give up on a pipe that stays full, once `stop` is readable.
pub fn capture_until(builder: FabricBuilder, stop: OwnedFd) -> FabricBuilder {
    FabricBuilder { stop: Some(Arc::new(stop)), ..builder }
}
