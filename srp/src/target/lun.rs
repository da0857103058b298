//! A LUN as a target is told to serve it.

use std::fmt;
use std::sync::Arc;

use crate::disk::{Backend, Reservations, Unit};
use crate::scsi::Identifier;
use crate::scsi::block::Capacity;
use crate::{Error, InitiatorId};

/// Who may use a LUN. By default nobody may.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Acl {
    /// Whether everybody may.
    pub anyone: bool,
    /// Who else may.
    pub allowed: Vec<InitiatorId>,
}

impl Acl {
    /// A port's GUID, and its GID with the subnet's `prefix`, stand for it with any extension.
    pub(super) fn admits(
        &self,
        initiator: InitiatorId,
        prefix: impl FnOnce() -> Option<u64>,
    ) -> bool {
        let is_listed = |upper| self.allowed.contains(&InitiatorId::new(upper, initiator.port()));
        self.anyone
            || is_listed(initiator.extension())
            || is_listed(0)
            || prefix().is_some_and(is_listed)
    }

    /// Whether it surely admits all whom `other` does.
    pub(super) fn includes(&self, other: &Self) -> bool {
        self.anyone || !other.anyone && other.allowed.iter().all(|id| self.allowed.contains(id))
    }
}

/// A disk under a number, as of when this was made.
#[derive(Clone)]
pub struct LunConfig {
    pub(super) number: usize,
    pub(super) backend: Arc<dyn Backend>,
    pub(super) unit: Unit,
    pub(super) acl: Acl,
    /// What it starts with, unless it is served already.
    pub(super) saved_reservations: Reservations,
}

impl LunConfig {
    /// Fails unless the backend is one or more whole blocks, and any reservations of its can be read.
    pub fn new(
        number: u8,
        backend: Arc<dyn Backend>,
        block_size: u32,
        acl: Acl,
    ) -> Result<Self, Error> {
        if !Capacity::is_block_size(block_size) {
            return Err(Error::invalid(format_args!(
                "a block size is a power of two from 512 to 65536, not {block_size}"
            )));
        }
        let size = backend.size();
        if size == 0 || !size.is_multiple_of(block_size.into()) {
            return Err(Error::invalid(format_args!(
                "LUN {number} has {size} bytes, but must be one or more whole blocks of {block_size}; \
                 `truncate -s %{block_size} FILE` pads a file"
            )));
        }
        let read_only = backend.is_read_only();
        let unit = Unit {
            capacity: Capacity {
                blocks: size / u64::from(block_size),
                block_size,
                thin: true,
                reads_zeros: backend.holes_are_zeros(),
            },
            identifier: Identifier::local(backend.identity()),
            serial: backend.serial().map(Into::into),
            read_only,
        };
        let restore = |record: Vec<u8>| Reservations::restore(&record, &unit.identifier);
        let saved = backend.saved_reservations().map_err(|error| error.to_string());
        let saved =
            saved.and_then(|record| record.map(restore).transpose()).map_err(|problem| {
                Error::invalid(format_args!(
                    "the persistent reservations of LUN {number} cannot be read: {problem}"
                ))
            })?;
        let saved_reservations = saved.unwrap_or_default();
        Ok(Self { number: number.into(), backend, unit, acl, saved_reservations })
    }

    /// Fails if initiators could not tell it from one of `others`.
    pub fn check_beside(&self, others: &[Self]) -> Result<(), Error> {
        let Self { number, unit: Unit { identifier, .. }, .. } = self;
        if others.iter().any(|it| it.number == *number) {
            return Err(Error::invalid(format_args!(
                "there are two LUNs {number}; give each its own number"
            )));
        }
        match others.iter().find(|it| it.unit.identifier == *identifier) {
            Some(Self { number: twin, .. }) => Err(Error::invalid(format_args!(
                "LUNs {twin} and {number} are both {identifier}, so initiators would take one for the other; \
                 serve each file once, and give each LUN its own serial or identity"
            ))),
            None => Ok(()),
        }
    }

    /// Fails unless hosts that use the `served` LUNs can go on when it takes their place.
    ///
    /// They would write through stale caches to a disk that changed under its number.
    pub fn check_after(&self, served: &[Self]) -> Result<(), Error> {
        let (number, new) = (self.number, &self.unit);
        let is_related = |it: &&Self| it.number == number || it.unit.identifier == new.identifier;
        for Self { number: was, unit: old, .. } in served.iter().filter(is_related) {
            let change = if *was != number {
                format!("become LUN {number}")
            } else if new.serial != old.serial {
                "change its serial".into()
            } else if new.identifier != old.identifier {
                "become another disk".into()
            } else if new.capacity.block_size != old.capacity.block_size {
                "change its block size".into()
            } else if new.read_only != old.read_only {
                "change whether it is read-only".into()
            } else if new.capacity.blocks < old.capacity.blocks {
                format!("shrink from {} to {} bytes", old.capacity.bytes(), new.capacity.bytes())
            } else {
                continue;
            };
            return Err(Error::invalid(format_args!(
                "LUN {was} cannot {change} while it is served; take it out and reload, then put it back"
            )));
        }
        Ok(())
    }

    pub(super) fn flush(&self) -> Result<(), Error> {
        let flushed = if self.unit.read_only { Ok(()) } else { self.backend.flush() };
        flushed
            .map_err(|cause| Error::Flush { lun: (self.number as u64).into(), cause: cause.into() })
    }
}

impl fmt::Debug for LunConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("LunConfig");
        fields.field("number", &self.number).field("acl", &self.acl).finish_non_exhaustive()
    }
}
