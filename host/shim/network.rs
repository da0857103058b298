//! What programs learn of the network from the kernel.

use std::ffi::c_int;

use crate::errno::{EPROTONOSUPPORT, report};
use crate::sys;

/// Without RDMA's netlink, rdma-core looks for devices in sysfs.
#[unsafe(no_mangle)]
extern "C" fn socket(domain: c_int, kind: c_int, protocol: c_int) -> c_int {
    const AF_NETLINK: c_int = 16;
    const NETLINK_RDMA: c_int = 20;
    if (domain, protocol) == (AF_NETLINK, NETLINK_RDMA) && sys::owners_directory().is_some() {
        return report(Err(EPROTONOSUPPORT));
    }
    // SAFETY: that is `socket`'s type.
    unsafe { next!(socket: extern "C" fn(c_int, c_int, c_int) -> c_int)(domain, kind, protocol) }
}
