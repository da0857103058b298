//! Our NFS client, and Linux's nfsd.

use ferrib_lab::{Fabric, Guest, Lab, Scenario, Shell, Signal, assert_contains};

use super::programs::speed::compare;
use super::srp::peak_memory;
use super::vfio::give_to_user;

pub const SCENARIOS: &[Scenario] = &[
    Scenario::new("nfs/rxe", over_rxe),
    Scenario::new("nfs/infiniband", over_infiniband),
    Scenario::new("nfs/roce", over_roce),
    Scenario::new("nfs/reset-in-mid-write", reset_in_mid_write).seconds(600),
    Scenario::new("nfs/large-file", large_file).seconds(3600).alone(),
    Scenario::new("speed/nfs", beside_the_kernel).seconds(1800).alone().release(),
];

const SERVER: &str = "192.0.2.1";
const EXPORT: &str = "nfs://192.0.2.1/export";
/// Writes the input of `put -`: two of its buffers, and the rest once the file `go` exists.
const IN_TWO_PARTS: &str = "rm -f go; head -c 9M /dev/urandom > noise
    { head -c 8M noise; until test -e go; do sleep 0.1; done; tail -c 1M noise; }";
const HAS_FIRST_PART: &str = "test -s /media/export/.*.partial";
const START_THREADS: &str = "rpc.nfsd --no-nfs-version 3 --rdma=20049 --grace-time 10 4";
const MAX_BLOCK_SIZE: &str = "/proc/fs/nfsd/max_block_size";
/// The size of the file that is timed.
const MEBIBYTES: u32 = 64;

/// Exports `/media/export`, which is a tmpfs unless something is mounted there.
fn start_nfsd(server: &Guest) {
    server.run(
        "modprobe -a nfsd rpcrdma; mount -t nfsd nfsd /proc/fs/nfsd
         mount -t tmpfs tmpfs /var/lib/nfs; mkdir /var/lib/nfs/v4recovery; touch /var/lib/nfs/etab
         mkdir -p /media/export; mountpoint -q /media/export || mount -t tmpfs tmpfs /media/export
         exportfs -o ro,fsid=0 192.0.2.0/24:/media
         exportfs -o rw,fsid=1,no_root_squash 192.0.2.0/24:/media/export",
    );
    server.spawn("exec rpc.mountd --foreground --no-nfs-version 3");
    server.run(START_THREADS);
}

/// nfsd's largest request grows with its memory: 128 KiB in these guests, and 1 MiB from 4 GiB on.
fn allow_1_mib_requests(server: &Guest) {
    server.run(&format!("rpc.nfsd 0; echo 1048576 > {MAX_BLOCK_SIZE}; {START_THREADS}"));
    assert_eq!(server.run(&format!("cat {MAX_BLOCK_SIZE}")), "1048576");
    end_grace(server);
}

fn end_grace(server: &Guest) {
    server.run("echo Y > /proc/fs/nfsd/v4_end_grace");
}

/// `ferrib nfs`, as root.
struct Client<'a> {
    shell: &'a Shell,
    device: String,
}

impl<'a> Client<'a> {
    fn new(lab: &'a Lab, fabric: &Fabric) -> Self {
        Self { shell: &lab.host, device: format!("{},ip=192.0.2.2/24", fabric.device("ours")) }
    }

    fn command(&self, arguments: &str) -> String {
        self.command_as("0:0", arguments)
    }

    fn command_as(&self, user: &str, arguments: &str) -> String {
        format!("ferrib nfs {arguments} --device {} --user {user}", self.device)
    }

    fn run(&self, arguments: &str) -> String {
        self.shell.run(&self.command(arguments))
    }

    fn fails(&self, arguments: &str) -> String {
        self.shell.fails(&self.command(arguments))
    }

    /// Each file replaces the one before, on both sides.
    fn copies(&self, server: &Guest, sizes: &[usize]) {
        for size in sizes {
            let hash =
                self.shell.run(&format!("head -c {size} /dev/urandom | tee noise | sha256sum"));
            self.run(&format!("put noise {EXPORT}/file"));
            assert_eq!(server.run("sha256sum < /media/export/file"), hash);
            self.run(&format!("get {EXPORT}/file copy"));
            self.shell.run("cmp noise copy");
        }
        assert_eq!(server.run("ls -A /media/export"), "file");
    }
}

