//! The stream's protocol on a QP, and the task that keeps it going.

use std::cell::Cell;
use std::io::{self, ErrorKind};
use std::sync::{Arc, Mutex};
use std::task::Waker;
use std::time::{Duration, Instant};

use ferrib_verbs::{
    Completion, CompletionQueue, Operation, QueuePair, RemoteBuffer, SendRequest, SharedRegion,
    WorkError, lock,
};
use tokio::sync::Notify;

use super::window::{Message, Window};
use crate::Connection;

/// How long a dropped stream goes on sending.
const LINGER: Duration = Duration::from_secs(60);
/// The same once the executor has gone, when that blocks a thread.
const BLOCKING_LINGER: Duration = Duration::from_secs(2);
/// What each further stream gets after one has used that up, so that many dead peers cost little.
const FURTHER_LINGER: Duration = Duration::from_millis(10);

thread_local! {
    /// When a stream last blocked this thread in vain, and by which clock.
    static GAVE_UP_AT: Cell<Option<(Instant, u64)>> = const { Cell::new(None) };
}

pub(super) struct Shared {
    pub state: Mutex<State>,
    /// The ring that the peer fills, and our copy of the peer's.
    pub incoming: SharedRegion,
    pub outgoing: SharedRegion,
    /// Tells the poller that a completion is near, or that the stream has been dropped.
    pub activity: Notify,
}

pub(super) struct State {
    pub window: Window,
    pub reader: Option<Waker>,
    pub writer: Option<Waker>,
    failure: Option<(ErrorKind, String)>,
    /// Messages that the peer's adapter has not acknowledged.
    unacknowledged: usize,
    peer_ring: RemoteBuffer,
    connection: Connection,
    qp: QueuePair,
    /// The poller leaves it here.
    cq: Option<CompletionQueue>,
}

impl State {
    pub fn new(connection: Connection, qp: QueuePair, peer_ring: RemoteBuffer) -> Self {
        Self {
            window: Window::default(),
            reader: None,
            writer: None,
            failure: None,
            unacknowledged: 0,
            peer_ring,
            connection,
            qp,
            cq: None,
        }
    }

    /// Fails once nothing more can be sent or received.
    pub fn check(&self) -> io::Result<()> {
        match &self.failure {
            Some((kind, text)) => Err(io::Error::new(*kind, &**text)),
            None if self.cq.is_some() => Err(io::Error::other(
                "the tokio runtime on which the stream was made has shut down",
            )),
            None => Ok(()),
        }
    }

    /// Whether the peer's adapter has everything.
    pub fn is_delivered(&self) -> bool {
        self.window.is_posted() && self.unacknowledged == 0
    }

    fn is_settled(&self) -> bool {
        self.is_delivered() || self.failure.is_some()
    }

    /// Posts what is due, as far as there is room, and says whether there was any.
    pub fn send(&mut self, outgoing: &SharedRegion) -> bool {
        let before = self.unacknowledged;
        while self.failure.is_none()
            && self.qp.send_room() > 0
            && let Some(message) = self.window.next_message()
        {
            self.unacknowledged += 1;
            self.post(message, outgoing).unwrap_or_else(|error| self.lose_connection(error));
        }
        self.unacknowledged > before
    }

    fn post(&mut self, message: Message, outgoing: &SharedRegion) -> io::Result<()> {
        let Message { bytes, immediate } = message;
        let place = self.peer_ring.slice(bytes.start as u64, bytes.len() as u64);
        let place = place.ok_or_else(|| broken("its ring lies beyond the last address"))?;
        let request = SendRequest::write(&outgoing.span(bytes)?, place);
        Ok(self.qp.post_send(request.immediate(immediate))?)
    }

