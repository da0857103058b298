//! Takes the adapter's events to the clients.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use ferrib_hca::ipc::Notifier;
use ferrib_hca::ipc::verbs::{Handle, Notice};
use ferrib_hca::provider::UserCq;
use ferrib_verbs::internal::services::Service;
use ferrib_verbs::{Event, lock};

use crate::queue::Queue;

/// Which client hears of what. Clones share it, and one is a service of the control task.
#[derive(Clone, Default)]
pub(super) struct Routes(Arc<Mutex<Table>>);

#[derive(Default)]
struct Table {
    clients: HashMap<u64, Notifier>,
    queues: HashMap<Queue, (Notifier, Handle, Option<Arc<UserCq>>)>,
}

/// Keeps the events of the ports and the device coming.
pub(super) struct Subscription {
    routes: Routes,
    client: u64,
    notifier: Notifier,
}

/// Keeps a queue's events coming.
pub(super) struct Route {
    routes: Routes,
    queue: Queue,
}

impl Routes {
    pub fn subscribe(&self, client: u64, notifier: Notifier) -> Subscription {
        lock(&self.0).clients.insert(client, notifier.clone());
        Subscription { routes: self.clone(), client, notifier }
    }
}

impl Subscription {
    /// `cq` is the queue itself, if it is one.
    pub fn route(&self, queue: Queue, handle: Handle, cq: Option<Arc<UserCq>>) -> Route {
        lock(&self.routes.0).queues.insert(queue, (self.notifier.clone(), handle, cq));
        Route { routes: self.routes.clone(), queue }
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        lock(&self.routes.0).clients.remove(&self.client);
    }
}

impl Drop for Route {
    fn drop(&mut self) {
        lock(&self.routes.0).queues.remove(&self.queue);
    }
}

impl Service for Routes {
    fn step(&mut self, _now: Instant) -> Option<Instant> {
        None
    }

    fn on_completion(&mut self, cq: u32) {
        if let Some((notifier, handle, Some(cq))) = lock(&self.0).queues.get(&Queue::Cq(cq)) {
            cq.count_event();
            notifier.send(&Notice::Completion { cq: *handle });
        }
    }

    fn on_event(&mut self, event: &Event, _now: Instant) {
        let table = lock(&self.0);
        let notice = |queue| Notice::Event { queue, event: event.clone() };
        match Queue::of(event).map(|queue| table.queues.get(&queue)) {
            Some(Some((notifier, handle, _))) => notifier.send(&notice(Some(*handle))),
            Some(None) => {}
            None => table.clients.values().for_each(|notifier| notifier.send(&notice(None))),
        }
    }
}
