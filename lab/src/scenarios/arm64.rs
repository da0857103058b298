//! The driver on an arm64 kernel's VFIO, with pages of 16 KiB.
//!
//! The guests' root is for x86-64, so this guest runs one script from memory, and powers off.

use ferrib_lab::{Lab, Scenario, assert_contains};

pub const SCENARIOS: &[Scenario] = &[Scenario::new("arm64/vfio", on_vfio).arm64().seconds(400)];

const PCI: &str = "0000:00:10.0";

const MACHINE: &str = "-accel tcg -cpu max,pauth=off,sve=off,sme=off -nodefaults -no-user-config \
    -nic none -display none -no-reboot -M virt,gic-version=3,memory-backend=ram -m 1024 \
    -object memory-backend-memfd,id=ram,share=on,size=1024M -device virtio-iommu-pci \
    -kernel \"$LAB_ROOT\"/arm64/boot/vmlinuz-* -initrd initrd -serial stdio \
    -append 'console=ttyAMA0 loglevel=5 panic=-1 cryptomgr.notests nowatchdog iommu.strict=1'";

/// Makes `initrd`, whose first process runs `script` with `ferrib` and the adapter on vfio-pci.
fn make_initrd(lab: &Lab, script: &str) {
    let init = format!(
        "#!/bin/busybox sh
         /bin/busybox --install -s /bin
         mount -t proc proc /proc; mount -t sysfs sysfs /sys; mount -t devtmpfs dev /dev; mkdir /dev/shm
         for module in virtio-iommu vfio vfio_iommu_type1 vfio-pci-core vfio-pci; do insmod /$module.ko; done
         echo vfio-pci > /sys/bus/pci/devices/{PCI}/driver_override; echo {PCI} > /sys/bus/pci/drivers_probe
         (set -e -o pipefail; {script}; echo finished)
         poweroff -f"
    );
    std::fs::write("init", init).expect("writing the guest's script");
    lab.host.run(
        r#"mkdir -p tree/{bin,lib,proc,sys,dev,tmp}; install init tree; cd tree
           aarch64-linux-gnu-strip -o bin/ferrib "$LAB_ARM64"; cp "$LAB_ROOT/arm64/usr/bin/busybox" bin
           cp /usr/aarch64-linux-gnu/lib/{ld-linux-aarch64.so.1,libc.so.6,libm.so.6,libgcc_s.so.1} lib
           find "$LAB_ROOT/arm64" -name '*.ko.xz' -exec cp {} . ';'; xz -d ./*.xz
           find . | cpio -o -H newc -R 0:0 --quiet > ../initrd"#,
    );
}

fn on_vfio(lab: &Lab) {
    let (fabric, host) = (lab.fabric_without_capture(""), &lab.host);
    let sum = host
        .run("head -c 4M /dev/urandom > disk; truncate -s 8M disk; head -c 4M disk | sha256sum");
    let device = fabric.device("target");
    let server = host.serve(&format!("ferrib srp target --device {device} --lun disk --allow-any"));
    let session = format!("--device {PCI} --target {}", server.ready());
    make_initrd(
        lab,
        &format!(
            "grep -m 1 KernelPageSize /proc/self/smaps; ferrib selftest --device {PCI}
             ferrib srp read {session} --length 4M /tmp/copy; sha256sum < /tmp/copy
             ferrib srp write {session} --offset 4M /tmp/copy"
        ),
    );

    host.serve(&format!("ferrib serve-hca --socket hca.socket --device {}", fabric.device("a")));
    let adapter = serde_json::json!({
        "driver": "vfio-user-pci",
        "addr": "10.0",
        "x-msg-timeout": 60_000,
        "socket": { "type": "unix", "path": "hca.socket" },
    });
    let console = host.run(&format!("debian qemu-system-aarch64 {MACHINE} -device '{adapter}'"));
    for expected in ["16 kB", &sum, "finished"] {
        assert_contains(&console, expected);
    }
    assert!(!console.contains("Call trace"), "{console}");
    host.run("tail -c 4M disk | cmp -n 4M - disk");
}
