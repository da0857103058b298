//! The same RoCE v2 frames as each kind of capture holds them.
//!
//! The lab gives these very files to tshark, which vouches that they are what they claim to be.

type Word = fn(u32) -> [u8; 4];
pub const LITTLE: Word = u32::to_le_bytes;
pub const BIG: Word = u32::to_be_bytes;
pub const ETHERNET: u32 = 1;

/// Two numbers of 16 bits, in the byte order of `word`.
fn halves(word: Word, first: u32, second: u32) -> [u8; 4] {
    word(if word(1)[0] == 1 { second << 16 | first } else { first << 16 | second })
}

fn padded(bytes: &[u8]) -> Vec<u8> {
    [bytes, &[0; 3][..bytes.len().wrapping_neg() % 4]].concat()
}

/// Frame N comes N half seconds after the first.
fn timed(frames: &[Vec<u8>]) -> impl Iterator<Item = (u32, u32, &Vec<u8>)> {
    (0..).zip(frames).map(|(index, frame)| (1_700_000_000 + index / 2, index % 2, frame))
}

fn pcap_of_kind(word: Word, magic: u32, link: u32, frames: &[Vec<u8>]) -> Vec<u8> {
    let half_second = if magic == 0xa1b2_3c4d { 500_000_000 } else { 500_000 };
    let mut file =
        [word(magic), halves(word, 2, 4), [0; 4], [0; 4], word(65535), word(link)].concat();
    for (seconds, halves, frame) in timed(frames) {
        let len = frame.len() as u32;
        file.extend([seconds, halves * half_second, len, len].map(word).concat());
        file.extend(if magic == 0xa1b2_cd34 { &[0; 8][..] } else { &[] });
        file.extend(frame);
    }
    file
}

pub fn pcap(word: Word, link: u32, frames: &[Vec<u8>]) -> Vec<u8> {
    pcap_of_kind(word, 0xa1b2_c3d4, link, frames)
}

fn snoop(frames: &[Vec<u8>]) -> Vec<u8> {
    let mut file = [*b"snoo", *b"p\0\0\0", BIG(2), BIG(4)].concat();
    for (seconds, halves, frame) in timed(frames) {
        let (len, body) = (frame.len() as u32, padded(frame));
        let header = [len, len, 24 + body.len() as u32, 0, seconds, halves * 500_000];
        file.extend([header.map(BIG).concat(), body].concat());
    }
    file
}

fn erf(frames: &[Vec<u8>]) -> Vec<Vec<u8>> {
    let record = |(seconds, halves, frame): (u32, u32, &Vec<u8>)| {
        // Two bytes of padding come before the frame, and its FCS after it.
        let body = [&[0; 2], &frame[..], &[0; 4]].concat();
        let lengths = [0x0204_0000 | (16 + body.len() as u32), frame.len() as u32 + 4];
        [[halves << 31, seconds].map(LITTLE).concat(), lengths.map(BIG).concat(), body].concat()
    };
    timed(frames).map(record).collect()
}

fn block(word: Word, kind: u32, parts: &[&[u8]]) -> Vec<u8> {
    let body: Vec<u8> = parts.iter().flat_map(|part| padded(part)).collect();
    let len = word(12 + body.len() as u32);
    [&word(kind)[..], &len, &body, &len].concat()
}

fn option(word: Word, code: u32, value: &[u8]) -> Vec<u8> {
    [&halves(word, code, value.len() as u32)[..], &padded(value)].concat()
}

/// A section for each frame, in turns of either byte order, with text that is not UTF-8, an
/// interface that is not used, and blocks and options that say nothing of packets.
fn pcapng(kind: u32, frames: &[Vec<u8>]) -> Vec<u8> {
    const EPOCH: u32 = 1_600_000_000;
    let section = |(seconds, half, frame): (u32, u32, &Vec<u8>)| {
        let word = [LITTLE, BIG][half as usize];
        let comment = option(word, 1, b"\xe9t\xe9");
        let offset = if half == 0 { [word(EPOCH), [0; 4]] } else { [[0; 4], word(EPOCH)] };
        let options = [
            option(word, 2, b"\xff\xfe"),
            option(word, 0x8001, b"local"),
            // Half seconds.
            option(word, 9, &[0x81]),
            option(word, 14, &offset.concat()),
        ];
        let used = block(word, 1, &[&halves(word, ETHERNET, 0), &[0; 4], &options.concat()]);
        let unused = block(word, 1, &[&halves(word, 147, 0), &[0; 4]]);
        let len = word(frame.len() as u32);
        let rest = [[0; 4], word((seconds - EPOCH) * 2 + half), len, len].concat();
        let (interfaces, packet) = match kind {
            2 => ([unused, used], block(word, 2, &[&halves(word, 1, 9), &rest, frame, &comment])),
            3 => ([used, unused], block(word, 3, &[&len, frame])),
            _ => ([unused, used], block(word, 6, &[&word(1), &rest, frame, &comment])),
        };
        let start: [&[u8]; 4] = [&word(0x1a2b_3c4d), &halves(word, 1, 0), &[0xff; 8], &comment];
        let names = block(word, 4, &[&[0; 4], &comment]);
        let statistics = block(word, 5, &[&[0; 12], &comment]);
        let unknown = block(word, 0x8000_0777, &[b"local"]);
        [block(word, 0x0a0d_0d0a, &start), interfaces.concat(), names, unknown, packet, statistics]
    };
    timed(frames).flat_map(section).flatten().collect()
}

