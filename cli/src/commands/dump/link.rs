//! From a record of any link type to an InfiniBand packet, an Ethernet frame or IPoIB.

use std::borrow::Cow;

use ferrib::wire::packet::{Ethernet, LinkLayer, Route};

use super::file::{Order, Record};

// The link types of pcap.
const NULL: u16 = 0;
pub const ETHERNET: u16 = 1;
/// What raw IP is called in files that have the system's own number for it.
const RAW_OF_SYSTEMS: [u16; 2] = [12, 14];
const RAW: u16 = 101;
const LOOP: u16 = 108;
const LINUX_SLL: u16 = 113;
pub const ERF: u16 = 197;
const IPV4: u16 = 228;
const IPV6: u16 = 229;
const NFLOG: u16 = 239;
const IPOIB: u16 = 242;
pub const INFINIBAND: u16 = 247;
const LINUX_SLL2: u16 = 276;

/// What Linux puts before the IPoIB header in a capture of an IPoIB interface.
const IPOIB_PSEUDO_HEADER: usize = 40;
const ARPHRD_INFINIBAND: u64 = 32;

pub enum Content<'a> {
    /// `missing` bytes were cut from its end by the capture.
    Frame { layer: LinkLayer, bytes: Cow<'a, [u8]>, missing: usize },
    /// From the IPoIB header on.
    Ipoib(Cow<'a, [u8]>),
}

fn cut_off() -> String {
    "the record is cut off".to_owned()
}

/// An Ethernet frame, without addresses, around `payload`.
pub fn in_ethernet(ether_type: u16, payload: &[u8]) -> Vec<u8> {
    [&[0; 12][..], &ether_type.to_be_bytes(), payload].concat()
}

/// The same around an IP packet of either version.
pub fn ip_in_ethernet(packet: &[u8]) -> Result<Vec<u8>, String> {
    match packet.first().ok_or_else(cut_off)? >> 4 {
        4 => Ok(in_ethernet(Ethernet::IPV4, packet)),
        6 => Ok(in_ethernet(Ethernet::IPV6, packet)),
        version => Err(format!("not an RDMA packet (IP version {version})")),
    }
}

pub fn unwrap<'a>(record: &Record<'a>) -> Result<Content<'a>, String> {
    let bytes = record.bytes;
    let missing = record.original_len.saturating_sub(bytes.len());
    let after = |header: usize| bytes.get(header..).ok_or_else(cut_off);
    let frame = |layer, bytes| Content::Frame { layer, bytes, missing };
    let ip = |packet| Ok(frame(LinkLayer::Ethernet, ip_in_ethernet(packet)?.into()));
    // `tcpdump -i any` keeps the type of a frame and of its interface, but not its addresses.
    let cooked = |type_at: usize, hardware_at: usize, len: usize| {
        let payload = after(len)?;
        let field = |at: usize| Order::Big.number(&bytes[at..][..2]);
        let rebuilt = in_ethernet(field(type_at) as u16, payload);
        if field(hardware_at) == ARPHRD_INFINIBAND
            && Route::parse(LinkLayer::Ethernet, &rebuilt).is_err()
        {
            return Ok(Content::Ipoib([&bytes[type_at..][..2], &[0; 2], payload].concat().into()));
        }
        Ok(frame(LinkLayer::Ethernet, rebuilt.into()))
    };
    match record.link {
        ETHERNET => Ok(frame(LinkLayer::Ethernet, bytes.into())),
        INFINIBAND => Ok(frame(LinkLayer::InfiniBand, bytes.into())),
        IPOIB => Ok(Content::Ipoib(after(IPOIB_PSEUDO_HEADER)?.into())),
        ERF => erf::unwrap(bytes),
        LINUX_SLL => cooked(14, 2, 16),
        LINUX_SLL2 => cooked(0, 8, 20),
        RAW | IPV4 | IPV6 => ip(bytes),
        other if RAW_OF_SYSTEMS.contains(&other) => ip(bytes),
        // The address family before the packet has another number on each system.
        NULL | LOOP => ip(after(4)?),
        NFLOG => ip(logged_packet(after(4)?).ok_or("netfilter logged no packet")?),
        other => Err(format!("link type {other} is not one that `dump` reads")),
    }
}

/// The packet among netfilter's attributes, whose headers are in the byte order of its host.
fn logged_packet(mut attributes: &[u8]) -> Option<&[u8]> {
    const NFULA_PAYLOAD: u64 = 9;
    // The first attribute has a small type.
    let order = if *attributes.get(2)? == 0 { Order::Big } else { Order::Little };
    loop {
        let (header, value) = attributes.split_at_checked(4)?;
        let len = (order.number(&header[..2]) as usize).checked_sub(4)?;
        if order.number(&header[2..]) == NFULA_PAYLOAD {
            return Some(value.get(..len).unwrap_or(value));
        }
        attributes = value.get(len.next_multiple_of(4)..)?;
    }
}

/// Endace's records, which ibdump and ferrib write for InfiniBand.
pub mod erf {
    use super::{Content, LinkLayer, Order, cut_off, ip_in_ethernet};

    pub const HEADER: usize = 16;
    pub const PADDING: u8 = 48;
    /// Plain, and with each kind of colour.
    const ETHERNET: [u8; 4] = [2, 11, 16, 20];
    const INFINIBAND: u8 = 21;
    const IP: [u8; 2] = [22, 23];
    const METADATA: u8 = 27;
    /// In a type: an extension header follows.
    const MORE: u8 = 0x80;

    pub fn kind(header: &[u8]) -> u8 {
        header[8] & !MORE
    }

    pub fn record_len(header: &[u8]) -> usize {
        Order::Big.number(&header[10..12]) as usize
    }

    fn wire_len(header: &[u8]) -> usize {
        Order::Big.number(&header[14..16]) as usize
    }

    /// The format has no magic number, so a file's first record must be plausible.
    pub fn could_start_file(header: &[u8]) -> bool {
        const MOST_OVERHEAD: usize = 256;
        header.len() == HEADER
            && [&ETHERNET[..], &IP, &[INFINIBAND, METADATA]].concat().contains(&kind(header))
            && (HEADER..wire_len(header) + MOST_OVERHEAD).contains(&record_len(header))
    }

    pub fn unwrap(record: &[u8]) -> Result<Content<'_>, String> {
        let (header, mut rest) = record.split_at_checked(HEADER).ok_or_else(cut_off)?;
        let mut more = header[8] & MORE != 0;
        while more {
            let (extension, after) = rest.split_at_checked(8).ok_or_else(cut_off)?;
            more = extension[0] & MORE != 0;
            rest = after;
        }
        let kind = kind(header);
        if ETHERNET.contains(&kind) {
            rest = rest.get(2..).ok_or_else(cut_off)?;
        }
        let missing = wire_len(header).saturating_sub(rest.len());
        let bytes = rest.get(..wire_len(header)).unwrap_or(rest);
        let (layer, bytes) = match kind {
            INFINIBAND => (LinkLayer::InfiniBand, bytes.into()),
            _ if ETHERNET.contains(&kind) => (LinkLayer::Ethernet, bytes.into()),
            _ if IP.contains(&kind) => (LinkLayer::Ethernet, ip_in_ethernet(bytes)?.into()),
            _ => return Err(format!("ERF record type {kind}")),
        };
        Ok(Content::Frame { layer, bytes, missing })
    }
}
