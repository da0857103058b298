//! Asymmetric logical unit access: how well the port of a session serves a unit.

use super::cdb::Command;
use super::{Sense, clip, padded};

/// Our target's only group. All its ports serve every unit equally well.
pub(super) const OWN_GROUP: u16 = 1;

/// The state of a group of target ports.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct PortState(u8);

impl PortState {
    const OPTIMISED: Self = Self(0x0);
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

/// Our target's answer to REPORT TARGET PORT GROUPS.
pub(crate) fn emit_groups(ports: usize, extended: bool) -> Vec<u8> {
    const EXTENDED_HEADER: [u8; 4] = [0x10, 0, 0, 0];
    const CAN_BE_OPTIMISED: u8 = 0x01;
    let ports = u8::try_from(ports).unwrap_or(u8::MAX);
    let [high, low] = OWN_GROUP.to_be_bytes();
    let mut body = if extended { EXTENDED_HEADER.to_vec() } else { Vec::new() };
    body.extend([PortState::OPTIMISED.0, CAN_BE_OPTIMISED, high, low, 0, 0, 0, ports]);
    body.extend((1..=ports).flat_map(|port| [0, 0, 0, port]));
    [&(body.len() as u32).to_be_bytes()[..], &body].concat()
}

/// Whether SET TARGET PORT GROUPS asks for the one state that our target has.
pub(crate) fn check_states(list: &[u8]) -> Result<(), Sense> {
    let ([_header, descriptors @ ..], []) = list.as_chunks::<4>() else {
        return Err(Sense::BAD_LIST_LENGTH);
    };
    let is_own = |&[state, _, high, low]: &[u8; 4]| {
        state & 0xf == PortState::OPTIMISED.0 && u16::from_be_bytes([high, low]) == OWN_GROUP
    };
    descriptors.iter().all(is_own).then_some(()).ok_or(Sense::BAD_LIST_FIELD)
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
