//! The one CM of a port: the state machine, tied to QP1, to QPs and to the control task.
//!
//! Callers act on the [`Core`] directly, under its lock. MADs and finished look-ups come through
//! the [`Inbox`] instead, because they arrive from code that holds locks of its own.

mod core;
mod ethernet;
mod events;
mod qp;
mod redirect;
mod routing;
mod search;
mod slot;

use std::sync::{Arc, Mutex};
use std::time::Instant;

use crossbeam_channel::{Receiver, Sender};
use ferrib_mad::{Claim, Context, MadPort, Received, Registration};
use ferrib_verbs::internal::services::{self, Service, ServiceHandle, Waker};
use ferrib_verbs::runtime::Runtime;
use ferrib_verbs::{Event, Port, QpEvent, lock};
use ferrib_wire::internal::cm::CommId;
use ferrib_wire::mad::Class;

pub(crate) use self::core::{Core, Incoming};
pub(crate) use self::qp::offer;
pub(crate) use self::search::Plan;
use crate::error::Cause;
use crate::progress::Progress;
use crate::{Error, Result};

/// The most MADs that wait for the control task. Their senders repeat any that are dropped.
const MAX_WAITING_MADS: usize = 8192;

type Job = Box<dyn FnOnce(&mut Core, Instant) + Send>;

/// The way into the control task from anywhere. Each connection has at most one job in it.
#[derive(Clone)]
struct Inbox {
    jobs: Sender<Job>,
    waker: Waker,
}

impl Inbox {
    fn push(&self, job: impl FnOnce(&mut Core, Instant) + Send + 'static) {
        if self.jobs.send(Box::new(job)).is_ok() {
            self.waker.wake();
        }
    }
}

pub(crate) struct Agent {
    _worker: ServiceHandle,
    _claim: Registration,
    core: Arc<Mutex<Core>>,
    runtime: Runtime,
    waker: Waker,
}

impl Agent {
    /// The port's CM. It runs for as long as the program holds the port or anything of this crate.
    pub fn open(port: &Port) -> Result<Arc<Self>> {
        let agent = services::shared(port.device(), port.number(), || Self::start(port)).map_err(
            |cause| Error::new(format!("cannot start the connection manager of {port}"), cause),
        )?;
        services::keep(port, agent.clone());
        Ok(agent)
    }

    fn start(port: &Port) -> Result<Self, Cause> {
        let (device, mad) = (port.device(), MadPort::open(port)?);
        let (sender, jobs) = crossbeam_channel::unbounded();
        let inbox = Inbox { jobs: sender, waker: services::waker(device) };
        let core =
            Arc::new(Mutex::new(Core::new(services::detached(port), mad.clone(), inbox.clone())));
        let receive = move |_: &mut Context<'_>, received: Received| {
            if inbox.jobs.len() < MAX_WAITING_MADS {
                inbox.push(move |core, now| core.receive(now, *received.source(), received.mad()));
            }
        };
        Ok(Self {
            _claim: mad.serve(Claim::class(Class::CM), receive)?,
            _worker: services::start(device, Worker { core: core.clone(), jobs }),
            core,
            runtime: device.runtime().clone(),
            waker: services::waker(device),
        })
    }

    pub fn runtime(&self) -> &Runtime {
        &self.runtime
    }

    /// Acts on the connections, and carries out what follows.
    pub fn with<T>(&self, act: impl FnOnce(&mut Core, Instant) -> T) -> T {
        let mut core = lock(&self.core);
        let (now, deadline) = (self.runtime.now(), core.deadline());
        let result = act(&mut core, now);
        core.flush(now);
        if core.deadline().is_some_and(|new| deadline.is_none_or(|old| new < old)) {
            self.waker.wake();
        }
        result
    }
}

struct Worker {
    core: Arc<Mutex<Core>>,
    jobs: Receiver<Job>,
}

impl Worker {
    fn run(&self, now: Instant, job: impl FnOnce(&mut Core, Instant)) {
        let mut core = lock(&self.core);
        job(&mut core, now);
        core.flush(now);
    }
}

impl Service for Worker {
    fn step(&mut self, now: Instant) -> Option<Instant> {
        // A few at a time, so that QP1's receives are replaced during a burst of connections.
        const JOBS_A_STEP: usize = 64;
        self.jobs.try_iter().take(JOBS_A_STEP).for_each(|job| self.run(now, job));
        lock(&self.core).poll_neighbours();
        self.run(now, Core::expire);
        if self.jobs.is_empty() { lock(&self.core).deadline() } else { Some(now) }
    }

    fn on_event(&mut self, event: &Event, now: Instant) {
        match event {
            Event::QueuePair { qpn, event: QpEvent::Established, .. } => {
                self.run(now, |core, _| core.data_arrived(*qpn));
            }
            Event::Fatal(error) => self.run(now, |core, _| core.lose_device(error)),
            _ => {}
        }
    }
}

/// The ownership of one connection, in any state. Dropping it closes the connection.
pub(crate) struct Ticket {
    pub agent: Arc<Agent>,
    pub id: CommId,
    pub progress: Arc<Progress>,
}

impl Ticket {
    pub fn runtime(&self) -> &Runtime {
        self.agent.runtime()
    }

    pub fn establish(&self) {
        self.act(|core, _| core.establish(self.id));
    }

    pub fn close(&self) {
        self.act(|core, now| core.fail(now, self.id, Cause::Closed));
    }

    /// Acts unless the connection has ended, after which its ID may come to be another's.
    pub fn act<T>(&self, act: impl FnOnce(&mut Core, Instant) -> T) -> Option<T> {
        self.agent.with(|core, now| (!self.progress.has_ended()).then(|| act(core, now)))
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.close();
    }
}
