//! `ferrib srp target`.

use std::path::PathBuf;
use std::time::Duration;

use ferrib::DeviceName;
use ferrib::srp::{FileBackend, InitiatorId, Target};

use super::session::open_ports;
use crate::frame::{Context, Result, device, units};

#[derive(Debug, clap::Args)]
#[command(group = clap::ArgGroup::new("access").required(true))]
pub struct Args {
    /// A PCI function (0000:03:00.0) or a software adapter (sim:FABRIC/NODE); repeat it for more paths
    #[arg(long, env = "FERRIB_DEVICE", value_name = "DEVICE", required = true)]
    #[arg(value_parser = device::name)]
    device: Vec<DeviceName>,

    /// A raw image or a block device; repeat it for more disks, which are numbered from 0
    #[arg(long, value_name = "FILE", required = true, num_args = 1..)]
    lun: Vec<PathBuf>,

    /// An initiator that may log in, as `srp id` prints it; repeat it for more
    #[arg(long, value_name = "ID", group = "access", num_args = 1..)]
    allow: Vec<InitiatorId>,

    /// Let everybody on the fabric log in
    #[arg(long, group = "access")]
    allow_any: bool,

    /// The size of a block
    #[arg(long, default_value = "512", value_name = "BYTES", value_parser = block_size)]
    block_size: u32,

    /// Refuse writes
    #[arg(long)]
    read_only: bool,

    /// The port number for logins by RDMA CM [default: 5555 on Ethernet, none on InfiniBand]
    #[arg(long, value_name = "PORT", value_parser = clap::value_parser!(u16).range(1..))]
    ip_port: Option<u16>,

    /// How long to wait for a link
    #[arg(long, default_value = "60", value_name = "SECONDS", value_parser = units::seconds)]
    wait: Duration,
}

fn block_size(text: &str) -> Result<u32, String> {
    let size = u32::try_from(units::size(text)?).ok();
    let size = size.filter(|size| size.is_power_of_two() && (512..=65_536).contains(size));
    size.ok_or_else(|| "give a power of two from 512 to 65536".to_owned())
}

pub fn run(args: Args, context: &Context) -> Result {
    let mut builder = Target::builder().block_size(args.block_size);
    for path in &args.lun {
        let backend = if args.read_only {
            FileBackend::open_read_only(path)
        } else {
            FileBackend::open(path)
        };
        builder = builder.lun(backend?.mapped());
    }
    builder = args.allow.iter().fold(builder, |builder, id| builder.allow(*id));
    if args.allow_any {
        builder = builder.allow_any();
    }
    if let Some(number) = args.ip_port {
        builder = builder.ip_port(number);
    }
    let ports = open_ports(&args.device, args.wait, context)?;
    let stop = context.stop()?;
    let target = ports.iter().fold(builder, |builder, port| builder.port(port)).start()?;

    let addresses: Vec<String> = target.addresses().iter().map(ToString::to_string).collect();
    context.print(format_args!("ready {}", addresses.join(" ")))?;
    // One adapter that works is enough.
    let checks = || ports.iter().map(|port| port.device().check());
    stop.wait_while_well(|| checks().reduce(Result::or).unwrap_or(Ok(())))?;
    Ok(target.stop()?)
}
