//! Captures and `ferrib dump`, judged by tshark.

#[path = "../../../cli/tests/cli/dump/captures.rs"]
mod captures;

use ferrib_lab::{Lab, Scenario, assert_contains};
use serde_json::Value;

pub const SCENARIOS: &[Scenario] = &[
    Scenario::new("traffic/samples", samples),
    Scenario::new("traffic/infiniband", infiniband),
    Scenario::new("traffic/saved-captures", saved_captures),
];

/// Our name for each number that both programs decode, and tshark's.
const FIELDS: [(&str, &str); 19] = [
    ("slid", "lrh.slid"),
    ("dlid", "lrh.dlid"),
    ("vl", "lrh.vl"),
    ("opcode", "bth.opcode"),
    ("pkey", "bth.p_key"),
    ("dest_qp", "bth.destqp"),
    ("psn", "bth.psn"),
    ("qkey", "deth.q_key"),
    ("source_qp", "deth.srcqp"),
    ("address", "reth.va"),
    ("rkey", "reth.r_key"),
    ("dma_length", "reth.dmalen"),
    ("syndrome", "aeth.syndrome"),
    ("msn", "aeth.msn"),
    ("mad_class", "mad.mgmtclass"),
    ("mad_method", "mad.method"),
    ("mad_attribute", "mad.attributeid"),
    ("mad_tid", "mad.transactionid"),
    ("mad_version", "mad.classversion"),
];

fn number(text: &str) -> Option<u64> {
    text.strip_prefix("0x").map_or(text.parse().ok(), |hex| u64::from_str_radix(hex, 16).ok())
}

fn dump(lab: &Lab, file: &str) -> Vec<Value> {
    let lines = lab.host.run(&format!("ferrib dump --json {file}"));
    lines.lines().map(|line| serde_json::from_str(line).expect(line)).collect()
}

/// Checks that the two programs agree on every packet, and gives what `ferrib dump` said.
fn agree(lab: &Lab, file: &str) -> Vec<Value> {
    let packets = agree_on_headers(lab, file);
    for ours in &packets {
        assert_eq!(ours["icrc"] == "ok", ours["opcode"].is_u64(), "{file}: {ours}");
    }
    packets
}

fn agree_on_headers(lab: &Lab, file: &str) -> Vec<Value> {
    let fields = FIELDS.map(|(_, field)| format!("-e infiniband.{field}")).join(" ");
    let table = lab.host.run(&format!(
        "tshark -r {file} -T fields -E occurrence=f -e frame.number -e frame.time_relative {fields} -e frame.len"
    ));
    let packets = dump(lab, file);
    assert_eq!(packets.len(), table.lines().count(), "{file}");
    for (ours, row) in packets.iter().zip(table.lines()) {
        let mut theirs = row.split('\t').skip(1);
        // A simple packet block has no time.
        let time = theirs.next().filter(|time| !time.is_empty());
        let time: f64 = time.map_or(0.0, |time| time.parse().expect(row));
        assert!((ours["time"].as_f64().expect("a time") - time).abs() < 2e-6, "{ours}\n{row}");
        for ((name, _), theirs) in FIELDS.iter().zip(theirs) {
            let value = ours[name].as_u64().or_else(|| number(ours[name].as_str()?));
            assert_eq!(value, number(theirs), "{name} in {file}: {ours}");
        }
    }
    packets
}

/// Checks a capture of ours, and gives the protocols and summaries in it.
pub fn assert_sound(lab: &Lab, file: &str) -> String {
    assert_eq!(lab.host.run(&format!("tshark -r {file} -Y _ws.malformed")), "");
    summaries(&agree(lab, file))
}

fn summaries(packets: &[Value]) -> String {
    let line =
        |it: &Value| Some(format!("{} {}\n", it["protocol"].as_str()?, it["summary"].as_str()?));
    packets.iter().filter_map(line).collect()
}

fn samples(lab: &Lab) {
    let folder = std::env::var("FERRIB_SAMPLES").expect("FERRIB_SAMPLES names the samples");
    let mut decoded = String::new();
    for file in lab.host.run(&format!("ls '{folder}'/captures/*.pcap")).lines() {
        let packets = agree(lab, &format!("'{file}'"));
        lab.host.run(&format!("editcap -F pcapng '{file}' next.pcapng"));
        assert_eq!(summaries(&agree(lab, "next.pcapng")), summaries(&packets), "{file}");
        decoded += &summaries(&packets);
    }
    for expected in [
        "MAD SubnDirected Get(SmInfo)",
        "MAD SubnAdm GetResp(PathRecord)",
        "IPoIB ARP who has 10.0.0.58? Tell 10.0.1.34",
        "IPoIB 10.0.1.34 > 10.0.0.58 ICMP echo request",
        "IPoIB 192.168.56.10 > 192.168.56.24 ICMP echo request",
        "CM DREP",
        "SRP LOGIN_REQ",
        "SRP LOGIN_RSP",
        "SRP CMD",
        "SRP RSP",
    ] {
        assert_contains(&decoded, expected);
    }
}

