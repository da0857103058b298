//! A queue pair: its state, its turn to send, and what happens when it fails.
//!
//! | Module | Job |
//! |---|---|
//! | `send_queue` | fetches and checks WQEs |
//! | `umr` | carries out the WQEs that change a key |
//! | `requester` | cuts messages into packets |
//! | `fast_path` | does both for the usual WQE, in one pass |
//! | `completer` | takes responses, retries, and completes sends |
//! | `responder` | carries out a peer's requests |
//! | `responses` | sends ACKs, NAKs, read data and atomic results |
//! | `xrc` | finds the shared receive queue that an XRC request names |
//! | `migration` | moves to the alternate path |
//! | `datagram` | UD, QP0 and QP1, in both directions |

mod completer;
mod datagram;
mod fast_path;
mod migration;
mod requester;
mod responder;
mod responses;
mod send_queue;
mod umr;
mod xrc;

use ferrib_hca::mlx5::layout::segments::{Cqe, cqe_kind, syndrome};
use ferrib_hca::mlx5::layout::{Qpc, event_type, migration_state, qp_state, service_type};
use ferrib_wire::packet::{Bth, Opcode, Operation, Transport};
use ferrib_wire::{PKey, Psn, Qpn};

#[cfg(test)]
pub(super) use self::fast_path::FAST_SENDS;
pub(super) use self::requester::Requester;
pub(super) use self::responder::Responder;
pub(super) use self::send_queue::SendQueue;
use super::Context;
use super::path::Path;
use super::receive_queue::{Receive, ReceiveQueue};
use super::scheduler::{Pending, Scheduled};
use super::sg_list::{Failure, Scope};
use super::span::Source;
use super::staging::Landing;
use crate::fabric::Link;
use crate::port::Port;
use crate::verdict_log::Verdicts;

/// How many packets a QP sends in one turn.
const BURST: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub(super) enum State {
    Reset = qp_state::RST,
    Init = qp_state::INIT,
    ReadyToReceive = qp_state::RTR,
    ReadyToSend = qp_state::RTS,
    SendError = qp_state::SQER,
    Error = qp_state::ERR,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub(super) enum Kind {
    Rc = service_type::RC,
    Uc = service_type::UC,
    Ud = service_type::UD,
    Xrc = service_type::XRC,
    Smi = service_type::QP0,
    Gsi = service_type::QP1,
    /// Sends nothing, and may change any key.
    Umr = service_type::REG_UMR,
}

impl Kind {
    #[inline(always)]
    pub(super) fn is_connected(self) -> bool {
        matches!(self, Self::Rc | Self::Uc | Self::Xrc)
    }

    #[inline(always)]
    pub(super) fn is_reliable(self) -> bool {
        matches!(self, Self::Rc | Self::Xrc)
    }

    #[inline(always)]
    pub(super) fn transport(self) -> Transport {
        match self {
            Self::Rc => Transport::Rc,
            Self::Uc => Transport::Uc,
            Self::Xrc => Transport::Xrc,
            _ => Transport::Ud,
        }
    }
}

/// Where a QP's receives come from.
#[derive(Debug)]
pub(super) enum Receives {
    None,
    Own(ReceiveQueue),
    Shared(u32),
}

/// What the datapath needs of a QP's context, ready to use.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Settings {
    pub(super) pd: u32,
    pub(super) send_cq: u32,
    pub(super) receive_cq: u32,
    /// The user index or the shared receive queue's number, for CQEs.
    pub(super) user_index_or_srq: u32,
    pub(super) scatters_to_cqe: bool,
    pub(super) counter_set: u8,
    pub(super) pkey_index: usize,
    pub(super) log_mtu: u8,
    pub(super) max_message: u64,
    /// A BTH with all that is the same in every packet.
    pub(super) bth: Bth,
    pub(super) path: Path,
}

