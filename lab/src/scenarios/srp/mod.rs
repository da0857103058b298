//! SRP: between our own processes, and against Linux's target and initiator.

mod administration;
mod beside_lio;
mod failing_disk;
pub mod ib_srp;
pub mod lio;
mod lio_faults;
mod steps;

use ferrib_lab::{Lab, Scenario, assert_contains};

use super::soft_roce::{FAULTS, FAULTS_IN_ORDER, IPV4, IPV6, Subnet, resolve_neighbour, roce};

pub const SCENARIOS: &[Scenario] = &[
    Scenario::new("srp/ext4-between-processes", ext4_between_processes).seconds(600),
    Scenario::new("srp/killed-target", killed_target).seconds(600),
    Scenario::new("srp/failing-disk", failing_disk::under_a_mapped_lun),
    Scenario::new("srp/lio-under-opensm", lio::by_ib_cm).seconds(600),
    Scenario::new("srp/lio-from-vfio", lio::from_vfio)
        .examples(&["srp_initiator"])
        .seconds(900)
        .alone(),
    Scenario::new("srp/lio-rxe-ipv4", |lab| lio::over_rxe(lab, IPV4)).seconds(600),
    Scenario::new("srp/lio-rxe-ipv6", |lab| lio::over_rxe(lab, IPV6)).seconds(600),
    Scenario::new("srp/lio-rxe-faults", lio::under_all_faults).seconds(900),
    Scenario::new("srp/lio-rxe-loss-and-duplicates", lio::under_loss_and_duplicates).seconds(900),
    Scenario::new("srp/lio-is-reset", lio_faults::is_reset).seconds(600),
    Scenario::new("srp/lio-one-acl", lio_faults::one_acl).seconds(600).alone(),
    Scenario::new("srp/lio-alua", lio_faults::alua).seconds(600),
    Scenario::new("srp/ib_srp-by-ib-cm", ib_srp::by_ib_cm).seconds(600),
    Scenario::new("srp/ib_srp-many-channels", ib_srp::many_channels).seconds(900).alone(),
    Scenario::new("srp/ib_srp-reload", administration::reload).seconds(600),
    Scenario::new("srp/idle-with-256-luns", administration::idle),
    Scenario::new("srp/ib_srp-rxe", ib_srp::over_rxe).seconds(600),
    Scenario::new("srp/commands-beside-lio", beside_lio::commands).seconds(600),
    Scenario::new("speed/target-beside-lio", beside_lio::speed).release().alone().seconds(900),
];

/// Runs a command, and returns the peak of its resident memory in KiB.
pub fn peak_memory(lab: &Lab, command: &str) -> u64 {
    let watch = "peak=0; while now=$(awk '/VmHWM/ { print $2 }' /proc/$pid/status) && [ -n \"$now\" ]; do peak=$now; sleep 0.01; done";
    let output =
        lab.host.run(&format!("{command} > /dev/null & pid=$!; {watch}; wait $pid; echo $peak"));
    output.trim().parse().unwrap()
}

fn ext4_between_processes(lab: &Lab) {
    let fabric = lab.fabric_without_capture("");
    lab.host.run(
        "mkdir files; for n in $(seq 40); do head -c $((n * 150001)) /dev/urandom > files/$n; done
         mke2fs -q -t ext4 -d files source.img 256M; truncate -s 256M second.img; truncate -s 2G large.img",
    );
    let luns = "--lun source.img --lun second.img --lun large.img";
    let target = lab
        .host
        .serve(&format!("ferrib srp target --device {} {luns} --allow-any", fabric.device("t")));
    let session = format!("--device {} --target {}", fabric.device("i"), target.ready());
    for command in ["read --lun 0 copy.img", "write --lun 1 copy.img", "read --lun 2 /dev/null"] {
        let peak = peak_memory(lab, &format!("ferrib srp {command} {session}"));
        assert!((1..128 << 10).contains(&peak), "`srp {command}` took {peak} KiB");
    }
    assert_contains(
        &lab.host.fails(&format!("ferrib srp write --lun 1 copy.img {session}")),
        "--force",
    );
    let terminal = lab
        .host
        .run(&format!("TERM=xterm script -qec 'ferrib srp read /dev/null {session}' /dev/null"));
    assert_contains(&terminal, "/256.00 MiB");
    target.stop();
    lab.host.run("cmp source.img copy.img; cmp source.img second.img; e2fsck -fn second.img; rm -r files *.img");
}

/// A copy in each direction goes on while its target is killed and started again.
fn killed_target(lab: &Lab) {
    let fabric = lab.fabric_without_capture("");
    lab.host.run("head -c 24M /dev/urandom > data; truncate -s 24M disk; mkfifo in out");
    let serve = || {
        lab.host.serve(&format!(
            "ferrib srp target --device {} --lun disk --allow-any",
            fabric.device("t")
        ))
    };
    let mut target = serve();
    let session = format!("--device {} --target {}", fabric.device("i"), target.ready());
    // The scenario hands over the data bit by bit, so every kill falls within the copy.
    for (command, step) in [
        ("write --length 24M - <> in", "dd if=data of=in bs=8M count=1 skip="),
        ("read - 1<> out", "dd if=out of=back bs=8M count=1 iflag=fullblock seek="),
    ] {
        let copy = lab.host.spawn(&format!(
            "sleep 600 <> in 1<> out 2> /dev/null & ferrib srp {command} {session}"
        ));
        for part in 0..3 {
            lab.host.run(&format!("{step}{part}"));
            target.kill();
            target = serve();
        }
        copy.finish();
        assert_contains(&copy.stderr(), "reconnecting");
    }
    target.stop();
    lab.host.run("cmp data disk; cmp data back; rm data disk back in out");
}
