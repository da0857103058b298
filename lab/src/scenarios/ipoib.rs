//! IPoIB against Linux's under OpenSM, and between network namespaces.

use ferrib_lab::{Guest, Job, Lab, Scenario, Shell, assert_contains};

pub const SCENARIOS: &[Scenario] = &[
    Scenario::new("ipoib/linux", linux).seconds(600),
    Scenario::new("ipoib/address-in-use", address_in_use).alone(),
    Scenario::new("ipoib/rping", rping).examples(&["rdmacm_tools"]),
    Scenario::new("ipoib/vfio", vfio).seconds(600).alone(),
    Scenario::new("ipoib/namespaces", namespaces).alone(),
    Scenario::new("ipoib/throughput", throughput).alone(),
];

const MODES: [&str; 2] = ["datagram", "connected"];

/// A shell, the prefix that runs Debian's programs there, and the last number of its addresses.
#[derive(Clone, Copy)]
struct Side<'a>(&'a Shell, &'a str, u8);

fn interface(device: &str, number: u8, mode: &str) -> String {
    format!(
        "ferrib ipoib --device {device} --ifname ib0 --mode {mode} \
         --addr 192.0.2.{number}/24 --addr 2001:db8::{number}/64"
    )
}

/// A guest with OpenSM, and Linux's `ib0` at 192.0.2.1.
pub fn linux_guest(lab: &Lab, device: &str) -> (Guest, Job) {
    let guest = lab.guest("linux").adapter(device).kernel("mlx5_core.prof_sel=1").boot();
    guest.load_mlx5();
    let manager = guest.spawn("opensm --log_file /share/opensm.log");
    guest.wait_active("mlx5_0");
    guest.run("modprobe ib_ipoib; echo 0 > /proc/sys/net/ipv6/conf/ib0/accept_dad");
    (guest, manager)
}

pub fn set_linux_mode(guest: &Guest, mode: &str) {
    let mtu = if mode == "connected" { 65520 } else { 2044 };
    guest.run(&format!(
        "ip link set ib0 down; echo {mode} > /sys/class/net/ib0/mode; ip link set ib0 mtu {mtu} up
         ip address replace 192.0.2.1/24 dev ib0; ip address replace 2001:db8::1/64 dev ib0"
    ));
    guest.until("grep 1 /sys/class/net/ib0/carrier");
}

/// Pings, a TCP transfer and multicast, each way.
fn exchange(a: Side, b: Side, mtu: usize) {
    for (Side(from, here, source), Side(to, there, number)) in [(a, b), (b, a)] {
        for (address, headers) in
            [(format!("192.0.2.{number}"), 28), (format!("2001:db8::{number}"), 48)]
        {
            from.until(&format!("{here} ping -c 1 -W 2 -s 0 {address}"));
            from.run(&format!("{here} ping -c 1 -W 10 -M do -s {} {address}", mtu - headers));
        }
        let sink = to.spawn(&format!("{there} socat -u TCP-LISTEN:7000,reuseaddr - | sha256sum"));
        let sent = from.run(&format!(
            "head -c 2M /dev/urandom > sent; sha256sum < sent
             {here} socat -u OPEN:sent TCP:192.0.2.{number}:7000,retry=600,interval=0.2"
        ));
        assert_eq!(sink.finish().trim(), sent);

        let group = format!("239.1.{source}.{number}");
        let member = to.spawn(&format!(
            "exec {there} socat -u UDP4-RECV:7001,ip-add-membership={group}:192.0.2.{number} -"
        ));
        let sender = from.spawn(&format!(
            "while sleep 0.5; do echo to-the-group; done |
             {here} socat -u - UDP4-DATAGRAM:{group}:7001,ip-multicast-if=192.0.2.{source}"
        ));
        member.wait_for("to-the-group");
        member.kill();
        sender.kill();
    }
}

fn linux(lab: &Lab) {
    // Linux's own words on entering connected mode.
    lab.allow("will cause multicast packet drops");
    let fabric = lab.fabric("--no-sm");
    let (guest, _manager) = linux_guest(lab, &fabric.device("linux"));
    for theirs in MODES {
        set_linux_mode(&guest, theirs);
        for ours in MODES {
            let job = lab.host.serve(&interface(&fabric.device("ferrib"), 2, ours));
            let mtu = if [ours, theirs] == ["connected"; 2] { 65520 } else { 2044 };
            exchange(Side(&lab.host, "debian", 2), Side(&guest, "", 1), mtu);
            assert_contains(&job.stop(), "pending 0");
        }
    }
}

