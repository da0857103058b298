//! The files in `systemd/`, under a guest's systemd and udev.

use ferrib_lab::{Guest, Lab, Scenario, assert_contains};

pub const SCENARIOS: &[Scenario] = &[Scenario::new("systemd/boot", boot).seconds(900).alone()];

const PCI: &str = "0000:00:10.0";
const UP: &str = "ferrib-up@0000:00:10.0.service";
const IPOIB: &str = "ferrib-ipoib@ib0.service";
const NBD: &str = "ferrib-nbd@data.service";
const ATTACH: &str = "ferrib-attach@data.service";
const MOUNT: &str = "srv-data.mount";
const TARGET: &str = "ferrib-srp-target.service";
const UNITS: [&str; 5] = [UP, IPOIB, NBD, ATTACH, MOUNT];

/// Installs the files, and does what their comments say. Linux's driver gets the function first,
/// as it does from a real host's initramfs.
fn setup(target: &str) -> String {
    format!(
        r"cp systemd/*.service /etc/systemd/system; cp systemd/*.rules /etc/udev/rules.d
          echo mlx5_core > /etc/modules-load.d/mlx5.conf
          mkdir /etc/ferrib
          echo 'OPTIONS=--device {PCI} --addr 192.0.2.2/24' > /etc/ferrib/ipoib-ib0.conf
          echo 'OPTIONS=--device {PCI} --target {target} --lun 0' > /etc/ferrib/nbd-data.conf
          cd /etc/systemd/system
          example() {{ sed -n 's/^#     //; T; s/NAME/data/g; s/0000:03:00.0/{PCI}/; p' $1; }}
          example ferrib-attach@.service | grep -v ^/dev >> /etc/ferrib/nbd-data.conf
          example ferrib-attach@.service | grep ^/dev > /etc/fstab
          for unit in {IPOIB} {NBD}; do
              mkdir $unit.d
              example ${{unit%@*}}@.service | grep -v ^OPTIONS > $unit.d/override.conf
          done
          mkdir {TARGET}.d; example {TARGET} | grep -v ^ferrib > {TARGET}.d/override.conf
          systemctl enable {UP} {IPOIB} {ATTACH}"
    )
}

/// The guest, and how many files it has written to its disk.
struct Host<'a> {
    lab: &'a Lab,
    guest: Guest,
    files: usize,
}

impl Host<'_> {
    /// The file stays in the page cache, so only an orderly unmount saves it.
    fn write(&mut self) {
        self.files += 1;
        let name = format!("file{}", self.files);
        self.lab.host.run(&format!("head -c 1M /dev/urandom > {name}"));
        self.guest.run(&format!("mountpoint /srv/data; cp {name} /srv/data"));
    }

    fn verify_disk(&self) {
        self.guest.run(
            "mountpoint /srv/data
             for file in file*; do dd if=/srv/data/$file bs=1M iflag=direct status=none | cmp - $file; done",
        );
    }

    fn verify_network(&self) {
        self.guest.run("ip address show ib0 | grep LOWER_UP");
        self.lab.host.until("debian ping -c 1 -W 2 192.0.2.2");
    }

    /// What changes whenever one of [`UNITS`] is started.
    fn invocations(&self) -> [String; UNITS.len()] {
        let ids = self.guest.run(&format!("systemctl show -P InvocationID {}", UNITS.join(" ")));
        let ids = Vec::from_iter(ids.split_whitespace().map(str::to_owned));
        ids.try_into().expect("an ID for each unit")
    }

    /// Runs a command, after which exactly these units must have started again, with nothing lost.
    fn disturb(&mut self, command: &str, restarted: &[&str]) {
        let before = self.invocations();
        self.guest.run(command);
        let old = UNITS.iter().zip(&before).filter(|(unit, _)| restarted.contains(unit));
        let checks = old.map(|(unit, id)| {
            format!(
                "test $(systemctl show -P InvocationID {unit}) != {id}; systemctl is-active {unit}"
            )
        });
        self.guest.until(&Vec::from_iter(checks).join("\n"));
        for ((unit, before), after) in UNITS.iter().zip(before).zip(self.invocations()) {
            assert_eq!(before != after, restarted.contains(unit), "{unit} after `{command}`");
        }
        self.verify_disk();
        self.verify_network();
    }
}

