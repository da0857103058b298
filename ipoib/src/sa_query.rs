//! Answers from the subnet administrator, which wake the interface's task.

use std::sync::Arc;

use crossbeam_channel::Receiver;
use ferrib_mad::internal::PendingExt;
use ferrib_mad::{Pending, Result};
use ferrib_verbs::runtime::Signal;

/// A request to the subnet administrator. If this is dropped, so is the answer when it comes.
pub(crate) struct SaQuery<T>(Receiver<Result<T>>);

impl<T: Send + 'static> SaQuery<T> {
    pub(crate) fn new(pending: Pending<T>, wake: &Arc<Signal>) -> Self {
        let (sender, receiver) = crossbeam_channel::bounded(1);
        let wake = Arc::clone(wake);
        pending.then(move |answer| {
            drop(sender.try_send(answer));
            wake.raise();
        });
        Self(receiver)
    }

    /// The answer, once.
    pub(crate) fn take(&self) -> Option<Result<T>> {
        self.0.try_recv().ok()
    }
}

/// Group leaves and ATS deletions that the subnet administrator has not answered yet.
pub(crate) struct Withdrawals {
    wake: Arc<Signal>,
    /// Each is called until it returns true.
    jobs: Vec<Box<dyn FnMut() -> bool + Send>>,
}

impl Withdrawals {
    pub(crate) fn new(wake: &Arc<Signal>) -> Self {
        Self { wake: Arc::clone(wake), jobs: Vec::new() }
    }

    pub(crate) fn add(&mut self, withdrawal: Pending<()>) {
        let done = SaQuery::new(withdrawal, &self.wake);
        self.jobs.push(Box::new(move || done.take().is_some()));
    }

    /// Withdraws a record whose storing has not been answered yet, as soon as it has.
    pub(crate) fn add_later<T: Send + 'static>(
        &mut self,
        stored: SaQuery<T>,
        withdraw: fn(T) -> Pending<()>,
    ) {
        let wake = Arc::clone(&self.wake);
        let mut done = None;
        self.jobs.push(Box::new(move || {
            match stored.take() {
                Some(Ok(record)) => done = Some(SaQuery::new(withdraw(record), &wake)),
                Some(Err(_)) => return true,
                None => {}
            }
            done.as_ref().is_some_and(|done| done.take().is_some())
        }));
    }

    pub(crate) fn append(&mut self, mut other: Self) {
        self.jobs.append(&mut other.jobs);
    }

    /// Returns whether all have ended.
    pub(crate) fn poll(&mut self) -> bool {
        self.jobs.retain_mut(|job| !job());
        self.jobs.is_empty()
    }
}
