//! Files that must not outlive their command, even if a signal ends the process without it.

use std::fs;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use ferrib::verbs::lock;

static ALL: Mutex<Vec<Entry>> = Mutex::new(Vec::new());

#[derive(Clone, PartialEq)]
struct Entry {
    path: PathBuf,
    /// Its device and inode. Another file that has taken its name is left alone.
    identity: (u64, u64),
}

impl Entry {
    fn remove(&self) {
        let Ok(found) = fs::symlink_metadata(&self.path) else { return };
        if (found.dev(), found.ino()) == self.identity {
            _ = if found.is_dir() {
                fs::remove_dir_all(&self.path)
            } else {
                fs::remove_file(&self.path)
            };
        }
    }
}

/// A file, socket or folder that is removed when this is dropped.
pub struct Temporary(Entry);

impl Temporary {
    /// Takes charge of what `create` makes. It returns that thing's path, and must not block.
    pub fn create<T>(create: impl FnOnce() -> io::Result<(T, PathBuf)>) -> io::Result<(T, Self)> {
        let mut all = lock(&ALL);
        let (made, path) = create()?;
        let found = fs::symlink_metadata(&path)?;
        let entry =
            Entry { path: std::path::absolute(path)?, identity: (found.dev(), found.ino()) };
        all.push(entry.clone());
        Ok((made, Self(entry)))
    }

    pub fn path(&self) -> &Path {
        &self.0.path
    }

    /// Leaves it where it is.
    pub fn keep(self) -> PathBuf {
        lock(&ALL).retain(|entry| *entry != self.0);
        self.0.path.clone()
    }
}

impl Drop for Temporary {
    fn drop(&mut self) {
        if lock(&ALL).contains(&self.0) {
            self.0.remove();
            lock(&ALL).retain(|entry| *entry != self.0);
        }
    }
}

/// Removes them all, and keeps any more from being made. The process must end next.
pub(super) fn remove_all() {
    let all = lock(&ALL);
    all.iter().for_each(Entry::remove);
    std::mem::forget(all);
}
