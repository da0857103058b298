//! How one user's processes find a fabric by name.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use rustix::io::Errno;
use rustix::net::{self, SocketAddrUnix};
use rustix::process::geteuid;

use super::control::Socket;
use super::error::{Cause, FabricError};
use super::naming;

pub(super) const DIRECTORY_VARIABLE: &str = "FERRIB_RUN_DIR";

/// The directory of this user's sockets, which nobody else can enter. It is made if need be.
pub fn run_directory() -> Result<PathBuf, FabricError> {
    FabricError::during("use ferrib's run directory", directory)
}

/// Not `TMPDIR`, `HOME` or `XDG_RUNTIME_DIR`: those differ between one user's processes.
fn directory_path() -> PathBuf {
    let chosen = std::env::var_os(DIRECTORY_VARIABLE).filter(|path| !path.is_empty());
    chosen.map_or_else(usual_directory, PathBuf::from)
}

fn directory() -> Result<PathBuf, Cause> {
    let path = directory_path();
    make_private(&path).map_err(|problem| Cause::Directory { path: path.clone(), problem })?;
    Ok(path)
}

fn usual_directory() -> PathBuf {
    let read_only = rustix::fs::access("/tmp", rustix::fs::Access::WRITE_OK).is_err();
    format!("{}/ferrib-{}", if read_only { "/dev/shm" } else { "/tmp" }, outer_uid()).into()
}

fn make_private(path: &Path) -> Result<(), String> {
    match DirBuilder::new().mode(0o700).create(path) {
        Err(error) if error.kind() != io::ErrorKind::AlreadyExists => {
            return Err(format!("cannot be made: {error}"));
        }
        _ => {}
    }
    let found = fs::symlink_metadata(path).map_err(|error| format!("cannot be read: {error}"))?;
    if !found.is_dir() {
        Err("is not a directory".into())
    } else if found.uid() != geteuid().as_raw() {
        Err(format!("belongs to user {}", found.uid()))
    } else if found.mode() & 0o077 != 0 {
        Err(format!("is open to other users (mode {:o}, not 700)", found.mode() & 0o777))
    } else {
        Ok(())
    }
}

/// Who this user is outside its user namespace, so that `unshare -rn` finds the same fabrics.
fn outer_uid() -> u64 {
    let uid = u64::from(geteuid().as_raw());
    let map = fs::read_to_string("/proc/self/uid_map").unwrap_or_default();
    let outer = map.lines().find_map(|line| {
        let mut fields = line.split_whitespace().map(|field| field.parse::<u64>().ok());
        let (inside, outside, count) = (fields.next()??, fields.next()??, fields.next()??);
        uid.checked_sub(inside).filter(|offset| *offset < count).map(|offset| outside + offset)
    });
    outer.unwrap_or(uid)
}

fn socket_path(fabric: &str) -> Result<(PathBuf, SocketAddrUnix), Cause> {
    naming::check(fabric)?;
    let path = directory()?.join(format!("{fabric}.fabric"));
    match SocketAddrUnix::new(&path) {
        Ok(address) => Ok((path, address)),
        Err(_) => Err(Cause::Directory { path, problem: "is too long for a socket".into() }),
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

/// The same for a node that waits for its fabric, and must not bring back a deleted directory.
pub(super) fn reconnect(fabric: &str) -> Result<Socket, Cause> {
    if directory_path().exists() { connect(fabric) } else { Err(Cause::NotRunning(fabric.into())) }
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
            if peer_uid(socket.as_fd())? == geteuid().as_raw() {
                return Ok(Some(Socket(socket)));
            }
        }
    }
}

/// By libc, since rustix cannot hold the process ID of 0 that a peer in another namespace has.
fn peer_uid(socket: BorrowedFd<'_>) -> io::Result<u32> {
    let mut peer = libc::ucred { pid: 0, uid: u32::MAX, gid: u32::MAX };
    let mut len = size_of_val(&peer) as libc::socklen_t;
    let (fd, value) = (std::os::fd::AsRawFd::as_raw_fd(&socket), (&raw mut peer).cast());
    // SAFETY: `value` points to a `ucred` of `len` bytes, which is what SO_PEERCRED writes.
    match unsafe { libc::getsockopt(fd, libc::SOL_SOCKET, libc::SO_PEERCRED, value, &mut len) } {
        0 => Ok(peer.uid),
        _ => Err(io::Error::last_os_error()),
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

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[test]
    fn a_directory_that_others_can_enter_or_redirect_is_refused() {
        let parent = tempfile::tempdir().unwrap();
        let (path, link) = (parent.path().join("run"), parent.path().join("link"));
        assert_eq!(make_private(&path), Ok(()));
        std::os::unix::fs::symlink(&path, &link).unwrap();
        assert_eq!(make_private(&link), Err("is not a directory".into()));
        fs::set_permissions(&path, fs::Permissions::from_mode(0o755)).unwrap();
        assert!(make_private(&path).unwrap_err().contains("mode 755"));
    }
}
