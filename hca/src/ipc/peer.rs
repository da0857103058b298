//! Who is at the other end of a Unix socket.

use std::os::fd::{AsRawFd, BorrowedFd};

/// By libc, since rustix cannot hold the process ID of 0 that a peer in another namespace has.
pub fn peer_credentials(socket: BorrowedFd<'_>) -> std::io::Result<libc::ucred> {
    let mut peer = libc::ucred { pid: 0, uid: u32::MAX, gid: u32::MAX };
    let mut len = size_of_val(&peer) as libc::socklen_t;
    let fd = socket.as_raw_fd();
    let value = (&raw mut peer).cast();
    // SAFETY: `value` points to a `ucred` of `len` bytes, which is what SO_PEERCRED writes.
    match unsafe { libc::getsockopt(fd, libc::SOL_SOCKET, libc::SO_PEERCRED, value, &mut len) } {
        0 => Ok(peer),
        _ => Err(std::io::Error::last_os_error()),
    }
}
