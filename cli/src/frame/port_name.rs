//! Another port, as people name one.

use std::net::IpAddr;
use std::str::FromStr;

use ferrib::cm::Ats;
use ferrib::mad::{Address, MadPort};
use ferrib::wire::packet::LinkLayer;
use ferrib::wire::{Gid, Guid, Lid};

use super::Result;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PortName {
    Lid(Lid),
    Guid(Guid),
    /// A GID, or an IP address in the form of one.
    Gid(Gid),
}

impl FromStr for PortName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        let hex = text.strip_prefix("0x").or(text.strip_prefix("0X"));
        let lid = hex.map_or(text.parse(), |digits| u16::from_str_radix(digits, 16)).ok().map(Lid);
        let gid = text.parse::<IpAddr>().map(Gid::from).or(text.parse());
        // Digits alone are a mistyped LID sooner than a GUID, unless there are all sixteen.
        let guid = text.parse().ok().filter(|_| hex.is_some() || text.len() >= 16);
        match (lid, gid, guid) {
            (Some(lid), ..) if lid.is_unicast() => Ok(Self::Lid(lid)),
            (Some(_), ..) => Err("the LID of a port is from 1 to 49151".into()),
            (_, Ok(gid), _) => Ok(Self::Gid(gid)),
            (.., Some(guid)) => Ok(Self::Guid(guid)),
            _ => {
                Err("give a LID (4), a port GUID (0x0002c90300001235), a GID or an IP address"
                    .into())
            }
        }
    }
}

impl PortName {
    /// Where its QP1 is, seen from `port`.
    pub fn address(&self, port: &MadPort) -> Result<Address> {
        let prefix = port.port().gid(0)?.prefix();
        let gid = match *self {
            Self::Gid(gid) if port.port().link_layer() == LinkLayer::Ethernet => {
                return Ok(Address::from_gid(gid));
            }
            Self::Lid(lid) => {
                port.require_infiniband("a LID")?;
                return Ok(Address::from_lid(lid));
            }
            Self::Guid(guid) => {
                port.require_infiniband("looking up a GUID")?;
                Gid::new(prefix, guid)
            }
            Self::Gid(gid) if [prefix, Gid::DEFAULT_PREFIX].contains(&gid.prefix()) => gid,
            Self::Gid(gid) => {
                let ports = Ats::open(port.port())?.resolve(gid.to_ip())?;
                *ports
                    .first()
                    .ok_or_else(|| format!("no port has registered {} with ATS", gid.to_ip()))?
            }
        };
        Ok(Address::from(&port.sa()?.path(gid).wait()?))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_kind_of_name_is_told_apart() {
        let guid = Guid(0x0002_c903_0000_1235);
        for (text, name) in [
            ("12", PortName::Lid(Lid(12))),
            ("0x12", PortName::Lid(Lid(18))),
            ("0x2c90300001235", PortName::Guid(guid)),
            ("0002:c903:0000:1235", PortName::Guid(guid)),
            ("fe80::2:c903:0:1235", PortName::Gid(Gid::link_local(guid))),
            ("192.0.2.1", PortName::Gid("::ffff:192.0.2.1".parse().unwrap())),
        ] {
            assert_eq!(text.parse(), Ok(name));
        }
        assert!(
            ["", "0", "65535", "70000", "cafe", "192.0.2"]
                .iter()
                .all(|it| it.parse::<PortName>().is_err())
        );
    }
}
