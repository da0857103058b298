//! What each request does to the model.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use ferrib_hca::HostMemory;
use ferrib_hca::ipc::descriptors::MAX_FILES;
use memmap2::MmapOptions;
use rustix::fs::{SealFlags, fcntl_get_seals};
use rustix::io::Errno;
use vfio_bindings::bindings::vfio::*;
use zerocopy::{Immutable, IntoBytes};

use super::message::*;
use crate::iommu::Access;
use crate::model::Model;
use crate::pci::{BAR_SIZE, CONFIG_SIZE, MSIX_VECTORS};

/// The most files that may back one client's memory.
const MAX_MEMORY_FILES: usize = 256;
/// A range that is this large and has no descriptor is a guest's RAM, not a ROM or a frame buffer.
const LEAST_RAM: u64 = 64 << 20;
const PCI_COMMAND: usize = 4;
const MEMORY_CURE: &str =
    "give QEMU -object memory-backend-memfd,id=ram,size=SIZE,share=on -M memory-backend=ram";

pub struct Device {
    /// Declared first, so that its views into `memory` are dropped before that is.
    pub model: Model,
    /// Each file that backs the client's memory, by device, inode and size. Behind an IOMMU every
    /// page comes with a descriptor of its own, and mapping each would exhaust the process's maps.
    memory: BTreeMap<(u64, u64, u64), HostMemory>,
}

fn reply(body: impl IntoBytes + Immutable) -> Outcome {
    Ok(body.as_bytes().to_vec())
}

fn require(condition: bool) -> Result<(), Errno> {
    if condition { Ok(()) } else { Err(Errno::INVAL) }
}

impl Device {
    pub fn new(model: Model) -> Self {
        Self { model, memory: BTreeMap::new() }
    }

    /// Forgets the client, as if the card had been moved to another machine.
    pub fn unplug(&mut self) {
        self.model.config_write(PCI_COMMAND, &[0; 2]);
        self.model.reset();
        self.disable_interrupts();
        if self.model.dma_unmap(0, u64::MAX).is_ok() {
            self.memory.clear();
        }
    }

    pub fn handle(&mut self, request: Request) -> Outcome {
        let Request { header, body, files } = request;
        match header.command {
            VERSION => version(parse(&body)?.0),
            DMA_MAP => self.map(parse(&body)?.0, files).map(|()| Vec::new()),
            DMA_UNMAP => self.unmap(parse(&body)?.0),
            DEVICE_GET_INFO => device_info(),
            DEVICE_GET_REGION_INFO => region_info(parse(&body)?.0),
            DEVICE_GET_IRQ_INFO => irq_info(parse(&body)?.0),
            DEVICE_SET_IRQS => self.set_irqs(parse(&body)?.0, files).map(|()| Vec::new()),
            REGION_READ => self.read(parse(&body)?.0),
            REGION_WRITE => parse(&body).and_then(|(access, data)| self.write(access, data)),
            DEVICE_RESET => {
                self.model.reset();
                Ok(Vec::new())
            }
            _ => Err(Errno::NOTSUP),
        }
    }

    fn map(&mut self, map: DmaMap, mut files: Vec<OwnedFd>) -> Result<(), Errno> {
        let Some(file) = files.pop() else {
            // DMA by message would deadlock QEMU, so the model cannot reach such a range.
            if map.size >= LEAST_RAM {
                tracing::warn!(
                    "the guest's memory is not shared, so the adapter cannot reach it; {MEMORY_CURE}"
                );
            }
            return Ok(());
        };
        let access = match map.flags & (VFIO_DMA_MAP_FLAG_READ | VFIO_DMA_MAP_FLAG_WRITE) {
            0 => return Err(Errno::INVAL),
            VFIO_DMA_MAP_FLAG_READ => Access::Read,
            VFIO_DMA_MAP_FLAG_WRITE => Access::Write,
            _ => Access::ReadWrite,
        };
        let whole = self.map_file(&file)?;
        require(map.offset.checked_add(map.size).is_some_and(|end| end <= whole.size() as u64))?;
        require((map.offset | map.size).is_multiple_of(4096))?;
        // SAFETY: these are whole pages within `whole`. The model alone holds the view, and
        // `self.memory` lets go of nothing until the model has dropped all its views.
        let view = unsafe {
            HostMemory::foreign(whole.start().add(map.offset as usize), map.size as usize)
        };
        self.model.dma_map(map.address, Arc::new(view), access).map_err(refusal)
    }

    fn map_file(&mut self, file: &OwnedFd) -> Result<&HostMemory, Errno> {
        // Touching a page that has been cut off would raise SIGBUS.
        if !fcntl_get_seals(file).is_ok_and(|seals| seals.contains(SealFlags::SHRINK)) {
            tracing::warn!("the guest's memory is not sealed against shrinking; {MEMORY_CURE}");
            return Err(Errno::PERM);
        }
        let stat = rustix::fs::fstat(file)?;
        let full = self.memory.len() == MAX_MEMORY_FILES;
        match self.memory.entry((stat.st_dev, stat.st_ino, stat.st_size as u64)) {
            Entry::Occupied(entry) => Ok(entry.into_mut()),
            Entry::Vacant(_) if full => Err(Errno::NOSPC),
            Entry::Vacant(entry) => {
                let memory = MmapOptions::new().map_raw(file).and_then(HostMemory::own);
                Ok(entry.insert(memory.map_err(refusal)?))
            }
        }
    }

