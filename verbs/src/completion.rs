//! The end of a work request.

use std::fmt;

use ferrib_hca::provider::Source;
use ferrib_wire::packet::LinkLayer;
use ferrib_wire::{PKey, Qpn};

use crate::memory::KeyEpoch;
use crate::pd::PdId;
use crate::{Buffer, Error, ErrorKind, Result, Sender, WorkError};

/// What a work request did.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Operation {
    /// A send.
    Send,
    /// An RDMA write.
    Write,
    /// An RDMA read.
    Read,
    /// An atomic compare-and-swap.
    CompareSwap,
    /// An atomic fetch-and-add.
    FetchAdd,
    /// The binding of a key. It is reported only if the device refuses it, with tag 0.
    Expose,
    /// The invalidation of a key.
    Invalidate,
    /// A receive.
    Receive,
    /// A receive that a peer's RDMA write with immediate data used up. Its buffer is empty.
    ReceiveWrite,
}

impl fmt::Display for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Send => "send",
            Self::Write => "RDMA write",
            Self::Read => "RDMA read",
            Self::CompareSwap => "compare-and-swap",
            Self::FetchAdd => "fetch-and-add",
            Self::Expose => "key binding",
            Self::Invalidate => "key invalidation",
            Self::Receive | Self::ReceiveWrite => "receive",
        })
    }
}

/// What came with a received message.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Extra {
    None,
    Immediate(u32),
    /// The peer invalidated `key` at some time after the epoch `after` began.
    Invalidated {
        key: u32,
        pd: PdId,
        after: KeyEpoch,
    },
    /// Only QP0 and QP1 are told.
    Partition(PKey),
}

/// A work request that has ended, with the buffer that it had taken.
#[derive(Debug)]
#[must_use = "a completion may report a failure"]
pub struct Completion {
    pub(crate) tag: u64,
    pub(crate) buffer: Option<Buffer>,
    pub(crate) qp: Qpn,
    pub(crate) operation: Operation,
    pub(crate) error: Option<WorkError>,
    pub(crate) received: u32,
    pub(crate) extra: Extra,
    pub(crate) source: Option<(Source, LinkLayer)>,
}

impl Completion {
    #[inline(always)]
    pub(crate) fn new(
        qp: Qpn,
        operation: Operation,
        tag: u64,
        buffer: Option<Buffer>,
        error: Option<WorkError>,
    ) -> Self {
        Self { tag, buffer, qp, operation, error, received: 0, extra: Extra::None, source: None }
    }

    /// The number that the request was posted with.
    #[inline]
    pub fn tag(&self) -> u64 {
        self.tag
    }

    /// The queue pair that it was posted to, or that drew it from a shared receive queue.
    #[inline]
    pub fn qp(&self) -> Qpn {
        self.qp
    }

    /// What the request was.
    #[inline]
    pub fn operation(&self) -> Operation {
        self.operation
    }

    /// Whether it came from a receive queue.
    #[inline]
    pub fn is_receive(&self) -> bool {
        matches!(self.operation, Operation::Receive | Operation::ReceiveWrite)
    }

    /// Whether it succeeded.
    #[inline]
    pub fn status(&self) -> Result<(), WorkError> {
        self.error.map_or(Ok(()), Err)
    }

    /// Whether it succeeded, with an error that names the request.
    #[inline]
    pub fn check(&self) -> Result<()> {
        self.status().map_err(|error| failure(self.operation, self.qp, error))
    }

    /// Passes on a success, and turns a failure into the error of [`check`](Self::check).
    ///
    /// The buffer of a failure is dropped.
    #[inline]
    pub fn into_result(self) -> Result<Self> {
        match self.error {
            None => Ok(self),
            Some(error) => Err(failure(self.operation, self.qp, error)),
        }
    }

    /// The size of a received message, or of the RDMA write that used up a receive.
    #[inline]
    pub fn received_len(&self) -> usize {
        self.received as usize
    }

    /// The contents of the buffer, or of the first of a chain: after a receive, the message.
    ///
    /// They are empty if there is no buffer.
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        self.buffer.as_deref().unwrap_or_default()
    }

    /// The word that the peer sent beside its message or write.
    #[inline]
    pub fn immediate(&self) -> Option<u32> {
        if let Extra::Immediate(data) = self.extra { Some(data) } else { None }
    }

    /// The key that the peer's send invalidated, until it has been
    /// [reclaimed](crate::Exposed::reclaim).
    #[inline]
    pub fn invalidated(&self) -> Option<u32> {
        if let Extra::Invalidated { key, .. } = self.extra { Some(key) } else { None }
    }

    /// What the remote word held before a successful atomic operation that had a buffer.
    pub fn fetched(&self) -> Option<u64> {
        let atomic = matches!(self.operation, Operation::CompareSwap | Operation::FetchAdd);
        let word = self.bytes().first_chunk().filter(|_| atomic && self.error.is_none());
        word.map(|word| u64::from_ne_bytes(*word))
    }

    /// Where a received datagram came from.
    pub fn sender(&self) -> Option<Sender> {
        let (source, link_layer) = self.source.as_ref()?;
        Some(Sender::new(source, *link_layer, &self.buffer.as_ref()?.front()?))
    }

    /// The buffer, if the request had one to itself.
    ///
    /// The key of an invalidation that failed or was flushed has been
    /// [revoked](crate::Exposed::revoke), so the buffer is safe to use in every case.
    #[inline]
    pub fn into_buffer(self) -> Option<Buffer> {
        self.buffer
    }
}

#[cold]
fn failure(operation: Operation, qp: Qpn, error: WorkError) -> Error {
    let kind = match error {
        WorkError::DeviceFailed => ErrorKind::DeviceFailed,
        error => ErrorKind::Work(error),
    };
    Error::new(kind, format_args!("{operation} on QP {qp} failed: {error}"))
}
