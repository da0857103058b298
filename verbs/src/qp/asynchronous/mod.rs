//! A queue pair whose requests are futures.

mod poller;
mod request;

use std::fmt;
use std::sync::Arc;

use poller::{Poller, Shared};
pub use request::{Failed, Pending, Permit};

use super::{QpControl, QueuePair, SendRequest};
use crate::{BufferPool, Completion, CompletionQueue, Error, Result, internal, lock};

/// A queue pair whose requests are futures. Any number of tasks can use it at once.
///
/// A task of its own polls the CQ, so requests end, and their buffers return to their pools,
/// whether or not their futures are still there. Dropping it stops the QP.
///
/// ```
/// # use ferrib_verbs::*;
/// async fn fetch(qp: &AsyncQueuePair, buffer: Buffer, from: RemoteBuffer) -> Result<Vec<u8>> {
///     Ok(qp.execute(SendRequest::read(buffer, from)).await?.bytes().to_vec())
/// }
/// ```
///
/// A buffer is the future's, so no cancellation can leave the device with memory that is in use:
///
/// ```compile_fail,E0382
/// # use ferrib_verbs::*;
/// fn cancel(qp: &AsyncQueuePair, mut buffer: Buffer, from: RemoteBuffer) {
///     drop(qp.execute(SendRequest::read(buffer, from)));
///     buffer[0] = 1;
/// }
/// ```
pub struct AsyncQueuePair {
    shared: Arc<Shared>,
    control: QpControl,
}

impl AsyncQueuePair {
    /// Takes over a QP and its CQ. From now on the receive queue is kept full from `receives`, and
    /// more such buffers are registered if the program holds on to them all.
    ///
    /// # Errors
    ///
    /// Unless the QP has both queues of its own, they complete on `cq`, no other QP does, and no
    /// send is outstanding. Also as for [`Runtime::readable`](crate::runtime::Runtime::readable).
    pub fn new(qp: QueuePair, cq: CompletionQueue, receives: BufferPool) -> Result<Self> {
        let control = qp.control().clone();
        let start = || {
            if qp.receive.is_none() {
                return Err(Error::invalid("it needs a receive queue of its own"));
            }
            if !qp.reservations.iter().all(|reservation| reservation.is_alone_in(cq.handle())) {
                return Err(Error::invalid("it needs one completion queue, all to itself"));
            }
            if qp.send.slots.outstanding() > 0 {
                return Err(Error::invalid("sends are outstanding; poll their completions first"));
            }
            internal::join_executor(qp.pd().device())?;
            let shared = Arc::new(Shared::new(qp, receives)?);
            tokio::spawn(Poller { cq, shared: Arc::clone(&shared) }.run());
            Ok(shared)
        };
        let explain = |it: Error| it.during(format_args!("making QP {} async", control.number()));
        Ok(Self { shared: start().map_err(explain)?, control })
    }

    /// What connects, stops and queries it.
    pub fn control(&self) -> &QpControl {
        &self.control
    }

    /// Carries out a send, a read, a write or an atomic operation, once the send queue has room.
    ///
    /// If the future is dropped, the request is carried out whole, or not at all if it was still
    /// waiting for room. To know which, or to post in a certain order, use [`reserve`](Self::reserve).
    pub async fn execute(&self, request: SendRequest<'_>) -> Result<Completion, Failed> {
        self.reserve().await.post(request)?.await
    }

    /// Waits for room in the send queue. Tasks get it in the order in which they asked.
    ///
    /// Dropping the future loses nothing but its place. As with a semaphore, one that is kept but no
    /// longer polled holds on to the room that it is given.
    pub async fn reserve(&self) -> Permit<'_> {
        // With none the poller has ended, and the post says why.
        Permit { shared: &self.shared, room: self.shared.room.acquire().await.ok() }
    }

    /// The next message, or `None` once the QP has been stopped, as a disconnect does.
    ///
    /// Dropping the future loses no message. While the receive queue's depth of them are waiting to
    /// be taken, no more arrive.
    ///
    /// # Errors
    ///
    /// After the messages that came before it, the failure of a request or of the device.
    pub async fn receive(&self) -> Result<Option<Completion>> {
        tokio::task::coop::consume_budget().await;
        loop {
            let arrival = self.shared.arrival.notified();
            if let Some(outcome) = lock(&self.shared.state).take_message() {
                return outcome;
            }
            arrival.await;
        }
    }
}

impl Drop for AsyncQueuePair {
    fn drop(&mut self) {
        let qp = lock(&self.shared.state).qp.take();
        drop(qp);
        self.shared.activity.notify_one();
    }
}

impl fmt::Debug for AsyncQueuePair {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.control.fmt(f)
    }
}
