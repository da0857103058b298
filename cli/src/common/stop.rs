//! Ending a command before its time.
//!
//! A request to stop cancels the command: its thread unwinds from whatever it is waiting for, and
//! its destructors tidy up. A command that has called [`Context::stop`](super::Context::stop) watches
//! for the request instead, and is cancelled only if it outlasts its grace period. The `ferrib up`
//! that holds its adapter makes the request too when it stops, and cancels any command by dying.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use ferrib::verbs::lock;
use ferrib::verbs::runtime::{Cancellation, Runtime, Signal, cancellation_point};

use super::Result;

/// How long an orderly stop may take, unless the command says otherwise.
pub const GRACE: Duration = Duration::from_secs(2);
/// How often [`Stop::enforce`] is called once the request has come.
pub(super) const ENFORCE_INTERVAL: Duration = Duration::from_millis(20);

/// The outcome of a command that is cancelled.
#[derive(Clone, Debug)]
pub enum Ending {
    /// It dies of the signal, as if that had not been caught.
    Signal,
    /// It has nothing left to do, and exits 0.
    Success,
    /// It exits 1 with this message.
    Failure(String),
}

/// The failure that stands for [`Ending::Signal`].
#[derive(Debug, thiserror::Error)]
#[error("interrupted")]
pub struct Interrupted;

/// A flag for busy loops, and a descriptor for sleepers that stays readable once it is set.
pub struct Stop {
    is_requested: AtomicBool,
    request: Signal,
    cancellation: Arc<Cancellation>,
    state: Mutex<State>,
}

struct State {
    requested_at: Option<Instant>,
    /// Whether the command watches for the request.
    is_orderly: bool,
    grace: Duration,
    ending: Ending,
    /// What stands for the signal, if something else has made the request.
    reason: Option<String>,
    /// What has cancelled it, whatever its ending would have been.
    failure: Option<String>,
}

impl Stop {
    pub(super) fn new() -> io::Result<Arc<Self>> {
        let state = State {
            requested_at: None,
            is_orderly: false,
            grace: GRACE,
            ending: Ending::Signal,
            reason: None,
            failure: None,
        };
        Ok(Arc::new(Self {
            is_requested: AtomicBool::new(false),
            request: Signal::new()?,
            cancellation: Cancellation::new()?,
            state: Mutex::new(state),
        }))
    }

    /// Whether the request has come. A command that has been cancelled unwinds from here.
    pub fn is_requested(&self) -> bool {
        cancellation_point();
        self.is_requested.load(Ordering::Relaxed)
    }

    /// Sleeps until the request comes (`true`), for at most `timeout`.
    pub fn wait(&self, timeout: Duration) -> bool {
        let runtime = Runtime::system();
        runtime.wait(&[self.as_fd()], runtime.deadline(timeout))
    }

    /// Sleeps until the request comes, or `check`, which is asked every second, fails.
    pub fn wait_while_well<E>(&self, check: impl Fn() -> Result<(), E>) -> Result<(), E> {
        while !self.wait(Duration::from_secs(1)) {
            check()?;
        }
        Ok(())
    }

    /// Sets how long an orderly stop may take. A second signal ends even the longest.
    pub fn set_grace(&self, grace: Duration) {
        lock(&self.state).grace = grace;
    }

    pub(super) fn set_ending(&self, ending: Ending) {
        lock(&self.state).ending = ending;
    }

    /// From now on, the request leaves the command its grace period.
    pub(super) fn make_orderly(&self) {
        let mut state = lock(&self.state);
        if !state.is_orderly && !self.cancellation.is_cancelled() {
            state.is_orderly = true;
            state.ending = Ending::Failure("interrupted before it could stop in order".into());
        }
    }

    /// Makes the request. From then on, call this or [`enforce`](Self::enforce) regularly.
    pub(super) fn request(&self) {
        lock(&self.state).requested_at.get_or_insert_with(Instant::now);
        self.enforce();
        self.is_requested.store(true, Ordering::Relaxed);
        self.request.raise();
    }

    /// The same, where no signal has come.
    pub(super) fn request_because(&self, reason: String) {
        let mut state = lock(&self.state);
        if state.requested_at.is_none() {
            state.reason = Some(reason);
        }
        drop(state);
        self.request();
    }

    /// Cancels the command at once. It exits 1 with this message.
    pub(super) fn fail(&self, message: String) {
        let mut state = lock(&self.state);
        // It may have lost its adapter because it was slow to stop.
        if !self.cancellation.is_cancelled() {
            state.failure = Some(message);
            state.is_orderly = false;
        }
        drop(state);
        self.request();
    }

    /// Cancels the command if its time has run out, and says how long ago that was.
    pub(super) fn enforce(&self) -> Option<Duration> {
        let state = lock(&self.state);
        let allowed = if state.is_orderly { state.grace } else { Duration::ZERO };
        let overdue = state.requested_at?.elapsed().checked_sub(allowed)?;
        self.cancellation.cancel();
        Some(overdue)
    }

    pub(super) fn cancellation(&self) -> &Cancellation {
        &self.cancellation
    }

    /// Runs a command so that it can be cancelled.
    pub(super) fn run(&self, command: impl FnOnce() -> Result) -> Result {
        match self.cancellation.run(command) {
            Some(Ok(())) => Ok(()),
            Some(Err(error)) if !self.cancellation.is_cancelled() => Err(error),
            _ => self.ending(),
        }
    }

    pub(super) fn ending(&self) -> Result {
        let state = lock(&self.state);
        match (state.failure.as_ref(), &state.ending) {
            (Some(message), _) | (None, Ending::Failure(message)) => Err(message.as_str().into()),
            (None, Ending::Signal) => {
                Err(state.reason.clone().map_or(Interrupted.into(), Into::into))
            }
            (None, Ending::Success) => Ok(()),
        }
    }
}

impl AsFd for Stop {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.request.as_fd()
    }
}
