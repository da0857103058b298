//! `ferrib devices`, `bind` and `unbind`, against a real kernel.

use ferrib_lab::{Lab, Scenario, assert_contains};

pub const SCENARIOS: &[Scenario] = &[
    Scenario::new("binding/from-linux-and-back", from_linux_and_back),
    Scenario::new("binding/cards-that-are-refused", cards_that_are_refused),
];

fn from_linux_and_back(lab: &Lab) {
    let fabric = lab.fabric("");
    let guest = lab.guest("a").iommu().adapter(&fabric.device("a")).boot();
    let pci = guest.pci(0);
    let (bind, unbind) = (format!("ferrib bind {pci}"), format!("ferrib unbind {pci}"));
    assert_contains(&guest.run(&bind), "bound to vfio-pci");
    assert_contains(&guest.run(&unbind), "bound to no driver");

    guest.run("modprobe mlx5_core prof_sel=1");
    guest.load_mlx5();
    let listing = guest.run("ferrib devices");
    assert_contains(&listing, &format!("{pci}  ConnectX-4  driver mlx5_core  IOMMU group"));
    assert_contains(&listing, &format!("run `ferrib bind {pci}`"));
    assert_contains(&guest.fails(&format!("as-user {bind}")), "only root");

    guest.run("modprobe ib_ipoib; ip link set ib0 up");
    assert_contains(&guest.fails(&bind), "interface ib0 is up");
    guest.run("ip link set ib0 down");

    let program = guest.spawn("exec ibv_asyncwatch");
    guest.until("ferrib devices | grep 'has its RDMA device open'");
    assert_contains(&guest.fails(&bind), "(ibv_asyncwatch) has its RDMA device open");
    program.kill();

    assert_contains(&guest.run(&bind), "bound to vfio-pci");
    assert_contains(&guest.run("ferrib devices --json"), r#""obstacles":[]"#);
    assert_contains(&guest.run(&unbind), "bound to mlx5_core");
    guest.run("ip link set ib0 up");
    assert_contains(&guest.run(&format!("{bind} --force")), "bound to vfio-pci");
}

/// The model is none of these cards, so the guest is given a sysfs that only describes them.
fn cards_that_are_refused(lab: &Lab) {
    let guest = lab.guest("a").boot();
    assert_contains(&guest.run("ferrib devices"), "no ConnectX adapter");
    guest.run(
        "mount -t tmpfs tmpfs /sys/bus/pci/devices; cd /sys/bus/pci/devices
         card() {
             mkdir $1; echo 0x15b3 > $1/vendor; echo $2 > $1/device; echo $3 > $1/class
             ln -s /groups/5 $1/iommu_group
         }
         card 0000:81:00.0 0x6278 0x0c0600; card 0000:82:00.0 0x1003 0x028000
         card 0000:83:00.0 0x1017 0x020700; touch 0000:83:00.0/virtfn{0,1}",
    );
    let listing = guest.run("ferrib devices");
    for (command, complaint) in [
        ("81:00.0 --force", "InfiniHost, which ferrib does not drive"),
        ("82:00.0 --force", "ConnectX-3, which ferrib does not drive"),
        ("83:00.0", "2 of its virtual functions are enabled"),
    ] {
        assert_contains(&guest.fails(&format!("ferrib bind {command}")), complaint);
        assert_contains(&listing, complaint);
    }
    assert_contains(&guest.fails("ferrib bind 84:00.0"), "no PCI function 0000:84:00.0");
    guest.fails("ls /sys/bus/pci/devices/*/driver_override");
}
