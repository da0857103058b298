//! Pages of this process that a device can be given.

use std::any::Any;
use std::io;
use std::ptr::NonNull;
use std::sync::Arc;

use memmap2::{Advice, MmapMut, MmapOptions, MmapRaw};

/// Page-aligned memory that is reached only through raw pointers, because a device may touch it.
///
/// A bus shares ownership of whatever is mapped through it, so the pages outlive the mapping.
#[derive(Debug)]
pub struct HostMemory {
    start: NonNull<u8>,
    len: usize,
    writable: bool,
    shared: bool,
    /// Absent for memory that someone else keeps alive.
    _mapping: Option<MmapRaw>,
    /// That someone, if the pages are to keep it.
    _owner: Option<Arc<dyn Any + Send + Sync>>,
}

// SAFETY: the value is only an address range; whoever dereferences it answers for that access.
unsafe impl Send for HostMemory {}
// SAFETY: as for `Send`.
unsafe impl Sync for HostMemory {}

impl HostMemory {
    /// Zeroed pages, which take up no room until they are touched.
    pub fn anonymous(len: usize) -> io::Result<Self> {
        Self::unforked(MmapOptions::new().len(len).map_anon()?)
    }

    /// Zeroed huge pages of `1 << log_page_size` bytes. Fails if the system has too few.
    pub fn huge(len: usize, log_page_size: u8) -> io::Result<Self> {
        Self::unforked(MmapOptions::new().len(len).huge(Some(log_page_size)).map_anon()?)
    }

    /// Keeps the pages out of child processes.
    ///
    /// After a fork, an older kernel gives the parent a copy of a page when it writes, and the
    /// device keeps the original. A newer one copies every pinned page for the child at once.
    fn unforked(mapping: MmapMut) -> io::Result<Self> {
        mapping.advise(Advice::DontFork)?;
        Self::own(mapping.into())
    }

    /// Takes over a mapping.
    pub fn own(mapping: MmapRaw) -> io::Result<Self> {
        let start = NonNull::new(mapping.as_mut_ptr()).ok_or(io::ErrorKind::AddrNotAvailable)?;
        Ok(Self {
            start,
            len: mapping.len(),
            writable: true,
            shared: false,
            _mapping: Some(mapping),
            _owner: None,
        })
    }

    /// Takes over a mapping in which another process keeps its queues.
    pub fn shared(mapping: MmapRaw) -> io::Result<Self> {
        Ok(Self { shared: true, ..Self::own(mapping)? })
    }

    /// Stands for pages that the caller owns.
    ///
    /// # Safety
    ///
    /// The range must be page-aligned, and stay mapped and writable while the value lives.
    pub unsafe fn foreign(start: NonNull<u8>, len: usize) -> Self {
        Self { start, len, writable: true, shared: false, _mapping: None, _owner: None }
    }

    /// Stands for pages that the caller owns, and that a device may only read.
    ///
    /// # Safety
    ///
    /// The range must be page-aligned, and stay mapped and readable while the value lives.
    pub unsafe fn foreign_read_only(start: NonNull<u8>, len: usize) -> Self {
        Self { start, len, writable: false, shared: false, _mapping: None, _owner: None }
    }

    /// Keeps `owner` for as long as anything has these pages.
    pub(crate) fn keeping(self, owner: Arc<dyn Any + Send + Sync>) -> Self {
        Self { _owner: Some(owner), ..self }
    }

    /// Whether a device may write it.
    pub fn is_writable(&self) -> bool {
        self.writable
    }

    /// Whether another process answers for what is in it.
    pub fn is_shared(&self) -> bool {
        self.shared
    }

    /// The first byte.
    #[inline]
    pub fn start(&self) -> NonNull<u8> {
        self.start
    }

    /// The size in bytes.
    #[inline]
    pub fn size(&self) -> usize {
        self.len
    }
}

/// The size of the system's pages.
///
/// The C library is asked, because rustix's own way of finding out crashes under Valgrind.
pub fn page_size() -> usize {
    // SAFETY: `sysconf` reads no memory of ours, and this name cannot fail.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// The size of the machine's memory, which is the most that anyone could pin.
pub fn physical_memory() -> u64 {
    // SAFETY: as for `page_size`.
    unsafe { libc::sysconf(libc::_SC_PHYS_PAGES) as u64 * page_size() as u64 }
}
