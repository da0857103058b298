//! The name by which a target knows an initiator.

use std::fmt;
use std::net::Ipv6Addr;
use std::str::FromStr;

use ferrib_verbs::Port;
use ferrib_wire::internal::escape;
use ferrib_wire::{Gid, Guid, ParseError};

use crate::{Error, TargetAddress};

/// The upper half of a GID, unless the subnet manager has set another.
const DEFAULT_PREFIX: u64 = 0xfe80 << 48;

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

    pub(crate) const fn extension(self) -> u64 {
        (self.0 >> 64) as u64
    }

    pub(crate) const fn port(self) -> Guid {
        Guid(self.0 as u64)
    }

    pub(crate) const fn without_extension(self) -> Self {
        Self::new(0, self.port())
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

    /// Takes an ID of 32 hexadecimal digits, a port's GUID or its GID, as any tool prints them.
    ///
    /// A GUID, and a GID with the default prefix, yield the ID whose extension is zero.
    fn from_str(text: &str) -> Result<Self, ParseError> {
        let refuse = |expected| ParseError::Text { text: escape(text.as_bytes()), expected };
        let lower = text.trim().to_ascii_lowercase();
        let bare = lower.strip_prefix("ib.").unwrap_or(&lower);
        let id =
            parse_whole(bare).or_else(|| Some(parse_guid(bare).or(parse_guid(text))?.0.into()));
        let id = id.ok_or_else(|| {
            refuse("an initiator ID as `ferrib srp id` prints it, or a port's GUID or GID")
        })?;
        if Ipv6Addr::from(id).to_ipv4_mapped().is_some() || id as u64 == 0 {
            return Err(refuse(
                "an initiator ID or a GID that ends in a port's GUID (`ferrib srp id` and `ibstat` \
                 print those; an IP address names no initiator)",
            ));
        }
        let id = Self(id);
        Ok(if id.extension() == DEFAULT_PREFIX { id.without_extension() } else { id })
    }
}

fn parse_whole(text: &str) -> Option<u128> {
    // Older kernels log the two halves as numbers.
    if let Some((extension, guid)) = text.split_once(":0x") {
        let half = |digits| u64::from_str_radix(digits, 16).ok();
        return Some(InitiatorId::new(half(extension.strip_prefix("0x")?)?, Guid(half(guid)?)).0);
    }
    text.parse().ok().map(|gid: Gid| u128::from_be_bytes(gid.0))
}

/// Tools may drop a GUID's leading zeros, but what is left has a vendor's number in it.
fn parse_guid(text: &str) -> Option<Guid> {
    let guid: Guid = text.parse().ok()?;
    let digits = text.replace(':', "");
    let count = digits.split(|it: char| !it.is_ascii_hexdigit()).map(str::len).max()?;
    (count == 16 || count < 16 && guid.0 >> 40 != 0).then_some(guid)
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
        for text in [
            &id.to_string(),
            &id.guid_acl_name(),
            "ib.00000000000000000002C90300001234\n",
            "0000:0000:0000:0000:0002:c903:0000:1234",
            "0x0:0x2c90300001234",
            "0x0002c90300001234",
            "0x2c90300001234",
            "fe80:0000:0000:0000:0002:c903:0000:1234",
            "fe80::2:c903:0:1234",
            "0xfe800000000000000002c90300001234",
            "ib.fe800000000000000002c90300001234",
        ] {
            assert_eq!(text.parse(), Ok(id), "{text}");
        }
    }

    #[test]
    fn an_extension_is_kept() {
        let id = InitiatorId::new(0x248a_0703_0000_0001, Guid(0x0002_c903_0000_1234));
        for text in [&id.to_string(), "248a:0703:0000:0001:0002:c903:0000:1234"] {
            assert_eq!(text.parse(), Ok(id));
        }
    }

    #[test]
    fn what_could_admit_nobody_is_refused() {
        let cut = "0x00000000000000000002c9030000123";
        for text in ["", "0x1234", cut, "fe80::", "192.0.2.1", "::ffff:192.0.2.1"] {
            assert!(text.parse::<InitiatorId>().is_err(), "{text}");
        }
    }
}
