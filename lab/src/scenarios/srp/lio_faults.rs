//! Linux's target when it crashes, is shared, or changes the state of its ports.

use ferrib_lab::{Guest, Job, Lab, assert_contains};

use super::lio::{CONFIG, Lio};
use super::{IPV4, roce};

fn uri(socket: &str) -> String {
    format!("'nbd+unix:///?socket={socket}'")
}

/// The guest's disk is in its memory, so the reset loses all that was written.
pub fn is_reset(lab: &Lab) {
    let (_fabric, guest, device) = roce(lab, IPV4, "");
    let id = lab.host.run(&format!("ferrib srp id --device {device}"));
    let lio = Lio::start(&guest, "rxe0", 8);
    lio.allow(&id);
    let session = format!("--device {device} --target {} --reconnect-timeout 500", lio.at(IPV4.0));
    lab.host.run("mkfifo pipe; head -c 8M /dev/urandom > data");
    let write =
        lab.host.spawn(&format!("ferrib srp write --force --length 8M {session} - <> pipe"));
    lab.host.run("head -c 7M data > pipe");
    guest.until("cmp -n 1M data /tmp/disk");
    let mac = guest.run("cat /sys/class/net/eth0/address");
    guest.spawn("echo b > /proc/sysrq-trigger");
    lab.allow("sysrq");
    lab.host.until("! grep -qa 'guest=linu[x]' /proc/[0-9]*/cmdline");

    // With the same MAC address, it has the same GUID.
    let guest = lab.guest("again").rxe(&format!("{}/{}", IPV4.0, IPV4.2)).boot();
    guest.run(&format!(
        "rdma link delete rxe0; ip link set eth0 address {mac}
         rdma link add rxe0 type rxe netdev eth0"
    ));
    Lio::start(&guest, "rxe0", 8).allow(&id);
    lab.host.run("tail -c 1M data > pipe");
    assert_eq!(write.wait().status, 1);
    assert_contains(&write.stderr(), "recovered after");
    assert_contains(&write.stderr(), "error: the target may have lost writes to LUN 0");
    guest.run("cmp -i 7M data /tmp/disk; ! cmp -n 1M data /tmp/disk");
}

/// Two servers write to one disk, and readers come and go.
pub fn one_acl(lab: &Lab) {
    let (_fabric, guest, device) = roce(lab, IPV4, "");
    let lio = Lio::start(&guest, "rxe0", 4);
    let id = lab.host.run(&format!("ferrib srp id --device {device}"));
    lio.allow(&id);
    guest.run(&format!(
        "disk={CONFIG}/core/fileio_0/nameless; mkdir $disk {0}/lun/lun_1 {0}/acls/{id}/lun_1
         echo fd_dev_name=/tmp/nameless,fd_dev_size=65536 > $disk/control; echo 1 > $disk/enable
         ln -s $disk {0}/lun/lun_1/disk; ln -s {0}/lun/lun_1 {0}/acls/{id}/lun_1/disk",
        lio.group
    ));
    let _holder = lab.host.serve(&format!("ferrib up --device {device}"));
    let session = format!("--device {device} --target {}", lio.at(IPV4.0));
    let servers = ["a", "b"]
        .map(|it| lab.host.serve(&format!("ferrib srp nbd {session} --lun 0 --socket {it}")));
    assert_contains(&lab.host.run(&format!("ferrib srp info {session}")), "no identifier");
    assert_eq!(lio.resets(), 0);

    let verify = |socket, offset| {
        lab.host.spawn(&format!(
            "until test -e enough; do
                 fio --name=verify --ioengine=nbd --uri={} --offset={offset} --size=1M --iodepth=16 \
                     --rw=randwrite --bs=32k --verify=crc32c --verify_fatal=1 --verify_state_save=0 \
                     --end_fsync=1 > {socket}.log
                 echo round
             done",
            uri(socket)
        ))
    };
    let loads = [("a", "0"), ("b", "1M")].map(|(socket, offset)| {
        let load = verify(socket, offset);
        load.wait_for("round");
        load
    });
    lab.host.run(&format!(
        "head -c 64k /dev/urandom > data
         for n in 1 2 3; do ferrib srp write --force --lun 0 --offset 3M {session} data; done
         ferrib srp read --lun 0 --offset 3M --length 64k {session} - | cmp - data; touch enough"
    ));
    loads.iter().for_each(|load| drop(load.finish()));
    assert_eq!(lio.resets(), 5);
    for server in servers {
        server.stop();
        assert!(!server.stderr().contains("reconnecting"), "{}", server.stderr());
    }
}

