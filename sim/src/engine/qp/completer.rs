//! Takes an RC responder's answers, retries what it missed, and completes sends in order.

use std::time::{Duration, Instant};

use ferrib_hca::mlx5::layout::segments::{control, cqe_kind, opcode, syndrome};
use ferrib_wire::Psn;
use ferrib_wire::packet::{Aeth, AtomicAckEth, Nak, Operation, Syndrome};

use super::send_queue::SendWqe;
use super::{Kind, Qp, State};
use crate::engine::Context;
use crate::engine::ingress::Incoming;
use crate::engine::scheduler::Pending;
use crate::engine::sg_list::Failure;
use crate::engine::staging::Landing;

/// An RNR retry count that never runs out.
const RETRY_FOR_EVER: u8 = 7;

/// The datapath reads no clock: it starts the timer, and the next step gives it a deadline.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Timer {
    #[default]
    Stopped,
    Started,
    Due(Instant),
}

/// The wait that an RNR NAK's timer code stands for: 10 us to 655 ms, in steps of about 1.4.
fn rnr_delay(code: u8) -> Duration {
    let code = if code == 0 { 32 } else { code };
    let tens = if code == 1 { 1 } else { u64::from(2 + code % 2) << (code / 2 - 1) };
    Duration::from_micros(10 * tens)
}

impl Qp {
    #[inline(always)]
    pub(in crate::engine) fn take_response(&mut self, cx: &mut Context, mut packet: Incoming) {
        let requester = &self.requester;
        let ahead = (packet.bth.psn() - requester.oldest).get();
        if ahead >= requester.sent.wrapping_sub(requester.oldest) {
            return;
        }
        let number = requester.oldest.wrapping_add(ahead);
        let answer = if packet.operation.has_aeth() {
            let Some(aeth) = packet.body.take::<Aeth>() else { return };
            aeth.syndrome()
        } else {
            Syndrome::ACK_UNLIMITED
        };
        // A NAK or a data packet acknowledges all before it, and an ACK also its own packet.
        let is_ack = matches!(answer, Syndrome::Ack(_));
        let is_plain_ack = is_ack && packet.operation == Operation::Acknowledge;
        let is_in_sequence = self.acknowledge(cx, number.wrapping_add(is_plain_ack.into()));
        if !is_in_sequence {
            self.resend_missing(cx);
        } else if !is_ack {
            self.take_nak(cx, answer);
        } else if !is_plain_ack && let Err(failure) = self.take_data(cx, packet) {
            self.fail_oldest(cx, failure);
        }
        let waiting = self.sends.as_ref().is_some_and(|queue| queue.waiting() > 0);
        if waiting || self.requester.cursor < self.requester.in_flight.len() {
            self.schedule(cx, Pending::Send);
        }
    }

    /// Accepts that the responder has every packet before `end`. Returns false if a read or an
    /// atomic operation among them lacks its response.
    #[inline(always)]
    fn acknowledge(&mut self, cx: &mut Context, end: u32) -> bool {
        while self.requester.oldest != end {
            let oldest = self.requester.oldest;
            let Some(work) =
                self.requester.in_flight.front().filter(|work| !work.is_read_or_atomic())
            else {
                return false;
            };
            let all = end.wrapping_sub(oldest);
            let own = work.end.wrapping_sub(oldest);
            self.progress(cx, if self.requester.reads == 0 { all } else { own.min(all) });
        }
        true
    }

    /// Counts `packets` more as delivered.
    #[inline(always)]
    fn progress(&mut self, cx: &mut Context, packets: u32) {
        let requester = &mut self.requester;
        requester.oldest = requester.oldest.wrapping_add(packets);
        if requester.oldest.wrapping_sub(requester.next) as i32 > 0 {
            requester.next = requester.oldest;
        }
        requester.retries = 0;
        requester.rnr_retries = 0;
        requester.rnr_wait = None;
        requester.timer = Timer::Started;
        cx.shared.scheduler.needs_step = true;
        self.retire(cx);
    }

