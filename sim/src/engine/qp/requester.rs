//! Turns the send queue into request packets.

use std::collections::VecDeque;

use ferrib_hca::mlx5::layout::segments::{Atomic, RemoteAddress, XrcSegment, control, opcode};
use ferrib_wire::Psn;
use ferrib_wire::packet::{AtomicEth, ImmDt, Operation, Reth, XrcEth};

use super::completer::Timer;
use super::send_queue::SendWqe;
use super::{Kind, Qp, State};
use crate::engine::Context;
use crate::engine::scheduler::Pending;
use crate::engine::sg_list::Failure;
use crate::fabric::Link;

/// How many packets, and how many WQEs, may be unacknowledged.
const WINDOW: u32 = 512;
/// An ACK is asked for at least this often, which keeps the window open.
const ACK_INTERVAL: u32 = 64;
/// A message of this size takes longer to send than an ACK takes to arrive.
const LONG_MESSAGE: u32 = 2048;

/// Packets are counted in 32 bits, of which a PSN is the low 24.
#[derive(Debug, Default)]
pub(in crate::engine) struct Requester {
    pub(super) in_flight: VecDeque<SendWqe>,
    /// The index in `in_flight` of the work that holds `next`.
    pub(super) cursor: usize,
    /// The oldest packet that is not acknowledged.
    pub(in crate::engine) oldest: u32,
    /// The packet to send next. A retry moves it back.
    pub(in crate::engine) next: u32,
    /// The packet after the latest that was ever sent.
    pub(super) sent: u32,
    /// The first packet of the next WQE.
    pub(super) assigned: u32,
    /// Reads and atomic operations in flight.
    pub(super) reads: u32,
    pub(super) max_reads: u32,
    pub(super) needs_fence: bool,
    /// It asks for no ACK of a message that is not signalled, since the peer sends a delayed one.
    pub(in crate::engine) skips_ack_requests: bool,
    /// It has sent a long message, so its ACKs do not wait for its replies.
    pub(super) has_sent_long_message: bool,
    pub(super) timer: Timer,
    /// Retries since anything was last acknowledged.
    pub(in crate::engine) retries: u8,
    pub(in crate::engine) rnr_retries: u8,
    /// The code for how long an RNR NAK has asked us to wait.
    pub(super) rnr_wait: Option<u8>,
}

/// Whether a packet left, or the link had no room for it.
pub(super) type Sent = Result<bool, Failure>;

impl Requester {
    pub(in crate::engine) fn new(psn: u32, log_max_reads: u8, wqebbs: u32) -> Self {
        Self {
            in_flight: VecDeque::with_capacity(wqebbs.min(WINDOW) as usize),
            oldest: psn,
            next: psn,
            sent: psn,
            assigned: psn,
            max_reads: 1 << log_max_reads,
            ..Self::default()
        }
    }

    #[inline(always)]
    pub(super) fn is_full(&self) -> bool {
        self.in_flight.len() >= WINDOW as usize
    }

    #[inline(always)]
    pub(super) fn has_window(&self) -> bool {
        self.next.wrapping_sub(self.oldest) < WINDOW
    }

    /// Whether the next packet, of a WQE with these flags, asks for an ACK.
    #[inline(always)]
    pub(super) fn wants_ack(&self, flags: u8, last: bool) -> bool {
        let is_awaited = flags & control::SIGNALLED != 0 || !self.skips_ack_requests;
        (last && is_awaited) || self.next.is_multiple_of(ACK_INTERVAL)
    }

    #[inline(always)]
    pub(super) fn admit(&mut self, work: SendWqe) {
        self.assigned = work.end;
        self.has_sent_long_message |= work.len >= LONG_MESSAGE;
        self.reads += u32::from(work.is_read_or_atomic());
        // Passed to a call, its fields would be read back at once, and wait for the packet's stores.
        *self.in_flight.push_back_mut(SendWqe::default()) = work;
    }

