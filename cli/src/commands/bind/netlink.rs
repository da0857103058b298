//! Asks the kernel which of its modules have queue pairs, as `rdma resource show qp` does.
//!
//! Nothing in sysfs tells of a mounted SRP, NVMe or NFS volume. The interface is `rdma_netlink.h`.
//! netlink-packet-route lacks this family, and netlink-packet-core would replace only the framing.

use std::collections::BTreeSet;
use std::io;

use ferrib::wire::internal::escape;
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink};

const NLDEV: u16 = 5 << 10;
const CMD_GET: u16 = 1;
const CMD_RES_QP_GET: u16 = 10;
const ATTR_DEV_INDEX: u16 = 1;
const ATTR_DEV_NAME: u16 = 2;
const ATTR_RES_QP: u16 = 19;
const ATTR_RES_QP_ENTRY: u16 = 20;
const ATTR_RES_KERN_NAME: u16 = 29;

const HEADER: usize = size_of::<libc::nlmsghdr>();

pub fn kernel_users(device: &str) -> io::Result<BTreeSet<String>> {
    let devices = dump(CMD_GET, &[])?;
    let named = |reply: &&Vec<u8>| values(reply, ATTR_DEV_NAME).any(|name| escape(name) == device);
    let index = devices.iter().find(named).and_then(|reply| values(reply, ATTR_DEV_INDEX).next());
    let index = index.ok_or(io::ErrorKind::NotFound)?;
    let replies = dump(
        CMD_RES_QP_GET,
        &[&8u16.to_ne_bytes(), &ATTR_DEV_INDEX.to_ne_bytes(), index].concat(),
    )?;
    let tables = replies.iter().flat_map(|reply| values(reply, ATTR_RES_QP));
    let entries = tables.flat_map(|table| values(table, ATTR_RES_QP_ENTRY));
    Ok(entries.flat_map(|entry| values(entry, ATTR_RES_KERN_NAME)).map(escape).collect())
}

/// The body of each reply to a request for a whole table.
fn dump(command: u16, attributes: &[u8]) -> io::Result<Vec<Vec<u8>>> {
    let socket = net::socket_with(
        AddressFamily::NETLINK,
        SocketType::RAW,
        SocketFlags::CLOEXEC,
        Some(netlink::RDMA),
    )?;
    let len = ((HEADER + attributes.len()) as u32).to_ne_bytes();
    let flags = ((libc::NLM_F_REQUEST | libc::NLM_F_DUMP) as u16).to_ne_bytes();
    let request =
        [&len[..], &(NLDEV | command).to_ne_bytes(), &flags, &[0; 8], attributes].concat();
    net::send(&socket, &request, SendFlags::empty())?;
    let mut replies = Vec::new();
    let mut buffer = vec![0; 1 << 16];
    loop {
        // The kernel makes each part within the previous call, so there is never a wait.
        let (len, _) = net::recv(&socket, &mut buffer, RecvFlags::DONTWAIT)?;
        for message in records(&buffer[..len], |bytes| {
            bytes.first_chunk().map(|len| u32::from_ne_bytes(*len) as usize)
        }) {
            let (header, body) =
                message.split_at_checked(HEADER).ok_or(io::ErrorKind::InvalidData)?;
            let status = body.first_chunk().map_or(0, |status| i32::from_ne_bytes(*status));
            match read_u16(&header[4..]).map(i32::from) {
                Some(libc::NLMSG_DONE) if status == 0 => return Ok(replies),
                Some(libc::NLMSG_DONE | libc::NLMSG_ERROR) => {
                    return Err(io::Error::from_raw_os_error(status.wrapping_neg()));
                }
                _ => replies.push(body.to_vec()),
            }
        }
    }
}

fn read_u16(bytes: &[u8]) -> Option<u16> {
    bytes.first_chunk().map(|half| u16::from_ne_bytes(*half))
}

/// Splits records that start with their own length, and are padded to four bytes.
fn records(mut bytes: &[u8], len: fn(&[u8]) -> Option<usize>) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let record = bytes.get(..len(bytes).filter(|len| *len >= 4)?)?;
        bytes = bytes.get(record.len().next_multiple_of(4)..).unwrap_or_default();
        Some(record)
    })
}

/// The value of each attribute of this type.
fn values(attributes: &[u8], wanted: u16) -> impl Iterator<Item = &[u8]> {
    let kind = |record: &[u8]| read_u16(&record[2..]).map(|kind| kind & libc::NLA_TYPE_MASK as u16);
    let attributes = records(attributes, |bytes| read_u16(bytes).map(usize::from));
    attributes.filter(move |record| kind(record) == Some(wanted)).map(|record| &record[4..])
}
