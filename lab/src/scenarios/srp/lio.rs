//! Our initiator, and Linux's target.

use ferrib_lab::{Fabric, Guest, Lab, assert_contains};

use super::{FAULTS, FAULTS_IN_ORDER, IPV4, Subnet, roce};
use crate::scenarios::vfio::give_to_user;

pub(super) const CONFIG: &str = "/sys/kernel/config/target";
const RC_SEND_ONLY: &str = "4";
const RC_READ_REQUEST: &str = "12";

/// LIO's ib_srpt in a guest, serving the guest's `/tmp/disk` as LUN 0.
pub struct Lio<'a> {
    guest: &'a Guest,
    pub(super) group: String,
    /// What it uses as `id_ext`, `ioc_guid` and `service_id`.
    guid: String,
}

impl<'a> Lio<'a> {
    /// ib_srpt first asks for a longer send queue than a ConnectX has, then halves it until it fits.
    pub const LONG_QUEUE: &'static str = "Create QP type 2 failed";

    /// Makes a disk of noise unless there is one, and enables a target on `device` that has no ACL yet.
    pub fn start(guest: &'a Guest, device: &str, mebibytes: u32) -> Self {
        let output = guest.run(&format!(
            "modprobe -a target_core_mod target_core_file ib_srpt
             mountpoint -q /sys/kernel/config || mount -t configfs none /sys/kernel/config
             test -e /tmp/disk || head -c {mebibytes}M /dev/urandom > /tmp/disk
             disk={CONFIG}/core/fileio_0/disk; mkdir -p $disk
             echo fd_dev_name=/tmp/disk,fd_dev_size=$(({mebibytes} << 20)),fd_buffered_io=1 > $disk/control
             echo 1 > $disk/enable; echo 0123abcd > $disk/wwn/vpd_unit_serial; echo 1 > $disk/attrib/emulate_tpu
             mkdir {CONFIG}/srpt; echo 5555 > {CONFIG}/srpt/discovery_auth/rdma_cm_port
             group={CONFIG}/srpt/0x$(tr -d : < /sys/class/infiniband/{device}/ports/1/gids/0)/tpgt_1
             mkdir -p $group/lun/lun_0; ln -s $disk $group/lun/lun_0/disk; echo 1 > $group/enable
             echo $group $(cat /sys/module/ib_srpt/parameters/srpt_service_guid)"
        ));
        let (group, guid) = output.trim().split_once(' ').unwrap();
        Self { guest, group: group.into(), guid: guid.into() }
    }

    pub fn allow(&self, initiator: &str) {
        let acl = format!("{}/acls/{}", self.group, initiator.trim());
        self.guest
            .run(&format!("mkdir -p {acl}/lun_0; ln -s {}/lun/lun_0 {acl}/lun_0/disk", self.group));
    }

    /// Closes every session, and takes logins again.
    pub fn drop_sessions(&self) {
        self.guest.run(&format!("echo 0 > {0}/enable; echo 1 > {0}/enable", self.group));
    }

    /// The target string for a login by RDMA CM.
    pub fn at(&self, ip: &str) -> String {
        let ip = if ip.contains(':') { format!("[{ip}]") } else { ip.into() };
        format!("'id_ext={0},ioc_guid={0},dest={ip}:5555'", self.guid)
    }

    /// The target string for a login by IB CM.
    pub(super) fn at_gid(&self, gid: &str) -> String {
        format!("id_ext={0},ioc_guid={0},dgid={gid},pkey=ffff,service_id={0}", self.guid)
    }

    pub(super) fn resets(&self) -> u32 {
        let file = format!("{CONFIG}/core/fileio_0/disk/statistics/scsi_tgt_dev/resets");
        self.guest.run(&format!("cat {file}")).parse().unwrap()
    }

    pub fn hash(&self) -> String {
        self.guest.run("sha256sum < /tmp/disk")
    }

    /// Reads the whole disk and writes another over it. `run` runs a script where the initiator is.
    pub fn exchange(&self, run: impl Fn(&str) -> String, ferrib: &str, session: &str) {
        assert_eq!(
            run(&format!("{ferrib} srp read {session} - | tee old | sha256sum")),
            self.hash()
        );
        let written = run("head -c $(stat -c %s old) /dev/urandom | tee new | sha256sum");
        run(&format!("{ferrib} srp write --force {session} - < new; rm old new"));
        assert_eq!(self.hash(), written);
    }
}

/// A guest with an adapter on a fabric that its OpenSM manages.
pub fn under_opensm(lab: &Lab, fabric: &Fabric) -> Guest {
    lab.allow(Lio::LONG_QUEUE);
    let guest = lab.guest("lio").adapter(&fabric.device("lio")).boot();
    guest.load_mlx5();
    let manager = guest.spawn("opensm --timeout 3000 --log_file /share/opensm.log -d2");
    manager.wait_for("Entering MASTER state");
    guest.wait_active("mlx5_0");
    guest
}

pub fn by_ib_cm(lab: &Lab) {
    let fabric = lab.fabric_without_capture("--no-sm");
    let guest = under_opensm(lab, &fabric);
    let (lio, device) = (Lio::start(&guest, "mlx5_0", 16), fabric.device("ours"));
    let target = lab.host.until(&format!("ferrib srp discover --device {device} | grep ."));
    assert_eq!(target, guest.run("ibsrpdm -c"));
    let session = format!("--device {device} --target {}", target.trim());

    let refusal = lab.host.fails(&format!("ferrib srp info {session}"));
    assert_contains(&refusal, "0x00010006");
    lio.allow(refusal.split_whitespace().skip_while(|word| *word != "Add").nth(1).unwrap());
    assert_contains(&lab.host.run(&format!("ferrib srp info {session}")), "LIO-ORG FILEIO");
    lio.exchange(|script| lab.host.run(script), "ferrib", &session);

    small_writes(lab, &lio, &format!("{session} --channels 2 --immediate-data"));
    survives_a_dropped_session(lab, &lio, &session);
}

