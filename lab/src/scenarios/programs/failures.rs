//! Programs that die or misbehave, and fabrics that do.

use ferrib_lab::{Job, Lab, Scenario, assert_contains};

use super::c_program;
use super::nodes::{INFINIBAND, Nodes, ROCE};

pub const SCENARIOS: &[Scenario] = &[
    Scenario::new("programs/misuse", misuse),
    Scenario::new("programs/late-opener", late_opener),
    Scenario::new("programs/killed", killed),
    Scenario::new("programs/faults", faults),
    Scenario::new("programs/link-pulled", link_pulled),
];

const ENDLESS_CLIENT: &str = "rping -c -V -v -a 192.0.2.1";

/// A stream of pings on the same adapter goes on throughout.
fn misuse(lab: &Lab) {
    lab.allow("adapter: refused:");
    lab.allow("adapter: unproven:");
    lab.compile_for_guests("misuse", &c_program(&[include_str!("misuse.c")]), "-lrdmacm");
    let nodes = Nodes::new(lab, INFINIBAND);
    let _server = nodes.listen("rping -s");
    let script = format!(
        "{ENDLESS_CLIENT} > pings & until test -s pings; do sleep 0.1; done
         for misuse in unmap detach release protect commands rings stop; do debian ./misuse $misuse; done
         size=$(stat -c %s pings); until (($(stat -c %s pings) > size)); do sleep 0.1; done; kill $!"
    );
    let output = nodes.run("b", &format!("bash -ec '{script}'"));
    assert_eq!(output, format!("remote access error{}", "\ndone".repeat(7)));
}

/// It is built with AddressSanitizer too, as a project's tests often are.
fn late_opener(lab: &Lab) {
    let nodes = Nodes::new(lab, INFINIBAND);
    std::fs::write("late.c", c_program(&[include_str!("late_opener.c")])).expect("writing it");
    for options in ["", "-fsanitize=address"] {
        lab.host.run(&format!("gcc -Wall -Werror {options} late.c -o late -libverbs"));
        let late = format!("ASAN_OPTIONS=detect_leaks=0 {}", nodes.command("a", "./late"));
        assert_eq!(lab.host.run(&late), "done");
    }
}

/// What `rping -s` says when its client goes, and the same in its completions: a flush, or silence.
#[track_caller]
fn assert_only_disconnected(server: &Job) {
    let output = server.wait();
    assert_contains(&output.stderr, "server DISCONNECT EVENT");
    let mut failures = output.stderr.lines().filter(|line| line.contains("completion failed"));
    assert!(failures.all(|line| line.ends_with("status 12")), "{output}");
}

/// The owner outlives each client, and has as many descriptors, threads and mappings as before.
fn killed(lab: &Lab) {
    let (nodes, host) = (Nodes::new(lab, INFINIBAND), &lab.host);
    host.run("mkfifo orders");
    let shell = nodes.spawn("b", "bash -c 'echo $PPID > owner; exec 3<> orders; exec bash <&3'");
    let holdings = "cd /proc/$(cat owner); echo $(ls fd task | wc -l) $(grep -c memfd: maps)";
    let mut first = None;
    for round in 0..5 {
        let server = nodes.listen("rping -s");
        host.run(&format!("echo '{ENDLESS_CLIENT} > pings{round} & echo $! > client' > orders"));
        host.until(&format!("test -s pings{round}"));
        host.run("kill -KILL $(cat client)");
        assert_only_disconnected(&server);
        host.until("! grep -q ferrib-file /proc/$(cat owner)/task/*/comm");
        let expected = first.get_or_insert_with(|| host.run(holdings));
        lab.wait_until("the owner to let go", || host.run(holdings) == *expected);
    }

    // And when the owner dies, its program is ended.
    let server = nodes.listen("rping -s");
    host.run(&format!("echo 'echo $$ > client; exec {ENDLESS_CLIENT} > pings' > orders"));
    host.until("test -s pings");
    host.run("kill -KILL $(cat owner)");
    shell.wait();
    host.until("! grep -qs rping /proc/$(cat client)/cmdline");
    server.kill();
}

fn faults(lab: &Lab) {
    for link in [INFINIBAND, ROCE] {
        let options =
            format!("{link} --loss 0.01 --duplicate 0.02 --reorder 0.02 --corrupt 0.01 --seed 1");
        let nodes = Nodes { lab, fabric: lab.fabric(&options), release: "" };
        // It may never hear that its client has left.
        let _server = nodes.listen("rping -s -S 20000");
        let pings = nodes.run("b", &format!("{ENDLESS_CLIENT} -C 10 -S 20000"));
        assert_contains(&pings, "rdma-ping-9:");
        nodes.fabric.stop();
        let packets = lab.host.run(&format!("ferrib dump {}", nodes.fabric.capture()));
        for part in ["REQ", "RTU", "NAK"] {
            assert_contains(&packets, part);
        }
    }
}

fn link_pulled(lab: &Lab) {
    for link in [INFINIBAND, ROCE] {
        let (nodes, host) = (Nodes::new(lab, link), &lab.host);
        let cable =
            |state| host.run(&format!("ferrib link --fabric {} b {state}", nodes.fabric.name()));
        let stream = "ib_write_bw -F -D 200 --qp-timeout 14";
        let server = nodes.spawn("a", stream);
        nodes.await_tcp(&server);
        let script = format!("ibv_asyncwatch & stdbuf -oL {stream} 127.0.0.1; wait");
        let client = nodes.spawn("b", &format!("bash -c '{script}'"));
        client.wait_for("async event FD");
        client.wait_for("#bytes");
        cable("down");
        client.wait_for("IBV_EVENT_PORT_ERR");
        client.wait_for("Failed status 12");
        cable("up");
        client.wait_for("IBV_EVENT_PORT_ACTIVE");
        client.kill();
        host.until("! ss -Hltn | grep -q .");
    }
}
