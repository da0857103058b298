//! Leads the paths of RDMA devices, in `/sys` and `/dev`, to the owner's directory.
//!
//! Every process gets this, so another path costs a comparison and no system call. Nothing here
//! allocates or locks, since the caller may be an allocator or the child of a `fork`.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};

use crate::call::{call, connect};
use crate::errno::{self, report};
use crate::sys::IoVec;
use crate::{files, protocol, sys};

type Path = *const c_char;
/// A pointer that is only passed on.
type Any = *mut c_void;

/// The directories that the owner's has too, under the same names.
const DIRECTORIES: [&[u8]; 5] = [
    b"/sys/class/infiniband",
    b"/sys/class/infiniband_verbs",
    b"/sys/class/infiniband_mad",
    b"/sys/class/misc/rdma_cm",
    b"/dev/infiniband",
];
/// What the device files look like. The owner advertises its number.
const CHARACTER_DEVICE: &CStr = c"/dev/null";

/// The bytes of `path`, or none if it is null.
///
/// # Safety
///
/// `path` is null or a C string.
unsafe fn bytes<'a>(path: Path) -> &'a [u8] {
    // SAFETY: it is not null, so it is a C string.
    if path.is_null() { b"" } else { unsafe { CStr::from_ptr(path) }.to_bytes() }
}

fn is_owners(path: &[u8]) -> bool {
    let mut rests = DIRECTORIES.iter().filter_map(|directory| path.strip_prefix(*directory));
    rests.any(|rest| matches!(rest, [] | [b'/', ..])) || is_missing_scsi_hosts(path)
}

/// srptools looks there for the targets that are logged in, and lists none if the kernel has no SCSI.
fn is_missing_scsi_hosts(path: &[u8]) -> bool {
    const F_OK: c_int = 0;
    // SAFETY: that is `access`'s type, and the path is a C string.
    let exists = || unsafe {
        let access = next!(access: unsafe extern "C" fn(Path, c_int) -> c_int);
        access(c"/sys/class/scsi_host".as_ptr(), F_OK) == 0
    };
    path == b"/sys/class/scsi_host/" && !exists()
}

fn device(path: &[u8]) -> Option<u64> {
    match path {
        b"/dev/infiniband/uverbs0" => Some(protocol::VERBS),
        b"/dev/infiniband/rdma_cm" => Some(protocol::CM),
        _ => None,
    }
}

/// Calls `then` with the place where `path` really is, once the owner has brought that up to date.
/// `is_entered` says that the program may go on from there by relative paths.
///
/// # Safety
///
/// `path` is null or a C string.
#[inline]
unsafe fn lead<T>(path: Path, is_entered: bool, then: impl Fn(Path) -> T + Copy) -> T {
    /// Apart, so that only these paths need the stack for a copy.
    #[cold]
    #[inline(never)]
    fn lead_to_owner<T>(
        path: &[u8],
        is_entered: bool,
        then: impl Fn(Path) -> T + Copy,
    ) -> Option<T> {
        let directory = sys::owners_directory()?;
        if device(path).is_some() {
            return Some(then(CHARACTER_DEVICE.as_ptr()));
        }
        let led = sys::join::<1024>(&[directory, path])?;
        refresh(path, is_entered);
        Some(then(led.as_ptr().cast()))
    }

    // SAFETY: the caller promises the same.
    let named = unsafe { bytes(path) };
    let led = if is_owners(named) { lead_to_owner(named, is_entered, then) } else { None };
    led.unwrap_or_else(|| then(path))
}

/// If this fails, the program finds the file missing or as it was.
fn refresh(path: &[u8], is_entered: bool) {
    let earlier_error = errno::get();
    let mut cancellation = 0;
    sys::pthread_setcancelstate(sys::PTHREAD_CANCEL_DISABLE, &mut cancellation);
    if let Ok(connection) = connect(sys::O_CLOEXEC) {
        let path = IoVec(path.as_ptr(), path.len());
        _ = call(connection.0, protocol::REFRESH, [is_entered.into()], path);
    }
    sys::pthread_setcancelstate(cancellation, &mut 0);
    errno::set(earlier_error);
}

