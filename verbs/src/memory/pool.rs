//! Many buffers from one registration.

use std::fmt;
use std::sync::Arc;

use crossbeam_queue::ArrayQueue;

use super::buffer::Descriptor;
use super::{Buffer, Registration};
use crate::{Access, Error, ProtectionDomain, Result};

/// Buffers start on their own cache line, so neighbours never slow each other.
const ALIGNMENT: usize = 64;

/// Equal buffers cut from one registration. A dropped buffer comes back, from any thread.
///
/// Clones share the buffers. The memory lives until the pool and all its buffers are gone.
#[derive(Clone)]
pub struct BufferPool(Arc<FreeBuffers>);

pub(super) struct FreeBuffers {
    free: ArrayQueue<Box<Descriptor>>,
    buffer_size: usize,
}

impl FreeBuffers {
    #[inline]
    pub(super) fn put(&self, descriptor: Box<Descriptor>) {
        // The queue has a place for every descriptor of the pool.
        _ = self.free.push(descriptor);
    }
}

impl BufferPool {
    pub(crate) fn new(pd: &ProtectionDomain, buffer_size: usize, count: usize) -> Result<Self> {
        let len = Buffer::check_capacity(buffer_size)?;
        let stride = buffer_size.next_multiple_of(ALIGNMENT);
        let total = stride.checked_mul(count).filter(|total| *total > 0).ok_or_else(|| {
            Error::invalid(format!("it cannot hold {count} buffers"))
                .during("creating a buffer pool")
        })?;
        let registration = Registration::new(pd, total, Access::LOCAL_WRITE)?;
        let pool = FreeBuffers { free: ArrayQueue::new(count), buffer_size };
        Descriptor::cut(registration, stride, len).for_each(|descriptor| pool.put(descriptor));
        Ok(Self(Arc::new(pool)))
    }

    /// A buffer whose contents are its whole capacity, as its last user left them; or `None` if
    /// all are out.
    #[inline]
    pub fn take(&self) -> Option<Buffer> {
        let descriptor = self.0.free.pop()?;
        Some(Buffer::from_descriptor(descriptor, Some(Arc::clone(&self.0))))
    }

    /// How many buffers are in the pool now.
    pub fn available(&self) -> usize {
        self.0.free.len()
    }

    /// How many buffers the pool has in all.
    pub fn capacity(&self) -> usize {
        self.0.free.capacity()
    }

    /// The capacity of each buffer.
    pub fn buffer_size(&self) -> usize {
        self.0.buffer_size
    }
}

impl fmt::Debug for BufferPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let available = self.available();
        let capacity = self.capacity();
        let size = self.buffer_size();
        write!(f, "BufferPool({available} of {capacity} buffers of {size} bytes)")
    }
}

/// A pool that doubles when all its buffers are out, so it holds at most twice what its user does.
#[derive(Debug)]
pub struct GrowingPool {
    pd: ProtectionDomain,
    /// Never empty.
    pools: Vec<BufferPool>,
}

impl GrowingPool {
    /// Starts with `first`, and registers further buffers of that size with `pd`.
    pub fn new(pd: &ProtectionDomain, first: BufferPool) -> Self {
        Self { pd: pd.clone(), pools: vec![first] }
    }

    /// A buffer, as from [`BufferPool::take`].
    pub fn take(&mut self) -> Result<Buffer> {
        loop {
            if let Some(buffer) = self.pools.iter().find_map(BufferPool::take) {
                return Ok(buffer);
            }
            let count = self.pools.iter().map(BufferPool::capacity).sum();
            self.pools.push(self.pd.pool(self.pools[0].buffer_size(), count)?);
        }
    }
}
