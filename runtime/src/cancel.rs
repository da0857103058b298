//! Ending a thread's work from another thread, whatever it is waiting for.

use std::cell::RefCell;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use super::{Signal, Watch};

thread_local! {
    /// What cancels the work that this thread is doing.
    static CURRENT: RefCell<Option<Arc<Cancellation>>> = const { RefCell::new(None) };
}

/// Cancels the work that is [`run`](Self::run) under it. Its descriptor is readable from then on.
///
/// The work's stack unwinds, with no panic message, from its next [`Runtime::wait`] on the
/// system's clock or [`cancellation_point`]. The destructors that then run may wait as usual.
///
/// [`Runtime::wait`]: super::Runtime::wait
#[derive(Debug)]
pub struct Cancellation {
    is_cancelled: AtomicBool,
    signal: Signal,
}

/// What cancelled work unwinds with.
struct Cancelled;

impl Cancellation {
    /// One that has not happened yet.
    pub fn new() -> io::Result<Arc<Self>> {
        Ok(Arc::new(Self { is_cancelled: AtomicBool::new(false), signal: Signal::new()? }))
    }

    /// Cancels the work. It cannot be undone.
    pub fn cancel(&self) {
        self.is_cancelled.store(true, Ordering::Release);
        self.signal.raise();
    }

    /// Whether [`cancel`](Self::cancel) has been called.
    pub fn is_cancelled(&self) -> bool {
        self.is_cancelled.load(Ordering::Acquire)
    }

    /// Does `work` on this thread, and returns `None` if it was cancelled.
    ///
    /// Whatever the work borrowed may then be half changed, and is fit only to be dropped.
    pub fn run<T>(self: &Arc<Self>, work: impl FnOnce() -> T) -> Option<T> {
        let outer = CURRENT.replace(Some(Arc::clone(self)));
        let outcome = catch_unwind(AssertUnwindSafe(work));
        CURRENT.set(outer);
        match outcome {
            Ok(value) => Some(value),
            Err(payload) if payload.is::<Cancelled>() => None,
            Err(payload) => resume_unwind(payload),
        }
    }
}

impl AsFd for Cancellation {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.signal.as_fd()
    }
}

/// Unwinds if this thread's work has been cancelled. It is for loops that may never sleep, and
/// takes no lock, allocation or system call.
#[inline]
pub fn cancellation_point() {
    let is_cancelled = |current: &RefCell<Option<Arc<Cancellation>>>| {
        current.borrow().as_deref().is_some_and(Cancellation::is_cancelled)
    };
    if CURRENT.try_with(is_cancelled) == Ok(true) && !std::thread::panicking() {
        resume_unwind(Box::new(Cancelled));
    }
}

/// Like [`Watch::wait`], but a cancellation point.
pub(super) fn wait(watch: Watch<'_>, deadline: Instant) -> bool {
    let current = CURRENT.try_with(|current| current.borrow().clone()).ok().flatten();
    let current = current.filter(|_| !std::thread::panicking());
    let mut watch = watch;
    current.iter().for_each(|current| watch.readable(current.as_fd()));
    let is_ready = watch.wait(Some(deadline));
    cancellation_point();
    is_ready
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;
    use std::time::Duration;

    use super::*;
    use crate::Runtime;

    /// Waits when it is dropped, as a connection does for its peer's answer.
    struct WaitsOnDrop<'a>(&'a Cell<bool>);

    impl Drop for WaitsOnDrop<'_> {
        fn drop(&mut self) {
            let runtime = Runtime::system();
            self.0.set(!runtime.wait(&[], runtime.deadline(Duration::from_millis(1))));
        }
    }

    #[test]
    fn an_endless_wait_is_cancelled_and_destructors_still_wait() {
        let cancellation = Cancellation::new().unwrap();
        let waited = Cell::new(false);
        let outcome = std::thread::scope(|scope| {
            scope.spawn(|| cancellation.cancel());
            cancellation.run(|| {
                let _connection = WaitsOnDrop(&waited);
                Runtime::system().sleep(Duration::MAX);
            })
        });
        assert_eq!(outcome, None);
        assert!(waited.get());
    }

    #[test]
    fn a_busy_loop_is_cancelled_but_a_panic_is_no_cancellation() {
        let cancellation = Cancellation::new().unwrap();
        assert_eq!(cancellation.run(cancellation_point), Some(()));
        cancellation.cancel();
        assert_eq!(cancellation.run(cancellation_point), None);
        assert!(catch_unwind(|| cancellation.run(|| resume_unwind(Box::new("a fault")))).is_err());
    }
}
