//! Polling until a deadline.

use std::time::{Duration, Instant};

use crate::runtime::Runtime;

/// A look at the clock costs as much as several polls, and a short wait needs none.
const TURNS_PER_LOOK: u32 = 64;

/// Paces a polling loop.
pub(crate) struct Spin<'a> {
    runtime: &'a Runtime,
    limit: Duration,
    deadline: Option<Instant>,
    turns: u32,
}

impl<'a> Spin<'a> {
    #[inline]
    pub(crate) fn new(runtime: &'a Runtime, limit: Duration) -> Self {
        Self { runtime, limit, deadline: None, turns: 0 }
    }

    /// Whether there is time for another turn.
    #[inline]
    pub(crate) fn again(&mut self) -> bool {
        self.runtime.relax();
        self.turns = self.turns.wrapping_add(1);
        if !self.turns.is_multiple_of(TURNS_PER_LOOK) {
            return !self.limit.is_zero();
        }
        let deadline = *self.deadline.get_or_insert_with(|| self.runtime.deadline(self.limit));
        self.runtime.now() < deadline
    }
}
