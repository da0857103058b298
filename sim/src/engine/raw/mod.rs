//! Raw Ethernet queues, which carry every frame that is not RoCE.

mod steering;

use std::collections::{BTreeSet, VecDeque};

use ferrib_hca::mlx5::layout::queue_state;
use ferrib_hca::mlx5::layout::segments::{
    Control, Cqe, OCTWORD, WQEBB, control, cqe_kind, opcode, syndrome,
};
use ferrib_wire::Qpn;
use ferrib_wire::packet::Frame;

pub(super) use self::steering::{FlowTable, Target};
use super::Context;
use super::qp::SendQueue;
use super::receive_queue::ReceiveQueue;
use super::sg_list::{Failure, Scope, SgList};
use super::span::Source;
use super::table::Table;
use crate::fabric::{Destination, Link};
use crate::port::PortState;

/// The inline headers' length, and then their bytes, follow this much of an Ethernet segment.
const INLINE_LEN_AT: u32 = 12;
/// What a WQE must hold itself in inline mode L2: both addresses, a VLAN tag and the type.
const L2_INLINE_LEN: usize = 18;
/// The shortest frame, without its check sequence. The port pads to it.
const MIN_FRAME: usize = 60;
const CHECK_SEQUENCE_LEN: usize = 4;
const OUTBOX_LIMIT: usize = 256;

pub(super) struct Raw {
    pub(super) domains: Table<()>,
    /// The transport domain of each.
    pub(super) tises: Table<u32>,
    pub(super) tirs: Table<Tir>,
    pub(super) rqs: Table<Rq>,
    pub(super) sqs: Table<Sq>,
    pub(super) tables: Table<FlowTable>,
    pub(super) root: Option<u32>,
    /// The SQs whose doorbells have yet to be acted on.
    rung: BTreeSet<u32>,
    /// Frames for which the link had no room yet.
    outbox: VecDeque<(Destination, Vec<u8>)>,
}

pub(super) struct Tir {
    pub(super) domain: u32,
    pub(super) rq: u32,
}

/// What both kinds of queue have.
pub(super) struct Queue<T> {
    pub(super) work: T,
    pub(super) state: u8,
    pub(super) cq: u32,
    pub(super) pd: u32,
    pub(super) user_index: u32,
}

pub(super) type Rq = Queue<ReceiveQueue>;

pub(super) struct Sq {
    pub(super) queue: Queue<SendQueue>,
    pub(super) tis: u32,
    pub(super) uar: u32,
}

impl Raw {
    /// Queues are numbered apart from QPs, as doorbells and completions do not tell their kind.
    pub(super) fn new() -> Self {
        Self {
            domains: Table::new("transport domain", 0x2),
            tises: Table::new("TIS", 0x7),
            tirs: Table::new("TIR", 0xb),
            rqs: Table::new("RQ", 0xc0_0040),
            sqs: Table::new("SQ", 0x90_0040),
            tables: Table::new("flow table", 0x4),
            root: None,
            rung: BTreeSet::new(),
            outbox: VecDeque::new(),
        }
    }

    pub(super) fn describe_count(&self) -> impl Iterator<Item = String> {
        let Self { domains, tises, tirs, rqs, sqs, tables, .. } = self;
        let queues = [sqs.describe_count(), rqs.describe_count(), tables.describe_count()];
        queues
            .into_iter()
            .chain([tirs.describe_count(), tises.describe_count(), domains.describe_count()])
            .flatten()
    }

    /// Takes note of what the record of SQ `number` announces. Fails with what is wrong with the
    /// doorbell.
    #[cold]
    pub(super) fn ring(&mut self, cx: &Context, uar: u32, number: u32) -> Result<(), &'static str> {
        let sq = self.sqs.get_mut(number).ok_or("it names no QP")?;
        if sq.uar != uar || sq.queue.state == queue_state::RESET {
            return Err("the SQ is not ready, or was created with another UAR");
        }
        let work = &mut sq.queue.work;
        let posted = work.record.load(cx.iommu).map_or(work.posted, |word| word as u16);
        if u32::from(posted.wrapping_sub(work.fetched)) > work.wqebbs {
            return Err("the doorbell record counts more than the SQ holds");
        }
        work.posted = posted;
        self.rung.insert(number);
        Ok(())
    }

    /// Executes the WQEs whose doorbells have come, and sends the frames that the link has room for.
    pub(super) fn transmit(&mut self, cx: &mut Context, link: &mut Link) {
        while let Some(number) = self.rung.pop_first() {
            self.execute(cx, number);
        }
        while self.outbox.pop_front_if(|(to, frame)| link.send(*to, frame)).is_some() {}
        link.flush();
    }

    #[cold]
    fn execute(&mut self, cx: &mut Context, number: u32) {
        let sq = self.sqs.get_mut(number).filter(|sq| sq.queue.state != queue_state::RESET);
        let Some(sq) = sq else { return };
        let mut looped_back = Vec::new();
        while let Some(control) = sq.queue.work.peek(cx) {
            let sent = sq.queue.send(cx, number, control);
            let to_group = sent.iter().filter(|(_, frame)| frame[0] & 1 != 0);
            looped_back.extend(to_group.map(|(_, frame)| frame.clone()));
            match sent {
                Some(frame) if self.outbox.len() < OUTBOX_LIMIT => self.outbox.push_back(frame),
                _ => cx.port.counters.transmit_discards += 1,
            }
        }
        // Firmware hands a vport its own broadcasts and multicasts.
        for frame in looped_back {
            self.receive(cx, frame[..].into());
        }
    }

    /// Delivers a frame that the vport admits and a flow entry matches. Others are dropped.
    #[cold]
    pub(super) fn receive(&mut self, cx: &mut Context, frame: Source) -> Option<()> {
        let frame = fits(cx, frame.len() as u64).then(|| frame.to_vec())?;
        let (headers, payload) = Frame::parse(&frame).ok()?;
        let is_admitted = cx.port.admits(headers.ethernet.destination())
            && headers.vlan.is_none_or(|tag| cx.port.admits_vlan(tag.id()));
        if cx.port.state != PortState::Active || !is_admitted {
            return None;
        }
        let target = self.tables.get(self.root?)?.steer(&headers, payload)?;
        let number = self.tirs.get(target.tir)?.rq;
        let rq = self.rqs.get_mut(number).filter(|rq| rq.state == queue_state::READY)?;
        let receive = rq.work.take(cx.iommu)?;
        let keys = &mut cx.shared.keys;
        let scope = Scope { ring: &mut rq.work.ring, keys, iommu: cx.iommu, pd: rq.pd };
        let outcome = receive.list.scatter(scope, 0, frame[..].into());
        // The tag takes the place of the queue's number.
        let mut cqe = rq.cqe(target.flow_tag, receive.counter, 0);
        cqe.len = (frame.len() as u32).into();
        rq.complete(cx, cqe, outcome, [cqe_kind::RECEIVE, cqe_kind::RECEIVE_ERROR]);
        Some(())
    }
}

