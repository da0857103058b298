//! Protocol engines that the crates above run on the control task.

use std::fmt;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread::{self, ThreadId};
use std::time::Instant;

use super::Hub;
use crate::runtime::Signal;
use crate::{Event, lock};

/// Work that goes on while the program is busy. It never blocks, and runs no code of the program's.
pub trait Service: Send + 'static {
    /// Does what can be done now, and says when to come back at the latest.
    ///
    /// A step also follows every interrupt, so a service that owns a CQ polls it here, and leaves
    /// it armed.
    fn step(&mut self, now: Instant) -> Option<Instant>;

    /// Hears of an asynchronous event. A step follows.
    fn on_event(&mut self, _event: &Event, _now: Instant) {}
}

/// Makes the control task step its services. It does not keep the device open.
#[derive(Clone, Debug)]
pub struct Waker(pub(super) Arc<Signal>);

impl Waker {
    /// Asks for a step soon.
    pub fn wake(&self) {
        self.0.raise();
    }
}

pub(super) struct ServiceCell {
    state: Mutex<State>,
    returned: Condvar,
}

enum State {
    Idle(Box<dyn Service>),
    Running(ThreadId),
    Stopped,
}

impl ServiceCell {
    pub(super) fn step(&self, events: &[Event], now: Instant) -> Option<Instant> {
        let mut service = self.take(State::Running(thread::current().id()))?;
        let running = Running(self);
        events.iter().for_each(|event| service.on_event(event, now));
        let next = service.step(now);
        let mut state = lock(&self.state);
        if matches!(*state, State::Running(_)) {
            *state = State::Idle(service);
        }
        drop(state);
        drop(running);
        next
    }

    /// Takes the service and leaves `next`, once no other thread is running it.
    fn take(&self, next: State) -> Option<Box<dyn Service>> {
        let this = thread::current().id();
        let elsewhere = |state: &mut State| matches!(state, State::Running(id) if *id != this);
        let state = self.returned.wait_while(lock(&self.state), elsewhere);
        let mut state = state.unwrap_or_else(PoisonError::into_inner);
        match std::mem::replace(&mut *state, State::Stopped) {
            State::Idle(service) => {
                *state = next;
                Some(service)
            }
            State::Running(_) | State::Stopped => None,
        }
    }
}

/// Releases whoever waits for a step to end, even if the step panics.
struct Running<'a>(&'a ServiceCell);

impl Drop for Running<'_> {
    fn drop(&mut self) {
        let mut state = lock(&self.0.state);
        if matches!(*state, State::Running(_)) {
            *state = State::Stopped;
        }
        self.0.returned.notify_all();
    }
}

/// Keeps a service running. Dropping it lets the current step end, then drops the service.
#[must_use = "the service stops when its handle is dropped"]
pub struct ServiceHandle {
    cell: Arc<ServiceCell>,
    hub: Arc<Hub>,
}

impl ServiceHandle {
    pub(crate) fn start(hub: &Arc<Hub>, service: Box<dyn Service>) -> Self {
        let cell =
            Arc::new(ServiceCell { state: State::Idle(service).into(), returned: Condvar::new() });
        lock(&hub.services).push(Arc::clone(&cell));
        hub.wake.raise();
        Self { cell, hub: Arc::clone(hub) }
    }

    /// Asks for a step soon.
    pub fn wake(&self) {
        self.hub.wake.raise();
    }
}

impl Drop for ServiceHandle {
    fn drop(&mut self) {
        lock(&self.hub.services).retain(|cell| !Arc::ptr_eq(cell, &self.cell));
        drop(self.cell.take(State::Stopped));
    }
}

impl fmt::Debug for ServiceHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ServiceHandle").finish_non_exhaustive()
    }
}
