//! A SCSI disk with no I/O: a command goes in, and its answer or what to do for it comes out.

use std::ops::Range;

use super::reservations::{Origin, Reservations};
use super::{mode, pages};
use crate::scsi::block::{Blocks, Capacity, unmap_list_len};
use crate::scsi::cdb::{Cdb, Command, blocks_of, usual_read};
use crate::scsi::inquiry::{DISK, NO_UNIT, VERIFIER_SIGNATURE, emit_page, page};
use crate::scsi::opcodes::{Access, Opcode};
use crate::scsi::served::{ByteCheck, Served};
use crate::scsi::{Identifier, Inquiry, Lun, Sense, alua, copy, persistent};

/// The limits that the block limits page states, in bytes.
pub(super) const MAX_TRANSFER: u32 = 16 << 20;
pub(super) const MAX_UNMAP: u32 = 1 << 30;
/// A full queue of them, which may all have to be written, is to end before initiators time out.
pub(super) const MAX_WRITE_SAME: u32 = 32 << 20;
/// Or one block, if that is longer. Each command that waits holds twice as much memory.
const MAX_COMPARE_AND_WRITE: u32 = 16 << 10;
pub(super) const MAX_UNMAP_EXTENTS: usize = 64;
/// Of MODE SELECT and SET TARGET PORT GROUPS.
const MAX_SETTINGS_LEN: u32 = 1024;

/// Why a command fails.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Refusal {
    Check(Sense),
    /// RESERVATION CONFLICT.
    Conflict,
}

impl From<Sense> for Refusal {
    fn from(sense: Sense) -> Self {
        Self::Check(sense)
    }
}

/// What a command calls for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Plan {
    /// Sending these bytes, which may be none.
    Answer(Vec<u8>),
    Read {
        offset: u64,
        len: u32,
        flush_first: bool,
    },
    Write {
        offset: u64,
        len: u32,
        then_flush: bool,
    },
    /// Comparing the initiator's data with the disk, to which they may be written first.
    Compare {
        offset: u64,
        len: u32,
        write_first: bool,
        then_flush: bool,
    },
    Flush,
    /// Fetching a parameter list, which may be empty, and then calling [`Unit::execution`].
    Execute {
        list_len: u32,
    },
    /// The same with whole blocks for data, which must be all that the initiator has sent.
    ExecuteWithBlocks {
        len: u32,
        then_flush: bool,
    },
}

const NOTHING: Plan = Plan::Answer(Vec::new());

#[derive(Clone, Debug)]
pub(crate) struct Unit {
    pub capacity: Capacity,
    pub identifier: Identifier,
    pub serial: Option<String>,
    pub read_only: bool,
}

/// Decides on a command for a LUN at which its sender sees `unit`. `attention` is the unit attention
/// that awaits it, `luns` gives all the LUNs that it sees, and `verifier` the unit's write verifier.
#[inline]
pub(crate) fn plan(
    unit: Option<(&Unit, &Reservations)>,
    cdb: Cdb,
    origin: Origin,
    attention: &mut Option<Sense>,
    luns: impl FnOnce() -> Vec<Lun>,
    verifier: impl FnOnce() -> u128,
) -> Result<Plan, Refusal> {
    let command = Command::parse(cdb);
    let access = match command {
        Command::Read { .. } => Ok(Access::Read),
        Command::Write { .. } => Ok(Access::Write),
        _ => Opcode::find(&cdb).map(|opcode| opcode.access(&cdb)),
    };
    // The first three are answered whether or not there is a unit or a unit attention.
    Ok(match (command, unit) {
        (Command::ReportLuns { select, len }, _) => {
            const ONLY_WELL_KNOWN: u8 = 1;
            access.and(if select <= 2 { Ok(()) } else { Err(Sense::BAD_CDB_FIELD) })?;
            let luns = if select == ONLY_WELL_KNOWN { Vec::new() } else { luns() };
            answer(Lun::emit_list(&luns), len)
        }
        (Command::RequestSense { len }, _) => {
            let quiet = access.map(|_| unit.map_or(Sense::NO_SUCH_LUN, |_| Sense::NONE))?;
            answer(attention.take().unwrap_or(quiet).emit().into(), len)
        }
        (Command::Inquiry { page: None, len }, _) => {
            let peripheral = access.map(|_| unit.map_or(NO_UNIT, |_| DISK))?;
            answer(Inquiry::emit(peripheral, origin.ports.len()), len)
        }
        (_, None) => return Err(Sense::NO_SUCH_LUN.into()),
        (Command::Inquiry { page: Some(code), len }, Some((unit, _))) => {
            let page = match access.map(|_| code)? {
                page::WRITE_VERIFIER => {
                    emit_page(code, &[VERIFIER_SIGNATURE, &verifier().to_be_bytes()].concat())
                }
                _ => pages::emit(unit, code, origin.relative_id(origin.nexus.port))?,
            };
            answer(page, len)
        }
        (_, Some((unit, reservations))) => {
            attention.take().map_or(Ok(()), Err)?;
            if !reservations.admits(origin.nexus, access?) {
                return Err(Refusal::Conflict);
            }
            match command {
                Command::Other(_) => unit.plan_served(Served::parse(cdb)?, reservations, origin)?,
                _ => unit.plan(command, cdb)?,
            }
        }
    })
}