    /// Stores one packet of a READ's data, or an atomic operation's result.
    #[inline(never)]
    fn take_data(&mut self, cx: &mut Context, mut packet: Incoming) -> Result<(), Failure> {
        let Some(&work) = self.requester.in_flight.front() else { return Ok(()) };
        let is_result = packet.operation == Operation::AtomicAcknowledge;
        if !work.is_read_or_atomic() || is_result == (work.opcode == opcode::READ) {
            return Err(syndrome::BAD_RESPONSE);
        }
        if is_result {
            let result: AtomicAckEth = packet.body.take().ok_or(syndrome::BAD_RESPONSE)?;
            let word = result.original();
            let bytes =
                if cx.shared.host_order_atomics { word.to_ne_bytes() } else { word.to_be_bytes() };
            work.list.scatter(self.send_scope(cx)?, 0, bytes[..].into(), Landing::Now)?;
        } else {
            let offset = self.requester.oldest.wrapping_sub(work.start) << self.settings.log_mtu;
            if packet.body.len() != (work.len - offset).min(self.mtu()) as usize {
                return Err(syndrome::BAD_RESPONSE);
            }
            let landing = Landing::by_completion(work.len - offset <= self.mtu());
            work.list.scatter(self.send_scope(cx)?, offset, packet.body, landing)?;
        }
        self.progress(cx, 1);
        Ok(())
    }

    #[cold]
    fn take_nak(&mut self, cx: &mut Context, answer: Syndrome) {
        let failure = match answer {
            Syndrome::RnrNak(code) => return self.take_rnr_nak(cx, code),
            Syndrome::Nak(Nak::Sequence) => return self.resend_missing(cx),
            Syndrome::Nak(Nak::InvalidRequest) => syndrome::REMOTE_INVALID_REQUEST,
            Syndrome::Nak(Nak::RemoteAccess) => syndrome::REMOTE_ACCESS,
            Syndrome::Nak(Nak::RemoteOperation) => syndrome::REMOTE_OPERATION,
            Syndrome::Ack(_) | Syndrome::Reserved(_) => return,
        };
        self.fail_oldest(cx, failure);
    }

    fn take_rnr_nak(&mut self, cx: &mut Context, code: u8) {
        let requester = &mut self.requester;
        let limit = self.context.rnr_retry();
        if requester.rnr_wait.is_some() {
            return;
        }
        if requester.rnr_retries >= limit {
            return self.fail_oldest(cx, syndrome::RNR_RETRIES_EXCEEDED);
        }
        requester.rnr_retries += u8::from(limit != RETRY_FOR_EVER);
        requester.retries = 0;
        requester.rnr_wait = Some(code);
        self.go_back(cx);
    }

    /// Answers the first sign of a gap. What follows was on its way before the retry.
    #[cold]
    fn resend_missing(&mut self, cx: &mut Context) {
        if self.requester.retries == 0 && self.requester.rnr_wait.is_none() {
            self.retry(cx);
        }
    }

    fn retry(&mut self, cx: &mut Context) {
        if self.requester.retries >= self.context.retry_count() {
            if !self.migrate(cx) {
                return self.fail_oldest(cx, syndrome::RETRIES_EXCEEDED);
            }
        } else {
            self.requester.retries += 1;
        }
        self.go_back(cx);
    }

    fn go_back(&mut self, cx: &mut Context) {
        let requester = &mut self.requester;
        requester.next = requester.oldest;
        requester.cursor = 0;
        requester.timer = Timer::Started;
        cx.shared.scheduler.needs_step = true;
        self.schedule(cx, Pending::Send);
    }

    /// Gives a started timer its deadline, or acts on one that has passed. Returns the next.
    pub(in crate::engine) fn run_timer(
        &mut self,
        cx: &mut Context,
        now: Instant,
    ) -> Option<Instant> {
        if matches!(self.requester.timer, Timer::Due(deadline) if deadline <= now) {
            if self.requester.rnr_wait.take().is_some() {
                self.go_back(cx);
            } else {
                self.retry(cx);
            }
        }
        let requester = &self.requester;
        let idle = requester.in_flight.is_empty() || requester.oldest == requester.sent;
        let deadline = match requester.timer {
            _ if idle => None,
            Timer::Due(deadline) => Some(deadline),
            _ => requester.rnr_wait.map(rnr_delay).or(self.ack_timeout()).map(|wait| now + wait),
        };
        self.requester.timer = match deadline {
            None if idle => Timer::Stopped,
            // No timeout is set, but an RNR NAK may still need the clock.
            None => Timer::Started,
            Some(deadline) => Timer::Due(deadline),
        };
        if !idle {
            self.schedule(cx, Pending::Timer);
        }
        deadline
    }

