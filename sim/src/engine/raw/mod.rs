//! Raw Ethernet queues, which carry every frame that is not RoCE.

mod offload;
mod rss;
mod steering;

use std::collections::{BTreeSet, VecDeque};

use ferrib_hca::mlx5::layout::segments::{
    Control, Cqe, EthernetSegment, INSERT_VLAN, OCTWORD, WQEBB, control, cqe_kind, frame_check,
    opcode, syndrome,
};
use ferrib_hca::mlx5::layout::{MatchHeaders, Tirc, dispatch_type, queue_state};
use ferrib_wire::Qpn;
use ferrib_wire::packet::Frame;

use self::offload::Packet;
pub(super) use self::steering::{Destination, FlowTable, Target};
use super::Context;
use super::limits;
use super::qp::SendQueue;
use super::receive_queue::ReceiveQueue;
use super::sg_list::{Failure, Scope, SgList};
use super::span::Source;
use super::table::Table;
use crate::fabric::{self, Link};
use crate::port::{PortState, Traffic};

/// The inline headers start in the last two bytes of the Ethernet segment.
const INLINE_AT: u32 = 2 * OCTWORD as u32 - 2;
/// What a WQE must hold itself in inline mode L2: both addresses, a VLAN tag and the type.
const L2_INLINE_LEN: usize = 18;
/// The shortest frame, without its check sequence. The port pads to it.
const MIN_FRAME: usize = 60;
const CHECK_SEQUENCE_LEN: usize = 4;
/// No WQE is executed while this many frames wait for the link.
const OUTBOX_LIMIT: usize = 256;

pub(super) struct Raw {
    pub(super) domains: Table<()>,
    /// The transport domain of each.
    pub(super) tises: Table<u32>,
    pub(super) tirs: Table<Tir>,
    pub(super) rqts: Table<Rqt>,
    pub(super) rqs: Table<Rq>,
    pub(super) sqs: Table<Sq>,
    pub(super) tables: Table<FlowTable>,
    pub(super) root: Option<u32>,
    /// The SQs whose doorbells have yet to be acted on.
    rung: BTreeSet<u32>,
    /// Frames for which the link had no room yet.
    outbox: VecDeque<(fabric::Destination, Vec<u8>)>,
}

pub(super) struct Tir {
    pub(super) context: Tirc,
    pub(super) takes_own_multicast: bool,
}

pub(super) struct Rqt {
    /// Their count is a power of two.
    pub(super) rqs: Vec<u32>,
    pub(super) capacity: u16,
}

/// What both kinds of queue have.
pub(super) struct Queue<T> {
    pub(super) work: T,
    pub(super) state: u8,
    pub(super) cq: u32,
    pub(super) pd: u32,
    pub(super) user_index: u32,
}

pub(super) struct Rq {
    pub(super) queue: Queue<ReceiveQueue>,
    pub(super) strips_tags: bool,
    pub(super) counter_set: u8,
}

pub(super) struct Sq {
    pub(super) queue: Queue<SendQueue>,
    /// A queue with none sends no frames. Linux has it raise interrupts.
    pub(super) tis: Option<u32>,
    pub(super) uar: u32,
}

impl Raw {
    /// Queues are numbered apart from QPs, as doorbells and completions do not tell their kind.
    pub(super) fn new() -> Self {
        Self {
            domains: Table::new("transport domain", 0x2),
            tises: Table::new("TIS", 0x7),
            tirs: Table::new("TIR", 0xb),
            rqts: Table::new("RQT", 0x13),
            rqs: Table::new("RQ", 0xc0_0040),
            sqs: Table::new("SQ", 0x90_0040),
            tables: Table::new("flow table", 0x4),
            root: None,
            rung: BTreeSet::new(),
            outbox: VecDeque::new(),
        }
    }

    pub(super) fn describe_count(&self) -> impl Iterator<Item = String> {
        let Self { domains, tises, tirs, rqts, rqs, sqs, tables, .. } = self;
        let queues = [sqs.describe_count(), rqs.describe_count(), tables.describe_count()];
        queues
            .into_iter()
            .chain([
                rqts.describe_count(),
                tirs.describe_count(),
                tises.describe_count(),
                domains.describe_count(),
            ])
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
        loop {
            while self.outbox.pop_front_if(|(to, frame)| link.send(*to, frame)).is_some() {}
            let Some(&number) = self.rung.first().filter(|_| self.outbox.len() < OUTBOX_LIMIT)
            else {
                return link.flush();
            };
            if self.execute(cx, number).is_none() {
                self.rung.remove(&number);
            }
        }
    }

