//! Our target and LIO side by side, under Linux's initiator in two guests.

use ferrib_lab::{Fabric, Guest, Job, Lab, assert_contains};

use super::lio::{CONFIG, Lio};
use super::steps::{self, Host, Step};
use crate::scenarios::programs::speed::compare;

/// The names by which each guest knows the two disks.
const OURS: &str = "ours";
const LIO: &str = "lio";

fn boot(lab: &Lab, fabric: &Fabric, name: &str) -> Guest {
    let guest = lab.guest(name).adapter(&fabric.device(name)).boot();
    guest.load_mlx5();
    guest.wait_active("mlx5_0");
    guest
}

fn serve(lab: &Lab, fabric: &Fabric) -> Job {
    lab.host.serve(&format!(
        "ferrib srp target --device {} --lun disk --allow-any",
        fabric.device("ours")
    ))
}

fn gid(guest: &Guest) -> String {
    guest.run("tr -d : < /sys/class/infiniband/mlx5_0/ports/1/gids/0")
}

/// The initiator ID, in 32 digits.
fn id(guest: &Guest) -> String {
    format!("{:0>32}", &gid(guest)[16..])
}

/// Starts LIO in `guest` for `initiators`, and returns its target string.
fn start_lio(lab: &Lab, guest: &Guest, mebibytes: u32, initiators: &[&Guest]) -> String {
    lab.allow(Lio::LONG_QUEUE);
    // It fails each registration unless it has a folder for them.
    guest.run(&format!(
        "modprobe target_core_mod; mount -t configfs none /sys/kernel/config
         mkdir -p /tmp/target/pr /tmp/target/alua; echo /tmp/target > {CONFIG}/dbroot"
    ));
    let lio = Lio::start(guest, "mlx5_0", mebibytes);
    guest.run(&format!("echo 1 > {CONFIG}/core/fileio_0/disk/attrib/emulate_tpws"));
    initiators.iter().for_each(|it| lio.allow(&format!("0x{}", id(it))));
    lio.at_gid(&gid(guest))
}

/// Logs in, and links `/tmp/NAME` to the disk's block device and `/tmp/NAME.sg` to its generic one.
fn log_in(guest: &Guest, name: &str, target: &str) {
    guest.run(&format!(
        "modprobe ib_srp reconnect_delay=1 fast_io_fail_tmo=300; modprobe -a sd_mod sg
         echo {target} > /sys/class/infiniband_srp/srp-mlx5_0-1/add_target"
    ));
    guest.until(&format!(
        "host=$(ls /sys/class/scsi_host | sort -V | tail -n 1); cd /sys/class/scsi_disk/${{host#host}}:0:0:0/device
         ln -sf /dev/$(ls block) /tmp/{name}; ln -sf /dev/$(ls scsi_generic) /tmp/{name}.sg
         test -b /tmp/{name}; sg_turs /tmp/{name}.sg"
    ));
}

pub fn commands(lab: &Lab) {
    let fabric = lab.fabric_without_capture("");
    lab.host.run("head -c 16M /dev/urandom > disk");
    let target = serve(lab, &fabric);
    let [a, b] = ["a", "b"].map(|name| boot(lab, &fabric, name));
    a.run("cp disk /tmp/disk");
    let lio = start_lio(lab, &a, 16, &[&b, &a]);
    for guest in [&a, &b] {
        log_in(guest, OURS, &target.ready());
        log_in(guest, LIO, &lio);
    }
    lab.host.run(&format!("{}\ncat > functions << 'END'{}END", steps::FILES, steps::FUNCTIONS));
    let ids = format!("a={}; b={}", id(&a), id(&b));
    let mut faults = Vec::new();
    for steps in steps::ALL.concat().chunk_by(|x, y| x.host == y.host) {
        faults.extend(run(if steps[0].host == Host::A { &a } else { &b }, &ids, steps));
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));

    fence_a_writer(lab, &a, &b);
    let target = kill_under_changes(lab, &fabric, &target, &a, &b);
    for guest in [&b, &a] {
        guest.run("for port in /sys/class/srp_remote_ports/port-*; do echo 1 > $port/delete; done");
    }
    target.stop();
    lab.host.run("rm disk");
}

/// Runs each step on both disks, and describes the results that are not as expected.
fn run(guest: &Guest, ids: &str, steps: &[Step]) -> Vec<String> {
    let mut script = format!("{ids}; . ./functions; set +e +o pipefail\n");
    for Step { command, .. } in steps {
        script += &format!(
            "for disk in /tmp/{OURS} /tmp/{LIO}; do sg=$disk.sg
                 said=$({{ {command}; }} 2> /dev/null); status=$?; set -f; echo $status $said; set +f
             done\n"
        );
    }
    let output = guest.run(&script);
    let results = Vec::from_iter(output.lines());
    assert_eq!(results.len(), 2 * steps.len(), "{output}");
    let mut faults = Vec::new();
    for (step, results) in steps.iter().zip(results.chunks(2)) {
        let Step { command, expected, lio, .. } = step;
        if results != [*expected, lio.map_or(*expected, |it| it.0)] {
            faults.push(format!("`{command}` gave {results:?}, not {expected:?} and {lio:?}"));
        }
    }
    faults
}

