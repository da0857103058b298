//! One request of an async QP: its room, its future, and its failure.

use std::pin::Pin;
use std::task::{Context, Poll};
use std::{fmt, io};

use tokio::sync::{SemaphorePermit, oneshot};

use super::poller::{Shared, shut_down};
use crate::qp::payload::Payload;
use crate::{Buffer, Completion, Error, Result, SendRequest, lock};

/// Room for one request, from [`AsyncQueuePair::reserve`](crate::AsyncQueuePair::reserve).
#[must_use = "dropping a permit gives the room back"]
pub struct Permit<'a> {
    pub(super) shared: &'a Shared,
    pub(super) room: Option<SemaphorePermit<'a>>,
}

impl Permit<'_> {
    /// Posts a request. It is always signalled, and goes ahead whatever becomes of the future.
    ///
    /// # Errors
    ///
    /// If the request is invalid, or the QP is not ready.
    pub fn post(self, mut request: SendRequest<'_>) -> Result<Pending, Failed> {
        let mut guard = lock(&self.shared.state);
        let state = &mut *guard;
        let room = self.room.filter(|_| !self.shared.room.is_closed());
        let Some((room, qp)) = room.zip(state.qp.as_mut()) else {
            let error = state.failure.clone().unwrap_or_else(shut_down);
            let buffer = if let Payload::Buffer(it) = request.payload { Some(it) } else { None };
            return Err(Failed { error, buffer });
        };
        request.parameters.flags.signalled = true;
        qp.post_send(request).map_err(|rejected| {
            let (error, buffer) = rejected.into_parts();
            Failed { error, buffer }
        })?;
        room.forget();
        let (outcome, pending) = oneshot::channel();
        state.sends.push_back(outcome);
        drop(guard);
        self.shared.activity.notify_one();
        Ok(Pending(pending))
    }
}

impl fmt::Debug for Permit<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Permit").finish_non_exhaustive()
    }
}

/// The future of a request that has been posted.
///
/// If it is dropped, the request's buffer is dropped once the device has finished with it, and a
/// failure shows in later requests and in `receive`.
#[derive(Debug)]
pub struct Pending(oneshot::Receiver<Result<Completion, Failed>>);

impl Future for Pending {
    type Output = Result<Completion, Failed>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let lost = |_| Err(Failed { error: shut_down(), buffer: None });
        Pin::new(&mut self.0).poll(context).map(|outcome| outcome.unwrap_or_else(lost))
    }
}

/// A request that was refused or has failed, with the buffer that it had taken.
#[derive(Debug, thiserror::Error)]
#[error("{error}")]
pub struct Failed {
    pub(super) error: Error,
    pub(super) buffer: Option<Buffer>,
}

impl Failed {
    /// Why. A request that was flushed has the error of the one that failed first.
    pub fn error(&self) -> &Error {
        &self.error
    }

    /// The buffer, if the request had one to itself.
    pub fn into_buffer(self) -> Option<Buffer> {
        self.buffer
    }
}

impl From<Failed> for Error {
    /// Drops the buffer.
    fn from(failed: Failed) -> Self {
        failed.error
    }
}

impl From<Failed> for io::Error {
    /// Drops the buffer.
    fn from(failed: Failed) -> Self {
        failed.error.into()
    }
}
