//! A connection as a stream of bytes.

mod transport;
mod window;

use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, ready};
use std::{fmt, io};

use ferrib_verbs::{Access, Port, QueuePair, RemoteBuffer, internal, lock};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::sync::Notify;
use tokio::task::coop;
use transport::{Poller, Shared, State};
use window::RING_LEN;

use crate::endpoint::{Queues, no_queues};
use crate::error::Cause;
use crate::{Connecting, Error, Peer, Result};

/// Opens the private data of both sides, before the ring's address. The digit is the version.
const MAGIC: &[u8] = b"ferrib stream 1\0";
/// While the send queue is full, small writes gather into one message.
const SENDS: u32 = 32;
const RECEIVES: u32 = 128;

/// A connection that is read and written as a TCP stream is, so that other protocols run over it.
///
/// It comes from [`Connector::open_stream`](crate::Connector::open_stream) and
/// [`Request::open_stream`](crate::Request::open_stream). A write leaves at once. At least 192 KiB
/// can be written before the peer reads any.
///
/// `shutdown` ends this direction, and returns once the peer's adapter has everything. Dropping the
/// stream does the same in the background, and then disconnects. A connection that ends in any
/// other way is an error to the reader, never the end of the bytes.
pub struct Stream {
    shared: Arc<Shared>,
    peer: Peer,
}

impl Stream {
    /// `start` begins the connection, with the private data that it is given. The peer must resend
    /// for ever while no receive is posted here, since only the poller posts them.
    pub(crate) async fn open(
        port: &Port,
        start: impl FnOnce(&QueuePair, &[u8]) -> Result<Connecting>,
    ) -> Result<Self> {
        internal::join_executor(port.device()).map_err(no_queues)?;
        // A write uses up a receive, but puts nothing in its buffer.
        let Queues { pd, cq, qp, .. } = Queues::new(port, [SENDS, RECEIVES], 1, RECEIVES)?;
        let incoming = pd.shared_region(RING_LEN, Access::REMOTE_WRITE).map_err(no_queues)?;
        let outgoing = pd.shared_region(RING_LEN, Access::empty()).map_err(no_queues)?;
        let hello = [MAGIC, &incoming.remote().to_bytes()].concat();
        let connection = start(&qp, &hello)?.wait_async().await?;

        let peer = *connection.peer();
        let peer_ring = ring_of(&peer, connection.private_data())?;
        let state = Mutex::new(State::new(connection, qp, peer_ring));
        let shared = Arc::new(Shared { state, incoming, outgoing, activity: Notify::new() });
        tokio::spawn(Poller { cq: Some(cq), shared: Arc::clone(&shared) }.run());
        Ok(Self { shared, peer })
    }

    /// The other end.
    pub fn peer(&self) -> &Peer {
        &self.peer
    }

    /// Changes the window, and posts whatever that makes due.
    fn advance(&self, change: impl FnOnce(&mut window::Window)) {
        let mut state = lock(&self.shared.state);
        change(&mut state.window);
        let has_sent = state.send(&self.shared.outgoing);
        drop(state);
        if has_sent {
            self.shared.activity.notify_one();
        }
    }

    /// What `find` finds, or else the stream's failure, or else the writer waits.
    fn poll_writer<T>(
        &self,
        context: &Context<'_>,
        find: impl FnOnce(&State) -> Option<io::Result<T>>,
    ) -> Poll<io::Result<T>> {
        let mut state = lock(&self.shared.state);
        if let Some(found) = find(&state) {
            return Poll::Ready(found);
        }
        state.check()?;
        state.writer = Some(context.waker().clone());
        Poll::Pending
    }
}

/// The ring that a peer names in its private data.
pub(crate) fn ring_of(peer: &Peer, private_data: &[u8]) -> Result<RemoteBuffer> {
    let ring = private_data.strip_prefix(MAGIC).and_then(RemoteBuffer::from_bytes);
    ring.filter(|ring| ring.len() == RING_LEN as u64).ok_or_else(|| {
        let cause = Cause::Invalid("that side has not called open_stream, or has another version");
        Error::new(format!("cannot open a stream to {peer}"), cause)
    })
}

pub(crate) fn refuse_private_data(data: &[u8]) -> Result<()> {
    let cause = Cause::Invalid("it needs the private data itself. Write yours to the stream");
    if data.is_empty() { Ok(()) } else { Err(Error::new("cannot open a stream", cause)) }
}

impl AsyncRead for Stream {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let budget = ready!(coop::poll_proceed(context));
        let mut state = lock(&self.shared.state);
        let bytes = state.window.readable();
        if bytes.is_empty() && !state.window.has_peer_ended() && buffer.remaining() > 0 {
            state.check()?;
            state.reader = Some(context.waker().clone());
            return Poll::Pending;
        }
        drop(state);
        let len = bytes.len().min(buffer.remaining());
        self.shared.incoming.read(bytes.start, buffer.initialize_unfilled_to(len))?;
        buffer.advance(len);
        self.advance(|window| window.note_read(len));
        budget.made_progress();
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Stream {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let budget = ready!(coop::poll_proceed(context));
        let room = ready!(self.poll_writer(context, |state| {
            if state.window.is_shut {
                let text = "the stream has been shut down for writing";
                return Some(Err(io::Error::new(io::ErrorKind::BrokenPipe, text)));
            }
            let room = state.window.writable();
            (!room.is_empty() || bytes.is_empty()).then(|| state.check().map(|()| room))
        }))?;
        let len = room.len().min(bytes.len());
        self.shared.outgoing.write(room.start, &bytes[..len])?;
        self.advance(|window| window.note_written(len));
        budget.made_progress();
        Poll::Ready(Ok(len))
    }

    fn poll_flush(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.poll_writer(context, |state| {
            (state.window.is_posted() || state.window.is_read_by_peer()).then_some(Ok(()))
        })
    }

    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.advance(|window| window.is_shut = true);
        self.poll_writer(context, |state| {
            // A peer that has read everything may leave before its last acknowledgement is here.
            let has_peer_left = state.window.is_read_by_peer() && state.check().is_err();
            (state.is_delivered() || has_peer_left).then_some(Ok(()))
        })
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        self.advance(|window| {
            window.is_shut = true;
            window.is_closing = true;
        });
        self.shared.activity.notify_one();
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Stream({})", self.peer)
    }
}
