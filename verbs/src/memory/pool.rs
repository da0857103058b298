//! Many buffers from one registration.

use std::fmt;
use std::sync::Arc;

use super::buffer::Descriptor;
use super::free_buffers::FreeBuffers;
use super::{Buffer, Registration, Usage};
use crate::{Error, ProtectionDomain, Result};

/// Buffers start on their own cache line, so neighbours never slow each other.
const ALIGNMENT: usize = 64;

/// Equal buffers cut from one registration. A dropped buffer comes back, from any thread.
///
/// Clones share the buffers. The memory lives until the pool and all its buffers are gone.
#[derive(Clone)]
pub struct BufferPool {
    free: Arc<FreeBuffers>,
    buffer_size: usize,
    _open: Arc<Open>,
}

/// Closes the stack when the pool's last clone is dropped.
struct Open(Arc<FreeBuffers>);

impl Drop for Open {
    fn drop(&mut self) {
        self.0.close();
    }
}

impl BufferPool {
    pub(crate) fn new(pd: &ProtectionDomain, buffer_size: usize, count: usize) -> Result<Self> {
        let len = Buffer::check_capacity(buffer_size)?;
        let stride = buffer_size.next_multiple_of(ALIGNMENT);
        let total = stride
            .checked_mul(count)
            .filter(|_| (1..=FreeBuffers::MOST).contains(&count))
            .ok_or_else(|| {
                Error::invalid(format!("it cannot hold {count} buffers"))
                    .during("creating a buffer pool")
            })?;
        let registration = Registration::new(pd, total, Usage::BUFFER)?;
        let free = FreeBuffers::new(count, Descriptor::cut(registration, stride, len).rev());
        Ok(Self { _open: Arc::new(Open(Arc::clone(&free))), free, buffer_size })
    }

    /// The buffer that came back last, or `None` if all are out. Its contents are its whole
    /// capacity, as its last user left them.
    #[inline]
    pub fn take(&self) -> Option<Buffer> {
        // SAFETY: `_open` keeps the stack from being closed.
        unsafe { self.free.take() }.map(Buffer::from_descriptor)
    }

    /// How many buffers are in the pool now.
    pub fn available(&self) -> usize {
        self.free.len()
    }

    /// How many buffers the pool has in all.
    pub fn capacity(&self) -> usize {
        self.free.capacity()
    }

    /// The capacity of each buffer.
    pub fn buffer_size(&self) -> usize {
        self.buffer_size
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
