//! ferrib's driver on the kernel's own VFIO, as an ordinary user.

use ferrib_lab::{Guest, GuestBuilder, Lab, Scenario, assert_contains};

pub const SCENARIOS: &[Scenario] = &[
    Scenario::new("vfio/refusals", refusals),
    Scenario::new("vfio/no-iommu", no_iommu),
    Scenario::new("vfio/virtual-functions", virtual_functions),
    Scenario::new("vfio/killed-in-mid-transfer", killed_in_mid_transfer),
    Scenario::new("vfio/two-groups", |lab| two_functions(lab, lab.guest("a"), 2)),
    Scenario::new("vfio/one-group", |lab| two_functions(lab, lab.guest("a").in_one_slot(), 1)),
    Scenario::new("vfio/one-card-many-jobs", one_card_many_jobs).seconds(600),
    Scenario::new("vfio/perf-between-guests", perf_between_guests).seconds(600),
];

/// Binds an adapter, and sets the guest up for user 1000 as the manual says.
pub fn give_to_user(guest: &Guest, adapter: usize) -> &str {
    let address = guest.bind_vfio(adapter);
    guest.run("chown 1000 /dev/vfio/[0-9]*; prlimit --pid 1 --memlock=$((256 << 20))");
    address
}

fn refusals(lab: &Lab) {
    let fabric = lab.fabric("");
    let guest = lab.guest("a").iommu().in_one_slot();
    let guest = guest.adapter(&fabric.device("a")).adapter(&fabric.device("b")).boot();
    let (pci, neighbour) = (guest.pci(0), guest.pci(1));
    let info = format!("as-user ferrib info --device {pci}");
    let refused = |complaint: &str| {
        assert_contains(&guest.fails(&info), complaint);
        assert_contains(&guest.run("as-user ferrib devices"), complaint);
    };
    assert_contains(&guest.fails("ferrib info --device 7f:00.0"), "no PCI function 0000:7f:00.0");
    refused(&format!("bound to no driver, not to vfio-pci; run `ferrib bind {pci}`"));

    guest.bind_vfio(0);
    refused("no permission to open /dev/vfio/");

    give_to_user(&guest, 0);
    guest.run("modprobe mlx5_core prof_sel=1");
    refused(&format!("functions that the kernel is using: {neighbour} (mlx5_core)"));
    guest.run(&format!("echo {neighbour} > /sys/bus/pci/drivers/mlx5_core/unbind"));

    let starved = guest.fails(&format!("ulimit -l 64; {info}"));
    assert_contains(&starved, "bytes are needed, and RLIMIT_MEMLOCK is 65536; raise it with");

    let holder = guest.serve(&format!("as-user ferrib perf serve --device {pci}"));
    refused("(ferrib), which keeps /dev/vfio/");
    assert_contains(&guest.fails(&format!("ferrib unbind {pci}")), "is held by process");
    holder.stop();
    assert_contains(&guest.run(&info), "InfiniBand");
    guest.run(&format!("as-user ferrib selftest --device {pci}"));
}

fn no_iommu(lab: &Lab) {
    let fabric = lab.fabric("");
    let guest = lab.guest("a").adapter(&fabric.device("a")).boot();
    for command in ["info --device", "bind --force"] {
        let complaint = guest.fails(&format!("ferrib {command} {}", guest.pci(0)));
        assert_contains(&complaint, "is not behind an IOMMU");
    }
}

fn virtual_functions(lab: &Lab) {
    let fabric = lab.fabric("");
    let function = |node| format!("{} --virtual-function --ib-virt", fabric.device(node));
    let guest = lab.guest("a").iommu().adapter(&function("a"));
    let guest = guest.adapter(&format!("{} --guid 0x0", function("b"))).boot();
    let (assigned, unassigned) = (give_to_user(&guest, 0), give_to_user(&guest, 1));
    guest.run(&format!("as-user ferrib selftest --device {assigned}"));
    let complaint = guest.fails(&format!("as-user ferrib perf serve --device {unassigned}"));
    assert_contains(&complaint, "physical function");
}

fn killed_in_mid_transfer(lab: &Lab) {
    let fabric = lab.fabric_without_capture("");
    let guest = lab.guest("a").iommu().adapter(&fabric.device("a")).boot();
    lab.host.run("head -c 4M /dev/urandom > disk; truncate -s 1T disk");
    let server = lab.host.serve(&format!(
        "ferrib srp target --device {} --lun disk --allow-any",
        fabric.device("target")
    ));
    let pci = give_to_user(&guest, 0);
    let read = format!("as-user ferrib srp read --device {pci} --target {}", server.ready());
    for _ in 0..3 {
        let reader = guest.spawn(&format!(
            "{read} - | {{ head -c 1M > /dev/null; echo flowing; cat > /dev/null; }}"
        ));
        reader.wait_for("flowing");
        reader.kill();
        guest.until("as-user ferrib devices | grep -v 'not usable' | grep usable");
    }
    guest.run(&format!("{read} --length 4M copy"));
    lab.host.run("head -c 4M disk | cmp - copy; rm disk");
}

