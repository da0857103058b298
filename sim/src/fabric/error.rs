//! Why a fabric could not be started, joined or changed.

use std::io;

use ferrib_files::directory::RunDirectoryError;
use rustix::io::Errno;

use super::LinkLayer;
use super::control::VERSION;
use super::naming::MAX_NAME;

/// A failed operation on a fabric. Its text names the operation, the cause and the cure.
#[derive(Debug, thiserror::Error)]
#[error("cannot {operation}: {cause}")]
pub struct FabricError {
    operation: String,
    cause: Cause,
}

impl FabricError {
    pub(crate) fn system(operation: String, error: io::Error) -> Self {
        Self { operation, cause: error.into() }
    }

    /// Runs `work`, and names `operation` in its error.
    pub(super) fn during<T>(
        operation: impl std::fmt::Display,
        work: impl FnOnce() -> Result<T, Cause>,
    ) -> Result<T, Self> {
        work().map_err(|cause| Self { operation: operation.to_string(), cause })
    }
}

#[derive(Debug, thiserror::Error)]
pub(super) enum Cause {
    #[error(
        "{0:?} is not a valid name. Use 1 to {MAX_NAME} letters, digits, `-`, `_` and `.`, \
         starting with a letter or digit"
    )]
    Name(String),
    #[error("no such fabric is running. Start it with `ferrib fabric {0}`")]
    NotRunning(String),
    #[error("a fabric of that name is already running. Stop it, or choose another name")]
    Running,
    #[error("{0}")]
    Directory(#[from] RunDirectoryError),
    #[error(
        "the other side speaks version {0} of the fabric's protocol and this build speaks \
         version {VERSION}. Use the same release of ferrib for the fabric and all its nodes"
    )]
    Version(u16),
    #[error("the fabric gave no answer in time. Is its process stopped?")]
    Silent,
    #[error("the fabric has stopped")]
    Closed,
    #[error("the fabric has ended without handing over its last packets")]
    Unfinished,
    #[error("the fabric now carries {fabric}, and the node's port is for {node}. Restart either")]
    OtherLayer { fabric: LinkLayer, node: LinkLayer },
    #[error("the other side sent a message that makes no sense")]
    Garbled,
    #[error("{0}")]
    Refused(String),
    #[error("{0}{cure}", cure = cure(.0))]
    System(#[from] io::Error),
}

impl From<Errno> for Cause {
    fn from(errno: Errno) -> Self {
        Self::System(errno.into())
    }
}

fn cure(error: &io::Error) -> &'static str {
    match Errno::from_io_error(error) {
        Some(Errno::MFILE | Errno::TOOMANYREFS) => ". Raise the limit with `ulimit -n`",
        Some(Errno::NOMEM | Errno::NOSPC) => ". Free some memory, or raise the container's limit",
        Some(Errno::FBIG) => ". Rings count as files, so raise the limit with `ulimit -f`",
        _ => "",
    }
}

impl From<FabricError> for io::Error {
    fn from(error: FabricError) -> Self {
        let kind = match &error.cause {
            Cause::Name(_) => io::ErrorKind::InvalidInput,
            Cause::NotRunning(_) => io::ErrorKind::NotFound,
            Cause::Running => io::ErrorKind::AddrInUse,
            Cause::Silent => io::ErrorKind::TimedOut,
            Cause::Closed => io::ErrorKind::ConnectionReset,
            Cause::Refused(_) => io::ErrorKind::ConnectionRefused,
            Cause::System(cause) => cause.kind(),
            _ => io::ErrorKind::Other,
        };
        Self::new(kind, error)
    }
}