    fn unmap(&mut self, unmap: DmaUnmap) -> Outcome {
        let (address, size) = match unmap.flags {
            0 => (unmap.address, unmap.size),
            VFIO_DMA_UNMAP_FLAG_ALL => (0, u64::MAX),
            _ => return Err(Errno::NOTSUP),
        };
        self.model.dma_unmap(address, size).map_err(refusal)?;
        reply(unmap)
    }

    fn disable_interrupts(&mut self) {
        (0..MSIX_VECTORS).for_each(|vector| self.model.set_interrupt(vector, None));
    }

    fn set_irqs(&mut self, set: IrqSet, files: Vec<OwnedFd>) -> Result<(), Errno> {
        let end = set.start.checked_add(set.count).ok_or(Errno::INVAL)?;
        require(end <= irq_count(set.index) && files.len() <= set.count as usize)?;
        if set.count == 0 {
            if set.index == VFIO_PCI_MSIX_IRQ_INDEX {
                self.disable_interrupts();
            }
            return Ok(());
        }
        require(set.flags == VFIO_IRQ_SET_ACTION_TRIGGER | VFIO_IRQ_SET_DATA_EVENTFD)?;
        // Raising an interrupt must never block, whatever the descriptor is.
        files.iter().try_for_each(|file| rustix::io::ioctl_fionbio(file, true))?;
        let mut files = files.into_iter();
        (set.start..end).for_each(|vector| self.model.set_interrupt(vector as u16, files.next()));
        Ok(())
    }

    fn read(&mut self, access: RegionAccess) -> Outcome {
        let mut data = vec![0; checked_len(access)?];
        match access.region {
            VFIO_PCI_CONFIG_REGION_INDEX => {
                self.model.config_read(access.offset as usize, &mut data)
            }
            _ => self.model.bar_read(access.offset, &mut data),
        }
        Ok([access.as_bytes(), &data].concat())
    }

    fn write(&mut self, access: RegionAccess, data: &[u8]) -> Outcome {
        require(checked_len(access)? == data.len())?;
        match access.region {
            VFIO_PCI_CONFIG_REGION_INDEX => self.model.config_write(access.offset as usize, data),
            _ => self.model.bar_write(access.offset, data),
        }
        reply(access)
    }
}

fn refusal(error: impl std::fmt::Display) -> Errno {
    tracing::warn!("refusing to change the adapter's view of memory: {error}");
    Errno::INVAL
}

fn version(theirs: Version) -> Outcome {
    require(theirs.major == 0)?;
    let limits = format!("\"max_msg_fds\":{MAX_FILES},\"max_data_xfer_size\":{MAX_TRANSFER}");
    let capabilities = format!("{{\"capabilities\":{{{limits}}}}}\0");
    Ok([Version { major: 0, minor: 0 }.as_bytes(), capabilities.as_bytes()].concat())
}

fn device_info() -> Outcome {
    reply(DeviceInfo {
        argsz: size_of::<DeviceInfo>() as u32,
        flags: VFIO_DEVICE_FLAGS_PCI | VFIO_DEVICE_FLAGS_RESET,
        regions: VFIO_PCI_NUM_REGIONS,
        irqs: VFIO_PCI_NUM_IRQS,
    })
}

fn region_size(index: u32) -> u64 {
    match index {
        VFIO_PCI_BAR0_REGION_INDEX => BAR_SIZE,
        VFIO_PCI_CONFIG_REGION_INDEX => CONFIG_SIZE as u64,
        _ => 0,
    }
}

/// No region is mappable, because QEMU posts writes only to a device that has none.
fn region_info(RegionInfo { index, .. }: RegionInfo) -> Outcome {
    let argsz = size_of::<RegionInfo>() as u32;
    let size = region_size(index);
    let flags = if size > 0 { VFIO_REGION_INFO_FLAG_READ | VFIO_REGION_INFO_FLAG_WRITE } else { 0 };
    reply(RegionInfo { argsz, flags, index, size, ..Default::default() })
}

fn checked_len(access: RegionAccess) -> Result<usize, Errno> {
    let end = access.offset.checked_add(access.count.into());
    require(end.is_some_and(|end| end <= region_size(access.region)))?;
    require((1..=MAX_TRANSFER).contains(&(access.count as usize)))?;
    Ok(access.count as usize)
}

fn irq_count(index: u32) -> u32 {
    if index == VFIO_PCI_MSIX_IRQ_INDEX { MSIX_VECTORS.into() } else { 0 }
}

fn irq_info(IrqInfo { index, .. }: IrqInfo) -> Outcome {
    let argsz = size_of::<IrqInfo>() as u32;
    reply(IrqInfo { argsz, flags: VFIO_IRQ_INFO_EVENTFD, index, count: irq_count(index) })
}
