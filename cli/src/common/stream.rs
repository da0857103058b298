//! Output that a full pipe cannot hold up once its command has been cancelled.

use std::fmt;
use std::fs::{self, File};
use std::io::{self, IsTerminal, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use ferrib::verbs::runtime::Runtime;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::net::{SendFlags, send};

use super::Stop;
use super::stop::Interrupted;

/// A terminal that polls as writable takes this much without blocking.
const TERMINAL_PIECE: usize = 256;
/// The kernel has no event for the arrival of a FIFO's reader.
const READER_INTERVAL: Duration = Duration::from_millis(20);

/// The reader of standard output has left, having all that it wanted.
#[derive(Debug, thiserror::Error)]
#[error("standard output is closed")]
struct Closed;

/// Whether a command failed only because its standard output was closed.
pub fn is_closed_output(error: &super::Error) -> bool {
    let inner = error.downcast_ref::<io::Error>().and_then(io::Error::get_ref);
    inner.is_some_and(|inner| inner.is::<Closed>())
}

/// Any thread may write to it. Clones share it.
///
/// Once its command is cancelled it takes only what fits at once.
#[derive(Clone)]
pub struct Stream(Arc<Inner>);

struct Inner {
    file: File,
    kind: Kind,
    is_stdout: bool,
    stop: Arc<Stop>,
}

enum Kind {
    /// A write of up to this many bytes waits for no reader, if the file polls as writable.
    File(usize),
    Socket,
}

impl Stream {
    pub(super) fn stdout(file: File, stop: &Arc<Stop>) -> io::Result<Self> {
        Self::with(file, true, stop)
    }

    pub(super) fn new(file: File, stop: &Arc<Stop>) -> io::Result<Self> {
        Self::with(file, false, stop)
    }

    fn with(mut file: File, is_stdout: bool, stop: &Arc<Stop>) -> io::Result<Self> {
        let file_type = file.metadata()?.file_type();
        let kind = if file_type.is_socket() {
            Kind::Socket
        } else if file.is_terminal() {
            Kind::File(TERMINAL_PIECE)
        } else if !file_type.is_fifo() {
            Kind::File(usize::MAX)
        } else if let Ok(own) = open_nonblocking(format!("/proc/self/fd/{}", file.as_raw_fd())) {
            // Opened anew, since O_NONBLOCK would reach every process that shares the original.
            file = own;
            Kind::File(usize::MAX)
        } else {
            Kind::File(libc::PIPE_BUF)
        };
        Ok(Self(Arc::new(Inner { file, kind, is_stdout, stop: Arc::clone(stop) })))
    }

    pub fn file(&self) -> &File {
        &self.0.file
    }
}

impl Inner {
    fn write(&self, bytes: &[u8]) -> io::Result<usize> {
        loop {
            self.wait_for_room()?;
            let written = match self.kind {
                Kind::File(most) => rustix::io::write(&self.file, &bytes[..bytes.len().min(most)]),
                Kind::Socket => send(&self.file, bytes, SendFlags::DONTWAIT | SendFlags::NOSIGNAL),
            };
            if written != Err(Errno::AGAIN) {
                return Ok(written?);
            }
        }
    }

    /// It fails rather than unwinds, since a log line may be written under a lock.
    fn wait_for_room(&self) -> io::Result<()> {
        let mut watched = [
            PollFd::new(&self.file, PollFlags::OUT),
            PollFd::new(self.stop.cancellation(), PollFlags::IN),
        ];
        rustix::io::retry_on_intr(|| poll(&mut watched, None))?;
        if watched[0].revents().is_empty() {
            return Err(io::Error::other(Interrupted));
        }
        Ok(())
    }
}

impl Write for &Stream {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes).map_err(|error| match error.kind() {
            _ if !self.0.is_stdout => error,
            kind @ io::ErrorKind::BrokenPipe => io::Error::new(kind, Closed),
            kind => io::Error::new(kind, format!("cannot write to standard output: {error}")),
        })
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Write for Stream {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        (&*self).write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl AsFd for Stream {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.file.as_fd()
    }
}

impl AsRawFd for Stream {
    fn as_raw_fd(&self) -> RawFd {
        self.0.file.as_raw_fd()
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.file.fmt(f)
    }
}

/// If `path` is a FIFO, opens it for writing once it has a reader. That wait can be cancelled.
pub fn open_fifo(path: &Path) -> io::Result<Option<File>> {
    while is_fifo(path) {
        match open_nonblocking(path) {
            Err(error) if error.raw_os_error() == Some(libc::ENXIO) => {
                Runtime::system().sleep(READER_INTERVAL);
            }
            outcome => return outcome.map(Some),
        }
    }
    Ok(None)
}

pub fn is_fifo(path: &Path) -> bool {
    fs::metadata(path).is_ok_and(|found| found.file_type().is_fifo())
}

fn open_nonblocking(path: impl AsRef<Path>) -> io::Result<File> {
    File::options().write(true).custom_flags(libc::O_NONBLOCK).open(path)
}
