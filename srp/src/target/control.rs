//! How other threads ask things of the one that serves initiators, or NBD clients.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use crossbeam_channel::{Receiver, Sender, bounded};
use ferrib_verbs::runtime::{Runtime, Signal};

use super::LunConfig;
use crate::Error;
use crate::status::Status;

/// Each asker waits for its answer, so more are queued only if the server has stalled.
const MOST_REQUESTS: usize = 64;
/// As long as Linux gives a command.
const TIMEOUT: Duration = Duration::from_secs(30);

pub(crate) enum Request {
    Status(Reply<Status>),
    /// It is answered once no write of those who have lost a LUN can land.
    Configure(Vec<LunConfig>, Reply<()>),
}

/// Dropping it wakes the asker, with or without an answer.
pub(crate) struct Reply<T> {
    sender: Sender<T>,
    signal: Arc<Signal>,
}

impl<T> Reply<T> {
    pub fn send(self, answer: T) {
        // The asker may have given up.
        _ = self.sender.try_send(answer);
    }
}

impl<T> Drop for Reply<T> {
    fn drop(&mut self) {
        self.signal.raise();
    }
}

/// The asking end, for any thread.
#[derive(Clone, Debug)]
pub struct Control {
    runtime: Runtime,
    sender: Sender<Request>,
    signal: Arc<Signal>,
}

/// The server's end.
pub(crate) struct Requests {
    receiver: Receiver<Request>,
    signal: Arc<Signal>,
}

impl Control {
    pub(crate) fn new(runtime: &Runtime) -> Result<(Self, Requests), Error> {
        let (sender, receiver) = bounded(MOST_REQUESTS);
        let signal = Arc::new(Signal::new().map_err(Error::system)?);
        let requests = Requests { receiver, signal: Arc::clone(&signal) };
        Ok((Self { runtime: runtime.clone(), sender, signal }, requests))
    }

    /// The server's sessions and LUNs.
    pub fn status(&self) -> Result<Status, Error> {
        self.ask(Request::Status)?.ok_or_else(|| Error::invalid("the server does not answer"))
    }

    /// `None` if the request has been made, and no answer has come in time.
    pub(super) fn ask<T>(
        &self,
        request: impl FnOnce(Reply<T>) -> Request,
    ) -> Result<Option<T>, Error> {
        let (sender, receiver) = bounded(1);
        let answered = Arc::new(Signal::new().map_err(Error::system)?);
        let request = request(Reply { sender, signal: Arc::clone(&answered) });
        self.sender
            .try_send(request)
            .map_err(|_| Error::invalid("the server has stopped serving"))?;
        self.signal.raise();
        self.runtime.wait(&[answered.as_fd()], self.runtime.deadline(TIMEOUT));
        Ok(receiver.try_recv().ok())
    }
}

impl Requests {
    pub fn take(&self) -> Vec<Request> {
        self.signal.clear();
        self.receiver.try_iter().take(MOST_REQUESTS).collect()
    }
}

impl AsFd for Requests {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.signal.as_fd()
    }
}
