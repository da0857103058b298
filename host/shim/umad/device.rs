//! The one adapter that programs see, with its one port.

use std::ffi::{CStr, c_char, c_int, c_uint};
use std::os::unix::ffi::OsStrExt;
use std::ptr::null_mut;

use super::{report, server};
use crate::errno::{EINVAL, EIO, ENODEV, ENOMEM};

const NAME: &CStr = c"ferrib0";

type Name = [u8; 20];

/// `umad_port_t`.
#[repr(C)]
struct Port {
    ca_name: Name,
    number: c_int,
    lid: c_uint,
    lmc: c_uint,
    sm_lid: c_uint,
    sm_sl: c_uint,
    state: c_uint,
    physical_state: c_uint,
    gbps: c_uint,
    capabilities_be: u32,
    gid_prefix_be: u64,
    guid_be: u64,
    pkey_count: c_uint,
    pkeys: *mut u16,
    link_layer: Name,
}

/// `umad_ca_t`.
#[repr(C)]
struct Adapter {
    ca_name: Name,
    node_type: c_uint,
    port_count: c_int,
    firmware: [u8; 20],
    model: [u8; 40],
    hardware: [u8; 20],
    node_guid_be: u64,
    system_guid_be: u64,
    ports: [*mut Port; 10],
}

/// `struct umad_ca_pair`: which adapters have a port's QP0 and QP1.
#[repr(C)]
struct Pair {
    smi_name: Name,
    smi_port: u32,
    gsi_name: Name,
    gsi_port: u32,
}

/// `struct umad_device_node`.
#[repr(C)]
struct Node {
    next: *mut Node,
    ca_name: *const c_char,
}

/// The server's `key=value` fields.
pub struct Description(Vec<String>);

fn c_text<const N: usize>(text: &[u8]) -> [u8; N] {
    std::array::from_fn(|n| text.get(n).copied().filter(|_| n + 1 < N).unwrap_or(0))
}

impl Description {
    /// Describes our port, if `name` and `number` mean it. Null and 0 mean any.
    ///
    /// # Safety
    ///
    /// `name` is null or a C string.
    pub unsafe fn find(name: *const c_char, number: c_int) -> Result<Self, c_int> {
        // SAFETY: it is not null, so it is a C string.
        if !name.is_null() && ![NAME, c""].contains(&unsafe { CStr::from_ptr(name) }) {
            return Err(ENODEV);
        }
        let found = Self(server::ask("describe", EIO)?.0);
        if number <= 0 || number == found.port_number().into() { Ok(found) } else { Err(ENODEV) }
    }

    fn text(&self, key: &str) -> &str {
        self.0.iter().find_map(|field| field.strip_prefix(key)?.strip_prefix('=')).unwrap_or("")
    }

    fn number(&self, key: &str) -> u64 {
        self.text(key).parse().unwrap_or(0)
    }

    /// It is used as an index, so it has the 8 bits that InfiniBand gives it.
    fn port_number(&self) -> u8 {
        self.text("port").parse().unwrap_or(0)
    }

    fn port(&self) -> Port {
        let pkeys = self.text("pkeys").split(' ').map(|pkey| pkey.parse().unwrap_or(0));
        let pkeys = Box::leak(pkeys.collect::<Box<[u16]>>());
        let small = |key| self.number(key) as c_uint;
        Port {
            ca_name: c_text(NAME.to_bytes()),
            number: self.port_number().into(),
            lid: small("lid"),
            lmc: small("lmc"),
            sm_lid: small("sm_lid"),
            sm_sl: small("sm_sl"),
            state: small("state"),
            physical_state: small("physical_state"),
            gbps: small("gbps"),
            capabilities_be: small("capabilities").to_be(),
            gid_prefix_be: self.number("gid_prefix").to_be(),
            guid_be: self.number("guid").to_be(),
            pkey_count: pkeys.len() as c_uint,
            pkeys: pkeys.as_mut_ptr(),
            link_layer: c_text(self.text("link_layer").as_bytes()),
        }
    }

    fn adapter(&self) -> Adapter {
        let port = self.port();
        let mut ports = [null_mut(); 10];
        let port_count = port.number.min(9);
        ports[port_count as usize] = Box::into_raw(Box::new(port));
        Adapter {
            ca_name: c_text(NAME.to_bytes()),
            node_type: 1,
            port_count,
            firmware: c_text(self.text("firmware").as_bytes()),
            model: c_text(self.text("model").as_bytes()),
            hardware: c_text(b"0"),
            node_guid_be: self.number("node_guid").to_be(),
            system_guid_be: self.number("system_guid").to_be(),
            ports,
        }
    }

    fn pair(&self) -> Pair {
        let name = c_text(NAME.to_bytes());
        let port = self.port_number().into();
        Pair { smi_name: name, smi_port: port, gsi_name: name, gsi_port: port }
    }
}

/// Writes what `make` makes of the named port to `out`, which need not be initialised.
///
/// # Safety
///
/// `name` is null or a C string, and `out` is null or has room for a `T`.
unsafe fn fill<T>(
    name: *const c_char,
    number: c_int,
    out: *mut T,
    make: fn(&Description) -> T,
) -> c_int {
    if out.is_null() {
        return report(Err(EINVAL));
    }
    // SAFETY: both pointers are as this function's caller promised.
    report(
        unsafe { Description::find(name, number).map(|found| out.write(make(&found))) }.map(|()| 0),
    )
}

