//! Shared receive queues, which the adapter calls receive memory pools (RMPs).

use std::sync::Arc;

use super::layout::segments::OCTWORD;
use super::layout::{CreateRmpIn, DestroyRmpIn, ModifyRmpIn, QueryRmpIn, command, queue_state};
use super::object::{Object, log_ceiling};
use super::queue::SharedRing;
use super::queue_memory::QueueMemory;
use super::{Adapter, Pd};
use crate::attributes::DeviceAttributes;
use crate::error::{at_most, during};
use crate::{Result, provider};

/// Receives that several queue pairs draw on.
pub struct Srq {
    pub number: u32,
    entries: u32,
    stride: usize,
    memory: QueueMemory,
    _object: Object,
    pd: Arc<Pd>,
}

impl Srq {
    /// A queue for `receives` of up to `sges`. Its ring has at least one entry more.
    pub fn new(pd: &Arc<Pd>, receives: u32, sges: u32) -> Result<Arc<Self>> {
        let allocate = |len| QueueMemory::new(pd.adapter().dma(), len);
        Self::with_memory(pd, receives.max(1), sges, allocate)
    }

    /// The same, in the memory that `memory` gives for a ring of so many bytes.
    pub fn with_memory(
        pd: &Arc<Pd>,
        receives: u32,
        sges: u32,
        memory: impl FnOnce(usize) -> Result<QueueMemory>,
    ) -> Result<Arc<Self>> {
        during("creating a shared receive queue", || {
            let adapter = pd.adapter();
            let (entries, stride) = Self::sizes(receives, sges, adapter.attributes())?;
            let memory = memory(entries as usize * stride)?;

            let mut request = CreateRmpIn::new();
            let ring = request.ctx_mut().set_state(queue_state::READY).wq_mut();
            ring.set_log_wq_sz(entries.ilog2() as u8).set_log_wq_stride(stride.ilog2() as u8);
            ring.set_pd(pd.number).set_dbr_addr(memory.record.iova().0);
            let number = memory.create(&adapter.firmware, command::CREATE_RMP, &request)?.rmpn();
            let destroy = *DestroyRmpIn::new().set_rmpn(number);
            let _object = Object::new(&adapter.firmware, command::DESTROY_RMP, &destroy)
                .keeping(memory.both());
            Ok(Arc::new(Self { number, entries, stride, memory, _object, pd: pd.clone() }))
        })
    }

    /// The number and the size of the WQEs in the ring.
    pub fn sizes(receives: u32, sges: u32, limits: &DeviceAttributes) -> Result<(u32, usize)> {
        at_most("its size", receives, limits.max_srq_entries)?;
        // Each WQE starts with a link to the next, which is as large as a segment.
        at_most("the number of segments", sges, limits.max_receive_segments.saturating_sub(1))?;
        Ok((1 << log_ceiling(receives + 1), OCTWORD << log_ceiling(sges.max(1) + 1)))
    }

    pub fn adapter(&self) -> &Arc<Adapter> {
        self.pd.adapter()
    }
}

impl provider::Srq for Srq {
    fn number(&self) -> u32 {
        self.number
    }

    unsafe fn ring(&self) -> SharedRing {
        let geometry = self.adapter().receive_geometry(&self.memory, self.entries, self.stride);
        // SAFETY: this is the SRQ's geometry, and the caller keeps the SRQ for its one producer.
        unsafe { SharedRing::new(geometry) }
    }

    fn set_limit(&self, limit: u32) -> Result<()> {
        during(format_args!("setting the limit of shared receive queue {:#x}", self.number), || {
            at_most("the limit", limit, self.entries - 1)?;
            let mut request = ModifyRmpIn::new();
            request.set_rmpn(self.number).set_rmp_state(queue_state::READY);
            request.bitmask_mut().set_lwm(true);
            request.ctx_mut().set_state(queue_state::READY).wq_mut().set_lwm(limit as u16);
            self.pd.adapter().firmware.run(command::MODIFY_RMP, &request).map(drop)
        })
    }

    fn limit(&self) -> Result<u32> {
        during(format_args!("querying shared receive queue {:#x}", self.number), || {
            let request = *QueryRmpIn::new().set_rmpn(self.number);
            let reply = self.pd.adapter().firmware.run(command::QUERY_RMP, &request)?;
            Ok(reply.rmp_context().wq().lwm().into())
        })
    }
}