fn answer(mut bytes: Vec<u8>, allowed: impl Into<u32>) -> Plan {
    bytes.truncate(allowed.into() as usize);
    Plan::Answer(bytes)
}

/// For a command that does nothing if its parameter list is empty.
fn fetch_list(list_len: u32, longest: u32) -> Result<Plan, Sense> {
    match list_len {
        0 => Ok(NOTHING),
        _ if list_len > longest => Err(Sense::BAD_LIST_LENGTH),
        _ => Ok(Plan::Execute { list_len }),
    }
}

impl Unit {
    #[inline]
    fn plan(&self, command: Command, cdb: Cdb) -> Result<Plan, Sense> {
        let flush = if self.read_only { NOTHING } else { Plan::Flush };
        Ok(match command {
            _ if self.read_only && command.writes() => return Err(Sense::WRITE_PROTECTED),
            Command::Read { blocks, fua } => {
                let (offset, len) = self.locate(blocks, MAX_TRANSFER)?;
                Plan::Read { offset, len, flush_first: fua && !self.read_only }
            }
            Command::Write { blocks, fua } => {
                let (offset, len) = self.locate(blocks, MAX_TRANSFER)?;
                Plan::Write { offset, len, then_flush: fua }
            }
            Command::SynchronizeCache => self.range(blocks_of(cdb)).map(|_| flush)?,
            Command::StartStop => flush,
            Command::TestUnitReady | Command::AllowRemoval => NOTHING,
            Command::Unmap { list_len } => {
                // One extent too many is enough to refuse it.
                let needed = usize::from(list_len).min(unmap_list_len(MAX_UNMAP_EXTENTS + 1));
                fetch_list(needed as u32, u32::MAX)?
            }
            Command::WriteSame { blocks, .. } if blocks.count == 0 => {
                return Err(Sense::BAD_CDB_FIELD);
            }
            Command::WriteSame { blocks, .. } => {
                self.locate(blocks, MAX_WRITE_SAME)?;
                Plan::ExecuteWithBlocks { len: self.capacity.block_size, then_flush: false }
            }
            Command::GetLbaStatus { first, .. } => {
                self.range(Blocks { first, count: 1 })?;
                Plan::Execute { list_len: 0 }
            }
            Command::ReadCapacity10 => Plan::Answer(self.capacity.emit_10()),
            Command::ReadCapacity16 { len } => answer(self.capacity.emit_16(), len),
            Command::ModeSense { query, len } => {
                answer(mode::sense(query, self.capacity, self.read_only)?, len)
            }
            Command::Invalid(_)
            | Command::Other(_)
            | Command::ReportLuns { .. }
            | Command::RequestSense { .. }
            | Command::Inquiry { .. } => return Err(Sense::BAD_CDB_FIELD),
        })
    }

