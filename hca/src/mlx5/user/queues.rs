//! Another process's CQs and QPs, and ringing their doorbells for it.
//!
//! The library updates a queue's doorbell record before each doorbell, so the record says what that
//! was. The process may write anything there, and harms only its own queue.

use std::mem::offset_of;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, AtomicU32, Ordering};

use super::UserContext;
use crate::dma::DmaMemory;
use crate::mlx5::cq::CqBuffer;
use crate::mlx5::layout::segments::{
    Control, CqArm, Cqe, OCTWORD, Ownership, cqe_kind, opcode, record,
};
use crate::mlx5::layout::{Cqc, uar};
use crate::mlx5::queue::DoorbellRegister;
use crate::mlx5::queue_memory::QueueMemory;
use crate::mlx5::{Cq, Qp};
use crate::provider::{self, Migration, Qp as _, QpChange};
use crate::{Error, ErrorKind, Result, lock};

/// How many CQs other processes can have together. Each can have an entry in the one event queue.
pub const MAX_USER_CQS: u32 = 4096;
/// No record holds this, so it marks one whose doorbell has been rung.
const TAKEN: u32 = u32::MAX;

/// One word of the doorbell record `memory`. It is big-endian.
fn word(memory: &DmaMemory, index: usize) -> &AtomicU32 {
    // SAFETY: `at` checks the range, a record is aligned, and `memory` keeps it.
    unsafe { AtomicU32::from_ptr(memory.at(4 * index, 4).as_ptr().cast()) }
}

/// A completion queue that another process polls.
pub struct UserCq {
    pub(super) cq: Arc<Cq>,
    pub(super) stride: usize,
    record: Arc<DmaMemory>,
    /// Its events so far.
    events: AtomicU8,
    doorbell: DoorbellRegister,
    context: UserContext,
}

impl UserCq {
    pub(super) fn create(context: &UserContext, cqc: Cqc, memory: QueueMemory) -> Result<Self> {
        let adapter = &context.adapter;
        let more = |count| (count < MAX_USER_CQS).then_some(count + 1);
        if adapter.user_cqs.fetch_update(Ordering::Relaxed, Ordering::Relaxed, more).is_err() {
            let text = format_args!("the adapter's programs have {MAX_USER_CQS} already, in all");
            return Err(Error::new(ErrorKind::Exhausted, text));
        }
        let stride = size_of::<Cqe>() << cqc.cqe_sz();
        let record = memory.record.clone();
        let cq = Cq::create(adapter, Arc::clone(&context.uar), cqc, memory, None)
            .inspect_err(|_| _ = adapter.user_cqs.fetch_sub(1, Ordering::Relaxed))?;
        if context.doorbell_page().is_none() {
            word(&record, record::ARM).store(TAKEN, Ordering::Release);
        }
        // SAFETY: the register lies in the context's UAR.
        let doorbell = unsafe { adapter.registers().doorbell(context.uar.offset + uar::CQ_ARM) };
        Ok(Self { cq, stride, record, events: 0.into(), doorbell, context: context.clone() })
    }

    /// The queue, to name in a QP.
    pub fn cq(&self) -> Arc<dyn provider::Cq> {
        self.cq.clone()
    }

    /// How many completions it holds.
    pub fn capacity(&self) -> u32 {
        lock(&self.cq.buffer).entries - 1
    }

    /// Whether it holds a completion that the process has not taken.
    pub fn has_completion(&self) -> bool {
        let CqBuffer { memory, entries, .. } = &*lock(&self.cq.buffer);
        let consumed = u32::from_be(word(&self.record, record::CONSUMED).load(Ordering::Acquire));
        let end = ((consumed & (entries - 1)) as usize + 1) * self.stride;
        let at = end - size_of::<Cqe>() + offset_of!(Cqe, ownership);
        let ownership = Ownership(memory.ring.load(at));
        ownership.odd_lap() == (consumed & entries != 0) && ownership.kind() != cqe_kind::INVALID
    }

    /// Notes a completion event, before the process hears of it.
    pub fn count_event(&self) {
        self.events.fetch_add(1, Ordering::Release);
    }

    /// Arms it, if the process has done so since the last call. Returns whether it has.
    pub fn relay(&self) -> bool {
        let word = word(&self.record, record::ARM);
        if word.load(Ordering::Relaxed) == TAKEN {
            return false;
        }
        let request = u64::from(u32::from_be(word.swap(TAKEN, Ordering::AcqRel))) << 32;
        let arm = CqArm { cq: self.cq.number, ..CqArm::from_doorbell(request.to_be_bytes()) };
        // An adapter ignores the last event's number. With any other but the next, one CQ could
        // fill the event queue that all share.
        if arm.sequence == self.events.load(Ordering::Acquire) & 3 {
            self.doorbell.ring(arm.doorbell());
        }
        true
    }
}

impl Drop for UserCq {
    fn drop(&mut self) {
        self.context.adapter.user_cqs.fetch_sub(1, Ordering::Relaxed);
    }
}

/// A queue pair that another process posts to.
pub struct UserQp {
    qp: Qp,
    /// The send record, as it was when its doorbell was last rung.
    rung: AtomicU32,
    doorbell: DoorbellRegister,
    _context: UserContext,
}

impl UserQp {
    pub(super) fn new(qp: Qp, context: UserContext) -> Self {
        let register = context.uar.offset + uar::SEND_DOORBELL;
        // SAFETY: the register lies in the context's UAR.
        let doorbell = unsafe { context.adapter.registers().doorbell(register) };
        Self { qp, rung: 0.into(), doorbell, _context: context }
    }

    /// The queue pair. Change it with [`modify`](Self::modify).
    pub fn qp(&self) -> &dyn provider::Qp {
        &self.qp
    }

    /// How many receives its own queue holds, and how many SGEs each.
    pub fn receive_capacity(&self) -> (u32, u32) {
        match self.qp.sizes.receive_entries {
            0 => (0, 0),
            entries => (entries, (self.qp.sizes.receive_stride / OCTWORD) as u32),
        }
    }

    /// See [`provider::Qp::modify`].
    pub fn modify(&self, change: &QpChange, migration: &Migration) -> Result<()> {
        self.qp.apply(change, migration)?;
        // A reset starts the count again.
        self.rung.store(TAKEN, Ordering::Relaxed);
        Ok(())
    }

    /// Asks the adapter for its alternate path, and how ready it is to take that.
    pub fn migration(&self) -> Result<Migration> {
        self.qp.migration()
    }

    /// Rings its doorbell, if the process has posted sends since the last call. Returns whether so.
    pub fn relay(&self) -> bool {
        let posted =
            u32::from_be(word(&self.qp.memory.record, record::SEND).load(Ordering::Acquire)) as u16;
        if self.qp.sizes.send_wqebbs == 0
            || self.rung.swap(posted.into(), Ordering::Relaxed) == posted.into()
        {
            return false;
        }
        let last = posted.wrapping_sub(1);
        let [doorbell, _] = Control::halves(opcode::NOP, last, self.qp.number(), 1, 0, 0);
        self.doorbell.ring(doorbell.to_ne_bytes());
        true
    }
}
