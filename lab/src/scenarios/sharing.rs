//! Many processes on one held adapter, while others are killed, and when the owner is.

use std::time::{Duration, Instant};

use ferrib_lab::{Fabric, Job, Lab, Scenario, Shell, Signal, assert_contains};

pub const SCENARIOS: &[Scenario] = &[
    Scenario::new("sharing/kills-on-vfio", |lab| on_vfio(lab, 25)).examples(EXAMPLE).seconds(900),
    Scenario::new("sharing/kills-on-sim", |lab| on_sim(lab, 60)).examples(EXAMPLE).seconds(900),
    Scenario::new("sharing/1000-kills-on-vfio", |lab| on_vfio(lab, 1000))
        .examples(EXAMPLE)
        .alone()
        .seconds(7200),
    Scenario::new("sharing/1000-kills-on-sim", |lab| on_sim(lab, 1000))
        .examples(EXAMPLE)
        .seconds(3600),
    Scenario::new("sharing/owner-killed", owner_killed).seconds(600),
];

const EXAMPLE: &[&str] = &["ping_pong"];

fn on_vfio(lab: &Lab, kills: u32) {
    let fabric = lab.fabric_without_capture("");
    let guest = lab.guest("a").memory(1024).cpus(2).iommu().adapter(&fabric.device("a")).boot();
    let peers = Peers::start(lab, &fabric);
    guest.run("modprobe -a tun nbd ext4");
    let held = Held::start(&guest, "", guest.bind_vfio(0), &peers, "/tmp/disk.nbd");
    guest.run("nbd-client -unix /tmp/disk.nbd /dev/nbd0 -block-size 4096; mount /dev/nbd0 /media");
    held.kill_clients(lab, &guest, &peers, kills);
    guest.run("umount /media; nbd-client -d /dev/nbd0");
    held.stop(lab);
}

/// The adapter and its clients are on the host. A guest mounts the disk, through QEMU's NBD client.
fn on_sim(lab: &Lab, kills: u32) {
    let fabric = lab.fabric_without_capture("");
    let peers = Peers::start(lab, &fabric);
    let held = Held::start(&lab.host, "debian", &fabric.device("a"), &peers, "disk.nbd");
    let drive = "-drive file=nbd:unix:disk.nbd,format=raw,if=none,id=disk";
    let guest = lab.guest("user").qemu(drive).qemu("-device virtio-blk-pci,drive=disk").boot();
    guest.run("modprobe -a virtio_blk ext4; mount /dev/vda /media");
    held.kill_clients(lab, &guest, &peers, kills);
    guest.run("umount /media");
    held.stop(lab);
}

/// What the clients talk to, each on an adapter of its own.
struct Peers {
    /// LUN 0 has a file system, and LUN 1 takes for ever to read.
    target: Job,
    perf: Job,
    /// The `--device` for the example's client.
    asker: String,
}

impl Peers {
    fn start(lab: &Lab, fabric: &Fabric) -> Self {
        let host = &lab.host;
        let device =
            |node: &str, options: &str| format!("--device {}{options}", fabric.device(node));
        host.run("mke2fs -q -t ext4 -b 4096 disk 32M; truncate -s 1T endless");
        host.run("head -c 1M /dev/urandom > data");
        let ipoib = format!("ferrib ipoib {} --ifname ib0 --addr 192.0.2.2/24", device("ip", ""));
        host.serve(&format!("unshare --net {ipoib}"));
        host.serve(&format!("ping_pong server {} 192.0.2.3:7471", fabric.device("echo")));
        let perftest = device("perftest", ",ip=192.0.2.4/24");
        let perftest =
            host.spawn(&format!("exec ferrib -v run {perftest} -- nice -19 debian {STREAM}"));
        perftest.wait_for("a program listens on service");
        let luns = "--lun disk --lun endless --allow-any";
        Self {
            target: host.serve(&format!("ferrib -v srp target {} {luns}", device("target", ""))),
            perf: host.serve(&format!("ferrib perf serve {}", device("perf", ""))),
            asker: format!("{},ip=192.0.2.5/24", fabric.device("asker")),
        }
    }
}

/// It ends at the first request that fails.
const STREAM: &str = "ib_write_bw -F -R -s 4096 -t 1 -Q 1 --run_infinitely -D 2 --qp-timeout 22";

