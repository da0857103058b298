//! A SCSI disk with no I/O: a command goes in, and its answer or what to do for it comes out.

use std::io;
use std::ops::Range;

use super::{Operation, mode};
use crate::scsi::block::{Blocks, Capacity, parse_unmap_list, unmap_list_len};
use crate::scsi::cdb::{Cdb, Command};
use crate::scsi::inquiry::{DISK, NO_UNIT, VERIFIER_SIGNATURE, emit_page, page};
use crate::scsi::provisioning::Provisioning;
use crate::scsi::{BlockLimits, Identifier, Inquiry, Lun, Sense, clip};

const MAX_TRANSFER: u32 = 16 << 20;
const MAX_UNMAP: u32 = 1 << 30;
/// A full queue of them, which may all have to be written, is to end before initiators time out.
const MAX_WRITE_SAME: u32 = 32 << 20;
const MAX_UNMAP_EXTENTS: u32 = 64;
/// The smallest hole that file systems commonly make.
const UNMAP_GRANULARITY: u32 = 4096;
/// As much as an INQUIRY with a length of one byte can fetch.
const LONGEST_SERIAL_PAGE: usize = 251;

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
    Flush,
    /// Fetching so many bytes, which may be none, and then calling [`Unit::operation`].
    Execute {
        list_len: u32,
    },
}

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
    unit: Option<&Unit>,
    command: Command,
    attention: &mut Option<Sense>,
    luns: impl FnOnce() -> Vec<Lun>,
    verifier: impl FnOnce() -> u128,
) -> Result<Plan, Sense> {
    // The first three are answered whether or not there is a unit or a unit attention.
    match (command, unit) {
        (Command::ReportLuns { select: select @ 0..=2, len }, _) => {
            const ONLY_WELL_KNOWN: u8 = 1;
            let luns = if select == ONLY_WELL_KNOWN { Vec::new() } else { luns() };
            Ok(answer(Lun::emit_list(&luns), len))
        }
        (Command::RequestSense { len }, _) => {
            let quiet = unit.map_or(Sense::NO_SUCH_LUN, |_| Sense::NONE);
            Ok(answer(attention.take().unwrap_or(quiet).emit().into(), len))
        }
        (Command::Inquiry { page: None, len }, _) => {
            Ok(answer(Inquiry::emit(unit.map_or(NO_UNIT, |_| DISK)), len))
        }
        (_, None) => Err(Sense::NO_SUCH_LUN),
        (Command::Inquiry { page: Some(page::WRITE_VERIFIER), len }, Some(_)) => {
            let body = [VERIFIER_SIGNATURE, &verifier().to_be_bytes()].concat();
            Ok(answer(emit_page(page::WRITE_VERIFIER, &body), len))
        }
        (Command::Inquiry { page: Some(page), len }, Some(unit)) => {
            Ok(answer(unit.page(page)?, len))
        }
        (_, Some(unit)) => attention.take().map_or_else(|| unit.plan(command), Err),
    }
}

fn answer(mut bytes: Vec<u8>, allowed: impl Into<u32>) -> Plan {
    bytes.truncate(allowed.into() as usize);
    Plan::Answer(bytes)
}

