//! A target that a file configures: reloads as Linux sees them, and what it costs when idle.

use ferrib_lab::{Guest, Job, Lab, Signal, assert_contains};

const RELOAD: &str = "ferrib srp reload --control control";
/// An ID that no port has.
const STRANGER: &str = "0x0002c90300009999";

/// Each LUN's file is named by its number.
fn configure(device: &str, luns: &[(u8, &str)]) {
    let luns = luns.iter().map(|(number, host)| {
        format!("[[lun]]\nnumber = {number}\npath = 'lun{number}'\nallow = ['{host}']\n")
    });
    let text = format!("devices = ['{device}']\n{}", String::from_iter(luns));
    std::fs::write("target.toml", text).expect("writing the configuration");
}

fn serve(lab: &Lab) -> Job {
    lab.host.serve("ferrib srp target --config target.toml --control control")
}

fn disk(guest: &Guest, lun: u8) -> String {
    guest.until(&format!(
        "name=$(ls /sys/class/scsi_disk/*:0:0:{lun}/device/block); test -b /dev/$name; echo $name"
    ))
}

/// LUN 1 is written and verified all the while. There is no LUN 0.
pub fn reload(lab: &Lab) {
    let (fabric, host) = (lab.fabric_without_capture(""), &lab.host);
    host.run("for n in 1 2 3 4; do head -c 4M /dev/urandom > lun$n; done");
    let guest = lab.guest("linux").adapter(&fabric.device("linux")).boot();
    guest.load_mlx5();
    guest.wait_active("mlx5_0");
    let linux = guest.run("cat /sys/class/infiniband/mlx5_0/ports/1/gids/0");
    let device = fabric.device("ours");
    configure(&device, &[(1, &linux), (2, &linux), (3, STRANGER)]);
    let target = serve(lab);
    guest.run(&format!(
        "modprobe -a ib_srp sd_mod sg
         echo {},ch_count=2 > /sys/class/infiniband_srp/srp-mlx5_0-1/add_target",
        target.ready()
    ));
    let (busy, grown) = (disk(&guest, 1), disk(&guest, 2));
    let luns = || guest.run("ls /sys/class/scsi_disk | cut -d : -f 4 | xargs");
    assert_eq!(luns(), "1 2");
    let load = guest.spawn(&format!(
        "until test -e stop; do
             fio --name load --filename /dev/{busy} --direct 1 --ioengine libaio --iodepth 8 \\
                 --rw randwrite --bs 16k --verify crc32c --verify_state_save 0 --randrepeat 0
         done"
    ));
    host.until("ferrib srp status --control control | grep -E '^1 +write'");

    host.run("head -c 4M /dev/urandom >> lun2");
    configure(&device, &[(1, &linux), (2, &linux), (3, "any"), (4, &linux)]);
    target.signal(Signal::HUP);
    guest.until("dmesg | grep 'LUN assignments on this target have changed'");
    guest.run(&format!("dd if=/dev/{grown} of=/dev/null count=1 iflag=direct"));
    guest.until("dmesg | grep 'Capacity data has changed'");
    // Linux leaves both to udev's rules.
    guest.run(&format!(
        "echo 1 > /sys/block/{grown}/device/rescan; echo - - - > $(echo /sys/class/scsi_host/*/scan)"
    ));
    let read = |lun| {
        format!("dd if=/dev/{} bs=1M iflag=direct status=none | cmp - lun{lun}", disk(&guest, lun))
    };
    (2..=4).for_each(|lun| _ = guest.run(&read(lun)));

    configure(&device, &[(1, &linux), (2, "nobody")]);
    assert_contains(&host.fails(RELOAD), "target.toml:9");
    guest.run(&read(3));
    configure(&device, &[(1, &linux), (2, &linux), (3, STRANGER)]);
    host.run(RELOAD);
    for lun in [3, 4] {
        let write =
            format!("sg_raw -s 512 -i /dev/zero /dev/{} 2a 0 0 0 0 0 0 0 1 0", disk(&guest, lun));
        assert_contains(&guest.fails(&write), "Logical unit not supported");
        host.fails(&format!("cmp -n 512 lun{lun} /dev/zero"));
    }

    host.run("touch stop");
    load.finish();
    assert_eq!(
        written_by_prometheus(lab),
        guest.run(&format!("awk '{{ print $7 * 512 }}' /sys/block/{busy}/stat"))
    );
    configure(&device, &[(1, STRANGER)]);
    host.run(RELOAD);
    assert_contains(&host.run("ferrib srp status --control control"), "no sessions");
    guest.until("dmesg | grep 'DREQ received'");
    guest.run("echo 1 > /sys/class/srp_remote_ports/port-*/delete");
    target.stop();
}

/// The bytes written to LUN 1, as Prometheus's own parser reads them.
fn written_by_prometheus(lab: &Lab) -> String {
    lab.host.run(
        r#"ferrib srp status --control control --prometheus | /usr/bin/python3 -c '
import sys
from prometheus_client.parser import text_fd_to_metric_families as families
for sample in (sample for family in families(sys.stdin) for sample in family.samples):
    key = (sample.name, sample.labels.get("lun"), sample.labels.get("kind"))
    if key == ("ferrib_srp_moved_bytes_total", "1", "write"):
        print(int(sample.value))'"#,
    )
}

pub fn idle(lab: &Lab) {
    let (fabric, host) = (lab.fabric_without_capture(""), &lab.host);
    host.run("truncate -s 1G lun{0..255}");
    configure(&fabric.device("ours"), &Vec::from_iter((0..=255).map(|number| (number, "any"))));
    let target = serve(lab);
    host.run(&format!(
        "ferrib srp info --device {} --target {}",
        fabric.device("i"),
        target.ready()
    ));
    host.run(&format!("{RELOAD}; ferrib srp status --control control --prometheus > /dev/null"));
    let ticks = target.ticks_in(5);
    let peak = host.run(&format!("awk '/VmHWM/ {{ print $2 }}' /proc/{}/status", target.pid()));
    println!("{ticks} ticks of CPU time in 5 s, and at most {peak} KiB");
    assert!(ticks <= 2 && peak.parse::<u32>().is_ok_and(|peak| peak < 64 << 10));
    target.stop();
    host.run("rm lun*");
}
