//! Completion queues.

use std::mem::offset_of;
use std::sync::Arc;

use zerocopy::IntoBytes;

use super::Adapter;
use super::layout::segments::{Cqe, Ownership};
use super::layout::{Cqc, CreateCqIn, DestroyCqIn, command};
use super::object::{Object, QueueMemory, log_ceiling};
use super::queue::{CompletionGeometry, CompletionRing};
use crate::error::{at_most, during};
use crate::{Result, provider};

/// A ring in which the adapter reports finished work.
pub struct Cq {
    pub number: u32,
    pub entries: u32,
    pub memory: QueueMemory,
    _object: Object,
    adapter: Arc<Adapter>,
}

impl Cq {
    /// A queue that holds at least `completions`. Its ring has at least one entry more.
    pub fn new(adapter: &Arc<Adapter>, completions: u32) -> Result<Arc<Self>> {
        during("creating a completion queue", || {
            at_most("its size", completions, adapter.attributes().max_cq_entries)?;
            let log_entries = log_ceiling(completions.max(1) + 1);
            let memory = QueueMemory::new(adapter.dma(), size_of::<Cqe>() << log_entries)?;
            for entry in (0..memory.ring.len()).step_by(size_of::<Cqe>()) {
                memory.ring.write(entry + offset_of!(Cqe, ownership), Ownership::EMPTY.as_bytes());
            }
            let mut context = Cqc::new();
            context.set_log_cq_size(log_entries).set_uar_page(adapter.uar.number);
            Self::create(adapter, context, memory)
        })
    }

    /// Completes `context` with what all CQs have alike, and creates the queue.
    pub fn create(
        adapter: &Arc<Adapter>,
        mut context: Cqc,
        memory: QueueMemory,
    ) -> Result<Arc<Self>> {
        context.set_dbr_addr(memory.record.iova().0);
        context.set_c_eqn(adapter.events.completion_queue.into());
        let request = *CreateCqIn::new().set_cqc(&context);
        let number = memory.create(&adapter.firmware, command::CREATE_CQ, &request)?.cqn();
        let destroy = *DestroyCqIn::new().set_cqn(number);
        let _object =
            Object::new(&adapter.firmware, command::DESTROY_CQ, &destroy).keeping(memory.both());
        let entries = 1 << context.log_cq_size();
        Ok(Arc::new(Self { number, entries, memory, _object, adapter: adapter.clone() }))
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
        let geometry = CompletionGeometry {
            number: self.number,
            ring: self.memory.ring.at(0, self.entries as usize * size_of::<Cqe>()),
            entries: self.entries,
            record: self.memory.record_start(),
            uar: self.adapter.uar.offset,
        };
        // SAFETY: this is the CQ's geometry, and the caller keeps the CQ for its one consumer.
        unsafe { CompletionRing::new(geometry, self.adapter.registers()) }
    }
}
