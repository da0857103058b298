//! The control task: one for each device, asleep until an interrupt, a timer or a request.

mod events;

use std::collections::HashMap;
use std::os::fd::AsFd;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Arc, Mutex, Weak};
use std::time::Instant;

pub use events::Events;
use events::Subscription;
use ferrib_hca::provider::{Notification, Provider};

use crate::cq::CompletionChannel;
use crate::runtime::{Panicked, Signal, Task, Watch, earliest};
use crate::services::Services;
use crate::{Event, Result, lock, system_error};

/// Whom the control task tells what. Nothing here keeps the `Device`, except through a service.
pub(crate) struct Dispatcher {
    pub provider: Arc<dyn Provider>,
    /// By CQ number.
    pub channels: Mutex<HashMap<u32, Arc<CompletionChannel>>>,
    subscriptions: Mutex<Vec<Weak<Subscription>>>,
    pub services: Arc<Services>,
}

impl Dispatcher {
    pub(crate) fn new(provider: Arc<dyn Provider>) -> Result<Self> {
        let services = Arc::new(Services::new(Signal::new().map_err(system_error)?));
        Ok(Self { provider, channels: Mutex::default(), subscriptions: Mutex::default(), services })
    }

    fn step(&self, now: Instant) -> Option<Instant> {
        self.services.wake.clear();
        let mut notifications = Vec::new();
        let adapter_due = self.provider.service(now, &mut notifications);
        let mut for_services = Vec::new();
        for notification in notifications {
            match &notification {
                Notification::Completion(cq) => {
                    if let Some(channel) = lock(&self.channels).get(cq) {
                        channel.count_event();
                        continue;
                    }
                }
                Notification::Event(event) => self.publish(event),
                Notification::Notice(_) => {}
            }
            for_services.push(notification);
        }
        earliest(adapter_due, self.services.step(&for_services, now))
    }

    /// Acts on an event, and passes it to the program's subscriptions.
    fn publish(&self, event: &Event) {
        match event {
            // Ours cannot overflow, so the device has lost completions for reasons of its own.
            Event::CompletionQueueError { cq, .. } if lock(&self.channels).contains_key(cq) => {
                self.provider.fail(event);
            }
            Event::Fatal(_) => lock(&self.channels).values().for_each(|it| it.request_attention()),
            _ => tracing::debug!("{}: {event}", self.provider.name()),
        }
        let mut subscriptions = lock(&self.subscriptions);
        subscriptions.retain(|subscription| subscription.strong_count() > 0);
        subscriptions.iter().filter_map(Weak::upgrade).for_each(|it| it.post(event));
    }
}

pub(crate) struct ControlTask(pub Arc<Dispatcher>);

impl Task for ControlTask {
    /// A panic fails the device, since events were lost and a service has ended. Later steps tell
    /// that to whoever waits.
    fn step(&mut self, now: Instant) -> Option<Instant> {
        catch_unwind(AssertUnwindSafe(|| self.0.step(now))).unwrap_or_else(|panic| {
            let provider = &self.0.provider;
            provider.fail(&Panicked::new("its control task", &*panic));
            // In virtual time this is the program's own thread, most likely a test's.
            if provider.runtime().is_virtual() {
                resume_unwind(panic);
            }
            None
        })
    }

    fn watch<'a>(&'a self, watch: &mut Watch<'a>) {
        watch.readable(self.0.services.wake.as_fd());
        self.0.provider.interrupts().into_iter().for_each(|fd| watch.readable(fd));
    }
}
