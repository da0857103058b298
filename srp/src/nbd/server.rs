//! The loop that joins clients to the disk.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::time::{Duration, Instant};

use ferrib_verbs::runtime::{Runtime, cancellation_point};
use rustix::event::Timespec;
use rustix::event::epoll::{self, EventData, EventFlags};

use super::accounts::{MAX_CLIENTS, SERVER};
use super::client::Client;
use super::protocol::{Failure, RequestHeader, Terms};
use super::requests::Requests;
use super::socket::Socket;
use super::storage::{Export, Storage};

/// How long a client may stall in mid-message, or leave its replies unread.
const STALL_TIMEOUT: Duration = Duration::from_secs(60);
/// The same, once the server is stopping. It then waits no longer for a path either.
const STALL_TIMEOUT_WHEN_STOPPING: Duration = Duration::from_secs(2);
/// How long a few commands wait for others while the disks are busy. A batch of keys must wait for
/// the adapter's fence, so commands that went singly would end singly, and be followed singly.
const GATHERING: Duration = Duration::from_micros(64);
/// The epoll tokens beside the clients' numbers.
const STOP: u64 = MAX_CLIENTS as u64;
const LISTENER: u64 = STOP + 1;
const STORAGE: u64 = STOP + 2;

/// Why the server did not end in good order, and which export that leaves unflushed.
#[derive(Debug)]
pub enum StopError {
    NoPath(Option<usize>),
    Flush(usize, Failure),
    System(io::Error),
}

struct Connection {
    client: Client,
    /// Since when the server has waited for the client, if it does.
    since: Option<Instant>,
    /// What epoll watches.
    interest: EventFlags,
}

pub struct Server<S: Storage> {
    runtime: Runtime,
    listener: UnixListener,
    /// Edge-triggered, over the listener and every client.
    epoll: OwnedFd,
    /// By number. It has no empty place at its end.
    connections: Vec<Option<Connection>>,
    requests: Requests<S>,
    /// Whether a client may be waiting to be accepted.
    may_accept: bool,
    /// Whether anything has happened since the server last waited.
    has_worked: bool,
    /// Until when commands wait for others, if any do.
    gathers_until: Option<Instant>,
    stopping: bool,
    /// Since when it has been stopping with no path to the disks.
    no_path_since: Option<Instant>,
}

impl<S: Storage> Server<S> {
    pub fn new(runtime: Runtime, listener: UnixListener, storage: S) -> io::Result<Self> {
        listener.set_nonblocking(true)?;
        let server = Self {
            listener,
            epoll: epoll::create(epoll::CreateFlags::CLOEXEC)?,
            connections: Vec::with_capacity(MAX_CLIENTS),
            requests: Requests::new(storage, runtime.now()),
            may_accept: false,
            has_worked: false,
            gathers_until: None,
            stopping: false,
            no_path_since: None,
            runtime,
        };
        server.watch(server.listener.as_fd(), LISTENER)?;
        Ok(server)
    }

    fn watch(&self, fd: BorrowedFd<'_>, token: u64) -> io::Result<()> {
        let events = EventFlags::IN | EventFlags::ET;
        Ok(epoll::add(&self.epoll, fd, EventData::new_u64(token), events)?)
    }

    /// Calls [`Storage::attend`] whenever the descriptor becomes readable.
    pub fn watch_for_storage(&self, fd: fn(&S) -> BorrowedFd<'_>) -> io::Result<()> {
        self.watch(fd(&self.requests.storage), STORAGE)
    }

    pub fn storage(&mut self) -> &mut S {
        &mut self.requests.storage
    }

    /// Serves until `stop` is readable, then finishes what was admitted and flushes.
    pub fn run(&mut self, stop: BorrowedFd<'_>) -> Result<(), StopError> {
        self.watch(stop, STOP).map_err(StopError::System)?;
        while !self.stopping || !self.requests.is_empty() || !self.connections.is_empty() {
            self.turn()?;
        }
        let mut result = Ok(());
        for export in self.requests.storage.writable() {
            self.flush(export)?;
            let is_harmless = self.requests.storage.has_gone_flushed(export.id);
            if let Some(failure) = self.requests.own_failure.filter(|_| !is_harmless) {
                result = result.and(Err(StopError::Flush(export.id, failure)));
            }
        }
        result
    }

    fn flush(&mut self, export: Export) -> Result<(), StopError> {
        let terms = Terms { export, is_structured: false, has_allocation: false };
        // Nothing else is in progress, so there is room.
        self.requests.admit(SERVER, &terms, &RequestHeader::flush());
        self.requests.cut(SERVER);
        while !self.requests.is_empty() {
            self.turn().map_err(|error| match error {
                StopError::NoPath(_) => StopError::NoPath(Some(export.id)),
                other => other,
            })?;
        }
        self.requests.accounts.close(SERVER);
        Ok(())
    }

    /// Does what can be done at once, or else waits.
    fn turn(&mut self) -> Result<(), StopError> {
        cancellation_point();
        let now = self.runtime.now();
        self.requests.now = now;
        let mut has_worked = self.take_events().map_err(StopError::System)?;
        has_worked |= self.may_accept && !self.take_clients();
        has_worked |= self.requests.reap();
        for id in 0..self.connections.len() {
            has_worked |= self.serve(id, now);
        }
        while self.connections.pop_if(|last| last.is_none()).is_some() {}
        has_worked |= self.start_commands(now);
        self.check_path(now)?;
        if has_worked {
            self.has_worked = true;
        } else {
            let deadline = self.deadline(now);
            let has_worked = std::mem::take(&mut self.has_worked);
            let may_spin = !self.takes_long_writes();
            self.requests.storage.wait(has_worked, may_spin, self.epoll.as_fd(), deadline);
        }
        Ok(())
    }