#[derive(Debug)]
pub(super) struct Qp {
    pub(super) number: u32,
    pub(super) kind: Kind,
    pub(super) state: State,
    pub(super) port: u8,
    pub(super) scheduled: Scheduled,
    /// One of its queues can no longer be used, and it has yet to enter the error state.
    is_failing: bool,
    pub(super) settings: Settings,
    pub(super) sends: Option<SendQueue>,
    pub(super) receives: Receives,
    pub(super) requester: Requester,
    pub(super) responder: Responder,
    /// As the driver's commands have left it.
    pub(super) context: Qpc,
    pub(super) alternate: Option<Path>,
    has_refused_migration: bool,
    /// The user memory objects that it lies in.
    pub(super) umems: Vec<u32>,
}

impl Qp {
    pub(super) fn new(
        number: u32,
        kind: Kind,
        context: Qpc,
        sends: Option<SendQueue>,
        receives: Receives,
    ) -> Self {
        Self {
            number,
            kind,
            state: State::Reset,
            port: 1,
            scheduled: Scheduled::default(),
            is_failing: false,
            settings: Settings::default(),
            sends,
            receives,
            requester: Requester::default(),
            responder: Responder::default(),
            context,
            alternate: None,
            has_refused_migration: false,
            umems: Vec::new(),
        }
    }

    /// Forgets all work, and completes none.
    pub(super) fn reset(&mut self) {
        self.state = State::Reset;
        self.is_failing = false;
        self.context.set_pm_state(migration_state::MIGRATED);
        (self.requester, self.responder, self.alternate) = Default::default();
        self.sends.iter_mut().for_each(SendQueue::reset);
        if let Receives::Own(queue) = &mut self.receives {
            queue.reset();
        }
    }

    #[inline(always)]
    pub(super) fn schedule(&mut self, cx: &mut Context, pending: Pending) {
        cx.shared.scheduler.add(pending, self.number, &mut self.scheduled);
    }

    /// Sends for one turn, and asks for another if the link or the turn cut it short.
    #[inline(always)]
    pub(super) fn transmit(&mut self, cx: &mut Context, link: &mut Link) {
        if self.is_failing {
            self.fail_and_report(cx, event_type::WQ_CATASTROPHIC_ERROR);
        }
        let mut budget = BURST;
        if self.is_caught_up() {
            while budget > 0 && self.send_fast(cx, link).is_some() {
                budget -= 1;
            }
        }
        let sent_all =
            self.is_caught_up() && self.sends.as_ref().is_none_or(|it| it.waiting() == 0);
        let mut finished = sent_all || self.send_requests(cx, link, budget);
        if self.responder.has_urgent_responses() {
            finished &= self.send_responses(cx, link);
        }
        if !finished {
            self.schedule(cx, Pending::Send);
        }
    }

    /// Enters the error state at the start of the next turn.
    #[cold]
    fn begin_failing(&mut self, cx: &mut Context) {
        self.is_failing = self.state != State::Error;
        self.schedule(cx, Pending::Send);
    }

    /// Enters the error state, in which every WQE completes as flushed.
    #[cold]
    pub(super) fn fail(&mut self, cx: &mut Context) {
        self.is_failing = false;
        if self.state == State::Error {
            return;
        }
        self.state = State::Error;
        self.flush_sends(cx);
        if let Some(receive) = std::mem::take(&mut self.responder).receive {
            self.fail_receive(cx, receive, syndrome::FLUSHED);
        }
        self.flush_receives(cx);
        cx.shared.flush_timer = None;
        cx.shared.scheduler.needs_step = true;
        let only_sends = self.kind == Kind::Xrc && self.sends.is_some();
        if matches!(self.receives, Receives::Shared(_)) && !only_sends {
            cx.report(event_type::SRQ_LAST_WQE, self.number);
        }
    }

    #[cold]
    fn fail_and_report(&mut self, cx: &mut Context, event: u8) {
        cx.report(event, self.number);
        self.fail(cx);
    }

