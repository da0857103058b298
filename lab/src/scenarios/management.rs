//! The standard tools and OpenSM: under `ferrib run`, and in Linux against ferrib's agents.

use ferrib_lab::{Fabric, Job, Lab, Scenario, assert_contains};

pub const SCENARIOS: &[Scenario] = &[
    Scenario::new("management/opensm-and-64-nodes", sixty_four_nodes).seconds(600).alone(),
    Scenario::new("management/linux-asks-ferrib", linux_asks_ferrib).seconds(600),
    Scenario::new("management/ferrib-asks-linux", ferrib_asks_linux).seconds(600),
    Scenario::new("management/opensm-restarts", opensm_restarts).alone(),
    Scenario::new("management/embedded-manager-stands-aside", stands_aside),
    Scenario::new("management/no-qp0-on-ethernet", no_qp0_on_ethernet),
];

/// A command that runs one of Debian's programs on a node of the fabric.
fn on(fabric: &Fabric, node: &str, program: &str) -> String {
    format!("ferrib run --device {} -- debian {program}", fabric.device(node))
}

fn opensm(lab: &Lab, fabric: &Fabric, log: &str) -> Job {
    // A busy machine can keep a software node waiting for longer than OpenSM's default.
    let program = format!("opensm --timeout 3000 --log_file {log} -d2");
    let job = lab
        .host
        .spawn(&format!("OSM_CACHE_DIR=. OSM_TMP_DIR=. exec {}", on(fabric, "sm", &program)));
    lab.wait_until("OpenSM to bring the subnet up", || {
        job.assert_running();
        std::fs::read_to_string(log).is_ok_and(|text| text.contains("SUBNET UP"))
    });
    job
}

fn ping_server(lab: &Lab, fabric: &Fabric, node: &str) -> Job {
    lab.host.spawn(&format!("exec ferrib ping --serve --wait 300 --device {}", fabric.device(node)))
}

fn count(text: &str, part: &str) -> usize {
    text.matches(part).count()
}

/// The value in a line such as `PortRcvPkts:......12`.
fn field<'a>(text: &'a str, name: &str) -> &'a str {
    let rest = text.split_once(name).unwrap_or_else(|| panic!("no {name} in:\n{text}")).1;
    rest.trim_start_matches([':', '.', ' ']).split_whitespace().next().unwrap_or_default()
}

/// Checks what the tools say of the ferrib node at `gid`, which answers pings and is called `node`.
fn check_tools(lab: &Lab, tool: impl Fn(&str) -> String, node: &str, gid: &str) {
    let lid = tool(&format!("saquery -t 20000 -L {node}"));
    assert_contains(&tool(&format!("smpquery -t 20000 nodedesc {lid}")), node);
    assert_eq!(field(&tool(&format!("smpquery -t 20000 portinfo {lid}")), "LinkState"), "Active");
    assert_contains(&tool(&format!("saquery -t 20000 NR {lid}")), node);
    assert_eq!(
        field(&tool(&format!("saquery -t 20000 PR --slid {lid} --dlid {lid}")), "dgid"),
        gid
    );

    let host = lab.host.run("cat /proc/sys/kernel/hostname");
    let received = || {
        field(&tool(&format!("perfquery -t 20000 -x {lid}")), "PortRcvPkts").parse::<u64>().unwrap()
    };
    let before = received();
    let pings = tool(&format!("ibping -f -c 50 -t 10000 {lid}; ibping -c 1 -t 10000 {lid}"));
    assert_contains(&pings, "50 packets transmitted, 50 received");
    assert_contains(&pings, &format!("Pong from {host}"));
    let growth = received() - before;
    assert!((51..100).contains(&growth), "51 pings were counted as {growth} packets");
    assert_eq!(field(&tool(&format!("perfquery -t 20000 {lid}")), "PortRcvErrors"), "0");

    assert_contains(&tool(&format!("ibsysstat -t 10000 {lid} ping")), "succeeded");
    assert_contains(&tool(&format!("ibsysstat -t 10000 {lid} host")), &host);
    let cpus = lab.host.run("grep -c ^processor /proc/cpuinfo");
    assert_eq!(count(&tool(&format!("ibsysstat -t 10000 {lid} cpu")), "model").to_string(), cpus);
}

