//! Whether the writes that a disk has acknowledged can still be flushed.

/// What a disk says of its write cache.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct CacheReport {
    pub is_on: bool,
    /// It stays the same for as long as no acknowledged write is lost.
    pub verifier: Option<u128>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Loss {
    #[default]
    None,
    Unreported,
    Reported,
}

/// What the success of a flush proves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Flushed {
    Everything,
    /// Nothing, until the disk has reported on its cache again.
    Undecided,
    NotTheLostWrites,
}

#[derive(Debug, Default)]
pub(crate) struct Cache {
    report: CacheReport,
    /// The newest command's sequence number when the last write was answered. A flush with a higher
    /// number covers that write, and clears this.
    unflushed: Option<u64>,
    /// Whether it was on under those writes. Turning it off need not write them back.
    was_on: bool,
    /// Whether it may have been emptied since the report.
    is_uncertain: bool,
    loss: Loss,
}

impl Cache {
    #[inline]
    pub(super) fn note_write(&mut self, newest_sequence: u64) {
        self.unflushed = Some(newest_sequence);
    }

    /// Takes a flush that the disk has answered with success.
    pub(super) fn note_flush(&mut self, sequence: u64, is_whole: bool) -> Flushed {
        if self.is_uncertain && self.has_unflushed() {
            return Flushed::Undecided;
        }
        self.unflushed.take_if(|written| is_whole && *written < sequence);
        self.was_on &= self.has_unflushed();
        if self.loss == Loss::None {
            return Flushed::Everything;
        }
        self.loss = Loss::Reported;
        Flushed::NotTheLostWrites
    }

    /// A disk with a verifier says by itself whether that has lost anything.
    pub(super) fn note_failed_writeback(&mut self) {
        if self.needs_standby() && self.has_unflushed() {
            self.unflushed = None;
            self.loss = Loss::Unreported;
            self.was_on = false;
        }
    }

    pub(super) fn assume_on(&mut self) {
        self.report.is_on = true;
    }

    pub fn mark_uncertain(&mut self) {
        self.is_uncertain = true;
    }

    /// Takes a new report, and returns whether writes count as lost.
    pub fn update(&mut self, report: CacheReport) -> bool {
        let may_be_emptied = match (self.report.verifier, report.verifier) {
            (Some(before), Some(now)) => before != now,
            _ => self.is_uncertain,
        };
        let was_used = self.has_unflushed() && (self.may_hold_writes() || report.is_on);
        let is_lost = may_be_emptied && was_used;
        if is_lost {
            self.loss = Loss::Unreported;
        }
        self.was_on = was_used && !is_lost;
        if !self.was_on {
            self.unflushed = None;
        }
        self.report = report;
        self.is_uncertain = false;
        is_lost
    }

    /// Forgets the latest loss, if a flush has failed for it, and returns whether it did.
    pub(super) fn accept_loss(&mut self) -> bool {
        let is_reported = self.loss == Loss::Reported;
        if is_reported {
            self.loss = Loss::None;
        }
        is_reported
    }

    pub fn has_unflushed(&self) -> bool {
        self.unflushed.is_some()
    }

    pub fn owes_flush(&self) -> bool {
        self.has_unflushed() || self.loss != Loss::None
    }

    fn may_hold_writes(&self) -> bool {
        self.report.is_on || self.was_on
    }

    /// Whether only a standby session could show that the cache has survived a failover.
    pub fn needs_standby(&self) -> bool {
        self.may_hold_writes() && self.report.verifier.is_none()
    }
}
