//! Memory keys: who may reach which bytes, and where those lie.

use std::ops::RangeInclusive;
use std::sync::Arc;

use ferrib_hca::ProcessPages;
use ferrib_hca::mlx5::layout::{ANY_QP, Mkc};

use super::copy::Copier;
use super::limits;
use super::span::{Sink, Source};
use super::staging::{Landing, Staging};
use super::table::Table;
use crate::iommu::{Access, Iommu, Window};

/// The rights of a key, as bits.
pub(super) mod right {
    pub(crate) const LOCAL_READ: u8 = 1 << 0;
    pub(crate) const LOCAL_WRITE: u8 = 1 << 1;
    pub(crate) const REMOTE_READ: u8 = 1 << 2;
    pub(crate) const REMOTE_WRITE: u8 = 1 << 3;
    pub(crate) const ATOMIC: u8 = 1 << 4;
}

/// One use of a key: by whom, for what and where.
#[derive(Clone, Copy, Debug)]
pub(super) struct KeyAccess {
    pub(super) key: u32,
    pub(super) pd: u32,
    pub(super) right: u8,
    pub(super) address: u64,
    /// The QP whose peer asks, or [`ANY_QP`].
    pub(super) qp: u32,
}

impl KeyAccess {
    /// The use that a WQE's data segment makes of its key.
    #[inline(always)]
    pub(super) fn local(key: u32, pd: u32, right: u8, address: u64) -> Self {
        Self { key, pd, right, address, qp: ANY_QP }
    }
}

/// How a key's addresses become I/O virtual addresses.
#[derive(Debug)]
pub(super) enum Translation {
    /// They are the same.
    Physical,
    /// Through a list of pages, of which the key has room for `capacity`.
    Pages { pages: Vec<u64>, capacity: usize },
    /// Through other keys. Each pair of words has a length and a key, and then an address.
    /// A memory window of type 2 is tied to one QP.
    Indirect { words: Vec<u64>, capacity: usize, qp: u32 },
}

#[derive(Debug)]
pub(super) struct Key {
    pub(super) tag: u8,
    pub(super) pd: u32,
    pub(super) rights: u8,
    /// Lies within the key's bounds, and is empty while the key is free.
    pub(super) window: Window,
    pub(super) free: bool,
    pub(super) start: u64,
    /// `None` covers every address.
    pub(super) len: Option<u64>,
    pub(super) log_page: u8,
    pub(super) translation: Translation,
    pub(super) umr_enabled: bool,
    pub(super) remote_invalidate: bool,
    pub(super) has_relaxed_writes: bool,
}

impl Key {
    pub(super) fn rights_of(context: &Mkc) -> u8 {
        let granted = |flag: bool, right: u8| if flag { right } else { 0 };
        granted(context.lr(), right::LOCAL_READ)
            | granted(context.lw(), right::LOCAL_WRITE)
            | granted(context.rr(), right::REMOTE_READ)
            | granted(context.rw(), right::REMOTE_WRITE)
            | granted(context.a(), right::ATOMIC)
    }

    pub(super) fn len_of(context: &Mkc) -> Option<u64> {
        (!context.length64()).then(|| context.len())
    }

    pub(super) fn is_indirect(&self) -> bool {
        matches!(self.translation, Translation::Indirect { .. })
    }

    /// The one QP that may use it, if there is such.
    pub(super) fn owner(&self) -> Option<u32> {
        match self.translation {
            Translation::Indirect { qp, .. } if qp != ANY_QP => Some(qp),
            _ => None,
        }
    }

    /// The bytes from `address` to the key's end, unless the key is free or does not hold it.
    #[inline]
    fn room(&self, address: u64) -> Option<u64> {
        let offset = address.checked_sub(self.start).filter(|_| !self.free)?;
        self.len.unwrap_or(u64::MAX).checked_sub(offset)
    }

