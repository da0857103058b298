//! Memory that a device can reach.
//!
//! VFIO allows 65,535 mappings and pins every page of each, so small pieces share chunks.

mod free_list;
mod mapping;
mod memcheck;

use std::any::Any;
use std::fmt;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

pub(crate) use free_list::FreeList;
use mapping::{BusSpace, HUGE_PAGE_LEN, Mapping};
pub(crate) use mapping::{Space, private_pages};
use memcheck::Bytes;
use rustix::mm::{Advice, madvise};

use crate::bus::{Bus, Iova};
use crate::error::during;
use crate::{Error, HostMemory, Process, ProcessPages, Result, lock};

const CHUNK_LEN: usize = HUGE_PAGE_LEN;
/// Anything larger gets a mapping of its own.
const LARGEST_PIECE: usize = CHUNK_LEN / 4;
/// No two pieces share a cache line.
const PIECE_UNIT: usize = 64;

/// What the IOMMU lets a device do to a mapping, whatever the keys to it say.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rights {
    /// Read it.
    Read,
    /// Read and write it.
    ReadWrite,
}

/// Hands out one function's DMA memory. Clones share it.
#[derive(Clone)]
pub struct Dma(Arc<Pool>);

struct Pool {
    space: Arc<dyn Space>,
    chunks: Mutex<Vec<Chunk>>,
    /// Mappings that were leaked. They go when the device is closed.
    leaked: Mutex<Vec<Mapping>>,
}

struct Chunk {
    mapping: Mapping,
    free: FreeList,
    /// Nothing from here on has been handed out, so it is zero without being touched.
    fresh: u64,
}

impl Chunk {
    fn new(mapping: Mapping) -> Self {
        let mut free = FreeList::default();
        free.give(mapping.addresses());
        memcheck::mark(mapping.memory.start(), mapping.memory.size(), Bytes::Free);
        Self { fresh: mapping.iova.0, mapping, free }
    }

    fn take(&mut self, len: usize, align: usize) -> Option<(NonNull<u8>, Iova)> {
        let len = len.next_multiple_of(PIECE_UNIT) as u64;
        let iova = self.free.take(len, align.max(PIECE_UNIT) as u64)?;
        let used_before = self.fresh.saturating_sub(iova).min(len);
        self.fresh = self.fresh.max(iova + len);
        // SAFETY: the free list holds only addresses of this mapping, and a piece is on it only
        // while neither the process nor the device uses it.
        let start = unsafe {
            let start = self.mapping.memory.start().add((iova - self.mapping.iova.0) as usize);
            memcheck::mark(start, len as usize, Bytes::InUse);
            start.write_bytes(0, used_before as usize);
            start
        };
        Some((start, Iova(iova)))
    }
}

impl Dma {
    /// An allocator that has mapped nothing yet.
    pub fn new(bus: Arc<dyn Bus>) -> Self {
        Self::in_space(Arc::new(BusSpace::new(bus)))
    }

    pub(crate) fn in_space(space: Arc<dyn Space>) -> Self {
        Self(Arc::new(Pool { space, chunks: Mutex::default(), leaked: Mutex::default() }))
    }

    /// `len` zeroed bytes, contiguous for the device, at an IOVA that is a multiple of `align`.
    ///
    /// `align` is a power of two. The pointer is aligned likewise, up to the page size. The rest
    /// of the last cache line belongs to nothing else.
    pub fn alloc(&self, len: usize, align: usize) -> Result<DmaMemory> {
        during(format_args!("allocating {len} bytes of DMA memory"), || {
            if len.max(align) <= LARGEST_PIECE {
                return self.suballocate(len, align);
            }
            let mapping = Mapping::allocate(&self.0.space, len.max(1), align)?;
            Ok(self.memory(mapping.memory.start(), mapping.iova, len, Origin::Own(mapping)))
        })
    }

    /// Has the IOMMU keep the device out of all memory, for good.
    pub(crate) fn shut(&self) -> Result<()> {
        self.0.space.shut()
    }

    fn suballocate(&self, len: usize, align: usize) -> Result<DmaMemory> {
        let mut chunks = lock(&self.0.chunks);
        loop {
            let piece = chunks.iter_mut().rev().find_map(|chunk| chunk.take(len.max(1), align));
            if let Some((start, iova)) = piece {
                return Ok(self.memory(start, iova, len, Origin::Chunk));
            }
            chunks.push(Chunk::new(Mapping::allocate(&self.0.space, CHUNK_LEN, CHUNK_LEN)?));
        }
    }

    /// Lets the device reach memory that the caller owns, and the rest of the pages that it is in.
    ///
    /// # Safety
    ///
    /// Those pages must stay mapped, and allow what `rights` do, until the result is dropped.
    pub unsafe fn map_foreign(
        &self,
        start: NonNull<u8>,
        len: usize,
        rights: Rights,
    ) -> Result<DmaMemory> {
        // SAFETY: the caller answers for the pages.
        unsafe { self.map_owned(start, len, rights, Arc::new(())) }
    }

