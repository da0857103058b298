//! What can go wrong.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use ferrib_cm::Connection;

use crate::scsi::{Lun, Sense, SenseKey, Status};
use crate::{InitiatorId, RejectReason};

/// A part of an error's text. It can only be printed, since its words may change.
#[derive(Clone)]
pub struct Detail(String);

impl From<String> for Detail {
    fn from(text: String) -> Self {
        Self(text)
    }
}

impl fmt::Display for Detail {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl fmt::Debug for Detail {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// Why an operation of the initiator or the target failed. Its text names cause and cure.
///
/// Match a variant with `{ .. }`, since each may gain fields.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The target refused the login.
    #[error("SRP login to {target} was refused ({reason})\n{}", reason.advice(*initiator))]
    #[non_exhaustive]
    Refused {
        /// The target's GID or IP address.
        target: Detail,
        /// What it answered.
        reason: RejectReason,
        /// The ID that we logged in with.
        initiator: InitiatorId,
    },
    /// No connection came about, for a reason below SRP.
    #[error("SRP login to {target} failed: {cause}")]
    #[non_exhaustive]
    Unreachable {
        /// The target's GID or IP address.
        target: Detail,
        /// What the connection manager reported.
        cause: Arc<ferrib_cm::Error>,
    },
    /// The disk failed a command, and said why.
    #[error("{command} on LUN {lun} failed: {sense}")]
    #[non_exhaustive]
    Check {
        /// The command, in words.
        command: Detail,
        /// Where it was sent.
        lun: Lun,
        /// The reason.
        sense: Sense,
    },
    /// A command ended with a status other than GOOD, and no sense data.
    #[error("{command} on LUN {lun} ended with {status}")]
    #[non_exhaustive]
    Status {
        /// The command, in words.
        command: Detail,
        /// Where it was sent.
        lun: Lun,
        /// How it ended.
        status: Status,
    },
    /// The target reported success, but not for the whole transfer.
    #[error(
        "{command} on LUN {lun} was answered with a residual of {residual} bytes, so it is not whole; the target is at fault"
    )]
    #[non_exhaustive]
    Incomplete {
        /// The command, in words.
        command: Detail,
        /// Where it was sent.
        lun: Lun,
        /// By how much the transfer was too short or too long.
        residual: u32,
    },
    /// A command was never answered in time, and has been aborted.
    #[error(
        "{command} on LUN {lun} got no answer within {timeout:?} and was aborted; check the target's storage, or raise the command timeout"
    )]
    #[non_exhaustive]
    TimedOut {
        /// The command, in words.
        command: Detail,
        /// Where it was sent.
        lun: Lun,
        /// How long each try was given.
        timeout: Duration,
    },
    /// The session ended under a command that is not sent again. It may have been carried out.
    #[error("{command} was cut off, and may or may not have been carried out: {cause}")]
    #[non_exhaustive]
    Interrupted {
        /// The command, in words.
        command: Detail,
        /// Why the session ended.
        cause: Arc<Error>,
    },
    /// No path to the target has worked for the reconnect timeout.
    #[error("no path to the SRP target has worked for {timeout:?}: {cause}")]
    #[non_exhaustive]
    NoPath {
        /// The reconnect timeout.
        timeout: Duration,
        /// The latest failure.
        cause: Arc<Error>,
    },
    /// The connection to the target ended.
    #[error("the SRP connection was lost: {0}")]
    #[non_exhaustive]
    Disconnected(Detail),
    /// The target broke the rules of SRP or SCSI.
    #[error("the SRP target broke the protocol: {0}")]
    #[non_exhaustive]
    Protocol(Detail),
    /// Another disk answers in place of the one that was opened.
    #[error(
        "LUN {lun} was {expected}, but a different disk answers there, {found}; nothing is sent to it. Check what the target serves, and open the disk again"
    )]
    #[non_exhaustive]
    DifferentDisk {
        /// The disk's number when it was opened.
        lun: Lun,
        /// That disk, in words.
        expected: Detail,
        /// The one that answers now.
        found: Detail,
    },
    /// A disk cannot be found again, because its identifier does not tell it from another.
    #[error(
        "LUN {lun} cannot be followed to another path or number, because LUNs {} and {} have the same identifiers; nothing is sent to it. Give each disk its own serial number at the target (LIO's vpd_unit_serial, SCST's t10_dev_id)",
        twins[0], twins[1]
    )]
    #[non_exhaustive]
    AmbiguousDisk {
        /// The disk's number when it was opened.
        lun: Lun,
        /// Two LUNs that look alike.
        twins: [Lun; 2],
    },
    /// A flush cannot vouch for earlier writes, which the target may have lost with its cache.
    ///
    /// Every later flush fails too, until [`accept_lost_writes`](crate::Initiator::accept_lost_writes).
    #[error(
        "LUN {lun} may have lost writes that were not yet flushed: its session ended, it restarted or its storage failed, and it cannot show that its cache survived. Open the disk again, and repeat all writes since the last flush that succeeded"
    )]
    #[non_exhaustive]
    WritesLost {
        /// The disk.
        lun: Lun,
    },
    /// The target has no disk at a LUN.
    #[error("the target has no disk at LUN {lun}; `ferrib srp info` lists its LUNs")]
    #[non_exhaustive]
    NoSuchDisk {
        /// The number that was asked for.
        lun: Lun,
    },
    /// A range does not lie within the disk.
    #[error(
        "{len} bytes at offset {offset} reach past the end of LUN {lun}, which has {size} bytes"
    )]
    #[non_exhaustive]
    OutOfRange {
        /// The disk.
        lun: Lun,
        /// The range's start.
        offset: u64,
        /// Its length.
        len: u64,
        /// The disk's size.
        size: u64,
    },
    /// As many requests are pending as the queue's depth allows.
    #[error("the initiator's queue is full; collect a completion first, or raise its depth")]
    #[non_exhaustive]
    QueueFull,
    /// A request or a setting cannot be carried out as it is.
    #[error("{0}")]
    #[non_exhaustive]
    Invalid(Detail),
    /// A LUN's file cannot be opened.
    #[error("cannot serve {path:?} as a LUN: {cause}")]
    #[non_exhaustive]
    File {
        /// The file.
        path: PathBuf,
        /// What the system said.
        cause: Arc<io::Error>,
    },
    /// A target or an NBD server could not flush a LUN as it stopped.
    #[error("the final flush of LUN {lun} failed, so writes may be lost: {cause}")]
    #[non_exhaustive]
    Flush {
        /// The disk.
        lun: Lun,
        /// What its storage said.
        cause: Arc<io::Error>,
    },
    /// The target cannot listen for logins.
    #[error("the SRP target cannot listen: {0}")]
    #[non_exhaustive]
    Listen(Arc<ferrib_cm::Error>),
    /// A management query or service failed.
    #[error("{0}")]
    #[non_exhaustive]
    Management(Arc<ferrib_mad::Error>),
    /// The adapter failed an operation.
    #[error("{0}")]
    #[non_exhaustive]
    Verbs(Arc<ferrib_verbs::Error>),
    /// The system refused a thread or a descriptor.
    #[error("SRP cannot get a thread or a file descriptor: {0}; check `ulimit -n` and `ulimit -u`")]
    #[non_exhaustive]
    System(Arc<io::Error>),
}

