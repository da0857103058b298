//! Carrying a persistent registration to another path, and telling whether one keeps us out.
//!
//! A target registers each pair of ports by itself. A path is registered only while the key is
//! still known there, so that a host which has been preempted stays out, whatever path it takes.

use super::scan::{Query, Scan, Unfinished, tolerate};
use crate::Error;
use crate::scsi::block::Blocks;
use crate::scsi::cdb::Command;
use crate::scsi::persistent::{self, Order, Type, report};
use crate::scsi::{Lun, Status};

/// Room for 4,095 keys.
pub(crate) const KEYS_LEN: u16 = 32 << 10;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Registration {
    /// Zero once it has been withdrawn, which a path that was down may not know.
    pub key: u64,
    pub persists: bool,
    /// The path that was last put in order.
    pub path: Option<usize>,
}

impl Scan {
    /// Says whether it was carried out, and did not meet a reservation conflict.
    fn order(&self, lun: Lun, order: Order) -> Result<bool, Unfinished> {
        let (cdb, list) = order.emit();
        self.is_allowed(Query::Order { lun, cdb, list })
    }

    fn is_allowed(&self, query: Query) -> Result<bool, Unfinished> {
        match self.answer(query) {
            Err(Unfinished::Failed(Error::Status {
                status: Status::RESERVATION_CONFLICT, ..
            })) => Ok(false),
            answer => answer.map(|_| true),
        }
    }

    fn report(&self, lun: Lun, action: u8, round: usize) -> Result<&[u8], Unfinished> {
        let cdb = persistent::report_cdb(action, KEYS_LEN);
        self.answer(Query::Command { lun, cdb, len: KEYS_LEN.into(), round })
    }

    /// Whether another initiator's reservation keeps this session from writing.
    pub fn is_reserved(&self, lun: Lun) -> Result<bool, Unfinished> {
        if let Some(Error::Status { status: Status::RESERVATION_CONFLICT, .. }) =
            self.test_ready(lun, 0)?
        {
            return Ok(true);
        }
        // A persistent one lets that test through. Only a write, of no blocks, shows whom it admits.
        let held = tolerate(self.report(lun, report::RESERVATION, 1))?;
        if held.and_then(persistent::parse_reservation).is_none() {
            return Ok(false);
        }
        let cdb = Command::Write { blocks: Blocks { first: 0, count: 0 }, fua: false }.emit();
        Ok(tolerate(self.is_allowed(Query::Command { lun, cdb, len: 0, round: 0 }))? == Some(false))
    }

    /// Gives this session's path the registration that the others have, or takes away one that they lack.
    pub fn share(&self, lun: Lun, registration: Registration) -> Result<(), Unfinished> {
        let Registration { key, persists, .. } = registration;
        let holders = |round| {
            let keys = persistent::parse_keys(self.report(lun, report::KEYS, round)?);
            Ok::<_, Unfinished>(keys.filter(|&it| it == key).count())
        };
        let register = |old, new| self.order(lun, Order::Register { old, new, persists });
        if register(Some(key), key)? {
            return Ok(());
        }
        // If this path is then the only one, a preemption has come in between.
        let is_shared = holders(0)? > 0 && register(None, key)? && holders(1)? > 1;
        if is_shared { Ok(()) } else { register(None, 0).map(drop) }
    }

    /// Moves a reservation that admits a single path to this one, if `key` holds it on another.
    pub fn take_over(&self, lun: Lun, key: u64) -> Result<(), Unfinished> {
        let held = persistent::parse_reservation(self.report(lun, report::RESERVATION, 0)?);
        let is_ours = |(holder, kind): &(u64, Type)| *holder == key && !kind.admits_registrants();
        if let Some((_, kind)) = held.filter(is_ours)
            && !self.order(lun, Order::Reserve { key, kind })?
        {
            self.order(lun, Order::Preempt { key, victim: key, kind, aborts: false })?;
        }
        Ok(())
    }
}
