//! A unit's registrations and its persistent reservation, and what each service action does to them.

use super::{Effects, Origin, Registrant};
use crate::InitiatorId;
use crate::disk::Refusal;
use crate::scsi::Sense;
use crate::scsi::opcodes::Access;
use crate::scsi::persistent::{Action, PortId, ReserveOut, Type};

/// So many still fit the longest answer to READ FULL STATUS.
pub(super) const MAX_REGISTRATIONS: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Registration {
    pub nexus: Registrant,
    /// Never zero.
    pub key: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Reservation {
    pub kind: Type,
    /// It is registered. `None` if the type is one that all registrants hold.
    pub holder: Option<Registrant>,
}

impl Reservation {
    pub fn new(kind: Type, nexus: Registrant) -> Self {
        Self { kind, holder: (!kind.is_all_registrants()).then_some(nexus) }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Table {
    pub generation: u32,
    pub registrations: Vec<Registration>,
    pub reservation: Option<Reservation>,
    /// APTPL, as of the last registration.
    pub persists: bool,
}

impl Table {
    pub fn key_of(&self, nexus: Registrant) -> Option<u64> {
        self.registrations.iter().find(|it| it.nexus == nexus).map(|it| it.key)
    }

    /// The key of the one I_T nexus that holds the reservation.
    pub fn holders_key(&self) -> Option<u64> {
        self.key_of(self.reservation?.holder?)
    }

    /// The type of the reservation, if a registered I_T nexus holds it.
    pub fn held_by(&self, nexus: Registrant) -> Option<Type> {
        self.reservation.filter(|it| it.holder.is_none_or(|it| it == nexus)).map(|it| it.kind)
    }

    #[inline]
    pub fn admits(&self, nexus: Registrant, access: Access) -> bool {
        let Some(Reservation { kind, holder }) = self.reservation else { return true };
        matches!(access, Access::Always | Access::Status)
            || access == Access::Read && kind.lets_all_read()
            || holder == Some(nexus)
            || kind.admits_registrants() && self.key_of(nexus).is_some()
    }

    /// After an error the table may be half changed.
    pub fn apply(&mut self, request: &ReserveOut, origin: Origin) -> Result<Effects, Refusal> {
        let nexus = origin.nexus;
        let own_key = self.key_of(nexus);
        let may_be_new = matches!(request.action, Action::Register { .. });
        let is_wrong = |key| key != own_key.unwrap_or(0);
        if own_key.is_none() && !may_be_new || request.key.is_some_and(is_wrong) {
            return Err(Refusal::Conflict);
        }
        let mut effects = Effects::default();
        match request.action {
            Action::Reserve(kind) => return self.reserve(nexus, kind).map(|()| effects),
            Action::Release(kind) => {
                self.release(nexus, kind, &mut effects)?;
                return Ok(effects);
            }
            Action::Register { new_key: 0, .. } if own_key.is_none() => return Ok(effects),
            Action::Register { others: Some(_), .. } if own_key.is_some() => {
                return Err(Sense::BAD_LIST_FIELD.into());
            }
            Action::Register { new_key, persist, all_ports, ref others } => {
                let ports = if all_ports { origin.ports } else { &[nexus.port] };
                for &port in ports {
                    let sibling = Registrant { port, ..nexus };
                    if self.key_of(sibling).zip(request.key).is_some_and(|(old, key)| old != key) {
                        return Err(Refusal::Conflict);
                    }
                    self.register(sibling, new_key, &mut effects)?;
                    for &other in others.iter().flatten() {
                        let other = Registrant { initiator: InitiatorId::from_bytes(other), port };
                        if self.key_of(other).is_some() {
                            return Err(Sense::BAD_LIST_FIELD.into());
                        }
                        self.register(other, new_key, &mut effects)?;
                    }
                }
                self.persists = persist;
            }
            Action::Clear => {
                self.tell_registrants(Sense::RESERVATIONS_PREEMPTED, &mut effects);
                self.registrations.clear();
                self.reservation = None;
            }
            Action::Preempt { victim, kind, abort } => {
                let victims = self.preempt(nexus, victim, kind, &mut effects)?;
                effects.aborted = if abort { victims } else { Vec::new() };
            }
            Action::Move { new_key, persist, unregister, to, relative_port } => {
                self.move_reservation(origin, new_key, to, relative_port)?;
                if unregister {
                    self.register(nexus, 0, &mut effects)?;
                }
                self.persists = persist;
            }
        }
        effects.attentions.retain(|(other, _)| *other != nexus);
        self.generation = self.generation.wrapping_add(1);
        Ok(effects)
    }

    fn tell_registrants(&self, sense: Sense, effects: &mut Effects) {
        effects.attentions.extend(self.registrations.iter().map(|it| (it.nexus, sense)));
    }

    /// Sets an I_T nexus's key. Zero removes it, and with it any reservation that was its alone.
    fn register(
        &mut self,
        nexus: Registrant,
        key: u64,
        effects: &mut Effects,
    ) -> Result<(), Sense> {
        let index = self.registrations.iter().position(|it| it.nexus == nexus);
        match (index, key) {
            (None, 0) => {}
            (None, _) if self.registrations.len() == MAX_REGISTRATIONS => {
                return Err(Sense::CANNOT_REGISTER);
            }
            (None, _) => self.registrations.push(Registration { nexus, key }),
            (Some(index), 0) => {
                self.registrations.remove(index);
                let is_last = self.registrations.is_empty();
                let released = self.reservation.take_if(|it| is_last || it.holder == Some(nexus));
                if released.is_some_and(|it| it.kind.admits_registrants()) {
                    self.tell_registrants(Sense::RESERVATIONS_RELEASED, effects);
                }
            }
            (Some(index), _) => self.registrations[index].key = key,
        }
        Ok(())
    }

    fn reserve(&mut self, nexus: Registrant, kind: Option<Type>) -> Result<(), Refusal> {
        let wanted = Reservation::new(kind.ok_or(Sense::BAD_CDB_FIELD)?, nexus);
        (*self.reservation.get_or_insert(wanted) == wanted).then_some(()).ok_or(Refusal::Conflict)
    }

    fn release(
        &mut self,
        nexus: Registrant,
        kind: Option<Type>,
        effects: &mut Effects,
    ) -> Result<(), Sense> {
        let Some(held) = self.held_by(nexus) else { return Ok(()) };
        if kind != Some(held) {
            return Err(Sense::BAD_RELEASE);
        }
        self.reservation = None;
        if held.admits_registrants() {
            self.tell_registrants(Sense::RESERVATIONS_RELEASED, effects);
            effects.attentions.retain(|(other, _)| *other != nexus);
        }
        Ok(())
    }

    /// Returns the I_T nexuses that `victim` names, which may include the sender.
    fn preempt(
        &mut self,
        nexus: Registrant,
        victim: u64,
        kind: Option<Type>,
        effects: &mut Effects,
    ) -> Result<Vec<Registrant>, Refusal> {
        // Zero stands for the holders of a reservation that all registrants hold.
        let taken = self.reservation.filter(|_| self.holders_key().unwrap_or(0) == victim);
        if victim == 0 && taken.is_none() {
            return Err(Sense::BAD_LIST_FIELD.into());
        }
        let named = self.registrations.iter().filter(|it| victim == 0 || it.key == victim);
        let victims: Vec<_> = named.map(|it| it.nexus).collect();
        if victims.is_empty() {
            return Err(Refusal::Conflict);
        }
        let is_kept = |it: Registrant| taken.is_some() && it == nexus || !victims.contains(&it);
        self.registrations.retain(|it| is_kept(it.nexus));
        effects.attentions.extend(victims.iter().map(|&it| (it, Sense::REGISTRATIONS_PREEMPTED)));
        if let Some(old) = taken {
            let kind = kind.ok_or(Sense::BAD_CDB_FIELD)?;
            self.reservation = Some(Reservation::new(kind, nexus));
            if kind != old.kind {
                self.tell_registrants(Sense::RESERVATIONS_RELEASED, effects);
            }
        } else if self.registrations.is_empty() {
            self.reservation = None;
        }
        Ok(victims)
    }

    fn move_reservation(
        &mut self,
        origin: Origin,
        key: u64,
        to: PortId,
        relative_port: u16,
    ) -> Result<(), Refusal> {
        let reservation = self.reservation.ok_or(Sense::BAD_CDB_FIELD)?;
        if reservation.holder != Some(origin.nexus) {
            return Err(Refusal::Conflict);
        }
        let initiator = InitiatorId::from_bytes(to);
        let port = usize::from(relative_port).checked_sub(1).and_then(|it| origin.ports.get(it));
        let port = port.filter(|_| key != 0 && initiator != origin.nexus.initiator);
        let to = Registrant { initiator, port: *port.ok_or(Sense::BAD_LIST_FIELD)? };
        self.register(to, key, &mut Effects::default())?;
        self.reservation = Some(Reservation::new(reservation.kind, to));
        Ok(())
    }
}
