//! The options that choose a device.

use std::time::Duration;

use ferrib::DeviceName;
use ferrib::verbs::{ErrorKind, Port};
use ferrib_sim::fabric::check_name;

use super::{Context, Result, units};

/// A software port is active sooner than this, and nobody needs to hear of so short a wait.
const QUIET_WAIT: Duration = Duration::from_millis(500);

/// Reads a `--device`.
pub fn name(text: &str) -> Result<DeviceName> {
    let name: DeviceName = text.parse()?;
    if let Some((fabric, node)) = name.software() {
        [fabric].into_iter().chain(node).try_for_each(check_name)?;
    }
    Ok(name)
}

/// Reads the name of a software fabric, or of one of its nodes.
pub fn software_name(text: &str) -> Result<String, String> {
    check_name(text).map(|()| text.to_owned())
}

#[derive(Debug, clap::Args)]
pub struct DeviceArgs {
    /// A PCI function (0000:03:00.0) or a software adapter (sim:FABRIC/NODE); options follow commas
    #[arg(long, env = "FERRIB_DEVICE", value_name = "DEVICE", value_parser = name)]
    pub device: DeviceName,

    /// How long to wait for the link
    #[arg(long, default_value = "60", value_name = "SECONDS", value_parser = units::seconds)]
    pub wait: Duration,
}

impl DeviceArgs {
    pub fn open_active(&self, context: &Context) -> Result<Port> {
        context.open_active(&self.device, self.wait)
    }
}

impl Context {
    /// Opens a port and waits until it carries data, saying what for.
    pub fn open_active(&self, name: &DeviceName, wait: Duration) -> Result<Port> {
        let port = self.open(name)?;
        self.wait_active(&port, wait).map(|()| port)
    }

    /// The second half of [`open_active`](Self::open_active).
    pub fn wait_active(&self, port: &Port, wait: Duration) -> Result {
        if wait > QUIET_WAIT {
            match port.wait_active(QUIET_WAIT) {
                Err(error) if error.kind() == ErrorKind::TimedOut => {}
                outcome => return Ok(outcome.map(drop)?),
            }
            if let Some(obstacle) = port.obstacle(&port.attributes()?) {
                self.note(format_args!("waiting up to {wait:?} for {port}: {obstacle}"));
            }
        }
        Ok(port.wait_active(wait).map(drop)?)
    }
}
