//! The adapter's free-running clock.

use std::time::Instant;

use ferrib_runtime::Runtime;

use crate::board::Board;

#[derive(Clone)]
pub(crate) struct Clock {
    runtime: Runtime,
    started: Instant,
    khz: u32,
}

impl Clock {
    pub(crate) fn start(board: &Board) -> Self {
        let khz = board.profile.card.traits().timer_khz;
        Self { runtime: board.link.runtime().clone(), started: board.now(), khz }
    }

    pub(crate) fn ticks(&self) -> u64 {
        let age = self.runtime.now().saturating_duration_since(self.started);
        (age.as_nanos() * u128::from(self.khz) / 1_000_000) as u64
    }
}
