//! Commands that are carried out once all their data are there.

use std::sync::Arc;

use super::{Channel, Slot, unit};
use crate::disk::{Execution, Operation, Origin, Refusal};
use crate::iu::CommandIu;
use crate::scsi::Sense;
use crate::scsi::copy::{CopyEnd, CopySegment};
use crate::scsi::opcodes::Access;
use crate::target::storage::{ServedLun, Storage, Work};

/// What has become of a command that is to be executed.
enum Progress {
    /// A job for this unit, and whether another follows it.
    Job {
        unit: usize,
        other_units: Option<[usize; 2]>,
        work: Work,
        is_last: bool,
    },
    Done,
    /// It is to be tried again when another job has ended.
    Later,
}

/// A segment of EXTENDED COPY, and the units that it goes from and to.
struct ResolvedSegment {
    units: [usize; 2],
    operation: Operation,
}

impl Channel {
    /// Takes the next step of executing a command, unless that must wait (`false`).
    #[inline(never)]
    pub(super) fn execute(&mut self, index: usize, storage: &mut Storage) -> bool {
        let Some(slot) = &self.slots[index] else { return true };
        let progress = self.progress(slot, storage);
        let Some(Slot { exchange, .. }) = &mut self.slots[index] else { return true };
        match progress {
            Ok(Progress::Later) => return false,
            Ok(Progress::Job { unit, other_units, work, is_last }) => {
                exchange.begin_job(is_last);
                storage.start_across(unit, other_units, &self.client.0, index, work);
            }
            Ok(Progress::Done) => exchange.end_execution(Ok(())),
            Err(refusal) => exchange.end_execution(Err(refusal)),
        }
        true
    }

    fn progress(&self, slot: &Slot, storage: &mut Storage) -> Result<Progress, Refusal> {
        let Slot { request, exchange, .. } = slot;
        let number = unit(exchange.lun);
        let cdb = CommandIu::parse(request, self.immediate_offset).or(Err(Sense::BAD_IU))?.cdb;
        let lun = storage.lun(number).ok_or(Sense::NO_SUCH_LUN)?;
        let only = |work| Progress::Job { unit: number, other_units: None, work, is_last: true };
        let nexus = self.registrant;
        Ok(match lun.config.unit.execution(cdb, exchange.list())? {
            Execution::Nothing => Progress::Done,
            Execution::Operation(operation) => only(operation.into()),
            Execution::Reserve => {
                storage.change_reservations(number, |it| it.reserve(nexus)).transpose()?;
                Progress::Done
            }
            Execution::Release => {
                storage.change_reservations(number, |it| it.release(nexus)).transpose()?;
                Progress::Done
            }
            Execution::ReserveOut(_) if lun.reservations.is_changing() => Progress::Later,
            Execution::ReserveOut(request) => {
                let identifier = lun.config.unit.identifier.clone();
                let ports = Arc::clone(&storage.ports);
                let origin = Origin { nexus, ports: &ports };
                let change = storage
                    .change_reservations(number, |it| it.prepare(&request, origin, &identifier));
                only(Work::Reserve(Box::new(change.ok_or(Sense::NO_SUCH_LUN)??)))
            }
            Execution::Copy(segments) => {
                // All that remain are checked before each, since access may be lost meanwhile.
                let rest = segments.iter().enumerate().skip(exchange.jobs_begun());
                let rest = rest.map(|(at, segment)| self.resolve(segment, at, lun, storage));
                let mut rest = rest.collect::<Result<Vec<_>, _>>()?.into_iter();
                match rest.next() {
                    None => Progress::Done,
                    Some(next) if next.units.iter().any(|&it| storage.has_abandoned_writes(it)) => {
                        Progress::Later
                    }
                    Some(ResolvedSegment { units: [source, unit], operation }) => {
                        let other_units = Some([source, number]);
                        Progress::Job {
                            unit,
                            other_units,
                            work: operation.into(),
                            is_last: rest.len() == 0,
                        }
                    }
                }
            }
        })
    }

    /// A copy reaches what its sender could read and write itself.
    fn resolve(
        &self,
        segment: &CopySegment,
        index: usize,
        addressed: &ServedLun,
        storage: &Storage,
    ) -> Result<ResolvedSegment, Refusal> {
        let find = |end: &CopyEnd, access| {
            let name = end.unit.as_ref().unwrap_or(&addressed.config.unit.identifier);
            let mut visible = storage.luns().filter(|it| self.luns.is_visible(it.config.number));
            let lun = visible.find(|it| it.config.unit.identifier == *name);
            let lun = lun.ok_or(Sense::COPY_UNREACHABLE.in_segment(index))?;
            lun.reservations.admits(self.registrant, access).then_some(lun).ok_or(Refusal::Conflict)
        };
        let source = find(&segment.source, Access::Read)?;
        let destination = &find(&segment.destination, Access::Write)?.config;
        let located = destination.unit.locate_copy(segment, &source.config.unit);
        let (from, to) = located.map_err(|sense| sense.in_segment(index))?;
        Ok(ResolvedSegment {
            units: [source.config.number, destination.number],
            operation: Operation::Copy { source: Arc::clone(&source.medium), from, to, index },
        })
    }
}
