//! A connection, while it is being made and afterwards.

use std::fmt;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::Arc;
use std::time::Duration;

use ferrib_verbs::runtime::Signal;

use crate::error::Cause;
use crate::manager::{Action, ConnHandle};
use crate::progress::Outcome;
use crate::{Error, Peer, Result};

/// The protocol's own timers end every attempt sooner. This only catches a stuck control task.
const LONGEST_ATTEMPT: Duration = Duration::from_secs(1800);

/// A connection that is being made. Dropping it cancels that.
///
/// Its descriptor becomes readable when [`poll`](Self::poll) has a result.
pub struct Connecting {
    handle: Option<ConnHandle>,
    signal: Arc<Signal>,
}

impl Connecting {
    pub(crate) fn new(handle: ConnHandle, signal: Signal) -> Self {
        let signal = Arc::new(signal);
        handle.progress.notify(&signal);
        if handle.progress.outcome().is_some() {
            signal.raise();
        }
        Self { handle: Some(handle), signal }
    }

    /// The connection, if it is established. It is given out once. This never blocks.
    pub fn poll(&mut self) -> Result<Option<Connection>> {
        self.signal.clear();
        let outcome = self.handle()?.progress.outcome().transpose()?;
        Ok(outcome.and_then(|outcome| Some(Connection { handle: self.handle.take()?, outcome })))
    }

    /// Sleeps until the connection is established, or has failed.
    pub fn wait(mut self) -> Result<Connection> {
        let runtime = self.handle()?.runtime().clone();
        let deadline = runtime.deadline(LONGEST_ATTEMPT);
        loop {
            if let Some(connection) = self.poll()? {
                return Ok(connection);
            }
            if !runtime.wait(&[self.as_fd()], deadline) {
                return Err(self.handle()?.progress.error(ferrib_mad::Error::Stopped));
            }
        }
    }

    /// The same as a future. Dropping it cancels the attempt.
    #[cfg(feature = "tokio")]
    pub async fn wait_async(mut self) -> Result<Connection> {
        loop {
            if let Some(connection) = self.poll()? {
                return Ok(connection);
            }
            let handle = self.handle()?;
            let woken = ferrib_verbs::internal::readable(handle.runtime(), &self).await;
            woken.map_err(|error| handle.progress.error(error))?;
        }
    }

    /// Establishes an accepted connection at once, because its QP has had a receive completion.
    ///
    /// The peer's first message can overtake its RTU. The adapter reports that too, but a caller
    /// that already polls the QP's CQ may see the message first, and needs this before it replies.
    pub fn establish(&mut self) -> Result<Connection> {
        self.handle()?.act(Action::Establish);
        let early = Cause::Invalid("only an accepted request can be established by a message");
        self.poll()?.ok_or_else(|| Error::new("cannot establish the connection", early))
    }

    fn handle(&self) -> Result<&ConnHandle> {
        let taken = || Cause::Invalid("it has been handed out already");
        self.handle.as_ref().ok_or_else(|| Error::new("cannot wait for the connection", taken()))
    }
}

impl AsFd for Connecting {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.signal.as_fd()
    }
}

impl AsRawFd for Connecting {
    fn as_raw_fd(&self) -> RawFd {
        self.as_fd().as_raw_fd()
    }
}

impl fmt::Debug for Connecting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Connecting").finish_non_exhaustive()
    }
}

/// An established connection. Dropping it disconnects.
///
/// However it ends, its QP moves to the error state, and so flushes whatever is posted.
#[must_use = "dropping a connection disconnects it"]
pub struct Connection {
    handle: ConnHandle,
    pub(crate) outcome: Outcome,
}

impl Connection {
    /// The other end.
    pub fn peer(&self) -> &Peer {
        &self.outcome.peer
    }

    /// The private data of the peer's REP, or of its REQ if we accepted, padded with zeros.
    pub fn private_data(&self) -> &[u8] {
        &self.outcome.private_data
    }

    /// Whether it has not ended. This is one atomic load.
    pub fn is_connected(&self) -> bool {
        !self.handle.progress.has_ended()
    }

    /// Why it ended, if it has.
    pub fn ended(&self) -> Option<Error> {
        self.handle.progress.end()
    }

    /// Raises `signal` when the connection ends, or now if it has. Many may share one signal.
    pub fn notify(&self, signal: &Arc<Signal>) {
        self.handle.progress.notify(signal);
        if !self.is_connected() {
            signal.raise();
        }
    }

    /// Sleeps until the connection ends (`true`), or for `timeout` (`false`).
    pub fn wait_for_end(&self, timeout: Duration) -> Result<bool> {
        let progress = &self.handle.progress;
        progress.wait(self.handle.runtime(), timeout, || progress.has_ended())
    }

    /// Waits until the connection ends.
    #[cfg(feature = "tokio")]
    pub async fn wait_for_end_async(&self) -> Result<()> {
        let progress = &self.handle.progress;
        progress.wait_async(self.handle.runtime(), || progress.has_ended()).await
    }

    /// Moves the QP to the error state and tells the peer, without waiting for it.
    pub fn disconnect(&self) {
        self.handle.act(Action::Close);
    }

    /// Disconnects, and waits up to `timeout` for the peer to know. Says whether that is over.
    ///
    /// Call this before the process exits, or a lost DREQ is never sent again.
    pub fn close(self, timeout: Duration) -> bool {
        self.disconnect();
        let progress = &self.handle.progress;
        progress.wait(self.handle.runtime(), timeout, || progress.is_closed()).unwrap_or(false)
    }

    /// Disconnects, and waits until the peer knows or the CM has given it up.
    #[cfg(feature = "tokio")]
    pub async fn close_async(self) -> Result<()> {
        self.disconnect();
        let progress = &self.handle.progress;
        progress.wait_async(self.handle.runtime(), || progress.is_closed()).await
    }
}

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut out = f.debug_struct("Connection");
        out.field("peer", self.peer()).field("connected", &self.is_connected()).finish()
    }
}