fn in_ipv4(protocol: u8, parts: &[&[u8]]) -> Vec<u8> {
    let body = parts.concat();
    let [high, low] = (20 + body.len() as u16).to_be_bytes();
    let ip = [0x45, 0, high, low, 0, 0, 0, 0, 64, protocol, 0, 0, 198, 51, 100, 1, 198, 51, 100, 2];
    [&[2; 12][..], &[8, 0], &ip, &body].concat()
}

fn in_udp(port: u16, header: &[u8], frame: &[u8]) -> Vec<u8> {
    let udp = [50_000, port, (8 + header.len() + frame.len()) as u16, 0].map(u16::to_be_bytes);
    in_ipv4(17, &[&udp.concat(), header, frame])
}

fn nflog(frame: &[u8]) -> Vec<u8> {
    let attribute = |kind, value: &[u8]| {
        [&halves(LITTLE, 4 + value.len() as u32, kind)[..], &padded(value)].concat()
    };
    let family = if frame[12] == 8 { 2 } else { 10 };
    [vec![family, 0, 0, 0], attribute(10, b"rdma\0"), attribute(9, &frame[14..])].concat()
}

/// Each capture of `frames`, which have no VLAN tags, and a name for it.
pub fn forms(frames: &[Vec<u8>]) -> Vec<(&'static str, Vec<u8>)> {
    let each = |link, change: &dyn Fn(&[u8]) -> Vec<u8>| {
        pcap(LITTLE, link, &Vec::from_iter(frames.iter().map(|frame| change(frame))))
    };
    let tagged = |tags: &[u8]| each(ETHERNET, &|it| [&it[..12], tags, &it[12..]].concat());
    let gre = |header: &[u8]| each(ETHERNET, &|it| in_ipv4(47, &[header, it]));
    let family = |frame: &[u8]| if frame[12] == 8 { 2 } else { 24 };
    let erspan_iii = [&[0x10, 0, 0x22, 0xeb, 0, 0, 0, 1, 0x20][..], &[0; 10], &[1], &[0; 8]];
    let geneve = [1, 0, 0x65, 0x58, 0, 0, 1, 0, 0xff, 0xff, 1, 0];
    vec![
        ("plain", pcap(LITTLE, ETHERNET, frames)),
        ("big-endian", pcap(BIG, ETHERNET, frames)),
        ("nanoseconds", pcap_of_kind(LITTLE, 0xa1b2_3c4d, ETHERNET, frames)),
        ("big-endian-nanoseconds", pcap_of_kind(BIG, 0xa1b2_3c4d, ETHERNET, frames)),
        ("modified", pcap_of_kind(LITTLE, 0xa1b2_cd34, ETHERNET, frames)),
        ("with-fcs", each(0x2400_0000 | ETHERNET, &|it| [it, &[0; 4]].concat())),
        ("snoop", snoop(frames)),
        ("erf", erf(frames).concat()),
        ("erf-in-pcap", pcap(LITTLE, 197, &erf(frames))),
        ("enhanced-blocks", pcapng(6, frames)),
        ("old-blocks", pcapng(2, frames)),
        ("untimed-simple-blocks", pcapng(3, frames)),
        ("raw-ip", each(101, &|it| it[14..].to_vec())),
        ("raw-ip-of-linux", each(12, &|it| it[14..].to_vec())),
        ("null", each(0, &|it| [&LITTLE(family(it)), &it[14..]].concat())),
        ("loop", each(108, &|it| [&BIG(family(it)), &it[14..]].concat())),
        ("cooked", each(113, &|it| [&[0, 0, 0, 1][..], &[0; 10], &it[12..]].concat())),
        ("cooked-2", each(276, &|it| [&it[12..14], &[0; 7], &[1], &[0; 10], &it[14..]].concat())),
        ("cooked-vlan", each(113, &|it| [&[0; 14][..], &[0x81, 0, 0, 7], &it[12..]].concat())),
        ("nflog", each(239, &nflog)),
        ("vlan", tagged(&[0x81, 0, 0, 7])),
        ("service-vlan", tagged(&[0x88, 0xa8, 0, 7])),
        ("two-vlans", tagged(&[0x88, 0xa8, 0, 5, 0x81, 0, 0, 7])),
        ("erspan-1", gre(&[0, 0, 0x88, 0xbe])),
        ("erspan-2", gre(&[0x10, 0, 0x88, 0xbe, 0, 0, 0, 1, 0x10, 0, 0, 1, 0, 0, 0, 0])),
        ("erspan-3", gre(&erspan_iii.concat())),
        ("gre", gre(&[0x20, 0, 0x65, 0x58, 0, 0, 0, 1])),
        ("ip-in-ip", each(ETHERNET, &|it| in_ipv4(if it[12] == 8 { 4 } else { 41 }, &[&it[14..]]))),
        ("vxlan", each(ETHERNET, &|it| in_udp(4789, &[8, 0, 0, 0, 0, 0, 1, 0], it))),
        ("geneve", each(ETHERNET, &|it| in_udp(6081, &geneve, it))),
    ]
}
