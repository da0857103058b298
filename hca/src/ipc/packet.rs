//! The packets between an owner and a client.

use std::io::IoSliceMut;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::io::{Errno, Result};
use rustix::net::{RecvFlags, SendFlags};

use super::descriptors;

/// Whatever may be longer goes in a file.
const MAX_LEN: usize = 16 << 10;

pub(super) fn send(
    socket: impl AsFd,
    bytes: &[u8],
    files: &[BorrowedFd<'_>],
    flags: SendFlags,
) -> Result<()> {
    if bytes.len() > MAX_LEN {
        return Err(Errno::MSGSIZE);
    }
    descriptors::send(socket, bytes, files, flags)
}

/// Fails with `PIPE` once the other side has gone. Descriptors are missing if there was no room.
pub(super) fn receive(socket: impl AsFd, flags: RecvFlags) -> Result<(Vec<u8>, Vec<OwnedFd>)> {
    let mut bytes = [0; MAX_LEN];
    let (received, files) =
        descriptors::receive(socket, &mut [IoSliceMut::new(&mut bytes)], flags)?;
    let len = received.bytes;
    if len == 0 { Err(Errno::PIPE) } else { Ok((bytes[..len].to_vec(), files)) }
}
