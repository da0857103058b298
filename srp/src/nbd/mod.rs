//! A remote disk as a Network Block Device.
//!
//! | Module | Job |
//! |---|---|
//! | `protocol` | The formats and the negotiation |
//! | `client` | One connection |
//! | `requests` | Requests in progress, cut to the disk's limits |
//! | `server` | The loop |
//! | `disk`, `remote` | What the server needs of a disk, and an initiator as that |

mod client;
mod disk;
#[cfg(test)]
mod fuzz;
mod protocol;
mod remote;
mod requests;
mod server;
#[cfg(test)]
mod tests;

use std::os::fd::AsFd;
use std::os::unix::net::UnixListener;
use std::{fmt, io};

use crate::{Disk, Error, Initiator};
use remote::Remote;
use server::{Server, StopError};

/// Serves one disk to NBD clients: fixed newstyle, pipelined, with flush, FUA and trim.
///
/// Up to 32 clients share the disk. Their requests must be whole blocks, and read or write at most
/// 32 MiB. The memory for all of them is allocated here, and none while they are served.
pub struct NbdServer {
    server: Server,
    remote: Remote,
}

impl NbdServer {
    /// A server for a disk that `initiator` has opened. Nothing may be pending on it.
    pub fn new(initiator: Initiator, disk: Disk, listener: UnixListener) -> Result<Self, Error> {
        if initiator.pending() > 0 {
            return Err(Error::invalid("an NBD server needs an initiator with no request pending"));
        }
        initiator.check_own(&disk)?;
        let geometry = remote::geometry(&disk);
        let server =
            Server::new(initiator.runtime().clone(), listener, geometry).map_err(Error::system)?;
        Ok(Self { server, remote: Remote::new(initiator, disk, &geometry)? })
    }

    /// Refuses every change, as the server does anyway for a disk that is write protected.
    #[must_use]
    pub fn read_only(mut self, read_only: bool) -> Self {
        self.server.set_read_only(read_only || self.remote.disk.is_read_only());
        self
    }

    /// Serves until `stop` is readable. It then answers the requests that it has taken, and flushes.
    ///
    /// The reading end of an [`io::pipe`] will do: dropping the other end stops the server.
    ///
    /// # Errors
    ///
    /// If that flush fails, or no path has worked for two seconds of the stop. Any other failure
    /// of the disk goes to the client that met it.
    pub fn run(mut self, stop: impl AsFd) -> Result<(), Error> {
        self.server.run(&mut self.remote, stop.as_fd()).map_err(|halt| match halt {
            StopError::NoPath => {
                let text = "the NBD server was stopped while it had no path to the target";
                let cause = io::Error::new(io::ErrorKind::NotConnected, text).into();
                Error::Flush { lun: self.remote.disk.lun(), cause }
            }
            StopError::Flush(failure) => {
                let cause = io::Error::from_raw_os_error(failure as i32).into();
                Error::Flush { lun: self.remote.disk.lun(), cause }
            }
            StopError::System(error) => Error::system(error),
        })
    }
}

impl fmt::Debug for NbdServer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("NbdServer").finish_non_exhaustive()
    }
}
