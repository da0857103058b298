//! What the `ferrib` program asks of an adapter's owner, beyond what the library does.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use ferrib_hca::ipc::{self, Connection};
use ferrib_hca::messages;
use ferrib_verbs::internal::services::{self, Service, ServiceHandle};
use ferrib_verbs::{Device, Error, Event, Port, Result, internal};
use rustix::fs::{Mode, OFlags};
use tracing::Level;
use tracing::level_filters::LevelFilter;

use crate::server::Server;
use crate::status::ProcessStatus;

messages! {
    pub(crate) enum Call in Owner {
        /// A file comes with the reply, and has a [`ProcessStatus`] for each other client.
        Status,
        /// The client will leave when it hears that the owner is stopping.
        HeedStop,
        StayResident,
        /// The directory that has `name` comes with this.
        RemoveIfDead { id: u64, name: Vec<u8> },
        Spare { id: u64 },
        /// The directory in which programs will look for the owner comes with this.
        ServePrograms { verbosity: u8 },
        EndPrograms,
    }
}

messages! {
    pub(crate) enum Notice in Owner {
        Stopping,
        /// About the client's programs.
        Log { verbosity: u8, line: String },
    }
}

const LEVELS: [Level; 5] = [Level::ERROR, Level::WARN, Level::INFO, Level::DEBUG, Level::TRACE];

pub(crate) fn verbosity_of(level: Level) -> u8 {
    LEVELS.iter().filter(|&&other| other < level).count() as u8
}

/// The owner's other clients, and their programs.
pub fn status(owner: &Connection) -> Result<Vec<ProcessStatus>> {
    let ((), files) = owner.call_with(0, &Call::Status, None)?;
    let read = || {
        let mut file = File::from(files.into_iter().next().ok_or(rustix::io::Errno::MFILE)?);
        let mut bytes = Vec::new();
        file.rewind()?;
        file.read_to_end(&mut bytes)?;
        ipc::decode(&bytes).ok_or_else(|| io::Error::other("it makes no sense"))
    };
    read().map_err(|error| Error::system(error).during("reading the status"))
}

/// Has the owner remove `path` if this process dies, until [`spare`] is called with the same `id`.
pub fn remove_if_dead(owner: &Connection, id: u64, path: &Path) -> Result<()> {
    let name = path.file_name().unwrap_or_default().as_bytes().to_vec();
    let directory = open_directory(path.parent().unwrap_or(path))?;
    owner.call_with::<()>(0, &Call::RemoveIfDead { id, name }, Some(directory.as_fd())).map(drop)
}

/// Undoes [`remove_if_dead`].
pub fn spare(owner: &Connection, id: u64) {
    _ = owner.call::<()>(0, &Call::Spare { id });
}

/// Locks this process's memory, and that of `owners`.
pub fn lock_memory(owners: &[Arc<Connection>]) -> Result<()> {
    crate::resident::lock_own_memory().map_err(Error::system)?;
    owners.iter().try_for_each(|owner| owner.call(0, &Call::StayResident))
}

fn open_directory(path: &Path) -> Result<OwnedFd> {
    let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
    rustix::fs::open(path, flags, Mode::empty()).map_err(Error::system)
}

/// Why a client must leave.
#[derive(Clone, Debug)]
pub enum Dismissal {
    /// The owner has been asked to stop, and waits for it.
    Stopping,
    /// The owner or its adapter has gone.
    Lost(Error),
}

/// Calls `dismiss` on the control task, which it must not block, until the handle is dropped.
///
/// The process must then drop the device soon. One that this process holds has no such thing.
pub fn follow_owner(
    device: &Device,
    dismiss: impl Fn(Dismissal) + Send + 'static,
) -> Result<Option<ServiceHandle>> {
    let Some(owner) = internal::owner(device) else { return Ok(None) };
    let follower = services::start(device, Follower(Box::new(dismiss)));
    owner.call::<()>(0, &Call::HeedStop).map(|()| Some(follower))
}

struct Follower(Box<dyn Fn(Dismissal) + Send>);

impl Service for Follower {
    fn step(&mut self, _now: Instant) -> Option<Instant> {
        None
    }

    fn on_event(&mut self, event: &Event, _now: Instant) {
        if let Event::Fatal(error) = event {
            self.0(Dismissal::Lost(error.clone()));
        }
    }

    fn on_notice(&mut self, notice: &ipc::Notice, _now: Instant) {
        match notice.read(0) {
            Some(Notice::Stopping) => self.0(Dismissal::Stopping),
            Some(Notice::Log { verbosity: 0, line }) => tracing::error!("{line}"),
            Some(Notice::Log { verbosity: 1, line }) => tracing::warn!("{line}"),
            Some(Notice::Log { verbosity: 2, line }) => tracing::info!("{line}"),
            Some(Notice::Log { verbosity: 3, line }) => tracing::debug!("{line}"),
            Some(Notice::Log { line, .. }) => tracing::trace!("{line}"),
            None => {}
        }
    }
}

/// Has a port served to the programs that have [the library](crate::Library) preloaded: by this
/// process, or by the adapter's owner.
///
/// Dropping it destroys all that they have made, and their calls fail from then on.
pub struct Programs {
    _server: Option<Server>,
    owner: Option<Arc<Connection>>,
}

impl Programs {
    /// They find the server in `directory`, which only this user must be able to enter.
    pub fn serve(port: &Port, directory: &Path) -> Result<Self> {
        let Some(owner) = internal::owner(port.device()) else {
            let server = Server::start(port, directory).map_err(Error::system)?;
            return Ok(Self { _server: Some(server), owner: None });
        };
        let verbosity = LevelFilter::current().into_level().map_or(0, verbosity_of);
        let directory = open_directory(directory)?;
        let call = Call::ServePrograms { verbosity };
        owner.call_with::<()>(port.number(), &call, Some(directory.as_fd()))?;
        Ok(Self { _server: None, owner: Some(owner.clone()) })
    }
}

impl Drop for Programs {
    fn drop(&mut self) {
        self.owner.iter().for_each(|owner| _ = owner.call::<()>(0, &Call::EndPrograms));
    }
}
