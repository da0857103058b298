//! Carries out the requests of a connected peer.

use std::collections::VecDeque;

use ferrib_hca::mlx5::layout::event_type;
use ferrib_hca::mlx5::layout::segments::{INLINE_32_LEN, cqe_kind, syndrome};
use ferrib_wire::Psn;
use ferrib_wire::packet::{AtomicEth, ImmDt, Nak, Operation, Reth, Syndrome};

use super::responses::{Answer, Response};
use super::{Kind, Qp, State};
use crate::engine::Context;
use crate::engine::ingress::Incoming;
use crate::engine::key::{KeyAccess, right};
use crate::engine::receive_queue::Receive;
use crate::engine::scheduler::Pending;
use crate::engine::sg_list::Failure;
use crate::engine::span::Source;
use crate::engine::staging::Landing;

const MAX_MESSAGE: u32 = 1 << 31;

#[derive(Debug, Default)]
pub(in crate::engine) struct Responder {
    pub(in crate::engine) expected: Psn,
    /// How many messages are complete.
    pub(in crate::engine) messages: u32,
    message: Message,
    /// How much of the message has arrived.
    received: u32,
    /// Taken for a message that is not yet complete.
    pub(super) receive: Option<Receive>,
    /// The gap at `expected` has had its NAK, so later packets get no answer.
    nak_given: bool,
    established: bool,
    /// The ACK or NAK that follows `responses`.
    pub(super) pending_ack: Option<Syndrome>,
    /// Why the QP must fail once its pending responses have been sent.
    pub(super) fatal: Option<Fatal>,
    pub(super) responses: VecDeque<Response>,
    /// The results of the latest atomic operations, for when a request is repeated.
    results: VecDeque<(Psn, u64)>,
    /// How many reads and atomic operations the peer may have outstanding.
    pub(super) depth: usize,
}

/// The message that has started and not ended.
#[derive(Clone, Copy, Debug, Default)]
enum Message {
    #[default]
    None,
    Send,
    Write(Reth),
}

/// Why a request was not carried out.
#[derive(Clone, Copy, Debug)]
pub(super) enum Rejection {
    NoReceive,
    Fatal(Fatal),
}

/// An error that ends an RC connection.
#[derive(Clone, Copy, Debug)]
pub(super) struct Fatal {
    pub(super) nak: Nak,
    /// The error for the receive that is to blame. If none is, an event tells the driver.
    pub(super) receive: Option<Failure>,
}

pub(super) const DENIED: Fatal = Fatal { nak: Nak::RemoteAccess, receive: None };
pub(super) const INVALID: Fatal = Fatal { nak: Nak::InvalidRequest, receive: None };

impl From<Fatal> for Rejection {
    fn from(fatal: Fatal) -> Self {
        Self::Fatal(fatal)
    }
}

fn unusable_receive(failure: Failure) -> Fatal {
    let too_long = failure == syndrome::LOCAL_LENGTH;
    let nak = if too_long { Nak::InvalidRequest } else { Nak::RemoteOperation };
    Fatal { nak, receive: Some(failure) }
}

impl Responder {
    pub(in crate::engine) fn new(expected: Psn, log_depth: u8) -> Self {
        let depth = 1 << log_depth;
        let responses = VecDeque::with_capacity(depth);
        let results = VecDeque::with_capacity(depth);
        Self { expected, depth, responses, results, ..Self::default() }
    }
}

impl Qp {
    #[inline(always)]
    pub(in crate::engine) fn take_request(&mut self, cx: &mut Context, packet: Incoming) {
        let responder = &self.responder;
        let unusual = responder.nak_given || !responder.established || responder.fatal.is_some();
        let Incoming { bth, operation, body, .. } = packet;
        if unusual || bth.psn() != responder.expected {
            let is_next = self.check_sequence(cx, bth.psn(), operation, body);
            if !is_next {
                return;
            }
        }
        let outcome = if operation.is_send() || operation.is_write() {
            self.accept_data(cx, packet)
        } else {
            self.accept_read_or_atomic(cx, packet)
        };
        if let Err(rejection) = outcome {
            self.reject(cx, rejection);
        }
    }

