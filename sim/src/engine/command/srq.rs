//! Shared receive queues, and the XRC objects that Linux keeps as placeholders.

use ferrib_hca::mlx5::layout::segments::record;
use ferrib_hca::mlx5::layout::{
    AllocXrcdOut, CreateRmpIn, CreateRmpOut, CreateXrcSrqIn, CreateXrcSrqOut, DeallocXrcdIn,
    DestroyRmpIn, DestroyXrcSrqIn, Layout, ModifyRmpIn, QueryRmpIn, QueryRmpOut, Wq, queue_state,
    wq_type,
};

use super::{Call, Outcome};
use crate::engine::receive_queue::{ReceiveQueue, Srq};
use crate::engine::ring::{Buffer, Ring};
use crate::verdict::{Refusal, require};

impl Call<'_> {
    /// The ring of a work queue that has its own buffer.
    pub(super) fn work_queue(&mut self, wq: &Wq, pages: &[u8]) -> Result<Ring, Refusal> {
        require!(
            wq.log_wq_sz() <= self.caps.log_max_wq_sz().min(15),
            ExceedsLimit,
            "the queue is too long"
        );
        require!(!wq.wq_signature(), BadParameter, "WQE signatures are not offered");
        self.cx.shared.pds.find(wq.pd())?;
        let log_len = wq.log_wq_sz() + wq.log_wq_stride();
        Ok(Buffer::new(pages, wq.log_wq_pg_sz(), wq.page_offset(), 1 << log_len)?.ring(0, log_len))
    }

    pub(super) fn create_rmp(&mut self) -> Outcome {
        let (request, pages) = self.request::<CreateRmpIn>();
        let context = *request.ctx();
        let wq = request.ctx().wq();
        let stride = 1_u32 << wq.log_wq_stride();
        require!(context.state() == queue_state::READY, BadParameter, "an RMP starts ready");
        require!(wq.wq_type() == wq_type::LINKED_LIST, BadParameter, "an RMP is a linked list");
        require!(
            (32..=self.caps.max_wqe_sz_rq().into()).contains(&stride),
            BadParameter,
            "a WQE of {stride} bytes is too long, or has no room for its link and one segment"
        );
        let ring = self.work_queue(wq, pages)?;
        let record = self.record(wq.dbr_addr(), record::RECEIVE)?;
        let queue = ReceiveQueue::new(ring, record, wq.pd(), wq.log_wq_stride(), wq.log_wq_sz());
        let srq = Srq { queue: queue.linked(), context };
        let number = self.cx.shared.srqs.insert(1 << self.caps.log_max_rmp(), |_| srq)?;
        self.cx.shared.pds.hold(wq.pd());
        self.reply(CreateRmpOut::new().set_rmpn(number))
    }

    pub(super) fn modify_rmp(&mut self) -> Outcome {
        let request = ModifyRmpIn::parse(self.input);
        let srq = self.cx.shared.srqs.find(request.rmpn())?;
        let ready = [request.rmp_state(), request.ctx().state()] == [queue_state::READY; 2];
        require!(ready, BadResourceState, "an RMP goes only from ready to ready");
        if request.bitmask().lwm() {
            let limit = request.ctx().wq().lwm();
            let len = 1_u32 << srq.context.wq().log_wq_sz();
            require!(u32::from(limit) < len, BadParameter, "the limit is beyond the queue");
            srq.context.wq_mut().set_lwm(limit);
        }
        Ok(())
    }

    pub(super) fn query_rmp(&mut self) -> Outcome {
        let srq = self.cx.shared.srqs.find(QueryRmpIn::parse(self.input).rmpn())?;
        let mut reply = QueryRmpOut::new();
        let wq = reply.set_rmp_context(&srq.context).rmp_context_mut().wq_mut();
        wq.set_hw_counter(srq.queue.taken.into()).set_sw_counter(srq.queue.posted.into());
        self.reply(&reply)
    }

    pub(super) fn destroy_rmp(&mut self) -> Outcome {
        let srq = self.cx.shared.srqs.remove(DestroyRmpIn::parse(self.input).rmpn())?;
        self.cx.shared.pds.release(srq.queue.pd);
        Ok(())
    }

    pub(super) fn alloc_xrc_domain(&mut self) -> Outcome {
        require!(self.caps.xrc(), BadOperation, "XRC is not offered");
        let number = self.cx.shared.xrc_domains.insert(1 << self.caps.log_max_xrcd(), |_| ())?;
        self.reply(AllocXrcdOut::new().set_xrcd(number))
    }

    pub(super) fn dealloc_xrc_domain(&mut self) -> Outcome {
        self.cx.shared.xrc_domains.remove(DeallocXrcdIn::parse(self.input).xrcd()).map(drop)
    }

    pub(super) fn create_xrc_srq(&mut self) -> Outcome {
        let (request, pages) = self.request::<CreateXrcSrqIn>();
        let context = request.context();
        let shared = &mut *self.cx.shared;
        let named @ [pd, cq, domain] = [context.pd(), context.cqn(), context.xrcd()];
        shared.pds.find(pd)?;
        shared.cqs.find(cq)?;
        shared.xrc_domains.find(domain)?;
        let len = 16 << (context.log_xrc_srq_size() + context.log_rq_stride());
        Buffer::new(pages, context.log_page_size(), context.page_offset(), len)?;
        let number = shared.xrc_srqs.insert(1 << self.caps.log_max_srq().min(22), |_| named)?;
        shared.pds.hold(pd);
        shared.cqs.hold(cq);
        shared.xrc_domains.hold(domain);
        self.reply(CreateXrcSrqOut::new().set_xrc_srqn(number))
    }

    pub(super) fn destroy_xrc_srq(&mut self) -> Outcome {
        let shared = &mut *self.cx.shared;
        let [pd, cq, domain] =
            *shared.xrc_srqs.remove(DestroyXrcSrqIn::parse(self.input).xrc_srqn())?;
        shared.pds.release(pd);
        shared.cqs.release(cq);
        shared.xrc_domains.release(domain);
        Ok(())
    }
}
