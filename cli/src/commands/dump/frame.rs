//! From a captured record down to the transport headers.

use std::borrow::Cow;
use std::net::{IpAddr, Ipv6Addr};

use ferrib::wire::packet::{
    self, Bth, Extensions, Frame, Ip, LinkLayer, Packet, PacketError, Route, Syndrome,
};
use pcap_file::DataLink;
use zerocopy::FromBytes;

use super::file::Record;
use super::ip;
use super::payload::Payloads;
use super::report::Report;

const ERF_INFINIBAND: u8 = 21;
const ERF_HEADER: usize = 16;
/// What Linux puts before the IPoIB header in a capture of an IPoIB interface.
const IPOIB_PSEUDO_HEADER: usize = 40;

/// Adds all that can be said of a record.
pub fn decode(record: &Record<'_>, payloads: &mut Payloads, report: &mut Report) {
    if record.link == DataLink::IPOIB {
        match record.bytes.get(IPOIB_PSEUDO_HEADER..).and_then(ip::describe_ipoib) {
            Some(summary) => report.content("IPoIB", summary),
            None => report.problem("cut off, or neither IP nor ARP"),
        };
        return;
    }
    match unwrap(record) {
        Ok((layer, bytes, snapped)) => decode_frame(layer, &bytes, snapped, payloads, report),
        Err(problem) => _ = report.problem(problem),
    }
}

/// The frame in a record, and whether the capture cut it short.
fn unwrap<'a>(record: &Record<'a>) -> Result<(LinkLayer, Cow<'a, [u8]>, bool), String> {
    let &Record { bytes, snapped, .. } = record;
    // `tcpdump -i any` keeps an Ethernet header's type, but not its addresses.
    let cooked = |type_at: usize, len: usize| {
        let (header, rest) = bytes.split_at_checked(len).ok_or("the record is cut off")?;
        let frame = [&[0; 12], &header[type_at..][..2], rest].concat();
        Ok((LinkLayer::Ethernet, frame.into(), snapped))
    };
    match record.link {
        DataLink::ETHERNET => Ok((LinkLayer::Ethernet, bytes.into(), snapped)),
        DataLink::INFINIBAND => Ok((LinkLayer::InfiniBand, bytes.into(), snapped)),
        DataLink::ERF => strip_erf(bytes).map(|(it, cut)| (LinkLayer::InfiniBand, it.into(), cut)),
        DataLink::LINUX_SLL => cooked(14, 16),
        DataLink::LINUX_SLL2 => cooked(0, 20),
        other => Err(format!("link type {} carries no RDMA", u32::from(other))),
    }
}

fn decode_frame(
    layer: LinkLayer,
    bytes: &[u8],
    snapped: bool,
    payloads: &mut Payloads,
    report: &mut Report,
) {
    report.field("length", bytes.len());
    let (route, transport) = match Route::parse(layer, bytes) {
        Ok(parts) => parts,
        Err(error) => {
            if layer == LinkLayer::Ethernet {
                describe_foreign_frame(bytes, report);
            }
            report.problem(error);
            return;
        }
    };
    let (source, destination) = describe_route(&route, report);
    let bth = Bth::read_from_prefix(transport).map(|(bth, _)| describe_bth(&bth, report));
    match Packet::parse(layer, bytes) {
        Ok(packet) => {
            describe_extensions(&packet.extensions, report);
            if !packet.payload.is_empty() {
                report.count("payload", packet.payload.len() as u64);
            }
            payloads.decode(&packet, &source, &destination, report);
        }
        Err(error) => _ = report.problem(error),
    }
    if bth.is_ok() {
        check_crcs(packet::verify(layer, bytes).err(), snapped, report);
    }
}

/// The packet in an ERF record, and whether the capture cut it short.
fn strip_erf(record: &[u8]) -> Result<(&[u8], bool), String> {
    const MORE: u8 = 0x80;
    let cut_off = || "the record is cut off in its ERF header".to_owned();
    let (header, mut rest) = record.split_first_chunk::<ERF_HEADER>().ok_or_else(cut_off)?;
    let [.., kind, _flags, _, _, _, _, high, low] = *header;
    if kind & !MORE != ERF_INFINIBAND {
        return Err(format!("ERF record type {}", kind & !MORE));
    }
    let mut more = kind & MORE != 0;
    while more {
        let (extension, after) = rest.split_first_chunk::<8>().ok_or_else(cut_off)?;
        (more, rest) = (extension[0] & MORE != 0, after);
    }
    let whole = rest.get(..u16::from_be_bytes([high, low]).into());
    Ok((whole.unwrap_or(rest), whole.is_none()))
}

