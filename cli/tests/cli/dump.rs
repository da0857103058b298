//! `ferrib dump`.

use ferrib::wire::packet::{
    self, Bth, Frame, Grh, Ip, Ipv4, LinkLayer, Opcode, Operation, Packet, Route, Transport, Udp,
    VlanTag,
};
use ferrib::wire::{Psn, Qpn};
use serde_json::{Value, json};

use crate::rig::Rig;

const ETHERNET: u32 = 1;

fn send(route: Route) -> Vec<u8> {
    let bth = Bth::default().with_opcode(Opcode::new(Transport::Rc, Operation::SendOnly));
    let bth = bth.with_dest_qp(Qpn::new(0x48)).with_psn(Psn::new(9));
    let mut bytes = Packet::new(route, bth, b"payload").to_vec();
    packet::seal(LinkLayer::Ethernet, &mut bytes).unwrap();
    bytes
}

fn roce(vlan: Option<u16>) -> [Vec<u8>; 3] {
    let frame = Frame { vlan: vlan.map(|id| VlanTag::default().with_id(id)), ..Frame::default() };
    let v2 = |ip| Route::RoceV2 { frame, ip, udp: Udp::default() };
    let v1 = Route::RoceV1 { frame, grh: Grh::default() };
    [v1, v2(Ip::V4(Ipv4::default())), v2(Ip::V6(Grh::default()))].map(send)
}

/// A pcap file in the byte order of `word`. Each frame has a length on the wire beside its bytes.
fn pcap(word: fn(u32) -> [u8; 4], link: u32, frames: &[(&[u8], usize)]) -> Vec<u8> {
    let version = if word(1)[0] == 1 { 0x0004_0002 } else { 0x0002_0004 };
    let mut file = [0xa1b2_c3d4, version, 0, 0, 65535, link].map(word).concat();
    for (bytes, len) in frames {
        file.extend([1, 0, bytes.len() as u32, *len as u32].map(word).concat());
        file.extend(*bytes);
    }
    file
}

fn whole(frames: &[Vec<u8>]) -> Vec<(&[u8], usize)> {
    frames.iter().map(|frame| (&frame[..], frame.len())).collect()
}

fn objects(lines: &str) -> Vec<Value> {
    lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn dump(rig: &Rig, file: &[u8]) -> Vec<Value> {
    std::fs::write(rig.path("file"), file).unwrap();
    let packets = objects(&rig.run("dump file --json"));
    assert_eq!(rig.run("dump file").lines().count(), packets.len());
    packets
}

#[test]
fn every_kind_of_roce_is_read_in_either_byte_order() {
    let (rig, frames) = (Rig::new(), [roce(None), roce(Some(7))].concat());
    for word in [u32::to_le_bytes, u32::to_be_bytes] {
        let packets = dump(&rig, &pcap(word, ETHERNET, &whole(&frames)));
        assert_eq!(packets.len(), 6);
        for (index, it) in packets.iter().enumerate() {
            let found = json!([it["opcode"], it["dest_qp"], it["psn"], it["icrc"], it["vlan"]]);
            assert_eq!(found, json!([4, 0x48, 9, "ok", (index >= 3).then_some(7)]));
        }
    }
}

#[test]
fn captures_of_all_interfaces_are_read() {
    let [_, frame, _] = roce(None);
    let (ether_type, packet) = frame[12..].split_at(2);
    let cooked = [(113, [&[0; 14], ether_type, packet]), (276, [ether_type, &[0; 18], packet])];
    for (link, parts) in cooked {
        let file = pcap(u32::to_le_bytes, link, &whole(&[parts.concat()]));
        assert_eq!(dump(&Rig::new(), &file)[0]["icrc"], "ok");
    }
}

#[test]
fn damaged_cut_off_and_foreign_packets_are_reported_and_the_rest_read() {
    let [_, sound, _] = roce(None);
    let (mut damaged, mut foreign, len) = (sound.clone(), sound.clone(), sound.len());
    damaged[len - 6] ^= 1;
    foreign[12] = 0x99;
    let frames =
        [(&damaged[..], len), (&sound[..56], len), (&foreign, len), (&[], 0), (&sound, len)];
    let mut file = pcap(u32::to_le_bytes, ETHERNET, &frames);
    file.extend([0; 5]);

    let rig = Rig::new();
    let packets = dump(&rig, &file);
    let column = |name: &str| Value::from_iter(packets.iter().map(|it| it[name].clone()));
    assert_eq!(column("icrc"), json!(["bad", null, null, null, "ok"]));
    assert_eq!(column("psn"), json!([9, 9, null, null, 9]));
    assert!(packets[1..4].iter().all(|packet| packet["error"].is_string()));
    rig.fails("dump file", 0, "ends in the middle of a packet");
}

#[test]
fn what_is_no_capture_is_an_error() {
    let rig = Rig::new();
    std::fs::write(rig.path("text"), "not a capture, though long enough to be one").unwrap();
    std::fs::write(rig.path("empty"), "").unwrap();
    rig.fails("dump text", 1, "not a pcap or pcapng file");
    rig.fails("dump empty", 1, "not a pcap or pcapng file");
    rig.fails("dump missing", 1, "cannot open missing");
    rig.fails("dump --fabric lab", 1, "no such fabric");
    rig.fails("dump", 2, "FILE");
}

#[test]
fn a_live_dump_shows_what_the_capture_file_holds() {
    let rig = Rig::new();
    let mut fabric = rig.serve("fabric lab --capture all.pcap");
    let mut listener = rig.serve("dump --fabric lab --json");
    rig.run("counters --device sim:lab/a --capture own.pcap 1");
    fabric.stop();

    let summaries =
        |lines: &str| objects(lines).iter().map(|it| it["summary"].to_string()).collect();
    let live: Vec<_> = summaries(&listener.exits(0).stdout());
    assert!(summaries(&rig.run("dump all.pcap --json")).ends_with(&live));
    let own = summaries(&rig.run("dump own.pcap --json"));
    assert!(own.iter().any(|summary| summary.contains("GetResp(PortCounters")), "{own:?}");
    assert!(own.iter().all(|summary| live.contains(summary)), "{own:?}");
}

#[test]
fn srp_is_recognised_in_a_fabrics_capture() {
    let rig = Rig::new();
    let mut fabric = rig.serve("fabric lab --capture all.pcap");
    std::fs::write(rig.path("disk"), [0; 8192]).unwrap();
    let mut target = rig.spawn("srp target --device sim:lab/t --lun disk --allow-any");
    rig.run(&format!("srp read --device sim:lab/i --target {} copy", target.ready()));
    fabric.stop();
    assert!(rig.run("dump all.pcap").contains("SRP RSP"));
}
