//! Counts and times one LUN's commands.

use std::time::Duration;

use crate::scsi::cdb::Command;
use crate::status::Counters;

/// Two looks at the clock would add a tenth to a short read. So one is timed, and stands for this many.
const READS_PER_SAMPLE: u32 = 16;

#[derive(Clone, Copy, Debug)]
pub(super) enum Kind {
    Read,
    Write,
    Other,
}

impl Kind {
    pub fn of(command: &Command) -> Self {
        match command {
            Command::Read { .. } => Self::Read,
            Command::Write { .. } => Self::Write,
            _ => Self::Other,
        }
    }
}

#[derive(Clone, Default)]
pub(super) struct LunCounters {
    counters: Counters,
    /// What the latest timed short read took, and how many since then are not in the histogram.
    sample: Duration,
    sampled: u32,
}

impl LunCounters {
    /// Counts a command that has moved `bytes`, or else has failed.
    pub fn record(&mut self, kind: Kind, bytes: Option<u64>, latency: Duration) {
        let Counters { read, write, other } = &mut self.counters;
        match kind {
            Kind::Read => read,
            Kind::Write => write,
            Kind::Other => other,
        }
        .record(bytes, latency);
    }

    /// Whether the next short read is to be timed.
    #[inline]
    pub fn wants_sample(&self) -> bool {
        self.sampled.is_multiple_of(READS_PER_SAMPLE)
    }

    #[cold]
    pub fn set_sample(&mut self, latency: Duration) {
        self.counters.read.latency.record(self.sample, std::mem::take(&mut self.sampled));
        self.sample = latency;
    }

    #[inline]
    pub fn count_short_read(&mut self, len: u32) {
        self.counters.read.bytes += u64::from(len);
        self.sampled += 1;
    }

    pub fn totals(&self) -> Counters {
        let mut totals = self.counters.clone();
        totals.read.latency.record(self.sample, self.sampled);
        totals
    }
}
