//! Requests that were not posted.

use std::{fmt, io};

use ferrib_wire::Qpn;

use crate::ErrorKind;

/// Why a request was not posted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum PostError {
    /// The queue is full. This is back-pressure, not a fault.
    #[error("the queue is full; poll its completion queue, then post again")]
    Full,
    /// The QP has not been connected or made ready.
    #[error("the queue pair is not ready to send; connect it first")]
    NotReady,
    /// This kind of QP, or this device, has no such operation.
    #[error("this kind of queue pair, or this device, cannot carry out that operation")]
    Unsupported,
    /// A datagram has no destination, or a connected QP was given one.
    #[error("a datagram needs a destination, and a connected queue pair takes none")]
    Destination,
    /// A buffer, a key or an address handle belongs to another domain or device.
    #[error("the buffer, key or address handle belongs to another protection domain or device")]
    WrongDomain,
    /// A key is to be invalidated on another QP than the one that exposed it.
    #[error("a key must be invalidated on the queue pair that exposed it")]
    WrongQueuePair,
    /// More buffers are chained than the queue was built for.
    #[error("too many buffers are chained; build the queue with a larger max_pieces")]
    TooManyPieces,
    /// The inline bytes exceed what the QP was built for.
    #[error(
        "too many inline bytes; use a buffer, or build the queue pair with a larger max_inline"
    )]
    InlineTooLong,
    /// The payload is larger than the remote buffer.
    #[error("the payload is larger than the remote buffer")]
    BeyondRemote,
    /// An atomic operation's buffer or word is not 8 bytes, or the word is not aligned.
    #[error("an atomic operation needs a buffer of exactly 8 bytes and an aligned remote word")]
    AtomicShape,
    /// A datagram's receive buffer has no room for a payload after the network header.
    #[error("a datagram's receive buffer needs 40 bytes more than the payload")]
    NoHeaderRoom,
    /// The QP takes its receives from a shared queue, or was built with none.
    #[error("the queue pair has no receive queue of its own")]
    NoReceiveQueue,
    /// Every key of the pool is in use. This is back-pressure, not a fault.
    #[error("every key of the pool is in use; invalidate one, then expose again")]
    NoKey,
    /// A span or a shared buffer is larger than [`Buffer::MAX_CAPACITY`](crate::Buffer::MAX_CAPACITY).
    #[error("one request moves less than 2 GiB; post it in slices")]
    TooLong,
    /// A [raw span](crate::ProtectionDomain::raw_span) is to receive on a QP that has
    /// [inline receives](crate::QueuePairBuilder::inline_receives).
    #[error("only the device can fill a raw span; build the queue pair without inline_receives")]
    InlineReceives,
}

/// A request that was not posted, with what it had taken.
pub struct Rejected<T> {
    error: PostError,
    qp: Option<Qpn>,
    returned: T,
}

impl<T> Rejected<T> {
    #[inline(always)]
    pub(crate) fn new(error: PostError, qp: Option<Qpn>, returned: T) -> Self {
        Self { error, qp, returned }
    }

    /// Why the request was not posted.
    pub fn error(&self) -> PostError {
        self.error
    }

    /// Whether the same request can succeed once completions have been polled.
    pub fn is_back_pressure(&self) -> bool {
        matches!(self.error, PostError::Full | PostError::NoKey)
    }

    /// What the request had taken, untouched.
    pub fn into_inner(self) -> T {
        self.returned
    }

    /// The error to pass on, and what the request had taken.
    pub fn into_parts(self) -> (crate::Error, T) {
        let kind = match self.error {
            PostError::Full | PostError::NoKey => ErrorKind::Exhausted,
            PostError::Unsupported => ErrorKind::Unsupported,
            _ => ErrorKind::InvalidInput,
        };
        (crate::Error::new(kind, &self), self.returned)
    }
}

impl<T> fmt::Display for Rejected<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.qp {
            Some(qp) => write!(f, "cannot post to QP {qp}: {}", self.error),
            None => write!(f, "cannot post to a shared receive queue: {}", self.error),
        }
    }
}

impl<T> fmt::Debug for Rejected<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Rejected");
        fields.field("error", &self.error).field("qp", &self.qp).finish_non_exhaustive()
    }
}

impl<T> std::error::Error for Rejected<T> {}

impl<T> From<Rejected<T>> for crate::Error {
    /// Drops what the request had taken.
    fn from(rejected: Rejected<T>) -> Self {
        rejected.into_parts().0
    }
}

impl PostError {
    fn io_kind(self) -> io::ErrorKind {
        match self {
            Self::Full | Self::NoKey => io::ErrorKind::WouldBlock,
            Self::NotReady => io::ErrorKind::NotConnected,
            Self::Unsupported => io::ErrorKind::Unsupported,
            _ => io::ErrorKind::InvalidInput,
        }
    }
}

impl From<PostError> for io::Error {
    fn from(error: PostError) -> Self {
        Self::new(error.io_kind(), error)
    }
}

impl<T> From<Rejected<T>> for io::Error {
    /// Drops what the request had taken.
    fn from(rejected: Rejected<T>) -> Self {
        Self::new(rejected.error.io_kind(), Rejected::new(rejected.error, rejected.qp, ()))
    }
}
