//! Results that come later.

use std::fmt;
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use ferrib_verbs::lock;
use ferrib_verbs::runtime::{Runtime, Signal};

use crate::{Error, Result};

/// Every request has its own deadline. Waiting this much longer only catches a stuck control task.
const GRACE: Duration = Duration::from_secs(600);

type Callback<T> = Box<dyn FnOnce(Result<T>) + Send>;

/// Takes the one result of an operation. Dropping it gives [`Error::Stopped`].
pub(crate) struct Promise<T>(Option<Callback<T>>);

impl<T> Promise<T> {
    pub fn new(callback: impl FnOnce(Result<T>) + Send + 'static) -> Self {
        Self(Some(Box::new(callback)))
    }

    pub fn fulfil(mut self, result: Result<T>) {
        if let Some(callback) = self.0.take() {
            callback(result);
        }
    }
}

impl<T> Drop for Promise<T> {
    fn drop(&mut self) {
        if let Some(callback) = self.0.take() {
            callback(Err(Error::Stopped));
        }
    }
}

struct State<T> {
    result: Option<Result<T>>,
    next: Option<Promise<T>>,
    signal: Option<Arc<Signal>>,
}

/// An operation that is under way. It goes on whether or not anyone waits for it.
#[must_use = "call `wait` for the result"]
pub struct Pending<T> {
    state: Arc<Mutex<State<T>>>,
    runtime: Runtime,
    longest_wait: Duration,
}

impl<T: Send + 'static> Pending<T> {
    pub(crate) fn new(runtime: &Runtime) -> (Promise<T>, Self) {
        let state = Arc::new(Mutex::new(State { result: None, next: None, signal: None }));
        let pending = Self { state: state.clone(), runtime: runtime.clone(), longest_wait: GRACE };
        let promise = Promise::new(move |result| {
            let mut state = lock(&state);
            let Some(next) = state.next.take() else {
                state.result = Some(result);
                return state.signal.iter().for_each(|signal| signal.raise());
            };
            drop(state);
            next.fulfil(result);
        });
        (promise, pending)
    }

    pub(crate) fn ready(runtime: &Runtime, result: Result<T>) -> Self {
        let (promise, pending) = Self::new(runtime);
        promise.fulfil(result);
        pending
    }

    /// Takes the result if it has come. After that, the result is [`Error::Taken`].
    pub fn poll(&mut self) -> Option<Result<T>> {
        lock(&self.state).result.as_mut().map(|result| std::mem::replace(result, Err(Error::Taken)))
    }

    /// Raises `signal` when the result comes, or now if it has, in place of any earlier signal.
    /// Many may share one signal.
    pub fn notify(&self, signal: &Arc<Signal>) {
        let mut state = lock(&self.state);
        state.signal = Some(signal.clone());
        if state.result.is_some() {
            signal.raise();
        }
    }

    /// Sleeps until the result has come.
    pub fn wait(mut self) -> Result<T> {
        let signal = Arc::new(Signal::new().map_err(Error::system)?);
        self.notify(&signal);
        self.runtime.wait(&[signal.as_fd()], self.runtime.deadline(self.longest_wait));
        self.poll().unwrap_or(Err(Error::Stopped))
    }

    /// The same, for an operation that may go on for `duration`.
    pub(crate) fn lasting(self, duration: Duration) -> Self {
        Self { longest_wait: duration.saturating_add(GRACE), ..self }
    }
}

/// Continuations of a [`Pending`]. They may run on the control task, so they must not block.
pub trait PendingExt<T> {
    /// Hands the result to `callback`: here if it has come, or else on the control task.
    fn then(self, callback: impl FnOnce(Result<T>) + Send + 'static);

    /// Passes the outcome through `convert`, which must not block.
    fn map<U: Send + 'static>(
        self,
        convert: impl FnOnce(Result<T>) -> Result<U> + Send + 'static,
    ) -> Pending<U>;
}

impl<T: Send + 'static> PendingExt<T> for Pending<T> {
    fn then(self, callback: impl FnOnce(Result<T>) + Send + 'static) {
        let mut state = lock(&self.state);
        let Some(result) = state.result.take() else {
            return state.next = Some(Promise::new(callback));
        };
        drop(state);
        callback(result);
    }

    fn map<U: Send + 'static>(
        self,
        convert: impl FnOnce(Result<T>) -> Result<U> + Send + 'static,
    ) -> Pending<U> {
        let (promise, pending) = Pending::new(&self.runtime);
        let pending = Pending { longest_wait: self.longest_wait, ..pending };
        self.then(move |result| promise.fulfil(convert(result)));
        pending
    }
}

impl<T> fmt::Debug for Pending<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pending").finish_non_exhaustive()
    }
}
