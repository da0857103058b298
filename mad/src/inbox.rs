//! A bounded queue from the control task to a user's thread.

use std::fmt;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use crossbeam_channel::{Receiver, Sender, TryRecvError};
use ferrib_verbs::runtime::{Runtime, Signal};

use crate::{Error, Result};

const CAPACITY: usize = 4096;

/// Things that arrive unasked. While 4,096 wait, further ones are dropped.
///
/// In an event loop, call [`recv`](Self::recv) with a zero timeout whenever its descriptor is
/// readable.
pub struct Inbox<T> {
    items: Receiver<T>,
    signal: Arc<Signal>,
    runtime: Runtime,
    /// Whatever makes things arrive, which ends with the inbox.
    source: Option<Box<dyn Send + Sync>>,
}

/// The end of an [`Inbox`] that fills it.
pub(crate) struct Feed<T> {
    items: Option<Sender<T>>,
    signal: Arc<Signal>,
}

impl<T> Inbox<T> {
    pub(crate) fn new(runtime: &Runtime) -> Result<(Feed<T>, Self)> {
        // An unbounded channel takes memory only as it fills; `Feed` keeps the bound.
        let (sender, items) = crossbeam_channel::unbounded();
        let signal = Arc::new(Signal::new()?);
        let feed = Feed { items: Some(sender), signal: signal.clone() };
        Ok((feed, Self { items, signal, runtime: runtime.clone(), source: None }))
    }

    pub(crate) fn holding(self, source: impl Send + Sync + 'static) -> Self {
        Self { source: Some(Box::new(source)), ..self }
    }

    /// The next item, or `None` if none comes within `timeout`.
    pub fn recv(&self, timeout: Duration) -> Result<Option<T>> {
        let deadline = self.runtime.deadline(timeout);
        loop {
            if let Some(item) = self.try_recv()? {
                return Ok(Some(item));
            }
            if timeout.is_zero() || !self.runtime.wait(&[self.as_fd()], deadline) {
                return Ok(None);
            }
        }
    }

    fn try_recv(&self) -> Result<Option<T>> {
        self.signal.clear();
        let item = match self.items.try_recv() {
            Ok(item) => Ok(Some(item)),
            Err(TryRecvError::Empty) => return Ok(None),
            Err(TryRecvError::Disconnected) => Err(Error::Stopped),
        };
        self.signal.raise();
        item
    }
}

impl<T> AsFd for Inbox<T> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.signal.as_fd()
    }
}

impl<T> fmt::Debug for Inbox<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (waiting, fed) = (self.items.len(), self.source.is_some());
        f.debug_struct("Inbox").field("waiting", &waiting).field("registered", &fed).finish()
    }
}

impl<T> Feed<T> {
    /// Whether the inbox is still there.
    pub fn is_open(&self) -> bool {
        Arc::strong_count(&self.signal) > 1
    }

    /// A full inbox loses `item`.
    pub fn push(&self, item: T) {
        if let Some(items) = self.items.as_ref().filter(|items| items.len() < CAPACITY) {
            _ = items.send(item);
            self.signal.raise();
        }
    }
}

impl<T> Drop for Feed<T> {
    fn drop(&mut self) {
        self.items = None;
        self.signal.raise();
    }
}
