//! Asymmetric logical unit access: how well the port of a session serves a unit.

use super::cdb::Command;
use super::{clip, padded};

/// The state of a group of target ports.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct PortState(u8);

impl PortState {
    pub const NON_OPTIMISED: Self = Self(0x1);
    pub const STANDBY: Self = Self(0x2);
    pub const UNAVAILABLE: Self = Self(0x3);
    pub const OFFLINE: Self = Self(0xe);

    /// REPORT TARGET PORT GROUPS, with the short header that every such unit has.
    pub fn command(len: u16) -> Command {
        const MAINTENANCE_IN: u8 = 0xa3;
        const REPORT_GROUPS: u8 = 0x0a;
        let [high, low] = len.to_be_bytes();
        Command::Other(padded(&[MAINTENANCE_IN, REPORT_GROUPS, 0, 0, 0, 0, 0, 0, high, low]))
    }

    /// Finds a group in the answer.
    pub fn parse(data: &[u8], group: u16) -> Option<Self> {
        const PORT_LEN: usize = 4;
        let (len, rest) = data.split_first_chunk()?;
        let mut rest = clip(rest, u32::from_be_bytes(*len) as usize);
        loop {
            let (&[state, _, high, low, _, _, _, ports], tail) = rest.split_first_chunk()?;
            if u16::from_be_bytes([high, low]) == group {
                return Some(Self(state & 0xf));
            }
            rest = tail.get(usize::from(ports) * PORT_LEN..)?;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_group_is_found_behind_the_ports_of_another() {
        let first = [0x00, 0xcf, 0, 0, 0, 0, 0, 2, 0, 0, 0, 1, 0, 0, 0, 2];
        let preferred = [0x82, 0xcf, 1, 7, 0, 0, 0, 1, 0, 0, 0, 3];
        let data = [&[0, 0, 0, 28][..], &first, &preferred].concat();
        assert_eq!(PortState::parse(&data, 0x107), Some(PortState::STANDBY));
        assert_eq!(PortState::parse(&data, 1), None);
        assert_eq!(PortState::parse(&data[..22], 0x107), None);
    }
}
