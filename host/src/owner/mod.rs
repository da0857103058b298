//! Holds an adapter for other processes that are linked with ferrib: what `ferrib up` is made of.
//!
//! Each client has a thread here, which answers its requests and never waits for it. Whatever it
//! makes is kept in its session, and goes with that. [`ferrib_hca::ipc`] has the protocol.
//!
//! | Module | Job |
//! |---|---|
//! | `session` | One client: passes each request to its layer, and tidies up in order |
//! | `verbs`, `memory` | Its objects, and the memory that it has mapped |
//! | `events` | Takes the adapter's events to the clients |
//! | `capabilities` | What the clients together tell the subnet that a port can do |
//! | `temporaries` | Files that are removed if a client dies |
//! | `logs` | Takes what is logged about a client's programs to that client |

mod capabilities;
mod events;
mod logs;
mod memory;
mod session;
mod temporaries;
mod verbs;

use std::collections::{BTreeMap, btree_map};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Condvar, Mutex, PoisonError, Weak};
use std::thread::Builder;
use std::time::{Duration, Instant};

use ferrib_hca::ipc::Endpoint;
use ferrib_mad::MadPort;
use ferrib_mad::ping::Responder;
use ferrib_verbs::internal::Opener;
use ferrib_verbs::internal::services::{self, ServiceHandle};
use ferrib_verbs::runtime::{Runtime, Task, TaskHandle, Watch};
use ferrib_verbs::{Device, Error, ErrorKind, Port, Result, lock};

use self::capabilities::Capabilities;
use self::events::Routes;
use self::session::Session;
pub use self::temporaries::remove_if_same;
use crate::client::Notice;
use crate::status::{ProcessStatus, peer_pid};

/// Later ones are turned away.
const MAX_CLIENTS: usize = 128;
/// With room for `ferrib status`, which opens nothing.
const MAX_CONNECTIONS: usize = MAX_CLIENTS + 16;
const STACK: usize = 512 << 10;
/// How long a new client waits for what dead ones have held.
const TEARDOWN_TIMEOUT: Duration = Duration::from_secs(5);
/// How soon to try again when there was no descriptor for a connection.
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

/// Serves an adapter to clients. Dropping it destroys all that they have made, and tells them so.
pub struct Owner {
    listener: Option<TaskHandle>,
    clients: Arc<Clients>,
    _shared: Arc<Shared>,
}

/// What all sessions have in common.
struct Shared {
    _router: ServiceHandle,
    routes: Routes,
    capabilities: Capabilities,
    /// Their agents outlive each client, to finish what it has begun. By number.
    ports: Mutex<BTreeMap<u8, (Port, Responder)>>,
    open: Box<Opener>,
    clients: Arc<Clients>,
    device: Device,
}

/// It keeps no device, so that the last session to end does not tear that down.
#[derive(Default)]
struct Clients {
    all: Mutex<BTreeMap<u64, Client>>,
    changed: Condvar,
    is_stopping: AtomicBool,
}

#[derive(Default)]
struct Client {
    endpoint: Weak<Endpoint>,
    session: Weak<Mutex<Session>>,
    /// Whether it has promised to leave when it is told that the owner is stopping.
    heeds_stop: bool,
    has_opened: bool,
    /// Whether all is gone but its IP addresses.
    is_cleared: bool,
}

impl Owner {
    /// Serves the adapter of `ports` to whoever connects to `listener`. Only this user must be able to.
    ///
    /// `open` sets a port up as the name says by which a client has opened it.
    pub fn start(ports: &[Port], listener: UnixListener, open: Box<Opener>) -> Result<Self> {
        let device = ports.first().ok_or_else(|| Error::invalid("name a port"))?.device();
        let routes = Routes::default();
        let clients = Arc::<Clients>::default();
        let shared = Arc::new(Shared {
            _router: services::start(device, routes.clone()),
            routes,
            capabilities: Capabilities::default(),
            ports: Mutex::default(),
            open,
            clients: clients.clone(),
            device: device.clone(),
        });
        ports.iter().try_for_each(|port| shared.port(port.number()).map(drop))?;
        let start = || {
            listener.set_nonblocking(true)?;
            let task = Listener { listener, is_paused: false, last: 0, shared: shared.clone() };
            Runtime::system().spawn("ferrib-owner", task)
        };
        Ok(Self { listener: Some(start().map_err(Error::system)?), clients, _shared: shared })
    }

