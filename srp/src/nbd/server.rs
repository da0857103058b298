//! The loop that joins clients to the disk.

use std::io;
use std::mem::{MaybeUninit, take};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::time::{Duration, Instant};

use ferrib_verbs::runtime::{Runtime, cancellation_point};
use rustix::event::{Timespec, epoll};

use super::client::Client;
use super::disk::{Disk, Geometry};
use super::protocol::Failure;
use super::requests::{MAX_CLIENTS, Requests};

/// How long a client may stall in mid-message, or leave its replies unread.
const STALL_TIMEOUT: Duration = Duration::from_secs(60);
/// The same, once the server is stopping. It then waits no longer for a path either.
const STALL_TIMEOUT_WHEN_STOPPING: Duration = Duration::from_secs(2);
/// The most steps between two checks of the listener and of the request to stop.
const STEPS_PER_EPOLL: usize = 256;
/// The epoll tokens: of any client, of the request to stop, and of the listener.
const SOCKET: u64 = 0;
const STOP: u64 = 1;
const LISTENER: u64 = 2;

/// Why the server did not end in good order.
#[derive(Debug)]
pub enum StopError {
    NoPath,
    Flush(Failure),
    System(io::Error),
}

pub struct Server {
    runtime: Runtime,
    listener: UnixListener,
    /// Edge-triggered, over the listener and every client.
    epoll: OwnedFd,
    /// Each client, and since when the server has waited for it.
    clients: Vec<Option<(Client, Instant)>>,
    requests: Requests,
    /// Whether a client may be waiting to be accepted.
    may_accept: bool,
    stopping: bool,
    /// Since when it has been stopping with no path to the disk.
    no_path_since: Option<Instant>,
}

impl Server {
    pub fn new(runtime: Runtime, listener: UnixListener, disk: Geometry) -> io::Result<Self> {
        listener.set_nonblocking(true)?;
        let server = Self {
            runtime,
            listener,
            epoll: epoll::create(epoll::CreateFlags::CLOEXEC)?,
            clients: (0..MAX_CLIENTS).map(|_| None).collect(),
            requests: Requests::new(disk)?,
            may_accept: false,
            stopping: false,
            no_path_since: None,
        };
        server.watch(server.listener.as_fd(), LISTENER)?;
        Ok(server)
    }

    fn watch(&self, fd: BorrowedFd<'_>, token: u64) -> io::Result<()> {
        let writable =
            if token != SOCKET { epoll::EventFlags::empty() } else { epoll::EventFlags::OUT };
        let events = epoll::EventFlags::IN | epoll::EventFlags::ET | writable;
        Ok(epoll::add(&self.epoll, fd, epoll::EventData::new_u64(token), events)?)
    }

    pub fn set_read_only(&mut self, read_only: bool) {
        self.requests.geometry_mut().read_only = read_only;
    }

    /// Serves until `stop` is readable, then finishes what was admitted and flushes.
    pub fn run(&mut self, disk: &mut impl Disk, stop: BorrowedFd<'_>) -> Result<(), StopError> {
        self.watch(stop, STOP).map_err(StopError::System)?;
        loop {
            self.take_events(disk)?;
            let none_waiting = !self.may_accept || self.take_clients();
            let idle = (0..STEPS_PER_EPOLL).any(|_| !self.step(disk)) && none_waiting;
            if self.stopping && !self.requests.is_busy() && self.clients.iter().all(Option::is_none)
            {
                return self.flush(disk);
            }
            if idle {
                disk.wait(self.epoll.as_fd(), self.deadline());
            }
        }
    }

    fn take_events(&mut self, disk: &impl Disk) -> Result<(), StopError> {
        let mut space = [MaybeUninit::uninit(); MAX_CLIENTS + 2];
        let (events, _) = epoll::wait(&self.epoll, &mut space, Some(&Timespec::default()))
            .map_err(|error| StopError::System(error.into()))?;
        self.stopping |= events.iter().any(|event| event.data.u64() == STOP);
        self.may_accept |= events.iter().any(|event| event.data.u64() == LISTENER);
        if !self.stopping || disk.has_path() {
            self.no_path_since = None;
            return Ok(());
        }
        let now = self.runtime.now();
        let since = *self.no_path_since.get_or_insert(now);
        if now >= since + STALL_TIMEOUT_WHEN_STOPPING { Err(StopError::NoPath) } else { Ok(()) }
    }

