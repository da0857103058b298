//! The task that takes a QP's completions to its futures, and what it shares with them.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use ferrib_wire::Qpn;
use tokio::sync::{Notify, Semaphore, oneshot};

use super::Failed;
use crate::memory::GrowingPool;
use crate::{BufferPool, Completion, CompletionQueue, Error, QueuePair, Result, WorkError, lock};

pub(super) struct Shared {
    pub state: Mutex<State>,
    /// A permit for each free place in the send queue.
    pub room: Semaphore,
    /// Tells receivers that there is a message, or that there will be no more.
    pub arrival: Notify,
    /// Tells the poller that a completion is near, or that the QP has been dropped.
    pub activity: Notify,
    number: Qpn,
}

pub(super) struct State {
    /// `None` once it has been dropped.
    pub qp: Option<QueuePair>,
    /// Where each outstanding send's outcome goes. They complete in this order.
    pub sends: VecDeque<oneshot::Sender<Result<Completion, Failed>>>,
    /// Each keeps a place of the receive queue empty.
    messages: VecDeque<Completion>,
    buffers: GrowingPool,
    /// The first failure that was no flush, which explains the flushes after it.
    pub failure: Option<Error>,
    /// Whether no more messages will come.
    is_stopped: bool,
}

impl Shared {
    pub fn new(qp: QueuePair, receives: BufferPool) -> Result<Self> {
        let room = Semaphore::new(qp.send_room() as usize);
        let number = qp.number();
        let mut state = State {
            buffers: GrowingPool::new(qp.pd(), receives),
            qp: Some(qp),
            sends: VecDeque::new(),
            messages: VecDeque::new(),
            failure: None,
            is_stopped: false,
        };
        state.post_receives()?;
        let state = Mutex::new(state);
        Ok(Self { state, room, arrival: Notify::new(), activity: Notify::new(), number })
    }

    fn complete(&self, completion: Completion) {
        if completion.qp() != self.number {
            return tracing::error!("QP {} was built on an async QP's CQ", completion.qp());
        }
        let mut state = lock(&self.state);
        let error = state.explain(&completion);
        if completion.is_receive() {
            match error {
                None => state.messages.push_back(completion),
                Some(_) => state.is_stopped = true,
            }
            drop(state);
            return self.arrival.notify_waiters();
        }
        let outcome = state.sends.pop_front();
        drop(state);
        self.room.add_permits(1);
        // If the future is gone, the buffer is dropped here.
        _ = outcome.map(|outcome| match error {
            None => outcome.send(Ok(completion)),
            Some(error) => outcome.send(Err(Failed { error, buffer: completion.into_buffer() })),
        });
    }

    /// Ends every future with `error`, since nobody will poll again.
    fn fail(&self, error: Error) {
        let mut state = lock(&self.state);
        state.is_stopped = true;
        let error = state.failure.get_or_insert(error).clone();
        let sends = std::mem::take(&mut state.sends);
        self.room.close();
        drop(state);
        for outcome in sends {
            _ = outcome.send(Err(Failed { error: error.clone(), buffer: None }));
        }
        self.arrival.notify_waiters();
    }

    fn is_finished(&self) -> bool {
        let state = lock(&self.state);
        state.qp.is_none() && state.sends.is_empty()
    }
}

impl State {
    /// What `receive` returns, unless it must wait.
    pub fn take_message(&mut self) -> Option<Result<Option<Completion>>> {
        let message = self.messages.pop_front();
        if message.is_none() && self.is_stopped {
            return Some(self.failure.clone().map_or(Ok(None), Err));
        }
        let posted = self.post_receives();
        if message.is_some() {
            return Some(Ok(message));
        }
        // Short of memory, the receives that are posted will do.
        let qp = self.qp.as_ref()?;
        posted.err().filter(|_| qp.outstanding() as usize == self.sends.len()).map(Err)
    }

    fn post_receives(&mut self) -> Result<()> {
        let Some(qp) = self.qp.as_mut().filter(|_| !self.is_stopped) else { return Ok(()) };
        while qp.receive_room() as usize > self.messages.len() {
            qp.post_receive(self.buffers.take()?, 0)?;
        }
        Ok(())
    }

    /// Why a request failed, if it did.
    fn explain(&mut self, completion: &Completion) -> Option<Error> {
        let error = completion.check().err()?;
        if completion.status() == Err(WorkError::Flushed) {
            if self.qp.as_ref().is_some_and(|qp| !qp.control.0.was_stopped()) {
                let text = "the adapter has stopped the QP, as it does when a peer asks for memory \
                            that it may not use; the device's events say why";
                self.failure.get_or_insert_with(|| Error::new(error.kind(), text));
            }
            let Some(cause) = self.failure.clone() else { return Some(error) };
            return Some(cause.during(format_args!("a {} was flushed", completion.operation())));
        }
        self.failure.get_or_insert_with(|| error.clone());
        Some(error)
    }
}

pub(super) struct Poller {
    pub cq: CompletionQueue,
    pub shared: Arc<Shared>,
}

impl Poller {
    pub async fn run(mut self) {
        while !self.shared.is_finished() {
            tokio::select! {
                biased;
                next = self.cq.wait_async() => match next {
                    Ok(completion) => self.shared.complete(completion),
                    Err(error) => return self.shared.fail(error),
                },
                // It then polls for a while again, which is quicker than an interrupt.
                () = self.shared.activity.notified() => {}
            }
        }
    }
}

impl Drop for Poller {
    fn drop(&mut self) {
        self.shared.fail(shut_down());
    }
}

pub(super) fn shut_down() -> Error {
    Error::system("the tokio runtime on which the queue pair was made has shut down")
}
