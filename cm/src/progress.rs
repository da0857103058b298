//! What the control task tells the owner of one connection.

use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use ferrib_verbs::runtime::{Runtime, Signal};
use ferrib_verbs::{Address, lock};
use ferrib_wire::QKey;

use crate::error::Cause;
use crate::{Error, Peer, Result};

const CANNOT_WAIT: &str = "cannot wait on the connection";

/// What the handshake told us of the other side.
#[derive(Clone, Debug, Default)]
pub(crate) struct Outcome {
    pub peer: Peer,
    pub private_data: Box<[u8]>,
    /// How to reach a datagram service.
    pub address: Address,
    pub qkey: QKey,
}

#[derive(Debug, Default)]
struct State {
    outcome: Option<Outcome>,
    end: Option<Error>,
    closed: bool,
    signals: Vec<Weak<Signal>>,
}

#[derive(Debug)]
pub(crate) struct Progress {
    /// What has failed if the attempt does, such as "cannot connect to 192.0.2.1:7".
    failure: String,
    ended: AtomicBool,
    state: Mutex<State>,
}

impl Progress {
    pub fn new(failure: String) -> Arc<Self> {
        Arc::new(Self { failure, ended: AtomicBool::new(false), state: Mutex::default() })
    }

    pub fn error(&self, cause: impl Into<Cause>) -> Error {
        Error::new(&self.failure, cause)
    }

    pub fn succeed(&self, outcome: Outcome) {
        self.change(|state| state.outcome = Some(outcome));
    }

    /// Notes the end. The first cause is the one that counts.
    pub fn fail(&self, cause: Cause) {
        self.change(|state| {
            state.end.get_or_insert_with(|| match &state.outcome {
                Some(it) => Error::new(format!("the connection with {} has ended", it.peer), cause),
                None => self.error(cause),
            });
            self.ended.store(true, Ordering::Release);
        });
    }

    /// Notes that nothing more will be said to the peer.
    pub fn close(&self) {
        self.change(|state| state.closed = true);
    }

    /// How the attempt went. A connection that has ended since was still made.
    pub fn outcome(&self) -> Option<Result<Outcome>> {
        let state = lock(&self.state);
        state.outcome.clone().map(Ok).or_else(|| state.end.clone().map(Err))
    }

    pub fn has_ended(&self) -> bool {
        self.ended.load(Ordering::Acquire)
    }

    pub fn end(&self) -> Option<Error> {
        lock(&self.state).end.clone()
    }

    pub fn is_closed(&self) -> bool {
        lock(&self.state).closed
    }

    /// Raises `signal` at each later change, for as long as it exists.
    pub fn notify(&self, signal: &Arc<Signal>) {
        let signals = &mut lock(&self.state).signals;
        let new = Arc::downgrade(signal);
        signals.retain(|old| old.strong_count() > 0 && !old.ptr_eq(&new));
        signals.push(new);
    }

    /// Sleeps until `done` (`true`), or for `timeout` (`false`).
    pub fn wait(
        &self,
        runtime: &Runtime,
        timeout: Duration,
        done: impl Fn() -> bool,
    ) -> Result<bool> {
        let signal = self.new_signal()?;
        let deadline = runtime.deadline(timeout);
        while !done() && runtime.wait(&[signal.as_fd()], deadline) {
            signal.clear();
        }
        Ok(done())
    }

    /// Sleeps until `done`.
    #[cfg(feature = "tokio")]
    pub async fn wait_async(&self, runtime: &Runtime, done: impl Fn() -> bool) -> Result<()> {
        let signal = self.new_signal()?;
        while !done() {
            let woken = ferrib_verbs::internal::readable(runtime, &signal).await;
            woken.map_err(|error| Error::new(CANNOT_WAIT, error))?;
            signal.clear();
        }
        Ok(())
    }

    fn new_signal(&self) -> Result<Arc<Signal>> {
        let signal = Arc::new(Signal::new().map_err(|error| Error::new(CANNOT_WAIT, error))?);
        self.notify(&signal);
        Ok(signal)
    }

    fn change(&self, change: impl FnOnce(&mut State)) {
        let mut state = lock(&self.state);
        change(&mut state);
        state.signals.iter().filter_map(Weak::upgrade).for_each(|signal| signal.raise());
    }
}
