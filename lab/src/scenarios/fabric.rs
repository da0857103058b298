//! The software fabric among namespaces, users and network interfaces.

use ferrib_lab::{Lab, Scenario, assert_contains};

use super::traffic::assert_sound;

pub const SCENARIOS: &[Scenario] = &[
    Scenario::new("fabric/uplinks", uplinks).quick(),
    Scenario::new("fabric/who-can-join", who_can_join).quick(),
];

/// Two fabrics, one on a veth and one on a tap, meet through the kernel's bridge.
fn uplinks(lab: &Lab) {
    let near = lab.fabric(&format!("--link ethernet --uplink {}", lab.uplink()));
    lab.host.run("ip tuntap add tap0 mode tap; ip link set tap0 master bridge0 up");
    let far = lab.fabric("--link ethernet --uplink tap0");
    for (ours, theirs) in [
        ("ip=192.0.2.1/24", "ip=192.0.2.2/24"),
        ("ip=2001:db8::1/64,vlan=7", "ip=2001:db8::2/64,vlan=7"),
    ] {
        let server =
            lab.host.serve(&format!("ferrib perf serve --device {},{theirs}", far.device("b")));
        let (device, peer) = (near.device("a"), server.ready());
        for test in ["write-bw --size 64k", "read-lat --size 5000"] {
            lab.host.run(&format!(
                "ferrib perf {test} --device {device},{ours} --peer {peer} --seconds 0.02"
            ));
        }
        server.stop();
    }
    for fabric in [near, far] {
        fabric.stop();
        assert_contains(&assert_sound(lab, &fabric.capture()), "Ethernet ARP who has 192.0.2.2?");
        assert_contains(&lab.host.run(&format!("ferrib dump {}", fabric.capture())), "vlan 7 RC");
    }

    assert_contains(&lab.host.fails("ferrib fabric x --uplink lo"), "not an Ethernet interface");
    let powerless = "setpriv --bounding-set -net_raw,-net_admin ferrib fabric x --uplink bridge0";
    assert_contains(&lab.host.fails(powerless), "needs CAP_NET_RAW");
}

fn who_can_join(lab: &Lab) {
    let fabric = lab.fabric_without_capture("");
    let info = format!("$(command -v ferrib) info --device {}", fabric.device("a"));
    lab.host.run(&format!("unshare --net {info}"));
    let bare = "setpriv --bounding-set -all --no-new-privs env -i FERRIB_RUN_DIR=$FERRIB_RUN_DIR";
    lab.host.run(&format!("ulimit -l 64; {bare} {info}"));
    assert_contains(&lab.host.fails("ulimit -f 64; ferrib fabric small"), "ulimit -f");

    lab.host.run("install -m 755 $(command -v ferrib) /dev/shm/public-ferrib");
    let stranger = "setpriv --reuid 1000 --regid 1000 --clear-groups /dev/shm/public-ferrib";
    let refusal = lab.host.fails(&format!("{stranger} info --device {}", fabric.device("a")));
    assert_contains(&refusal, "belongs to user 0");
    fabric.stop();
}
