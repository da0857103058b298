//! Mutated capture files, and mutated packets of a real session.

#[path = "../../../tests/cli/dump/captures.rs"]
mod captures;
#[path = "../../../tests/cli/dump/compressed.rs"]
mod compressed;

use std::collections::BTreeSet;
use std::ops::ControlFlow;
use std::sync::LazyLock;
use std::time::Duration;

use ferrib::sim::{Fabric, LinkLayer, Testbed};
use ferrib::srp::{FileBackend, Initiator, InitiatorId, Target};
use ferrib::verbs::runtime::Runtime;
use ferrib_files::CaptureFile;
use ferrib_fuzz::{reached, run};
use pcap_file::DataLink;
use pcap_file::pcapng::PcapNgWriter;
use pcap_file::pcapng::blocks::enhanced_packet::EnhancedPacketBlock;
use pcap_file::pcapng::blocks::interface_description::{
    InterfaceDescriptionBlock, InterfaceDescriptionOption,
};

use super::file::{self, FileError, Record};
use super::payload::Payloads;
use super::report::Report;
use super::{frame, link};

static INFINIBAND: LazyLock<Vec<Vec<u8>>> = LazyLock::new(|| session(LinkLayer::InfiniBand));
static ETHERNET: LazyLock<Vec<Vec<u8>>> = LazyLock::new(|| session(LinkLayer::Ethernet));

/// One packet of each kind, from bringing up two ports to an SRP write between them.
fn session(layer: LinkLayer) -> Vec<Vec<u8>> {
    let fabric = Fabric::builder().layer(layer).runtime(Runtime::virtual_time(1)).record(true);
    let testbed = Testbed::on(fabric.build().unwrap()).unwrap();
    let nodes = match layer {
        LinkLayer::InfiniBand => ["a", "b"],
        LinkLayer::Ethernet => ["a,ip=192.0.2.1/24", "b,ip=192.0.2.2/24"],
    };
    let [client, server] = nodes.map(|node| testbed.port(node).unwrap());
    let image = tempfile::NamedTempFile::new().unwrap();
    image.as_file().set_len(4096).unwrap();
    let target = Target::builder().port(&server).lun(FileBackend::open(&image).unwrap());
    let target = target.allow(InitiatorId::of(&client).unwrap()).start().unwrap();
    let mut initiator = Initiator::connect(&client, target.address()).unwrap();
    let disk = initiator.open(0).unwrap();
    initiator.write_at(&disk, 0, &[1; 512]).unwrap();

    let (mut kinds, mut payloads) = (BTreeSet::new(), Payloads::default());
    let mut packets = testbed.fabric().take_packets();
    packets.retain(|packet| {
        let mut kind = decode(link(layer), packet.bytes(), &mut payloads).into_line();
        kind.retain(|letter| letter.is_ascii_uppercase());
        kinds.insert(kind)
    });
    packets.iter().map(|packet| packet.bytes().to_vec()).collect()
}

fn link(layer: LinkLayer) -> u16 {
    if layer == LinkLayer::Ethernet { link::ETHERNET } else { link::INFINIBAND }
}

fn decode(link: u16, bytes: &[u8], payloads: &mut Payloads) -> Report {
    let mut report = Report::default();
    let record = Record { time: None, link, bytes, original_len: bytes.len() + 100 };
    _ = frame::decode(&record, payloads, &mut report);
    report
}

fn check(report: Report) {
    let line = report.into_line();
    assert!(!line.is_empty() && !line.contains(char::is_control), "{line:?}");
    let kinds = ["| MAD", "| CM", "| SRP", "| IPoIB", "| Ethernet"];
    kinds.into_iter().filter(|kind| line.contains(kind)).for_each(reached);
}

/// Decodes `input` where the session's login has been seen, and where it has not.
fn packet(layer: LinkLayer, session: &[Vec<u8>], input: &[u8]) {
    let mut informed = Payloads::default();
    session.iter().for_each(|packet| _ = decode(link(layer), packet, &mut informed));
    check(decode(link(layer), input, &mut informed));
    let others = [DataLink::IPOIB, DataLink::LINUX_SLL, DataLink::LINUX_SLL2, DataLink::NFLOG];
    for link in others.map(|it| u32::from(it) as u16).into_iter().chain([link(layer)]) {
        check(decode(link, input, &mut Payloads::default()));
    }
}

