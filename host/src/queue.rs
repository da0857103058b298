//! The queues that events are about.

use ferrib_verbs::Event;

/// A queue, by the adapter's number for it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Queue {
    Cq(u32),
    Srq(u32),
    Qp(u32),
}

impl Queue {
    /// The one that `event` is about, unless that is a port or the device.
    pub fn of(event: &Event) -> Option<Self> {
        match *event {
            Event::CompletionQueueError { cq, .. } => Some(Self::Cq(cq)),
            Event::SharedReceiveQueue { srq, .. } => Some(Self::Srq(srq)),
            Event::QueuePair { qpn, .. } => Some(Self::Qp(qpn.get())),
            _ => None,
        }
    }
}
