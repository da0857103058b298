//! Cutting a buffer into pieces, and joining them.

use std::sync::Arc;

use super::Backing;
use crate::{Buffer, Error, Result};

impl Buffer {
    /// Cuts off the capacity from `at` on, as a buffer of its own. No bytes move, and each side
    /// has its part of the contents.
    ///
    /// A buffer of a pool returns there when all its pieces have been dropped.
    ///
    /// # Errors
    ///
    /// If either side would have no capacity. Nothing changes then.
    pub fn split_off(&mut self, at: usize) -> Result<Self> {
        let capacity = self.0.capacity;
        if !(1..capacity as usize).contains(&at) {
            let problem = format_args!("{at} is not inside its capacity of {capacity}");
            return Err(Error::invalid(problem).during("splitting a buffer"));
        }
        let (start, end, at) = (self.0.start, self.0.start + self.0.len, at as u32);
        if self.0.pool.is_some() {
            // SAFETY: the buffer that it stands in for is put where nothing reaches its bytes.
            let stand_in = unsafe { self.piece(0, capacity) };
            let mut pooled = std::mem::replace(self, stand_in);
            self.0.next = pooled.unchain();
            self.0.backing = Arc::new(Backing::Buffer(pooled));
        }
        // SAFETY: the range lies within, and `self` gives it up below.
        let mut tail = unsafe { self.piece(at, capacity - at) };
        tail.set_window(start.max(at) - at, end.max(at) - at);
        self.0.set_capacity(at);
        self.set_window(start.min(at), end.min(at));
        Ok(tail)
    }

    /// Undoes [`split_off`](Self::split_off). The contents then run from the start of this
    /// buffer's to the end of `tail`'s, leaving out a side that has none.
    ///
    /// # Errors
    ///
    /// Returns `tail` unless it is the very next piece of the same memory, has nothing chained to
    /// it, and the two fit in [`MAX_CAPACITY`](Self::MAX_CAPACITY).
    pub fn join(&mut self, tail: Self) -> Result<(), Self> {
        let at = self.0.capacity;
        // Neighbours in a pool have one backing too, but each must return by itself.
        let fits = Arc::ptr_eq(&self.0.backing, &tail.0.backing)
            && self.0.pool.is_none()
            && self.0.address + at as usize == tail.0.address
            && !tail.is_chained()
            && self.capacity() + tail.capacity() <= Self::MAX_CAPACITY;
        if !fits {
            return Err(tail);
        }
        self.0.set_capacity(at + tail.0.capacity);
        if !tail.is_empty() {
            let start = if self.is_empty() { at + tail.0.start } else { self.0.start };
            self.set_window(start, at + tail.0.start + tail.0.len);
        }
        Ok(())
    }

    /// `start..end` lies within the capacity.
    fn set_window(&mut self, start: u32, end: u32) {
        self.0.start = start;
        self.0.len = end - start;
    }

    /// # Safety
    ///
    /// The range must lie within the capacity, and `self` must reach it no more.
    unsafe fn piece(&self, at: u32, len: u32) -> Self {
        // SAFETY: the caller keeps `at` within the capacity, and gives the range up.
        let descriptor = unsafe {
            let base = self.0.base.add(at as usize);
            let address = self.0.address + at as usize;
            super::buffer::Descriptor::new(&self.0.backing, base, address, self.0.key, len)
        };
        Self::from_descriptor(descriptor)
    }
}
