//! Takes the adapter's events to the pipes that programs read them from.

use std::collections::BTreeMap;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, Weak};
use std::time::Instant;

use ferrib_hca::provider::UserCq;
use ferrib_verbs::internal::services::Service;
use ferrib_verbs::{Event, PortChange, QpEvent, SrqEvent, lock};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{Mode, OFlags, fcntl_setfl};
use rustix::io::Errno;
use rustix::pipe::{PipeFlags, fcntl_setpipe_size, pipe_with};
use zerocopy::IntoBytes;

use super::abi::{AsyncEvent, event};
use crate::Result;
use crate::queue::Queue;

/// The most bytes that a pipe of events grows to, which is what Linux allows any user by default.
const MAX_UNREAD: usize = 1 << 20;

/// A pipe of records. Each starts with the address of the program's object.
pub struct Channel {
    writer: OwnedFd,
    has_lost: AtomicBool,
}

impl Channel {
    /// Also returns the program's end.
    pub fn new() -> Result<(Arc<Self>, OwnedFd)> {
        let (reader, writer) = pipe_with(PipeFlags::CLOEXEC)?;
        fcntl_setfl(&writer, OFlags::NONBLOCK)?;
        Ok((Arc::new(Self { writer, has_lost: false.into() }), reader))
    }

    /// Whether the program has closed its end.
    pub fn is_closed(&self) -> bool {
        let mut watched = [PollFd::new(&self.writer, PollFlags::empty())];
        poll(&mut watched, Some(&Timespec::default())) == Ok(1)
    }

    /// Returns whether there was room.
    fn send(&self, record: &[u8]) -> bool {
        let mut outcome = rustix::io::write(&self.writer, record);
        if outcome == Err(Errno::AGAIN) && fcntl_setpipe_size(&self.writer, MAX_UNREAD).is_ok() {
            outcome = rustix::io::write(&self.writer, record);
        }
        if outcome == Err(Errno::AGAIN) && !self.has_lost.swap(true, Relaxed) {
            tracing::warn!("a program does not read its events, and is losing them");
        }
        outcome.is_ok()
    }

    /// Takes back the unread records about `object`, and counts them.
    fn withdraw(&self, object: u64, record_len: usize) -> Result<u32> {
        // A reader of our own does not block, whatever the program's does.
        let path = format!("/proc/self/fd/{}", self.writer.as_raw_fd());
        let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let reader = rustix::fs::open(path, flags, Mode::empty())?;
        let mut unread = vec![0; rustix::io::ioctl_fionread(&reader)? as usize];
        let len = rustix::io::read(&reader, &mut unread).unwrap_or(0);
        let mut withdrawn = 0;
        for record in unread[..len].chunks_exact(record_len) {
            if record.starts_with(object.as_bytes()) {
                withdrawn += 1;
            } else {
                self.send(record);
            }
        }
        Ok(withdrawn)
    }
}

/// Where one kind of a queue's events go, and how many have.
struct Stream {
    channel: Arc<Channel>,
    sent: u32,
}

impl Stream {
    fn send(&mut self, record: &[u8]) {
        self.sent = self.sent.wrapping_add(self.channel.send(record).into());
    }

    /// Withdraws what the program has not read, and returns how much it has.
    fn close(&mut self, object: u64, record_len: usize) -> Result<u32> {
        if self.sent != 0 {
            self.sent = self.sent.wrapping_sub(self.channel.withdraw(object, record_len)?);
        }
        Ok(self.sent)
    }
}

struct Destination {
    /// The program's name for the queue.
    object: u64,
    events: Stream,
    completions: Option<(Stream, Arc<UserCq>)>,
}

#[derive(Default)]
struct Table {
    /// By queue and then by route, since several processes can have one XRC target.
    queues: BTreeMap<(Queue, u64), Destination>,
    last_route: u64,
    /// Of every context, for the events of the port and the device.
    contexts: Vec<Weak<Channel>>,
}

/// Which program hears of what. Clones share it, and one is a service of the control task.
#[derive(Clone, Default)]
pub struct Routes(Arc<Mutex<Table>>);

impl Routes {
    pub fn subscribe(&self, channel: &Arc<Channel>) {
        let contexts = &mut lock(&self.0).contexts;
        contexts.retain(|channel| channel.strong_count() > 0);
        contexts.push(Arc::downgrade(channel));
    }

