//! DMA memory under one key.

use std::ptr::NonNull;
use std::sync::Arc;

use ferrib_hca::bus::Iova;
use ferrib_hca::dma::DmaMemory;
use ferrib_hca::mlx5::Key;

use crate::{Access, Error, ProtectionDomain, Result};

const CACHE_LINE: usize = 64;
const PAGE: usize = 4096;

/// What libibverbs calls a memory region. The key goes before the memory does.
pub(crate) struct Registration {
    key: Key,
    memory: Arc<DmaMemory>,
    len: usize,
    pd: ProtectionDomain,
}

impl Registration {
    pub(crate) fn new(pd: &ProtectionDomain, len: usize, access: Access) -> Result<Self> {
        let alignment = if len < PAGE { CACHE_LINE } else { PAGE };
        let memory = match len {
            0 => Err(Error::invalid("there must be at least one")),
            _ => pd.device().adapter().dma().alloc(len, alignment),
        };
        let memory =
            memory.map_err(|error| error.during(format_args!("registering {len} bytes")))?;
        Self::over(pd, memory, len, access)
    }

    pub(crate) fn over(
        pd: &ProtectionDomain,
        memory: DmaMemory,
        len: usize,
        access: Access,
    ) -> Result<Self> {
        let memory = Arc::new(memory);
        let key = Key::new(pd.hardware(), Arc::clone(&memory), 0..len, access)?;
        Ok(Self { key, memory, len, pd: pd.clone() })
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
        self.len
    }

    pub(crate) fn key(&self) -> u32 {
        self.key.value()
    }

    #[inline]
    pub(crate) fn pd(&self) -> &ProtectionDomain {
        &self.pd
    }
}
