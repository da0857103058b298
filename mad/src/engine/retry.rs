//! How often a request is repeated.

use std::time::Duration;

/// How often a request is sent, and how long each attempt waits for the answer: from 1 ms to an hour.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Retry {
    first: Duration,
    attempts: u32,
    doubling: bool,
}

impl Retry {
    const SHORTEST: Duration = Duration::from_millis(1);
    const LONGEST: Duration = Duration::from_secs(3600);

    /// `attempts` attempts, at least one, that wait for `timeout` each.
    pub const fn every(timeout: Duration, attempts: u32) -> Self {
        Self { first: timeout, attempts, doubling: false }
    }

    /// `attempts` attempts, at least one, of which each waits twice as long as the one before.
    pub const fn doubling(first: Duration, attempts: u32) -> Self {
        Self { first, attempts, doubling: true }
    }

    pub(super) fn attempts(&self) -> u32 {
        self.attempts
    }

    /// All attempts together take no longer than this.
    pub(crate) fn longest(&self) -> Duration {
        self.timeout(self.attempts).saturating_mul(self.attempts.max(1))
    }

    /// How long to wait after `earlier` unanswered attempts.
    pub(crate) fn timeout(&self, earlier: u32) -> Duration {
        let factor = if self.doubling { 2u32.saturating_pow(earlier) } else { 1 };
        self.first.saturating_mul(factor).clamp(Self::SHORTEST, Self::LONGEST)
    }
}

/// Six attempts over about 8 s.
impl Default for Retry {
    fn default() -> Self {
        Self::doubling(Duration::from_millis(125), 6)
    }
}
