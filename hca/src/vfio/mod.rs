//! A real PCI function, through the kernel's VFIO.
//!
//! | Module | Job |
//! |---|---|
//! | `address` | PCI addresses |
//! | `function` | What sysfs says of a function, and what stands in the way of opening it |
//! | `group` | IOMMU groups, which this process's functions may share, and DMA mappings |
//! | `ioctl` | The system calls |

mod address;
mod error;
mod function;
mod group;
mod ioctl;

use std::fs::File;
use std::io;
use std::ops::RangeInclusive;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::FileExt;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use memmap2::{MmapOptions, MmapRaw};
use vfio_bindings::bindings::vfio::{VFIO_PCI_BAR0_REGION_INDEX, VFIO_PCI_CONFIG_REGION_INDEX};

pub use address::{InvalidPciAddress, PciAddress};
use error::During;
pub use error::VfioError;
pub use function::{Function, holder_of};
use group::Membership;
pub(crate) use group::map_in;

use crate::bus::{Bus, BusError, Doorbell, FunctionFiles, Iova};
use crate::{HostMemory, Process, ProcessPages};

/// An open function. The kernel resets it on opening and on closing, even if the process is killed.
pub struct VfioBus {
    name: String,
    address: PciAddress,
    /// Where configuration space lies in `device`.
    config: u64,
    /// Where BAR 0 does.
    bar_offset: u64,
    msix_enabled: AtomicBool,
    // These drop in order: closing the function stops its DMA, and only then is memory unmapped.
    bar: MmapRaw,
    device: File,
    membership: Membership,
}

impl VfioBus {
    /// Opens a function that is bound to vfio-pci. Its bus mastering is off.
    pub fn open(address: PciAddress) -> Result<Self, VfioError> {
        let (membership, device) = Membership::open(&Function::find(address)?)?;
        let region = |index| ioctl::region(&device, index).during("find the registers of", address);
        let config = region(VFIO_PCI_CONFIG_REGION_INDEX)?.offset;
        let bar = region(VFIO_PCI_BAR0_REGION_INDEX)?;
        let bar_offset = bar.offset;
        let bar = MmapOptions::new().offset(bar_offset).len(bar.size as usize).map_raw(&device);
        let bar = bar.during("map the registers of", address)?;
        let name = address.to_string();
        let msix_enabled = AtomicBool::new(false);
        Ok(Self { name, address, config, bar_offset, msix_enabled, bar, device, membership })
    }

    /// The register at `offset`, if it is aligned and inside the BAR.
    fn register<T>(&self, offset: usize) -> Option<*mut T> {
        let valid = offset.is_multiple_of(size_of::<T>()) && offset < self.bar.len();
        valid.then(|| self.bar.as_mut_ptr().wrapping_add(offset).cast())
    }

    fn write<T>(&self, offset: usize, value: T) {
        if let Some(register) = self.register::<T>(offset) {
            // SAFETY: the register is aligned, and inside the mapping that `self` keeps alive.
            unsafe { register.write_volatile(value) }
        }
    }

    fn switch_msix(&self, most: u16) -> io::Result<u16> {
        // Older kernels cannot change the number of vectors while any are enabled.
        if self.msix_enabled.swap(false, Ordering::Relaxed) {
            ioctl::set_msix(&self.device, 0, &[])?;
        }
        let mut count = most.min(ioctl::msix_vectors(&self.device)?);
        while count > 0 {
            match ioctl::set_msix(&self.device, 0, &vec![None; count.into()])? {
                0 => break,
                free => count = free.min(count - 1),
            }
        }
        self.msix_enabled.store(count > 0, Ordering::Relaxed);
        Ok(count)
    }
}

// SAFETY: the bus owns the mapping of the BAR, and the IOMMU confines the device to what is mapped.
unsafe impl Bus for VfioBus {
    fn name(&self) -> &str {
        &self.name
    }

    fn read_config(&self, offset: usize, bytes: &mut [u8]) -> Result<(), BusError> {
        let result = self.device.read_exact_at(bytes, self.config + offset as u64);
        Ok(result.during("read the configuration space of", self.address)?)
    }

    fn write_config(&self, offset: usize, bytes: &[u8]) -> Result<(), BusError> {
        let result = self.device.write_all_at(bytes, self.config + offset as u64);
        Ok(result.during("write the configuration space of", self.address)?)
    }

    fn bar_len(&self) -> usize {
        self.bar.len()
    }

    fn read32(&self, offset: usize) -> [u8; 4] {
        // SAFETY: the register is aligned, and inside the mapping that `self` keeps alive.
        let value =
            self.register::<u32>(offset).map(|register| unsafe { register.read_volatile() });
        value.unwrap_or(u32::MAX).to_ne_bytes()
    }

    fn write32(&self, offset: usize, value: [u8; 4]) {
        self.write(offset, u32::from_ne_bytes(value));
    }

    fn mapped_bar(&self) -> Option<NonNull<u8>> {
        NonNull::new(self.bar.as_mut_ptr())
    }

    fn files(&self) -> Option<FunctionFiles<'_>> {
        let container = self.membership.container();
        let device = self.device.as_fd();
        Some(FunctionFiles { device, bar: self.bar_offset, config: self.config, container })
    }

    fn iova_ranges(&self) -> Vec<RangeInclusive<u64>> {
        self.membership.iova_ranges().to_vec()
    }

    fn map(&self, iova: Iova, memory: Arc<HostMemory>) -> Result<(), BusError> {
        Ok(self.membership.map(iova, memory)?)
    }

    fn map_process(
        &self,
        iova: Iova,
        pages: Arc<ProcessPages>,
        process: &dyn Process,
    ) -> Result<(), BusError> {
        Ok(self.membership.map_process(iova, &pages, process)?)
    }

    fn unmap(&self, iova: Iova) -> Result<(), BusError> {
        Ok(self.membership.unmap(iova)?)
    }

    fn enable_interrupts(&self, most: u16) -> Result<u16, BusError> {
        Ok(self.switch_msix(most).during("set up the MSI-X interrupts of", self.address)?)
    }

    fn set_interrupt(&self, vector: u16, eventfd: Option<BorrowedFd<'_>>) -> Result<(), BusError> {
        let set = ioctl::set_msix(&self.device, vector, &[eventfd]).map(drop);
        Ok(set.during("route an MSI-X interrupt of", self.address)?)
    }

    fn reset(&self) -> Result<(), BusError> {
        Ok(ioctl::reset(&self.device).during("reset", self.address)?)
    }
}

impl Doorbell for VfioBus {
    fn write64(&self, offset: usize, value: [u8; 8]) {
        self.write(offset, u64::from_ne_bytes(value));
    }
}
