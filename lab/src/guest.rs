//! Linux under QEMU.

use std::ops::Deref;
use std::os::unix::net::UnixListener;

use crate::watch::{KERNEL_ALARMS, read_text, whole_lines};
use crate::{Job, Lab, Shell, assert_contains};

/// The PCI slot of a guest's first adapter.
const FIRST_SLOT: usize = 0x10;

const MACHINE: &str = "-accel tcg -cpu Nehalem -nodefaults -no-user-config -nic none -display none \
    -no-reboot -M q35,memory-backend=ram,sata=off,smbus=off,i8042=off \
    -L \"$LAB_ROOT/usr/share/qemu\" -L \"$LAB_ROOT/usr/share/seabios\" \
    -kernel \"$LAB_ROOT/boot/vmlinux\" -initrd \"$LAB_ROOT/boot/initrd\" \
    -device virtio-serial-pci,addr=1 -device virtserialport,chardev=control,nr=1 \
    -virtfs \"local,path=$LAB_ROOT,mount_tag=root,security_model=none,readonly=on,multidevs=remap\" \
    -virtfs local,path=bin,mount_tag=programs,security_model=none,readonly=on \
    -virtfs local,path=.,mount_tag=share,security_model=none";

/// The console shows warnings and worse. The rest spares an emulated CPU, which may also stall.
const KERNEL_OPTIONS: &str = "console=ttyS0 loglevel=5 panic=-1 mitigations=off cryptomgr.notests \
    no_timer_check tsc=reliable init_on_alloc=0 nowatchdog rcupdate.rcu_cpu_stall_suppress=1";

/// A guest that is not started yet.
pub struct GuestBuilder<'a> {
    lab: &'a Lab,
    name: String,
    mebibytes: u32,
    cpus: u32,
    iommu: bool,
    one_slot: bool,
    adapters: Vec<String>,
    rxe: Option<String>,
    qemu: String,
    kernel: String,
}

impl<'a> GuestBuilder<'a> {
    pub(crate) fn new(lab: &'a Lab, name: &str) -> Self {
        Self {
            lab,
            name: name.into(),
            mebibytes: 512,
            cpus: 1,
            iommu: false,
            one_slot: false,
            adapters: Vec::new(),
            rxe: None,
            qemu: String::new(),
            kernel: String::new(),
        }
    }

    /// Adds a software ConnectX: a `sim:` device, then any other options of `ferrib serve-hca`.
    /// Its firmware commands go to `NAME-hcaN.commands`.
    pub fn adapter(mut self, device: &str) -> Self {
        self.adapters.push(device.into());
        self
    }

    /// Makes the adapters functions of one PCI device, and so members of one IOMMU group.
    pub fn in_one_slot(mut self) -> Self {
        self.one_slot = true;
        self
    }

    /// Adds an IOMMU, which vfio-pci needs and which makes DMA mapping slow.
    pub fn iommu(mut self) -> Self {
        self.iommu = true;
        self
    }

    /// Adds `eth0` on the lab's bridge, with `ADDRESS/PREFIX` and the RoCE device `rxe0`.
    pub fn rxe(mut self, address: &str) -> Self {
        self.rxe = Some(address.into());
        self
    }

    /// Sets the size of its memory. The default is 512 MiB.
    pub fn memory(mut self, mebibytes: u32) -> Self {
        self.mebibytes = mebibytes;
        self
    }

    /// Sets the number of its processors. The default is one.
    pub fn cpus(mut self, cpus: u32) -> Self {
        self.cpus = cpus;
        self
    }

    /// Adds to QEMU's command line.
    pub fn qemu(mut self, options: &str) -> Self {
        self.qemu += &format!(" {options}");
        self
    }

    /// Adds to the kernel's command line.
    pub fn kernel(mut self, options: &str) -> Self {
        self.kernel += &format!(" {options}");
        self
    }

    /// Has systemd as its first process. This script runs before that, with a writable `/etc`.
    /// The journal goes to `NAME.journal`.
    pub fn systemd(self, setup: &str) -> Self {
        std::fs::write(format!("{}.setup", self.name), setup).expect("writing the guest's setup");
        self.kernel("systemd.show_status=0 systemd.getty_auto=0")
    }

    /// Starts it. The first command waits for the boot, so several guests can boot at once.
    #[track_caller]
    pub fn boot(mut self) -> Guest {
        if self.iommu {
            self.qemu.insert_str(0, " -device intel-iommu,intremap=on,caching-mode=on");
            self.kernel += " intel_iommu=on iommu.strict=1";
        }
        let adapters = (0..self.adapters.len()).map(|index| self.plug_adapter(index)).collect();
        if self.rxe.is_some() {
            self.plug_ethernet();
        }
        let guest = Guest { shell: self.start_qemu(), name: self.name, adapters };
        if let Some(address) = self.rxe {
            guest.run(&format!(
                "modprobe -a virtio_net crc32_generic rdma_rxe rdma_ucm
                 echo 0 > /proc/sys/net/ipv6/conf/eth0/accept_dad
                 ip link set eth0 up; ip address add {address} dev eth0
                 rdma link add rxe0 type rxe netdev eth0"
            ));
        }
        guest
    }

    fn plug_adapter(&mut self, index: usize) -> (String, Job) {
        let stem = format!("{}-hca{index}", self.name);
        let server = self.lab.host.serve(&format!(
            "ferrib serve-hca --socket {stem}.socket --command-log {stem}.commands --device {}",
            self.adapters[index]
        ));
        let (slot, function) = if self.one_slot { (0, index) } else { (index, 0) };
        let address = format!("{:02x}.{function}", FIRST_SLOT + slot);
        let device = serde_json::json!({
            "driver": "vfio-user-pci",
            "addr": address,
            "multifunction": self.one_slot,
            // The default is 5 s, which a busy host can exceed.
            "x-msg-timeout": 60_000,
            "socket": { "type": "unix", "path": format!("{stem}.socket") },
        });
        self.qemu += &format!(" -device '{device}'");
        (format!("0000:00:{address}"), server)
    }