    /// Executes the next WQE of an SQ, if it has one.
    #[cold]
    fn execute(&mut self, cx: &mut Context, number: u32) -> Option<()> {
        let sq = self.sqs.get_mut(number).filter(|sq| sq.queue.state != queue_state::RESET)?;
        let control = sq.queue.work.peek(cx)?;
        for mut frame in sq.queue.send(cx, number, control, sq.tis.is_some()) {
            if cx.port.state != PortState::Active || !fits(cx, frame.len()) {
                cx.port.counters.transmit_discards += 1;
                continue;
            }
            frame.resize(frame.len().max(MIN_FRAME), 0);
            Traffic::count(&mut cx.port.counters.frames_sent, &frame);
            // Firmware hands a vport its own broadcasts and multicasts.
            if frame[0] & 1 != 0 {
                self.deliver(cx, frame.clone(), true);
            }
            self.outbox.push_back((fabric::Destination::Mac(*frame.first_chunk()?), frame));
        }
        Some(())
    }

    #[cold]
    pub(super) fn receive(&mut self, cx: &mut Context, frame: Source) {
        if fits(cx, frame.len()) {
            let frame = frame.to_vec();
            Traffic::count(&mut cx.port.counters.frames_received, &frame);
            self.deliver(cx, frame, false);
        }
    }

    /// Delivers a frame that the vport admits and steering takes to a TIR. Others are dropped.
    fn deliver(&mut self, cx: &mut Context, mut frame: Vec<u8>, is_own: bool) -> Option<()> {
        let (headers, _) = Frame::parse(&frame).ok()?;
        let is_admitted = cx.port.admits(headers.ethernet.destination())
            && headers.vlan.is_none_or(|tag| cx.port.admits_vlan(tag.id()));
        if cx.port.state != PortState::Active || !is_admitted {
            return None;
        }
        let packet = Packet::of(&frame);
        let (tir, flow_tag) =
            self.steer(&steering::headers_of(&headers, packet.as_ref(), &frame))?;
        let context = &Some(tir).filter(|tir| !is_own || tir.takes_own_multicast)?.context;
        let mut cqe = Cqe::default();
        cqe.checks = frame_check::L2;
        packet.inspect(|packet| packet.report(&frame, &mut cqe));
        let number = if context.disp_type() == dispatch_type::DIRECT {
            context.inline_rqn()
        } else {
            let hash = packet.map_or(0, |packet| rss::hash(context, &packet, &frame, &mut cqe));
            let rqs = &self.rqts.get(context.indirect_table())?.rqs;
            rqs[hash as usize % rqs.len()]
        };

        let rq = self.rqs.get_mut(number).filter(|rq| rq.queue.state == queue_state::READY)?;
        let Some(receive) = rq.queue.work.take(cx.iommu) else {
            cx.count(rq.counter_set, |set| &mut set.no_buffer);
            return None;
        };
        if rq.strips_tags && headers.vlan.is_some() {
            offload::strip_tag(&mut frame, &mut cqe);
        }
        let queue = &mut rq.queue;
        let keys = &mut cx.shared.keys;
        let scope = Scope { ring: &mut queue.work.ring, keys, iommu: cx.iommu, pd: queue.pd };
        let outcome = receive.list.scatter_frame(scope, frame[..].into());
        // The tag takes the place of the queue's number.
        queue.name(&mut cqe, flow_tag, receive.counter, 0);
        cqe.len = (frame.len() as u32).into();
        queue.complete(cx, cqe, outcome, [cqe_kind::RECEIVE, cqe_kind::RECEIVE_ERROR]);
        Some(())
    }

