//! Answers the shim's requests, and holds IsSM while the issm file is open.

#[cfg(test)]
mod fuzz;

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use ferrib::mad::MadPort;
use ferrib::verbs::internal;
use ferrib::verbs::runtime::Signal;
use ferrib::wire::mad::Class;
use ferrib::wire::mad::smp::Capabilities;
use ferrib::wire::packet::LinkLayer;
use rustix::fs::inotify;

use super::session::Session;
use crate::common::{Result, Temporary};

/// Starts each request.
const VERSION: &str = env!("CARGO_PKG_VERSION");
const MAX_REQUEST: u64 = 256;
const MAX_SESSIONS: usize = 256;
/// The shim sends its line at once.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Server {
    port: MadPort,
    directory: Temporary,
    listener: UnixListener,
    sessions: BTreeMap<u64, Session>,
    last_session: u64,
    /// Raised when a program closes a port.
    closed: Arc<Signal>,
    issm_events: OwnedFd,
    issm_holders: u32,
    /// Whether a program has ever held the issm file.
    was_manager: bool,
    is_sa_silent: Arc<AtomicBool>,
}

impl Server {
    pub fn start(port: MadPort) -> Result<Self> {
        Self::set_up(port)
            .map_err(|error| format!("cannot make a socket for the program: {error}").into())
    }

    fn set_up(port: MadPort) -> std::io::Result<Self> {
        let mut builder = tempfile::Builder::new();
        builder.prefix("ferrib-").permissions(PermissionsExt::from_mode(0o700));
        // A socket's path is short, and TMPDIR may not be.
        let temporary = Some(std::env::temp_dir()).filter(|path| path.as_os_str().len() < 80);
        let ((), directory) = Temporary::create(|| {
            let directory = builder
                .tempdir_in(temporary.unwrap_or("/tmp".into()))
                .or_else(|error| builder.tempdir_in("/dev/shm").map_err(|_| error))?;
            Ok(((), directory.keep()))
        })?;
        let listener = UnixListener::bind(directory.path().join("socket"))?;
        listener.set_nonblocking(true)?;
        let issm = directory.path().join("issm");
        std::fs::File::create(&issm)?;
        let issm_events =
            inotify::init(inotify::CreateFlags::CLOEXEC | inotify::CreateFlags::NONBLOCK)?;
        inotify::add_watch(
            &issm_events,
            issm,
            inotify::WatchFlags::OPEN | inotify::WatchFlags::CLOSE,
        )?;
        let sessions = BTreeMap::new();
        Ok(Self {
            port,
            directory,
            listener,
            sessions,
            last_session: 0,
            closed: Arc::new(Signal::new()?),
            issm_events,
            issm_holders: 0,
            was_manager: false,
            is_sa_silent: Arc::default(),
        })
    }

    pub fn directory(&self) -> &Path {
        self.directory.path()
    }

    /// Whether a program has acted as a subnet manager.
    pub fn was_manager(&self) -> bool {
        self.was_manager
    }

    /// Whether the programs' last request to the subnet administrator went unanswered.
    pub fn is_sa_silent(&self) -> bool {
        self.is_sa_silent.load(Ordering::Relaxed)
    }

    pub fn serve_until(&mut self, ended: &Signal) {
        let runtime = self.port.port().device().runtime().clone();
        while !ended.clear() {
            let fds = [&self.listener as &dyn AsFd, &self.issm_events, &*self.closed, ended];
            runtime.wait(&fds.map(AsFd::as_fd), runtime.deadline(Duration::MAX));
            self.step();
        }
    }

    fn step(&mut self) {
        self.read_issm_events();
        self.closed.clear();
        self.sessions.retain(|_, session| session.is_open());
        if let Ok((stream, _)) = self.listener.accept() {
            self.respond(&stream);
        }
    }

    /// Reads one request, and writes one line back.
    fn respond(&mut self, mut stream: &UnixStream) {
        let answer = match self.execute(stream) {
            Ok(fields) => format!("ok\t{fields}\n"),
            Err(error) => format!("{error}\n"),
        };
        _ = stream.write_all(answer.as_bytes());
    }

