//! `ping`, `counters` and `run`. The lab runs the real tools under `run`.

use std::io::Write;
use std::os::unix::net::UnixStream;

use crate::rig::{Job, Rig, Signal};

#[test]
fn ping_takes_every_name_of_a_port() {
    let rig = Rig::new();
    let _fabric = rig.serve("fabric lab");
    let mut server = rig.spawn("ping --device sim:lab/b --serve");
    let gid: ferrib::wire::Gid = server.ready().parse().unwrap();
    let ping =
        |name: &str| format!("ping --device sim:lab/a --count 2 --interval 0 --timeout 60 {name}");
    let text = rig.run(&ping(&gid.to_string()));
    let lid = text.split_once("(LID ").and_then(|(_, rest)| rest.split_once(')')).unwrap().0;
    let ipoib = format!("80:00:02:08:{}", ferrib::wire::internal::colon_hex(&gid.0));
    let node = format!("H-{:016x}", gid.guid().0);
    for name in [lid, &gid.guid().to_string(), &ipoib, &node] {
        assert_eq!(rig.json(&ping(name))["received"], 2);
    }
    let counters = rig.json(&format!("counters --device sim:lab/a {lid}"));
    assert!(counters["received_packets"].as_u64().unwrap() >= 6, "{counters}");
    server.stop();
}

#[test]
fn ping_says_why_nobody_answers() {
    let rig = Rig::new();
    let _fabric = rig.serve("fabric lab");
    let ping = |name: &str| format!("ping --device sim:lab/a --count 1 {name}");
    rig.fails(&ping("--timeout 0.1 999"), 1, "LID 999 did not answer");
    rig.fails(&ping("--timeout 60 1"), 1, "nothing there answers pings");
    rig.fails(&ping("fe80::1"), 1, "no path to fe80::1");
    rig.fails(&ping("192.0.2.1"), 1, "192.0.2.1");
    rig.fails(&ping("70000"), 2, "give a LID");
}

#[test]
fn ping_and_counters_take_an_ip_address_on_ethernet() {
    let rig = Rig::new();
    let _fabric = rig.serve("fabric lab --link ethernet");
    let _server = rig.serve("ping --device sim:lab/b,ip=192.0.2.2/24 --serve");
    let device = "--device sim:lab/a,ip=192.0.2.1/24";
    assert_eq!(rig.json(&format!("ping {device} --count 1 --timeout 60 192.0.2.2"))["received"], 1);
    assert!(
        rig.json(&format!("counters {device} 192.0.2.2"))["received_bytes"].as_u64().unwrap() > 0
    );
    rig.fails(&format!("ping {device} 4"), 1, "is Ethernet");
}

#[test]
fn own_counters_need_no_subnet_manager() {
    let rig = Rig::new();
    let _fabric = rig.serve("fabric lab --no-sm");
    assert_eq!(rig.json("counters --device sim:lab/a")["transmitted_packets"], 0);
}

#[test]
fn run_preloads_the_shim_and_passes_on_the_status() {
    let rig = Rig::new();
    let _fabric = rig.serve("fabric lab");
    let script =
        "while read -r line; do case $line in *ferrib-shim*) exit 7;; esac; done </proc/$$/maps";
    let mut command = rig.command("run --device sim:lab/a -- /bin/sh -c");
    command.arg(script);
    assert_eq!(Job::start(command).exits(7).stderr(), "");
    rig.fails("run --device sim:lab/a -- no-such-program", 1, "cannot run no-such-program");
}

#[test]
fn run_names_the_missing_subnet_manager_when_its_program_fails() {
    let rig = Rig::new();
    let _fabric = rig.serve("fabric lab --no-sm");
    let run = |script: &str| {
        let mut command = rig.command("run --device sim:lab/a --sm-wait 0 -- /bin/sh -c");
        command.arg(script);
        Job::start(command)
    };
    run("exit 3").exits(3).says("subnet manager");
    assert_eq!(run("exit 0").exits(0).stderr(), "");
}

#[test]
fn run_refuses_the_shim_of_another_release() {
    let rig = Rig::new();
    let _fabric = rig.serve("fabric lab");
    let mut command = rig.command("run --device sim:lab/a -- /bin/sh -c");
    let (input, _open) = std::io::pipe().unwrap();
    command.arg("echo ready $FERRIB_HOST; read -r line").stdin(input);
    let mut job = Job::start(command);
    let path = format!("{}/socket", job.ready());
    let ask = |version: &str| {
        let mut socket = UnixStream::connect(&path).unwrap();
        socket.write_all(format!("{version} describe\n").as_bytes()).unwrap();
        std::io::read_to_string(socket).unwrap()
    };
    assert!(ask("99.0.0").contains("take the other release's library out"));
    assert!(ask(env!("CARGO_PKG_VERSION")).starts_with("ok\tport=1"));
    job.signal(Signal::TERM);
    job.exits(128 + 15);
    assert!(!std::fs::exists(path).unwrap());
}
