//! The buffers that are in a pool: a stack that any thread changes with one atomic operation.
//!
//! The buffer that was used last is taken first, since it is the likeliest to be in the cache.
//!
//! The stack links *stamps*. A stamp has a buffer's place in its low half, and in the high one how
//! often that has been put. So a taker who was held up finds the top changed, even if the same
//! buffer has come back to it.

use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicU32, AtomicU64};

use super::buffer::Descriptor;

/// The stamp under the lowest buffer. Its place has no descriptor.
const FLOOR: u64 = 0;
const ONE_PUT: u64 = 1 << u32::BITS;
/// What `top` is once the pool has gone. No stack has so many places.
const CLOSED: u64 = u64::MAX;

/// Each descriptor of the pool keeps this alive, and those in the stack are owned by it. So it must
/// be [closed](Self::close).
pub(super) struct FreeBuffers {
    top: AtomicU64,
    places: Box<[Place]>,
}

/// What is known of one buffer while it is in the stack.
#[derive(Default)]
struct Place {
    descriptor: AtomicPtr<Descriptor>,
    below: AtomicU64,
    /// How many buffers the stack has, up to this one.
    height: AtomicU32,
}

/// What a descriptor knows of its pool.
pub(super) struct Home {
    stack: Arc<FreeBuffers>,
    /// The one that it was last put with.
    stamp: u64,
}

impl FreeBuffers {
    /// The most that a stack can hold.
    pub const MOST: usize = u32::MAX as usize - 1;

    /// A stack of `count` descriptors, at most `MOST`, with the last on top.
    pub fn new(count: usize, descriptors: impl Iterator<Item = Box<Descriptor>>) -> Arc<Self> {
        let places = std::iter::repeat_with(Place::default).take(count + 1).collect();
        let stack = Arc::new(Self { top: AtomicU64::new(FLOOR), places });
        for (stamp, mut descriptor) in (1..=count as u64).zip(descriptors) {
            descriptor.pool = Some(Home { stack: Arc::clone(&stack), stamp });
            Self::put(descriptor);
        }
        stack
    }

    /// Returns a descriptor to its pool, or drops it if it has none, or that has gone.
    #[inline(always)]
    pub fn put(mut descriptor: Box<Descriptor>) {
        let Some(home) = &mut descriptor.pool else { return free(descriptor) };
        home.stamp = home.stamp.wrapping_add(ONE_PUT);
        let (stack, stamp) = (Arc::as_ptr(&home.stack), home.stamp);
        let descriptor = Box::into_raw(descriptor);
        // SAFETY: the descriptor keeps its stack alive until it is in there, and nothing is touched
        // after that. Its stamp is one of the stack's, and so is any `top` but `CLOSED`.
        unsafe {
            let (top, places) = (&(*stack).top, &*(*stack).places);
            let place = places.get_unchecked(stamp as u32 as usize);
            place.descriptor.store(descriptor, Relaxed);
            let mut old = top.load(Acquire);
            while old != CLOSED {
                place.below.store(old, Relaxed);
                let height = places.get_unchecked(old as u32 as usize).height.load(Relaxed);
                place.height.store(height.wrapping_add(1), Release);
                match top.compare_exchange_weak(old, stamp, AcqRel, Acquire) {
                    Ok(_) => return,
                    Err(now) => old = now,
                }
            }
            free(Box::from_raw(descriptor));
        }
    }

    /// # Safety
    ///
    /// It must not be closed.
    #[inline(always)]
    pub unsafe fn take(&self) -> Option<Box<Descriptor>> {
        let mut old = self.top.load(Acquire);
        while old != FLOOR {
            // SAFETY: any `top` but `CLOSED` is a stamp of this stack.
            let place = unsafe { self.places.get_unchecked(old as u32 as usize) };
            match self.top.compare_exchange_weak(old, place.below.load(Relaxed), AcqRel, Acquire) {
                // SAFETY: `put` left a box there, and this thread alone has taken its place off.
                Ok(_) => return Some(unsafe { Box::from_raw(place.descriptor.load(Relaxed)) }),
                Err(now) => old = now,
            }
        }
        None
    }

    pub fn len(&self) -> usize {
        loop {
            let top = self.top.load(Acquire);
            let height =
                self.places.get(top as u32 as usize).map_or(0, |it| it.height.load(Acquire));
            if self.top.load(Acquire) == top {
                return height as usize;
            }
        }
    }

    pub fn capacity(&self) -> usize {
        self.places.len() - 1
    }

    /// Drops the descriptors that are here, and has the others dropped when they come.
    pub fn close(&self) {
        let mut stamp = self.top.swap(CLOSED, AcqRel);
        while let Some(place) = self.places.get(stamp as u32 as usize).filter(|_| stamp != FLOOR) {
            stamp = place.below.load(Relaxed);
            // SAFETY: `put` left a box there, and this thread alone has taken the whole stack.
            drop(unsafe { Box::from_raw(place.descriptor.load(Relaxed)) });
        }
    }
}

#[cold]
#[inline(never)]
fn free(descriptor: Box<Descriptor>) {
    drop(descriptor);
}
