//! The queries that tell what a LUN is, and whether it is still the same disk.
//!
//! Each step of a scan is a plain function of the responses so far. It returns at the first query
//! that has none yet, and is run again from the top once that has been answered. So the same code
//! serves a caller who blocks and a recovery that must not.

use std::cell::OnceCell;
use std::collections::BTreeMap;

use super::cache::CacheReport;
use super::identity::{Description, Directory, Identity};
use crate::Error;
use crate::scsi::alua::PortState;
use crate::scsi::block::{Capacity, has_write_cache};
use crate::scsi::cdb::{Cdb, Command, ModeQuery};
use crate::scsi::inquiry::{DISK, VERIFIER_SIGNATURE, page, page_body, port_group};
use crate::scsi::persistent::OrderList;
use crate::scsi::provisioning::Provisioning;
use crate::scsi::{BlockLimits, Identifier, Inquiry, Lun, Sense, SenseKey};

/// The most that any query asks for: a list of 4,095 LUNs.
pub(crate) const LONGEST_ANSWER: usize = 32 << 10;
/// Old targets read only the low byte of INQUIRY's allocation length.
const PAGE_LEN: u16 = 252;
const LONG_PAGE_LEN: u16 = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Query {
    /// `round` tells apart the times that one command is asked.
    Command {
        lun: Lun,
        cdb: Cdb,
        len: usize,
        round: usize,
    },
    /// PERSISTENT RESERVE OUT.
    Order {
        lun: Lun,
        cdb: Cdb,
        list: OrderList,
    },
    Reset {
        lun: Lun,
        is_optional: bool,
    },
}

/// Why a step of a scan has no result.
#[derive(Debug)]
pub(crate) enum Unfinished {
    Needs(Query),
    Failed(Error),
}

impl From<Error> for Unfinished {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

/// How a session's port serves a disk: ALUA's asymmetric access state.
#[derive(Clone, Debug)]
pub(crate) enum AccessState {
    Optimised,
    NonOptimised,
    Refused(Error),
}

/// The answers that one session has given.
#[derive(Debug, Default)]
pub(crate) struct Scan {
    answers: BTreeMap<Query, Result<Vec<u8>, Error>>,
    directory: OnceCell<Directory>,
}

/// Turns a unit's own failure into `None`. The session's failures stay.
pub(crate) fn tolerate<T>(answer: Result<T, Unfinished>) -> Result<Option<T>, Unfinished> {
    match answer {
        Err(Unfinished::Failed(Error::Check { .. } | Error::Status { .. })) => Ok(None),
        answer => answer.map(Some),
    }
}

impl Scan {
    pub fn record(&mut self, query: Query, answer: Result<Vec<u8>, Error>) {
        self.answers.insert(query, answer);
    }

    /// Forgets all but the resets, since a target may announce a change after each.
    pub fn forget_responses(&mut self) {
        self.answers.retain(|query, _| matches!(query, Query::Reset { .. }));
        self.directory.take();
    }

    pub(super) fn answer(&self, query: Query) -> Result<&[u8], Unfinished> {
        Ok(self
            .answers
            .get(&query)
            .ok_or(Unfinished::Needs(query))?
            .as_deref()
            .map_err(Error::clone)?)
    }

    fn ask(&self, lun: Lun, command: Command, len: impl Into<usize>) -> Result<&[u8], Unfinished> {
        self.answer(Query::Command { lun, cdb: command.emit(), len: len.into(), round: 0 })
    }

    /// For what a unit need not have. Its refusal counts as an empty answer.
    fn try_ask(
        &self,
        lun: Lun,
        command: Command,
        len: impl Into<usize>,
    ) -> Result<&[u8], Unfinished> {
        match self.ask(lun, command, len) {
            Err(Unfinished::Failed(Error::Check { sense, .. }))
                if sense.key() == SenseKey::ILLEGAL_REQUEST =>
            {
                Ok(&[])
            }
            answer => answer,
        }
    }

    fn page(&self, lun: Lun, code: u8) -> Result<&[u8], Unfinished> {
        self.try_ask(lun, Command::Inquiry { page: Some(code), len: PAGE_LEN }, PAGE_LEN)
    }