/// One process serves a disk through both functions, and the host reads it through each.
fn two_functions(lab: &Lab, guest: GuestBuilder<'_>, groups: usize) {
    let fabric = lab.fabric("");
    let guest = guest.iommu().adapter(&fabric.device("a")).adapter(&fabric.device("b")).boot();
    let (first, second) = (give_to_user(&guest, 0), give_to_user(&guest, 1));
    assert_eq!(guest.run("ls /dev/vfio/[0-9]*").lines().count(), groups);
    guest.run("head -c 1M /dev/urandom > disk; as-user cp disk /tmp");
    let server = guest.serve(&format!(
        "as-user ferrib srp target --device {first} --device {second} --lun /tmp/disk --allow-any"
    ));
    let targets = server.ready();
    assert_eq!(targets.split_whitespace().count(), 2, "{targets}");
    for target in targets.split_whitespace() {
        let device = fabric.device("host");
        lab.host
            .run(&format!("ferrib srp read --device {device} --target {target} - | cmp - disk"));
    }
    server.stop();
}

fn one_card_many_jobs(lab: &Lab) {
    let (fabric, host) = (lab.fabric_without_capture(""), &lab.host);
    let guest = lab.guest("a").iommu().adapter(&fabric.device("a")).boot();
    host.run("head -c 1M /dev/urandom > disk0; head -c 1M /dev/urandom > disk1");
    let device = fabric.device("target");
    let target = host
        .serve(&format!("ferrib srp target --device {device} --lun disk0 --lun disk1 --allow-any"));
    let interface = "--ifname ib0 --addr 192.0.2";
    host.serve(&format!("ferrib ipoib --device {} {interface}.1/24", fabric.device("peer")));

    let pci = guest.bind_vfio(0);
    let holder = guest.serve(&format!("ferrib up --device {pci}"));
    let serve_lun = |lun| {
        let session = format!("--device {pci} --target {},initiator_ext={lun}", target.ready());
        guest.serve(&format!("ferrib srp nbd {session} --lun {lun} --socket /tmp/lun{lun}"))
    };
    let serve_ip = || guest.serve(&format!("ferrib ipoib --device {pci} {interface}.2/24"));
    let check_lun =
        |lun| guest.run(&format!("nbdcopy nbd+unix:///?socket=/tmp/lun{lun} - | cmp - disk{lun}"));
    let check_ip = || guest.until("ping -c 1 -W 5 192.0.2.1");
    guest.run("modprobe tun");
    let (first, second, ip) = (serve_lun(0), serve_lun(1), serve_ip());
    check_lun(0);
    check_lun(1);
    check_ip();
    assert_contains(&guest.run(&format!("ferrib counters --device {pci}")), "ib0: accepted");
    let status = guest.run(&format!("ferrib run --device {pci} -- ibstat"));
    assert_contains(&status, "State: Active");
    let lid =
        status.lines().find_map(|line| line.trim().strip_prefix("Base lid: ")).expect("a LID");
    for command in ["ping --count 1", "counters"] {
        host.run(&format!("ferrib {command} --device {} {lid}", fabric.device("asker")));
    }

    first.kill();
    guest.until("test ! -e /tmp/lun0");
    check_lun(1);
    check_ip();
    ip.kill();
    guest.until("test ! -e /sys/class/net/ib0");
    check_lun(1);
    let (first, ip) = (serve_lun(0), serve_ip());
    check_lun(0);
    check_ip();

    holder.stop();
    for job in [first, second, ip] {
        job.finish();
    }
}

/// One has huge pages to give, and the other has a ConnectX-7.
fn perf_between_guests(lab: &Lab) {
    let fabric = lab.fabric_without_capture("");
    let a = lab.guest("a").iommu().adapter(&fabric.device("a")).kernel("hugepages=64").boot();
    let b = format!("{} --card connectx-7", fabric.device("b"));
    let b = lab.guest("b").iommu().adapter(&b).boot();
    let pci = give_to_user(&a, 0);
    assert_eq!(give_to_user(&b, 0), pci);
    assert_contains(&b.run(&format!("as-user ferrib info --device {pci}")), "ConnectX-7");
    b.run(&format!("as-user ferrib selftest --device {pci}"));

    let free_huge_pages = || a.run("cat /sys/kernel/mm/hugepages/hugepages-2048kB/free_hugepages");
    let server = a.serve(&format!("as-user ferrib perf serve --device {pci}"));
    assert_ne!(free_huge_pages(), "64");
    b.serve(&format!("as-user ferrib up --device {pci}"));
    for test in ["send-lat", "write-lat", "read-lat", "send-rate", "write-bw", "read-bw"] {
        let peer = server.ready();
        let report = b.run(&format!(
            "as-user ferrib perf {test} --json --seconds 0.5 --device {pci} --peer {peer}"
        ));
        let report: serde_json::Value = serde_json::from_str(&report).expect("a report in JSON");
        assert!(report["operations"].as_u64() > Some(0), "{test}: {report}");
    }
    server.stop();
    assert_eq!(free_huge_pages(), "64");
}
