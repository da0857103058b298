//! One client: passes each request to its layer, and tidies up in order.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::fs::File;
use std::io::Write;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::PathBuf;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};

use ferrib_hca::ipc::{Endpoint, Request, Topic, encode, reply};
use ferrib_mad::MadPort;
use ferrib_verbs::{Error, Port, Result, lock};
use rustix::fs::{MemfdFlags, memfd_create};

use super::temporaries::Temporaries;
use super::verbs::Verbs;
use super::{Shared, logs};
use crate::client::{Call, Notice};
use crate::server::Server;
use crate::status::ProcessStatus;

pub(super) struct Session {
    id: u64,
    pid: u32,
    /// Those of `ferrib run`, and the directory in which they find the owner.
    programs: Option<(Server, OwnedFd)>,
    verbs: Option<Verbs>,
    ports: BTreeMap<u8, PortSession>,
    temporaries: Temporaries,
    shared: Arc<Shared>,
    /// Last, since dropping it tells the client that all is gone.
    endpoint: Arc<Endpoint>,
}

struct PortSession {
    cm: ferrib_cm::internal::Session,
    mad: ferrib_mad::internal::Session,
    addresses: ferrib_verbs::internal::Session,
    port: Port,
}

/// Answers one request.
pub(super) fn answer(session: &Mutex<Session>, request: &mut Request) {
    let mut session = lock(session);
    let endpoint = session.endpoint.clone();
    if request.topic == Topic::Owner && matches!(request.read(), Ok(Call::Status)) {
        // That takes the other sessions' locks, and they may be asking too.
        let id = session.id;
        let clients = session.shared.clients.clone();
        drop(session);
        return match in_file(&encode(&clients.status(id))) {
            Ok(file) => endpoint.answer(request, reply(()), &[file.as_fd()]),
            Err(error) => endpoint.answer(request, Err(Error::system(error)), &[]),
        };
    }
    if request.topic == Topic::Verbs && session.verbs.is_none() {
        let Session { id, shared, .. } = &*session;
        let opened =
            shared.clients.admit(*id).and_then(|()| Verbs::open(*id, shared, endpoint.notifier(0)));
        return match opened.and_then(|verbs| session.verbs.insert(verbs).describe(request)) {
            Ok((description, files)) => endpoint.answer(request, Ok(description), &files),
            Err(error) => endpoint.answer(request, Err(error), &[]),
        };
    }
    let outcome = session.serve(request);
    endpoint.answer(request, outcome, &[]);
}

fn in_file(bytes: &[u8]) -> std::io::Result<File> {
    let mut file = File::from(memfd_create("ferrib-status", MemfdFlags::CLOEXEC)?);
    file.write_all(bytes).map(|()| file)
}

impl Session {
    pub fn new(id: u64, pid: u32, endpoint: Arc<Endpoint>, shared: Arc<Shared>) -> Self {
        let ports = BTreeMap::new();
        let temporaries = Temporaries::default();
        Self { id, pid, programs: None, verbs: None, ports, temporaries, shared, endpoint }
    }

    fn serve(&mut self, request: &mut Request) -> Result<Vec<u8>> {
        if request.topic == Topic::Owner {
            return self.serve_own(request);
        }
        if request.topic != Topic::Verbs {
            self.open_port(request.port)?;
        }
        let verbs = self.verbs.as_mut().ok_or_else(|| Error::invalid("the adapter is not open"))?;
        // On a card, its doorbells would be ahead of whatever it asks next.
        verbs.catch_up();
        match (request.topic, self.ports.get_mut(&request.port)) {
            (Topic::Port, Some(port)) => port.addresses.serve(request, &|name| {
                (self.shared.open)(name, &|| self.shared.clients.is_alone(self.id))
            }),
            (Topic::Mad, Some(port)) => port.mad.serve(request),
            (Topic::Cm, Some(port)) => port.cm.serve(request, &|qpn| verbs.has_qp(qpn)),
            _ => verbs.serve(request),
        }
    }

    fn open_port(&mut self, number: u8) -> Result<&Port> {
        let entry = match self.ports.entry(number) {
            Entry::Occupied(entry) => return Ok(&entry.into_mut().port),
            Entry::Vacant(entry) => entry,
        };
        let port = self.shared.port(number)?;
        let notifier = self.endpoint.notifier(number);
        let mad = MadPort::open(&port).map_err(Error::system)?;
        let session = PortSession {
            cm: ferrib_cm::internal::Session::new(&port, notifier.clone())
                .map_err(Error::system)?,
            mad: ferrib_mad::internal::Session::new(&mad, notifier),
            addresses: ferrib_verbs::internal::Session::new(&port),
            port,
        };
        Ok(&entry.insert(session).port)
    }

    fn serve_own(&mut self, request: &mut Request) -> Result<Vec<u8>> {
        match request.read()? {
            Call::Status => return Err(Error::invalid("that is no request")),
            Call::HeedStop => {
                self.shared.clients.update(self.id, |client| client.heeds_stop = true);
                if self.shared.clients.is_stopping.load(Ordering::SeqCst) {
                    self.endpoint.notifier(0).send(&Notice::Stopping);
                }
            }
            Call::StayResident => crate::resident::lock_own_memory().map_err(Error::system)?,
            Call::RemoveIfDead { id, name } => {
                self.temporaries.add(id, request.take_file()?, name)?
            }
            Call::Spare { id } => self.temporaries.spare(id),
            Call::EndPrograms => self.programs = None,
            Call::ServePrograms { verbosity } => {
                self.programs = None;
                let directory = request.take_file()?;
                let path = PathBuf::from(format!("/proc/self/fd/{}", directory.as_raw_fd()));
                let log = logs::to_client(self.endpoint.notifier(0), verbosity);
                let port = self.open_port(request.port)?;
                let server = tracing::dispatcher::with_default(&log, || Server::start(port, &path));
                self.programs = Some((server.map_err(Error::system)?, directory));
            }
        }
        reply(())
    }

    /// The client and its programs. One that has only asked for the status is left out.
    pub fn status(&self) -> Vec<ProcessStatus> {
        let Some(verbs) = &self.verbs else { return Vec::new() };
        let mut status = ProcessStatus::new(self.pid);
        verbs.report(&mut status);
        for port in self.ports.values() {
            status.connections.extend(port.cm.connections().into_iter().map(Into::into));
            status.services.extend(port.cm.services());
            status.leases += port.mad.leases();
        }
        let programs = self.programs.iter().flat_map(|(server, _)| server.status());
        [status].into_iter().chain(programs).collect()
    }

    /// Destroys its QPs and keys and unmaps its memory, and only then tells peers and the subnet.
    ///
    /// Returns the ports that keep its addresses.
    pub fn end(&mut self) -> Vec<Port> {
        let has_died = self.endpoint.has_died();
        self.programs = None;
        self.verbs.take().into_iter().for_each(|verbs| verbs.end(has_died));
        if has_died {
            self.temporaries.remove_all();
        }
        let end = |PortSession { cm, mad, addresses, .. }| {
            drop((cm, mad));
            addresses.end()
        };
        std::mem::take(&mut self.ports).into_values().filter_map(end).collect()
    }
}
