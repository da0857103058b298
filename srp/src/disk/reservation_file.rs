//! Where a file's or a block device's persistent reservations are kept, and how they get there whole.

use std::env;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use rustix::fs::Access;

use super::reservations::LONGEST_RECORD;
use crate::scsi::Identifier;

#[derive(Debug)]
pub(super) struct ReservationFile(PathBuf);

impl ReservationFile {
    /// In the folder of the disk's image, or else in the state directory.
    ///
    /// It is named for the disk, which a renamed image still is and one in its place is not. One that
    /// exists is preferred, so that a change of permissions loses nothing.
    pub fn find(folder: Option<&Path>, disk: &Identifier) -> Option<Self> {
        let within = |folder: &Path| folder.join(format!("{disk}.reservations"));
        Self::choose(folder.map(within), state_directory().as_deref().map(within))
    }

    fn choose(beside: Option<PathBuf>, elsewhere: Option<PathBuf>) -> Option<Self> {
        let can_create = |path: &&PathBuf| {
            path.parent().is_some_and(|it| rustix::fs::access(it, Access::WRITE_OK).is_ok())
        };
        let found = beside.iter().chain(&elsewhere).find(|path| !is_absent(path));
        found.or(beside.as_ref().filter(can_create)).or(elsewhere.as_ref()).cloned().map(Self)
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    /// Empty if there is no file.
    pub fn load(&self) -> io::Result<Vec<u8>> {
        let mut record = Vec::new();
        let file = match File::options().read(true).custom_flags(libc::O_NONBLOCK).open(&self.0) {
            Err(_) if is_absent(&self.0) => return Ok(record),
            file => file?,
        };
        if file.take(LONGEST_RECORD).read_to_end(&mut record)? == 0 {
            return Err(io::Error::other("it is empty"));
        }
        Ok(record)
    }

    /// Replaces the file, or removes it if `record` is empty. A crash leaves the old or the new.
    pub fn save(&self, record: &[u8]) -> io::Result<()> {
        let old = self.load().ok();
        self.replace(record).inspect_err(|_| {
            // If only the folder's flush has failed, a restart would find the change that was refused.
            if let Some(old) = old.filter(|old| self.load().is_ok_and(|now| now != *old)) {
                _ = self.replace(&old);
            }
        })
    }

    fn replace(&self, record: &[u8]) -> io::Result<()> {
        let folder = self.0.parent().unwrap_or(Path::new("/"));
        let new = self.0.with_extension("new");
        remove(&new)?;
        if !record.is_empty() {
            create_folder(folder)?;
            let mut file = File::create_new(&new)?;
            file.write_all(record)?;
            file.sync_all()?;
            fs::rename(&new, &self.0)?;
        } else if !remove(&self.0)? {
            return Ok(());
        }
        File::open(folder)?.sync_all()
    }
}

/// A disk that fails to say is not taken for one with no reservations.
fn is_absent(path: &Path) -> bool {
    use io::ErrorKind::{NotADirectory, NotFound, PermissionDenied};
    let error = path.symlink_metadata().err();
    error.is_some_and(|it| matches!(it.kind(), NotFound | NotADirectory | PermissionDenied))
}

/// Says whether there was such a file.
fn remove(path: &Path) -> io::Result<bool> {
    match fs::remove_file(path) {
        Err(_) if is_absent(path) => Ok(false),
        result => result.map(|()| true),
    }
}

/// Each folder that it makes is on stable storage when it returns.
fn create_folder(folder: &Path) -> io::Result<()> {
    let Some(parent) = folder.parent().filter(|_| !folder.is_dir()) else { return Ok(()) };
    create_folder(parent)?;
    fs::create_dir_all(folder)?;
    File::open(parent)?.sync_all()
}

/// systemd's for a service, or else the system's or the user's.
fn state_directory() -> Option<PathBuf> {
    let variable = |name| env::split_paths(&env::var_os(name)?).find(|it| it.is_absolute());
    variable("STATE_DIRECTORY").or_else(|| {
        let base = match rustix::process::geteuid().is_root() {
            true => "/var/lib".into(),
            false => variable("XDG_STATE_HOME")
                .or_else(|| Some(variable("HOME")?.join(".local/state")))?,
        };
        Some(base.join("ferrib"))
    })
}

#[cfg(test)]
mod tests {
    use std::io::BufRead;
    use std::os::unix::fs::PermissionsExt;
    use std::process::{Command, Stdio};
    use std::time::Duration;