    fn plug_ethernet(&mut self) {
        let port = self.lab.bridge_port("ip tuntap add $port mode tap");
        self.qemu += &format!(
            " -netdev tap,id=net,ifname=port{port},script=no,downscript=no,vnet_hdr=off \
             -device virtio-net-pci,netdev=net,mac=52:54:00:00:00:{port:02x},romfile="
        );
    }

    fn start_qemu(&self) -> Shell {
        let Self { name, mebibytes, cpus, qemu, kernel, lab, .. } = self;
        let listener = UnixListener::bind(format!("{name}.control")).expect("a new guest's name");
        listener.set_nonblocking(true).expect("a listener that does not block");
        lab.host.watch.follow(format!("{name}.console"), KERNEL_ALARMS);
        // Adapters reach the guest's memory through its descriptor, so it must be shared.
        let qemu = lab.host.spawn(&format!(
            "export QEMU_MODULE_DIR=$LAB_ROOT/usr/lib/x86_64-linux-gnu/qemu; \
             exec debian qemu-system-x86_64 -smp {cpus} -m {mebibytes} \
             -object memory-backend-memfd,id=ram,share=on,size={mebibytes}M \
             -chardev socket,id=control,path={name}.control -serial file:{name}.console \
             {MACHINE}{qemu} -append '{KERNEL_OPTIONS}{kernel} guest={name}'"
        ));
        let accept = || {
            qemu.assert_running();
            listener.accept().ok()
        };
        let (control, _) = lab.host.watch.wait(accept, || "QEMU to start".into());
        Shell::guest(name, control, qemu)
    }
}

/// A running guest. It derefs to its shell, whose `PATH` has `ferrib`.
///
/// Its root is read-only, but for `/tmp`, `/run`, `/media`, `/var/log` and `/var/cache`.
pub struct Guest {
    name: String,
    shell: Shell,
    adapters: Vec<(String, Job)>,
}

impl Guest {
    /// The PCI address of an adapter, counted from 0.
    pub fn pci(&self, adapter: usize) -> &str {
        &self.adapters[adapter].0
    }

    /// The `ferrib serve-hca` behind an adapter.
    pub fn server(&self, adapter: usize) -> &Job {
        &self.adapters[adapter].1
    }

    /// The firmware commands of an adapter whose driver has been unloaded this often.
    ///
    /// It waits for the last of them, since a command is logged after it has been answered.
    #[track_caller]
    pub fn commands_after_unloads(&self, adapter: usize, unloads: usize) -> String {
        let path = format!("{}-hca{adapter}.commands", self.name);
        let complete = || {
            let log = read_text(&path);
            let seen = whole_lines(&log).filter(|line| line.starts_with("DISABLE_HCA")).count();
            (seen >= unloads).then_some(log)
        };
        self.watch.wait(complete, || format!("{path} to have DISABLE_HCA {unloads} times"))
    }

    /// Gives the adapters to Linux's own drivers, as `mlx5_0` and so on.
    #[track_caller]
    pub fn load_mlx5(&self) {
        self.run(&format!(
            "modprobe -a mlx5_core mlx5_ib ib_umad rdma_ucm
             test -e /sys/class/infiniband/mlx5_{}",
            self.adapters.len().saturating_sub(1)
        ));
    }

    /// Loads Linux's drivers, and gives the first adapter's interface `ADDRESS/PREFIX`.
    ///
    /// Returns the interface's name. Its port is then active.
    #[track_caller]
    pub fn bring_up(&self, address: &str) -> String {
        self.run("modprobe mlx5_core prof_sel=1");
        self.load_mlx5();
        let name = self.run(&format!(
            "grep -q Ethernet /sys/class/infiniband/mlx5_0/ports/1/link_layer || modprobe ib_ipoib
             name=$(ls /sys/bus/pci/devices/{}/net); echo $name
             ip address add {address} dev $name; ip link set $name up",
            self.pci(0)
        ));
        self.wait_active("mlx5_0");
        self.until(&format!("grep 1 /sys/class/net/{name}/carrier"));
        name
    }

    /// Waits until the port of one of Linux's RDMA devices is active.
    #[track_caller]
    pub fn wait_active(&self, device: &str) {
        self.until(&format!("grep ACTIVE /sys/class/infiniband/{device}/ports/1/state"));
    }

    /// Shuts a guest with systemd down, and waits until its power is off.
    #[track_caller]
    pub fn power_off(&self) {
        self.spawn("systemctl poweroff");
        self.shell.guest.as_ref().expect("a guest's shell").qemu.finish();
        assert_contains(&read_text(format!("{}.console", self.name)), "reboot: Power down");
    }

    /// Ends it at once, as a power cut does.
    #[track_caller]
    pub fn cut_power(self) {
        self.shell.guest.as_ref().expect("a guest's shell").qemu.kill();
    }

    /// Gives an adapter to vfio-pci, and returns its address for `--device`.
    #[track_caller]
    pub fn bind_vfio(&self, adapter: usize) -> &str {
        let address = self.pci(adapter);
        self.run(&format!("ferrib bind {address}"));
        address
    }
}

impl Deref for Guest {
    type Target = Shell;

    fn deref(&self) -> &Shell {
        &self.shell
    }
}
