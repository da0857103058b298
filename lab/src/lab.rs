//! What a scenario holds: the host, fabrics, guests and the Ethernet bridge between them.

use std::cell::Cell;
use std::ops::Deref;
use std::path::{Path, PathBuf};

use crate::watch::Watch;
use crate::{GuestBuilder, Job, Scenario, Shell, setup};

/// One scenario's world. The current folder is the scenario's own, and is `/share` in its guests.
///
/// Besides a panic, these fail the scenario: its deadline, a verdict of the model, a panic in any
/// job, and a warning from a guest's kernel.
pub struct Lab {
    /// The host. Its `PATH` has `ferrib`, and `debian PROGRAM` runs a program of the guests' root.
    pub host: Shell,
    fabrics: Cell<u8>,
    bridge_ports: Cell<u8>,
}

impl Lab {
    pub(crate) fn run(scenario: &Scenario) {
        let host = Shell::host(Watch::new(scenario.limit));
        host.run("ip link set lo up; mount -t tmpfs tmpfs /dev/shm");
        let lab = Self { host, fabrics: Cell::new(0), bridge_ports: Cell::new(0) };
        (scenario.body)(&lab);
        lab.host.watch.check_logs();
    }

    /// The guests' Debian root. Linux's headers are in its `usr/src/linux-headers`.
    pub fn root(&self) -> PathBuf {
        std::env::var_os("LAB_ROOT").expect("the runner sets LAB_ROOT").into()
    }

    /// The checkout.
    pub fn workspace(&self) -> &'static Path {
        setup::workspace()
    }

    /// Expects kernel warnings and verdicts that contain this text, instead of failing on them.
    pub fn allow(&self, text: &str) {
        self.host.watch.allow(text);
    }

    /// Polls until `condition` holds.
    #[track_caller]
    pub fn wait_until(&self, what: &str, mut condition: impl FnMut() -> bool) {
        self.host.watch.wait(|| condition().then_some(()), || what.to_owned());
    }

    /// Starts `ferrib fabric` with these options, capturing to `NAME.pcap`.
    #[track_caller]
    pub fn fabric(&self, options: &str) -> Fabric {
        let name = format!("lab{}", next(&self.fabrics));
        let job = self.host.serve(&format!("ferrib fabric {name} --capture {name}.pcap {options}"));
        Fabric { name, job }
    }

    /// Starts `ferrib fabric` with no capture, for scenarios that move much data.
    #[track_caller]
    pub fn fabric_without_capture(&self, options: &str) -> Fabric {
        let name = format!("lab{}", next(&self.fabrics));
        let job = self.host.serve(&format!("ferrib fabric {name} {options}"));
        Fabric { name, job }
    }

    /// Describes a guest. Its console and kernel log go to `NAME.console` and `NAME.dmesg`.
    pub fn guest(&self, name: &str) -> GuestBuilder<'_> {
        GuestBuilder::new(self, name)
    }

    /// An interface for `--uplink`, cabled to the bridge that guests with `rxe` are on.
    #[track_caller]
    pub fn uplink(&self) -> String {
        let port = self.bridge_port("ip link add $port type veth peer name up$port");
        self.host.run(&format!("ip link set upport{port} mtu 9000 up"));
        format!("upport{port}")
    }

    /// Builds the C program `name` in the shared folder, with the guests' libibverbs.
    #[track_caller]
    pub fn compile_for_guests(&self, name: &str, source: &str, options: &str) {
        std::fs::write(format!("{name}.c"), source).expect("writing the program");
        self.host.run(&format!(
            r#"gcc -Wall -Werror --sysroot "$LAB_ROOT" -B "$LAB_ROOT/usr/lib/x86_64-linux-gnu" \
               {name}.c -o {name} {options} -libverbs -Wl,--allow-shlib-undefined"#
        ));
    }

    /// Makes the interface `portN` by this command, joins it to the bridge, and returns N.
    #[track_caller]
    pub(crate) fn bridge_port(&self, create: &str) -> u8 {
        let port = next(&self.bridge_ports);
        if port == 1 {
            self.host.run(
                "echo 1 > /proc/sys/net/ipv6/conf/default/disable_ipv6
                 ip link add bridge0 up type bridge mcast_snooping 0",
            );
        }
        self.host.run(&format!(
            "port=port{port}; {create}; ip link set $port mtu 9000 master bridge0 up"
        ));
        port
    }
}

fn next(counter: &Cell<u8>) -> u8 {
    counter.update(|count| count + 1);
    counter.get()
}

/// A running software fabric. It derefs to its process.
pub struct Fabric {
    name: String,
    job: Job,
}

impl Fabric {
    /// Its name, for `--fabric`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The `--device` of a node on it.
    pub fn device(&self, node: &str) -> String {
        format!("sim:{}/{node}", self.name)
    }

    /// Its capture file, which is complete once the fabric is stopped.
    pub fn capture(&self) -> String {
        format!("{}.pcap", self.name)
    }
}

impl Deref for Fabric {
    type Target = Job;

    fn deref(&self) -> &Job {
        &self.job
    }
}
