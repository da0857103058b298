//! The C library's functions that free memory.
//!
//! glibc gives a large block a mapping of its own, and unmaps that by a call which `mappings` cannot
//! hide. A block that it keeps must stay registered, since programs cache their registrations. Other
//! allocators call `munmap` as any program does.

use std::ffi::c_void;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr};

use crate::mappings::{announce_unmapping, may_be_registered};
use crate::sys;

/// In the word before each of glibc's blocks.
const IS_MMAPPED: usize = 2;

unsafe extern "C" {
    fn malloc(len: usize) -> *mut c_void;
    fn malloc_usable_size(block: *mut c_void) -> usize;
}

type Free = unsafe extern "C" fn(*mut c_void);
type Realloc = unsafe extern "C" fn(*mut c_void, usize) -> *mut c_void;

static NEXT_FREE: AtomicPtr<c_void> = AtomicPtr::new(std::ptr::null_mut());
static IS_GLIBCS: AtomicBool = AtomicBool::new(false);

/// Looks up the next `free`. That may itself free, which then does nothing.
pub fn note_allocator() {
    static HAS_BEGUN: AtomicBool = AtomicBool::new(false);
    if !HAS_BEGUN.swap(true, Relaxed) {
        // SAFETY: that is `free`'s type.
        let free = unsafe { next!(free: Free) } as *mut c_void;
        IS_GLIBCS.store(sys::is_in_glibc(free), Relaxed);
        NEXT_FREE.store(free, Release);
    }
}

/// Returns whether the block had registered pages that go with it.
///
/// # Safety
///
/// `block` is null, or the allocator has returned it.
#[inline]
unsafe fn announce_freeing(block: *mut c_void) -> bool {
    if block.is_null() || !may_be_registered(block.addr(), usize::MAX) || !IS_GLIBCS.load(Relaxed) {
        return false;
    }
    // SAFETY: the block is glibc's, and so follows such a word.
    unsafe {
        block.cast::<usize>().sub(1).read_volatile() & IS_MMAPPED != 0 && {
            let head = block.addr() % sys::getpagesize() as usize;
            announce_unmapping(block.addr() - head, head + malloc_usable_size(block))
        }
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn free(block: *mut c_void) {
    if NEXT_FREE.load(Acquire).is_null() {
        note_allocator();
    }
    // SAFETY: that is `free`'s type, and the block is its caller's.
    unsafe {
        if let Some(free) =
            std::mem::transmute::<*mut c_void, Option<Free>>(NEXT_FREE.load(Acquire))
        {
            announce_freeing(block);
            free(block);
        }
    }
}

/// A block whose registration this ends always moves, which tells the program so.
#[unsafe(no_mangle)]
unsafe extern "C" fn realloc(block: *mut c_void, len: usize) -> *mut c_void {
    // SAFETY: that is `realloc`'s type, the arguments are its caller's, and the copy fits both blocks.
    unsafe {
        if !announce_freeing(block) || len == 0 {
            return next!(realloc: Realloc)(block, len);
        }
        let moved = malloc(len);
        if !moved.is_null() {
            moved.copy_from_nonoverlapping(block, len.min(malloc_usable_size(block)));
            free(block);
        }
        moved
    }
}
