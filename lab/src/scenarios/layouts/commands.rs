//! Each of our commands, field by field, against the closest that Linux sent to the same model.

use std::collections::{BTreeMap, BTreeSet};

use ferrib_hca::mlx5::layout::{Opcode, decode};
use ferrib_lab::{Guest, Lab};
use ferrib_sim::internal::{CommandRecord, ProfileExt};
use ferrib_sim::{LinkLayer, Profile};

use super::differences::{ALLOWED, Allowance, CHOSEN, SEQUENCES};
use super::{assert_none, from_hex, life, sequences};

/// Commands are comparable if they agree in their opcode and in these.
const DISTINGUISHING: [&str; 12] = [
    "op_mod",
    "register_id",
    "qpc.st",
    "qpc.rq_type",
    "qpc.deth_sqpn",
    "memory_key_mkey_entry.free",
    "event_bitmask",
    "field_select.roce_en",
    "field_select.mtu",
    "field_select.promisc",
    "field_select.addresses_list",
    "nic_vport_context.allowed_list_type",
];

/// A target that does not exist. Linux makes its queue pair and its free keys before it finds out.
const NO_TARGET: &str = "id_ext=1,ioc_guid=1,dgid=fe800000000000000000000000000007,pkey=ffff,service_id=1,queue_size=2,ch_count=1";

/// A command and its answer.
#[derive(Clone)]
pub struct Exchange {
    pub request: Vec<u8>,
    pub reply: Vec<u8>,
}

impl Exchange {
    pub fn all(records: Vec<CommandRecord>) -> Vec<Self> {
        records.into_iter().map(|it| Self { request: it.input, reply: it.output }).collect()
    }

    pub fn parse(line: &str) -> Self {
        let column = |index| from_hex(line.split('\t').nth(index).expect("three columns"));
        Self { request: column(1), reply: column(2) }
    }
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct Command {
    pub kind: String,
    fields: BTreeMap<String, String>,
}

impl Command {
    pub fn new(bytes: &[u8]) -> Self {
        let mut fields: BTreeMap<_, _> = decode::request(bytes).0.into_iter().collect();
        // A kernel has joined a varying number of groups by the time that it writes their list.
        let lists_groups =
            fields.get("nic_vport_context.allowed_list_type").is_some_and(|it| it == "0x1");
        let is_chosen = |name: &str| {
            let name = name.rsplit('.').next().unwrap_or(name);
            CHOSEN.contains(&name)
                || (lists_groups && ["allowed_list_size", "list_bytes"].contains(&name))
        };
        fields
            .iter_mut()
            .filter(|(name, _)| is_chosen(name))
            .for_each(|(_, value)| *value = "set".into());
        let traits = DISTINGUISHING
            .iter()
            .filter_map(|name| Some(format!(" {name}={}", fields.get(*name)?)));
        Self { kind: format!("{}{}", Opcode::of(bytes), traits.collect::<String>()), fields }
    }

    fn value(&self, name: &str) -> &str {
        self.fields.get(name).map_or("0", String::as_str)
    }

    fn differences<'a>(&'a self, other: &'a Self) -> BTreeSet<&'a str> {
        let names = self.fields.keys().chain(other.fields.keys()).map(String::as_str);
        names.filter(|name| self.value(name) != other.value(name)).collect()
    }

