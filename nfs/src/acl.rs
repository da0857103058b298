//! Access control lists (RFC 8881, section 6).

use crate::Cause;
use crate::attributes::{emit_bitmap, parse_bitmap};
use crate::xdr::{Emit, Parser, require};

/// The bit of the attribute `acl`.
pub const ACL: u64 = 1 << 12;

const ALLOW: u32 = 0;
const DENY: u32 = 1;
const IDENTIFIER_GROUP: u32 = 0x40;
const OWNER: &[u8] = b"OWNER@";
const GROUP: &[u8] = b"GROUP@";
const EVERYONE: &[u8] = b"EVERYONE@";

/// Who may do what with a file, to be given to another file of the same server.
///
/// It says all that the permissions of a mode do, and may say more. Where it does, the mode's
/// bits for the group are only an upper bound, so copying the mode alone gives away rights.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Acl(Vec<Ace>);

#[derive(Clone, Debug, PartialEq, Eq)]
struct Ace {
    kind: u32,
    flags: u32,
    access: u32,
    who: Vec<u8>,
}

impl Acl {
    /// Whether it speaks of anyone but the file's owner, its group and everyone.
    pub fn has_named_entries(&self) -> bool {
        self.0.iter().any(|ace| ![OWNER, GROUP, EVERYONE].contains(&&ace.who[..]))
    }

    /// The list for a file that belongs to another group, by which nobody gains a right.
    ///
    /// What the file's group was allowed is dropped, and what it was denied is denied to everyone.
    #[must_use]
    pub fn for_another_group(mut self) -> Self {
        self.0.retain(|ace| !(ace.who == GROUP && ace.kind == ALLOW));
        for ace in self.0.iter_mut().filter(|ace| ace.who == GROUP && ace.kind == DENY) {
            ace.who = EVERYONE.into();
            ace.flags &= !IDENTIFIER_GROUP;
        }
        self
    }

    /// A `fattr4` that sets it.
    pub(crate) fn emit(&self, out: &mut Vec<u8>) {
        let mut value = Vec::new();
        value.u32(self.0.len() as u32);
        for Ace { kind, flags, access, who } in &self.0 {
            value.words(&[*kind, *flags, *access]).opaque(who);
        }
        emit_bitmap(out, ACL);
        out.opaque(&value);
    }

    /// Reads a `fattr4`. A server that keeps no list for a file leaves it out, or gives an empty one.
    pub(crate) fn parse(parser: &mut Parser<'_>) -> Result<Option<Self>, Cause> {
        let present = parse_bitmap(parser)?;
        require(present & !ACL == 0, "it has an attribute that was not asked for")?;
        let value = &mut Parser(parser.opaque()?);
        let count = if present == ACL { value.u32()? } else { 0 };
        let mut aces = Vec::new();
        for _ in 0..count {
            let (kind, flags, access) = (value.u32()?, value.u32()?, value.u32()?);
            aces.push(Ace { kind, flags, access, who: value.opaque()?.into() });
        }
        Ok((count > 0).then_some(Self(aces)))
    }
}
