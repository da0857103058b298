//! The questions that tell what a LUN is, and whether it is still the same disk.
//!
//! Each dialogue is a plain function of the answers so far. It halts at the first question that
//! has none yet, and is run again from the top once that has been asked. So one text serves both
//! a caller who blocks and a recovery that must not.

use std::collections::BTreeMap;
use std::fmt;

use crate::Error;
use crate::scsi::block::Capacity;
use crate::scsi::cdb::{Cdb, Command, ModeQuery};
use crate::scsi::inquiry::{DISK, page};
use crate::scsi::{BlockLimits, Identifier, Inquiry, Lun, SenseKey};

/// The most that any question asks for: a list of 4,095 LUNs.
pub(crate) const LONGEST_ANSWER: usize = 32 << 10;
/// Old targets read only the low byte of INQUIRY's allocation length.
const PAGE_LEN: u16 = 252;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Question {
    Command { lun: Lun, cdb: Cdb, len: usize },
    Reset(Lun),
}

#[derive(Debug)]
pub(crate) enum Halt {
    Ask(Question),
    Fail(Error),
}

impl From<Error> for Halt {
    fn from(error: Error) -> Self {
        Self::Fail(error)
    }
}

/// What tells one disk from another.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Identity {
    pub inquiry: Inquiry,
    pub identifier: Option<Identifier>,
    pub capacity: Capacity,
}

impl Identity {
    /// A disk may grow. One with no identifier can be trusted only where it was first seen.
    fn is_still(&self, known: &Self, same_place: bool) -> bool {
        let (now, then) = (self.capacity, known.capacity);
        let fits = now.block_size == then.block_size && now.blocks >= then.blocks;
        let nameless = same_place && self == known;
        fits && self.identifier == known.identifier && (known.identifier.is_some() || nameless)
    }
}

impl fmt::Display for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.identifier {
            Some(identifier) => identifier.fmt(f)?,
            None => f.write_str("a disk with no identifier")?,
        }
        write!(f, " ({} blocks of {} bytes)", self.capacity.blocks, self.capacity.block_size)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Description {
    pub lun: Lun,
    pub identity: Identity,
    pub limits: BlockLimits,
    pub read_only: bool,
    pub has_fua: bool,
}

/// The answers that one session has given.
#[derive(Debug, Default)]
pub(crate) struct Survey(BTreeMap<Question, Result<Vec<u8>, Error>>);

impl Survey {
    pub fn record(&mut self, question: Question, answer: Result<Vec<u8>, Error>) {
        self.0.insert(question, answer);
    }

    fn answer(&self, question: Question) -> Result<&[u8], Halt> {
        Ok(self.0.get(&question).ok_or(Halt::Ask(question))?.as_deref().map_err(Error::clone)?)
    }

    fn ask(&self, lun: Lun, command: Command, len: impl Into<usize>) -> Result<&[u8], Halt> {
        self.answer(Question::Command { lun, cdb: command.emit(), len: len.into() })
    }

    /// For what a unit need not have. Its refusal counts as an empty answer.
    fn try_ask(&self, lun: Lun, command: Command, len: impl Into<usize>) -> Result<&[u8], Halt> {
        match self.ask(lun, command, len) {
            Err(Halt::Fail(Error::Check { sense, .. }))
                if sense.key() == SenseKey::ILLEGAL_REQUEST =>
            {
                Ok(&[])
            }
            answer => answer,
        }
    }

    fn page(&self, lun: Lun, code: u8) -> Result<&[u8], Halt> {
        self.try_ask(lun, Command::Inquiry { page: Some(code), len: PAGE_LEN }, PAGE_LEN)
    }

    pub fn reset(&self, lun: Lun) -> Result<(), Halt> {
        self.answer(Question::Reset(lun)).map(drop)
    }

    pub fn luns(&self) -> Result<Vec<Lun>, Halt> {
        let command = Command::ReportLuns { select: 0, len: LONGEST_ANSWER as u32 };
        let answer = self.try_ask(Lun(0), command, LONGEST_ANSWER)?;
        let mut luns = Lun::parse_list(answer).unwrap_or_else(|| vec![Lun(0)]);
        luns.sort_unstable();
        luns.dedup();
        // Linux lists LUN 0 even when it has none, and INQUIRY tells.
        if luns.first() == Some(&Lun(0)) && self.inquiry(Lun(0))?.is_none() {
            luns.remove(0);
        }
        Ok(luns)
    }

    fn inquiry(&self, lun: Lun) -> Result<Option<Inquiry>, Halt> {
        let answer = self.try_ask(lun, Command::Inquiry { page: None, len: 36 }, 36_u8)?;
        Ok(Inquiry::parse(answer).filter(Inquiry::is_present))
    }

    fn capacity(&self, lun: Lun) -> Result<Capacity, Halt> {
        let long = Command::ReadCapacity16 { len: Capacity::LEN_16 as u32 };
        let capacity = match self.try_ask(lun, long, Capacity::LEN_16)? {
            [] => Capacity::parse_10(self.ask(lun, Command::ReadCapacity10, Capacity::LEN_10)?),
            answer => Capacity::parse_16(answer),
        };
        let absurd = || format!("LUN {lun} reports a size or a block size that cannot be used");
        Ok(capacity.ok_or_else(|| Error::Protocol(absurd()))?)
    }

    fn identity(&self, lun: Lun) -> Result<Option<Identity>, Halt> {
        let Some(inquiry) = self.inquiry(lun)?.filter(|unit| unit.device_type() == DISK) else {
            return Ok(None);
        };
        let identifier = Identifier::parse(self.page(lun, page::IDENTIFICATION)?);
        Ok(Some(Identity { inquiry, identifier, capacity: self.capacity(lun)? }))
    }

    pub fn describe(&self, lun: Lun) -> Result<Description, Halt> {
        let identity = self.identity(lun)?.ok_or(Error::NoSuchDisk { lun })?;
        let limits = BlockLimits::parse(self.page(lun, page::BLOCK_LIMITS)?).unwrap_or_default();
        let query = ModeQuery { page: ModeQuery::ALL_PAGES, ..ModeQuery::default() };
        let header = self.try_ask(lun, Command::ModeSense { query, len: PAGE_LEN }, PAGE_LEN)?;
        let has = |flag: u8| header.get(2).is_some_and(|flags| flags & flag != 0);
        let (read_only, has_fua) = (has(ModeQuery::WRITE_PROTECTED), has(ModeQuery::HAS_FUA));
        Ok(Description { lun, identity, limits, read_only, has_fua })
    }

    /// The number that a known disk has in this session. The inner error says why it has none.
    pub fn find(&self, known: &Description, same_path: bool) -> Result<Result<Lun, Error>, Halt> {
        let (lun, known) = (known.lun, &known.identity);
        let there = self.identity(lun)?;
        if there.as_ref().is_some_and(|there| there.is_still(known, same_path)) {
            return Ok(Ok(lun));
        }
        for other in self.luns()? {
            // Only the name is asked first, so that a broken neighbour is no obstacle.
            let name = Identifier::parse(self.page(other, page::IDENTIFICATION)?);
            if name == known.identifier
                && self.identity(other)?.is_some_and(|it| it.is_still(known, false))
            {
                return Ok(Ok(other));
            }
        }
        Ok(Err(there.map_or(Error::NoSuchDisk { lun }, |found| Error::DifferentDisk {
            lun,
            expected: known.to_string(),
            found: found.to_string(),
        })))
    }
}