fn check_crcs(error: Option<PacketError>, snapped: bool, report: &mut Report) {
    match error {
        None | Some(PacketError::Truncated("VCRC")) => report.field("icrc", "ok"),
        Some(PacketError::Vcrc { .. }) => {
            report.field("icrc", "ok").field("vcrc", "bad").say("[BAD VCRC]")
        }
        // The packet may well have been sound.
        Some(PacketError::Truncated(_)) if snapped => report.problem("cut off by the capture"),
        Some(_) => report.field("icrc", "bad").say("[BAD ICRC]"),
    };
}

/// Returns the names of the two ends.
fn describe_route(route: &Route, report: &mut Report) -> (String, String) {
    let (link, source, destination) = match route {
        Route::InfiniBand { lrh, .. } => {
            report.field("slid", lrh.slid().0).field("dlid", lrh.dlid().0);
            report.field("vl", lrh.vl()).field("sl", lrh.sl());
            ("infiniband", format!("LID {}", lrh.slid()), format!("LID {}", lrh.dlid()))
        }
        Route::RoceV1 { grh, .. } => ("roce-v1", grh.sgid().to_string(), grh.dgid().to_string()),
        Route::RoceV2 { ip, .. } => {
            let [source, destination]: [IpAddr; 2] = match ip {
                Ip::V4(ip) => [ip.source(), ip.destination()].map(Into::into),
                Ip::V6(ip) => [ip.sgid(), ip.dgid()].map(|gid| Ipv6Addr::from(gid.0).into()),
            };
            ("roce-v2", source.to_string(), destination.to_string())
        }
    };
    report.field("link", link).addresses(&source, &destination);
    match route {
        Route::InfiniBand { grh: None, .. } => {}
        Route::InfiniBand { grh: Some(grh), .. } => {
            report.say(format_args!("({} > {})", grh.sgid(), grh.dgid()));
            report.field("sgid", grh.sgid().to_string()).field("dgid", grh.dgid().to_string());
        }
        Route::RoceV1 { frame, .. } | Route::RoceV2 { frame, .. } => describe_vlan(frame, report),
    }
    (source, destination)
}

fn describe_vlan(frame: &Frame, report: &mut Report) {
    if let Some(tag) = frame.vlan {
        report.count("vlan", tag.id());
    }
}

fn describe_foreign_frame(bytes: &[u8], report: &mut Report) {
    let Ok((frame, rest)) = Frame::parse(bytes) else { return };
    let mac = |mac| ferrib::wire::Mac(mac).to_string();
    report.field("link", "ethernet");
    report.addresses(&mac(frame.ethernet.source()), &mac(frame.ethernet.destination()));
    describe_vlan(&frame, report);
    if let Some(summary) = ip::describe(frame.ether_type(), rest) {
        report.content("Ethernet", summary);
    }
}

fn describe_bth(bth: &Bth, report: &mut Report) {
    let opcode = bth.opcode();
    report.say(opcode).field("opcode", opcode.raw()).field("operation", opcode.to_string());
    report.hex("dest_qp", bth.dest_qp().get()).count("psn", bth.psn().get());
    report.field("pkey", bth.pkey().0).field("ack_request", bth.ack_request());
    if bth.pkey() != ferrib::wire::PKey::DEFAULT {
        report.say(format_args!("pkey {}", bth.pkey()));
    }
}

fn describe_extensions(extensions: &Extensions, report: &mut Report) {
    if let Some(deth) = extensions.deth {
        report.hex("source_qp", deth.source_qp().get()).field("qkey", deth.qkey().0);
    }
    if let Some(reth) = extensions.reth {
        report.wide("address", reth.address()).hex("rkey", reth.rkey());
        report.count("dma_length", reth.length());
    }
    if let Some(atomic) = extensions.atomic {
        report.wide("address", atomic.address()).hex("rkey", atomic.rkey());
        report.wide("swap_or_add", atomic.swap_or_add()).wide("compare", atomic.compare());
    }
    if let Some(aeth) = extensions.aeth {
        match aeth.syndrome() {
            Syndrome::Ack(_) => report.say("ACK"),
            Syndrome::RnrNak(timer) => report.say(format_args!("RNR NAK (timer {timer})")),
            Syndrome::Nak(nak) => report.say(format_args!("NAK ({nak:?})")),
            Syndrome::Reserved(raw) => report.say(format_args!("syndrome {raw:#x}")),
        };
        report.field("syndrome", aeth.raw_syndrome()).count("msn", aeth.msn());
    }
    extensions.atomic_ack.map(|ack| report.wide("original", ack.original()));
    extensions.immediate.map(|immediate| report.hex("immediate", immediate.value()));
    extensions.ieth.map(|ieth| report.hex("invalidate", ieth.rkey()));
}
