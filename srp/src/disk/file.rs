//! A raw image, or a block device, as a LUN's storage.

use std::fs::{self, File, Metadata};
use std::io::{self, Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::{FileExt, FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use ferrib_verbs::runtime::Runtime;
use rustix::fs::{Access, Advice, FallocateFlags, Mode, OFlags};
use rustix::io::Errno;
use rustix::process::geteuid;

use super::lock::Locked;
use super::mapping::{Mapping, Prefetcher};
use super::reservation_file::ReservationFile;
use super::writeback::{Writeback, record_folder};
use super::{Backend, Reservations, identity};
use crate::scsi::Identifier;
use crate::{Error, headroom};

const TMPFS: rustix::fs::FsWord = 0x0102_1994;

type Lock = fn(File, bool) -> io::Result<Locked>;

/// Serves a file or a block device, byte for byte.
///
/// It is locked as QEMU locks an image: readers may share it, and a writer has it alone. It may be
/// renamed meanwhile. Once it has been deleted or replaced, writes fail.
///
/// A file's identity comes from its inode and the time it was created, so it survives a rename
/// and a copy has another. A block device's comes from its WWID or UUID. One that has neither is a
/// new disk each time that it is opened, unless it is given a [serial](Self::with_serial).
///
/// Reservations that are to persist are kept beside a file, as `naa.3….reservations` after its
/// identifier. For a block device, or a file in a folder that cannot be written, that is in
/// `$STATE_DIRECTORY`, or else in `/var/lib/ferrib` for root and `~/.local/state/ferrib` for others.
#[derive(Debug)]
pub struct FileBackend {
    /// Before `file`, so that it is dropped while the file is still locked.
    writeback: Writeback,
    file: Locked,
    path: PathBuf,
    /// Where a file was when it was opened, with no link on the way.
    folder: Option<PathBuf>,
    size: AtomicU64,
    identity: u64,
    has_lasting_identity: bool,
    serial: Option<String>,
    read_only: bool,
    is_device: bool,
    /// Whether it is on tmpfs, where a write waits for no disk.
    is_in_memory: bool,
    /// A file that is opened with no name, as a memfd is, has none to lose.
    had_name: bool,
    was_written: AtomicBool,
    mapping: Option<Mutex<Mapping>>,
    prefetcher: Prefetcher,
}

impl FileBackend {
    /// Opens an existing file, or a block device that is not mounted, to be read and written.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, Error> {
        Self::open_as(path.as_ref(), false, Locked::new)
    }

    /// Opens a file or a block device that initiators may only read.
    pub fn open_read_only(path: impl AsRef<Path>) -> Result<Self, Error> {
        Self::open_as(path.as_ref(), true, Locked::new)
    }

    /// Opens one only to learn how it would be served, whoever may be serving it now.
    pub(crate) fn inspect(path: &Path, read_only: bool) -> Result<Self, Error> {
        let unlocked = Self::open_as(path, true, |file, _| Ok(Locked::exempt(file)))?;
        let access = if read_only { Access::READ_OK } else { Access::WRITE_OK };
        rustix::fs::access(path, access)
            .map_err(|cause| Error::File { path: path.into(), cause: explain(cause).into() })?;
        Ok(Self { read_only, ..unlocked })
    }

    fn open_as(path: &Path, read_only: bool, lock: Lock) -> Result<Self, Error> {
        Self::try_open(path, read_only, lock)
            .map_err(|cause| Error::File { path: path.into(), cause: cause.into() })
    }

    fn try_open(path: &Path, read_only: bool, lock: Lock) -> io::Result<Self> {
        let found = fs::metadata(path)?;
        let kind = found.file_type();
        let is_device = kind.is_block_device();
        let access = match read_only {
            _ if !is_device && !kind.is_file() => {
                return Err(io::Error::other("it is neither a file nor a block device"));
            }
            true => OFlags::RDONLY,
            false if is_device => OFlags::RDWR | OFlags::EXCL,
            false => OFlags::RDWR,
        };
        headroom::check()?;
        let file = rustix::fs::open(path, access | OFlags::CLOEXEC, Mode::empty());
        let file = lock(file.map_err(explain)?.into(), read_only)?;
        let metadata = file.metadata()?;
        let identity = identity::identify(path, &metadata)?;
        Ok(Self {
            path: path.into(),
            folder: path
                .canonicalize()
                .ok()
                .filter(|_| !is_device)
                .and_then(|it| Some(it.parent()?.into())),
            size: (&*file).seek(SeekFrom::End(0))?.into(),
            identity: identity.map_or_else(random_identity, Ok)?,
            has_lasting_identity: identity.is_some(),
            serial: None,
            read_only,
            is_device,
            is_in_memory: !is_device && rustix::fs::fstatfs(&*file)?.f_type == TMPFS,
            // As of before the lock, since whoever held that may have replaced the file.
            had_name: found.nlink() > 0,
            was_written: AtomicBool::new(false),
            mapping: None,
            prefetcher: Prefetcher::default(),
            writeback: if read_only { Writeback::untracked() } else { track(path, &file) },
            file,
        })
    }

    /// Serves reads that hit the page cache from a mapping of the file, with no system call.
    ///
    /// This installs a handler for SIGBUS, once for the process, so that a file which shrinks or
    /// fails still only yields errors. Faults elsewhere go on to the handler that was there before.
    /// A file that cannot be mapped is served as before.
    #[must_use]
    pub fn mapped(mut self) -> Self {
        match self.map() {
            Ok(mapping) => {
                self.prefetcher.follow(&mapping);
                self.mapping = Some(Mutex::new(mapping));
            }
            Err(error) => tracing::debug!("{:?} is not mapped: {error}", self.path),
        }
        self
    }

    fn map(&self) -> io::Result<Mapping> {
        // To those who neither own a file nor may write it, `mincore` says that all is cached.
        let metadata = self.file.metadata()?;
        let user = geteuid();
        let is_told = !self.read_only || user.is_root() || user.as_raw() == metadata.uid();
        let is_sparse = !self.is_device && metadata.blocks() * 512 < self.size();
        if !is_told && is_sparse && self.is_in_memory {
            return Err(io::Error::other("reading its holes would fill them"));
        }
        let mapping = Mapping::new(&self.file, self.size())?;
        headroom::check_for_channels()?;
        Ok(mapping)
    }

    /// Takes in what has been added to the file's end, up to `size`.
    pub(crate) fn grow(&self, size: u64) {
        let has_grown = self.size.fetch_max(size, Relaxed) < size;
        let Some(mapping) = self.mapping.as_ref().filter(|_| has_grown) else { return };
        match self.map() {
            Ok(larger) => {
                self.prefetcher.follow(&larger);
                let _smaller = std::mem::replace(&mut *ferrib_verbs::lock(mapping), larger);
            }
            Err(error) => tracing::debug!("the new end of {:?} is not mapped: {error}", self.path),
        }
    }

    /// What tells its file or device from all others that are open, under whatever names.
    pub(crate) fn file_id(&self) -> io::Result<(u64, u64)> {
        let found = self.file.metadata()?;
        Ok(if self.is_device { (found.rdev(), 0) } else { (found.dev(), found.ino()) })
    }

    /// Replaces the [identity](Backend::identity), as for a disk that moves between hosts.
    #[must_use]
    pub fn with_identity(self, identity: u64) -> Self {
        Self { identity, has_lasting_identity: true, ..self }
    }

    /// Gives the disk a [serial number](Backend::serial), and an identity that comes from it alone.
    ///
    /// It is 1 to 64 printable ASCII characters, and no other disk of an initiator may have it. An
    /// identifier that a ferrib target has shown, such as `naa.3123456789abcdef`, is taken as it is.
    pub fn with_serial(self, serial: &str) -> Result<Self, Error> {
        let serial = serial.trim();
        let identity = identity::of_serial(serial)?;
        Ok(Self { serial: Some(serial.into()), ..self.with_identity(identity) })
    }

    /// Whether initiators will know the disk again after a restart.
    pub(crate) fn has_lasting_identity(&self) -> bool {
        self.has_lasting_identity
    }

    fn reservation_file(&self) -> Option<ReservationFile> {
        let is_known_again = self.has_lasting_identity && self.had_name;
        let disk = is_known_again.then(|| Identifier::local(self.identity))?;
        ReservationFile::find(self.folder.as_deref(), &disk)
    }

    /// Fails unless a change up to the offset `end` would be kept.
    fn prepare_change(&self, end: u64) -> io::Result<()> {
        if self.is_device {
            return Ok(());
        }
        let metadata = self.file.metadata()?;
        self.check_name(&metadata)?;
        // Growing a truncated file again would make the blocks that it lost read as zeros.
        if metadata.len() < end {
            let problem = format!("{:?} has been truncated", self.path);
            return Err(io::Error::new(io::ErrorKind::UnexpectedEof, problem));
        }
        self.was_written.store(true, Relaxed);
        Ok(())
    }

    fn check_name(&self, metadata: &Metadata) -> io::Result<()> {
        if self.had_name && metadata.nlink() == 0 {
            let problem = format!(
                "{:?} has been deleted or replaced, so what is written to it is lost. It can still \
                 be read: copy off what is needed, then restart the target",
                self.path
            );
            return Err(io::Error::new(io::ErrorKind::NotFound, problem));
        }
        Ok(())
    }
}

impl Backend for FileBackend {
    fn size(&self) -> u64 {
        self.size.load(Relaxed)
    }

    fn identity(&self) -> u64 {
        self.identity
    }

    fn serial(&self) -> Option<&str> {
        self.serial.as_deref()
    }

    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        self.file.read_exact_at(buffer, offset)
    }

    fn write_at(&self, data: &[u8], offset: u64) -> io::Result<()> {
        self.prepare_change(offset + data.len() as u64)?;
        self.file.write_all_at(data, offset).inspect(|()| self.writeback.note_write())
    }

    fn flush(&self) -> io::Result<()> {
        self.writeback.flush(|| self.file.sync_data())?;
        if self.was_written.load(Relaxed) {
            self.check_name(&self.file.metadata()?)?;
        }
        Ok(())
    }

    fn write_verifier(&self) -> Option<u128> {
        self.writeback.verifier()
    }

    fn discard(&self, offset: u64, len: u64) -> io::Result<()> {
        // Unmapping is only a hint: blocks that cannot be freed stay as they are.
        self.punch_hole(offset, len).map(drop)
    }

    fn holes_are_zeros(&self) -> bool {
        true
    }

    fn next_hole(&self, offset: u64) -> io::Result<Option<Range<u64>>> {
        use rustix::fs::SeekFrom::{Data, Hole};
        // On tmpfs the search locks the file, which `try_write_at` must not wait for.
        let _held = self.mapping.as_ref().filter(|_| self.is_in_memory).map(ferrib_verbs::lock);
        let start = match rustix::fs::seek(&*self.file, Hole(offset)) {
            // The file has been truncated, or it is a block device.
            Err(Errno::NXIO | Errno::INVAL) => return Ok(None),
            start => start?,
        };
        let end = match rustix::fs::seek(&*self.file, Data(start)) {
            Err(Errno::NXIO) => self.file.metadata()?.len(),
            end => end?,
        };
        Ok(Some(start..end.max(start)))
    }

    fn punch_hole(&self, offset: u64, len: u64) -> io::Result<bool> {
        self.prepare_change(offset + len)?;
        // The mapping is out of use meanwhile, since a read of it would fill the new hole.
        let mut mapping = self.mapping.as_ref().map(ferrib_verbs::lock);
        mapping.iter_mut().for_each(|mapping| mapping.forget(offset, len));
        let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        match rustix::fs::fallocate(&*self.file, punch, offset, len) {
            // The storage has no holes, or none so small.
            Err(Errno::OPNOTSUPP | Errno::INVAL) => return Ok(false),
            result => result?,
        }
        self.writeback.note_write();
        Ok(true)
    }

    fn read_ahead(&self, offset: u64, len: u64) {
        if let Ok(len) = len.try_into() {
            _ = rustix::fs::fadvise(&*self.file, offset, Some(len), Advice::WillNeed);
        }
    }

    fn saved_reservations(&self) -> io::Result<Option<Vec<u8>>> {
        let Some(file) = self.reservation_file() else { return Ok(None) };
        let checked = |record: Vec<u8>| {
            Reservations::check(&record).map(|()| record).map_err(io::Error::other)
        };
        file.load().and_then(checked).map(Some).map_err(|error| {
            let path = file.path();
            let cure = "restore that file, or delete it to serve the disk with no reservation";
            io::Error::new(error.kind(), format!("{path:?}: {error}; {cure}"))
        })
    }

    fn save_reservations(&self, record: &[u8]) -> io::Result<()> {
        let file = self.reservation_file().ok_or(io::ErrorKind::Unsupported)?;
        file.save(record).map_err(|error| {
            let problem = format!("reservations cannot be saved in {:?}: {error}", file.path());
            io::Error::new(error.kind(), problem)
        })
    }

    fn is_read_only(&self) -> bool {
        self.read_only
    }

    fn try_read_at(&self, buffer: &mut [u8], offset: u64) -> bool {
        let mapping = self.mapping.as_ref().and_then(|mapping| mapping.try_lock().ok());
        mapping.is_some_and(|mut mapping| mapping.read(&self.file, buffer, offset))
    }

    fn try_write_at(&self, data: &[u8], offset: u64) -> bool {
        // Whoever makes a hole has the mapping, and for as long keeps writes out of the file.
        let mapping = self.mapping.as_ref().filter(|_| self.is_in_memory);
        mapping
            .is_some_and(|it| it.try_lock().is_ok_and(|_held| self.write_at(data, offset).is_ok()))
    }

    fn prefetch(&self, offset: u64, len: u64) {
        if self.mapping.is_some() {
            self.prefetcher.prefetch(offset as usize, len as usize);
        }
    }
}

