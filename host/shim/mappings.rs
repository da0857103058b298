//! The C library's functions that map and unmap memory.
//!
//! The model reaches registered memory by its address, so the owner hears of what is about to go.

use std::ffi::{c_int, c_void};
use std::ptr::{null_mut, with_exposed_provenance_mut};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI32, AtomicU64};

use crate::call::{NO_DATA, Owned, call};
use crate::errno::{self, report};
use crate::{files, protocol, sys};

/// All that was ever registered lies between these two addresses.
static REGISTERED: [AtomicU64; 2] = [AtomicU64::new(u64::MAX), AtomicU64::new(0)];
/// No page is larger.
const MAX_PAGE: usize = 64 << 10;

type Mmap = unsafe extern "C" fn(*mut c_void, usize, c_int, c_int, c_int, i64) -> *mut c_void;

type Mremap = unsafe extern "C" fn(*mut c_void, usize, usize, c_int, ...) -> *mut c_void;

fn next_mmap() -> Mmap {
    // SAFETY: that is `mmap`'s type.
    unsafe { next!(mmap: Mmap) }
}

fn next_mremap() -> Mremap {
    // SAFETY: that is `mremap`'s type.
    unsafe { next!(mremap: Mremap) }
}

/// An order must not wait for the loader, whose holder may be waiting for the owner.
pub fn look_up_functions() {
    _ = (next_mmap(), next_mremap());
}

/// Carries out [`protocol::MAP`].
///
/// # Safety
///
/// `start` is null, or the program has handed these pages to the adapter.
pub unsafe fn replace(
    start: *mut c_void,
    len: usize,
    file: Option<Owned>,
    offset: i64,
    keeps_bytes: bool,
) -> Result<u64, c_int> {
    let checked = |at| if at == sys::MAP_FAILED { Err(errno::get()) } else { Ok(at) };
    // SAFETY: a fixed address is the caller's.
    let map = |at: *mut c_void, kind, fd| unsafe {
        let flags = if at.is_null() { kind } else { kind | sys::MAP_FIXED };
        checked(next_mmap()(at, len, sys::PROT_READ_WRITE, flags, fd, offset))
    };
    let private = sys::MAP_PRIVATE | sys::MAP_ANONYMOUS;
    let mapped = match file {
        Some(file) => map(start, sys::MAP_SHARED, file.0)?,
        None if len > MAX_PAGE && !keeps_bytes => map(start, private, -1)?,
        // With the program's own allocator, a page of records holds other things too.
        // SAFETY: both have `len` bytes, and the copy then takes the original's place.
        None => unsafe {
            let copy = map(null_mut(), private, -1)?;
            copy.copy_from_nonoverlapping(start, len);
            checked(next_mremap()(copy, len, len, sys::MREMAP_MAYMOVE | sys::MREMAP_FIXED, start))?
        },
    };
    Ok(mapped.expose_provenance() as u64)
}