    fn read_issm_events(&mut self) {
        let mut holders = self.issm_holders;
        let mut buffer = [MaybeUninit::uninit(); 1024];
        let mut events = inotify::Reader::new(&self.issm_events, &mut buffer);
        while let Ok(event) = events.next() {
            let opened = event.events().contains(inotify::ReadFlags::OPEN);
            self.was_manager |= opened;
            holders = if opened { holders + 1 } else { holders.saturating_sub(1) };
        }
        self.set_issm_holders(holders);
    }

    fn set_issm_holders(&mut self, holders: u32) {
        let flag = |holders| if holders > 0 { Capabilities::SM } else { Capabilities::empty() };
        let old = flag(self.issm_holders);
        let new = flag(holders);
        self.issm_holders = holders;
        if old == new {
            return;
        }
        if let Err(error) = internal::set_capabilities(self.port.port(), new, old) {
            tracing::warn!("{error}");
        }
    }

    fn execute(&mut self, stream: &UnixStream) -> Result<String> {
        stream.set_read_timeout(Some(REQUEST_TIMEOUT))?;
        let mut line = String::new();
        BufReader::new(stream.take(MAX_REQUEST)).read_line(&mut line)?;
        stream.set_read_timeout(None)?;
        let mut words = line.split_whitespace();
        if words.next() != Some(VERSION) {
            let cure = "take the other release's library out of LD_PRELOAD";
            return Err(format!("this `ferrib run` is version {VERSION}; {cure}").into());
        }
        match words.collect::<Vec<_>>()[..] {
            ["describe"] => self.describe(),
            ["open"] if self.sessions.len() >= MAX_SESSIONS => {
                Err(format!("the port is open {MAX_SESSIONS} times already").into())
            }
            ["open"] => {
                self.last_session += 1;
                self.sessions.insert(
                    self.last_session,
                    Session::start(
                        &self.port,
                        stream,
                        self.closed.clone(),
                        self.is_sa_silent.clone(),
                    )?,
                );
                Ok(self.last_session.to_string())
            }
            ["register", session, class, oui, methods] => {
                let class = Class::new(class.parse()?);
                Ok(self
                    .session(session)?
                    .register(class, oui.parse()?, methods.parse()?)?
                    .to_string())
            }
            ["unregister", session, agent] => {
                self.session(session)?.unregister(agent.parse()?).map(|()| String::new())
            }
            _ => Err("that is no request".into()),
        }
    }

    fn session(&mut self, id: &str) -> Result<&mut Session> {
        Ok(self.sessions.get_mut(&id.parse()?).ok_or("the port is not open")?)
    }

    fn describe(&self) -> Result<String> {
        let port = self.port.port();
        let device = port.device().attributes();
        let attributes = port.attributes()?;
        let numbers: [(&str, u64); 13] = [
            ("port", attributes.number.into()),
            ("lid", attributes.lid.get().into()),
            ("lmc", attributes.lmc.into()),
            ("sm_lid", attributes.sm_lid.get().into()),
            ("sm_sl", attributes.sm_sl.into()),
            ("state", attributes.state.get().into()),
            ("physical_state", attributes.physical_state.get().into()),
            ("gbps", (attributes.rate.and_then(|rate| rate.mbps()).unwrap_or(0) / 1000).into()),
            ("capabilities", attributes.capabilities.bits().into()),
            ("gid_prefix", port.gid(0)?.prefix()),
            ("guid", attributes.guid.get()),
            ("node_guid", device.node_guid.get()),
            ("system_guid", device.system_guid.get()),
        ];
        let pkeys: Vec<_> = port.pkeys()?.iter().map(|pkey| pkey.get().to_string()).collect();
        let layer =
            if attributes.link_layer == LinkLayer::Ethernet { "Ethernet" } else { "InfiniBand" };
        let texts = [
            format!("pkeys={}", pkeys.join(" ")),
            format!("link_layer={layer}"),
            format!("firmware={}", device.firmware_version),
            format!("model=MT{}", device.device_id),
        ];
        let numbers = numbers.map(|(key, value)| format!("{key}={value}"));
        Ok([&numbers[..], &texts[..]].concat().join("\t"))
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.set_issm_holders(0);
    }
}
