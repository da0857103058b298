//! TCP segmentation and coalescing, by which one system call moves 64 KiB instead of 2.
//!
//! tun-rs 2.8 does the same work in more instructions. Callgrind counts, on x86-64, for each of 32
//! IPv4 segments of 2,004 bytes:
//!
//! | | Here | tun-rs |
//! |---|---|---|
//! | Segmenting | 1,236 | 1,281 |
//! | Coalescing | 1,544 | 2,454 |
//!
//! It also wants buffers for all segments at once, where this fills one registered buffer at a time
//! as they come free. To coalesce, it needs each packet copied into a buffer with headroom first.

use etherparse::checksum::Sum16BitWords;
use etherparse::{IpNumber, Ipv4HeaderSlice, Ipv6HeaderSlice, TcpHeaderSlice};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The longest packet that the kernel gives or takes.
pub(super) const MAX_PACKET: usize = 65_535;

const NEEDS_CHECKSUM: u8 = 1;
const SEGMENT_TCP_V4: u8 = 1;
const SEGMENT_TCP_V6: u8 = 4;

// Byte offsets in the IP and TCP headers.
const V4_LENGTH: usize = 2;
const V4_ID: usize = 4;
const V4_CHECKSUM: usize = 10;
const V6_LENGTH: usize = 4;
const V6_HEADER_LEN: usize = 40;
const TCP_SEQUENCE: usize = 4;
const TCP_FLAGS: usize = 13;
const TCP_CHECKSUM: usize = 16;

const FIN: u8 = 0x01;
const PSH: u8 = 0x08;
const ACK: u8 = 0x10;
const CWR: u8 = 0x80;

/// Linux's `virtio_net_hdr`, which precedes each packet of the device.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct VnetHeader {
    flags: u8,
    segmentation: u8,
    header_len: u16,
    segment_len: u16,
    checksum_start: u16,
    checksum_offset: u16,
}

/// A packet from the kernel, as the packets that it stands for.
pub(super) struct Segmenter {
    packet: Box<[u8]>,
    len: usize,
    vnet: VnetHeader,
    /// The bytes of headers that each segment repeats.
    header_len: usize,
    /// Where the next segment's payload starts.
    position: usize,
}

impl Segmenter {
    pub(super) fn new() -> Self {
        let packet = vec![0; MAX_PACKET].into();
        Self { packet, len: 0, vnet: VnetHeader::default(), header_len: 0, position: 0 }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.position >= self.len
    }

    /// Takes the next packet, which `read` puts into the buffer that it is given.
    pub(super) fn fill<E>(
        &mut self,
        read: impl FnOnce(&mut [u8]) -> Result<(VnetHeader, usize), E>,
    ) -> Result<(), E> {
        (self.vnet, self.len) = read(&mut self.packet)?;
        let tcp = usize::from(self.vnet.checksum_start);
        let header =
            self.packet().get(tcp..).and_then(|rest| TcpHeaderSlice::from_slice(rest).ok());
        let segmented = self.vnet.segmentation != 0 && tcp >= 20 && self.vnet.segment_len > 0;
        self.header_len =
            header.filter(|_| segmented).map_or(0, |header| tcp + header.slice().len());
        self.position = self.header_len;
        Ok(())
    }

    fn packet(&self) -> &[u8] {
        &self.packet[..self.len]
    }

    /// The length of the next packet.
    pub(super) fn next_len(&self) -> usize {
        let rest = self.len - self.position;
        let limit = if self.header_len == 0 { rest } else { self.vnet.segment_len.into() };
        self.header_len + rest.min(limit)
    }

    /// Writes the next packet into `out`, which must have its length.
    pub(super) fn write_next(&mut self, out: &mut [u8]) {
        let (headers, payload) = out.split_at_mut(self.header_len);
        headers.copy_from_slice(&self.packet[..self.header_len]);
        payload.copy_from_slice(&self.packet[self.position..][..payload.len()]);
        let sent = self.position - self.header_len;
        self.position += payload.len();
        if self.header_len > 0 {
            self.make_segment(out, sent);
        }
        let start = usize::from(self.vnet.checksum_start);
        let field = start + usize::from(self.vnet.checksum_offset);
        if self.vnet.flags & NEEDS_CHECKSUM != 0 && field + 2 <= out.len() {
            let sum = add_bulk(Sum16BitWords::new(), &out[start..]);
            out[field..][..2].copy_from_slice(&sum.to_ones_complement_with_no_zero().to_ne_bytes());
        }
    }