    /// Deals with a connection's first packet, one out of sequence, and one that follows a NAK.
    /// Returns whether to carry it out.
    #[cold]
    fn check_sequence(
        &mut self,
        cx: &mut Context,
        psn: Psn,
        operation: Operation,
        body: Source,
    ) -> bool {
        let responder = &mut self.responder;
        if responder.fatal.is_some() {
            return false;
        }
        let is_first = !responder.established;
        responder.established = true;
        if is_first && self.state == State::ReadyToReceive {
            cx.report(event_type::COMMUNICATION_ESTABLISHED, self.number);
        }
        if psn == responder.expected {
            responder.nak_given = false;
            responder.pending_ack = responder.pending_ack.map(|_| Syndrome::ACK_UNLIMITED);
            return true;
        }
        if self.kind == Kind::Uc {
            responder.expected = psn;
            responder.message = Message::None;
            return true;
        }
        if psn.precedes(responder.expected) {
            self.answer_duplicate(cx, psn, operation, body);
        } else if !responder.nak_given {
            self.nak(cx, Syndrome::Nak(Nak::Sequence));
        }
        false
    }

    /// Answers a request that has been carried out before.
    fn answer_duplicate(
        &mut self,
        cx: &mut Context,
        psn: Psn,
        operation: Operation,
        mut body: Source,
    ) {
        let answer = match operation {
            Operation::ReadRequest => body
                .take::<Reth>()
                .filter(|_| self.context.rre())
                .filter(|reth| {
                    self.packets(reth.length()) <= (self.responder.expected - psn.get()).get()
                })
                .map(Answer::Data),
            Operation::CompareSwap | Operation::FetchAdd => {
                let mut results = self.responder.results.iter().rev();
                results.find(|result| result.0 == psn).map(|result| Answer::Word(result.1))
            }
            _ => return self.schedule_ack(cx, Pending::Acknowledge),
        };
        if let Some(answer) = answer {
            self.respond_again(cx, psn, answer);
        }
    }

    /// Takes one packet of a SEND or a WRITE.
    #[inline(always)]
    fn accept_data(&mut self, cx: &mut Context, mut packet: Incoming) -> Result<(), Rejection> {
        let Incoming { operation, bth, .. } = packet;
        let (first, last) = (operation.starts_message(), operation.ends_message());
        if first && self.kind == Kind::Uc {
            self.responder.message = Message::None;
        }
        let (message, offset) = match (self.responder.message, first, operation.is_send()) {
            (Message::None, true, true) => (Message::Send, 0),
            (Message::None, true, false) => (Message::Write(packet.body.take().ok_or(INVALID)?), 0),
            (message @ Message::Send, false, true)
            | (message @ Message::Write(_), false, false) => (message, self.responder.received),
            _ => return Err(INVALID.into()),
        };
        let has_word = operation.has_immediate() || operation.has_ieth();
        let word = if has_word { packet.body.take::<ImmDt>().ok_or(INVALID)?.value() } else { 0 };
        let len = packet.body.len() as u32;
        let least = if last { u32::from(!first) } else { self.mtu() };
        if len < least || len > self.mtu() || offset + len > MAX_MESSAGE {
            return Err(INVALID.into());
        }
        let is_inline = self.settings.scatters_to_cqe
            && first
            && last
            && operation.is_send()
            && (1..=INLINE_32_LEN).contains(&packet.body.len());
        if let Message::Write(reth) = message {
            if has_word {
                self.hold_receive(cx)?;
            }
            self.write(cx, reth, offset, packet)?;
            if last {
                cx.count(self.settings.counter_set, |set| &mut set.writes);
            }
        } else {
            let receive = self.hold_receive(cx)?;
            let filled = match self.receive_scope(cx) {
                Ok(scope) if is_inline => receive.list.check_room(scope, len),
                Ok(scope) => {
                    receive.list.scatter(scope, offset, packet.body, Landing::by_completion(last))
                }
                Err(failure) => Err(failure),
            };
            filled.map_err(unusable_receive)?;
        }
        if last && (has_word || operation.is_send()) {
            self.complete_message(cx, packet, offset + len, word, is_inline)?;
        }
        let responder = &mut self.responder;
        if first && !last {
            responder.message = message;
        } else if last {
            responder.message = Message::None;
        }
        responder.received = offset + len;
        responder.expected = responder.expected + 1;
        responder.messages = responder.messages.wrapping_add(last.into());
        if self.kind.is_reliable() && bth.ack_request() {
            self.schedule_ack(cx, Pending::Acknowledge);
            // On Ethernet the peer may be Linux's rxe, which ends a connection if reordering puts
            // a late ACK between the responses to a read that our reply has prompted.
            cx.shared.acknowledge_now |= self.requester.has_sent_long_message || cx.port.ethernet;
        } else if self.kind.is_reliable() && last {
            self.schedule_ack(cx, Pending::DelayedAck);
            cx.shared.scheduler.needs_step = true;
        }
        Ok(())
    }

