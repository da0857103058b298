//! Asks the kernel which of its modules have queue pairs, as `rdma resource show qp` does.
//!
//! Nothing in sysfs tells of a mounted SRP, NVMe or NFS volume. The interface is `rdma_netlink.h`.
//! netlink-packet-route lacks this family, and netlink-packet-core would replace only the framing.

use std::collections::BTreeSet;
use std::io;

use ferrib::ipoib::internal::{attribute, dump, socket, values};
use ferrib::wire::internal::escape;

const NLDEV: u16 = 5 << 10;
const CMD_GET: u16 = 1;
const CMD_RES_QP_GET: u16 = 10;
const ATTR_DEV_INDEX: u16 = 1;
const ATTR_DEV_NAME: u16 = 2;
const ATTR_RES_QP: u16 = 19;
const ATTR_RES_QP_ENTRY: u16 = 20;
const ATTR_RES_KERN_NAME: u16 = 29;

pub fn kernel_users(device: &str) -> io::Result<BTreeSet<String>> {
    let socket = socket(Some(rustix::net::netlink::RDMA))?;
    let devices = dump(&socket, NLDEV | CMD_GET, &[])?;
    let named = |reply: &&Vec<u8>| values(reply, ATTR_DEV_NAME).any(|name| escape(name) == device);
    let index = devices.iter().find(named).and_then(|reply| values(reply, ATTR_DEV_INDEX).next());
    let index = index.ok_or(io::ErrorKind::NotFound)?;
    let replies = dump(&socket, NLDEV | CMD_RES_QP_GET, &attribute(ATTR_DEV_INDEX, index))?;
    let tables = replies.iter().flat_map(|reply| values(reply, ATTR_RES_QP));
    let entries = tables.flat_map(|table| values(table, ATTR_RES_QP_ENTRY));
    Ok(entries.flat_map(|entry| values(entry, ATTR_RES_KERN_NAME)).map(escape).collect())
}
