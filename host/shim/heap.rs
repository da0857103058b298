//! The C library's functions that free memory.
//!
//! glibc gives a large block a mapping of its own, and unmaps that by a call which `mappings` cannot
//! hide. A block that it keeps must stay registered, since programs cache their registrations. Other
//! allocators, except the sanitizers', call `munmap` as any program does.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use crate::mappings::{announce_unmapping, is_registered, may_be_registered};
use crate::sys;

/// In the word before each of glibc's blocks.
const IS_MMAPPED: usize = 2;

unsafe extern "C" {
    fn malloc(len: usize) -> *mut c_void;
    fn malloc_usable_size(block: *mut c_void) -> usize;
}

type Free = unsafe extern "C" fn(*mut c_void);
type Realloc = unsafe extern "C" fn(*mut c_void, usize) -> *mut c_void;

static IS_GLIBCS: AtomicBool = AtomicBool::new(false);

fn next_realloc() -> Realloc {
    // SAFETY: that is `realloc`'s type.
    unsafe { next!(realloc: Realloc) }
}

/// Looks up the next `realloc` and `free`, and returns the latter once that is done.
///
/// A look-up frees the message that `dlerror` keeps, and `dlerror` may be the caller. So nothing is
/// freed meanwhile.
#[inline]
pub fn next_free() -> Option<Free> {
    static HAS_BEGUN: AtomicBool = AtomicBool::new(false);
    static FREE: OnceLock<Free> = OnceLock::new();
    if FREE.get().is_none() && !HAS_BEGUN.swap(true, Relaxed) {
        next_realloc();
        // SAFETY: that is `free`'s type.
        let free = unsafe { next!(free: Free) };
        IS_GLIBCS.store(sys::is_in_glibc(free as *const c_void), Relaxed);
        _ = FREE.set(free);
    }
    FREE.get().copied()
}

/// The address and the length of a block's own mapping, unless that cannot be registered.
///
/// # Safety
///
/// `block` is null, or the allocator has returned it.
#[inline]
unsafe fn own_mapping(block: *mut c_void) -> Option<(usize, usize)> {
    if block.is_null() || !may_be_registered(block.addr(), usize::MAX) || !IS_GLIBCS.load(Relaxed) {
        return None;
    }
    // SAFETY: the block is glibc's, and so follows such a word.
    unsafe {
        (block.cast::<usize>().sub(1).read_volatile() & IS_MMAPPED != 0).then(|| {
            let head = block.addr() % sys::getpagesize() as usize;
            (block.addr() - head, head + malloc_usable_size(block))
        })
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn free(block: *mut c_void) {
    let Some(free) = next_free() else { return };
    // SAFETY: the block is the caller's.
    unsafe {
        own_mapping(block).inspect(|&(address, len)| announce_unmapping(address, len));
        free(block);
    }
}

/// A registered block with its own mapping always moves, which tells the program to register again.
#[unsafe(no_mangle)]
unsafe extern "C" fn realloc(block: *mut c_void, len: usize) -> *mut c_void {
    next_free();
    // SAFETY: the arguments are the caller's, and the copy fits both blocks.
    unsafe {
        if !own_mapping(block).is_some_and(|(address, len)| is_registered(address, len)) {
            return next_realloc()(block, len);
        }
        let moved = if len == 0 { null_mut() } else { malloc(len) };
        if !moved.is_null() {
            moved.copy_from_nonoverlapping(block, len.min(malloc_usable_size(block)));
        }
        if !moved.is_null() || len == 0 {
            free(block);
        }
        moved
    }
}