    /// The receive of the present message. One is taken from the queue if none is held yet.
    #[inline(always)]
    fn hold_receive(&mut self, cx: &mut Context) -> Result<Receive, Rejection> {
        let receive = match self.responder.receive {
            Some(held) => held,
            None => self.take_receive(cx).ok_or(Rejection::NoReceive)?,
        };
        self.responder.receive = Some(receive);
        Ok(receive)
    }

    #[inline(always)]
    fn write(
        &mut self,
        cx: &mut Context,
        reth: Reth,
        offset: u32,
        packet: Incoming,
    ) -> Result<(), Fatal> {
        let end = offset + packet.body.len() as u32;
        let last = packet.operation.ends_message();
        if !self.context.rwe() || end > reth.length() || last != (end == reth.length()) {
            return Err(INVALID);
        }
        let address = reth.address().wrapping_add(offset.into());
        let key_access = self.key_access(reth.rkey(), right::REMOTE_WRITE, address);
        // A message that leaves its key writes nothing at all. An empty one needs no key.
        if offset == 0 && !last && !cx.shared.keys.allows(key_access, reth.length().into()) {
            return Err(DENIED);
        }
        let landing = if last { Landing::InOrder } else { Landing::Soon };
        cx.shared.keys.write(cx.iommu, key_access, packet.body, landing).ok_or(DENIED)
    }

    /// Completes the receive that is held. `word` is immediate data or a key to invalidate.
    #[inline(always)]
    fn complete_message(
        &mut self,
        cx: &mut Context,
        packet: Incoming,
        len: u32,
        word: u32,
        is_inline: bool,
    ) -> Result<(), Fatal> {
        let kind = if packet.operation.is_write() {
            cqe_kind::RECEIVE_WRITE_IMMEDIATE
        } else if packet.operation.has_immediate() {
            cqe_kind::RECEIVE_IMMEDIATE
        } else if packet.operation.has_ieth() {
            let refused = Fatal { receive: Some(syndrome::REMOTE_INVALID_REQUEST), ..INVALID };
            cx.shared
                .keys
                .invalidate_remotely(word, self.settings.pd, self.number)
                .ok_or(refused)?;
            cqe_kind::RECEIVE_INVALIDATE
        } else {
            cqe_kind::RECEIVE
        };
        let receive = self.responder.receive.take().ok_or(INVALID)?;
        let mut cqe = self.cqe(receive.counter, 0);
        cqe.len = len.into();
        cqe.immediate = word.into();
        let solicited = packet.bth.solicited();
        if is_inline {
            cqe.mark_inline();
            self.complete_receive(cx, cqe, Some(packet.body), kind, solicited);
        } else {
            packet.write_source(&mut cqe, cx.port, self.settings.bth.dest_qp());
            self.complete_receive(cx, cqe, None, kind, solicited);
        }
        Ok(())
    }

