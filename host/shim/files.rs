//! The device files that the program has open, and the C library's functions that use them.
//!
//! Each is a socket, so closing, polling and inheriting it need no help. Nor does `ioctl`: a socket
//! refuses RDMA's with ENOTTY, and rdma-core then sends every command by `write`.

use std::ffi::c_int;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI32, AtomicPtr, AtomicU8, AtomicU64, AtomicUsize};

use crate::call::{NO_DATA, call, connect};
use crate::doorbells::Doorbells;
use crate::errno::{self, EACCES, EAGAIN, EINVAL, EMFILE, ENODEV, report};
use crate::protocol;
use crate::sys::{self, IoVec};

/// What is known of a descriptor that has been a device file.
pub struct File {
    /// The socket's cookie, which tells it from whatever has its number after it is closed.
    cookie: AtomicU64,
    opener: AtomicI32,
    device: AtomicU8,
    pub doorbells: AtomicPtr<Doorbells>,
}

/// By descriptor. Only the pages in use take up memory.
static FILES: [File; 1 << 16] = [const {
    File {
        cookie: AtomicU64::new(0),
        opener: AtomicI32::new(0),
        device: AtomicU8::new(0),
        doorbells: AtomicPtr::new(std::ptr::null_mut()),
    }
}; _];
/// No verbs file has had this number or a higher one.
static VERBS_END: AtomicUsize = AtomicUsize::new(0);

/// The entry of `fd`, whether or not that is a device file now.
#[inline]
pub fn entry(fd: c_int) -> Option<&'static File> {
    FILES.get(usize::try_from(fd).ok()?)
}

/// The entry of `fd`, if that is a device file.
#[inline]
pub fn find(fd: c_int) -> Option<&'static File> {
    entry(fd).filter(|file| match file.cookie.load(Relaxed) {
        0 => false,
        known => cookie(fd) == Some(known),
    })
}

pub fn cookie(fd: c_int) -> Option<u64> {
    let earlier_error = errno::get();
    let mut cookie = 0;
    // SAFETY: the option is 8 bytes long.
    let status =
        unsafe { sys::getsockopt(fd, sys::SOL_SOCKET, sys::SO_COOKIE, &mut cookie, &mut 8) };
    errno::set(earlier_error);
    (status == 0).then_some(cookie)
}

/// Opens one of the owner's devices. Of `flags`, those for blocking and `exec` count.
pub fn open(device: u64, flags: c_int) -> Result<c_int, c_int> {
    let connection = connect(flags & (sys::O_CLOEXEC | sys::O_NONBLOCK))?;
    attach(connection.0, device)?;
    Ok(connection.keep())
}

fn attach(fd: c_int, device: u64) -> Result<(), c_int> {
    let file = entry(fd).ok_or(EMFILE)?;
    call(fd, protocol::OPEN, [protocol::VERSION.into(), device], NO_DATA)?;
    file.opener.store(sys::getpid(), Relaxed);
    file.device.store(device as u8, Relaxed);
    file.doorbells.store(std::ptr::null_mut(), Relaxed);
    file.cookie.store(cookie(fd).ok_or(ENODEV)?, Relaxed);
    if device == protocol::VERBS {
        VERBS_END.fetch_max(fd as usize + 1, Relaxed);
    }
    Ok(())
}

impl File {
    fn is(&self, device: u64) -> bool {
        u64::from(self.device.load(Relaxed)) == device
    }

    /// As with Linux's `write` interface, a child cannot command what its parent has opened.
    fn is_ours(&self) -> bool {
        self.opener.load(Relaxed) == sys::getpid()
    }
}

/// A thread may be cancelled in here, so it holds nothing that must be dropped.
#[unsafe(no_mangle)]
unsafe extern "C" fn write(fd: c_int, bytes: *const u8, len: usize) -> isize {
    let Some(file) = find(fd) else {
        // SAFETY: that is `write`'s type, and the arguments are its caller's.
        return unsafe {
            next!(write: unsafe extern "C" fn(c_int, *const u8, usize) -> isize)(fd, bytes, len)
        };
    };
    if !file.is_ours() || len > protocol::MAX_DATA {
        return report(Err(if file.is_ours() { EINVAL } else { EACCES }));
    }
    loop {
        let outcome = call(fd, protocol::WRITE, [], IoVec(bytes, len));
        if outcome != Err(EAGAIN) || !file.is(protocol::CM) {
            return report(outcome.map(|_| len as isize));
        }
        // There is no event. This waits for one as the kernel would: not if the file is
        // non-blocking, and until a signal or a cancellation.
        // SAFETY: the buffer has one byte.
        if unsafe { sys::recv(fd, &mut 0, 1, sys::MSG_PEEK) } < 0 {
            return -1;
        }
    }
}

/// The verbs files that this process has opened.
pub fn verbs_files() -> impl Iterator<Item = c_int> {
    (0..VERBS_END.load(Relaxed) as c_int).filter(|&fd| {
        let is_verbs = entry(fd).is_some_and(|file| file.is(protocol::VERBS));
        is_verbs && find(fd).is_some_and(File::is_ours)
    })
}
