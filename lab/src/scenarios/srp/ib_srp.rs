//! Linux's initiator and disk driver, on our target.

use ferrib_lab::{Guest, Job, Lab, assert_contains};

use super::{IPV4, resolve_neighbour, roce};

pub fn serve(lab: &Lab, device: &str) -> Job {
    lab.host.run("truncate -s 32M disk; truncate -s 5T huge");
    lab.host
        .serve(&format!("ferrib srp target --device {device} --lun disk --lun huge --allow-any"))
}

pub fn by_ib_cm(lab: &Lab) {
    let fabric = lab.fabric_without_capture("");
    let target = serve(lab, &fabric.device("ours"));
    let guest = lab.guest("linux").adapter(&fabric.device("linux")).boot();
    guest.load_mlx5();
    guest.wait_active("mlx5_0");
    assert_eq!(guest.run("modprobe ib_srp; ibsrpdm -c").trim(), target.ready());
    use_disks(lab, &guest, "mlx5_0", &target);
}

pub fn over_rxe(lab: &Lab) {
    let (_fabric, guest, device) = roce(lab, IPV4, "");
    let target = serve(lab, &device);
    resolve_neighbour(&guest, IPV4.1);
    use_disks(lab, &guest, "rxe0", &target);
}

/// A host that asks for more channels than its share logs in, recovers and reconnects with fewer.
pub fn many_channels(lab: &Lab) {
    let fabric = lab.fabric_without_capture("");
    lab.host.run("head -c 8M /dev/urandom > disk");
    let guest = lab.guest("linux").cpus(8).adapter(&fabric.device("linux")).boot();
    guest.load_mlx5();
    guest.wait_active("mlx5_0");
    let gid = guest.run("cat /sys/class/infiniband/mlx5_0/ports/1/gids/0");
    let command = format!(
        "ferrib srp target --device {} --lun disk --serial db-1 --max-channels 56 --allow {}",
        fabric.device("ours"),
        gid.trim()
    );
    let target = lab.host.serve(&command);
    // By default Linux fails the I/O five seconds after its first attempt to reconnect has begun.
    guest.run(&format!(
        "modprobe ib_srp reconnect_delay=2 fast_io_fail_tmo=300; modprobe -a sd_mod sg
         echo {},ch_count=12,queue_size=16 > /sys/class/infiniband_srp/srp-mlx5_0-1/add_target",
        target.ready()
    ));
    let disk = guest
        .until("name=$(ls /sys/class/scsi_disk/*/device/block); test -b /dev/$name; echo $name");
    let disk = disk.trim();
    assert_eq!(guest.run("cat /sys/class/scsi_host/*/ch_count").trim(), "7");
    assert_eq!(guest.run(&format!("tail -c +5 /sys/block/{disk}/device/vpd_pg80")), "db-1");

    // Each CPU has its channel, and one of them is to hear of the reset.
    let told = guest.run(&format!(
        "sg_reset --device --no-esc /dev/{disk}
         for cpu in $(seq 0 7); do taskset -c $cpu sg_raw /dev/{disk} 0 0 0 0 0 0 2>&1 || true; done"
    ));
    assert_eq!(told.matches("Unit Attention").count(), 1, "{told}");

    let verifier = || guest.run(&format!("sg_inq --page=0xc0 --hex /dev/{disk}"));
    let before = verifier();
    assert_contains(&before, "00 c0 00 14 46 57 56 31");
    target.kill();
    let target = lab.host.serve(&command);
    let hash = guest.run(&format!("dd if=/dev/{disk} bs=1M iflag=direct | sha256sum"));
    assert_eq!(hash, lab.host.run("sha256sum < disk"));
    assert_eq!(verifier(), before);
    assert_contains(&guest.run("dmesg"), "reconnect succeeded");
    guest.run("echo 1 > /sys/class/srp_remote_ports/port-*/delete");
    target.stop();
    lab.host.run("rm disk");
}

pub fn use_disks(lab: &Lab, guest: &Guest, device: &str, target: &Job) {
    guest.run(&format!(
        "modprobe -a ib_srp sd_mod sg ext4
         echo {},ch_count=2 > /sys/class/infiniband_srp/srp-{device}-1/add_target",
        target.ready()
    ));
    let name = |lun| {
        guest.until(&format!("name=$(ls /sys/class/scsi_disk/*:0:0:{lun}/device/block); test -b /dev/$name; echo $name"))
    };
    let (disk, huge) = (name(0), name(1));
    let (disk, huge) = (disk.trim(), huge.trim());
    let seen = guest.run(&format!(
        "cd /sys/block/{disk}; cat queue/write_cache queue/fua device/wwid /sys/block/{huge}/size"
    ));
    assert_contains(&seen, "write back\n1\nnaa.3");
    assert_contains(&seen, &(5_u64 << 31).to_string());

    let hash = guest.run(&format!(
        "mke2fs -q -t ext4 /dev/{disk}; mkdir /tmp/m; mount /dev/{disk} /tmp/m; cp -r /etc /tmp/m
         head -c 64M /dev/urandom > /tmp/m/fill 2> /tmp/complaint || grep -q 'No space' /tmp/complaint
         sha256sum < /tmp/m/fill; umount /tmp/m; e2fsck -fn /dev/{disk} >&2"
    ));
    assert_eq!(lab.host.run("e2fsck -fn disk >&2; debugfs -R 'cat fill' disk | sha256sum"), hash);

    guest.run(&format!(
        "sg_reset --device --no-esc /dev/{huge}
         head -c 1M /dev/urandom > noise
         dd if=noise of=/dev/{huge} bs=1M seek=$(((2 << 40) - 4096)) oflag=direct,seek_bytes conv=fsync"
    ));
    lab.host.run("cmp -n 1M -i 0:$(((2 << 40) - 4096)) noise huge");
    guest.run(&format!("blkdiscard --offset $(((2 << 40) - 4096)) --length 1M /dev/{huge}"));
    lab.host.run("cmp -n 1M -i 0:$(((2 << 40) - 4096)) /dev/zero huge");
    guest.run("echo 1 > /sys/class/srp_remote_ports/port-*/delete");
    target.stop();
    lab.host.run("rm disk huge");
}
