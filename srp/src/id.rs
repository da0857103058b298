//! The name by which a target knows an initiator.

use std::fmt;
use std::str::FromStr;

use ferrib_verbs::Port;
use ferrib_wire::{Guid, ParseError, escape};

use crate::{Error, TargetAddress};

/// An initiator port's identifier, as a target's ACL holds it: an extension, then a port GUID.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct InitiatorId(u128);

impl InitiatorId {
    /// Joins a target string's `initiator_ext`, which is usually zero, and a port's GUID.
    pub const fn new(extension: u64, port: Guid) -> Self {
        Self((extension as u128) << 64 | port.0 as u128)
    }

    /// The ID that `port` logs in with, unless a target string says otherwise.
    pub fn of(port: &Port) -> Result<Self, Error> {
        Ok(Self::new(0, port.attributes()?.guid))
    }

    /// The ID that `port` logs in to `target` with.
    pub fn for_target(port: &Port, target: &TargetAddress) -> Result<Self, Error> {
        Ok(target.initiator_id(port.attributes()?.guid, port.device().attributes().node_guid))
    }

    pub(crate) const fn without_extension(self) -> Self {
        Self::new(0, Guid(self.0 as u64))
    }

    pub(crate) const fn from_bytes(bytes: [u8; 16]) -> Self {
        Self(u128::from_be_bytes(bytes))
    }

    pub(crate) const fn to_bytes(self) -> [u8; 16] {
        self.0.to_be_bytes()
    }

    /// The lower half, as LIO writes a port GUID.
    pub(crate) fn guid_acl_name(self) -> String {
        [48, 32, 16, 0].map(|shift| format!("{:04x}", (self.0 >> shift) as u16)).join(":")
    }
}

impl FromStr for InitiatorId {
    type Err = ParseError;

    /// Takes 32 hexadecimal digits, or the 16 of a port GUID, with or without `0x` and colons.
    fn from_str(text: &str) -> Result<Self, ParseError> {
        let lower = text.trim().to_ascii_lowercase();
        let digits = lower.trim_start_matches("ib.").trim_start_matches("0x").replace(':', "");
        let whole =
            matches!(digits.len(), 16 | 32) && digits.bytes().all(|b| b.is_ascii_hexdigit());
        let id = u128::from_str_radix(&digits, 16).ok().filter(|_| whole);
        id.map(Self).ok_or_else(|| {
            let expected = "an initiator ID of 32 hexadecimal digits, as `ferrib srp id` prints";
            ParseError::Text { text: escape(text.as_bytes()), expected }
        })
    }
}

impl fmt::Display for InitiatorId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#034x}", self.0)
    }
}

impl fmt::Debug for InitiatorId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "InitiatorId({self})")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_id_is_read_as_each_tool_prints_it() {
        let id = InitiatorId::new(0, Guid(0x0002_c903_0000_1234));
        assert_eq!(id.to_string(), "0x00000000000000000002c90300001234");
        assert_eq!(id.guid_acl_name(), "0002:c903:0000:1234");
        for text in [&id.to_string(), &id.guid_acl_name(), "ib.00000000000000000002C90300001234\n"]
        {
            assert_eq!(text.parse(), Ok(id));
        }
        assert!("0x1234".parse::<InitiatorId>().is_err());
    }
}
