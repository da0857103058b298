//! Accepts programs' connections, and answers each open device file on a thread of its own.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::thread::{Builder, JoinHandle};
use std::time::{Duration, Instant};

use ferrib_hca::ProcessMemory;
use ferrib_verbs::runtime::{Runtime, Signal, Task, TaskHandle, Watch};
use ferrib_verbs::{Port, lock};
use rustix::io::Errno;
use rustix::net::{
    AddressFamily, RecvFlags, Shutdown, SocketAddrUnix, SocketFlags, SocketType, accept_with, bind,
    listen, shutdown, socket_with,
};

use crate::call::{self, Call, Caller, Received};
use crate::status::{self, ProcessStatus};
use crate::{Result, protocol, sysfs, ucma, uverbs};

/// How many device files the programs can have open together.
const MAX_FILES: usize = 4096;
const STACK: usize = 256 << 10;
/// How soon to try again when there was no descriptor for a connection.
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

/// What an open device file does with the system calls on it. Dropping it is the last `close`.
pub(crate) trait DeviceFile {
    fn write(&mut self, call: &Call<'_>, bytes: &[u8]) -> Result<()>;

    /// Returns the address.
    fn mmap(&mut self, _call: &Call<'_>, _offset: u64, _len: u64) -> Result<u64> {
        Err(Errno::NODEV)
    }

    /// The program is about to unmap these pages.
    fn munmap(&mut self, _address: u64, _len: u64) {}

    /// Whether any of these bytes is in a registered page.
    fn is_registered(&self, _address: u64, _len: u64) -> bool {
        false
    }

    fn reporter(&self) -> Reporter;
}

/// Adds what a file has to its process's status, from any thread.
pub(crate) type Reporter = Box<dyn Fn(&mut ProcessStatus) + Send>;

/// The reporters of the open files, by process and by the descriptor of the file's connection.
type Reporters = Mutex<BTreeMap<(u32, RawFd), Reporter>>;

/// What the open files of each device have in common.
struct Devices {
    port: Port,
    sysfs: sysfs::Tree,
    verbs: Arc<uverbs::Adapter>,
    reporters: Arc<Reporters>,
}

impl Devices {
    fn open(
        &self,
        call: &Call<'_>,
        device: u64,
        connection: &Arc<OwnedFd>,
    ) -> Result<Box<dyn DeviceFile>> {
        match device {
            protocol::VERBS => Ok(Box::new(uverbs::File::new(&self.verbs))),
            protocol::CM => Ok(Box::new(ucma::File::open(&self.port, call, connection)?)),
            _ => Err(Errno::NODEV),
        }
    }
}

/// Serves a port to the programs that have [the library](crate::Library) preloaded.
///
/// Dropping it destroys all that they have made, and their calls fail from then on.
pub(crate) struct Server {
    _listener: TaskHandle,
    reporters: Arc<Reporters>,
}

impl Server {
    /// Listens in `directory`, which only this user must be able to enter.
    pub fn start(port: &Port, directory: &Path) -> io::Result<Self> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket = socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, flags, None)?;
        bind(&socket, &SocketAddrUnix::new(directory.join(protocol::SOCKET))?)?;
        listen(&socket, MAX_FILES as i32)?;
        let reporters = Arc::<Reporters>::default();
        let listener = Listener {
            socket,
            is_paused: false,
            devices: Arc::new(Devices {
                port: port.clone(),
                sysfs: sysfs::Tree::new(port, directory)?,
                verbs: uverbs::Adapter::new(port),
                reporters: reporters.clone(),
            }),
            files: Vec::new(),
            closed: Arc::new(Signal::new()?),
        };
        Ok(Self { _listener: Runtime::system().spawn("ferrib-host", listener)?, reporters })
    }

    /// Each program that has a device file open.
    pub fn status(&self) -> Vec<ProcessStatus> {
        let mut programs = BTreeMap::new();
        for (&(pid, _), report) in lock(&self.reporters).iter() {
            report(programs.entry(pid).or_insert_with(|| ProcessStatus::new(pid)));
        }
        programs.into_values().collect()
    }
}

struct Listener {
    socket: OwnedFd,
    /// Whether the last connection could not be accepted.
    is_paused: bool,
    devices: Arc<Devices>,
    files: Vec<OpenFile>,
    /// Raised by a file's thread as it ends.
    closed: Arc<Signal>,
}

/// Dropping it closes the file.
struct OpenFile {
    connection: Arc<OwnedFd>,
    thread: Option<JoinHandle<()>>,
}

impl Drop for OpenFile {
    fn drop(&mut self) {
        _ = shutdown(&self.connection, Shutdown::Both);
        _ = self.thread.take().map(JoinHandle::join);
    }
}

