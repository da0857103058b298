//! Nodes and fabrics that are killed or stopped at random instants.
//!
//! `FERRIB_KILLS=N` repeats each test N times, at other instants.

use std::time::Duration;

use fastrand::Rng;

use crate::rig::{Job, Rig, Signal};

const IMPATIENT: &str = "--command-timeout 1 --path-timeout 1 --reconnect-timeout 1";

fn repeat(test: fn(&Rig, &mut Rng)) {
    for seed in 0..std::env::var("FERRIB_KILLS").map_or(1, |count| count.parse().unwrap()) {
        println!("seed {seed}");
        test(&Rig::new(), &mut Rng::with_seed(seed));
    }
}

/// Lets a process get some way, in whatever it is doing, before it is struck.
fn strike(job: &Job, signal: Signal, random: &mut Rng) {
    std::thread::sleep(Duration::from_millis(random.u64(..400) >> random.u8(..5)));
    job.signal(signal);
}

/// A target, and its target string.
fn serve_disk(rig: &Rig) -> (Job, String) {
    let mut disk = vec![0; 1 << 20];
    Rng::with_seed(1).fill(&mut disk);
    std::fs::write(rig.path("disk"), disk).unwrap();
    let mut job = rig.spawn("srp target --device sim:lab/target --lun disk --allow-any");
    let target = job.ready();
    (job, target)
}

fn assert_disk_is_read_by(rig: &Rig, node: &str, target: &str) {
    rig.run(&format!("srp read --device sim:lab/{node} --target {target} copy"));
    assert!(std::fs::read(rig.path("copy")).unwrap() == std::fs::read(rig.path("disk")).unwrap());
    std::fs::remove_file(rig.path("copy")).unwrap();
}

fn load(rig: &Rig, node: &str, target: &str) -> Job {
    let load = "--size 256k --depth 8 --seconds 600";
    rig.spawn(&format!("srp perf --device sim:lab/{node} --target {target} {load}"))
}

#[test]
fn killed_and_stopped_nodes_wedge_nobody_and_free_their_names() {
    repeat(|rig, random| {
        // With a capture every packet goes through the switch; without, none.
        for options in ["", "--capture /dev/null"] {
            let mut fabric = rig.serve(&format!("fabric lab {options}"));
            let (mut server, target) = serve_disk(rig);
            for signal in [Signal::KILL, Signal::STOP, Signal::KILL] {
                let mut victim = load(rig, "victim", &target);
                strike(&victim, signal, random);
                assert_disk_is_read_by(rig, "bystander", &target);
                victim.signal(Signal::KILL);
                victim.wait();
            }
            assert_disk_is_read_by(rig, "victim", &target);
            server.stop();
            fabric.stop();
        }
    });
}

#[test]
fn an_initiator_reports_a_killed_or_stopped_target_and_the_next_one_serves() {
    repeat(|rig, random| {
        let _fabric = rig.serve("fabric lab");
        for signal in [Signal::KILL, Signal::STOP] {
            let (server, target) = serve_disk(rig);
            assert_disk_is_read_by(rig, "b", &target);
            let mut client = load(rig, "b", &format!("{target} {IMPATIENT}"));
            strike(&server, signal, random);
            client.exits(1).says("error: ");
        }
        let (_server, target) = serve_disk(rig);
        assert_disk_is_read_by(rig, "b", &target);
    });
}

#[test]
fn a_client_on_ethernet_reports_a_killed_or_stopped_server() {
    repeat(|rig, random| {
        let _fabric = rig.serve("fabric lab --link ethernet");
        let mut server = rig.serve("perf serve --device sim:lab/a,ip=192.0.2.1/24");
        let options = format!("--device sim:lab/b,ip=192.0.2.2/24 --peer {}", server.ready());
        let mut client = rig.spawn(&format!("perf send-rate {options} --seconds 600"));
        strike(&server, [Signal::KILL, Signal::STOP][random.usize(..2)], random);
        client.exits(1).says("error: ");
        drop(server);
        let _server = rig.serve("perf serve --device sim:lab/a,ip=192.0.2.1/24");
        rig.run(&format!("perf send-rate {options} --seconds 0.01"));
    });
}