    /// Turns the copied headers into those of the segment that follows `sent` bytes.
    fn make_segment(&self, out: &mut [u8], sent: usize) {
        let start = usize::from(self.vnet.checksum_start);
        if is_v4(out) {
            let number = sent / usize::from(self.vnet.segment_len);
            put(out, V4_ID, get(out, V4_ID).wrapping_add(number as u16));
        }
        set_ip_length(out, start);
        let tcp = &mut out[start..];
        let sequence = (sequence(tcp).wrapping_add(sent as u32)).to_be_bytes();
        tcp[TCP_SEQUENCE..][..4].copy_from_slice(&sequence);
        tcp[TCP_FLAGS] &=
            !(if sent > 0 { CWR } else { 0 } | if self.is_empty() { 0 } else { FIN | PSH });
        // The kernel has summed the pseudo-header, with the length of the whole.
        let lengths = [get(tcp, TCP_CHECKSUM), !((self.len - start) as u16), tcp.len() as u16];
        let sum = Sum16BitWords::new().add_slice(lengths.map(u16::to_be_bytes).as_flattened());
        tcp[TCP_CHECKSUM..][..2].copy_from_slice(&(!sum.ones_complement()).to_ne_bytes());
    }
}

/// Joins consecutive segments of one TCP connection.
pub(super) struct Coalescer {
    packet: Vec<u8>,
    first: Option<Segment>,
}

#[derive(Clone, Copy)]
struct Segment {
    tcp_start: usize,
    header_len: usize,
    payload_len: usize,
}

impl Segment {
    /// The shape of a packet that is plain TCP data with sound checksums.
    fn of(packet: &[u8]) -> Option<Self> {
        let (tcp_start, len) = match Ipv4HeaderSlice::from_slice(packet) {
            Ok(ip) => (ip.protocol() == IpNumber::TCP
                && !ip.is_fragmenting_payload()
                && has_valid_checksum(&ip))
            .then(|| (ip.slice().len(), usize::from(ip.total_len())))?,
            Err(_) => Ipv6HeaderSlice::from_slice(packet)
                .ok()
                .filter(|ip| ip.next_header() == IpNumber::TCP)
                .map(|ip| (V6_HEADER_LEN, V6_HEADER_LEN + usize::from(ip.payload_length())))?,
        };
        let tcp = &packet[tcp_start..];
        let header_len = tcp_start + TcpHeaderSlice::from_slice(tcp).ok()?.slice().len();
        let plain = len == packet.len() && len > header_len && tcp[TCP_FLAGS] & !PSH == ACK;
        (plain && add_bulk(pseudo_header(packet, tcp.len()), tcp).ones_complement() == 0)
            .then(|| Self { tcp_start, header_len, payload_len: len - header_len })
    }
}

impl Coalescer {
    pub(super) fn new() -> Self {
        Self { packet: Vec::with_capacity(MAX_PACKET), first: None }
    }

    /// Passes a packet on to `write`, now or at the next [`flush`](Self::flush), keeping the order.
    pub(super) fn push(&mut self, packet: &[u8], write: &mut impl FnMut(VnetHeader, &[u8])) {
        // Only a packet of which two fit together is worth the look.
        let segment = (packet.len() <= MAX_PACKET / 2).then(|| Segment::of(packet)).flatten();
        let Some(segment) = segment else {
            self.flush(write);
            return write(VnetHeader::default(), packet);
        };
        if self.first.is_some_and(|first| self.continues(first, segment, packet)) {
            self.packet.extend_from_slice(&packet[segment.header_len..]);
        } else {
            self.flush(write);
            self.packet.extend_from_slice(packet);
            self.first = Some(segment);
        }
        let flags = segment.tcp_start + TCP_FLAGS;
        self.packet[flags] = packet[flags];
    }

    /// Whether `packet` is the next of the held segments, and differs only as segments do.
    fn continues(&self, first: Segment, next: Segment, packet: &[u8]) -> bool {
        let tcp = first.tcp_start;
        let held = self.packet.len() - first.header_len;
        let same = |range: std::ops::Range<usize>| self.packet[range.clone()] == packet[range];
        let same_ip = || match is_v4(packet) {
            true => {
                same(0..V4_LENGTH) && same(V4_ID + 2..V4_CHECKSUM) && same(V4_CHECKSUM + 2..tcp)
            }
            false => same(0..V6_LENGTH) && same(V6_LENGTH + 2..tcp),
        };
        (next.tcp_start, next.header_len) == (tcp, first.header_len)
            && self.packet[tcp + TCP_FLAGS] & PSH == 0
            && held.is_multiple_of(first.payload_len)
            && next.payload_len <= first.payload_len
            && self.packet.len() + next.payload_len <= MAX_PACKET
            && sequence(&packet[tcp..]) == sequence(&self.packet[tcp..]).wrapping_add(held as u32)
            && same_ip()
            && same(tcp..tcp + TCP_SEQUENCE)
            && same(tcp + TCP_SEQUENCE + 4..tcp + TCP_FLAGS)
            && same(tcp + TCP_FLAGS + 1..tcp + TCP_CHECKSUM)
            && same(tcp + TCP_CHECKSUM + 2..first.header_len)
    }

