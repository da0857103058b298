//! Event queues and completion queues.

use ferrib_hca::mlx5::layout::segments::record::{self, CQ_COUNTER_MASK};
use ferrib_hca::mlx5::layout::segments::{Cqe, cqe_kind};
use ferrib_hca::mlx5::layout::{
    Cqc, CreateCqIn, CreateCqOut, CreateEqIn, CreateEqOut, DestroyCqIn, DestroyEqIn, Eqe, Layout,
    ModifyCqIn, QueryCqIn, QueryCqOut, RESIZE_CQ, RESIZE_FIELDS, cq_field,
};

use super::{Call, FIRST_EQ, Outcome};
use crate::engine::cq::Cq;
use crate::engine::event::{EQE_LEN, Eq};
use crate::engine::ring::Buffer;
use crate::pci::MSIX_VECTORS;
use crate::verdict::{Refusal, Status, require};

/// An EQ's number is one byte.
const MAX_EQS: u32 = 256 - FIRST_EQ;
/// The `status` of a CQ that has been overrun.
const CQ_OVERFLOW: u8 = 9;

impl Call<'_> {
    pub(super) fn create_eq(&mut self) -> Outcome {
        let (request, pages) = self.request::<CreateEqIn>();
        let context = request.eqc();
        let log_len = context.log_eq_size();
        let uar = context.uar_page();
        let vector = context.intr();
        require!(log_len <= self.caps.log_max_eq_sz().min(25), ExceedsLimit, "the EQ is too long");
        require!(vector < MSIX_VECTORS, BadParameter, "there is no MSI-X vector {vector}");
        let shared = &mut *self.cx.shared;
        shared.uars.find(uar)?;
        let len = u64::from(EQE_LEN) << log_len;
        let buffer = Buffer::new(pages, context.log_page_size(), context.page_offset(), len)?;
        let mut ring = buffer.ring(0, len.ilog2() as u8);
        let ends = [0, EQE_LEN.wrapping_neg()].map(|at| ring.read::<Eqe>(self.cx.iommu, at));
        if !ends.iter().all(|entry| entry.is_some_and(|entry| entry.owner())) {
            self.cx.verdicts.refused("a new EQ's entries do not have their owner bit set");
        }
        let eq = Eq {
            ring,
            log_len,
            uar,
            vector,
            subscriptions: request.events(),
            ignores_overrun: context.oi(),
            produced: 0,
            consumed: 0,
            armed: false,
        };
        let number =
            shared.events.queues.insert(MAX_EQS.min(1 << self.caps.log_max_eq()), |_| eq)?;
        shared.uars.hold(uar);
        self.reply(CreateEqOut::new().set_eq_number(number as u8))
    }

    pub(super) fn destroy_eq(&mut self) -> Outcome {
        let number = DestroyEqIn::parse(self.input).eq_number();
        let eq = self.cx.shared.events.queues.remove(number.into())?;
        self.cx.shared.uars.release(eq.uar);
        Ok(())
    }

    pub(super) fn create_cq(&mut self) -> Outcome {
        let (request, pages) = self.request::<CreateCqIn>();
        let mut context = *request.cqc();
        require!(
            !(context.cqe_comp_en() || context.cc()),
            BadParameter,
            "compressed and collapsed CQs are not offered"
        );
        self.cx.shared.uars.find(context.uar_page())?;
        self.cx.shared.events.queues.find(context.c_eqn())?;
        let log_stride = Cq::log_stride(&context);
        let log_len = self.log_ring_len(&context)?;
        let mut umems = Vec::new();
        let buffer = if request.cq_umem_valid() {
            umems.push(request.cq_umem_id());
            self.umem_queue(request.cq_umem_id(), request.cq_umem_offset(), 1 << log_len)?
        } else {
            Buffer::new(pages, context.log_page_size(), context.page_offset(), 1 << log_len)?
        };
        if context.dbr_umem_valid() {
            umems.push(context.dbr_umem_id());
            context.set_dbr_addr(self.umem_record(context.dbr_umem_id(), context.dbr_addr())?);
        }
        let mut ring = buffer.ring(0, log_len);
        let first = ring.read::<Cqe>(self.cx.iommu, Cq::position(log_stride, 0));
        // rdma-core's own tests, which run on cards, fill such a ring in only after creating it.
        if umems.is_empty()
            && !first.is_some_and(|cqe| {
                cqe.ownership.kind() == cqe_kind::INVALID || cqe.ownership.odd_lap()
            })
        {
            let verdicts = self.cx.verdicts.of_queue(self.cx.iommu, context.dbr_addr());
            verdicts.refused("a new CQ's first entry already looks like a completion");
        }
        let record = self.record(context.dbr_addr(), record::CONSUMED)?;
        let shared = &mut *self.cx.shared;
        let limit = 1 << self.caps.log_max_cq();
        let number = shared.cqs.insert(limit, |number| Cq::new(number, context, ring, record))?;
        shared.uars.hold(context.uar_page());
        shared.events.queues.hold(context.c_eqn());
        umems.iter().for_each(|&umem| shared.umems.hold(umem));
        shared.cqs.find(number)?.umems = umems;
        self.reply(CreateCqOut::new().set_cqn(number))
    }

    /// The size of a CQ's ring in bytes, as a logarithm.
    fn log_ring_len(&self, context: &Cqc) -> Result<u8, Refusal> {
        let log_len = context.log_cq_size();
        require!(log_len <= self.caps.log_max_cq_sz().min(23), ExceedsLimit, "the CQ is too long");
        require!(context.cqe_sz() <= 1, BadParameter, "a CQE has 64 or 128 bytes");
        Ok(log_len + Cq::log_stride(context))
    }

    fn resize_cq(&mut self) -> Outcome {
        let (request, pages) = self.request::<ModifyCqIn>();
        let given = request.cqc();
        require!(
            request.select() == RESIZE_FIELDS,
            BadParameter,
            "a new ring needs all its fields"
        );
        let log_len = self.log_ring_len(given)?;
        let buffer = Buffer::new(pages, given.log_page_size(), given.page_offset(), 1 << log_len)?;
        let cq = self.cx.shared.cqs.find(request.cqn())?;
        cq.resize(self.cx.iommu, given, buffer.ring(0, log_len)).ok_or_else(|| {
            Refusal::new(Status::TooManyCompletions, "its completions would not fit").blameless()
        })
    }

    pub(super) fn modify_cq(&mut self) -> Outcome {
        let request = ModifyCqIn::parse(self.input);
        let select = request.select();
        if request.op_mod() == RESIZE_CQ && self.caps.cq_resize() {
            return self.resize_cq();
        }
        require!(request.op_mod() == 0, BadOperation, "op_mod is {}", request.op_mod());
        require!(self.caps.cq_moderation(), BadOperation, "moderation is not offered");
        require!(
            select & !(cq_field::PERIOD | cq_field::MAX_COUNT) == 0,
            BadParameter,
            "only a CQ's period and count can be changed"
        );
        let context = &mut self.cx.shared.cqs.find(request.cqn())?.context;
        if select & cq_field::PERIOD != 0 {
            context.set_cq_period(request.cqc().cq_period());
        }
        if select & cq_field::MAX_COUNT != 0 {
            context.set_cq_max_count(request.cqc().cq_max_count());
        }
        Ok(())
    }

    pub(super) fn query_cq(&mut self) -> Outcome {
        let cq = self.cx.shared.cqs.find(QueryCqIn::parse(self.input).cqn())?;
        let mut reply = QueryCqOut::new();
        let context = reply.set_cqc(&cq.context).cqc_mut();
        context.set_producer_counter(cq.produced & CQ_COUNTER_MASK);
        context.set_status(if cq.broken { CQ_OVERFLOW } else { 0 });
        self.reply(&reply)
    }

    pub(super) fn destroy_cq(&mut self) -> Outcome {
        let shared = &mut *self.cx.shared;
        let cq = shared.cqs.remove(DestroyCqIn::parse(self.input).cqn())?;
        shared.uars.release(cq.context.uar_page());
        shared.events.queues.release(cq.context.c_eqn());
        cq.umems.iter().for_each(|&umem| shared.umems.release(umem));
        Ok(())
    }
}
