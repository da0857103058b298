//! A file that has been looked up.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use crate::compound::{Request, Verifier};
use crate::{Attributes, Cause, lock};

/// A server's file or directory. It stays the same one when it is renamed or the server reboots.
///
/// It holds nothing open. Clones share what is known of uncommitted writes.
#[derive(Clone, Debug)]
pub struct File(Arc<Inner>);

#[derive(Debug)]
struct Inner {
    handle: Vec<u8>,
    path: PathBuf,
    attributes: Attributes,
    cache: Mutex<Cache>,
}

/// What the server has of this file in memory alone.
#[derive(Debug, Default)]
struct Cache {
    verifier: Option<Verifier>,
    writes: u64,
    is_lost: bool,
}

impl File {
    pub(crate) fn new(path: &Path, (handle, attributes): (Vec<u8>, Attributes)) -> Self {
        Self(Arc::new(Inner { handle, path: path.into(), attributes, cache: Mutex::default() }))
    }

    /// The path that it was found by.
    pub fn path(&self) -> &Path {
        &self.0.path
    }

    /// Its attributes when it was found.
    pub fn attributes(&self) -> &Attributes {
        &self.0.attributes
    }

    /// The server's name for it. Equal handles of one server name the same file.
    pub fn handle(&self) -> &[u8] {
        &self.0.handle
    }

    pub(crate) fn request(&self) -> Request {
        Request::at(Some(self.handle()))
    }

    pub(crate) fn note_uncommitted(&self, verifier: Verifier) {
        let mut cache = lock(&self.0.cache);
        cache.writes += 1;
        cache.is_lost |= cache.verifier.replace(verifier).is_some_and(|old| old != verifier);
    }

    /// How many writes have been noted.
    pub(crate) fn writes(&self) -> u64 {
        lock(&self.0.cache).writes
    }

    /// Judges a COMMIT that was sent after this many `writes`. A loss is never forgotten, so that
    /// it cannot be reported to one caller and hidden from another.
    pub(crate) fn note_commit(&self, writes: u64, verifier: Verifier) -> Result<(), Cause> {
        let mut cache = lock(&self.0.cache);
        cache.is_lost |= cache.verifier.is_some_and(|old| old != verifier);
        if cache.writes == writes {
            cache.verifier = None;
        }
        if cache.is_lost { Err(Cause::WritesLost) } else { Ok(()) }
    }
}