#[test]
fn any_infiniband_packet_makes_one_printable_line() {
    // An ARP request behind IPoIB's header, in the place where a capture of an interface has it.
    let arp = [&[0; 40][..], &[8, 6, 0, 0, 0, 32, 8, 0, 20, 4, 0, 2], &[7; 48]].concat();
    let samples = [&INFINIBAND[..], &[arp]].concat();
    let target = |input: &[u8]| packet(LinkLayer::InfiniBand, &INFINIBAND, input);
    run(target, &samples, 500, &["| MAD", "| CM", "| SRP", "| IPoIB"]);
}

#[test]
fn any_ethernet_frame_makes_one_printable_line() {
    let target = |input: &[u8]| packet(LinkLayer::Ethernet, &ETHERNET, input);
    run(target, &ETHERNET, 500, &["| Ethernet", "| CM", "| SRP"]);
}

fn pcap(layer: LinkLayer, packet: &[u8]) -> Vec<u8> {
    let path = tempfile::NamedTempFile::new().unwrap();
    let mut file = CaptureFile::create(path.path(), layer).unwrap();
    (0..2).for_each(|_| file.write(Duration::from_millis(1500), packet).unwrap());
    file.flush().unwrap();
    std::fs::read(path).unwrap()
}

fn pcapng(packet: &[u8]) -> Vec<u8> {
    let mut writer = PcapNgWriter::new(Vec::new()).unwrap();
    let mut interface = InterfaceDescriptionBlock::new(DataLink::ETHERNET, 0);
    interface.options.push(InterfaceDescriptionOption::IfTsResol(0x81));
    writer.write_pcapng_block(interface).unwrap();
    // Three units, each half a second.
    let (timestamp, original_len) = (Duration::from_nanos(3), packet.len() as u32);
    let (data, options) = (packet.into(), Vec::new());
    let packet = EnhancedPacketBlock { interface_id: 0, timestamp, original_len, data, options };
    writer.write_pcapng_block(packet).unwrap();
    writer.into_inner()
}

fn capture(input: &[u8]) {
    let mut payloads = Payloads::default();
    let outcome = file::read(input, |record| {
        let mut report = Report::default();
        _ = frame::decode(&record, &mut payloads, &mut report);
        check(report);
        ControlFlow::<()>::Continue(())
    });
    reached(match outcome {
        Ok(_) => "read",
        Err(FileError::NotACapture | FileError::Empty | FileError::Packed(_)) => "no capture",
        Err(FileError::CutOff) => "cut off",
        Err(FileError::Damaged(_)) => "damaged",
        Err(FileError::Read(error)) => panic!("memory cannot fail to be read: {error}"),
    });
}

#[test]
fn any_file_is_read_or_refused() {
    let (packet, frame) = (INFINIBAND.last().unwrap(), ETHERNET.last().unwrap());
    let mut samples = vec![pcap(LinkLayer::InfiniBand, packet), pcapng(frame)];
    let forms = captures::forms(&[frame.clone(), frame.clone()]);
    samples.extend(forms.into_iter().map(|(_, file)| file));
    samples.extend(compressed::forms(&pcapng(frame)).into_iter().map(|(_, file)| file));
    run(capture, &samples, 3000, &["read", "no capture", "cut off", "damaged"]);
}

#[test]
fn a_file_gives_its_first_packet_only_if_that_is_whole() {
    let first = |file: &[u8]| {
        file::read(file, |it| ControlFlow::Break((it.time, it.bytes.to_vec()))).ok()?.break_value()
    };
    for file in [&pcap(LinkLayer::Ethernet, b"frame")[..24 + 16 + 5], &pcapng(b"frame")] {
        assert_eq!(first(file), Some((Some(Duration::from_millis(1500)), b"frame".to_vec())));
        assert!((0..file.len()).all(|len| first(&file[..len]).is_none()));
    }
}