fn sixty_four_nodes(lab: &Lab) {
    let fabric = lab.fabric("--no-sm");
    let nodes: Vec<_> = (0..62).map(|n| ping_server(lab, &fabric, &format!("node{n}"))).collect();
    let manager = opensm(lab, &fabric, "opensm.log");
    let gids: Vec<_> = nodes.iter().map(Job::ready).collect();
    // The tools share one port, as the children of one shell would.
    let holder = lab.host.serve(&format!("ferrib up --device {}", fabric.device("tools")));
    let run = format!("ferrib run --sm-wait 60 --device {} --", fabric.device("tools"));
    let tool = |script: &str| {
        let script =
            script.split("; ").map(|command| format!("debian {command}")).collect::<Vec<_>>();
        lab.host.run(&format!("{run} sh -ec '{}'", script.join("; ")))
    };

    let status = tool("ibstat");
    assert_eq!((field(&status, "State"), field(&status, "Link layer")), ("Active", "InfiniBand"));
    assert_eq!(field(&status, "Base lid"), field(&tool("smpquery -D portinfo 0"), "\nLid"));
    assert_contains(&tool("sminfo"), "SMINFO_MASTER");
    let topology = tool("ibnetdiscover -t 10000");
    assert_eq!((count(&topology, "\nSwitch\t"), count(&topology, "\nCa\t")), (1, 64));
    let records = tool("saquery -t 60000 NR");
    assert_eq!(count(&records, "NodeRecord dump"), 65);
    (0..62).for_each(|n| assert_contains(&records, &format!("node{n}")));
    // 65 × 65 records of 64 bytes take 1,352 RMPP segments.
    assert_eq!(count(&tool("saquery -t 60000 PR"), "PathRecord dump"), 65 * 65);
    assert_contains(&tool("saquery -s"), "IsSM ports\nPortInfoRecord");
    check_tools(lab, tool, "node61", &gids[61]);
    let refusal =
        lab.host.try_run(&format!("{run} debian vendstat -e -N {}", field(&status, "Base lid")));
    assert_contains(&(refusal.stdout + &refusal.stderr), "error status 0xc");

    // Debian's own ping server takes over from ferrib's, and stops alone.
    let server = lab.host.spawn(&format!("exec {run} debian ibping -S"));
    let ping = format!(
        "ferrib ping --count 1 --device {} {}",
        fabric.device("a"),
        field(&status, "Base lid")
    );
    lab.host.until(&format!("{ping} | grep -F '.(none)'"));
    server.kill();
    lab.host.until(&format!("{ping} | grep -F \"from $(cat /proc/sys/kernel/hostname) \""));
    holder.stop();
    manager.stop();
}

fn linux_asks_ferrib(lab: &Lab) {
    let fabric = lab.fabric("");
    let guest = lab.guest("a").adapter(&fabric.device("guest")).boot();
    let node = ping_server(lab, &fabric, "ferrib-node");
    let gid = node.ready();
    guest.load_mlx5();
    guest.wait_active("mlx5_0");
    check_tools(lab, |script| guest.run(script), "ferrib-node", &gid);

    // The kernel reassembles these from the embedded SA: a port record for each of the switch's.
    let switch = field(&guest.run("saquery -t 20000 SWIR"), "LID").to_owned();
    let ports: usize =
        field(&guest.run(&format!("smpquery -t 20000 nodeinfo {switch}")), "NumPorts")
            .parse()
            .unwrap();
    assert_eq!(count(&guest.run("saquery -t 20000 PIR"), "PortInfoRecord dump"), ports + 4);
    assert_eq!(count(&guest.run("saquery -t 20000 NR"), "NodeRecord dump"), 4);
    assert_eq!(count(&guest.run("saquery -t 20000 PR"), "PathRecord dump"), 16);
    assert_eq!(count(&guest.run("saquery -t 20000 LR"), "LinkRecord dump"), 6);
    assert_contains(&guest.run("saquery -t 20000 -g"), "ff12:401b:ffff::ffff:ffff");
    assert_contains(&guest.run("saquery -t 20000 PKTR"), "0xffff");
    assert_contains(&guest.run("saquery -t 20000 SMIR; sminfo -t 20000"), "SMINFO_MASTER");
    node.stop();
}

