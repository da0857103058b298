//! `ferrib srp nbd` under the usual NBD clients, and through failures.

use ferrib_lab::{Fabric, Job, Lab, Scenario, Shell, assert_contains};

use super::srp::lio::{Lio, under_opensm};

pub const SCENARIOS: &[Scenario] = &[
    Scenario::new("nbd/tools", tools).alone(),
    Scenario::new("nbd/printed-line", printed_line).alone(),
    Scenario::new("nbd/target-restarts", target_restarts).seconds(1200),
    Scenario::new("nbd/path-cut", path_cut).seconds(600),
    Scenario::new("nbd/lio-drops-the-session", lio_drops_the_session).seconds(900),
    Scenario::new("nbd/mounted-on-vfio", mounted_on_vfio).seconds(1800).alone(),
];

const URI: &str = "'nbd+unix:///?socket=disk.nbd'";
/// So that a silent target is noticed soon.
const IMPATIENT: &str = "--command-timeout 1";

fn serve_disk(lab: &Lab, fabric: &Fabric, options: &str) -> Job {
    let device = fabric.device("target");
    lab.host.serve(&format!("ferrib srp target --device {device} --lun disk --allow-any {options}"))
}

/// Serves these targets, which are paths to one disk, at `disk.nbd`.
fn serve_nbd(lab: &Lab, fabric: &Fabric, targets: &str, options: &str) -> Job {
    let targets: String = targets.split_whitespace().map(|it| format!(" --target {it}")).collect();
    let device = fabric.device("host");
    lab.host
        .serve(&format!("ferrib srp nbd --device {device}{targets} --socket disk.nbd {options}"))
}

fn tools(lab: &Lab) {
    let (fabric, host) = (lab.fabric_without_capture(""), &lab.host);
    host.run(
        "head -c 16M /dev/urandom > one; head -c 16M /dev/urandom > two; truncate -s 16M disk",
    );
    let target = serve_disk(lab, &fabric, "--block-size 4096");
    let server = serve_nbd(lab, &fabric, &target.ready(), "");
    let description = host.run(&format!("nbdinfo {URI}; nbdinfo --list {URI}"));
    for fact in ["export-size: 16777216", "can_fua: true", "can_trim: true", "minimum: 4096"] {
        assert_contains(&description, fact);
    }
    host.run(&format!("qemu-img convert -n -f raw -O raw one {URI}; cmp one disk"));
    host.run(&format!("nbdcopy --flush two {URI}; cmp two disk; nbdcopy {URI} - | cmp - two"));
    host.run(&format!(
        "qemu-io -f raw {URI} -c 'write -f -P 7 1000 5000' -c 'discard 8M 8M'
         qemu-io -U -f raw -r disk -c 'read -P 7 1000 5000'; cmp -n 1000 two disk
         test $(du -m disk | cut -f 1) -le 9"
    ));
    assert!(server.ticks_in(2) <= 2, "an idle server uses the processor");
    server.stop();

    let server = serve_nbd(lab, &fabric, &target.ready(), "--read-only");
    assert_contains(&host.fails(&format!("nbdcopy one {URI}")), "read-only");
    host.run(&format!("qemu-img compare -U -f raw -F raw disk {URI}"));
    server.stop();
}

/// The kernel attaches the disk by the very line that the server prints.
fn printed_line(lab: &Lab) {
    let guest = lab.guest("user").cpus(2).boot();
    guest.run("modprobe nbd; head -c 8M /dev/urandom > /tmp/data");
    let _fabric = guest.serve("ferrib fabric inner");
    for block_size in [512, 4096] {
        guest.run("rm -f /tmp/disk; truncate -s 8M /tmp/disk");
        let target = guest.serve(&format!(
            "ferrib srp target --device sim:inner --lun /tmp/disk --allow-any --block-size {block_size}"
        ));
        let server = guest.serve(&format!(
            "ferrib srp nbd --device sim:inner --target {} --socket \"/tmp/it's a disk\"",
            target.ready()
        ));
        let said = server.stderr();
        let line = said.lines().find_map(|line| line.strip_prefix("to make it a block device: "));
        guest.run(line.expect("the server prints no nbd-client line"));
        // The kernel uses no more connections than it has CPUs.
        let shape = guest.run("blockdev --getss /dev/nbd0; ls /sys/block/nbd0/mq | wc -l");
        assert_eq!(Vec::from_iter(shape.split_whitespace()), [&block_size.to_string(), "2"]);
        guest.run(&format!(
            "for part in 0 1 2 3; do
                 dd if=/tmp/data of=/dev/nbd0 bs=2M count=1 skip=$part seek=$part oflag=direct conv=fsync &
             done; wait
             cmp /tmp/data /tmp/disk; cmp /tmp/data /dev/nbd0
             dd if=/dev/nbd0 of=/dev/null bs={block_size} skip=1 count=1 iflag=direct
             nbd-client -d /dev/nbd0"
        ));
        server.stop();
        target.stop();
    }
}

