//! Creates, queries and destroys QPs, and attaches them to multicast groups.

use ferrib_hca::mlx5::layout::segments::{WQEBB, record};
use ferrib_hca::mlx5::layout::{
    CreateQpIn, CreateQpOut, Layout, McgIn, NO_USER_INDEX, QpIn, Qpc, QueryQpIn, QueryQpOut,
    migration_state, receive_scatter, rq_type, service_type, timestamp_format,
};
use ferrib_wire::{Gid, Psn};

use super::{Call, Outcome};
use crate::engine::Shared;
use crate::engine::qp::{Kind, Qp, Receives, SendQueue};
use crate::engine::receive_queue::{ReceiveQueue, SrqContext};
use crate::engine::ring::Buffer;
use crate::verdict::{Refusal, Status, require};

const LOG_WQEBB: u8 = WQEBB.ilog2() as u8;
/// A receive WQE's size is given relative to 16 bytes.
const LOG_OCTWORD: u8 = 4;

impl Shared {
    /// Counts a new QP as a user of every object that it names, or a destroyed one no longer.
    fn count_user(&mut self, qp: &Qp, is_new: bool) {
        let context = &qp.context;
        if qp.kind != Kind::Umr {
            self.pds.count_user(context.pd(), is_new);
        }
        if qp.sends.is_some() {
            self.cqs.count_user(context.cqn_snd(), is_new);
            self.uars.count_user(context.uar_page(), is_new);
        }
        if !matches!(qp.receives, Receives::None) {
            self.cqs.count_user(context.cqn_rcv(), is_new);
        }
        if let Receives::Shared(_) = qp.receives {
            self.srqs.count_user(context.srqn_rmpn_xrqn(), is_new);
        }
        if qp.kind == Kind::Xrc {
            self.xrc_domains.count_user(context.xrcd(), is_new);
        }
        qp.umems.iter().for_each(|&number| self.umems.count_user(number, is_new));
    }
}

