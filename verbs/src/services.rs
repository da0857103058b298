//! Protocol engines that the crates above run on the control task, and who keeps them alive.
//!
//! A port has one MAD agent and one CM, whichever protocol asks first. This crate cannot name
//! their types, so it holds them by type ID:
//!
//! 1. [`shared`] finds the port's one value of a type, or makes it. The device does not keep it.
//! 2. The value [`start`]s a [`Service`], which runs until the value is dropped.
//! 3. [`keep`] ties the value to the program's [`Port`], so that peers get answers for as long as
//!    the program holds that port or a clone.
//! 4. The value holds a [`detached`] port. Holding the program's would keep itself alive for ever.

use std::any::{Any, TypeId};
use std::collections::HashMap;
use std::fmt;
use std::sync::{Arc, Condvar, Mutex, PoisonError, Weak};
use std::thread::{self, ThreadId};
use std::time::Instant;

use ferrib_hca::ipc::Notice;
use ferrib_hca::provider::Notification;

use crate::runtime::{Signal, earliest};
use crate::{Device, Event, Port, lock};

/// Work that goes on while the program is busy. It never blocks, and runs no code of the program's.
pub trait Service: Send + 'static {
    /// Does what can be done now, and says when to come back at the latest.
    ///
    /// A step also follows every interrupt, so a service that owns a
    /// [CQ](crate::internal::create_service_cq) polls it here, and leaves it armed.
    fn step(&mut self, now: Instant) -> Option<Instant>;

    /// Hears of an asynchronous event. A step follows.
    fn on_event(&mut self, _event: &Event, _now: Instant) {}

    /// Hears of a completion event of a CQ that this crate has not made. A step follows.
    fn on_completion(&mut self, _cq: u32) {}

    /// Hears from the adapter's owner, in a client. A step follows.
    fn on_notice(&mut self, _notice: &Notice, _now: Instant) {}
}

/// Runs `service` on the device's control task, until the handle is dropped.
pub fn start(device: &Device, service: impl Service) -> ServiceHandle {
    let state = State::Idle(Box::new(service)).into();
    let cell = Arc::new(ServiceCell { state, returned: Condvar::new() });
    let services = Arc::clone(device.services());
    lock(&services.running).push(Arc::clone(&cell));
    services.wake.raise();
    ServiceHandle { cell, services }
}

/// Something that makes the device's control task step its services.
pub fn waker(device: &Device) -> Waker {
    Waker(Arc::clone(&device.services().wake))
}

/// The one `T` of port number `port`, or with 0 of the device. It is made if nobody holds it.
///
/// `make` may ask for other types, but must not wait for other tasks.
pub fn shared<T: Any + Send + Sync, E>(
    device: &Device,
    port: u8,
    make: impl FnOnce() -> Result<T, E>,
) -> Result<Arc<T>, E> {
    let key = (TypeId::of::<T>(), port);
    let cell = Arc::clone(lock(&device.services().shared).entry(key).or_default());
    let mut cell = lock(&cell);
    if let Some(Ok(found)) = cell.as_ref().and_then(Weak::upgrade).map(Arc::downcast) {
        return Ok(found);
    }
    let made = Arc::new(make()?);
    *cell = Some(Arc::downgrade(&made) as _);
    Ok(made)
}

/// What [`shared`] has made, if somebody still holds it.
pub fn find<T: Any + Send + Sync>(device: &Device, port: u8) -> Option<Arc<T>> {
    let cell = lock(&device.services().shared).get(&(TypeId::of::<T>(), port)).cloned()?;
    lock(&cell).as_ref()?.upgrade()?.downcast().ok()
}

/// Keeps `agent` alive for as long as `port` or a clone of it.
pub fn keep<T: Any + Send + Sync>(port: &Port, agent: Arc<T>) {
    let agent = agent as Arc<dyn Any + Send + Sync>;
    let mut agents = lock(&port.agents.0);
    if !agents.iter().any(|kept| Arc::ptr_eq(kept, &agent)) {
        agents.push(agent);
    }
}

/// The same port, keeping nothing alive.
#[must_use]
pub fn detached(port: &Port) -> Port {
    let mut port = port.clone();
    port.agents = Agents::default();
    port
}

/// What the clones of one [`Port`] keep alive.
#[derive(Clone, Default)]
pub(crate) struct Agents(Arc<Mutex<Vec<Arc<dyn Any + Send + Sync>>>>);

/// Locked while its value is made, so that only one is.
type SharedCell = Arc<Mutex<Option<Weak<dyn Any + Send + Sync>>>>;

/// The services of one device.
pub(crate) struct Services {
    running: Mutex<Vec<Arc<ServiceCell>>>,
    /// By type and port number.
    shared: Mutex<HashMap<(TypeId, u8), SharedCell>>,
    /// Raised to ask the control task for a step.
    pub wake: Arc<Signal>,
}

impl Services {
    pub(crate) fn new(wake: Signal) -> Self {
        Self { running: Mutex::default(), shared: Mutex::default(), wake: Arc::new(wake) }
    }

    /// Tells each service of `events`, steps it, and says when to come back at the latest.
    pub(crate) fn step(&self, events: &[Notification], now: Instant) -> Option<Instant> {
        let running = lock(&self.running).clone();
        running.iter().map(|cell| cell.step(events, now)).fold(None, earliest)
    }
}

/// Makes the control task step its services. It does not keep the device open.
#[derive(Clone, Debug)]
pub struct Waker(Arc<Signal>);

impl Waker {
    /// Asks for a step soon.
    pub fn wake(&self) {
        self.0.raise();
    }
}

struct ServiceCell {
    state: Mutex<State>,
    returned: Condvar,
}

enum State {
    Idle(Box<dyn Service>),
    Running(ThreadId),
    Stopped,
}

impl ServiceCell {
    fn step(&self, events: &[Notification], now: Instant) -> Option<Instant> {
        let mut service = self.take(State::Running(thread::current().id()))?;
        let running = Running(self);
        for notification in events {
            match notification {
                Notification::Event(event) => service.on_event(event, now),
                Notification::Completion(cq) => service.on_completion(*cq),
                Notification::Notice(notice) => service.on_notice(notice, now),
            }
        }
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
    services: Arc<Services>,
}

impl ServiceHandle {
    /// Asks for a step soon.
    pub fn wake(&self) {
        self.services.wake.raise();
    }
}

impl Drop for ServiceHandle {
    fn drop(&mut self) {
        lock(&self.services.running).retain(|cell| !Arc::ptr_eq(cell, &self.cell));
        drop(self.cell.take(State::Stopped));
    }
}

impl fmt::Debug for ServiceHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ServiceHandle").finish_non_exhaustive()
    }
}