fn ferrib_asks_linux(lab: &Lab) {
    let fabric = lab.fabric("--no-sm");
    let guest = lab.guest("a").adapter(&fabric.device("guest")).boot();
    guest.load_mlx5();
    guest.spawn("opensm --timeout 3000 --log_file /share/opensm.log -d2");
    guest.spawn("ibping -S");
    guest.wait_active("mlx5_0");
    let guid = field(&guest.run("ibstat"), "Port GUID").to_owned();

    let device = fabric.device("host");
    let answer = lab.host.until(&format!("ferrib ping --device {device} --count 1 {guid}"));
    assert_contains(
        &answer,
        &format!("answer from {}", guest.run("cat /proc/sys/kernel/hostname")),
    );
    let counters = lab.host.run(&format!("ferrib counters --device {device} {guid}"));
    assert_ne!(field(&counters, "received_packets"), "0");

    // The kernel cuts this table into segments, and ferrib puts it together.
    let query = "saquery -t 60000 PIR";
    let ours =
        lab.host.run(&format!("ferrib run --sm-wait 60 --device {device} -- debian {query}"));
    assert!(count(&ours, "PortInfoRecord dump") > 64, "{ours}");

    let ats = lab.host.serve(&format!("ferrib ats register --device {device} 192.0.2.7"));
    assert_eq!(
        count(&guest.run(query), "PortInfoRecord dump"),
        count(&ours, "PortInfoRecord dump")
    );
    let services = guest.run("saquery -t 20000 -S");
    assert_contains(&services, "DAPL Address Translation Service");
    assert_contains(&services, "0x10000ce100415453");
    ats.stop();
    assert_eq!(count(&guest.run("saquery -t 20000 -S"), "ServiceRecord dump"), 0);
}

fn opensm_restarts(lab: &Lab) {
    let fabric = lab.fabric_without_capture("--no-sm");
    let first = opensm(lab, &fabric, "first.log");
    let ats =
        lab.host.serve(&format!("ferrib ats register --device {} 192.0.2.7", fabric.device("ats")));
    let ipoib = format!(
        "ferrib ipoib --device {} --ifname ib0 --addr 198.51.100.1/24",
        fabric.device("ip")
    );
    let ipoib = lab.host.serve(&ipoib);
    // A link that came and went with each command would make OpenSM ignore the switch's traps.
    let tools = lab.host.serve(&format!("ferrib up --device {}", fabric.device("tools")));
    // Only the node's own join creates the group of 224.0.0.1.
    let look = on(&fabric, "tools", "saquery");
    let registered = format!("{look} -S | grep DAPL && {look} -g | grep 'ff12:401b:ffff::1$'");
    lab.host.until(&registered);

    let server = lab.host.spawn(&format!("exec ferrib perf serve --device {}", fabric.device("b")));
    let (client, peer) = (fabric.device("a"), server.ready());
    let client = format!("ferrib perf send-lat --device {client} --peer {peer} --size 64");
    let traffic = lab.host.spawn(&format!("exec {client} --seconds 600"));
    let counters = format!("ferrib counters --device {} {peer}", fabric.device("tools"));
    let packets = || field(&lab.host.run(&counters), "received_packets").parse::<u64>().unwrap();
    let flows = || {
        let before = packets();
        lab.wait_until("RC traffic", || packets() > before + 1000);
        traffic.assert_running();
    };
    flows();

    first.kill();
    let second = opensm(lab, &fabric, "second.log");
    flows();
    lab.host.until(&registered);
    flows();
    traffic.kill();
    [tools, ats, ipoib, server, second].iter().for_each(|job| _ = job.stop());
}

fn stands_aside(lab: &Lab) {
    let fabric = lab.fabric("");
    let node = ping_server(lab, &fabric, "a");
    let ping = format!("ferrib ping --count 1 --device {} {}", fabric.device("b"), node.ready());
    let master = || field(&lab.host.until(&on(&fabric, "tools", "sminfo")), "sm lid").to_owned();
    let embedded = master();
    let manager = opensm(lab, &fabric, "opensm.log");
    assert_ne!(master(), embedded);
    lab.host.run(&ping);
    manager.stop();
    assert_eq!(master(), embedded);
    lab.host.run(&ping);
}

fn no_qp0_on_ethernet(lab: &Lab) {
    let fabric = lab.fabric("--link ethernet");
    assert_contains(&lab.host.run(&on(&fabric, "a", "ibstat")), "Link layer: Ethernet");
    assert_contains(&lab.host.fails(&on(&fabric, "a", "smpquery -D nodeinfo 0")), "is Ethernet");
}
