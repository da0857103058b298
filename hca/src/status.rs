//! Why a work request failed.

/// Why a work request failed. Unless it says otherwise, a connected QP is in error afterwards.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, thiserror::Error)]
#[non_exhaustive]
pub enum WorkError {
    /// The request was not carried out, because the QP was in error or was dropped.
    #[error("flushed: the queue pair was in error or closed; an earlier completion may say why")]
    Flushed,
    /// A message was larger than its receive buffer, the MTU of a datagram, or the device's limit.
    #[error("local length error: the message does not fit its buffer or the path")]
    LocalLength,
    /// The device could not make sense of the request.
    #[error("local operation error: the device refused the request itself")]
    LocalOperation,
    /// A local key does not allow the access.
    #[error("local protection error: the buffer is not registered for this access")]
    LocalProtection,
    /// A key could not be bound or invalidated.
    #[error("key error: the key could not be bound or invalidated")]
    Key,
    /// The peer's answer did not fit the request.
    #[error("bad response: the peer's answer does not fit the request")]
    BadResponse,
    /// The peer's write with immediate data, or its invalidation, named a key that forbids it.
    #[error("local access error: the peer named a key that does not allow its request")]
    LocalAccess,
    /// The peer does not allow the operation, or its receive buffer was too small.
    #[error(
        "remote invalid request: the peer does not allow this operation, or its receive buffer is too small"
    )]
    RemoteInvalidRequest,
    /// The peer refused the key or the range.
    #[error(
        "remote access error: the key is wrong or invalidated, or does not allow this access to this range"
    )]
    RemoteAccess,
    /// The peer failed for a reason of its own.
    #[error("remote operation error: the peer could not carry out the request")]
    RemoteOperation,
    /// The peer never acknowledged the request.
    #[error(
        "transport retries exceeded: the peer does not answer; check that it runs and that the link is up"
    )]
    RetriesExceeded,
    /// The peer had no receive buffer, again and again.
    #[error(
        "RNR retries exceeded: the peer has no receive posted; post more there, or allow more retries"
    )]
    RnrRetriesExceeded,
    /// The peer gave the operation up.
    #[error("remote aborted: the peer gave up the operation")]
    RemoteAborted,
    /// The adapter has failed or vanished. The request may or may not have been carried out.
    #[error("the device has failed; close it and open it again")]
    DeviceFailed,
    /// The device gave a code that this driver does not know.
    #[error("the device reported the unknown completion syndrome {0:#04x}")]
    Unknown(u8),
}

impl WorkError {
    pub(crate) fn io_kind(self) -> std::io::ErrorKind {
        use std::io::ErrorKind as Kind;
        match self {
            Self::Flushed => Kind::ConnectionAborted,
            Self::RemoteAborted | Self::RemoteOperation => Kind::ConnectionReset,
            Self::RetriesExceeded | Self::RnrRetriesExceeded => Kind::TimedOut,
            Self::RemoteAccess | Self::LocalAccess => Kind::PermissionDenied,
            Self::LocalOperation
            | Self::LocalProtection
            | Self::Key
            | Self::RemoteInvalidRequest => Kind::InvalidInput,
            Self::LocalLength | Self::BadResponse => Kind::InvalidData,
            Self::DeviceFailed => Kind::NetworkDown,
            Self::Unknown(_) => Kind::Other,
        }
    }
}

impl From<WorkError> for std::io::Error {
    fn from(error: WorkError) -> Self {
        Self::new(error.io_kind(), error)
    }
}
