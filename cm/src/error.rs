//! Why a connection failed or ended.

use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use ferrib_verbs::QpKind;
use ferrib_wire::cm::RejectReason;
use ferrib_wire::internal::cm::{Reject, SidrStatus};
use ferrib_wire::{Qpn, ServiceId};

/// The result of an operation of this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failed operation, and its cause.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{}: {}", .0.0, .0.1)]
pub struct Error(Arc<(String, Cause)>);

impl Error {
    pub(crate) fn new(what: impl Into<String>, cause: impl Into<Cause>) -> Self {
        Self(Arc::new((what.into(), cause.into())))
    }

    /// What went wrong, for a program to match on.
    pub fn cause(&self) -> &Cause {
        &self.0.1
    }

    /// The peer's REJ, if it sent one.
    pub fn rejection(&self) -> Option<&Rejection> {
        match self.cause() {
            Cause::Rejected(rejection) => Some(rejection),
            _ => None,
        }
    }

    /// Whether the peer never answered.
    pub fn is_timeout(&self) -> bool {
        matches!(self.cause(), Cause::Unanswered { .. })
    }

    /// The kind that it has as an [`io::Error`].
    #[doc(hidden)]
    pub fn io_kind(&self) -> io::ErrorKind {
        self.cause().io_kind()
    }
}

impl Cause {
    fn io_kind(&self) -> io::ErrorKind {
        use io::ErrorKind as Kind;
        match self {
            Cause::Rejected(_) | Cause::NotOffered { .. } => Kind::ConnectionRefused,
            Cause::Unanswered { .. } | Cause::Expired => Kind::TimedOut,
            Cause::Disconnected | Cause::Stale => Kind::ConnectionReset,
            Cause::Closed => Kind::NotConnected,
            Cause::Unresolved { .. } => Kind::HostUnreachable,
            Cause::PortDown(_) => Kind::NetworkDown,
            Cause::ServiceInUse(_) => Kind::AddrInUse,
            Cause::ForeignAddress { .. } => Kind::AddrNotAvailable,
            Cause::PrivateData { .. }
            | Cause::WrongKind { .. }
            | Cause::UnusableQp(_)
            | Cause::Invalid(_) => Kind::InvalidInput,
            Cause::Limit { .. } => Kind::QuotaExceeded,
            Cause::Mad(error) => error.io_kind(),
            Cause::Verbs(error) => error.io_kind(),
            Cause::System(error) => error.kind(),
        }
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        Self::new(error.io_kind(), error)
    }
}

impl From<Cause> for io::Error {
    fn from(cause: Cause) -> Self {
        Self::new(cause.io_kind(), cause)
    }
}

impl From<Rejection> for io::Error {
    fn from(rejection: Rejection) -> Self {
        Self::new(io::ErrorKind::ConnectionRefused, rejection)
    }
}

