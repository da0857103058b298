//! Counters that add up.
//!
//! Accepting a packet yields a [`CountGuard`], which cannot be copied, and counts the packet when it
//! is dropped. So no path, however it ends, can count a packet twice or not at all.

use std::fmt;
use std::sync::{Arc, Mutex};

use ferrib_verbs::lock;

/// Why a packet was dropped before it reached the adapter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum DropReason {
    /// The port was down, or the broadcast group not joined.
    NoCarrier,
    /// It was no IP packet.
    Malformed,
    /// It exceeded the path's MTU and could not be fragmented.
    TooBig,
    /// Its next hop answered neither ARP nor neighbour discovery.
    Unresolved,
    /// The subnet administrator gave no path to its next hop.
    NoPath,
    /// Its multicast group could not be joined.
    NoGroup,
    /// Too many packets were waiting for the same destination.
    QueueFull,
    /// The interface stopped first.
    Stopped,
}

impl DropReason {
    const ALL: [Self; 8] = [
        Self::NoCarrier,
        Self::Malformed,
        Self::TooBig,
        Self::Unresolved,
        Self::NoPath,
        Self::NoGroup,
        Self::QueueFull,
        Self::Stopped,
    ];

    /// Its name in reports, such as `no_carrier`.
    pub fn name(self) -> &'static str {
        match self {
            Self::NoCarrier => "no_carrier",
            Self::Malformed => "malformed",
            Self::TooBig => "too_big",
            Self::Unresolved => "unresolved",
            Self::NoPath => "no_path",
            Self::NoGroup => "no_group",
            Self::QueueFull => "queue_full",
            Self::Stopped => "stopped",
        }
    }
}

/// What has become of an interface's packets, at one instant.
///
/// `accepted = completed + failed + dropped() + pending()` always holds, and nothing is pending
/// once the interface has stopped.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// Packets taken for sending.
    pub accepted: u64,
    /// Those that the adapter sent.
    pub completed: u64,
    /// Those that the adapter would not take, failed to send, or still had at the stop.
    pub failed: u64,
    /// IP packets that came from the fabric.
    pub received: u64,
    /// Packets from the fabric that were malformed, or for which the host had no room.
    pub receive_errors: u64,
    drops: [u64; DropReason::ALL.len()],
}

impl Counters {
    /// Packets dropped, for all reasons together.
    pub fn dropped(&self) -> u64 {
        self.drops.iter().sum()
    }

    /// Packets dropped for one reason.
    pub fn dropped_for(&self, reason: DropReason) -> u64 {
        self.drops[reason as usize]
    }

    /// Each reason, with the packets dropped for it.
    pub fn drops(&self) -> impl Iterator<Item = (DropReason, u64)> + use<> {
        DropReason::ALL.into_iter().zip(self.drops)
    }

    /// Packets that are queued or with the adapter.
    pub fn pending(&self) -> u64 {
        self.accepted.saturating_sub(self.completed + self.failed + self.dropped())
    }
}

impl fmt::Display for Counters {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { accepted, completed, failed, received, .. } = self;
        write!(f, "accepted {accepted} = completed {completed} + failed {failed}")?;
        for (reason, count) in self.drops().filter(|&(_, count)| count > 0) {
            write!(f, " + {} {count}", reason.name())?;
        }
        write!(f, " + pending {}; received {received}", self.pending())
    }
}

#[derive(Clone, Debug, Default)]
pub(crate) struct SharedCounters(Arc<Mutex<Counters>>);

impl SharedCounters {
    pub(crate) fn accept(&self) -> CountGuard {
        lock(&self.0).accepted += 1;
        CountGuard { counters: Some(self.clone()), outcome: Outcome::Dropped(DropReason::Stopped) }
    }

    pub(crate) fn count_received(&self) {
        lock(&self.0).received += 1;
    }

    pub(crate) fn count_receive_error(&self) {
        lock(&self.0).receive_errors += 1;
    }

    pub(crate) fn snapshot(&self) -> Counters {
        *lock(&self.0)
    }
}

#[derive(Clone, Copy, Debug)]
enum Outcome {
    Completed,
    Failed,
    Dropped(DropReason),
}

/// Counts one outgoing packet when dropped.
#[derive(Debug)]
pub(crate) struct CountGuard {
    counters: Option<SharedCounters>,
    /// What is counted if the guard is dropped now.
    outcome: Outcome,
}

impl CountGuard {
    /// For a packet of the interface's own, such as an ARP request, which is not counted.
    pub(crate) fn uncounted() -> Self {
        Self { counters: None, outcome: Outcome::Completed }
    }

    /// From here on the packet is the adapter's, and has failed unless it completes.
    pub(crate) fn posted(mut self) -> Self {
        self.outcome = Outcome::Failed;
        self
    }

    pub(crate) fn complete(mut self) {
        self.outcome = Outcome::Completed;
    }

    pub(crate) fn discard(mut self, reason: DropReason) {
        self.outcome = Outcome::Dropped(reason);
    }
}

impl Drop for CountGuard {
    fn drop(&mut self) {
        let Some(counters) = &self.counters else { return };
        let mut counters = lock(&counters.0);
        match self.outcome {
            Outcome::Completed => counters.completed += 1,
            Outcome::Failed => counters.failed += 1,
            Outcome::Dropped(reason) => counters.drops[reason as usize] += 1,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_packet_is_counted_once_however_it_ends() {
        let counters = SharedCounters::default();
        let [completed, lost, dropped, abandoned, _pending] = [(); 5].map(|()| counters.accept());
        completed.posted().complete();
        drop((lost.posted(), abandoned, CountGuard::uncounted()));
        dropped.discard(DropReason::NoPath);
        assert_eq!(
            counters.snapshot().to_string(),
            "accepted 5 = completed 1 + failed 1 + no_path 1 + stopped 1 + pending 1; received 0"
        );
    }
}
