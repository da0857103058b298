//! The README's commands for a card, on the kernel's VFIO, with Linux as the NFS server.

use ferrib_lab::{Lab, Scenario, assert_contains};

pub const SCENARIOS: &[Scenario] = &[Scenario::new("readme/card", card)];

fn card(lab: &Lab) {
    let fabric = lab.fabric_without_capture("");
    let guest = lab.guest("user").iommu().adapter(&fabric.device("user")).boot();
    let server = super::nfs::on_the_model(lab, &fabric);
    let hash = lab.host.run("head -c 1M /dev/urandom | tee lun | sha256sum");
    let device = fabric.device("target");
    lab.host.serve(&format!("ferrib srp target --device {device} --lun lun --allow-any"));

    let top = lab.workspace().display();
    let script = lab.host.run(&format!("cd '{top}'; .ci/docs.py card"));
    // A real host loads this module on demand.
    guest.run("modprobe tun");
    let printed = guest.run(&format!("cd /tmp\n{}", script.replace("03:00.0", guest.pci(0))));
    assert_contains(&printed, "1048576");
    assert_contains(&printed, "bound to no driver");
    assert_eq!(server.run("sha256sum < /media/export/disk.img"), hash);
}
