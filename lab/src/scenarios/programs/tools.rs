//! rdma-core's own programs, perftest, and the administrator's tools.

use ferrib_lab::{Lab, Scenario, assert_contains};

use super::nodes::{CLIENT, INFINIBAND, Nodes, ROCE, SERVER, assert_row};

pub const SCENARIOS: &[Scenario] = &[
    Scenario::new("programs/verbs-infiniband", |lab| verbs(&Nodes::new(lab, INFINIBAND))),
    Scenario::new("programs/verbs-roce", |lab| verbs(&Nodes::new(lab, ROCE))),
    Scenario::new("programs/cm-infiniband", |lab| cm(&Nodes::new(lab, INFINIBAND))),
    Scenario::new("programs/cm-roce", |lab| cm(&Nodes::new(lab, ROCE))),
    Scenario::new("programs/perftest-infiniband", |lab| perftest(&Nodes::new(lab, INFINIBAND))),
    Scenario::new("programs/perftest-roce", |lab| perftest(&Nodes::new(lab, ROCE))),
    Scenario::new("programs/rdma-core-56", rdma_core_56),
    Scenario::new("programs/rdma-core-65", rdma_core_65).conda("rdma-core=65"),
    Scenario::new("programs/management", management),
    Scenario::new("programs/idle", idle),
    Scenario::new("programs/with-the-library", with_the_library).examples(&["rdmacm_tools"]),
];

#[track_caller]
fn pingpong(nodes: &Nodes<'_>, program: &str) {
    let output = nodes.meet_by_tcp(&format!("{program} --gid-idx 0 --chk --iters 200"));
    assert_eq!(output.matches("200 iters in").count(), 2, "{output}");
    // A pingpong says this and still exits 0.
    assert!(!output.contains("invalid data"), "{output}");
}

fn verbs(nodes: &Nodes<'_>) {
    assert_contains(&nodes.run("a", "ibv_devices"), "ferrib0");
    assert_contains(&nodes.run("a", "ibv_devinfo -v"), "PORT_ACTIVE (4)");
    for kind in ["rc", "uc", "ud", "srq"] {
        pingpong(nodes, &format!("ibv_{kind}_pingpong"));
        pingpong(nodes, &format!("ibv_{kind}_pingpong --events"));
    }
    pingpong(nodes, "ibv_rc_pingpong --new_send --size 300000");
}

fn rping(nodes: &Nodes<'_>) {
    let client = format!("rping -c -a {SERVER} -C 50 -S 9000 -V -v");
    // The client also exits 0 if it is disconnected early.
    assert_contains(&nodes.meet("rping -s -S 9000", &client), "rdma-ping-49:");
}

fn cm(nodes: &Nodes<'_>) {
    rping(nodes);
    for (program, options) in [("ucmatose", "-c 20"), ("ucmatose", "-m"), ("udaddy", "-c 3")] {
        let client = format!("{program} {options} -s {SERVER}");
        let output = nodes.meet(&format!("{program} {options}"), &client);
        assert_eq!(output.matches("return status 0").count(), 2, "{output}");
    }

    let receiver = nodes.spawn("a", &format!("mckey -m 239.1.2.3 -b {SERVER}"));
    receiver.wait_for("a program has joined");
    let output = nodes.finish(&receiver, &format!("mckey -m 239.1.2.3 -b {CLIENT} -s"));
    assert_eq!(output.matches("return status 0").count(), 2, "{output}");

    let rstream = "rstream -T verify -I 10 -C 10 -S 70000";
    assert_contains(&nodes.meet(rstream, &format!("{rstream} -s {SERVER}")), "custom");
    if nodes.release.is_empty() {
        sockets(nodes);
    }
}

/// The machine has no such address, so only rsockets can carry this.
fn sockets(nodes: &Nodes<'_>) {
    let netcat = "env LD_PRELOAD=/usr/lib/x86_64-linux-gnu/rsocket/librspreload.so nc.traditional";
    nodes.lab.host.run("head -c 5M /dev/urandom > sent");
    nodes.meet(
        &format!("{netcat} -n -l -p 7000 > received"),
        &format!("{netcat} -n -q 0 {SERVER} 7000 < sent"),
    );
    nodes.lab.host.run("cmp sent received");
}

