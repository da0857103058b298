//! Completion queues: ownership, overrun, arming and moderation.

use std::time::{Duration, Instant};

use ferrib_hca::mlx5::layout::segments::record::CQ_COUNTER_MASK;
use ferrib_hca::mlx5::layout::segments::{CqArm, Cqe, Ownership, cqe_kind};
use ferrib_hca::mlx5::layout::{CompEvent, CqError, Cqc, cq_error_syndrome, event_type};
use ferrib_runtime::earliest;
use ferrib_wire::Qpn;

use super::event::{Events, Notifier};
use super::ring::{DoorbellRecord, Ring};
use super::span::Source;
use super::{Context, Shared};
use crate::iommu::Iommu;

/// A kind of completion that no hardware writes.
const NONSENSE_KIND: u8 = 11;

#[derive(Debug)]
pub(super) struct Cq {
    pub(super) number: u32,
    /// As the driver created it.
    pub(super) context: Cqc,
    ring: Ring,
    record: DoorbellRecord,
    log_len: u8,
    log_stride: u8,
    pub(super) produced: u32,
    /// How far `produced` may go before the record must be read again.
    limit: u32,
    /// The value of `produced` after the latest solicited or failed completion.
    solicited: Option<u32>,
    armed: Option<CqArm>,
    /// The sequence number of the latest request that got its event.
    answered: Option<u8>,
    /// An event that moderation has put off.
    held: Option<HeldEvent>,
    pub(super) broken: bool,
    /// The user memory objects that it lies in.
    pub(super) umems: Vec<u32>,
}

#[derive(Debug, Default)]
struct HeldEvent {
    completions: u16,
    /// The next step sets it, since the datapath reads no clock.
    due: Option<Instant>,
}

impl Cq {
    pub(super) fn new(number: u32, context: Cqc, ring: Ring, record: DoorbellRecord) -> Self {
        Self {
            number,
            context,
            ring,
            record,
            log_len: context.log_cq_size(),
            log_stride: Self::log_stride(&context),
            produced: 0,
            limit: 0,
            solicited: None,
            armed: None,
            answered: None,
            held: None,
            broken: false,
            umems: Vec::new(),
        }
    }

    pub(super) fn log_stride(context: &Cqc) -> u8 {
        6 + context.cqe_sz()
    }

    /// Where the CQE of entry `index` lies: a 128-byte entry has it in its second half.
    #[inline(always)]
    pub(super) fn position(log_stride: u8, index: u32) -> u32 {
        (index.wrapping_add(1) << log_stride).wrapping_sub(size_of::<Cqe>() as u32)
    }

    /// Makes the next completion take the slow path, which stamps it and looks for an injected fault.
    pub(super) fn force_slow_path(&mut self) {
        self.limit = self.produced;
    }

    /// Ends the present ring with an entry that says so, and goes on in `ring`, to which the driver
    /// copies what it has not consumed. Returns `None` if either ring lacks the room.
    pub(super) fn resize(&mut self, iommu: &Iommu, given: &Cqc, ring: Ring) -> Option<()> {
        let waiting = self.produced.wrapping_sub(self.record.load(iommu)?) & CQ_COUNTER_MASK;
        if self.broken || waiting >= 1 << self.log_len.min(given.log_cq_size()) {
            return None;
        }
        let mut last = Cqe::default();
        last.ownership = Ownership::new(cqe_kind::RESIZE, self.produced >> self.log_len & 1 != 0);
        self.ring.publish(iommu, Self::position(self.log_stride, self.produced), &last, None)?;
        self.produced = self.produced.wrapping_add(1);
        self.context.set_log_cq_size(given.log_cq_size()).set_cqe_sz(given.cqe_sz());
        self.context.set_log_page_size(given.log_page_size()).set_page_offset(given.page_offset());
        (self.ring, self.log_len, self.log_stride) =
            (ring, given.log_cq_size(), Self::log_stride(given));
        self.force_slow_path();
        Some(())
    }

    /// Takes a request for one event, which is due at once if the driver has not seen everything.
    pub(super) fn arm(&mut self, events: &mut Events, host: Notifier, mut request: CqArm) {
        // The driver has yet to see the event that answered this sequence number.
        if self.answered == Some(request.sequence) {
            return;
        }
        request.solicited_only &= self.armed.is_none_or(|earlier| earlier.solicited_only);
        self.armed = Some(request);
        let unseen = self.produced.wrapping_sub(request.consumed) & CQ_COUNTER_MASK;
        let latest = if request.solicited_only { self.solicited } else { Some(self.produced) };
        if latest.is_some_and(|latest| self.produced.wrapping_sub(latest) < unseen) {
            self.notify(events, host);
        }
    }

    /// Counts a completion that calls for an event. Says whether that has now begun to wait.
    #[cold]
    fn notify_or_hold(&mut self, events: &mut Events, host: Notifier) -> bool {
        let held = self.held.get_or_insert_default();
        held.completions = held.completions.saturating_add(1);
        let (completions, enough) = (held.completions, self.context.cq_max_count());
        let is_due = self.context.cq_period() == 0 || (1..=completions).contains(&enough);
        if is_due {
            self.notify(events, host);
        }
        !is_due && completions == 1
    }