    /// Writes the held segments as one packet, whose TCP checksum the kernel takes on trust.
    pub(super) fn flush(&mut self, write: &mut impl FnMut(VnetHeader, &[u8])) {
        let Some(Segment { tcp_start, header_len, payload_len }) = self.first.take() else {
            return;
        };
        let packet = &mut self.packet;
        set_ip_length(packet, tcp_start);
        let sum = !pseudo_header(packet, packet.len() - tcp_start).ones_complement();
        packet[tcp_start + TCP_CHECKSUM..][..2].copy_from_slice(&sum.to_ne_bytes());
        let kind = if is_v4(packet) { SEGMENT_TCP_V4 } else { SEGMENT_TCP_V6 };
        let vnet = VnetHeader {
            flags: NEEDS_CHECKSUM,
            segmentation: if packet.len() > header_len + payload_len { kind } else { 0 },
            header_len: header_len as u16,
            segment_len: payload_len as u16,
            checksum_start: tcp_start as u16,
            checksum_offset: TCP_CHECKSUM as u16,
        };
        write(vnet, packet);
        packet.clear();
    }
}

fn has_valid_checksum(ip: &Ipv4HeaderSlice<'_>) -> bool {
    Sum16BitWords::new().add_slice(ip.slice()).ones_complement() == 0
}

/// [`Sum16BitWords::add_slice`] for payloads, in fewer instructions. That function
/// folds the carry in after each word; this one collects the carries and folds them once.
fn add_bulk(sum: Sum16BitWords, bytes: &[u8]) -> Sum16BitWords {
    let (words, rest) = bytes.as_chunks();
    let total: u128 = words.iter().map(|&word| u128::from(u64::from_ne_bytes(word))).sum();
    sum.add_slice(&total.to_ne_bytes()).add_slice(rest)
}

fn is_v4(packet: &[u8]) -> bool {
    packet[0] >> 4 == 4
}

fn get(bytes: &[u8], at: usize) -> u16 {
    u16::from_be_bytes([bytes[at], bytes[at + 1]])
}

fn put(bytes: &mut [u8], at: usize, value: u16) {
    bytes[at..at + 2].copy_from_slice(&value.to_be_bytes());
}

fn sequence(tcp: &[u8]) -> u32 {
    u32::from(get(tcp, TCP_SEQUENCE)) << 16 | u32::from(get(tcp, TCP_SEQUENCE + 2))
}

/// Makes the IP header, which ends at `header_len`, agree with the packet's length.
fn set_ip_length(packet: &mut [u8], header_len: usize) {
    let len = packet.len();
    if !is_v4(packet) {
        return put(packet, V6_LENGTH, len.saturating_sub(V6_HEADER_LEN) as u16);
    }
    put(packet, V4_LENGTH, len as u16);
    put(packet, V4_CHECKSUM, 0);
    let sum = Sum16BitWords::new().add_slice(&packet[..header_len]).ones_complement();
    packet[V4_CHECKSUM..][..2].copy_from_slice(&sum.to_ne_bytes());
}

fn pseudo_header(packet: &[u8], tcp_len: usize) -> Sum16BitWords {
    let addresses = if is_v4(packet) { &packet[12..20] } else { &packet[8..V6_HEADER_LEN] };
    let [high, low] = (tcp_len as u16).to_be_bytes();
    Sum16BitWords::new().add_slice(addresses).add_4bytes([0, IpNumber::TCP.0, high, low])
}

#[cfg(test)]
mod tests {
    use etherparse::PacketBuilder;
    use ferrib_fuzz::{reached, run};

    use super::*;

    /// A segment as another implementation builds it, checksums and all.
    fn segment(v6: bool, sequence: u32, payload: &[u8]) -> Vec<u8> {
        let ip = match v6 {
            true => PacketBuilder::ipv6([1; 16], [2; 16], 64),
            false => PacketBuilder::ipv4([192, 0, 2, 1], [192, 0, 2, 2], 64),
        };
        let mut packet = Vec::new();
        ip.tcp(1000, 2000, sequence, 500).ack(9).write(&mut packet, payload).unwrap();
        packet
    }

    fn joined(packets: &[Vec<u8>]) -> Vec<(VnetHeader, Vec<u8>)> {
        let (mut coalescer, mut written) = (Coalescer::new(), Vec::new());
        let mut write = |vnet, packet: &[u8]| written.push((vnet, packet.to_vec()));
        packets.iter().for_each(|packet| coalescer.push(packet, &mut write));
        coalescer.flush(&mut write);
        written
    }