impl<T> Queue<T> {
    fn cqe(&self, number: u32, counter: u16, code: u8) -> Cqe {
        let mut cqe = Cqe::default();
        cqe.set_queue(Qpn::new(number), code);
        cqe.wqe_counter = counter.into();
        cqe.srq = self.user_index.into();
        cqe
    }

    /// Writes a completion of the first kind, or fails the queue with one of the second.
    fn complete(
        &mut self,
        cx: &mut Context,
        mut cqe: Cqe,
        outcome: Result<(), Failure>,
        [success, failure]: [u8; 2],
    ) {
        if let Err(syndrome) = outcome {
            cqe.as_error_mut().syndrome = syndrome;
        }
        let kind = outcome.map_or(failure, |()| success);
        if cx.complete(self.cq, cqe, kind, false).is_none() || outcome.is_err() {
            self.state = queue_state::ERROR;
        }
    }
}

impl Queue<SendQueue> {
    /// Executes one WQE, and returns its frame if that is to leave the port.
    fn send(
        &mut self,
        cx: &mut Context,
        number: u32,
        control: Control,
    ) -> Option<(Destination, Vec<u8>)> {
        let index = self.work.fetched;
        let sound = self.work.skip(&control) && control.index() == index;
        let outcome = match control.opcode() {
            _ if self.state == queue_state::ERROR => Err(syndrome::FLUSHED),
            opcode::SEND if sound => self.gather(cx, index, control.units() as u32),
            _ => Err(syndrome::LOCAL_OPERATION),
        };
        if outcome.is_err() || control.flags & control::SIGNALLED != 0 {
            let cqe = self.cqe(number, index, control.opcode());
            let status = outcome.as_ref();
            let kinds = [cqe_kind::SEND, cqe_kind::SEND_ERROR];
            self.complete(cx, cqe, status.map(drop).map_err(|failure| *failure), kinds);
        }
        let mut frame = outcome.ok().flatten().filter(|_| cx.port.state == PortState::Active)?;
        frame.resize(frame.len().max(MIN_FRAME), 0);
        Some((Destination::Mac(*frame.first_chunk()?), frame))
    }

    /// The inline headers and the data after them; nothing, if the port drops such a frame.
    fn gather(
        &mut self,
        cx: &mut Context,
        index: u16,
        octwords: u32,
    ) -> Result<Option<Vec<u8>>, Failure> {
        let ring = &mut self.work.ring;
        let start = u32::from(index) * WQEBB as u32;
        let at = start + OCTWORD as u32 + INLINE_LEN_AT;
        let inline = u16::from_be_bytes(ring.read(cx.iommu, at).ok_or(syndrome::LOCAL_OPERATION)?);
        let header_octwords = (at + 2 + u32::from(inline) - start).div_ceil(OCTWORD as u32);
        let octwords = octwords.checked_sub(header_octwords).ok_or(syndrome::LOCAL_OPERATION)?;
        let list = SgList { at: start + header_octwords * OCTWORD as u32, octwords };
        let len = u64::from(inline) + list.measure(ring, cx.iommu)?;
        if usize::from(inline) < L2_INLINE_LEN {
            cx.verdicts
                .refused(format!("a frame with {inline} bytes inline is dropped in silence"));
            return Ok(None);
        }
        if !fits(cx, len) {
            return Ok(None);
        }
        let mut frame = vec![0; len as usize];
        let (headers, data) = frame.split_at_mut(inline.into());
        ring.copy(cx.iommu, at + 2, headers.into()).ok_or(syndrome::LOCAL_OPERATION)?;
        let scope = Scope { ring, keys: &mut cx.shared.keys, iommu: cx.iommu, pd: self.pd };
        let gathered = list.gather(scope, 0, data.into());
        cx.shared.keys.outbound.fence();
        gathered?;
        Ok(Some(frame))
    }
}

fn fits(cx: &Context, len: u64) -> bool {
    len + CHECK_SEQUENCE_LEN as u64 <= cx.port.frame_limit as u64
}