/// `b` writes as fast as it can, until `a` throws it out.
fn fence_a_writer(lab: &Lab, a: &Guest, b: &Guest) {
    let persist = format!("sg_persist -n -o -d /tmp/{OURS}.sg");
    a.run(&format!("{persist} --register -S a --param-aptpl; {persist} --reserve -K a -T 5"));
    b.run(&format!("{persist} --register -S b --param-aptpl"));
    let before = lab.host.run("sha256sum < disk");
    let writer = b.spawn(&format!(
        "fio --name=victim --filename=/tmp/{OURS} --direct=1 --ioengine=libaio --iodepth=16 \
             --rw=randwrite --bs=256k --time_based --runtime=500 --scramble_buffers=1"
    ));
    lab.host.until(&format!("test \"$(sha256sum < disk)\" != '{before}'"));
    let fenced = a.run(&format!(
        "{persist} --preempt-abort -K a -S b -T 5; dd if=/tmp/{OURS} bs=1M iflag=direct | sha256sum"
    ));
    assert_ne!(writer.wait().status, 0);
    assert_contains(&writer.stderr(), "Invalid exchange");
    assert_eq!(lab.host.run("sha256sum < disk"), fenced);
}

/// `a` holds the reservation, and counts its key up until the target is killed.
fn kill_under_changes(lab: &Lab, fabric: &Fabric, target: &Job, a: &Guest, b: &Guest) -> Job {
    let persist = format!("sg_persist -n -d /tmp/{OURS}.sg");
    a.spawn(&format!(
        "for key in $(seq 100 999); do {persist} -o --register-ignore -S $key --param-aptpl; echo $key >> keys; done"
    ));
    lab.host.until("grep 103 keys");
    target.kill();
    let answered: u32 = lab.host.run("tail -n 1 keys").parse().unwrap();
    let saved = lab.host.run("awk '/holds 5/ { print $2 + 0 }' naa.*.reservations");
    assert!(saved.parse::<u32>().unwrap() >= answered, "{saved} is older than {answered}");

    let target = serve(lab, fabric);
    assert_contains(&b.until(&format!("{persist} -r")), "Write Exclusive, registrants only");
    let write = format!("dd if=/dev/zero of=/tmp/{OURS} bs=4k count=1 oflag=direct");
    assert_contains(&b.fails(&write), "Invalid exchange");
    a.run(&write);
    target
}

/// Each target has its disk in memory. Ours runs on the host, and then in LIO's guest on VFIO,
/// where it is emulated as LIO is.
pub fn speed(lab: &Lab) {
    let fabric = lab.fabric_without_capture("");
    lab.host.run("mkdir memory; mount -t tmpfs none memory");
    lab.host.run("head -c 64M /dev/urandom > memory/disk; ln -s memory/disk");
    let native = serve(lab, &fabric);
    let initiator = boot(lab, &fabric, "initiator");
    let server = lab.guest("server").iommu().memory(1024);
    let server = server.adapter(&fabric.device("lio")).adapter(&fabric.device("vfio")).boot();
    let card = server.bind_vfio(1);
    server
        .run("modprobe -a mlx5_core mlx5_ib ib_umad rdma_ucm; head -c 64M /dev/urandom > /tmp/own");
    server.wait_active("mlx5_0");
    let emulated =
        server.serve(&format!("ferrib srp target --device {card} --lun /tmp/own --allow-any"));
    log_in(&initiator, LIO, &start_lio(lab, &server, 64, &[&initiator]));
    log_in(&initiator, "emulated", &emulated.ready());
    log_in(&initiator, "native", &native.ready());

    for (pattern, size, depth) in [
        ("randread", "4k", 1),
        ("randread", "4k", 32),
        ("randwrite", "4k", 32),
        ("read", "1M", 4),
        ("write", "1M", 4),
    ] {
        let fio = |disk: &str| {
            let terse = initiator.run(&format!(
                "fio --name=it --filename=/tmp/{disk} --direct=1 --ioengine=libaio --iodepth={depth} \
                     --rw={pattern} --bs={size} --time_based --runtime=1 --ramp_time=200ms --minimal"
            ));
            let field = if pattern.ends_with("read") { 7 } else { 48 };
            terse.split(';').nth(field).unwrap().parse::<f64>().unwrap()
        };
        for ours in ["emulated", "native"] {
            let name = format!("{pattern} of {size} a second at depth {depth}, {ours}, beside LIO");
            compare(&name, 3, || fio(ours), || fio(LIO));
        }
    }
    initiator.run("for port in /sys/class/srp_remote_ports/port-*; do echo 1 > $port/delete; done");
    emulated.stop();
    native.stop();
}
