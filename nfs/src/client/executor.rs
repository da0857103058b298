//! Runs the blocking client's operations, on whichever thread waits for one of them.

use std::collections::VecDeque;
use std::fmt;
use std::pin::{Pin, pin};
use std::sync::{Arc, Mutex, Weak};
use std::task::{Context, Poll, Wake, Waker};

use ferrib_verbs::Buffer;

use super::Core;
use crate::{Result, lock};

pub(super) struct Executor {
    pub core: Core,
    /// The transfers that have an answer to act on. Each is here once for a request at most.
    woken: Mutex<VecDeque<Arc<Transfer>>>,
    /// Held while they are polled. Otherwise a transfer's owner could miss it in another thread's
    /// hands, and sleep for an answer that has come.
    polling: Mutex<()>,
}

impl Executor {
    pub fn new(core: Core) -> Self {
        Self { core, woken: Mutex::default(), polling: Mutex::default() }
    }

    /// Runs an operation, which waits for nothing but requests of this client.
    pub fn block_on<F: Future>(&self, operation: F) -> F::Output {
        let mut operation = pin!(operation);
        self.until(|| operation.as_mut().poll(&mut Context::from_waker(Waker::noop())))
    }

    fn until<T>(&self, mut outcome: impl FnMut() -> Poll<T>) -> T {
        lock(&self.core.engine).resume();
        loop {
            // Another thread that waits may finish our request between the poll and the lock.
            let finished = lock(&self.core.engine).finished();
            self.poll_woken();
            if let Poll::Ready(output) = outcome() {
                return output;
            }
            let mut engine = lock(&self.core.engine);
            // Replies may have come while the caller was away, and must be seen before any timer.
            engine.turn();
            while engine.finished() == finished {
                engine.wait();
            }
        }
    }

    /// Acts on the replies that have come, without waiting.
    pub fn catch_up(&self) {
        let mut engine = lock(&self.core.engine);
        engine.resume();
        engine.turn();
        drop(engine);
        self.poll_woken();
    }

    fn poll_woken(&self) {
        let _polling = lock(&self.polling);
        let next = || lock(&self.woken).pop_front();
        while let Some(transfer) = next() {
            transfer.poll();
        }
    }
}

impl fmt::Debug for Executor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.core.fmt(f)
    }
}

struct Transfer {
    executor: Weak<Executor>,
    state: Mutex<State>,
}

enum State {
    Running(Pin<Box<dyn Future<Output = Result<Buffer>> + Send>>),
    Finished(Result<Buffer>),
    Taken,
}

impl Transfer {
    fn poll(self: &Arc<Self>) {
        let mut state = lock(&self.state);
        if let State::Running(future) = &mut *state
            && let Poll::Ready(outcome) =
                future.as_mut().poll(&mut Context::from_waker(&Arc::clone(self).into()))
        {
            *state = State::Finished(outcome);
        }
    }

    fn take_outcome(&self) -> Poll<Result<Buffer>> {
        let mut state = lock(&self.state);
        match std::mem::replace(&mut *state, State::Taken) {
            State::Finished(outcome) => Poll::Ready(outcome),
            other => {
                *state = other;
                Poll::Pending
            }
        }
    }
}

impl Wake for Transfer {
    fn wake(self: Arc<Self>) {
        if let Some(executor) = self.executor.upgrade() {
            lock(&executor.woken).push_back(self);
        }
    }
}

/// A read or a write that has started. If it is dropped, any part of a write may still land.
///
/// It goes on whenever its client waits for anything.
#[must_use = "only waiting for it is sure to finish it"]
pub struct Pending {
    executor: Arc<Executor>,
    transfer: Arc<Transfer>,
}

impl Pending {
    pub(super) fn start(
        executor: &Arc<Executor>,
        future: impl Future<Output = Result<Buffer>> + Send + 'static,
    ) -> Self {
        let state = Mutex::new(State::Running(Box::pin(future)));
        let transfer = Arc::new(Transfer { executor: Arc::downgrade(executor), state });
        transfer.poll();
        Self { executor: Arc::clone(executor), transfer }
    }

    /// Waits for its end. The client's other reads and writes go on meanwhile.
    pub fn wait(self) -> Result<Buffer> {
        match self.transfer.take_outcome() {
            Poll::Ready(outcome) => outcome,
            Poll::Pending => self.executor.until(|| self.transfer.take_outcome()),
        }
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        // Its requests hold the transfer by their wakers, so that would never end by itself.
        *lock(&self.transfer.state) = State::Taken;
    }
}

impl fmt::Debug for Pending {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Pending").field(&self.executor).finish()
    }
}