    /// The IOVA of `address`, and how many bytes are contiguous before it and from it on, provided
    /// that `len` bytes from there are in bounds.
    fn locate(&self, address: u64, len: usize) -> Option<(u64, u64, u64)> {
        let after = self.room(address).filter(|&room| room >= len as u64)?;
        let before = address - self.start;
        Some(match &self.translation {
            Translation::Physical => (address, before, after),
            Translation::Indirect { .. } => return None,
            Translation::Pages { pages, .. } => {
                let size = 1 << self.log_page;
                let index = (address >> self.log_page) - (self.start >> self.log_page);
                let page = pages.get(index as usize)? & !(size - 1);
                let within = address % size;
                (page + within, before.min(within), after.min(size - within))
            }
        })
    }

    /// Moves the window over `address`, provided that `len` bytes from there are in bounds.
    #[cold]
    fn translate(&mut self, iommu: &Iommu, address: u64, len: usize, access: Access) -> Option<()> {
        let (iova, before, after) = self.locate(address, len)?;
        self.window = iommu.window(iova, access).ok()?.relocated(iova, address, before, after);
        Some(())
    }
}

/// Every key. An access that is denied, or that the IOMMU blocks, returns `None`.
pub(super) struct Keys {
    pub(super) table: Table<Key>,
    /// These two copy what is read into the link, and what is written out of it.
    pub(super) outbound: Copier,
    pub(super) inbound: Copier,
    pub(super) staging: Staging,
    /// The PD of the latest copy, if that failed because its process has ended.
    pub(super) orphaned_pd: Option<u32>,
    /// The page sizes that a key can have, as logarithms.
    pub(super) log_pages: RangeInclusive<u8>,
}

impl Keys {
    /// Whether the access is allowed for `len` bytes.
    #[inline]
    pub(super) fn allows(&mut self, key_access: KeyAccess, len: u64) -> bool {
        let Some(key) = self.permitted(key_access) else { return false };
        key.room(key_access.address).is_some_and(|room| room >= len)
            && (!key.is_indirect() || self.allows_indirectly(key_access, len).is_some())
    }

    #[cold]
    fn allows_indirectly(&mut self, mut key_access: KeyAccess, mut len: u64) -> Option<()> {
        while len > 0 {
            let (_, part) = self.resolve(key_access, len as usize)?;
            key_access.address = key_access.address.wrapping_add(part as u64);
            len -= part as u64;
        }
        Some(())
    }

    /// Follows indirect keys to a direct one. Returns its use, and how many of `len` bytes it has.
    /// A key that is reached so needs only local rights.
    fn resolve(&mut self, mut key_access: KeyAccess, mut len: usize) -> Option<(KeyAccess, usize)> {
        for _ in 0..=limits::INDIRECTION {
            let key = self.permitted(key_access)?;
            key.room(key_access.address).filter(|&room| room >= len as u64)?;
            let Translation::Indirect { words, .. } = &key.translation else {
                return Some((key_access, len));
            };
            if key.owner().is_some_and(|qp| qp != key_access.qp) {
                return None;
            }
            let mut skip = key_access.address - key.start;
            let mut entries = words.as_chunks().0.iter();
            let &[first, address] = entries.find(|[first, _]| {
                skip.checked_sub(first >> 32).inspect(|&rest| skip = rest).is_none()
            })?;
            len = len.min(((first >> 32) - skip) as usize);
            let reads = key_access.right & (right::LOCAL_READ | right::REMOTE_READ) != 0;
            key_access.right = if reads { right::LOCAL_READ } else { right::LOCAL_WRITE };
            (key_access.key, key_access.address) = (first as u32, address.wrapping_add(skip));
        }
        None
    }