fn rxe_fabric(lab: &Lab) -> Fabric {
    lab.fabric_without_capture(&format!("--link ethernet --uplink {}", lab.uplink()))
}

fn over_rxe(lab: &Lab) {
    let fabric = rxe_fabric(lab);
    let server = lab.guest("server").rxe(&format!("{SERVER}/24")).boot();
    let client = Client::new(lab, &fabric);
    assert_contains(&client.fails(&format!("ls {EXPORT}")), "rdma 20049");
    start_nfsd(&server);
    end_grace(&server);
    client.copies(&server, &[0, 1, 4097, (2 << 20) + 3]);
    progress(&client);
    replacing(&client, &server);
    access_lists(&client, &server);
    names(&client, &server);
    access_times(&client, &server);
    refusals(&client, &server);
    // Every command has ended its session.
    assert_eq!(server.run("ls /proc/fs/nfsd/clients"), "");
}

fn progress(client: &Client) {
    for copy in [format!("put noise {EXPORT}/file"), format!("get {EXPORT}/file copy")] {
        let on_terminal = format!("TERM=xterm script -qec '{}' /dev/null", client.command(&copy));
        assert_contains(&client.shell.run(&on_terminal), "/2.00 MiB");
    }
}

/// On XFS a read changes the attribute `change`. A write shows even if its time is set back.
fn access_times(client: &Client, server: &Guest) {
    client.shell.run("truncate -s 300M xfs; debian mkfs.xfs -q xfs");
    server.run(
        "modprobe -a loop crc32c_generic xfs; mkdir /media/xfs; mount -o loop xfs /media/xfs
         exportfs -o rw,fsid=5,no_root_squash 192.0.2.0/24:/media/xfs",
    );
    client.run(&format!("put noise nfs://{SERVER}/xfs"));
    for option in ["relatime", "strictatime"] {
        server.run(&format!("mount -o remount,{option} /media/xfs"));
        client.run(&format!("get nfs://{SERVER}/xfs/noise copy"));
    }
    client.shell.run("cmp noise copy; mkfifo slow");

    let get = client.shell.spawn(&client.command(&format!("get nfs://{SERVER}/xfs/noise slow")));
    let reader = client.shell.spawn(
        "{ head -c 1 > begun; until test -e written; do sleep 0.1; done; cat; } < slow > /dev/null",
    );
    client.shell.until("test -s begun");
    server.run("cd /media/xfs; touch -r noise time; echo new 1<> noise; touch -r time noise");
    client.shell.run("touch written");
    assert_eq!(get.wait().status, 1);
    assert_contains(&get.stderr(), "changed while it was copied");
    reader.finish();
}

fn replacing(client: &Client, server: &Guest) {
    let describe = "stat -c '%a %u %g %s' /media/export/file; ls -A /media/export";
    server.run("chown 7:8 /media/export/file; chmod 640 /media/export/file");
    client.shell.run(&format!("echo piped | {}", client.command(&format!("put - {EXPORT}/file"))));
    assert_eq!(server.run(describe), "640 7 8 6\nfile");

    let put = client.command(&format!("put - {EXPORT}/file"));
    let put = client.shell.spawn(&format!("mkfifo idle; exec {put} <> idle"));
    server.until("ls /media/export/.file.*.partial");
    put.signal(Signal::INT);
    assert_eq!(put.wait().status, 1);
    assert_eq!(server.run(describe), "640 7 8 6\nfile");
}