    /// Moves past the packet of `work` that has just been sent.
    #[inline(always)]
    fn advance(&mut self, work: &SendWqe) {
        self.next = if work.is_read_or_atomic() { work.end } else { self.next.wrapping_add(1) };
        self.cursor += usize::from(self.next == work.end);
        if self.next.wrapping_sub(self.sent) as i32 > 0 {
            self.sent = self.next;
        }
    }
}

/// The operation of one packet of a SEND or WRITE.
#[inline(always)]
fn operation(code: u8, first: bool, last: bool) -> Operation {
    use Operation::*;
    let [start, middle, end, only] = match code {
        opcode::SEND => [SendFirst, SendMiddle, SendLast, SendOnly],
        opcode::SEND_IMMEDIATE => [SendFirst, SendMiddle, SendLastImmediate, SendOnlyImmediate],
        opcode::SEND_INVALIDATE => [SendFirst, SendMiddle, SendLastInvalidate, SendOnlyInvalidate],
        opcode::WRITE => [WriteFirst, WriteMiddle, WriteLast, WriteOnly],
        _ => [WriteFirst, WriteMiddle, WriteLastImmediate, WriteOnlyImmediate],
    };
    match (first, last) {
        (true, true) => only,
        (true, false) => start,
        (false, false) => middle,
        (false, true) => end,
    }
}

impl Qp {
    /// Sends up to `budget` packets. Returns whether nothing is left that could go now.
    #[inline(never)]
    pub(super) fn send_requests(
        &mut self,
        cx: &mut Context,
        link: &mut Link,
        budget: usize,
    ) -> bool {
        for _ in 0..budget {
            if self.state != State::ReadyToSend || self.requester.rnr_wait.is_some() {
                if matches!(self.state, State::SendError | State::Error) {
                    self.flush_sends(cx);
                }
                return true;
            }
            let resumed = self.requester.in_flight.get(self.requester.cursor).copied();
            let Some(work) = resumed.or_else(|| self.fetch(cx)) else { return true };
            if work.failure.is_some() {
                if cx.shared.errors_skip_signalled {
                    self.requester.in_flight.drain(..self.requester.cursor);
                }
                self.retire(cx);
                return true;
            }
            if work.start == work.end {
                self.requester.cursor += 1;
                self.retire(cx);
                continue;
            }
            if !self.requester.has_window() {
                return true;
            }
            match self.send_request(cx, link, &work) {
                Ok(true) => self.note_sent(cx, &work),
                Ok(false) => return false,
                Err(failure) => {
                    cx.shared.keys.outbound.fence();
                    let failed = self.requester.in_flight.get_mut(self.requester.cursor);
                    failed.into_iter().for_each(|work| work.failure = Some(failure));
                }
            }
        }
        false
    }

    #[inline(always)]
    fn send_request(&mut self, cx: &mut Context, link: &mut Link, work: &SendWqe) -> Sent {
        if !self.kind.is_connected() {
            self.send_datagram(cx, link, work)
        } else if work.is_read_or_atomic() {
            self.send_read_or_atomic(cx, link, work)
        } else {
            self.send_data(cx, link, work)
        }
    }

    #[inline(always)]
    pub(super) fn note_sent(&mut self, cx: &mut Context, work: &SendWqe) {
        self.requester.advance(work);
        if !self.kind.is_reliable() {
            self.requester.oldest = self.requester.next;
            self.retire(cx);
        } else if self.requester.timer == Timer::Stopped {
            self.requester.timer = Timer::Started;
            cx.shared.scheduler.needs_step = true;
            self.schedule(cx, Pending::Timer);
        }
    }

