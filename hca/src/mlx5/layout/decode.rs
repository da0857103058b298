//! Commands and replies as named fields, for logs and comparisons.

use std::fmt;

use super::*;

/// The name and value of every field that is not zero.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Fields(pub Vec<(String, String)>);

impl Fields {
    fn add(&mut self, description: &Description, bytes: &[u8]) {
        let leaves = description.leaves().into_iter();
        let shown = leaves.filter(|leaf| !["opcode", "capability"].contains(&leaf.path.as_str()));
        self.0.extend(shown.filter_map(|leaf| leaf.show(bytes).map(|value| (leaf.path, value))));
        if let Some(bit) = description.first_undeclared_bit(bytes) {
            self.0.push((format!("{}.other", description.name), format!("bit {bit:#x}")));
        }
    }
}

impl fmt::Display for Fields {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|(name, value)| write!(f, " {name}={value}"))
    }
}

/// The fields of a command.
pub fn request(request: &[u8]) -> Fields {
    let info = Opcode::of(request).info();
    decode(info.map_or(CommandHeader::DESCRIPTION, |info| info.request), request, request)
}

/// The fields of the reply to a command.
pub fn reply(request: &[u8], reply: &[u8]) -> Fields {
    let info = Opcode::of(request).info();
    decode(info.map_or(StatusOut::DESCRIPTION, |info| info.reply), request, reply)
}

fn decode(description: &Description, request: &[u8], bytes: &[u8]) -> Fields {
    let mut fields = Fields::default();
    fields.add(description, bytes);
    match (contents(request), bytes.get(COMMAND_INLINE_LEN..)) {
        (Some(contents), Some(rest)) => fields.add(contents, rest),
        _ if bytes.len() > description.len => {
            fields.0.push(("list_bytes".into(), (bytes.len() - description.len).to_string()));
        }
        _ => {}
    }
    fields
}

/// The structure that follows the header, in commands that carry one of several.
fn contents(request: &[u8]) -> Option<&'static Description> {
    match Opcode::of(request) {
        Opcode::ACCESS_REG => {
            let id = AccessRegisterIn::parse(request).register_id();
            REGISTERS.iter().find(|register| register.0 == id).map(|register| register.1)
        }
        Opcode::QUERY_HCA_CAP | Opcode::SET_HCA_CAP => {
            match CommandHeader::parse(request).op_mod() >> 1 {
                capability_type::GENERAL => Some(CmdHcaCap::DESCRIPTION),
                capability_type::ETHERNET => Some(EthernetCaps::DESCRIPTION),
                capability_type::ATOMIC => Some(AtomicCaps::DESCRIPTION),
                capability_type::ROCE => Some(RoceCap::DESCRIPTION),
                _ => None,
            }
        }
        _ => None,
    }
}

impl Description {
    /// The field with this name. In a constant, a wrong name stops the build.
    pub const fn field(&self, name: &str) -> &'static Field {
        let mut at = 0;
        while !self.fields[at].name.eq_ignore_ascii_case(name) {
            at += 1;
        }
        &self.fields[at]
    }
}