#[unsafe(no_mangle)]
unsafe extern "C" fn umad_get_ca(name: *const c_char, adapter: *mut Adapter) -> c_int {
    // SAFETY: the manual asks the same of the program.
    unsafe { fill(name, 0, adapter, Description::adapter) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn umad_get_port(name: *const c_char, number: c_int, port: *mut Port) -> c_int {
    // SAFETY: the manual asks the same of the program.
    unsafe { fill(name, number, port, Description::port) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn umad_get_smi_gsi_pair_by_ca_name(
    name: *const c_char,
    number: u8,
    pair: *mut Pair,
    _must_have_smi: c_uint,
) -> c_int {
    // SAFETY: the manual asks the same of the program.
    unsafe { fill(name, number.into(), pair, Description::pair) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn umad_get_smi_gsi_pairs(pairs: *mut Pair, room: usize) -> c_int {
    // SAFETY: `pairs` has room for `room` entries.
    c_int::from(room > 0 && unsafe { fill(std::ptr::null(), 0, pairs, Description::pair) } == 0)
}

#[unsafe(no_mangle)]
extern "C" fn umad_release_port(port: Option<&mut Port>) -> c_int {
    let Some(port) = port else { return report(Err(ENODEV)) };
    let pkeys = std::mem::replace(&mut port.pkeys, null_mut());
    if !pkeys.is_null() {
        let pkeys = std::ptr::slice_from_raw_parts_mut(pkeys, port.pkey_count as usize);
        // SAFETY: `Description::port` leaked this box, and the pointer to it is now gone.
        drop(unsafe { Box::from_raw(pkeys) });
    }
    0
}

#[unsafe(no_mangle)]
extern "C" fn umad_release_ca(adapter: Option<&mut Adapter>) -> c_int {
    let Some(adapter) = adapter else { return report(Err(ENODEV)) };
    for port in std::mem::replace(&mut adapter.ports, [null_mut(); 10]) {
        if !port.is_null() {
            // SAFETY: `Description::adapter` made this box, and the pointer to it is now gone.
            umad_release_port(Some(&mut *unsafe { Box::from_raw(port) }));
        }
    }
    0
}

#[unsafe(no_mangle)]
unsafe extern "C" fn umad_get_cas_names(names: *mut Name, room: c_int) -> c_int {
    if room > 0 {
        // SAFETY: `names` has room for `room` entries.
        unsafe { names.write(c_text(NAME.to_bytes())) };
    }
    c_int::from(room > 0)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn umad_get_ca_portguids(
    name: *const c_char,
    guids: *mut u64,
    room: c_int,
) -> c_int {
    // SAFETY: the manual says that `name` is null or a C string.
    report(unsafe { Description::find(name, 0) }.and_then(|found| {
        let port = usize::from(found.port_number());
        if guids.is_null() {
            return Ok(0);
        }
        if port as c_int >= room {
            return Err(ENOMEM);
        }
        // SAFETY: `guids` has room for `room` entries, which is more than `port`.
        unsafe {
            guids.write_bytes(0, port);
            guids.add(port).write(found.number("guid").to_be());
        }
        Ok(port as c_int + 1)
    }))
}

#[unsafe(no_mangle)]
extern "C" fn umad_get_ca_device_list() -> Box<Node> {
    report(Ok(0));
    Box::new(Node { next: null_mut(), ca_name: NAME.as_ptr() })
}

#[unsafe(no_mangle)]
extern "C" fn umad_sort_ca_device_list(_list: *mut *mut Node, _len: usize) -> c_int {
    0
}

#[unsafe(no_mangle)]
extern "C" fn umad_free_ca_device_list(_list: Option<Box<Node>>) {}

#[unsafe(no_mangle)]
unsafe extern "C" fn umad_get_issm_path(
    name: *const c_char,
    number: c_int,
    out: *mut u8,
    room: c_int,
) -> c_int {
    // SAFETY: the manual says that `name` is null or a C string.
    report(unsafe { Description::find(name, number) }.and_then(|_| {
        let path = [server::path("issm")?.as_os_str().as_bytes(), &[0]].concat();
        if path.len() as c_int > room {
            return Err(ENOMEM);
        }
        // SAFETY: `out` has `room` bytes, which is enough.
        unsafe { out.copy_from(path.as_ptr(), path.len()) };
        Ok(0)
    }))
}

#[cfg(test)]
mod tests {
    use ferrib_fuzz::{reached, run};

    use super::*;

    /// Whatever the server says, each name ends in a NUL, and the port is where its number says.
    fn description(input: &[u8]) {
        let fields = String::from_utf8_lossy(input).split('\t').map(str::to_owned).collect();
        let description = Description(fields);
        let mut adapter = description.adapter();
        // SAFETY: the entry is null, or the box that `adapter` made.
        let port = unsafe { adapter.ports[adapter.port_count as usize].as_ref() }.unwrap();
        assert_eq!(port.number as u32, description.pair().smi_port);
        reached(if port.pkey_count > 1 { "partitions" } else { "one partition" });
        for text in [&adapter.firmware[..], &adapter.model, &port.link_layer] {
            assert_eq!(text.last(), Some(&0));
        }
        assert_eq!(umad_release_ca(Some(&mut adapter)), 0);
    }

    #[test]
    fn fuzz_descriptions() {
        let samples = [
            "port=1\tlid=4\tlmc=0\tsm_lid=1\tstate=4\tgbps=100\tguid=783964675508789\t\
             pkeys=65535 32769\tlink_layer=InfiniBand\tfirmware=16.35.2000\tmodel=MT4119",
            "port=2\tpkeys=65535\tgid_prefix=18338657682652659712",
            // As an `int`, this is negative.
            "port=265373868712",
        ];
        run(description, &samples, 2000, &["partitions", "one partition"]);
    }
}
