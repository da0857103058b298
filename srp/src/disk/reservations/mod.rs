//! Who may use a unit: persistent reservations as in SPC-4, and RESERVE as in SPC-2. No I/O.
//!
//! A change is first [prepared](Reservations::prepare), then saved if it is to persist, and only then
//! [committed](Reservations::commit). So nobody acts on a state that a crash would take back.

mod record;
mod table;
#[cfg(test)]
mod tests;

use ferrib_wire::Guid;
use ferrib_wire::internal::escape;
pub(super) use record::LONGEST_RECORD;
use table::Table;

use super::Refusal;
use crate::InitiatorId;
use crate::scsi::opcodes::Access;
use crate::scsi::persistent::{self, ReserveOut, report};
use crate::scsi::{Identifier, Sense};

/// An I_T nexus. Our port goes by its GUID, since its number may be another after a restart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Registrant {
    pub initiator: InitiatorId,
    pub port: Guid,
}

/// Where a command came from.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Origin<'a> {
    pub nexus: Registrant,
    /// All of the target's ports. Their relative identifiers count from 1.
    pub ports: &'a [Guid],
}

impl Origin<'_> {
    /// Zero for a port that the target no longer has.
    pub fn relative_id(&self, port: Guid) -> u16 {
        self.ports.iter().position(|it| *it == port).map_or(0, |index| index as u16 + 1)
    }
}

/// What other I_T nexuses get from a PERSISTENT RESERVE OUT.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Effects {
    pub attentions: Vec<(Registrant, Sense)>,
    /// Those whose commands are aborted.
    pub aborted: Vec<Registrant>,
}

/// A PERSISTENT RESERVE OUT that is valid, and has yet to take effect.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Change {
    /// What the backend must keep first, if that is not what it has.
    pub record: Option<Vec<u8>>,
    pub effects: Effects,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Reservations {
    table: Table,
    /// The table of the change that is under way.
    prepared: Option<Table>,
    /// Who has used RESERVE. Nobody is registered meanwhile.
    reserver: Option<Registrant>,
    can_persist: bool,
    /// After a failed save, the backend may have either record.
    is_record_unknown: bool,
}

impl Reservations {
    /// For a backend that keeps records, from the one that it has. The error says what is wrong.
    pub fn restore(record: &[u8], unit: &Identifier) -> Result<Self, String> {
        let mut restored = Self { can_persist: true, ..Self::default() };
        match record::parse(record)? {
            Some((disk, table)) if disk == unit.to_string() => restored.table = table,
            // Another disk had this one's place before.
            Some((disk, _)) => tracing::warn!(
                "the reservations that were saved for {} do not apply to {unit}",
                escape(disk.as_bytes())
            ),
            None => {}
        }
        Ok(restored)
    }

    /// Whether a record could be restored.
    pub fn check(record: &[u8]) -> Result<(), String> {
        record::parse(record).map(drop)
    }

    /// Whether anybody may not read.
    pub fn bars_reading(&self) -> bool {
        self.reserver.is_some() || self.table.reservation.is_some_and(|it| !it.kind.lets_all_read())
    }

    #[inline]
    pub fn admits(&self, nexus: Registrant, access: Access) -> bool {
        match self.reserver {
            Some(reserver) => reserver == nexus || access == Access::Always,
            None => self.table.admits(nexus, access),
        }
    }

    /// RESERVE. Under a persistent reservation it changes nothing (CRH).
    pub fn reserve(&mut self, nexus: Registrant) -> Result<(), Refusal> {
        if self.yields_to_persistent(nexus)? {
            return Ok(());
        }
        let is_registering = self.prepared.as_ref().is_some_and(|it| !it.registrations.is_empty());
        if is_registering || *self.reserver.get_or_insert(nexus) != nexus {
            return Err(Refusal::Conflict);
        }
        Ok(())
    }

    /// RELEASE, which is no error for one who holds nothing.
    pub fn release(&mut self, nexus: Registrant) -> Result<(), Refusal> {
        self.yields_to_persistent(nexus)?;
        self.end_reserve(Some(nexus));
        Ok(())
    }

    /// Once anybody is registered, RESERVE and RELEASE either do nothing or conflict.
    fn yields_to_persistent(&self, nexus: Registrant) -> Result<bool, Refusal> {
        if self.table.registrations.is_empty() {
            return Ok(false);
        }
        let has_access = self.table.reservation.is_some() && self.admits(nexus, Access::Write);
        has_access.then_some(true).ok_or(Refusal::Conflict)
    }

    /// Ends a RESERVE, for an I_T nexus that is lost, or with `None` for a reset.
    pub fn end_reserve(&mut self, lost: Option<Registrant>) {
        self.reserver.take_if(|reserver| lost.is_none_or(|lost| lost == *reserver));
    }

    /// PERSISTENT RESERVE IN.
    pub fn report(&self, action: u8, origin: Origin) -> Result<Vec<u8>, Refusal> {
        if self.reserver.is_some() {
            return Err(Refusal::Conflict);
        }
        let table = &self.table;
        let registrations = table.registrations.iter();
        let emit = |descriptors: &mut dyn Iterator<Item = Vec<u8>>| {
            persistent::emit_report(table.generation, descriptors)
        };
        Ok(match action {
            report::KEYS => emit(&mut registrations.map(|it| it.key.to_be_bytes().into())),
            report::RESERVATION => {
                emit(&mut table.reservation.iter().map(|it| {
                    persistent::emit_reservation(table.holders_key().unwrap_or(0), it.kind)
                }))
            }
            report::CAPABILITIES => persistent::emit_capabilities(self.can_persist, table.persists),
            _ => emit(&mut registrations.map(|it| {
                let Registrant { initiator, port } = it.nexus;
                let held = table.held_by(it.nexus);
                persistent::emit_status(
                    it.key,
                    held,
                    initiator.to_bytes(),
                    origin.relative_id(port),
                )
            })),
        })
    }

    /// Whether a change awaits its [`commit`](Self::commit). No other may be prepared meanwhile.
    pub fn is_changing(&self) -> bool {
        self.prepared.is_some()
    }

    /// Decides on a PERSISTENT RESERVE OUT to `unit`.
    pub fn prepare(
        &mut self,
        request: &ReserveOut,
        origin: Origin,
        unit: &Identifier,
    ) -> Result<Change, Refusal> {
        if self.reserver.is_some() {
            return Err(Refusal::Conflict);
        }
        let mut table = self.table.clone();
        let effects = table.apply(request, origin)?;
        if table.persists && !self.can_persist {
            return Err(Sense::BAD_LIST_FIELD.into());
        }
        let record = record::emit(&table, unit);
        let is_new = self.is_record_unknown || record != record::emit(&self.table, unit);
        self.prepared = Some(table);
        Ok(Change { record: is_new.then_some(record), effects })
    }

    /// Ends the change that was prepared. It is dropped if its record could not be saved.
    pub fn commit(&mut self, is_saved: bool) {
        self.is_record_unknown = !is_saved;
        if let Some(table) = self.prepared.take().filter(|_| is_saved) {
            self.table = table;
        }
    }
}
