//! The C library's functions and constants, as on x86-64 and arm64.

use std::ffi::{CStr, c_char, c_int, c_ulong, c_void};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicPtr, Ordering};

pub const AF_UNIX: c_int = 1;
pub const SOCK_SEQPACKET: c_int = 5;
pub const O_NONBLOCK: c_int = 0o4000;
pub const O_CLOEXEC: c_int = 0o200_0000;
pub const SOL_SOCKET: c_int = 1;
pub const SCM_RIGHTS: c_int = 1;
pub const SO_COOKIE: c_int = 57;
pub const MSG_PEEK: c_int = 2;
pub const MSG_CTRUNC: c_int = 8;
pub const MSG_NOSIGNAL: c_int = 0x4000;
pub const MSG_CMSG_CLOEXEC: c_int = 0x4000_0000;
pub const PROT_READ_WRITE: c_int = 3;
pub const MAP_SHARED: c_int = 1;
pub const MAP_PRIVATE: c_int = 2;
pub const MAP_FIXED: c_int = 0x10;
pub const MAP_ANONYMOUS: c_int = 0x20;
pub const MAP_FAILED: *mut c_void = usize::MAX as _;
pub const MADV_DONTFORK: c_int = 10;
pub const MADV_POPULATE_READ: c_int = 22;
pub const MADV_POPULATE_WRITE: c_int = 23;
pub const MREMAP_MAYMOVE: c_int = 1;
pub const MREMAP_FIXED: c_int = 2;
pub const SHUT_RDWR: c_int = 2;
pub const SIG_SETMASK: c_int = 2;
pub const PTHREAD_CANCEL_DISABLE: c_int = 1;

const RTLD_NEXT: *mut c_void = usize::MAX as _;

#[repr(C)]
pub struct IoVec(pub *const u8, pub usize);

#[repr(C)]
pub struct MessageHeader {
    pub name: [usize; 2],
    pub parts: *const IoVec,
    pub part_count: usize,
    pub control: *mut Rights,
    pub control_len: usize,
    pub flags: c_int,
}

/// A control message that carries one descriptor.
#[repr(C)]
#[derive(Default)]
pub struct Rights {
    pub len: usize,
    pub level: c_int,
    pub kind: c_int,
    pub fd: c_int,
}

/// `sigset_t`.
pub type Signals = [u64; 16];

#[repr(C)]
pub struct UnixAddress {
    pub family: u16,
    pub path: [u8; 108],
}

unsafe extern "C" {
    /// It fills in a `Dl_info`, which starts with the path of a library.
    safe fn dladdr(address: *const c_void, info: &mut [*const c_char; 4]) -> c_int;
    fn dlsym(handle: *mut c_void, name: *const c_char) -> *mut c_void;
    fn getenv(name: *const c_char) -> *const c_char;
    pub fn connect(fd: c_int, address: *const UnixAddress, len: u32) -> c_int;
    pub fn close(fd: c_int) -> c_int;
    pub safe fn getpagesize() -> c_int;
    pub safe fn getpid() -> c_int;
    pub fn getsockopt(fd: c_int, level: c_int, name: c_int, to: *mut u64, len: *mut u32) -> c_int;
    pub fn ioctl(fd: c_int, request: c_ulong, ...) -> c_int;
    pub fn madvise(start: *mut c_void, len: usize, advice: c_int) -> c_int;
    pub safe fn pthread_setcancelstate(state: c_int, old: &mut c_int) -> c_int;
    pub safe fn pthread_sigmask(how: c_int, new: &Signals, old: &mut Signals) -> c_int;
    pub fn recv(fd: c_int, to: *mut u8, len: usize, flags: c_int) -> isize;
    pub fn recvmsg(fd: c_int, message: *mut MessageHeader, flags: c_int) -> isize;
    pub fn sendmsg(fd: c_int, message: *const MessageHeader, flags: c_int) -> isize;
    pub safe fn shutdown(fd: c_int, how: c_int) -> c_int;
    pub safe fn socketpair(
        domain: c_int,
        kind: c_int,
        protocol: c_int,
        fds: &mut [c_int; 2],
    ) -> c_int;
}

/// The next definition of the function `name`, which ends in a NUL. `found` remembers it.
#[inline]
pub fn next(found: &AtomicPtr<c_void>, name: &str) -> *mut c_void {
    let mut function = found.load(Ordering::Relaxed);
    if function.is_null() {
        // SAFETY: the name is a C string.
        function = unsafe { dlsym(RTLD_NEXT, name.as_ptr().cast()) };
        assert!(!function.is_null(), "the C library has no {name}");
        found.store(function, Ordering::Relaxed);
    }
    function
}

/// The loader's own copy of the path of the library that holds `address`.
pub fn object_path(address: *const c_void) -> Option<*const c_char> {
    let mut info = [std::ptr::null(); 4];
    (dladdr(address, &mut info) != 0 && !info[0].is_null()).then_some(info[0])
}

/// Whether `function` is glibc's own.
pub fn is_in_glibc(function: *const c_void) -> bool {
    // SAFETY: the name is a C string.
    let glibcs = unsafe { dlsym(RTLD_NEXT, c"gnu_get_libc_version".as_ptr()) };
    object_path(function).is_some_and(|it| Some(it) == object_path(glibcs))
}

/// Loading fills this in, since the program may clear its environment or write over it.
static DIRECTORY: OnceLock<Vec<u8>> = OnceLock::new();

pub fn note_owners_directory() {
    _ = owners_directory().map(|directory| DIRECTORY.set(directory.to_vec()));
}

/// The owner's directory, if the program runs under one.
pub fn owners_directory() -> Option<&'static [u8]> {
    if let Some(directory) = DIRECTORY.get() {
        return Some(directory);
    }
    let name = join::<32>(&[crate::protocol::DIRECTORY.as_bytes()])?;
    // SAFETY: the name is a C string, and so is a value, which the C library never frees.
    unsafe { getenv(name.as_ptr().cast()).as_ref().map(|value| CStr::from_ptr(value).to_bytes()) }
}

/// A C string of these parts, if it fits in `N` bytes.
pub fn join<const N: usize>(parts: &[&[u8]]) -> Option<[u8; N]> {
    let mut joined = [0; N];
    let mut rest = &mut joined[..N - 1];
    for part in parts {
        rest.split_off_mut(..part.len())?.copy_from_slice(part);
    }
    Some(joined)
}
