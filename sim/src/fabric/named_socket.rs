//! How one user's processes find a fabric by name.

use std::fs::{self, File, TryLockError};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use ferrib_files::directory::{RunDirectoryError, run_directory, run_directory_path};
use ferrib_runtime::Runtime;
use rustix::io::Errno;
use rustix::net::{self, SocketAddrUnix};
use rustix::process::geteuid;

use super::control::Socket;
use super::error::Cause;
use super::naming;

fn socket_path(fabric: &str) -> Result<(PathBuf, SocketAddrUnix), Cause> {
    naming::check(fabric)?;
    let path = run_directory()?.join(format!("{fabric}.fabric"));
    match SocketAddrUnix::new(&path) {
        Ok(address) => Ok((path, address)),
        Err(_) => Err(RunDirectoryError::new(path, "is too long for a socket").into()),
    }
}

/// Connects to the switch of a running fabric.
pub(super) fn connect(fabric: &str) -> Result<Socket, Cause> {
    let socket = Socket::unconnected()?;
    match net::connect(&socket, &socket_path(fabric)?.1) {
        Ok(()) => Ok(socket),
        Err(Errno::NOENT | Errno::CONNREFUSED) => Err(Cause::NotRunning(fabric.to_owned())),
        Err(Errno::AGAIN) => Err(Cause::Silent),
        Err(error) => Err(error.into()),
    }
}

/// The same for a node that may have been started together with its fabric, as in a script.
pub(super) fn connect_once_started(runtime: &Runtime, fabric: &str) -> Result<Socket, Cause> {
    const START_TIMEOUT: Duration = Duration::from_secs(1);
    const INTERVAL: Duration = Duration::from_millis(10);
    let deadline = runtime.deadline(START_TIMEOUT);
    loop {
        match connect(fabric) {
            Err(Cause::NotRunning(_)) if runtime.now() < deadline => runtime.sleep(INTERVAL),
            outcome => return outcome,
        }
    }
}

/// The same for a node that waits for its fabric, and must not bring back a deleted directory.
pub(super) fn reconnect(fabric: &str) -> Result<Socket, Cause> {
    if run_directory_path().exists() {
        connect(fabric)
    } else {
        Err(Cause::NotRunning(fabric.into()))
    }
}

/// A fabric's claim to its name. The claim is a file lock, which ends with the process.
pub(super) struct Listener {
    socket: Socket,
    path: PathBuf,
    _lock: File,
}

impl Listener {
    pub fn bind(fabric: &str) -> Result<Self, Cause> {
        let (path, address) = socket_path(fabric)?;
        let lock = lock(&path.with_extension("lock"))?;
        let listener = Self { socket: Socket::unconnected()?, path, _lock: lock };
        // A socket that is there now was left by a fabric that died.
        _ = fs::remove_file(&listener.path);
        net::bind(&listener.socket, &address)?;
        net::listen(&listener.socket, 512)?;
        Ok(listener)
    }

    /// The next connection from this user. Those of others, root included, are closed.
    pub fn accept(&self) -> io::Result<Option<Socket>> {
        loop {
            let socket = match net::accept_with(&self.socket, Socket::FLAGS) {
                Err(Errno::AGAIN) => return Ok(None),
                other => other?,
            };
            if ferrib_hca::ipc::peer_credentials(socket.as_fd())?.uid == geteuid().as_raw() {
                return Ok(Some(Socket(socket)));
            }
        }
    }
}

fn lock(path: &Path) -> Result<File, Cause> {
    loop {
        let file = File::create(path)?;
        file.try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => Cause::Running,
            TryLockError::Error(error) => error.into(),
        })?;
        // The last holder may have removed the file between our opening and our locking it.
        if file.metadata()?.nlink() > 0 {
            return Ok(file);
        }
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        _ = fs::remove_file(&self.path);
        _ = fs::remove_file(self.path.with_extension("lock"));
    }
}
