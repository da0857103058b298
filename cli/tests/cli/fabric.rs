//! `ferrib fabric` and `ferrib link`.

use std::os::unix::fs::DirBuilderExt;

use rustix::fs::{Mode, OFlags};
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketAddrUnix, SocketType};

use crate::rig::{PATIENCE, Rig, Signal};

#[test]
fn a_name_is_taken_while_its_fabric_runs_and_free_after_any_end() {
    let rig = Rig::new();
    let mut first = rig.serve("fabric lab --no-sm");
    rig.fails("fabric lab --no-sm", 1, "already running");
    first.signal(Signal::KILL);
    first.wait();
    rig.fails("link --fabric lab a down", 1, "Start it with `ferrib fabric lab`");

    assert_eq!(rig.serve("fabric lab --no-sm").stop().stdout(), "ready sim:lab\n");
    assert_eq!(std::fs::read_dir(rig.path("run")).unwrap().count(), 0);
}

#[test]
fn a_fabric_that_cannot_start_says_why_and_leaves_the_capture_file_alone() {
    let rig = Rig::new();
    let _running = rig.serve("fabric lab --no-sm");
    std::fs::write(rig.path("old.pcap"), "precious").unwrap();
    for (line, complaint) in
        [("lab", "already running"), ("x --uplink ferrib-none0", "does not exist")]
    {
        rig.fails(&format!("fabric {line} --capture old.pcap"), 1, complaint);
    }
    assert_eq!(std::fs::read(rig.path("old.pcap")).unwrap(), b"precious");
    rig.fails("fabric x --capture missing/new.pcap", 1, "cannot write missing/new.pcap");
    rig.fails("link --fabric lab a down", 1, "no such node");
}

#[test]
fn a_faulty_fabric_tells_its_seed() {
    let rig = Rig::new();
    assert_eq!(
        rig.spawn("fabric lab --link ethernet --loss 0.1 --seed 7").ready(),
        "sim:lab seed 7"
    );
}

#[test]
fn every_command_refuses_a_fabric_of_another_version() {
    let rig = Rig::new();
    std::fs::DirBuilder::new().mode(0o700).create(rig.path("run")).unwrap();
    let switch = net::socket(AddressFamily::UNIX, SocketType::SEQPACKET, None).unwrap();
    net::bind(&switch, &SocketAddrUnix::new(rig.path("run/lab.fabric")).unwrap()).unwrap();
    net::listen(&switch, 1).unwrap();
    net::sockopt::set_socket_timeout(&switch, net::sockopt::Timeout::Recv, Some(PATIENCE)).unwrap();
    for line in ["info --device sim:lab/a", "link --fabric lab a down", "dump --fabric lab"] {
        let mut command = rig.spawn(line);
        let visitor = net::accept(&switch).unwrap();
        net::recv(&visitor, &mut [0; 100], RecvFlags::empty()).unwrap();
        net::send(&visitor, &999_u16.to_le_bytes(), SendFlags::empty()).unwrap();
        drop(visitor);
        let complaint = command.exits(1).says("speaks version 999");
        assert!(
            complaint.ends_with("Use the same release of ferrib for the fabric and all its nodes")
        );
    }
}

#[test]
fn a_fabric_and_its_nodes_are_named_as_their_ready_lines_name_them() {
    let rig = Rig::new();
    let mut fabric = rig.spawn("fabric sim:lab");
    assert_eq!(fabric.ready(), "sim:lab");
    let _node = rig.serve("up --device sim:lab/a");
    for line in ["sim:lab a down", "SIM:lab sim:lab/a up", "lab a up"] {
        rig.run(&format!("link --fabric {line}"));
    }
    rig.fails("link --fabric lab sim:other/a up", 2, "is not on fabric lab");
    rig.fails("link --fabric lab sim:lab up", 2, "its nodes are sim:lab/NODE");
    rig.fails("dump --fabric sim:lab/a", 2, "its fabric is sim:lab");
    rig.fails("fabric 03:00.0", 2, "that is a card");
}

#[test]
fn a_fabric_has_room_for_as_many_nodes_as_it_has_ports() {
    for options in ["", "--no-sm", "--link ethernet"] {
        let rig = Rig::new();
        let _fabric = rig.serve(&format!("fabric lab --ports 2 {options}"));
        let _nodes = ["a", "b"].map(|node| {
            rig.serve(&format!("serve-hca --device sim:lab/{node} --socket {node}.socket"))
        });
        rig.fails("info --device sim:lab/c", 1, "all 2 ports are in use");
    }
}

