//! Why a management operation failed.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use ferrib_wire::internal::rmpp;
use ferrib_wire::mad::{Class, Status};
use ferrib_wire::{Gid, Lid, PKey};

use crate::{Address, Summary};

/// The result of a management operation.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a management operation failed.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The operation needs InfiniBand.
    #[error(
        "{operation} needs InfiniBand, but the link layer of port {port} is Ethernet. \
         RoCE has no subnet manager: name peers by GID or IP address"
    )]
    #[non_exhaustive]
    Ethernet {
        /// What was tried.
        #[doc(hidden)]
        operation: &'static str,
        /// The port.
        port: u8,
    },
    /// The link is down.
    #[error("cannot send {request}: port {port} is down. Check the cable and the switch port")]
    #[non_exhaustive]
    PortDown {
        /// What was to be sent.
        request: Summary,
        /// The port.
        port: u8,
    },
    /// The link is up, but nobody has configured the port.
    #[error(
        "cannot send {request}: port {port} has a link, but no subnet manager has made it \
         ACTIVE yet. Wait for its sweep, or start one, such as opensm, if the fabric has none"
    )]
    #[non_exhaustive]
    NoSubnetManager {
        /// What was to be sent.
        request: Summary,
        /// The port.
        port: u8,
    },
    /// The subnet administrator does not answer.
    #[error(
        "the SA at LID {lid} did not answer {request} within {waited:.1?}. Its subnet manager \
         may have stopped, be in its first sweep or be overloaded"
    )]
    #[non_exhaustive]
    SaSilent {
        /// What was sent.
        request: Summary,
        /// Where the port believes the SA to be.
        lid: Lid,
        /// For how long it was repeated.
        waited: Duration,
    },
    /// A peer does not answer.
    #[error("{peer} did not answer {request} within {waited:.1?}. {}", silence_hint(*pkey))]
    #[non_exhaustive]
    NoAnswer {
        /// What was sent.
        request: Summary,
        /// To whom.
        peer: Address,
        /// For how long it was repeated.
        waited: Duration,
        /// Our P_Key, if partitions can have kept the request out.
        pkey: Option<PKey>,
    },
    /// A peer answered with an error.
    #[error("{peer} refused {request}: {status} (status {:#06x})", status.get())]
    #[non_exhaustive]
    Status {
        /// What was sent.
        request: Summary,
        /// To whom.
        peer: Address,
        /// What it said.
        status: Status,
    },
    /// The SA knows no path.
    #[error("the SA knows no path to {to}. {hint}")]
    #[non_exhaustive]
    NoPath {
        /// Where to.
        to: Gid,
        /// Our P_Key, if it makes us a limited member of the partition.
        limited: Option<PKey>,
        /// The likely cause, and its cure.
        #[doc(hidden)]
        hint: String,
    },
    /// The port does not belong to the partition.
    #[error(
        "port {port} has no P_Key for partition {:#06x}. Add the port to it in the subnet \
         manager's configuration", pkey.partition()
    )]
    #[non_exhaustive]
    NoPartition {
        /// The partition.
        pkey: PKey,
        /// The port.
        port: u8,
    },
    /// A long message did not get through.
    #[error("the RMPP transfer for {request} with {peer} was aborted: {reason}")]
    #[non_exhaustive]
    Aborted {
        /// What was sent.
        request: Summary,
        /// To whom.
        peer: Address,
        /// Why.
        #[doc(hidden)]
        reason: rmpp::Reason,
    },
    /// The MAD cannot be sent as it is.
    #[error("cannot send {request}: {problem}")]
    #[non_exhaustive]
    Unsendable {
        /// What was to be sent.
        request: Summary,
        /// What is wrong with it.
        #[doc(hidden)]
        problem: &'static str,
    },
    /// Another agent has these requests.
    #[error("another agent on this port already serves class {0}. Stop that one first")]
    Claimed(Class),
    /// No request could match a [`Claim`](crate::Claim).
    #[error("cannot serve class {class}: {problem}")]
    #[non_exhaustive]
    BadClaim {
        /// The class.
        class: Class,
        /// What is wrong with the claim.
        #[doc(hidden)]
        problem: &'static str,
    },
    /// Too much is waiting.
    #[error("too many MADs are waiting on this port. Try again when some have been answered")]
    Overloaded,
    /// A [`Pending`](crate::Pending) was asked again.
    #[error("the result of this request has been taken already")]
    Taken,
    /// The device was closed, or has failed.
    #[error("the port's management service has stopped: its device was closed or has failed")]
    Stopped,
    /// The device refused.
    #[error(transparent)]
    Verbs(#[from] ferrib_verbs::Error),
    /// The system refused.
    #[error("cannot make a descriptor to wait on: {0}. Check `ulimit -n`")]
    System(Arc<io::Error>),
}

impl Error {
    pub(crate) fn system(error: std::io::Error) -> Self {
        Self::System(Arc::new(error))
    }

    /// The status with which a peer refused, if that is what happened.
    pub fn status(&self) -> Option<Status> {
        match self {
            Self::Status { status, .. } => Some(*status),
            _ => None,
        }
    }
}

fn silence_hint(pkey: Option<PKey>) -> String {
    match pkey {
        None => "Check that it is up".into(),
        Some(pkey) if pkey.is_full() => {
            format!("Check that it is up, and in the partition of P_Key {pkey}")
        }
        Some(pkey) => format!(
            "Check that it is up, and a full member of the partition: this port has only limited \
             membership (P_Key {pkey})"
        ),
    }
}

impl Error {
    /// The kind that it has as an [`io::Error`].
    #[doc(hidden)]
    pub fn io_kind(&self) -> io::ErrorKind {
        use io::ErrorKind as Kind;
        match self {
            Self::Ethernet { .. } => Kind::Unsupported,
            Self::PortDown { .. } | Self::NoSubnetManager { .. } | Self::Stopped => {
                Kind::NetworkDown
            }
            Self::SaSilent { .. } | Self::NoAnswer { .. } => Kind::TimedOut,
            Self::NoPath { .. } => Kind::HostUnreachable,
            Self::NoPartition { .. } => Kind::NetworkUnreachable,
            Self::Aborted { .. } => Kind::ConnectionAborted,
            Self::Unsendable { .. } | Self::BadClaim { .. } | Self::Taken => Kind::InvalidInput,
            Self::Claimed(_) => Kind::AddrInUse,
            Self::Overloaded => Kind::WouldBlock,
            Self::Status { .. } => Kind::Other,
            Self::Verbs(error) => error.io_kind(),
            Self::System(error) => error.kind(),
        }
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        Self::new(error.io_kind(), error)
    }
}