    use rustix::thread::{CapabilitySet, CapabilitySets, capabilities, set_capabilities};

    use super::*;

    #[test]
    fn a_record_is_replaced_whole_whatever_a_crash_has_left() {
        let folder = tempfile::tempdir().unwrap();
        let file = ReservationFile(folder.path().join("state/ferrib/disk.reservations"));
        assert_eq!(file.load().unwrap(), b"");
        file.save(b"old").unwrap();
        fs::write(file.path().with_extension("new"), "half of a longer one").unwrap();
        assert_eq!(file.load().unwrap(), b"old");
        file.save(b"new").unwrap();
        assert_eq!(file.load().unwrap(), b"new");
        fs::write(file.path(), "").unwrap();
        assert!(file.load().is_err());
        file.save(b"").unwrap();
        assert_eq!(fs::read_dir(file.path().parent().unwrap()).unwrap().count(), 0);
    }

    /// A folder that cannot be read cannot be opened, and so not flushed.
    #[test]
    fn a_change_is_undone_if_its_folder_cannot_be_flushed() {
        let folder = tempfile::tempdir().unwrap();
        let file = ReservationFile(folder.path().join("disk.reservations"));
        let set_mode =
            |mode| fs::set_permissions(&folder, fs::Permissions::from_mode(mode)).unwrap();
        let change_in_vain = |old: &[u8], new: &[u8]| {
            // Capabilities are the thread's own, and without them permissions bind root too.
            let effective = CapabilitySet::empty();
            set_capabilities(None, CapabilitySets { effective, ..capabilities(None).unwrap() })
                .unwrap();
            file.save(old).unwrap();
            set_mode(0o300);
            let outcome = file.save(new);
            set_mode(0o700);
            assert_eq!(outcome.unwrap_err().kind(), io::ErrorKind::PermissionDenied);
            assert_eq!(file.load().unwrap(), old);
        };
        for (old, new) in [("old", "new"), ("old", ""), ("", "new")] {
            std::thread::scope(|scope| {
                _ = scope.spawn(|| change_in_vain(old.as_bytes(), new.as_bytes()))
            });
        }
    }

    /// It runs itself as the process that is killed, which says each number once that is saved.
    #[test]
    fn a_kill_at_any_instant_leaves_the_last_record_or_the_next() {
        const VARIABLE: &str = "FERRIB_TEST_RESERVATION_FILE";
        let record = |number: u32| number.to_be_bytes().repeat(2000);
        if let Some(path) = env::var_os(VARIABLE) {
            for number in 0..100_000 {
                ReservationFile(path.clone().into()).save(&record(number)).unwrap();
                io::stderr().write_all(format!("{number}\n").as_bytes()).unwrap();
            }
            return;
        }
        let folder = tempfile::tempdir().unwrap();
        let file = ReservationFile(folder.path().join("disk.reservations"));
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..40 {
            let mut command = Command::new(env::current_exe().unwrap());
            command.arg("a_kill_at_any_instant").env(VARIABLE, file.path());
            let mut child = command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
            let said = io::BufReader::new(child.stderr.take().unwrap()).lines();
            let mut said = said.map(|line| line.unwrap().parse::<u32>().unwrap());
            let first = said.next().unwrap();
            std::thread::sleep(Duration::from_micros(random.u64(..3000)));
            child.kill().unwrap();
            child.wait().unwrap();
            let last = said.last().unwrap_or(first);
            assert!([record(last), record(last + 1)].contains(&file.load().unwrap()));
        }
    }

    #[test]
    fn the_place_beside_the_image_is_taken_unless_it_is_unusable_or_the_other_is_in_use() {
        let folder = tempfile::tempdir().unwrap();
        let [beside, elsewhere, unusable] = ["a", "b", "no/a"].map(|it| folder.path().join(it));
        let choose = |beside: &PathBuf| {
            ReservationFile::choose(Some(beside.clone()), Some(elsewhere.clone())).unwrap().0
        };
        assert_eq!(choose(&beside), beside);
        assert_eq!(choose(&unusable), elsewhere);
        fs::write(&elsewhere, "record").unwrap();
        assert_eq!(choose(&beside), elsewhere);
    }
}
