//! The adapter's datapath, and the objects that it works on.
//!
//! | Module | Job |
//! |---|---|
//! | `command` | creates, changes and destroys the objects |
//! | `doorbell` | writes to a UAR page |
//! | `scheduler` | which QPs have something to do |
//! | `ingress`, `path` | packets in and packets out, on either link layer |
//! | `qp` | the transports |
//! | `raw` | Ethernet frames that are not RoCE |
//! | `event`, `cq`, `receive_queue`, `key` | the other objects |
//! | `ring`, `sg_list`, `span`, `copy` | host memory: queues, data segments and plain bytes |
//! | `staging` | the memory of another process |
//!
//! A payload is copied once into the link and once out of it. Between the two, nothing allocates,
//! hashes or reads a clock.

mod command;
mod copy;
mod cq;
mod doorbell;
mod event;
mod ingress;
mod key;
pub(crate) mod limits;
mod path;
mod qp;
mod raw;
mod receive_queue;
mod ring;
mod scheduler;
mod sg_list;
mod span;
mod staging;
mod table;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::num::Wrapping;
use std::time::{Duration, Instant};

use ferrib_wire::Gid;

use self::cq::Cq;
use self::event::{Events, Notifier};
use self::key::Keys;
use self::qp::Qp;
use self::raw::Raw;
use self::receive_queue::Srq;
use self::ring::Buffer;
use self::scheduler::{Pending, Scheduler};
use self::table::Table;
use crate::Profile;
use crate::board::Board;
use crate::clock::Clock;
use crate::fabric::Link;
use crate::iommu::Iommu;
use crate::pci::Interrupts;
use crate::port::Port;
use crate::verdict_log::Verdicts;

/// Receives posted to a QP in error are looked for at intervals that double between these.
const FIRST_FLUSH_INTERVAL: Duration = Duration::from_micros(250);
const LAST_FLUSH_INTERVAL: Duration = Duration::from_millis(100);

pub(crate) struct Engine {
    queues: Queues,
    shared: Shared,
    /// The size of a UAR page, as a logarithm.
    log_uar_len: u8,
    early_fetch: bool,
    /// Whether packets have lately come back to back.
    streaming: bool,
}

/// The objects that packets are addressed to.
struct Queues {
    qps: Table<Qp>,
    /// Those that packets address as QP0 and QP1.
    special: Vec<u32>,
    raw: Raw,
}

/// All that a QP at work can use besides itself.
struct Shared {
    scheduler: Scheduler,
    keys: Keys,
    cqs: Table<Cq>,
    /// Those that may be holding an event back.
    moderated: BTreeSet<u32>,
    srqs: Table<Srq>,
    events: Events,
    pds: Table<()>,
    uars: Table<()>,
    xrc_domains: Table<()>,
    umems: Table<Buffer>,
    counters: Table<CounterSet>,
    /// What completions are stamped by, once the driver has read it.
    clock: Option<Clock>,
    /// The QPs that are attached to each multicast group.
    groups: BTreeMap<Gid, Vec<u32>>,
    /// When QPs in error are next flushed, and the interval that led there.
    flush_timer: Option<(Instant, Duration)>,
    /// Scratch space for a UMR's page list.
    translation: Vec<u64>,
    /// The bits of a UMR's mask that the capabilities forbid.
    frozen_key_fields: u64,
    needs_umr_fence: bool,
    needs_grh: bool,
    /// Linux sends nothing on QP1 where UD QPs can send in its name.
    qp1_only_receives: bool,
    errors_skip_signalled: bool,
    host_order_atomics: bool,
    garble_completion: bool,
    logs_wqes: bool,
    /// A pending ACK should not wait for the application's reply.
    acknowledge_now: bool,
}

/// What befell the queues that name one set.
#[derive(Clone, Copy, Default)]
struct CounterSet {
    writes: Wrapping<u32>,
    reads: Wrapping<u32>,
    atomics: Wrapping<u32>,
    no_buffer: Wrapping<u32>,
}