    /// A timeout may be detected after one to four times its nominal length. Later retries take
    /// the long end of that, since a silent peer here is often just not being scheduled.
    fn ack_timeout(&self) -> Option<Duration> {
        let exponent = self.context.primary_address_path().ack_timeout();
        let backoff = self.requester.retries.saturating_sub(1).min(2);
        (exponent != 0).then(|| Duration::from_nanos(4096 << (exponent + backoff)))
    }

    /// Completes, in order, the work that has ended.
    #[inline(always)]
    pub(super) fn retire(&mut self, cx: &mut Context) {
        while let Some(work) = self.requester.in_flight.front() {
            if let Some(failure) = work.failure {
                return self.fail_oldest(cx, failure);
            }
            if work.end.wrapping_sub(self.requester.oldest) as i32 > 0 {
                return;
            }
            let SendWqe { index, opcode, flags, len, .. } = *work;
            self.requester.reads -= u32::from(work.is_read_or_atomic());
            self.requester.cursor = self.requester.cursor.saturating_sub(1);
            self.requester.in_flight.pop_front();
            if flags & control::SIGNALLED != 0 {
                let mut cqe = self.cqe(index, opcode);
                cqe.len = len.into();
                if cx.complete(self.settings.send_cq, cqe, cqe_kind::SEND, false).is_none() {
                    self.begin_failing(cx);
                }
            }
        }
    }

    /// Ends the oldest work in error. That stops an unreliable QP's sending, and all of any other.
    #[cold]
    fn fail_oldest(&mut self, cx: &mut Context, failure: Failure) {
        let Some(work) = self.requester.in_flight.pop_front() else { return };
        let psn = Psn::new(self.requester.oldest);
        tracing::debug!(qp = self.number, %psn, "a send failed with syndrome {failure:#x}");
        self.fail_send(cx, work.index, work.opcode, failure);
        if matches!(self.kind, Kind::Rc | Kind::Xrc | Kind::Umr) {
            self.fail(cx);
        } else {
            self.state = State::SendError;
            self.flush_sends(cx);
        }
    }

    /// Completes every send as flushed, signalled or not.
    #[cold]
    pub(super) fn flush_sends(&mut self, cx: &mut Context) {
        let mut next = self.take_unfinished(cx);
        while let Some((index, code)) = next {
            next = self.take_unfinished(cx);
            if next.is_none() || !cx.shared.errors_skip_signalled {
                self.fail_send(cx, index, code, syndrome::FLUSHED);
            }
        }
        let requester = &mut self.requester;
        requester.oldest = requester.next;
        requester.sent = requester.next;
        requester.assigned = requester.next;
        requester.cursor = 0;
        requester.reads = 0;
        requester.timer = Timer::Stopped;
        requester.rnr_wait = None;
    }

    /// Removes the oldest send, in flight or not yet fetched. Returns its index and opcode.
    fn take_unfinished(&mut self, cx: &mut Context) -> Option<(u16, u8)> {
        if let Some(work) = self.requester.in_flight.pop_front() {
            return Some((work.index, work.opcode));
        }
        let queue = self.sends.as_mut()?;
        let control = queue.peek(cx)?;
        let index = queue.fetched;
        queue.skip(&control);
        Some((index, control.opcode()))
    }

    fn fail_send(&mut self, cx: &mut Context, index: u16, code: u8, failure: Failure) {
        let mut cqe = self.cqe(index, code);
        cqe.as_error_mut().syndrome = failure;
        if cx.complete(self.settings.send_cq, cqe, cqe_kind::SEND_ERROR, false).is_none() {
            self.begin_failing(cx);
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn rnr_timer_codes_follow_the_specifications_table() {
        let micros = [0, 1, 2, 3, 4, 12, 13, 18, 31].map(|code| super::rnr_delay(code).as_micros());
        assert_eq!(micros, [655_360, 10, 20, 30, 40, 640, 960, 5120, 491_520]);
    }
}
