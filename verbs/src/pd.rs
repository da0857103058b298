//! Protection domains.

use std::collections::HashMap;
use std::fmt;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use ferrib_hca::dma::Rights;
use ferrib_hca::provider::Pd;

use crate::memory::{Backing, KeyHistory, Registration, Usage};
use crate::{
    Access, Address, AddressHandle, Buffer, BufferPool, Device, KeyPool, Port, QpKind,
    QueuePairBuilder, Result, SharedReceiveQueue, SharedRegion, Span,
};

/// Tells domains apart across all devices of the process, whose own numbers repeat.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct PdId(u64);

/// A set of queues and memory that may be used together. Clones share it, and compare equal.
///
/// A key works on every QP of its domain, so give peers that must not reach each other's memory
/// separate domains.
#[derive(Clone)]
pub struct ProtectionDomain(Arc<Inner>);

struct Inner {
    hardware: Arc<dyn Pd>,
    id: PdId,
    /// What became of each pooled key that was destroyed, by its index in the device.
    dead_keys: Mutex<HashMap<u32, KeyHistory>>,
    device: Device,
}

impl ProtectionDomain {
    pub(crate) fn new(device: &Device) -> Result<Self> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let id = PdId(NEXT_ID.fetch_add(1, Ordering::Relaxed));
        Ok(Self(Arc::new(Inner {
            hardware: device.provider().create_pd()?,
            id,
            dead_keys: Mutex::default(),
            device: device.clone(),
        })))
    }

    /// The device that it belongs to.
    #[inline]
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    /// Registers one zeroed buffer. That takes a firmware command; for many, use a
    /// [`pool`](Self::pool).
    pub fn buffer(&self, len: usize) -> Result<Buffer> {
        Buffer::check_capacity(len)?;
        Registration::new(self, len, Usage::BUFFER).map(Buffer::whole)
    }

    /// Registers `count` zeroed buffers of `buffer_size` bytes at once.
    pub fn pool(&self, buffer_size: usize, count: usize) -> Result<BufferPool> {
        BufferPool::new(self, buffer_size, count)
    }

    /// Registers borrowed memory as a buffer. For memory that can be handed over,
    /// [`buffer_in`](Self::buffer_in) is safe.
    ///
    /// # Safety
    ///
    /// `memory` must be initialised and writable. Until the buffer has been dropped, wherever it
    /// has moved meanwhile, the memory must stay mapped and must not be used except through it.
    pub unsafe fn foreign_buffer(&self, memory: NonNull<[u8]>) -> Result<Buffer> {
        Buffer::check_capacity(memory.len())?;
        let dma = self.device().provider().dma();
        // SAFETY: the caller keeps the memory for as long as the buffer, which owns the mapping.
        let mapped = unsafe { dma.map_foreign(memory.cast(), memory.len(), Rights::ReadWrite) };
        Registration::over(self, mapped?, Usage::BUFFER).map(Buffer::whole)
    }

    /// Names `len` bytes by the address and the L_Key that the device knows them by, as an
    /// `ibv_sge` does. The device checks both, and fails a request if they are wrong.
    ///
    /// # Safety
    ///
    /// From the post of a request that uses the span to its completion, the key must not pass to
    /// other memory, and nothing may write those bytes, nor read them if the request writes them.
    pub unsafe fn raw_span(&self, address: u64, key: u32, len: usize) -> Span {
        Span::new(Backing::Raw(self.clone()), address, key, len)
    }

    /// Registers zeroed memory that peers may use with `access` for as long as it lives.
    pub fn shared_region(&self, len: usize, access: Access) -> Result<SharedRegion> {
        Registration::new(self, len, Usage::shared_region(access)).map(SharedRegion::whole)
    }

    /// Makes `count` keys, each of which can [expose](crate::QueuePair::expose) one buffer at a time.
    pub fn keys(&self, count: usize) -> Result<KeyPool> {
        KeyPool::new(self, count)
    }

    /// Prepares an address for datagrams that leave through `port`. That takes no firmware command.
    pub fn address_handle(&self, port: &Port, address: &Address) -> Result<AddressHandle> {
        AddressHandle::new(self, port, address)
    }

    /// Starts to describe a queue pair.
    pub fn queue_pair(&self, kind: QpKind) -> QueuePairBuilder {
        QueuePairBuilder::new(self.clone(), kind)
    }

    /// Makes a queue of `depth` receives, each of up to `max_pieces` chained buffers, on which
    /// many QPs can draw.
    pub fn shared_receive_queue(&self, depth: u32, max_pieces: u32) -> Result<SharedReceiveQueue> {
        SharedReceiveQueue::new(self, depth, max_pieces)
    }

    #[inline]
    pub(crate) fn id(&self) -> PdId {
        self.0.id
    }

    pub(crate) fn dead_keys(&self) -> &Mutex<HashMap<u32, KeyHistory>> {
        &self.0.dead_keys
    }

    pub(crate) fn hardware(&self) -> &Arc<dyn Pd> {
        &self.0.hardware
    }
}

impl PartialEq for ProtectionDomain {
    fn eq(&self, other: &Self) -> bool {
        self.id() == other.id()
    }
}

impl Eq for ProtectionDomain {}

impl fmt::Debug for ProtectionDomain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ProtectionDomain({:#x} of {})", self.hardware().number(), self.device().name())
    }
}
