//! `ferrib dump`.

mod captures;
mod compressed;

use std::io::Write;

use ferrib::wire::packet::{
    self, Bth, Frame, Grh, Ip, Ipv4, LinkLayer, Opcode, Operation, Packet, Route, Transport, Udp,
    VlanTag,
};
use ferrib::wire::{Psn, Qpn};
use serde_json::{Value, json};

use self::captures::{BIG, ETHERNET, LITTLE, pcap};
use crate::rig::{Job, Rig, Signal};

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

/// A pcap file that kept only `len` bytes of its one frame.
fn snapped(frame: &[u8], len: usize) -> Vec<u8> {
    let mut file = pcap(LITTLE, ETHERNET, &[frame[..len].to_vec()]);
    file[36..40].copy_from_slice(&LITTLE(frame.len() as u32));
    file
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
    for word in [LITTLE, BIG] {
        let packets = dump(&rig, &pcap(word, ETHERNET, &frames));
        assert_eq!(packets.len(), 6);
        for (index, it) in packets.iter().enumerate() {
            let found = json!([it["opcode"], it["dest_qp"], it["psn"], it["icrc"], it["vlan"]]);
            assert_eq!(found, json!([4, 0x48, 9, "ok", (index >= 3).then_some(7)]));
        }
    }
}

#[test]
fn every_form_of_a_capture_gives_the_same_packets() {
    let (rig, [_, v4, v6]) = (Rig::new(), roce(None));
    for (form, file) in captures::forms(&[v4.clone(), v6, v4]) {
        let seen = |it: &Value| json!([it["time"], it["psn"], it["icrc"], it["vlan"]]);
        let step = if form.starts_with("untimed") { 0.0 } else { 0.5 };
        let vlan = form.contains("vlan").then_some(7);
        let expected = [0.0, step, 2.0 * step].map(|time| json!([time, 9, "ok", vlan]));
        assert_eq!(Vec::from_iter(dump(&rig, &file).iter().map(seen)), expected, "{form}");
    }
}

#[test]
fn old_dialects_of_pcap_give_the_same_packets() {
    let (rig, frames) = (Rig::new(), roce(None));
    let plain = pcap(LITTLE, ETHERNET, &frames);
    let expected = dump(&rig, &plain);
    // Nokia's, Red Hat 6.1's and SuSE 6.3's, as `editcap -F` writes them.
    for (magic, extra) in [(0xa1b2_c3d4, 4), (0xa1b2_c3d4, 8), (0xa1b2_cd34, 12)] {
        let (mut file, mut rest) = ([&LITTLE(magic), &plain[4..24]].concat(), &plain[24..]);
        for frame in &frames {
            file.extend([&rest[..16], &vec![0; extra], frame].concat());
            rest = &rest[16 + frame.len()..];
        }
        assert_eq!(dump(&rig, &file), expected, "{extra}");
    }
}

/// The packets before the place where `file` is cut off.
fn dump_cut_off(rig: &Rig, file: &[u8]) -> Vec<Value> {
    std::fs::write(rig.path("file"), file).unwrap();
    let mut job = rig.spawn("dump file --json");
    assert!(job.exits(1).stderr().contains("is cut off: it ends in the middle of a packet"));
    objects(&job.stdout())
}

#[test]
fn a_compressed_capture_is_read_as_far_as_it_goes() {
    let rig = Rig::new();
    let plain = pcap(LITTLE, ETHERNET, &vec![roce(None)[1].clone(); 3000]);
    let all = dump(&rig, &plain);
    for (form, file) in compressed::forms(&plain) {
        assert!(dump(&rig, &file) == all, "{form}");
        let most = dump_cut_off(&rig, &file[..file.len() - 30]);
        assert!(most.len() > 1000 && all.starts_with(&most), "{form}: {}", most.len());
    }
}

#[test]
fn packets_from_a_pipe_show_as_they_come_and_a_signal_ends_the_wait() {
    let rig = Rig::new();
    for signal in [Signal::INT, Signal::TERM, Signal::HUP] {
        let (reader, mut writer) = std::io::pipe().unwrap();
        let mut command = rig.command("dump -");
        command.stdin(reader);
        let mut job = Job::start(command);
        writer.write_all(&pcap(LITTLE, ETHERNET, &roce(None))).unwrap();
        job.says("    3 ");
        job.signal(signal);
        assert!(!job.wait().success());
    }
}

