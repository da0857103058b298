//! The buffers that are in a pool: a stack that any thread changes with one atomic operation.
//!
//! The buffer that was used last is taken first, since it is the likeliest to be in the cache.

use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicU32, AtomicU64};

use super::buffer::Descriptor;

/// The place under the lowest buffer. It has none of its own.
const FLOOR: u32 = 0;
/// Added to `top` with each buffer that is put, so that a taker who was held up sees the change.
const ONE_PUT: u64 = 1 << u32::BITS;
/// What `top` is once the pool has gone. No stack has so many places.
const CLOSED: u64 = (u32::MAX as u64) << u32::BITS | u32::MAX as u64;

/// Each descriptor of the pool keeps this alive, and those in the stack are owned by it. So it must
/// be [closed](Self::close).
pub(super) struct FreeBuffers {
    /// The top place in the low half, and the count of puts in the high one.
    top: AtomicU64,
    places: Box<[Place]>,
}

/// What is known of one buffer while it is in the stack.
#[derive(Default)]
struct Place {
    descriptor: AtomicPtr<Descriptor>,
    below: AtomicU32,
    /// How many buffers the stack has, up to this one.
    height: AtomicU32,
}

impl FreeBuffers {
    /// The most that a stack can hold.
    pub const MOST: usize = u32::MAX as usize - 1;

    /// A stack of `count` descriptors, at most `MOST`, with the last on top.
    pub fn new(count: usize, descriptors: impl Iterator<Item = Box<Descriptor>>) -> Arc<Self> {
        let places = std::iter::repeat_with(Place::default).take(count + 1).collect();
        let stack = Arc::new(Self { top: AtomicU64::new(FLOOR.into()), places });
        for (place, mut descriptor) in (1..=count as u32).zip(descriptors) {
            descriptor.pool = Some(Arc::clone(&stack));
            descriptor.place = place;
            Self::put(descriptor);
        }
        stack
    }

    /// Returns a descriptor to its pool, or drops it if it has none, or that has gone.
    #[inline(always)]
    pub fn put(descriptor: Box<Descriptor>) {
        let Some(stack) = descriptor.pool.as_ref().map(Arc::as_ptr) else {
            return free(descriptor);
        };
        let index = descriptor.place;
        let descriptor = Box::into_raw(descriptor);
        // SAFETY: the descriptor keeps its stack alive until it is in there, and nothing is touched
        // after that. Its place is one of the stack's, and so is any `top` but `CLOSED`.
        unsafe {
            let (top, places) = (&(*stack).top, &*(*stack).places);
            let place = places.get_unchecked(index as usize);
            place.descriptor.store(descriptor, Relaxed);
            let mut old = top.load(Acquire);
            while old != CLOSED {
                place.below.store(old as u32, Relaxed);
                let height = places.get_unchecked(old as u32 as usize).height.load(Relaxed);
                place.height.store(height.wrapping_add(1), Release);
                let new = (old & !(ONE_PUT - 1)).wrapping_add(ONE_PUT) | u64::from(index);
                match top.compare_exchange_weak(old, new, AcqRel, Acquire) {
                    Ok(_) => return,
                    Err(now) => old = now,
                }
            }
            free(Box::from_raw(descriptor));
        }
    }

    #[inline(always)]
    pub fn take(&self) -> Option<Box<Descriptor>> {
        let mut old = self.top.load(Acquire);
        loop {
            let place = self.places.get(old as u32 as usize).filter(|_| old as u32 != FLOOR)?;
            let new = old & !(ONE_PUT - 1) | u64::from(place.below.load(Relaxed));
            match self.top.compare_exchange_weak(old, new, AcqRel, Acquire) {
                // SAFETY: `put` left a box there, and this thread alone has taken its place off.
                Ok(_) => return Some(unsafe { Box::from_raw(place.descriptor.load(Relaxed)) }),
                Err(now) => old = now,
            }
        }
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
        let mut index = self.top.swap(CLOSED, AcqRel) as u32;
        while let Some(place) = self.places.get(index as usize).filter(|_| index != FLOOR) {
            index = place.below.load(Relaxed);
            // SAFETY: `put` left a box there, and this thread alone has taken the whole stack.
            drop(unsafe { Box::from_raw(place.descriptor.load(Relaxed)) });
        }
    }
}

#[inline(never)]
fn free(descriptor: Box<Descriptor>) {
    drop(descriptor);
}