    /// Sends the events of `queue` to `events`, and a CQ's completion events to `completions`.
    pub fn add(
        &self,
        queue: Queue,
        object: u64,
        events: &Arc<Channel>,
        completions: Option<(Arc<Channel>, Arc<UserCq>)>,
    ) -> Route {
        let mut table = lock(&self.0);
        let events = Stream { channel: Arc::clone(events), sent: 0 };
        let completions = completions.map(|(channel, cq)| (Stream { channel, sent: 0 }, cq));
        table.last_route += 1;
        let key = (queue, table.last_route);
        table.queues.insert(key, Destination { object, events, completions });
        Route { routes: self.clone(), key }
    }
}

impl Table {
    fn destinations(&mut self, queue: Queue) -> impl Iterator<Item = &mut Destination> {
        self.queues.range_mut((queue, 0)..=(queue, u64::MAX)).map(|(_, destination)| destination)
    }
}

/// Keeps a queue's events coming.
pub struct Route {
    routes: Routes,
    key: (Queue, u64),
}

impl Route {
    /// Ends them, and returns how many asynchronous and completion events the program has read. Its
    /// library waits until it has acknowledged as many.
    pub fn close(&self) -> Result<(u32, u32)> {
        let mut table = lock(&self.routes.0);
        let Destination { object, events, completions } =
            table.queues.get_mut(&self.key).ok_or(Errno::NOENT)?;
        let events = events.close(*object, size_of::<AsyncEvent>())?;
        let completions =
            completions.as_mut().map(|(stream, _)| stream.close(*object, size_of::<u64>()));
        let completions = completions.transpose()?.unwrap_or(0);
        table.queues.remove(&self.key);
        Ok((events, completions))
    }
}

impl Drop for Route {
    fn drop(&mut self) {
        lock(&self.routes.0).queues.remove(&self.key);
    }
}

impl Service for Routes {
    fn step(&mut self, _now: Instant) -> Option<Instant> {
        None
    }

    fn on_completion(&mut self, cq: u32) {
        if let Some(Destination { object, completions: Some((stream, cq)), .. }) =
            lock(&self.0).destinations(Queue::Cq(cq)).next()
        {
            cq.count_event();
            stream.send(object.as_bytes());
        }
    }

    fn on_event(&mut self, event: &Event, _now: Instant) {
        let Some(event_type) = translate(event) else { return };
        let record = |element| AsyncEvent { element, event_type, reserved: 0 };
        let mut table = lock(&self.0);
        if let Some(queue) = Queue::of(event) {
            for Destination { object, events, .. } in table.destinations(queue) {
                events.send(record(*object).as_bytes());
            }
            return;
        }
        let port = if let Event::Port { port, .. } = *event { port } else { 0 };
        for channel in table.contexts.iter().filter_map(Weak::upgrade) {
            channel.send(record(port.into()).as_bytes());
        }
    }
}

fn translate(event: &Event) -> Option<u32> {
    Some(match *event {
        Event::Fatal(_) => event::DEVICE_FATAL,
        Event::Port { change, .. } => port_event(change)?,
        Event::CompletionQueueError { .. } => event::CQ_ERR,
        Event::QueuePair { event, .. } => qp_event(event),
        Event::SharedReceiveQueue { event: SrqEvent::LimitReached, .. } => event::SRQ_LIMIT_REACHED,
        Event::SharedReceiveQueue { .. } => event::SRQ_ERR,
        _ => return None,
    })
}

fn port_event(change: PortChange) -> Option<u32> {
    Some(match change {
        PortChange::Active => event::PORT_ACTIVE,
        PortChange::Down | PortChange::Initialized => event::PORT_ERR,
        PortChange::Lid => event::LID_CHANGE,
        PortChange::PKeyTable => event::PKEY_CHANGE,
        PortChange::GidTable => event::GID_CHANGE,
        PortChange::ClientReregister => event::CLIENT_REREGISTER,
        _ => return None,
    })
}

fn qp_event(event: QpEvent) -> u32 {
    match event {
        QpEvent::Established => event::COMM_EST,
        QpEvent::LastReceive => event::QP_LAST_WQE_REACHED,
        QpEvent::InvalidRequest => event::QP_REQ_ERR,
        QpEvent::AccessViolation => event::QP_ACCESS_ERR,
        QpEvent::Migrated => event::PATH_MIG,
        QpEvent::MigrationFailed => event::PATH_MIG_ERR,
        _ => event::QP_FATAL,
    }
}

#[cfg(test)]
mod tests {
    use super::super::objects::MAX_OBJECTS;
    use super::*;

    #[test]
    fn a_channel_holds_an_event_for_every_qp() {
        let (channel, _reader) = Channel::new().unwrap();
        assert!((0..MAX_OBJECTS).all(|_| channel.send(AsyncEvent::default().as_bytes())));
    }
}