    /// The device identification page, which may be too long for the usual query.
    fn identification(&self, lun: Lun) -> Result<&[u8], Unfinished> {
        let page = Some(page::IDENTIFICATION);
        let start = self.page(lun, page::IDENTIFICATION)?;
        match *start {
            [_, _, high, low, ..] if u16::from_be_bytes([high, low]) > PAGE_LEN - 4 => {
                self.ask(lun, Command::Inquiry { page, len: LONG_PAGE_LEN }, LONG_PAGE_LEN)
            }
            _ => Ok(start),
        }
    }

    fn mode_pages(&self, lun: Lun) -> Result<&[u8], Unfinished> {
        let query = ModeQuery { page: ModeQuery::ALL_PAGES, ..ModeQuery::default() };
        self.try_ask(lun, Command::ModeSense { query, len: PAGE_LEN }, PAGE_LEN)
    }

    pub fn reset(&self, lun: Lun, is_optional: bool) -> Result<(), Unfinished> {
        self.answer(Query::Reset { lun, is_optional }).map(drop)
    }

    pub fn luns(&self) -> Result<Vec<Lun>, Unfinished> {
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

    /// The LUNs that are disks. One that fails INQUIRY is none.
    pub fn disks(&self) -> Result<Vec<Lun>, Unfinished> {
        let mut disks = Vec::new();
        for lun in self.luns()? {
            let inquiry = tolerate(self.inquiry(lun))?.flatten();
            disks.extend(inquiry.is_some_and(|unit| unit.device_type() == DISK).then_some(lun));
        }
        Ok(disks)
    }

    fn inquiry(&self, lun: Lun) -> Result<Option<Inquiry>, Unfinished> {
        let answer = self.try_ask(lun, Command::Inquiry { page: None, len: 36 }, 36_u8)?;
        Ok(Inquiry::parse(answer).filter(Inquiry::is_present))
    }

    fn capacity(&self, lun: Lun) -> Result<Capacity, Unfinished> {
        let long = Command::ReadCapacity16 { len: Capacity::LEN_16 as u32 };
        let capacity = match self.try_ask(lun, long, Capacity::LEN_16)? {
            [] => Capacity::parse_10(self.ask(lun, Command::ReadCapacity10, Capacity::LEN_10)?),
            answer => Capacity::parse_16(answer),
        };
        let absurd = || format!("LUN {lun} reports a size or a block size that cannot be used");
        Ok(capacity.ok_or_else(|| Error::protocol(absurd()))?)
    }

    fn identity(&self, lun: Lun) -> Result<Option<Identity>, Unfinished> {
        let Some(inquiry) = self.inquiry(lun)?.filter(|unit| unit.device_type() == DISK) else {
            return Ok(None);
        };
        let names = Identifier::parse_all(self.identification(lun)?);
        Ok(Some(Identity { inquiry, names, capacity: self.capacity(lun)? }))
    }

    /// It leaves `twin` empty, since only the [directory](Self::directory) shows one.
    pub fn describe(&self, lun: Lun) -> Result<Description, Unfinished> {
        let identity = self.identity(lun)?.ok_or(Error::NoSuchDisk { lun })?;
        let limits = BlockLimits::parse(self.page(lun, page::BLOCK_LIMITS)?).unwrap_or_default();
        let header = self.mode_pages(lun)?;
        let has = |flag: u8| header.get(2).is_some_and(|flags| flags & flag != 0);
        let read_only = has(ModeQuery::WRITE_PROTECTED);
        let has_fua = has(ModeQuery::HAS_FUA);
        let provisioning =
            if identity.capacity.thin { self.page(lun, page::PROVISIONING)? } else { &[] };
        let has_write_same = Provisioning::parse(provisioning).is_some_and(|it| it.write_same_16);
        Ok(Description { lun, identity, twin: None, limits, read_only, has_fua, has_write_same })
    }

    /// Only names are asked, so that a broken LUN is no obstacle to its neighbours.
    pub fn directory(&self) -> Result<&Directory, Unfinished> {
        if let Some(directory) = self.directory.get() {
            return Ok(directory);
        }
        let luns = self.luns()?;
        let mut pages = Vec::new();
        for &lun in &luns {
            pages.push(tolerate(self.identification(lun))?.unwrap_or_default());
        }
        let entries = luns.into_iter().zip(pages.into_iter().map(Identifier::parse_all));
        Ok(self.directory.get_or_init(|| Directory(entries.collect())))
    }

    /// The number that a known disk has in this session. The inner error says why it has none.
    ///
    /// One whose names are not its own is trusted only where it was first seen, and only unchanged.
    pub fn find(
        &self,
        known: &Description,
        same_path: bool,
    ) -> Result<Result<Lun, Error>, Unfinished> {
        let lun = known.lun;
        let identity = &known.identity;
        let there = self.identity(lun)?;
        let is_it =
            |it: &Identity| if known.is_unique() { it.fits(identity) } else { it == identity };
        if same_path && there.as_ref().is_some_and(is_it) {
            return Ok(Ok(lun));
        }
        if let Some(twin) = known.twin {
            return Ok(Err(Error::AmbiguousDisk { lun, twins: [lun, twin] }));
        }
        if known.is_unique() {
            let mut holders = self.directory()?.holders(&identity.names);
            match (holders.next(), holders.next()) {
                (Some(first), Some(second)) => {
                    return Ok(Err(Error::AmbiguousDisk { lun, twins: [first, second] }));
                }
                (only, _) => {
                    // A target with no REPORT LUNS lists none but the first.
                    let only = only.unwrap_or(lun);
                    if self.identity(only)?.as_ref().is_some_and(is_it) {
                        return Ok(Ok(only));
                    }
                }
            }
        }
        Ok(Err(there.map_or(Error::NoSuchDisk { lun }, |found| Error::DifferentDisk {
            lun,
            expected: identity.in_full().into(),
            found: found.in_full().into(),
        })))
    }

    /// TEST UNIT READY, which also takes the unit attentions that wait.
    pub fn test_ready(&self, lun: Lun, round: usize) -> Result<Option<Error>, Unfinished> {
        let cdb = Command::TestUnitReady.emit();
        match self.answer(Query::Command { lun, cdb, len: 0, round }) {
            Err(Unfinished::Failed(error @ (Error::Check { .. } | Error::Status { .. }))) => {
                Ok(Some(error))
            }
            answer => answer.map(|_| None),
        }
    }

    /// A disk that is not ready for any other cause than ALUA would be no readier elsewhere.
    pub fn access(&self, lun: Lun) -> Result<AccessState, Unfinished> {
        if let Some(error) = self.test_ready(lun, 0)?.filter(Error::is_inaccessible) {
            return Ok(AccessState::Refused(error));
        }
        let sense = match self.port_state(lun)? {
            Some(PortState::NON_OPTIMISED) => return Ok(AccessState::NonOptimised),
            Some(PortState::STANDBY) => Sense::ON_STANDBY,
            Some(PortState::UNAVAILABLE) => Sense::UNAVAILABLE,
            Some(PortState::OFFLINE) => Sense::OFFLINE,
            _ => return Ok(AccessState::Optimised),
        };
        Ok(AccessState::Refused(Error::Check {
            command: "the test of the path".to_owned().into(),
            lun,
            sense,
        }))
    }

    fn port_state(&self, lun: Lun) -> Result<Option<PortState>, Unfinished> {
        if !self.inquiry(lun)?.is_some_and(|unit| unit.has_alua()) {
            return Ok(None);
        }
        let Some(group) = port_group(self.identification(lun)?) else { return Ok(None) };
        let groups = tolerate(self.ask(lun, PortState::command(LONG_PAGE_LEN), LONG_PAGE_LEN))?;
        Ok(groups.and_then(|groups| PortState::parse(groups, group)))
    }

    /// A cache that is not known to be off counts as on.
    pub fn cache(&self, lun: Lun, inquiry: &Inquiry) -> Result<CacheReport, Unfinished> {
        let is_on = tolerate(self.mode_pages(lun))?.and_then(has_write_cache).unwrap_or(true);
        if inquiry.vendor() != "ferrib" {
            return Ok(CacheReport { is_on, verifier: None });
        }
        let body = page_body(self.page(lun, page::WRITE_VERIFIER)?, page::WRITE_VERIFIER);
        let verifier =
            body.and_then(|body| body.strip_prefix(VERIFIER_SIGNATURE)?.first_chunk().copied());
        Ok(CacheReport { is_on, verifier: verifier.map(u128::from_be_bytes) })
    }
}
