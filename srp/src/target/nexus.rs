//! What one initiator sees of each LUN through one of our ports, on any of its channels.

use std::sync::Arc;
use std::sync::atomic::{AtomicU16, Ordering::Relaxed};

use super::MAX_LUNS;
use crate::scsi::Sense;

/// The unit attentions that can be pending, in the order in which they are told. Each has a bit.
const ATTENTIONS: [Sense; 7] = [
    Sense::POWER_ON,
    Sense::WAS_RESET,
    Sense::REGISTRATIONS_PREEMPTED,
    Sense::RESERVATIONS_PREEMPTED,
    Sense::RESERVATIONS_RELEASED,
    Sense::CAPACITY_CHANGED,
    Sense::LUNS_CHANGED,
];
/// There is no such LUN, or its ACL does not admit the initiator.
const MASKED: u16 = 1 << 15;

fn bit(attention: Sense) -> u16 {
    ATTENTIONS.iter().position(|it| *it == attention).map_or(0, |index| 1 << index)
}

/// Clones share their state. One thread uses them all; the atomics only make them `Send`.
#[derive(Clone)]
pub(super) struct NexusLuns(Arc<[AtomicU16; MAX_LUNS]>);

impl NexusLuns {
    /// For an initiator that has just logged in.
    pub fn new(visible: &[usize]) -> Self {
        let luns = Self(Arc::new([const { AtomicU16::new(MASKED) }; MAX_LUNS]));
        visible.iter().for_each(|&unit| luns.0[unit].store(bit(Sense::POWER_ON), Relaxed));
        luns
    }

    #[inline]
    fn state(&self, unit: usize) -> u16 {
        self.0.get(unit).map_or(MASKED, |state| state.load(Relaxed))
    }

    #[inline]
    pub fn is_visible(&self, unit: usize) -> bool {
        self.state(unit) != MASKED
    }

    pub fn visible(&self) -> impl Iterator<Item = usize> {
        (0..MAX_LUNS).filter(|&unit| self.is_visible(unit))
    }

    /// Whether the unit is visible, and has nothing to tell.
    #[inline]
    pub fn is_quiet(&self, unit: usize) -> bool {
        self.state(unit) == 0
    }

    /// Shows exactly the units of the sorted list `visible` from now on.
    pub fn show(&self, visible: &[usize]) {
        if self.visible().eq(visible.iter().copied()) {
            return;
        }
        for (unit, state) in self.0.iter().enumerate() {
            let next = match state.load(Relaxed) {
                _ if visible.binary_search(&unit).is_err() => MASKED,
                MASKED => bit(Sense::POWER_ON),
                pending => pending | bit(Sense::LUNS_CHANGED),
            };
            state.store(next, Relaxed);
        }
    }

    /// Establishes one of [`ATTENTIONS`].
    pub fn raise(&self, unit: usize, attention: Sense) {
        let pending = self.state(unit);
        // As in SAM, a power-on outranks a reset.
        let is_outranked = attention == Sense::WAS_RESET && pending & bit(Sense::POWER_ON) != 0;
        if pending != MASKED && !is_outranked {
            self.0[unit].store(pending | bit(attention), Relaxed);
        }
    }

    /// The initiator knows of a changed list once any unit has told it, or it has read the list.
    pub fn clear_luns_changed(&self) {
        self.0.iter().for_each(|state| _ = state.fetch_and(!bit(Sense::LUNS_CHANGED), Relaxed));
    }

    /// Lends a unit's first attention to `report`, which takes it if it tells the initiator.
    #[inline]
    pub fn offer<T>(&self, unit: usize, report: impl FnOnce(&mut Option<Sense>) -> T) -> T {
        let first = ATTENTIONS.get(self.state(unit).trailing_zeros() as usize).copied();
        let mut attention = first;
        let result = report(&mut attention);
        match first.filter(|_| attention.is_none()) {
            Some(Sense::LUNS_CHANGED) => self.clear_luns_changed(),
            Some(told) => _ = self.0[unit].fetch_and(!bit(told), Relaxed),
            None => {}
        }
        result
    }
}
