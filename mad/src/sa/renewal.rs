//! The agent that keeps leases with the SA, and passes its reports on.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use crossbeam_channel::Receiver;
use ferrib_wire::Gid;
use ferrib_wire::mad::sa::{JoinState, McMemberRecord};
use ferrib_wire::mad::{Attribute, Mad, Notice, Status, Trap};

use crate::engine::Destination;
use crate::inbox::InboxSender;
use crate::internal::{Agent, Context};
use crate::pending::Promise;
use crate::{Received, Result, Retry};

/// After a failed renewal.
const PAUSE: Duration = Duration::from_secs(2);

const LEAVING_ORDER: [JoinState; 4] =
    [JoinState::SEND_ONLY, JoinState::NON_MEMBER, JoinState::SEND_ONLY_FULL, JoinState::FULL];

/// The requests that begin and end a lease.
pub(crate) struct LeaseRequests {
    pub store: Mad,
    pub withdraw: Mad,
    /// Takes each answer to `store`.
    pub confirmed: Box<dyn Fn(Mad) + Send>,
}

pub(crate) enum LeaseCommand {
    Hold { id: u64, requests: Box<LeaseRequests>, done: Promise<()> },
    Release { id: u64, done: Option<Promise<()>> },
    Listen(Trap, InboxSender<Notice>),
}

struct HeldLease {
    requests: Box<LeaseRequests>,
    /// When to store it again after a failure.
    again: Option<Instant>,
}

enum Job {
    Store { id: u64, done: Option<Promise<()>> },
    Withdraw { done: Option<Promise<()>> },
}

/// A job with its request, and the [`identity`] of the record it is about.
struct Queued {
    job: Job,
    request: Mad,
    record: Mad,
}

pub(crate) struct LeaseRenewal {
    commands: Receiver<LeaseCommand>,
    leases: BTreeMap<u64, HeldLease>,
    /// Jobs about one record run one after another, so a repeat never undoes a later job.
    queue: VecDeque<Queued>,
    running: BTreeMap<u64, Queued>,
    listeners: Listeners,
}

/// Who hears of which of the SA's reports.
#[derive(Default)]
pub(crate) struct Listeners(Vec<(Trap, InboxSender<Notice>)>);

impl Listeners {
    pub fn add(&mut self, trap: Trap, inbox_sender: InboxSender<Notice>) {
        self.0.push((trap, inbox_sender));
    }

    /// Forgets the inboxes that have been dropped.
    pub fn prune(&mut self) {
        self.0.retain(|(_, inbox_sender)| inbox_sender.is_open());
    }

    pub fn report(&self, notice: Notice) {
        let wanted = |trap| notice.generic() && [Trap::ANY, notice.trap()].contains(&trap);
        let listeners = self.0.iter().filter(|(trap, _)| wanted(*trap));
        listeners.for_each(|(_, inbox_sender)| _ = inbox_sender.push(notice, size_of::<Notice>()));
    }
}

impl LeaseRenewal {
    pub fn new(commands: Receiver<LeaseCommand>) -> Self {
        Self {
            commands,
            leases: BTreeMap::new(),
            queue: VecDeque::new(),
            running: BTreeMap::new(),
            listeners: Listeners::default(),
        }
    }

    fn store(&mut self, id: u64, done: Option<Promise<()>>) {
        let Some(lease) = self.leases.get_mut(&id) else { return };
        lease.again = None;
        let request = lease.requests.store;
        let record = identity(&lease.requests.withdraw);
        self.queue.push_back(Queued { job: Job::Store { id, done }, request, record });
    }

    fn release(&mut self, id: u64, mut done: Option<Promise<()>>) {
        let lease = self.leases.remove(&id);
        let requests =
            lease.map(|lease| self.withdrawals(&lease.requests.withdraw)).unwrap_or_default();
        for (index, &request) in requests.iter().enumerate() {
            let job = Job::Withdraw { done: done.take_if(|_| index + 1 == requests.len()) };
            self.queue.push_back(Queued { job, request, record: identity(&request) });
        }
        if let Some(done) = done {
            done.fulfil(Ok(()));
        }
    }

