//! A software adapter in this process, as the [`Bus`] that a driver sees.

mod backoff;
mod lock;
mod shared;

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex};

use ferrib_hca::bus::{Bus, BusError, Doorbell, Iova, Sending};
use ferrib_hca::mlx5::layout::segments::uar;
use ferrib_hca::{HostMemory, Process, ProcessPages};
use ferrib_runtime::lock;
use ferrib_runtime::{Runtime, TaskHandle};

use crate::fabric::{FabricError, Link};
use crate::iommu::{Access, Memory};
use crate::model::Model;
use crate::pci::{BAR_SIZE, MSIX_AREA, MSIX_VECTORS};
use crate::profile::Profile;
use shared::SharedModel;

const UAR_PAGE: usize = 4096;
/// What an x86 IOMMU offers: 48 bits, less the window for interrupt messages.
const IOVA_RANGES: [RangeInclusive<u64>; 2] = [0..=0xfedf_ffff, 0xfef0_0000..=(1 << 48) - 1];

/// A software ConnectX, plugged into a fabric.
pub struct Adapter {
    _task: TaskHandle,
    shared: Arc<SharedModel>,
    name: String,
    /// The length of each DMA mapping.
    mappings: Mutex<BTreeMap<Iova, u64>>,
}

impl Adapter {
    /// Plugs an adapter into the running fabric called `fabric`. With no name it gets a fresh one.
    ///
    /// Nobody reads its verdicts, so the first one stops it.
    pub fn join(
        runtime: &Runtime,
        fabric: &str,
        node: Option<&str>,
        profile: Profile,
    ) -> Result<Self, FabricError> {
        let link = Link::join(runtime, fabric, node)?;
        let name = format!("sim:{fabric}/{}", link.name());
        let model = Model::new(profile, link);
        model.verdicts().make_fatal();
        Self::start(name, model)
    }

    pub(crate) fn start(name: String, model: Model) -> Result<Self, FabricError> {
        let runtime = model.link().runtime().clone();
        let started = SharedModel::new(model)
            .and_then(|(shared, task)| Ok((shared, runtime.spawn_hardware("ferrib-model", task)?)));
        match started {
            Ok((shared, _task)) => Ok(Self { _task, shared, name, mappings: Mutex::default() }),
            Err(error) => Err(FabricError::system(format!("start {name}"), error)),
        }
    }

    fn add_mapping(&self, iova: Iova, memory: Memory, is_writable: bool) -> Result<(), BusError> {
        let len = memory.len();
        let last = iova.0.saturating_add(len.saturating_sub(1));
        if !IOVA_RANGES.iter().any(|range| range.contains(&iova.0) && range.contains(&last)) {
            return Err(format!("the IOMMU cannot map {len} bytes at {iova}").into());
        }
        let access = if is_writable { Access::ReadWrite } else { Access::Read };
        self.shared.access(|model| model.dma_map(iova.0, memory, access))?;
        lock(&self.mappings).insert(iova, len);
        Ok(())
    }

    /// The size is a constant, so that a send doorbell's path has nothing of the others'.
    #[inline(always)]
    fn write<const N: usize>(&self, offset: usize, value: [u8; N]) {
        if offset % UAR_PAGE == uar::CQ_ARM && offset as u64 >= MSIX_AREA.end {
            self.shared.access_before_sleep(|model| model.bar_write(offset as u64, &value));
        } else {
            self.shared.access(|model| model.bar_write(offset as u64, &value));
        }
    }
}

// SAFETY: no BAR is mapped, and the model reaches memory only through its IOMMU, which changes only
// under the lock that the model runs under.
unsafe impl Bus for Adapter {
    fn name(&self) -> &str {
        &self.name
    }

    fn read_config(&self, offset: usize, bytes: &mut [u8]) -> Result<(), BusError> {
        self.shared.access(|model| model.config_read(offset, bytes));
        Ok(())
    }

    fn write_config(&self, offset: usize, bytes: &[u8]) -> Result<(), BusError> {
        self.shared.access(|model| model.config_write(offset, bytes));
        Ok(())
    }

    fn bar_len(&self) -> usize {
        BAR_SIZE as usize
    }

    fn read32(&self, offset: usize) -> [u8; 4] {
        let mut value = [0xff; 4];
        if offset.is_multiple_of(4) && offset < self.bar_len() {
            self.shared.access(|model| model.bar_read(offset as u64, &mut value));
        }
        value
    }

    fn write32(&self, offset: usize, value: [u8; 4]) {
        self.write(offset, value);
    }

    fn mapped_bar(&self) -> Option<NonNull<u8>> {
        None
    }

    fn iova_ranges(&self) -> Vec<RangeInclusive<u64>> {
        IOVA_RANGES.to_vec()
    }

    fn map(&self, iova: Iova, memory: Arc<HostMemory>) -> Result<(), BusError> {
        let is_writable = memory.is_writable();
        self.add_mapping(iova, Memory::Host(memory), is_writable)
    }

    fn map_process(
        &self,
        iova: Iova,
        pages: Arc<ProcessPages>,
        process: &dyn Process,
    ) -> Result<(), BusError> {
        process.fault_in(&pages)?;
        let is_writable = pages.is_writable();
        self.add_mapping(iova, Memory::Process(pages), is_writable)
    }

    fn unmap(&self, iova: Iova) -> Result<(), BusError> {
        let len = lock(&self.mappings).remove(&iova);
        let len = len.ok_or_else(|| format!("nothing is mapped at {iova}"))?;
        Ok(self.shared.access(|model| model.dma_unmap(iova.0, len))?)
    }

    fn enable_interrupts(&self, most: u16) -> Result<u16, BusError> {
        self.shared.access(|model| (0..MSIX_VECTORS).for_each(|it| model.set_interrupt(it, None)));
        Ok(most.min(MSIX_VECTORS))
    }

    fn set_interrupt(&self, vector: u16, eventfd: Option<BorrowedFd<'_>>) -> Result<(), BusError> {
        if vector >= MSIX_VECTORS {
            return Err(format!("{} has only {MSIX_VECTORS} interrupt vectors", self.name).into());
        }
        let eventfd = eventfd.map(|it| it.try_clone_to_owned()).transpose()?;
        self.shared.access(|model| model.set_interrupt(vector, eventfd));
        Ok(())
    }

    fn reset(&self) -> Result<(), BusError> {
        self.shared.access(Model::reset);
        Ok(())
    }
}

impl Doorbell for Adapter {
    fn write64(&self, offset: usize, value: [u8; 8]) {
        self.write(offset, value);
    }

    fn progress(&self) {
        self.shared.progress();
    }

    fn end_progress(&self) {
        self.shared.access_before_sleep(|_| ());
    }

    fn sending(&self) -> Option<Sending> {
        self.shared.sending()
    }
}

impl std::fmt::Debug for Adapter {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Adapter").field(&self.name).finish()
    }
}