/// The adapter without its QPs and its link, each of which is borrowed apart from it.
struct Context<'a> {
    shared: &'a mut Shared,
    iommu: &'a Iommu,
    port: &'a mut Port,
    interrupts: &'a Interrupts,
    verdicts: &'a Verdicts,
}

impl<'a> Context<'a> {
    #[inline(always)]
    fn split(shared: &'a mut Shared, board: &'a mut Board) -> (Self, &'a mut Link) {
        let Board { iommu, port, interrupts, verdicts, link, .. } = board;
        (Self { shared, iommu, port, interrupts, verdicts }, link)
    }

    #[inline(always)]
    fn notifier(&self) -> Notifier<'a> {
        Notifier { iommu: self.iommu, interrupts: self.interrupts }
    }

    /// A virtual function shares its LID, so only a GID tells its packets from the others'.
    fn check_grh(&self, is_unambiguous: bool, record: u64) {
        if self.shared.needs_grh && !is_unambiguous {
            self.verdicts
                .of_queue(self.iommu, record)
                .unproven("a path has no GRH, which this port requires");
        }
    }

    /// Adds one to a counter of a queue's set. Zero is no set.
    #[inline(always)]
    fn count(&mut self, set: u8, counter: fn(&mut CounterSet) -> &mut Wrapping<u32>) {
        if set != 0
            && let Some(set) = self.shared.counters.get_mut(set.into())
        {
            *counter(set) += 1;
        }
    }

    /// Raises an event about a QP or a shared receive queue.
    fn report(&mut self, event: u8, number: u32) {
        let host = self.notifier();
        self.shared.events.of_queue(host, event, number);
    }
}

impl Engine {
    /// Each kind of object starts at a number of its own, so that mixing them up shows.
    pub(crate) fn new(profile: &Profile) -> Self {
        let shared = Shared {
            scheduler: Scheduler::default(),
            keys: Keys {
                table: Table::new("key", 0x10),
                outbound: copy::Copier::new(true),
                inbound: copy::Copier::new(false),
                staging: Default::default(),
                orphaned_pd: None,
                log_pages: 12..=profile.card.traits().max_log_page,
            },
            cqs: Table::new("CQ", 0x404),
            moderated: BTreeSet::new(),
            srqs: Table::new("SRQ", 0x31),
            events: Events { queues: Table::new("EQ", command::FIRST_EQ), failure: None },
            pds: Table::new("PD", 0x17),
            uars: Table::new("UAR", command::FIRST_UAR),
            xrc_domains: Table::new("XRC domain", 0x21),
            umems: Table::new("user memory object", 0x51),
            counters: Table::new("counter set", 1),
            clock: None,
            groups: BTreeMap::new(),
            flush_timer: None,
            translation: Vec::new(),
            frozen_key_fields: 0,
            needs_umr_fence: true,
            needs_grh: profile.virtual_function && !profile.ethernet,
            qp1_only_receives: false,
            errors_skip_signalled: profile.errors_skip_signalled,
            host_order_atomics: false,
            garble_completion: false,
            logs_wqes: profile.monitor.logs_wqes(),
            acknowledge_now: false,
        };
        let queues = Queues { qps: Table::new("QP", 0x86), special: Vec::new(), raw: Raw::new() };
        Self { queues, shared, log_uar_len: 12, early_fetch: profile.early_fetch, streaming: false }
    }

    /// Gives each QP that has packets to send one turn.
    #[inline(never)]
    fn transmit(&mut self, board: &mut Board) {
        self.for_each_pending(board, Pending::Send, Qp::transmit);
        self.end_batch(board);
    }

    /// The same, where there usually is none.
    #[inline(always)]
    pub(crate) fn transmit_if_pending(&mut self, board: &mut Board) {
        if self.shared.scheduler.len(Pending::Send) > 0 {
            self.transmit(board);
        } else {
            self.end_batch(board);
        }
    }

