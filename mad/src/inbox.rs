//! A bounded queue from the control task to a user's thread.

use std::fmt;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use crossbeam_channel::{Receiver, Sender, TryRecvError};
use ferrib_verbs::runtime::{Runtime, Signal};

use crate::{Error, Result};

const CAPACITY: usize = 4096;
const MAX_BYTES: usize = 16 << 20;

/// Things that arrive unasked. It holds 4,096, or 16 MiB. Past that, requests are answered
/// with "busy" and notices are dropped.
///
/// In an event loop, call [`poll`](Self::poll) whenever its descriptor is readable.
pub struct Inbox<T> {
    /// Each with its size.
    items: Receiver<(T, usize)>,
    bytes: Arc<AtomicUsize>,
    signal: Arc<Signal>,
    runtime: Runtime,
    /// Whatever makes things arrive, which ends with the inbox.
    source: Option<Box<dyn Send + Sync>>,
}

/// The end of an [`Inbox`] that fills it.
pub(crate) struct InboxSender<T> {
    items: Option<Sender<(T, usize)>>,
    bytes: Arc<AtomicUsize>,
    signal: Arc<Signal>,
}

impl<T> Inbox<T> {
    pub(crate) fn new(runtime: &Runtime) -> Result<(InboxSender<T>, Self)> {
        // An unbounded channel takes memory only as it fills; `InboxSender` keeps the bound.
        let (sender, items) = crossbeam_channel::unbounded();
        let signal = Arc::new(Signal::new().map_err(Error::system)?);
        let bytes = Arc::new(AtomicUsize::new(0));
        let inbox_sender =
            InboxSender { items: Some(sender), bytes: bytes.clone(), signal: signal.clone() };
        Ok((inbox_sender, Self { items, bytes, signal, runtime: runtime.clone(), source: None }))
    }

    pub(crate) fn holding(self, source: impl Send + Sync + 'static) -> Self {
        Self { source: Some(Box::new(source)), ..self }
    }

    /// The next item, or `None` if none comes within `timeout`.
    pub fn wait(&self, timeout: Duration) -> Result<Option<T>> {
        let deadline = self.runtime.deadline(timeout);
        loop {
            if let Some(item) = self.poll()? {
                return Ok(Some(item));
            }
            if timeout.is_zero() || !self.runtime.wait(&[self.as_fd()], deadline) {
                return Ok(None);
            }
        }
    }

    /// The next item, if there is one. This never blocks.
    pub fn poll(&self) -> Result<Option<T>> {
        self.signal.clear();
        let item = match self.items.try_recv() {
            Ok((item, size)) => {
                self.bytes.fetch_sub(size, Ordering::Relaxed);
                Ok(Some(item))
            }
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

impl<T> AsRawFd for Inbox<T> {
    fn as_raw_fd(&self) -> RawFd {
        self.as_fd().as_raw_fd()
    }
}

impl<T> fmt::Debug for Inbox<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let waiting = self.items.len();
        let fed = self.source.is_some();
        f.debug_struct("Inbox").field("waiting", &waiting).field("registered", &fed).finish()
    }
}

impl<T> InboxSender<T> {
    /// Whether the inbox is still there.
    pub fn is_open(&self) -> bool {
        Arc::strong_count(&self.signal) > 1
    }

    /// Adds an item that holds `size` bytes, and says whether there was room.
    pub fn push(&self, item: T, size: usize) -> bool {
        let fits = self.bytes.load(Ordering::Relaxed) + size <= MAX_BYTES;
        let Some(items) = self.items.as_ref().filter(|items| fits && items.len() < CAPACITY) else {
            return false;
        };
        self.bytes.fetch_add(size, Ordering::Relaxed);
        _ = items.send((item, size));
        self.signal.raise();
        true
    }
}

impl<T> Drop for InboxSender<T> {
    fn drop(&mut self) {
        self.items = None;
        self.signal.raise();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn long_items_fill_it_at_16_mib_until_one_is_taken() {
        let (inbox_sender, inbox) = Inbox::new(&Runtime::virtual_time(0)).unwrap();
        assert_eq!((0..20).filter(|&item| inbox_sender.push(item, 1 << 20)).count(), 16);
        assert_eq!(inbox.poll().unwrap(), Some(0));
        assert_eq!([inbox_sender.push(0, 1 << 20), inbox_sender.push(0, 1)], [true, false]);
    }
}
