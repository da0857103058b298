//! Nodes and fabrics that are killed or stopped at random instants.

use std::time::Duration;

use crate::rig::{Job, Rig, Signal};

/// Lets a process get some way, in whatever it is doing, before it is struck.
fn strike(job: &Job, signal: Signal, random: &mut fastrand::Rng) {
    std::thread::sleep(Duration::from_millis(random.u64(..400) >> random.u8(..5)));
    job.signal(signal);
}

/// A target, and its target string.
fn serve_disk(rig: &Rig) -> (Job, String) {
    let mut disk = vec![0; 1 << 20];
    fastrand::Rng::with_seed(1).fill(&mut disk);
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
    let (rig, mut random) = (Rig::new(), fastrand::Rng::with_seed(2));
    // With a capture every packet goes through the switch; without, none.
    for options in ["", "--capture /dev/null"] {
        let mut fabric = rig.serve(&format!("fabric lab {options}"));
        let (mut server, target) = serve_disk(&rig);
        for signal in [Signal::KILL, Signal::STOP, Signal::KILL] {
            let mut victim = load(&rig, "victim", &target);
            strike(&victim, signal, &mut random);
            assert_disk_is_read_by(&rig, "bystander", &target);
            victim.signal(Signal::KILL);
            victim.wait();
        }
        assert_disk_is_read_by(&rig, "victim", &target);
        server.stop();
        fabric.stop();
    }
}

#[test]
fn nodes_report_a_killed_fabric_and_the_next_one_starts() {
    let (rig, mut random) = (Rig::new(), fastrand::Rng::with_seed(3));
    let mut fabric = rig.serve("fabric lab");
    let mut server = rig.spawn("perf serve --device sim:lab/a");
    let peer = server.ready();
    let mut client =
        rig.spawn(&format!("perf write-bw -v --device sim:lab/b --peer {peer} --seconds 600"));
    std::thread::sleep(Duration::from_millis(200));
    strike(&fabric, Signal::KILL, &mut random);
    fabric.wait();
    server.says("the fabric has stopped");
    assert!(client.exits(1).stderr().contains("error: "));

    let _fabric = rig.serve("fabric lab");
    let (_server, target) = serve_disk(&rig);
    assert_disk_is_read_by(&rig, "b", &target);
}

#[test]
fn a_stopped_fabric_turns_newcomers_away_and_recovers_when_continued() {
    let rig = Rig::new();
    let fabric = rig.serve("fabric lab");
    let (_server, target) = serve_disk(&rig);
    fabric.signal(Signal::STOP);
    rig.fails("info --device sim:lab/b", 1, "Is its process stopped?");
    fabric.signal(Signal::CONT);
    assert_disk_is_read_by(&rig, "b", &target);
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