/// Two portal groups of one port, which `initiator_ext` chooses between. Each is an ALUA group.
struct Paths<'a> {
    lab: &'a Lab,
    guest: &'a Guest,
    groups: [String; 2],
}

const OPTIMISED: u8 = 0;
const NON_OPTIMISED: u8 = 1;
const STANDBY: u8 = 2;
const UNAVAILABLE: u8 = 3;

impl Paths<'_> {
    fn set_states(&self, states: [u8; 2]) {
        for (index, state) in states.into_iter().enumerate() {
            self.guest.run(&format!(
                "echo {state} > {CONFIG}/core/fileio_0/disk/alua/g{index}/alua_access_state"
            ));
        }
    }

    /// Writes 1 MiB with no flush, and returns whether all of it took this path.
    fn write_takes(&self, path: usize) -> bool {
        let file = format!("{}/lun/lun_0/statistics/scsi_tgt_port/write_mbytes", self.groups[path]);
        let count = || self.guest.run(&format!("cat {file}")).parse::<u32>().unwrap();
        let before = count();
        self.lab.host.run(&format!("head -c 1M /dev/urandom > data; nbdcopy data {}", uri("nbd")));
        self.guest.run("cmp -n 1M data /tmp/disk");
        count() > before
    }

    fn serve(&self, session: &str) -> Job {
        self.lab.host.serve(&format!("ferrib srp nbd {session} --socket nbd"))
    }
}

/// A server exits with 0 only if its last flush succeeds, so no change of path has cost an error.
pub fn alua(lab: &Lab) {
    let (_fabric, guest, device) = roce(lab, IPV4, "");
    let lio = Lio::start(&guest, "rxe0", 1);
    let targets = [0, 1].map(|extension| format!("{},initiator_ext={extension}", lio.at(IPV4.0)));
    let ids = targets
        .each_ref()
        .map(|it| lab.host.run(&format!("ferrib srp id --device {device} --target {it}")));
    let groups = [lio.group.clone(), lio.group.replace("tpgt_1", "tpgt_2")];
    for (index, (group, id)) in groups.iter().zip(&ids).enumerate() {
        guest.run(&format!(
            "disk={CONFIG}/core/fileio_0/disk; lun={group}/lun/lun_0; acl={group}/acls/{id}
             mkdir -p $lun $disk/alua/g{index}; test -e $lun/disk || ln -s $disk $lun/disk
             echo 1{index} > $disk/alua/g{index}/tg_pt_gp_id; echo 0 > $disk/alua/g{index}/nonop_delay_msecs
             echo g{index} > $lun/alua_tg_pt_gp; mkdir -p $acl/lun_0; ln -s $lun $acl/lun_0/disk"
        ));
    }
    let paths = Paths { lab, guest: &guest, groups };
    let session = format!("--device {device} --target {} --target {}", targets[0], targets[1]);

    paths.set_states([UNAVAILABLE, OPTIMISED]);
    let server = paths.serve(&session);
    assert!(paths.write_takes(1));
    paths.set_states([NON_OPTIMISED, STANDBY]);
    assert!(paths.write_takes(0));
    paths.set_states([UNAVAILABLE, OPTIMISED]);
    assert!(paths.write_takes(1));
    paths.set_states([OPTIMISED, NON_OPTIMISED]);
    lab.wait_until("the optimised path", || paths.write_takes(0));
    server.stop();

    // Without its ACL, the session in use is closed, and its path is dead.
    let server = paths.serve(&session);
    assert!(paths.write_takes(0) && paths.write_takes(0));
    guest.run(&format!(
        "cd {}/acls; rm {1}/lun_0/disk; rmdir {1}/lun_0 {1}",
        paths.groups[0], ids[0]
    ));
    assert!(paths.write_takes(1));
    server.stop();
    assert_contains(&server.stderr(), "recovered after");
}
