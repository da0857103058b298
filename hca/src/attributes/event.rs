//! What a device reports unasked.

use std::fmt;

use ferrib_wire::Qpn;

use crate::Error;

/// Something that happened in a device: `ibv_async_event` in libibverbs.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// A port changed.
    #[non_exhaustive]
    Port {
        /// The port's number.
        port: u8,
        /// What changed.
        change: PortChange,
    },
    /// Something befell a queue pair.
    #[non_exhaustive]
    QueuePair {
        /// The queue pair's number.
        qpn: Qpn,
        /// What it was.
        event: QpEvent,
    },
    /// A completion queue has failed, and takes no more completions.
    #[non_exhaustive]
    CompletionQueueError {
        /// The queue's number.
        cq: u32,
    },
    /// Something befell a shared receive queue.
    #[non_exhaustive]
    SharedReceiveQueue {
        /// The queue's number.
        srq: u32,
        /// What it was.
        event: SrqEvent,
    },
    /// The device has failed for good. It is the last event.
    Fatal(Error),
}

/// How a port changed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum PortChange {
    /// The link is lost.
    Down,
    /// The link is up, and waits for a subnet manager.
    Initialized,
    /// The port carries data.
    Active,
    /// It has another LID.
    Lid,
    /// Its partition table changed.
    PKeyTable,
    /// Its GID table changed.
    GidTable,
    /// The subnet manager has forgotten its multicast groups, services and subscriptions.
    ClientReregister,
}

/// What befell a queue pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum QpEvent {
    /// Its first packet came while it was only ready to receive.
    Established,
    /// It is in error, and will take no more receives from its shared queue.
    LastReceive,
    /// The peer sent a request that makes no sense. It is now in error.
    InvalidRequest,
    /// The peer asked for memory to which it has no right. It is now in error.
    AccessViolation,
    /// It is in error for a reason that no completion can report.
    Failed,
    /// It has moved to its alternate path. Only rdma-core's programs set one.
    #[doc(hidden)]
    Migrated,
    /// Its peer has moved to a path that is not the alternate one.
    #[doc(hidden)]
    MigrationFailed,
}

/// What befell a shared receive queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum SrqEvent {
    /// It holds fewer receives than its limit, which is now cleared.
    LimitReached,
    /// It is in error.
    Failed,
}

impl fmt::Display for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Port { port, change } => write!(f, "port {port} {}", change.text()),
            Self::QueuePair { qpn, event } => write!(f, "queue pair {qpn} {}", event.text()),
            Self::CompletionQueueError { cq } => write!(f, "completion queue {cq:#x} has failed"),
            Self::SharedReceiveQueue { srq, event } => {
                write!(f, "shared receive queue {srq:#x} {}", event.text())
            }
            Self::Fatal(error) => error.fmt(f),
        }
    }
}

impl PortChange {
    fn text(self) -> &'static str {
        match self {
            Self::Down => "is down",
            Self::Initialized => "has a link",
            Self::Active => "is active",
            Self::Lid => "has a new LID",
            Self::PKeyTable => "has a new partition table",
            Self::GidTable => "has a new GID table",
            Self::ClientReregister => "must register again with the subnet administrator",
        }
    }
}

impl QpEvent {
    fn text(self) -> &'static str {
        match self {
            Self::Established => "has received its first packet",
            Self::LastReceive => "has taken its last shared receive",
            Self::InvalidRequest => "received an invalid request",
            Self::AccessViolation => "refused a peer access to memory",
            Self::Migrated => "has moved to its alternate path",
            Self::MigrationFailed => "cannot follow its peer to another path",
            Self::Failed => "has failed",
        }
    }
}

impl SrqEvent {
    fn text(self) -> &'static str {
        match self {
            Self::LimitReached => "has fallen below its limit",
            Self::Failed => "has failed",
        }
    }
}
