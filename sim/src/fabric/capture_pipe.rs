//! The output of a fabric's capture, which may be a pipe with a slow reader.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;

/// How long a fabric that stops waits for other processes to take its last packets. They take real
/// time, whatever the fabric's clock.
pub(super) const DRAIN_TIMEOUT: Duration = Duration::from_secs(1);

/// A file that may be a pipe. A slow reader holds the writer back, until that is asked to stop.
pub(super) struct Interruptible {
    file: File,
    /// Becomes readable with the request to stop.
    stop: Arc<OwnedFd>,
    stopped_at: Option<Instant>,
}

impl Interruptible {
    pub fn create(path: &Path, stop: Arc<OwnedFd>) -> io::Result<Self> {
        let file = File::create(path)?;
        rustix::fs::fcntl_setfl(&file, rustix::fs::OFlags::NONBLOCK)?;
        Ok(Self { file, stop, stopped_at: None })
    }

    fn wait_for_room(&mut self) -> io::Result<()> {
        let room = PollFd::new(&self.file, PollFlags::OUT);
        let mut watched = [room, PollFd::new(&self.stop, PollFlags::IN)];
        let polled = match self.stopped_at.map(|at| DRAIN_TIMEOUT.checked_sub(at.elapsed())) {
            None => poll(&mut watched, None),
            Some(Some(left)) => poll(&mut watched[..1], Timespec::try_from(left).ok().as_ref()),
            Some(None) => return Err(io::Error::other("its reader did not take the last packets")),
        };
        if !watched[1].revents().is_empty() {
            self.stopped_at = Some(Instant::now());
        }
        match polled {
            Ok(_) | Err(Errno::INTR) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }
}

impl Write for Interruptible {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        loop {
            match self.file.write(bytes) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => self.wait_for_room()?,
                outcome => return outcome,
            }
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
