//! A target's configuration, as its options give it.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use ferrib::DeviceName;
use ferrib::srp::InitiatorId;
use ferrib::srp::internal::Acl;

use super::config::{Config, DEFAULT_BLOCK_SIZE, DEFAULT_MAX_CHANNELS, Lun, Places, block_size};
use crate::common::{Result, device, misuse};

/// Those that a configuration file replaces, but for `--device`, which may come from the environment.
pub const IDS: [&str; 6] = ["lun", "serial", "block_size", "read_only", "ip_port", "max_channels"];

#[derive(Debug, clap::Args)]
pub struct Options {
    /// A PCI function (0000:03:00.0) or a software adapter (sim:FABRIC/NODE); repeat it for more paths
    #[arg(long, env = "FERRIB_DEVICE", value_name = "DEVICE", required_unless_present = "config")]
    #[arg(value_parser = device::name)]
    device: Vec<DeviceName>,

    /// A raw image or a block device; repeat it for more disks, which are numbered from 0
    #[arg(long, value_name = "FILE", required_unless_present = "config", num_args = 1..)]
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
    #[arg(long, default_value_t = DEFAULT_BLOCK_SIZE, value_name = "BYTES", value_parser = block_size)]
    block_size: u32,

    /// Refuse writes
    #[arg(long)]
    read_only: bool,

    /// The port number for logins by RDMA CM [default: 5555 on Ethernet, none on InfiniBand]
    #[arg(long, value_name = "PORT", value_parser = clap::value_parser!(u16).range(1..))]
    ip_port: Option<u16>,

    /// How many channels all initiators may have; one port gets up to an eighth of them
    #[arg(long, default_value_t = DEFAULT_MAX_CHANNELS, value_name = "N")]
    #[arg(value_parser = clap::value_parser!(u16).range(1..))]
    max_channels: u16,
}

impl Options {
    pub fn config(&self) -> Result<Config> {
        if u8::try_from(self.lun.len() - 1).is_err() {
            return Err(
                format!("an SRP target serves 1 to 256 LUNs, not {}", self.lun.len()).into()
            );
        }
        let luns =
            (0..=u8::MAX).zip(&self.lun).zip(self.serials()?).map(|((number, path), serial)| Lun {
                number,
                path: path.clone(),
                acl: Acl { anyone: self.allow_any, allowed: self.allow.clone() },
                block_size: self.block_size,
                serial: serial.map(Into::into),
                read_only: self.read_only,
                places: Places::default(),
            });
        Ok(Config {
            devices: self.device.clone(),
            ip_port: self.ip_port,
            max_channels: self.max_channels,
            luns: luns.collect(),
            places: Places::default(),
        })
    }

    /// Whether the command line, and not only the environment, names a device.
    pub fn names_a_device(&self) -> bool {
        let inherited = std::env::var("FERRIB_DEVICE").ok().and_then(|it| device::name(&it).ok());
        self.device != inherited.as_slice()
    }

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
}

fn is_same_file(a: &Path, b: &Path) -> bool {
    let inode = |path: &Path| path.metadata().ok().map(|found| (found.dev(), found.ino()));
    a == b || inode(a).is_some_and(|found| Some(found) == inode(b))
}
