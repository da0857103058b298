//! Why an operation failed.

use std::io;
use std::time::Duration;

use ferrib_wire::cm::RejectReason;

use crate::Status;
use crate::rpc::Refusal;

/// The result of an operation of this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failed operation, its cause, and where one is known its cure.
#[derive(Clone, Debug, thiserror::Error)]
#[error("cannot {}: {}{}", .0.what, .0.cause, .0.advice)]
pub struct Error(Box<Details>);

#[derive(Clone, Debug)]
struct Details {
    what: String,
    cause: Cause,
    advice: String,
}

/// What went wrong.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Cause {
    /// The server refused the operation.
    #[error("{0}")]
    Status(Status),
    /// The server refused the call before NFS saw it.
    #[error("{0}")]
    Refused(Refusal),
    /// The connection could not be made, or has ended.
    #[error(transparent)]
    Connection(#[from] ferrib_cm::Error),
    /// The device refused, or a request on the connection failed.
    #[error(transparent)]
    Verbs(#[from] ferrib_verbs::Error),
    /// The server broke the protocol.
    #[error("the server's reply is malformed: {0}")]
    Malformed(&'static str),
    /// Nothing succeeded for the whole [timeout](crate::Options::timeout). The operation may
    /// still have taken effect.
    #[error("no request has been served for {waited:?}: {obstacle}")]
    #[non_exhaustive]
    TimedOut {
        /// The timeout.
        waited: Duration,
        /// The last thing that stood in the way.
        obstacle: String,
    },
    /// The reply was lost, and then the session. Sending the request again might repeat its effect.
    #[error("the server lost the session before it answered. Look whether the change was made")]
    OutcomeUnknown,
    /// The server has lost data that was not committed.
    #[error("the server has lost writes from its cache. Look the file up, and write them again")]
    WritesLost,
    /// An argument makes no sense, or a limit was reached.
    #[error("{0}")]
    Invalid(&'static str),
}

impl Error {
    /// `uid` is the user that the client acts as.
    pub(crate) fn new(what: String, cause: Cause, uid: u32) -> Self {
        let advice = cause.advice(uid);
        Self(Box::new(Details { what, cause, advice }))
    }

    /// What went wrong, for a program to match on.
    pub fn cause(&self) -> &Cause {
        &self.0.cause
    }

    /// The server's status, if it refused the operation.
    pub fn status(&self) -> Option<Status> {
        if let Cause::Status(status) = self.cause() { Some(*status) } else { None }
    }
}

impl Cause {
    fn advice(&self, uid: u32) -> String {
        let is_unheard =
            |reason| matches!(reason, RejectReason::INVALID_SERVICE_ID | RejectReason::CONSUMER);
        match self {
            Self::Connection(error)
                if error.rejection().is_some_and(|it| is_unheard(it.reason())) =>
            {
                "\nAn NFS server must be told to listen for RDMA. On Linux, set `rdma=y` under \
                 [nfsd] in /etc/nfs.conf, or run `echo rdma 20049 > /proc/fs/nfsd/portlist`."
                    .into()
            }
            Self::Status(Status::ACCESS) if uid == 0 => {
                "\nWe act as root, whom an export squashes to `nobody` unless it has \
                 `no_root_squash`. Act as a user who has the right, or change the export."
                    .into()
            }
            Self::Status(Status::ACCESS) => format!(
                "\nWe act as user {uid}. Check that user's rights on the server, that the export \
                 admits our address, and that it does not squash users (`all_squash`)."
            ),
            Self::Status(Status::PERM) => format!(
                "\nEither user {uid} may not do that, or the export wants a privileged source \
                 port, and then needs the option `insecure`."
            ),
            Self::Status(Status::NOENT) => {
                "\nPaths start at the server's NFSv4 root, and an export that does not admit our \
                 address is hidden. See `exportfs -v` there."
                    .into()
            }
            _ => String::new(),
        }
    }

    fn io_kind(&self) -> io::ErrorKind {
        match self {
            Self::Status(status) => status.io_kind(),
            Self::Refused(Refusal::Authentication(_)) => io::ErrorKind::PermissionDenied,
            Self::Refused(_) => io::ErrorKind::Unsupported,
            Self::Connection(error) => io::Error::from(error.clone()).kind(),
            Self::Verbs(error) => io::Error::from(error.clone()).kind(),
            Self::Malformed(_) => io::ErrorKind::InvalidData,
            Self::TimedOut { .. } => io::ErrorKind::TimedOut,
            Self::OutcomeUnknown | Self::WritesLost => io::ErrorKind::Other,
            Self::Invalid(_) => io::ErrorKind::InvalidInput,
        }
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        Self::new(error.cause().io_kind(), error)
    }
}

impl From<Cause> for io::Error {
    fn from(cause: Cause) -> Self {
        Self::new(cause.io_kind(), cause)
    }
}