    /// Returns whether none is left waiting. The bound keeps a flood from holding up the others.
    fn take_clients(&mut self) -> bool {
        for _ in 0..MAX_CLIENTS {
            let socket = match self.listener.accept() {
                Ok((socket, _)) => socket,
                Err(error) => {
                    // Short of descriptors, it tries again whenever it is awake.
                    self.may_accept = error.kind() != io::ErrorKind::WouldBlock;
                    return true;
                }
            };
            if let Err(error) = self.add_client(socket) {
                tracing::warn!("turning an NBD client away: {error}");
            }
        }
        false
    }

    fn add_client(&mut self, socket: UnixStream) -> io::Result<()> {
        let id = self.clients.iter().position(Option::is_none);
        let id = id.ok_or_else(|| io::Error::other(format!("{MAX_CLIENTS} are connected")))?;
        socket.set_nonblocking(true)?;
        self.watch(socket.as_fd(), SOCKET)?;
        self.clients[id] = Some((Client::new(id, socket), self.runtime.now()));
        Ok(())
    }

    fn stall_timeout(&self) -> Duration {
        if self.stopping { STALL_TIMEOUT_WHEN_STOPPING } else { STALL_TIMEOUT }
    }

    fn deadline(&self) -> Instant {
        let waiting = self.clients.iter().flatten().filter(|(client, _)| client.waits_for_peer());
        let since = waiting.map(|(_, since)| *since).chain(self.no_path_since).min();
        since.unwrap_or_else(|| self.runtime.now()) + self.stall_timeout()
    }

    /// Does what can be done at once, and returns whether that was anything.
    fn step(&mut self, disk: &mut impl Disk) -> bool {
        cancellation_point();
        let now = self.runtime.now();
        let mut worked = false;
        for id in 0..MAX_CLIENTS {
            worked |= self.serve_client(id, now);
        }
        worked |= self.requests.drive(disk);
        while let Some(slot) = self.requests.take_done() {
            match self.requests.get(slot).client.and_then(|id| self.clients[id].as_mut()) {
                Some((client, since)) => {
                    *since = if client.waits_for_peer() { *since } else { self.runtime.now() };
                    client.queue_reply(slot);
                }
                None => self.requests.release(slot),
            }
        }
        worked
    }

    fn serve_client(&mut self, id: usize, now: Instant) -> bool {
        let stall_timeout = self.stall_timeout();
        let Some((client, since)) = &mut self.clients[id] else { return false };
        let admit = !self.stopping && !self.requests.has_orphans();
        let outcome = client.exchange(&mut self.requests, admit);
        let moved = take(&mut client.moved);
        *since = if moved { now } else { *since };
        match outcome {
            Err(error) if error.kind() == io::ErrorKind::InvalidData => {
                tracing::warn!("dropping an NBD client: {error}");
            }
            Err(error) => tracing::debug!("an NBD client left: {error}"),
            Ok(()) if client.waits_for_peer() && now >= *since + stall_timeout => {
                tracing::warn!("dropping an NBD client that has stalled for {stall_timeout:?}");
            }
            Ok(()) if client.is_finished() || self.stopping && client.is_settled() => {}
            Ok(()) => return moved,
        }
        self.clients[id] = None;
        self.requests.abandon(id);
        true
    }

    fn flush(&mut self, disk: &mut impl Disk) -> Result<(), StopError> {
        if self.requests.geometry().read_only {
            return Ok(());
        }
        self.requests.flush();
        loop {
            self.take_events(disk)?;
            let worked = self.requests.drive(disk);
            match self.requests.take_done().map(|slot| self.requests.get(slot).failure) {
                Some(None) => return Ok(()),
                Some(Some(failure)) => return Err(StopError::Flush(failure)),
                None if worked => {}
                None => disk.wait(self.epoll.as_fd(), self.deadline()),
            }
        }
    }
}