fn small_writes(lab: &Lab, lio: &Lio, session: &str) {
    lio.guest.run("cp /tmp/disk expected");
    lab.host.run(&format!(
        "head -c 5000 /dev/urandom > small; ferrib srp write --force --offset 1000 {session} small
         dd if=small of=expected seek=1000 oflag=seek_bytes conv=notrunc"
    ));
    assert_eq!(lab.host.run("sha256sum < expected; rm expected"), lio.hash());
}

/// LIO cannot show that its cache has survived, so the data arrive but the flush must fail.
fn survives_a_dropped_session(lab: &Lab, lio: &Lio, session: &str) {
    let hash = lab.host.run("mkfifo pipe; head -c 16M /dev/urandom | tee data | sha256sum");
    let resets = lio.resets();
    let write =
        lab.host.spawn(&format!("ferrib srp write --force --length 16M {session} - <> pipe"));
    lab.host.run("head -c 6M data > pipe");
    lio.drop_sessions();
    lab.host.run("tail -c 10M data > pipe; rm data");
    assert_eq!(write.wait().status, 1);
    assert_contains(&write.stderr(), "may have lost writes");
    assert_eq!(lio.hash(), hash);
    // One before the first write, and one for the writes that the drop left unanswered.
    assert_eq!(lio.resets(), resets + 2);
}

/// The initiator runs in a second guest, as an ordinary user, on the kernel's VFIO.
pub fn from_vfio(lab: &Lab) {
    let fabric = lab.fabric_without_capture("--no-sm");
    let linux = under_opensm(lab, &fabric);
    let lio = Lio::start(&linux, "mlx5_0", 16);
    let guest = lab.guest("user").iommu().adapter(&fabric.device("user")).boot();
    let pci = give_to_user(&guest, 0);
    let target = guest.until(&format!("as-user ferrib srp discover --device {pci} | grep ."));
    let session = format!("--device {pci} --target {}", target.trim());

    let id = guest.run(&format!("as-user ferrib srp id --device {pci}"));
    assert_contains(
        &guest.fails(&format!("as-user srp_initiator {session}")),
        &format!("Add {}", id.trim()),
    );
    lio.allow(&id);
    linux.run("cp /tmp/disk image; chmod a+r image");
    let report = guest.run(&format!("as-user srp_initiator {session} --image image; rm image"));
    assert_contains(&report, "read 16777216 bytes");
    assert_contains(&report, "they match the file");
    lio.exchange(|script| guest.run(script), "as-user ferrib", &session);
}

/// LIO on Soft-RoCE, and the options that log in to it.
fn session_over_rxe<'a>(
    lab: &Lab,
    guest: &'a Guest,
    device: &str,
    ip: &str,
    mebibytes: u32,
) -> (Lio<'a>, String) {
    let lio = Lio::start(guest, "rxe0", mebibytes);
    lio.allow(&lab.host.run(&format!("ferrib srp id --device {device}")));
    let session = format!("--device {device} --target {}", lio.at(ip));
    (lio, session)
}

pub fn over_rxe(lab: &Lab, subnet: Subnet) {
    let (_fabric, guest, device) = roce(lab, subnet, "");
    let (lio, session) = session_over_rxe(lab, &guest, &device, subnet.0, 8);
    lio.exchange(|script| lab.host.run(script), "ferrib", &session);
    small_writes(lab, &lio, &format!("{session} --immediate-data"));
}

/// Each write is one command, so that no RDMA read follows a response that is still under way.
///
/// The ACK of a repeated response has the PSN at which the latest read ends. If rxe lacks just that
/// packet of the read, it takes the ACK for it, and completes the read without the data.
pub fn under_loss_and_duplicates(lab: &Lab) {
    let (_fabric, guest, device) = roce(lab, IPV4, FAULTS_IN_ORDER);
    let (lio, session) = session_over_rxe(lab, &guest, &device, IPV4.0, 2);
    lab.host.run(&format!("ferrib srp read {session} expected"));
    assert_eq!(lab.host.run("sha256sum < expected"), lio.hash());
    for part in 0..4 {
        lab.host.run(&format!(
            "head -c 128K /dev/urandom > part; dd if=part of=expected bs=128K seek={part} conv=notrunc
             ferrib srp write --force --offset $(({part} << 17)) {session} part"
        ));
    }
    assert_eq!(lab.host.run("sha256sum < expected"), lio.hash());
}

/// LIO makes no RDMA reads here, since the writes travel inside their commands.
///
/// rxe's reads cannot take reordering: see [`FAULTS_IN_ORDER`].
pub fn under_all_faults(lab: &Lab) {
    let (fabric, guest, device) = roce(lab, IPV4, FAULTS);
    let (lio, session) = session_over_rxe(lab, &guest, &device, IPV4.0, 2);
    assert_eq!(lab.host.run(&format!("ferrib srp read {session} - | sha256sum")), lio.hash());
    small_writes(lab, &lio, &format!("{session} --immediate-data"));
    fabric.stop();
    let opcodes = format!("tshark -r {} -T fields -e infiniband.bth.opcode", fabric.capture());
    let opcodes = lab.host.run(&opcodes);
    let has = |opcode| opcodes.lines().any(|line| line == opcode);
    assert!(has(RC_SEND_ONLY) && !has(RC_READ_REQUEST));
}
