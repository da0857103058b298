//! The two CRCs that end a packet. Both are stored little-endian.

use zerocopy::IntoBytes;

use super::{Bth, Grh, Ip, LinkLayer, PacketError, Route, take};

/// The length of the invariant CRC, which covers what no switch or router changes.
pub const ICRC_LEN: usize = 4;
/// The length of the variant CRC, which covers a whole packet on an InfiniBand link.
pub const VCRC_LEN: usize = 2;

/// Appends the ICRC, and on InfiniBand the VCRC, to a packet, in place of whatever follows its
/// padding. On an error the bytes are unchanged.
pub fn seal(layer: LinkLayer, packet: &mut Vec<u8>) -> Result<(), PacketError> {
    let (crc, len) = icrc(layer, packet)?;
    packet.truncate(len);
    packet.extend_from_slice(&crc.to_le_bytes());
    if layer == LinkLayer::InfiniBand {
        let crc = vcrc(packet);
        packet.extend_from_slice(&crc.to_le_bytes());
    }
    Ok(())
}

/// Checks a packet's ICRC, then on InfiniBand its VCRC, and returns the packet without them.
pub fn verify(layer: LinkLayer, packet: &[u8]) -> Result<&[u8], PacketError> {
    let (expected, len) = icrc(layer, packet)?;
    let (body, mut trailer) = packet.split_at(len);
    let found = u32::from_le_bytes(take(&mut trailer, "ICRC")?);
    if found != expected {
        return Err(PacketError::Icrc { found, expected });
    }
    if layer == LinkLayer::InfiniBand {
        let found = u16::from_le_bytes(take(&mut trailer, "VCRC")?);
        let expected = vcrc(&packet[..len + ICRC_LEN]);
        if found != expected {
            return Err(PacketError::Vcrc { found, expected });
        }
    }
    Ok(body)
}

/// The ICRC of `packet`, and the offset where it belongs. Variant fields count as all ones.
fn icrc(layer: LinkLayer, packet: &[u8]) -> Result<(u32, usize), PacketError> {
    const VARIANT_LRH: &[u8] = &[0xff; 8];
    let invariant = |grh: Grh| grh.with_traffic_class(!0).with_flow_label(!0).with_hop_limit(!0);

    let (route, rest) = Route::parse(layer, packet)?;
    let mut transport =
        rest.get(..route.transport_len()?).ok_or(PacketError::Truncated("payload"))?;
    let end = packet.len() - rest.len() + transport.len();

    let mut crc = crc32fast::Hasher::new();
    match route {
        Route::InfiniBand { lrh, grh: None } => crc.update(lrh.with_vl(!0).as_bytes()),
        Route::InfiniBand { grh: Some(grh), .. } | Route::RoceV1 { grh, .. } => {
            crc.update(VARIANT_LRH);
            crc.update(invariant(grh).as_bytes());
        }
        Route::RoceV2 { ip, udp, .. } => {
            crc.update(VARIANT_LRH);
            match ip {
                Ip::V4(ip) => crc.update(ip.with_tos(!0).with_ttl(!0).with_checksum(!0).as_bytes()),
                Ip::V6(ip) => crc.update(invariant(ip).as_bytes()),
            }
            crc.update(udp.with_checksum(!0).as_bytes());
        }
    }
    crc.update(take::<Bth>(&mut transport, "BTH")?.with_congestion(!0).as_bytes());
    crc.update(transport);
    Ok((crc.finalize(), end))
}

fn vcrc(bytes: &[u8]) -> u16 {
    const POLYNOMIAL: u16 = 0x100b_u16.reverse_bits();
    static TABLE: [u16; 256] = {
        let mut table = [0; 256];
        let mut byte = 0;
        while byte < 256 {
            let (mut crc, mut bit) = (byte as u16, 0);
            while bit < 8 {
                crc = crc >> 1 ^ if crc & 1 == 1 { POLYNOMIAL } else { 0 };
                bit += 1;
            }
            table[byte] = crc;
            byte += 1;
        }
        table
    };
    !bytes.iter().fold(!0, |crc: u16, &byte| crc >> 8 ^ TABLE[usize::from(crc as u8 ^ byte)])
}