#[test]
fn nodes_report_a_killed_fabric_and_the_next_one_starts() {
    repeat(|rig, random| {
        let mut fabric = rig.serve("fabric lab");
        let mut server = rig.serve("perf serve --device sim:lab/a");
        let peer = server.ready();
        let mut client = rig.spawn(&format!(
            "perf write-bw --device sim:lab/b --peer {peer} --seconds 600 --wait 2"
        ));
        strike(&fabric, Signal::KILL, random);
        fabric.wait();
        server.says("the fabric has stopped");
        client.exits(1).says("error: ");

        let _fabric = rig.serve("fabric lab");
        let (_server, target) = serve_disk(rig);
        assert_disk_is_read_by(rig, "b", &target);
    });
}

#[test]
fn whatever_is_killed_as_it_starts_leaves_nothing_in_the_way() {
    repeat(|rig, random| {
        std::fs::write(rig.path("disk"), [0; 4096]).unwrap();
        let mut running = Vec::new();
        let mut start_twice = |line: &str| {
            let first = rig.spawn(line);
            strike(&first, Signal::KILL, random);
            drop(first);
            running.push(rig.serve(line));
            running.last_mut().unwrap().ready()
        };
        start_twice("fabric lab");
        start_twice("serve-hca --device sim:lab/guest --socket hca");
        start_twice("up --device sim:lab/held");
        let target = start_twice("srp target --device sim:lab/target --lun disk --allow-any");
        start_twice(&format!("srp nbd --device sim:lab/a --target {target} --socket nbd"));
    });
}

#[test]
fn a_stopped_fabric_turns_newcomers_away_and_recovers_when_continued() {
    repeat(|rig, random| {
        let fabric = rig.serve("fabric lab");
        let (_server, target) = serve_disk(rig);
        let _load = load(rig, "a", &target);
        strike(&fabric, Signal::STOP, random);
        rig.fails("info --device sim:lab/b", 1, "Is its process stopped?");
        fabric.signal(Signal::CONT);
        assert_disk_is_read_by(rig, "b", &target);
    });
}

#[test]
fn servers_stop_in_order_under_a_killed_or_stopped_fabric() {
    repeat(|rig, random| {
        for signal in [Signal::KILL, Signal::STOP] {
            let fabric = rig.serve("fabric lab");
            let (server, target) = serve_disk(rig);
            let nbd =
                format!("srp nbd --device sim:lab/n --target {target} {IMPATIENT} --socket nbd");
            let mut servers = [rig.serve(&nbd), rig.serve("up --device sim:lab/u"), server];
            let _load = load(rig, "a", &target);
            strike(&fabric, signal, random);
            for job in &mut servers {
                if signal == Signal::KILL {
                    job.says("the fabric has stopped");
                }
                job.signal(Signal::TERM);
                // An NBD server that cannot make its last flush must say so.
                assert!(job.wait().success() || job.stderr().contains("error: "));
            }
            assert!(!rig.path("nbd").exists());
        }
    });
}

#[test]
fn a_stopped_target_serves_again_when_continued() {
    repeat(|rig, random| {
        let _fabric = rig.serve("fabric lab");
        let (server, target) = serve_disk(rig);
        let mut client = load(rig, "a", &format!("{target} {IMPATIENT}"));
        strike(&server, Signal::STOP, random);
        client.exits(1).says("error: ");
        server.signal(Signal::CONT);
        assert_disk_is_read_by(rig, "a", &target);
    });
}

#[test]
fn a_killed_or_stopped_listener_holds_up_no_traffic() {
    repeat(|rig, random| {
        let mut fabric = rig.serve("fabric lab");
        let (_server, target) = serve_disk(rig);
        let _listeners = [Signal::KILL, Signal::STOP].map(|signal| {
            let listener = rig.serve("dump --fabric lab");
            let mut reader = rig.spawn(&format!("srp read --device sim:lab/a --target {target} -"));
            strike(&listener, signal, random);
            reader.exits(0);
            listener
        });
        assert_disk_is_read_by(rig, "b", &target);
        fabric.stop();
    });
}

#[test]
fn a_pulled_cable_stays_pulled_when_its_node_restarts() {
    let rig = Rig::new();
    let _fabric = rig.serve("fabric lab");
    let (_server, target) = serve_disk(&rig);
    assert_disk_is_read_by(&rig, "b", &target);
    rig.run("link --fabric lab b down");
    rig.fails(&format!("srp info --device sim:lab/b --wait 0.2 --target {target}"), 1, "cable");
    rig.run("link --fabric lab b up");
    assert_disk_is_read_by(&rig, "b", &target);
}
