//! The owner's end of a client's connection. It never waits for the client to read.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex, OnceLock, Weak};

use ferrib_runtime::Signal;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{
    AddressFamily, RecvFlags, SendFlags, Shutdown, SocketFlags, SocketType, shutdown, socketpair,
};
use rustix::process::{Pid, PidfdFlags, pidfd_open};

use super::{Codec, GOODBYE, GREETING, Message, Notice, Topic, decode, encode, packet};
use crate::{Error, Result, lock};

/// With so many notices unread, a client loses those that a wire could lose too.
const CONGESTED: usize = 8192;
/// With so many it is ended. A client within its limits has fewer to hear of.
const OVERFLOWING: usize = 1 << 17;

/// One client, as the owner talks to it.
///
/// Dropping it tells the client that the adapter can reach none of its memory any more.
pub struct Endpoint {
    stream: UnixStream,
    requests: OwnedFd,
    notices: OwnedFd,
    /// Readable once the client has died. Its sockets stay open while a child of it lives.
    process: Option<OwnedFd>,
    /// The notices for which the socket had no room.
    backlog: Mutex<VecDeque<Vec<u8>>>,
    backlog_began: Signal,
    /// Why the owner has ended it.
    reason: OnceLock<String>,
}

/// A client's request.
pub struct Request {
    /// The layer that it is for.
    pub topic: Topic,
    /// The port that it is about, or 0 for the device.
    pub port: u8,
    wants_reply: bool,
    body: Vec<u8>,
    file: Option<OwnedFd>,
}

impl Request {
    /// What it says.
    pub fn read<M: Message>(&self) -> Result<M> {
        decode(&self.body).ok_or_else(|| Error::invalid("that is no request"))
    }

    /// The descriptor that has come with it.
    pub fn take_file(&mut self) -> Result<OwnedFd> {
        self.file.take().ok_or_else(|| {
            Error::system("the adapter's owner has got no descriptor; raise its `ulimit -n`")
        })
    }
}

/// The bytes of a successful reply.
pub fn reply(value: impl Codec) -> Result<Vec<u8>> {
    Ok(encode(&value))
}