#[test]
fn a_packet_whose_payload_was_not_captured_shows_its_headers() {
    let [_, frame, _] = roce(None);
    let packet = &dump(&Rig::new(), &snapped(&frame, 56))[0];
    assert_eq!(json!([packet["psn"], packet["payload"], packet["icrc"]]), json!([9, 7, null]));
}

#[test]
fn a_capture_in_which_nothing_is_understood_says_why() {
    let (rig, [_, frame, _]) = (Rig::new(), roce(None));
    let mut foreign = frame.clone();
    foreign[23] = 6;
    for (file, why) in [
        (pcap(LITTLE, ETHERNET, &[]), "holds no packets"),
        (pcap(LITTLE, ETHERNET, &[foreign.clone()]), "belong to other protocols"),
        (pcap(LITTLE, 105, std::slice::from_ref(&frame)), "link type 105"),
        (snapped(&frame, 48), "snapshot length"),
    ] {
        std::fs::write(rig.path("file"), file).unwrap();
        rig.fails("dump file", 0, why);
    }
    std::fs::write(rig.path("file"), pcap(LITTLE, ETHERNET, &[foreign, frame])).unwrap();
    assert_eq!(rig.spawn("dump file").exits(0).stderr(), "");
}

#[test]
fn damaged_cut_off_and_foreign_packets_are_reported_and_the_rest_read() {
    let [_, sound, _] = roce(None);
    let (mut damaged, mut foreign, len) = (sound.clone(), sound.clone(), sound.len());
    damaged[len - 6] ^= 1;
    foreign[12] = 0x99;
    let mut file = pcap(LITTLE, ETHERNET, &[damaged]);
    file.extend(&snapped(&sound, 56)[24..]);
    file.extend(&pcap(LITTLE, ETHERNET, &[foreign, Vec::new(), sound])[24..]);
    file.extend([0; 5]);

    let rig = Rig::new();
    let packets = dump_cut_off(&rig, &file);
    let column = |name: &str| Value::from_iter(packets.iter().map(|it| it[name].clone()));
    assert_eq!(column("icrc"), json!(["bad", null, null, null, "ok"]));
    assert_eq!(column("psn"), json!([9, 9, null, null, 9]));
    assert!(packets[1..4].iter().all(|packet| packet["error"].is_string()));
}

#[test]
fn what_is_no_capture_is_an_error() {
    let rig = Rig::new();
    std::fs::write(rig.path("text"), "not a capture, though long enough to be one").unwrap();
    std::fs::write(rig.path("empty"), "").unwrap();
    rig.fails("dump text", 1, "not a pcap or pcapng file");
    rig.fails("dump empty", 1, "not a pcap or pcapng file");
    std::fs::write(rig.path("packed"), b"\xfd7zXZ\0").unwrap();
    rig.fails("dump packed", 1, "xzcat");
    let mut overlong = pcap(LITTLE, ETHERNET, &roce(None));
    overlong[35] = 0x7f;
    std::fs::write(rig.path("overlong"), overlong).unwrap();
    rig.fails("dump overlong", 1, "is damaged");
    rig.fails("dump missing", 1, "cannot open missing");
    rig.fails("dump --fabric lab", 1, "no such fabric");
    rig.fails("dump", 2, "FILE");
}

#[test]
fn a_live_dump_shows_what_the_capture_file_holds() {
    let rig = Rig::new();
    let mut fabric = rig.serve("fabric lab --capture all.pcap");
    let mut listener = rig.serve("dump --fabric sim:lab --json");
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

#[test]
fn a_live_dump_fails_if_it_may_have_missed_packets_and_holds_up_no_stop() {
    let rig = Rig::new();
    let mut fabric = rig.serve("fabric lab");
    let mut stalled = rig.serve("dump --fabric lab");
    stalled.signal(Signal::STOP);
    // Each node that joins costs a sweep of hundreds of packets.
    (0..8).for_each(|_| _ = rig.run("counters --device sim:lab 1"));
    fabric.stop();
    stalled.signal(Signal::CONT);
    stalled.exits(1).says("without handing over its last packets");
}

#[test]
fn a_live_dump_obeys_each_signal() {
    let rig = Rig::new();
    let _fabric = rig.serve("fabric lab --no-sm");
    for signal in [Signal::INT, Signal::TERM, Signal::HUP] {
        let mut listener = rig.serve("dump --fabric lab");
        listener.signal(signal);
        listener.exits(0);
    }
}
