//! `ferrib srp nbd` under the usual NBD clients, and through failures.

use ferrib_lab::{Fabric, Job, Lab, Scenario, Shell, assert_contains};
use serde_json::Value;

use super::srp::lio::{Lio, under_opensm};

pub const SCENARIOS: &[Scenario] = &[
    Scenario::new("nbd/tools", tools).alone(),
    Scenario::new("nbd/thin", thin).alone(),
    Scenario::new("nbd/luns-change", luns_change).alone(),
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

/// Each tool copies a sparse image over a full LUN, and back.
fn thin(lab: &Lab) {
    let (fabric, host) = (lab.fabric_without_capture(""), &lab.host);
    host.run(
        "truncate -s 64M image; head -c 9000 /dev/urandom | dd of=image bs=1M seek=5 conv=notrunc
         qemu-img convert -O qcow2 -o cluster_size=512 image image.qcow2; truncate -s 64M disk",
    );
    for block_size in [512, 4096] {
        let target = serve_disk(lab, &fabric, &format!("--block-size {block_size}"));
        let server = serve_nbd(lab, &fabric, &target.ready(), "--control control");
        for copy in ["nbdcopy image", "qemu-img convert -n -O raw image.qcow2"] {
            host.run(&format!(
                "qemu-io -f raw {URI} -c 'write -P 7 0 16M' -c 'write -z 16M 16M'
                 test $(du -m disk | cut -f 1) -ge 32
                 {copy} {URI}; cmp image disk; test $(du -k disk | cut -f 1) -le 1024"
            ));
        }
        host.run(&format!(
            "nbdcopy {URI} one; qemu-img convert -f raw {URI} two; cmp one image; cmp two image"
        ));
        let map = host.run(&format!("nbdinfo --map {URI} | tr -s ' '"));
        assert_contains(&map, "0 5242880 3 hole,zero\n 5242880 12288 0 data\n");
        let read = &status(lab)["luns"][0]["read"];
        assert!((9000..4 << 20).contains(&read["bytes"].as_u64().unwrap()), "{read}");
        server.stop();
        target.stop();
    }
}

fn status(lab: &Lab) -> Value {
    serde_json::from_str(&lab.host.run("ferrib srp status --control control --json")).unwrap()
}

/// The target is reloaded under an idle server, and then under I/O.
fn luns_change(lab: &Lab) {
    let (fabric, host) = (lab.fabric_without_capture(""), &lab.host);
    let configure = |luns: &[(u8, &str)]| {
        let lun = |(number, path): &(u8, &str)| {
            format!("[[lun]]\nnumber = {number}\npath = '{path}'\nallow = ['any']\n")
        };
        let luns: String = luns.iter().map(lun).collect();
        host.run(&format!("echo \"devices = ['{}']\n{luns}\" > t.toml", fabric.device("target")));
    };
    let reload = |luns: &[(u8, &str)]| {
        configure(luns);
        host.run("ferrib srp reload --control target");
    };
    let uri = |name: &str| format!("'nbd+unix:///{name}?socket=disk.nbd'");
    let size = |name| host.run(&format!("nbdinfo --size {}", uri(name)));
    let names = || host.run(&format!("nbdinfo --list {URI} | grep ^export= | xargs"));
    host.run("truncate -s 8M disk; truncate -s 1M b; truncate -s 2M c d");
    configure(&[(3, "disk")]);
    let target = host.serve("ferrib srp target --config t.toml --control target");
    let server = serve_nbd(lab, &fabric, &target.ready(), "--control control");
    assert_eq!([size(""), size("3"), size("any")], ["8388608"; 3]);
    host.fails(&format!("nbdinfo {}", uri("0")));

    host.run("truncate -s 16M disk");
    reload(&[(0, "b"), (3, "disk"), (200, "c")]);
    assert_eq!([size(""), size("0"), size("200")], ["16777216", "1048576", "2097152"]);
    assert_eq!(names(), "export=0: export=3: export=200:");

    let verifier = Verifier::start(host, "16M");
    let reads = "--time_based --runtime=600 --rw=randread --status-interval=1";
    let doomed =
        host.spawn(&format!("fio --name=doomed --ioengine=nbd --uri={} {reads}", uri("0")));
    doomed.wait_for("IOPS");
    reload(&[(3, "disk"), (200, "c")]);
    doomed.wait();
    reload(&[(0, "d"), (3, "disk")]);
    assert_eq!([size("0"), names()], ["2097152", "export=0: export=3:"]);
    host.fails(&format!("nbdinfo {}", uri("200")));
    let luns = &status(lab)["luns"];
    assert_eq!([&luns[0]["size"], &luns[1]["lun"]], [2 << 20, 3], "{luns}");
    assert!(luns[1]["write"]["bytes"].as_u64() > Some(0) && luns[1]["write"]["errors"] == 0);
    verifier.finish(&server, 0);
    assert_contains(&server.stderr(), "no disk at LUN 0");
    assert!(!server.stderr().contains("reconnecting"), "{}", server.stderr());

    let server = serve_nbd(lab, &fabric, &target.ready(), "");
    assert_contains(&server.stderr(), "/dev/nbd0 -name 0 -block-size 512");
    assert_contains(&host.fails(&format!("qemu-img info {URI}")), "each LUN (0, 3)");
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
             blkdiscard -f -z -o 1M -l 1M /dev/nbd0; cmp -n 1M -i 1M:0 /tmp/disk /dev/zero
             blkdiscard -f /dev/nbd0; test $(du -k /tmp/disk | cut -f 1) -le 64
             nbd-client -d /dev/nbd0"
        ));
        // The kernel takes the block size that it is given, whatever the LUN's.
        guest.run(
            "nbd-client -unix \"/tmp/it's a disk\" /dev/nbd1 -block-size 512
             for part in 0 1 2 3; do
                 dd if=/tmp/data of=/dev/nbd1 bs=1536 count=1 skip=$part seek=$part oflag=direct &
             done; wait
             cmp -n 6144 /tmp/data /tmp/disk; cmp /tmp/disk /dev/nbd1; nbd-client -d /dev/nbd1",
        );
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
    // Only the SA's reports can then end a session in time.
    let patient = "--path-timeout 3000 --command-timeout 3000 --control control";
    let server = serve_nbd(lab, &fabric, &target.ready(), patient);
    let verifier = Verifier::start(&lab.host, "64M");
    for (node, path) in [("target", 0), ("second", 1), ("target", 0), ("second", 1)] {
        lab.host.run(&format!("ferrib link --fabric {} {node} down", fabric.name()));
        verifier.await_service();
        let paths = &status(lab)["sessions"][0]["paths"];
        assert_eq!([&paths[path]["state"], &paths[1 - path]["state"]], ["down", "active"]);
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
    // It has no WRITE SAME that unmaps, and no GET LBA STATUS.
    lab.host.run(&format!("truncate -s 8M hole; nbdcopy hole {URI}; nbdcopy {URI} - | cmp - hole"));
    assert_eq!(lio.hash(), lab.host.run("sha256sum < hole"));
    assert_contains(&lab.host.run(&format!("nbdinfo --map {URI}")), "8388608    0  data");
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
