//! Remote disks as Network Block Devices.
//!
//! | Module | Job |
//! |---|---|
//! | `negotiation`, `protocol` | The formats: of options, and of requests and replies |
//! | `client`, `socket` | One connection |
//! | `requests`, `piece` | Requests in progress, cut to the disk's limits |
//! | `accounts` | Each client's share of the memory, and its replies |
//! | `server` | The loop |
//! | `storage`, `remote` | What the server needs of its disks, and an initiator as that |

mod accounts;
mod client;
#[cfg(test)]
mod fuzz;
mod negotiation;
mod piece;
mod protocol;
mod remote;
mod requests;
mod server;
mod socket;
mod storage;
#[cfg(test)]
mod tests;

use std::os::fd::AsFd;
use std::os::unix::net::UnixListener;
use std::{fmt, io};

use remote::Remote;
use server::{Server, StopError};

use crate::scsi::Lun;
use crate::target::Control;
use crate::{Disk, Error, Initiator};

/// Serves disks to NBD clients: fixed newstyle, pipelined, with flush, FUA, trim, zeroing and block
/// status.
///
/// Up to 32 clients share the disks, and each is told the size that its disk has when it connects.
/// A request reads or writes at most 32 MiB. The memory for all requests is allocated here.
pub struct NbdServer {
    server: Server<Remote>,
}

impl NbdServer {
    /// A server for a disk that `initiator` has opened, under any name. Nothing may be pending on it.
    pub fn new(initiator: Initiator, disk: Disk, listener: UnixListener) -> Result<Self, Error> {
        initiator.check_own(&disk)?;
        Self::serving(initiator, Some(disk), None, listener)
    }

    /// A server for whatever LUNs the target has when a client connects, each named by its number.
    ///
    /// If there is just one now, that disk is also the default export, and goes by any other name.
    pub fn for_all_luns(mut initiator: Initiator, listener: UnixListener) -> Result<Self, Error> {
        let luns = initiator.luns()?;
        let default = if let [only] = luns[..] { Some(initiator.open(only)?) } else { None };
        Self::serving(initiator, default, Some(luns), listener)
    }

    fn serving(
        initiator: Initiator,
        default: Option<Disk>,
        luns: Option<Vec<Lun>>,
        listener: UnixListener,
    ) -> Result<Self, Error> {
        if initiator.pending() > 0 {
            return Err(Error::invalid("an NBD server needs an initiator with no request pending"));
        }
        let runtime = initiator.runtime().clone();
        let remote = Remote::new(initiator, default, luns)?;
        let server = Server::new(runtime, listener, remote).map_err(Error::system)?;
        server.watch_for_storage(Remote::control_fd).map_err(Error::system)?;
        Ok(Self { server })
    }

    /// Refuses every change, as the server does anyway for a disk that is write protected.
    #[must_use]
    pub fn read_only(mut self, read_only: bool) -> Self {
        self.server.storage().read_only = read_only;
        self
    }

    pub(crate) fn control(&mut self) -> Control {
        self.server.storage().control()
    }

    /// Serves until `stop` is readable. It then answers the requests that it has taken, and flushes.
    ///
    /// The reading end of an [`io::pipe`] will do: dropping the other end stops the server.
    ///
    /// # Errors
    ///
    /// If a flush fails, or no path has worked for two seconds of the stop. Any other failure of a
    /// disk goes to the client that met it.
    pub fn run(mut self, stop: impl AsFd) -> Result<(), Error> {
        let (export, cause) = match self.server.run(stop.as_fd()) {
            Ok(()) => return Ok(()),
            Err(StopError::System(error)) => return Err(Error::system(error)),
            Err(StopError::NoPath(export)) => {
                let text = "the NBD server was stopped while it had no path to the target";
                (export, io::Error::new(io::ErrorKind::NotConnected, text))
            }
            Err(StopError::Flush(export, failure)) => {
                (Some(export), io::Error::from_raw_os_error(failure as i32))
            }
        };
        Err(Error::Flush { lun: self.server.storage().lun(export), cause: cause.into() })
    }
}

impl fmt::Debug for NbdServer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("NbdServer").finish_non_exhaustive()
    }
}
