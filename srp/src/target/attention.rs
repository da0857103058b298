//! Unit attentions: what each LUN has yet to report to an initiator, on any of its channels.

use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

use crate::scsi::Sense;

const NONE: u8 = 0;
const POWER_ON: u8 = 1;
const WAS_RESET: u8 = 2;

/// Clones share their state. One thread uses them all; the atomics only make them `Send`.
#[derive(Clone)]
pub(super) struct Attentions(Arc<[AtomicU8]>);

impl Attentions {
    /// For an initiator that has just logged in.
    pub fn new(units: usize) -> Self {
        Self((0..units).map(|_| AtomicU8::new(POWER_ON)).collect())
    }

    pub fn note_reset(&self, unit: usize) {
        // As in SAM, a power-on outranks a reset.
        if let Some(state) = self.0.get(unit).filter(|state| state.load(Relaxed) == NONE) {
            state.store(WAS_RESET, Relaxed);
        }
    }

    #[inline]
    pub fn is_pending(&self, unit: usize) -> bool {
        self.0.get(unit).is_some_and(|state| state.load(Relaxed) != NONE)
    }

    /// Lends a unit's attention to `report`, which takes it if it tells the initiator.
    #[inline]
    pub fn offer<T>(&self, unit: usize, report: impl FnOnce(&mut Option<Sense>) -> T) -> T {
        let state = self.0.get(unit);
        let mut attention = match state.map(|state| state.load(Relaxed)) {
            Some(POWER_ON) => Some(Sense::POWER_ON),
            Some(WAS_RESET) => Some(Sense::WAS_RESET),
            _ => None,
        };
        let result = report(&mut attention);
        if let (Some(state), None) = (state, attention) {
            state.store(NONE, Relaxed);
        }
        result
    }
}