    /// Sends and receives what it can, and returns whether there was anything. Reads no clock.
    #[inline]
    pub(crate) fn poll(&mut self, board: &mut Board) -> bool {
        if self.early_fetch {
            self.fetch_early(board);
        }
        let scheduler = &self.shared.scheduler;
        let has_pending = scheduler.len(Pending::Send) + scheduler.len(Pending::Acknowledge) > 0;
        let sent = has_pending && self.send_acks(board);
        let received = self.receive(board);
        if received {
            self.shared.keys.staging.write_behind();
        }
        if received && self.shared.acknowledge_now {
            self.shared.acknowledge_now = false;
            self.send_acks(board);
        } else if received {
            self.transmit_if_pending(board);
        }
        sent || received
    }

    /// Whether a step must follow soon, even if no packet arrives.
    #[inline]
    pub(crate) fn is_busy(&self) -> bool {
        let scheduler = &self.shared.scheduler;
        scheduler.needs_step
            || scheduler.len(Pending::Send) + scheduler.len(Pending::Acknowledge) > 0
    }

    pub(crate) fn next_sender(&self) -> Option<u32> {
        self.shared.scheduler.peek(Pending::Send)
    }

    /// Polls and runs the timers. Returns when the next step is due, if the link stays silent.
    pub(crate) fn step(&mut self, board: &mut Board, now: Instant) -> Option<Instant> {
        self.follow_firmware(board);
        let (mut cx, link) = Context::split(&mut self.shared, board);
        self.queues.raw.transmit(&mut cx, link);
        let worked = self.poll(board);
        let mut next = None;
        self.for_each_pending(board, Pending::Timer, |qp, cx, _| {
            next = next.into_iter().chain(qp.run_timer(cx, now)).min();
        });
        let flush = self.flush_failed(board, now);
        let events = Context::split(&mut self.shared, board).0.release_events(now);
        self.shared.scheduler.needs_step = false;
        // Work that a full link holds back waits for the link's own wake-up.
        let sent = self.send_delayed_acks(board);
        let again = (worked || sent).then_some(now);
        [next, flush, events, again].into_iter().flatten().min()
    }

    /// Writes an asynchronous event. Returns false if no EQ has asked for its type.
    pub(crate) fn post_event(
        &mut self,
        board: &mut Board,
        kind: u8,
        subtype: u8,
        data: &[u8],
    ) -> bool {
        let host = Notifier { iommu: &board.iommu, interrupts: &board.interrupts };
        self.shared.events.broadcast(host, kind, subtype, data);
        self.end_batch(board);
        self.subscribed(kind)
    }

    /// Gives every later completion its time. Reading a clock costs more than the rest of a
    /// completion, so it waits until the driver has read that clock, without which a time means nothing.
    pub(crate) fn stamp_completions(&mut self, clock: &Clock) {
        if self.shared.clock.replace(clock.clone()).is_none() {
            self.shared.cqs.iter_mut().for_each(Cq::force_slow_path);
        }
    }

    /// Whether an EQ has asked for events of this type.
    pub(crate) fn subscribed(&self, kind: u8) -> bool {
        self.shared.events.subscribed(kind)
    }

    /// The objects that exist, such as "2 CQs".
    pub(crate) fn leaked(&self) -> Vec<String> {
        let Shared { keys, cqs, srqs, events, pds, uars, xrc_domains, umems, counters, .. } =
            &self.shared;
        let queues =
            [self.queues.qps.describe_count(), srqs.describe_count(), cqs.describe_count()];
        let rest = [
            keys.table.describe_count(),
            pds.describe_count(),
            xrc_domains.describe_count(),
            umems.describe_count(),
            counters.describe_count(),
            events.queues.describe_count(),
        ];
        let all = queues.into_iter().chain(rest).chain([uars.describe_count()]).flatten();
        self.queues.raw.describe_count().chain(all).collect()
    }