/// Defines functions that do what the C library's do, at the place where `path` really is.
macro_rules! leading {
    ($path:ident, $is_entered:literal: $([$($name:ident),+] $arguments:tt -> $result:ty;)*) => {
        $($(leading!(@one $path $is_entered $name $arguments $result);)+)*
    };
    (@one $path:ident $is_entered:literal $name:ident ($($argument:ident: $type:ty),*) $result:ty) => {
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) -> $result {
            // SAFETY: that is the function's type, and but for the path the arguments are its caller's.
            unsafe {
                let next = next!($name: unsafe extern "C" fn($($type),*) -> $result);
                lead($path, $is_entered, |$path| next($($argument),*))
            }
        }
    };
}

leading! { path, true:
    [chdir] (path: Path) -> c_int;
    [opendir, canonicalize_file_name] (path: Path) -> Any;
    [scandir, scandir64] (path: Path, to: Any, filter: Any, order: Any) -> c_int;
    [scandirat, scandirat64] (at: c_int, path: Path, to: Any, filter: Any, order: Any) -> c_int;
}

leading! { path, false:
    [stat, stat64, lstat, lstat64, statfs, statfs64, statvfs, statvfs64]
        (path: Path, to: Any) -> c_int;
    [__xstat, __xstat64, __lxstat, __lxstat64] (version: c_int, path: Path, to: Any) -> c_int;
    [fstatat, fstatat64] (at: c_int, path: Path, to: Any, flags: c_int) -> c_int;
    [__fxstatat, __fxstatat64]
        (version: c_int, at: c_int, path: Path, to: Any, flags: c_int) -> c_int;
    [statx] (at: c_int, path: Path, flags: c_int, mask: c_uint, to: Any) -> c_int;
    [access, eaccess, euidaccess] (path: Path, mode: c_int) -> c_int;
    [faccessat] (at: c_int, path: Path, mode: c_int, flags: c_int) -> c_int;
    [readlink, listxattr, llistxattr] (path: Path, to: Any, len: usize) -> isize;
    [__readlink_chk] (path: Path, to: Any, len: usize, room: usize) -> isize;
    [readlinkat] (at: c_int, path: Path, to: Any, len: usize) -> isize;
    [__readlinkat_chk] (at: c_int, path: Path, to: Any, len: usize, room: usize) -> isize;
    [realpath] (path: Path, to: Any) -> Any;
    [__realpath_chk] (path: Path, to: Any, room: usize) -> Any;
    [getxattr, lgetxattr] (path: Path, name: Any, to: Any, len: usize) -> isize;
    [fopen, fopen64] (path: Path, mode: Any) -> Any;
    [freopen, freopen64] (path: Path, mode: Any, stream: Any) -> Any;
}

/// Defines forms of `open`. Its mode is variable, which both architectures pass like a fixed one.
macro_rules! opening {
    ($path:ident, $flags:ident: $([$($name:ident),+] $arguments:tt;)*) => {
        $($(opening!(@one $path $flags $name $arguments);)+)*
    };
    (@one $path:ident $flags:ident $name:ident ($($argument:ident: $type:ty),*)) => {
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) -> c_int {
            // SAFETY: that is the function's type, and but for the path the arguments are its caller's.
            unsafe {
                if let Some(device) = device(bytes($path)) && sys::owners_directory().is_some() {
                    return report(files::open(device, $flags));
                }
                let next = next!($name: unsafe extern "C" fn($($type),*) -> c_int);
                lead($path, true, |$path| next($($argument),*))
            }
        }
    };
}

opening! { path, flags:
    [open, open64] (path: Path, flags: c_int, mode: c_uint);
    [openat, openat64] (at: c_int, path: Path, flags: c_int, mode: c_uint);
    [__open_2, __open64_2] (path: Path, flags: c_int);
    [__openat_2, __openat64_2] (at: c_int, path: Path, flags: c_int);
}

/// Defines forms of `fstat`, each with the form of `stat` that describes a device file.
macro_rules! describing {
    ($($name:ident($($version:ident)?) by $stat:ident;)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($version: c_int,)? fd: c_int, to: Any) -> c_int {
            // SAFETY: that is the function's type, and the arguments are its caller's.
            unsafe {
                if files::find(fd).is_some() {
                    return $stat($($version,)? CHARACTER_DEVICE.as_ptr(), to);
                }
                let next = next!($name: unsafe extern "C" fn($($version: c_int,)? c_int, Any) -> c_int);
                next($($version,)? fd, to)
            }
        }
    )*};
}

describing! {
    fstat() by stat;
    fstat64() by stat64;
    __fxstat(version) by __xstat;
    __fxstat64(version) by __xstat64;
}