    /// The same, and keeps `owner` until the device cannot reach the pages, even if that is never.
    ///
    /// # Safety
    ///
    /// They must stay mapped, and allow what `rights` do, until the result or `owner` is dropped.
    pub unsafe fn map_owned(
        &self,
        start: NonNull<u8>,
        len: usize,
        rights: Rights,
        owner: Arc<dyn Any + Send + Sync>,
    ) -> Result<DmaMemory> {
        during(format_args!("mapping {len} bytes at {start:p} for DMA"), || {
            let page = crate::page_size();
            let offset = start.addr().get() % page;
            let pages_len = len.checked_add(offset).and_then(|n| n.checked_next_multiple_of(page));
            let first_page = NonNull::new(start.as_ptr().wrapping_sub(offset));
            let (Some(first_page), Some(pages_len), 1..) = (first_page, pages_len, len) else {
                return Err(Error::invalid("that is no range of memory"));
            };
            // SAFETY: the range is whole pages, which the caller keeps while the mapping lives.
            let pages = unsafe {
                match rights {
                    Rights::Read => HostMemory::foreign_read_only(first_page, pages_len),
                    Rights::ReadWrite => HostMemory::foreign(first_page, pages_len),
                }
            };
            let mapping = Mapping::of(&self.0.space, pages.keeping(owner))?;
            let memory = self.memory(start, mapping.iova + offset, len, Origin::Foreign(mapping));
            // Others may be reading those that are read-only, in a child too.
            if rights == Rights::ReadWrite {
                memory.advise_whole_pages(Advice::LinuxDontFork);
            }
            Ok(memory)
        })
    }

    /// Lets the device reach all of `memory`.
    pub fn map(&self, memory: HostMemory) -> Result<DmaMemory> {
        let len = memory.size();
        let mapping = during(format_args!("mapping {len} bytes for DMA"), || {
            Mapping::of(&self.0.space, memory)
        })?;
        Ok(self.memory(mapping.memory.start(), mapping.iova, len, Origin::Own(mapping)))
    }

    /// Lets the device reach pages of another process. The result has no address in this one.
    pub fn map_process(
        &self,
        pages: Arc<ProcessPages>,
        process: &dyn Process,
    ) -> Result<DmaMemory> {
        let len = pages.size() as usize;
        let operation = format!("mapping {len} bytes at {:#x} for DMA", pages.address());
        let iova = during(operation, || self.0.space.map_process(pages.clone(), process))?;
        let mapping = Mapping::new(&self.0.space, iova, pages);
        Ok(self.memory(NonNull::dangling(), mapping.iova, len, Origin::Process(mapping)))
    }

    fn memory(&self, start: NonNull<u8>, iova: Iova, len: usize, origin: Origin) -> DmaMemory {
        DmaMemory { start, iova, len, origin, leaked: AtomicBool::new(false), dma: self.clone() }
    }

    fn return_piece(&self, start: NonNull<u8>, iova: Iova, len: usize) {
        let len = len.max(1).next_multiple_of(PIECE_UNIT);
        memcheck::mark(start, len, Bytes::Free);
        let mut chunks = lock(&self.0.chunks);
        let holds = |chunk: &Chunk| chunk.mapping.addresses().contains(&iova.0);
        let Some(index) = chunks.iter().position(holds) else { return };
        let chunk = &mut chunks[index];
        chunk.free.give(iova.0..(iova + len).0);
        // The newest chunk stays, or a piece that comes and goes would map it every time.
        if chunk.free.is_exactly(chunk.mapping.addresses()) && index + 1 < chunks.len() {
            chunks.remove(index);
        }
    }
}

enum Origin {
    Chunk,
    Own(Mapping),
    Foreign(Mapping),
    Process(Mapping<Arc<ProcessPages>>),
    Part(Arc<DmaMemory>),
}

/// Bytes that the device can reach until this is dropped.
pub struct DmaMemory {
    start: NonNull<u8>,
    iova: Iova,
    len: usize,
    origin: Origin,
    leaked: AtomicBool,
    dma: Dma,
}

// SAFETY: the bytes belong to no thread, and are reached only through raw pointers.
unsafe impl Send for DmaMemory {}
// SAFETY: as for `Send`.
unsafe impl Sync for DmaMemory {}

impl DmaMemory {
    /// The first byte, for this process. It is dangling if the bytes are another's.
    #[inline]
    pub fn start(&self) -> NonNull<u8> {
        self.start
    }

    /// The first byte, for the device.
    #[inline]
    pub fn iova(&self) -> Iova {
        self.iova
    }

    /// The size in bytes.
    #[inline]
    #[allow(clippy::len_without_is_empty)]
    pub fn len(&self) -> usize {
        self.len
    }