/// The answer to [`protocol::SEND_MEMORY`], which has `proposed` an address.
pub fn marker(proposed: u64) -> u64 {
    static MARKER: AtomicU64 = AtomicU64::new(0);
    static MADE_BY: AtomicI32 = AtomicI32::new(0);
    if MADE_BY.swap(sys::getpid(), Relaxed) != sys::getpid() {
        let wanted = with_exposed_provenance_mut(proposed as usize);
        let private = sys::MAP_PRIVATE | sys::MAP_ANONYMOUS;
        // SAFETY: the address is only a hint, and the advice is about the new page.
        let is_made = unsafe {
            next_mmap()(wanted, 1, sys::PROT_READ_WRITE, private, -1, 0) == wanted
                && sys::madvise(wanted, 1, sys::MADV_DONTFORK) == 0
        };
        MARKER.store(if is_made { proposed } else { 0 }, Relaxed);
    }
    MARKER.load(Relaxed)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn mmap(
    start: *mut c_void,
    len: usize,
    access: c_int,
    flags: c_int,
    fd: c_int,
    offset: i64,
) -> *mut c_void {
    if flags & sys::MAP_ANONYMOUS == 0 && files::find(fd).is_some() {
        let mapped = call(fd, protocol::MMAP, [offset as u64, len as u64], NO_DATA);
        return with_exposed_provenance_mut(report(mapped.map(|at| at as isize)) as usize);
    }
    if flags & sys::MAP_FIXED != 0 {
        announce_unmapping(start.addr(), len);
    }
    // SAFETY: the arguments are the caller's.
    unsafe { next_mmap()(start, len, access, flags, fd, offset) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn mmap64(
    start: *mut c_void,
    len: usize,
    access: c_int,
    flags: c_int,
    fd: c_int,
    offset: i64,
) -> *mut c_void {
    // SAFETY: with 64 bits the two are the same.
    unsafe { mmap(start, len, access, flags, fd, offset) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn munmap(start: *mut c_void, len: usize) -> c_int {
    announce_unmapping(start.addr(), len);
    // SAFETY: that is `munmap`'s type, and the arguments are its caller's.
    unsafe { next!(munmap: unsafe extern "C" fn(*mut c_void, usize) -> c_int)(start, len) }
}

/// Its last argument is variable, which both architectures pass like a fixed one.
#[unsafe(no_mangle)]
unsafe extern "C" fn mremap(
    start: *mut c_void,
    len: usize,
    new_len: usize,
    flags: c_int,
    to: *mut c_void,
) -> *mut c_void {
    // SAFETY: the arguments are the caller's, and may only allow less.
    let remap = |flags| unsafe { next_mremap()(start, len, new_len, flags, to) };
    if flags & sys::MREMAP_FIXED != 0 {
        announce_unmapping(to.addr(), new_len);
    }
    let grows = new_len > len && flags == sys::MREMAP_MAYMOVE;
    if grows && remap(0) == start {
        return start;
    }
    let moves = grows || flags & !sys::MREMAP_MAYMOVE != 0;
    let staying = if moves { 0 } else { new_len.next_multiple_of(4096).min(len) };
    announce_unmapping(start.addr().wrapping_add(staying), len - staying);
    remap(flags)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn shmdt(start: *const c_void) -> c_int {
    if files::verbs_files().next().is_some() {
        announce_unmapping(start.addr(), segment_len(start.addr()));
    }
    // SAFETY: that is `shmdt`'s type, and the argument is its caller's.
    unsafe { next!(shmdt: unsafe extern "C" fn(*const c_void) -> c_int)(start) }
}

/// The size of the System V segment that is attached at `start`, or 0.
fn segment_len(start: usize) -> usize {
    let maps = std::fs::read("/proc/thread-self/maps").unwrap_or_default();
    let number = |text| usize::from_str_radix(text, 16).ok();
    let maps = String::from_utf8_lossy(&maps);
    // `madvise` may have split it. Each part has its addresses, its rights and its offset.
    let ends = maps.lines().filter(|line| line.contains(" /SYSV")).filter_map(|line| {
        let mut fields = line.split(' ');
        let (from, to) = fields.next()?.split_once('-')?;
        let offset = number(fields.nth(1)?)?;
        number(to).filter(|_| number(from) == start.checked_add(offset))
    });
    ends.max().map_or(0, |end| end - start)
}

/// Notes that the adapter reaches these pages by their addresses, and so must hear when they go.
pub fn note_registered(address: u64, len: u64) {
    REGISTERED[0].fetch_min(address, Relaxed);
    REGISTERED[1].fetch_max(address.saturating_add(len), Relaxed);
}

/// Whether any of these bytes may be registered.
#[inline]
pub fn may_be_registered(address: usize, len: usize) -> bool {
    let [lowest, end] = REGISTERED.each_ref().map(|edge| edge.load(Relaxed) as usize);
    len > 0 && address < end && address.saturating_add(len) > lowest
}

pub fn is_registered(address: usize, len: usize) -> bool {
    let asks = |fd| call(fd, protocol::IS_REGISTERED, [address as u64, len as u64], NO_DATA);
    may_be_registered(address, len) && files::verbs_files().any(|fd| asks(fd) != Ok(0))
}

/// Keeps the adapter out of whatever comes to lie at these addresses.
pub fn announce_unmapping(address: usize, len: usize) {
    if !may_be_registered(address, len) {
        return;
    }
    for fd in files::verbs_files() {
        if call(fd, protocol::MUNMAP, [address as u64, len as u64], NO_DATA).is_err() {
            // The context ends, as if its device had been removed, rather than write there.
            sys::shutdown(fd, sys::SHUT_RDWR);
        }
    }
}
