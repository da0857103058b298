//! The software fabric among namespaces, users and network interfaces.

use ferrib_lab::{Lab, Scenario, assert_contains};

use super::traffic::assert_sound;

pub const SCENARIOS: &[Scenario] = &[
    Scenario::new("fabric/uplinks", uplinks).alone(),
    Scenario::new("fabric/who-can-join", who_can_join),
    Scenario::new("fabric/strangers", strangers),
    Scenario::new("fabric/restarts", restarts).alone(),
];

const STRANGER: &str = "setpriv --reuid 1000 --regid 1000 --clear-groups";
/// Perl that, given a type and a path, connects to a Unix socket, sends an unknown version, and says what came of it.
const KNOCK: &str = r#"knock='use Socket; my ($type, $path) = @ARGV; $SIG{PIPE} = "IGNORE";
    socket(my $socket, AF_UNIX, $type eq "u_seq" ? SOCK_SEQPACKET : SOCK_STREAM, 0);
    connect($socket, pack_sockaddr_un($path)) or print($!), exit;
    syswrite($socket, "\xff" x 15 . "\n");
    print sysread($socket, my $answer, 100) ? "answered" : "closed"'"#;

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
    let stranger = format!("{STRANGER} /dev/shm/public-ferrib");
    let refusal = lab.host.fails(&format!("{stranger} info --device {}", fabric.device("a")));
    assert_contains(&refusal, "belongs to user 0");
    fabric.stop();
}

/// Every socket that any command listens on, under the laxest umask, in a folder that all can enter.
fn strangers(lab: &Lab) {
    let host = &lab.host;
    let serve = |command: &str| {
        host.serve(&format!("sh -c 'umask 0; export TMPDIR=/dev/shm; exec ferrib {command}'"))
    };
    host.run("truncate -s 1M disk");
    serve("fabric lab");
    let target = serve("srp target --device sim:lab/t --lun disk --allow-any").ready();
    serve(&format!("srp nbd --device sim:lab/n --target {target} --socket /dev/shm/nbd"));
    serve("serve-hca --device sim:lab/v --socket /dev/shm/hca");
    serve("up --device sim:lab/u");
    serve("ipoib --device sim:lab/i --ifname ib0 --addr 192.0.2.1/24");
    serve(r#"run --device sim:lab/r -- sh -c "echo ready; exec sleep 999""#);

    // The scenario has a network namespace to itself, so these are all ours.
    assert_eq!(host.run("ss -Hlntuw"), "");
    let sockets = host.run("ss -Hlx | awk '{ print $1, $5 }'");
    assert_eq!(sockets.lines().count(), 7, "{sockets}");
    let knock = |who: &str, socket: &str| {
        host.run(&format!("{KNOCK}; LC_ALL=C {who} perl -e \"$knock\" {socket}"))
    };
    for socket in sockets.lines() {
        assert_eq!(knock(STRANGER, socket), "Permission denied", "{socket}");
        // These two answer nonsense by hanging up.
        let expected = if socket.ends_with("/hca") || socket.ends_with("/devices") {
            "closed"
        } else {
            "answered"
        };
        assert_eq!(knock("", socket), expected, "{socket}");
    }

    // The switch also asks the kernel who has connected.
    host.run("chmod 777 /dev/shm/ferrib /dev/shm/ferrib/lab.fabric");
    assert_eq!(knock(STRANGER, "u_seq /dev/shm/ferrib/lab.fabric"), "closed");
}

/// A target, an NBD server and two IPoIB interfaces outlive fabrics that are killed or stopped.
fn restarts(lab: &Lab) {
    const DISK: &str = "qemu-io -f raw 'nbd+unix:///?socket=disk.nbd'";
    let host = &lab.host;
    let mut fabric = host.serve("ferrib fabric lab");
    host.run("truncate -s 1M disk");
    let target = host.serve("ferrib srp target --device sim:lab/t --lun disk --allow-any");
    let on_disk = format!("--device sim:lab/n --target {}", target.ready());
    let nbd = host.serve(&format!("ferrib srp nbd {on_disk} --socket disk.nbd"));
    let ipoib = |n| format!("ferrib ipoib --device sim:lab/{n} --ifname ib0 --addr 192.0.2.{n}/24");
    let near = host.serve(&ipoib(1));
    let far = host.serve(&format!("unshare --net {}", ipoib(2)));

    for pattern in 1..=3 {
        host.run(&format!("{DISK} -c 'write -f -P {pattern} 0 64k'"));
        host.until("debian ping -c 1 -W 1 192.0.2.2");
        if pattern == 2 {
            drop(fabric.stop())
        } else {
            fabric.kill()
        }
        host.until("ip link show ib0 | grep NO-CARRIER");
        if pattern == 3 {
            assert!(target.ticks_in(2) <= 2, "a node that waits uses 1% of a core at most");
            let other_layer = host.serve("ferrib fabric lab --link ethernet");
            target.wait_for("now carries Ethernet");
            other_layer.stop();
        }
        fabric = host.serve("ferrib fabric lab");
        host.run(&format!("{DISK} -c 'read -P {pattern} 0 64k'"));
    }
    host.until("debian ping -c 1 -W 1 192.0.2.2");
    for job in [nbd, target, near, far, fabric] {
        job.stop();
    }
}