    /// What the device may do to it.
    pub fn rights(&self) -> Rights {
        match &self.origin {
            Origin::Foreign(mapping) if !mapping.memory.is_writable() => Rights::Read,
            Origin::Process(mapping) if !mapping.memory.is_writable() => Rights::Read,
            Origin::Part(whole) => whole.rights(),
            _ => Rights::ReadWrite,
        }
    }

    /// The `len` bytes at `offset`, which keep the whole. Panics unless they lie within.
    pub(crate) fn part(self: &Arc<Self>, offset: usize, len: usize) -> Self {
        assert!(offset <= self.len && len <= self.len - offset, "outside the DMA memory");
        let start = if self.is_here() { self.at(offset, len) } else { self.start };
        self.dma.memory(start, self.iova + offset, len, Origin::Part(self.clone()))
    }

    /// Whether this process can reach it.
    pub(crate) fn is_here(&self) -> bool {
        match &self.origin {
            Origin::Process(_) => false,
            Origin::Part(whole) => whole.is_here(),
            _ => true,
        }
    }

    /// Whether its IOVAs are those of `dma`'s device.
    pub(crate) fn is_from(&self, dma: &Dma) -> bool {
        Arc::ptr_eq(&self.dma.0, &dma.0)
    }

    /// Says that the device may never let go, so that these addresses are never used again.
    pub fn leak(&self) {
        self.leaked.store(true, Ordering::Relaxed);
    }

    /// Whether [`leak`](Self::leak) has been called on it, or on a part.
    pub fn is_leaked(&self) -> bool {
        self.leaked.load(Ordering::Relaxed)
    }

    /// Says whether children inherit the pages of foreign memory.
    ///
    /// A page that also holds other data is left alone, since a child may need that. So is memory
    /// for which the kernel refuses, such as part of a huge page.
    fn advise_whole_pages(&self, advice: Advice) {
        let page = crate::page_size();
        let before = self.start.align_offset(page);
        let len = self.len.saturating_sub(before) / page * page;
        if len > 0 {
            // SAFETY: advice about forking changes nothing that this process sees.
            _ = unsafe { madvise(self.at(before, len).as_ptr().cast(), len, advice) };
        }
    }

    /// Where the `len` bytes at `offset` are. Panics unless they lie within.
    pub(crate) fn at(&self, offset: usize, len: usize) -> NonNull<u8> {
        assert!(offset <= self.len && len <= self.len - offset, "outside the DMA memory");
        assert!(self.is_here(), "the memory is another process's");
        // SAFETY: the offset is within the allocation, as just checked.
        unsafe { self.start.add(offset) }
    }

    /// Copies bytes in, for the driver, which alone uses this memory and has not handed it over.
    pub(crate) fn write(&self, offset: usize, bytes: &[u8]) {
        // SAFETY: `at` checks the range, and no reference spans DMA memory.
        unsafe { self.at(offset, bytes.len()).as_ptr().copy_from(bytes.as_ptr(), bytes.len()) }
    }

    /// Copies bytes out that the device has finished with.
    pub(crate) fn read(&self, offset: usize, bytes: &mut [u8]) {
        // SAFETY: as for `write`.
        unsafe { self.at(offset, bytes.len()).as_ptr().copy_to(bytes.as_mut_ptr(), bytes.len()) }
    }

    /// Reads a byte that the device may be writing.
    pub(crate) fn load(&self, offset: usize) -> u8 {
        // SAFETY: as for `write`.
        unsafe { self.at(offset, 1).read_volatile() }
    }

    /// Writes a byte that the device may be reading.
    pub(crate) fn store(&self, offset: usize, byte: u8) {
        // SAFETY: as for `write`.
        unsafe { self.at(offset, 1).write_volatile(byte) }
    }
}

impl Drop for DmaMemory {
    fn drop(&mut self) {
        let leaked = *self.leaked.get_mut();
        match std::mem::replace(&mut self.origin, Origin::Chunk) {
            Origin::Chunk if !leaked => self.dma.return_piece(self.start, self.iova, self.len),
            // The other process will reuse it, whatever this one does.
            Origin::Own(mut mapping) if mapping.memory.is_shared() => {
                mapping.reuse_addresses = !leaked;
            }
            Origin::Own(mapping) if leaked => lock(&self.dma.0.leaked).push(mapping),
            Origin::Foreign(mut mapping) => {
                // Its owner is about to reuse it, so the IOMMU must keep the device out.
                mapping.reuse_addresses = !leaked;
                let pages = mapping.memory.clone();
                drop(mapping);
                if pages.is_writable() {
                    self.advise_whole_pages(Advice::LinuxDoFork);
                }
            }
            Origin::Process(mut mapping) => mapping.reuse_addresses = !leaked,
            Origin::Part(whole) if leaked => whole.leak(),
            Origin::Chunk | Origin::Own(_) | Origin::Part(_) => {}
        }
    }
}

impl fmt::Debug for DmaMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "DmaMemory({} bytes at {})", self.len, self.iova)
    }
}
