//! The device's address space, and pages mapped into it.

use std::collections::BTreeSet;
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
        let mapped = mapped.as_mut().ok_or_else(is_shut)?;
        let len = memory.size() as u64;
        let page = if memory.size() >= HUGE_PAGE_LEN { HUGE_PAGE_LEN } else { crate::page_size() };
        let reserved = self.reserve(len, align.max(page) as u64)?;
        let iova = Iova(reserved.start);
        let memory = Arc::new(memory);
        if let Err(error) = self.bus.map(iova, memory.clone()) {
            lock(&self.free).give(reserved);
            return Err(Error::system(error));
        }
        mapped.insert(iova);
        Ok(Mapping { space: self.clone(), iova, reserved, memory, reuse_addresses: true })
    }

    /// No lock is held while `process` is waited for.
    pub fn map_process(
        self: &Arc<Self>,
        pages: Arc<ProcessPages>,
        process: &dyn Process,
    ) -> Result<Mapping<Arc<ProcessPages>>> {
        // A key has large pages only if its addresses and their IOVAs have the same low bits.
        let page = pages.size().min(HUGE_PAGE_LEN as u64).next_power_of_two();
        let offset = pages.address() % page;
        let reserved = self.reserve(offset + pages.size(), page)?;
        let iova = Iova(reserved.start + offset);
        if let Err(error) = self.bus.map_process(iova, pages.clone(), process) {
            lock(&self.free).give(reserved);
            return Err(Error::system(error));
        }
        if lock(&self.mapped).as_mut().map(|mapped| mapped.insert(iova)).is_none() {
            self.bus.unmap(iova).map_err(Error::system)?;
            return Err(is_shut());
        }
        Ok(Mapping { space: self.clone(), iova, reserved, memory: pages, reuse_addresses: true })
    }

    fn reserve(&self, len: u64, align: u64) -> Result<Range<u64>> {
        let start = lock(&self.free).take(len, align).ok_or_else(|| {
            Error::new(ErrorKind::Exhausted, "the IOMMU has no such range of addresses left")
        })?;
        Ok(start..start + len)
    }
}

fn is_shut() -> Error {
    Error::new(ErrorKind::DeviceFailed, "the device has failed, and must be opened again")
}

/// Pages that the device can reach until this is dropped.
pub(super) struct Mapping<M = Arc<HostMemory>> {
    space: Arc<Space>,
    pub iova: Iova,
    /// Its addresses, and any before them that were skipped for it.
    reserved: Range<u64>,
    pub memory: M,
    /// False if the device may still use these addresses, which must then fault for ever.
    pub reuse_addresses: bool,
}

impl<M> Mapping<M> {
    pub fn addresses(&self) -> Range<u64> {
        self.iova.0..self.reserved.end
    }
}

impl<M> Drop for Mapping<M> {
    fn drop(&mut self) {
        match self.space.unmap(self.iova) {
            Ok(()) if self.reuse_addresses => lock(&self.space.free).give(self.reserved.clone()),
            Ok(()) => {}
            // The bus still shares the pages, so they outlive the mapping.
            Err(error) => tracing::warn!("DMA memory at {} stays mapped: {error}", self.iova),
        }
    }
}
