//! The program's memory, as the adapter gets it.
//!
//! Rings and doorbell records have their pages to themselves, so those are replaced by shared ones
//! for as long as they are in use. Registered memory may be anything, such as a stack or a mapped
//! file, and stays as it is.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Weak};

use ferrib_hca::bus::Iova;
use ferrib_hca::dma::{Dma, DmaMemory};
use ferrib_hca::provider::{UserData, UserMemory};
use ferrib_hca::{Error, HostMemory, Process, ProcessPages, page_size};
use rustix::io::Errno;

use super::command::DriverData;
use super::usage::SharedUsage;
use crate::call::{Call, errno, no_memory};
use crate::shared_pages::shared_pages;
use crate::{Result, protocol};

pub struct Pages {
    dma: Dma,
    /// The lengths and the users of the pages that were replaced, by address.
    shared: BTreeMap<u64, (u64, Weak<DmaMemory>)>,
    pinned: Vec<Weak<ProcessPages>>,
    usage: SharedUsage,
}

impl Pages {
    pub fn new(dma: Dma, usage: SharedUsage) -> Self {
        Self { dma, shared: BTreeMap::new(), pinned: Vec::new(), usage }
    }

    /// Lets the driver find a new queue's memory.
    pub fn for_queue<T>(
        &mut self,
        call: &Call<'_>,
        data: &mut DriverData<'_>,
        create: impl FnOnce(UserData<'_>) -> ferrib_hca::Result<T>,
    ) -> Result<T> {
        let mut memory = QueuePages { pages: self, call, failure: None };
        let created = create(UserData {
            request: data.request,
            response: &mut data.response,
            memory: &mut memory,
        });
        created.map_err(|error| memory.failure.unwrap_or_else(|| errno(error)))
    }

    /// Lets the adapter reach the pages around `len` bytes at `address`.
    pub fn pin(
        &mut self,
        call: &Call<'_>,
        address: u64,
        len: u64,
        writable: bool,
    ) -> Result<Arc<DmaMemory>> {
        let pages = ProcessPages::around(Some(Arc::clone(call.memory)), address, len, writable);
        let pages = Arc::new(pages.ok_or(Errno::INVAL)?);
        if self.pinned.len() == self.pinned.capacity() {
            self.pinned.retain(|pages| pages.strong_count() > 0);
        }
        self.pinned.push(Arc::downgrade(&pages));
        let process = Pinning { call, failure: Cell::new(None) };
        let memory = self.dma.map_process(pages, &process);
        let memory = memory.map_err(|error| process.failure.get().unwrap_or_else(|| errno(error)));
        Ok(self.usage.count(memory?))
    }

    pub fn is_registered(&self, address: u64, len: u64) -> bool {
        let addresses = address..address.saturating_add(len);
        self.pinned.iter().filter_map(Weak::upgrade).any(|pages| pages.overlaps(&addresses))
    }

    /// Keeps the adapter out of what comes to be mapped at these addresses.
    pub fn exclude(&self, address: u64, len: u64) {
        let end = address.saturating_add(len).checked_next_multiple_of(page_size() as u64);
        // The kernel refuses anything else, and the pages then stay.
        if let Some(end) = end.filter(|_| address.is_multiple_of(page_size() as u64)) {
            self.pinned
                .iter()
                .filter_map(Weak::upgrade)
                .for_each(|pages| pages.exclude(address..end));
        }
    }

    /// Makes private again the pages that no queue uses, before the library frees them. It still
    /// reads the old ring of a CQ that it has resized, which so `keeps_bytes`.
    pub fn give_back_unused(&mut self, call: &Call<'_>, keeps_bytes: bool) {
        for (address, (len, _)) in self.shared.extract_if(.., |_, (_, it)| it.strong_count() == 0) {
            _ = call.caller.order(protocol::MAP, [address, len, 0, keeps_bytes.into()], None);
        }
    }

    fn share(&mut self, call: &Call<'_>, address: u64, len: u64) -> Result<Arc<DmaMemory>> {
        let end = address.checked_add(len).filter(|_| address != 0).ok_or(Errno::FAULT)?;
        if let Some((&start, (known_len, memory))) = self.shared.range(..end).next_back()
            && start + known_len > address
        {
            let is_same = (start, *known_len) == (address, len);
            return memory.upgrade().filter(|_| is_same).ok_or(Errno::INVAL);
        }
        // Before any memory is spent on it.
        call.load(end - 1, &mut [0])?;
        let (file, mut mapping) = shared_pages("ferrib-ring", len).map_err(no_memory)?;
        call.load(address, &mut mapping)?;
        let memory = HostMemory::shared(mapping.into()).or(Err(Errno::NOMEM))?;
        let memory = self.usage.count(self.dma.map(memory).map_err(errno)?);
        call.caller.order(protocol::MAP, [address, len, 0], Some(file.as_fd()))?;
        self.shared.insert(address, (len, Arc::downgrade(&memory)));
        Ok(memory)
    }
}

/// The driver's errors have no number, so this and [`Pinning`] keep that aside.
struct QueuePages<'a> {
    pages: &'a mut Pages,
    call: &'a Call<'a>,
    failure: Option<Errno>,
}

impl UserMemory for QueuePages<'_> {
    fn share(&mut self, address: u64, len: usize) -> ferrib_hca::Result<Arc<DmaMemory>> {
        let memory = self.pages.share(self.call, address, len as u64);
        memory.map_err(|error| Error::system(self.failure.insert(error)))
    }

    fn pin(&mut self, address: u64, len: usize) -> ferrib_hca::Result<Arc<DmaMemory>> {
        let memory = self.pages.pin(self.call, address, len as u64, true);
        memory.map_err(|error| Error::system(self.failure.insert(error)))
    }
}

struct Pinning<'a> {
    call: &'a Call<'a>,
    failure: Cell<Option<Errno>>,
}

impl Process for Pinning<'_> {
    fn fault_in(&self, pages: &ProcessPages) -> io::Result<()> {
        let arguments = [pages.address(), pages.size(), pages.is_writable().into()];
        let outcome = self.call.caller.order(protocol::FAULT_IN, arguments, None);
        // `madvise` has a number each for a hole and for the wrong rights. Pinning has one for both.
        Ok(outcome.map(drop).inspect_err(|_| self.failure.set(Some(Errno::FAULT)))?)
    }

    fn map_dma(
        &self,
        pages: &ProcessPages,
        container: BorrowedFd<'_>,
        iova: Iova,
    ) -> io::Result<()> {
        let arguments = [pages.address(), pages.size(), pages.is_writable().into(), iova.0];
        let outcome = self.call.caller.order(protocol::MAP_DMA, arguments, Some(container));
        if outcome.as_ref().is_err_and(|&error| error == Errno::NOMEM) {
            tracing::warn!("a program cannot pin {} more bytes; raise `ulimit -l`", pages.size());
        }
        Ok(outcome.map(drop).inspect_err(|&error| self.failure.set(Some(error)))?)
    }
}
