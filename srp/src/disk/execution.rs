//! What a command comes to once its parameter list, or its few blocks of data, are there. No I/O.

use std::ops::Range;

use super::unit::{MAX_TRANSFER, MAX_UNMAP, MAX_UNMAP_EXTENTS};
use super::{Operation, Unit, mode};
use crate::scsi::block::{Blocks, parse_unmap_list};
use crate::scsi::cdb::{Cdb, Command};
use crate::scsi::copy::{self, CopyEnd, CopySegment};
use crate::scsi::persistent::ReserveOut;
use crate::scsi::served::Served;
use crate::scsi::{Sense, alua};

#[derive(Debug)]
pub(crate) enum Execution {
    Nothing,
    Operation(Operation),
    Reserve,
    Release,
    ReserveOut(ReserveOut),
    /// At least one.
    Copy(Vec<CopySegment>),
}

impl Unit {
    /// For a command whose [plan](super::Plan) was to execute it, with the data that that names.
    pub fn execution(&self, cdb: Cdb, data: &[u8]) -> Result<Execution, Sense> {
        Ok(Execution::Operation(match Command::parse(cdb) {
            Command::Unmap { .. } => Operation::Discard(self.extents_to_unmap(data)?),
            Command::WriteSame { blocks, unmap } => {
                Operation::WriteSame { range: self.range(blocks)?, block: data.into(), unmap }
            }
            Command::GetLbaStatus { first, len } => {
                Operation::LbaStatus { first, capacity: self.capacity, len }
            }
            _ => return self.served_execution(Served::parse(cdb)?, data),
        }))
    }

    fn served_execution(&self, command: Served, data: &[u8]) -> Result<Execution, Sense> {
        Ok(match command {
            Served::Verify { blocks, .. } => Execution::Operation(Operation::Verify {
                range: self.range(blocks)?,
                block: data.into(),
            }),
            Served::CompareAndWrite { .. } if data.is_empty() => Execution::Nothing,
            Served::CompareAndWrite { blocks, .. } => {
                let offset = self.range(blocks)?.start;
                Execution::Operation(Operation::CompareAndWrite { offset, data: data.into() })
            }
            Served::Prefetch { blocks } => {
                // No blocks stand for all the rest. Only so many are taken to fit the cache.
                let Range { start, end } = self.range(blocks)?;
                let end = if blocks.count == 0 { self.capacity.bytes() } else { end };
                let len = (end - start).min(MAX_TRANSFER.into());
                Execution::Operation(Operation::ReadAhead { offset: start, len })
            }
            Served::ModeSelect { long, .. } => {
                mode::select(data, long, self.capacity).map(|()| Execution::Nothing)?
            }
            Served::SetPortGroups { .. } => {
                alua::check_states(data).map(|()| Execution::Nothing)?
            }
            Served::Reserve => Execution::Reserve,
            Served::Release => Execution::Release,
            Served::ReserveOut { action, scope_and_type, .. } => {
                Execution::ReserveOut(ReserveOut::parse(action, scope_and_type, data)?)
            }
            Served::ExtendedCopy { .. } => match copy::parse_list(data)? {
                segments if segments.is_empty() => Execution::Nothing,
                segments => Execution::Copy(segments),
            },
            _ => return Err(Sense::BAD_OPCODE),
        })
    }

    /// The byte ranges that UNMAP's parameter list names, if all of them are valid.
    fn extents_to_unmap(&self, list: &[u8]) -> Result<Vec<Range<u64>>, Sense> {
        let extents = parse_unmap_list(list).ok_or(Sense::BAD_LIST_LENGTH)?;
        let mut ranges = extents.map(|it| self.range(it)).collect::<Result<Vec<_>, _>>()?;
        let total: u64 = ranges.iter().map(|it| it.end - it.start).sum();
        if ranges.len() > MAX_UNMAP_EXTENTS || total > MAX_UNMAP.into() {
            return Err(Sense::BAD_LIST_FIELD);
        }
        ranges.retain(|it| !it.is_empty());
        Ok(ranges)
    }

    /// The bytes of `source` that a segment copies, and the offset in this unit that they go to.
    pub fn locate_copy(
        &self,
        segment: &CopySegment,
        source: &Self,
    ) -> Result<(Range<u64>, u64), Sense> {
        if self.read_only {
            return Err(Sense::WRITE_PROTECTED.aborting_copy());
        }
        let counted = if segment.counts_destination { self } else { source };
        let len = u32::from(segment.count) * counted.capacity.block_size;
        if len > copy::MAX_SEGMENT_LEN {
            return Err(Sense::BAD_LIST_FIELD);
        }
        let range = |unit: &Self, end: &CopyEnd| {
            let block_size = unit.capacity.block_size;
            if end.block_size.is_some_and(|stated| stated != block_size) {
                return Err(Sense::BAD_LIST_FIELD);
            }
            if !len.is_multiple_of(block_size) {
                return Err(Sense::INEXACT_SEGMENT);
            }
            let blocks = Blocks { first: end.first, count: len / block_size };
            unit.range(blocks).or(Err(Sense::NONE.aborting_copy()))
        };
        Ok((range(source, &segment.source)?, range(self, &segment.destination)?.start))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fuzz::unit;

    fn unmap(extents: &[(u64, u32)]) -> Result<Vec<Range<u64>>, Sense> {
        let len = 16 * extents.len() as u16;
        let mut list = [(len + 6).to_be_bytes(), len.to_be_bytes(), [0; 2], [0; 2]].concat();
        for (first, count) in extents {
            list.extend([&first.to_be_bytes()[..], &count.to_be_bytes(), &[0; 4]].concat());
        }
        unit(4096, false).extents_to_unmap(&list)
    }

    #[test]
    fn one_bad_extent_refuses_the_whole_unmap() {
        assert_eq!(unmap(&[(1, 1), (9, 0), (3, 1)]), Ok(vec![4096..8192, 12288..16384]));
        assert_eq!(unmap(&[(1, 1), (1 << 20, 1)]), Err(Sense::OUT_OF_RANGE));
    }

    #[test]
    fn the_limits_of_unmap_are_on_all_its_extents_together() {
        assert!(unmap(&[(0, 1 << 12); 64]).is_ok());
        assert_eq!(unmap(&[(0, 1); 65]), Err(Sense::BAD_LIST_FIELD));
        assert_eq!(unmap(&[(0, 1 << 18), (0, 1)]), Err(Sense::BAD_LIST_FIELD));
    }
}
