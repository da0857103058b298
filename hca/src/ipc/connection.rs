//! A client's end of its connection to the owner.

use std::fmt;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use ferrib_runtime::Signal;
use ferrib_wire::internal::escape;
use rustix::io::{Errno, retry_on_intr};
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::net::{
    AddressFamily, RecvFlags, SendFlags, Shutdown, SocketAddrUnix, SocketFlags, SocketType,
    connect, shutdown, socket_with,
};
use rustix::process::{Pid, getpid};

use super::{Codec, GOODBYE, GREETING, Message, Notice, decode, packet};
use crate::{Error, ErrorKind, Result, lock};

/// Longer than the owner waits for its firmware. It has as long to destroy what we have made.
const CALL_TIMEOUT: Duration = Duration::from_secs(70);

/// How a connection has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Parting {
    /// The owner has destroyed all that we made.
    Released,
    /// It has died without doing so.
    Died,
    /// It does not answer.
    Silent,
}

/// Keeps the adapter out of our memory, if the owner has not.
type CutOff = Box<dyn Fn(Parting) + Send + Sync>;

/// The way to the owner. Any thread may use it, and requests are answered in turn.
///
/// No request waits for the fabric or for another client, so one may be made under a lock.
pub struct Connection {
    adapter: String,
    /// The process that has connected. A child of `fork` has the sockets too, and leaves them alone.
    opener: Pid,
    stream: OwnedFd,
    requests: OwnedFd,
    /// Held from a request to its reply.
    turn: Mutex<()>,
    notices: OwnedFd,
    cut_off: OnceLock<CutOff>,
    /// Set only once the adapter can reach none of our memory.
    failure: OnceLock<Error>,
    failed: Signal,
}

impl Connection {
    /// Connects to the owner of `adapter`, if one listens at `path`. It has `patience` to answer.
    pub fn open(path: &Path, adapter: &str, patience: Duration) -> Result<Option<Arc<Self>>> {
        let Ok(address) = SocketAddrUnix::new(path) else { return Ok(None) };
        let greet = || {
            let stream =
                socket_with(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
            set_timeouts(&stream, patience)?;
            match retry_on_intr(|| connect(&stream, &address)) {
                Err(Errno::AGAIN) => Err(Errno::AGAIN),
                Err(_) => Ok(None),
                Ok(()) => Ok(Some((packet::receive(&stream, RecvFlags::empty())?, stream))),
            }
        };
        let problem = match greet() {
            Ok(None) => return Ok(None),
            Ok(Some(((line, files), stream))) => match escape(line.trim_ascii_end()) {
                line if line == GREETING => match Self::new(adapter, stream, files) {
                    Ok(connection) => return Ok(Some(Arc::new(connection))),
                    Err(error) => format!("{error}; check `ulimit -n`"),
                },
                other if other.starts_with("ferrib ") => {
                    format!("it is {other}, and this is {GREETING}. Use one release for both")
                }
                refusal => refusal,
            },
            Err(Errno::AGAIN) => format!(
                "it gave no answer in {patience:?}. Is its process stopped, or still opening the adapter?"
            ),
            Err(Errno::PIPE | Errno::CONNRESET) => "it ended before it answered".to_owned(),
            Err(error) => error.to_string(),
        };
        Err(Error::system(format_args!("cannot use {}: {problem}", owner_of(adapter))))
    }

    fn new(adapter: &str, stream: OwnedFd, files: Vec<OwnedFd>) -> io::Result<Self> {
        let [requests, notices] = files.try_into().or(Err(Errno::MFILE))?;
        set_timeouts(&requests, CALL_TIMEOUT)?;
        set_timeouts(&stream, CALL_TIMEOUT)?;
        Ok(Self {
            adapter: adapter.to_owned(),
            opener: getpid(),
            stream,
            requests,
            turn: Mutex::default(),
            notices,
            cut_off: OnceLock::new(),
            failure: OnceLock::new(),
            failed: Signal::new()?,
        })
    }

    /// The adapter's name.
    pub fn adapter(&self) -> &str {
        &self.adapter
    }

    /// The owner, for messages.
    pub fn owner(&self) -> String {
        owner_of(&self.adapter)
    }

    /// Makes a request about `port`, or with 0 about the device, and returns the reply.
    pub fn call<R: Codec>(&self, port: u8, request: &impl Message) -> Result<R> {
        Ok(self.call_with(port, request, None)?.0)
    }

    /// The same, with descriptors.
    pub fn call_with<R: Codec>(
        &self,
        port: u8,
        request: &impl Message,
        file: Option<BorrowedFd<'_>>,
    ) -> Result<(R, Vec<OwnedFd>)> {
        let turn = lock(&self.turn);
        self.send(port, request, true, file)?;
        let reply = packet::receive(&self.requests, RecvFlags::empty());
        let (bytes, files) = reply.map_err(|error| self.lose(error))?;
        drop(turn);
        let reply: Result<R> =
            decode(&bytes).ok_or_else(|| self.fail("its owner's answer makes no sense"))?;
        Ok((reply?, files))
    }

    /// Makes a request that has no reply. A failure shows in [`check`](Self::check).
    pub fn post(&self, port: u8, request: &impl Message) {
        _ = self.send(port, request, false, None);
    }

    fn send<M: Message>(
        &self,
        port: u8,
        request: &M,
        wants_reply: bool,
        file: Option<BorrowedFd<'_>>,
    ) -> Result<()> {
        self.check_process()?;
        let mut bytes = super::encode(&(M::TOPIC, (port, wants_reply)));
        request.put(&mut bytes);
        match packet::send(&self.requests, &bytes, file.as_slice(), SendFlags::empty()) {
            Ok(()) => Ok(()),
            Err(error @ (Errno::MSGSIZE | Errno::TOOMANYREFS)) if wants_reply => {
                Err(Error::system(format_args!("cannot ask {}: {error}", self.owner())))
            }
            Err(error) => Err(self.lose(error)),
        }
    }

    fn check_process(&self) -> Result<()> {
        if getpid() == self.opener {
            return Ok(());
        }
        let adapter = &self.adapter;
        Err(Error::invalid(format_args!("the child of a fork must open {adapter} for itself")))
    }

    /// The next notice, if one has come.
    pub(crate) fn next_notice(&self) -> Option<Notice> {
        self.failed.clear();
        self.check().ok()?;
        match packet::receive(&self.notices, RecvFlags::DONTWAIT) {
            Ok((bytes, _)) => decode(&bytes),
            Err(Errno::AGAIN) => None,
            Err(error) => Err(self.lose(error)).ok(),
        }
    }

    /// What is readable when [`next_notice`](Self::next_notice) is due.
    pub(crate) fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        let notices = self.check().is_ok().then(|| self.notices.as_fd());
        notices.into_iter().chain([self.failed.as_fd()]).collect()
    }

