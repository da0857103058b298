//! `info` and `selftest`.

use serde_json::json;

use crate::rig::Rig;

#[test]
fn info_shows_an_active_port_and_a_node_keeps_its_guid() {
    let rig = Rig::new();
    let _fabric = rig.serve("fabric lab");
    let info = rig.json("info --device sim:lab/a --wait 60");
    let port = &info["ports"][0];
    assert_eq!((&port["state"], &port["pkeys"]), (&json!("Active"), &json!(["0xffff"])));
    assert!(
        port["lid"].as_u64() > Some(0) && port["gids"][0].as_str().unwrap().starts_with("fe80::")
    );
    assert!(rig.run("info --device sim:lab/a").contains(port["guid"].as_str().unwrap()));
    rig.fails("info --device sim:elsewhere/a", 1, "elsewhere");
}

#[test]
fn without_a_subnet_manager_info_says_so_and_selftest_forces_loopback() {
    let rig = Rig::new();
    let _fabric = rig.serve("fabric lab --no-sm");
    assert!(rig.run("info --device sim:lab/a --wait 0.1").contains("not active because"));
    rig.fails(
        "selftest --device sim:lab/b --wait 0.1 --report report",
        1,
        "the step \"link\" failed",
    );
    let report = std::fs::read_to_string(rig.path("report")).unwrap();
    assert!(report.contains("DISABLE_HCA -> ok") && report.contains("FAILED"), "{report}");
    for line in
        ["RDMA write and read     ok", "datagram                skipped: it needs an active port"]
    {
        assert!(report.contains(line), "{report}");
    }
}

#[test]
fn selftest_passes_on_both_link_layers_and_reports_every_command() {
    let rig = Rig::new();
    let _fabrics = [rig.serve("fabric ib"), rig.serve("fabric eth --link ethernet")];
    for device in ["sim:ib/a", "sim:eth/a", "sim:eth/b,ip=192.0.2.1/24,vlan=3"] {
        let result = rig.json(&format!("selftest --device {device} --report report"));
        let steps = result["steps"].as_array().unwrap();
        assert!(steps.len() == 15 && steps.iter().all(|step| step["result"] == "ok"), "{result}");
        let report = std::fs::read_to_string(rig.path("report")).unwrap();
        let commands = report.lines().filter(|line| line.contains(" -> ok"));
        assert_eq!(json!(commands.count()), result["commands"]);
        assert!(report.contains("CREATE_QP qpc.st=0x8 "), "{report}");
    }
}

#[test]
fn a_report_that_cannot_be_written_is_an_error() {
    let rig = Rig::new();
    let _fabric = rig.serve("fabric lab");
    rig.fails("selftest --device sim:lab/a --report no/such/file", 1, "cannot write the report");
    rig.fails("selftest --device sim:lab/a --report /dev/full", 1, "cannot write the report");
}

#[test]
fn info_shows_an_ethernet_ports_addresses() {
    let rig = Rig::new();
    let _fabric = rig.serve("fabric lab --link ethernet");
    let info = rig.json("info --device sim:lab/a,ip=192.0.2.1/24,mtu=9000 --wait 60");
    let port = &info["ports"][0];
    assert_eq!((&port["gids"][0], &port["active_mtu"]), (&json!("::ffff:192.0.2.1"), &json!(4096)));
    rig.fails("info --device sim:lab/a,ip=192.0.2.1", 2, "192.0.2.2/24");
}

#[test]
fn a_result_that_cannot_be_written_is_an_error_that_says_where() {
    let rig = Rig::new();
    let _fabric = rig.serve("fabric lab");
    let full = std::fs::File::create("/dev/full").unwrap();
    let mut command = rig.command("info --device sim:lab/a");
    let output = command.stdout(full).stderr(std::process::Stdio::piped()).output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert!(String::from_utf8_lossy(&output.stderr).contains("cannot write to standard output"));
}