/// The server's kernel says what each file's POSIX ACL is, before and after.
fn access_lists(client: &Client, server: &Guest) {
    std::fs::write("nfs_acls.py", include_str!("nfs_acls.py")).unwrap();
    let before =
        server.run("mkdir /media/export/acls; python3 nfs_acls.py make /media/export/acls");
    client.shell.run("echo new > new");
    let names = ["inherits-none", "long", "masked", "shared"];
    names.iter().for_each(|name| _ = client.run(&format!("put new {EXPORT}/acls/{name}")));
    assert_eq!(server.run("python3 nfs_acls.py show /media/export/acls"), before);
    assert_eq!(server.run("cat /media/export/acls/*"), ["new"; 4].join("\n"));
    let read = |name: &str, user: u32, group: u32| {
        format!(
            "setpriv --reuid {user} --regid {group} --clear-groups cat /media/export/acls/{name}"
        )
    };
    assert_eq!(server.run(&read("shared", 1234, 8)), "new");
    assert_contains(&server.fails(&read("shared", 1235, 8)), "Permission denied");

    // User 9 cannot give the copy group 8, whose rights must not pass to group 9.
    server.run("chmod 777 /media/export/acls");
    client.shell.run(&client.command_as("9:9", &format!("put new {EXPORT}/acls/long")));
    assert_eq!(server.run(&read("long", 2399, 1)), "new");
    assert_contains(&server.fails(&read("long", 1235, 9)), "Permission denied");
}

