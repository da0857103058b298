//! The messages between the switch and those connected to it, and the socket that carries them.

use std::io::{self, IoSliceMut};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use ferrib_hca::ipc::descriptors;
use ferrib_runtime::Runtime;
use ferrib_wire::packet::LinkLayer;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};

use super::error::Cause;
use super::ring::MAX_PACKET;

/// Names the messages and the layouts of all shared memory. Raise it when any of them changes.
/// Every message starts with it, in every version.
pub(super) const VERSION: u16 = 4;

const MAX_MESSAGE: usize = MAX_PACKET + 64;
/// How long a switch may take to answer.
pub(super) const TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Debug, PartialEq)]
pub(super) enum Message {
    /// Plug in a node with this name.
    Join(String),
    /// Pull or plug this node's cable.
    Cable { node: String, plugged: bool },
    /// Send a copy of every packet.
    Listen,
    /// The node has turned its transmitter on or off.
    Enable(bool),
    /// Make a ring from this node to that port.
    Connect(u8),
    /// Refuse, with the reason, if something keeps this node's port from being active.
    Diagnose(String),

    /// Answers `Join`, with the tables, the node's waker, the switch's, and rings to and from it.
    Welcome { port: u8, layer: LinkLayer },
    /// Answers `Cable`, `Listen` and `Diagnose`.
    Done(LinkLayer),
    /// Answers any request with why it failed.
    Refused(String),
    /// The node's link has gone up or down.
    Carrier(bool),
    /// Answers `Connect`, with the ring and that port's waker.
    TxRing(u8),
    /// That port will send on this ring, and has this waker.
    RxRing(u8),
    /// The node at that port has left.
    Gone(u8),
    /// A packet for a listener, with its time since 1970 and how many before it were skipped.
    Packet { time: Duration, skipped: u32, bytes: Vec<u8> },
    /// The fabric is stopping, and a listener has had all its packets but the last `skipped`.
    End { skipped: u32 },
}

impl Message {
    pub fn emit(&self) -> Vec<u8> {
        let code = |layer: &LinkLayer| u8::from(*layer == LinkLayer::Ethernet);
        let body = match self {
            Self::Join(node) => [&[0], node.as_bytes()].concat(),
            Self::Cable { node, plugged } => [&[1, (*plugged).into()], node.as_bytes()].concat(),
            Self::Listen => vec![2],
            Self::Enable(on) => vec![3, (*on).into()],
            Self::Connect(port) => vec![4, *port],
            Self::Welcome { port, layer } => vec![5, *port, code(layer)],
            Self::Done(layer) => vec![6, code(layer)],
            Self::Refused(why) => [&[7], why.as_bytes()].concat(),
            Self::Carrier(up) => vec![8, (*up).into()],
            Self::TxRing(port) => vec![9, *port],
            Self::RxRing(port) => vec![10, *port],
            Self::Gone(port) => vec![11, *port],
            Self::Packet { time, skipped, bytes } => {
                let nanos = (time.as_nanos() as u64).to_le_bytes();
                [&[12], &nanos[..], &skipped.to_le_bytes(), bytes].concat()
            }
            Self::End { skipped } => [&[13], &skipped.to_le_bytes()[..]].concat(),
            Self::Diagnose(node) => [&[14], node.as_bytes()].concat(),
        };
        [&VERSION.to_le_bytes(), &body[..]].concat()
    }