impl Listener {
    fn accept(&mut self) -> io::Result<()> {
        let connection = Arc::new(accept_with(&self.socket, SocketFlags::CLOEXEC)?);
        if self.files.len() >= MAX_FILES {
            return Err(io::Error::other(format!("{MAX_FILES} are open already")));
        }
        let served = Arc::clone(&connection);
        let devices = Arc::clone(&self.devices);
        let closed = Arc::clone(&self.closed);
        let log = tracing::dispatcher::get_default(Clone::clone);
        let thread =
            Builder::new().name("ferrib-file".into()).stack_size(STACK).spawn(move || {
                let _log = tracing::dispatcher::set_default(&log);
                serve(&devices, &served);
                _ = shutdown(&served, Shutdown::Both);
                drop(served);
                closed.raise();
            })?;
        self.files.push(OpenFile { connection, thread: Some(thread) });
        Ok(())
    }
}

impl Task for Listener {
    fn step(&mut self, now: Instant) -> Option<Instant> {
        if self.closed.clear() {
            self.files.retain(|file| Arc::strong_count(&file.connection) > 1);
        }
        let failure = self.accept().err().filter(|it| it.kind() != io::ErrorKind::WouldBlock);
        if let Some(error) = failure.as_ref().filter(|_| !self.is_paused) {
            tracing::warn!("a program cannot open a device file: {error}");
        }
        self.is_paused = failure.is_some();
        self.is_paused.then(|| now + ACCEPT_RETRY)
    }

    fn watch<'a>(&'a self, watch: &mut Watch<'a>) {
        watch.readable(self.closed.as_fd());
        if !self.is_paused {
            watch.readable(self.socket.as_fd());
        }
    }
}

/// Answers the system calls on one connection, until it is closed or makes no sense.
fn serve(devices: &Devices, connection: &Arc<OwnedFd>) {
    let name = (status::peer_pid(connection.as_fd()), connection.as_raw_fd());
    let mut open = None;
    while let Ok(Received { message, data, file }) =
        call::receive(connection.as_fd(), RecvFlags::empty())
    {
        let Some(socket) = file else {
            tracing::warn!("a program's call is lost, for want of a descriptor; raise `ulimit -n`");
            continue;
        };
        let caller = Caller { socket, connection: connection.as_fd() };
        let [first, second, ..] = message.arguments;
        let outcome = match &mut open {
            None if message.kind == protocol::OPEN => {
                memory_of(&caller, first, devices.port.device().runtime()).and_then(|memory| {
                    let call =
                        Call { caller: &caller, memory: &memory, descriptor: message.number };
                    let file = devices.open(&call, second, connection)?;
                    lock(&devices.reporters).insert(name, file.reporter());
                    open = Some((file, memory));
                    Ok(0)
                })
            }
            None if message.kind == protocol::REFRESH => {
                let refreshed =
                    devices.sysfs.refresh(OsStr::from_bytes(&data).as_ref(), first != 0);
                refreshed
                    .inspect_err(|error| tracing::warn!("{error}"))
                    .map(|()| 0)
                    .or(Err(Errno::IO))
            }
            None => Err(Errno::BADF),
            Some((file, memory)) => {
                let call = Call { caller: &caller, memory, descriptor: message.number };
                match message.kind {
                    protocol::WRITE => file.write(&call, &data).map(|()| 0),
                    protocol::MMAP => file.mmap(&call, first, second),
                    protocol::MUNMAP => {
                        file.munmap(first, second);
                        Ok(0)
                    }
                    protocol::IS_REGISTERED => Ok(file.is_registered(first, second).into()),
                    _ => Err(Errno::INVAL),
                }
            }
        };
        caller.finish(outcome);
    }
    lock(&devices.reporters).remove(&name);
}

/// The memory of a program that is opening a file, and whose library is of `version`.
fn memory_of(caller: &Caller<'_>, version: u64, runtime: &Runtime) -> Result<Arc<ProcessMemory>> {
    // Neither the kernel nor AddressSanitizer puts anything in these 32 TiB by itself.
    let marker = 0x2000_0000_0000 | runtime.random() & 0x1fff_ffff_0000;
    if version != protocol::VERSION.into() {
        tracing::warn!("a program has another release's library; take that out of LD_PRELOAD");
        return Err(Errno::PROTO);
    }
    let (marker, file) = caller.order(protocol::SEND_MEMORY, [marker], None).inspect_err(|error| {
        tracing::warn!(
            "a program cannot open /proc/thread-self/mem: {error}. It needs /proc, must be readable, \
             and must not have changed its user"
        );
    })?;
    let memory = ProcessMemory::new(file.ok_or(Errno::MFILE)?.into());
    let pid = status::peer_pid(caller.connection);
    Ok(Arc::new(if marker == 0 { memory } else { memory.with_marker(pid, marker) }))
}
