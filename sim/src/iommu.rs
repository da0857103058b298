//! The adapter's only way to host memory: I/O virtual addresses, checked and translated.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::fmt;
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};

use ferrib_hca::{HostMemory, ProcessPages};

/// Faults beyond this many are not kept until the log has been taken.
const FAULT_LOG_LIMIT: usize = 64;

/// What a mapping permits, or what a transfer needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// The adapter reads host memory.
    Read = 1,
    /// The adapter writes host memory.
    Write = 2,
    /// Both.
    ReadWrite = 3,
}

impl Access {
    #[inline]
    fn allows(self, wanted: Access) -> bool {
        self as u8 & wanted as u8 == wanted as u8
    }
}

/// A transfer that the IOMMU or the PCI bridge blocked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Fault {
    iova: u64,
    access: Access,
    cause: &'static str,
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let verb = if self.access == Access::Read { "read" } else { "write" };
        write!(f, "DMA {verb} at IOVA {:#x} was blocked: {}", self.iova, self.cause)
    }
}

/// Why a range could not be mapped or unmapped.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("cannot {operation} {len:#x} bytes at IOVA {iova:#x}: {cause}")]
pub struct MapError {
    operation: &'static str,
    iova: u64,
    len: u64,
    cause: &'static str,
}

impl From<MapError> for std::io::Error {
    fn from(error: MapError) -> Self {
        Self::new(std::io::ErrorKind::InvalidInput, error)
    }
}

/// A remembered translation: a run of addresses, in any address space, that is contiguous in
/// host memory. It lapses by itself when the IOMMU that made it withdraws any mapping.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Window {
    start: u64,
    len: u64,
    host: NonNull<u8>,
    generation: u64,
    access: Access,
}

// SAFETY: the pointer names shared DMA memory, which belongs to no thread.
unsafe impl Send for Window {}

impl Default for Window {
    fn default() -> Self {
        Self { start: 0, len: 0, host: NonNull::dangling(), generation: 0, access: Access::Read }
    }
}

impl Window {
    /// The host address of `address`, and how many bytes follow it in this window. Those bytes
    /// stay mapped for as long as `iommu` is not changed.
    #[inline(always)]
    pub(crate) fn at(&self, iommu: &Iommu, address: u64, wanted: Access) -> Option<(*mut u8, u64)> {
        let offset = address.wrapping_sub(self.start);
        let valid =
            offset < self.len && self.generation == iommu.generation && self.access.allows(wanted);
        // SAFETY: the offset lies within the window, and so within one live mapping.
        valid.then(|| (unsafe { self.host.as_ptr().add(offset as usize) }, self.len - offset))
    }

    /// This window as seen from an address space in which `iova` is called `address`, cut to at
    /// most `before` bytes ahead of that point and `after` bytes from it on.
    pub(crate) fn relocated(&self, iova: u64, address: u64, before: u64, after: u64) -> Self {
        let offset = iova.wrapping_sub(self.start).min(self.len);
        let before = before.min(offset);
        Self {
            start: address.wrapping_sub(before),
            len: before + after.min(self.len - offset),
            // SAFETY: `before <= offset <= len`, so this stays within the window's mapping.
            host: unsafe { self.host.add((offset - before) as usize) },
            ..*self
        }
    }
}

/// What can be mapped.
pub enum Memory {
    /// Pages of this process.
    Host(Arc<HostMemory>),
    /// Pages of another. No window shows them, and each copy takes a system call.
    Process(Arc<ProcessPages>),
}

impl From<Arc<HostMemory>> for Memory {
    fn from(memory: Arc<HostMemory>) -> Self {
        Self::Host(memory)
    }
}

impl Memory {
    pub(crate) fn len(&self) -> u64 {
        match self {
            Self::Host(memory) => memory.size() as u64,
            Self::Process(pages) => pages.size(),
        }
    }

    fn address(&self) -> u64 {
        match self {
            Self::Host(memory) => memory.start().as_ptr() as u64,
            Self::Process(pages) => pages.address(),
        }
    }
}

struct Mapping {
    memory: Memory,
    access: Access,
}

impl Mapping {
    fn len(&self) -> u64 {
        self.memory.len()
    }
}