fn names(client: &Client, server: &Guest) {
    let deep = vec!["d".repeat(255); 9].join("/");
    server.run(&format!(
        "cd /media/export; mkdir -p many odd {deep}; echo deep > {deep}/file
         (cd many; seq -w 10000 | xargs touch)
         cd odd; touch 'a b' $'line\\nfeed' $'\\e[2J' grüße -- -x; echo odd > $'\\xff%'; ln -s .. link"
    ));
    assert_eq!(client.run(&format!("ls {EXPORT}/many")), client.shell.run("seq -w 10000"));
    let odd = [r"\x1b[2J", "-x", "a b", "grüße", r"line\x0afeed", "link", r"\xff%"];
    assert_eq!(client.run(&format!("ls {EXPORT}/odd")), odd.join("\n"));
    assert_contains(&client.run(&format!("ls --json {EXPORT}/odd")), r#""url_name":"%FF%25""#);
    assert_eq!(client.run(&format!("get {EXPORT}/odd/%FF%25 -")), "odd");
    assert_eq!(client.run(&format!("get {EXPORT}/{deep}/file -")), "deep");
    assert_contains(&client.fails(&format!("ls {EXPORT}/odd/link/odd")), "symbolic links");
    assert_contains(&client.fails(&format!("ls {EXPORT}/odd/link/")), "is a symbolic link");
    // No inline message holds four such names.
    let too_long = vec!["n".repeat(1024); 4].join("/");
    assert_contains(&client.fails(&format!("ls nfs://{SERVER}/{too_long}")), "NFS4ERR_NAMETOOLONG");
}

fn refusals(client: &Client, server: &Guest) {
    server.run(
        "cd /media; for name in squashed small foreign; do
             mkdir $name; mount -t tmpfs -o size=1M,mode=755 tmpfs $name
         done
         echo old | tee small/file foreign/file
         exportfs -o rw,fsid=2 192.0.2.0/24:/media/squashed
         exportfs -o rw,fsid=3,no_root_squash 192.0.2.0/24:/media/small
         exportfs -o rw,fsid=4 198.51.100.0/24:/media/foreign",
    );
    let put = |path: &str| client.fails(&format!("put noise nfs://{SERVER}/{path}"));
    assert_contains(&put("squashed/file"), "no_root_squash");
    let hidden = client.fails(&format!("get nfs://{SERVER}/foreign/file copy"));
    assert_contains(&hidden, "does not admit our address");
    assert_contains(&put("file"), "read-only");
    assert_contains(&put("small/file"), "disk is full");
    assert_eq!(server.run("ls -A /media/small; cat /media/small/file"), "file\nold");
    assert_contains(&client.fails(&format!("get {EXPORT}/missing copy")), "no such file");
    client.shell.run("cmp noise copy");
    server.run("exportfs -ua; exportfs -o ro,fsid=0 198.51.100.0/24:/media; exportfs -f");
    assert_contains(&client.fails(&format!("ls {EXPORT}")), "no export admits our address");
}

pub fn on_the_model(lab: &Lab, fabric: &Fabric) -> Guest {
    let server = lab.guest("server").memory(768).adapter(&fabric.device("server")).boot();
    server.bring_up(&format!("{SERVER}/24"));
    start_nfsd(&server);
    end_grace(&server);
    server
}

/// At first the server answers no ARP, and is known only by an ATS record under P_Key 0.
fn over_infiniband(lab: &Lab) {
    let fabric = lab.fabric_without_capture("");
    let server = on_the_model(lab, &fabric);
    allow_1_mib_requests(&server);
    server.run("echo 8 > /proc/sys/net/ipv4/conf/all/arp_ignore");
    std::fs::write("register_ats.py", include_str!("register_ats.py")).unwrap();
    server.run(&format!("python3 register_ats.py {SERVER}"));
    let client = Client::new(lab, &fabric);
    client.copies(&server, &[0, 5, (2 << 20) + 3]);
    // The SA forgets the records of a port whose cable is out.
    server.run("echo 0 > /proc/sys/net/ipv4/conf/all/arp_ignore");
    pulled_cable(&client, &server, &fabric);
}

fn over_roce(lab: &Lab) {
    let fabric = lab.fabric_without_capture("--link ethernet");
    let server = on_the_model(lab, &fabric);
    allow_1_mib_requests(&server);
    let client = Client::new(lab, &fabric);
    client.copies(&server, &[5, (25 << 20) + 3]);
    pulled_cable(&client, &server, &fabric);
}

/// The cable is out until the client has given its connection up.
fn pulled_cable(client: &Client, server: &Guest, fabric: &Fabric) {
    let host = client.shell;
    let link = |state| host.run(&format!("ferrib link --fabric {} server {state}", fabric.name()));
    let put = host
        .spawn(&format!("{IN_TWO_PARTS} | {}", client.command(&format!("-v put - {EXPORT}/file"))));
    server.until(HAS_FIRST_PART);
    link("down");
    host.run("touch go");
    put.wait_for("again: ");
    link("up");
    put.finish();
    assert!(!put.stderr().contains("the session is lost"));
    assert_eq!(server.run("sha256sum < /media/export/file"), host.run("sha256sum < noise"));
}

/// Exports the ext4 in the shared file `disk`.
fn mount_disk(server: &Guest) {
    server.run("modprobe -a loop ext4 crc32c_generic; mkdir -p /media/export; mount -o loop disk /media/export");
}

fn make_disk(lab: &Lab, size: &str) {
    lab.host.run(&format!("truncate -s {size} disk; debian mke2fs -q -t ext4 disk"));
}

/// The server loses its power with our data in its cache, and comes back on the same disk.
fn reset_in_mid_write(lab: &Lab) {
    let fabric = rxe_fabric(lab);
    make_disk(lab, "64M");
    let boot = |name| {
        let server = lab.guest(name).rxe(&format!("{SERVER}/24")).boot();
        server.run("ip link set eth0 address 52:54:00:00:01:01");
        mount_disk(&server);
        start_nfsd(&server);
        server
    };
    let server = boot("server");
    end_grace(&server);
    let client = Client::new(lab, &fabric);
    let put = lab
        .host
        .spawn(&format!("{IN_TWO_PARTS} | {}", client.command(&format!("put - {EXPORT}/file"))));
    server.until(HAS_FIRST_PART);
    server.cut_power();
    lab.host.run("touch go");

    let server = boot("rebooted");
    put.finish();
    assert_contains(&put.stderr(), "writing them again");
    // What `put` has reported is on the disk, with no further flush.
    server.cut_power();
    let on_disk =
        "debian e2fsck -fy disk > /dev/null || test $? = 1; debian debugfs -R 'cat file' disk";
    assert_eq!(lab.host.run(&format!("{on_disk} | sha256sum")), lab.host.run("sha256sum < noise"));
}

/// Offsets pass 4 GiB, and no two blocks are alike.
fn large_file(lab: &Lab) {
    let fabric = lab.fabric_without_capture("");
    make_disk(lab, "5G");
    let server = lab.guest("server").memory(768).adapter(&fabric.device("server")).boot();
    server.bring_up(&format!("{SERVER}/24"));
    mount_disk(&server);
    start_nfsd(&server);
    let client = Client::new(lab, &fabric);
    let hash = lab.host.run("head -c 4200M /dev/urandom | tee noise | sha256sum");
    lab.host.run("mkfifo copy");
    let hasher = lab.host.spawn("sha256sum < copy > hash");
    for copy in [format!("put noise {EXPORT}/file"), format!("get {EXPORT}/file copy")] {
        let peak = peak_memory(lab, &client.command(&copy));
        assert!((1..128 << 10).contains(&peak), "`nfs {copy}` took {peak} KiB");
    }
    hasher.finish();
    assert_eq!(lab.host.run("cat hash"), hash);
    server.run("sync");
    assert_eq!(lab.host.run("debian debugfs -R 'cat file' disk | sha256sum"), hash);
    lab.host.run("rm noise disk");
}

/// One guest copies the same file in turns: by Linux's client on one adapter, and by ours on another,
/// on VFIO.
fn beside_the_kernel(lab: &Lab) {
    let fabric = lab.fabric_without_capture("");
    // Linux's driver is spared the emulated IOMMU, which would slow each of its requests.
    let guest = lab.guest("client").memory(1024).iommu().kernel("iommu=pt");
    let guest = guest.adapter(&fabric.device("kernel")).adapter(&fabric.device("vfio")).boot();
    let server = on_the_model(lab, &fabric);
    guest.bring_up("192.0.2.2/24");
    guest.run(&format!(
        "echo {} > /sys/bus/pci/drivers/mlx5_core/unbind
         head -c {MEBIBYTES}M /dev/urandom > /tmp/noise; modprobe -a rpcrdma nfsv4",
        guest.pci(1)
    ));
    let device = format!("{},ip=192.0.2.3/24", give_to_user(&guest, 1));
    let client = Client { shell: &guest, device };
    let small = speed_ratios(&client, &server, 128);
    allow_1_mib_requests(&server);
    let large = speed_ratios(&client, &server, 1024);
    let is_met = [small, large].map(|ratios| ratios.map(|ratio| ratio >= 1.0));
    assert_eq!(is_met, [[true; 2]; 2], "a target is missed");
}

/// Of writing and of reading, with requests of so many `kibibytes`. Each client states its own time,
/// without that of its start.
fn speed_ratios(client: &Client, server: &Guest, kibibytes: u32) -> [f64; 2] {
    const PAIRS: usize = 11;

    let guest = client.shell;
    guest.until(&format!("mount -t nfs4 -o rdma,port=20049,vers=4.1 {SERVER}:/export /media"));
    let sizes = format!("rsize={0},wsize={0},", kibibytes << 10);
    assert_contains(&guest.run("grep ' /media ' /proc/mounts"), &sizes);
    let ours = |arguments: &str| {
        let report: serde_json::Value = client.run(&format!("--json {arguments}")).parse().unwrap();
        assert_eq!(report["bytes"], MEBIBYTES << 20);
        f64::from(MEBIBYTES) / report["seconds"].as_f64().unwrap()
    };
    // The better of two ways: through the page cache, and past it.
    let kernel = |first: &str, operands: &str, direct: &str| {
        let rates = ["", direct].map(|flag| {
            let report = guest.run(&format!("{first}; dd bs=8M {operands} {flag} 2>&1"));
            assert_contains(&report, &format!("{} bytes", MEBIBYTES << 20));
            let (_, seconds) = report.split_once("copied, ").expect("dd's report");
            f64::from(MEBIBYTES) / seconds.split(' ').next().unwrap().parse::<f64>().unwrap()
        });
        println!("Linux's client, cached and direct: {rates:.1?} MiB/s");
        rates[0].max(rates[1])
    };
    let our_write = || {
        server.run("rm -f /media/export/ours");
        ours(&format!("put /tmp/noise {EXPORT}/ours"))
    };
    let its_write = || {
        kernel("rm -f /media/kernel", "if=/tmp/noise of=/media/kernel conv=fsync", "oflag=direct")
    };
    let name = |what| format!("NFS {what} by {kibibytes} KiB, MiB/s / Linux's client");
    let write = compare(&name("write"), PAIRS, our_write, its_write);
    let our_read = || ours(&format!("get {EXPORT}/kernel /dev/null"));
    let forget = "dd if=/media/kernel iflag=nocache count=0 status=none";
    let its_read = || kernel(forget, "if=/media/kernel of=/dev/null", "iflag=direct");
    let read = compare(&name("read"), PAIRS, our_read, its_read);
    server.run("cmp /media/export/ours /media/export/kernel");
    guest.run("umount /media");
    [write, read]
}