impl Call<'_> {
    pub(super) fn create_qp(&mut self) -> Outcome {
        let (request, pages) = self.request::<CreateQpIn>();
        let mut context = *request.qpc();
        context.set_pm_state(migration_state::MIGRATED);
        let kind = self.kind(&context)?;
        self.check_features(&request)?;
        if kind != Kind::Umr {
            self.cx.shared.pds.find(context.pd())?;
        }
        let own = context.rq_type() == rq_type::REGULAR;
        let rq_len = if own {
            1 << (context.log_rq_size() + context.log_rq_stride() + LOG_OCTWORD)
        } else {
            0
        };
        let sq_len = if context.no_sq() { 0 } else { 1 << (context.log_sq_size() + LOG_WQEBB) };
        let mut umems = Vec::new();
        let buffer = if request.wq_umem_valid() {
            umems.push(request.wq_umem_id());
            self.umem_queue(request.wq_umem_id(), request.wq_umem_offset(), rq_len + sq_len)?
        } else {
            Buffer::new(pages, context.log_page_size(), context.page_offset(), rq_len + sq_len)?
        };
        if context.dbr_umem_valid() {
            umems.push(context.dbr_umem_id());
            context.set_dbr_addr(self.umem_record(context.dbr_umem_id(), context.dbr_addr())?);
        }
        let receives = self.receives(&context, kind, &buffer)?;
        let scatters_to_cqe = self.scatters_to_cqe(&context, kind, &receives)?;
        let sends =
            (!context.no_sq()).then(|| self.sends(&context, &buffer, rq_len)).transpose()?;

        let make = |number| Qp::new(number, kind, context, sends, receives);
        let number = self.queues.qps.insert(1 << self.caps.log_max_qp().min(23), make)?;
        self.cx.shared.scheduler.reserve(self.queues.qps.len());
        let qp = self.queues.qps.find(number)?;
        qp.umems = umems;
        self.cx.shared.count_user(qp, true);
        let settings = &mut qp.settings;
        settings.pd = context.pd();
        settings.send_cq = context.cqn_snd();
        settings.receive_cq = context.cqn_rcv();
        settings.scatters_to_cqe = scatters_to_cqe;
        settings.user_index_or_srq = match qp.receives {
            _ if self.caps.cqe_version() == 1 && context.user_index() != NO_USER_INDEX => {
                context.user_index()
            }
            Receives::Shared(number) => number,
            _ => 0,
        };
        if matches!(kind, Kind::Smi | Kind::Gsi) {
            self.queues.special.push(number);
        }
        if kind == Kind::Gsi {
            self.cx.shared.qp1_only_receives = self.caps.set_deth_sqpn() && !self.cx.port.ethernet;
        }
        self.reply(CreateQpOut::new().set_qpn(number))
    }

    fn kind(&self, context: &Qpc) -> Result<Kind, Refusal> {
        let Call { caps, queues, .. } = self;
        let (kind, offered) = match context.st() {
            service_type::RC => (Kind::Rc, caps.rc()),
            service_type::UC => (Kind::Uc, caps.uc()),
            service_type::UD => (Kind::Ud, caps.ud()),
            service_type::XRC => (Kind::Xrc, caps.xrc()),
            service_type::QP0 => (Kind::Smi, self.has_smi),
            service_type::QP1 => (Kind::Gsi, true),
            service_type::REG_UMR => (Kind::Umr, true),
            other => {
                let reason = format!("service type {other} is not modelled");
                return Err(Refusal::new(Status::BadParameter, reason).blameless());
            }
        };
        require!(offered, BadParameter, "this function has no QPs of type {kind:?}");
        let special = queues.special.iter().filter_map(|&number| queues.qps.get(number));
        let has_room = special.filter(|qp| qp.kind == kind).count() < caps.num_ports().into();
        require!(has_room, ResourceBusy, "the port already has its QP of type {kind:?}");
        Ok(kind)
    }

    fn check_features(&self, request: &CreateQpIn) -> Outcome {
        let context = request.qpc();
        let caps = &self.caps;
        let longest = context.log_sq_size().max(context.log_rq_size());
        require!(longest <= caps.log_max_qp_sz(), ExceedsLimit, "a queue is too long");
        let unoffered = [
            ("wq_signature", context.wq_signature()),
            ("offload_type", context.offload_type() != 0),
            ("ulp_stateless_offload_mode", context.ulp_stateless_offload_mode() != 0),
            (
                "cd_master",
                context.cd_master() || context.cd_slave_send() || context.cd_slave_receive(),
            ),
            ("block_lb_mc", context.block_lb_mc() && !caps.block_lb_mc()),
            ("cs_res", context.cs_res() | context.cs_req() != 0 && !caps.sctr_data_cqe()),
            ("deth_sqpn", context.deth_sqpn() != 0 && !caps.set_deth_sqpn()),
        ];
        for (field, is_set) in unoffered {
            require!(!is_set, BadParameter, "the capabilities do not offer {field}");
        }
        // The capability is 0 for a free-running clock alone, 1 for real time alone, and 2 for both.
        let free_running = context.ts_format() == timestamp_format::FREE_RUNNING;
        if !self.cx.port.roce_enabled && caps.sq_ts_format() == u8::from(free_running) {
            self.cx.verdicts.unproven("a QP's ts_format does not suit the capability");
        }
        Ok(())
    }

    fn receives(
        &mut self,
        context: &Qpc,
        kind: Kind,
        buffer: &Buffer,
    ) -> Result<Receives, Refusal> {
        if kind == Kind::Xrc {
            require!(context.rq_type() == rq_type::SRQ, BadParameter, "an XRC QP names an SRQ");
            self.cx.shared.xrc_domains.find(context.xrcd())?;
        }
        if context.rq_type() == rq_type::ZERO_LENGTH {
            return Ok(Receives::None);
        }
        self.cx.shared.cqs.find(context.cqn_rcv())?;
        if context.rq_type() == rq_type::SRQ {
            let srq = self.cx.shared.srqs.find(context.srqn_rmpn_xrqn())?;
            let suits = matches!(srq.context, SrqContext::Xrc { .. }) == (kind == Kind::Xrc);
            require!(suits, BadResource, "that kind of SRQ does not suit a QP of type {kind:?}");
            return Ok(Receives::Shared(context.srqn_rmpn_xrqn()));
        }
        let log_len = context.log_rq_size();
        let log_stride = context.log_rq_stride() + LOG_OCTWORD;
        require!(
            context.rq_type() == rq_type::REGULAR,
            BadParameter,
            "that rq_type is not offered"
        );
        require!(
            log_len + log_stride >= LOG_WQEBB,
            BadParameter,
            "a receive queue has at least 64 bytes; a QP with none needs rq_type 3"
        );
        require!(
            1 << log_stride <= self.caps.max_wqe_sz_rq(),
            ExceedsLimit,
            "a receive WQE is too long"
        );
        let record = self.record(context.dbr_addr(), record::RECEIVE)?;
        let ring = buffer.ring(0, log_len + log_stride);
        Ok(Receives::Own(ReceiveQueue::new(ring, record, context.pd(), log_stride, log_len)))
    }

    /// Whether short messages go in their CQEs. Each CQE says so, and so a longer one never need.
    fn scatters_to_cqe(
        &mut self,
        context: &Qpc,
        kind: Kind,
        receives: &Receives,
    ) -> Result<bool, Refusal> {
        if context.cs_res() == receive_scatter::NONE || matches!(receives, Receives::None) {
            return Ok(false);
        }
        require!(kind.is_connected(), BadParameter, "a datagram's CQE has no room for its data");
        let has_long_entries = self.cx.shared.cqs.find(context.cqn_rcv())?.context.cqe_sz() > 0;
        require!(
            context.cs_res() == receive_scatter::UP_TO_32
                || (context.cs_res() == receive_scatter::UP_TO_64 && has_long_entries),
            BadParameter,
            "cs_res does not suit the size of the CQ's entries"
        );
        Ok(true)
    }

    fn sends(&mut self, context: &Qpc, buffer: &Buffer, start: u64) -> Result<SendQueue, Refusal> {
        self.cx.shared.cqs.find(context.cqn_snd())?;
        self.cx.shared.uars.find(context.uar_page())?;
        let record = self.record(context.dbr_addr(), record::SEND)?;
        let ring = buffer.ring(start, context.log_sq_size() + LOG_WQEBB);
        Ok(SendQueue::new(ring, record, 1 << context.log_sq_size()))
    }

    pub(super) fn query_qp(&mut self) -> Outcome {
        let qp = self.queues.qps.find(QueryQpIn::parse(self.input).qpn())?;
        let Qp { requester, responder, .. } = &*qp;
        let mut reply = QueryQpOut::new();
        let context = reply.set_qpc(&qp.context).qpc_mut();
        context.set_state(qp.state as u8).set_next_send_psn(Psn::new(requester.next).get());
        context.set_last_acked_psn((Psn::new(requester.oldest) - 1).get());
        context.set_next_rcv_psn(responder.expected.get()).set_rmsn(responder.messages);
        context.set_cur_retry_count(qp.context.retry_count().saturating_sub(requester.retries));
        context.set_cur_rnr_retry(qp.context.rnr_retry().saturating_sub(requester.rnr_retries));
        if let Some(queue) = &qp.sends {
            context.set_hw_sq_wqebb_counter(queue.fetched).set_sw_sq_wqebb_counter(queue.posted);
        }
        if let Receives::Own(queue) = &qp.receives {
            context.set_hw_rq_counter(queue.taken.into()).set_sw_rq_counter(queue.posted.into());
        }
        self.reply(&reply)
    }

    pub(super) fn destroy_qp(&mut self) -> Outcome {
        let qp = self.queues.qps.remove(QpIn::parse(self.input).qpn())?;
        self.cx.shared.count_user(&qp, false);
        self.queues.special.retain(|&number| number != qp.number);
        Ok(())
    }

    pub(super) fn attach(&mut self) -> Outcome {
        let request = McgIn::parse(self.input);
        let number = request.qpn();
        let group = Gid(*request.multicast_gid());
        require!(self.queues.qps.find(number)?.kind == Kind::Ud, BadParameter, "the QP is not UD");
        require!(group.to_ip().is_multicast(), BadParameter, "{group} is no multicast GID");
        let groups = &mut self.cx.shared.groups;
        let members = groups.get(&group).map_or(&[][..], Vec::as_slice);
        if members.contains(&number) {
            return Ok(());
        }
        let too_many = members.is_empty() && groups.len() >= 1 << self.caps.log_max_mcg();
        if too_many || members.len() >= self.caps.max_qp_mcg() as usize {
            return Err(
                Refusal::new(Status::ExceedsLimit, "the multicast table is full").blameless()
            );
        }
        groups.entry(group).or_default().push(number);
        self.queues.qps.hold(number);
        Ok(())
    }

    pub(super) fn detach(&mut self) -> Outcome {
        let request = McgIn::parse(self.input);
        let number = request.qpn();
        let group = Gid(*request.multicast_gid());
        let groups = &mut self.cx.shared.groups;
        let Some(members) = groups.get_mut(&group).filter(|members| members.contains(&number))
        else {
            let reason = format!("QP {number:#x} is not attached to {group}");
            return Err(Refusal::new(Status::BadResource, reason));
        };
        members.retain(|&member| member != number);
        if members.is_empty() {
            groups.remove(&group);
        }
        self.queues.qps.release(number);
        Ok(())
    }
}