/// One function's DMA address space. It keeps mapped memory alive.
#[derive(Default)]
pub(crate) struct Iommu {
    mappings: BTreeMap<u64, Mapping>,
    bus_master: bool,
    /// Moves on whenever something stops being reachable.
    generation: u64,
    recent: Cell<Window>,
    faults: RefCell<Vec<Fault>>,
}

impl Iommu {
    /// Makes `memory` reachable at `iova`.
    pub(crate) fn map(
        &mut self,
        iova: u64,
        memory: impl Into<Memory>,
        access: Access,
    ) -> Result<(), MapError> {
        let memory = memory.into();
        let len = memory.len();
        let error = |cause| MapError { operation: "map", iova, len, cause };
        let end = iova.checked_add(len).ok_or(error("the range wraps around"))?;
        if len == 0 || !(iova | len | memory.address()).is_multiple_of(4096) {
            return Err(error("the range is not a whole number of 4 KiB pages"));
        }
        if self.containing(end - 1).is_some() || self.mappings.range(iova..end).next().is_some() {
            return Err(error("part of the range is already mapped"));
        }
        self.mappings.insert(iova, Mapping { memory, access });
        Ok(())
    }

    /// Withdraws every mapping in the range, which may hold holes but must split no mapping.
    pub(crate) fn unmap(&mut self, iova: u64, len: u64) -> Result<(), MapError> {
        let end = iova.saturating_add(len);
        if [iova, end].iter().any(|&edge| self.containing(edge).is_some_and(|(at, _)| at != edge)) {
            let cause = "the range covers only part of a mapping";
            return Err(MapError { operation: "unmap", iova, len, cause });
        }
        self.generation += 1;
        self.mappings.extract_if(iova..end, |_, _| true).for_each(drop);
        Ok(())
    }

    /// Follows the Bus Master bit of the PCI command register.
    pub(crate) fn set_bus_master(&mut self, enabled: bool) {
        self.generation += 1;
        self.bus_master = enabled;
    }

    pub(crate) fn is_bus_master(&self) -> bool {
        self.bus_master
    }

    /// The faults since the last call, oldest first.
    pub(crate) fn take_faults(&self) -> Vec<Fault> {
        self.faults.take()
    }

    /// The whole mapping around `iova`, if it permits `wanted`.
    pub(crate) fn window(&self, iova: u64, wanted: Access) -> Result<Window, Fault> {
        if self.recent.get().at(self, iova, wanted).is_none() {
            self.recent.set(self.look_up(iova, wanted)?);
        }
        Ok(self.recent.get())
    }

    /// The pages of another process that are mapped at `iova` and permit `wanted`, and how far into
    /// them that is.
    pub(crate) fn process_pages(
        &self,
        iova: u64,
        wanted: Access,
    ) -> Option<(&Arc<ProcessPages>, u64)> {
        let (start, mapping) = self.containing(iova)?;
        let Memory::Process(pages) = &mapping.memory else { return None };
        (self.bus_master && mapping.access.allows(wanted)).then_some((pages, iova - start))
    }

    /// Whether another process answers for what is at `iova`.
    pub(crate) fn is_shared(&self, iova: u64) -> bool {
        let memory = self.containing(iova).map(|(_, mapping)| &mapping.memory);
        matches!(memory, Some(Memory::Host(memory)) if memory.is_shared())
    }

    /// Copies host memory into `bytes`.
    pub(crate) fn read(&self, iova: u64, bytes: &mut [u8]) -> Result<(), Fault> {
        let target = bytes.as_mut_ptr();
        self.each_run(iova, bytes.len(), Access::Read, |host, done, len| {
            // SAFETY: the run is mapped, and `done + len` is within `bytes`, which is private.
            unsafe { ptr::copy_nonoverlapping(host, target.add(done), len) }
        })?;
        fence(Ordering::Acquire);
        Ok(())
    }

    /// Copies `bytes` to host memory, after everything written before.
    pub(crate) fn write(&self, iova: u64, bytes: &[u8]) -> Result<(), Fault> {
        fence(Ordering::Release);
        self.each_run(iova, bytes.len(), Access::Write, |host, done, len| {
            // SAFETY: the run is mapped, and `done + len` is within `bytes`, which is private.
            unsafe { ptr::copy_nonoverlapping(bytes.as_ptr().add(done), host, len) }
        })
    }

