//! The control task: one for each device, asleep until an interrupt, a timer or a request.

mod events;
mod service;

use std::collections::HashMap;
use std::os::fd::AsFd;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Arc, Mutex, Weak};
use std::time::Instant;

pub use events::Events;
use events::Inbox;
use ferrib_hca::mlx5::Adapter;
use service::ServiceCell;
pub use service::{Service, ServiceHandle, Waker};

use crate::cq::Alarm;
use crate::runtime::{Panicked, Signal, Task, Watch, earliest};
use crate::{Event, Result, lock, system_error};

/// Whom the control task tells what. Nothing here keeps the device open, except through a service.
pub(crate) struct Hub {
    pub adapter: Arc<Adapter>,
    pub alarms: Mutex<HashMap<u32, Arc<Alarm>>>,
    inboxes: Mutex<Vec<Weak<Inbox>>>,
    services: Mutex<Vec<Arc<ServiceCell>>>,
    wake: Arc<Signal>,
}

impl Hub {
    pub(crate) fn new(adapter: Arc<Adapter>) -> Result<Self> {
        let wake = Arc::new(Signal::new().map_err(system_error)?);
        let (alarms, inboxes, services) = Default::default();
        Ok(Self { adapter, alarms, inboxes, services, wake })
    }

    pub(crate) fn waker(&self) -> Waker {
        Waker(Arc::clone(&self.wake))
    }

    /// Passes an event to those whom it concerns, and says whether services should hear of it.
    fn dispatch(&self, event: &Event) -> bool {
        match event {
            Event::Completion { cq } => {
                lock(&self.alarms).get(cq).inspect(|alarm| alarm.count_event());
                return false;
            }
            // It cannot have overflowed, so the device has lost completions for reasons of its own.
            Event::CompletionQueueError { .. } => _ = self.adapter.fail(event),
            Event::Fatal(_) => lock(&self.alarms).values().for_each(|alarm| alarm.call()),
            _ => tracing::debug!("{}: {event}", self.adapter.name()),
        }
        lock(&self.inboxes).retain(|inbox| inbox.upgrade().inspect(|it| it.post(event)).is_some());
        true
    }

    fn step(&self, now: Instant) -> Option<Instant> {
        self.wake.clear();
        let mut events = Vec::new();
        let next = self.adapter.service(now, &mut |event| events.push(event));
        events.retain(|event| self.dispatch(event));
        let services = lock(&self.services).clone();
        services.iter().map(|cell| cell.step(&events, now)).fold(next, earliest)
    }
}

pub(crate) struct Control(pub Arc<Hub>);

impl Task for Control {
    /// A panic fails the device, since events were lost and a service has ended. Later steps tell
    /// that to whoever waits.
    fn step(&mut self, now: Instant) -> Option<Instant> {
        catch_unwind(AssertUnwindSafe(|| self.0.step(now))).unwrap_or_else(|panic| {
            let adapter = &self.0.adapter;
            adapter.fail(Panicked::new("its control task", &*panic));
            // In virtual time this is the program's own thread, most likely a test's.
            if adapter.runtime().is_virtual() {
                resume_unwind(panic);
            }
            None
        })
    }

    fn watch<'a>(&'a self, watch: &mut Watch<'a>) {
        watch.readable(self.0.wake.as_fd());
        self.0.adapter.interrupts().into_iter().for_each(|fd| watch.readable(fd));
    }
}
