//! Flushes a file, and tells one process from the next whether its page cache has lost a write.
//!
//! The cache outlives a process, but not a reboot, a remount or the detaching of a device. The
//! kernel names each of those. It reports a failed writeback only once, though, so that fact is
//! kept in a record for each filesystem or block device. The record holds a random number, which is
//! replaced whenever a write may have been lost. A missing record therefore errs on the safe side.

use std::fs::{self, DirBuilder, File, Metadata};
use std::io::{self, Read};
use std::os::fd::AsFd;
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread;
use std::time::Duration;

use ferrib_files::directory::{check_private, chosen_run_directory};
use ferrib_verbs::lock;
use ferrib_verbs::runtime::{Runtime, Signal};
use rustix::fs::{AtFlags, StatxFlags, major, minor};

use super::identity::{born, sysfs_folder};

/// Half of the time for which an initiator tries to reconnect by default.
const SYNCFS_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Debug)]
pub(super) struct Writeback {
    /// `None` if the file is only read, or if no record can be kept.
    tracked: Option<Tracked>,
    has_unflushed: AtomicBool,
    /// Of two flushes at once, only one would hear of an error.
    flushing: Mutex<()>,
    /// Linux reports lost writes to one flush and lets the next succeed, with the data still lost.
    failure: OnceLock<io::ErrorKind>,
}

#[derive(Debug)]
struct Tracked {
    verifier: u128,
    record: PathBuf,
    /// An empty file that stays behind if writes are left unflushed. Block devices have none.
    marker: Option<PathBuf>,
}

impl Writeback {
    /// For a file that has no verifier.
    pub fn untracked() -> Self {
        Self::new(None)
    }

    /// For a file that the caller alone writes. Records are kept under `folder`.
    pub fn tracked(file: &File, folder: &Path) -> io::Result<Self> {
        let syncfs = || {
            let file = file.try_clone()?;
            within(SYNCFS_TIMEOUT, move || Ok(rustix::fs::syncfs(file)?))
        };
        Ok(Self::new(Some(Tracked::new(file, folder, syncfs)?)))
    }

    fn new(tracked: Option<Tracked>) -> Self {
        Self {
            tracked,
            has_unflushed: AtomicBool::new(false),
            flushing: Mutex::new(()),
            failure: OnceLock::new(),
        }
    }

    pub fn verifier(&self) -> Option<u128> {
        self.tracked.as_ref().filter(|_| self.failure.get().is_none()).map(|it| it.verifier)
    }

    /// To be called after each write.
    pub fn note_write(&self) {
        self.has_unflushed.store(true, SeqCst);
    }

    /// Runs `sync`, which flushes the file, unless it has ever failed.
    pub fn flush(&self, sync: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
        let _alone = lock(&self.flushing);
        if let Some(&kind) = self.failure.get() {
            return Err(io::Error::new(kind, "an earlier flush lost writes"));
        }
        self.has_unflushed.store(false, SeqCst);
        let result = match &self.tracked {
            Some(tracked) => tracked.flush(sync),
            None => sync(),
        };
        result.inspect_err(|error| _ = self.failure.set(error.kind()))
    }
}

impl Drop for Writeback {
    fn drop(&mut self) {
        let is_clean = !*self.has_unflushed.get_mut() && self.failure.get().is_none();
        if is_clean && let Some(Tracked { marker: Some(marker), .. }) = &self.tracked {
            remove(marker);
        }
    }
}

