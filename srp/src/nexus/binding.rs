//! What is known of an open disk, and how the target's news change it.

use super::cache::{Cache, Flushed};
use super::job::{Effect, Retry};
use super::{Nexus, Outcome, State, Task, Unit};
use crate::Error;
use crate::scsi::{Lun, Sense, SenseKey};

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
pub(crate) struct Binding {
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
    /// Why nothing more is sent to it.
    pub stopped: Option<Error>,
}

impl Binding {
    /// Whether a command may go. If not, admission has work to do.
    #[inline]
    pub(super) fn lets_pass(&mut self, effect: Effect) -> bool {
        if effect.modifies() && self.reset != Reset::Done {
            if self.reset == Reset::Deferred {
                self.reset = Reset::Precaution;
            }
            return false;
        }
        self.is_checked
    }

    pub fn awaits_admission(&self) -> bool {
        let awaits_reset = matches!(self.reset, Reset::Precaution | Reset::Needed);
        self.stopped.is_none() && (!self.is_checked || awaits_reset)
    }
}

impl Nexus {
    /// Holds back all commands until every disk has been checked again.
    pub fn doubt(&mut self) {
        self.disks.iter_mut().for_each(|disk| disk.is_checked = false);
        self.admitted = false;
    }

    /// Whether the present path is slow for some disk, and the best for none.
    pub fn is_non_optimised(&self) -> bool {
        let mut served = self.disks.iter().filter(|it| it.is_checked && it.stopped.is_none());
        served.clone().next().is_some() && served.all(|disk| disk.is_non_optimised)
    }

    /// Lets the flushes that are submitted from now on succeed, if one has reported a loss.
    pub fn accept_loss(&mut self, disk: usize) {
        if self.disks[disk].cache.accept_loss() {
            let tasks = self.tasks.iter_mut().filter(|task| task.job.unit == Unit::Disk(disk));
            tasks.for_each(|task| task.follows_loss = true);
        }
    }

    /// Takes the sense data of any event, or of the response to a command with this effect.
    #[cold]
    pub(super) fn note_sense(&mut self, lun: Lun, sense: &[u8], effect: Effect) {
        let Some(sense) = Sense::parse(sense) else { return };
        let attention = (sense.key() == SenseKey::UNIT_ATTENTION).then(|| sense.code());
        // The medium, the unit or the list of LUNs has changed.
        if matches!(attention, Some((0x28 | 0x3f, _))) {
            self.doubt();
            self.have_luns_changed = true;
        }
        // A target reports a failed writeback once, and may then drop the data.
        let writes_back = matches!(effect, Effect::Flush { .. } | Effect::DurableWrite);
        let has_failed_writeback =
            sense.is_storage_failure() && (writes_back || sense.is_deferred());
        for disk in self.disks.iter_mut().filter(|disk| disk.lun == lun) {
            if has_failed_writeback {
                disk.cache.note_failed_writeback();
            }
            let may_have_lost_power = match attention {
                Some((0x29, 0x00)) => !disk.has_vague_attention,
                // Power on, internal reset, and the notice of a power loss.
                Some((0x29, 0x01 | 0x04) | (0x2f, 0x01)) => true,
                _ => false,
            };
            let may_have_lost_writes = may_have_lost_power && disk.reset != Reset::Deferred;
            if may_have_lost_writes {
                disk.cache.doubt();
            }
            // The mode pages, or the state of a port.
            let has_changed = matches!(attention, Some((0x2a, 0x01 | 0x06 | 0x07)));
            if may_have_lost_writes || has_changed || sense.is_inaccessible() {
                disk.is_checked = false;
                self.admitted = false;
            }
        }
    }

    /// The command `newest` has learnt of a reset, which may have ended earlier ones with no response.
    #[cold]
    pub(super) fn note_reset(&mut self, on: usize, reset: Lun, newest: u64) {
        for task in &mut self.tasks {
            if let State::Sent { channel, tag, lun } = task.state {
                task.may_be_cleared |= (channel, lun) == (on, reset) && tag < newest;
            }
        }
    }

    /// Takes a command that has succeeded. It may overrule a flush.
    #[inline]
    pub(super) fn note_success(&mut self, slot: usize, tag: u64) -> Option<(Outcome, Retry)> {
        let Task { job, follows_loss, .. } = &self.tasks[slot];
        let Unit::Disk(disk) = job.unit else { return None };
        let Binding { cache, lun, .. } = &mut self.disks[disk];
        match job.effect {
            Effect::None | Effect::DurableWrite => {}
            Effect::Write => cache.note_write(self.tags),
            Effect::ModeSelect => cache.assume_on(),
            Effect::Flush { is_whole } => {
                let retry = match cache.note_flush(tag >> super::SLOT_BITS, is_whole) {
                    Flushed::Everything if !follows_loss => return None,
                    Flushed::Undecided => Retry::Now,
                    Flushed::Everything | Flushed::NotTheLostWrites => Retry::Never,
                };
                return Some((Error::WritesLost { lun: *lun }.into(), retry));
            }
        }
        None
    }
}
