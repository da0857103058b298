//! The one CM of a port: the state machine, tied to QP1, to QPs and to the control task.
//!
//! Callers act on the [`CmState`] directly, under its lock. MADs and finished look-ups come through
//! the [`JobQueue`] instead, because they arrive from code that holds locks of its own.
//!
//! | Module | Job |
//! |---|---|
//! | `state` | The state, and what callers do to it |
//! | `context`, `resolution` | One connection, and what its route resolution has tried |
//! | `routing`, `ethernet` | From an address to a path |
//! | `events`, `qp` | Carries out what the state machine asks for |
//! | `external` | Connections of QPs that another process changes |
//! | `early` | Holds requests that come just before such a process listens |
//! | `redirect` | Tries another port after a refusal |

mod context;
mod early;
mod ethernet;
mod events;
mod external;
mod qp;
mod redirect;
mod resolution;
mod routing;
mod state;

use std::net::SocketAddr;
use std::sync::{Arc, Mutex, Weak};
use std::time::Instant;

use crossbeam_channel::Receiver;
use ferrib_mad::internal::{Context, MadPortExt, Registration};
use ferrib_mad::{Claim, MadPort, Received};
use ferrib_verbs::internal::services::{self, Service, ServiceHandle, Waker};
use ferrib_verbs::runtime::Runtime;
use ferrib_verbs::{Event, Port, QpControl, QpEvent, lock};
use ferrib_wire::ServiceId;
use ferrib_wire::internal::cm::CommId;
use ferrib_wire::mad::Class;

pub(crate) use self::context::ConnContext;
pub(crate) use self::external::Observer;
pub use self::external::{ExternalCm, Lookup, Notice};
pub(crate) use self::qp::offer;
pub(crate) use self::resolution::ConnectParams;
pub use self::routing::Route;
pub use self::state::EPHEMERAL_PORTS;
pub(crate) use self::state::{Backlog, CmState, DEFAULT_BACKLOG, Incoming};
use self::state::{Job, JobQueue};
use crate::binding::Local;
use crate::error::Cause;
use crate::internal::Resolver;
use crate::manager::{Action, Manager, Role};
use crate::progress::Progress;
use crate::{Error, Result};

/// The most MADs that wait for the control task. Their senders repeat any that are dropped.
const MAX_WAITING_MADS: usize = 8192;

pub(crate) struct Agent {
    _worker: ServiceHandle,
    _registration: Registration,
    state: Arc<Mutex<CmState>>,
    runtime: Runtime,
    waker: Waker,
}

impl Agent {
    /// The CM of a port that this process holds. The port keeps it.
    pub fn open(port: &Port) -> Result<Arc<Self>> {
        let agent = services::shared(port.device(), port.number(), || Self::start(port)).map_err(
            |cause| Error::new(format!("cannot start the connection manager of {port}"), cause),
        )?;
        services::keep(port, agent.clone());
        Ok(agent)
    }

    fn start(port: &Port) -> Result<Self, Cause> {
        let device = port.device();
        let mad = MadPort::open(port)?;
        let (sender, jobs) = crossbeam_channel::unbounded();
        let queue = JobQueue { jobs: sender, waker: services::waker(device) };
        let state = Arc::new(Mutex::new(CmState::new(
            services::detached(port),
            mad.clone(),
            queue.clone(),
        )));
        let receive = move |_: &mut Context<'_>, received: Received| {
            if queue.jobs.len() < MAX_WAITING_MADS {
                queue
                    .push(move |state, now| state.receive(now, *received.source(), received.mad()));
            }
        };
        Ok(Self {
            _registration: mad.serve(Claim::class(Class::CM), receive)?,
            _worker: services::start(device, Worker { state: state.clone(), jobs }),
            state,
            runtime: device.runtime().clone(),
            waker: services::waker(device),
        })
    }

    /// Acts on the connections, and carries out what follows.
    pub fn with<T>(&self, act: impl FnOnce(&mut CmState, Instant) -> T) -> T {
        let mut state = lock(&self.state);
        let now = self.runtime.now();
        let deadline = state.deadline();
        let result = act(&mut state, now);
        state.flush(now);
        if state.deadline().is_some_and(|new| deadline.is_none_or(|old| new < old)) {
            self.waker.wake();
        }
        result
    }
}

impl Manager for Agent {
    fn runtime(&self) -> &Runtime {
        &self.runtime
    }

    fn begin(
        &self,
        progress: Arc<Progress>,
        params: ConnectParams,
        qp: Option<QpControl>,
    ) -> Result<CommId, Cause> {
        let mut conn = ConnContext::connecting(progress, params);
        conn.qp = qp;
        self.with(|state, _| state.begin(conn))
    }

    fn act(&self, id: CommId, progress: &Progress, action: Action) -> Option<Result<(), Cause>> {
        let act = |state: &mut CmState, now| {
            match action {
                Action::Accept(qp, offer, data) => state.accept(now, id, (qp, offer), data)?,
                Action::Reject(reason, data) => state.reject(now, id, reason, data),
                Action::Establish => state.establish(id),
                Action::Close => state.fail(now, id, Cause::Closed),
            }
            Ok(())
        };
        self.with(|state, now| (!progress.has_ended()).then(|| act(state, now)))
    }

    fn bind(&self, local: Local, role: Role) -> Result<(ServiceId, Option<SocketAddr>), Cause> {
        self.with(|state, _| {
            let (service, admission, address) = state.choose_service(local)?;
            match role {
                Role::Listener(signal) => state.listen(service, admission, signal),
                Role::Datagrams(reply) => {
                    state.advertise(admission, reply.with_service_id(service))
                }
            }
            Ok((service, address))
        })
    }

    fn set_backlog(&self, service: ServiceId, limit: usize) {
        self.with(|state, _| state.set_backlog(service, limit));
    }

    fn next_request(&self, service: ServiceId) -> Result<Option<Incoming>, Cause> {
        self.with(|state, _| state.next_request(service))
    }

    fn withdraw(&self, service: ServiceId) {
        self.with(|state, now| state.withdraw(now, service));
    }

    fn update_resolver(&self, resolver: &Weak<dyn Resolver>) -> Result<(), Cause> {
        self.with(|state, _| state.add_resolver(resolver));
        Ok(())
    }
}

struct Worker {
    state: Arc<Mutex<CmState>>,
    jobs: Receiver<Job>,
}

impl Worker {
    fn run(&self, now: Instant, job: impl FnOnce(&mut CmState, Instant)) {
        let mut state = lock(&self.state);
        job(&mut state, now);
        state.flush(now);
    }
}

impl Service for Worker {
    fn step(&mut self, now: Instant) -> Option<Instant> {
        // A few at a time, so that QP1's receives are replaced during a burst of connections.
        const JOBS_A_STEP: usize = 64;
        self.jobs.try_iter().take(JOBS_A_STEP).for_each(|job| self.run(now, job));
        lock(&self.state).poll_neighbours();
        self.run(now, CmState::expire);
        if self.jobs.is_empty() { lock(&self.state).deadline() } else { Some(now) }
    }

    fn on_event(&mut self, event: &Event, now: Instant) {
        match event {
            Event::QueuePair { qpn, event: QpEvent::Established, .. } => {
                self.run(now, |state, _| state.data_arrived(*qpn));
            }
            Event::Fatal(error) => self.run(now, |state, _| state.lose_device(error)),
            _ => {}
        }
    }
}
