//! What can go wrong with an interface.

use std::io;

use crate::Status;

/// The result of this crate's operations.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why an operation on an interface failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A setting cannot work.
    #[error("{0}")]
    Invalid(#[doc(hidden)] String),
    /// The port is not an InfiniBand one.
    #[error("IPoIB needs InfiniBand, but the link layer of {0} is Ethernet")]
    Ethernet(#[doc(hidden)] String),
    /// The kernel refused to make or set up the TUN device.
    #[error("cannot create interface {name}: {cause}{}", cure(cause))]
    #[non_exhaustive]
    Tun {
        /// The interface.
        name: String,
        /// What the kernel said.
        cause: io::Error,
    },
    /// The interface has no carrier, or has ended.
    #[error("the IPoIB interface is not up: {0}")]
    NotUp(Status),
    /// Too many packets wait to be sent. This is back-pressure, not a fault.
    #[error("the interface's send queue is full; send again later")]
    Full,
    /// The system refused a descriptor or a thread.
    #[error("cannot start an IPoIB interface: {0}")]
    System(io::Error),
    /// The adapter refused or failed.
    #[error(transparent)]
    Verbs(#[from] ferrib_verbs::Error),
    /// The port's management agent refused or failed.
    #[error(transparent)]
    Mad(#[from] ferrib_mad::Error),
    /// The port's connection manager refused or failed.
    #[error(transparent)]
    Cm(#[from] ferrib_cm::Error),
}

fn cure(cause: &io::Error) -> &'static str {
    match cause.kind() {
        io::ErrorKind::PermissionDenied => {
            ". That needs CAP_NET_ADMIN and access to /dev/net/tun: run as root, or in a network \
             namespace of your own (unshare -rn)"
        }
        io::ErrorKind::NotFound => ". There is no /dev/net/tun: load the tun module",
        io::ErrorKind::AlreadyExists | io::ErrorKind::ResourceBusy => {
            ". That name is taken: choose another"
        }
        _ => "",
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        let kind = match &error {
            Error::Invalid(_) => io::ErrorKind::InvalidInput,
            Error::Ethernet(_) => io::ErrorKind::Unsupported,
            Error::NotUp(_) => io::ErrorKind::NetworkDown,
            Error::Full => io::ErrorKind::WouldBlock,
            Error::Tun { cause, .. } | Error::System(cause) => cause.kind(),
            Error::Verbs(cause) => cause.io_kind(),
            Error::Mad(cause) => cause.io_kind(),
            Error::Cm(cause) => cause.io_kind(),
        };
        Self::new(kind, error)
    }
}
