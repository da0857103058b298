//! The device files that the program has open, and the C library's functions that use them.
//!
//! Each is a socket, so closing, polling and inheriting it need no help. Nor does `ioctl`: a socket
//! refuses RDMA's with ENOTTY, and rdma-core then sends every command by `write`.

use std::ffi::{c_int, c_void};
use std::ptr::with_exposed_provenance_mut;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI32, AtomicPtr, AtomicU8, AtomicU64, AtomicUsize};

use crate::call::{NO_DATA, call, connect};
use crate::errno::{self, EACCES, EAGAIN, EINVAL, EMFILE, ENODEV, report};
use crate::protocol::{self, Doorbells};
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
/// All that was ever registered lies between these two addresses.
static REGISTERED: [AtomicU64; 2] = [AtomicU64::new(u64::MAX), AtomicU64::new(0)];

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

fn cookie(fd: c_int) -> Option<u64> {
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

type Mmap = unsafe extern "C" fn(*mut c_void, usize, c_int, c_int, c_int, i64) -> *mut c_void;

pub fn next_mmap() -> Mmap {
    // SAFETY: that is `mmap`'s type.
    unsafe { next!(mmap: Mmap) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn mmap(
    start: *mut c_void,
    len: usize,
    access: c_int,
    flags: c_int,
    fd: c_int,
    offset: i64,
) -> *mut c_void {
    if flags & sys::MAP_ANONYMOUS == 0 && find(fd).is_some() {
        let mapped = call(fd, protocol::MMAP, [offset as u64, len as u64], NO_DATA);
        return with_exposed_provenance_mut(report(mapped.map(|at| at as isize)) as usize);
    }
    if flags & sys::MAP_FIXED != 0 {
        announce_unmapping(start.addr(), len);
    }
    // SAFETY: the arguments are the caller's.
    unsafe { next_mmap()(start, len, access, flags, fd, offset) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn mmap64(
    start: *mut c_void,
    len: usize,
    access: c_int,
    flags: c_int,
    fd: c_int,
    offset: i64,
) -> *mut c_void {
    // SAFETY: with 64 bits the two are the same.
    unsafe { mmap(start, len, access, flags, fd, offset) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn munmap(start: *mut c_void, len: usize) -> c_int {
    announce_unmapping(start.addr(), len);
    // SAFETY: that is `munmap`'s type, and the arguments are its caller's.
    unsafe { next!(munmap: unsafe extern "C" fn(*mut c_void, usize) -> c_int)(start, len) }
}

/// Its last argument is variable, which both architectures pass like a fixed one.
#[unsafe(no_mangle)]
unsafe extern "C" fn mremap(
    start: *mut c_void,
    len: usize,
    new_len: usize,
    flags: c_int,
    to: *mut c_void,
) -> *mut c_void {
    const MAY_MOVE: c_int = 1;
    const FIXED: c_int = 2;
    if flags & FIXED != 0 {
        announce_unmapping(to.addr(), new_len);
    }
    let may_move = flags & MAY_MOVE != 0 && (new_len > len || flags != MAY_MOVE);
    let staying = if may_move { 0 } else { new_len.next_multiple_of(4096).min(len) };
    announce_unmapping(start.addr().wrapping_add(staying), len - staying);
    type Mremap = unsafe extern "C" fn(*mut c_void, usize, usize, c_int, ...) -> *mut c_void;
    // SAFETY: that is `mremap`'s type, and the arguments are its caller's.
    unsafe { next!(mremap: Mremap)(start, len, new_len, flags, to) }
}

/// Notes that the adapter reaches these pages by their addresses, and so must hear when they go.
pub fn note_registered(address: u64, len: u64) {
    REGISTERED[0].fetch_min(address, Relaxed);
    REGISTERED[1].fetch_max(address.saturating_add(len), Relaxed);
}

/// Keeps the adapter out of whatever comes to lie at these addresses.
fn announce_unmapping(address: usize, len: usize) {
    let (address, len) = (address as u64, len as u64);
    let [lowest, end] = REGISTERED.each_ref().map(|edge| edge.load(Relaxed));
    if len == 0 || address >= end || address.saturating_add(len) <= lowest {
        return;
    }
    for fd in 0..VERBS_END.load(Relaxed) as c_int {
        let is_verbs = entry(fd).is_some_and(|file| file.is(protocol::VERBS));
        if is_verbs && find(fd).is_some_and(File::is_ours) {
            _ = call(fd, protocol::MUNMAP, [address, len], NO_DATA);
        }
    }
}
