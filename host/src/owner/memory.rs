//! The memory that one client has mapped.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;

use ferrib_hca::bus::Iova;
use ferrib_hca::dma::{Dma, DmaMemory};
use ferrib_hca::ipc::check_limit;
use ferrib_hca::provider::ClientMemory;
use ferrib_hca::{
    Error, ErrorKind, HostMemory, Process, ProcessMemory, ProcessPages, Result, physical_memory,
};

use crate::shared_pages::map_sealed;

/// Linux and VFIO each allow the owner 65,535, for all its clients.
const MAX_MAPPINGS: usize = 4096;

pub(super) struct Memory {
    dma: Dma,
    mappings: BTreeMap<Iova, Arc<DmaMemory>>,
    /// What the client is to map by itself, until it has.
    latest: Option<Iova>,
    /// The client's address space, if it has given that.
    process: Option<Arc<ProcessMemory>>,
}

impl Memory {
    pub fn new(dma: Dma) -> Self {
        Self { dma, mappings: BTreeMap::new(), latest: None, process: None }
    }

    pub fn bytes(&self) -> u64 {
        self.mappings.values().map(|memory| memory.len() as u64).sum()
    }

    pub fn map_file(&mut self, file: &OwnedFd, offset: u64, len: u64) -> Result<Iova> {
        self.check_room(len)?;
        let memory = map_sealed(file, offset, len).and_then(HostMemory::shared);
        Ok(self.add(self.dma.map(memory.map_err(Error::system)?)?))
    }

    /// A software adapter needs `process`, the file of the client's memory.
    pub fn map_pages(
        &mut self,
        process: Option<OwnedFd>,
        (address, len): (u64, u64),
        is_writable: bool,
    ) -> Result<Iova> {
        self.check_room(len)?;
        let is_on_card = process.is_none();
        self.process =
            self.process.take().or(process.map(|it| ProcessMemory::new(it.into()).into()));
        let pages = ProcessPages::around(self.process.clone(), address, len, is_writable);
        let pages = pages.ok_or_else(|| Error::invalid("that is no range of memory"))?;
        let iova = self.add(self.dma.map_process(Arc::new(pages), &AfterTheReply)?);
        self.latest = is_on_card.then_some(iova);
        Ok(iova)
    }

    pub fn note_pinned(&mut self) {
        self.latest = None;
    }

    fn check_room(&self, len: u64) -> Result<()> {
        check_limit(self.mappings.len(), MAX_MAPPINGS, "mappings of memory")?;
        if self.bytes().saturating_add(len) > physical_memory() {
            let text = "a client of a held adapter can map no more memory than the machine has";
            return Err(Error::new(ErrorKind::Exhausted, text));
        }
        Ok(())
    }

    fn add(&mut self, memory: DmaMemory) -> Iova {
        let iova = memory.iova();
        self.mappings.insert(iova, Arc::new(memory));
        iova
    }

    pub fn unmap(&mut self, iova: Iova) -> Result<()> {
        match self.mappings.get(&iova).map(Arc::strong_count) {
            Some(1) => {
                self.mappings.remove(&iova);
                Ok(())
            }
            Some(_) => Err(Error::invalid(format_args!("the memory at {iova} is in use"))),
            None => Err(not_mapped(iova)),
        }
    }

    /// Fails if the firmware has refused to destroy something that reaches it.
    pub fn check(&self) -> Result<()> {
        match self.mappings.values().any(|memory| memory.is_leaked()) {
            true => {
                Err(Error::new(ErrorKind::Refused, "the firmware did not let go of its memory"))
            }
            false => Ok(()),
        }
    }

    /// A client that lives on may yet map its latest IOVA, so no other is ever given that.
    pub fn retire_latest(&self) {
        self.latest.and_then(|iova| self.mappings.get(&iova)).inspect(|memory| memory.leak());
    }
}

impl ClientMemory for Memory {
    fn find(&self, iova: Iova, len: usize) -> Result<(&Arc<DmaMemory>, usize)> {
        let (start, memory) = self.mappings.range(..=iova).next_back().ok_or(not_mapped(iova))?;
        let offset = (iova.0 - start.0) as usize;
        let fits = offset.checked_add(len).is_some_and(|end| end <= memory.len());
        fits.then_some((memory, offset)).ok_or_else(|| not_mapped(iova))
    }
}

fn not_mapped(iova: Iova) -> Error {
    Error::invalid(format_args!("this client has no such memory at {iova}"))
}

/// A client does its part once it has the IOVA.
struct AfterTheReply;

impl Process for AfterTheReply {
    fn fault_in(&self, _: &ProcessPages) -> io::Result<()> {
        Ok(())
    }

    fn map_dma(&self, _: &ProcessPages, _: BorrowedFd<'_>, _: Iova) -> io::Result<()> {
        Ok(())
    }
}
