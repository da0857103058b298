//! Each of our commands, field by field, against the closest that Linux sent to the same model.

use std::collections::{BTreeMap, BTreeSet};

use ferrib_hca::mlx5::layout::{Opcode, decode};
use ferrib_lab::{Guest, Lab};
use ferrib_sim::Profile;
use ferrib_sim::internal::ProfileExt;

use super::differences::{ALLOWED, CHOSEN};
use super::life;

/// Commands are comparable if they agree in their opcode and in these.
const DISTINGUISHING: [&str; 7] = [
    "op_mod",
    "register_id",
    "qpc.st",
    "qpc.rq_type",
    "qpc.deth_sqpn",
    "memory_key_mkey_entry.free",
    "event_bitmask",
];

/// A target that does not exist. Linux makes its queue pair and its free keys before it finds out.
const NO_TARGET: &str = "id_ext=1,ioc_guid=1,dgid=fe800000000000000000000000000007,pkey=ffff,service_id=1,queue_size=2,ch_count=1";

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Command {
    kind: String,
    fields: BTreeMap<String, String>,
}

impl Command {
    fn new(bytes: &[u8]) -> Self {
        let mut fields: BTreeMap<_, _> = decode::request(bytes).0.into_iter().collect();
        let is_chosen =
            |name: &str| CHOSEN.iter().any(|chosen| name.rsplit('.').next() == Some(chosen));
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

    /// The row of [`ALLOWED`] that explains a difference in this field, or the whole command.
    fn excuse(&self, field: Option<&str>) -> Option<(usize, String)> {
        let wanted = field.map_or("sent".into(), |field| format!("{field}={}", self.value(field)));
        let row = ALLOWED.iter().position(|(kind, fields, _)| {
            self.kind.starts_with(kind) && fields.contains(&wanted.as_str())
        });
        Some((row?, wanted))
    }
}

fn parse_log(log: &str) -> BTreeSet<Command> {
    let requests: BTreeSet<_> = log.lines().filter_map(|line| line.split('\t').nth(1)).collect();
    let byte = |hex: &str, at| u8::from_str_radix(&hex[at..at + 2], 16).expect("hexadecimal");
    let bytes = |hex: &str| (0..hex.len()).step_by(2).map(|at| byte(hex, at)).collect::<Vec<_>>();
    requests.into_iter().map(|hex| Command::new(&bytes(hex))).collect()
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
    let guest = linux(lab, ["", "--ib-virt --capability umr_modify_entity_size_disabled=1"]);
    judge(&(guest.commands(0) + &guest.commands(1)));
}

fn judge(log: &str) {
    let linux = parse_log(log);
    let profiles = [
        Profile::default(),
        Profile::default().ib_virt(true).capability("umr_modify_entity_size_disabled", 1),
    ];
    let ours = profiles.into_iter().flat_map(life::commands).map(|bytes| Command::new(&bytes));
    let ours: BTreeSet<_> = ours.collect();

    let (mut unexplained, mut used) = (BTreeSet::new(), BTreeSet::new());
    for command in &ours {
        let comparable = linux.iter().filter(|theirs| theirs.kind == command.kind);
        let distance = |theirs: &&Command| {
            let differences = command.differences(theirs);
            (
                differences.iter().filter(|field| command.excuse(Some(field)).is_none()).count(),
                differences.len(),
            )
        };
        let Some(theirs) = comparable.min_by_key(distance) else {
            match command.excuse(None) {
                Some(excuse) => used.insert(excuse),
                None => unexplained.insert(format!("{}: Linux never sends it", command.kind)),
            };
            continue;
        };
        for field in command.differences(theirs) {
            let (kind, we, linux) = (&command.kind, command.value(field), theirs.value(field));
            match command.excuse(Some(field)) {
                Some(excuse) => used.insert(excuse),
                None => {
                    unexplained.insert(format!("{kind}: {field} is {we}, and in Linux {linux}"))
                }
            };
        }
    }
    for (row, (kind, fields, _)) in ALLOWED.iter().enumerate() {
        let stale = fields.iter().filter(|field| !used.contains(&(row, field.to_string())));
        unexplained
            .extend(stale.map(|field| format!("{kind}: {field} is listed, but is the same")));
    }
    assert!(
        unexplained.is_empty(),
        "differences from Linux:\n{}",
        Vec::from_iter(unexplained).join("\n")
    );
    println!("{} distinct commands agree but for {} listed fields", ours.len(), used.len());
}
