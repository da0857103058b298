//! Keeps the numbers of two descriptors, so that a program at its limit can still clean up.

use std::ffi::c_int;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicI32, AtomicU64};

use crate::call::Owned;
use crate::errno::{EMFILE, check};
use crate::{files, sys};

/// The sockets that hold the numbers. A cookie, or else 0, tells one from what the program has put
/// in its place.
static HELD: [(AtomicI32, AtomicU64); 2] = [const { (AtomicI32::new(0), AtomicU64::new(0)) }; _];
/// The process in which a thread is using or refilling the reserve, or 0.
static USER: AtomicI32 = AtomicI32::new(0);

/// Runs `work` on a new pair of sockets, which it must close.
pub fn with_pair<T>(work: impl FnOnce([Owned; 2]) -> Result<T, c_int>) -> Result<T, c_int> {
    match new_pair() {
        Err(EMFILE) => refilling(|| {
            release();
            work(new_pair()?)
        }),
        pair => work(pair?),
    }
}

pub fn fill() {
    refilling(|| ());
}

fn new_pair() -> Result<[Owned; 2], c_int> {
    let mut pair = [-1; 2];
    check(sys::socketpair(sys::AF_UNIX, sys::SOCK_SEQPACKET | sys::O_CLOEXEC, 0, &mut pair))?;
    Ok(pair.map(Owned))
}

fn release() {
    for (fd, cookie) in &HELD {
        let fd = fd.load(Relaxed);
        if files::cookie(fd) == Some(cookie.swap(0, Relaxed)) {
            drop(Owned(fd));
        }
    }
}

/// Runs `work` while no other thread touches the reserve, and then makes that whole.
fn refilling<T>(work: impl FnOnce() -> T) -> T {
    // A child does not wait for its parent's thread.
    let process = sys::getpid();
    while USER.swap(process, Acquire) == process {
        std::thread::yield_now();
    }
    let outcome = work();
    release();
    for ((fd, cookie), socket) in HELD.iter().zip(new_pair().into_iter().flatten()) {
        cookie.store(files::cookie(socket.0).unwrap_or(0), Relaxed);
        fd.store(socket.keep(), Relaxed);
    }
    USER.store(0, Release);
    outcome
}
