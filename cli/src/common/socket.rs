//! Unix sockets at a path: listening for this user alone, and connecting with a deadline.

use std::fs::{self, Permissions};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

use super::{Result, Temporary};

/// Removes the socket's file when dropped.
pub struct SocketFile {
    _file: Temporary,
}

impl SocketFile {
    /// Listens at `path`, for this user alone. Only a socket that nobody serves is replaced.
    pub fn listen(path: &Path) -> Result<(Self, UnixListener)> {
        Self::bind(path)
            .map_err(|error| format!("cannot listen at {}: {error}", path.display()).into())
    }

    fn bind(path: &Path) -> io::Result<(Self, UnixListener)> {
        let address = SocketAddrUnix::new(path)
            .map_err(|_| io::Error::other("a socket's path can have at most 107 bytes"))?;
        remove_stale(path)?;
        let socket = unconnected()?;
        let ((), _file) = Temporary::create(|| Ok((net::bind(&socket, &address)?, path.into())))?;
        // Before listening, so that there is no moment in which another user could connect.
        fs::set_permissions(path, Permissions::from_mode(0o600))?;
        net::listen(&socket, 64)?;
        Ok((Self { _file }, socket.into()))
    }
}

fn unconnected() -> io::Result<OwnedFd> {
    Ok(net::socket_with(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC, None)?)
}

/// Fails with `WouldBlock` if the server's backlog stays full, as that of a stopped process does.
pub fn connect(path: &Path, patience: Duration) -> io::Result<UnixStream> {
    let socket = unconnected()?;
    set_socket_timeout(&socket, Timeout::Send, Some(patience))?;
    net::connect(&socket, &SocketAddrUnix::new(path)?)?;
    set_socket_timeout(&socket, Timeout::Send, None)?;
    Ok(socket.into())
}

fn remove_stale(path: &Path) -> io::Result<()> {
    let Ok(found) = fs::symlink_metadata(path) else { return Ok(()) };
    if !found.file_type().is_socket() {
        return Err(io::Error::other("something that is no socket is there; choose another path"));
    }
    match connect(path, Duration::from_millis(1)) {
        Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => fs::remove_file(path),
        Err(error) if error.kind() != io::ErrorKind::WouldBlock => Err(error),
        _ => Err(io::Error::other("another process is serving it")),
    }
}

/// The directory of this user's sockets. It is made if need be.
pub fn run_directory() -> Result<PathBuf> {
    ferrib_files::directory::run_directory()
        .map_err(|error| format!("cannot use ferrib's run directory: {error}").into())
}
