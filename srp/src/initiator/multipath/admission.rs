//! What a session must pass before commands go to it: when it is new, after a unit attention,
//! and before the first write to a disk.
//!
//! Every open disk must be found there, by its identifiers, on a port that serves it. One that is
//! about to be written for the first time, or that an earlier session left a write with, is then
//! reset: a target need not wait for old commands when an initiator logs in, and its answer to the
//! login says nothing of channels that were closing already or are on another port. So only the
//! completed reset proves that an old write cannot land on top of a newer one. Last, each disk that
//! has been written says whether its cache has survived. A registration and a reservation that were
//! made on another path are brought along.

use std::time::{Duration, Instant};

use ferrib_verbs::{Buffer, ProtectionDomain};

use super::path::Path;
use crate::Error;
use crate::initiator::request::{Completion, query_command};
use crate::initiator::session::Session;
use crate::nexus::identity::Description;
use crate::nexus::scan::{AccessState, LONGEST_ANSWER, Query, Scan, Unfinished, tolerate};
use crate::nexus::{Class, DiskState, Nexus, Reset, ScsiCommand, Unit};
use crate::scsi::Lun;

/// How often the target may change its LUNs under one admission.
const MOST_CHANGES: u8 = 8;
/// How long other paths get to show a disk that was taken from a session, while all others wait.
const SEARCH_TIMEOUT: Duration = Duration::from_secs(2);

pub(in crate::initiator) struct Admission {
    /// Each open disk, and the path on which it was opened.
    expected: Vec<(Description, Option<usize>)>,
    scan: Scan,
    asked: Option<Query>,
    changes: u8,
    /// The disks that went from a session that was in use, since the last was admitted.
    pub withdrawn: Vec<usize>,
    /// Absent while a query is in a slot.
    buffer: Option<Buffer>,
}

pub(super) enum Step {
    Wait,
    Send(ScsiCommand, Buffer),
    Passed,
}

/// A disk that is where it should be, on a port that serves it.
struct Found {
    disk: usize,
    lun: Lun,
    access: AccessState,
}

impl Admission {
    pub fn new(pd: &ProtectionDomain) -> Result<Self, Error> {
        let buffer = Some(pd.buffer(LONGEST_ANSWER)?);
        Ok(Self {
            expected: Vec::new(),
            scan: Scan::default(),
            asked: None,
            changes: 0,
            withdrawn: Vec::new(),
            buffer,
        })
    }

    /// From now on, a session is used only if it has this disk. Returns its index in the nexus,
    /// which is the old one if it was opened before, since a flush covers the writes of both.
    pub fn expect(&mut self, nexus: &mut Nexus, new: &Description, path: Option<usize>) -> usize {
        let is_same = |((old, _), state): (&(Description, _), &DiskState)| {
            let is_there = state.stopped.is_none() && state.lun == new.lun;
            let is_unique = old.is_unique() && new.is_unique();
            let (old, new) = (&old.identity, &new.identity);
            (is_unique || is_there)
                && old.names == new.names
                && old.capacity.block_size == new.capacity.block_size
                && old.capacity.blocks <= new.capacity.blocks
        };
        let known = self.expected.iter().zip(&nexus.disks).position(is_same);
        let disk = known.unwrap_or_else(|| {
            let is_checked = nexus.is_admitted();
            self.expected.push((new.clone(), path));
            nexus.disks.push(DiskState { is_checked, ..DiskState::default() });
            nexus.disks.len() - 1
        });
        self.expected[disk] = (new.clone(), path);
        let state = &mut nexus.disks[disk];
        state.is_checked &= state.stopped.is_none();
        state.stopped = None;
        state.lun = new.lun;
        // SCST says 29/00 for each new session and each reset, and loses no cache under a session.
        state.has_vague_attention = new.identity.inquiry.vendor().starts_with("SCST_");
        disk
    }

    /// The path on which a disk was opened.
    pub fn home(&self, disk: usize) -> Option<usize> {
        self.expected[disk].1
    }

