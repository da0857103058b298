//! Why a function cannot be used, and the cure.

use std::io;

use super::PciAddress;

/// A failure to open or use a function through VFIO.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant is described by its message")]
pub enum VfioError {
    #[error("there is no PCI function {0}; `ferrib devices` lists the adapters")]
    NoSuchDevice(PciAddress),
    #[error("{address} is {model}, which ferrib does not drive; it needs a ConnectX-4 or later")]
    Unsupported { address: PciAddress, model: String },
    #[error(
        "{0} is not behind an IOMMU; enable VT-d, AMD-Vi or the SMMU in the machine's firmware, \
         and on Intel boot with intel_iommu=on"
    )]
    NoIommu(PciAddress),
    #[error(
        "{address} is bound to {}, not to vfio-pci; run `ferrib bind {address}` as root",
        .driver.as_deref().unwrap_or("no driver")
    )]
    NotBound { address: PciAddress, driver: Option<String> },
    #[error(
        "{address} shares IOMMU group {group} with functions that the kernel is using: {blockers}; \
         unbind each or give it to vfio-pci, or move the card to a slot with a group of its own"
    )]
    GroupInUse { address: PciAddress, group: u32, blockers: String },
    #[error(
        "no permission to open {path} for {address}; run as root, or give this user the file, by \
         `chown` or a udev rule"
    )]
    Permission { address: PciAddress, path: String },
    #[error(
        "{address} is held by {holder}, which keeps {path} open; an IOMMU group has one owner at a \
         time, so stop that process, or share the adapter through `ferrib up`"
    )]
    Held { address: PciAddress, path: String, holder: String },
    #[error("{0} is already open in this process; share that handle instead of opening another")]
    AlreadyOpen(PciAddress),
    #[error(
        "{path} does not exist, though {address} is bound to vfio-pci; a container must be given \
         that device"
    )]
    NoNode { address: PciAddress, path: String },
    #[error("the kernel offers no type 1 IOMMU for {0}; run `modprobe vfio_iommu_type1` as root")]
    NoType1(PciAddress),
    #[error(
        "the kernel will not give out {0}, because interrupts are not remapped; enable interrupt \
         remapping, or accept the risk with vfio_iommu_type1.allow_unsafe_interrupts=1"
    )]
    NoInterruptRemapping(PciAddress),
    #[error(
        "cannot lock memory for {address}: at least {needed} bytes are needed, and RLIMIT_MEMLOCK \
         is {limit}; raise it with `ulimit -l`, memlock in /etc/security/limits.conf, or \
         LimitMEMLOCK= in a systemd unit"
    )]
    MemoryLock { address: PciAddress, needed: u64, limit: u64 },
    #[error(
        "{0} has as many DMA mappings as the kernel allows; register fewer and larger regions, or \
         raise vfio_iommu_type1.dma_entry_limit"
    )]
    TooManyMappings(PciAddress),
    #[error("cannot {operation} {address}: {cause}")]
    System { operation: &'static str, address: PciAddress, cause: io::Error },
}

/// Gives a system call's error its context.
pub(super) trait During<T> {
    fn during(self, operation: &'static str, address: PciAddress) -> Result<T, VfioError>;
}

impl<T> During<T> for io::Result<T> {
    fn during(self, operation: &'static str, address: PciAddress) -> Result<T, VfioError> {
        self.map_err(|cause| VfioError::System { operation, address, cause })
    }
}
