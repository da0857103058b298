//! Waiting under tokio.
//!
//! On the system's clock, tokio watches the descriptor. In virtual time one task of tokio's runs the
//! scheduler, and sleeps while that is idle. A paused clock moves only once all of tokio's tasks
//! sleep, so it says when the scheduler's may move.

use std::future::poll_fn;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Weak};
use std::task::Poll;
use std::time::{Duration, Instant};

use tokio::net::unix::pipe;
use tokio::runtime::Handle;
use tokio::sync::oneshot;
use tokio::task::JoinHandle;

use crate::virtual_time::{IDLE, Scheduler};
use crate::{Runtime, Task, Watch};

/// How often a descriptor's owner looks by itself, while the process can open no more.
const RECHECK: Duration = Duration::from_millis(1);
/// The step of tokio's timers.
const RESOLUTION: Duration = Duration::from_millis(1);
/// How often a scheduler with nothing due looks whether it still exists.
const LONGEST_SLEEP: Duration = Duration::from_secs(3600);

impl Runtime {
    /// Waits until a descriptor may be readable. In virtual time tasks run meanwhile, and it must be
    /// one of ferrib's.
    ///
    /// # Errors
    ///
    /// Outside a tokio runtime, or in virtual time if tokio's clock is not paused.
    ///
    /// # Panics
    ///
    /// As tokio's sockets do, if its runtime was built without `enable_all`.
    pub async fn readable(&self, fd: BorrowedFd<'_>) -> io::Result<()> {
        self.join_executor()?;
        // A duplicate, since tokio takes a descriptor only once, and any number may wait.
        let Ok(fd) = fd.try_clone_to_owned() else {
            tokio::time::sleep(RECHECK).await;
            return Ok(());
        };
        if !self.is_virtual() {
            // It is never read, so a pipe's type does as well as `AsyncFd`, and needs no `unsafe`.
            return pipe::Receiver::from_owned_fd_unchecked(fd)?.readable().await;
        }
        let (ready, readiness) = oneshot::channel();
        let _task = self.spawn("readiness", Readiness { fd, ready: Some(ready) })?;
        readiness.await.map_err(io::Error::other)
    }

    /// Lets the executor do its other work, during a loop that polls.
    #[doc(hidden)]
    pub async fn relax_async(&self) {
        tokio::task::yield_now().await;
    }

    /// Sees to it that tasks run while the caller's executor does.
    #[doc(hidden)]
    pub fn join_executor(&self) -> io::Result<()> {
        let invalid = |text| io::Error::new(io::ErrorKind::InvalidInput, text);
        let handle = Handle::try_current()
            .map_err(|_| invalid("ferrib's futures must run within a tokio runtime"))?;
        let Some(scheduler) = &self.0 else { return Ok(()) };
        scheduler.with_executor(|executor| {
            if executor.as_ref().is_some_and(|it| it.is_current() && !it.task.is_finished()) {
                return Ok(());
            }
            if !is_clock_paused() {
                return Err(invalid(
                    "virtual time needs tokio's clock to be paused. Use \
                     #[tokio::test(start_paused = true)], with tokio's feature test-util",
                ));
            }
            let task = handle.spawn(run(Arc::downgrade(scheduler)));
            let start = tokio::time::Instant::now();
            let (seen, lead) = Default::default();
            *executor = Some(Executor { task, runtime: handle.id(), start, seen, lead });
            Ok(())
        })
    }
}

/// Whether tokio's clock stands still while the system's moves.
fn is_clock_paused() -> bool {
    let before = tokio::time::Instant::now();
    let start = Instant::now();
    while Instant::now() == start {}
    tokio::time::Instant::now() == before
}

/// The task of tokio's that runs a scheduler.
pub(crate) struct Executor {
    task: JoinHandle<()>,
    runtime: tokio::runtime::Id,
    /// What tokio's clock showed at first, and how far it had come when last seen.
    start: tokio::time::Instant,
    seen: Duration,
    /// How far the scheduler's work has put its clock ahead of that.
    lead: Duration,
}

impl Executor {
    fn is_current(&self) -> bool {
        Handle::try_current().is_ok_and(|handle| handle.id() == self.runtime)
    }

    /// Notes that the scheduler's clock has moved by `tick`, and returns how far it must move on to
    /// keep up with tokio's.
    pub(crate) fn follow(&mut self, tick: Duration) -> Duration {
        if !self.is_current() {
            return Duration::ZERO;
        }
        let seen = whole_steps(self.start.elapsed());
        let elapsed = seen.saturating_sub(std::mem::replace(&mut self.seen, seen));
        let lead = RESOLUTION.min(self.lead + tick);
        self.lead = lead.saturating_sub(elapsed);
        elapsed.saturating_sub(lead)
    }
}

impl Drop for Executor {
    fn drop(&mut self) {
        self.task.abort();
    }
}

async fn run(scheduler: Weak<Scheduler>) {
    loop {
        let Some(scheduler) = scheduler.upgrade() else { return };
        let idle = if scheduler.round() { Some(Duration::ZERO) } else { scheduler.idle_time() };
        let lead = scheduler.with_executor(|executor| executor.as_ref().map(|it| it.lead));
        drop(scheduler);
        match idle.unwrap_or(LONGEST_SLEEP) {
            // Otherwise tokio's timers would never run out while there is traffic.
            _ if lead == Some(RESOLUTION) => tokio::time::sleep(RESOLUTION).await,
            Duration::ZERO => tokio::task::yield_now().await,
            idle => _ = tokio::time::timeout(whole_steps(idle), activity()).await,
        }
    }
}

/// Rounds up, since tokio's own rounding depends on the instant at which its clock was paused.
fn whole_steps(duration: Duration) -> Duration {
    Duration::from_millis(duration.as_nanos().div_ceil(RESOLUTION.as_nanos()) as u64)
}

/// Ends at its second poll, which [`note_activity`](crate::note_activity) brings about.
async fn activity() {
    let mut is_first = true;
    let poll = poll_fn(|context| {
        if !std::mem::take(&mut is_first) {
            return Poll::Ready(());
        }
        IDLE.with_borrow_mut(|idle| idle.push(context.waker().clone()));
        Poll::Pending
    });
    poll.await;
}

/// Tells a future, in virtual time, that its descriptor is readable.
struct Readiness {
    fd: OwnedFd,
    ready: Option<oneshot::Sender<()>>,
}

impl Task for Readiness {
    fn step(&mut self, _: Instant) -> Option<Instant> {
        let mut watch = Watch::default();
        watch.readable(self.fd.as_fd());
        if watch.is_ready() {
            _ = self.ready.take()?.send(());
        }
        None
    }

    fn watch<'a>(&'a self, watch: &mut Watch<'a>) {
        self.ready.iter().for_each(|_| watch.readable(self.fd.as_fd()));
    }
}