    fn parse(body: &[u8]) -> Option<Self> {
        let text = |bytes: &[u8]| String::from_utf8(bytes.to_vec()).ok();
        let layer = |code| if code == 0 { LinkLayer::InfiniBand } else { LinkLayer::Ethernet };
        Some(match *body {
            [0, ref node @ ..] => Self::Join(text(node)?),
            [1, plugged, ref node @ ..] => Self::Cable { node: text(node)?, plugged: plugged != 0 },
            [2] => Self::Listen,
            [3, on] => Self::Enable(on != 0),
            [4, port] => Self::Connect(port),
            [5, port, code] => Self::Welcome { port, layer: layer(code) },
            [6, code] => Self::Done(layer(code)),
            [7, ref why @ ..] => Self::Refused(ferrib_wire::internal::escape(why)),
            [8, up] => Self::Carrier(up != 0),
            [9, port] => Self::TxRing(port),
            [10, port] => Self::RxRing(port),
            [11, port] => Self::Gone(port),
            [12, ref rest @ ..] => {
                let (nanos, rest) = rest.split_first_chunk()?;
                let (skipped, bytes) = rest.split_first_chunk()?;
                let time = Duration::from_nanos(u64::from_le_bytes(*nanos));
                Self::Packet { time, skipped: u32::from_le_bytes(*skipped), bytes: bytes.to_vec() }
            }
            [13, a, b, c, d] => Self::End { skipped: u32::from_le_bytes([a, b, c, d]) },
            [14, ref node @ ..] => Self::Diagnose(text(node)?),
            _ => return None,
        })
    }
}

/// A message, and the descriptors that came with it.
pub(super) type Received = (Message, Vec<OwnedFd>);

/// One end of a connection with a switch. It never blocks.
#[derive(Debug)]
pub(super) struct Socket(pub OwnedFd);

impl Socket {
    pub const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

    pub fn unconnected() -> io::Result<Self> {
        Ok(Self(net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, Self::FLAGS, None)?))
    }

    pub fn pair() -> io::Result<(Self, Self)> {
        let (a, b) =
            net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, Self::FLAGS, None)?;
        Ok((Self(a), Self(b)))
    }

    pub fn send(&self, message: &Message, files: &[BorrowedFd<'_>]) -> io::Result<()> {
        self.send_bytes(&message.emit(), files)
    }

    pub fn send_bytes(&self, bytes: &[u8], files: &[BorrowedFd<'_>]) -> io::Result<()> {
        Ok(descriptors::send(self, bytes, files, SendFlags::empty())?)
    }

    /// The next message, if one has come.
    pub fn receive(&self) -> Result<Option<Received>, Cause> {
        let mut bytes = [0; MAX_MESSAGE];
        let buffers = &mut [IoSliceMut::new(&mut bytes)];
        let (len, files) = match descriptors::receive(self, buffers, RecvFlags::empty()) {
            Ok((received, files)) => (received.bytes, files),
            Err(Errno::AGAIN) => return Ok(None),
            Err(Errno::CONNRESET) => return Err(Cause::Closed),
            Err(error) => return Err(error.into()),
        };
        let (version, body) = bytes[..len].split_first_chunk().ok_or(Cause::Closed)?;
        match u16::from_le_bytes(*version) {
            VERSION => Ok(Some((Message::parse(body).ok_or(Cause::Garbled)?, files))),
            theirs => Err(Cause::Version(theirs)),
        }
    }

    /// Whether the other end has been closed, even if its last messages are still unread.
    pub fn is_closed(&self) -> bool {
        let mut probe = [PollFd::new(self, PollFlags::empty())];
        poll(&mut probe, Some(&Timespec::default())).is_ok_and(|ready| ready > 0)
    }

    /// Sends a request and waits for its answer.
    pub fn ask(
        &self,
        runtime: &Runtime,
        request: &Message,
        timeout: Duration,
    ) -> Result<Received, Cause> {
        self.send(request, &[])?;
        let deadline = runtime.deadline(timeout);
        loop {
            match self.receive()? {
                Some((Message::Refused(why), _)) => return Err(Cause::Refused(why)),
                Some(received) => return Ok(received),
                None if runtime.wait(&[self.as_fd()], deadline) => {}
                None => return Err(Cause::Silent),
            }
        }
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// The `N` descriptors of a message. The kernel leaves out those that the process has no room for.
pub(super) fn files<const N: usize>(files: Vec<OwnedFd>) -> io::Result<[OwnedFd; N]> {
    files.try_into().map_err(|_| Errno::MFILE.into())
}
