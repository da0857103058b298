//! In front of libibumad.
//!
//! It replaces every function that would reach the kernel or sysfs, up to those of rdma-core 56.
//! The ones that only fill in or print a buffer stay libibumad's. `device` describes the port,
//! `traffic` moves MADs, and both talk to `ferrib run` through `server`.

mod device;
mod server;
mod traffic;

use std::ffi::c_int;

use crate::errno;

/// Reports as libibumad does: a value, or a negative error number that is also in `errno`.
fn report(result: Result<c_int, c_int>) -> c_int {
    errno::set(result.err().unwrap_or(0));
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
