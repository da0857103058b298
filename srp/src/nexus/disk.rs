//! What is known of an open disk, and how its responses change that.

use super::cache::{Cache, Flushed};
use super::command::{Effect, Outcome, Retry};
use super::registration::Registration;
use crate::Error;
use crate::scsi::{Lun, Sense};

/// Whether an older write could land on top of the next one. Only a LUN reset rules that out.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Reset {
    /// Nothing has been written, and a reader has no cause to disturb anybody.
    #[default]
    Deferred,
    /// The first write waits. A process that has died may have left one running.
    Precaution,
    /// A session of ours has ended under a write.
    Needed,
    Done,
}

#[derive(Debug, Default)]
pub(crate) struct DiskState {
    /// Its number on the present path.
    pub lun: Lun,
    /// Whether the present session is known to serve it at that number.
    pub is_checked: bool,
    /// Whether ALUA calls the present path a slow one.
    pub is_non_optimised: bool,
    /// Whether its "power on or reset" never means that the cache is gone.
    pub has_vague_attention: bool,
    pub reset: Reset,
    pub cache: Cache,
    pub registration: Option<Registration>,
    /// Why nothing more is sent to it.
    pub stopped: Option<Error>,
}

impl DiskState {
    /// Whether a command may go. If not, admission has work to do.
    #[inline]
    pub(super) fn takes_command(&self, effect: Effect) -> bool {
        self.is_checked && (!effect.modifies() || self.reset == Reset::Done)
    }

    /// A command has been held back. If it is the first write, admission is to reset the disk.
    pub(super) fn note_held_back(&mut self, effect: Effect) {
        if effect.modifies() && self.reset == Reset::Deferred {
            self.reset = Reset::Precaution;
        }
    }

    pub fn awaits_admission(&self) -> bool {
        let awaits_reset = matches!(self.reset, Reset::Precaution | Reset::Needed);
        self.stopped.is_none() && (!self.is_checked || awaits_reset)
    }

    /// Takes sense data for its LUN, and returns whether it must now be checked again.
    pub(super) fn note_sense(&mut self, sense: Sense, effect: Effect) -> bool {
        // A target reports a failed writeback once, and may then drop the data.
        let writes_back = matches!(effect, Effect::Flush { .. } | Effect::DurableWrite);
        if sense.is_storage_failure() && (writes_back || sense.is_deferred()) {
            self.cache.note_failed_writeback();
        }
        let may_have_lost_power = match sense.unit_attention() {
            Some((0x29, 0x00)) => !self.has_vague_attention,
            // Power on, internal reset, and the notice of a power loss.
            Some((0x29, 0x01 | 0x04) | (0x2f, 0x01)) => true,
            _ => false,
        };
        let may_have_lost_writes = may_have_lost_power && self.reset != Reset::Deferred;
        if may_have_lost_writes {
            self.cache.mark_uncertain();
        }
        // The mode pages, or the state of a port.
        let has_changed = matches!(sense.unit_attention(), Some((0x2a, 0x01 | 0x06 | 0x07)));
        // A unit that has just been powered on may be another than was there before.
        let needs_check = may_have_lost_power || has_changed || sense.is_inaccessible();
        self.is_checked &= !needs_check;
        needs_check
    }

    /// Takes a flush that was answered GOOD. Returns another outcome if that does not cover every write.
    pub(super) fn note_flush(
        &mut self,
        sequence: u64,
        is_whole: bool,
        follows_loss: bool,
    ) -> Option<(Outcome, Retry)> {
        let retry = match self.cache.note_flush(sequence, is_whole) {
            Flushed::Everything if !follows_loss => return None,
            Flushed::Undecided => Retry::Now,
            Flushed::Everything | Flushed::NotTheLostWrites => Retry::Never,
        };
        Some((Error::WritesLost { lun: self.lun }.into(), retry))
    }
}
