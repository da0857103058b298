//! Error numbers.

use std::ffi::c_int;

pub const EPERM: c_int = 1;
pub const EINTR: c_int = 4;
pub const EIO: c_int = 5;
pub const EAGAIN: c_int = 11;
pub const ENOMEM: c_int = 12;
pub const EACCES: c_int = 13;
pub const ENODEV: c_int = 19;
pub const EINVAL: c_int = 22;
pub const EMFILE: c_int = 24;
pub const ENOSPC: c_int = 28;
pub const EPROTONOSUPPORT: c_int = 93;
pub const ETIMEDOUT: c_int = 110;

unsafe extern "C" {
    safe fn __errno_location() -> *mut c_int;
}

pub fn get() -> c_int {
    // SAFETY: the pointer is to this thread's `errno`.
    unsafe { *__errno_location() }
}

pub fn set(error: c_int) {
    // SAFETY: the pointer is to this thread's `errno`.
    unsafe { *__errno_location() = error };
}

/// What a C function returned, or its error if that is negative.
pub fn check<T: Default + PartialOrd>(returned: T) -> Result<T, c_int> {
    if returned < T::default() { Err(get()) } else { Ok(returned) }
}

/// Reports as the C library does: a value, or -1 with the error in `errno`.
pub fn report<T: From<i8>>(result: Result<T, c_int>) -> T {
    result.unwrap_or_else(|error| {
        set(error);
        T::from(-1)
    })
}