fn boot(lab: &Lab) {
    let fabric = lab.fabric_without_capture("");
    let files = lab.workspace().join("systemd");
    lab.host.run(&format!("cp -r '{}' .; mke2fs -q -t ext4 -b 4096 disk 64M", files.display()));
    let target = lab.host.serve(&format!(
        "ferrib srp target --device {} --lun disk --block-size 4096 --allow-any",
        fabric.device("target")
    ));
    let _peer = lab.host.serve(&format!(
        "ferrib ipoib --device {} --ifname ib0 --addr 192.0.2.1/24",
        fabric.device("peer")
    ));
    let guest = lab.guest("host").iommu().adapter(&fabric.device("host"));
    let guest = guest.systemd(&setup(&target.ready())).boot();
    let mut host = Host { lab, guest, files: 0 };

    host.guest.until("systemctl is-active multi-user.target");
    host.guest.run(&format!("for unit in {}; do systemctl is-active $unit; done", UNITS.join(" ")));
    assert_contains(
        &host.guest.run(&format!("readlink /sys/bus/pci/devices/{PCI}/driver")),
        "vfio-pci",
    );
    assert_eq!(host.guest.run(&format!("cat /run/ferrib-bind/{PCI}")), "mlx5_core");
    let journal = host.guest.run("journalctl --sync; journalctl");
    assert_order(&journal, &format!("Mounted {MOUNT}"), "Reached target remote-fs.target");
    host.verify_network();
    serve_disks(&host, &fabric.device("initiator"));

    for (unit, restarted) in [
        (IPOIB, &[IPOIB][..]),
        (MOUNT, &[MOUNT]),
        (ATTACH, &[ATTACH, MOUNT]),
        (NBD, &[NBD, ATTACH, MOUNT]),
        (UP, &UNITS),
    ] {
        host.write();
        host.disturb(&format!("systemctl restart {unit}"), restarted);
    }
    // As when its first start fails at boot, nothing is left to restart with it.
    host.write();
    host.disturb(&format!("systemctl stop {UP}; systemctl start {UP}"), &UNITS);
    assert_no_failure(&host.guest.run("journalctl --sync; journalctl"));

    for (unit, restarted) in [(IPOIB, &[IPOIB][..]), (NBD, &[NBD, ATTACH, MOUNT]), (UP, &UNITS)] {
        host.write();
        host.disturb(&format!("sync -f /srv/data; systemctl kill --signal KILL {unit}"), restarted);
    }

    without_up(&mut host);

    host.guest.run(&format!("systemctl start {}", UNITS.join(" ")));
    host.write();
    host.guest.run("echo last words | systemd-cat");
    host.guest.power_off();
    assert_orderly_stop(&lab.host.run("sed -n '/last words/,$p' host.journal"));
    target.stop();
    assert!(!lab.host.run("dumpe2fs -h disk").contains("needs_recovery"));
    lab.host.run(
        r#"e2fsck -fn disk; for file in file*; do debugfs -R "cat $file" disk | cmp - $file; done"#,
    );
}

/// The target's unit is ready once started, and its reload waits for the outcome.
fn serve_disks(Host { lab, guest, .. }: &Host, initiator: &str) {
    let add = |number, key| {
        format!(
            r"truncate -s 1M /tmp/lun{number}
              printf '[[lun]]\nnumber = {number}\npath = %s\n{key} = %s\n' \'/tmp/lun{number}\' \'any\' >> /etc/ferrib/srp-target.toml"
        )
    };
    guest.run(&format!(
        r#"echo 'devices = ["{PCI}"]' > /etc/ferrib/srp-target.toml; {}; systemctl start {TARGET}"#,
        add(0, "allow")
    ));
    let address = guest
        .run(&format!("journalctl --sync; journalctl -o cat -u {TARGET} | sed -n 's/^ready //p'"));
    guest.run(&format!("{}; systemctl reload {TARGET}", add(1, "allow")));
    guest.fails(&format!("{}; systemctl reload {TARGET}", add(2, "alow")));
    let seen = lab.host.run(&format!("ferrib srp info --device {initiator} --target {address}"));
    assert_eq!(seen.matches("1048576 bytes").count(), 2, "{seen}");
    let status = guest.run(&format!("$(sed -n 's/^#  *ferrib/ferrib/p' systemd/{TARGET})"));
    assert_contains(&status, "read-write");
    guest.run(&format!(
        "systemctl stop {TARGET}; test $(systemctl show -P Result {TARGET}) = success"
    ));
}

/// The function serves one owner at a time: a member of the group `rdma`, and each unit by itself.
fn without_up(host: &mut Host) {
    host.guest.run(&format!("systemctl stop {}", UNITS.join(" ")));
    let info = |groups| {
        format!(
            "ulimit -l unlimited; setpriv --reuid 1000 --regid 1000 {groups} ferrib info --device {PCI}"
        )
    };
    assert_contains(&host.guest.fails(&info("--clear-groups")), "no permission to open");
    host.guest.run(&info("--groups rdma"));

    let rename = |from, to| {
        format!(
            "for unit in {IPOIB} {NBD}; do mv /etc/systemd/system/$unit.{{{from},{to}}}; done
             systemctl daemon-reload"
        )
    };
    host.guest.run(&format!("{}; systemctl start {IPOIB}", rename("d", "off")));
    host.verify_network();
    host.guest.run(&format!("systemctl stop {IPOIB}; systemctl start {MOUNT}"));
    host.guest.fails(&format!("systemctl is-active {UP}"));
    host.verify_disk();
    host.guest.run(&format!("systemctl stop {MOUNT} {ATTACH} {NBD}; {}", rename("off", "d")));
}

fn assert_no_failure(journal: &str) {
    let is_ours = |line: &&str| UNITS.iter().any(|unit| line.contains(unit));
    let failure = journal.lines().filter(is_ours).find(|line| line.to_lowercase().contains("fail"));
    assert_eq!(failure, None);
    assert_eq!(
        journal.lines().find(|it| it.contains("I/O error") || it.contains("ordering cycle")),
        None
    );
}

#[track_caller]
fn assert_order(journal: &str, first: &str, second: &str) {
    let rest = journal.split_once(first).map(|(_, rest)| rest);
    assert!(
        rest.is_some_and(|it| it.contains(second)),
        "no {first:?}, then {second:?}:\n{journal}"
    );
}

/// Each unit has stopped before the one that it needs begins to.
fn assert_orderly_stop(journal: &str) {
    assert_no_failure(journal);
    assert_order(journal, &format!("Unmounted {MOUNT}"), &format!("Stopping {ATTACH}"));
    for (first, second) in [(ATTACH, NBD), (NBD, IPOIB), (IPOIB, UP)] {
        assert_order(journal, &format!("Stopped {first}"), &format!("Stopping {second}"));
    }
    assert_contains(journal, &format!("Stopped {UP}"));
}
