//! Shared receive queues, plain (RMPs) and of XRC, and XRC's domains.

use ferrib_hca::mlx5::layout::segments::record;
use ferrib_hca::mlx5::layout::{
    AllocXrcdOut, ArmXrcSrqIn, CreateRmpIn, CreateRmpOut, CreateXrcSrqIn, CreateXrcSrqOut,
    DeallocXrcdIn, DestroyRmpIn, DestroyXrcSrqIn, Layout, ModifyRmpIn, NO_USER_INDEX, QueryRmpIn,
    QueryRmpOut, QueryXrcSrqIn, QueryXrcSrqOut, Rmpc, Wq, XrcSrqc, queue_state, wq_type,
};

use super::{Call, Outcome};
use crate::engine::receive_queue::{ReceiveQueue, Srq, SrqContext};
use crate::engine::ring::{Buffer, Ring};
use crate::verdict::{Refusal, Status, require};

impl Call<'_> {
    /// The ring of a work queue that has its own buffer.
    pub(super) fn work_queue(&mut self, wq: &Wq, pages: &[u8]) -> Result<Ring, Refusal> {
        require!(
            wq.log_wq_sz() <= self.caps.log_max_wq_sz().min(15),
            ExceedsLimit,
            "the queue is too long"
        );
        require!(!wq.wq_signature(), BadParameter, "WQE signatures are not offered");
        let log_len = wq.log_wq_sz() + wq.log_wq_stride();
        Ok(Buffer::new(pages, wq.log_wq_pg_sz(), wq.page_offset(), 1 << log_len)?.ring(0, log_len))
    }

    pub(super) fn create_rmp(&mut self) -> Outcome {
        let (request, pages) = self.request::<CreateRmpIn>();
        let context = *request.ctx();
        let wq = request.ctx().wq();
        require!(context.state() == queue_state::READY, BadParameter, "an RMP starts ready");
        require!(wq.wq_type() == wq_type::LINKED_LIST, BadParameter, "an RMP is a linked list");
        self.check_stride(wq.log_wq_stride())?;
        self.cx.shared.pds.find(wq.pd())?;
        let ring = self.work_queue(wq, pages)?;
        let record = self.record(wq.dbr_addr(), record::RECEIVE)?;
        let queue = ReceiveQueue::new(ring, record, wq.pd(), wq.log_wq_stride(), wq.log_wq_sz());
        let srq = Srq { queue: queue.linked(), limit: wq.lwm(), context: SrqContext::Rmp(context) };
        let number = self.cx.shared.srqs.insert(1 << self.caps.log_max_rmp(), |_| srq)?;
        self.cx.shared.pds.hold(wq.pd());
        self.reply(CreateRmpOut::new().set_rmpn(number))
    }

    fn check_stride(&self, log_stride: u8) -> Outcome {
        let stride = 1_u32 << log_stride;
        require!(
            (32..=self.caps.max_wqe_sz_rq().into()).contains(&stride),
            BadParameter,
            "a WQE of {stride} bytes is too long, or has no room for its link and one segment"
        );
        Ok(())
    }

    fn rmp(&mut self, number: u32) -> Result<(&mut Srq, Rmpc), Refusal> {
        let srq = self.cx.shared.srqs.find(number)?;
        match srq.context {
            SrqContext::Rmp(context) => Ok((srq, context)),
            _ => Err(Refusal::new(Status::BadResource, format!("no RMP {number:#x}"))),
        }
    }

    fn xrc_srq(&mut self, number: u32) -> Result<(&mut Srq, XrcSrqc), Refusal> {
        let srq = self.cx.shared.srqs.find(number)?;
        match srq.context {
            SrqContext::Xrc { context, .. } => Ok((srq, context)),
            _ => Err(Refusal::new(Status::BadResource, format!("no XRC SRQ {number:#x}"))),
        }
    }

    pub(super) fn modify_rmp(&mut self) -> Outcome {
        let request = ModifyRmpIn::parse(self.input);
        let (srq, _) = self.rmp(request.rmpn())?;
        let ready = [request.rmp_state(), request.ctx().state()] == [queue_state::READY; 2];
        require!(ready, BadResourceState, "an RMP goes only from ready to ready");
        if request.bitmask().lwm() { srq.arm(request.ctx().wq().lwm()) } else { Ok(()) }
    }

    pub(super) fn query_rmp(&mut self) -> Outcome {
        let (srq, context) = self.rmp(QueryRmpIn::parse(self.input).rmpn())?;
        let mut reply = QueryRmpOut::new();
        let wq = reply.set_rmp_context(&context).rmp_context_mut().wq_mut().set_lwm(srq.limit);
        wq.set_hw_counter(srq.queue.taken.into()).set_sw_counter(srq.queue.posted.into());
        self.reply(&reply)
    }

    pub(super) fn destroy_rmp(&mut self) -> Outcome {
        let number = DestroyRmpIn::parse(self.input).rmpn();
        self.rmp(number)?;
        let srq = self.cx.shared.srqs.remove(number)?;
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
        let context = *request.context();
        let (log_len, log_stride) = (context.log_xrc_srq_size(), context.log_rq_stride() + 4);
        require!(log_len <= self.caps.log_max_srq_sz(), ExceedsLimit, "the queue is too long");
        self.check_stride(log_stride)?;
        let len = 1 << (log_len + log_stride);
        let buffer = Buffer::new(pages, context.log_page_size(), context.page_offset(), len)?;
        let record = self.record(context.record(), record::RECEIVE)?;
        let ring = buffer.ring(0, log_len + log_stride);
        let queue = ReceiveQueue::new(ring, record, context.pd(), log_stride, log_len).linked();
        let index = Some(context.user_index())
            .filter(|&index| self.caps.cqe_version() == 1 && index != NO_USER_INDEX);

        let shared = &mut *self.cx.shared;
        shared.pds.find(context.pd())?;
        shared.cqs.find(context.cqn())?;
        shared.xrc_domains.find(context.xrcd())?;
        let number = shared.srqs.insert(1 << self.caps.log_max_srq(), |number| Srq {
            queue,
            limit: context.lwm(),
            context: SrqContext::Xrc { context, name: index.unwrap_or(number) },
        })?;
        shared.pds.hold(context.pd());
        shared.cqs.hold(context.cqn());
        shared.xrc_domains.hold(context.xrcd());
        self.reply(CreateXrcSrqOut::new().set_xrc_srqn(number))
    }

    pub(super) fn arm_xrc_srq(&mut self) -> Outcome {
        let request = ArmXrcSrqIn::parse(self.input);
        require!(request.op_mod() == 1, BadOperation, "op_mod is {}", request.op_mod());
        self.xrc_srq(request.xrc_srqn())?.0.arm(request.lwm())
    }

    pub(super) fn query_xrc_srq(&mut self) -> Outcome {
        let (srq, mut context) = self.xrc_srq(QueryXrcSrqIn::parse(self.input).xrc_srqn())?;
        context.set_lwm(srq.limit);
        self.reply(QueryXrcSrqOut::new().set_context(&context))
    }

    pub(super) fn destroy_xrc_srq(&mut self) -> Outcome {
        let number = DestroyXrcSrqIn::parse(self.input).xrc_srqn();
        let (_, context) = self.xrc_srq(number)?;
        let shared = &mut *self.cx.shared;
        shared.srqs.remove(number)?;
        shared.pds.release(context.pd());
        shared.cqs.release(context.cqn());
        shared.xrc_domains.release(context.xrcd());
        self.queues.qps.iter_mut().for_each(|qp| qp.lose_xrc_srq(&mut self.cx, number));
        Ok(())
    }
}