    /// Takes no more clients, and asks those that there are to leave.
    pub fn ask_to_leave(&mut self) {
        self.listener = None;
        self.clients.is_stopping.store(true, Ordering::SeqCst);
        self.clients.endpoints().iter().for_each(|it| it.notifier(0).send(&Notice::Stopping));
    }

    /// Waits for those that have promised to, and returns how many of them are left.
    pub fn wait_for_clients(&self, deadline: Instant) -> usize {
        self.clients.wait_until_none(deadline, |_, client| client.heeds_stop)
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        self.listener = None;
        self.clients.is_stopping.store(true, Ordering::SeqCst);
        self.clients.endpoints().iter().for_each(|it| it.end("it has been stopped".into()));
        self.clients
            .wait_until_none(Runtime::system().deadline(Duration::from_secs(60)), |_, _| true);
    }
}

impl Shared {
    /// A port whose MADs are served, and its connections.
    fn port(&self, number: u8) -> Result<Port> {
        if let btree_map::Entry::Vacant(entry) = lock(&self.ports).entry(number) {
            let port = self.device.port(number)?;
            let mad = MadPort::open(&port).map_err(Error::system)?;
            ferrib_cm::internal::start(&port).map_err(Error::system)?;
            entry.insert((port, Responder::start(&mad).map_err(Error::system)?));
        }
        self.device.port(number)
    }
}

impl Clients {
    fn endpoints(&self) -> Vec<Arc<Endpoint>> {
        lock(&self.all).values().filter_map(|client| client.endpoint.upgrade()).collect()
    }

    /// Returns how many clients are still `such`.
    fn wait_until_none(&self, deadline: Instant, such: impl Fn(u64, &Client) -> bool) -> usize {
        let count = |all: &BTreeMap<_, _>| all.iter().filter(|(id, it)| such(**id, it)).count();
        let timeout = deadline.saturating_duration_since(Instant::now());
        let waited = self.changed.wait_timeout_while(lock(&self.all), timeout, |it| count(it) > 0);
        count(&waited.unwrap_or_else(PoisonError::into_inner).0)
    }

    fn update(&self, id: u64, change: impl FnOnce(&mut Client)) {
        lock(&self.all).entry(id).and_modify(change);
        self.changed.notify_all();
    }

    /// Counts a connection as a client, if there is room.
    fn admit(&self, id: u64) -> Result<()> {
        let mut all = lock(&self.all);
        if others(&all, id) >= MAX_CLIENTS {
            let text = format!("it has {MAX_CLIENTS} clients already; stop one");
            return Err(Error::new(ErrorKind::Exhausted, text));
        }
        all.entry(id).and_modify(|client| client.has_opened = true);
        Ok(())
    }

    /// Waits while any dead client is `such`. Whoever kills a process and starts another expects
    /// the first to be gone.
    fn wait_for_the_dead(&self, such: impl Fn(&Client) -> bool) {
        let has_ended = |it: &Client| it.endpoint.upgrade().is_some_and(|it| it.has_ended());
        let dead =
            Vec::from_iter(lock(&self.all).iter().filter(|it| has_ended(it.1)).map(|it| *it.0));
        let deadline = Runtime::system().deadline(TEARDOWN_TIMEOUT);
        self.wait_until_none(deadline, |id, client| dead.contains(&id) && such(client));
    }

