//! IPoIB addresses that come and go, by DHCP and by `ip address`, against Linux's IPoIB.

use ferrib_lab::{Guest, Job, Lab, Scenario, assert_contains};

use super::ipoib::{linux_guest, set_linux_mode};

pub const SCENARIOS: &[Scenario] =
    &[Scenario::new("ipoib/dhcp", dhcp), Scenario::new("ipoib/ip-address", ip_address)];

/// dnsmasq on Linux's `ib0`, with these options. Its leases last 2 minutes, and are renewed after 4 s.
fn dnsmasq(guest: &Guest, options: &str) -> Job {
    let server = guest.spawn(&format!(
        "exec dnsmasq --no-daemon --conf-file=/dev/null --port=0 --interface=ib0 --no-ping \
         --dhcp-leasefile=/tmp/leases --dhcp-authoritative --dhcp-option=option:T1,4 \
         --dhcp-range=192.0.2.100,192.0.2.199,2m {options}"
    ));
    server.wait_for("IP range");
    server
}

fn dhcp(lab: &Lab) {
    let (fabric, host) = (lab.fabric("--no-sm"), &lab.host);
    let (guest, _manager) = linux_guest(lab, &fabric.device("linux"));
    set_linux_mode(&guest, "datagram");
    let command = format!("ferrib ipoib --device {} --ifname ib0 --addr dhcp", fabric.device("a"));
    let address = || host.run("ip -4 -brief address show ib0 | awk '{ print $3, $4 }'");

    let client = host.spawn(&format!("exec {command}"));
    let waiting = client.wait_for("waiting for a DHCP server");
    let id = waiting.rsplit(' ').next().expect("a client identifier");
    assert_eq!((client.stdout().as_str(), address().as_str()), ("", ""));
    let server = dnsmasq(&guest, "");
    client.ready();
    // A line has the expiry, the hardware type, the address, the name and the client.
    let record = |column| guest.until(&format!("grep {id} /tmp/leases | cut -d ' ' -f {column}"));
    let leased = record(3);
    assert_eq!(address(), format!("{leased}/24"));
    client.wait_for(&format!("leased {leased}/24 from 192.0.2.1, with the router 192.0.2.1"));
    guest.until(&format!("ping -c 1 -W 2 {leased}"));

    // A client that missed an acknowledgement would not ask again for a minute, and then by broadcast.
    for _ in 0..3 {
        let expiry = record(1);
        guest.until(&format!("test $(cut -d ' ' -f 1 /tmp/leases) -gt {expiry}"));
    }
    assert!(!client.stderr().contains("expired"), "{}", client.stderr());

    client.kill();
    let client = host.serve(&command);
    assert_eq!(address(), format!("{leased}/24"));
    assert_eq!(guest.run("wc -l < /tmp/leases"), "1");

    // The server refuses the next renewal, and its first offer is an address of Linux's.
    server.kill();
    guest.run("ip link add name spare type veth; ip address add 192.0.2.60/32 dev spare");
    let server = dnsmasq(&guest, &format!("--dhcp-host=id:{id},192.0.2.60"));
    server.wait_for("DHCPNAK");
    server.wait_for("DHCPDECLINE(ib0) 192.0.2.60");
    client.wait_for("declining the lease of 192.0.2.60/24");
    assert_eq!(address(), "");
    host.until("debian ping -c 1 -W 2 192.0.2.1");
    assert_eq!(address(), format!("{}/24", record(3)));
    assert_contains(&client.stop(), "pending 0");

    fabric.stop();
    let renewals = "-Y 'dhcp.option.dhcp == 3 && dhcp.ip.client != 0.0.0.0' -T fields -e ip.dst";
    let destinations = host.run(&format!("tshark -r {} {renewals}", fabric.capture()));
    assert!(destinations.starts_with(&"192.0.2.1\n".repeat(3)), "{destinations}");
}

fn ip_address(lab: &Lab) {
    let (fabric, host) = (lab.fabric("--no-sm"), &lab.host);
    let (guest, _manager) = linux_guest(lab, &fabric.device("linux"));
    set_linux_mode(&guest, "datagram");
    guest.run("ip address add 198.51.100.1/24 dev ib0");
    let device = fabric.device("a");
    let _holder = host.serve(&format!("ferrib up --device {device}"));
    let job =
        host.serve(&format!("ferrib ipoib --device {device} --ifname ib0 --addr 192.0.2.2/24"));
    let _observer = host.serve(&format!("ferrib up --device {}", fabric.device("b")));
    let in_ats = |address| format!("ferrib ats resolve --device {} {address}", fabric.device("b"));
    // Whether Linux, asking afresh, learns where an address is.
    let is_answered = |address| {
        format!(
            "ip neighbour flush dev ib0; ping -c 1 -W 2 {address} || :
             ip neighbour show {address} | grep lladdr"
        )
    };

    // Linux is not in ATS, so the CM finds it only by the interface's ARP. It then refuses.
    let connect = |address| {
        let target = format!("id_ext={0:016},ioc_guid={0:016},dest={address}:5555", 1);
        host.fails(&format!("ferrib srp info --device {device} --target {target}"))
    };
    assert_contains(&connect("198.51.100.1"), "on no network");

    for (address, prefix_len) in [("198.51.100.2", 24), ("2001:db8::2", 64)] {
        guest.fails(&is_answered(address));
        host.run(&format!("ip address add {address}/{prefix_len} dev ib0"));
        host.until(&in_ats(address));
        guest.until(&is_answered(address));
        guest.until(&format!("ping -c 1 -W 2 {address}"));
    }
    host.until("debian ping -c 1 -W 2 198.51.100.1");
    assert_contains(&connect("198.51.100.1"), "the peer sent CM REJ");

    // An address of another interface is none of ours.
    host.run("ip address add 192.0.2.9/32 dev lo; ip address add 192.0.2.255/24 dev ib0");
    job.wait_for("not answering for 192.0.2.255");
    guest.fails(&is_answered("192.0.2.9"));

    for (address, prefix_len) in [("2001:db8::2", 64), ("192.0.2.2", 24)] {
        host.run(&format!("ip address del {address}/{prefix_len} dev ib0"));
        host.until(&format!("{{ {} 2>&1 || :; }} | grep 'no ATS record'", in_ats(address)));
        guest.fails(&is_answered(address));
    }
    assert_contains(&connect("192.0.2.1"), "on no network");
    guest.until(&is_answered("198.51.100.2"));
    assert!(job.ticks_in(2) <= 2, "an idle interface uses 1% of a core at most");
    assert_contains(&job.stop(), "pending 0");
    assert_contains(&host.fails(&in_ats("198.51.100.2")), "no ATS record");
}