    /// The row of `allowed` that explains a difference in this field, or the whole command.
    fn excuse(&self, allowed: &[Allowance], field: Option<&str>) -> Option<(usize, String)> {
        let wanted = field.map_or("sent".into(), |field| format!("{field}={}", self.value(field)));
        let row = allowed.iter().position(|(kind, fields, _)| {
            self.kind.starts_with(kind) && fields.contains(&wanted.as_str())
        });
        Some((row?, wanted))
    }
}

/// A guest that has loaded, used and unloaded two adapters with these options of `serve-hca`.
fn linux(lab: &Lab, options: [&str; 2]) -> Guest {
    lab.compile_for_guests("life", include_str!("life.c"), "");
    let fabric = lab.fabric("");
    let adapter =
        |index: usize| format!("{} {}", fabric.device(&format!("linux{index}")), options[index]);
    let guest = lab.guest("a").adapter(&adapter(0)).adapter(&adapter(1)).boot();
    guest.run("modprobe mlx5_core prof_sel=1");
    guest.load_mlx5();
    for index in 0..2 {
        guest.wait_active(&format!("mlx5_{index}"));
        guest.run(&format!("/share/life mlx5_{index}; : < /dev/infiniband/issm{index}"));
    }
    ["ib_srp", "FR is not supported"].into_iter().for_each(|expected| lab.allow(expected));
    guest.run("modprobe ib_srp");
    guest.fails(&format!("echo {NO_TARGET} > /sys/class/infiniband_srp/srp-mlx5_0-1/add_target"));
    guest.run("rmmod ib_srp mlx5_ib mlx5_core");
    guest
}

pub fn compare(lab: &Lab) {
    // Without fast registration, Linux too puts a key's pages in the command that creates it.
    // Without indirect keys, ib_srp's free keys are for lists of pages, as ours are.
    let guest = linux(
        lab,
        ["--capability imaicl=0", "--ib-virt --capability umr_modify_entity_size_disabled=1"],
    );
    let profiles = [
        Profile::default().capability("imaicl", 0),
        Profile::default().ib_virt(true).capability("umr_modify_entity_size_disabled", 1),
    ];
    let mut logs = Vec::new();
    for (adapter, profile) in profiles.into_iter().enumerate() {
        let linux = guest.commands_after_unloads(adapter, 1).lines().map(Exchange::parse).collect();
        logs.push((linux, Exchange::all(life::commands(profile, LinkLayer::InfiniBand))));
    }
    assert_none(
        &[sequences::differences(&logs, SEQUENCES), field_differences(&logs, ALLOWED)].concat(),
    );
}

/// What neither `own` nor [`ALLOWED`] explains, and what `own` lists in vain. Each pair is Linux's log and ours.
pub fn field_differences(
    logs: &[(Vec<Exchange>, Vec<Exchange>)],
    own: &[Allowance],
) -> Vec<String> {
    let allowed = &[own, ALLOWED].concat();
    let command = |exchange: &Exchange| Command::new(&exchange.request);
    let linux = BTreeSet::from_iter(logs.iter().flat_map(|(linux, _)| linux).map(command));
    let ours = BTreeSet::from_iter(logs.iter().flat_map(|(_, ours)| ours).map(command));

    let mut unexplained = BTreeSet::new();
    let mut used = BTreeSet::new();
    for command in &ours {
        let comparable = linux.iter().filter(|theirs| theirs.kind == command.kind);
        let distance = |theirs: &&Command| {
            let differences = command.differences(theirs);
            (
                differences
                    .iter()
                    .filter(|field| command.excuse(allowed, Some(field)).is_none())
                    .count(),
                differences.len(),
            )
        };
        let Some(theirs) = comparable.min_by_key(distance) else {
            match command.excuse(allowed, None) {
                Some(excuse) => used.insert(excuse),
                None => unexplained.insert(format!("{}: Linux never sends it", command.kind)),
            };
            continue;
        };
        for field in command.differences(theirs) {
            let (kind, we, linux) = (&command.kind, command.value(field), theirs.value(field));
            match command.excuse(allowed, Some(field)) {
                Some(excuse) => used.insert(excuse),
                None => {
                    unexplained.insert(format!("{kind}: {field} is {we}, and in Linux {linux}"))
                }
            };
        }
    }
    for (row, (kind, fields, _)) in own.iter().enumerate() {
        let stale = fields.iter().filter(|field| !used.contains(&(row, field.to_string())));
        unexplained
            .extend(stale.map(|field| format!("{kind}: {field} is listed, but is the same")));
    }
    Vec::from_iter(unexplained)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_changed_field_and_an_allowance_that_is_not_needed_are_named() {
        let linux = Exchange::all(life::commands(Profile::default(), LinkLayer::InfiniBand));
        let mut ours = linux.clone();
        let set_issi = ours.iter_mut().find(|it| Opcode::of(&it.request) == Opcode::SET_ISSI);
        set_issi.expect("such a command").request[11] = 2;
        let found = field_differences(&[(linux, ours)], ALLOWED);
        for expected in [
            "SET_ISSI: current_issi is 0x2, and in Linux 0x1",
            "RST2INIT_QP: qpc.rlky=0x1 is listed, but is the same",
        ] {
            assert!(found.iter().any(|line| line == expected), "{found:#?}");
        }
    }
}
