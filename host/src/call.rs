//! One system call of a program, and what can be done in its name while it waits.

use std::io::IoSliceMut;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use ferrib_hca::ProcessMemory;
use ferrib_hca::ipc::descriptors;
use ferrib_verbs::{Error, ErrorKind};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{RecvFlags, SendFlags};

use crate::Result;
use crate::protocol::{self, MAX_DATA, MESSAGE_LEN, Message};

/// The thread of a program that waits for the outcome of a request.
pub struct Caller<'a> {
    /// Its end of this call's own socket pair.
    pub socket: OwnedFd,
    /// The device file's connection. When that is shut down, nothing more is waited for.
    pub connection: BorrowedFd<'a>,
}

impl Caller<'_> {
    /// Has the thread carry out an order, and returns its answer.
    ///
    /// It is waited for as long as it lives, since it may be under a debugger. That holds up only
    /// its own file, so hold no lock that others need.
    pub fn order<const N: usize>(
        &self,
        kind: u32,
        arguments: [u64; N],
        file: Option<BorrowedFd<'_>>,
    ) -> Result<(u64, Option<OwnedFd>)> {
        send(self.socket.as_fd(), Message::new(kind, 0, arguments), file).or(Err(Errno::IO))?;
        let mut watched = [
            PollFd::new(&self.socket, PollFlags::IN),
            PollFd::new(&self.connection, PollFlags::RDHUP),
        ];
        retry_on_intr(|| poll(&mut watched, None))?;
        let answer = receive(self.socket.as_fd(), RecvFlags::DONTWAIT).ok();
        let answer = answer.filter(|answer| answer.message.kind == kind).ok_or(Errno::IO)?;
        match answer.message.number {
            0 => Ok((answer.message.arguments[0], answer.file)),
            error @ 1..4096 => Err(Errno::from_raw_os_error(error)),
            _ => Err(Errno::IO),
        }
    }

    /// Ends the call.
    pub fn finish(self, outcome: Result<u64>) {
        let error = outcome.err().map_or(0, Errno::raw_os_error);
        let message = Message::new(protocol::RETURN, error, [outcome.unwrap_or(0)]);
        _ = send(self.socket.as_fd(), message, None);
    }
}

/// A system call on a device file that is open.
pub struct Call<'a> {
    pub caller: &'a Caller<'a>,
    pub memory: &'a Arc<ProcessMemory>,
    /// The program's number for the file.
    pub descriptor: i32,
}

impl Call<'_> {
    /// Writes to the program's memory, as `copy_to_user` does.
    pub fn store(&self, address: u64, bytes: &[u8]) -> Result<()> {
        self.memory.write(address, bytes).or(Err(Errno::FAULT))
    }

    /// Reads the program's memory, as `copy_from_user` does.
    pub fn load(&self, address: u64, bytes: &mut [u8]) -> Result<()> {
        self.memory.read(address, bytes).or(Err(Errno::FAULT))
    }

    /// Gives the program a copy of `file`, and returns its number for that.
    pub fn give_file(&self, file: BorrowedFd<'_>) -> Result<i32> {
        Ok(self.caller.order(protocol::KEEP_FILE, [], Some(file))?.0 as i32)
    }

    /// A copy of the file that the program calls `descriptor`.
    pub fn borrow_file(&self, descriptor: i32) -> Result<OwnedFd> {
        self.caller.order(protocol::SEND_FILE, [descriptor as u64], None)?.1.ok_or(Errno::MFILE)
    }
}

/// The number that Linux has for an error. A number is all that the program gets, so the text is
/// logged.
pub fn errno(error: Error) -> Errno {
    if matches!(error.kind(), ErrorKind::InvalidInput | ErrorKind::Unsupported) {
        tracing::info!("{error}");
    } else {
        tracing::warn!("{error}");
    }
    match error.kind() {
        ErrorKind::InvalidInput | ErrorKind::Refused => Errno::INVAL,
        ErrorKind::Unsupported => Errno::OPNOTSUPP,
        ErrorKind::Exhausted | ErrorKind::System => Errno::NOMEM,
        ErrorKind::TimedOut => Errno::TIMEDOUT,
        _ => Errno::IO,
    }
}

/// The number for a thread or for shared pages that the system has refused. The text is logged.
pub fn no_memory(error: std::io::Error) -> Errno {
    tracing::warn!("cannot get memory or a thread for a program: {error}");
    Errno::NOMEM
}

/// A message, and what came with it.
pub struct Received {
    pub message: Message,
    pub data: Vec<u8>,
    pub file: Option<OwnedFd>,
}

/// Fails if the other side has gone, or has sent what is no message.
pub fn receive(socket: BorrowedFd<'_>, flags: RecvFlags) -> Result<Received> {
    let mut head = [0; MESSAGE_LEN];
    let mut data = vec![0; MAX_DATA];
    let mut parts = [IoSliceMut::new(&mut head), IoSliceMut::new(&mut data)];
    let (received, files) = descriptors::receive(socket, &mut parts, flags)?;
    data.truncate(received.bytes.checked_sub(MESSAGE_LEN).ok_or(Errno::PIPE)?);
    let file = files.into_iter().next();
    Ok(Received { message: Message::from_bytes(head), data, file })
}

/// Never blocks: the other side has read all that came before, or is not worth waiting for.
pub fn send(socket: BorrowedFd<'_>, message: Message, file: Option<BorrowedFd<'_>>) -> Result<()> {
    descriptors::send(socket, &message.to_bytes(), file.as_slice(), SendFlags::DONTWAIT)
}
