//! A raw image, or a block device, as a LUN's storage.

use std::fs::{self, File, TryLockError};
use std::io::{self, Seek, SeekFrom};
use std::os::unix::fs::{FileExt, FileTypeExt};
use std::path::Path;
use std::sync::Mutex;

use rustix::fs::{FallocateFlags, Mode, OFlags};
use rustix::io::Errno;

use super::Backend;
use super::identity::identify;
use super::mapping::Mapping;
use super::writeback::{Writeback, record_folder};
use crate::Error;

/// Serves a file or a block device, byte for byte.
///
/// A file's identity comes from its inode and the time it was created, so it survives a rename
/// and a copy has another. A block device's comes from its WWID or UUID, where it has one.
#[derive(Debug)]
pub struct FileBackend {
    /// Before `file`, so that it is dropped while the file is still locked.
    writeback: Writeback,
    file: File,
    size: u64,
    identity: u64,
    read_only: bool,
    is_device: bool,
    mapping: Option<Mutex<Mapping>>,
}

impl FileBackend {
    /// Opens an existing file, or a block device that is not mounted, to be read and written.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, Error> {
        Self::open_as(path.as_ref(), false)
    }

    /// Opens a file or a block device that initiators may only read.
    pub fn open_read_only(path: impl AsRef<Path>) -> Result<Self, Error> {
        Self::open_as(path.as_ref(), true)
    }

    fn open_as(path: &Path, read_only: bool) -> Result<Self, Error> {
        Self::try_open(path, read_only)
            .map_err(|cause| Error::File { path: path.into(), cause: cause.into() })
    }

    fn try_open(path: &Path, read_only: bool) -> io::Result<Self> {
        let kind = fs::metadata(path)?.file_type();
        let is_device = kind.is_block_device();
        let access = match read_only {
            _ if !is_device && !kind.is_file() => {
                return Err(io::Error::other("it is neither a file nor a block device"));
            }
            true => OFlags::RDONLY,
            false if is_device => OFlags::RDWR | OFlags::EXCL,
            false => OFlags::RDWR,
        };
        let mut file = File::from(rustix::fs::open(path, access | OFlags::CLOEXEC, Mode::empty())?);
        if !read_only && matches!(file.try_lock(), Err(TryLockError::WouldBlock)) {
            tracing::warn!(
                "{path:?} is already being served. A LUN reset here cannot stop writes there, so \
                 give all paths to one disk to one target"
            );
        }
        let (size, identity) = (file.seek(SeekFrom::End(0))?, identify(path, &file.metadata()?)?);
        let writeback = if read_only { Writeback::untracked() } else { track(path, &file) };
        Ok(Self { file, size, identity, read_only, is_device, mapping: None, writeback })
    }

    /// Serves reads that hit the page cache from a mapping of the file, with no system call.
    ///
    /// This installs a handler for SIGBUS, once for the process, so that a file which shrinks or
    /// fails still only yields errors. Faults elsewhere go on to the handler that was there before.
    /// A file that cannot be mapped is served as before.
    #[must_use]
    pub fn mapped(mut self) -> Self {
        match Mapping::new(&self.file, self.size) {
            Ok(mapping) => self.mapping = Some(Mutex::new(mapping)),
            Err(error) => tracing::debug!("a LUN's file cannot be mapped: {error}"),
        }
        self
    }

    /// Replaces the [identity](Backend::identity), as for a disk that moves between hosts.
    #[must_use]
    pub fn with_identity(self, identity: u64) -> Self {
        Self { identity, ..self }
    }
}

impl Backend for FileBackend {
    fn size(&self) -> u64 {
        self.size
    }

    fn identity(&self) -> u64 {
        self.identity
    }

    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        self.file.read_exact_at(buffer, offset)
    }

    fn write_at(&self, data: &[u8], offset: u64) -> io::Result<()> {
        // Growing a truncated file again would make the blocks that it lost read as zeros.
        if !self.is_device && self.file.metadata()?.len() < offset + data.len() as u64 {
            return Err(io::Error::new(
                io::ErrorKind::UnexpectedEof,
                "the file has been truncated",
            ));
        }
        self.file.write_all_at(data, offset).inspect(|()| self.writeback.note_write())
    }

    fn flush(&self) -> io::Result<()> {
        self.writeback.flush(|| self.file.sync_data())
    }

    fn write_verifier(&self) -> Option<u128> {
        self.writeback.verifier()
    }

    fn discard(&self, offset: u64, len: u64) -> io::Result<()> {
        let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        match rustix::fs::fallocate(&self.file, punch, offset, len) {
            // The storage has no holes, or none so small; and unmapping is only a hint.
            Ok(()) | Err(Errno::OPNOTSUPP | Errno::INVAL) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }

    fn is_read_only(&self) -> bool {
        self.read_only
    }

    fn try_read_at(&self, buffer: &mut [u8], offset: u64) -> bool {
        let mapping = self.mapping.as_ref().and_then(|mapping| mapping.try_lock().ok());
        mapping.is_some_and(|mut mapping| mapping.read(&self.file, buffer, offset))
    }

    fn prefetch(&self, offset: u64, len: u64) {
        if let Some(mapping) = self.mapping.as_ref().and_then(|mapping| mapping.try_lock().ok()) {
            mapping.prefetch(offset as usize, len as usize);
        }
    }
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
    fn a_missing_file_or_a_folder_is_refused() {
        let missing = FileBackend::open("/nowhere/disk.img").unwrap_err();
        assert_eq!(missing.io_error().unwrap().kind(), io::ErrorKind::NotFound);
        let error = FileBackend::open("/").unwrap_err().to_string();
        assert!(error.contains("\"/\"") && error.contains("neither a file"), "{error}");
    }
}
