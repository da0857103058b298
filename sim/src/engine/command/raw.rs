//! The commands behind raw Ethernet: its queues, and where they enter the port.

use ferrib_hca::mlx5::layout::segments::{WQEBB, record};
use ferrib_hca::mlx5::layout::{self, Layout, Opcode, Wq, queue_state, wq_type};

use super::{Call, Outcome};
use crate::engine::qp::SendQueue;
use crate::engine::raw::{Queue, Rq, Sq};
use crate::engine::receive_queue::ReceiveQueue;
use crate::engine::ring::Ring;
use crate::verdict::{Refusal, require};

impl Call<'_> {
    /// Carries out the command, if it is one of these and the port is an Ethernet one.
    pub(super) fn dispatch_raw(&mut self, opcode: Opcode) -> Option<Outcome> {
        let handler = match opcode {
            Opcode::ALLOC_TRANSPORT_DOMAIN => Self::alloc_domain,
            Opcode::DEALLOC_TRANSPORT_DOMAIN => Self::dealloc_domain,
            Opcode::CREATE_TIS => Self::create_tis,
            Opcode::DESTROY_TIS => Self::destroy_tis,
            Opcode::CREATE_TIR => Self::create_tir,
            Opcode::MODIFY_TIR => Self::modify_tir,
            Opcode::DESTROY_TIR => Self::destroy_tir,
            Opcode::CREATE_RQT => Self::create_rqt,
            Opcode::MODIFY_RQT => Self::modify_rqt,
            Opcode::DESTROY_RQT => Self::destroy_rqt,
            Opcode::CREATE_RQ => Self::create_rq,
            Opcode::MODIFY_RQ => Self::modify_rq,
            Opcode::QUERY_RQ => Self::query_rq,
            Opcode::DESTROY_RQ => Self::destroy_rq,
            Opcode::CREATE_SQ => Self::create_sq,
            Opcode::MODIFY_SQ => Self::modify_sq,
            Opcode::QUERY_SQ => Self::query_sq,
            Opcode::DESTROY_SQ => Self::destroy_sq,
            Opcode::CREATE_FLOW_TABLE => Self::create_table,
            Opcode::MODIFY_FLOW_TABLE => Self::modify_table,
            Opcode::SET_FLOW_TABLE_ROOT => Self::set_root,
            Opcode::DESTROY_FLOW_TABLE => Self::destroy_table,
            Opcode::CREATE_FLOW_GROUP => Self::create_group,
            Opcode::DESTROY_FLOW_GROUP => Self::destroy_group,
            Opcode::SET_FLOW_TABLE_ENTRY => Self::set_entry,
            Opcode::DELETE_FLOW_TABLE_ENTRY => Self::delete_entry,
            _ => return None,
        };
        self.cx.port.ethernet.then(|| handler(self))
    }

    fn alloc_domain(&mut self) -> Outcome {
        let limit = 1 << self.caps.log_max_transport_domain();
        let number = self.queues.raw.domains.insert(limit, |_| ())?;
        self.reply(layout::AllocTransportDomainOut::new().set_transport_domain(number))
    }

    fn dealloc_domain(&mut self) -> Outcome {
        let number = layout::DeallocTransportDomainIn::parse(self.input).transport_domain();
        self.queues.raw.domains.remove(number).map(drop)
    }

    fn create_tis(&mut self) -> Outcome {
        let domain = layout::CreateTisIn::parse(self.input).ctx().transport_domain();
        let raw = &mut self.queues.raw;
        raw.domains.find(domain)?;
        let number = raw.tises.insert(1 << self.caps.log_max_tis(), |_| domain)?;
        raw.domains.hold(domain);
        self.reply(layout::CreateTisOut::new().set_tisn(number))
    }

    fn destroy_tis(&mut self) -> Outcome {
        let domain =
            self.queues.raw.tises.remove(layout::DestroyTisIn::parse(self.input).tisn())?;
        self.queues.raw.domains.release(*domain);
        Ok(())
    }

    fn raw_ring(&mut self, wq: &Wq, state: u8, cq: u32, pages: &[u8]) -> Result<Ring, Refusal> {
        require!(state == queue_state::RESET, BadParameter, "a raw queue starts in reset");
        require!(wq.wq_type() == wq_type::CYCLIC, BadParameter, "a raw queue is cyclic");
        self.cx.shared.cqs.find(cq)?;
        self.work_queue(wq, pages)
    }

    fn create_rq(&mut self) -> Outcome {
        let (request, pages) = self.request::<layout::CreateRqIn>();
        let context = request.ctx();
        let wq = request.ctx().wq();
        let state = context.state();
        let cq = context.cqn();
        let pd = wq.pd();
        require!(context.mem_rq_type() == 0, BadParameter, "an RQ on an RMP is not modelled");
        self.counter_set(context.counter_set_id())?;
        // Linux gives no PD to the queue of one entry that it never starts, and that drops frames.
        if wq.log_wq_sz() > 0 || pd != 0 {
            self.cx.shared.pds.find(pd)?;
        }
        let strides = 16..=self.caps.max_wqe_sz_rq();
        require!(strides.contains(&(1 << wq.log_wq_stride())), BadParameter, "bad log_wq_stride");
        let ring = self.raw_ring(wq, state, cq, pages)?;
        let record = self.record(wq.dbr_addr(), record::RECEIVE)?;
        let work = ReceiveQueue::new(ring, record, pd, wq.log_wq_stride(), wq.log_wq_sz());
        let queue = Queue { work, state, cq, pd, user_index: context.user_index() };
        let rq = Rq { queue, strips_tags: !context.vsd(), counter_set: context.counter_set_id() };
        let number = self.queues.raw.rqs.insert(1 << self.caps.log_max_rq().min(20), |_| rq)?;
        self.cx.shared.cqs.hold(cq);
        self.cx.shared.pds.hold(pd);
        self.reply(layout::CreateRqOut::new().set_rqn(number))
    }

    fn modify_rq(&mut self) -> Outcome {
        let request = layout::ModifyRqIn::parse(self.input);
        let fields = request.modify_bitmask();
        require!(
            fields & !layout::MODIFY_RQ_VSD == 0,
            BadParameter,
            "fields {fields:#x} cannot be changed"
        );
        let rq = self.queues.raw.rqs.find(request.rqn())?;
        change_state(&mut rq.queue.state, request.rq_state(), request.ctx().state())?;
        if fields != 0 {
            rq.strips_tags = !request.ctx().vsd();
        }
        if rq.queue.state == queue_state::RESET {
            rq.queue.work.reset();
        }
        Ok(())
    }

    fn query_rq(&mut self) -> Outcome {
        let number = layout::QueryRqIn::parse(self.input).rqn();
        let queue = &self.queues.raw.rqs.find(number)?.queue;
        let mut reply = layout::QueryRqOut::new();
        let context = reply.context_mut().set_state(queue.state).set_cqn(queue.cq);
        context.set_user_index(queue.user_index).wq_mut().set_pd(queue.pd);
        self.reply(&reply)
    }

    fn destroy_rq(&mut self) -> Outcome {
        let rq = self.queues.raw.rqs.remove(layout::DestroyRqIn::parse(self.input).rqn())?;
        self.cx.shared.cqs.release(rq.queue.cq);
        self.cx.shared.pds.release(rq.queue.pd);
        Ok(())
    }

    fn create_sq(&mut self) -> Outcome {
        let (request, pages) = self.request::<layout::CreateSqIn>();
        let context = request.ctx();
        let wq = request.ctx().wq();
        let state = context.state();
        let cq = context.cqn();
        let pd = wq.pd();
        let tis = (context.tis_lst_sz() > 0).then(|| context.tis_num_0());
        let uar = wq.uar_page();
        require!(context.tis_lst_sz() <= 1, BadParameter, "an SQ has one TIS at most");
        require!(1 << wq.log_wq_stride() == WQEBB, BadParameter, "an SQ's stride is one block");
        tis.map(|tis| self.queues.raw.tises.find(tis)).transpose()?;
        self.cx.shared.pds.find(pd)?;
        self.cx.shared.uars.find(uar)?;
        let ring = self.raw_ring(wq, state, cq, pages)?;
        let record = self.record(wq.dbr_addr(), record::SEND)?;
        let work = SendQueue::new(ring, record, 1 << wq.log_wq_sz());
        let queue = Queue { work, state, cq, pd, user_index: context.user_index() };
        let limit = 1 << self.caps.log_max_sq().min(20);
        let number = self.queues.raw.sqs.insert(limit, |_| Sq { queue, tis, uar })?;
        tis.into_iter().for_each(|tis| self.queues.raw.tises.hold(tis));
        self.cx.shared.cqs.hold(cq);
        self.cx.shared.pds.hold(pd);
        self.reply(layout::CreateSqOut::new().set_sqn(number))
    }

    fn modify_sq(&mut self) -> Outcome {
        let request = layout::ModifySqIn::parse(self.input);
        let queue = &mut self.queues.raw.sqs.find(request.sqn())?.queue;
        // mlx5_ib leaves a raw QP's send queue in reset this way, when the QP goes to INIT.
        if [queue.state, request.sq_state(), request.ctx().state()] != [queue_state::RESET; 3] {
            change_state(&mut queue.state, request.sq_state(), request.ctx().state())?;
        }
        if queue.state == queue_state::RESET {
            queue.work.reset();
        }
        Ok(())
    }

    fn query_sq(&mut self) -> Outcome {
        let number = layout::QuerySqIn::parse(self.input).sqn();
        let queue = &self.queues.raw.sqs.find(number)?.queue;
        let mut reply = layout::QuerySqOut::new();
        let context = reply.context_mut().set_state(queue.state).set_cqn(queue.cq);
        context.set_user_index(queue.user_index).wq_mut().set_pd(queue.pd);
        self.reply(&reply)
    }

    fn destroy_sq(&mut self) -> Outcome {
        let sq = self.queues.raw.sqs.remove(layout::DestroySqIn::parse(self.input).sqn())?;
        sq.tis.into_iter().for_each(|tis| self.queues.raw.tises.release(tis));
        self.cx.shared.cqs.release(sq.queue.cq);
        self.cx.shared.pds.release(sq.queue.pd);
        Ok(())
    }
}

fn change_state(state: &mut u8, from: u8, to: u8) -> Outcome {
    require!(from == *state, BadResourceState, "the queue is in state {state}, not {from}");
    let exists = matches!(
        (from, to),
        (queue_state::RESET | queue_state::READY, queue_state::READY)
            | (queue_state::READY, queue_state::ERROR)
            | (queue_state::READY | queue_state::ERROR, queue_state::RESET)
    );
    require!(exists, BadParameter, "a queue cannot go from state {from} to {to}");
    *state = to;
    Ok(())
}
