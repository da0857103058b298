//! Completion queues.

use std::sync::Arc;

use super::Adapter;
use super::layout::{Cqc, CreateCqIn, DestroyCqIn, command};
use super::object::{Object, log_ceiling};
use super::queue::CompletionRing;
use super::queue_memory::QueueMemory;
use super::uar::Uar;
use crate::attributes::DeviceAttributes;
use crate::error::{at_most, during};
use crate::{Result, provider};

/// A ring in which the adapter reports finished work.
pub struct Cq {
    pub number: u32,
    pub entries: u32,
    pub memory: QueueMemory,
    _object: Object,
    pub(super) uar: Arc<Uar>,
    adapter: Arc<Adapter>,
}

impl Cq {
    /// A queue that holds at least `completions`. Its ring has at least one entry more.
    pub fn new(adapter: &Arc<Adapter>, completions: u32) -> Result<Arc<Self>> {
        during("creating a completion queue", || {
            let entries = Self::entries(completions, adapter.attributes())?;
            let memory = QueueMemory::for_completions(adapter.dma(), entries)?;
            let mut context = Cqc::new();
            context.set_log_cq_size(entries.ilog2() as u8);
            Self::create(adapter, adapter.queue_uar()?, context, memory)
        })
    }

    /// The size of the ring for `completions`.
    pub fn entries(completions: u32, limits: &DeviceAttributes) -> Result<u32> {
        at_most("its size", completions, limits.max_cq_entries)?;
        Ok(1 << log_ceiling(completions.max(1) + 1))
    }

    /// Completes `context` with what all CQs have alike, and creates the queue.
    pub(super) fn create(
        adapter: &Arc<Adapter>,
        uar: Arc<Uar>,
        mut context: Cqc,
        memory: QueueMemory,
    ) -> Result<Arc<Self>> {
        context.set_dbr_addr(memory.record.iova().0).set_uar_page(uar.number);
        context.set_c_eqn(adapter.events.completion_queue.into());
        let request = *CreateCqIn::new().set_cqc(&context);
        let number = memory.create(&adapter.firmware, command::CREATE_CQ, &request)?.cqn();
        let destroy = *DestroyCqIn::new().set_cqn(number);
        let _object =
            Object::new(&adapter.firmware, command::DESTROY_CQ, &destroy).keeping(memory.both());
        let entries = 1 << context.log_cq_size();
        Ok(Arc::new(Self { number, entries, memory, _object, uar, adapter: adapter.clone() }))
    }

    /// The adapter that it belongs to.
    pub fn adapter(&self) -> &Arc<Adapter> {
        &self.adapter
    }
}

impl provider::Cq for Cq {
    fn number(&self) -> u32 {
        self.number
    }

    unsafe fn ring(&self) -> CompletionRing {
        let geometry = self.memory.completion_geometry(self.uar.offset, self.number, self.entries);
        // SAFETY: this is the CQ's geometry, and the caller keeps the CQ for its one consumer.
        unsafe { CompletionRing::new(geometry, self.adapter.registers()) }
    }
}
