//! The device's address space, and pages mapped into it.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use super::free_list::FreeList;
use crate::bus::{Bus, Iova};
use crate::{Error, ErrorKind, HostMemory, Process, ProcessPages, Result, lock};

const HUGE_PAGE_SHIFT: u8 = 21;
pub(super) const HUGE_PAGE_LEN: usize = 1 << HUGE_PAGE_SHIFT;

/// Firmware takes address 0 for "no page", and a key's large pages start below the memory that
/// they cover. The platform's holes are down there too.
const LOWEST_IOVA: u64 = 1 << 32;

/// Where memory is mapped for a device: by its owner, or by a client of that.
pub(crate) trait Space: Send + Sync {
    /// Maps at least `len` new zeroed bytes. A client's are aligned to a huge page at most.
    fn allocate(&self, len: usize, align: usize) -> Result<(Iova, Arc<HostMemory>)> {
        let memory = Arc::new(private_pages(len)?);
        Ok((self.map(&memory, align)?, memory))
    }

    /// Maps `memory` at a multiple of `align`, and keeps it until it is unmapped.
    fn map(&self, memory: &Arc<HostMemory>, align: usize) -> Result<Iova>;

    /// Maps pages of `process`. No lock is held while that is waited for.
    fn map_process(&self, _pages: Arc<ProcessPages>, _process: &dyn Process) -> Result<Iova> {
        Err(not_the_owner())
    }

    /// Undoes a mapping. Unless they may be reused, its addresses fault for ever.
    fn unmap(&self, iova: Iova, may_reuse: bool) -> Result<()>;

    /// Undoes every mapping and allows no more. The pages stay the process's.
    fn shut(&self) -> Result<()> {
        Err(not_the_owner())
    }
}

fn not_the_owner() -> Error {
    Error::unsupported("only the adapter's owner can do that")
}

/// At least `len` zeroed bytes, in huge pages if they fill one and there are some.
pub(crate) fn private_pages(len: usize) -> Result<HostMemory> {
    let round = |page| len.checked_next_multiple_of(page).unwrap_or(usize::MAX);
    let huge = (len >= HUGE_PAGE_LEN)
        .then(|| HostMemory::huge(round(HUGE_PAGE_LEN), HUGE_PAGE_SHIFT).ok());
    huge.flatten()
        .map_or_else(|| HostMemory::anonymous(round(crate::page_size())), Ok)
        .map_err(|error| Error::new(ErrorKind::Exhausted, error))
}

/// The addresses that a function of this process may use.
pub(super) struct BusSpace {
    bus: Arc<dyn Bus>,
    free: Mutex<FreeList>,
    /// Each mapping's addresses, and any before them that were skipped for it. `None` once shut.
    mapped: Mutex<Option<BTreeMap<Iova, Range<u64>>>>,
}

impl BusSpace {
    pub fn new(bus: Arc<dyn Bus>) -> Self {
        let mut free = FreeList::default();
        for range in bus.iova_ranges() {
            free.give(LOWEST_IOVA.max(*range.start())..range.end().saturating_add(1));
        }
        Self { bus, free: Mutex::new(free), mapped: Mutex::new(Some(BTreeMap::new())) }
    }

    fn reserve(&self, len: u64, align: u64) -> Result<Range<u64>> {
        let start = lock(&self.free).take(len, align).ok_or_else(|| {
            Error::new(ErrorKind::Exhausted, "the IOMMU has no such range of addresses left")
        })?;
        Ok(start..start + len)
    }
}

impl Space for BusSpace {
    fn map(&self, memory: &Arc<HostMemory>, align: usize) -> Result<Iova> {
        let mut mapped = lock(&self.mapped);
        let mapped = mapped.as_mut().ok_or_else(is_shut)?;
        let page = if memory.size() >= HUGE_PAGE_LEN { HUGE_PAGE_LEN } else { crate::page_size() };
        let reserved = self.reserve(memory.size() as u64, align.max(page) as u64)?;
        let iova = Iova(reserved.start);
        if let Err(error) = self.bus.map(iova, memory.clone()) {
            lock(&self.free).give(reserved);
            return Err(Error::system(error));
        }
        mapped.insert(iova, reserved);
        Ok(iova)
    }

    fn map_process(&self, pages: Arc<ProcessPages>, process: &dyn Process) -> Result<Iova> {
        // A key has large pages only if its addresses and their IOVAs have the same low bits.
        let page = pages.size().min(HUGE_PAGE_LEN as u64).next_power_of_two();
        let offset = pages.address() % page;
        let reserved = self.reserve(offset + pages.size(), page)?;
        let iova = Iova(reserved.start + offset);
        if let Err(error) = self.bus.map_process(iova, pages, process) {
            lock(&self.free).give(reserved);
            return Err(Error::system(error));
        }
        if lock(&self.mapped).as_mut().map(|mapped| mapped.insert(iova, reserved)).is_none() {
            self.bus.unmap(iova).map_err(Error::system)?;
            return Err(is_shut());
        }
        Ok(iova)
    }

    fn unmap(&self, iova: Iova, may_reuse: bool) -> Result<()> {
        let mut mapped = lock(&self.mapped);
        let Some(mapped) = mapped.as_mut() else { return Ok(()) };
        self.bus.unmap(iova).map_err(Error::system)?;
        if let Some(reserved) = mapped.remove(&iova).filter(|_| may_reuse) {
            lock(&self.free).give(reserved);
        }
        Ok(())
    }

    fn shut(&self) -> Result<()> {
        let mut mapped = lock(&self.mapped);
        let mut all = mapped.take().into_iter().flatten();
        all.try_for_each(|(iova, _)| self.bus.unmap(iova)).map_err(Error::system)
    }
}

fn is_shut() -> Error {
    Error::new(ErrorKind::DeviceFailed, "the device has failed, and must be opened again")
}

/// Pages that the device can reach until this is dropped.
pub(super) struct Mapping<M = Arc<HostMemory>> {
    space: Arc<dyn Space>,
    pub iova: Iova,
    pub memory: M,
    /// False if the device may still use these addresses, which must then fault for ever.
    pub reuse_addresses: bool,
}

impl<M> Mapping<M> {
    pub fn new(space: &Arc<dyn Space>, iova: Iova, memory: M) -> Self {
        Self { space: space.clone(), iova, memory, reuse_addresses: true }
    }
}

impl Mapping {
    pub fn allocate(space: &Arc<dyn Space>, len: usize, align: usize) -> Result<Self> {
        let (iova, memory) = space.allocate(len, align)?;
        Ok(Self::new(space, iova, memory))
    }

    pub fn of(space: &Arc<dyn Space>, memory: HostMemory) -> Result<Self> {
        let memory = Arc::new(memory);
        Ok(Self::new(space, space.map(&memory, 1)?, memory))
    }

    pub fn addresses(&self) -> Range<u64> {
        self.iova.0..(self.iova + self.memory.size()).0
    }
}

impl<M> Drop for Mapping<M> {
    fn drop(&mut self) {
        // After a failure the space still shares the pages, so they outlive the mapping.
        if let Err(error) = self.space.unmap(self.iova, self.reuse_addresses) {
            tracing::warn!("DMA memory at {} stays mapped: {error}", self.iova);
        }
    }
}
