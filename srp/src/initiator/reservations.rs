//! Persistent reservations, by which the hosts that share a disk fence each other.

use super::{Disk, Initiator, Request};
use crate::Error;
use crate::nexus::registration::{KEYS_LEN, Registration};
use crate::nexus::scan::Scan;
use crate::scsi::Status;
use crate::scsi::persistent::{self, Order, Type, report};

/// Whom a persistent reservation keeps out, and from what.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ReservationType {
    /// Only its holder may write.
    WriteExclusive = 1,
    /// Only its holder may read or write.
    ExclusiveAccess = 3,
    /// Only those who are registered may write.
    WriteExclusiveRegistrantsOnly = 5,
    /// Only those who are registered may read or write.
    ExclusiveAccessRegistrantsOnly = 6,
    /// Only those who are registered may write, and they all hold it.
    WriteExclusiveAllRegistrants = 7,
    /// Only those who are registered may read or write, and they all hold it.
    ExclusiveAccessAllRegistrants = 8,
}

impl ReservationType {
    const ALL: [Self; 6] = [
        Self::WriteExclusive,
        Self::ExclusiveAccess,
        Self::WriteExclusiveRegistrantsOnly,
        Self::ExclusiveAccessRegistrantsOnly,
        Self::WriteExclusiveAllRegistrants,
        Self::ExclusiveAccessAllRegistrants,
    ];

    fn on_wire(self) -> Type {
        Type::parse(self as u8).expect("each is a code of SPC's")
    }
}

impl Initiator {
    /// Registers `key` with a disk on every path, in place of any key that they had.
    ///
    /// A path that is down is registered once it is used, unless the key has been preempted by
    /// then. Each host needs a key of its own. With `persists`, the target keeps all registrations
    /// and the reservation over a restart.
    pub fn register(&mut self, disk: &Disk, key: u64, persists: bool) -> Result<(), Error> {
        if key == 0 {
            return Err(Error::invalid("a reservation key cannot be 0; `unregister` removes one"));
        }
        self.set_key(disk, key, persists)?;
        if let Err(error) = self.share_registration(disk) {
            tracing::warn!("a path will be registered only once it is used: {error}");
        }
        Ok(())
    }

    /// Withdraws the registration from every path, and with it a reservation that it holds.
    ///
    /// # Errors
    ///
    /// Also if some path cannot be reached. Its key then stays until it is used, or this is repeated.
    pub fn unregister(&mut self, disk: &Disk) -> Result<(), Error> {
        let persists = self.registration(disk)?.persists;
        self.set_key(disk, 0, persists)?;
        self.share_registration(disk)
    }

    /// Reserves a disk that this initiator has [registered](Self::register) with.
    ///
    /// The reservation follows the session from path to path.
    ///
    /// # Errors
    ///
    /// [`Error::Status`] with [`Status::RESERVATION_CONFLICT`] if another host holds one, or has
    /// preempted this one.
    pub fn reserve(&mut self, disk: &Disk, kind: ReservationType) -> Result<(), Error> {
        let key = self.registration(disk)?.key;
        match self.order(disk, Order::Reserve { key, kind: kind.on_wire() }) {
            // Another of our paths may be its holder.
            Err(Error::Status { status: Status::RESERVATION_CONFLICT, .. })
                if key != 0 && self.reservation(disk)? == Some((key, kind)) =>
            {
                if kind.on_wire().admits_registrants() {
                    Ok(())
                } else {
                    self.take_over(disk, key, kind)
                }
            }
            result => result,
        }
    }

    /// Moves our own reservation from another path to the one in use.
    fn take_over(&mut self, disk: &Disk, key: u64, kind: ReservationType) -> Result<(), Error> {
        self.order(disk, Order::Preempt { key, victim: key, kind: kind.on_wire(), aborts: false })?;
        // That has unregistered the others. One that is down catches up when it is used.
        _ = self.share_registration(disk);
        Ok(())
    }

