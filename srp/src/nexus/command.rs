//! One command, and what its response means.

use crate::Error;
use crate::error::Detail;
use crate::iu::{Residual, ResponseIu};
use crate::scsi::cdb::{Cdb, Command};
use crate::scsi::{Lun, Sense, SenseKey, Status};

/// Where a command goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Unit {
    /// An open disk, under whatever number it has on the present path.
    Disk(usize),
    Lun(Lun),
}

/// What may be done with a command when things go wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Class {
    /// Changes no block, so it can be sent again at any time.
    Read,
    /// Can be sent again, once the earlier try can no longer be carried out.
    Write,
    /// Changes no block and can be sent again, and its answer may be shorter than its buffer.
    Report,
    /// The user's own CDB, whose effects are unknown. It is carried out at most once.
    Raw,
    /// Asks what a LUN is. The answer holds only for the session that was asked.
    Query,
    /// A query that decides whether other commands may go, and so goes before them.
    Admission,
}

impl Class {
    pub fn outlives_a_session(self) -> bool {
        self.is_block_io() || self == Self::Report
    }

    /// Whether it moves all its data or fails.
    pub fn is_block_io(self) -> bool {
        matches!(self, Self::Read | Self::Write)
    }
}

/// What a command does to the disk and its cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Effect {
    None,
    /// A change that may stay in the cache.
    Write,
    /// A change that is on stable storage once it has succeeded.
    DurableWrite,
    /// It may turn the cache on.
    ModeSelect,
    /// `is_whole` unless it names a range, or is answered before it is done.
    Flush {
        is_whole: bool,
    },
}

impl Effect {
    #[inline]
    pub fn modifies(self) -> bool {
        matches!(self, Self::Write | Self::DurableWrite | Self::ModeSelect)
    }