impl Error {
    /// The sense data, if the disk failed a command.
    pub fn sense(&self) -> Option<Sense> {
        match self {
            Self::Check { sense, .. } => Some(*sense),
            _ => None,
        }
    }

    /// Whether the session is sound, but its target port does not serve the disk at present.
    pub(crate) fn is_inaccessible(&self) -> bool {
        self.sense().is_some_and(|it| it.is_inaccessible() || it.is(Sense::IN_TRANSITION))
    }

    /// What the system or the storage said, if a file or a flush failed.
    pub fn io_error(&self) -> Option<&io::Error> {
        match self {
            Self::File { cause, .. } | Self::Flush { cause, .. } | Self::System(cause) => {
                Some(cause)
            }
            _ => None,
        }
    }

    #[cold]
    pub(crate) fn invalid(problem: impl ToString) -> Self {
        Self::Invalid(problem.to_string().into())
    }

    #[cold]
    pub(crate) fn disconnected(cause: impl ToString) -> Self {
        Self::Disconnected(cause.to_string().into())
    }

    /// Why a work request failed. If its connection was ended first, that says more.
    #[cold]
    pub(crate) fn ended<'a>(
        connections: impl IntoIterator<Item = &'a Connection>,
        symptom: impl ToString,
    ) -> Self {
        let cause = connections.into_iter().find_map(Connection::ended);
        cause.map_or_else(|| Self::disconnected(symptom), Self::disconnected)
    }

    #[cold]
    pub(crate) fn posting<T>(rejected: ferrib_verbs::Rejected<T>) -> Self {
        ferrib_verbs::Error::from(rejected).into()
    }

    #[cold]
    pub(crate) fn protocol(problem: impl ToString) -> Self {
        Self::Protocol(problem.to_string().into())
    }

    pub(crate) fn system(cause: impl Into<io::Error>) -> Self {
        Self::System(Arc::new(cause.into()))
    }
}

impl From<ferrib_verbs::Error> for Error {
    fn from(error: ferrib_verbs::Error) -> Self {
        Self::Verbs(Arc::new(error))
    }
}

impl From<ferrib_mad::Error> for Error {
    fn from(error: ferrib_mad::Error) -> Self {
        Self::Management(Arc::new(error))
    }
}

impl Error {
    fn io_kind(&self) -> io::ErrorKind {
        use io::ErrorKind as Kind;
        match self {
            Self::Refused { .. } => Kind::ConnectionRefused,
            Self::Check { sense, .. } if sense.code() == Sense::NO_SPACE.code() => {
                Kind::StorageFull
            }
            Self::Check { sense, .. } if sense.key() == SenseKey::DATA_PROTECT => {
                Kind::PermissionDenied
            }
            Self::Check { sense, .. } if sense.key() == SenseKey::ILLEGAL_REQUEST => {
                Kind::InvalidInput
            }
            Self::Check { .. } | Self::Status { .. } | Self::WritesLost { .. } => Kind::Other,
            Self::TimedOut { .. } | Self::NoPath { .. } => Kind::TimedOut,
            // Not `Interrupted`, which callers take as leave to try again.
            Self::Interrupted { .. } | Self::Disconnected(_) => Kind::ConnectionReset,
            Self::Incomplete { .. } | Self::Protocol(_) => Kind::InvalidData,
            Self::DifferentDisk { .. } | Self::AmbiguousDisk { .. } | Self::NoSuchDisk { .. } => {
                Kind::NotFound
            }
            Self::OutOfRange { .. } | Self::Invalid(_) => Kind::InvalidInput,
            Self::QueueFull => Kind::WouldBlock,
            Self::Unreachable { cause, .. } | Self::Listen(cause) => cause.io_kind(),
            Self::Management(cause) => cause.io_kind(),
            Self::Verbs(cause) => cause.io_kind(),
            Self::File { cause, .. } | Self::Flush { cause, .. } | Self::System(cause) => {
                cause.kind()
            }
        }
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        Self::new(error.io_kind(), error)
    }
}
