//! `ferrib up`: several commands on one adapter.

use std::fs;
use std::io::{Read, Write};
use std::os::unix::fs::DirBuilderExt;
use std::os::unix::net::UnixListener;
use std::time::{Duration, Instant};

use ferrib_hca::ipc::Connection;

use crate::rig::{Job, PATIENCE, Rig, Signal, eventually};

const UP: &str = "up --device sim:lab/a";
const SOCKET: &str = "run/sim:lab+a.up";

#[test]
fn commands_share_the_adapter_and_end_without_disturbing_each_other() {
    let rig = Rig::new();
    let _fabric = rig.serve("fabric lab");
    let mut holder = rig.serve(UP);
    rig.fails(UP, 1, "cannot hold sim:lab/a");
    let mut server = rig.serve("perf serve --device sim:lab/a");
    let peer = server.ready();
    let measure = |seconds| {
        format!("perf send-lat --device sim:lab/a --peer {peer} --size 8 --seconds {seconds}")
    };
    assert!(rig.json(&measure("0.1"))["p50_ns"].as_f64() > Some(0.0));
    rig.fails("info --device sim:lab/a,port=9", 1, "port 9");

    server.signal(Signal::KILL);
    server.wait();
    assert!((0..1000).any(|_| !rig.spawn(&measure("0.01")).wait().success()), "it still serves");
    rig.serve("perf serve --device sim:lab/a").stop();

    let mut last = rig.serve("perf serve --device sim:lab/a");
    holder.stop();
    last.exits(0);
    rig.run("info --device sim:lab/a");
}

#[test]
fn a_command_keeps_its_own_directory_environment_and_descriptors() {
    let rig = Rig::new();
    let _fabric = rig.serve("fabric lab");
    let _holder = rig.serve(UP);
    let bytes = Vec::from_iter((0..1 << 16).map(|index| (index % 251) as u8));
    fs::create_dir(rig.path("elsewhere")).unwrap();
    fs::write(rig.path("elsewhere/input"), &bytes).unwrap();
    fs::write(rig.path("disk"), vec![0; bytes.len()]).unwrap();
    let target = &mut rig.serve("srp target --device sim:lab/a --lun disk --allow-any");
    for line in ["write /dev/stdin", "read copy"] {
        let mut command = rig.command(&format!("srp {line} --target {}", target.ready()));
        command.current_dir(rig.path("elsewhere")).env("FERRIB_DEVICE", "sim:lab/a");
        command.stdin(fs::File::open(rig.path("elsewhere/input")).unwrap());
        Job::start(command).exits(0);
    }
    assert!(fs::read(rig.path("elsewhere/copy")).unwrap() == bytes);
}

#[test]
fn a_killed_holder_is_reported_and_blocks_nothing() {
    let rig = Rig::new();
    let _fabric = rig.serve("fabric lab");
    let mut holder = rig.serve(UP);
    let mut server = rig.serve("perf serve --device sim:lab/a");
    holder.signal(Signal::KILL);
    holder.wait();
    server.exits(1).says("lost the `ferrib up` that holds sim:lab/a");
    rig.run("info --device sim:lab/a");
    rig.serve(UP).stop();
}

#[test]
fn a_killed_nbd_server_does_not_wait_for_its_target() {
    let rig = Rig::new();
    let _fabric = rig.serve("fabric lab");
    let _holder = rig.serve(UP);
    fs::write(rig.path("disk"), [0; 4096]).unwrap();
    let mut target = rig.serve("srp target --device sim:lab/b --lun disk --allow-any");
    let options = "--device sim:lab/a --socket nbd --reconnect-timeout 9999";
    let server = rig.serve(&format!("srp nbd {options} --target {}", target.ready()));
    drop(target);
    server.signal(Signal::KILL);
    let deadline = Instant::now() + PATIENCE;
    while rig.path("nbd").exists() {
        assert!(Instant::now() < deadline, "it still serves");
        std::thread::sleep(Duration::from_millis(10));
    }
}

#[test]
fn a_stopped_holder_is_reported_and_never_runs_what_was_given_up() {
    let rig = Rig::new();
    let _fabric = rig.serve("fabric lab");
    let mut holder = rig.serve(UP);
    holder.signal(Signal::STOP);
    rig.fails("info --device sim:lab/a --capture late", 1, "Is its process stopped");
    holder.signal(Signal::CONT);
    rig.run("info --device sim:lab/a");
    holder.stop();
    assert!(!rig.path("late").exists());
}

#[test]
fn a_holder_of_another_release_or_with_no_room_is_given_nothing() {
    let rig = Rig::new();
    fs::DirBuilder::new().mode(0o700).create(rig.path("run")).unwrap();
    let holder = UnixListener::bind(rig.path(SOCKET)).unwrap();
    for (greeting, complaint) in [
        ("ferrib 99.0.0 protocol 7", "it is ferrib 99.0.0 protocol 7, and this is ferrib 0."),
        ("it is full", "cannot use the `ferrib up` that holds sim:lab/a: it is full"),
    ] {
        let mut command = rig.spawn("info --device sim:lab/a --wait 90");
        let (mut socket, _) = holder.accept().unwrap();
        writeln!(socket, "{greeting}").unwrap();
        command.exits(1).says(complaint);
        assert_eq!(socket.read(&mut [0]).unwrap(), 0);
    }
}

#[test]
fn a_full_holder_turns_callers_away_at_once() {
    let rig = Rig::new();
    let _fabric = rig.serve("fabric lab");
    let _holder = rig.serve(UP);
    let mut admitted = Vec::new();
    let refusal = (0..500).find_map(|_| {
        let connection = Connection::open(&rig.path(SOCKET), "it", PATIENCE);
        connection.map(|connection| admitted.push(connection.unwrap())).err()
    });
    assert!(refusal.unwrap().to_string().ends_with("it has 128 clients already; stop one"));
    assert_eq!(admitted.len(), 128);
    admitted.pop();
    eventually("there is room", || rig.spawn("info --device sim:lab/a").wait().success());
}