    /// Their client fills the socket and waits, so the two do best in turns on one core, which is
    /// where its wake-ups put a server that sleeps.
    fn takes_long_writes(&self) -> bool {
        self.connections.iter().enumerate().any(|(id, connection)| {
            connection.as_ref().is_some_and(|it| it.client.socket.expects_long_payloads())
                && self.requests.accounts[id].unanswered > 0
        })
    }

    /// Says whether there was any.
    fn start_commands(&mut self, now: Instant) -> bool {
        let until = self.gathers_until.unwrap_or(now + GATHERING);
        self.gathers_until = (now < until && self.requests.has_few_queued()).then_some(until);
        let has_started = self.gathers_until.is_none() && self.requests.start();
        let has_input = |it: &Connection| it.client.socket.has_input();
        if has_started && !self.connections.iter().flatten().any(has_input) {
            self.requests.storage.hand_over();
        }
        has_started
    }

    /// Says whether the server has just been told to stop.
    fn take_events(&mut self) -> io::Result<bool> {
        let was_stopping = self.stopping;
        let mut space = [MaybeUninit::uninit(); MAX_CLIENTS + 3];
        let (events, _) = epoll::wait(&self.epoll, &mut space, Some(&Timespec::default()))?;
        for event in events {
            match event.data.u64() {
                STOP => self.stopping = true,
                LISTENER => self.may_accept = true,
                STORAGE => self.requests.storage.attend(),
                id => {
                    if let Some(Some(connection)) = self.connections.get_mut(id as usize) {
                        connection.client.socket.notice(event.flags);
                    }
                }
            }
        }
        Ok(self.stopping != was_stopping)
    }

    fn check_path(&mut self, now: Instant) -> Result<(), StopError> {
        if !self.stopping || self.requests.storage.has_path() {
            self.no_path_since = None;
            return Ok(());
        }
        let since = *self.no_path_since.get_or_insert(now);
        if now < since + STALL_TIMEOUT_WHEN_STOPPING {
            Ok(())
        } else {
            Err(StopError::NoPath(None))
        }
    }

    /// Returns whether none is left waiting. The bound keeps a flood from holding up the others.
    fn take_clients(&mut self) -> bool {
        for _ in 0..MAX_CLIENTS {
            let stream = match self.listener.accept() {
                Ok((stream, _)) => stream,
                Err(error) => {
                    // Short of descriptors, it tries again whenever it is awake.
                    self.may_accept = error.kind() != io::ErrorKind::WouldBlock;
                    return true;
                }
            };
            if let Err(error) = self.add_client(stream) {
                tracing::warn!("turning an NBD client away: {error}");
            }
        }
        false
    }

    fn add_client(&mut self, stream: UnixStream) -> io::Result<()> {
        let free =
            (0..MAX_CLIENTS).filter(|&id| !matches!(self.connections.get(id), Some(Some(_))));
        // What an earlier client has left at a disk that stalls should not count against this one.
        let id = free.min_by_key(|&id| self.requests.accounts[id].pieces);
        let id = id.ok_or_else(|| io::Error::other(format!("{MAX_CLIENTS} are connected")))?;
        let socket = Socket::new(stream)?;
        let interest = socket.interest();
        epoll::add(&self.epoll, &socket, EventData::new_u64(id as u64), interest)?;
        self.connections.resize_with(self.connections.len().max(id + 1), || None);
        let client = Client::new(id, socket);
        self.connections[id] = Some(Connection { client, since: None, interest });
        Ok(())
    }

    fn stall_timeout(&self) -> Duration {
        if self.stopping { STALL_TIMEOUT_WHEN_STOPPING } else { STALL_TIMEOUT }
    }

    fn deadline(&self, now: Instant) -> Instant {
        let waiting = self.connections.iter().flatten().filter_map(|connection| connection.since);
        let stall = waiting.chain(self.no_path_since).min().unwrap_or(now) + self.stall_timeout();
        self.gathers_until.map_or(stall, |until| until.min(stall))
    }

    /// Gives a client its turn, and says whether anything happened.
    fn serve(&mut self, id: usize, now: Instant) -> bool {
        let stall_timeout = self.stall_timeout();
        let Some(Connection { client, since, interest }) = &mut self.connections[id] else {
            return false;
        };
        let outcome = client.exchange(&mut self.requests, !self.stopping).and_then(|has_moved| {
            if *interest != client.socket.interest() {
                *interest = client.socket.interest();
                let token = EventData::new_u64(id as u64);
                epoll::modify(&self.epoll, &client.socket, token, *interest)?;
            }
            Ok(has_moved)
        });
        let account = &self.requests.accounts[id];
        let earlier = since.filter(|_| matches!(outcome, Ok(false)));
        *since = client.waits_for_peer(account).then_some(earlier.unwrap_or(now));
        match outcome {
            Err(error) if error.kind() == io::ErrorKind::InvalidData => {
                tracing::warn!("dropping an NBD client: {error}");
            }
            Err(error) => tracing::debug!("an NBD client left: {error}"),
            Ok(_) if since.is_some_and(|since| now >= since + stall_timeout) => {
                tracing::warn!("dropping an NBD client that has stalled for {stall_timeout:?}");
            }
            Ok(_) if client.is_finished(account) || self.stopping && account.unanswered == 0 => {}
            Ok(has_moved) => return has_moved,
        }
        self.connections[id] = None;
        self.requests.abandon(id);
        true
    }
}