/// What went wrong.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Cause {
    /// The peer sent a REJ.
    #[error("{0}")]
    Rejected(Rejection),
    /// The peer's CM is silent.
    #[error(
        "{peer} did not answer our CM {message}, sent {sent} times in {waited:.1?}. Check that \
         a program on that port is running, and keeps up with its backlog"
    )]
    #[non_exhaustive]
    Unanswered {
        /// The kind of message, such as `REQ`.
        #[doc(hidden)]
        message: &'static str,
        /// Where it went.
        peer: ferrib_mad::Address,
        /// How often.
        sent: u8,
        /// Since the first.
        waited: Duration,
    },
    /// The peer sent a DREQ.
    #[error("the peer disconnected")]
    Disconnected,
    /// This side ended it.
    #[error("it was closed on this side")]
    Closed,
    /// The peer's QP number turned up in two connections.
    #[error("the peer has reused a connected QP's number, so it has restarted. Connect again")]
    Stale,
    /// The request was neither accepted nor rejected in time.
    #[error("the request was left undecided for over a minute, and has been rejected")]
    Expired,
    /// The peer has no such datagram service.
    #[error("the peer answered \"{}\" (SIDR status {status}). Check that the service runs", SidrStatus::new(*status))]
    #[non_exhaustive]
    NotOffered {
        /// The status of its SIDR_REP.
        status: u8,
    },
    /// No GID is known for an IP address.
    #[error("no port is known to have the address {address}: {details}")]
    #[non_exhaustive]
    Unresolved {
        /// The address.
        address: IpAddr,
        /// What each resolver found.
        #[doc(hidden)]
        details: String,
    },
    /// An Ethernet port carries no data.
    #[error("the port is not active: {0}")]
    PortDown(#[doc(hidden)] String),
    /// A service ID has one listener.
    #[error("something on this port already serves {0}. Stop it, or choose another")]
    ServiceInUse(ServiceId),
    /// The private data does not fit.
    #[error("{len} bytes of private data are too many for this {message}, which holds {limit}")]
    #[non_exhaustive]
    PrivateData {
        /// The kind of message.
        #[doc(hidden)]
        message: &'static str,
        /// The size given.
        len: usize,
        /// The most that fits.
        limit: usize,
    },
    /// The QP is of the wrong kind.
    #[error("QP {qpn} is {kind}, but this needs {needed}")]
    #[non_exhaustive]
    WrongKind {
        /// The QP.
        qpn: Qpn,
        /// What it is.
        kind: QpKind,
        /// What it should be.
        #[doc(hidden)]
        needed: &'static str,
    },
    /// The QP cannot be given to a new connection.
    #[error(
        "QP {0} is in use, has been connected before, or belongs to another port. Make a new one"
    )]
    UnusableQp(Qpn),
    /// An argument makes no sense.
    #[error("{0}")]
    Invalid(#[doc(hidden)] &'static str),
    /// A limit was reached.
    #[error("the port has reached its limit of {limit} {what}. Release some first")]
    #[non_exhaustive]
    Limit {
        /// How many there can be.
        limit: usize,
        /// Of what.
        #[doc(hidden)]
        what: &'static str,
    },
    /// A management operation failed.
    #[error(transparent)]
    Mad(#[from] ferrib_mad::Error),
    /// The device refused, or has failed.
    #[error(transparent)]
    Verbs(#[from] ferrib_verbs::Error),
    /// The system refused.
    #[error("cannot make a descriptor to wait on: {0}. Check `ulimit -n`")]
    System(#[from] io::Error),
    /// A service asked for an IP address that its port does not have.
    #[error("the port does not have the address {address}. {cure}, or listen on 0.0.0.0")]
    #[non_exhaustive]
    ForeignAddress {
        /// The address.
        address: IpAddr,
        /// How the port can get it.
        #[doc(hidden)]
        cure: &'static str,
    },
}

/// `data` as the private data of a `message`, after `header`.
pub(crate) fn private_data<const N: usize>(
    message: &'static str,
    header: &[u8],
    data: &[u8],
) -> Result<[u8; N], Cause> {
    let len = data.len();
    let limit = N - header.len();
    ferrib_wire::internal::cm::padded(&[header, data].concat()).ok_or(Cause::PrivateData {
        message,
        len,
        limit,
    })
}

/// A peer's refusal.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the peer sent CM REJ {} (\"{reason}\"){}", reason.get(), hint(*reason))]
pub struct Rejection {
    reason: RejectReason,
    private_data: Box<[u8]>,
}

ferrib_verbs::internal::codec! {
    Rejection as (RejectReason, Vec<u8>): |it| (it.reason, it.private_data.to_vec()),
        |(reason, data)| Some(Rejection { reason, private_data: data.into() });
}

impl Rejection {
    pub(crate) fn new(reject: &Reject) -> Self {
        Self { reason: reject.reason(), private_data: reject.private_data().into() }
    }

    /// Why. It is [`RejectReason::CONSUMER`] if the peer's application decided.
    pub fn reason(&self) -> RejectReason {
        self.reason
    }

    /// All 148 bytes of the REJ's private data.
    pub fn private_data(&self) -> &[u8] {
        &self.private_data
    }
}

fn hint(reason: RejectReason) -> &'static str {
    match reason {
        RejectReason::INVALID_SERVICE_ID => {
            ". Nothing there listens on that service ID, or on that address and port"
        }
        RejectReason::CONSUMER => ". Its application refused",
        RejectReason::NO_RESOURCES => ". It is overloaded: try again later",
        RejectReason::TIMEOUT | RejectReason::INVALID_COMM_ID => ". It had given up waiting",
        RejectReason::STALE_CONNECTION => {
            ". It remembers an earlier connection of this QP number: try again with a new QP"
        }
        RejectReason::INVALID_GID => ". It lacks that GID or partition, or has no route back",
        RejectReason::CM_REDIRECT | RejectReason::PORT_REDIRECT => {
            ". It names no other port, or the redirections do not end"
        }
        RejectReason::INVALID_MTU => ". Give both ports the same MTU",
        RejectReason::INVALID_TRANSPORT => ". Both QPs must be RC, or both UC",
        _ => "",
    }
}