/// Each side finds the other's addresses taken, and a conflict that Linux forces is warned of.
fn address_in_use(lab: &Lab) {
    // Linux's own words on finding a duplicate.
    lab.allow("duplicate address");
    let fabric = lab.fabric("--no-sm");
    let (guest, _manager) = linux_guest(lab, &fabric.device("linux"));
    set_linux_mode(&guest, "datagram");
    let device = fabric.device("ferrib");
    let gid = guest.run("cat /sys/class/infiniband/mlx5_0/ports/1/gids/0");
    let gid: std::net::Ipv6Addr = gid.parse().expect("a GID");

    let job = lab.host.serve(&interface(&device, 2, "datagram"));
    lab.host.until("debian ping -c 1 -W 2 2001:db8::1");
    // By default Linux gives the owner one second to answer.
    guest.run(
        "cd /proc/sys/net/ipv6/conf/ib0; echo 1 > accept_dad; echo 100 > dad_transmits
         ip address add 2001:db8::2/64 dev ib0",
    );
    guest.until("ip address show ib0 | grep 2001:db8::2/64 | grep dadfailed");
    guest.run("ip address del 2001:db8::2/64 dev ib0; ip address add 192.0.2.2/32 dev ib0");
    let asker = guest.spawn("while :; do ping -c 1 -W 1 -I 192.0.2.2 192.0.2.77 || :; done");
    job.wait_for(&format!("192.0.2.2 is also used by the port {gid}"));
    asker.kill();
    job.stop();

    for (address, prefix_len) in [("192.0.2.1", 24), ("2001:db8::1", 64)] {
        let refusal = lab.host.fails(&format!(
            "timeout 60 ferrib ipoib --device {device} --ifname ib0 --addr {address}/{prefix_len}"
        ));
        assert_contains(&refusal, &format!("{address} is already in use, by the port {gid}"));
        lab.host.fails("ip link show ib0");
        assert_contains(
            &lab.host.fails(&format!("ferrib ats resolve --device {device} {address}")),
            "no ATS record",
        );
    }
}

/// Linux knows no ATS, so each side finds the other by ARP.
fn rping(lab: &Lab) {
    let fabric = lab.fabric("--no-sm");
    let (guest, _manager) = linux_guest(lab, &fabric.device("linux"));
    set_linux_mode(&guest, "datagram");
    let device = fabric.device("ferrib");
    let ours =
        |side, server| format!("rdmacm_tools rping {side} {device},ip=192.0.2.2/24 {server}:7000");

    let server = lab.host.serve(&ours("server", "192.0.2.2"));
    // Also fills Linux's ARP cache. rping waits only two seconds for that, which needs OpenSM.
    guest.until("ping -c 1 -W 2 -s 1000 192.0.2.2");
    guest.run("rping -c -a 192.0.2.2 -p 7000 -C 100 -S 8192 -V");
    server.wait_for("served 100 pings");
    server.kill();

    let server = guest.spawn("rping -s -a 192.0.2.1 -p 7000 -S 8192");
    guest.until("rdma resource show cm_id | grep LISTEN | grep 7000");
    assert_contains(&lab.host.run(&ours("client", "192.0.2.1")), "verified 100 pings");
    server.finish();
}

fn vfio(lab: &Lab) {
    lab.allow("will cause multicast packet drops");
    let fabric = lab.fabric("--no-sm");
    let ours = lab.guest("ferrib").adapter(&fabric.device("ferrib")).iommu().boot();
    let (theirs, _manager) = linux_guest(lab, &fabric.device("linux"));
    set_linux_mode(&theirs, "connected");
    ours.run("modprobe tun");
    let job = ours.serve(&interface(ours.bind_vfio(0), 2, "connected"));
    exchange(Side(&ours, "", 2), Side(&theirs, "", 1), 65520);
    assert_contains(&job.stop(), "pending 0");
}

