//! The options that choose a device.

use std::time::Duration;

use ferrib::DeviceName;
use ferrib::internal::DeviceNameExt;
use ferrib::verbs::internal;
use ferrib::verbs::{ErrorKind, Port};
use ferrib_sim::internal::check_name;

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

/// Reads the name of a software fabric: `NAME`, or `sim:NAME` as its ready line has it.
pub fn fabric_name(text: &str) -> Result<String> {
    match software(text)? {
        (fabric, None) => Ok(fabric),
        (fabric, Some(_)) => Err(format!("that is a node; its fabric is sim:{fabric}").into()),
    }
}

/// Reads `NODE`, or a device's name, and gives the fabric if that is named and the node.
pub fn node_name(text: &str) -> Result<(Option<String>, String)> {
    match software(text)? {
        (fabric, Some(node)) => Ok((Some(fabric), node)),
        (fabric, None) if text.contains(':') => {
            Err(format!("that is a fabric; its nodes are sim:{fabric}/NODE").into())
        }
        (node, None) => Ok((None, node)),
    }
}

/// A bare name, or the fabric and node of a device.
fn software(text: &str) -> Result<(String, Option<String>)> {
    let text = text.trim();
    if !text.contains(':') {
        check_name(text)?;
        return Ok((text.to_owned(), None));
    }
    let device = name(text)?;
    let (fabric, node) = device.software().ok_or("that is a card, which no software fabric has")?;
    Ok((fabric.to_owned(), node.map(str::to_owned)))
}

/// What keeps `port` from carrying data, and the cure. A software fabric knows more than its ports.
pub fn obstacle(port: &Port) -> Result<Option<String>> {
    let Some(own_view) = internal::obstacle(&port.attributes()?) else { return Ok(None) };
    let device = name(port.device().name()).ok();
    let fabrics_view = device.as_ref().and_then(DeviceName::software).and_then(|(fabric, node)| {
        ferrib_sim::internal::obstacle(fabric, node?, port.link_layer())
    });
    Ok(Some(fabrics_view.unwrap_or(own_view)))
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
        let is_active_within = |time| match port.wait_active(time) {
            Err(error) if error.kind() == ErrorKind::TimedOut => Ok(false),
            outcome => outcome.map(|_| true),
        };
        if is_active_within(wait.min(QUIET_WAIT))? {
            return Ok(());
        }
        if wait > QUIET_WAIT {
            let addresses = || internal::address_obstacle(port).ok()?;
            if let Some(why) = obstacle(port)?.or_else(addresses) {
                self.note(format_args!("waiting up to {wait:?} for {port}: {why}"));
            }
            if is_active_within(wait - QUIET_WAIT)? {
                return Ok(());
            }
        }
        match obstacle(port)? {
            Some(why) => Err(format!("{port} is not active after {wait:?}: {why}").into()),
            None => Ok(port.wait_active(Duration::ZERO).map(drop)?),
        }
    }
}
