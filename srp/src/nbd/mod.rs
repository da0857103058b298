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
mod protocol;
mod remote;
mod requests;
mod server;
#[cfg(test)]
mod tests;

use std::fmt;
use std::os::fd::AsFd;
use std::os::unix::net::UnixListener;

use crate::{Disk, Error, Initiator};
use remote::Remote;
use server::Server;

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
    ///
    /// With `read_only`, or if the disk is write protected, clients cannot change it.
    pub fn new(
        initiator: Initiator,
        disk: Disk,
        listener: UnixListener,
        read_only: bool,
    ) -> Result<Self, Error> {
        if initiator.pending() > 0 {
            return Err(Error::invalid("an NBD server needs an initiator with no request pending"));
        }
        let geometry = remote::geometry(&disk, read_only);
        let server = Server::new(initiator.runtime().clone(), listener, geometry);
        let server = server.map_err(|error| Error::System(error.into()))?;
        Ok(Self { server, remote: Remote::new(initiator, disk, &geometry)? })
    }

    /// Makes [`run`](Self::run) fail at once, with no draining or flush, when `fd` is readable.
    #[doc(hidden)]
    pub fn abandon_on(&self, fd: impl AsFd) -> Result<(), Error> {
        self.server.abandon_on(fd.as_fd()).map_err(|error| Error::System(error.into()))
    }

    /// Serves until `stop` is readable. It then answers the requests that it has taken, and flushes.
    ///
    /// # Errors
    ///
    /// If that flush fails. Any other failure of the disk goes to the client that met it.
    pub fn run(mut self, stop: impl AsFd) -> Result<(), Error> {
        let served = self.server.run(&mut self.remote, stop.as_fd());
        served.map_err(|error| Error::System(error.into()))
    }
}

impl fmt::Debug for NbdServer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("NbdServer").finish_non_exhaustive()
    }
}
