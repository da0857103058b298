//! What programs learn of the network from the kernel.

use std::ffi::{CStr, CString, c_char, c_int, c_uint, c_ulong};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::os::unix::ffi::OsStrExt;
use std::ptr::null_mut;
use std::sync::OnceLock;

use crate::errno::{self, ENODEV, EPROTONOSUPPORT, report};
use crate::{protocol, sys};

const AF_INET: u16 = 2;
const AF_INET6: u16 = 10;

/// Without RDMA's netlink, rdma-core looks for devices in sysfs.
#[unsafe(no_mangle)]
pub extern "C" fn socket(domain: c_int, kind: c_int, protocol: c_int) -> c_int {
    const AF_NETLINK: c_int = 16;
    const NETLINK_RDMA: c_int = 20;
    if (domain, protocol) == (AF_NETLINK, NETLINK_RDMA) && sys::owners_directory().is_some() {
        return report(Err(EPROTONOSUPPORT));
    }
    // SAFETY: that is `socket`'s type.
    unsafe { next!(socket: extern "C" fn(c_int, c_int, c_int) -> c_int)(domain, kind, protocol) }
}

/// `struct ifaddrs`.
#[repr(C)]
struct Interface {
    next: *mut Interface,
    name: *const c_char,
    flags: c_uint,
    address: *const SocketAddress,
    mask: *const SocketAddress,
    _broadcast_and_data: [usize; 2],
}

/// `struct sockaddr_in6`, or a `sockaddr_in` with room to spare.
#[repr(C, align(4))]
struct SocketAddress([u8; 28]);

impl SocketAddress {
    fn leak(ip: IpAddr) -> &'static Self {
        let bytes = match ip {
            IpAddr::V4(ip) => [&AF_INET.to_ne_bytes()[..], &[0; 2], &ip.octets()].concat(),
            IpAddr::V6(ip) => [&AF_INET6.to_ne_bytes()[..], &[0; 6], &ip.octets()].concat(),
        };
        Box::leak(Box::new(Self(std::array::from_fn(|at| bytes.get(at).copied().unwrap_or(0)))))
    }
}

/// The port's addresses, as a list that is never freed or changed.
fn own_interfaces() -> *mut Interface {
    static OWN: OnceLock<usize> = OnceLock::new();
    let own = OWN.get_or_init(|| read_interfaces().map_or(0, |it| it.expose_provenance()));
    std::ptr::with_exposed_provenance_mut(*own)
}

fn read_interfaces() -> Option<*mut Interface> {
    const UP_AND_RUNNING: c_uint = 0x1 | 0x40;
    let directory = std::path::Path::new(std::ffi::OsStr::from_bytes(sys::owners_directory()?));
    let text = std::fs::read_to_string(directory.join(protocol::ADDRESSES)).ok()?;
    let mut lines = text.lines();
    let name = CString::new(lines.next()?).ok()?.into_raw();
    lines.rev().try_fold(null_mut(), |next, line| {
        let (address, prefix_len) = line.split_once('/')?;
        let address: IpAddr = address.parse().ok()?;
        let bits = !u128::MAX.checked_shr(prefix_len.parse().ok()?).unwrap_or(0);
        let mask = match address {
            IpAddr::V4(_) => Ipv4Addr::from((bits >> 96) as u32).into(),
            IpAddr::V6(_) => Ipv6Addr::from(bits).into(),
        };
        Some(Box::into_raw(Box::new(Interface {
            next,
            name,
            flags: UP_AND_RUNNING,
            address: SocketAddress::leak(address),
            mask: SocketAddress::leak(mask),
            _broadcast_and_data: [0; 2],
        })))
    })
}

/// libfabric finds adapters by their interfaces' addresses. The port's come last, since
/// sockets cannot use them. glibc frees the whole list as one block, and so leaves them alone.
#[unsafe(no_mangle)]
unsafe extern "C" fn getifaddrs(list: *mut *mut Interface) -> c_int {
    // SAFETY: that is the function's type, and it makes a list that ends.
    unsafe {
        let status = next!(getifaddrs: unsafe extern "C" fn(*mut *mut Interface) -> c_int)(list);
        let mut last = if status == 0 { (*list).as_mut() } else { None };
        while let Some(next) = last.as_ref().and_then(|last| last.next.as_mut()) {
            last = Some(next);
        }
        if let Some(last) = last {
            last.next = own_interfaces();
        }
        status
    }
}

/// `struct ifreq`, as far as `SIOCGIFADDR` uses it.
#[repr(C)]
struct AddressRequest {
    name: [u8; 16],
    address: [u8; 16],
}

/// DAPL asks for the address of the interface that its configuration names. The last argument is
/// variable, which both architectures pass like a fixed one.
#[unsafe(no_mangle)]
unsafe extern "C" fn ioctl(fd: c_int, code: c_ulong, argument: *mut AddressRequest) -> c_int {
    const SIOCGIFADDR: c_ulong = 0x8915;
    // SAFETY: that is `ioctl`'s type. After this error the kernel has read such a request.
    unsafe {
        let status =
            next!(ioctl: unsafe extern "C" fn(c_int, c_ulong, ...) -> c_int)(fd, code, argument);
        if code != SIOCGIFADDR || status == 0 || errno::get() != ENODEV {
            return status;
        }
        let name = CStr::from_bytes_until_nul(&(*argument).name).unwrap_or_default();
        let own = std::iter::successors(own_interfaces().as_ref(), |it| it.next.as_ref());
        let mut addresses =
            own.filter(|it| CStr::from_ptr(it.name) == name).map(|it| &(*it.address).0);
        let found = addresses.find(|address| address.starts_with(&AF_INET.to_ne_bytes()));
        report(
            found
                .ok_or(ENODEV)
                .map(|found| (*argument).address.copy_from_slice(&found[..16]))
                .map(|()| 0),
        )
    }
}