    fn complete(&mut self, completion: Completion, outgoing: &SharedRegion) {
        match completion.check() {
            // The cause is still to come, or is the connection's end.
            Err(_) if completion.status() == Err(WorkError::Flushed) => {
                if self.qp.outstanding() == 0 {
                    self.lose_connection(io::Error::new(
                        ErrorKind::ConnectionReset,
                        "its QP failed",
                    ));
                }
            }
            Err(error) => self.fail(error.into()),
            Ok(()) if self.failure.is_some() => {}
            Ok(()) if completion.is_receive() => {
                self.receive(completion).unwrap_or_else(|error| self.fail(error));
            }
            Ok(()) => self.unacknowledged -= 1,
        }
        self.send(outgoing);
        let has_news = !self.window.readable().is_empty() || self.window.has_peer_ended();
        self.reader.take_if(|_| has_news).into_iter().for_each(Waker::wake);
        self.writer.take().into_iter().for_each(Waker::wake);
    }

    fn receive(&mut self, completion: Completion) -> io::Result<()> {
        let is_write = completion.operation() == Operation::ReceiveWrite;
        let immediate = completion.immediate().filter(|_| is_write);
        let immediate = immediate.ok_or_else(|| broken("it has sent another kind of message"))?;
        self.window.receive(completion.received_len(), immediate).map_err(broken)?;
        let unused = completion.into_buffer();
        Ok(unused.map_or(Ok(()), |buffer| self.qp.post_receive(buffer, 0))?)
    }

    /// Fails with the reason why the connection ended, if it has, and otherwise with `symptom`.
    fn lose_connection(&mut self, symptom: io::Error) {
        self.fail(self.connection.ended().map_or(symptom, Into::into));
    }

    fn fail(&mut self, error: io::Error) {
        let peer = self.connection.peer();
        let text = || format!("the stream to {peer} is broken: {error}");
        self.failure.get_or_insert_with(|| (error.kind(), text()));
        self.wake_both();
    }

    fn wake_both(&mut self) {
        self.reader.take().into_iter().chain(self.writer.take()).for_each(Waker::wake);
    }
}

fn broken(why: &str) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, format!("the peer broke the protocol: {why}"))
}

impl Drop for Shared {
    /// Delivers what was written, if the executor has shut down before the poller could.
    fn drop(&mut self) {
        let mut state = lock(&self.state);
        let Some(mut cq) = state.cq.take() else { return };
        let runtime = state.qp.pd().device().runtime().clone();
        let start = runtime.now();
        let clock = runtime.clock_id();
        let is_recent = |(at, by)| by == clock && start < at + BLOCKING_LINGER;
        let is_further = GAVE_UP_AT.get().is_some_and(is_recent);
        let deadline = start + if is_further { FURTHER_LINGER } else { BLOCKING_LINGER };
        while !state.is_settled()
            && let Some(left) = deadline.checked_duration_since(runtime.now())
            && let Ok(completion) = cq.wait(left)
        {
            state.complete(completion, &self.outgoing);
        }
        if !state.is_settled() {
            tracing::warn!("a stream to {} ends with bytes unsent", state.connection.peer());
            GAVE_UP_AT.set(Some((runtime.now(), clock)));
        }
    }
}

pub(super) struct Poller {
    /// `None` only as it is dropped.
    pub cq: Option<CompletionQueue>,
    pub shared: Arc<Shared>,
}

impl Poller {
    pub async fn run(mut self) {
        self.run_until(|state| state.window.is_closing).await;
        if tokio::time::timeout(LINGER, self.run_until(State::is_settled)).await.is_err() {
            lock(&self.shared.state).fail(ErrorKind::TimedOut.into());
        }
    }

    async fn run_until(&mut self, is_done: impl Fn(&State) -> bool) {
        let Self { cq: Some(cq), shared } = self else { return };
        while !is_done(&lock(&shared.state)) {
            tokio::select! {
                biased;
                next = cq.wait_async() => {
                    let mut state = lock(&shared.state);
                    match next {
                        Ok(completion) => state.complete(completion, &shared.outgoing),
                        Err(error) => state.fail(error.into()),
                    }
                    if state.failure.is_some() {
                        return state.connection.disconnect();
                    }
                }
                // It then polls for a while again, which is quicker than an interrupt.
                () = shared.activity.notified() => {}
            }
        }
    }
}

impl Drop for Poller {
    fn drop(&mut self) {
        let mut state = lock(&self.shared.state);
        state.cq = self.cq.take();
        state.wake_both();
    }
}