    /// The `len` bytes of an access, if they are contiguous and their translation is cached.
    #[inline(always)]
    pub(super) fn view<'a>(
        &mut self,
        iommu: &'a Iommu,
        key_access: KeyAccess,
        len: usize,
    ) -> Option<Source<'a>> {
        let (host, room) =
            self.permitted(key_access)?.window.at(iommu, key_access.address, Access::Read)?;
        // SAFETY: the run stays mapped while the IOMMU is borrowed.
        unsafe { Source::new(host, room as usize) }.exactly(len)
    }

    /// Fills `sink` from host memory, where so many `following` bytes are for the next packets.
    #[inline(always)]
    pub(super) fn read(
        &mut self,
        iommu: &Iommu,
        mut key_access: KeyAccess,
        mut sink: Sink,
        following: u32,
    ) -> Option<()> {
        while sink.len() > 0 {
            let Some((host, len)) = self.run(iommu, key_access, sink.len(), Access::Read) else {
                return self.read_elsewhere(iommu, key_access, sink, following);
            };
            // SAFETY: the run stays mapped while the IOMMU is borrowed.
            sink.copy_payload(unsafe { Source::new(host, len) }, &mut self.outbound);
            key_access.address = key_access.address.wrapping_add(len as u64);
        }
        Some(())
    }

    /// Copies `source` to host memory.
    #[inline(always)]
    pub(super) fn write(
        &mut self,
        iommu: &Iommu,
        mut key_access: KeyAccess,
        mut source: Source,
        mut landing: Landing,
    ) -> Option<()> {
        let is_relaxed = |key: &mut Key| key.has_relaxed_writes;
        if landing == Landing::InOrder && self.permitted(key_access).is_some_and(is_relaxed) {
            landing = Landing::Now;
        }
        while source.len() > 0 {
            let Some((host, len)) = self.run(iommu, key_access, source.len(), Access::Write) else {
                return self.write_elsewhere(iommu, key_access, source, landing);
            };
            // SAFETY: the run stays mapped while the IOMMU is borrowed.
            let mut sink = unsafe { Sink::new(host, len) };
            if landing == Landing::InOrder && len == source.len() {
                sink.copy_in_order(source.split(len), &mut self.inbound);
            } else {
                sink.copy_payload(source.split(len), &mut self.inbound);
            }
            key_access.address = key_access.address.wrapping_add(len as u64);
        }
        Some(())
    }

    /// Changes one word atomically, and returns what it held.
    pub(super) fn update(
        &mut self,
        iommu: &Iommu,
        key_access: KeyAccess,
        change: impl Fn(u64) -> Option<u64>,
    ) -> Option<u64> {
        let (key_access, _) = self.resolve(key_access, 8).filter(|&(_, len)| len == 8)?;
        let Some((host, len)) = self.run(iommu, key_access, 8, Access::ReadWrite) else {
            return self.update_process(iommu, key_access, change);
        };
        // SAFETY: the run stays mapped while the IOMMU is borrowed.
        unsafe { Sink::new(host, len) }.update(change)
    }

    /// Frees a key at a peer's request, if its owner allowed that.
    pub(super) fn invalidate_remotely(&mut self, value: u32, pd: u32, qp: u32) -> Option<()> {
        let key = self
            .named(value, pd)
            .filter(|key| key.remote_invalidate && key.owner().is_none_or(|owner| owner == qp))?;
        key.free = true;
        key.window = Window::default();
        Some(())
    }

    /// Reads through an indirect key, or from another process.
    #[inline(never)]
    fn read_elsewhere(
        &mut self,
        iommu: &Iommu,
        mut key_access: KeyAccess,
        mut sink: Sink,
        following: u32,
    ) -> Option<()> {
        if !self.permitted(key_access)?.is_indirect() {
            return self.read_process(iommu, key_access, sink, following);
        }
        while sink.len() > 0 {
            let (direct, len) = self.resolve(key_access, sink.len())?;
            self.read(iommu, direct, sink.split(len), 0)?;
            key_access.address = key_access.address.wrapping_add(len as u64);
        }
        Some(())
    }

    #[inline(never)]
    fn write_elsewhere(
        &mut self,
        iommu: &Iommu,
        mut key_access: KeyAccess,
        mut source: Source,
        landing: Landing,
    ) -> Option<()> {
        if !self.permitted(key_access)?.is_indirect() {
            return self.write_process(iommu, key_access, source, landing);
        }
        while source.len() > 0 {
            let (direct, len) = self.resolve(key_access, source.len())?;
            self.write(iommu, direct, source.split(len), landing.before_gap())?;
            key_access.address = key_access.address.wrapping_add(len as u64);
        }
        Some(())
    }

    fn read_process(
        &mut self,
        iommu: &Iommu,
        mut key_access: KeyAccess,
        mut sink: Sink,
        following: u32,
    ) -> Option<()> {
        while sink.len() > 0 {
            let (pages, offset, len) =
                self.process_run(iommu, key_access, sink.len(), Access::Read)?;
            let copied = self.staging.read(
                pages,
                offset,
                sink.split(len),
                following as usize,
                &mut self.outbound,
            );
            self.note_copy(copied, pages, key_access.pd)?;
            key_access.address = key_access.address.wrapping_add(len as u64);
        }
        Some(())
    }

    fn write_process(
        &mut self,
        iommu: &Iommu,
        mut key_access: KeyAccess,
        mut source: Source,
        landing: Landing,
    ) -> Option<()> {
        while source.len() > 0 {
            let (pages, offset, len) =
                self.process_run(iommu, key_access, source.len(), Access::Write)?;
            key_access.address = key_access.address.wrapping_add(len as u64);
            let goes_on = landing == Landing::Soon
                && (self.process_run(iommu, key_access, 1, Access::Write)).is_some_and(|next| {
                    Arc::ptr_eq(next.0, pages) && next.1 == offset + len as u64
                });
            let landing = if goes_on { landing } else { landing.before_gap() };
            let copied =
                self.staging.write(pages, offset, source.split(len), landing, &mut self.inbound);
            self.note_copy(copied, pages, key_access.pd)?;
        }
        Some(())
    }

    fn note_copy(&mut self, copied: Option<()>, pages: &ProcessPages, pd: u32) -> Option<()> {
        self.orphaned_pd = (copied.is_none() && pages.has_ended()).then_some(pd);
        copied
    }

    /// Whether a QP of `pd` has just found its process gone. An adapter would still have the pages,
    /// until the QP is destroyed, so its peer must hear of no error.
    pub(super) fn is_orphaned(&mut self, pd: u32) -> bool {
        self.orphaned_pd.take() == Some(pd)
    }

    /// That is atomic among the adapter's own operations, which is all that an adapter promises.
    #[inline(never)]
    fn update_process(
        &mut self,
        iommu: &Iommu,
        key_access: KeyAccess,
        change: impl Fn(u64) -> Option<u64>,
    ) -> Option<u64> {
        let mut word = [0; 8];
        self.read_process(iommu, key_access, word.as_mut_slice().into(), 0)?;
        let old = u64::from_ne_bytes(word);
        if let Some(new) = change(old) {
            self.write_process(iommu, key_access, new.to_ne_bytes()[..].into(), Landing::Now)?;
        }
        Some(old)
    }

    /// Where an access lies in another process's pages, and how many of `len` bytes follow there.
    fn process_run<'a>(
        &mut self,
        iommu: &'a Iommu,
        key_access: KeyAccess,
        len: usize,
        access: Access,
    ) -> Option<(&'a Arc<ProcessPages>, u64, usize)> {
        let (iova, _, room) = self.permitted(key_access)?.locate(key_access.address, len)?;
        let (pages, offset) = iommu.process_pages(iova, access)?;
        Some((pages, offset, room.min(len as u64) as usize))
    }

    /// As many of `len` bytes as are contiguous in host memory.
    #[inline(always)]
    fn run(
        &mut self,
        iommu: &Iommu,
        key_access: KeyAccess,
        len: usize,
        access: Access,
    ) -> Option<(*mut u8, usize)> {
        let key = self.permitted(key_access)?;
        if let Some((host, room)) = key.window.at(iommu, key_access.address, access)
            && room >= len as u64
        {
            return Some((host, len));
        }
        key.translate(iommu, key_access.address, len, access)?;
        let (host, room) = key.window.at(iommu, key_access.address, access)?;
        Some((host, room.min(len as u64) as usize))
    }

    #[inline(always)]
    fn permitted(&mut self, key_access: KeyAccess) -> Option<&mut Key> {
        self.named(key_access.key, key_access.pd).filter(|key| key.rights & key_access.right != 0)
    }

    #[inline(always)]
    fn named(&mut self, value: u32, pd: u32) -> Option<&mut Key> {
        self.table.get_mut(value >> 8).filter(|key| key.tag == value as u8 && key.pd == pd)
    }
}
