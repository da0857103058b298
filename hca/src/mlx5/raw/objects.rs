//! The firmware objects that make up a raw queue.

use std::sync::Arc;

use ferrib_wire::Qpn;

use super::{RECEIVES, SENDS, WQEBBS_PER_SEND, steering};
use crate::Result;
use crate::mlx5::layout::segments::{OCTWORD, WQEBB};
use crate::mlx5::layout::{
    CommandHeader, CreateRqIn, CreateSqIn, CreateTirIn, CreateTisIn, DeallocTransportDomainIn,
    DestroyRqIn, DestroySqIn, DestroyTirIn, DestroyTisIn, EthernetCaps, ModifyRqIn, ModifySqIn, Wq,
    capability_type, command, inline_mode_capability, queue_state, timestamp_format, wq_type,
};
use crate::mlx5::object::{Object, Stack};
use crate::mlx5::queue::{ReceiveGeometry, SendGeometry};
use crate::mlx5::queue_memory::QueueMemory;
use crate::mlx5::{Adapter, Cq, Pd, port};

const SEND_WQEBBS: u32 = SENDS * WQEBBS_PER_SEND;

pub(super) struct Objects {
    sq: u32,
    receive_memory: QueueMemory,
    send_memory: QueueMemory,
    _stack: Stack,
}

impl Objects {
    pub fn new(pd: &Arc<Pd>, cq: &Cq) -> Result<Self> {
        let adapter = pd.adapter();
        let receive_memory = QueueMemory::new(adapter.dma(), RECEIVES as usize * OCTWORD)?;
        let send_memory = QueueMemory::new(adapter.dma(), SEND_WQEBBS as usize * WQEBB)?;
        let mut builder = Builder { adapter, pd, cq, stack: Stack::default() };
        let domain = builder.transport_domain()?;
        let tis = builder.tis(domain)?;
        let sq = builder.send_queue(tis, &send_memory)?;
        let rq = builder.receive_queue(&receive_memory)?;
        let tir = builder.tir(domain, rq)?;
        steering::steer(adapter, &mut builder.stack, tir)?;
        Ok(Self { sq, receive_memory, send_memory, _stack: builder.stack })
    }

    pub fn receive_geometry(&self, adapter: &Adapter) -> ReceiveGeometry {
        adapter.receive_geometry(&self.receive_memory, RECEIVES, OCTWORD)
    }

    pub fn send_geometry(&self, adapter: &Adapter) -> SendGeometry {
        adapter.send_geometry(&adapter.uar, Qpn::new(self.sq), &self.send_memory, 0, SEND_WQEBBS)
    }
}

struct Builder<'a> {
    adapter: &'a Adapter,
    pd: &'a Pd,
    cq: &'a Cq,
    stack: Stack,
}

impl Builder<'_> {
    fn transport_domain(&mut self) -> Result<u32> {
        let firmware = &self.adapter.firmware;
        let number = firmware
            .run(command::ALLOC_TRANSPORT_DOMAIN, &CommandHeader::new())?
            .transport_domain();
        let destroy = *DeallocTransportDomainIn::new().set_transport_domain(number);
        self.stack.push(Object::new(firmware, command::DEALLOC_TRANSPORT_DOMAIN, &destroy));
        Ok(number)
    }

    fn tis(&mut self, domain: u32) -> Result<u32> {
        let firmware = &self.adapter.firmware;
        let mut request = CreateTisIn::new();
        request.ctx_mut().set_transport_domain(domain);
        let number = firmware.run(command::CREATE_TIS, &request)?.tisn();
        self.stack.push(Object::new(
            firmware,
            command::DESTROY_TIS,
            DestroyTisIn::new().set_tisn(number),
        ));
        Ok(number)
    }

    fn tir(&mut self, domain: u32, rq: u32) -> Result<u32> {
        let firmware = &self.adapter.firmware;
        let mut request = CreateTirIn::new();
        request.ctx_mut().set_transport_domain(domain).set_inline_rqn(rq);
        let number = firmware.run(command::CREATE_TIR, &request)?.tirn();
        self.stack.push(Object::new(
            firmware,
            command::DESTROY_TIR,
            DestroyTirIn::new().set_tirn(number),
        ));
        Ok(number)
    }

    fn ring(&self, memory: &QueueMemory, entries: u32, stride: usize) -> Wq {
        let mut ring = Wq::new();
        ring.set_wq_type(wq_type::CYCLIC)
            .set_pd(self.pd.number)
            .set_dbr_addr(memory.record.iova().0);
        *ring.set_log_wq_sz(entries.ilog2() as u8).set_log_wq_stride(stride.ilog2() as u8)
    }

    fn send_queue(&mut self, tis: u32, memory: &QueueMemory) -> Result<u32> {
        let firmware = &self.adapter.firmware;
        let general = &self.adapter.capabilities.general;
        let offloads: EthernetCaps =
            firmware.current_if(general.eth_net_offloads(), capability_type::ETHERNET)?;
        let mut request = CreateSqIn::new();
        let context = request.ctx_mut();
        context.set_wq(self.ring(memory, SEND_WQEBBS, WQEBB).set_uar_page(self.adapter.uar.number));
        context
            .set_cqn(self.cq.number)
            .set_tis_lst_sz(1)
            .set_tis_num_0(tis)
            .set_flush_in_error_en(true);
        context.set_ts_format(timestamp_format::for_capability(general.sq_ts_format()));
        if offloads.wqe_inline_mode() == inline_mode_capability::VPORT_CONTEXT {
            context.set_min_wqe_inline_mode(port::nic_context(firmware)?.min_wqe_inline_mode());
        }
        let number = memory.create(firmware, command::CREATE_SQ, &request)?.sqn();
        let object = Object::new(firmware, command::DESTROY_SQ, DestroySqIn::new().set_sqn(number));
        self.stack.push(object.keeping(memory.both()));
        let mut start = *ModifySqIn::new().set_sqn(number).set_sq_state(queue_state::RESET);
        start.ctx_mut().set_state(queue_state::READY);
        firmware.run(command::MODIFY_SQ, &start).map(|_| number)
    }

    fn receive_queue(&mut self, memory: &QueueMemory) -> Result<u32> {
        let firmware = &self.adapter.firmware;
        let general = &self.adapter.capabilities.general;
        let mut request = CreateRqIn::new();
        // Frames keep their VLAN tags.
        let context = request.ctx_mut().set_vsd(true);
        context.set_wq(&self.ring(memory, RECEIVES, OCTWORD)).set_cqn(self.cq.number);
        context.set_ts_format(timestamp_format::for_capability(general.rq_ts_format()));
        let number = memory.create(firmware, command::CREATE_RQ, &request)?.rqn();
        let object = Object::new(firmware, command::DESTROY_RQ, DestroyRqIn::new().set_rqn(number));
        self.stack.push(object.keeping(memory.both()));
        let mut start = *ModifyRqIn::new().set_rqn(number).set_rq_state(queue_state::RESET);
        start.ctx_mut().set_state(queue_state::READY);
        firmware.run(command::MODIFY_RQ, &start).map(|_| number)
    }
}
