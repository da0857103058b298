//! The device's address space, and pages mapped into it.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use super::free_list::FreeList;
use crate::bus::{Bus, Iova};
use crate::{Error, ErrorKind, HostMemory, Result, lock};

const HUGE_PAGE_SHIFT: u8 = 21;
pub(super) const HUGE_PAGE_LEN: usize = 1 << HUGE_PAGE_SHIFT;

/// Firmware takes address 0 for "no page", and a key's large pages start below the memory that
/// they cover. The platform's holes are down there too.
const LOWEST_IOVA: u64 = 1 << 32;

/// The addresses that a function may use.
pub(super) struct Space {
    bus: Arc<dyn Bus>,
    free: Mutex<FreeList>,
    /// Where each mapping starts. `None` once the space is shut.
    mapped: Mutex<Option<BTreeSet<Iova>>>,
}

impl Space {
    pub fn new(bus: Arc<dyn Bus>) -> Self {
        let mut free = FreeList::default();
        for range in bus.iova_ranges() {
            free.give(LOWEST_IOVA.max(*range.start())..range.end().saturating_add(1));
        }
        Self { bus, free: Mutex::new(free), mapped: Mutex::new(Some(BTreeSet::new())) }
    }

    /// Undoes every mapping and allows no more. The pages stay the process's.
    pub fn shut(&self) -> Result<()> {
        let mut mapped = lock(&self.mapped);
        let mut all = mapped.take().into_iter().flatten();
        all.try_for_each(|iova| self.bus.unmap(iova)).map_err(Error::system)
    }

    fn unmap(&self, iova: Iova) -> Result<()> {
        let mut mapped = lock(&self.mapped);
        let Some(mapped) = mapped.as_mut() else { return Ok(()) };
        self.bus.unmap(iova).map_err(Error::system)?;
        mapped.remove(&iova);
        Ok(())
    }

    /// Maps at least `len` new zeroed bytes, in huge pages if it fills one and there are some.
    pub fn allocate(self: &Arc<Self>, len: usize, align: usize) -> Result<Mapping> {
        let round = |page| len.checked_next_multiple_of(page).unwrap_or(usize::MAX);
        let huge = (len >= HUGE_PAGE_LEN)
            .then(|| HostMemory::huge(round(HUGE_PAGE_LEN), HUGE_PAGE_SHIFT).ok());
        let memory = match huge.flatten() {
            Some(memory) => memory,
            None => HostMemory::anonymous(round(crate::page_size()))
                .map_err(|error| Error::new(ErrorKind::Exhausted, error))?,
        };
        self.map(memory, align)
    }

    pub fn map(self: &Arc<Self>, memory: HostMemory, align: usize) -> Result<Mapping> {
        let mut mapped = lock(&self.mapped);
        let Some(mapped) = mapped.as_mut() else {
            let cause = "the device has failed, and must be opened again";
            return Err(Error::new(ErrorKind::DeviceFailed, cause));
        };
        let len = memory.size();
        let page = if len >= HUGE_PAGE_LEN { HUGE_PAGE_LEN } else { crate::page_size() };
        let iova = lock(&self.free).take(len as u64, align.max(page) as u64).ok_or_else(|| {
            Error::new(ErrorKind::Exhausted, "the IOMMU has no such range of addresses left")
        })?;
        let memory = Arc::new(memory);
        if let Err(error) = self.bus.map(Iova(iova), memory.clone()) {
            lock(&self.free).give(iova..iova + len as u64);
            return Err(Error::system(error));
        }
        mapped.insert(Iova(iova));
        Ok(Mapping { space: self.clone(), iova: Iova(iova), memory, reuse_addresses: true })
    }
}

/// Pages that the device can reach until this is dropped.
pub(super) struct Mapping {
    space: Arc<Space>,
    pub iova: Iova,
    pub memory: Arc<HostMemory>,
    /// False if the device may still use these addresses, which must then fault for ever.
    pub reuse_addresses: bool,
}

impl Mapping {
    pub fn addresses(&self) -> std::ops::Range<u64> {
        self.iova.0..(self.iova + self.memory.size()).0
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        match self.space.unmap(self.iova) {
            Ok(()) if self.reuse_addresses => lock(&self.space.free).give(self.addresses()),
            Ok(()) => {}
            // The bus still shares the pages, so they outlive the mapping.
            Err(error) => tracing::warn!("DMA memory at {} stays mapped: {error}", self.iova),
        }
    }
}