    /// Forgets what was answered so far.
    pub fn restart(&mut self) {
        self.scan = Scan::default();
        self.asked = None;
        self.changes = 0;
    }

    /// Takes the completion of the query that was sent.
    pub fn record(&mut self, completion: Completion) {
        if let Some(query) = self.asked.take() {
            self.scan.record(query, completion.to_response());
        }
        self.buffer = completion.buffer;
    }

    /// Whether nothing is under way, of its own or of the commands that came before it.
    pub fn can_step(&self, nexus: &Nexus) -> bool {
        self.buffer.is_some() && nexus.is_drained()
    }

    /// Goes on, once it [can](Self::can_step). An error rules the session out. `was_in_use` says
    /// that it has been admitted before.
    pub(super) fn step(
        &mut self,
        nexus: &mut Nexus,
        paths: &mut [Path],
        session: &Session,
        was_in_use: bool,
        now: Instant,
    ) -> Result<Step, Error> {
        if let Some(reset) = self.asked.take() {
            self.scan.record(reset, Ok(Vec::new()));
        }
        if nexus.have_luns_changed {
            nexus.have_luns_changed = false;
            self.scan.forget_responses();
            self.changes += 1;
            if self.changes > MOST_CHANGES {
                return Err(Error::disconnected("the target keeps changing its LUNs"));
            }
        }
        let found = self.find_disks(nexus, paths, session.path, was_in_use, now);
        let query =
            match found.and_then(|found| self.reset_and_check_caches(nexus, session, &found)) {
                Err(Unfinished::Needs(query)) => *self.asked.insert(query),
                Err(Unfinished::Failed(error)) => return Err(error),
                Ok(()) => return Ok(Step::Passed),
            };
        if let Query::Reset { lun, is_optional } = query {
            nexus.reset(lun, is_optional);
        }
        let command =
            self.buffer.as_mut().and_then(|it| query_command(Class::Admission, query, it));
        let send = |command| Some(Step::Send(command, self.buffer.take()?));
        Ok(command.and_then(send).unwrap_or(Step::Wait))
    }

    /// Finds the disks that await admission, and stops those that are gone for good.
    fn find_disks(
        &mut self,
        nexus: &mut Nexus,
        paths: &mut [Path],
        path: usize,
        was_in_use: bool,
        now: Instant,
    ) -> Result<Vec<Found>, Unfinished> {
        let mut found = Vec::new();
        let mut refused = Vec::new();
        let mut missing = Vec::new();
        for (disk, state) in nexus.disks.iter().enumerate().filter(|it| it.1.awaits_admission()) {
            match self.locate(disk, state, path)? {
                Ok((_, AccessState::Refused(error))) => refused.push((disk, error)),
                Ok((lun, access)) => found.push(Found { disk, lun, access }),
                Err(error) if error.is_inaccessible() => refused.push((disk, error)),
                Err(error) => missing.push((disk, error)),
            }
        }
        let is_served = |disk: &DiskState| disk.stopped.is_none() && !disk.awaits_admission();
        let serves_any = !found.is_empty() || nexus.disks.iter().any(is_served);
        // One disk that stays away must not keep the others out for ever.
        let is_overdue = nexus.is_overdue(now);
        let is_of_use = serves_any || matches!(nexus.next_unit(), Some(Unit::Lun(_)));
        for (disk, error) in missing {
            let is_absent = matches!(error, Error::NoSuchDisk { .. });
            let is_wanted = nexus.next_unit() == Some(Unit::Disk(disk));
            // It may be back before its next command, and its names will show that it is the same.
            let can_wait = is_absent && !is_wanted && self.expected[disk].0.is_unique();
            if can_wait && (is_of_use || was_in_use) {
                nexus.disks[disk].cache.mark_uncertain();
                continue;
            }
            if was_in_use && !self.withdrawn.contains(&disk) {
                self.withdrawn.push(disk);
            }
            // A target that is starting may lack a LUN for a moment.
            let is_withdrawn = self.withdrawn.contains(&disk);
            let is_wrong_disk = is_withdrawn || !is_absent;
            let is_lost = is_withdrawn && nexus.has_had_no_path_for(SEARCH_TIMEOUT, now);
            let lenient = is_of_use && (is_overdue || is_lost);
            if is_wrong_disk && !paths[path].wrong_disks.contains(&disk) {
                paths[path].wrong_disks.push(disk);
            }
            if !lenient && !paths.iter().all(|path| path.wrong_disks.contains(&disk)) {
                return Err(error.into());
            }
            nexus.stop(disk, error);
        }
        // Disks may be served by different ports, so the next command decides.
        for (disk, error) in refused {
            nexus.disks[disk].is_checked = false;
            if nexus.next_unit().map_or(!serves_any, |unit| unit == Unit::Disk(disk)) {
                return Err(error.into());
            }
        }
        Ok(found)
    }