    /// Sends the next packet of a SEND or a WRITE.
    #[inline(always)]
    fn send_data(&mut self, cx: &mut Context, link: &mut Link, work: &SendWqe) -> Sent {
        let next = self.requester.next;
        let offset = next.wrapping_sub(work.start) << self.settings.log_mtu;
        let (first, last) = (next == work.start, next.wrapping_add(1) == work.end);
        let len = if last { work.len - offset } else { self.mtu() };
        let has_reth = first && matches!(work.opcode, opcode::WRITE | opcode::WRITE_IMMEDIATE);
        // An IETH has the size and the place of immediate data.
        let has_word = last && !matches!(work.opcode, opcode::SEND | opcode::WRITE);
        let solicited =
            last && work.flags & control::SOLICITED != 0 && work.opcode != opcode::WRITE;
        let wants_ack = self.requester.wants_ack(work.flags, last);
        let bth = self
            .bth(cx.port, operation(work.opcode, first, last), Psn::new(next))
            .with_solicited(solicited)
            .with_ack_request(self.kind.is_reliable() && wants_ack);
        let xrc = self.xrc_header(cx, work)?;
        let headers = xrc.map_or(0, |_| XrcEth::LEN)
            + usize::from(has_reth) * Reth::LEN
            + usize::from(has_word) * ImmDt::LEN;
        let packet = self.settings.path.begin(link, cx.port, bth, headers + len as usize);
        let Some(mut packet) = packet else { return Ok(false) };
        xrc.into_iter().for_each(|header| packet.put(header));
        if has_reth {
            packet.put(self.reth(cx, work, 0)?);
        }
        if has_word {
            packet.put(ImmDt::default().with_value(work.immediate));
        }
        work.list.gather(self.send_scope(cx)?, offset, packet.payload())?;
        packet.send_copied(&mut cx.shared.keys.outbound);
        Ok(true)
    }

    /// Sends an atomic request, or a request for what a READ still lacks.
    #[inline(never)]
    fn send_read_or_atomic(&mut self, cx: &mut Context, link: &mut Link, work: &SendWqe) -> Sent {
        let next = self.requester.next;
        let reth = self.reth(cx, work, next.wrapping_sub(work.start) << self.settings.log_mtu)?;
        let (operation, len) = match work.opcode {
            opcode::READ => (Operation::ReadRequest, Reth::LEN),
            opcode::COMPARE_SWAP => (Operation::CompareSwap, AtomicEth::LEN),
            _ => (Operation::FetchAdd, AtomicEth::LEN),
        };
        let bth = self.bth(cx.port, operation, Psn::new(next)).with_ack_request(true);
        let xrc = self.xrc_header(cx, work)?;
        let packet =
            self.settings.path.begin(link, cx.port, bth, xrc.map_or(0, |_| XrcEth::LEN) + len);
        let Some(mut packet) = packet else { return Ok(false) };
        xrc.into_iter().for_each(|header| packet.put(header));
        if operation == Operation::ReadRequest {
            packet.put(reth);
        } else {
            let Atomic { swap_or_add, compare } =
                self.segment(cx, work, self.remote_octword() + 1)?;
            let target = AtomicEth::default().with_address(reth.address()).with_rkey(reth.rkey());
            packet.put(target.with_swap_or_add(swap_or_add.get()).with_compare(compare.get()));
        }
        packet.send();
        Ok(true)
    }

    /// The remote memory of `work`, from `offset` on.
    #[inline(always)]
    fn reth(&mut self, cx: &Context, work: &SendWqe, offset: u32) -> Result<Reth, Failure> {
        Ok(reth(self.segment(cx, work, self.remote_octword())?, offset, work.len))
    }

    /// Where a WQE names remote memory.
    #[inline(always)]
    fn remote_octword(&self) -> u32 {
        1 + u32::from(self.kind == Kind::Xrc)
    }

    #[inline(always)]
    fn xrc_header(&mut self, cx: &Context, work: &SendWqe) -> Result<Option<XrcEth>, Failure> {
        if self.kind != Kind::Xrc {
            return Ok(None);
        }
        let segment: XrcSegment = self.segment(cx, work, 1)?;
        Ok(Some(XrcEth::default().with_srq(segment.srq.get())))
    }
}

/// Names what follows the first `offset` of `len` remote bytes.
#[inline(always)]
pub(super) fn reth(remote: RemoteAddress, offset: u32, len: u32) -> Reth {
    Reth::default()
        .with_address(remote.address.get().wrapping_add(offset.into()))
        .with_rkey(remote.key.get())
        .with_length(len - offset)
}