    /// Calls `work` once for each QP that is on the `pending` list now.
    #[inline(always)]
    fn for_each_pending(
        &mut self,
        board: &mut Board,
        pending: Pending,
        mut work: impl FnMut(&mut Qp, &mut Context, &mut Link),
    ) {
        for _ in 0..self.shared.scheduler.len(pending) {
            let next = self.shared.scheduler.next(pending);
            let Some(qp) = next.and_then(|qp| self.queues.qps.get_mut(qp)) else { continue };
            qp.scheduled.clear(pending);
            let is_elsewhere = qp.port != board.port.number;
            if is_elsewhere {
                board.swap_ports();
            }
            let (mut cx, link) = Context::split(&mut self.shared, board);
            work(qp, &mut cx, link);
            cx.shared.keys.staging.forget_ahead();
            if is_elsewhere {
                board.swap_ports();
            }
        }
    }

    /// Like [`send_acks`](Self::send_acks), with the ACKs that the peer has not asked for.
    fn send_delayed_acks(&mut self, board: &mut Board) -> bool {
        self.for_each_pending(board, Pending::DelayedAck, |qp, cx, _| {
            qp.schedule(cx, Pending::Acknowledge)
        });
        self.send_acks(board)
    }

    /// Sends what is waiting, and then the ACKs that were put off. Returns whether that was progress:
    /// a packet left or was discarded, or a QP had its turn and did not find the link full.
    #[inline(never)]
    fn send_acks(&mut self, board: &mut Board) -> bool {
        let before = board.link.counters();
        let had_work = self.shared.scheduler.len(Pending::Send) > 0;
        if had_work {
            self.transmit(board);
        }
        self.for_each_pending(board, Pending::Acknowledge, Qp::acknowledge_peer);
        self.end_batch(board);
        let after = board.link.counters();
        after.xmit_packets + after.xmit_discards != before.xmit_packets + before.xmit_discards
            || (had_work && after.xmit_waits == before.xmit_waits)
    }

    /// Wakes the receivers of what was sent, and stops the adapter if an event queue has failed.
    #[inline(always)]
    fn end_batch(&mut self, board: &mut Board) {
        board.link.flush();
        if let Some(syndrome) = self.shared.events.failure {
            board.fatal(syndrome);
        }
    }

    #[cold]
    fn fetch_early(&mut self, board: &mut Board) {
        let (mut cx, _) = Context::split(&mut self.shared, board);
        let live = self.queues.qps.iter_mut().filter(|qp| qp.state == qp::State::ReadyToSend);
        for qp in live {
            if qp.read_send_record(&mut cx) {
                qp.schedule(&mut cx, Pending::Send);
            }
        }
    }

    /// Flushes the receives that were posted to QPs in error. Returns when to look again.
    fn flush_failed(&mut self, board: &mut Board, now: Instant) -> Option<Instant> {
        let interval = match self.shared.flush_timer {
            Some((due, _)) if now < due => return Some(due),
            Some((_, interval)) => (2 * interval).min(LAST_FLUSH_INTERVAL),
            None => FIRST_FLUSH_INTERVAL,
        };
        self.for_each_pending(board, Pending::Flush, |qp, cx, _| qp.flush_receives(cx));
        let watching = self.shared.scheduler.len(Pending::Flush) > 0;
        self.shared.flush_timer = watching.then(|| (now + interval, interval));
        self.shared.flush_timer.map(|(due, _)| due)
    }

    /// Takes over what firmware has decided, so that the datapath need not ask.
    fn follow_firmware(&mut self, board: &mut Board) {
        self.shared.host_order_atomics = board.host_endian_atomics;
        if board.garble_completion {
            board.garble_completion = false;
            self.shared.garble_completion = true;
            self.shared.cqs.iter_mut().for_each(Cq::force_slow_path);
        }
    }
}
