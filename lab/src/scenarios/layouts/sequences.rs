//! The order of our commands, against the order of Linux's.
//!
//! A program decides how its objects' commands interleave, so a log is cut into sequences whose order
//! is the driver's alone:
//!
//! | Sequence | Its commands |
//! |---|---|
//! | `boot` | All before the first object |
//! | `event queues` | The creation and destruction of each |
//! | `running` | Those that name no object, but for queries, which change nothing |
//! | `teardown` | All from TEARDOWN_HCA on |
//! | The command that created an object | All that name the object |

use std::collections::{BTreeMap, BTreeSet};

use ferrib_hca::mlx5::layout::decode::{self, Fields};
use ferrib_hca::mlx5::layout::{CommandHeader, Layout, Opcode};

use super::commands::{Command, Exchange};

/// The fields by which commands and replies name an object.
const NUMBERS: [&str; 9] =
    ["uar", "eq_number", "pd", "mkey_index", "cqn", "rmpn", "qpn", "xrcd", "xrc_srqn"];

const READ_REGISTER: u16 = 1;

type Sequence = Vec<String>;

/// A run of commands in one of Linux's sequences, and what we send in its place.
#[derive(Clone, Copy)]
pub struct Substitution {
    pub sequence: &'static str,
    pub linux: &'static [&'static str],
    pub ours: &'static [&'static str],
    pub reason: &'static str,
}

impl Substitution {
    /// Returns whether it changed anything.
    fn apply(&self, steps: &mut Sequence) -> bool {
        let is_at = |&at: &usize| steps[at..].iter().take(self.linux.len()).eq(self.linux);
        let Some(at) = (0..=steps.len()).find(is_at) else { return false };
        steps.splice(at..at + self.linux.len(), self.ours.iter().map(|step| step.to_string()));
        self.linux != self.ours
    }
}

/// One life of a driver.
#[derive(Default)]
struct Sequences {
    of_function: BTreeMap<&'static str, Sequence>,
    /// The command that created each object, and all that have named it.
    of_objects: Vec<(String, Sequence)>,
}

impl Sequences {
    fn new(log: &[Exchange]) -> Self {
        let mut this = Self::default();
        let mut alive = BTreeMap::new();
        let mut phase = "boot";
        for Exchange { request, reply } in log {
            let opcode = Opcode::of(request);
            let name = opcode.to_string();
            let kind = Command::new(request).kind;
            if let Some(created) = creation(&name, &decode::reply(request, reply)) {
                alive.insert(created, this.of_objects.len());
                this.of_objects.push((kind.clone(), vec![name]));
                if opcode == Opcode::CREATE_EQ {
                    this.push("event queues", kind);
                }
                phase = "running";
                continue;
            }
            if opcode == Opcode::TEARDOWN_HCA {
                phase = "teardown";
            }
            match object(&decode::request(request)).and_then(|named| alive.get(&named)) {
                Some(&index) => {
                    let (creator, steps) = &mut this.of_objects[index];
                    steps.push(name);
                    // Each driver also has CQs of its own, which it leaves as they are.
                    if opcode == Opcode::MODIFY_CQ {
                        creator.push_str(", moderated");
                    }
                    if opcode == Opcode::DESTROY_EQ {
                        let step = creator.replace("CREATE", "DESTROY");
                        this.push("event queues", step);
                    }
                }
                None if phase == "running" && is_query(request) => {}
                None => this.push(phase, kind),
            }
        }
        this
    }

    fn push(&mut self, sequence: &'static str, step: String) {
        let steps = self.of_function.entry(sequence).or_default();
        // How many pages one command carries is up to the driver.
        if !(step.starts_with("MANAGE_PAGES") && steps.last() == Some(&step)) {
            steps.push(step);
        }
    }

    fn all(&self) -> impl Iterator<Item = (&str, &Sequence)> {
        let of_function = self.of_function.iter().map(|(name, steps)| (*name, steps));
        of_function.chain(self.of_objects.iter().map(|(name, steps)| (name.as_str(), steps)))
    }

    fn named(&self, name: &str) -> Vec<&Sequence> {
        self.all().filter(|(other, _)| *other == name).map(|(_, steps)| steps).collect()
    }
}

fn object(fields: &Fields) -> Option<(String, String)> {
    fields.0.iter().find(|(name, _)| NUMBERS.contains(&name.as_str())).cloned()
}

fn creation(command: &str, reply: &Fields) -> Option<(String, String)> {
    object(reply).filter(|_| command.starts_with("CREATE_") || command.starts_with("ALLOC_"))
}

pub fn is_query(request: &[u8]) -> bool {
    match Opcode::of(request) {
        Opcode::ACCESS_REG => CommandHeader::parse(request).op_mod() == READ_REGISTER,
        // Both drivers use it here only for SubnGet.
        Opcode::MAD_IFC => true,
        opcode => opcode.to_string().starts_with("QUERY_"),
    }
}

