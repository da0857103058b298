//! Directories that only this user can enter.

use std::fmt::Display;
use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use rustix::process::geteuid;

const VARIABLE: &str = "FERRIB_RUN_DIR";

/// What is wrong with the run directory, or with a path in it.
#[derive(Debug, thiserror::Error)]
#[error("{path} {problem}. Name a private directory in {VARIABLE}, the same for every process")]
pub struct RunDirectoryError {
    path: PathBuf,
    problem: String,
}

impl RunDirectoryError {
    /// `problem` continues a sentence that starts with `path`.
    pub fn new(path: PathBuf, problem: impl Display) -> Self {
        Self { path, problem: problem.to_string() }
    }
}

/// The directory of this user's sockets, which nobody else can enter. It is made if need be.
pub fn run_directory() -> Result<PathBuf, RunDirectoryError> {
    let path = run_directory_path();
    match make_private(&path) {
        Ok(()) => Ok(path),
        Err(problem) => Err(RunDirectoryError::new(path, problem)),
    }
}

/// Where the run directory is, whether or not it exists.
///
/// It does not depend on `TMPDIR`, `HOME` or `XDG_RUNTIME_DIR`, which differ between one user's
/// processes.
pub fn run_directory_path() -> PathBuf {
    chosen_run_directory().unwrap_or_else(|| {
        let read_only = rustix::fs::access("/tmp", rustix::fs::Access::WRITE_OK).is_err();
        format!("{}/ferrib-{}", if read_only { "/dev/shm" } else { "/tmp" }, outer_uid()).into()
    })
}

/// The directory that `FERRIB_RUN_DIR` names, if it is set.
pub fn chosen_run_directory() -> Option<PathBuf> {
    std::env::var_os(VARIABLE).filter(|path| !path.is_empty()).map(PathBuf::from)
}

/// Fails unless `path` is a directory, and no link to one, that only this user can enter.
///
/// The error continues a sentence that starts with the path, as in "belongs to user 7".
pub fn check_private(path: &Path) -> Result<(), String> {
    let found = fs::symlink_metadata(path).map_err(|error| format!("cannot be read: {error}"))?;
    if !found.is_dir() {
        Err("is not a directory".into())
    } else if found.uid() != geteuid().as_raw() {
        Err(format!("belongs to user {}", found.uid()))
    } else if found.mode() & 0o077 != 0 {
        Err(format!("is open to other users (mode {:o}, not 700)", found.mode() & 0o777))
    } else {
        Ok(())
    }
}

fn make_private(path: &Path) -> Result<(), String> {
    match DirBuilder::new().mode(0o700).create(path) {
        Err(error) if error.kind() != io::ErrorKind::AlreadyExists => {
            Err(format!("cannot be made: {error}"))
        }
        _ => check_private(path),
    }
}

/// Who this user is outside its user namespace, so that `unshare -rn` finds the same sockets.
fn outer_uid() -> u64 {
    let uid = u64::from(geteuid().as_raw());
    let map = fs::read_to_string("/proc/self/uid_map").unwrap_or_default();
    let outer = map.lines().find_map(|line| {
        let mut fields = line.split_whitespace().map(|field| field.parse::<u64>().ok());
        let (inside, outside, count) = (fields.next()??, fields.next()??, fields.next()??);
        uid.checked_sub(inside).filter(|offset| *offset < count).map(|offset| outside + offset)
    });
    outer.unwrap_or(uid)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[test]
    fn a_directory_that_others_can_enter_or_redirect_is_refused() {
        let parent = tempfile::tempdir().unwrap();
        let path = parent.path().join("run");
        assert_eq!(make_private(&path), Ok(()));

        let link = parent.path().join("link");
        std::os::unix::fs::symlink(&path, &link).unwrap();
        assert_eq!(make_private(&link), Err("is not a directory".into()));

        fs::set_permissions(&path, fs::Permissions::from_mode(0o755)).unwrap();
        assert!(make_private(&path).unwrap_err().contains("mode 755"));
    }
}
