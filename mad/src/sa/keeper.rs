//! The agent that keeps leases with the SA, and passes its reports on.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use crossbeam_channel::Receiver;
use ferrib_verbs::lock;
use ferrib_wire::Gid;
use ferrib_wire::mad::sa::McMemberRecord;
use ferrib_wire::mad::{Attribute, Mad, Notice, Status, Trap};

use super::lease::Terms;
use crate::engine::Destination;
use crate::inbox::Feed;
use crate::pending::Promise;
use crate::{Agent, Context, Received, Result, Retry};

/// After a failed renewal.
const PAUSE: Duration = Duration::from_secs(2);

pub(crate) enum Order {
    Keep { id: u64, terms: Box<Terms>, done: Promise<()> },
    Release { id: u64, done: Option<Promise<()>> },
    Listen(Trap, Feed<Notice>),
}

struct Kept {
    terms: Box<Terms>,
    /// When to store it again after a failure.
    again: Option<Instant>,
}

enum Job {
    Store { id: u64, done: Option<Promise<()>> },
    Withdraw { done: Option<Promise<()>> },
}

/// A job with its request, and the request that names the record it is about.
struct Queued {
    job: Job,
    request: Mad,
    record: Mad,
}

pub(crate) struct Keeper {
    orders: Receiver<Order>,
    leases: BTreeMap<u64, Kept>,
    /// Jobs about one record run one after another, so a repeat never undoes a later job.
    queue: VecDeque<Queued>,
    running: BTreeMap<u64, Queued>,
    listeners: Vec<(Trap, Feed<Notice>)>,
}

impl Keeper {
    pub fn new(orders: Receiver<Order>) -> Self {
        let (leases, running) = (BTreeMap::new(), BTreeMap::new());
        Self { orders, leases, queue: VecDeque::new(), running, listeners: Vec::new() }
    }

    fn store(&mut self, id: u64, done: Option<Promise<()>>) {
        let Some(kept) = self.leases.get_mut(&id) else { return };
        kept.again = None;
        let (request, record) = (kept.terms.store, kept.terms.withdraw);
        self.queue.push_back(Queued { job: Job::Store { id, done }, request, record });
    }

    fn release(&mut self, id: u64, done: Option<Promise<()>>) {
        let record = self.leases.remove(&id).map(|kept| kept.terms.withdraw);
        // The SA counts no references, so only the last of equal leases withdraws the record.
        let shared = |record: &Mad| self.leases.values().any(|kept| kept.terms.withdraw == *record);
        match (record.filter(|record| !shared(record)), done) {
            (Some(record), done) => {
                self.queue.push_back(Queued {
                    job: Job::Withdraw { done },
                    request: record,
                    record,
                });
            }
            (None, Some(done)) => done.keep(Ok(())),
            (None, None) => {}
        }
    }

    fn stored(&mut self, now: Instant, id: u64, outcome: &Result<Received>) {
        let Some(kept) = self.leases.get_mut(&id) else { return };
        let Ok(answer) = outcome else { return kept.again = Some(now + PAUSE) };
        *lock(&kept.terms.answer) = *answer.mad();
        // A group whose GID the SA chose is known by that GID from now on.
        for request in [&mut kept.terms.store, &mut kept.terms.withdraw] {
            let asked: McMemberRecord = request.attribute();
            if request.attribute_id() == McMemberRecord::ID && asked.mgid() == Gid::default() {
                let mgid = answer.mad().attribute::<McMemberRecord>().mgid();
                *request = request.with_attribute(&asked.with_mgid(mgid));
            }
        }
    }
}

impl Agent for Keeper {
    fn receive(&mut self, cx: &mut Context<'_>, report: Received) {
        cx.respond(&report, report.mad().response(Status::OK));
        let notice: Notice = report.mad().attribute();
        let wanted = |trap| notice.generic() && [Trap::ANY, notice.trap()].contains(&trap);
        if report.source().lid() == cx.port().sm_lid {
            let listeners = self.listeners.iter().filter(|(trap, _)| wanted(*trap));
            listeners.for_each(|(_, feed)| _ = feed.push(notice, size_of::<Notice>()));
        }
    }

    fn outcome(&mut self, cx: &mut Context<'_>, id: u64, outcome: Result<Received>) {
        let Some(Queued { job, request, .. }) = self.running.remove(&id) else { return };
        let outcome = outcome.and_then(|response| response.accepted((&request).into()));
        let (done, result) = match job {
            Job::Store { id, done } => {
                self.stored(cx.now(), id, &outcome);
                (done, outcome.map(drop))
            }
            // A refusal means that it has gone already, perhaps by our own first attempt.
            Job::Withdraw { done } => match outcome {
                Err(error) if error.status().is_none() => (done, Err(error)),
                _ => (done, Ok(())),
            },
        };
        match (done, result) {
            (Some(done), result) => done.keep(result),
            (None, Err(error)) => tracing::debug!("keeping a record with the SA: {error}"),
            (None, Ok(())) => {}
        }
    }

    fn port_changed(&mut self, _cx: &mut Context<'_>, reregister: bool) {
        if reregister {
            self.queue.retain(|queued| !matches!(queued.job, Job::Store { done: None, .. }));
            let ids: Vec<u64> = self.leases.keys().copied().collect();
            ids.into_iter().for_each(|id| self.store(id, None));
        }
    }

    fn step(&mut self, cx: &mut Context<'_>) -> Option<Instant> {
        self.listeners.retain(|(_, feed)| feed.is_open());
        while let Ok(order) = self.orders.try_recv() {
            match order {
                Order::Keep { id, terms, done } => {
                    self.leases.insert(id, Kept { terms, again: None });
                    self.store(id, Some(done));
                }
                Order::Release { id, done } => self.release(id, done),
                Order::Listen(trap, feed) => self.listeners.push((trap, feed)),
            }
        }
        let due = |(&id, kept): (&u64, &Kept)| (kept.again? <= cx.now()).then_some(id);
        let due: Vec<u64> = self.leases.iter().filter_map(due).collect();
        due.into_iter().for_each(|id| self.store(id, None));
        for queued in std::mem::take(&mut self.queue) {
            if self.running.values().any(|running| running.record == queued.record) {
                self.queue.push_back(queued);
            } else {
                self.running
                    .insert(cx.request(Destination::Sa, queued.request, Retry::default()), queued);
            }
        }
        self.leases.values().filter_map(|kept| kept.again).min()
    }
}
