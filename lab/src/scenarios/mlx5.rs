//! Linux's own drivers and OpenSM on the software adapter.

use ferrib_lab::{Lab, Scenario, assert_contains};

pub const SCENARIOS: &[Scenario] = &[
    Scenario::new("mlx5/load-and-unload", |lab| load_and_unload(lab, "")).seconds(600),
    Scenario::new("mlx5/load-and-unload-ib-virt", |lab| load_and_unload(lab, "--ib-virt"))
        .seconds(600),
    Scenario::new("mlx5/load-and-unload-connectx-7", |lab| {
        load_and_unload(lab, "--card connectx-7")
    })
    .seconds(600),
    Scenario::new("mlx5/two-ports", two_ports),
    Scenario::new("mlx5/opensm", opensm),
];

/// The lab itself fails a scenario on a kernel warning or a verdict, which an IOMMU fault is.
fn load_and_unload(lab: &Lab, options: &str) {
    let fabric = lab.fabric("");
    let guest = lab.guest("a").adapter(&format!("{} {options}", fabric.device("a"))).boot();
    for _ in 0..3 {
        guest.load_mlx5();
        guest.wait_active("mlx5_0");
        assert_contains(&guest.run("ibv_devinfo"), "PORT_ACTIVE");
        guest.run("rmmod mlx5_ib mlx5_core");
    }
    let commands = guest.commands_after_unloads(0, 3);
    let count = |name: &str| commands.lines().filter(|line| line.contains(name)).count();
    assert_eq!([count("INIT_HCA"), count("DISABLE_HCA")], [3, 3]);
    assert_eq!(commands.lines().find(|line| line.split('\t').count() > 3), None, "a refusal");
    assert_eq!(count("QUERY_HCA_VPORT_PKEY") > 0, !options.is_empty());
}

fn opensm(lab: &Lab) {
    let fabric = lab.fabric("--no-sm");
    let guest =
        lab.guest("a").adapter(&fabric.device("guest")).kernel("mlx5_core.prof_sel=1").boot();
    guest.load_mlx5();
    assert_contains(&guest.run("ibstat"), "State: Initializing");
    let manager = guest.spawn("exec opensm --timeout 3000 --log_file /share/opensm.log -d2");
    manager.wait_for("Entering MASTER state");
    guest.wait_active("mlx5_0");

    // This command is ready only once its port is active, so the switch's trap must have worked.
    let host = lab.host.serve(&format!("ferrib perf serve --device {}", fabric.device("host")));
    let topology = guest.run("ibnetdiscover");
    let nodes = |kind: &str| topology.lines().filter(|line| line.starts_with(kind)).count();
    assert_eq!((nodes("Switch"), nodes("Ca")), (1, 2), "{topology}");

    let mut descriptions = String::new();
    for lid in 1..=3 {
        descriptions += &guest.run(&format!("smpquery nodedesc {lid}; smpquery nodeinfo {lid}"));
        assert_contains(&guest.run(&format!("smpquery portinfo {lid} 1")), "Active");
        assert_contains(&guest.run(&format!("smpquery pkeys {lid}")), "0xffff");
    }
    for name in ["guest", "host", "Switch"] {
        assert_contains(&descriptions, name);
    }
    assert_contains(&guest.run("sminfo"), "SMINFO_MASTER");
    assert_contains(&guest.run("perfquery -x"), "PortXmitPkts");
    assert_eq!(lab.host.run("grep ' ERR ' opensm.log || true"), "");
    host.stop();
    manager.stop();
}

/// Linux and then our driver, on a function with two ports. Data goes out of one and into the other.
fn two_ports(lab: &Lab) {
    let fabric = lab.fabric_without_capture("");
    let adapter = format!("{} --second-port second", fabric.device("first"));
    let guest = lab.guest("a").iommu().adapter(&adapter).kernel("mlx5_core.prof_sel=1").boot();
    guest.load_mlx5();
    guest.until("test $(ibstat | grep -c 'State: Active') = 2");
    let topology = guest.run("ibnetdiscover -P 2");
    assert_eq!(topology.lines().filter(|line| line.starts_with("Ca\t2 ")).count(), 1, "{topology}");
    let server = guest.spawn("ibv_rc_pingpong -c --ib-port 1 --iters 50 --events");
    guest.until(super::libmlx5::LISTENING);
    guest.run("ibv_rc_pingpong -c --ib-port 2 --iters 50 --events 127.0.0.1");
    assert!(!server.finish().contains("invalid data"));
    let sent = guest.run("cat /sys/class/infiniband/mlx5_0/ports/2/counters/port_xmit_packets");
    assert!(sent.parse::<u32>().expect("a count") > 200, "{sent}");

    let pci = guest.bind_vfio(0);
    guest.run("head -c 1M /dev/urandom > /tmp/disk");
    guest.serve(&format!("ferrib up --device {pci}"));
    for [serves, asks] in [[1, 2], [2, 1]] {
        let target = guest.serve(&format!(
            "ferrib srp target --device {pci},port={serves} --lun /tmp/disk --allow-any"
        ));
        guest.run(&format!(
            "ferrib srp read --device {pci},port={asks} --target {} - | cmp - /tmp/disk",
            target.ready()
        ));
        target.stop();
    }
}
