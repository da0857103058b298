//! What a session must pass before commands go to it: when it is new, after news from the target,
//! and before the first write to a disk.
//!
//! Every open disk must be found there, by its identifiers, on a port that serves it. One that is
//! about to be written for the first time, or that an earlier session left a write with, is then
//! reset: a target need not wait for old commands when an initiator logs in, and its answer to the
//! login says nothing of channels that were closing already or are on another port. So only the
//! completed reset proves that an old write cannot land on top of a newer one. Last, each disk that
//! has been written says whether its cache has survived.

use std::time::Instant;

use ferrib_verbs::{Buffer, ProtectionDomain};

use super::engine::Done;
use super::path::Path;
use super::session::Session;
use crate::Error;
use crate::nexus::identity::Description;
use crate::nexus::survey::{Access, Halt, LONGEST_ANSWER, Question, Survey};
use crate::nexus::{Binding, Class, Direction, Effect, Job, Nexus, Reset, Unit};
use crate::scsi::Lun;
use crate::scsi::cdb::Cdb;

/// How often the target may change its LUNs under one admission.
const MOST_CHANGES: u8 = 8;

pub(super) struct Admission {
    /// Each open disk, and the path on which it was opened.
    expected: Vec<(Description, Option<usize>)>,
    survey: Survey,
    asked: Option<Question>,
    changes: u8,
    /// Absent while a question is in a slot.
    buffer: Option<Buffer>,
}

pub(super) enum Step {
    Wait,
    Start(Job, Option<Buffer>),
    Passed,
}

/// A disk that is where it should be, on a port that serves it.
struct Found {
    disk: usize,
    lun: Lun,
    access: Access,
}

impl Admission {
    pub fn new(pd: &ProtectionDomain) -> Result<Self, Error> {
        let buffer = Some(pd.buffer(LONGEST_ANSWER)?);
        Ok(Self {
            expected: Vec::new(),
            survey: Survey::default(),
            asked: None,
            changes: 0,
            buffer,
        })
    }

    /// From now on, a session is used only if it has this disk. Returns the disk's binding, which is
    /// the old one if it was opened before, since a flush covers the writes of both.
    pub fn expect(&mut self, nexus: &mut Nexus, new: &Description, path: Option<usize>) -> usize {
        let is_same = |((old, _), binding): (&(Description, _), &Binding)| {
            let is_there = binding.stopped.is_none() && binding.lun == new.lun;
            let is_unique = old.is_unique() && new.is_unique();
            let (old, new) = (&old.identity, &new.identity);
            (is_unique || is_there)
                && old.names == new.names
                && old.capacity.block_size == new.capacity.block_size
        };
        let known = self.expected.iter().zip(&nexus.disks).position(is_same);
        let disk = known.unwrap_or_else(|| {
            let is_checked = nexus.is_admitted();
            self.expected.push((new.clone(), path));
            nexus.disks.push(Binding { is_checked, ..Binding::default() });
            nexus.disks.len() - 1
        });
        self.expected[disk] = (new.clone(), path);
        let binding = &mut nexus.disks[disk];
        binding.is_checked &= binding.stopped.take().is_none();
        binding.lun = new.lun;
        // SCST says 29/00 for each new session and each reset, and loses no cache under a session.
        binding.has_vague_attention = new.identity.inquiry.vendor().starts_with("SCST_");
        nexus.accept_loss(disk);
        disk
    }

    /// Forgets what was answered so far.
    pub fn restart(&mut self) {
        (self.survey, self.asked, self.changes) = (Survey::default(), None, 0);
    }

    pub fn answer(&mut self, done: Done) {
        if let Some(question) = self.asked.take() {
            self.survey.record(question, done.answer());
        }
        self.buffer = done.buffer;
    }

    /// Whether nothing is under way, of its own or of the commands that came before it.
    pub fn can_step(&self, nexus: &Nexus) -> bool {
        self.buffer.is_some() && nexus.is_drained()
    }

    /// Goes on, once it [can](Self::can_step). An error rules the session out.
    pub fn step(
        &mut self,
        nexus: &mut Nexus,
        paths: &mut [Path],
        session: &Session,
        now: Instant,
    ) -> Result<Step, Error> {
        if let Some(reset) = self.asked.take() {
            self.survey.record(reset, Ok(Vec::new()));
        }
        if std::mem::take(&mut nexus.have_luns_changed) {
            self.survey.forget_answers();
            self.changes += 1;
            if self.changes > MOST_CHANGES {
                return Err(Error::disconnected("the target keeps changing its LUNs"));
            }
        }
        let examined = self.examine(nexus, paths, session.path, now);
        let question = match examined.and_then(|found| self.settle(nexus, session, &found)) {
            Err(Halt::Ask(question)) => *self.asked.insert(question),
            Err(Halt::Fail(error)) => return Err(error),
            Ok(()) => return Ok(Step::Passed),
        };
        Ok(match (question, self.buffer.take()) {
            (Question::Command { lun, cdb, len, .. }, Some(buffer)) => {
                let (job, buffer) = query(Class::Admission, lun, cdb, len, buffer);
                Step::Start(job, buffer)
            }
            (question, buffer) => {
                self.buffer = buffer;
                if let Question::Reset { lun, is_optional } = question {
                    nexus.reset(lun, is_optional);
                }
                Step::Wait
            }
        })
    }

