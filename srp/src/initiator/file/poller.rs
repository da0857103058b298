//! Who polls a shared queue: a caller for a moment, and otherwise a task.

use std::ops::{Deref, DerefMut};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::{Poll, Wake, Waker};
use std::time::{Duration, Instant};

use ferrib_verbs::runtime::polling::Polling;
use ferrib_verbs::runtime::{Signal, Task, TaskHandle, Watch, earliest};
use ferrib_verbs::{ProtectionDomain, lock};

use super::queue::{Extent, Key, Outcome, Queue};
use crate::{Error, Initiator};

/// How soon the task takes over from callers that have stopped polling.
const TAKEOVER: Duration = Duration::from_millis(10);

/// A queue and its task.
pub(super) struct Poller {
    /// First, so that the initiator logs out on the caller's thread, which may wait.
    _task: TaskHandle,
    shared: Arc<Shared>,
    pub pd: ProtectionDomain,
}

struct Shared {
    state: Mutex<State>,
    /// Wakes the task.
    signal: Signal,
}

struct State {
    queue: Queue,
    /// Whether a caller has used the queue since the task's last step.
    was_used: bool,
    /// Whether the task sleeps on the initiator's descriptor and timer, which any use may outdate.
    is_armed: bool,
    /// Whether the task has ended, which before the last caller only a panic makes it do.
    has_no_task: bool,
}

/// How a caller waits. With `Blocking`, a future of this module never returns `Pending`.
#[derive(Clone, Copy)]
pub(super) enum Mode {
    Blocking,
    #[cfg(feature = "tokio")]
    Async,
}

impl Poller {
    pub fn new(initiator: Initiator) -> Result<Self, Error> {
        let pd = initiator.pd.clone();
        let descriptor = initiator.as_fd().try_clone_to_owned().map_err(Error::system)?;
        let state = State {
            queue: Queue::new(initiator)?,
            was_used: false,
            is_armed: false,
            has_no_task: false,
        };
        let signal = Signal::new().map_err(Error::system)?;
        let shared = Arc::new(Shared { state: Mutex::new(state), signal });
        let task = Background { shared: Arc::clone(&shared), descriptor, is_armed: false };
        let _task = pd.device().runtime().spawn("ferrib-srp-disk", task).map_err(Error::system)?;
        Ok(Self { _task, shared, pd })
    }

    /// The queue, for a caller. The task then arms it anew.
    pub fn queue(&self) -> MutexGuard<'_, impl DerefMut<Target = Queue>> {
        let mut state = lock(&self.shared.state);
        state.was_used = true;
        if std::mem::take(&mut state.is_armed) {
            self.shared.signal.raise();
        }
        state
    }

    /// Calls `submit` once the queue has room, and no earlier write overlaps `changes`.
    pub async fn start(
        &self,
        mode: Mode,
        changes: Option<Extent>,
        submit: impl FnOnce(&mut Queue, Key) -> Result<(), Error>,
    ) -> Result<Ticket<'_>, Error> {
        #[cfg(feature = "tokio")]
        if let Mode::Async = mode {
            ferrib_verbs::internal::join_executor(self.pd.device())?;
        }
        let ticket = Ticket { poller: self, key: self.queue().join(changes), mode };
        let submitted = loop {
            ticket.wait().await?;
            let mut queue = self.queue();
            if queue.confirm(ticket.key) {
                break submit(&mut queue, ticket.key);
            }
        };
        submitted.map(|()| ticket)
    }

    /// Has the task poll, and wake `waker` when `key` is ready, unless it is now.
    fn poll_ready(&self, key: Key, waker: &Waker) -> Poll<Result<(), Error>> {
        let mut state = lock(&self.shared.state);
        if state.queue.is_ready(key) {
            return Poll::Ready(Ok(()));
        }
        if state.has_no_task {
            return Poll::Ready(Err(Error::disconnected("the disk file's thread has panicked")));
        }
        state.queue.wake_when_ready(key, waker);
        self.shared.signal.raise();
        Poll::Pending
    }
}

