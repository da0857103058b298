//! The request to stop in order.

use std::io;
use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use ferrib::verbs::runtime::Runtime;
use signal_hook::consts::{SIGINT, SIGTERM};

/// A flag for busy loops, and a descriptor for sleepers that stays readable once it is set.
pub struct Stop {
    requested: Arc<AtomicBool>,
    reader: UnixStream,
    /// Until the signal handlers take it.
    writer: Mutex<Option<UnixStream>>,
}

impl Stop {
    pub(super) fn new() -> io::Result<Self> {
        let (reader, writer) = UnixStream::pair()?;
        Ok(Self { requested: Arc::default(), reader, writer: Mutex::new(Some(writer)) })
    }

    /// Another process's request, which also comes if that process dies.
    pub(super) fn of_caller(reader: UnixStream) -> Self {
        Self { requested: Arc::default(), reader, writer: Mutex::new(None) }
    }

    /// Sets the flag once the descriptor is readable, where no signal handler does.
    pub(super) fn follow(&self) {
        while !self.wait(Duration::MAX) {}
        self.requested.store(true, Ordering::Relaxed);
    }

    /// Makes the request from within this process.
    pub(super) fn request(&self) {
        _ = self.reader.shutdown(Shutdown::Read);
    }

    /// The first signal asks for an orderly stop, and a second ends the process.
    pub(super) fn catch_signals(&self) -> io::Result<()> {
        let Some(writer) = ferrib::verbs::lock(&self.writer).take() else { return Ok(()) };
        for signal in [SIGINT, SIGTERM] {
            signal_hook::flag::register_conditional_default(signal, Arc::clone(&self.requested))?;
            signal_hook::flag::register(signal, Arc::clone(&self.requested))?;
            signal_hook::low_level::pipe::register(signal, writer.try_clone()?)?;
        }
        Ok(())
    }

    pub fn is_requested(&self) -> bool {
        self.requested.load(Ordering::Relaxed)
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
}

impl AsFd for Stop {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.reader.as_fd()
    }
}
