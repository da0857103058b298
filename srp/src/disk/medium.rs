//! A backend as the storage threads use it: nothing comes between the halves of a COMPARE AND WRITE.

use std::io;
use std::ops::Range;
use std::sync::{Arc, PoisonError, RwLock};

use super::Backend;
use crate::scsi::Sense;

/// Why the storage did not do what was asked.
#[derive(Debug)]
pub(crate) enum Fault {
    Read(io::Error),
    Write(io::Error),
    /// The offset in the initiator's data of the first byte that differs.
    Miscompare(u32),
}

impl Fault {
    /// What to tell the initiator.
    pub fn sense(&self) -> Sense {
        use io::ErrorKind::*;
        let (error, otherwise) = match self {
            Self::Read(error) => (error, Sense::READ_ERROR),
            Self::Write(error) => (error, Sense::WRITE_ERROR),
            Self::Miscompare(at) => return Sense::miscompare(*at),
        };
        match error.kind() {
            StorageFull | QuotaExceeded | FileTooLarge => Sense::NO_SPACE,
            ReadOnlyFilesystem => Sense::WRITE_PROTECTED,
            _ => otherwise,
        }
    }
}

pub(crate) struct Medium {
    pub backend: Arc<dyn Backend>,
    /// Shared by each call that reads or changes blocks.
    access: RwLock<()>,
}

impl Medium {
    pub fn new(backend: Arc<dyn Backend>) -> Self {
        Self { backend, access: RwLock::new(()) }
    }

    fn shared<T>(&self, call: impl FnOnce(&dyn Backend) -> T) -> T {
        let _shared = self.access.read().unwrap_or_else(PoisonError::into_inner);
        call(&*self.backend)
    }

    pub fn read(&self, buffer: &mut [u8], offset: u64) -> Result<(), Fault> {
        self.shared(|backend| backend.read_at(buffer, offset)).map_err(Fault::Read)
    }

    pub fn write(&self, data: &[u8], offset: u64) -> Result<(), Fault> {
        self.shared(|backend| backend.write_at(data, offset)).map_err(Fault::Write)
    }

    pub fn discard(&self, range: &Range<u64>) -> Result<(), Fault> {
        let len = range.end - range.start;
        self.shared(|backend| backend.discard(range.start, len)).map_err(Fault::Write)
    }

    pub fn punch_hole(&self, offset: u64, len: u64) -> Result<bool, Fault> {
        self.shared(|backend| backend.punch_hole(offset, len)).map_err(Fault::Write)
    }

    /// Compares the disk with `data`, which start at `at` in the initiator's.
    pub fn compare(&self, data: &[u8], offset: u64, at: u32) -> Result<(), Fault> {
        self.shared(|backend| compare(backend, data, offset, at))
    }

    /// Writes and compares, with no other write in between.
    pub fn write_and_compare(&self, data: &[u8], offset: u64, at: u32) -> Result<(), Fault> {
        let _alone = self.access.write().unwrap_or_else(PoisonError::into_inner);
        self.backend.write_at(data, offset).map_err(Fault::Write)?;
        compare(&*self.backend, data, offset, at)
    }

    pub fn compare_and_write(&self, old: &[u8], new: &[u8], offset: u64) -> Result<(), Fault> {
        let _alone = self.access.write().unwrap_or_else(PoisonError::into_inner);
        compare(&*self.backend, old, offset, 0)?;
        self.backend.write_at(new, offset).map_err(Fault::Write)
    }
}

impl std::fmt::Debug for Medium {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Medium").finish_non_exhaustive()
    }
}

fn compare(backend: &dyn Backend, data: &[u8], offset: u64, at: u32) -> Result<(), Fault> {
    let mut stored = vec![0; data.len()];
    backend.read_at(&mut stored, offset).map_err(Fault::Read)?;
    first_difference(&stored, data).map_or(Ok(()), |index| Err(Fault::Miscompare(at + index)))
}

pub(super) fn first_difference(a: &[u8], b: &[u8]) -> Option<u32> {
    // Comparing whole slices is many times as fast as the search.
    (a != b).then(|| a.iter().zip(b).take_while(|(a, b)| a == b).count() as u32)
}
