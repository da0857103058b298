//! Writes to a UAR page: send doorbells, and the arming of CQs and EQs.

use ferrib_hca::mlx5::layout::segments::record::CQ_COUNTER_MASK;
use ferrib_hca::mlx5::layout::segments::{Control, CqArm};
use ferrib_hca::mlx5::layout::uar;

use super::qp::State;
use super::scheduler::Pending;
use super::{Context, Engine};
use crate::board::Board;

/// The doorbell registers end with the first 4 KiB of a page.
const REGISTERS_END: usize = 0x1000;
/// Each send register has two halves of this size, and a doorbell goes to the start of either.
const HALF: usize = 0x100;

/// What is wrong with a write.
type Mistake = &'static str;

impl Engine {
    /// Takes a write at `offset` in the BAR. Of sends, only the usual ones of an idle adapter leave
    /// at once, and the others are scheduled.
    #[inline(always)]
    pub(crate) fn uar_write(&mut self, board: &mut Board, offset: u64, bytes: &[u8]) {
        let page = (offset >> self.log_uar_len) as u32;
        let within = (offset & ((1 << self.log_uar_len) - 1)) as usize;
        let outcome = match (within, bytes.try_into()) {
            (uar::SEND_DOORBELL..REGISTERS_END, Ok(doorbell)) if within.is_multiple_of(HALF) => {
                self.ring(board, page, offset & !(HALF as u64), Control::from_doorbell(doorbell))
            }
            _ => self.write_other(board, page, within, bytes),
        };
        if let Err(mistake) = outcome {
            report_mistake(board, page, within, bytes, mistake);
        }
    }

    #[inline(always)]
    fn ring(
        &mut self,
        board: &mut Board,
        page: u32,
        register: u64,
        last: Control,
    ) -> Result<(), Mistake> {
        let Some(qp) = self.queues.qps.get_mut(last.qpn().get()) else {
            return self.ring_raw(board, page, last.qpn().get());
        };
        let queue = qp.sends.as_mut().ok_or("the QP has no send queue")?;
        if queue.register != Some(register) {
            if page != qp.context.uar_page() {
                return Err("the QP was created with another UAR");
            }
            if queue.register.is_some() {
                return Err("a send queue must keep to one register");
            }
            queue.register = Some(register);
        }
        let may_send = !board.works_late
            && !board.firmware_pending
            && self.shared.scheduler.len(Pending::Send) == 0;
        let (mut cx, link) = Context::split(&mut self.shared, board);
        if qp.read_send_record(&mut cx) && !(may_send && qp.send_at_once(&mut cx, link)) {
            qp.schedule(&mut cx, Pending::Send);
        }
        let posted = qp.sends.as_ref().map_or(0, |queue| queue.posted);
        let early = last.index().wrapping_sub(posted) as i16 >= 0;
        // Without bus mastering the record cannot be read, whatever it counts.
        if early && qp.state == State::ReadyToSend && board.iommu.is_bus_master() {
            // Another process can take its record back after its doorbell has been relayed.
            if board.iommu.is_shared(qp.context.dbr_addr()) {
                return Ok(());
            }
            return Err("the doorbell record does not count that WQE yet");
        }
        Ok(())
    }

    #[cold]
    fn ring_raw(&mut self, board: &mut Board, page: u32, number: u32) -> Result<(), Mistake> {
        let works_late = board.works_late;
        let (mut cx, link) = Context::split(&mut self.shared, board);
        self.queues.raw.ring(&cx, page, number)?;
        if works_late {
            cx.shared.scheduler.needs_step = true;
        } else {
            self.queues.raw.transmit(&mut cx, link);
        }
        Ok(())
    }

    #[inline(never)]
    fn write_other(
        &mut self,
        board: &mut Board,
        page: u32,
        within: usize,
        bytes: &[u8],
    ) -> Result<(), Mistake> {
        let (cx, _) = Context::split(&mut self.shared, board);
        let host = cx.notifier();
        match within {
            uar::CQ_ARM => {
                let request =
                    CqArm::from_doorbell(bytes.try_into().or(Err("it is not of 64 bits"))?);
                let cq = cx.shared.cqs.get_mut(request.cq).ok_or("it names no CQ")?;
                if cq.context.uar_page() != page {
                    return Err("the CQ was created with another UAR");
                }
                cq.arm(&mut cx.shared.events, host, request);
            }
            uar::EQ_ARM | uar::EQ_UPDATE => {
                let word = u32::from_be_bytes(bytes.try_into().or(Err("it is not of 32 bits"))?);
                let eq = cx.shared.events.queues.get_mut(word >> 24).ok_or("it names no EQ")?;
                if eq.uar != page {
                    return Err("the EQ was created with another UAR");
                }
                eq.update(host.interrupts, word & CQ_COUNTER_MASK, within == uar::EQ_ARM);
            }
            uar::SEND_DOORBELL..REGISTERS_END => {
                return Err("a send doorbell is one 64-bit store, and BlueFlame is not offered");
            }
            _ => return Err("no register is there"),
        }
        self.end_batch(board);
        Ok(())
    }
}

#[cold]
fn report_mistake(board: &Board, page: u32, within: usize, bytes: &[u8], mistake: Mistake) {
    board
        .verdicts
        .refused(format!("write of {bytes:02x?} to UAR {page} at {within:#x}: {mistake}"));
}
