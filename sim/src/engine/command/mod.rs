//! The commands that create, change, query and destroy the engine's objects.

mod counters;
mod key;
mod qp;
mod queues;
mod raw;
mod srq;
mod steering;
mod transition;
mod umem;

use ferrib_hca::mlx5::layout::segments::key_mask;
use ferrib_hca::mlx5::layout::{
    AllocPdOut, AllocUarOut, CmdHcaCap, DeallocPdIn, DeallocUarIn, Layout, Opcode, umr_fence,
};

use super::ring::DoorbellRecord;
use super::{Context, Engine, Queues};
use crate::board::Board;
use crate::pci::BAR_SIZE;
use crate::verdict::{Refusal, require};

/// As on a real card. The pages before the first UAR hold the initialisation segment.
pub(super) const FIRST_UAR: u32 = 16;
pub(super) const FIRST_EQ: u32 = 16;

type Outcome = Result<(), Refusal>;

/// One command in progress.
struct Call<'a> {
    queues: &'a mut Queues,
    cx: Context<'a>,
    caps: CmdHcaCap,
    has_smi: bool,
    input: &'a [u8],
    output: &'a mut [u8],
}

impl Engine {
    /// Carries out a command, unless it is not the engine's. `caps` are the current capabilities.
    pub(crate) fn command(
        &mut self,
        board: &mut Board,
        caps: &[u8],
        opcode: u16,
        input: &[u8],
        output: &mut [u8],
    ) -> Option<Outcome> {
        // A card would have sent its ACKs long before their QP can be stopped.
        self.send_delayed_acks(board);
        let caps = CmdHcaCap::parse(caps);
        self.follow_firmware(board);
        self.follow_capabilities(&caps);
        let uar_pages = BAR_SIZE >> self.log_uar_len;
        let has_smi = !board.port.ethernet && !board.profile.virtual_function;
        let (cx, _) = Context::split(&mut self.shared, board);
        let mut call = Call { queues: &mut self.queues, cx, caps, has_smi, input, output };
        let outcome = call.dispatch(Opcode(opcode), uar_pages as u32);
        self.end_batch(board);
        outcome
    }

    fn follow_capabilities(&mut self, caps: &CmdHcaCap) {
        let extra = if caps.uar_4k() { 0 } else { caps.log_uar_page_sz().min(8) };
        self.log_uar_len = 12 + extra as u8;
        self.shared.needs_umr_fence = caps.umr_fence() != umr_fence::NONE;
        let frozen = |is_frozen, field| if is_frozen { field } else { 0 };
        self.shared.frozen_key_fields =
            frozen(caps.umr_modify_entity_size_disabled(), key_mask::PAGE_SIZE)
                | frozen(caps.umr_modify_atomic_disabled(), key_mask::ATOMIC);
    }
}

impl<'a> Call<'a> {
    fn dispatch(&mut self, opcode: Opcode, uar_pages: u32) -> Option<Outcome> {
        Some(match opcode {
            Opcode::ALLOC_PD => self.alloc_pd(),
            Opcode::DEALLOC_PD => {
                self.cx.shared.pds.remove(DeallocPdIn::parse(self.input).pd()).map(drop)
            }
            Opcode::ALLOC_UAR => self.alloc_uar(uar_pages),
            Opcode::DEALLOC_UAR => {
                self.cx.shared.uars.remove(DeallocUarIn::parse(self.input).uar()).map(drop)
            }
            Opcode::CREATE_EQ => self.create_eq(),
            Opcode::DESTROY_EQ => self.destroy_eq(),
            Opcode::CREATE_CQ => self.create_cq(),
            Opcode::QUERY_CQ => self.query_cq(),
            Opcode::MODIFY_CQ => self.modify_cq(),
            Opcode::DESTROY_CQ => self.destroy_cq(),
            Opcode::CREATE_MKEY => self.create_key(),
            Opcode::DESTROY_MKEY => self.destroy_key(),
            Opcode::CREATE_RMP => self.create_rmp(),
            Opcode::MODIFY_RMP => self.modify_rmp(),
            Opcode::QUERY_RMP => self.query_rmp(),
            Opcode::DESTROY_RMP => self.destroy_rmp(),
            Opcode::ALLOC_XRCD => self.alloc_xrc_domain(),
            Opcode::DEALLOC_XRCD => self.dealloc_xrc_domain(),
            Opcode::CREATE_XRC_SRQ => self.create_xrc_srq(),
            Opcode::ARM_XRC_SRQ => self.arm_xrc_srq(),
            Opcode::QUERY_XRC_SRQ => self.query_xrc_srq(),
            Opcode::DESTROY_XRC_SRQ => self.destroy_xrc_srq(),
            Opcode::CREATE_UMEM => self.create_umem(),
            Opcode::DESTROY_UMEM => self.destroy_umem(),
            Opcode::ALLOC_Q_COUNTER => self.alloc_counters(),
            Opcode::QUERY_Q_COUNTER => self.query_counters(),
            Opcode::DEALLOC_Q_COUNTER => self.dealloc_counters(),
            Opcode::CREATE_QP => self.create_qp(),
            Opcode::QUERY_QP => self.query_qp(),
            Opcode::DESTROY_QP => self.destroy_qp(),
            Opcode::ATTACH_TO_MCG => self.attach(),
            Opcode::DETACH_FROM_MCG => self.detach(),
            Opcode::QP_2ERR | Opcode::QP_2RST => self.stop_qp(opcode),
            _ => match transition::Transition::of(opcode) {
                Some(step) => self.modify_qp(step),
                None => return self.dispatch_raw(opcode),
            },
        })
    }

    fn alloc_pd(&mut self) -> Outcome {
        let pd = self.cx.shared.pds.insert(1 << self.caps.log_max_pd(), |_| ())?;
        self.reply(AllocPdOut::new().set_pd(pd))
    }

    fn alloc_uar(&mut self, pages: u32) -> Outcome {
        let uar = self.cx.shared.uars.insert(pages - FIRST_UAR, |_| ())?;
        self.reply(AllocUarOut::new().set_uar(uar))
    }

    /// The request, and the list that follows it.
    fn request<T: Layout>(&self) -> (T, &'a [u8]) {
        (T::parse(self.input), self.input.get(T::LEN..).unwrap_or_default())
    }

    fn reply<T: Layout>(&mut self, reply: &T) -> Outcome {
        self.output.iter_mut().zip(reply.as_bytes()).for_each(|(to, from)| *to = *from);
        Ok(())
    }

    /// One word of a new queue's doorbell record.
    fn record(&self, iova: u64, word: usize) -> Result<DoorbellRecord, Refusal> {
        let mut record = DoorbellRecord::new(iova, word)?;
        let value = record.load(self.cx.iommu);
        require!(value.is_some(), BadParameter, "doorbell record {iova:#x} cannot be read");
        if value != Some(0) {
            let verdicts = self.cx.verdicts.of_queue(self.cx.iommu, iova);
            verdicts.refused(format!("doorbell record {iova:#x} does not start at zero"));
        }
        Ok(record)
    }
}