impl Tracked {
    fn new(
        file: &File,
        folder: &Path,
        syncfs: impl FnOnce() -> io::Result<()>,
    ) -> io::Result<Self> {
        let metadata = file.metadata()?;
        let device = if metadata.is_file() { metadata.dev() } else { metadata.rdev() };
        let name = format!("{}:{}", major(device), minor(device));
        let marker = metadata.is_file().then(|| folder.join(format!("{name}-{}", metadata.ino())));
        let path = folder.join(if metadata.is_file() { format!("fs-{name}") } else { name });
        let attachment = attachment(file, &metadata);

        make_private(folder)?;
        let record = Record::lock(&path)?;
        let number = record.number()?;
        // The earlier process may have died as it heard of an error. The filesystem keeps a second
        // report of each, for `syncfs`.
        let has_survived = match &marker {
            Some(marker) if !marker.exists() => true,
            Some(_) => {
                attachment.is_some() && number.is_some() && record.void_unless(syncfs).is_ok()
            }
            None => attachment.is_some(),
        };
        let number = number.filter(|_| has_survived).map_or_else(|| record.renew(), Ok)?;
        marker.iter().try_for_each(|marker| File::create(marker).map(drop))?;

        let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id")?;
        let inode = metadata.is_file().then(|| (metadata.ino(), born(&metadata)));
        let verifier = fnv(format!("{number} {boot} {attachment:?} {inode:?}").as_bytes());
        Ok(Self { verifier, record: path, marker })
    }

    fn flush(&self, sync: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
        if self.marker.is_some() {
            // If the record cannot be written, the marker still leads the next process to the error.
            return sync().inspect_err(|_| _ = Record::lock(&self.record).and_then(|it| it.void()));
        }
        // A block device keeps no second report of an error.
        match Record::lock(&self.record) {
            Ok(record) => record.void_unless(sync),
            Err(_) => {
                remove(&self.record);
                sync()
            }
        }
    }
}

/// A locked file that holds a version and a number. It is void with any other first byte.
struct Record(File);

impl Record {
    const VERSION: u8 = 1;

    fn lock(path: &Path) -> io::Result<Self> {
        if !is_in_own_folder(path) {
            return Err(io::ErrorKind::PermissionDenied.into());
        }
        let file =
            File::options().read(true).write(true).create(true).truncate(false).open(path)?;
        file.lock()?;
        Ok(Self(file))
    }

    fn number(&self) -> io::Result<Option<u128>> {
        let mut bytes = Vec::new();
        (&self.0).take(64).read_to_end(&mut bytes)?;
        let number = bytes.strip_prefix(&[Self::VERSION]).and_then(|rest| rest.try_into().ok());
        Ok(number.map(u128::from_be_bytes))
    }

    fn renew(&self) -> io::Result<u128> {
        // Not from the adapter's runtime, whose numbers may repeat with a seed.
        let number = Runtime::system().unique_id()?;
        self.0.write_all_at(&[&[Self::VERSION], &number.to_be_bytes()[..]].concat(), 0)?;
        self.0.set_len(1 + size_of_val(&number) as u64)?;
        Ok(number)
    }

    fn void(&self) -> io::Result<()> {
        self.0.write_all_at(&[0], 0)
    }

    /// Leaves the record void if `sync` fails, or if the process dies before it knows.
    fn void_unless(&self, sync: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
        // Voiding can fail only for want of a block, and then there is no number in it.
        _ = self.void();
        sync()?;
        _ = self.0.write_all_at(&[Self::VERSION], 0);
        Ok(())
    }
}

/// Where records are kept. Memory is best: it is not the disk that fails, and it ends with the boot.
pub(super) fn record_folder() -> PathBuf {
    match chosen_run_directory() {
        Some(path) => path.join("writeback"),
        None => format!("/dev/shm/ferrib-writeback-{}", rustix::process::geteuid().as_raw()).into(),
    }
}

/// Asked at each use, since logind empties /dev/shm at a logout and anybody may then take the name.
///
/// The mode is ignored: a record of ours must be voided even if its folder has been opened up.
fn is_in_own_folder(path: &Path) -> bool {
    let folder = path.parent().and_then(|folder| fs::symlink_metadata(folder).ok());
    folder.is_some_and(|it| it.is_dir() && it.uid() == rustix::process::geteuid().as_raw())
}

fn remove(path: &Path) {
    if is_in_own_folder(path) {
        _ = fs::remove_file(path);
    }
}

