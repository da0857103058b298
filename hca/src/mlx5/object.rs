//! What every firmware object has in common: memory that it keeps, and a command that ends it.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::firmware::{Firmware, encode};
use super::layout::{Command, Layout, StatusOut};
use crate::Result;
use crate::dma::DmaMemory;

/// Something in the firmware, destroyed when this is dropped.
pub(super) struct Object {
    firmware: Arc<Firmware>,
    /// The command that destroys it, until that has been tried.
    destroy: Option<Vec<u8>>,
    memory: Vec<Arc<DmaMemory>>,
}

impl Object {
    pub fn new<In: Layout>(
        firmware: &Arc<Firmware>,
        destroy: Command<In, StatusOut>,
        request: &In,
    ) -> Self {
        let destroy = Some(encode(destroy, request, &[]));
        Self { firmware: firmware.clone(), destroy, memory: Vec::new() }
    }

    /// Keeps `memory` for as long as the device can reach it through this object.
    pub fn keeping<'a>(mut self, memory: impl IntoIterator<Item = &'a Arc<DmaMemory>>) -> Self {
        self.memory.extend(memory.into_iter().cloned());
        self
    }

    /// Lets go of its memory, which the device no longer reaches, and keeps this.
    pub fn keep_instead<'a>(&mut self, memory: impl IntoIterator<Item = &'a Arc<DmaMemory>>) {
        self.memory = memory.into_iter().cloned().collect();
    }

    /// After `Ok` the device no longer reaches the memory. After `Err` that memory is leaked.
    pub fn destroy(&mut self) -> Result<()> {
        let Some(request) = self.destroy.take() else { return Ok(()) };
        match self.firmware.run_bytes(&request, StatusOut::LEN) {
            Err(error) if !self.firmware.function.is_cut_off() => {
                self.firmware.has_leftovers.store(true, Ordering::Relaxed);
                self.memory.iter().for_each(|memory| memory.leak());
                Err(error)
            }
            _ => Ok(()),
        }
    }
}

impl Drop for Object {
    fn drop(&mut self) {
        if let Err(error) = self.destroy() {
            tracing::warn!("{}: {error}; its memory is leaked", self.firmware.function.bus.name());
        }
    }
}

/// Objects of which later ones name earlier ones, and so are destroyed first.
#[derive(Default)]
pub(super) struct Stack(Vec<Object>);

impl Stack {
    pub fn push(&mut self, object: Object) {
        self.0.push(object);
    }
}

impl Drop for Stack {
    fn drop(&mut self) {
        self.0.reverse();
    }
}

/// The number of things of which a capability gives the logarithm.
pub(super) fn limit(logarithm: u8) -> u32 {
    1 << logarithm.min(31)
}

/// The logarithm of the smallest power of two that is at least `count`.
pub(super) fn log_ceiling(count: u32) -> u8 {
    (u32::BITS - count.saturating_sub(1).leading_zeros()) as u8
}