    #[inline(never)]
    fn plan_served(
        &self,
        command: Served,
        reservations: &Reservations,
        origin: Origin,
    ) -> Result<Plan, Refusal> {
        let block_size = self.capacity.block_size;
        Ok(match command {
            Served::WriteAndVerify { .. } | Served::CompareAndWrite { .. } if self.read_only => {
                return Err(Sense::WRITE_PROTECTED.into());
            }
            // What is verified is to be on the medium, and not only in the cache.
            Served::Verify { blocks, check } => match (self.locate(blocks, MAX_TRANSFER)?, check) {
                ((_, 0), _) => NOTHING,
                ((offset, len), ByteCheck::Data) => {
                    Plan::Compare { offset, len, write_first: false, then_flush: !self.read_only }
                }
                (_, check) => {
                    let len = if check == ByteCheck::OneBlock { block_size } else { 0 };
                    Plan::ExecuteWithBlocks { len, then_flush: !self.read_only }
                }
            },
            Served::WriteAndVerify { blocks } => {
                let (offset, len) = self.locate(blocks, MAX_TRANSFER)?;
                Plan::Compare { offset, len, write_first: true, then_flush: true }
            }
            Served::CompareAndWrite { blocks, fua } => {
                let longest = u32::from(self.max_compare_and_write()) * block_size;
                let (_, len) = self.locate(blocks, longest)?;
                Plan::ExecuteWithBlocks { len: 2 * len, then_flush: fua }
            }
            Served::Prefetch { blocks } => {
                self.range(blocks)?;
                Plan::Execute { list_len: 0 }
            }
            Served::Seek => NOTHING,
            Served::ModeSelect { list_len, .. } | Served::SetPortGroups { list_len } => {
                fetch_list(list_len, MAX_SETTINGS_LEN)?
            }
            Served::Reserve | Served::Release => Plan::Execute { list_len: 0 },
            Served::ReserveIn { action, len } => answer(reservations.report(action, origin)?, len),
            Served::ReserveOut { list_len: 0, .. } => return Err(Sense::BAD_LIST_LENGTH.into()),
            Served::ReserveOut { list_len, .. } => fetch_list(list_len, persistent::MAX_LIST_LEN)?,
            Served::ExtendedCopy { list_len } => fetch_list(list_len, copy::MAX_LIST_LEN)?,
            Served::CopyParameters { len } => answer(copy::emit_parameters(), len),
            Served::ReportOpcodes { query, len } => answer(query.answer()?, len),
            Served::ReportPortGroups { extended, len } => {
                answer(alua::emit_groups(origin.ports.len(), extended), len)
            }
        })
    }

    /// In blocks.
    pub(super) fn max_compare_and_write(&self) -> u8 {
        MAX_COMPARE_AND_WRITE.div_ceil(self.capacity.block_size) as u8
    }

    /// The offset and length of what `cdb` reads, if it is a valid read of the usual kind.
    #[inline]
    pub fn locate_read(&self, cdb: Cdb) -> Option<(u64, u32)> {
        self.locate(usual_read(cdb)?, MAX_TRANSFER).ok()
    }

    /// The offset and length in bytes of blocks that exist and take no more than `limit` bytes.
    #[inline]
    fn locate(&self, blocks: Blocks, limit: u32) -> Result<(u64, u32), Sense> {
        let offset = self.range(blocks)?.start;
        let len = blocks.count.checked_mul(self.capacity.block_size).filter(|len| *len <= limit);
        Ok((offset, len.ok_or(Sense::BAD_CDB_FIELD)?))
    }