/// What `allowed` does not explain, and what it lists in vain. Each pair is Linux's log and ours.
pub fn differences(
    logs: &[(Vec<Exchange>, Vec<Exchange>)],
    allowed: &[Substitution],
) -> Vec<String> {
    let mut found = BTreeSet::new();
    let mut used = BTreeSet::new();
    for (linux, ours) in logs {
        let linux = Sequences::new(linux);
        let ours = Sequences::new(ours);
        let names = BTreeSet::from_iter(linux.all().chain(ours.all()).map(|(name, _)| name));
        for name in names {
            // The kernel has objects of its own. That of `life.c` is the one that goes through most.
            let longest = linux.named(name).into_iter().max_by_key(|steps| steps.len());
            let mut expected = longest.cloned().unwrap_or_default();
            for (row, substitution) in allowed.iter().enumerate() {
                if substitution.sequence == name && substitution.apply(&mut expected) {
                    used.insert(row);
                }
            }
            let none = Sequence::new();
            let mut sent = ours.named(name);
            if sent.is_empty() {
                sent.push(&none);
            }
            for steps in sent.into_iter().filter(|steps| **steps != expected) {
                found.insert(format!("{name}:\n  we send  {steps:?}\n  expected {expected:?}"));
            }
        }
    }
    for (row, Substitution { sequence, linux, reason, .. }) in allowed.iter().enumerate() {
        if !used.contains(&row) {
            found.insert(format!("{sequence}: {linux:?} is listed in vain ({reason})"));
        }
    }
    Vec::from_iter(found)
}

#[cfg(test)]
mod tests {
    use ferrib_sim::{LinkLayer, Profile};

    use super::super::life;
    use super::*;

    /// Our own life stands in for Linux's.
    fn log() -> Vec<Exchange> {
        Exchange::all(life::commands(Profile::default(), LinkLayer::InfiniBand))
    }

    fn position(log: &[Exchange], opcode: Opcode) -> usize {
        log.iter().position(|it| Opcode::of(&it.request) == opcode).expect("such a command")
    }

    fn report(linux: &[Exchange], ours: &[Exchange], allowed: &[Substitution]) -> String {
        differences(&[(linux.to_vec(), ours.to_vec())], allowed).join("\n")
    }

    #[test]
    fn a_missing_or_an_extra_command_is_found_in_its_sequence() {
        let whole = log();
        assert_eq!(report(&whole, &whole, &[]), "");
        for (opcode, sequence) in [
            (Opcode::SET_ISSI, "boot:"),
            (Opcode::QUERY_HCA_CAP, "boot:"),
            (Opcode::DESTROY_EQ, "event queues:"),
            (Opcode::MODIFY_RMP, "CREATE_RMP:"),
            (Opcode::QP_2ERR, "CREATE_QP:"),
            (Opcode::DETACH_FROM_MCG, "CREATE_QP qpc.st=0x2:"),
            (Opcode::DISABLE_HCA, "teardown:"),
        ] {
            let mut cut = whole.clone();
            cut.remove(position(&whole, opcode));
            for found in [report(&whole, &cut, &[]), report(&cut, &whole, &[])] {
                assert!(found.contains(sequence), "{opcode}: {found}");
            }
        }
    }

    #[test]
    fn one_object_of_several_that_is_never_destroyed_is_found() {
        let whole = log();
        let mut cut = whole.clone();
        cut.remove(position(&whole, Opcode::DEALLOC_PD));
        assert!(report(&whole, &cut, &[]).starts_with("ALLOC_PD:"));
    }

    #[test]
    fn two_commands_in_the_wrong_order_are_found() {
        let linux = log();
        for (opcode, sequence) in [
            (Opcode::SET_ISSI, "boot:"),
            (Opcode::CREATE_EQ, "event queues:"),
            (Opcode::QP_2ERR, "CREATE_QP:"),
            (Opcode::TEARDOWN_HCA, "running:"),
        ] {
            let mut ours = linux.clone();
            let at = position(&linux, opcode);
            ours.swap(at, at + 1);
            let found = report(&linux, &ours, &[]);
            assert!(found.contains(sequence), "{opcode}: {found}");
        }
    }

    #[test]
    fn a_listed_difference_passes_only_while_it_exists() {
        let allowed = [Substitution {
            sequence: "boot",
            linux: &["QUERY_ISSI", "SET_ISSI"],
            ours: &["QUERY_ISSI"],
            reason: "a test",
        }];
        let whole = log();
        let mut cut = whole.clone();
        cut.remove(position(&whole, Opcode::SET_ISSI));
        assert_eq!(report(&whole, &cut, &allowed), "");
        assert!(report(&whole, &whole, &allowed).contains("we send"));
        assert!(report(&cut, &cut, &allowed).contains("listed in vain"));
    }
}