impl Unit {
    #[inline]
    fn plan(&self, command: Command) -> Result<Plan, Sense> {
        Ok(match command {
            _ if self.read_only && command.writes() => {
                return Err(Sense::WRITE_PROTECTED);
            }
            Command::Read { blocks, fua } => {
                let (offset, len) = self.locate(blocks, MAX_TRANSFER, Sense::BAD_CDB_FIELD)?;
                Plan::Read { offset, len, flush_first: fua && !self.read_only }
            }
            Command::Write { blocks, fua } => {
                let (offset, len) = self.locate(blocks, MAX_TRANSFER, Sense::BAD_CDB_FIELD)?;
                Plan::Write { offset, len, then_flush: fua }
            }
            Command::SynchronizeCache | Command::StartStop if !self.read_only => Plan::Flush,
            Command::SynchronizeCache
            | Command::StartStop
            | Command::TestUnitReady
            | Command::AllowRemoval
            | Command::Unmap { list_len: 0 } => Plan::Answer(Vec::new()),
            Command::Unmap { list_len } => {
                let fits = usize::from(list_len) <= unmap_list_len(MAX_UNMAP_EXTENTS as usize);
                fits.then_some(Plan::Execute { list_len: list_len.into() })
                    .ok_or(Sense::BAD_LIST_LENGTH)?
            }
            Command::WriteSame { blocks, .. } if blocks.count == 0 => {
                return Err(Sense::BAD_CDB_FIELD);
            }
            Command::WriteSame { blocks, .. } => {
                self.locate(blocks, MAX_WRITE_SAME, Sense::BAD_CDB_FIELD)?;
                Plan::Execute { list_len: self.capacity.block_size }
            }
            Command::GetLbaStatus { first, .. } if first >= self.capacity.blocks => {
                return Err(Sense::OUT_OF_RANGE);
            }
            Command::GetLbaStatus { .. } => Plan::Execute { list_len: 0 },
            Command::ReadCapacity10 => Plan::Answer(self.capacity.emit_10()),
            Command::ReadCapacity16 { len } => answer(self.capacity.emit_16(), len),
            Command::ModeSense { query, len } => {
                answer(mode::sense(query, self.capacity, self.read_only)?, len)
            }
            Command::Other(_) => return Err(Sense::BAD_OPCODE),
            Command::Invalid(_)
            | Command::ReportLuns { .. }
            | Command::RequestSense { .. }
            | Command::Inquiry { .. } => return Err(Sense::BAD_CDB_FIELD),
        })
    }

    /// The offset and length of what `cdb` reads, if it is a valid read that needs no flush.
    #[inline]
    pub fn locate_read(&self, cdb: Cdb) -> Option<(u64, u32)> {
        let Command::Read { blocks, fua: false } = Command::parse(cdb) else { return None };
        self.locate(blocks, MAX_TRANSFER, Sense::BAD_CDB_FIELD).ok()
    }

    /// The offset and length in bytes of blocks that exist and take no more than `limit` bytes.
    #[inline]
    fn locate(&self, blocks: Blocks, limit: u32, too_long: Sense) -> Result<(u64, u32), Sense> {
        let Capacity { blocks: count, block_size, .. } = self.capacity;
        if blocks.first.checked_add(blocks.count.into()).is_none_or(|end| end > count) {
            return Err(Sense::OUT_OF_RANGE);
        }
        let len = blocks.count.checked_mul(block_size).filter(|len| *len <= limit);
        Ok((blocks.first * u64::from(block_size), len.ok_or(too_long)?))
    }

    /// What the storage is to do for a command whose plan was to execute it.
    pub fn operation(&self, command: Command, list: Vec<u8>) -> Result<Operation, Sense> {
        match command {
            Command::Unmap { .. } => self.extents_to_unmap(&list).map(Operation::Discard),
            Command::WriteSame { blocks, unmap } => {
                let (offset, len) = self.locate(blocks, MAX_WRITE_SAME, Sense::BAD_CDB_FIELD)?;
                let range = offset..offset + u64::from(len);
                Ok(Operation::WriteSame { range, block: list, unmap })
            }
            Command::GetLbaStatus { first, len } => {
                Ok(Operation::LbaStatus { first, capacity: self.capacity, len })
            }
            _ => Err(Sense::BAD_OPCODE),
        }
    }

    /// The byte ranges that UNMAP's parameter list names, if all of them are valid.
    fn extents_to_unmap(&self, list: &[u8]) -> Result<Vec<Range<u64>>, Sense> {
        let extents = parse_unmap_list(list).ok_or(Sense::BAD_LIST_LENGTH)?;
        let extents = extents.filter(|blocks| blocks.count > 0).map(|blocks| {
            let (offset, len) = self.locate(blocks, MAX_UNMAP, Sense::BAD_LIST_FIELD)?;
            Ok(offset..offset + u64::from(len))
        });
        extents.collect()
    }