    /// The bytes of blocks that exist.
    #[inline]
    pub(super) fn range(&self, blocks: Blocks) -> Result<Range<u64>, Sense> {
        let block_size = u64::from(self.capacity.block_size);
        let end = blocks.first.checked_add(blocks.count.into());
        let end = end.filter(|&end| end <= self.capacity.blocks).ok_or(Sense::OUT_OF_RANGE)?;
        Ok(blocks.first * block_size..end * block_size)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fuzz::{ORIGIN, unit};
    use crate::scsi::opcodes::tests::bare_cdbs;
    use crate::scsi::padded;

    fn run_with(unit: Option<&Unit>, cdb: &[u8], news: &mut Option<Sense>) -> Result<Plan, Sense> {
        let reservations = Reservations::default();
        let unit = unit.map(|unit| (unit, &reservations));
        plan(unit, padded(cdb), ORIGIN, news, || vec![Lun(0)], || 0).map_err(|refusal| {
            let Refusal::Check(sense) = refusal else { panic!("nothing is reserved") };
            sense
        })
    }

    fn run(read_only: bool, lun: usize, cdb: &[u8]) -> Result<Plan, Sense> {
        run_with([unit(4096, read_only)].get(lun), cdb, &mut None)
    }

    fn bytes(plan: Result<Plan, Sense>) -> Vec<u8> {
        let Ok(Plan::Answer(bytes)) = plan else { panic!("{plan:?} is no answer") };
        bytes
    }

    #[test]
    fn the_last_block_can_be_read_and_no_further() {
        let read = |first: u64, count: u32| {
            let cdb = [&[0x88, 0][..], &first.to_be_bytes(), &count.to_be_bytes()].concat();
            run(false, 0, &cdb)
        };
        let last = Plan::Read { offset: (4 << 30) - 4096, len: 4096, flush_first: false };
        assert_eq!(read((1 << 20) - 1, 1), Ok(last));
        assert_eq!(read((1 << 20) - 1, 2), Err(Sense::OUT_OF_RANGE));
        assert_eq!(read(u64::MAX, 2), Err(Sense::OUT_OF_RANGE));
        assert_eq!(read(0, 1 << 20), Err(Sense::BAD_CDB_FIELD));
    }

    #[test]
    fn a_unit_attention_is_reported_once_and_never_in_answer_to_inquiry() {
        let mut attention = Some(Sense::WAS_RESET);
        let mut run =
            |command: Command| run_with(Some(&unit(512, false)), &command.emit(), &mut attention);
        assert!(run(Command::Inquiry { page: Some(0x83), len: 255 }).is_ok());
        assert!(run(Command::ReportLuns { select: 0, len: 16 }).is_ok());
        assert_eq!(run(Command::TestUnitReady), Err(Sense::WAS_RESET));
        assert!(run(Command::TestUnitReady).is_ok());
    }

    #[test]
    fn a_missing_lun_answers_only_what_a_scan_asks() {
        assert_eq!(bytes(run(false, 1, &[0x12, 0, 0, 0, 1])), [0x7f]);
        assert_eq!(bytes(run(false, 1, &[0xa0, 0, 0, 0, 0, 0, 0, 0, 1, 0])).len(), 16);
        assert_eq!(run(false, 1, &[0]), Err(Sense::NO_SUCH_LUN));
    }

    #[test]
    fn mode_sense_shows_the_write_cache_and_write_protection() {
        let caching = bytes(run(false, 0, &[0x1a, 0, 0x08, 0, 255]));
        assert_eq!(caching[..15], [31, 0, 0x10, 8, 0, 0x10, 0, 0, 0, 0, 0x10, 0, 8, 0x12, 4]);
        let all = bytes(run(true, 0, &[0x5a, 8, 0x3f, 0, 0, 0, 0, 0, 255]));
        assert_eq!((all.len(), &all[..9]), (64, &[0, 62, 0, 0x90, 0, 0, 0, 0, 1][..]));
    }

    #[test]
    fn a_read_only_unit_refuses_every_kind_of_write() {
        for opcode in [0x0a, 0x2a, 0xaa, 0x8a, 0x2e, 0xae, 0x8e, 0x41, 0x93, 0x42, 0x89] {
            assert_eq!(run(true, 0, &[opcode]), Err(Sense::WRITE_PROTECTED), "{opcode:#x}");
        }
    }

    #[test]
    fn each_command_that_is_reported_is_served_and_none_takes_naca() {
        for mut cdb in bare_cdbs() {
            let expected = match cdb[0] {
                // They need a mode page, a block or a parameter list.
                0x1a | 0x5a | 0x41 | 0x93 => Some(Sense::BAD_CDB_FIELD),
                0x5f => Some(Sense::BAD_LIST_LENGTH),
                _ => None,
            };
            assert_eq!(run(false, 0, &cdb).err(), expected, "{cdb:x?}");
            cdb[[5, 9, 9, 0, 15, 11][usize::from(cdb[0] >> 5)]] = 0x04;
            assert_eq!(run(false, 0, &cdb), Err(Sense::BAD_CDB_FIELD), "{cdb:x?}");
        }
        assert_eq!(run(false, 0, &[0x04]), Err(Sense::BAD_OPCODE));
    }
}