/// An owner, and the clients that must live.
struct Held<'a> {
    shell: &'a Shell,
    /// Asks the IPoIB peer once.
    ping: String,
    /// Three times what a client takes to start, read a block and end, when nothing else runs.
    span: Duration,
    device: String,
    owner: Job,
    servers: [Job; 3],
    stream: Job,
}

impl<'a> Held<'a> {
    /// `debian` is what comes before a program of the guests' root.
    fn start(shell: &'a Shell, debian: &str, device: &str, peers: &Peers, socket: &str) -> Self {
        let owner = shell.serve(&format!("ferrib up --device {device}"));
        let target = peers.target.ready();
        let servers = [
            format!("ferrib ipoib --device {device} --ifname ib0 --addr 192.0.2.1/24"),
            format!("ferrib srp nbd --device {device} --target {target} --lun 0 --socket {socket}"),
            format!("ping_pong server {device} 192.0.2.1:7471"),
        ]
        .map(|command| shell.serve(&command));
        shell.until(&format!("{debian} ping -c 1 -W 5 192.0.2.2"));
        let ping = format!("{debian} ping -c 1 -W 60 192.0.2.2");
        let read =
            format!("ferrib srp read --device {device} --target {target} --lun 1 --length 4k -");
        let read = format!("{read} > /dev/null");
        shell.run(&read);
        // A software adapter makes rings for a peer on first use, and keeps them.
        let perf = peers.perf.ready();
        shell.run(&format!("ferrib perf write-bw --device {device} --peer {perf} --seconds 0.1"));
        shell.run(&format!("ping_pong client {device} 192.0.2.3:7471"));
        let start = Instant::now();
        shell.run(&read);
        let span = 3 * start.elapsed();
        let stream = shell.spawn(&format!(
            "exec ferrib run --device {device} -- nice -19 {debian} stdbuf -oL {STREAM} 192.0.2.4"
        ));
        stream.wait_for("#bytes");
        Self { shell, ping, span, device: device.into(), owner, servers, stream }
    }

    /// `user` has the disk mounted. The first fifth of the kills warms the owner up.
    fn kill_clients(&self, lab: &Lab, user: &Shell, peers: &Peers, kills: u32) {
        let example = format!("ping_pong client {} 192.0.2.1:7471", peers.asker);
        let disk = "dd if=data of=/media/data bs=64k oflag=direct conv=fsync status=none
                    dd if=/media/data bs=64k iflag=direct status=none | cmp - data";
        let loads = [(user, disk), (self.shell, &self.ping), (&lab.host, &example)];
        let pause = (5 * self.span).as_secs_f64();
        let complaints = || self.servers.each_ref().map(Job::stderr);
        let at_first = complaints();
        let usage = Vec::from_iter((0..5).map(|round| {
            let reports = self.stream.stdout().len();
            let loads = loads.map(|(shell, load)| {
                shell.spawn(&format!(
                    "{load}; until test -e done{round}; do sleep {pause}; {load}; done"
                ))
            });
            self.kill(peers, round * kills / 5..(round + 1) * kills / 5);
            lab.host.run(&format!("touch done{round}"));
            loads.iter().for_each(|load| _ = load.finish());
            lab.wait_until("perftest to report", || {
                self.stream.assert_running();
                self.stream.stdout().len() > reports
            });
            self.usage(lab)
        }));
        assert_eq!(complaints(), at_first);
        let logins = peers.target.stderr().matches("logs in").count();
        println!("{kills} kills, {logins} SRP logins. The owner after each fifth:");
        usage.iter().for_each(|usage| println!("{usage:?}"));
        assert!(logins as u32 > 1 + kills / 50, "the clients are killed before they do anything");
        let (first, last) = (usage[0], usage[4]);
        assert_eq!(first.exact, last.exact);
        assert!(last.mappings <= first.mappings + 12 && last.kibibytes <= first.kibibytes + 2048);
    }