    pub(crate) fn set_cut_off(&self, cut_off: CutOff) {
        _ = self.cut_off.set(cut_off);
    }

    /// Fails with the cause once the connection has ended.
    pub fn check(&self) -> Result<()> {
        self.failure.get().map_or(Ok(()), |failure| Err(failure.clone()))
    }

    /// Gives the adapter up, and returns the error that every call gives from now on.
    pub fn fail(&self, cause: impl fmt::Display) -> Error {
        self.end(|_| format!("{} has failed, and must be opened again: {cause}", self.adapter))
    }

    fn lose(&self, error: Errno) -> Error {
        if error == Errno::AGAIN {
            // It has had its time.
            _ = rustix::io::ioctl_fionbio(&self.stream, true);
        }
        self.end(|reason| {
            let reason = match (error, reason) {
                (Errno::AGAIN, _) => format!("it gave no answer in {CALL_TIMEOUT:?}"),
                (_, Some(reason)) => reason,
                (_, None) => "its process has ended".to_owned(),
            };
            format!("lost {}: {reason}", self.owner())
        })
    }

    /// `describe` gets the owner's last words, if it had any.
    pub(crate) fn end(&self, describe: impl FnOnce(Option<String>) -> String) -> Error {
        if let Err(error) = self.check_process() {
            return error;
        }
        let failure = self.failure.get_or_init(|| {
            _ = packet::send(&self.requests, GOODBYE, &[], SendFlags::DONTWAIT);
            _ = shutdown(&self.requests, Shutdown::Both);
            let farewell = packet::receive(&self.stream, RecvFlags::empty());
            let parting = match farewell {
                Ok(_) => Parting::Released,
                Err(Errno::PIPE) => Parting::Died,
                Err(_) => Parting::Silent,
            };
            self.cut_off.get().inspect(|cut_off| cut_off(parting));
            let reason = farewell.ok().map(|(line, _)| escape(line.trim_ascii_end()));
            Error::new(ErrorKind::DeviceFailed, describe(reason))
        });
        self.failed.raise();
        failure.clone()
    }
}

fn owner_of(adapter: &str) -> String {
    format!("the `ferrib up` that holds {adapter}")
}

fn set_timeouts(socket: &OwnedFd, timeout: Duration) -> rustix::io::Result<()> {
    set_socket_timeout(socket, Timeout::Send, Some(timeout))?;
    set_socket_timeout(socket, Timeout::Recv, Some(timeout))
}