    fn page(&self, code: u8) -> Result<Vec<u8>, Sense> {
        use page::*;
        let blocks = |bytes: u32| bytes.div_ceil(self.capacity.block_size);
        let unmaps = !self.read_only;
        Ok(match code {
            SUPPORTED => emit_page(
                code,
                &[
                    SUPPORTED,
                    SERIAL_NUMBER,
                    IDENTIFICATION,
                    BLOCK_LIMITS,
                    CHARACTERISTICS,
                    PROVISIONING,
                    WRITE_VERIFIER,
                ],
            ),
            SERIAL_NUMBER => {
                let serial = self.serial.clone().unwrap_or_else(|| self.identifier.hex());
                emit_page(code, clip(serial.as_bytes(), LONGEST_SERIAL_PAGE))
            }
            IDENTIFICATION => self.identifier.emit(),
            BLOCK_LIMITS if unmaps => {
                let unmap = blocks(MAX_UNMAP);
                let granularity = blocks(UNMAP_GRANULARITY);
                BlockLimits::new(blocks(MAX_TRANSFER), unmap, MAX_UNMAP_EXTENTS, granularity)
                    .with_write_same(blocks(MAX_WRITE_SAME))
                    .emit()
            }
            BLOCK_LIMITS => BlockLimits::new(blocks(MAX_TRANSFER), 0, 0, 0).emit(),
            // Nothing is known of the medium's speed or shape.
            CHARACTERISTICS => emit_page(code, &[0; 60]),
            PROVISIONING => Provisioning {
                unmap: unmaps,
                write_same_16: unmaps,
                write_same_10: unmaps,
                reads_zeros: self.capacity.reads_zeros,
            }
            .emit(),
            _ => return Err(Sense::BAD_CDB_FIELD),
        })
    }
}

/// What to tell an initiator about an error of the storage. `otherwise` is the medium error.
pub(crate) fn failure_sense(error: &io::Error, otherwise: Sense) -> Sense {
    use io::ErrorKind::*;
    match error.kind() {
        StorageFull | QuotaExceeded | FileTooLarge => Sense::NO_SPACE,
        ReadOnlyFilesystem => Sense::WRITE_PROTECTED,
        _ => otherwise,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::scsi::padded;

    fn units(read_only: bool) -> [Unit; 1] {
        let capacity =
            Capacity { blocks: 1 << 20, block_size: 4096, thin: true, reads_zeros: true };
        [Unit { capacity, identifier: Identifier::local(5), serial: None, read_only }]
    }

    fn run(read_only: bool, lun: usize, cdb: &[u8]) -> Result<Plan, Sense> {
        let command = Command::parse(padded(cdb));
        plan(units(read_only).get(lun), command, &mut None, || vec![Lun(0)], || 0)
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
        let mut run = |command| plan(units(false).first(), command, &mut attention, Vec::new, || 0);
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
        assert_eq!((all.len(), &all[..9]), (40, &[0, 38, 0, 0x90, 0, 0, 0, 0, 8][..]));
        assert_eq!(run(true, 0, &[0x2a, 0, 0, 0, 0, 0, 0, 0, 1]), Err(Sense::WRITE_PROTECTED));
    }

    #[test]
    fn one_bad_extent_refuses_the_whole_unmap() {
        let extent = |first: u64| [&first.to_be_bytes()[..], &[0, 0, 0, 1, 0, 0, 0, 0]].concat();
        let list = |second| [vec![0, 38, 0, 32, 0, 0, 0, 0], extent(1), extent(second)].concat();
        let [unit] = units(false);
        assert_eq!(unit.extents_to_unmap(&list(3)), Ok(vec![4096..8192, 12288..16384]));
        assert_eq!(unit.extents_to_unmap(&list(1 << 20)), Err(Sense::OUT_OF_RANGE));
    }
}
