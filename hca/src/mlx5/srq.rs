//! Shared receive queues, which the adapter calls receive memory pools (RMPs) unless they are XRC's.

use std::sync::Arc;

use super::layout::segments::OCTWORD;
use super::layout::{
    ArmXrcSrqIn, CreateRmpIn, CreateXrcSrqIn, DestroyRmpIn, DestroyXrcSrqIn, ModifyRmpIn,
    QueryRmpIn, QueryXrcSrqIn, command, queue_state,
};
use super::object::{Object, log_ceiling};
use super::queue::SharedRing;
use super::queue_memory::QueueMemory;
use super::xrc::XrcDomain;
use super::{Adapter, Cq, Pd};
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
    xrc: Option<XrcMembership>,
    pd: Arc<Pd>,
}

/// What makes an SRQ one of XRC, whose senders choose it.
pub struct XrcMembership {
    pub domain: Arc<XrcDomain>,
    pub cq: Arc<Cq>,
    /// The number by which completions name it.
    pub index: u32,
}

impl Srq {
    /// A queue for `receives` of up to `sges`. Its ring has at least one entry more.
    pub fn new(pd: &Arc<Pd>, receives: u32, sges: u32) -> Result<Arc<Self>> {
        let allocate = |len| QueueMemory::new(pd.adapter().dma(), len);
        Self::with_memory(pd, receives.max(1), sges, None, allocate)
    }

    /// The same, in the memory that `memory` gives for a ring of so many bytes.
    pub fn with_memory(
        pd: &Arc<Pd>,
        receives: u32,
        sges: u32,
        xrc: Option<XrcMembership>,
        memory: impl FnOnce(usize) -> Result<QueueMemory>,
    ) -> Result<Arc<Self>> {
        during("creating a shared receive queue", || {
            let adapter = pd.adapter();
            let (entries, stride) = Self::sizes(receives, sges, adapter.attributes())?;
            let memory = memory(entries as usize * stride)?;
            let logs = [entries.ilog2() as u8, stride.ilog2() as u8];
            let (number, object) = match &xrc {
                None => create_rmp(pd, logs, &memory)?,
                Some(xrc) => create_xrc_srq(pd, xrc, logs, &memory)?,
            };
            let _object = object.keeping(memory.both());
            Ok(Arc::new(Self { number, entries, stride, memory, _object, xrc, pd: pd.clone() }))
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

fn create_rmp(
    pd: &Pd,
    [log_entries, log_stride]: [u8; 2],
    memory: &QueueMemory,
) -> Result<(u32, Object)> {
    let firmware = &pd.adapter().firmware;
    let mut request = CreateRmpIn::new();
    let ring = request.ctx_mut().set_state(queue_state::READY).wq_mut();
    ring.set_log_wq_sz(log_entries).set_log_wq_stride(log_stride);
    ring.set_pd(pd.number).set_dbr_addr(memory.record.iova().0);
    let number = memory.create(firmware, command::CREATE_RMP, &request)?.rmpn();
    Ok((number, Object::new(firmware, command::DESTROY_RMP, DestroyRmpIn::new().set_rmpn(number))))
}

fn create_xrc_srq(
    pd: &Pd,
    xrc: &XrcMembership,
    [log_entries, log_stride]: [u8; 2],
    memory: &QueueMemory,
) -> Result<(u32, Object)> {
    let Adapter { firmware, capabilities, .. } = &**pd.adapter();
    let mut request = CreateXrcSrqIn::new();
    let context = request.context_mut();
    context.set_log_xrc_srq_size(log_entries).set_log_rq_stride(log_stride - OCTWORD.ilog2() as u8);
    context.set_pd(pd.number).set_record(memory.record.iova().0);
    context.set_xrcd(xrc.domain.number).set_cqn(xrc.cq.number);
    if capabilities.general.cqe_version() == 1 {
        context.set_user_index(xrc.index);
    }
    let number = memory.create(firmware, command::CREATE_XRC_SRQ, &request)?.xrc_srqn();
    let destroy = *DestroyXrcSrqIn::new().set_xrc_srqn(number);
    Ok((number, Object::new(firmware, command::DESTROY_XRC_SRQ, &destroy)))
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
            if self.xrc.is_some() {
                let mut request = ArmXrcSrqIn::new();
                request.set_op_mod(1).set_xrc_srqn(self.number).set_lwm(limit as u16);
                return self.adapter().firmware.run(command::ARM_XRC_SRQ, &request).map(drop);
            }
            let mut request = ModifyRmpIn::new();
            request.set_rmpn(self.number).set_rmp_state(queue_state::READY);
            request.bitmask_mut().set_lwm(true);
            request.ctx_mut().set_state(queue_state::READY).wq_mut().set_lwm(limit as u16);
            self.pd.adapter().firmware.run(command::MODIFY_RMP, &request).map(drop)
        })
    }

    fn limit(&self) -> Result<u32> {
        during(format_args!("querying shared receive queue {:#x}", self.number), || {
            if self.xrc.is_some() {
                let request = *QueryXrcSrqIn::new().set_xrc_srqn(self.number);
                let reply = self.adapter().firmware.run(command::QUERY_XRC_SRQ, &request)?;
                return Ok(reply.context().lwm().into());
            }
            let request = *QueryRmpIn::new().set_rmpn(self.number);
            let reply = self.pd.adapter().firmware.run(command::QUERY_RMP, &request)?;
            Ok(reply.rmp_context().wq().lwm().into())
        })
    }
}
