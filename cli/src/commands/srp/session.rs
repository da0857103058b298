//! The options of every command that logs in.

use std::time::{Duration, Instant};

use ferrib::DeviceName;
use ferrib::srp::scsi::Lun;
use ferrib::srp::{Disk, Initiator, TargetAddress};
use ferrib::verbs::{ErrorKind, Port};

use crate::common::{Context, Result, device, misuse, units};

/// How long the other links get, once one is up.
const OTHER_LINKS_TIMEOUT: Duration = Duration::from_secs(1);
const LINK_POLL: Duration = Duration::from_millis(100);

#[derive(Debug, clap::Args)]
pub struct SessionArgs {
    /// A PCI function (0000:03:00.0) or a software adapter (sim:FABRIC/NODE); repeat it for more paths
    #[arg(long, env = "FERRIB_DEVICE", value_name = "DEVICE", required = true)]
    #[arg(value_parser = device::name)]
    device: Vec<DeviceName>,

    /// A target string, as `srp discover` prints it; repeat it for more paths to the same disks.
    /// Devices and targets are paired in order, and a single one goes with all of the other
    #[arg(long, value_name = "TARGET", required = true)]
    target: Vec<TargetAddress>,

    /// How long to wait for a link
    #[arg(long, default_value = "60", value_name = "SECONDS", value_parser = units::seconds)]
    wait: Duration,

    /// How long a command may go unanswered before it is aborted
    #[arg(long, default_value = "30", value_name = "SECONDS", value_parser = units::timeout)]
    command_timeout: Duration,

    /// How long the target's adapter may acknowledge nothing before its path is given up
    #[arg(long, default_value = "8", value_name = "SECONDS", value_parser = units::timeout)]
    path_timeout: Duration,

    /// How long I/O waits while no path works, before it fails
    #[arg(long, default_value = "60", value_name = "SECONDS", value_parser = units::seconds)]
    reconnect_timeout: Duration,

    /// How many connections share the commands
    #[arg(long, value_name = "N", value_parser = units::count::<64>)]
    channels: Option<usize>,

    /// Send small writes inside their commands (on a single path only; `srp nbd` does so anyway)
    #[arg(long)]
    pub immediate_data: bool,
}

impl SessionArgs {
    pub fn connect(&self, context: &Context, depth: Option<usize>) -> Result<Initiator> {
        let devices = self.device.len();
        let targets = self.target.len();
        if devices != targets && devices != 1 && targets != 1 {
            return Err(misuse(format!(
                "{devices} devices and {targets} targets cannot be paired; give one --device for \
                 each --target, naming a device again where it serves several"
            )));
        }
        let ports = open_ports(&self.device, self.wait, context)?;
        let paths = ports.iter().cycle().zip(self.target.iter().cycle()).take(devices.max(targets));
        let mut builder = paths
            .fold(Initiator::builder(), |builder, (port, target)| builder.path(port, target))
            .command_timeout(self.command_timeout)
            .path_timeout(self.path_timeout)
            .reconnect_timeout(self.reconnect_timeout)
            .immediate_data(self.immediate_data);
        if let Some(depth) = depth {
            builder = builder.depth(depth);
        }
        if let Some(channels) = self.channels {
            builder = builder.channels(channels);
        }
        Ok(builder.connect()?)
    }
}

/// A port for each `--device`. At least one of them is active.
pub fn open_ports(names: &[DeviceName], wait: Duration, context: &Context) -> Result<Vec<Port>> {
    if names.iter().all(|name| *name == names[0]) {
        return Ok(vec![context.open_active(&names[0], wait)?; names.len()]);
    }
    let mut ports: Vec<Port> = Vec::new();
    for (index, name) in names.iter().enumerate() {
        let earlier = names[..index].iter().position(|other| other == name);
        ports.push(earlier.map_or_else(|| context.open(name), |at| Ok(ports[at].clone()))?);
    }
    let start = Instant::now();
    for port in ports.iter().cycle() {
        match port.wait_active(LINK_POLL) {
            Ok(_) => break,
            Err(error) if error.kind() != ErrorKind::TimedOut => return Err(error.into()),
            Err(_) if start.elapsed() < wait => {}
            Err(error) => return Err(why_inactive(port, wait, error).into()),
        }
    }
    for port in &ports {
        if let Err(error) = port.wait_active(OTHER_LINKS_TIMEOUT) {
            let why = why_inactive(port, OTHER_LINKS_TIMEOUT, error);
            context.note(format_args!("going on without a link: {why}"));
        }
    }
    Ok(ports)
}

fn why_inactive(port: &Port, waited: Duration, error: ferrib::verbs::Error) -> String {
    match device::obstacle(port) {
        Ok(Some(why)) => format!("{port} is not active after {waited:?}: {why}"),
        _ => error.to_string(),
    }
}

/// Opens the disk that was named, or else the first.
pub fn open_disk(initiator: &mut Initiator, lun: Option<u64>) -> Result<Disk> {
    let lun = match lun {
        Some(number) => Lun(number),
        None => *initiator
            .luns()?
            .first()
            .ok_or("the target has no LUN for this initiator; map one in its ACL")?,
    };
    Ok(initiator.open(lun)?)
}

/// Like [`open_disk`], for a command that could write to the wrong one.
pub fn open_unambiguous_disk(initiator: &mut Initiator, lun: Option<u64>) -> Result<Disk> {
    if lun.is_none()
        && let luns @ [_, _, ..] = &initiator.luns()?[..]
    {
        let luns = luns.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ");
        return Err(format!("the target has several LUNs ({luns}); choose one with --lun").into());
    }
    open_disk(initiator, lun)
}
