//! Linux's Ethernet driver on the model, and its RoCE above that.

use ferrib_lab::{Guest, Lab, Scenario, assert_contains};

use super::programs::linux::both_ways;
use super::soft_roce::{IPV4, resolve_neighbour};
use super::srp::ib_srp;
use super::srp::lio::Lio;

pub const SCENARIOS: &[Scenario] = &[
    Scenario::new("mlx5e/between-guests", between_guests).seconds(900),
    Scenario::new("mlx5e/against-rxe", against_rxe).seconds(900),
    Scenario::new("mlx5e/against-ferrib", against_ferrib).seconds(900),
];

const FIRST: &str = IPV4.0;
const SECOND: &str = IPV4.1;

/// A ConnectX-4 wants a frame's headers in its WQE, and a ConnectX-7 does not.
fn between_guests(lab: &Lab) {
    let fabric = lab.fabric_without_capture("--link ethernet");
    let a = lab.guest("a").adapter(&fabric.device("a")).boot();
    let b =
        lab.guest("b").cpus(2).adapter(&format!("{} --card connectx-7", fabric.device("b"))).boot();
    a.bring_up(&format!("{FIRST}/24"));
    b.bring_up(&format!("{SECOND}/24"));
    assert_contains(&a.run("ethtool eth0"), "Speed: 100000Mb/s");
    assert_contains(&b.run("ethtool eth0"), "Speed: 400000Mb/s");
    exchange(lab, [&a, &b], ["mlx5_0", "mlx5_0"]);
    for guest in [&a, &b] {
        let counters = guest.run("ethtool -S eth0");
        for name in
            ["tx_tso_packets", "tx_added_vlan_packets", "rx_removed_vlan_packets", "rx_packets_phy"]
        {
            let count =
                counters.lines().find_map(|line| line.trim().strip_prefix(&format!("{name}: ")));
            assert!(count.is_some_and(|count| count != "0"), "{name} is {count:?}");
        }
    }

    // RSS spreads flows over both of the second guest's queues.
    let received = "ethtool -S eth0 | awk '/ rx[01]_packets:/ { print $2 }'";
    let before = b.run(&format!("{received} | xargs"));
    a.run(&format!("for port in $(seq 9000 9099); do echo > /dev/udp/{SECOND}/$port; done"));
    b.until(&format!("set -- {before} $({received}); (($3 - $1 >= 20 && $4 - $2 >= 20))"));

    lab.host.run(&format!("ferrib link --fabric {} a down", fabric.name()));
    a.until("grep 0 /sys/class/net/eth0/carrier");
    lab.host.run(&format!("ferrib link --fabric {} a up", fabric.name()));
    a.run("ip link set eth0 mtu 9000");
    b.run("ip link set eth0 mtu 9000");
    a.until(&format!("ping -c 1 -W 2 -M do -s 8900 {SECOND}"));
    for guest in [&a, &b] {
        guest.run("rmmod ib_srp mlx5_ib mlx5_core");
    }
}

/// The other end shares no code with the model, and checks each checksum that it has made.
fn against_rxe(lab: &Lab) {
    let fabric = lab.fabric_without_capture(&format!("--link ethernet --uplink {}", lab.uplink()));
    let a = lab.guest("a").adapter(&fabric.device("a")).boot();
    let b = lab.guest("b").rxe(&format!("{SECOND}/24")).boot();
    a.bring_up(&format!("{FIRST}/24"));
    exchange(lab, [&a, &b], ["mlx5_0", "rxe0"]);
    let errors = b.run("nstat -asz TcpInCsumErrors UdpInCsumErrors IpInHdrErrors | awk '{ n += $2 } END { print n }'");
    assert_eq!(errors, "0");
}

