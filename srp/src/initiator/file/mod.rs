//! A disk that is used as a file.
//!
//! | Module | Job |
//! |---|---|
//! | `transfer` | Cuts a range of bytes into requests |
//! | `queue` | Gives callers room in turn, and keeps writes that overlap in order |
//! | `poller` | Waiting, and the task that polls while nobody else does |

mod poller;
mod queue;
mod transfer;

use std::fmt;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use ferrib_verbs::{Port, ProtectionDomain};
use poller::{Mode, Poller};

use crate::scsi::Lun;
use crate::{Completion, Disk, Error, Initiator, Rejected, Request, TargetAddress};

/// A disk with [`Read`], [`Write`], [`Seek`] and [`FileExt`], for any number of threads and tasks.
///
/// Clones share the session, and each has its own position. The session is kept up while nobody
/// uses it, and ends with the last clone.
///
/// Any range of bytes will do. Writes that share a block are carried out one after the other, so
/// none undoes another, provided that no other initiator writes that block. As with a file, only
/// [`sync_all`](Self::sync_all) or `flush` shows that they are on stable storage. As with a block
/// device, a read stops at the end, and a write there fails with `StorageFull`.
///
/// ```no_run
/// # fn main() -> std::io::Result<()> {
/// # let (port, target): (ferrib_verbs::Port, ferrib_srp::TargetAddress) = None.unwrap();
/// let mut disk = ferrib_srp::DiskFile::open(&port, &target, 0)?;
/// std::io::copy(&mut std::fs::File::open("boot.img")?, &mut disk)?;
/// disk.sync_all()
/// # }
/// ```
#[derive(Clone)]
pub struct DiskFile {
    poller: Arc<Poller>,
    disk: Disk,
    position: u64,
}

impl DiskFile {
    /// Logs in with the default settings, and opens the disk at `lun`.
    pub fn open(port: &Port, target: &TargetAddress, lun: impl Into<Lun>) -> Result<Self, Error> {
        let mut initiator = Initiator::connect(port, target)?;
        let disk = initiator.open(lun)?;
        Self::new(initiator, disk)
    }

    /// Takes over an initiator that has opened `disk`, and has nothing pending.
    pub fn new(initiator: Initiator, disk: Disk) -> Result<Self, Error> {
        if initiator.pending() > 0 {
            return Err(Error::invalid("a disk file needs an initiator with no request pending"));
        }
        initiator.check_own(&disk)?;
        Ok(Self { poller: Arc::new(Poller::new(initiator)?), disk, position: 0 })
    }

    /// A file on the same session, for another disk that the initiator had opened.
    pub fn with_disk(&self, disk: Disk) -> Result<Self, Error> {
        self.poller.queue().initiator.check_own(&disk)?;
        Ok(Self { disk, position: 0, ..self.clone() })
    }

    /// Its size and identity, and what a [`Request`] names.
    pub fn disk(&self) -> &Disk {
        &self.disk
    }

    /// Where to get buffers for requests.
    pub fn pd(&self) -> &ProtectionDomain {
        &self.poller.pd
    }

    /// See [`Initiator::active_path`].
    pub fn active_path(&self) -> Option<usize> {
        self.poller.queue().initiator.active_path()
    }

    /// See [`Initiator::accept_lost_writes`].
    pub fn accept_lost_writes(&self) {
        self.poller.queue().initiator.accept_lost_writes(&self.disk);
    }

    /// Puts every write that has returned on stable storage, or fails: with
    /// [`Error::WritesLost`] inside if the target may no longer have them all.
    pub fn sync_all(&self) -> io::Result<()> {
        Ok(self.execute(Request::flush(&self.disk)).map(drop)?)
    }

    /// Carries out a request, with no copy, once the initiator has room for it.
    pub fn execute(&self, request: Request<'_>) -> Result<Completion, Rejected> {
        finish(self.request(Mode::Blocking, request))
    }
}

/// The same as futures.
///
/// If one is dropped, the requests that it had started still end, and their buffers are then dropped.
/// So a part of a write may land, but never on top of a later write.
#[cfg(feature = "tokio")]
impl DiskFile {
    /// Fills `bytes` from `offset` on, or fails with `UnexpectedEof`.
    pub async fn read_exact_at_async(&self, bytes: &mut [u8], offset: u64) -> io::Result<()> {
        let range = self.disk.check_range(offset, bytes.len() as u64);
        range.map_err(|error| io::Error::new(io::ErrorKind::UnexpectedEof, error))?;
        self.read_range(Mode::Async, bytes, offset).await.map(drop)
    }

    /// Stores `bytes` from `offset` on, or none of them if they do not fit.
    pub async fn write_all_at_async(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        let range = self.disk.check_range(offset, bytes.len() as u64);
        range.map_err(|error| io::Error::new(io::ErrorKind::StorageFull, error))?;
        self.write_range(Mode::Async, bytes, offset).await.map(drop)
    }

    /// See [`sync_all`](Self::sync_all).
    pub async fn sync_all_async(&self) -> io::Result<()> {
        Ok(self.execute_async(Request::flush(&self.disk)).await.map(drop)?)
    }

    /// See [`execute`](Self::execute).
    pub async fn execute_async(&self, request: Request<'_>) -> Result<Completion, Rejected> {
        self.request(Mode::Async, request).await
    }
}

/// The result of a future that blocks in place of returning `Pending`.
fn finish<T>(blocking: impl Future<Output = T>) -> T {
    match std::pin::pin!(blocking).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(result) => result,
        Poll::Pending => unreachable!("a blocking call waits within its poll"),
    }
}

impl FileExt for DiskFile {
    fn read_at(&self, bytes: &mut [u8], offset: u64) -> io::Result<usize> {
        finish(self.read_range(Mode::Blocking, bytes, offset))
    }

    fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<usize> {
        finish(self.write_range(Mode::Blocking, bytes, offset))
    }
}

impl Read for DiskFile {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        self.read_at(bytes, self.position).inspect(|len| self.position += *len as u64)
    }
}

impl Write for DiskFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_at(bytes, self.position).inspect(|len| self.position += *len as u64)
    }

    /// The same as [`sync_all`](Self::sync_all).
    fn flush(&mut self) -> io::Result<()> {
        self.sync_all()
    }
}

impl Seek for DiskFile {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let position = match to {
            SeekFrom::Start(position) => Some(position),
            SeekFrom::End(by) => self.disk.size().checked_add_signed(by),
            SeekFrom::Current(by) => self.position.checked_add_signed(by),
        };
        let beyond = || Error::invalid("cannot seek before the start of the disk, or beyond 2^64");
        self.position = position.ok_or_else(beyond)?;
        Ok(self.position)
    }
}

impl fmt::Debug for DiskFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "DiskFile({}, at {})", self.disk, self.position)
    }
}