const NEAR: &str = "ip netns exec near";
const FAR: &str = "ip netns exec far";

/// `ip netns` keeps its names under `/run`, which the scenario would otherwise share with the host.
fn make_namespaces(lab: &Lab) {
    lab.host.run("mount -t tmpfs tmpfs /run; ip netns add near; ip netns add far");
}

fn namespaces(lab: &Lab) {
    make_namespaces(lab);
    let (fabric, host) = (lab.fabric(""), &lab.host);
    let (near, far) = (format!("{NEAR} debian"), format!("{FAR} debian"));
    for mode in MODES {
        let a = host.serve(&format!("{NEAR} {}", interface(&fabric.device("a"), 1, mode)));
        let b = host.serve(&format!("{FAR} {}", interface(&fabric.device("b"), 2, mode)));
        exchange(
            Side(host, &near, 1),
            Side(host, &far, 2),
            if mode == "connected" { 65520 } else { 2044 },
        );
        assert_contains(
            &host.run(&format!("ferrib counters --device {}", fabric.device("a"))),
            "ib0: accepted",
        );
        assert!(a.ticks_in(2) <= 2, "an idle interface uses 1% of a core at most");

        host.run(&format!("ferrib link --fabric {} a down", fabric.name()));
        host.until(&format!("{NEAR} ip link show ib0 | grep NO-CARRIER"));
        host.run(&format!("ferrib link --fabric {} a up", fabric.name()));
        host.until(&format!("{near} ping -c 1 -W 1 192.0.2.2"));

        b.kill();
        let b = host.serve(&format!("{FAR} {}", interface(&fabric.device("b"), 2, mode)));
        host.until(&format!("{near} ping -c 1 -W 1 192.0.2.2"));

        let third = interface(&fabric.device("c"), 3, mode);
        assert_contains(&host.fails(&format!("{NEAR} {third}")), "That name is taken");
        let unprivileged =
            format!("setpriv --bounding-set -net_admin --inh-caps -net_admin {third}");
        assert_contains(&host.fails(&unprivileged), "CAP_NET_ADMIN");
        for job in [a, b] {
            assert_contains(&job.stop(), "pending 0");
        }
        host.fails(&format!("ip link show ib0 || {NEAR} ip link show ib0"));
    }
}

/// Gigabits a second from `near` to `far`.
fn iperf(host: &Shell, address: &str) -> f64 {
    let report = host.until(&format!("{NEAR} debian iperf3 --json --time 3 --client {address}"));
    let report: serde_json::Value = serde_json::from_str(&report).expect("iperf3's report");
    report["end"]["sum_received"]["bits_per_second"].as_f64().expect("a rate") / 1e9
}

/// A benchmark: it prints each mode's rate beside that of a veth pair, and asserts neither.
fn throughput(lab: &Lab) {
    make_namespaces(lab);
    let (fabric, host) = (lab.fabric_without_capture(""), &lab.host);
    host.run("ip link add veth netns near type veth peer veth netns far");
    let _server = host.spawn(&format!("exec {FAR} debian iperf3 --server"));
    for (mode, mtu) in [("datagram", 2044), ("connected", 65520)] {
        let jobs = [(NEAR, "a", 1), (FAR, "b", 2)].map(|(inside, node, number)| {
            host.run(&format!(
                "{inside} ip link set veth mtu {mtu} up
                 {inside} ip address replace 198.51.100.{number}/24 dev veth
                 {inside} debian ethtool --offload veth tx off rx off sg off tso off gso off gro off"
            ));
            host.serve(&format!("{inside} {}", interface(&fabric.device(node), number, mode)))
        });
        let mut runs = [(); 3].map(|()| (iperf(host, "192.0.2.2"), iperf(host, "198.51.100.2")));
        runs.sort_by(|a, b| (a.0 / a.1).total_cmp(&(b.0 / b.1)));
        let (ours, veth) = runs[1];
        println!(
            "{mode} mode, MTU {mtu}: {ours:.2} Gb/s; veth {veth:.2} Gb/s; ratio {:.2}",
            ours / veth
        );
        jobs.iter().for_each(|job| assert_contains(&job.stop(), "failed 0"));
    }
}
