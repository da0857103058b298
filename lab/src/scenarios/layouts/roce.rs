//! Our commands on an Ethernet port, against those of mlx5e and mlx5_ib together.

use std::collections::BTreeSet;

use ferrib_lab::Lab;
use ferrib_sim::internal::ProfileExt;
use ferrib_sim::{LinkLayer, Profile};

use super::assert_none;
use super::commands::{Command, Exchange, field_differences};
use super::differences::SEQUENCES;
use super::life::{self, NODE, OWN_IPS, PEER_IP, PEER_MAC, VLAN};
use super::roce_differences::{ALLOWED, ORDER};
use super::sequences;

/// Parts of the names of the commands that set a port up.
const OF_PORT: &str = "ACCESS_REG VPORT ROCE TRANSPORT _TI _RQ _SQ FLOW Q_COUNTER";

pub fn compare(lab: &Lab) {
    lab.compile_for_guests("life", include_str!("life.c"), "");
    let fabric = lab.fabric("--link ethernet");
    // Without fast registration, Linux too puts a key's pages in the command that creates it.
    let adapter = format!("{} --capability umr_modify_entity_size_disabled=1", fabric.device(NODE));
    let guest = lab.guest("a").adapter(&adapter).kernel("ipv6.disable_ipv6=1").boot();
    let [own, tagged] = OWN_IPS;
    guest.bring_up(&format!("{own}/24"));
    let has_gid = |index| {
        guest.until(&format!("grep ffff /sys/class/infiniband/mlx5_0/ports/1/gids/{index}"))
    };
    has_gid(1);
    guest.run(&format!(
        "modprobe 8021q; ip link add link eth0 name vlan up type vlan id {VLAN}
         ip address add {tagged}/24 dev vlan; ip neighbour add {PEER_IP} lladdr {PEER_MAC} dev eth0"
    ));
    has_gid(2);
    guest.run("/share/life mlx5_0; ip link delete vlan; rmmod mlx5_ib mlx5_core");

    let linux: Vec<_> = guest.commands_after_unloads(0, 1).lines().map(Exchange::parse).collect();
    let profile = Profile::default().capability("umr_modify_entity_size_disabled", 1);
    let logs = [(linux, Exchange::all(life::commands(profile, LinkLayer::Ethernet)))];
    let steps = logs.each_ref().map(|(linux, ours)| (first_uses(linux), first_uses(ours)));
    let order = sequences::differences(&steps, &[SEQUENCES, ORDER].concat());
    assert_none(&[order, field_differences(&logs, ALLOWED)].concat());
}

/// The log with only the first of each of Ethernet's commands, and none of a running port's queries.
///
/// mlx5e has dozens of each object, and rewrites the vport's lists whenever its interface changes.
fn first_uses(log: &[Exchange]) -> Vec<Exchange> {
    let mut seen = BTreeSet::new();
    let is_kept = |exchange: &&Exchange| {
        let kind = Command::new(&exchange.request).kind;
        let is_of_port = OF_PORT.split(' ').any(|part| kind.contains(part));
        let is_late_query = seen.contains("INIT_HCA") && sequences::is_query(&exchange.request);
        let is_first = seen.insert(kind);
        !is_of_port || (is_first && !is_late_query)
    };
    log.iter().filter(is_kept).cloned().collect()
}
