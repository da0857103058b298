//! `ferrib up`: several commands on one adapter.

use std::fs;
use std::io::{Read, Write};
use std::os::unix::fs::DirBuilderExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::{Duration, Instant};

use ferrib_hca::ipc::Connection;
use rustix::net::{
    AddressFamily, RecvFlags, SocketAddrUnix, SocketFlags, SocketType, recv, socket_with,
};

use crate::rig::{Job, PATIENCE, Rig, Signal, eventually};

const UP: &str = "up --device sim:lab/a";
const STATUS: &str = "status --device sim:lab/a";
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
        // In one write, since the command may leave after the first.
        socket.write_all(format!("{greeting}\n").as_bytes()).unwrap();
        command.exits(1).says(complaint);
        assert_eq!(socket.read(&mut [0]).unwrap(), 0);
    }
}

#[test]
fn a_full_holder_turns_callers_away_at_once() {
    let rig = Rig::new();
    let _fabric = rig.serve("fabric lab");
    let _holder = rig.serve(UP);
    let connect = || Connection::open(&rig.path(SOCKET), "it", PATIENCE).map(Option::unwrap);
    let join = || ferrib::verbs::internal::join(&connect()?, "sim:lab/a".into(), 1);
    let mut admitted = Vec::from_iter((0..128).map(|_| join().unwrap()));
    rig.fails("info --device sim:lab/a", 1, "it has 128 clients already; stop one");
    assert_eq!(clients(&rig).len(), 128);
    let mut idle = Vec::new();
    let refusal = (0..20).find_map(|_| connect().map(|connection| idle.push(connection)).err());
    assert!(refusal.unwrap().to_string().contains("it has 144 connections already"));
    drop(idle);
    admitted.pop();
    eventually("there is room", || rig.spawn("info --device sim:lab/a").wait().success());
}

#[test]
fn status_lists_each_client_with_its_qps_connections_and_memory_until_it_is_killed() {
    let rig = Rig::new();
    let _fabric = rig.serve("fabric lab");
    rig.fails(STATUS, 1, "no `ferrib up` of this user holds sim:lab/a");
    let _holder = rig.serve(UP);
    assert_eq!(rig.run(STATUS).trim(), "sim:lab/a has 0 clients");
    let (server, mut sender) = stream(&rig);

    let clients = clients(&rig);
    let of = |job: &Job| clients.iter().find(|it| it["pid"] == job.pid().as_raw_pid()).unwrap();
    let (first, second) = (of(&server), of(&sender));
    assert!(first["command"].as_str().unwrap().contains("perf serve"), "{first}");
    assert_eq!([first, second].map(|it| it["listeners"].as_array().unwrap().len()), [1, 0]);
    for (one, other) in [(first, second), (second, first)] {
        let (qp, connection) = (&one["qps"][0], &one["connections"][0]);
        assert_eq!([&qp["type"], &qp["state"]], ["RC", "RTS"]);
        assert_eq!([&qp["peer_qpn"], &qp["qpn"]], [&other["qps"][0]["qpn"], &connection["qpn"]]);
        assert!(one["pinned_bytes"].as_u64() >= Some(65536), "{one}");
    }
    let [qpn, peer] = ["qpn", "peer_qpn"].map(|key| second["qps"][0][key].as_u64().unwrap());
    let line = format!("QP {qpn:#08x} RC RTS to QP {peer:#08x}");
    assert!(rig.run(STATUS).contains(&line), "{}", rig.run(STATUS));

    sender.kill();
    eventually(
        "its peer has closed the connection",
        || matches!(&self::clients(&rig)[..], [server] if server["connections"] == serde_json::json!([])),
    );
}

#[test]
fn a_client_that_is_stopped_in_mid_transfer_holds_up_nobody() {
    let rig = Rig::new();
    let _fabric = rig.serve("fabric lab");
    let _holder = rig.serve(UP);
    let (server, sender) = stream(&rig);
    server.signal(Signal::STOP);
    sender.signal(Signal::STOP);
    let mut other = rig.serve("perf serve --device sim:lab/b");
    let options = format!("--device sim:lab/a --peer {} --size 8 --seconds 0.1", other.ready());
    assert!(rig.json(&format!("perf send-lat {options}"))["p50_ns"].as_f64() > Some(0.0));
    eventually("only those two are left", || clients(&rig).len() == 2);
}

#[test]
fn a_program_under_run_is_a_client_with_its_own_exit_status() {
    let rig = Rig::new();
    let _fabric = rig.serve("fabric lab");
    let _holder = rig.serve(UP);
    let mut command = rig.command("run --device sim:lab/a -- /bin/sh -c");
    command.arg(r#""$0" status --device sim:lab/a; exit 7"#).arg(env!("CARGO_BIN_EXE_ferrib"));
    let status = Job::start(command).exits(7).stdout();
    assert!(status.contains("has 1 client") && status.contains(" run --device"), "{status}");
}

fn clients(rig: &Rig) -> Vec<serde_json::Value> {
    rig.json(STATUS)["clients"].as_array().unwrap().clone()
}

/// Two clients, one of which writes to the other for ever.
fn stream(rig: &Rig) -> (Job, Job) {
    let mut server = rig.serve("perf serve --device sim:lab/a");
    let options = format!("--peer {} --size 65536 --seconds 999", server.ready());
    let sender = rig.spawn(&format!("perf write-bw --device sim:lab/a {options}"));
    eventually("both are connected", || rig.run(STATUS).matches("ESTABLISHED").count() == 2);
    (server, sender)
}

#[test]
fn a_client_is_dead_though_another_process_has_its_socket() {
    let rig = Rig::new();
    let _fabric = rig.serve("fabric lab");
    let _holder = rig.serve(UP);
    let kept = socket_with(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC, None);
    let kept = UnixStream::from(kept.unwrap());
    let (socket, address) =
        (kept.try_clone().unwrap(), SocketAddrUnix::new(rig.path(SOCKET)).unwrap());
    let mut command = Command::new("sleep");
    // SAFETY: the closure makes one system call, and neither allocates nor locks.
    unsafe { command.pre_exec(move || Ok(rustix::net::connect(&socket, &address)?)) };
    let mut client = command.arg("999").spawn().unwrap();

    // A peek leaves the descriptors of the greeting open.
    kept.set_read_timeout(Some(PATIENCE)).unwrap();
    recv(&kept, &mut [0], RecvFlags::PEEK).unwrap();
    client.kill().unwrap();
    client.wait().unwrap();
    eventually("the owner has let go", || (&kept).write(b"?").is_err());
}

#[test]
fn a_holder_that_stops_waits_for_a_program_to_finish() {
    let rig = Rig::new();
    let _fabric = rig.serve("fabric lab");
    let mut holder = rig.serve(UP);
    let mut command = rig.command("run --device sim:lab/a -- /bin/sh -c");
    command
        .arg("trap 'sleep 0.3; : > finished; exit' TERM; echo ready; while sleep 0.1; do :; done");
    let mut program = Job::start(command);
    program.ready();
    holder.stop();
    assert!(rig.path("finished").exists());
    program.exits(1);
}
