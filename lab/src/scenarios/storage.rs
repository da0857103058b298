//! Linux's other storage protocols between two guests on the model, with a cable pulled under each.

use ferrib_lab::{Fabric, Guest, Lab, Scenario, assert_contains};

pub const SCENARIOS: &[Scenario] = &[
    Scenario::new("storage/infiniband", |lab| all(lab, "infiniband")).seconds(900),
    Scenario::new("storage/roce", |lab| all(lab, "ethernet")).seconds(900),
];

const SERVER: &str = "192.0.2.1";
const CONFIGFS: &str =
    "mountpoint -q /sys/kernel/config || mount -t configfs none /sys/kernel/config";

struct Pair<'a> {
    lab: &'a Lab,
    fabric: Fabric,
    server: Guest,
    client: Guest,
}

/// The server has a ConnectX-4, and the client a ConnectX-7.
fn all(lab: &Lab, link: &str) {
    let fabric = lab.fabric(&format!("--link {link}"));
    let server = lab.guest("server").memory(768).adapter(&fabric.device("server")).boot();
    let client = format!("{} --card connectx-7", fabric.device("client"));
    let client = lab.guest("client").memory(768).adapter(&client).boot();
    server.bring_up(&format!("{SERVER}/24"));
    client.bring_up("192.0.2.2/24");
    let pair = Pair { lab, fabric, server, client };
    pair.nfs();
    pair.nvme();
    pair.iser();

    pair.fabric.stop();
    let dump = lab
        .host
        .run(&format!("ferrib dump {0} | cut -s -d '|' -f 2-; rm {0}", pair.fabric.capture()));
    for message in [
        "RPC RDMA_MSG xid",
        "NFSv4.2 SEQUENCE PUTFH WRITE",
        "NFSv4.2 SEQUENCE PUTFH READ",
        "NVMe Connect",
        "NVMe Identify",
        "NVMe Write id",
        "namespace 1 LBA 0 blocks",
        "NVMe Response",
        "iSER Login Request",
        "iSER SCSI Command",
        "iSER SCSI Response",
    ] {
        assert_contains(&dump, message);
    }
    assert_eq!(
        dump.lines().find(|line| line.contains("[malformed]") || line.contains("[cut off]")),
        None
    );
}

impl Pair<'_> {
    /// Writes the client's `near`, which is the server's `far`, and reads it back. The cable is out
    /// for the second half of the writing, until the client has given the connection up.
    fn copy(&self, near: &str, far: &str, has_noticed: &str) {
        let Self { lab, fabric, server, client } = self;
        let link =
            |state| lab.host.run(&format!("ferrib link --fabric {} server {state}", fabric.name()));
        let hash = lab.host.run("head -c 4M /dev/urandom | tee noise | sha256sum");
        let write = format!("dd if=noise of={near} bs=512K oflag=direct conv=notrunc,fsync");
        client.run(&format!("{write} count=4; dmesg --clear"));
        link("down");
        let rest = client.spawn(&format!("{write} skip=4 seek=4"));
        client.until(has_noticed);
        rest.assert_running();
        link("up");
        rest.finish();
        assert_eq!(server.run(&format!("sha256sum < {far}")), hash);
        assert_eq!(client.run(&format!("dd if={near} bs=1M iflag=direct | sha256sum")), hash);
    }

    fn nfs(&self) {
        self.server.run(
            "modprobe -a nfsd rpcrdma; mount -t nfsd nfsd /proc/fs/nfsd
             mount -t tmpfs tmpfs /var/lib/nfs; mkdir /var/lib/nfs/v4recovery /media/export; touch /var/lib/nfs/etab
             exportfs -o rw,fsid=0,no_root_squash,insecure 192.0.2.0/24:/media",
        );
        self.server.spawn("exec rpc.mountd --foreground --no-nfs-version 3");
        self.server.run("rpc.nfsd --no-nfs-version 3 --rdma=20049 --grace-time 10 2");
        self.client.until(&format!(
            "modprobe -a rpcrdma nfsv4; mount -t nfs4 -o rdma,port=20049,vers=4.2 {SERVER}:/export /media"
        ));
        let has_no_connection = "! rdma resource show qp | grep 'RC state RTS' | grep rpcrdma";
        self.copy("/media/file", "/media/export/file", has_no_connection);
        self.client.run("umount /media");
    }

    fn nvme(&self) {
        self.server.run(&format!(
            "modprobe nvmet-rdma; {CONFIGFS}; truncate -s 4M /tmp/nvme; cd /sys/kernel/config/nvmet
             mkdir -p subsystems/lab/namespaces/1 ports/1; echo 1 > subsystems/lab/attr_allow_any_host
             (cd subsystems/lab/namespaces/1; echo 1 > buffered_io; echo -n /tmp/nvme > device_path; echo 1 > enable)
             cd ports/1; echo rdma > addr_trtype; echo ipv4 > addr_adrfam
             echo {SERVER} > addr_traddr; echo 4420 > addr_trsvcid; ln -s ../../subsystems/lab subsystems"
        ));
        self.client.run(&format!(
            "modprobe nvme-rdma
             echo transport=rdma,traddr={SERVER},trsvcid=4420,nqn=lab,queue_size=16,reconnect_delay=2 > /dev/nvme-fabrics"
        ));
        self.client.until("test -b /dev/nvme0n1");
        self.copy("/dev/nvme0n1", "/tmp/nvme", "dmesg | grep 'Reconnecting in'");
        self.client.run("echo 1 > /sys/class/nvme/nvme0/delete_controller");
    }

    fn iser(&self) {
        const NAME: &str = "iqn.2003-01.example:lab";

        self.server.run(&format!(
            "modprobe -a target_core_file ib_isert; {CONFIGFS}; cd /sys/kernel/config/target
             disk=$PWD/core/fileio_0/disk; mkdir -p $disk
             echo fd_dev_name=/tmp/iser,fd_dev_size=$((4 << 20)),fd_buffered_io=1 > $disk/control; echo 1 > $disk/enable
             truncate -s 4M /tmp/iser; mkdir -p iscsi/{NAME}/tpgt_1; cd iscsi/{NAME}/tpgt_1
             mkdir lun/lun_0 np/{SERVER}:3260; ln -s $disk lun/lun_0/disk; echo 1 > np/*/iser
             cd attrib; echo 0 | tee authentication demo_mode_write_protect; echo 1 | tee generate_node_acls ../enable"
        ));
        self.client.run(
            "modprobe -a ib_iser sd_mod; mount -t tmpfs tmpfs /etc/iscsi; mount -t tmpfs tmpfs /var/lib; mkdir /run/lock
             echo InitiatorName=iqn.2003-01.example:client > /etc/iscsi/initiatorname.iscsi; touch /etc/iscsi/iscsid.conf",
        );
        self.client.spawn("exec iscsid --foreground");
        let node =
            format!("iscsiadm --mode node --targetname {NAME} --portal {SERVER} --interface iser");
        self.client.run(&format!("{node} --op new"));
        self.client.until(&format!("{node} --login"));
        self.client.until("test -b /dev/sda");
        self.copy("/dev/sda", "/tmp/iser", "dmesg | grep 'detected conn error'");
        self.client.run(&format!("{node} --logout"));
        // It lets go of the adapter in the background, and until then would complain of the fabric's end.
        self.client.until("rmmod ib_iser");
    }
}
