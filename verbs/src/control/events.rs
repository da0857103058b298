//! Asynchronous events, for programs.

use std::collections::VecDeque;
use std::fmt;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use crate::runtime::Signal;
use crate::{Device, Event, Result, lock, system_error};

/// Enough for every QP of a large server to report at once.
const CAPACITY: usize = 8192;

/// A subscription to a device's asynchronous events. Each subscriber gets every event.
///
/// Up to 8,192 wait to be read. The descriptor is readable while an event may be waiting, and fits epoll.
pub struct Events {
    subscription: Arc<Subscription>,
    device: Device,
}

pub(super) struct Subscription {
    /// It grows on demand, since most subscriptions see a handful of events.
    queue: Mutex<VecDeque<Event>>,
    missed: AtomicU64,
    signal: Signal,
}

impl Subscription {
    pub(super) fn post(&self, event: &Event) {
        let mut queue = lock(&self.queue);
        if queue.len() == CAPACITY {
            queue.pop_front();
            self.missed.fetch_add(1, Ordering::Relaxed);
        }
        queue.push_back(event.clone());
        drop(queue);
        self.signal.raise();
    }
}

impl Events {
    pub(crate) fn new(device: &Device) -> Result<Self> {
        let signal = Signal::new().map_err(system_error)?;
        let subscription =
            Arc::new(Subscription { queue: Mutex::default(), missed: 0.into(), signal });
        let mut subscriptions = lock(&device.dispatcher().subscriptions);
        subscriptions.retain(|subscription| subscription.strong_count() > 0);
        subscriptions.push(Arc::downgrade(&subscription));
        Ok(Self { subscription, device: device.clone() })
    }

    /// The oldest event, if there is one.
    pub fn poll(&self) -> Option<Event> {
        let Subscription { queue, signal, .. } = &*self.subscription;
        signal.clear();
        let mut queue = lock(queue);
        let event = queue.pop_front();
        if !queue.is_empty() {
            signal.raise();
        }
        event
    }

    /// Sleeps until there is an event, for at most `timeout`.
    pub fn wait(&self, timeout: Duration) -> Option<Event> {
        let runtime = self.device.runtime();
        let deadline = runtime.deadline(timeout);
        loop {
            let event = self.poll();
            if event.is_some() || !runtime.wait(&[self.as_fd()], deadline) {
                return event;
            }
        }
    }

    /// How many events were lost, oldest first, because 8,192 were waiting already.
    pub fn missed(&self) -> u64 {
        self.subscription.missed.load(Ordering::Relaxed)
    }
}

impl AsFd for Events {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.subscription.signal.as_fd()
    }
}

impl AsRawFd for Events {
    fn as_raw_fd(&self) -> RawFd {
        self.as_fd().as_raw_fd()
    }
}

impl fmt::Debug for Events {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "Events({} waiting from {})",
            lock(&self.subscription.queue).len(),
            self.device.name()
        )
    }
}
