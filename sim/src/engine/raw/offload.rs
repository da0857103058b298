//! What the port does with a frame's IP packet: checksums, segmentation and VLAN tags.

use std::net::IpAddr;

use etherparse::checksum::Sum16BitWords;
use etherparse::{IpNumber, LaxIpSlice};
use ferrib_hca::mlx5::layout::segments::{Cqe, checksum, frame_check, header_type};
use ferrib_wire::packet::{Ethernet, Frame, Grh, Udp, VlanTag};

/// Where a VLAN tag stands: after the two addresses.
const TAG_AT: usize = 12;
const IPV4_CHECKSUM_AT: usize = 10;
const TCP_LEN: usize = 20;
/// The flags that only a stream's last segment keeps, FIN and PSH, and only its first, CWR.
const LAST_FLAGS: u8 = 0x09;
const FIRST_FLAGS: u8 = 0x80;

/// Where a frame's IP packet lies, and what its header says.
#[derive(Clone, Copy)]
pub(super) struct Packet {
    start: usize,
    /// Where the header of `protocol` starts.
    payload: usize,
    /// Padding may follow.
    end: usize,
    pub(super) source: IpAddr,
    pub(super) destination: IpAddr,
    pub(super) protocol: IpNumber,
    pub(super) is_fragment: bool,
}

impl Packet {
    pub(super) fn of(frame: &[u8]) -> Option<Self> {
        let (headers, rest) = Frame::parse(frame).ok()?;
        let is_ip = matches!(headers.ether_type(), Ethernet::IPV4 | Ethernet::IPV6);
        let (ip, _) = LaxIpSlice::from_slice(rest).ok().filter(|_| is_ip)?;
        let carried = ip.payload();
        let payload = carried.payload.as_ptr().addr().checked_sub(frame.as_ptr().addr())?;
        Some(Self {
            start: frame.len() - rest.len(),
            payload,
            end: payload + carried.payload.len(),
            source: ip.source_addr(),
            destination: ip.destination_addr(),
            protocol: carried.ip_number,
            is_fragment: carried.fragmented,
        })
    }

    /// Where the checksum of a whole TCP segment or UDP datagram is.
    fn checksum_at(&self) -> Option<usize> {
        let (header_len, at) = match self.protocol {
            IpNumber::TCP => (TCP_LEN, 16),
            IpNumber::UDP => (Udp::LEN, 6),
            _ => return None,
        };
        (!self.is_fragment && self.payload + header_len <= self.end).then_some(self.payload + at)
    }

    /// The source and destination ports of TCP or UDP.
    pub(super) fn ports(&self, frame: &[u8]) -> Option<[u16; 2]> {
        self.checksum_at().map(|_| [word(frame, self.payload), word(frame, self.payload + 2)])
    }

    fn header_sum(&self, frame: &[u8]) -> Sum16BitWords {
        let len = usize::from(frame[self.start] & 0xf) * 4;
        Sum16BitWords::new().add_slice(&frame[self.start..self.payload.min(self.start + len)])
    }

    fn payload_sum(&self, frame: &[u8]) -> Sum16BitWords {
        let payload = &frame[self.payload..self.end];
        let add = |mut sum: Sum16BitWords, address| match address {
            IpAddr::V4(address) => sum.add_4bytes(address.octets()),
            IpAddr::V6(address) => sum.add_16bytes(address.octets()),
        };
        add(add(Sum16BitWords::new(), self.source), self.destination)
            .add_2bytes([0, self.protocol.0])
            .add_4bytes((payload.len() as u32).to_be_bytes())
            .add_slice(payload)
    }

    /// Tells a receive's completion which headers the frame has, and which are sound.
    pub(super) fn report(&self, frame: &[u8], cqe: &mut Cqe) {
        let is_v4 = self.source.is_ipv4();
        let sum = Sum16BitWords::new().add_slice(&frame[self.start..self.end]);
        cqe.checksum = (!sum.ones_complement()).to_ne_bytes();
        cqe.header_types |= if is_v4 { header_type::IPV4 } else { header_type::IPV6 };
        if !is_v4 || self.header_sum(frame).ones_complement() == 0 {
            cqe.checks |= frame_check::L3;
        }
        let Some(at) = self.checksum_at() else { return };
        let is_udp = self.protocol == IpNumber::UDP;
        cqe.header_types |= if is_udp { header_type::UDP } else { header_type::TCP };
        let has_none = is_udp && is_v4 && word(frame, at) == 0;
        if has_none || self.payload_sum(frame).ones_complement() == 0 {
            cqe.checks |= frame_check::L4;
        }
    }
}

/// Fills in the checksums that `wanted` names, where the frame has them.
pub(super) fn fill_checksums(frame: &mut [u8], wanted: u8) {
    let Some(packet) = Packet::of(frame) else { return };
    if wanted & checksum::L3 != 0 && packet.source.is_ipv4() {
        let at = packet.start + IPV4_CHECKSUM_AT;
        set_word(frame, at, 0);
        set_word(frame, at, packet.header_sum(frame).ones_complement().to_be());
    }
    if let Some(at) = packet.checksum_at().filter(|_| wanted & checksum::L4 != 0) {
        set_word(frame, at, 0);
        set_word(frame, at, packet.payload_sum(frame).to_ones_complement_with_no_zero().to_be());
    }
}

/// Bounds what one WQE can make the model hold. No stack comes near it.
const MOST_REPEATED_HEADERS: usize = 4 << 20;

