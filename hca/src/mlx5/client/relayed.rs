//! A client on a software adapter. It shares its memory with the owner, who rings its doorbells.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Mutex};

use memmap2::{MmapOptions, MmapRaw};
use rustix::fs::{FallocateFlags, MemfdFlags, SealFlags, fallocate, fcntl_add_seals, memfd_create};
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap};
use rustix::process::{Resource, getrlimit};

use super::{Attachment, abort, no_files};
use crate::bus::{Doorbell, Iova};
use crate::dma::{FreeList, Space};
use crate::ipc::doorbells::Doorbells;
use crate::ipc::verbs::{Call, Handle};
use crate::ipc::{Connection, Parting};
use crate::mlx5::layout::uar;
use crate::mlx5::queue::Registers;
use crate::{Error, ErrorKind, HostMemory, Result, lock, page_size, physical_memory};

pub(super) struct Relayed {
    owner: Arc<Connection>,
    doorbells: MmapRaw,
    /// All that is allocated lies in this one file.
    file: File,
    unused: Mutex<FreeList>,
    mapped: Mutex<BTreeMap<Iova, Pages>>,
}

/// With their offset in the file, unless they are the program's own.
type Pages = (Arc<HostMemory>, Option<u64>);

impl Relayed {
    pub fn new(owner: &Arc<Connection>, mut files: Vec<OwnedFd>) -> Result<Self> {
        let doorbells = files.pop().ok_or_else(no_files)?;
        let create = || -> io::Result<_> {
            let file = memfd_create("ferrib-dma", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
            fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::SEAL)?;
            Ok((file.into(), MmapOptions::new().len(page_size()).map_raw(&doorbells)?))
        };
        let (file, doorbells) = create().map_err(Error::system)?;
        let mut unused = FreeList::default();
        // Beyond that limit the kernel would send a signal.
        unused.give(0..getrlimit(Resource::Fsize).current.unwrap_or(i64::MAX as u64));
        let unused = Mutex::new(unused);
        Ok(Self { owner: owner.clone(), doorbells, file, unused, mapped: Mutex::default() })
    }

    fn doorbells(&self) -> &Doorbells {
        // SAFETY: `doorbells` is a page, and lives as long as `self`.
        unsafe { Doorbells::in_page(self.doorbells.as_ptr()) }
    }

    /// The pages are taken now, so that they count against this process and none is lacking later.
    fn share(&self, offset: u64, len: u64) -> Result<(Iova, Arc<HostMemory>)> {
        let iova_of = |memory| {
            let call = Call::MapFile { offset, len };
            Ok((self.owner.call_with(0, &call, Some(self.file.as_fd()))?.0, Arc::new(memory)))
        };
        let create = || {
            // First, since qemu-user maps nothing past a file's end when its pages are larger.
            rustix::io::retry_on_intr(|| {
                fallocate(&self.file, FallocateFlags::empty(), offset, len)
            })?;
            let mapping =
                MmapOptions::new().offset(offset).len(len as usize).map_raw(&self.file)?;
            mapping.advise(memmap2::Advice::DontFork)?;
            HostMemory::own(mapping)
        };
        create().map_err(|error| Error::new(ErrorKind::Exhausted, error)).and_then(iova_of)
    }

    fn release(&self, offset: u64, len: u64) {
        // An owner that was only stopped may yet send from these pages, and must not send zeros.
        if self.owner.check().is_err() {
            return;
        }
        // Only a hole reads as zeros again.
        let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        if fallocate(&self.file, flags, offset, len).is_ok() {
            lock(&self.unused).give(offset..offset + len);
        }
    }

