//! From a captured record down to the transport headers.

use std::net::{IpAddr, Ipv6Addr};

use ferrib::wire::packet::{
    self, Bth, Extensions, Frame, Ip, LinkLayer, Packet, PacketError, Route, Syndrome,
};
use zerocopy::FromBytes;

use super::file::Record;
use super::link::{self, Content};
use super::payload::Payloads;
use super::report::Report;
use super::{ip, tunnel};

/// No length field of a packet counts further.
const MAX_PACKET: usize = 1 << 16;

/// Why nothing of RDMA was found in a record.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Miss {
    /// It belongs to another protocol.
    Foreign,
    /// The capture kept too little of it.
    Snapped,
    Unreadable(String),
}

/// Adds all that can be said of a record.
pub fn decode(
    record: &Record<'_>,
    payloads: &mut Payloads,
    report: &mut Report,
) -> Result<(), Miss> {
    let problem = match link::unwrap(record) {
        Ok(Content::Frame { layer, bytes, missing }) => {
            let is_ethernet = layer == LinkLayer::Ethernet;
            let bytes = if is_ethernet { tunnel::decapsulate(bytes, report) } else { bytes };
            return decode_frame(layer, &bytes, missing, payloads, report);
        }
        Ok(Content::Ipoib(bytes)) => match ip::describe_ipoib(&bytes) {
            Some(summary) => {
                report.content("IPoIB", summary);
                return Ok(());
            }
            None => "cut off, or neither IP nor ARP".to_owned(),
        },
        Err(problem) => problem,
    };
    report.problem(&problem);
    Err(Miss::Unreadable(problem))
}

fn decode_frame(
    layer: LinkLayer,
    bytes: &[u8],
    missing: usize,
    payloads: &mut Payloads,
    report: &mut Report,
) -> Result<(), Miss> {
    let miss = |error: PacketError| match error {
        PacketError::Foreign { .. } => Miss::Foreign,
        PacketError::Truncated(_) if missing > 0 => Miss::Snapped,
        other => Miss::Unreadable(other.to_string()),
    };
    report.field("length", bytes.len());
    let (route, transport) = Route::parse(layer, bytes).map_err(|error| {
        if layer == LinkLayer::Ethernet {
            describe_foreign_frame(bytes, report);
        }
        report.problem(error);
        miss(error)
    })?;
    let (source, destination) = describe_route(&route, report);
    let bth = Bth::read_from_prefix(transport).map(|(bth, _)| describe_bth(&bth, report));
    match Packet::parse(layer, bytes) {
        Ok(packet) => {
            describe_transport(&packet, report);
            payloads.decode(&packet, &source, &destination, report);
        }
        Err(error) => {
            describe_snapped(layer, bytes, missing, report);
            report.problem(error);
        }
    }
    bth.map_err(|_| miss(PacketError::Truncated("BTH")))?;
    check_crcs(packet::verify(layer, bytes).err(), missing > 0, report);
    Ok(())
}

fn describe_transport(packet: &Packet<'_>, report: &mut Report) {
    describe_extensions(&packet.extensions, report);
    if !packet.payload.is_empty() {
        report.count("payload", packet.payload.len() as u64);
    }
}

/// Describes a packet whose headers were all captured, though its payload was not.
fn describe_snapped(layer: LinkLayer, bytes: &[u8], missing: usize, report: &mut Report) {
    let mut padded = bytes.to_vec();
    padded.resize(bytes.len() + missing.min(MAX_PACKET), 0);
    if let Ok(packet) = Packet::parse(layer, &padded)
        && packet.payload.as_ptr().addr() - padded.as_ptr().addr() <= bytes.len()
    {
        describe_transport(&packet, report);
    }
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
    extensions.xrc.map(|xrc| report.hex("xrc_srq", xrc.srq()));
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
