//! DMA memory under one key.

use std::ptr::NonNull;
use std::sync::Arc;

use ferrib_hca::bus::Iova;
use ferrib_hca::dma::DmaMemory;
use ferrib_hca::provider::{Key, KeyConfig};

use crate::{Access, Error, ProtectionDomain, Result};

const CACHE_LINE: usize = 64;
const PAGE: usize = 4096;

/// What memory is registered for.
#[derive(Clone, Copy)]
pub(crate) struct Usage {
    access: Access,
    /// Whether the program may look at it while the device writes.
    is_polled: bool,
}

impl Usage {
    /// Its owner has it only between requests.
    pub(crate) const BUFFER: Self = Self { access: Access::LOCAL_WRITE, is_polled: false };

    /// Nobody writes it.
    pub(crate) fn shared_buffer(access: Access) -> Self {
        Self { access, is_polled: false }
    }

    pub(crate) fn shared_region(access: Access) -> Self {
        Self { access: access | Access::LOCAL_WRITE, is_polled: true }
    }
}

/// What libibverbs calls a memory region. The key goes before the memory does.
pub(crate) struct Registration {
    key: Box<dyn Key>,
    memory: Arc<DmaMemory>,
    pd: ProtectionDomain,
}

impl Registration {
    pub(crate) fn new(pd: &ProtectionDomain, len: usize, usage: Usage) -> Result<Self> {
        let alignment = if len < PAGE { CACHE_LINE } else { PAGE };
        let memory = match len {
            0 => Err(Error::invalid("there must be at least one")),
            _ => pd.device().provider().dma().alloc(len, alignment),
        };
        let memory =
            memory.map_err(|error| error.during(format_args!("registering {len} bytes")))?;
        Self::over(pd, memory, usage)
    }

    pub(crate) fn over(pd: &ProtectionDomain, memory: DmaMemory, usage: Usage) -> Result<Self> {
        let memory = Arc::new(memory);
        let whole = KeyConfig::whole(Arc::clone(&memory), usage.access);
        let config = KeyConfig { is_relaxed: !usage.is_polled, ..whole };
        let key = pd.device().provider().create_key(pd.hardware(), config)?;
        Ok(Self { key, memory, pd: pd.clone() })
    }

    #[inline]
    pub(crate) fn start(&self) -> NonNull<u8> {
        self.memory.start()
    }

    pub(crate) fn address(&self) -> Iova {
        self.memory.iova()
    }

    #[inline]
    pub(crate) fn size(&self) -> usize {
        self.memory.len()
    }

    pub(crate) fn key(&self) -> u32 {
        self.key.value()
    }

    #[inline]
    pub(crate) fn pd(&self) -> &ProtectionDomain {
        &self.pd
    }
}