    #[cold]
    fn notify(&mut self, events: &mut Events, host: Notifier) {
        self.held = None;
        self.answered = self.armed.take().map(|request| request.sequence);
        let mut data = CompEvent::new();
        data.set_cq_number(self.number);
        events.direct(host, self.context.c_eqn(), event_type::COMPLETION, data.bytes());
    }

    /// Reads the consumer index. Fails with the syndrome of a CQ error.
    fn find_room(&mut self, iommu: &Iommu) -> Result<(), u8> {
        let consumed = self.record.load(iommu).ok_or(cq_error_syndrome::ACCESS_VIOLATION)?;
        let waiting = self.produced.wrapping_sub(consumed) & CQ_COUNTER_MASK;
        let room = (1_u32 << self.log_len).saturating_sub(waiting).max(self.context.oi().into());
        self.limit = self.produced.wrapping_add(room);
        if room == 0 { Err(cq_error_syndrome::OVERRUN) } else { Ok(()) }
    }
}

impl Context<'_> {
    /// Writes a completion. Returns `None` if the CQ is in error, which its QP must follow.
    #[inline(always)]
    pub(super) fn complete(&mut self, cq: u32, cqe: Cqe, kind: u8, solicited: bool) -> Option<()> {
        self.complete_with(cq, cqe, None, kind, solicited)
    }

    /// The same for an entry that may hold its message.
    #[inline(always)]
    pub(super) fn complete_with(
        &mut self,
        cq: u32,
        mut cqe: Cqe,
        inline: Option<Source>,
        mut kind: u8,
        solicited: bool,
    ) -> Option<()> {
        self.shared.keys.staging.write_behind();
        let mut queue = self.shared.cqs.get_mut(cq)?;
        if queue.produced == queue.limit {
            let ticks = self.refresh_limit(cq)?;
            if kind < cqe_kind::SEND_ERROR {
                cqe.set_timestamp(ticks);
            }
            if self.shared.garble_completion {
                self.shared.garble_completion = false;
                cqe.set_queue(Qpn::MULTICAST, u8::MAX);
                kind = NONSENSE_KIND;
            }
            queue = self.shared.cqs.get_mut(cq)?;
        }
        let host = Notifier { iommu: self.iommu, interrupts: self.interrupts };
        let odd_lap = queue.produced >> queue.log_len & 1 != 0;
        let ownership = Ownership::new(kind, odd_lap).with_format(cqe.ownership.format());
        cqe.ownership = ownership.with_solicited(solicited);
        let at = Cq::position(queue.log_stride, queue.produced);
        if queue.ring.publish(host.iommu, at, &cqe, inline).is_none() {
            return self.break_cq(cq, cq_error_syndrome::ACCESS_VIOLATION);
        }
        queue.produced = queue.produced.wrapping_add(1);
        let urgent = solicited || kind >= cqe_kind::SEND_ERROR;
        if urgent {
            queue.solicited = Some(queue.produced);
        }
        if queue.armed.is_some_and(|request| urgent || !request.solicited_only)
            && queue.notify_or_hold(&mut self.shared.events, host)
        {
            self.shared.moderated.insert(cq);
            self.shared.scheduler.needs_step = true;
        }
        Some(())
    }

    /// Raises the events whose period has ended. Returns when the next one does.
    pub(super) fn release_events(&mut self, now: Instant) -> Option<Instant> {
        let host = self.notifier();
        let Shared { moderated, cqs, events, .. } = self.shared;
        let mut next = None;
        moderated.retain(|&number| {
            let Some(cq) = cqs.get_mut(number) else { return false };
            let Some(held) = &mut cq.held else { return false };
            let period = Duration::from_micros(cq.context.cq_period().into());
            let due = *held.due.get_or_insert(now + period);
            if due <= now {
                cq.notify(events, host);
            } else {
                next = earliest(next, Some(due));
            }
            due > now
        });
        next
    }

    /// Moves `limit` on by what the driver has consumed. A CQ that is still full goes into error.
    /// Returns the time of the next completion. While there is a clock, each comes this way.
    #[cold]
    fn refresh_limit(&mut self, cq: u32) -> Option<u64> {
        let queue = self.shared.cqs.get_mut(cq).filter(|queue| !queue.broken)?;
        if let Err(syndrome) = queue.find_room(self.iommu) {
            self.break_cq(cq, syndrome);
            return None;
        }
        let Some(clock) = &self.shared.clock else { return Some(0) };
        queue.limit = queue.produced.wrapping_add(1);
        Some(clock.ticks())
    }

    #[cold]
    fn break_cq(&mut self, cq: u32, syndrome: u8) -> Option<()> {
        let host = self.notifier();
        let queue = self.shared.cqs.get_mut(cq)?;
        queue.broken = true;
        queue.force_slow_path();
        if syndrome == cq_error_syndrome::OVERRUN {
            let verdicts = self.verdicts.of_queue(self.iommu, queue.context.dbr_addr());
            verdicts.refused(format!("CQ {cq:#x} was overrun"));
        }
        let mut data = CqError::new();
        data.set_cqn(cq).set_syndrome(syndrome);
        self.shared.events.broadcast(host, event_type::CQ_ERROR, 0, data.bytes());
        None
    }
}
