//! Polling until a deadline.

use std::time::{Duration, Instant};

use crate::runtime::Runtime;

/// A look at the clock costs as much as several polls, and a short wait needs none.
const TURNS_PER_LOOK: u32 = 64;

/// Paces a polling loop.
pub(crate) struct Spin {
    limit: Duration,
    deadline: Option<Instant>,
    turns: u32,
}

impl Spin {
    #[inline]
    pub(crate) fn new(limit: Duration) -> Self {
        Self { limit, deadline: None, turns: 0 }
    }

    /// Whether there is time for another turn.
    #[inline]
    pub(crate) fn again(&mut self, runtime: &Runtime) -> bool {
        runtime.relax();
        self.turns = self.turns.wrapping_add(1);
        if !self.turns.is_multiple_of(TURNS_PER_LOOK) {
            return !self.limit.is_zero();
        }
        let deadline = *self.deadline.get_or_insert_with(|| runtime.deadline(self.limit));
        runtime.now() < deadline
    }
}