    /// An unknown command counts as a write, unless it fetches data.
    pub fn of_raw(cdb: Cdb, fetches_data: bool) -> Self {
        const MODE_SELECT: [u8; 2] = [0x15, 0x55];
        match Command::parse(cdb) {
            Command::SynchronizeCache => Self::Flush { is_whole: cdb[1..] == [0; 15] },
            Command::Write { fua: true, .. } => Self::DurableWrite,
            command if command.writes() => Self::Write,
            _ if MODE_SELECT.contains(&cdb[0]) => Self::ModeSelect,
            Command::Invalid(_) | Command::Other(_) if !fetches_data => Self::Write,
            _ => Self::None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Direction {
    In,
    Out,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct ScsiCommand {
    pub unit: Unit,
    pub cdb: Cdb,
    pub class: Class,
    pub effect: Effect,
    pub direction: Direction,
    /// The bytes of all its buffers.
    pub len: u32,
    /// How many buffers it has. Each needs a key.
    pub buffers: u8,
}

/// How a command ended.
#[derive(Clone, Debug)]
pub(crate) struct Outcome {
    /// How many bytes at the start of its buffers the target says that it moved.
    pub transferred: u32,
    pub error: Option<Box<Error>>,
}

impl From<Error> for Outcome {
    fn from(error: Error) -> Self {
        Self { transferred: 0, error: Some(Box::new(error)) }
    }
}

/// Whether a failed command is worth another try.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Retry {
    Never,
    Now,
    /// After a pause, for as long as the command timeout.
    Later,
    /// At once for a few times, and then as `Later`. Others' resets must not use up its retries.
    Persistently,
}

impl ScsiCommand {
    pub fn flush(unit: Unit) -> Self {
        Self {
            unit,
            cdb: Command::SynchronizeCache.emit(),
            class: Class::Read,
            effect: Effect::Flush { is_whole: true },
            direction: Direction::In,
            len: 0,
            buffers: 0,
        }
    }

    pub fn describe(&self) -> Detail {
        Command::parse(self.cdb).to_string().into()
    }

    /// What a response means for the command. An error is a response that cannot be true.
    ///
    /// One that [is plainly good](ResponseIu::is_plainly_good) needs no interpreting.
    #[cold]
    pub(super) fn interpret(
        &self,
        lun: Lun,
        response: &ResponseIu,
    ) -> Result<(Outcome, Retry), Error> {
        let command = self.describe();
        let impossible =
            |what: &str| Error::protocol(format!("{command} was answered with {what}"));
        if response.result.is_some_and(|result| result.0 != 0) {
            return Err(impossible("a response code that calls the command invalid"));
        }
        let residual = match (self.direction, response.data_in, response.data_out) {
            (_, Residual::None, Residual::None) => Residual::None,
            (Direction::In, residual, Residual::None) => residual,
            (Direction::Out, Residual::None, residual) => residual,
            (_, Residual::Over(_), _) | (_, _, Residual::Over(_)) if self.len == 0 => {
                Residual::None
            }
            _ => return Err(impossible("a residual in a direction that it has no data in")),
        };
        let transferred = match residual {
            Residual::Under(missing) => self.len.checked_sub(missing),
            Residual::None | Residual::Over(_) => Some(self.len),
        };
        let transferred = transferred.ok_or_else(|| impossible("a residual beyond its length"))?;
        let (error, retry) = match (self.failure(lun, response), residual) {
            (Some((error, retry)), _) => (error, retry),
            (None, Residual::Under(residual) | Residual::Over(residual))
                if self.class.is_block_io() =>
            {
                (Error::Incomplete { command, lun, residual }, Retry::Never)
            }
            (None, _) => return Ok((Outcome { transferred, error: None }, Retry::Never)),
        };
        // Targets often leave the residual out when a command fails. Only a raw command can fail
        // with useful data, and then the target states a residual.
        let is_stated = self.class == Class::Raw && residual != Residual::None;
        let is_known = is_stated || matches!(error, Error::Incomplete { .. });
        let transferred = if is_known { transferred } else { 0 };
        Ok((Outcome { transferred, error: Some(Box::new(error)) }, retry))
    }

    fn failure(&self, lun: Lun, response: &ResponseIu) -> Option<(Error, Retry)> {
        let command = self.describe();
        let status = response.status;
        let if_repeatable = |retry| if self.class == Class::Raw { Retry::Never } else { retry };
        let sense = Sense::parse(response.sense).filter(|_| status == Status::CHECK_CONDITION);
        let Some(sense) = sense else {
            let retry = match status {
                Status::GOOD | Status::CONDITION_MET => return None,
                Status::BUSY | Status::TASK_SET_FULL => Retry::Later,
                Status::TASK_ABORTED => if_repeatable(Retry::Persistently),
                _ => Retry::Never,
            };
            return Some((Error::Status { command, lun, status }, retry));
        };
        let retry = match sense.key() {
            _ if sense.is_deferred() => Retry::Never,
            SenseKey::RECOVERED_ERROR if self.class != Class::Raw => return None,
            // A disk that does not know the command has no cache to flush.
            _ if sense.is(Sense::BAD_OPCODE) && self.class == Class::Read && self.len == 0 => {
                return None;
            }
            _ if sense.is_reset() => Retry::Persistently,
            SenseKey::UNIT_ATTENTION => Retry::Now,
            SenseKey::ABORTED_COMMAND => if_repeatable(Retry::Now),
            _ if sense.is_temporary() => Retry::Later,
            // Admission finds an open disk another path before the command goes again.
            _ if sense.is_inaccessible() && matches!(self.unit, Unit::Disk(_)) => {
                Retry::Persistently
            }
            // Admission finds it under another number, or stops it.
            _ if sense.is(Sense::NO_SUCH_LUN) && matches!(self.unit, Unit::Disk(_)) => {
                if_repeatable(Retry::Now)
            }
            _ => Retry::Never,
        };
        Some((Error::Check { command, lun, sense }, retry))
    }
}