fn perftest(nodes: &Nodes<'_>) {
    for (operation, latency, bandwidth) in
        [("send", 2, 65536), ("write", 2, 65536), ("read", 2, 65536), ("atomic", 8, 8)]
    {
        for (test, row) in [("lat", [latency, 50]), ("bw --qp 16", [bandwidth, 16 * 50])] {
            let program = format!("ib_{operation}_{test} --iters 50 --CPU-freq");
            assert_row(&nodes.meet_by_tcp(&program), row);
            assert_row(
                &nodes.meet(&format!("{program} -R"), &format!("{program} -R {SERVER}")),
                row,
            );
        }
    }
    let many = "ib_send_bw --use-srq --qp 300 -s 64 -n 300 -F";
    assert_row(&nodes.meet_by_tcp(many), [64, 300 * 300]);
}

fn other_release(lab: &Lab, release: &'static str, also: fn(&Nodes<'_>)) {
    for link in [INFINIBAND, ROCE] {
        let nodes = Nodes { release, ..Nodes::new(lab, link) };
        verbs(&nodes);
        cm(&nodes);
        also(&nodes);
        let watcher = nodes.spawn("b", "ibv_asyncwatch");
        watcher.wait_for("async event FD");
        lab.host.run(&format!("ferrib link --fabric {} b down", nodes.fabric.name()));
        watcher.wait_for("IBV_EVENT_PORT_ERR");
    }
}

fn rdma_core_56(lab: &Lab) {
    other_release(lab, "debian", |nodes| {
        assert_row(&nodes.meet_by_tcp("ib_write_bw -n 50 -F"), [65536, 50]);
        assert_row(
            &nodes.meet("ib_send_lat -R -n 50 -F", &format!("ib_send_lat -R -n 50 -F {SERVER}")),
            [2, 50],
        );
    });
}

fn rdma_core_65(lab: &Lab) {
    other_release(lab, r#"env PATH="$LAB_CONDA/bin:$LAB_CONDA/sbin""#, |nodes| {
        assert_contains(&nodes.run("a", "ibstat"), "State: Active");
    });
}

/// The server has a connected QP and an armed CQ. Its peer is stopped.
fn idle(lab: &Lab) {
    let nodes = Nodes::new(lab, INFINIBAND);
    let server = nodes.listen("rping -s");
    let _client = nodes
        .spawn("b", &format!("bash -c 'echo $$ > client; exec rping -c -v -a {SERVER} > pings'"));
    lab.host.until("test -s pings && kill -STOP $(cat client)");
    lab.wait_until("five seconds without a tick", || server.ticks_in(5) == 0);
    server.assert_running();
}

fn management(lab: &Lab) {
    let nodes = Nodes::new(lab, INFINIBAND);
    lab.host.run("truncate -s 1M disk");
    let device = nodes.fabric.device("target");
    let target =
        lab.host.serve(&format!("ferrib srp target --device {device} --lun disk --allow-any"));
    let guid = target.ready().split(',').find(|it| it.starts_with("ioc_guid=")).map(str::to_owned);
    assert_contains(&nodes.run("a", "ibsrpdm -c"), &guid.expect("a target's description"));

    let status = nodes.run("a", "ibstatus");
    for part in ["4: ACTIVE", "5: LinkUp", "100 Gb/sec (4X EDR)", "fe80:0000:0000:0000:0002:c9"] {
        assert_contains(&status, part);
    }
    let report = nodes.run("a", "ibdiagnet -o .");
    assert_contains(&report, "No bad link were found");
    assert!(!report.contains("-E-"), "{report}");

    // No library can be loaded from this temporary folder.
    lab.host.run("mount -o remount,noexec /dev/shm");
    let state = lab.host.run(&format!("TMPDIR=/dev/shm {}", nodes.command("a", "ibstat")));
    assert_contains(&state, "State: Active");
}

/// Each of our examples is the server of the program that it imitates, and then its client.
fn with_the_library(lab: &Lab) {
    for link in [INFINIBAND, ROCE] {
        let nodes = Nodes::new(lab, link);
        for (tool, ready, server, client, done) in [
            ("rping", "ready", "-s -S 8192", "-c -C 100 -S 8192 -V -a", "100 pings"),
            ("ucmatose", "ready", "-p 7174", "-p 7174 -s", "exchanged 10 messages"),
            ("udaddy", "advertising", "", "-s", "exchanged 10 datagrams"),
        ] {
            let ours = |side, node| {
                format!("exec rdmacm_tools {tool} {side} {} {SERVER}:7174", nodes.device(node))
            };
            let serving = lab.host.spawn(&ours("server", "a"));
            serving.wait_for(ready);
            nodes.run("b", &format!("{tool} {client} {SERVER}"));
            serving.wait_for(done);
            serving.kill();

            let serving = nodes.listen(&format!("{tool} {server}"));
            assert_contains(&lab.host.run(&ours("client", "b")), done);
            serving.finish();
        }
    }
}