/// Writes and verifies `disk.nbd` over and over. Each round has its own pattern, so that a write
/// that was lost, or undone by an older one, shows.
struct Verifier<'a> {
    host: &'a Shell,
    job: Job,
}

impl<'a> Verifier<'a> {
    fn start(host: &'a Shell, size: &str) -> Self {
        let job = host.spawn(&format!(
            "for ((round = 1000; ; round++)); do
                 fio --name=verify --ioengine=nbd --uri={URI} --size={size} --iodepth=32 \
                     --rw=randwrite --bsrange=512-256k --randseed=$round --verify=pattern \
                     --verify_pattern=%o0x$round --verify_fatal=1 --verify_state_save=0 > fio.log
                 echo round; test ! -e enough || exit 0
             done"
        ));
        job.wait_for("round");
        Self { host, job }
    }

    /// Returns once a request that is made now has been served.
    fn await_service(&self) {
        self.host.run(&format!("qemu-io -f raw -r {URI} -c 'read 0 512'"));
        self.job.assert_running();
    }

    /// Also stops the server, which must have lost at least this many sessions.
    fn finish(self, server: &Job, losses: usize) {
        self.host.run("touch enough");
        self.job.finish();
        server.stop();
        let log = server.stderr();
        assert!(log.matches("reconnecting").count() >= losses, "{log}");
    }
}

fn target_restarts(lab: &Lab) {
    let fabric = lab.fabric_without_capture("");
    lab.host.run("truncate -s 64M disk");
    let mut target = serve_disk(lab, &fabric, "");
    let server = serve_nbd(lab, &fabric, &target.ready(), IMPATIENT);
    let verifier = Verifier::start(&lab.host, "64M");
    for _ in 0..20 {
        target.kill();
        target = serve_disk(lab, &fabric, "");
        verifier.await_service();
    }
    verifier.finish(&server, 20);
}

fn path_cut(lab: &Lab) {
    let fabric = lab.fabric_without_capture("");
    lab.host.run("truncate -s 64M disk");
    let target = serve_disk(lab, &fabric, &format!("--device {}", fabric.device("second")));
    let server = serve_nbd(lab, &fabric, &target.ready(), IMPATIENT);
    let verifier = Verifier::start(&lab.host, "64M");
    for node in ["target", "second", "target", "second"] {
        lab.host.run(&format!("ferrib link --fabric {} {node} down", fabric.name()));
        verifier.await_service();
        lab.host.run(&format!("ferrib link --fabric {} {node} up", fabric.name()));
    }
    verifier.finish(&server, 4);
}

fn lio_drops_the_session(lab: &Lab) {
    let fabric = lab.fabric_without_capture("--no-sm");
    let (linux, device) = (under_opensm(lab, &fabric), fabric.device("host"));
    let lio = Lio::start(&linux, "mlx5_0", 8);
    // With a write cache, no flush could succeed after the first lost session.
    linux.run("echo 0 > /sys/kernel/config/target/core/fileio_0/disk/attrib/emulate_write_cache");
    lio.allow(&lab.host.run(&format!("ferrib srp id --device {device}")));
    let target = lab.host.until(&format!("ferrib srp discover --device {device} | grep ."));
    let server = serve_nbd(lab, &fabric, &target, "");
    let verifier = Verifier::start(&lab.host, "8M");
    assert_contains(&linux.run("ferrib devices"), "the kernel's ib_srpt is using mlx5_0");
    for _ in 0..5 {
        lio.drop_sessions();
        verifier.await_service();
    }
    verifier.finish(&server, 5);
}

/// The guest writes more than its own memory, so its kernel must use the disk to make room.
fn mounted_on_vfio(lab: &Lab) {
    let fabric = lab.fabric_without_capture("--no-sm");
    let linux = under_opensm(lab, &fabric);
    let guest = lab.guest("user").memory(256).iommu().adapter(&fabric.device("user")).boot();
    lab.host.run(
        "head -c 270M /dev/urandom > data; mke2fs -q -t ext4 -b 4096 -E lazy_itable_init=0 disk 320M",
    );
    linux.run("ln -s /share/disk /tmp/disk");
    let lio = Lio::start(&linux, "mlx5_0", 320);

    let pci = guest.bind_vfio(0);
    lio.allow(&guest.run(&format!("ferrib srp id --device {pci}")));
    let target = guest.until(&format!("ferrib srp discover --device {pci} | grep ."));
    let server =
        guest.serve(&format!("ferrib srp nbd --device {pci} --target {target} --socket /tmp/nbd"));
    assert!(!server.stderr().contains("warning"), "{}", server.stderr());
    guest.run(
        "modprobe -a nbd ext4; nbd-client -unix /tmp/nbd /dev/nbd0 -block-size 4096
         mount /dev/nbd0 /media; dd if=data of=/media/data bs=1M; umount /media
         nbd-client -d /dev/nbd0",
    );
    server.stop();
    linux.run("sync");
    lab.host.run("e2fsck -fn disk; debugfs -R 'cat data' disk | cmp - data; rm disk data");
}
