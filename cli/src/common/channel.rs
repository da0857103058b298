//! What a command and the `ferrib up` that runs it say to each other.

use std::ffi::OsString;
use std::io::{self, BufRead, BufReader, IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use ferrib::wire::internal::escape;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};
use serde::{Deserialize, Serialize};

use super::stop::Interrupted;
use super::{Program, Result};

/// The holder's first line, unless it sends one that says why it cannot serve. Every release must
/// start so. Raise the last number when anything else in this file changes.
pub const GREETING: &str = concat!("ferrib ", env!("CARGO_PKG_VERSION"), " protocol 2");
const MAX_GREETING: u64 = 256;
/// Above any command line that the kernel lets through, even spelled out in JSON.
const MAX_MESSAGE: u64 = 16 << 20;
/// Standard input, output and error, the request to stop, the working directory, two namespaces.
pub const FILES: usize = 7;

#[derive(Debug, Serialize, Deserialize)]
pub enum Message {
    /// The caller's first message, after its descriptors.
    Run { arguments: Vec<OsString>, umask: u32, log_filter: Option<String> },
    /// The command may now take this long to stop in order, and the caller waits for it.
    Grace(Duration),
    /// The caller is to run this, in its own session and environment.
    Program(Program),
    /// The answer to `Run` and to `Program`.
    Exit(Result<u8, String>),
    /// The answer to either, if a request to stop has cancelled it.
    Interrupted,
}

impl Message {
    /// The answer that reports `outcome`.
    pub fn from_outcome(outcome: Result<u8>) -> Self {
        match outcome {
            Err(error) if error.is::<Interrupted>() => Self::Interrupted,
            outcome => Self::Exit(outcome.map_err(|error| error.to_string())),
        }
    }
}

pub struct Channel(pub UnixStream);

impl Channel {
    pub fn greet(&self, line: &str) -> io::Result<()> {
        (&self.0).write_all(format!("{line}\n").as_bytes())
    }

    /// The holder's first line, escaped. The holder then waits, so the buffer takes nothing more.
    pub fn greeting(&self) -> io::Result<String> {
        let mut line = Vec::new();
        BufReader::new((&self.0).take(MAX_GREETING)).read_until(b'\n', &mut line)?;
        Ok(escape(line.strip_suffix(b"\n").ok_or(io::ErrorKind::UnexpectedEof)?))
    }

    pub fn send(&self, message: &Message) -> io::Result<()> {
        let body = serde_json::to_vec(message)?;
        (&self.0).write_all(&[&(body.len() as u64).to_ne_bytes(), &*body].concat())
    }

    pub fn receive(&self) -> io::Result<Message> {
        let mut len = [0; 8];
        (&self.0).read_exact(&mut len)?;
        let len = u64::from_ne_bytes(len);
        if len > MAX_MESSAGE {
            return Err(io::ErrorKind::InvalidData.into());
        }
        let mut body = Vec::new();
        (&self.0).take(len).read_to_end(&mut body)?;
        Ok(serde_json::from_slice(&body)?)
    }

    /// Whether the other side has gone. Without blocking.
    pub fn is_closed(&self) -> bool {
        self.is_ready(PollFlags::RDHUP)
    }

    /// Whether the other side has said something, or has gone. Without blocking.
    pub fn is_readable(&self) -> bool {
        self.is_ready(PollFlags::IN)
    }

    fn is_ready(&self, events: PollFlags) -> bool {
        let poll_once = || poll(&mut [PollFd::new(&self.0, events)], Some(&Timespec::default()));
        rustix::io::retry_on_intr(poll_once).is_ok_and(|ready| ready > 0)
    }

    pub fn send_files(&self, files: [BorrowedFd<'_>; FILES]) -> io::Result<()> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(FILES))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&files));
        rustix::net::sendmsg(&self.0, &[IoSlice::new(&[0])], &mut control, SendFlags::NOSIGNAL)?;
        Ok(())
    }

    pub fn receive_files(&self) -> io::Result<[OwnedFd; FILES]> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(FILES))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let flags = RecvFlags::CMSG_CLOEXEC;
        rustix::net::recvmsg(&self.0, &mut [IoSliceMut::new(&mut [0])], &mut control, flags)?;
        let files: Vec<_> = match control.drain().next() {
            Some(RecvAncillaryMessage::ScmRights(files)) => files.collect(),
            _ => Vec::new(),
        };
        files.try_into().map_err(|_| io::Error::other("the caller's descriptors did not come"))
    }
}
