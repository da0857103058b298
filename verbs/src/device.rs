//! An open adapter.

use std::collections::HashMap;
use std::fmt;
use std::sync::{Arc, Mutex};

use ferrib_hca::provider::Provider;

use crate::control::{ControlTask, Dispatcher};
use crate::cq::Waiter;
use crate::ethernet::Interface;
use crate::memory::KeyClock;
use crate::runtime::{Runtime, TaskHandle};
use crate::services::Services;
use crate::{
    Clock, CompletionQueue, DeviceAttributes, Events, Port, ProtectionDomain, Result, system_error,
};

/// An open adapter. Clones share it, and compare equal.
///
/// Everything made from a device keeps it open. When the last of them is dropped, the firmware is
/// stopped in order.
#[derive(Clone)]
pub struct Device(Arc<Inner>);

struct Inner {
    /// First, so that the adapter is torn down by whoever drops the device.
    _control: TaskHandle,
    /// By port number.
    interfaces: Mutex<HashMap<u8, Arc<Interface>>>,
    dispatcher: Arc<Dispatcher>,
    key_clock: KeyClock,
    /// The provider's own, which polling loops reach without a virtual call.
    runtime: Runtime,
}

impl Device {
    pub(crate) fn new(provider: Arc<dyn Provider>) -> Result<Self> {
        let runtime = provider.runtime().clone();
        let dispatcher = Arc::new(Dispatcher::new(provider)?);
        let control = runtime.spawn("ferrib-control", ControlTask(Arc::clone(&dispatcher)));
        Ok(Self(Arc::new(Inner {
            _control: control.map_err(system_error)?,
            interfaces: Mutex::default(),
            dispatcher,
            key_clock: KeyClock::default(),
            runtime,
        })))
    }

    /// The name that it was opened by, without options.
    pub fn name(&self) -> &str {
        self.provider().name()
    }

    /// Its identity and limits.
    pub fn attributes(&self) -> &DeviceAttributes {
        self.provider().attributes()
    }

    /// Its node description, with anything unprintable escaped.
    pub fn description(&self) -> Result<String> {
        self.provider().node_description()
    }

    /// One of its ports, which are numbered from 1.
    pub fn port(&self, number: u8) -> Result<Port> {
        Port::new(self.clone(), number)
    }

    /// The clock and the threads that it runs on.
    #[inline]
    pub fn runtime(&self) -> &Runtime {
        &self.0.runtime
    }

    /// Its own clock. Ask for it before posting the requests whose times you want.
    ///
    /// # Errors
    ///
    /// If it has none, which [`clock_khz`](DeviceAttributes::clock_khz) shows too.
    pub fn clock(&self) -> Result<Clock> {
        Clock::new(self)
    }

    /// A new protection domain.
    pub fn create_pd(&self) -> Result<ProtectionDomain> {
        ProtectionDomain::new(self)
    }

    /// A new completion queue, with room for queues whose depths add up to `entries`.
    pub fn create_cq(&self, entries: u32) -> Result<CompletionQueue> {
        CompletionQueue::new(self, entries, Waiter::Any)
    }

    /// Subscribes to its asynchronous events, from now on.
    pub fn events(&self) -> Result<Events> {
        Events::new(self).map_err(|error| error.during("subscribing to events"))
    }

    /// Whether it still works.
    ///
    /// # Errors
    ///
    /// With the cause, once it has failed or vanished.
    pub fn check(&self) -> Result<()> {
        self.provider().check()
    }

    pub(crate) fn provider(&self) -> &Arc<dyn Provider> {
        &self.0.dispatcher.provider
    }

    pub(crate) fn services(&self) -> &Arc<Services> {
        &self.0.dispatcher.services
    }

    pub(crate) fn interfaces(&self) -> &Mutex<HashMap<u8, Arc<Interface>>> {
        &self.0.interfaces
    }

    pub(crate) fn key_clock(&self) -> &KeyClock {
        &self.0.key_clock
    }

    pub(crate) fn dispatcher(&self) -> &Arc<Dispatcher> {
        &self.0.dispatcher
    }

    /// Stops the device's DMA for good, when nothing milder can keep it out of our memory.
    pub(crate) fn fail(&self, why: impl fmt::Display) {
        self.provider().fail(&why);
    }
}

impl PartialEq for Device {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Device {}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Device").field(&self.name()).finish()
    }
}
