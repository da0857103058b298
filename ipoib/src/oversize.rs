//! What becomes of an IP packet that is too long for its path.

use std::net::IpAddr;

use etherparse::icmpv4::DestUnreachableHeader;
use etherparse::{Icmpv4Type, Icmpv6Type, IpFragOffset, Ipv4Header, PacketBuilder};

use crate::ip::Addresses;

const HOP_LIMIT: u8 = 64;
/// How much of the packet an ICMP error quotes, so that it fits the least MTU of its family.
const QUOTE_V4: usize = 576 - 20 - 8;
const QUOTE_V6: usize = 1280 - 40 - 8;

/// The fragments of an IPv4 packet that permits them, each at most `mtu` long.
pub(crate) fn fragments(packet: &[u8], mtu: usize) -> Option<Vec<Vec<u8>>> {
    let (header, rest) = Ipv4Header::from_slice(packet).ok()?;
    let payload = rest.get(..header.payload_len().ok()?.into())?;
    let step = mtu.checked_sub(header.header_len())? & !7;
    if header.dont_fragment || step == 0 {
        return None;
    }
    let fragment = |(index, data): (usize, &[u8])| {
        let mut part = header.clone();
        let offset = header.fragment_offset.value().checked_add((index * step / 8) as u16)?;
        part.fragment_offset = IpFragOffset::try_new(offset).ok()?;
        part.more_fragments |= (index + 1) * step < payload.len();
        part.set_payload_len(data.len()).ok()?;
        part.header_checksum = part.calc_header_checksum();
        Some([&part.to_bytes(), data].concat())
    };
    payload.chunks(step).enumerate().map(fragment).collect()
}

/// The ICMP error that tells the packet's sender the path's MTU, where IP has one.
///
/// It claims to come from the destination, because a host distrusts its own address on arrivals.
pub(crate) fn too_big(packet: &[u8], mtu: usize) -> Option<Vec<u8>> {
    let Addresses { source, destination } = Addresses::of(packet)?;
    let quote = |len: usize| &packet[..packet.len().min(len)];
    let mut error = Vec::new();
    match (source, destination) {
        (IpAddr::V4(to), IpAddr::V4(from)) if !from.is_multicast() && !from.is_broadcast() => {
            let why = DestUnreachableHeader::FragmentationNeeded { next_hop_mtu: mtu as u16 };
            PacketBuilder::ipv4(from.octets(), to.octets(), HOP_LIMIT)
                .icmpv4(Icmpv4Type::DestinationUnreachable(why))
                .write(&mut error, quote(QUOTE_V4))
                .ok()?;
        }
        (IpAddr::V6(to), IpAddr::V6(from)) => {
            let from = if from.is_multicast() { to } else { from };
            PacketBuilder::ipv6(from.octets(), to.octets(), HOP_LIMIT)
                .icmpv6(Icmpv6Type::PacketTooBig { mtu: mtu as u32 })
                .write(&mut error, quote(QUOTE_V6))
                .ok()?;
        }
        _ => return None,
    }
    Some(error)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn udp(len: usize, dont_fragment: bool) -> Vec<u8> {
        let payload: Vec<u8> = (0..len - 28).map(|index| index as u8).collect();
        let mut packet = Vec::new();
        let builder = PacketBuilder::ipv4([192, 0, 2, 1], [192, 0, 2, 2], 64).udp(1, 2);
        builder.write(&mut packet, &payload).unwrap();
        packet[6] = if dont_fragment { 0x40 } else { 0 };
        packet
    }

    #[test]
    fn one_byte_too_many_makes_two_fragments() {
        let packet = udp(2045, false);
        let parts = fragments(&packet, 2044).unwrap();
        let shape = |part: &Vec<u8>| (part.len(), [part[6], part[7]]);
        assert_eq!(
            parts.iter().map(shape).collect::<Vec<_>>(),
            [(2044, [0x20, 0]), (21, [0, 253])]
        );
        assert_eq!([&parts[0][20..], &parts[1][20..]].concat(), packet[20..]);
    }

    #[test]
    fn a_packet_that_forbids_fragments_gets_an_error_with_the_mtu() {
        let packet = udp(2045, true);
        assert_eq!(fragments(&packet, 2044), None);
        let error = too_big(&packet, 2044).unwrap();
        assert_eq!(error[12..22], [192, 0, 2, 2, 192, 0, 2, 1, 3, 4]);
        assert_eq!((error.len(), &error[26..28]), (576, &2044u16.to_be_bytes()[..]));
        assert_eq!(error[28..], packet[..548]);
    }
}
