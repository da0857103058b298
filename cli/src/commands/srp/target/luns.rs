//! Opens the files that a configuration names, and keeps those that are already served.

use std::io::ErrorKind;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ferrib::srp::internal::{self, LunConfig};
use ferrib::srp::{Backend, FileBackend};
use ferrib::verbs::runtime::Runtime;

use super::config::Lun;
use crate::common::{Result, misuse};

/// A target that has just been killed keeps its locks until its last write has returned.
const LOCK_TIMEOUT: Duration = Duration::from_secs(2);
const LOCK_POLL: Duration = Duration::from_millis(20);

/// A set of LUNs, with their files open.
#[derive(Default)]
pub struct Luns {
    configs: Vec<LunConfig>,
    files: Vec<OpenFile>,
}

struct OpenFile {
    number: u8,
    id: (u64, u64),
    backend: Arc<FileBackend>,
}

impl Luns {
    pub fn configs(&self) -> Vec<LunConfig> {
        self.configs.clone()
    }

    /// Checks that `wanted` could take the place of these, and returns the size of each.
    ///
    /// It locks and changes nothing.
    pub fn check(&self, wanted: &[Lun]) -> Result<Vec<u64>> {
        let mut inspected = Self::default();
        for lun in wanted {
            let backend = internal::inspect(&lun.path, lun.read_only);
            let backend = backend.map_err(|error| lun.places.blame("path", error))?;
            inspected.add(lun, Arc::new(named(backend, lun)?), self)?;
        }
        Ok(inspected.files.iter().map(|file| file.backend.size()).collect())
    }

    /// Opens what is to take the place of these.
    pub fn successor(&self, wanted: &[Lun]) -> Result<Self> {
        let sizes = self.check(wanted)?;
        let backends =
            wanted.iter().map(|lun| match self.files.iter().find(|it| it.number == lun.number) {
                Some(file) => Ok(Arc::clone(&file.backend)),
                None => Ok(Arc::new(named(open(lun)?, lun)?.mapped())),
            });
        let backends = backends.collect::<Result<Vec<_>>>()?;
        let mut next = Self::default();
        for ((lun, backend), size) in wanted.iter().zip(backends).zip(sizes) {
            internal::grow(&backend, size);
            next.add(lun, backend, self)?;
        }
        Ok(next)
    }

    fn add(&mut self, lun: &Lun, backend: Arc<FileBackend>, served: &Self) -> Result {
        let Lun { number, path, places, .. } = lun;
        let file = OpenFile { number: *number, id: internal::file_id(&backend)?, backend };
        if let Some(twin) = self.files.iter().find(|it| it.id == file.id) {
            let problem =
                format!("LUNs {} and {number} are both {path:?}; serve it once", twin.number);
            return Err(places.blame("path", problem));
        }
        let config = LunConfig::new(*number, file.backend.clone(), lun.block_size, lun.acl.clone());
        let config = config.map_err(|error| places.blame("path", error))?;
        config.check_beside(&self.configs).map_err(|error| places.blame("number", error))?;
        // A serial hides from the check below that the file is another.
        if let Some(old) =
            served.files.iter().find(|it| (it.number == *number) != (it.id == file.id))
        {
            let old = old.number;
            let which = if old == *number { "another file than" } else { "the file" };
            let cure = "take it out and reload, then put it back";
            return Err(
                places.blame("path", format!("LUN {old} is served from {which} {path:?}; {cure}"))
            );
        }
        config.check_after(&served.configs).map_err(|error| places.blame("", error))?;
        self.configs.push(config);
        self.files.push(file);
        Ok(())
    }
}

/// Gives a disk its serial, and refuses one that would be another disk after a restart.
fn named(mut backend: FileBackend, lun: &Lun) -> Result<FileBackend> {
    let Lun { number, path, places, .. } = lun;
    if let Some(serial) = &lun.serial {
        let named = backend.with_serial(serial);
        backend = named.map_err(|error| places.blame("serial", misuse(error.to_string())))?;
    }
    if !internal::has_lasting_identity(&backend) {
        let option = if places.is_file() {
            "serial = \"TEXT\"".into()
        } else {
            format!("--serial {number}=TEXT")
        };
        let problem = format!(
            "{path:?} has no WWID or UUID, so initiators could not tell it from other disks \
             after a restart. Give it a name of its own with {option}, and serve it \
             by a path that stays the same over reboots, as those in /dev/disk and /dev/zvol do"
        );
        return Err(places.blame("path", problem));
    }
    Ok(backend)
}

fn open(lun: &Lun) -> Result<FileBackend> {
    let open = if lun.read_only { FileBackend::open_read_only } else { FileBackend::open };
    let deadline = Instant::now() + LOCK_TIMEOUT;
    loop {
        let result = open(&lun.path);
        let cause = result.as_ref().err().and_then(|error| error.io_error());
        if cause.is_none_or(|it| it.kind() != ErrorKind::ResourceBusy) || Instant::now() > deadline
        {
            return result.map_err(|error| lun.places.blame("path", error));
        }
        Runtime::system().sleep(LOCK_POLL);
    }
}
