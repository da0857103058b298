//! Memory, threads and descriptors, which a limit may deny. That is an error, and no reason to abort.

use std::io;
use std::thread::{Builder, JoinHandle};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// Enough for a thread that only waits and passes things on.
const SMALL_STACK: usize = 256 << 10;

/// A buffer of `len` zeros.
pub fn zeroed(len: usize) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    bytes.try_reserve_exact(len).map_err(|_| {
        let cure = "free some, or raise `ulimit -v`";
        io::Error::new(
            io::ErrorKind::OutOfMemory,
            format!("cannot get {len} bytes of memory; {cure}"),
        )
    })?;
    bytes.resize(len, 0);
    Ok(bytes)
}

/// Starts a thread with a small stack.
pub fn spawn<T: Send + 'static>(
    name: &str,
    work: impl FnOnce() -> T + Send + 'static,
) -> io::Result<JoinHandle<T>> {
    Builder::new().name(name.into()).stack_size(SMALL_STACK).spawn(work).map_err(no_thread)
}

/// Lets this process open as many files as it may. Programs that it starts later inherit that.
pub fn raise_file_limit() {
    let limit = getrlimit(Resource::Nofile);
    _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
}

/// Explains why a thread did not start.
pub fn no_thread(error: io::Error) -> io::Error {
    let cure = "free some memory, or raise `ulimit -v` and `ulimit -u`";
    io::Error::new(error.kind(), format!("cannot start a thread: {error}; {cure}"))
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_buffer_that_cannot_be_had_is_an_error() {
        let error = super::zeroed(isize::MAX as usize).unwrap_err();
        assert_eq!(error.kind(), std::io::ErrorKind::OutOfMemory);
    }
}