    /// Gives this process its own copy of shared pages, at the same addresses.
    fn unshare(&self, memory: &HostMemory, offset: u64) -> io::Result<()> {
        let start = memory.start().as_ptr().cast();
        let rights = ProtFlags::READ | ProtFlags::WRITE;
        let flags = MapFlags::PRIVATE | MapFlags::FIXED;
        // SAFETY: this replaces our own mapping, in one step, by one that has the same bytes.
        unsafe {
            mmap(start, memory.size(), rights, flags, &self.file, offset)?;
            Ok(madvise(start, memory.size(), Advice::LinuxPopulateWrite)?)
        }
    }
}

impl Space for Relayed {
    fn allocate(&self, len: usize, _align: usize) -> Result<(Iova, Arc<HostMemory>)> {
        let len = (len as u64).checked_next_multiple_of(page_size() as u64).unwrap_or(u64::MAX);
        let offset = (len <= physical_memory()).then(|| lock(&self.unused).take(len, 1)).flatten();
        let offset = offset.ok_or_else(|| {
            Error::new(ErrorKind::Exhausted, "that is more than this machine or `ulimit -f` allows")
        })?;
        let (iova, memory) = self.share(offset, len).inspect_err(|_| self.release(offset, len))?;
        lock(&self.mapped).insert(iova, (memory.clone(), Some(offset)));
        Ok((iova, memory))
    }

    fn map(&self, memory: &Arc<HostMemory>, _align: usize) -> Result<Iova> {
        let file = File::options().read(true).write(true).open("/proc/thread-self/mem");
        let file = file.map_err(|error| Error::system(error).during("opening its own memory"))?;
        let call = Call::MapPages {
            address: memory.start().addr().get() as u64,
            len: memory.size() as u64,
            is_writable: memory.is_writable(),
        };
        let (iova, _) = self.owner.call_with(0, &call, Some(file.as_fd()))?;
        lock(&self.mapped).insert(iova, (memory.clone(), None));
        Ok(iova)
    }

    fn unmap(&self, iova: Iova, _may_reuse: bool) -> Result<()> {
        // The owner may give the address to another thread as soon as it is free.
        let mapping = lock(&self.mapped).get(&iova).cloned();
        super::unmap(&self.owner, iova);
        let Some((memory, offset)) = mapping else { return Ok(()) };
        let is_same = |_: &Iova, (kept, _): &mut Pages| Arc::ptr_eq(kept, &memory);
        lock(&self.mapped).extract_if(iova..=iova, is_same).for_each(drop);
        offset.inspect(|&offset| self.release(offset, memory.size() as u64));
        Ok(())
    }
}

impl Attachment for Relayed {
    fn registers(self: Arc<Self>, queue: Option<Handle>) -> Registers {
        let marks = QueueMarks { relayed: self, handle: queue.map(|handle| handle as u32) };
        // SAFETY: nothing is mapped.
        unsafe { Registers::of_client(None, Arc::new(marks)) }
    }

    /// The adapter has died with its owner, but may run again with one that is only stopped.
    fn cut_off(&self, parting: Parting) {
        for (memory, offset) in lock(&self.mapped).values().filter(|_| parting == Parting::Silent) {
            match offset.map(|offset| self.unshare(memory, offset)) {
                Some(Err(error)) => abort(&self.owner, error),
                None if memory.is_writable() => abort(&self.owner, "its owner does not answer"),
                // It may yet be read, so its owner never gets it back.
                None => std::mem::forget(memory.clone()),
                Some(Ok(())) => {}
            }
        }
    }
}

/// One queue's doorbell.
struct QueueMarks {
    relayed: Arc<Relayed>,
    handle: Option<u32>,
}

impl Doorbell for QueueMarks {
    /// The queue's doorbell record says all that the value would.
    fn write64(&self, offset: usize, _value: [u8; 8]) {
        let doorbells = self.relayed.doorbells();
        if offset == uar::CQ_ARM {
            doorbells.note_arming();
        }
        self.handle.inspect(|&handle| doorbells.ring(handle));
    }

    fn progress(&self) {
        self.relayed.doorbells().note_empty_poll(self.handle);
    }
}
