//! Files that must not outlive their command, even if a signal ends the process without it.
//!
//! On a held adapter its owner knows them too, and so removes those of a process that is killed.

use std::fs;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use ferrib::verbs::internal::ipc::Connection;
use ferrib::verbs::lock;

use super::owners;

static ALL: Mutex<Vec<Entry>> = Mutex::new(Vec::new());

#[derive(Clone, PartialEq)]
struct Entry {
    path: PathBuf,
    /// Its device and inode. Another file that has taken its name is left alone.
    identity: (u64, u64),
    id: u64,
}

impl Entry {
    fn remove(&self) {
        ferrib_host::remove_if_same(&self.path, self.identity);
    }

    fn entrust_to(&self, owner: &Connection) {
        if let Err(error) = ferrib_host::remove_if_dead(owner, self.id, &self.path) {
            tracing::debug!("{} will stay if this process is killed: {error}", self.path.display());
        }
    }

    fn forget(&self) {
        lock(&ALL).retain(|entry| entry != self);
        owners::all().iter().for_each(|owner| ferrib_host::spare(owner, self.id));
    }
}

/// A file, socket or folder that is removed when this is dropped.
pub struct Temporary(Entry);

impl Temporary {
    /// Takes charge of what `create` makes. It returns that thing's path, and must not block.
    pub fn create<T>(create: impl FnOnce() -> io::Result<(T, PathBuf)>) -> io::Result<(T, Self)> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let mut all = lock(&ALL);
        let (made, path) = create()?;
        let found = fs::symlink_metadata(&path)?;
        let identity = (found.dev(), found.ino());
        let id = NEXT_ID.fetch_add(1, Ordering::Relaxed);
        let entry = Entry { path: std::path::absolute(path)?, identity, id };
        all.push(entry.clone());
        drop(all);
        owners::all().iter().for_each(|owner| entry.entrust_to(owner));
        Ok((made, Self(entry)))
    }

    pub fn path(&self) -> &Path {
        &self.0.path
    }

    /// Leaves it where it is.
    pub fn keep(self) -> PathBuf {
        self.0.forget();
        self.0.path.clone()
    }
}

impl Drop for Temporary {
    fn drop(&mut self) {
        if lock(&ALL).contains(&self.0) {
            self.0.remove();
            self.0.forget();
        }
    }
}

/// Tells `owner` of them all.
pub(super) fn entrust_to(owner: &Connection) {
    let all = lock(&ALL).clone();
    all.iter().for_each(|entry| entry.entrust_to(owner));
}

/// Removes them all, and keeps any more from being made. The process must end next.
pub(super) fn remove_all() {
    let all = lock(&ALL);
    all.iter().for_each(Entry::remove);
    std::mem::forget(all);
}