fn infiniband(lab: &Lab) {
    let fabric = lab.fabric("");
    let [target, client] = ["target", "client"].map(|node| fabric.device(node));
    lab.host.run("yes ferrib | head -c 300K > disk || true");
    let server =
        lab.host.serve(&format!("ferrib srp target --device {target} --lun disk --allow-any"));
    let on_disk = format!("--device {client} --target {}", server.ready());
    lab.host.run(&format!("ferrib srp read {on_disk} --capture own.pcap copy; cmp disk copy"));
    lab.host.run(&format!("ferrib srp write {on_disk} --force copy"));
    let record =
        lab.host.serve(&format!("ferrib ats register --device {} 192.0.2.7", fabric.device("ats")));
    lab.host.run(&format!("ferrib ats resolve --device {client} 192.0.2.7"));
    lab.host.run(&format!("ferrib counters --device {client} 192.0.2.7"));
    lab.host.run(&format!("ferrib srp discover --device {client}"));
    for job in [&record, &server, &fabric] {
        job.stop();
    }

    let decoded = assert_sound(lab, &fabric.capture());
    for expected in ["Set(PortInfo)", "trap 128", "192.0.2.7 is at", "PortCounters", "SRP CMD"] {
        assert_contains(&decoded, expected);
    }
    let own = assert_sound(lab, "own.pcap");
    assert_contains(&own, "GetResp(PathRecord)");
    assert_contains(&own, "SRP LOGIN_RSP");
}

/// The records of a little-endian pcap file.
fn records(path: &str) -> Vec<Vec<u8>> {
    let file = std::fs::read(path).expect("the capture");
    let mut rest = &file[24..];
    let next = || {
        let len = u32::from_le_bytes(*rest.get(8..)?.first_chunk()?) as usize;
        Some(rest.split_off(..16 + len)?[16..].to_vec())
    };
    std::iter::from_fn(next).collect()
}

/// One session, as other programs and other points in a network would have saved it.
fn saved_captures(lab: &Lab) {
    let host = &lab.host;
    let [ethernet, infiniband] = ["--link ethernet", ""].map(|options| lab.fabric(options));
    host.run("head -c 8K /dev/urandom > disk");
    for (fabric, ip) in [(&ethernet, ",ip=192.0.2.N/24"), (&infiniband, "")] {
        let [target, client] = ["1", "2"].map(|n| fabric.device(n) + &ip.replace('N', n));
        let server =
            host.serve(&format!("ferrib srp target --device {target} --lun disk --allow-any"));
        host.run(&format!("ferrib srp read --device {client} --target {} copy", server.ready()));
        server.stop();
        fabric.stop();
    }
    let (e, i) = (ethernet.capture(), infiniband.capture());
    let with_bth = |packets: Vec<Value>| packets.iter().filter(|it| it["psn"].is_u64()).count();
    let [roce, native] = [&e, &i].map(|file| with_bth(agree(lab, file)));
    assert!(roce > 10 && native > 10);

    std::fs::write("native.erf", records(&i).concat()).expect("room for a capture");
    assert_eq!(with_bth(agree(lab, "native.erf")), native);
    let mut frames = records(&e);
    frames.retain(|it| it[12..14] == [8, 0] && it[36..38] == 4791_u16.to_be_bytes());
    for (form, file) in captures::forms(&frames) {
        std::fs::write(form, file).expect("room for a capture");
        assert_eq!(with_bth(agree(lab, form)), roce, "{form}");
    }
    for (count, save) in [
        (roce, format!("gzip < {e} > saved")),
        (roce, format!("(head -c 999 {e} | gzip; tail -c +1000 {e} | gzip) > saved")),
        (native, format!("editcap {i} - | zstd > saved")),
        (native, format!("lz4 < {i} > saved")),
        (roce, format!("editcap -a 1:$'\\xe9t\\xe9' --capture-comment $'\\xff' {e} saved")),
        (roce, format!("editcap -F modpcap {e} saved")),
        (roce, format!("editcap -F snoop {e} saved")),
        (roce, "editcap -L -C 14 -T rawip4 plain saved".to_owned()),
        (roce + native, format!("mergecap -w saved {e} {i}")),
        // The second section is the earlier one.
        (roce + native, format!("editcap {i} one; editcap {e} two; cat one two > saved")),
    ] {
        host.run(&save);
        assert_eq!(with_bth(agree(lab, "saved")), count, "{save}");
        assert_eq!(host.run("cat saved | ferrib dump -"), host.run("ferrib dump saved"), "{save}");
    }

    host.run(&format!("editcap -s 70 {e} snapped"));
    assert_eq!(with_bth(agree_on_headers(lab, "snapped")), roce);
    for compress in ["cat", "gzip"] {
        host.run(&format!("{compress} < {i} > cut; truncate -s -1000 cut"));
        let theirs = host.run("(tshark -r cut || true) | wc -l");
        assert_eq!(host.run("(ferrib dump --json cut || true) | wc -l"), theirs, "{compress}");
        assert_contains(&host.fails("ferrib dump cut"), "is cut off");
    }
}