fn make_private(folder: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    check_private(folder)
        .map_err(|_| io::Error::other("it is not a directory of this user's alone"))
}

/// Waits only so long for `call`, which then goes on by itself.
fn within(
    timeout: Duration,
    call: impl FnOnce() -> io::Result<()> + Send + 'static,
) -> io::Result<()> {
    // No task of a runtime, since dropping one waits for it.
    let ended = Arc::new(Signal::new()?);
    let signal = Arc::clone(&ended);
    let thread = thread::Builder::new().name("srp-syncfs".into()).spawn(move || {
        let result = call();
        signal.raise();
        result
    })?;
    let runtime = Runtime::system();
    let has_ended = runtime.wait(&[ended.as_fd()], runtime.deadline(timeout));
    let result = has_ended.then(|| thread.join().ok()).flatten();
    result.unwrap_or_else(|| Err(io::ErrorKind::TimedOut.into()))
}

/// Names the present mount of a file's filesystem, or the present attachment of a block device.
///
/// A folder in sysfs gets a new inode number each time that it is made.
fn attachment(file: &File, metadata: &Metadata) -> Option<String> {
    /// `STATX_MNT_ID_UNIQUE`, of Linux 6.8.
    const UNIQUE_MOUNT_ID: StatxFlags = StatxFlags::from_bits_retain(0x4000);
    if !metadata.is_file() {
        let folder = sysfs_folder(metadata.rdev());
        let read = |name| fs::read_to_string(folder.join(name)).ok();
        let sequence = read("diskseq").or_else(|| read("../diskseq"));
        return Some(format!("{} {sequence:?}", fs::metadata(&folder).ok()?.ino()));
    }
    let wanted = StatxFlags::MNT_ID | UNIQUE_MOUNT_ID;
    let status = rustix::fs::statx(file, "", AtFlags::EMPTY_PATH, wanted).ok()?;
    let known = StatxFlags::from_bits_retain(status.stx_mask);
    // Mount IDs came with Linux 5.8, as did errors from `syncfs`.
    if !known.intersects(wanted) {
        return None;
    }
    // The superblock is preferred, since a service may get new mounts of it at each start.
    let superblock = fs::read_link(sysfs_folder(metadata.dev())).ok().and_then(|disk| {
        let folder = |kind| Some(Path::new("/sys/fs").join(kind).join(disk.file_name()?));
        ["ext4", "xfs", "f2fs"].into_iter().find_map(|kind| fs::metadata(folder(kind)?).ok())
    });
    let mount = known.contains(UNIQUE_MOUNT_ID).then(|| format!("mount {}", status.stx_mnt_id));
    superblock.map(|folder| format!("superblock {}", folder.ino())).or(mount)
}