    /// Once the dead are wholly gone.
    fn is_alone(&self, id: u64) -> bool {
        self.wait_for_the_dead(|_| true);
        others(&lock(&self.all), id) == 0
    }

    /// All but the one that asks.
    fn status(&self, asker: u64) -> Vec<ProcessStatus> {
        let all = lock(&self.all);
        let others = all.iter().filter(|(id, _)| **id != asker);
        let sessions = Vec::from_iter(others.map(|(_, client)| client.session.clone()));
        drop(all);
        sessions.iter().filter_map(Weak::upgrade).flat_map(|it| lock(&it).status()).collect()
    }
}

/// How many clients there are beside `id`.
fn others(all: &BTreeMap<u64, Client>, id: u64) -> usize {
    all.iter().filter(|(other, it)| **other != id && it.has_opened && !it.is_cleared).count()
}

struct Listener {
    listener: UnixListener,
    /// Whether the last connection could not be accepted.
    is_paused: bool,
    last: u64,
    shared: Arc<Shared>,
}

impl Listener {
    fn admit(&mut self, stream: UnixStream) {
        let clients = &self.shared.clients;
        let mut all = lock(&clients.all);
        if all.len() >= MAX_CONNECTIONS {
            let why = format!("it has {MAX_CONNECTIONS} connections already; stop a client");
            return Endpoint::refuse(&stream, &why);
        }
        self.last += 1;
        all.insert(self.last, Client::default());
        drop(all);
        let entry = Entry { id: self.last, clients: clients.clone() };
        let shared = self.shared.clone();
        let log = tracing::dispatcher::get_default(Clone::clone);
        let serve = move || {
            let entry = entry;
            tracing::dispatcher::with_default(&log, || serve(entry.id, stream, shared));
        };
        if let Err(error) =
            Builder::new().name("ferrib-client".into()).stack_size(STACK).spawn(serve)
        {
            tracing::warn!("cannot start a thread for a client: {error}");
        }
    }
}

impl Task for Listener {
    fn step(&mut self, now: Instant) -> Option<Instant> {
        let accepted = self.listener.accept().map(|(stream, _)| self.admit(stream));
        let failure = accepted.err().filter(|it| it.kind() != io::ErrorKind::WouldBlock);
        if let Some(error) = failure.as_ref().filter(|_| !self.is_paused) {
            tracing::warn!("a client cannot connect: {error}");
        }
        self.is_paused = failure.is_some();
        self.is_paused.then(|| now + ACCEPT_RETRY)
    }

    fn watch<'a>(&'a self, watch: &mut Watch<'a>) {
        if !self.is_paused {
            watch.readable(self.listener.as_fd());
        }
    }
}

/// A client's place among all, which it gives up even after a panic.
struct Entry {
    id: u64,
    clients: Arc<Clients>,
}

impl Drop for Entry {
    fn drop(&mut self) {
        lock(&self.clients.all).remove(&self.id);
        self.clients.changed.notify_all();
    }
}

fn serve(id: u64, stream: UnixStream, shared: Arc<Shared>) {
    let clients = shared.clients.clone();
    clients.wait_for_the_dead(|client| !client.is_cleared);
    let pid = peer_pid(stream.as_fd());
    let Ok(endpoint) = Endpoint::greet(stream, pid) else { return };
    let session = Arc::new(Mutex::new(Session::new(id, pid, endpoint.clone(), shared)));
    clients.update(id, |client| {
        client.endpoint = Arc::downgrade(&endpoint);
        client.session = Arc::downgrade(&session);
    });
    if clients.is_stopping.load(Ordering::SeqCst) {
        endpoint.end("it is stopping".into());
    }
    while let Some(mut request) = endpoint.next_request() {
        session::answer(&session, &mut request);
    }
    // Here, even if another thread is just asking for its status.
    let addresses = lock(&session).end();
    clients.update(id, |client| client.is_cleared = true);
    drop(addresses);
}
