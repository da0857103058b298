//! What a target or an NBD server shows of itself.

use std::time::Duration;

use crate::InitiatorId;
use crate::scsi::Identifier;

/// A server's sessions and LUNs at one instant.
#[derive(Clone, Debug, Default)]
pub struct Status {
    /// One for each initiator ID.
    pub sessions: Vec<Session>,
    /// In the order of their numbers.
    pub luns: Vec<LunStatus>,
}

/// What joins one initiator and one target.
#[derive(Clone, Debug)]
pub struct Session {
    /// The ID that it logs in with.
    pub initiator: InitiatorId,
    /// The numbers of the LUNs that it may use.
    pub luns: Vec<u64>,
    /// One for each pair of ports.
    pub paths: Vec<Path>,
}

/// A port of ours and a port of the peer's.
#[derive(Clone, Debug)]
pub struct Path {
    /// Ours.
    pub port: String,
    /// The peer's.
    pub peer: String,
    /// What it is doing.
    pub state: PathState,
    /// How many connections it has.
    pub channels: usize,
}

/// What a path is doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PathState {
    /// It takes commands.
    Active,
    /// It is logged in, or could be, and another carries the commands.
    Standby,
    /// A login is under way.
    Connecting,
    /// It has failed.
    Down,
}

/// A disk, and what has been asked of it since it was first served.
#[derive(Clone, Debug)]
pub struct LunStatus {
    /// Its number at the target.
    pub number: u64,
    /// What initiators know it by.
    pub identifier: Option<Identifier>,
    /// In bytes.
    pub size: u64,
    /// In bytes.
    pub block_size: u32,
    /// Whether writes are refused.
    pub read_only: bool,
    /// What has ended.
    pub counters: Counters,
}

/// Operations that have ended, by kind.
#[derive(Clone, Debug, Default)]
pub struct Counters {
    /// Reads of blocks.
    pub read: Operations,
    /// Writes of blocks.
    pub write: Operations,
    /// Everything else, such as flushes and unmaps.
    pub other: Operations,
}

/// Operations of one kind.
#[derive(Clone, Debug, Default)]
pub struct Operations {
    /// What those that succeeded have moved.
    pub bytes: u64,
    /// How many have failed.
    pub errors: u64,
    /// How long each has taken, whether or not it failed.
    pub latency: Histogram,
}

impl Operations {
    /// Counts one, which has moved `bytes` or else has failed.
    pub fn record(&mut self, bytes: Option<u64>, latency: Duration) {
        self.bytes += bytes.unwrap_or(0);
        self.errors += u64::from(bytes.is_none());
        self.latency.record(latency, 1);
    }
}

/// Durations, in buckets whose bounds double from 1 us to about 17 s.
#[derive(Clone, Debug, Default)]
pub struct Histogram {
    /// The last has no bound.
    buckets: [u64; Self::BOUNDS + 1],
    sum: Duration,
}

impl Histogram {
    const BOUNDS: usize = 25;

    /// Adds `times` samples of one length.
    pub fn record(&mut self, latency: Duration, times: u32) {
        let micros = latency.as_nanos().div_ceil(1000).max(1);
        let bucket = (micros.next_power_of_two().ilog2() as usize).min(Self::BOUNDS);
        self.buckets[bucket] += u64::from(times);
        self.sum = self.sum.saturating_add(latency.saturating_mul(times));
    }

    /// How many samples it has.
    pub fn count(&self) -> u64 {
        self.buckets.iter().sum()
    }

    /// All of them together.
    pub fn sum(&self) -> Duration {
        self.sum
    }

    /// Each bound, and how many samples were no longer than it.
    pub fn cumulative(&self) -> impl Iterator<Item = (Duration, u64)> {
        self.buckets[..Self::BOUNDS].iter().enumerate().scan(0, |total, (index, count)| {
            *total += count;
            Some((Duration::from_micros(1 << index), *total))
        })
    }

    /// The least bound that `percent` of the samples keep to. `None` if there is none, or no sample.
    pub fn percentile(&self, percent: u64) -> Option<Duration> {
        let wanted = (self.count() * percent).div_ceil(100).max(1);
        self.cumulative().find(|(_, total)| *total >= wanted).map(|(bound, _)| bound)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bucket_holds_what_is_no_longer_than_its_bound() {
        let mut histogram = Histogram::default();
        assert_eq!(histogram.percentile(50), None);
        for (nanos, times) in [(0, 1), (1000, 1), (1001, 1), (4000, 96), (60_000_000_000, 1)] {
            histogram.record(Duration::from_nanos(nanos), times);
        }
        let totals = histogram.cumulative().map(|(bound, total)| (bound.as_micros(), total));
        assert_eq!(Vec::from_iter(totals.take(3)), [(1, 2), (2, 3), (4, 99)]);
        assert_eq!((histogram.count(), histogram.sum().as_nanos()), (100, 60_000_386_001));
        assert_eq!(histogram.percentile(99), Some(Duration::from_micros(4)));
        assert_eq!(histogram.percentile(100), None);
    }
}
