//! What sysfs says of a PCI function, and what stands in the way of opening it.

use std::fs;
use std::path::{Path, PathBuf};

use ferrib_wire::internal::escape;
use rustix::fs::{Access, access};
use rustix::io::Errno;

use super::{PciAddress, VfioError};
use crate::mlx5::Product;

const DEVICES: &str = "/sys/bus/pci/devices";
const NETWORK_CLASS: u32 = 0x02;
const INFINIBAND_SUBCLASS: u32 = 0x0c06;

/// The device IDs of the families that the driver does not speak to, so that errors can name them.
const OLDER_MODELS: &[(&[u16], &str)] = &[
    (&[0x5a44, 0x5e8c, 0x6274, 0x6278, 0x6282], "InfiniHost"),
    (&[0x6340, 0x634a, 0x6354, 0x6368, 0x6372, 0x6732, 0x673c], "ConnectX"),
    (&[0x1002, 0x6746, 0x6750, 0x675a, 0x6764, 0x676e], "ConnectX-2"),
    (&[0x1003, 0x1004, 0x1007], "ConnectX-3"),
    (&[0x1011, 0x1012], "Connect-IB"),
];

/// A PCI function that exists. Each question is put to sysfs afresh.
#[derive(Clone, Debug)]
pub struct Function {
    address: PciAddress,
    path: PathBuf,
}

impl Function {
    /// The function at an address.
    pub fn find(address: PciAddress) -> Result<Self, VfioError> {
        let path = Path::new(DEVICES).join(address.to_string());
        if path.exists() {
            Ok(Self { address, path })
        } else {
            Err(VfioError::NoSuchDevice(address))
        }
    }

    /// Every Mellanox or NVIDIA adapter, whether ferrib drives it or not.
    pub fn adapters() -> Vec<Self> {
        Self::all_in(Path::new(DEVICES)).into_iter().filter(Self::is_adapter).collect()
    }

    fn all_in(folder: &Path) -> Vec<Self> {
        let function =
            |path: PathBuf| Some(Self { address: path.file_name()?.to_str()?.parse().ok()?, path });
        let mut functions: Vec<_> = entries(folder).filter_map(function).collect();
        functions.sort_by_key(Self::address);
        functions
    }

    fn is_adapter(&self) -> bool {
        let class = self.number("class");
        self.ids().0 == Product::VENDOR_ID
            && (class >> 16 == NETWORK_CLASS || class >> 8 == INFINIBAND_SUBCLASS)
    }

    /// Its address.
    pub fn address(&self) -> PciAddress {
        self.address
    }

    /// Its folder in sysfs.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The hexadecimal number in one of its files in sysfs, or zero.
    pub fn number(&self, file: &str) -> u32 {
        let text = fs::read_to_string(self.path.join(file)).unwrap_or_default();
        u32::from_str_radix(text.trim().trim_start_matches("0x"), 16).unwrap_or(0)
    }

    fn link(&self, name: &str) -> Option<String> {
        Some(fs::read_link(self.path.join(name)).ok()?.file_name()?.to_str()?.into())
    }

    /// Its vendor's ID and its own.
    fn ids(&self) -> (u16, u16) {
        (self.number("vendor") as u16, self.number("device") as u16)
    }

    /// Its product name, or else its IDs.
    pub fn model(&self) -> String {
        let (vendor, device) = self.ids();
        let mut older = OLDER_MODELS.iter().filter(|_| vendor == Product::VENDOR_ID);
        let older = older.find_map(|(ids, name)| ids.contains(&device).then_some(*name));
        let name = Product::find(vendor, device).map(|product| product.name).or(older);
        name.map_or_else(|| format!("device {vendor:04x}:{device:04x}"), Into::into)
    }

    /// The kernel driver that has it.
    pub fn driver(&self) -> Option<String> {
        self.link("driver")
    }

    /// Whether vfio-pci has it, or a variant such as mlx5_vfio_pci.
    pub fn is_bound(&self) -> bool {
        self.driver().is_some_and(|driver| driver.contains("vfio"))
    }

    /// The number of its IOMMU group.
    pub fn group(&self) -> Result<u32, VfioError> {
        let group = self.link("iommu_group").and_then(|name| name.parse().ok());
        group.ok_or(VfioError::NoIommu(self.address))
    }

    /// The functions of its IOMMU group, itself included.
    pub(super) fn group_members(&self) -> Vec<Self> {
        Self::all_in(&self.path.join("iommu_group/devices"))
    }

    /// Fails unless it is of a family that the driver can run.
    pub fn check_model(&self) -> Result<(), VfioError> {
        let (vendor, device) = self.ids();
        match Product::find(vendor, device) {
            Some(_) => Ok(()),
            None => Err(VfioError::Unsupported { address: self.address, model: self.model() }),
        }
    }

    pub(super) fn check_bound(&self) -> Result<(), VfioError> {
        if self.is_bound() {
            return Ok(());
        }
        Err(VfioError::NotBound { address: self.address, driver: self.driver() })
    }

    /// The other members of its group whose drivers do DMA, each with that driver.
    pub(super) fn blockers(&self) -> Vec<String> {
        let blocker = |member: Self| {
            let driver = member.driver()?;
            let harmless = member.is_bound() || ["pcieport", "pci-stub"].contains(&&*driver);
            (!harmless && member.address != self.address)
                .then(|| format!("{} ({driver})", member.address))
        };
        self.group_members().into_iter().filter_map(blocker).collect()
    }

