//! The program's memory, as the adapter gets it.
//!
//! Rings and doorbell records have their pages to themselves, so those are replaced by shared ones
//! for as long as they are in use. Registered memory may be anything, such as a stack or a mapped
//! file, and stays as it is.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Weak};

use ferrib_hca::bus::Iova;
use ferrib_hca::dma::{Dma, DmaMemory};
use ferrib_hca::provider::{UserData, UserMemory};
use ferrib_hca::{Error, HostMemory, Process, ProcessPages, page_size};
use memmap2::{MmapMut, MmapOptions};
use rustix::fs::{FallocateFlags, MemfdFlags, SealFlags, fallocate, fcntl_add_seals, memfd_create};
use rustix::io::Errno;

use super::command::DriverData;
use crate::call::{Call, errno};
use crate::{Result, protocol};

pub struct Pages {
    dma: Dma,
    /// The lengths and the users of the pages that were replaced, by address.
    shared: BTreeMap<u64, (u64, Weak<DmaMemory>)>,
    pinned: Vec<Weak<ProcessPages>>,
}

impl Pages {
    pub fn new(dma: Dma) -> Self {
        Self { dma, shared: BTreeMap::new(), pinned: Vec::new() }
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
        let pages = ProcessPages::around(Arc::clone(call.memory), address, len, writable);
        let pages = Arc::new(pages.ok_or(Errno::INVAL)?);
        if self.pinned.len() == self.pinned.capacity() {
            self.pinned.retain(|pages| pages.strong_count() > 0);
        }
        self.pinned.push(Arc::downgrade(&pages));
        let process = Pinning { call, failure: Cell::new(None) };
        let memory = self.dma.map_process(pages, &process);
        memory.map(Arc::new).map_err(|error| process.failure.get().unwrap_or_else(|| errno(error)))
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

    /// Makes private again the pages that no queue uses, before the library frees them.
    pub fn give_back_unused(&mut self, call: &Call<'_>) {
        for (address, (len, _)) in self.shared.extract_if(.., |_, (_, it)| it.strong_count() == 0) {
            _ = call.caller.order(protocol::MAP, [address, len, 0], None);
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
        let (file, mut mapping) = shared_pages("ferrib-ring", len)?;
        call.load(address, &mut mapping)?;
        let memory = HostMemory::shared(mapping.into()).or(Err(Errno::NOMEM))?;
        let memory = Arc::new(self.dma.map(memory).map_err(errno)?);
        call.caller.order(protocol::MAP, [address, len, 0], Some(file.as_fd()))?;
        self.shared.insert(address, (len, Arc::downgrade(&memory)));
        Ok(memory)
    }
}

/// Zeroed pages to share with a program, which can neither run short nor be cut off.
pub fn shared_pages(name: &str, len: u64) -> Result<(OwnedFd, MmapMut)> {
    let create = || -> io::Result<_> {
        let file = memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        fallocate(&file, FallocateFlags::empty(), 0, len)?;
        fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        // SAFETY: nobody else has the file yet, and callers make no reference once somebody has.
        let mapping = unsafe { MmapOptions::new().len(len as usize).map_mut(&file) }?;
        Ok((file, mapping))
    };
    create().map_err(|error| {
        tracing::warn!("cannot share {len} bytes with a program: {error}");
        Errno::NOMEM
    })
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