    /// The requests that withdraw as much of a lease as no other needs. The SA counts no references.
    fn withdrawals(&mut self, withdraw: &Mad) -> Vec<Mad> {
        let record = identity(withdraw);
        let all = self.leases.values_mut().map(|lease| &mut *lease.requests);
        let others: Vec<_> =
            all.filter(|requests| identity(&requests.withdraw) == record).collect();
        let Some(mut unneeded) = join_state(withdraw) else {
            return if others.is_empty() { vec![*withdraw] } else { Vec::new() };
        };
        for other in others {
            let needed = join_state(&other.store).unwrap_or_default();
            // When a group's last full member gives up FULL and keeps SEND_ONLY_FULL, OpenSM drops
            // the member and keeps the group for ever. So FULL goes when the other lease does.
            if needed.contains(JoinState::SEND_ONLY_FULL) && unneeded.contains(JoinState::FULL) {
                let held = join_state(&other.withdraw).unwrap_or_default();
                other.withdraw = with_join_state(&other.withdraw, held | JoinState::FULL);
                unneeded -= JoinState::FULL;
            }
            unneeded -= needed;
        }
        // The SA refuses a whole leave for one state that it lacks, so each has a request of its own.
        let states = LEAVING_ORDER.into_iter().filter(|&state| unneeded.contains(state));
        states.map(|state| with_join_state(withdraw, state)).collect()
    }

    fn stored(&mut self, now: Instant, id: u64, outcome: &Result<Received>) {
        let Some(lease) = self.leases.get_mut(&id) else { return };
        let Ok(answer) = outcome else { return lease.again = Some(now + PAUSE) };
        (lease.requests.confirmed)(*answer.mad());
        // A group whose GID the SA chose is known by that GID from now on.
        for request in [&mut lease.requests.store, &mut lease.requests.withdraw] {
            let asked: McMemberRecord = request.attribute();
            if request.attribute_id() == McMemberRecord::ID && asked.mgid() == Gid::default() {
                let mgid = answer.mad().attribute::<McMemberRecord>().mgid();
                *request = request.with_attribute(&asked.with_mgid(mgid));
            }
        }
    }
}

/// That of a join or a leave.
fn join_state(request: &Mad) -> Option<JoinState> {
    let is_membership = request.attribute_id() == McMemberRecord::ID;
    is_membership.then(|| request.attribute::<McMemberRecord>().join_state())
}

fn with_join_state(request: &Mad, state: JoinState) -> Mad {
    request.with_attribute(&request.attribute::<McMemberRecord>().with_join_state(state))
}

/// What the withdrawals of all leases on one record have in common.
fn identity(withdraw: &Mad) -> Mad {
    join_state(withdraw).map_or(*withdraw, |_| with_join_state(withdraw, JoinState::empty()))
}

impl Agent for LeaseRenewal {
    fn receive(&mut self, cx: &mut Context<'_>, report: Received) {
        cx.respond(&report, report.mad().response(Status::OK));
        if report.source().lid() == cx.port().sm_lid {
            self.listeners.report(report.mad().attribute());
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
            (Some(done), result) => done.fulfil(result),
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
        self.listeners.prune();
        while let Ok(command) = self.commands.try_recv() {
            match command {
                LeaseCommand::Hold { id, requests, done } => {
                    self.leases.insert(id, HeldLease { requests, again: None });
                    self.store(id, Some(done));
                }
                LeaseCommand::Release { id, done } => self.release(id, done),
                LeaseCommand::Listen(trap, inbox_sender) => self.listeners.add(trap, inbox_sender),
            }
        }
        let due = |(&id, lease): (&u64, &HeldLease)| (lease.again? <= cx.now()).then_some(id);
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
        self.leases.values().filter_map(|lease| lease.again).min()
    }
}
