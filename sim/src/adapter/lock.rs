//! The lock around a model: one atomic swap to take, one plain store to release.

use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32};

const SPINS_BEFORE_YIELDING: u32 = 100;

pub(super) struct Lock<T> {
    held: AtomicBool,
    /// How many threads must have the lock. Those that merely try stand back for them.
    waiting: AtomicU32,
    value: UnsafeCell<T>,
}

// SAFETY: `value` is reached only through a guard, and `held` admits one guard at a time.
unsafe impl<T: Send> Sync for Lock<T> {}

impl<T> Lock<T> {
    pub fn new(value: T) -> Self {
        Self { held: AtomicBool::new(false), waiting: AtomicU32::new(0), value: value.into() }
    }

    #[inline(always)]
    pub fn try_lock(&self) -> Option<Guard<'_, T>> {
        if self.waiting.load(Relaxed) == 0 { self.acquire() } else { None }
    }

    #[inline(always)]
    pub fn lock(&self) -> Guard<'_, T> {
        self.try_lock().unwrap_or_else(|| self.wait())
    }

    #[inline(always)]
    fn acquire(&self) -> Option<Guard<'_, T>> {
        (!self.held.swap(true, Acquire)).then(|| Guard(self, PhantomData))
    }

    #[cold]
    fn wait(&self) -> Guard<'_, T> {
        self.waiting.fetch_add(1, Relaxed);
        let mut spins = 0;
        loop {
            if let Some(guard) = (!self.held.load(Relaxed)).then(|| self.acquire()).flatten() {
                self.waiting.fetch_sub(1, Relaxed);
                return guard;
            }
            if spins < SPINS_BEFORE_YIELDING {
                spins += 1;
                std::hint::spin_loop();
            } else {
                std::thread::yield_now();
            }
        }
    }
}

/// Sharing a guard shares the value, so the marker makes it `Sync` only if that is.
pub(super) struct Guard<'a, T>(&'a Lock<T>, PhantomData<&'a mut T>);

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: this is the only guard.
        unsafe { &*self.0.value.get() }
    }
}

impl<T> DerefMut for Guard<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: this is the only guard, and it is borrowed mutably.
        unsafe { &mut *self.0.value.get() }
    }
}

impl<T> Drop for Guard<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.held.store(false, Release);
    }
}
