//! What a new session must pass before commands go to it.
//!
//! Every open disk must be found there, by its identifier. Each one that an earlier session left
//! a write with is then reset: a target need not wait for old commands when an initiator logs in
//! again, so only the completed reset proves that the old write cannot land on top of a newer one.

use std::time::Instant;

use ferrib_verbs::{Buffer, ProtectionDomain};

use super::engine::Done;
use super::path::Path;
use crate::Error;
use crate::nexus::survey::{Description, Halt, LONGEST_ANSWER, Question, Survey};
use crate::nexus::{Class, Direction, Job, Nexus, Unit};
use crate::scsi::Lun;
use crate::scsi::cdb::Cdb;

pub(super) struct Admission {
    /// Each open disk, and the path on which it was opened.
    expected: Vec<(Description, Option<usize>)>,
    survey: Survey,
    asked: Option<Question>,
    /// Absent while a question is in a slot.
    buffer: Option<Buffer>,
}

impl Admission {
    pub fn new(pd: &ProtectionDomain) -> Result<Self, Error> {
        let buffer = Some(pd.buffer(LONGEST_ANSWER)?);
        Ok(Self { expected: Vec::new(), survey: Survey::default(), asked: None, buffer })
    }

    pub fn expect(&mut self, description: Description, path: Option<usize>) {
        self.expected.push((description, path));
    }

    /// Forgets what was answered so far.
    pub fn restart(&mut self) {
        (self.survey, self.asked) = (Survey::default(), None);
    }

    pub fn answer(&mut self, done: Done) {
        if let Some(question) = self.asked.take() {
            self.survey.record(question, done.answer());
        }
        self.buffer = done.buffer;
    }

    /// Goes on if it can, and returns a command to start. An error rules the session out.
    pub fn step(
        &mut self,
        nexus: &mut Nexus,
        paths: &mut [Path],
        path: usize,
        now: Instant,
    ) -> Result<Option<(Job, Option<Buffer>)>, Error> {
        if self.buffer.is_none() || nexus.is_managing() {
            return Ok(None);
        }
        if let Some(reset) = self.asked.take() {
            self.survey.record(reset, Ok(Vec::new()));
        }
        let question = match self.examine(nexus, paths, path, now) {
            Err(Halt::Ask(question)) => *self.asked.insert(question),
            Err(Halt::Fail(error)) => return Err(error),
            Ok(()) => {
                tracing::info!(
                    "connected to {} through {}",
                    paths[path].target.route,
                    paths[path].port
                );
                paths.iter_mut().for_each(Path::forgive);
                nexus.admit();
                self.restart();
                return Ok(None);
            }
        };
        match question {
            Question::Reset(lun) => nexus.reset(lun),
            Question::Command { lun, cdb, len } => {
                return Ok(self
                    .buffer
                    .take()
                    .map(|buffer| query(Class::Admission, lun, cdb, len, buffer)));
            }
        }
        Ok(None)
    }

    fn examine(
        &self,
        nexus: &mut Nexus,
        paths: &mut [Path],
        path: usize,
        now: Instant,
    ) -> Result<(), Halt> {
        let mut found = Vec::new();
        for (disk, (known, home)) in self.expected.iter().enumerate() {
            if nexus.disks[disk].stopped.is_none() {
                found.push((disk, self.survey.find(known, *home == Some(path))?));
            }
        }
        // One disk that stays away must not keep the others out for ever.
        let lenient = nexus.is_overdue(now) && found.iter().any(|(_, lun)| lun.is_ok());
        for (disk, lun) in &found {
            let Err(error) = lun else { continue };
            if matches!(error, Error::DifferentDisk { .. }) && !paths[path].impostors.contains(disk)
            {
                paths[path].impostors.push(*disk);
            }
            if !lenient && !paths.iter().all(|path| path.impostors.contains(disk)) {
                return Err(error.clone().into());
            }
            nexus.stop(*disk, error.clone());
        }
        for (disk, lun) in found {
            let (binding, Ok(lun)) = (&mut nexus.disks[disk], lun) else { continue };
            if binding.needs_reset {
                self.survey.reset(lun)?;
            }
            (binding.lun, binding.needs_reset) = (lun, false);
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
    (Job { unit, cdb, class, direction: Direction::In, len, buffers: 1 }, Some(buffer))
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