#[test]
fn servers_carry_on_when_their_fabric_restarts() {
    let links = [("ib", ["", ""]), ("eth", [",ip=192.0.2.1/24", ",ip=192.0.2.2/24"])];
    for (link, [server, client]) in links {
        let rig = Rig::new();
        let start = || rig.serve(&format!("fabric lab --link {link}"));
        let mut fabric = start();
        std::fs::write(rig.path("disk"), [7; 8192]).unwrap();
        let mut server =
            rig.spawn(&format!("srp target --device sim:lab/t{server} --lun disk --allow-any"));
        let read = format!("srp read --device sim:lab/i{client} --target {} -", server.ready());
        let _holder = rig.serve(&format!("up --device sim:lab/i{client}"));
        for (round, signal) in [Signal::KILL, Signal::TERM].into_iter().enumerate() {
            fabric.signal(signal);
            fabric.wait();
            fabric = start();
            // The target's port may still be on its way up.
            let attempt = || {
                let mut reader = rig.spawn(&read);
                reader.wait().success().then(|| reader.stdout())
            };
            let deadline = std::time::Instant::now() + PATIENCE;
            let attempts = std::iter::repeat_with(attempt);
            let copy =
                attempts.take_while(|_| std::time::Instant::now() < deadline).flatten().next();
            assert_eq!(copy, Some("\x07".repeat(8192)), "{link}, restart {round}");
        }
        server.says("has rejoined");
        server.stop();
    }
}

#[test]
fn a_wait_for_a_link_names_the_real_cause() {
    let rig = Rig::new();
    let complaint = |line: &str| {
        let attempts = (0..60).map(|_| rig.spawn(line).exits(1).stderr());
        // A busy machine may not answer in time, which the advice then says.
        { attempts }.find(|said| !said.contains("no answer")).unwrap()
    };
    let cause = |fabric: &str| complaint(&format!("counters --device sim:{fabric}/a --wait 1 1"));
    let _unmanaged = rig.serve("fabric bare --no-sm");
    assert!(cause("bare").contains("start one, such as opensm"));

    let _managed = rig.serve("fabric lab");
    rig.run("link --fabric lab subnet-manager down");
    let said = cause("lab");
    assert!(said.contains("subnet-manager up`") && !said.contains("opensm"), "{said}");
    let target = "id_ext=1,ioc_guid=1,dest=192.0.2.1:5555";
    let said = complaint(&format!(
        "srp info --device sim:lab/a --device sim:lab/b --wait 1 --target {target}"
    ));
    assert!(said.contains("subnet-manager up`"), "{said}");
    rig.run("link --fabric lab a down");
    assert!(cause("lab").contains("`ferrib link --fabric lab a up`"));
}

#[test]
fn a_wait_for_a_link_obeys_each_signal() {
    let rig = Rig::new();
    let _fabric = rig.serve("fabric lab --no-sm");
    for signal in [Signal::INT, Signal::TERM, Signal::HUP] {
        for command in ["perf serve", "counters 1", "ats register 192.0.2.1", "ping 1"] {
            let mut job = rig.spawn(&format!("{command} --device sim:lab/a --wait 9999"));
            job.says("waiting up to");
            job.signal(signal);
            job.wait();
        }
    }
}

#[test]
fn a_fabric_obeys_each_signal_and_leaves_nothing_even_if_its_capture_is_stuck() {
    let rig = Rig::new();
    let nothing_is_left = || assert_eq!(std::fs::read_dir(rig.path("run")).unwrap().count(), 0);
    for signal in [Signal::INT, Signal::TERM, Signal::HUP] {
        let mut fabric = rig.serve("fabric lab");
        fabric.signal(signal);
        fabric.exits(0);
        nothing_is_left();

        // A pipe that is never read.
        rustix::fs::mkfifoat(rustix::fs::CWD, rig.path("pipe"), Mode::RWXU).unwrap();
        let flags = OFlags::RDWR | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let pipe = rustix::fs::open(rig.path("pipe"), flags, Mode::empty()).unwrap();
        let mut fabric = rig.serve("fabric lab --no-sm --link ethernet --capture pipe");
        while rustix::io::write(&pipe, &[0]).is_ok() {}
        // Its probes for its address go to the switch.
        rig.run("info --device sim:lab/a,ip=192.0.2.1/24 --wait 60");
        fabric.signal(signal);
        fabric.exits(1).says("cannot write pipe");
        nothing_is_left();
        std::fs::remove_file(rig.path("pipe")).unwrap();
    }
}