    #[test]
    fn segments_are_joined_and_split_back_into_the_same_segments() {
        let data: Vec<u8> = (0..2501).map(|index| (index * 7) as u8).collect();
        for (v6, tcp) in [(false, 20), (true, 40)] {
            let sequences = (0..3).map(|index: u32| (u32::MAX - 1500).wrapping_add(index * 1000));
            let build = |(sequence, payload)| segment(v6, sequence, payload);
            let segments: Vec<_> = sequences.zip(data.chunks(1000)).map(build).collect();
            let [(vnet, whole)] = &joined(&segments)[..] else { panic!("not one packet") };
            assert_eq!((vnet.segment_len, &whole[tcp + 20..]), (1000, &data[..]));

            let again = split(&(*vnet, whole.clone()));
            assert_eq!(again.len(), segments.len());
            for (out, expected) in again.iter().zip(&segments) {
                assert_eq!((&out[..4], &out[12..]), (&expected[..4], &expected[12..]));
            }
        }
    }

    #[test]
    fn a_bulk_sum_is_that_of_etherparse_at_every_length() {
        let start = || Sum16BitWords::new().add_2bytes([0xab, 0xcd]);
        for bytes in [vec![0xff; 100], (0..100u8).map(|n| n.wrapping_mul(151)).collect()] {
            for len in 0..=bytes.len() {
                let expected = start().add_slice(&bytes[..len]).ones_complement();
                assert_eq!(add_bulk(start(), &bytes[..len]).ones_complement(), expected, "{len}");
            }
        }
    }

    #[test]
    fn a_gap_or_a_bad_checksum_is_not_joined() {
        let mut damaged = segment(false, 200, &[1; 100]);
        damaged[70] ^= 1;
        let packets = [segment(false, 0, &[1; 100]), segment(false, 101, &[1; 99]), damaged];
        let written = joined(&packets);
        assert_eq!(
            written.iter().map(|(_, packet)| packet.len()).collect::<Vec<_>>(),
            [140, 139, 140]
        );
        assert_eq!((written[2].0.flags, &written[2].1), (0, &packets[2]));
    }

    /// The packets that the kernel takes `written` for.
    fn split((vnet, whole): &(VnetHeader, Vec<u8>)) -> Vec<Vec<u8>> {
        let mut segmenter = Segmenter::new();
        let read = |buffer: &mut [u8]| {
            buffer[..whole.len()].copy_from_slice(whole);
            Ok::<_, ()>((*vnet, whole.len()))
        };
        segmenter.fill(read).unwrap();
        let next = || {
            let mut out = (!segmenter.is_empty()).then(|| vec![0; segmenter.next_len()])?;
            segmenter.write_next(&mut out);
            Some(out)
        };
        std::iter::from_fn(next).collect()
    }

    /// Joining changes nothing that a receiver could tell, and mends no damage.
    fn coalescer_target(input: &[u8]) {
        let Some((&len, packets)) = input.split_first() else { return };
        let packets: Vec<_> = packets.chunks(usize::from(len).max(1)).map(Vec::from).collect();
        let written = joined(&packets);
        reached(if written.len() < packets.len() { "joined" } else { "apart" });
        // Each segment of IPv4 gets a new ID, and a checksum of zero has two forms.
        let essence = |mut packet: Vec<u8>| {
            let sound = Ipv4HeaderSlice::from_slice(&packet).ok().map(|ip| has_valid_checksum(&ip));
            if let Some(segment) = Segment::of(&packet) {
                let ip = [V4_ID, V4_CHECKSUM].into_iter().filter(|_| sound.is_some());
                ip.chain([segment.tcp_start + TCP_CHECKSUM]).for_each(|at| put(&mut packet, at, 0));
            }
            (sound, packet)
        };
        let seen: Vec<_> = written.iter().flat_map(split).map(essence).collect();
        assert_eq!(seen, packets.into_iter().map(essence).collect::<Vec<_>>());
    }

    #[test]
    fn fuzz_coalescer() {
        let samples = [false, true].map(|v6| {
            let segments = [0, 16, 32].map(|sequence| segment(v6, sequence, &[1; 16]));
            [vec![segments[0].len() as u8], segments.concat()].concat()
        });
        run(coalescer_target, &samples, 5000, &["joined", "apart"]);
    }

    #[test]
    fn a_damaged_ip_header_does_not_get_a_new_checksum() {
        let mut damaged = segment(false, 0, &[1; 100]);
        damaged[8] ^= 1;
        assert_eq!(joined(std::slice::from_ref(&damaged))[0].1, damaged);
    }
}