    /// Flushes what a QP in error has been given to receive, and keeps watching for more.
    pub(super) fn flush_receives(&mut self, cx: &mut Context) {
        if self.state == State::Error && matches!(self.receives, Receives::Own(_)) {
            while let Some(receive) = self.take_receive(cx) {
                self.fail_receive(cx, receive, syndrome::FLUSHED);
            }
            self.schedule(cx, Pending::Flush);
        }
    }

    /// Where the mistakes of whoever posts to it are reported.
    #[cold]
    fn verdicts(&self, cx: &Context) -> Verdicts {
        cx.verdicts.of_queue(cx.iommu, self.context.dbr_addr())
    }

    /// Whether packets are taken in this state.
    #[inline(always)]
    pub(super) fn is_receiving(&self) -> bool {
        matches!(self.state, State::ReadyToReceive | State::ReadyToSend | State::SendError)
            && !self.is_failing
    }

    #[inline(always)]
    pub(super) fn pkey(&self, port: &Port) -> PKey {
        port.pkeys[self.settings.pkey_index % port.pkeys.len()]
    }

    #[inline(always)]
    fn mtu(&self) -> u32 {
        1 << self.settings.log_mtu
    }

    /// How many packets carry a message of `len` bytes.
    #[inline(always)]
    fn packets(&self, len: u32) -> u32 {
        (len.saturating_sub(1) >> self.settings.log_mtu) + 1
    }

    #[inline(always)]
    fn bth(&self, port: &Port, operation: Operation, psn: Psn) -> Bth {
        let opcode = Opcode::new(self.kind.transport(), operation);
        self.settings.bth.with_opcode(opcode).with_pkey(self.pkey(port)).with_psn(psn)
    }

    #[inline(always)]
    fn take_receive(&mut self, cx: &mut Context) -> Option<Receive> {
        match &mut self.receives {
            Receives::Own(queue) => queue.take(cx.iommu),
            Receives::Shared(number) => cx.take_shared_receive(*number),
            Receives::None => None,
        }
    }

    /// The memory that this QP's receive WQEs can name.
    #[inline(always)]
    fn receive_scope<'a>(&'a mut self, cx: &'a mut Context) -> Result<Scope<'a>, Failure> {
        let queue = match &mut self.receives {
            Receives::Own(queue) => Some(queue),
            Receives::Shared(number) => cx.shared.srqs.get_mut(*number).map(|srq| &mut srq.queue),
            Receives::None => None,
        };
        let ReceiveQueue { ring, pd, .. } = queue.ok_or(syndrome::LOCAL_OPERATION)?;
        Ok(Scope { ring, keys: &mut cx.shared.keys, iommu: cx.iommu, pd: *pd })
    }

    /// Writes `data` into a receive's memory, `offset` bytes in.
    #[inline(always)]
    fn fill_receive(
        &mut self,
        cx: &mut Context,
        receive: Receive,
        offset: u32,
        data: Source,
    ) -> Result<(), Failure> {
        receive.list.scatter(self.receive_scope(cx)?, offset, data, Landing::Now)
    }

    #[inline(always)]
    fn cqe(&self, counter: u16, send_opcode: u8) -> Cqe {
        let mut cqe = Cqe::default();
        cqe.set_queue(Qpn::new(self.number), send_opcode);
        cqe.wqe_counter = counter.into();
        cqe.srq = self.settings.user_index_or_srq.into();
        cqe
    }

    #[inline(always)]
    fn complete_receive(
        &mut self,
        cx: &mut Context,
        cqe: Cqe,
        inline: Option<Source>,
        kind: u8,
        solicited: bool,
    ) {
        if cx.complete_with(self.settings.receive_cq, cqe, inline, kind, solicited).is_none() {
            self.begin_failing(cx);
        }
    }

    #[cold]
    fn fail_receive(&mut self, cx: &mut Context, receive: Receive, failure: Failure) {
        let mut cqe = self.cqe(receive.counter, 0);
        cqe.as_error_mut().syndrome = failure;
        self.complete_receive(cx, cqe, None, cqe_kind::RECEIVE_ERROR, false);
    }
}
