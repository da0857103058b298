//! The commands behind raw Ethernet: queues, their two kinds of interface, and flow tables.

use ferrib_hca::mlx5::layout::segments::{WQEBB, record};
use ferrib_hca::mlx5::layout::{self, Layout, Opcode, Wq, queue_state, wq_type};

use super::{Call, Outcome};
use crate::engine::qp::SendQueue;
use crate::engine::raw::{FlowTable, Queue, Sq, Target, Tir};
use crate::engine::receive_queue::ReceiveQueue;
use crate::engine::ring::Ring;
use crate::verdict::{Refusal, require};

const LOG_MAX_TABLE_LEN: u8 = 16;
const MAX_TABLES: u32 = 64;

impl Call<'_> {
    /// Carries out the command, if it is one of these and the port is an Ethernet one.
    pub(super) fn dispatch_raw(&mut self, opcode: Opcode) -> Option<Outcome> {
        let handler = match opcode {
            Opcode::ALLOC_TRANSPORT_DOMAIN => Self::alloc_domain,
            Opcode::DEALLOC_TRANSPORT_DOMAIN => Self::dealloc_domain,
            Opcode::CREATE_TIS => Self::create_tis,
            Opcode::DESTROY_TIS => Self::destroy_tis,
            Opcode::CREATE_TIR => Self::create_tir,
            Opcode::DESTROY_TIR => Self::destroy_tir,
            Opcode::CREATE_RQ => Self::create_rq,
            Opcode::MODIFY_RQ => Self::modify_rq,
            Opcode::DESTROY_RQ => Self::destroy_rq,
            Opcode::CREATE_SQ => Self::create_sq,
            Opcode::MODIFY_SQ => Self::modify_sq,
            Opcode::DESTROY_SQ => Self::destroy_sq,
            Opcode::CREATE_FLOW_TABLE => Self::create_table,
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

    fn create_tir(&mut self) -> Outcome {
        let context = *layout::CreateTirIn::parse(self.input).ctx();
        let raw = &mut self.queues.raw;
        require!(context.disp_type() == 0, BadParameter, "only direct TIRs are modelled");
        let domain = context.transport_domain();
        let rq = context.inline_rqn();
        raw.domains.find(domain)?;
        raw.rqs.find(rq)?;
        let number = raw.tirs.insert(1 << self.caps.log_max_tir(), |_| Tir { domain, rq })?;
        raw.domains.hold(domain);
        raw.rqs.hold(rq);
        self.reply(layout::CreateTirOut::new().set_tirn(number))
    }

    fn destroy_tir(&mut self) -> Outcome {
        let raw = &mut self.queues.raw;
        let tir = raw.tirs.remove(layout::DestroyTirIn::parse(self.input).tirn())?;
        raw.domains.release(tir.domain);
        raw.rqs.release(tir.rq);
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
        require!(context.vsd(), BadParameter, "stripping VLAN tags is not offered");
        let strides = 16..=self.caps.max_wqe_sz_rq();
        require!(strides.contains(&(1 << wq.log_wq_stride())), BadParameter, "bad log_wq_stride");
        let ring = self.raw_ring(wq, state, cq, pages)?;
        let record = self.record(wq.dbr_addr(), record::RECEIVE)?;
        let work = ReceiveQueue::new(ring, record, pd, wq.log_wq_stride(), wq.log_wq_sz());
        let rq = Queue { work, state, cq, pd, user_index: context.user_index() };
        let number = self.queues.raw.rqs.insert(1 << self.caps.log_max_rq().min(20), |_| rq)?;
        self.cx.shared.cqs.hold(cq);
        self.cx.shared.pds.hold(pd);
        self.reply(layout::CreateRqOut::new().set_rqn(number))
    }

    fn modify_rq(&mut self) -> Outcome {
        let request = layout::ModifyRqIn::parse(self.input);
        let state = &mut self.queues.raw.rqs.find(request.rqn())?.state;
        change_state(state, request.rq_state(), request.ctx().state())
    }

    fn destroy_rq(&mut self) -> Outcome {
        let rq = self.queues.raw.rqs.remove(layout::DestroyRqIn::parse(self.input).rqn())?;
        self.cx.shared.cqs.release(rq.cq);
        self.cx.shared.pds.release(rq.pd);
        Ok(())
    }

    fn create_sq(&mut self) -> Outcome {
        let (request, pages) = self.request::<layout::CreateSqIn>();
        let context = request.ctx();
        let wq = request.ctx().wq();
        let state = context.state();
        let cq = context.cqn();
        let pd = wq.pd();
        let tis = context.tis_num_0();
        let uar = wq.uar_page();
        require!(context.tis_lst_sz() == 1, BadParameter, "an SQ has one TIS");
        require!(1 << wq.log_wq_stride() == WQEBB, BadParameter, "an SQ's stride is one block");
        self.queues.raw.tises.find(tis)?;
        self.cx.shared.uars.find(uar)?;
        let ring = self.raw_ring(wq, state, cq, pages)?;
        let record = self.record(wq.dbr_addr(), record::SEND)?;
        let work = SendQueue::new(ring, record, 1 << wq.log_wq_sz());
        let queue = Queue { work, state, cq, pd, user_index: context.user_index() };
        let limit = 1 << self.caps.log_max_sq().min(20);
        let number = self.queues.raw.sqs.insert(limit, |_| Sq { queue, tis, uar })?;
        self.queues.raw.tises.hold(tis);
        self.cx.shared.cqs.hold(cq);
        self.cx.shared.pds.hold(pd);
        self.reply(layout::CreateSqOut::new().set_sqn(number))
    }

    fn modify_sq(&mut self) -> Outcome {
        let request = layout::ModifySqIn::parse(self.input);
        let state = &mut self.queues.raw.sqs.find(request.sqn())?.queue.state;
        change_state(state, request.sq_state(), request.ctx().state())
    }

    fn destroy_sq(&mut self) -> Outcome {
        let sq = self.queues.raw.sqs.remove(layout::DestroySqIn::parse(self.input).sqn())?;
        self.queues.raw.tises.release(sq.tis);
        self.cx.shared.cqs.release(sq.queue.cq);
        self.cx.shared.pds.release(sq.queue.pd);
        Ok(())
    }

    /// The table that the command names. Every flow command has these fields in the same place.
    fn table_number(&self) -> Result<u32, Refusal> {
        let request = layout::DestroyFlowTableIn::parse(self.input);
        let own = request.table_type() == layout::TABLE_TYPE_NIC_RX && !request.other_vport();
        require!(own, BadParameter, "only this vport's receive tables are modelled");
        Ok(request.table_id())
    }

    fn table(&mut self) -> Result<&mut FlowTable, Refusal> {
        let number = self.table_number()?;
        self.queues.raw.tables.find(number)
    }

    fn create_table(&mut self) -> Outcome {
        self.table_number()?;
        let log_len = layout::CreateFlowTableIn::parse(self.input).flow_table_context().log_size();
        require!(log_len <= LOG_MAX_TABLE_LEN, ExceedsLimit, "the table is too long");
        let number = self.queues.raw.tables.insert(MAX_TABLES, |_| FlowTable::new(log_len))?;
        self.reply(layout::CreateFlowTableOut::new().set_table_id(number))
    }

    /// A modifier of 1 leaves the vport without a root.
    fn set_root(&mut self) -> Outcome {
        let connect = layout::SetFlowTableRootIn::parse(self.input).op_mod() == 0;
        if connect {
            self.table()?;
        } else {
            self.cx.verdicts.unproven("a root is disconnected, which Linux does only for IPoIB");
        }
        self.queues.raw.root = Some(self.table_number()?).filter(|_| connect);
        Ok(())
    }

    fn destroy_table(&mut self) -> Outcome {
        let groups = self.table()?.groups.describe_count();
        require!(groups.is_none(), ResourceBusy, "it still has {}", groups.unwrap_or_default());
        let number = self.table_number()?;
        self.queues.raw.root.take_if(|root| *root == number);
        self.queues.raw.tables.remove(number).map(drop)
    }

    fn create_group(&mut self) -> Outcome {
        let request = layout::CreateFlowGroupIn::parse(self.input);
        let number = self.table()?.add_group(&request)?;
        self.reply(layout::CreateFlowGroupOut::new().set_group_id(number))
    }

    fn destroy_group(&mut self) -> Outcome {
        let number = layout::DestroyFlowGroupIn::parse(self.input).group_id();
        self.table()?.groups.remove(number).map(drop)
    }

    fn set_entry(&mut self) -> Outcome {
        let (request, list) = self.request::<layout::SetFteIn>();
        let context = request.flow_context();
        let to = layout::DestFormatStruct::parse(list);
        let forwards = context.action() == layout::ACTION_FORWARD
            && context.destination_list_size() == 1
            && to.destination_type() == layout::DESTINATION_TIR;
        require!(forwards, BadParameter, "only forwarding to one TIR is modelled");
        let tir = to.destination_id();
        let value = *context.match_value().outer_headers();
        self.queues.raw.tirs.find(tir)?;
        let target = Target { tir, flow_tag: context.flow_tag() };
        if self.table()?.add_entry(request.flow_index(), context.group_id(), value, target)? {
            self.cx.verdicts.unproven("a flow entry that matches every frame may capture RoCE");
        }
        self.queues.raw.tirs.hold(tir);
        Ok(())
    }

    fn delete_entry(&mut self) -> Outcome {
        let index = layout::DeleteFteIn::parse(self.input).flow_index();
        let tir = self.table()?.remove_entry(index)?;
        self.queues.raw.tirs.release(tir);
        Ok(())
    }
}

fn change_state(state: &mut u8, from: u8, to: u8) -> Outcome {
    require!(from == *state, BadResourceState, "the queue is in state {state}, not {from}");
    let modelled = matches!(
        (from, to),
        (queue_state::RESET, queue_state::READY) | (queue_state::READY, queue_state::ERROR)
    );
    require!(modelled, BadParameter, "going from state {from} to {to} is not modelled");
    *state = to;
    Ok(())
}