impl Deref for State {
    type Target = Queue;

    fn deref(&self) -> &Queue {
        &self.queue
    }
}

impl DerefMut for State {
    fn deref_mut(&mut self) -> &mut Queue {
        &mut self.queue
    }
}

/// Unlocks, and then drops what the queue has discarded.
fn unlock(mut state: MutexGuard<'_, State>) {
    let discarded = std::mem::take(&mut state.queue.discarded);
    drop(state);
    drop(discarded);
}

/// A caller's entry in the queue. Dropping it gives that up.
pub(super) struct Ticket<'a> {
    poller: &'a Poller,
    key: Key,
    mode: Mode,
}

impl Ticket<'_> {
    /// How the request that was submitted has ended.
    pub async fn outcome(self) -> Outcome {
        self.wait().await.map_err(|error| crate::Rejected { error, buffer: None })?;
        let this = std::mem::ManuallyDrop::new(self);
        this.poller.queue().leave(this.key).expect("it was submitted, and is ready")
    }

    /// Polls for a moment, then sleeps. The nexus ends every command within its timeouts.
    async fn wait(&self) -> Result<(), Error> {
        let runtime = self.poller.pd.device().runtime();
        let mut polling = Polling::default();
        while !self.poll() {
            if !polling.spins(runtime, runtime.now()) {
                return self.sleep().await;
            }
            match self.mode {
                Mode::Blocking => runtime.relax(),
                #[cfg(feature = "tokio")]
                Mode::Async => runtime.relax_async().await,
            }
        }
        Ok(())
    }

    fn poll(&self) -> bool {
        let mut state = lock(&self.poller.shared.state);
        if !state.queue.is_ready(self.key) {
            state.queue.progress();
        }
        let is_ready = state.queue.is_ready(self.key);
        unlock(state);
        is_ready
    }

    async fn sleep(&self) -> Result<(), Error> {
        let runtime = self.poller.pd.device().runtime();
        match self.mode {
            Mode::Blocking => {
                let signal = Arc::new(Raises(Signal::new().map_err(Error::system)?));
                let waker = Waker::from(Arc::clone(&signal));
                loop {
                    if let Poll::Ready(result) = self.poller.poll_ready(self.key, &waker) {
                        return result;
                    }
                    runtime.wait(&[signal.0.as_fd()], runtime.deadline(Duration::MAX));
                    signal.0.clear();
                }
            }
            #[cfg(feature = "tokio")]
            Mode::Async => {
                std::future::poll_fn(|it| self.poller.poll_ready(self.key, it.waker())).await
            }
        }
    }
}

impl Drop for Ticket<'_> {
    fn drop(&mut self) {
        let unwanted = self.poller.queue().leave(self.key);
        drop(unwanted);
    }
}

struct Raises(Signal);

impl Wake for Raises {
    fn wake(self: Arc<Self>) {
        self.0.raise();
    }
}

/// Polls for callers that sleep, and keeps an idle initiator logged in.
struct Background {
    shared: Arc<Shared>,
    descriptor: OwnedFd,
    is_armed: bool,
}

impl Task for Background {
    fn step(&mut self, now: Instant) -> Option<Instant> {
        self.shared.signal.clear();
        let mut state = lock(&self.shared.state);
        state.queue.progress();
        let lapse = state.queue.lapse(now);
        // While callers poll for themselves, interrupts would only slow them.
        self.is_armed = !std::mem::take(&mut state.was_used) || state.queue.has_sleeper();
        state.is_armed = self.is_armed;
        let wait = if self.is_armed { state.queue.initiator.arm() } else { Some(TAKEOVER) };
        unlock(state);
        earliest(lapse, wait.map(|wait| now + wait))
    }

    fn watch<'a>(&'a self, watch: &mut Watch<'a>) {
        watch.readable(self.shared.signal.as_fd());
        if self.is_armed {
            watch.readable(self.descriptor.as_fd());
        }
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        let mut state = lock(&self.shared.state);
        state.has_no_task = true;
        state.queue.wake_sleepers();
    }
}
