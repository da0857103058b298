//! `ferrib fabric` and `ferrib link`.

use std::os::unix::fs::DirBuilderExt;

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
