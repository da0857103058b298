//! An open adapter.

use std::any::{Any, TypeId};
use std::collections::HashMap;
use std::fmt;
use std::sync::{Arc, Mutex, Weak};

use ferrib_hca::bus::Bus;
use ferrib_hca::mlx5::{Adapter, Key, UmrQueue};

use crate::control::{Control, Hub};
use crate::ethernet::Interface;
use crate::memory::KeyClock;
use crate::runtime::{Runtime, TaskHandle};
use crate::{
    CompletionQueue, DeviceAttributes, Events, Port, ProtectionDomain, Result, Service,
    ServiceHandle, Waker, lock, system_error,
};

/// An open adapter. Clones share it, and compare equal.
///
/// Everything made from a device keeps it open. When the last of them is dropped, the firmware is
/// stopped in order.
#[derive(Clone)]
pub struct Device(Arc<Inner>);

type Singleton = Arc<Mutex<Option<Weak<dyn Any + Send + Sync>>>>;

struct Inner {
    /// First, so that the adapter is torn down by whoever drops the device.
    _control: TaskHandle,
    /// By port number.
    interfaces: Mutex<HashMap<u8, Arc<Interface>>>,
    hub: Arc<Hub>,
    key_clock: KeyClock,
    /// Made when it is first needed.
    umr_queue: Mutex<Option<UmrQueue>>,
    singletons: Mutex<HashMap<(TypeId, u8), Singleton>>,
}

impl Device {
    /// Boots the adapter on `bus`. Programs call `ferrib::open`.
    #[doc(hidden)]
    pub fn open(bus: Arc<dyn Bus>, runtime: Runtime) -> Result<Self> {
        let hub = Arc::new(Hub::new(Adapter::open(bus, runtime.clone())?)?);
        let control = runtime.spawn("ferrib-control", Control(Arc::clone(&hub)));
        let _control = control.map_err(system_error)?;
        Ok(Self(Arc::new(Inner {
            _control,
            interfaces: Mutex::default(),
            hub,
            key_clock: KeyClock::default(),
            umr_queue: Mutex::default(),
            singletons: Mutex::default(),
        })))
    }

    /// The name that it was opened by, without options.
    pub fn name(&self) -> &str {
        self.adapter().name()
    }

    /// Its identity and limits.
    pub fn attributes(&self) -> &DeviceAttributes {
        self.adapter().attributes()
    }

    /// Its node description, with anything unprintable escaped.
    pub fn description(&self) -> Result<String> {
        self.adapter().node_description()
    }

    /// One of its ports, which are numbered from 1.
    pub fn port(&self, number: u8) -> Result<Port> {
        Port::new(self.clone(), number)
    }

    /// The clock and the threads that it runs on.
    #[inline]
    pub fn runtime(&self) -> &Runtime {
        self.adapter().runtime()
    }

    /// A new protection domain.
    pub fn create_pd(&self) -> Result<ProtectionDomain> {
        ProtectionDomain::new(self)
    }

    /// A new completion queue, with room for queues whose depths add up to `entries`.
    pub fn create_cq(&self, entries: u32) -> Result<CompletionQueue> {
        CompletionQueue::new(self, entries)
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
        self.adapter().failure().map_or(Ok(()), Err)
    }

    /// Runs `service` on the control task, until the handle is dropped.
    #[doc(hidden)]
    pub fn start_service(&self, service: impl Service) -> ServiceHandle {
        ServiceHandle::start(self.hub(), Box::new(service))
    }

    /// Something that makes the control task step its services.
    #[doc(hidden)]
    pub fn waker(&self) -> Waker {
        self.hub().waker()
    }

    /// The one `T` of a port, which is made if nobody holds it.
    ///
    /// `make` may ask for other types, but must not wait for other tasks.
    #[doc(hidden)]
    pub fn shared<T: Any + Send + Sync, E>(
        &self,
        port: u8,
        make: impl FnOnce() -> Result<T, E>,
    ) -> Result<Arc<T>, E> {
        let cell =
            Arc::clone(lock(&self.0.singletons).entry((TypeId::of::<T>(), port)).or_default());
        let mut cell = lock(&cell);
        if let Some(Ok(found)) = cell.as_ref().and_then(Weak::upgrade).map(Arc::downcast) {
            return Ok(found);
        }
        let made = Arc::new(make()?);
        *cell = Some(Arc::downgrade(&made) as _);
        Ok(made)
    }

    #[doc(hidden)]
    #[inline]
    pub fn adapter(&self) -> &Arc<Adapter> {
        &self.0.hub.adapter
    }

    pub(crate) fn interfaces(&self) -> &Mutex<HashMap<u8, Arc<Interface>>> {
        &self.0.interfaces
    }

    pub(crate) fn key_clock(&self) -> &KeyClock {
        &self.0.key_clock
    }

    /// Ends all access through `key`, and all binding of it, while it keeps its index.
    pub(crate) fn disable_key(&self, key: &mut Key) -> Result<()> {
        let mut kept = lock(&self.0.umr_queue);
        let queue = kept.take().map_or_else(|| UmrQueue::new(self.adapter()), Ok)?;
        *kept = Some(queue.revoke(key)?);
        Ok(())
    }

    pub(crate) fn hub(&self) -> &Arc<Hub> {
        &self.0.hub
    }

    /// Stops the device's DMA for good, when nothing milder can keep it out of our memory.
    pub(crate) fn abandon(&self, why: impl fmt::Display) {
        self.adapter().fail(why);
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
