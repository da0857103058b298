//! What the scenarios against Linux's Soft-RoCE share.

use ferrib_lab::{Fabric, Guest, Lab};

/// Linux's address, ours, and the length of their prefix.
pub type Subnet = (&'static str, &'static str, u8);

pub const IPV4: Subnet = ("192.0.2.1", "192.0.2.2", 24);
pub const IPV6: Subnet = ("2001:db8::1", "2001:db8::2", 64);
pub const FAULTS: &str = "--loss 0.02 --duplicate 0.02 --reorder 0.02 --seed 1";
/// The faults under which Linux can make RDMA reads.
///
/// Reordering can put an old ACK between two responses to a read. rxe then forgets that it is in
/// mid-read, warns, and ends the connection, whoever its peer is.
pub const FAULTS_IN_ORDER: &str = "--loss 0.02 --duplicate 0.02 --seed 1";

/// A guest with Soft-RoCE on an Ethernet fabric, and the name of our device there.
pub fn roce(lab: &Lab, (theirs, ours, prefix): Subnet, faults: &str) -> (Fabric, Guest, String) {
    let fabric = lab.fabric(&format!("--link ethernet --uplink {} {faults}", lab.uplink()));
    let guest = lab.guest("linux").rxe(&format!("{theirs}/{prefix}")).boot();
    let device = format!("{},ip={ours}/{prefix}", fabric.device("ours"));
    (fabric, guest, device)
}

/// Has Linux learn our MAC address. Its RDMA CM waits only a second or two for that.
#[track_caller]
pub fn resolve_neighbour(linux: &Guest, ours: &str) {
    linux.until(&format!("ping -c 1 -W 2 {ours}"));
}
