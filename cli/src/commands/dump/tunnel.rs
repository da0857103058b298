//! Taking off what a network or a mirroring switch has put around an Ethernet frame.

use std::borrow::Cow;

use ferrib::wire::packet::{Ethernet, Frame, Udp, VlanTag};
use zerocopy::FromBytes;

use super::ip::Datagram;
use super::link::{in_ethernet, ip_in_ethernet};
use super::report::Report;

const MAX_DEPTH: usize = 8;
/// 802.1Q, 802.1ad, and what switches used before that.
const TAGS: [u16; 3] = [Ethernet::VLAN, 0x88a8, 0x9100];
const ADDRESSES: usize = 12;
/// The EtherType of a whole Ethernet frame.
const BRIDGED: u16 = 0x6558;

/// The innermost frame, with at most its innermost VLAN tag.
pub fn decapsulate<'a>(mut frame: Cow<'a, [u8]>, report: &mut Report) -> Cow<'a, [u8]> {
    for _ in 0..MAX_DEPTH {
        if let Some(inner) = without_outer_tag(&frame, report) {
            frame = inner.into();
        } else if let Some((tunnel, inner)) = carried_frame(&frame) {
            report.say(format_args!("in {tunnel}:")).field("tunnel", tunnel);
            frame = inner.into();
        } else {
            break;
        }
    }
    frame
}

fn split_u16(bytes: &[u8]) -> Option<(u16, &[u8])> {
    bytes.split_first_chunk().map(|(first, rest)| (u16::from_be_bytes(*first), rest))
}

/// Drops a tag that another follows, and turns a lone one into 802.1Q's.
fn without_outer_tag(frame: &[u8], report: &mut Report) -> Option<Vec<u8>> {
    let (addresses, rest) = frame.split_at_checked(ADDRESSES)?;
    let (kind, rest) = split_u16(rest).filter(|(kind, _)| TAGS.contains(kind))?;
    let (tag, _) = VlanTag::read_from_prefix(rest).ok()?;
    if TAGS.contains(&tag.ether_type()) {
        report.count("outer_vlan", tag.id());
        return Some([addresses, &rest[2..]].concat());
    }
    (kind != Ethernet::VLAN).then(|| [addresses, &Ethernet::VLAN.to_be_bytes(), rest].concat())
}

fn carried_frame(frame: &[u8]) -> Option<(&'static str, Vec<u8>)> {
    const IP_IN_IP: [u8; 2] = [4, 41];
    const GRE: u8 = 47;
    let (headers, rest) = Frame::parse(frame).ok()?;
    let Datagram { protocol, body, .. } = Datagram::parse(headers.ether_type(), rest)?;
    match protocol {
        GRE => in_gre(body),
        Udp::PROTOCOL => in_udp(body),
        _ if IP_IN_IP.contains(&protocol) => Some(("IP", ip_in_ethernet(body).ok()?)),
        _ => None,
    }
}

fn of_type(ether_type: u16, payload: &[u8]) -> Vec<u8> {
    if ether_type == BRIDGED { payload.to_vec() } else { in_ethernet(ether_type, payload) }
}

fn in_udp(datagram: &[u8]) -> Option<(&'static str, Vec<u8>)> {
    const VXLAN: u16 = 4789;
    const GENEVE: u16 = 6081;
    let (udp, rest) = Udp::read_from_prefix(datagram).ok()?;
    let (&[option_words, _, high, low, ..], rest) = rest.split_first_chunk::<8>()?;
    match udp.destination_port() {
        VXLAN => Some(("VXLAN", rest.to_vec())),
        GENEVE => {
            let payload = rest.get(usize::from(option_words & 0x3f) * 4..)?;
            Some(("Geneve", of_type(u16::from_be_bytes([high, low]), payload)))
        }
        _ => None,
    }
}

fn in_gre(packet: &[u8]) -> Option<(&'static str, Vec<u8>)> {
    const CHECKSUM: u16 = 0x8000;
    const KEY: u16 = 0x2000;
    const SEQUENCE: u16 = 0x1000;
    const ERSPAN: u16 = 0x88be;
    const ERSPAN_III: u16 = 0x22eb;
    let (flags, rest) = split_u16(packet)?;
    let (kind, rest) = split_u16(rest)?;
    let rest = rest.get((flags & (CHECKSUM | KEY | SEQUENCE)).count_ones() as usize * 4..)?;
    let header = match kind {
        // Type I has neither a sequence number nor a header.
        ERSPAN if flags & SEQUENCE == 0 => 0,
        ERSPAN => 8,
        // Its last bit announces a platform's own header.
        ERSPAN_III => 12 + 8 * usize::from(rest.get(11)? & 1),
        _ => return Some(("GRE", of_type(kind, rest))),
    };
    Some(("ERSPAN", rest.get(header..)?.to_vec()))
}