/// FNV-1a of 128 bits, since the standard library's hash may change between releases.
fn fnv(bytes: &[u8]) -> u128 {
    let step = |hash: u128, &byte| (hash ^ u128::from(byte)).wrapping_mul(1 << 88 | 0x13b);
    bytes.iter().fold(0x6c62_272e_07bb_0142_62b8_2175_6295_c58d, step)
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Scene {
        file: File,
        records: PathBuf,
        _folder: tempfile::TempDir,
    }

    impl Scene {
        fn new() -> Self {
            let folder = tempfile::tempdir().unwrap();
            let file = File::create(folder.path().join("disk")).unwrap();
            Self { file, records: folder.path().join("records"), _folder: folder }
        }

        fn open(&self) -> Writeback {
            Writeback::tracked(&self.file, &self.records).unwrap()
        }
    }

    #[test]
    fn the_verifier_survives_an_orderly_stop_which_leaves_no_marker() {
        let scene = Scene::new();
        let first = scene.open();
        let verifier = first.verifier().unwrap();
        first.note_write();
        first.flush(|| Ok(())).unwrap();
        drop(first);
        assert_eq!(fs::read_dir(&scene.records).unwrap().count(), 1);
        assert_eq!(scene.open().verifier(), Some(verifier));
    }

    #[test]
    fn the_verifier_survives_a_process_that_dies_with_unflushed_writes() {
        let scene = Scene::new();
        let first = scene.open();
        let verifier = first.verifier();
        first.note_write();
        std::mem::forget(first);
        assert_eq!(fs::read_dir(&scene.records).unwrap().count(), 2);
        let can_tell = attachment(&scene.file, &scene.file.metadata().unwrap()).is_some();
        assert_eq!(scene.open().verifier() == verifier, can_tell);
    }

    #[test]
    fn the_verifier_changes_after_a_kill_if_the_filesystem_fails_or_does_not_answer() {
        let scene = Scene::new();
        let reopen = |syncfs: &dyn Fn() -> io::Result<()>| {
            Tracked::new(&scene.file, &scene.records, syncfs).unwrap().verifier
        };
        let first = reopen(&|| panic!("nothing was left unflushed"));
        let second = reopen(&|| within(Duration::MAX, || Err(io::ErrorKind::StorageFull.into())));
        assert_ne!(second, first);
        let third = reopen(&|| {
            let (_release, stall) = std::sync::mpsc::channel::<()>();
            within(Duration::ZERO, move || stall.recv().or(Ok(())))
        });
        assert!(![first, second].contains(&third));
    }

    #[test]
    fn a_folder_that_is_not_ours_alone_is_never_used() {
        use std::os::unix::fs::PermissionsExt;
        let scene = Scene::new();
        let first = scene.open();
        let record = first.tracked.as_ref().unwrap().record.clone();
        let stored = fs::read(&record).unwrap();
        let elsewhere = scene.records.with_file_name("elsewhere");
        fs::rename(&scene.records, &elsewhere).unwrap();
        std::os::unix::fs::symlink(&elsewhere, &scene.records).unwrap();
        first.flush(|| Err(io::ErrorKind::StorageFull.into())).unwrap_err();
        assert_eq!(fs::read(&record).unwrap(), stored);
        assert!(Writeback::tracked(&scene.file, &scene.records).is_err());
        fs::set_permissions(&elsewhere, fs::Permissions::from_mode(0o777)).unwrap();
        assert!(Writeback::tracked(&scene.file, &elsewhere).is_err());
    }

    #[test]
    fn a_failed_flush_changes_the_verifier_for_this_process_and_the_next() {
        let scene = Scene::new();
        let first = scene.open();
        let before = first.verifier().unwrap();
        first.flush(|| Err(io::ErrorKind::StorageFull.into())).unwrap_err();
        assert_eq!(first.verifier(), None);
        assert_eq!(first.flush(|| Ok(())).unwrap_err().kind(), io::ErrorKind::StorageFull);
        drop(first);
        let after = scene.open().verifier().unwrap();
        assert_ne!(after, before);
        assert_eq!(scene.open().verifier(), Some(after));
    }

    #[test]
    fn a_record_is_void_while_an_error_could_go_unrecorded() {
        let scene = Scene::new();
        make_private(&scene.records).unwrap();
        let path = scene.records.join("record");
        let stored = || Record(File::open(&path).unwrap()).number().unwrap();
        let record = Record::lock(&path).unwrap();
        let number = record.renew().unwrap();
        let sync = || {
            assert_eq!(stored(), None);
            Ok(())
        };
        record.void_unless(sync).unwrap();
        assert_eq!(stored(), Some(number));
    }

    #[test]
    fn a_lost_record_or_another_file_gives_another_verifier() {
        let scene = Scene::new();
        let before = scene.open().verifier();
        let other = Writeback::tracked(&Scene::new().file, &scene.records).unwrap();
        assert_ne!(other.verifier(), before);
        fs::remove_dir_all(&scene.records).unwrap();
        assert_ne!(scene.open().verifier(), before);
    }
}
