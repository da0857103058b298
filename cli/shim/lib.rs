//! What `ferrib run` preloads into a program, in front of libibumad.
//!
//! It replaces every function that would reach the kernel or sysfs, up to those of rdma-core 56.
//! The ones that only fill in or print a buffer stay libibumad's. `device` describes the port,
//! `traffic` moves MADs, and both talk to `ferrib run` through `server`.
//!
//! Every exported function trusts its pointers as libibumad's manual describes them.

mod device;
mod server;
mod traffic;

use std::ffi::c_int;

const EPERM: c_int = 1;
const EIO: c_int = 5;
const EAGAIN: c_int = 11;
const ENOMEM: c_int = 12;
const ENODEV: c_int = 19;
const EINVAL: c_int = 22;
const ENOSPC: c_int = 28;
const ETIMEDOUT: c_int = 110;

unsafe extern "C" {
    safe fn __errno_location() -> *mut c_int;
}

/// Reports as libibumad does: a value, or a negative error number that is also in `errno`.
fn report(result: Result<c_int, c_int>) -> c_int {
    // SAFETY: the pointer is to this thread's `errno`.
    unsafe { *__errno_location() = result.err().unwrap_or(0) };
    result.unwrap_or_else(|error| -error)
}

#[unsafe(no_mangle)]
extern "C" fn umad_init() -> c_int {
    0
}

#[unsafe(no_mangle)]
extern "C" fn umad_done() -> c_int {
    0
}