    /// Ends the disk's reservation, if this initiator holds it. The registration stays.
    pub fn release(&mut self, disk: &Disk) -> Result<(), Error> {
        let key = self.registration(disk)?.key;
        let Some((_, held)) = self.reservation(disk)? else { return Ok(()) };
        let kind = held.on_wire();
        self.order(disk, Order::Release { key, kind })?;
        // A target ignores a release on any path but the holder's.
        if self.reservation(disk)? == Some((key, held)) {
            self.take_over(disk, key, held)?;
            self.order(disk, Order::Release { key, kind })?;
        }
        Ok(())
    }

    /// Removes the registrations with the key `victim`, and aborts their commands: once this has
    /// returned, no write of theirs lands.
    ///
    /// If they held the reservation, this initiator now holds one of type `kind`.
    pub fn preempt(
        &mut self,
        disk: &Disk,
        victim: u64,
        kind: ReservationType,
    ) -> Result<(), Error> {
        let key = self.registration(disk)?.key;
        self.order(disk, Order::Preempt { key, victim, kind: kind.on_wire(), aborts: true })
    }

    /// The keys that are registered with a disk, once for each path of each host.
    pub fn registered_keys(&mut self, disk: &Disk) -> Result<Vec<u64>, Error> {
        Ok(persistent::parse_keys(&self.report(disk, report::KEYS)?).collect())
    }

    /// The disk's reservation and its holder's key, which is 0 if all registrants hold it.
    pub fn reservation(&mut self, disk: &Disk) -> Result<Option<(u64, ReservationType)>, Error> {
        let held = persistent::parse_reservation(&self.report(disk, report::RESERVATION)?);
        let named = |kind| ReservationType::ALL.into_iter().find(|it| it.on_wire() == kind);
        Ok(held.and_then(|(key, kind)| Some((key, named(kind)?))))
    }

    fn registration(&self, disk: &Disk) -> Result<Registration, Error> {
        self.nexus.disks[disk.nexus_index_in(&self.disks)?].registration.ok_or_else(|| {
            let lun = disk.lun();
            Error::invalid(format_args!("this initiator has no key for LUN {lun}; `register` one"))
        })
    }

    fn set_key(&mut self, disk: &Disk, key: u64, persists: bool) -> Result<(), Error> {
        self.order(disk, Order::Register { old: None, new: key, persists })?;
        let registration = Registration { key, persists, path: self.active_path() };
        self.nexus.disks[disk.nexus_index()].registration = Some(registration);
        Ok(())
    }

    /// Brings all other paths into line, and returns the first failure.
    fn share_registration(&mut self, disk: &Disk) -> Result<(), Error> {
        let registration = self.registration(disk)?;
        let others = (0..self.settings.paths.len()).filter(|&path| Some(path) != registration.path);
        let share = |path| {
            if let Some(why) = self.multipath.link_failure(path) {
                return Err(Error::disconnected(why));
            }
            let (mut visitor, lun) = self.visit(path, disk)?;
            let share = |_: &Self, scan: &Scan| scan.share(lun, registration);
            visitor.finish_survey(|this, survey| this.poll_scan(survey, share))
        };
        Vec::from_iter(others.map(share)).into_iter().collect()
    }

    fn order(&mut self, disk: &Disk, order: Order) -> Result<(), Error> {
        let (cdb, list) = order.emit();
        let mut buffer = self.blocking_buffer()?;
        buffer.set_contents(&list)?;
        let is_repeatable = !matches!(order, Order::Preempt { .. });
        self.execute(Request::reserve_out(disk, &cdb, is_repeatable, buffer)).map(drop)
    }

    fn report(&mut self, disk: &Disk, action: u8) -> Result<Vec<u8>, Error> {
        let mut buffer = self.blocking_buffer()?;
        buffer.truncate(KEYS_LEN.into());
        buffer.fill(0);
        let cdb = persistent::report_cdb(action, KEYS_LEN);
        self.execute(Request::reserve_in(disk, &cdb, buffer))?.to_response()
    }
}
