//! A client's sockets and unfinished files, which are removed if it dies.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use ferrib_hca::ipc::check_limit;
use ferrib_verbs::{Error, Result};
use rustix::fs::{Mode, OFlags, fstat, openat};

const MAX_FILES: usize = 16;

/// By the client's name for each.
#[derive(Default)]
pub(super) struct Temporaries(BTreeMap<u64, Temporary>);

struct Temporary {
    /// The client may see other mounts than we do.
    directory: OwnedFd,
    name: OsString,
    /// Keeps its inode from being used again. Another file that has taken its name is left alone.
    file: OwnedFd,
}

impl Temporaries {
    pub fn add(&mut self, id: u64, directory: OwnedFd, name: Vec<u8>) -> Result<()> {
        check_limit(self.0.len(), MAX_FILES, "temporary files")?;
        let name = OsString::from_vec(name);
        if Path::new(&name).file_name() != Some(&name) {
            return Err(Error::invalid("that is no name of a file"));
        }
        let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let file = openat(&directory, &name, flags, Mode::empty()).map_err(Error::system)?;
        self.0.insert(id, Temporary { directory, name, file });
        Ok(())
    }

    pub fn spare(&mut self, id: u64) {
        self.0.remove(&id);
    }

    pub fn remove_all(&mut self) {
        for Temporary { directory, name, file } in std::mem::take(&mut self.0).into_values() {
            let path = PathBuf::from(format!("/proc/self/fd/{}", directory.as_raw_fd())).join(name);
            if let Ok(ours) = fstat(&file) {
                remove_if_same(&path, (ours.st_dev, ours.st_ino));
            }
        }
    }
}

/// Removes the file, socket or folder at `path`, if it has this device and inode.
pub fn remove_if_same(path: &Path, identity: (u64, u64)) {
    match fs::symlink_metadata(path) {
        Ok(found) if (found.dev(), found.ino()) != identity => {}
        Ok(found) if found.is_dir() => _ = fs::remove_dir_all(path),
        Ok(_) => _ = fs::remove_file(path),
        Err(_) => {}
    }
}
