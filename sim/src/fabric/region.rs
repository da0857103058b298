//! Memory that several processes share, and that nobody can cut short under the others.

use std::io;
use std::marker::PhantomData;
use std::ops::Deref;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use memmap2::{Advice, MmapOptions, MmapRaw};
use rustix::fs::{self, FallocateFlags, MemfdFlags, SealFlags};
use rustix::process::{Resource, getrlimit};

/// A type that may live in memory which other processes write at will.
///
/// # Safety
///
/// Every byte must lie in an atomic or an `UnsafeCell`, every bit pattern must be valid, and the
/// alignment must be at most a page.
pub(super) unsafe trait Shared: Sync + Sized {
    /// The offsets and lengths of what has pages from the start. Only a peer's garbage leads to the
    /// rest before [`Region::fill`], and the kernel then allocates on demand.
    const FIRST_PARTS: &[(usize, usize)] = &[(0, size_of::<Self>())];
}

/// A mapping of a memfd that holds one `T`.
pub(super) struct Region<T> {
    mapping: MmapRaw,
    content: PhantomData<T>,
}

impl<T: Shared> Region<T> {
    const SEALS: SealFlags = SealFlags::SHRINK.union(SealFlags::GROW).union(SealFlags::SEAL);

    /// Makes the file for a zeroed `T`. Its first pages are allocated now, where running out is
    /// an error, and the seals keep anyone from cutting it short.
    pub fn allocate(name: &str) -> io::Result<OwnedFd> {
        let file = fs::memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        let len = size_of::<T>() as u64;
        // Beyond this limit the kernel would not merely refuse, but send SIGXFSZ.
        if getrlimit(Resource::Fsize).current.is_some_and(|limit| limit < len) {
            return Err(rustix::io::Errno::FBIG.into());
        }
        fs::ftruncate(&file, len)?;
        for &(start, len) in T::FIRST_PARTS {
            let allocate =
                || fs::fallocate(&file, FallocateFlags::empty(), start as u64, len as u64);
            rustix::io::retry_on_intr(allocate)?;
        }
        fs::fcntl_add_seals(&file, Self::SEALS)?;
        Ok(file)
    }

    /// Maps a file from [`Self::allocate`], and refuses any other.
    pub fn map(file: impl AsFd) -> io::Result<Self> {
        let sealed = fs::fcntl_get_seals(&file)?.contains(Self::SEALS);
        if !sealed || fs::fstat(&file)?.st_size as u64 != size_of::<T>() as u64 {
            return Err(io::Error::other("shared memory is unsealed or has the wrong size"));
        }
        let mapping = MmapOptions::new().len(size_of::<T>()).map_raw(file.as_fd().as_raw_fd())?;
        Ok(Self { mapping, content: PhantomData })
    }

    /// Allocates the pages of the first `len` bytes. It fails for want of memory, and before Linux
    /// 5.14.
    pub fn fill(&self, len: usize) -> io::Result<()> {
        self.mapping.advise_range(Advice::PopulateWrite, 0, len)
    }
}

impl<T: Shared> Deref for Region<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: the mapping is page-aligned, as long as a `T`, and sealed against shrinking;
        // `Shared` makes any content, and any concurrent write, valid.
        unsafe { &*self.mapping.as_ptr().cast() }
    }
}

/// Gives a value a pair of cache lines to itself, since CPUs fetch lines in pairs.
#[repr(C, align(128))]
pub(super) struct Padded<T>(T);

impl<T> Deref for Padded<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        &self.0
    }
}