fn explain(error: Errno) -> io::Error {
    let problem = match error {
        Errno::BUSY => "it is mounted or otherwise in use; `lsblk` and `fuser -v` show by what",
        Errno::MFILE => "too many files are open; raise `ulimit -n`",
        _ => return error.into(),
    };
    io::Error::new(error.kind(), problem)
}

fn random_identity() -> io::Result<u64> {
    // Not from the adapter's runtime, whose numbers may repeat with a seed.
    Ok(Runtime::system().unique_id()? as u64)
}

fn track(path: &Path, file: &File) -> Writeback {
    let folder = record_folder();
    Writeback::tracked(file, &folder).unwrap_or_else(|error| {
        tracing::warn!(
            "no record of {path:?} can be kept in {folder:?} ({error}), so after a restart \
             initiators must take unflushed writes for lost; name a private directory in \
             FERRIB_RUN_DIR"
        );
        Writeback::untracked()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn identity_follows_the_file_and_not_its_name() {
        let folder = tempfile::tempdir().unwrap();
        let [a, b, c] = ["a", "b", "c"].map(|name| folder.path().join(name));
        let identity = |path| FileBackend::open(path).unwrap().identity();
        fs::write(&a, [1; 512]).unwrap();
        let first = identity(&a);
        FileBackend::open(&a).unwrap().write_at(&[2; 512], 0).unwrap();
        assert_eq!(identity(&a), first);
        fs::copy(&a, &b).unwrap();
        fs::rename(&a, &c).unwrap();
        fs::rename(&b, &a).unwrap();
        assert_ne!(identity(&a), first);
        assert_eq!(FileBackend::open(&a).unwrap().with_identity(first).identity(), first);
    }

    #[test]
    fn a_truncated_file_yields_errors_and_never_zeros() {
        const SIZE: u64 = 1 << 20;
        let image = tempfile::NamedTempFile::new().unwrap();
        fs::write(&image, vec![7; SIZE as usize]).unwrap();
        let backend = FileBackend::open(&image).unwrap().mapped();
        let mut block = [0; 512];
        assert!(backend.try_read_at(&mut block, SIZE / 2) && block == [7; 512]);

        image.as_file().set_len(1024).unwrap();
        for offset in [1024, SIZE / 2, SIZE - 512] {
            assert!(!backend.try_read_at(&mut block, offset), "at {offset}");
            assert!(backend.read_at(&mut block, offset).is_err());
            assert!(backend.write_at(&block, offset).is_err());
        }

        fs::write(&image, vec![9; SIZE as usize]).unwrap();
        assert!(backend.try_read_at(&mut block, SIZE / 2) && block == [9; 512]);
    }

    #[test]
    fn a_renamed_file_takes_writes_and_a_replaced_or_deleted_one_none() {
        for replace in [false, true] {
            let folder = tempfile::tempdir().unwrap();
            let [a, b] = ["a", "b"].map(|name| folder.path().join(name));
            fs::write(&a, [1; 512]).unwrap();
            let backend = FileBackend::open(&a).unwrap();
            fs::rename(&a, &b).unwrap();
            fs::write(&a, [2; 512]).unwrap();
            backend.write_at(&[3; 512], 0).unwrap();
            backend.flush().unwrap();
            assert_eq!(fs::read(&b).unwrap(), [3; 512]);

            if replace { fs::rename(&a, &b) } else { fs::remove_file(&b) }.unwrap();
            for result in [backend.write_at(&[4; 512], 0), backend.discard(0, 512), backend.flush()]
            {
                assert!(result.unwrap_err().to_string().contains("deleted or replaced"));
            }
            let mut block = [0; 512];
            backend.read_at(&mut block, 0).unwrap();
            assert_eq!(block, [3; 512]);
        }
    }

    /// A memfd is a file on tmpfs, with no name.
    fn on_tmpfs(size: usize) -> (File, FileBackend) {
        let memory = rustix::fs::memfd_create("disk", rustix::fs::MemfdFlags::CLOEXEC).unwrap();
        let path = format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(&memory));
        let memory = File::from(memory);
        memory.set_len(size as u64).unwrap();
        (memory, FileBackend::open(path).unwrap().mapped())
    }

    #[test]
    fn written_zeros_are_read_from_the_mapping() {
        const SIZE: usize = 4 << 20;
        let (_, backend) = on_tmpfs(SIZE + 4096);
        backend.write_at(&vec![0; SIZE + 4096], 0).unwrap();
        for offset in (0..SIZE as u64).step_by(4096) {
            assert!(backend.try_read_at(&mut [1; 4096], offset), "at {offset}");
        }
    }

    #[test]
    fn a_write_to_memory_is_made_at_once_unless_a_hole_is_being_made_or_it_would_fail() {
        let (memory, backend) = on_tmpfs(8192);
        let mut block = [0; 512];
        assert!(backend.try_write_at(&[7; 512], 4096));
        memory.read_exact_at(&mut block, 4096).unwrap();
        assert_eq!(block, [7; 512]);
        let punching = backend.mapping.as_ref().unwrap().lock();
        assert!(!backend.try_write_at(&block, 0));
        drop(punching);
        memory.set_len(512).unwrap();
        assert!(!backend.try_write_at(&block, 4096));
    }

    /// The search holds the file's lock, for which a write would wait on the thread that serves all.
    #[test]
    fn a_search_for_holes_in_memory_takes_turns_with_writes_that_cannot_wait() {
        const PAGE: u64 = 64 << 10;
        let (_, backend) = on_tmpfs(3 * PAGE as usize);
        for offset in [0, 2 * PAGE] {
            backend.write_at(&vec![7; PAGE as usize], offset).unwrap();
        }
        let writing = backend.mapping.as_ref().unwrap().lock();
        std::thread::scope(|scope| {
            let search = scope.spawn(|| backend.next_hole(0).unwrap());
            std::thread::sleep(std::time::Duration::from_millis(50));
            let has_waited = !search.is_finished();
            drop(writing);
            assert!(has_waited);
            assert_eq!(search.join().unwrap(), Some(PAGE..2 * PAGE));
        });
    }

    #[test]
    fn reading_fills_no_hole() {
        const SIZE: usize = 4 << 20;
        let (memory, backend) = on_tmpfs(SIZE);
        let blocks_after_reading = || {
            let before = memory.metadata().unwrap().blocks();
            for offset in (0..SIZE as u64).step_by(4096) {
                if !backend.try_read_at(&mut [0; 4096], offset) {
                    backend.read_at(&mut [0; 4096], offset).unwrap();
                }
            }
            assert_eq!(memory.metadata().unwrap().blocks(), before);
            before
        };
        backend.write_at(&[0; 4096], 0).unwrap();
        blocks_after_reading();
        backend.write_at(&vec![1; SIZE], 0).unwrap();
        assert!(blocks_after_reading() > 0 && backend.try_read_at(&mut [0; 512], 0));
        backend.discard(0, SIZE as u64).unwrap();
        assert_eq!(blocks_after_reading(), 0);
    }

    #[test]
    fn a_missing_file_or_a_folder_is_refused() {
        let missing = FileBackend::open("/nowhere/disk.img").unwrap_err();
        assert_eq!(missing.io_error().unwrap().kind(), io::ErrorKind::NotFound);
        let error = FileBackend::open("/").unwrap_err().to_string();
        assert!(error.contains("\"/\"") && error.contains("neither a file"), "{error}");
    }
}