    /// Goes through the tables, whose levels rise, to a TIR. Also gives the frame's flow tag.
    fn steer(&self, headers: &MatchHeaders) -> Option<(&Tir, u32)> {
        let mut table = self.root?;
        loop {
            let Target { to, flow_tag } = self.tables.get(table)?.steer(headers);
            match to {
                Destination::Drop => return None,
                Destination::Tir(number) => return Some((self.tirs.get(number)?, flow_tag)),
                Destination::Table(next) => table = next,
            }
        }
    }
}

impl<T> Queue<T> {
    /// Tells a completion whose it is.
    fn name(&self, cqe: &mut Cqe, number: u32, counter: u16, code: u8) {
        cqe.set_queue(Qpn::new(number), code);
        cqe.wqe_counter = counter.into();
        cqe.srq = self.user_index.into();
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
    /// Executes one WQE, and returns its frames.
    fn send(
        &mut self,
        cx: &mut Context,
        number: u32,
        control: Control,
        has_tis: bool,
    ) -> Vec<Vec<u8>> {
        let index = self.work.fetched;
        let sound = self.work.skip(&control) && control.index() == index;
        let outcome = match control.opcode() {
            _ if self.state == queue_state::ERROR => Err(syndrome::FLUSHED),
            opcode::NOP if sound => Ok(Vec::new()),
            opcode::SEND | opcode::LSO if sound && has_tis => self.frames(cx, control),
            _ => Err(syndrome::LOCAL_OPERATION),
        };
        if outcome.is_err() || control.flags & control::SIGNALLED != 0 {
            let mut cqe = Cqe::default();
            self.name(&mut cqe, number, index, control.opcode());
            let status = outcome.as_ref().map(drop).map_err(|failure| *failure);
            self.complete(cx, cqe, status, [cqe_kind::SEND, cqe_kind::SEND_ERROR]);
        }
        outcome.unwrap_or_default()
    }

    /// What a WQE's inline headers and data become; nothing, if the port drops such a frame.
    fn frames(&mut self, cx: &mut Context, control: Control) -> Result<Vec<Vec<u8>>, Failure> {
        let ring = &mut self.work.ring;
        let start = u32::from(control.index()) * WQEBB as u32;
        let segment: EthernetSegment =
            ring.read(cx.iommu, start + OCTWORD as u32).ok_or(syndrome::LOCAL_OPERATION)?;
        let inserts_tag = segment.headers_len.get() & INSERT_VLAN != 0;
        let inline = if inserts_tag { 0 } else { segment.headers_len.get() };
        let header_octwords = (INLINE_AT + u32::from(inline)).div_ceil(OCTWORD as u32);
        let octwords = (control.units() as u32)
            .checked_sub(header_octwords)
            .ok_or(syndrome::LOCAL_OPERATION)?;
        let list = SgList { at: start + header_octwords * OCTWORD as u32, octwords };
        let len = u64::from(inline) + list.measure(ring, cx.iommu)?;
        if cx.port.needs_inline_headers && usize::from(inline) < L2_INLINE_LEN {
            cx.verdicts
                .refused(format!("a frame with {inline} bytes inline is dropped in silence"));
            cx.port.counters.transmit_discards += 1;
            return Ok(Vec::new());
        }
        if len > 1 << limits::LOG_LSO_LEN {
            return Err(syndrome::LOCAL_LENGTH);
        }
        let mut frame = vec![0; len as usize];
        let (headers, data) = frame.split_at_mut(inline.into());
        ring.copy(cx.iommu, start + INLINE_AT, headers.into()).ok_or(syndrome::LOCAL_OPERATION)?;
        let scope = Scope { ring, keys: &mut cx.shared.keys, iommu: cx.iommu, pd: self.pd };
        let gathered = list.gather(scope, 0, data.into());
        cx.shared.keys.outbound.fence();
        gathered?;

        if inserts_tag {
            offload::insert_tag(&mut frame, segment.headers_start);
        }
        let mut frames = match control.opcode() {
            opcode::LSO => offload::segment(&frame, segment.segment_len.get().into())
                .ok_or(syndrome::LOCAL_OPERATION)?,
            _ => vec![frame],
        };
        frames.iter_mut().for_each(|frame| offload::fill_checksums(frame, segment.checksums));
        Ok(frames)
    }
}

fn fits(cx: &Context, len: usize) -> bool {
    len + CHECK_SEQUENCE_LEN <= cx.port.frame_limit
}