/// Cuts a frame of TCP or UDP into frames that each have its headers and `len` bytes of its data.
pub(super) fn segment(frame: &[u8], len: usize) -> Option<Vec<Vec<u8>>> {
    let packet = Packet::of(frame).filter(|packet| packet.checksum_at().is_some() && len > 0)?;
    let (ip, transport) = (packet.start, packet.payload);
    let is_tcp = packet.protocol == IpNumber::TCP;
    let header_len = if is_tcp { usize::from(frame[transport + 12] >> 4) * 4 } else { Udp::LEN };
    let is_whole = !is_tcp || header_len >= TCP_LEN;
    let (headers, data) = frame.split_at_checked(transport + header_len).filter(|_| is_whole)?;
    let count = data.len().div_ceil(len);
    if count * headers.len() > MOST_REPEATED_HEADERS {
        return None;
    }
    let cut = |(index, data): (usize, &[u8])| {
        let mut part = [headers, data].concat();
        let end = part.len();
        if packet.source.is_ipv4() {
            set_word(&mut part, ip + 2, (end - ip) as u16);
            set_word(&mut part, ip + 4, word(frame, ip + 4).wrapping_add(index as u16));
        } else {
            set_word(&mut part, ip + 4, (end - ip - Grh::LEN) as u16);
        }
        if !is_tcp {
            set_word(&mut part, transport + 4, (end - transport) as u16);
            return Some(part);
        }
        let sequence: &mut [u8; 4] = part[transport + 4..].first_chunk_mut()?;
        *sequence = u32::from_be_bytes(*sequence).wrapping_add((index * len) as u32).to_be_bytes();
        let flags = part.get_mut(transport + 13)?;
        *flags &= if index == 0 { !0 } else { !FIRST_FLAGS };
        *flags &= if index + 1 == count { !0 } else { !LAST_FLAGS };
        Some(part)
    };
    data.chunks(len).enumerate().map(cut).collect()
}

pub(super) fn insert_tag(frame: &mut Vec<u8>, tag: [u8; 2]) {
    let at = TAG_AT.min(frame.len());
    frame.splice(at..at, [Ethernet::VLAN.to_be_bytes(), tag].concat());
}

/// Moves the tag of a frame that has one into its completion.
pub(super) fn strip_tag(frame: &mut Vec<u8>, cqe: &mut Cqe) {
    cqe.vlan = word(frame, TAG_AT + 2).into();
    cqe.header_types |= header_type::VLAN;
    frame.drain(TAG_AT..TAG_AT + VlanTag::LEN);
}

fn word(frame: &[u8], at: usize) -> u16 {
    u16::from_be_bytes([frame[at], frame[at + 1]])
}

fn set_word(frame: &mut [u8], at: usize, value: u16) {
    frame[at..at + 2].copy_from_slice(&value.to_be_bytes());
}

#[cfg(test)]
mod tests {
    use etherparse::PacketBuilder;
    use proptest::prelude::*;

    use super::*;

    const BOTH: u8 = checksum::L3 | checksum::L4;

    fn tcp(sequence: u32, is_last: bool, data: &[u8]) -> Vec<u8> {
        let ip = PacketBuilder::ethernet2([2; 6], [4; 6]).ipv6([1; 16], [3; 16], 9);
        let tcp = ip.tcp(5, 6, sequence, 7);
        let mut frame = Vec::new();
        if is_last { tcp.psh().fin() } else { tcp }.write(&mut frame, data).unwrap();
        frame
    }

    #[test]
    fn segments_are_what_a_stack_would_have_sent() {
        let data: Vec<u8> = (0..=250).collect();
        let mut parts = segment(&tcp(u32::MAX, true, &data), 101).unwrap();
        parts.iter_mut().for_each(|part| fill_checksums(part, BOTH));
        let expected = [
            tcp(u32::MAX, false, &data[..101]),
            tcp(100, false, &data[101..202]),
            tcp(201, true, &data[202..]),
        ];
        assert_eq!(parts, expected);
    }

    #[test]
    fn a_frame_is_not_cut_into_more_than_memory_can_hold() {
        let frame = tcp(0, true, &[0; 65_000]);
        assert_eq!([8, 1].map(|len| segment(&frame, len).map(|it| it.len())), [Some(8125), None]);
    }

    #[test]
    fn a_damaged_datagram_fails_only_its_own_check() {
        let ip = PacketBuilder::ethernet2([2; 6], [4; 6]).ipv4([1; 4], [3; 4], 9);
        let mut frame = Vec::new();
        ip.udp(5, 6).write(&mut frame, b"odd").unwrap();
        let checks = |frame: &[u8]| {
            let mut cqe = Cqe::default();
            Packet::of(frame).unwrap().report(frame, &mut cqe);
            cqe.checks
        };
        assert_eq!(checks(&frame), frame_check::L3 | frame_check::L4);
        *frame.last_mut().unwrap() ^= 1;
        assert_eq!(checks(&frame), frame_check::L3);
    }

    proptest! {
        #![proptest_config(crate::seeded(512))]

        #[test]
        fn no_frame_loses_bytes(
            edits in prop::collection::vec((12..74_usize, any::<u8>()), 0..4),
            is_v4: bool,
            kept in 0..120_usize,
            len in 0..20_usize,
        ) {
            let mut frame = tcp(1, true, &[7; 40]);
            if is_v4 {
                frame[12..24].copy_from_slice(&[8, 0, 0x45, 0, 0, 100, 0, 0, 0, 0, 9, 6]);
            }
            edits.into_iter().for_each(|(at, byte)| frame[at] = byte);
            frame.truncate(kept);
            fill_checksums(&mut frame, BOTH);
            Packet::of(&frame).inspect(|packet| packet.report(&frame, &mut Cqe::default()));
            if let Some(parts) = segment(&frame, len).filter(|parts| !parts.is_empty()) {
                prop_assert!(parts.concat().len() >= frame.len());
            }
        }
    }
}
