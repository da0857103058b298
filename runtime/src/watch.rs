//! Sleeping on descriptors.

use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;

/// The descriptors that wake a task.
#[derive(Debug, Default)]
pub struct Watch<'a>(Vec<PollFd<'a>>);

impl<'a> Watch<'a> {
    /// Wakes the task while `fd` can be read, or has been closed by its peer.
    pub fn readable(&mut self, fd: BorrowedFd<'a>) {
        self.0.push(PollFd::from_borrowed_fd(fd, PollFlags::IN));
    }

    /// Wakes the task while `fd` can be written.
    pub fn writable(&mut self, fd: BorrowedFd<'a>) {
        self.0.push(PollFd::from_borrowed_fd(fd, PollFlags::OUT));
    }

    /// Whether a descriptor is ready now.
    pub(super) fn is_ready(&mut self) -> bool {
        !self.0.is_empty() && self.poll(Some(Duration::ZERO))
    }

    /// Sleeps until a descriptor is ready (`true`) or the system's clock reaches `deadline`.
    pub(super) fn wait(&mut self, deadline: Option<Instant>) -> bool {
        loop {
            let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
            if self.poll(left) {
                return true;
            }
            if deadline.is_some_and(|deadline| Instant::now() >= deadline) {
                return false;
            }
        }
    }

    fn poll(&mut self, timeout: Option<Duration>) -> bool {
        let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
        match poll(&mut self.0, timeout.as_ref()) {
            Ok(ready) => ready > 0,
            Err(Errno::INTR) => false,
            // The kernel is short of memory. Waking early is always safe; spinning would not help.
            Err(_) => {
                std::thread::sleep(Duration::from_millis(1));
                true
            }
        }
    }
}
