//! Completion queues.

use std::os::fd::BorrowedFd;
use std::sync::{Arc, Mutex};

use super::Adapter;
use super::layout::{
    Cqc, CreateCqIn, DestroyCqIn, ModifyCqIn, RESIZE_CQ, RESIZE_FIELDS, command, cq_field,
    receive_scatter,
};
use super::object::{Object, log_ceiling};
use super::queue::CompletionRing;
use super::queue_memory::QueueMemory;
use super::uar::Uar;
use super::vector::Vector;
use crate::attributes::DeviceAttributes;
use crate::dma::DmaMemory;
use crate::error::{at_most, during};
use crate::provider::{self, MAX_MODERATION_PERIOD};
use crate::{Error, Result, lock};

/// A ring in which the adapter reports finished work.
pub struct Cq {
    pub number: u32,
    /// How long a message its entries can hold, as a QP's context says that.
    pub(super) receive_scatter: u8,
    pub(super) buffer: Mutex<CqBuffer>,
    /// Without one, its events go to the queue that the control task reads.
    vector: Option<Vector>,
    pub(super) uar: Arc<Uar>,
    adapter: Arc<Adapter>,
}

/// What a resizing replaces.
pub(super) struct CqBuffer {
    pub entries: u32,
    pub memory: QueueMemory,
    object: Object,
}

impl Cq {
    /// A queue that holds at least `completions`. Its ring has at least one entry more.
    ///
    /// Its interrupts raise `eventfd`, while the function has vectors left.
    pub fn new(
        adapter: &Arc<Adapter>,
        completions: u32,
        eventfd: Option<BorrowedFd<'_>>,
    ) -> Result<Arc<Self>> {
        during("creating a completion queue", || {
            let entries = Self::entries(completions, adapter.attributes())?;
            let memory = QueueMemory::for_completions(adapter.dma(), entries)?;
            let mut context = Cqc::new();
            context.set_log_cq_size(entries.ilog2() as u8);
            let uar = adapter.queue_uar()?;
            let vector = eventfd.map(|eventfd| Vector::new(adapter, &uar, eventfd)).transpose()?;
            Self::create(adapter, uar, context, memory, vector.flatten())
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
        vector: Option<Vector>,
    ) -> Result<Arc<Self>> {
        context.set_dbr_addr(memory.record.iova().0).set_uar_page(uar.number);
        let events = vector.as_ref().map_or(adapter.events.completion_queue, Vector::queue);
        context.set_c_eqn(events.into());
        let request = *CreateCqIn::new().set_cqc(&context);
        let number = memory.create(&adapter.firmware, command::CREATE_CQ, &request)?.cqn();
        let destroy = *DestroyCqIn::new().set_cqn(number);
        let object =
            Object::new(&adapter.firmware, command::DESTROY_CQ, &destroy).keeping(memory.both());
        let entries = 1 << context.log_cq_size();
        let receive_scatter = match context.cqe_sz() {
            0 => receive_scatter::UP_TO_32,
            _ => receive_scatter::UP_TO_64,
        };
        Ok(Arc::new(Self {
            number,
            receive_scatter,
            buffer: Mutex::new(CqBuffer { entries, memory, object }),
            vector,
            uar,
            adapter: adapter.clone(),
        }))
    }

    /// Moves it to `ring`, which has the size in `context`. The adapter ends the old ring with an
    /// entry that says so, and the consumer, which is another process, moves the others.
    pub(super) fn resize(&self, context: &Cqc, ring: Arc<DmaMemory>) -> Result<()> {
        let mut request = ModifyCqIn::new();
        request.set_op_mod(RESIZE_CQ).set_cqn(self.number).set_select(RESIZE_FIELDS);
        request.set_cqc(context);
        let memory = QueueMemory { ring, record: lock(&self.buffer).memory.record.clone() };
        memory.create(&self.adapter.firmware, command::MODIFY_CQ, &request)?;
        let buffer = &mut *lock(&self.buffer);
        buffer.object.keep_instead(memory.both());
        buffer.entries = 1 << context.log_cq_size();
        buffer.memory = memory;
        Ok(())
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

    fn moderate(&self, count: u16, microseconds: u16) -> Result<()> {
        during(format_args!("moderating the events of CQ {:#x}", self.number), || {
            if !self.adapter.capabilities.general.cq_moderation() {
                return Err(Error::unsupported("the device cannot do that"));
            }
            let most = MAX_MODERATION_PERIOD;
            at_most("the period in microseconds", u32::from(microseconds), u32::from(most))?;
            let mut request = ModifyCqIn::new();
            request.set_cqn(self.number).set_select(cq_field::PERIOD | cq_field::MAX_COUNT);
            request.cqc_mut().set_cq_period(microseconds).set_cq_max_count(count);
            self.adapter.firmware.run(command::MODIFY_CQ, &request).map(drop)
        })
    }

    fn take_events(&self, has_interrupted: bool) -> u8 {
        self.vector.as_ref().map_or(0, |vector| vector.take_events(has_interrupted))
    }

    unsafe fn ring(&self) -> CompletionRing {
        let CqBuffer { entries, memory, .. } = &*lock(&self.buffer);
        let geometry = memory.completion_geometry(self.uar.offset, self.number, *entries);
        // SAFETY: this is the CQ's geometry, and the caller keeps the CQ for its one consumer. Only
        // a consumer in another process resizes it.
        unsafe { CompletionRing::new(geometry, self.adapter.registers()) }
    }
}