    /// Finds the disks that await admission, and stops those that are gone for good.
    fn examine(
        &self,
        nexus: &mut Nexus,
        paths: &mut [Path],
        path: usize,
        now: Instant,
    ) -> Result<Vec<Found>, Halt> {
        let (mut found, mut refused, mut missing) = (Vec::new(), Vec::new(), Vec::new());
        for (disk, binding) in nexus.disks.iter().enumerate().filter(|it| it.1.awaits_admission()) {
            match self.locate(disk, binding, path)? {
                Ok((_, Access::Refused(error))) => refused.push((disk, error)),
                Ok((lun, access)) => found.push(Found { disk, lun, access }),
                Err(error) if error.is_inaccessible() => refused.push((disk, error)),
                Err(error) => missing.push((disk, error)),
            }
        }
        let is_served = |disk: &Binding| disk.stopped.is_none() && !disk.awaits_admission();
        let serves_any = !found.is_empty() || nexus.disks.iter().any(is_served);
        // One disk that stays away must not keep the others out for ever.
        let lenient = nexus.is_overdue(now) && serves_any;
        for (disk, error) in missing {
            let is_impostor =
                matches!(error, Error::DifferentDisk { .. } | Error::AmbiguousDisk { .. });
            if is_impostor && !paths[path].impostors.contains(&disk) {
                paths[path].impostors.push(disk);
            }
            if !lenient && !paths.iter().all(|path| path.impostors.contains(&disk)) {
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
        binding: &Binding,
        path: usize,
    ) -> Result<Result<(Lun, Access), Error>, Halt> {
        let (known, home) = &self.expected[disk];
        let lun = match binding.is_checked {
            true => Ok(Ok(binding.lun)),
            false => self.survey.find(known, *home == Some(path)),
        };
        match lun {
            Ok(Ok(lun)) => Ok(Ok((lun, self.survey.access(lun)?))),
            Ok(Err(error)) => Ok(Err(error)),
            Err(Halt::Fail(error)) if error.is_inaccessible() => Ok(Err(error)),
            Err(halt) => Err(halt),
        }
    }

    /// Ends older writes and asks after the caches. It changes nothing until all is answered.
    fn settle(&self, nexus: &mut Nexus, session: &Session, found: &[Found]) -> Result<(), Halt> {
        let mut reports = Vec::new();
        for &Found { disk, lun, .. } in found {
            // The unit attentions that its questions draw are this disk's.
            nexus.disks[disk].lun = lun;
            let known = &self.expected[disk].0;
            match nexus.disks[disk].reset {
                Reset::Deferred => {
                    reports.push(None);
                    continue;
                }
                // A reset would break another host's RESERVE, for a write that must fail anyway.
                Reset::Precaution if known.read_only || self.survey.is_reserved(lun)? => {}
                Reset::Precaution => self.survey.reset(lun, true)?,
                Reset::Needed => self.survey.reset(lun, false)?,
                Reset::Done => {}
            }
            // Each channel may have its own unit attention, which must not be taken for news later.
            for round in 1..=nexus.channels() {
                self.survey.test_ready(lun, round)?;
            }
            reports.push(Some(self.survey.cache(lun, &known.identity.inquiry)?));
        }
        if !session.is_witness {
            nexus.disks.iter_mut().for_each(|binding| binding.cache.doubt());
        }
        for (Found { disk, lun, access }, report) in found.iter().zip(reports) {
            let binding = &mut nexus.disks[*disk];
            binding.is_checked = true;
            binding.is_non_optimised = matches!(access, Access::NonOptimised);
            let Some(report) = report else { continue };
            binding.reset = Reset::Done;
            if binding.cache.update(report) {
                tracing::warn!("LUN {lun} may have lost writes that were not yet flushed");
            }
        }
        Ok(())
    }
}

/// The command that puts a survey's question. The buffer must hold [`LONGEST_ANSWER`].
pub(super) fn query(
    class: Class,
    lun: Lun,
    cdb: Cdb,
    len: usize,
    mut buffer: Buffer,
) -> (Job, Option<Buffer>) {
    buffer.reset();
    buffer.truncate(len);
    // Targets that report no residual leave the rest as it is.
    buffer.fill(0);
    let (unit, len) = (Unit::Lun(lun), buffer.len() as u32);
    let (effect, direction, buffers) = (Effect::None, Direction::In, u8::from(len > 0));
    (Job { unit, cdb, class, effect, direction, len, buffers }, Some(buffer))
}

impl Done {
    /// What a survey's question was answered with.
    pub fn answer(&self) -> Result<Vec<u8>, Error> {
        match &self.outcome.error {
            Some(error) => Err(Error::clone(error)),
            None => Ok(self
                .buffer
                .iter()
                .flat_map(|it| &it[..self.outcome.transferred as usize])
                .copied()
                .collect()),
        }
    }
}