    /// All that would keep this process from opening it, found without disturbing it.
    pub fn obstacles(&self) -> Vec<VfioError> {
        let group = match self.check_model().and_then(|()| self.group()) {
            Ok(group) => group,
            Err(error) => return vec![error],
        };
        let address = self.address;
        let path = group_node(group);
        let blockers = self.blockers();
        let mut obstacles = Vec::from_iter(self.check_bound().err());
        if !blockers.is_empty() {
            obstacles.push(VfioError::GroupInUse { address, group, blockers: blockers.join(", ") });
        }
        if let Some(holder) = self.holder() {
            obstacles.push(VfioError::Held { address, path, holder });
        } else if self.is_bound() {
            let denied = access(&path, Access::READ_OK | Access::WRITE_OK).err();
            obstacles.extend(denied.map(|errno| self.node_error(path, errno)));
        }
        obstacles
    }

    /// Explains a failure to open a file under `/dev/vfio`.
    pub(super) fn node_error(&self, path: String, errno: Errno) -> VfioError {
        let address = self.address;
        match errno {
            Errno::ACCESS | Errno::PERM => VfioError::Permission { address, path },
            Errno::NOENT => VfioError::NoNode { address, path },
            Errno::BUSY => {
                let holder = self.holder().or_else(orphaned_clients);
                let holder = holder.unwrap_or_else(|| "another process".into());
                VfioError::Held { address, path, holder }
            }
            _ => VfioError::System { operation: "open", address, cause: errno.into() },
        }
    }

    /// The process that has its group open, if this user may see it.
    pub fn holder(&self) -> Option<String> {
        holder_of(&[group_node(self.group().ok()?).into()])
    }

    /// The names in one of its folders in sysfs, such as `net`.
    pub fn children(&self, folder: &str) -> Vec<String> {
        let name = |path: PathBuf| Some(path.file_name()?.to_str()?.to_owned());
        entries(&self.path.join(folder)).filter_map(name).collect()
    }
}

/// A process that has one of these files open, if this user may see it.
pub fn holder_of(files: &[PathBuf]) -> Option<String> {
    processes(|process| has_open(process, |file| files.iter().any(|it| it == file))).next()
}

/// The processes that have a function open or mapped, and no group: clients whose owner has died.
fn orphaned_clients() -> Option<String> {
    const FUNCTION: &str = "anon_inode:[vfio-device]";
    let is_group = |file: &Path| file.starts_with("/dev/vfio") && !file.ends_with("vfio");
    let clients = Vec::from_iter(processes(|process| {
        let maps = || fs::read(process.join("maps")).unwrap_or_default();
        !has_open(process, is_group)
            && (has_open(process, |file| file == Path::new(FUNCTION))
                || String::from_utf8_lossy(&maps()).contains(FUNCTION))
    }));
    (!clients.is_empty()).then(|| format!("what its last owner served: {}", clients.join(", ")))
}

fn has_open(process: &Path, is_wanted: impl Fn(&Path) -> bool) -> bool {
    entries(&process.join("fd")).any(|fd| fs::read_link(fd).is_ok_and(|file| is_wanted(&file)))
}

/// The number and the name of each process whose folder in `/proc` is wanted.
fn processes(is_wanted: impl Fn(&Path) -> bool) -> impl Iterator<Item = String> {
    entries(Path::new("/proc")).filter_map(move |process| {
        let pid: u32 = process.file_name()?.to_str()?.parse().ok()?;
        let name = is_wanted(&process).then(|| fs::read(process.join("comm")))?.ok()?;
        Some(format!("process {pid} ({})", escape(name.trim_ascii_end())))
    })
}

pub(super) fn group_node(group: u32) -> String {
    format!("/dev/vfio/{group}")
}

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    /// Adds a function of IOMMU group 7 to a sysfs of the test's own.
    fn add(sysfs: &Path, address: &str, device: u32, driver: &str) -> Function {
        let (path, group) = (sysfs.join(address), sysfs.join("7"));
        fs::create_dir_all(group.join("devices")).unwrap();
        fs::create_dir(&path).unwrap();
        fs::write(path.join("vendor"), "0x15b3\n").unwrap();
        fs::write(path.join("device"), format!("{device:#06x}\n")).unwrap();
        symlink(format!("../drivers/{driver}"), path.join("driver")).unwrap();
        symlink(&group, path.join("iommu_group")).unwrap();
        symlink(&path, group.join("devices").join(address)).unwrap();
        Function { address: address.parse().unwrap(), path }
    }

    #[test]
    fn only_members_whose_drivers_do_dma_block_a_group() {
        let sysfs = tempfile::tempdir().unwrap();
        let function = add(sysfs.path(), "0000:03:00.0", 0x1017, "mlx5_core");
        add(sysfs.path(), "0000:00:01.0", 0, "pcieport");
        add(sysfs.path(), "0000:03:00.1", 0x1017, "mlx5_core");
        add(sysfs.path(), "0000:03:00.2", 0x1018, "mlx5_vfio_pci");
        add(sysfs.path(), "0000:04:00.0", 0, "nvme");
        assert_eq!(function.blockers(), ["0000:03:00.1 (mlx5_core)", "0000:04:00.0 (nvme)"]);
    }

    #[test]
    fn an_older_family_is_named_and_is_the_only_obstacle() {
        let sysfs = tempfile::tempdir().unwrap();
        let obstacles = add(sysfs.path(), "0000:03:00.0", 0x1003, "mlx4_core").obstacles();
        assert!(
            matches!(&obstacles[..], [VfioError::Unsupported { model, .. }] if model == "ConnectX-3")
        );
    }
}