fn against_ferrib(lab: &Lab) {
    let fabric = lab.fabric_without_capture("--link ethernet");
    let linux = lab.guest("linux").adapter(&fabric.device("linux")).boot();
    linux.bring_up(&format!("{FIRST}/24"));
    let device = format!("{},ip={SECOND}/24", fabric.device("ours"));
    both_ways(lab, &linux, &device);

    let target = ib_srp::serve(lab, &device);
    resolve_neighbour(&linux, SECOND);
    ib_srp::use_disks(lab, &linux, "mlx5_0", &target);

    lab.allow(Lio::LONG_QUEUE);
    let lio = Lio::start(&linux, "mlx5_0", 4);
    lio.allow(&lab.host.run(&format!("ferrib srp id --device {device}")));
    let session = format!("--device {device} --target {}", lio.at(FIRST));
    lio.exchange(|script| lab.host.run(script), "ferrib", &session);
}

/// TCP and RDMA each way, with and without a VLAN, between guests with `FIRST` and `SECOND`.
fn exchange(lab: &Lab, guests: [&Guest; 2], devices: [&str; 2]) {
    lab.allow(Lio::LONG_QUEUE);
    let hash = lab.host.run("head -c 2M /dev/urandom | tee noise | sha256sum");
    for (host, guest) in (1..).zip(guests) {
        guest.run(&format!(
            "modprobe 8021q; ip link add link eth0 name vlan7 type vlan id 7
             ip address add 198.51.100.{host}/24 dev vlan7; ip address add 2001:db8::{host}/64 dev vlan7 nodad
             ip link set vlan7 up"
        ));
    }
    for (at, address) in [FIRST, SECOND].into_iter().enumerate() {
        let (server, client) = (guests[at], guests[1 - at]);
        let tagged = format!("198.51.100.{}", at + 1);
        for address in [address, &tagged, &format!("[2001:db8::{}]", at + 1)] {
            let receiver = server.spawn("socat -u TCP6-LISTEN:7000,reuseaddr - | sha256sum");
            client.run(&format!(
                "socat -u -b 65536 - TCP:{address}:7000,retry=100,interval=0.3 < noise"
            ));
            assert_eq!(receiver.finish(), hash);
        }
        for address in [address, &tagged] {
            let serving = server.spawn("rping -s -S 9000");
            server.until("rdma resource show cm_id | grep LISTEN | grep pid");
            let output = client.run(&format!("rping -c -C 20 -S 9000 -V -v -a {address}"));
            assert_contains(&output, "ping-19:");
            serving.finish();
        }
        for (name, row) in [("write_bw", " 65536      20 "), ("read_lat --outs 16", " 2       20 ")]
        {
            let serving = server.spawn(&perftest(name));
            server.until(super::libmlx5::LISTENING);
            assert_contains(&client.run(&format!("{} {address}", perftest(name))), row);
            serving.finish();
        }
        use_srp(server, client, [devices[at], devices[1 - at]], address);
    }
}

/// It meets its peer by TCP. With `-R` its client may ask before its server listens, and then crashes.
fn perftest(name: &str) -> String {
    format!(
        "cd /sys/class/infiniband/*/ports/1
         gid=$(grep -l :ffff:c000:02 gids/* | sed s,gids,gid_attrs/types, | xargs grep -l v2)
         ib_{name} -F -n 20 --gid-index ${{gid##*/}}"
    )
}

/// Linux's initiator reads and writes a disk of Linux's target, at `address`.
fn use_srp(server: &Guest, client: &Guest, devices: [&str; 2], address: &str) {
    let lio = Lio::start(server, devices[0], 2);
    let gid = client.run(&format!("tr -d : < /sys/class/infiniband/{}/ports/1/gids/0", devices[1]));
    lio.allow(&format!("0x0000000000000000{}", &gid[16..]));
    client.run(&format!(
        "modprobe -a ib_srp sd_mod
         echo {},ch_count=1,queue_size=16 > /sys/class/infiniband_srp/srp-{}-1/add_target",
        lio.at(address),
        devices[1]
    ));
    let disk = client
        .until("disk=/dev/$(ls /sys/class/scsi_disk/*/device/block); test -b $disk; echo $disk");
    assert_eq!(client.run(&format!("dd if={disk} bs=1M iflag=direct | sha256sum")), lio.hash());
    client.run(&format!("dd if=noise of={disk} bs=1M oflag=direct; echo 1 > /sys/class/srp_remote_ports/port-*/delete"));
    server.run("cmp noise /tmp/disk");
}
