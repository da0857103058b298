//! `ferrib srp target`.

use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use ferrib::DeviceName;
use ferrib::srp::internal;
use ferrib::srp::{FileBackend, InitiatorId, Target};
use ferrib::verbs::runtime::Runtime;

use super::session::open_ports;
use crate::common::{Context, Result, device, misuse, resources, units};

/// A target that has just been killed keeps its locks until its last write has returned.
const LOCK_TIMEOUT: Duration = Duration::from_secs(2);
const LOCK_POLL: Duration = Duration::from_millis(20);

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

    /// A LUN's serial number, from which its identifier comes; LUN is its number or its file
    #[arg(long, value_name = "[LUN=]TEXT")]
    serial: Vec<String>,

    /// An initiator that may log in, as `srp id` prints it or by its port's GUID or GID; repeat it for more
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

    /// How many channels all initiators may have; one port gets up to an eighth of them
    #[arg(long, default_value = "256", value_name = "N")]
    #[arg(value_parser = clap::value_parser!(u16).range(1..))]
    max_channels: u16,

    /// How long to wait for a link
    #[arg(long, default_value = "60", value_name = "SECONDS", value_parser = units::seconds)]
    wait: Duration,
}

fn block_size(text: &str) -> Result<u32, String> {
    let size = u32::try_from(units::size(text)?).ok();
    let size = size.filter(|size| size.is_power_of_two() && (512..=65_536).contains(size));
    size.ok_or_else(|| "give a power of two from 512 to 65536".to_owned())
}

impl Args {
    /// The serial number of each LUN, where one is given.
    fn serials(&self) -> Result<Vec<Option<&str>>> {
        let mut serials = vec![None; self.lun.len()];
        for option in &self.serial {
            let (lun, serial) = match option.rsplit_once('=') {
                Some((name, serial)) => (self.find_lun(name.trim()), serial),
                None => ((self.lun.len() == 1).then_some(0), option.as_str()),
            };
            let lun = lun.ok_or_else(|| {
                misuse(format!(
                    "--serial {option:?} names no single LUN; give LUN=TEXT, where LUN is a number \
                     from 0 to {} or a file of --lun",
                    self.lun.len() - 1
                ))
            })?;
            if serials[lun].replace(serial).is_some() {
                return Err(misuse(format!("LUN {lun} is given two serial numbers")));
            }
        }
        Ok(serials)
    }

    /// `None` also for a name that is one LUN's number and another's file.
    fn find_lun(&self, name: &str) -> Option<usize> {
        let by_number = name.parse().ok().filter(|number| *number < self.lun.len());
        let by_file = self.lun.iter().position(|path| is_same_file(path, Path::new(name)));
        by_number.or(by_file).filter(|lun| by_file.is_none_or(|other| other == *lun))
    }

    fn open_lun(&self, lun: usize, serial: Option<&str>) -> Result<FileBackend> {
        let path = &self.lun[lun];
        if let Some(twin) = self.lun[..lun].iter().position(|other| is_same_file(other, path)) {
            return Err(format!("LUNs {twin} and {lun} are both {path:?}; serve it once").into());
        }
        let mut backend = open(path, self.read_only)?;
        if let Some(serial) = serial {
            backend = backend.with_serial(serial).map_err(|error| misuse(error.to_string()))?;
        }
        if !internal::has_lasting_identity(&backend) {
            return Err(format!(
                "{path:?} has no WWID or UUID, so initiators could not tell it from other disks \
                 after a restart. Give it a name of its own with --serial {lun}=TEXT, and serve it \
                 by a path that stays the same over reboots, as those in /dev/disk and /dev/zvol do"
            )
            .into());
        }
        Ok(backend.mapped())
    }
}

fn is_same_file(a: &Path, b: &Path) -> bool {
    let inode = |path: &Path| path.metadata().ok().map(|found| (found.dev(), found.ino()));
    a == b || inode(a).is_some_and(|found| Some(found) == inode(b))
}

fn open(path: &Path, read_only: bool) -> Result<FileBackend> {
    let open = if read_only { FileBackend::open_read_only } else { FileBackend::open };
    let deadline = Instant::now() + LOCK_TIMEOUT;
    loop {
        let result = open(path);
        let cause = result.as_ref().err().and_then(|error| error.io_error());
        if cause.is_none_or(|it| it.kind() != ErrorKind::ResourceBusy) || Instant::now() > deadline
        {
            return Ok(result?);
        }
        Runtime::system().sleep(LOCK_POLL);
    }
}

pub fn run(args: Args, context: &Context) -> Result {
    // Each LUN and each channel takes a descriptor, and each storage thread two.
    resources::raise_file_limit();

    let mut builder =
        Target::builder().block_size(args.block_size).max_channels(args.max_channels.into());
    for (lun, serial) in args.serials()?.into_iter().enumerate() {
        builder = builder.lun(args.open_lun(lun, serial)?);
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
    stop.wait_while_well(|| -> Result {
        checks().reduce(Result::or).unwrap_or(Ok(()))?;
        Ok(target.check()?)
    })?;
    Ok(target.stop()?)
}