impl Endpoint {
    /// Greets the client that has connected. Its `pid` is 0 if this namespace has none for it.
    pub fn greet(stream: UnixStream, pid: u32) -> io::Result<Arc<Self>> {
        let pair =
            || socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None);
        let parts = (|| io::Result::Ok((pair()?, pair()?, Signal::new()?)))();
        let ((requests, theirs), (notices, their_notices), backlog_began) =
            parts.inspect_err(|error| {
                Self::refuse(&stream, &format!("{error}; raise its `ulimit -n`"))
            })?;
        let line = format!("{GREETING}\n");
        let files = [theirs.as_fd(), their_notices.as_fd()];
        packet::send(&stream, line.as_bytes(), &files, SendFlags::DONTWAIT)?;
        let backlog = Mutex::default();
        Ok(Arc::new(Self {
            stream,
            requests,
            notices,
            process: Pid::from_raw(pid as i32)
                .and_then(|it| pidfd_open(it, PidfdFlags::empty()).ok()),
            backlog,
            backlog_began,
            reason: OnceLock::new(),
        }))
    }

    /// Tells a client, in place of the greeting, why it is not served.
    pub fn refuse(stream: &UnixStream, why: &str) {
        _ = packet::send(stream, format!("{why}\n").as_bytes(), &[], SendFlags::DONTWAIT);
    }

    /// Sleeps until the next request, and passes notices on meanwhile. `None` is the end.
    pub fn next_request(&self) -> Option<Request> {
        loop {
            let room = if self.flush() { PollFlags::empty() } else { PollFlags::OUT };
            let mut watched = [
                PollFd::new(&self.requests, PollFlags::IN),
                PollFd::new(&self.notices, room),
                PollFd::new(&self.backlog_began, PollFlags::IN),
                self.death(),
            ];
            retry_on_intr(|| poll(&mut watched, None)).ok()?;
            if self.reason.get().is_some() {
                return None;
            }
            if !watched[2].revents().is_empty() {
                self.backlog_began.clear();
            }
            match packet::receive(&self.requests, RecvFlags::DONTWAIT) {
                Ok((bytes, files)) => {
                    let mut body = &bytes[..];
                    let Some((topic, (port, wants_reply))) = Codec::take(&mut body) else {
                        let is_goodbye = bytes == GOODBYE;
                        self.end(if is_goodbye { "goodbye" } else { "that is no request" }.into());
                        return None;
                    };
                    let file = files.into_iter().next();
                    return Some(Request { topic, port, wants_reply, body: body.to_vec(), file });
                }
                Err(Errno::AGAIN)
                    if !watched[1].revents().contains(PollFlags::HUP)
                        && watched[3].revents().is_empty() => {}
                Err(_) => return shutdown(&self.requests, Shutdown::Both).ok().and(None),
            }
        }
    }

    /// Answers `request`, if it wants that.
    pub fn answer(&self, request: &Request, outcome: Result<Vec<u8>>, files: &[BorrowedFd<'_>]) {
        let bytes = match outcome {
            Err(error) if !request.wants_reply => return tracing::debug!("{error}"),
            _ if !request.wants_reply => return,
            Ok(value) => [encode(&Result::<()>::Ok(())), value].concat(),
            Err(error) => encode(&Result::<()>::Err(error)),
        };
        match packet::send(&self.requests, &bytes, files, SendFlags::DONTWAIT) {
            // Whether it has said goodbye is still to be read.
            Ok(()) | Err(Errno::PIPE | Errno::CONNRESET) => {}
            Err(error) => self.end(format!("it could not answer: {error}")),
        }
    }

    /// Makes [`next_request`](Self::next_request) return `None`. The first reason counts.
    pub fn end(&self, reason: String) {
        _ = self.reason.set(reason);
        _ = shutdown(&self.requests, Shutdown::Both);
    }

    /// Whether the client has gone without a word. Otherwise its process may live on.
    pub fn has_died(&self) -> bool {
        self.has_ended() && self.reason.get().is_none()
    }

    /// Whether the client has gone, or has been ended.
    pub fn has_ended(&self) -> bool {
        let mut watched = [PollFd::new(&self.requests, PollFlags::RDHUP), self.death()];
        poll(&mut watched, Some(&Timespec::default())).is_ok_and(|ready| ready > 0)
    }

    fn death(&self) -> PollFd<'_> {
        match &self.process {
            Some(process) => PollFd::new(process, PollFlags::IN),
            None => PollFd::new(&self.requests, PollFlags::RDHUP),
        }
    }

    /// What sends notices about `port`, or with 0 about the device.
    pub fn notifier(self: &Arc<Self>, port: u8) -> Notifier {
        Notifier { endpoint: Arc::downgrade(self), port }
    }

    /// Returns whether no notice is left.
    fn flush(&self) -> bool {
        let mut backlog = lock(&self.backlog);
        while backlog.pop_front_if(|notice| self.try_send(notice)).is_some() {}
        if backlog.is_empty() {
            backlog.shrink_to(CONGESTED / 8);
        }
        backlog.is_empty()
    }

    /// Returns `false` if it must wait for room.
    fn try_send(&self, notice: &[u8]) -> bool {
        packet::send(&self.notices, notice, &[], SendFlags::DONTWAIT) != Err(Errno::AGAIN)
    }

    fn notify(&self, notice: Vec<u8>) {
        let mut backlog = lock(&self.backlog);
        if backlog.is_empty() {
            if self.try_send(&notice) {
                return;
            }
            self.backlog_began.raise();
        }
        if backlog.len() < OVERFLOWING {
            backlog.push_back(notice);
        } else {
            self.end(format!("this process left {OVERFLOWING} of its notices unread"));
        }
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        Self::refuse(&self.stream, self.reason.get().map_or("it has let go", String::as_str));
    }
}

/// Sends one client notices, in order, from any thread and under any lock.
#[derive(Clone)]
pub struct Notifier {
    endpoint: Weak<Endpoint>,
    port: u8,
}

impl Notifier {
    /// Sends one that must not be lost.
    pub fn send<M: Message>(&self, message: &M) {
        let notice = Notice { topic: M::TOPIC, port: self.port, body: encode(message) };
        self.endpoint.upgrade().inspect(|endpoint| endpoint.notify(encode(&notice)));
    }

    /// Sends one unless the client [is congested](Self::is_congested).
    pub fn offer(&self, message: &impl Message) {
        if !self.is_congested() {
            self.send(message);
        }
    }

    /// Whether the client has left many notices unread, or has gone.
    pub fn is_congested(&self) -> bool {
        self.endpoint.upgrade().is_none_or(|endpoint| lock(&endpoint.backlog).len() >= CONGESTED)
    }
}
