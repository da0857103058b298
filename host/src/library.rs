//! Puts the preloaded library where programs can load it.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{MemfdFlags, StatVfsMountFlags, memfd_create, statvfs};

const SHIM: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/shim.so"));

/// The shared library that a program must have preloaded.
#[derive(Debug)]
pub struct Library {
    path: PathBuf,
    _in_memory: Option<File>,
}

impl Library {
    /// Writes it to `directory`, or keeps it in memory if it cannot be stored or loaded there.
    ///
    /// Memory is the second choice, since no program can open our descriptors once we are unreadable
    /// or have been given capabilities.
    pub fn place(directory: &Path) -> io::Result<Self> {
        let path = directory.join("ferrib-shim.so");
        let is_one_word = !path.as_os_str().as_bytes().iter().any(|byte| b" :$".contains(byte));
        let may_execute = !statvfs(directory)?.f_flag.contains(StatVfsMountFlags::NOEXEC);
        if is_one_word && may_execute && fs::write(&path, SHIM).is_ok() {
            return Ok(Self { path, _in_memory: None });
        }
        let mut file = File::from(memfd_create("ferrib-shim", MemfdFlags::CLOEXEC)?);
        file.write_all(SHIM)?;
        let path = format!("/proc/{}/fd/{}", std::process::id(), file.as_raw_fd()).into();
        Ok(Self { path, _in_memory: Some(file) })
    }

    /// What `LD_PRELOAD` must name.
    pub fn path(&self) -> &Path {
        &self.path
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_directory_that_ld_preload_cannot_name_is_not_used() {
        let directory = tempfile::Builder::new().prefix("two words").tempdir().unwrap();
        let library = Library::place(directory.path()).unwrap();
        assert!(library.path().starts_with("/proc"));
        assert!(fs::read(library.path()).unwrap() == SHIM);
    }
}
