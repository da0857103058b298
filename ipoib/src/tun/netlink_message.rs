//! The framing that all of netlink's families share.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use rustix::net::{AddressFamily, Protocol, RecvFlags, SendFlags, SocketFlags, SocketType};

const HEADER_LEN: usize = 16;
/// The kernel makes no part of a dump longer.
const DUMP_PART_LEN: usize = 32 << 10;

/// A socket of that family, by default for routing, in this thread's network namespace.
pub fn socket(family: Option<Protocol>) -> io::Result<OwnedFd> {
    let domain = AddressFamily::NETLINK;
    Ok(rustix::net::socket_with(domain, SocketType::RAW, SocketFlags::CLOEXEC, family)?)
}

/// Makes a change. The kernel has answered by the time that the request is sent.
pub fn request(socket: impl AsFd, kind: u16, flags: libc::c_int, body: &[u8]) -> io::Result<()> {
    send(&socket, kind, flags | libc::NLM_F_ACK, body)?;
    let mut answer = [[0; 4]; HEADER_LEN / 4 + 1];
    rustix::net::recv(socket, answer.as_flattened_mut(), RecvFlags::DONTWAIT)?;
    outcome(answer[HEADER_LEN / 4])
}

/// The body of each reply to a request for a whole table.
pub fn dump(socket: impl AsFd, kind: u16, body: &[u8]) -> io::Result<Vec<Vec<u8>>> {
    send(&socket, kind, libc::NLM_F_DUMP, body)?;
    let mut replies = Vec::new();
    let mut part = vec![0; DUMP_PART_LEN];
    loop {
        // The kernel writes each part as the one before is read.
        let (len, _) = rustix::net::recv(&socket, &mut part[..], RecvFlags::DONTWAIT)?;
        for (kind, body) in messages(&part[..len]) {
            if let libc::NLMSG_DONE | libc::NLMSG_ERROR = kind.into() {
                return outcome(body.first_chunk().copied().unwrap_or_default()).map(|()| replies);
            }
            replies.push(body.to_vec());
        }
    }
}

/// An attribute, with its padding.
pub fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let len = (4 + value.len()) as u16;
    let mut bytes = [&len.to_ne_bytes(), &kind.to_ne_bytes(), value].concat();
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes
}

/// The value of each of the attributes in `bytes` that has the type `wanted`.
pub fn values(mut bytes: &[u8], wanted: u16) -> impl Iterator<Item = &[u8]> {
    let all = std::iter::from_fn(move || {
        let (&len, rest) = bytes.split_first_chunk()?;
        let kind = u16::from_ne_bytes(*rest.first_chunk()?) & libc::NLA_TYPE_MASK as u16;
        Some((kind, take_record(&mut bytes, 4, u16::from_ne_bytes(len).into())?))
    });
    all.filter_map(move |(kind, value)| (kind == wanted).then_some(value))
}

fn send(socket: impl AsFd, kind: u16, flags: libc::c_int, body: &[u8]) -> io::Result<()> {
    Ok(rustix::net::send(socket, &message(kind, flags, body), SendFlags::empty()).map(drop)?)
}

pub(super) fn message(kind: u16, flags: libc::c_int, body: &[u8]) -> Vec<u8> {
    let len = ((HEADER_LEN + body.len()) as u32).to_ne_bytes();
    let flags = ((flags | libc::NLM_F_REQUEST) as u16).to_ne_bytes();
    [&len[..], &kind.to_ne_bytes(), &flags, &[0; 8], body].concat()
}

/// What the code that ends an answer says.
fn outcome(code: [u8; 4]) -> io::Result<()> {
    match i32::from_ne_bytes(code) {
        0 => Ok(()),
        negative => Err(io::Error::from_raw_os_error(negative.wrapping_neg())),
    }
}

/// The type and the body of each `nlmsghdr`.
pub(super) fn messages(mut bytes: &[u8]) -> impl Iterator<Item = (u16, &[u8])> {
    std::iter::from_fn(move || {
        let (&len, rest) = bytes.split_first_chunk()?;
        let kind = u16::from_ne_bytes(*rest.first_chunk()?);
        Some((kind, take_record(&mut bytes, HEADER_LEN, u32::from_ne_bytes(len) as usize)?))
    })
}

/// Takes a record of `len` bytes and its padding off `bytes`. Returns what follows its header.
fn take_record<'a>(bytes: &mut &'a [u8], header_len: usize, len: usize) -> Option<&'a [u8]> {
    let body = bytes.get(header_len..len)?;
    *bytes = bytes.get(len.next_multiple_of(4)..).unwrap_or_default();
    Some(body)
}