    fn locate(
        &self,
        disk: usize,
        state: &DiskState,
        path: usize,
    ) -> Result<Result<(Lun, AccessState), Error>, Unfinished> {
        let (known, home) = &self.expected[disk];
        let lun = match state.is_checked {
            true => Ok(Ok(state.lun)),
            false => self.scan.find(known, *home == Some(path)),
        };
        match lun {
            Ok(Ok(lun)) => Ok(Ok((lun, self.scan.access(lun)?))),
            Ok(Err(error)) => Ok(Err(error)),
            Err(Unfinished::Failed(error)) if error.is_inaccessible() => Ok(Err(error)),
            Err(halt) => Err(halt),
        }
    }

    /// Ends older writes and queries the caches. It changes nothing until all is answered.
    fn reset_and_check_caches(
        &self,
        nexus: &mut Nexus,
        session: &Session,
        found: &[Found],
    ) -> Result<(), Unfinished> {
        let mut reports = Vec::new();
        for &Found { disk, lun, .. } in found {
            // The unit attentions that its queries draw are this disk's.
            nexus.disks[disk].lun = lun;
            let known = &self.expected[disk].0;
            let registration = nexus.disks[disk].registration;
            if let Some(registration) = registration.filter(|it| it.path != Some(session.path)) {
                // Taking over unregisters the old path, whether or not this session then passes.
                nexus.disks[disk].registration.iter_mut().for_each(|it| it.path = None);
                // If the target refuses, the commands that follow meet the conflict.
                tolerate(self.scan.share(lun, registration))?;
                tolerate(self.scan.take_over(lun, registration.key))?;
            }
            match nexus.disks[disk].reset {
                Reset::Deferred => {
                    reports.push(None);
                    continue;
                }
                // A reset would break another host's RESERVE or abort its commands, for a write that must fail anyway.
                Reset::Precaution if known.read_only || self.scan.is_reserved(lun)? => {}
                Reset::Precaution => self.scan.reset(lun, true)?,
                Reset::Needed => self.scan.reset(lun, false)?,
                Reset::Done => {}
            }
            // Each channel may have its own unit attention, which must not be taken for a later event.
            for round in 1..=nexus.channels() {
                self.scan.test_ready(lun, round)?;
            }
            reports.push(Some(self.scan.cache(lun, &known.identity.inquiry)?));
        }
        if !session.proves_no_restart {
            nexus.disks.iter_mut().for_each(|state| state.cache.mark_uncertain());
        }
        for (Found { disk, lun, access }, report) in found.iter().zip(reports) {
            let state = &mut nexus.disks[*disk];
            state.is_checked = true;
            state.registration.iter_mut().for_each(|it| it.path = Some(session.path));
            state.is_non_optimised = matches!(access, AccessState::NonOptimised);
            let Some(report) = report else { continue };
            state.reset = Reset::Done;
            let has_lost_writes = state.cache.update(report);
            if has_lost_writes {
                tracing::warn!("LUN {lun} may have lost writes that were not yet flushed");
            }
        }
        Ok(())
    }
}
