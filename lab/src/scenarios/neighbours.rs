//! An Ethernet port's ARP, neighbour discovery and echo, against the host kernel's.

use ferrib_lab::{Fabric, Lab, Scenario, assert_contains};

pub const SCENARIOS: &[Scenario] = &[
    Scenario::new("neighbours/echo-and-duplicates", echo_and_duplicates).seconds(120),
    Scenario::new("neighbours/routed", routed).seconds(120),
];

/// A fabric whose uplink ends in the kernel's interface `linux`, a router between four networks.
fn fabric_with_router(lab: &Lab) -> Fabric {
    lab.host.run(
        "ip link add linux type veth peer name uplink
         ip link set uplink mtu 9000 up; ip link set linux mtu 9000 up
         echo 1 | tee /proc/sys/net/ipv4/ip_forward /proc/sys/net/ipv6/conf/all/forwarding
         for network in 192.0.2.1/24 198.51.100.1/24; do ip address add $network dev linux; done
         for network in 2001:db8:a::1/64 2001:db8:b::1/64; do ip address add $network dev linux nodad; done",
    );
    lab.host.until("! ip address show dev linux | grep tentative");
    lab.fabric("--link ethernet --uplink uplink")
}

fn echo_and_duplicates(lab: &Lab) {
    let fabric = fabric_with_router(lab);
    let device = format!("{},ip=192.0.2.2/24,ip=2001:db8:a::2/64,mtu=9000", fabric.device("a"));
    let node = lab.host.serve(&format!("ferrib ping --serve --device {device}"));
    for address in ["192.0.2.2", "2001:db8:a::2"] {
        for size in [0, 57, 8000] {
            // Once it has had an answer, ping ignores `-W` and waits only two round trips.
            let ping = format!("debian ping -c 1 -W 20 -s {size} {address}");
            let answers = lab.host.run(&format!("{ping}; {ping}; {ping}"));
            assert!(answers.contains(" 1 received") && !answers.contains("wrong"), "{answers}");
        }
    }

    let mac = lab.host.run("ip -brief link show linux | awk '{ print $3 }'");
    for (taken, nobody) in [("192.0.2.1/24", "192.0.2.9"), ("2001:db8:a::1/64", "2001:db8:a::9")] {
        // Looking for nobody takes seconds, in which even a busy machine's answer arrives.
        let device = format!("{},ip={taken}", fabric.device("b"));
        let refusal = lab.host.fails(&format!("ferrib ping --count 1 --device {device} {nobody}"));
        assert_contains(&refusal, &format!("is already in use, by {mac}"));
    }
    // By default the kernel gives the owner one second to answer.
    lab.host.run(
        "echo 100 > /proc/sys/net/ipv6/conf/linux/dad_transmits
         ip address add 2001:db8:a::2/64 dev linux",
    );
    lab.host.until("ip address show dev linux | grep dadfailed");
    node.stop();
}

fn routed(lab: &Lab) {
    let fabric = fabric_with_router(lab);
    let device = |node, v4, v6| {
        format!("{},ip={v4}.2/24,gateway={v4}.1,ip={v6}::2/64,gateway={v6}::1", fabric.device(node))
    };
    let server = lab
        .host
        .serve(&format!("ferrib ping --serve --device {}", device("a", "192.0.2", "2001:db8:a")));
    let client = device("b", "198.51.100", "2001:db8:b");
    let ping = |address| format!("ferrib ping --device {client} --count 1 {address}");
    for address in ["192.0.2.2", "2001:db8:a::2"] {
        lab.host.run(&ping(address));
    }
    lab.host.run("echo 0 > /proc/sys/net/ipv4/ip_forward");
    lab.host.fails(&ping("192.0.2.2"));
    server.stop();
}