    fn each_run(
        &self,
        iova: u64,
        len: usize,
        wanted: Access,
        mut copy: impl FnMut(*mut u8, usize, usize),
    ) -> Result<(), Fault> {
        let mut done = 0;
        while done < len {
            let at = iova.wrapping_add(done as u64);
            let run = self.window(at, wanted)?.at(self, at, wanted);
            let (host, room) = run.ok_or_else(|| self.fault(at, wanted, "it is not mapped"))?;
            let run = room.min((len - done) as u64) as usize;
            copy(host, done, run);
            done += run;
        }
        Ok(())
    }

    fn look_up(&self, iova: u64, wanted: Access) -> Result<Window, Fault> {
        let fault = |cause| self.fault(iova, wanted, cause);
        if !self.bus_master {
            return Err(fault("bus mastering is off"));
        }
        let (start, mapping) = self.containing(iova).ok_or_else(|| fault("it is not mapped"))?;
        if !mapping.access.allows(wanted) {
            return Err(fault("the mapping forbids it"));
        }
        let Memory::Host(memory) = &mapping.memory else { return Ok(Window::default()) };
        let host = memory.start();
        let len = mapping.len();
        let access = mapping.access;
        Ok(Window { start, len, host, generation: self.generation, access })
    }

    fn containing(&self, iova: u64) -> Option<(u64, &Mapping)> {
        let (&start, mapping) = self.mappings.range(..=iova).next_back()?;
        (iova - start < mapping.len()).then_some((start, mapping))
    }

    #[cold]
    fn fault(&self, iova: u64, access: Access, cause: &'static str) -> Fault {
        let fault = Fault { iova, access, cause };
        tracing::warn!("{fault}");
        let mut log = self.faults.borrow_mut();
        if log.len() < FAULT_LOG_LIMIT {
            log.push(fault);
        }
        fault
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with_pages(pages: &[(u64, Access)]) -> Iommu {
        let mut iommu = Iommu::default();
        iommu.set_bus_master(true);
        for &(iova, access) in pages {
            iommu.map(iova, Arc::new(HostMemory::anonymous(4096).unwrap()), access).unwrap();
        }
        iommu
    }

    #[test]
    fn a_transfer_crosses_adjacent_mappings_and_faults_at_a_hole() {
        let iommu = with_pages(&[(0x1000, Access::ReadWrite), (0x2000, Access::ReadWrite)]);
        iommu.write(0x1ffe, b"abcd").unwrap();
        let mut bytes = [0; 2];
        iommu.read(0x2000, &mut bytes).unwrap();
        assert_eq!(&bytes, b"cd");
        let fault = iommu.write(0x2fff, b"xy").unwrap_err();
        assert_eq!(fault.to_string(), "DMA write at IOVA 0x3000 was blocked: it is not mapped");
        assert_eq!(iommu.take_faults(), [fault]);
    }

    #[test]
    fn permissions_and_bus_mastering_gate_every_transfer() {
        let mut iommu = with_pages(&[(0x1000, Access::Read)]);
        iommu.read(0x1000, &mut [0]).unwrap();
        assert_eq!(iommu.write(0x1000, &[1]).unwrap_err().cause, "the mapping forbids it");
        iommu.set_bus_master(false);
        assert_eq!(iommu.read(0x1000, &mut [0]).unwrap_err().cause, "bus mastering is off");
    }

    #[test]
    fn a_window_lapses_when_its_mapping_goes() {
        let mut iommu = with_pages(&[(0x1000, Access::Read), (0x3000, Access::Read)]);
        let window = iommu.window(0x1800, Access::Read).unwrap().relocated(0x1800, 100, 16, 8);
        assert_eq!(window.at(&iommu, 84, Access::Read).map(|run| run.1), Some(24));
        assert!([83, 108].iter().all(|&at| window.at(&iommu, at, Access::Read).is_none()));
        assert!(iommu.unmap(0x1800, 0x4000).is_err(), "that would split a mapping");
        iommu.unmap(0, u64::MAX).unwrap();
        assert!(window.at(&iommu, 100, Access::Read).is_none());
        assert!(iommu.read(0x3000, &mut [0]).is_err());
    }

    #[test]
    fn overlapping_mappings_are_refused() {
        let mut iommu = with_pages(&[(0x2000, Access::Read)]);
        let memory = Arc::new(HostMemory::anonymous(0x3000).unwrap());
        assert!(iommu.map(0x1000, memory, Access::Read).is_err());
    }
}
