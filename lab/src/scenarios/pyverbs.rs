//! rdma-core's own tests: on Linux's drivers, under `ferrib run`, and on libmlx5's VFIO driver.

use std::collections::BTreeMap;

use ferrib_lab::{Lab, Scenario, Shell};

use super::soft_roce::IPV4;

pub const SCENARIOS: &[Scenario] = &[
    Scenario::new("pyverbs/beside-rxe", beside_rxe).seconds(1800),
    Scenario::new("pyverbs/libmlx5-vfio", on_vfio).seconds(600),
];

/// The modules that test the verbs themselves, and no one maker's extensions.
const MODULES: &str =
    "addr atomic cq cq_events cqex device mr parent_domain pd qp qpex relaxed_ordering srq";

/// What rxe has, and Linux's mlx5_ib offers on no card.
const NO_CONNECTX_HAS: &[&str] = &["rc_atomic_write", "rc_flush", "resize_srq"];
/// What `ferrib run` does not offer: raw QPs, and rings that share their pages with a heap.
const ONLY_ON_LINUX: &[&str] = &["raw_qp", "test_mem_align"];

/// Each test's name, and `ok`, `skipped`, `failed` or `crashed`.
type Results = BTreeMap<String, String>;

fn unpack(lab: &Lab) {
    lab.host.run("cp -r \"$LAB_ROOT/usr/share/doc/rdma-core/tests\" .; gunzip tests/*.gz");
    std::fs::write("each_test.py", include_str!("each_test.py")).expect("writing the script");
}

/// `before` goes before Python in the command.
fn run(shell: &Shell, before: &str, arguments: &str) -> Results {
    let output = shell.run(&format!("{before} python3 -B each_test.py {arguments}"));
    let lines = output.lines().filter_map(|line| line.strip_prefix("tests.")?.split_once(' '));
    lines.map(|(name, outcome)| (name.into(), outcome.into())).collect()
}

fn beside_rxe(lab: &Lab) {
    unpack(lab);
    let fabric = lab.fabric_without_capture("--link ethernet");
    lab.allow("too many outstanding CQEs");
    let chosen = String::from_iter(MODULES.split(' ').map(|name| format!(" tests.test_{name}")));
    let guest = lab.guest("a").memory(1024).adapter(&fabric.device("a")).boot();
    let peer = lab.guest("b").memory(1024).rxe(&format!("{}/24", IPV4.1)).boot();
    guest.bring_up(&format!("{}/24", IPV4.0));
    let rxe = run(&peer, "", &chosen);
    let linux = run(&guest, "", &chosen);
    let device = format!("{},ip={}/24", fabric.device("ours"), IPV4.1);
    // The tests ask `rdma` for a device's network interface, and `ferrib run` has no netlink.
    lab.host.run("printf '#!/bin/sh\necho []\n' > bin/rdma; chmod +x bin/rdma");
    let ours = run(
        &lab.host,
        &format!("PYTHONHOME=$LAB_ROOT/usr ferrib run --device {device} -- debian"),
        &chosen,
    );
    let passed = |results: &Results| results.values().filter(|outcome| *outcome == "ok").count();
    println!(
        "of {}: rxe {}, Linux {}, ours {}",
        rxe.len(),
        passed(&rxe),
        passed(&linux),
        passed(&ours)
    );
    assert!(passed(&rxe) > 80, "{rxe:#?}");
    let lacking =
        [shortfall(&linux, &rxe, NO_CONNECTX_HAS), shortfall(&ours, &linux, ONLY_ON_LINUX)];
    assert!(lacking.iter().all(Vec::is_empty), "{lacking:#?}");
}

/// The tests that crash, and unless `excused` those that fail, or are skipped and pass on the `peer`.
fn shortfall(results: &Results, peer: &Results, excused: &[&str]) -> Vec<String> {
    assert!(results.keys().eq(peer.keys()));
    let is_short = |(name, outcome): &(&String, &String)| match outcome.as_str() {
        "ok" => false,
        "crashed" => true,
        _ if excused.iter().any(|part| name.contains(part)) => false,
        "skipped" => peer[*name] == "ok",
        _ => true,
    };
    results.iter().filter(is_short).map(|(name, outcome)| format!("{name}: {outcome}")).collect()
}

/// A third driver, which shares no code with Linux's or ours. It needs a card with user memory objects.
fn on_vfio(lab: &Lab) {
    unpack(lab);
    // Linux avoids that, and so must we.
    lab.allow("a firmware page is at address 0");
    // libmlx5 does not take its pages back, and leaves them to the reset that follows.
    lab.allow("is unmapped while firmware has it");
    let fabric = lab.fabric_without_capture("");
    let adapter = format!("{} --card connectx-7", fabric.device("a"));
    let guest = lab.guest("a").memory(1024).iommu().adapter(&adapter).boot();
    // The module's other test fails in parsing its own EQ entries.
    let test = "test_mlx5_vfio.Mlx5VfioTrafficTest.test_mlx5vfio_rc_qp_send_imm_traffic";
    let results = run(&guest, "", &format!("--pci-dev {} tests.{test}", guest.bind_vfio(0)));
    assert_eq!(results[test], "ok");
}