    /// Each client would run for ever. The first of each kind is left to reach its peer.
    fn kill(&self, peers: &Peers, numbers: std::ops::Range<u32>) {
        let (target, perf) = (peers.target.ready(), peers.perf.ready());
        self.shell.run(&format!(
            r#"export FERRIB_DEVICE={device}; RANDOM={first}
            for ((number = {first}; number < {end}; number++)); do
                clients=(
                    "ferrib srp read --lun 1 --target {target},initiator_ext=$((number + 1)) -"
                    "ferrib run -- ucmatose -s 192.0.2.3 -p 7471"
                    "ferrib perf write-bw --peer {perf} --size 65536 --seconds 3000"
                    "ferrib ats register 198.51.100.$((number % 250 + 1))"
                    "ferrib run -- mckey -m 224.1.1.$((number % 250 + 1)) -b 192.0.2.1"
                )
                ${{clients[number % 5]}} > /dev/null &
                sleep $((number < 5 ? 4 * {span} : RANDOM % {span}))e-3; kill -KILL $!
                wait $! || test $? = 137
            done"#,
            device = self.device,
            span = self.span.as_millis(),
            first = numbers.start,
            end = numbers.end,
        ));
    }

    /// Once the clients that were killed have been cleared away. perftest and `ferrib run` are two.
    fn usage(&self, lab: &Lab) -> Usage {
        let status = format!("ferrib status --device {}", self.device);
        self.shell.until(&format!("{status} | grep 'has 5 clients'"));
        let script = format!(
            "cd /proc/{}; ls fd | wc -l; ls task | wc -l; grep -c ' rw-s ' maps
             grep VmLck status; wc -l < maps; grep RssAnon status",
            self.owner.pid()
        );
        let mut before = None;
        let mut usage = Usage::default();
        lab.wait_until("the owner to settle", || {
            let output = self.shell.run(&format!("sleep 1; {script}"));
            let mut numbers = output.split_whitespace().filter_map(|word| word.parse().ok());
            let mut next = || numbers.next().expect("a number");
            let exact = [next(), next(), next(), next()];
            usage = Usage { exact, mappings: next(), kibibytes: next() };
            before.replace(exact) == Some(exact)
        });
        usage
    }

    fn stop(self, lab: &Lab) {
        let [ipoib, disk, example] = self.servers;
        example.kill();
        self.stream.kill();
        self.owner.stop();
        ipoib.finish();
        disk.finish();
        lab.host.run("e2fsck -fn disk; debugfs -R 'cat data' disk | cmp - data; rm endless");
    }
}

#[derive(Clone, Copy, Debug, Default)]
struct Usage {
    /// Descriptors, threads, shared mappings, and KiB of locked memory.
    exact: [u64; 4],
    /// With those that the C library keeps from threads that have ended: stacks and arenas.
    mappings: u64,
    /// Of private memory.
    kibibytes: u64,
}

/// One client is reading, and one is stopped, so that it cannot let go of the function.
fn owner_killed(lab: &Lab) {
    let fabric = lab.fabric_without_capture("");
    let guest = lab.guest("a").iommu().adapter(&fabric.device("a")).boot();
    lab.host.run("head -c 1M /dev/urandom > disk; truncate -s 1T disk");
    let device = fabric.device("target");
    let target =
        lab.host.serve(&format!("ferrib srp target --device {device} --lun disk --allow-any"));
    let pci = super::vfio::give_to_user(&guest, 0);
    let up = format!("as-user ferrib up --device {pci}");
    let read = format!("as-user ferrib srp read --device {pci} --target {}", target.ready());

    let owner = guest.serve(&up);
    let reader = guest
        .spawn(&format!("{read} - | {{ head -c 1M > /dev/null; echo flowing; cat > /dev/null; }}"));
    reader.wait_for("flowing");
    let stopped = guest.serve(&format!("as-user ferrib perf serve --device {pci}"));
    stopped.signal(Signal::STOP);
    let is_bus_master = || guest.run(&format!("lspci -vv -s {pci}")).contains("BusMaster+");
    assert!(is_bus_master());
    owner.kill();

    let assert_lost = |client: &Job| {
        let output = client.wait();
        assert_eq!(output.status, 1, "{output}");
        assert_contains(&output.stderr, "lost the `ferrib up` that holds");
    };
    assert_lost(&reader);
    assert!(!is_bus_master(), "the card can still write to memory");
    let pid = guest.run(&format!("echo {}", stopped.pid()));
    assert_contains(&guest.fails(&up), &format!("its last owner served: process {pid} (ferrib)"));
    stopped.signal(Signal::CONT);
    assert_lost(&stopped);

    let owner = guest.serve(&up);
    guest.run(&format!("{read} --length 1M /tmp/copy; head -c 1M disk | cmp - /tmp/copy; rm disk"));
    owner.stop();
}
