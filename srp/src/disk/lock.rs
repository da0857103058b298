//! Locks on an image that QEMU honours, and takes itself.
//!
//! Its `file-posix.c` has two bytes for each kind of access. A shared lock on one says that the
//! holder uses that access, and one on the other that it forbids it to others. Everybody first takes
//! its own locks and then looks for others', so of two that race at least one gives way.

use std::fs::{File, TryLockError};
use std::ops::Deref;
use std::os::fd::AsRawFd;
use std::{io, mem};

const USES: libc::off_t = 100;
const FORBIDS: libc::off_t = 200;

const READ: libc::off_t = 0;
const WRITE: libc::off_t = 1;
const RESIZE: libc::off_t = 3;

/// A file that nobody else writes or resizes.
#[derive(Debug)]
pub(super) struct Locked(File);

impl Locked {
    pub fn new(file: File, read_only: bool) -> io::Result<Self> {
        let locked = Self(file);
        lock(&locked, read_only)?;
        Ok(locked)
    }

    /// For a file whose contents are neither read nor written.
    pub fn exempt(file: File) -> Self {
        Self(file)
    }
}

impl Deref for Locked {
    type Target = File;

    fn deref(&self) -> &File {
        &self.0
    }
}

impl Drop for Locked {
    fn drop(&mut self) {
        // Closing would not do while a forked child has a copy of the descriptor.
        _ = fcntl(&self.0, libc::F_OFD_SETLK, libc::F_UNLCK, 0, 0);
    }
}

/// Locks a file until it is closed. An error of kind `ResourceBusy` means that it is in use.
pub(crate) fn lock(file: &File, read_only: bool) -> io::Result<()> {
    // Other programs lock whole files. This lock is not kept, since NFS would put it on every byte.
    match file.try_lock_shared() {
        Ok(()) => file.unlock()?,
        Err(TryLockError::WouldBlock) => return Err(in_use()),
        Err(TryLockError::Error(error)) => return Err(unlockable(&error)),
    }
    let used: &[_] = if read_only { &[READ] } else { &[READ, WRITE] };
    let bytes = |of_used: libc::off_t, of_forbidden: libc::off_t| {
        let forbidden = [WRITE, RESIZE].map(|access| of_forbidden + access);
        used.iter().map(move |access| of_used + access).chain(forbidden)
    };
    for byte in bytes(USES, FORBIDS) {
        match fcntl(file, libc::F_OFD_SETLK, libc::F_RDLCK, byte, 1) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Err(in_use()),
            result => result.map_err(|error| unlockable(&error))?,
        };
    }
    for byte in bytes(FORBIDS, USES) {
        if fcntl(file, libc::F_OFD_GETLK, libc::F_WRLCK, byte, 1)? != libc::F_UNLCK {
            return Err(in_use());
        }
    }
    Ok(())
}

fn in_use() -> io::Error {
    io::Error::new(
        io::ErrorKind::ResourceBusy,
        "it is locked by an SRP target, by QEMU or by another program, and only readers may share \
         a disk; stop that program (`fuser -v FILE` names it)",
    )
}

fn unlockable(error: &io::Error) -> io::Error {
    let cure = "mount its filesystem with locks, if only local ones";
    io::Error::other(format!("it cannot be locked against other writers ({error}); {cure}"))
}

/// Returns the kind of lock that the kernel leaves in the request.
fn fcntl(
    file: &File,
    command: libc::c_int,
    kind: libc::c_int,
    start: libc::off_t,
    len: libc::off_t,
) -> io::Result<libc::c_int> {
    // SAFETY: `flock` holds only integers, so all zeros is valid.
    let mut request: libc::flock = unsafe { mem::zeroed() };
    request.l_type = kind as libc::c_short;
    request.l_start = start;
    request.l_len = len;
    // SAFETY: the descriptor is open, and both commands take a pointer to one `flock`.
    match unsafe { libc::fcntl(file.as_raw_fd(), command, &raw mut request) } {
        0 => Ok(request.l_type.into()),
        _ => Err(io::Error::last_os_error()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_readers_share_a_file_and_a_refusal_leaves_no_lock() {
        let image = tempfile::NamedTempFile::new().unwrap();
        let open = |read_only| Locked::new(image.reopen().unwrap(), read_only);
        for (first, second) in [(false, false), (false, true), (true, false)] {
            let _holder = open(first).unwrap();
            assert_eq!(open(second).unwrap_err().kind(), io::ErrorKind::ResourceBusy);
        }
        let _readers = [open(true).unwrap(), open(true).unwrap()];
    }

    #[test]
    fn the_bytes_are_those_of_qemu_in_both_directions() {
        let image = tempfile::NamedTempFile::new().unwrap();
        let open = |read_only| Locked::new(image.reopen().unwrap(), read_only);
        let is_held = |byte: &libc::off_t| {
            let found = fcntl(image.as_file(), libc::F_OFD_GETLK, libc::F_WRLCK, *byte, 1);
            found.unwrap() != libc::F_UNLCK
        };
        for (read_only, bytes) in [(false, &[100, 101, 201, 203][..]), (true, &[100, 201, 203])] {
            let _ours = open(read_only).unwrap();
            assert_eq!((0..300).filter(is_held).collect::<Vec<_>>(), bytes);
        }
        for (byte, stops_readers) in [(101, true), (103, true), (200, true), (201, false)] {
            let qemu = image.reopen().unwrap();
            fcntl(&qemu, libc::F_OFD_SETLK, libc::F_RDLCK, byte, 1).unwrap();
            assert!(open(false).is_err());
            assert_eq!(open(true).is_err(), stops_readers);
        }
    }

    #[test]
    fn a_lock_on_the_whole_file_is_honoured() {
        let image = tempfile::NamedTempFile::new().unwrap();
        image.as_file().lock().unwrap();
        assert!(Locked::new(image.reopen().unwrap(), true).is_err());
    }
}