    /// Takes a READ or an atomic request.
    #[inline(never)]
    fn accept_read_or_atomic(
        &mut self,
        cx: &mut Context,
        mut packet: Incoming,
    ) -> Result<(), Rejection> {
        if !matches!(self.responder.message, Message::None) || !self.responder.has_room() {
            return Err(INVALID.into());
        }
        let (answer, packets) = if packet.operation == Operation::ReadRequest {
            let reth = packet.body.take::<Reth>().filter(|reth| reth.length() <= MAX_MESSAGE);
            let reth = reth.filter(|_| self.context.rre()).ok_or(INVALID)?;
            let key_access = self.key_access(reth.rkey(), right::REMOTE_READ, reth.address());
            if reth.length() > 0 && !cx.shared.keys.allows(key_access, reth.length().into()) {
                return Err(DENIED.into());
            }
            cx.count(self.settings.counter_set, |set| &mut set.reads);
            (Answer::Data(reth), self.packets(reth.length()))
        } else {
            (Answer::Word(self.atomic(cx, packet)?), 1)
        };
        let responder = &mut self.responder;
        responder.messages = responder.messages.wrapping_add(1);
        responder.respond(packet.bth.psn(), answer, self.settings.pd);
        responder.expected = responder.expected + packets;
        self.schedule(cx, Pending::Send);
        Ok(())
    }

    fn atomic(&mut self, cx: &mut Context, mut packet: Incoming) -> Result<u64, Fatal> {
        let request = packet.body.take::<AtomicEth>().filter(|_| self.context.rae());
        let request =
            request.filter(|request| request.address().is_multiple_of(8)).ok_or(INVALID)?;
        let change = |old: u64| match packet.operation {
            Operation::FetchAdd => Some(old.wrapping_add(request.swap_or_add())),
            _ => (old == request.compare()).then(|| request.swap_or_add()),
        };
        let key_access = self.key_access(request.rkey(), right::ATOMIC, request.address());
        let original = cx.shared.keys.update(cx.iommu, key_access, change).ok_or(DENIED)?;
        cx.count(self.settings.counter_set, |set| &mut set.atomics);
        let results = &mut self.responder.results;
        if results.len() >= self.responder.depth {
            results.pop_front();
        }
        results.push_back((packet.bth.psn(), original));
        Ok(original)
    }

    #[inline(always)]
    pub(super) fn key_access(&self, key: u32, right: u8, address: u64) -> KeyAccess {
        KeyAccess { key, pd: self.settings.pd, right, address, qp: self.number }
    }

    #[cold]
    pub(super) fn reject(&mut self, cx: &mut Context, rejection: Rejection) {
        if let Rejection::NoReceive = rejection {
            cx.count(self.settings.counter_set, |set| &mut set.no_buffer);
        }
        match (self.kind, rejection) {
            (Kind::Rc | Kind::Xrc, Rejection::NoReceive) => {
                self.nak(cx, Syndrome::RnrNak(self.context.min_rnr_nak()));
            }
            (_, Rejection::Fatal(_)) if cx.shared.keys.is_orphaned(self.settings.pd) => {
                self.fail(cx)
            }
            (Kind::Rc | Kind::Xrc, Rejection::Fatal(fatal)) => {
                self.responder.fatal = Some(fatal);
                self.nak(cx, Syndrome::Nak(fatal.nak));
            }
            (_, Rejection::Fatal(fatal @ Fatal { receive: Some(_), .. })) => {
                self.give_up(cx, fatal)
            }
            // UC drops the message, and keeps its receive for the next.
            _ => self.responder.message = Message::None,
        }
    }

    /// Enters the error state, and tells the driver why.
    #[cold]
    pub(super) fn give_up(&mut self, cx: &mut Context, fatal: Fatal) {
        tracing::debug!(qp = self.number, "a request was refused: {fatal:?}");
        match (fatal.receive, self.responder.receive) {
            (Some(failure), Some(receive)) => {
                self.responder.receive = None;
                self.fail_receive(cx, receive, failure);
                self.fail(cx);
            }
            _ if fatal.nak == Nak::RemoteAccess => {
                self.fail_and_report(cx, event_type::WQ_ACCESS_ERROR)
            }
            _ => self.fail_and_report(cx, event_type::WQ_INVALID_REQUEST),
        }
    }

    #[inline(always)]
    fn schedule_ack(&mut self, cx: &mut Context, when: Pending) {
        self.responder.pending_ack.get_or_insert(Syndrome::ACK_UNLIMITED);
        self.schedule(cx, when);
    }

    fn nak(&mut self, cx: &mut Context, answer: Syndrome) {
        self.responder.pending_ack = Some(answer);
        self.responder.nak_given = true;
        self.schedule(cx, Pending::Send);
    }
}
