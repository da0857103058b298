//! `ferrib perf`.

use crate::rig::Rig;

#[test]
fn every_test_reports_consistent_figures() {
    let rig = Rig::new();
    let _fabric = rig.serve("fabric lab");
    let mut server = rig.spawn("perf serve --device sim:lab/server");
    let peer = server.ready();
    for test in ["send-lat", "write-lat", "read-lat", "send-rate", "write-bw", "read-bw"] {
        for size in [3, 5001] {
            let options = format!("--device sim:lab --peer {peer} --size {size} --seconds 0.02");
            let report = rig.json(&format!("perf {test} {options}"));
            let [p50, p99, rate, bytes] = ["p50_ns", "p99_ns", "ops_per_s", "bytes_per_s"]
                .map(|key| report[key].as_f64().unwrap());
            assert!(0.0 < p50 && p50 <= p99 && rate > 0.0, "{test}: {report}");
            assert_eq!((bytes / rate).round(), f64::from(size));
        }
    }
    server.stop();
}

#[test]
fn a_peer_may_be_named_by_its_lid_or_guid() {
    let rig = Rig::new();
    let _fabric = rig.serve("fabric lab");
    let _holder = rig.serve("up --device sim:lab/server");
    let mut server = rig.spawn("perf serve --device sim:lab/server");
    let gid: ferrib::wire::Gid = server.ready().parse().unwrap();
    let text = rig.run(&format!("ping --device sim:lab --count 1 --timeout 60 {gid}"));
    let lid = text.split_once("(LID ").and_then(|(_, rest)| rest.split_once(')')).unwrap().0;
    for peer in [lid, &gid.guid().to_string()] {
        rig.run(&format!("perf read-lat --device sim:lab --peer {peer} --seconds 0.01"));
    }
}

#[test]
fn a_port_with_no_server_is_an_error() {
    let rig = Rig::new();
    let _fabric = rig.serve("fabric lab");
    let run = "perf send-lat --device sim:lab --peer";
    rig.fails(&format!("{run} fe80::1"), 1, "fe80::1");
    rig.fails(&format!("{run} somewhere"), 2, "is not a GID");
}
