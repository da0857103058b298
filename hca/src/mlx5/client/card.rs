//! A client on a card. It maps its own page of doorbells, and pins its own memory.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex};

use memmap2::{Advice, MmapOptions, MmapRaw};
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous};

use super::{Attachment, Registers, abort, no_files};
use crate::bus::{Doorbell, Iova};
use crate::dma::{Space, private_pages};
use crate::ipc::verbs::{Call, Handle};
use crate::ipc::{Connection, Parting};
use crate::mlx5::function::{PCI_COMMAND, PCI_COMMAND_MASTER};
use crate::mlx5::layout::ADAPTER_PAGE_LEN;
use crate::mlx5::queue;
use crate::vfio::{PciAddress, map_in};
use crate::{Error, HostMemory, Result, lock, page_size};

pub(super) struct Card {
    owner: Arc<Connection>,
    address: PciAddress,
    /// The system's page around the client's UAR.
    page: MmapRaw,
    offsets: Registers,
    /// Until the adapter is cut off. While anyone has them, no new owner can open it.
    files: Mutex<Option<Files>>,
    /// Held while an IOVA is ours but not yet mapped. The owner remembers one such.
    pinning: Mutex<()>,
}

struct Files {
    device: File,
    container: File,
}

impl Card {
    pub fn new(owner: &Arc<Connection>, offsets: Registers, files: Vec<OwnedFd>) -> Result<Self> {
        let files: [OwnedFd; 2] = files.try_into().map_err(|_| no_files())?;
        let [device, container] = files.map(File::from);
        let start = offsets.doorbells - offsets.doorbells % page_size() as u64;
        let page = MmapOptions::new().offset(start).len(page_size()).map_raw(&device);
        let page = page.and_then(|page| page.advise(Advice::DontFork).map(|()| page));
        Ok(Self {
            owner: owner.clone(),
            address: owner.adapter().parse().map_err(Error::invalid)?,
            page: page.map_err(|error| Error::system(error).during("mapping its doorbells"))?,
            offsets,
            files: Mutex::new(Some(Files { device, container })),
            pinning: Mutex::default(),
        })
    }

    /// `address` says how the owner is to align the IOVA.
    fn pin(&self, memory: &HostMemory, address: u64) -> Result<Iova> {
        let len = memory.size() as u64;
        let is_writable = memory.is_writable();
        let _pinning = lock(&self.pinning);
        let iova = self.owner.call(0, &Call::MapPages { address, len, is_writable })?;
        let pinned = lock(&self.files).as_ref().map(|files| {
            // SAFETY: a `Mapping` keeps the memory until `unmap`, which does not fail.
            unsafe { map_in(&files.container, self.address, iova, memory) }.map_err(Error::system)
        });
        let pinned = pinned.unwrap_or_else(|| Err(self.owner.fail("it was cut off")));
        self.owner.post(0, &Call::Pinned);
        pinned.map(|()| iova).inspect_err(|_| _ = self.unmap(iova, true))
    }

    /// Takes away the function's right to DMA. Reading it back also flushes its writes.
    fn stop_dma(&self, device: &File) -> io::Result<()> {
        let offset = self.offsets.config + PCI_COMMAND as u64;
        let read = || {
            let mut bytes = [0; 2];
            device.read_exact_at(&mut bytes, offset).map(|()| u16::from_le_bytes(bytes))
        };
        device.write_all_at(&(read()? & !PCI_COMMAND_MASTER).to_le_bytes(), offset)?;
        match read()? {
            // A function that has left the bus can return only through a reset.
            bits if bits == u16::MAX || bits & PCI_COMMAND_MASTER == 0 => Ok(()),
            _ => Err(io::Error::other("it stays a bus master")),
        }
    }
}

impl Space for Card {
    fn allocate(&self, len: usize, _align: usize) -> Result<(Iova, Arc<HostMemory>)> {
        let memory = Arc::new(private_pages(len)?);
        Ok((self.pin(&memory, 0)?, memory))
    }

    fn map(&self, memory: &Arc<HostMemory>, _align: usize) -> Result<Iova> {
        self.pin(memory, memory.start().addr().get() as u64)
    }

    fn unmap(&self, iova: Iova, _may_reuse: bool) -> Result<()> {
        super::unmap(&self.owner, iova);
        Ok(())
    }
}

impl Attachment for Card {
    fn registers(self: Arc<Self>, _queue: Option<Handle>) -> queue::Registers {
        let within = self.offsets.doorbells as usize % page_size() / ADAPTER_PAGE_LEN;
        let uar = NonNull::new(self.page.as_mut_ptr().wrapping_add(within * ADAPTER_PAGE_LEN));
        // SAFETY: the UAR lies in `page`, which `self` keeps mapped to one thing or another.
        unsafe { queue::Registers::of_client(uar, self) }
    }

    fn cut_off(&self, parting: Parting) {
        let Some(Files { device, .. }) = lock(&self.files).take() else { return };
        // Without its owner the function is of no use to any other client either.
        if parting != Parting::Released
            && let Err(error) = self.stop_dma(&device)
        {
            abort(&self.owner, error);
        }
        let rights = ProtFlags::READ | ProtFlags::WRITE;
        let flags = MapFlags::PRIVATE | MapFlags::FIXED;
        // SAFETY: this replaces our own mapping in one step, and doorbells are only ever written.
        let replaced =
            unsafe { mmap_anonymous(self.page.as_mut_ptr().cast(), page_size(), rights, flags) };
        if let Err(error) = replaced {
            abort(&self.owner, error);
        }
    }
}

impl Doorbell for Card {
    /// Every doorbell is a store to the page.
    fn write64(&self, _offset: usize, _value: [u8; 8]) {}
}
