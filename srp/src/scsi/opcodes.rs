//! The commands that our target serves: their names, the bits that it reads, and whom they are
//! refused under a reservation. REPORT SUPPORTED OPERATION CODES is answered from this table.

use super::Sense;
use super::cdb::Cdb;

/// What a command needs when another I_T nexus holds a reservation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Access {
    /// Nothing, or what the command checks for itself.
    Always,
    /// Any persistent reservation lets it through, but RESERVE does not.
    Status,
    /// A Write Exclusive reservation lets it through.
    Read,
    Write,
}

#[derive(Debug)]
pub(crate) struct Opcode {
    pub name: &'static str,
    access: Access,
    has_action: bool,
    /// The operation code, any service action, and the other bits that count, but for CONTROL.
    usage: &'static [u8],
}

const ACTION: u8 = 0x1f;
/// The one bit of CONTROL that is read. It asks for ACA, which we lack.
pub(super) const NACA: u8 = 0x04;

const fn plain(name: &'static str, access: Access, usage: &'static [u8]) -> Opcode {
    Opcode { name, access, has_action: false, usage }
}

const fn action(name: &'static str, access: Access, usage: &'static [u8]) -> Opcode {
    Opcode { name, access, has_action: true, usage }
}

const X: u8 = 0xff;

#[rustfmt::skip]
const OPCODES: &[Opcode] = {
    use Access::*;
    const IN: &str = "PERSISTENT RESERVE IN";
    const OUT: &str = "PERSISTENT RESERVE OUT";
    &[
        plain("TEST UNIT READY", Status, &[0x00, 0, 0, 0, 0]),
        plain("REZERO UNIT", Read, &[0x01, 0, 0, 0, 0]),
        plain("REQUEST SENSE", Always, &[0x03, 0x01, 0, 0, X]),
        plain("READ", Read, &[0x08, 0x1f, X, X, X]),
        plain("WRITE", Write, &[0x0a, 0x1f, X, X, X]),
        plain("SEEK", Read, &[0x0b, 0, 0, 0, 0]),
        plain("INQUIRY", Always, &[0x12, 0x01, X, X, X]),
        plain("MODE SELECT", Write, &[0x15, 0x11, 0, 0, X]),
        plain("RESERVE", Always, &[0x16, 0x11, 0, 0, 0]),
        plain("RELEASE", Always, &[0x17, 0x11, 0, 0, 0]),
        plain("MODE SENSE", Read, &[0x1a, 0x08, X, X, X]),
        plain("START STOP UNIT", Write, &[0x1b, 0, 0, 0, 0xf1]),
        plain("PREVENT ALLOW MEDIUM REMOVAL", Write, &[0x1e, 0, 0, 0, 0x03]),
        plain("READ CAPACITY", Always, &[0x25, 0, 0, 0, 0, 0, 0, 0, 0]),
        plain("READ", Read, &[0x28, 0xf8, X, X, X, X, 0, X, X]),
        plain("WRITE", Write, &[0x2a, 0xf8, X, X, X, X, 0, X, X]),
        plain("SEEK", Read, &[0x2b, 0, 0, 0, 0, 0, 0, 0, 0]),
        plain("WRITE AND VERIFY", Write, &[0x2e, 0xf6, X, X, X, X, 0, X, X]),
        plain("VERIFY", Read, &[0x2f, 0xf6, X, X, X, X, 0, X, X]),
        plain("PRE-FETCH", Read, &[0x34, 0x02, X, X, X, X, 0, X, X]),
        plain("SYNCHRONIZE CACHE", Write, &[0x35, 0, X, X, X, X, 0, X, X]),
        plain("WRITE SAME", Write, &[0x41, 0xe8, X, X, X, X, 0, X, X]),
        plain("UNMAP", Write, &[0x42, 0, 0, 0, 0, 0, 0, X, X]),
        plain("MODE SELECT", Write, &[0x55, 0x11, 0, 0, 0, 0, 0, X, X]),
        plain("RESERVE", Always, &[0x56, 0x13, 0, 0, 0, 0, 0, 0, 0]),
        plain("RELEASE", Always, &[0x57, 0x13, 0, 0, 0, 0, 0, 0, 0]),
        plain("MODE SENSE", Read, &[0x5a, 0x08, X, X, 0, 0, 0, X, X]),
        action(IN, Status, &[0x5e, 0, 0, 0, 0, 0, 0, X, X]),
        action(IN, Status, &[0x5e, 1, 0, 0, 0, 0, 0, X, X]),
        action(IN, Status, &[0x5e, 2, 0, 0, 0, 0, 0, X, X]),
        action(IN, Status, &[0x5e, 3, 0, 0, 0, 0, 0, X, X]),
        action(OUT, Status, &[0x5f, 0, 0, 0, 0, X, X, X, X]),
        action(OUT, Status, &[0x5f, 1, X, 0, 0, X, X, X, X]),
        action(OUT, Status, &[0x5f, 2, X, 0, 0, X, X, X, X]),
        action(OUT, Status, &[0x5f, 3, 0, 0, 0, X, X, X, X]),
        action(OUT, Status, &[0x5f, 4, X, 0, 0, X, X, X, X]),
        action(OUT, Status, &[0x5f, 5, X, 0, 0, X, X, X, X]),
        action(OUT, Status, &[0x5f, 6, 0, 0, 0, X, X, X, X]),
        action(OUT, Status, &[0x5f, 7, 0, 0, 0, X, X, X, X]),
        action("EXTENDED COPY", Write, &[0x83, 0, 0, 0, 0, 0, 0, 0, 0, 0, X, X, X, X, 0]),
        action("RECEIVE COPY RESULTS", Read, &[0x84, 3, 0, 0, 0, 0, 0, 0, 0, 0, X, X, X, X, 0]),
        plain("READ", Read, &[0x88, 0xf8, X, X, X, X, X, X, X, X, X, X, X, X, 0]),
        plain("COMPARE AND WRITE", Write, &[0x89, 0xf8, X, X, X, X, X, X, X, X, 0, 0, 0, X, 0]),
        plain("WRITE", Write, &[0x8a, 0xf8, X, X, X, X, X, X, X, X, X, X, X, X, 0]),
        plain("WRITE AND VERIFY", Write, &[0x8e, 0xf6, X, X, X, X, X, X, X, X, X, X, X, X, 0]),
        plain("VERIFY", Read, &[0x8f, 0xf6, X, X, X, X, X, X, X, X, X, X, X, X, 0]),
        plain("PRE-FETCH", Read, &[0x90, 0x02, X, X, X, X, X, X, X, X, X, X, X, X, 0]),
        plain("SYNCHRONIZE CACHE", Write, &[0x91, 0, X, X, X, X, X, X, X, X, X, X, X, X, 0]),
        plain("WRITE SAME", Write, &[0x93, 0xe8, X, X, X, X, X, X, X, X, X, X, X, X, 0]),
        action("READ CAPACITY", Always, &[0x9e, 0x10, 0, 0, 0, 0, 0, 0, 0, 0, X, X, X, X, 0]),
        action("GET LBA STATUS", Read, &[0x9e, 0x12, X, X, X, X, X, X, X, X, X, X, X, X, 0]),
        plain("REPORT LUNS", Always, &[0xa0, 0, X, 0, 0, 0, X, X, X, X, 0]),
        action("REPORT TARGET PORT GROUPS", Always, &[0xa3, 0xea, 0, 0, 0, 0, X, X, X, X, 0]),
        action("REPORT SUPPORTED OPERATION CODES", Read, &[0xa3, 0x0c, 0x87, X, X, X, X, X, X, X, 0]),
        action("SET TARGET PORT GROUPS", Write, &[0xa4, 0x0a, 0, 0, 0, 0, X, X, X, X, 0]),
        plain("READ", Read, &[0xa8, 0xf8, X, X, X, X, X, X, X, X, 0]),
        plain("WRITE", Write, &[0xaa, 0xf8, X, X, X, X, X, X, X, X, 0]),
        plain("WRITE AND VERIFY", Write, &[0xae, 0xf6, X, X, X, X, X, X, X, X, 0]),
        plain("VERIFY", Read, &[0xaf, 0xf6, X, X, X, X, X, X, X, X, 0]),
    ]
};

/// Which commands REPORT SUPPORTED OPERATION CODES asks about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct OpcodeQuery {
    pub with_timeouts: bool,
    /// REPORTING OPTIONS.
    pub options: u8,
    pub opcode: u8,
    pub action: u16,
}

impl Opcode {
    /// The command that a CDB holds, if it is served.
    pub fn find(cdb: &Cdb) -> Result<&'static Self, Sense> {
        let mut family = Self::family(cdb[0]).peekable();
        family.peek().ok_or(Sense::BAD_OPCODE)?;
        let found = family.find(|it| it.action().is_none_or(|own| own == (cdb[1] & ACTION).into()));
        found.filter(|it| cdb[it.usage.len()] & NACA == 0).ok_or(Sense::BAD_CDB_FIELD)
    }

    fn family(opcode: u8) -> impl Iterator<Item = &'static Self> {
        let start = OPCODES.partition_point(|it| it.usage[0] < opcode);
        OPCODES[start..].iter().take_while(move |it| it.usage[0] == opcode)
    }

    fn action(&self) -> Option<u16> {
        self.has_action.then(|| (self.usage[1] & ACTION).into())
    }

    pub fn access(&self, cdb: &Cdb) -> Access {
        match (cdb[0], cdb[4]) {
            // Starting the unit, and allowing its medium to be removed, harm nobody.
            (0x1b, power_and_start) if power_and_start & 0xf1 == 1 => Access::Always,
            (0x1e, prevent) if prevent & 3 == 0 => Access::Always,
            _ => self.access,
        }
    }

    fn cdb_len(&self) -> [u8; 2] {
        (self.usage.len() as u16 + 1).to_be_bytes()
    }
}

impl OpcodeQuery {
    const ALL: u8 = 0;
    const WITHOUT_ACTION: u8 = 1;
    const WITH_ACTION: u8 = 2;
    const EITHER: u8 = 3;

    pub fn answer(self) -> Result<Vec<u8>, Sense> {
        const UNSUPPORTED: u8 = 1;
        const STANDARD: u8 = 3;
        // Its length, and no time: that depends on the storage.
        let timeouts: &[u8] =
            if self.with_timeouts { &[0, 10, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0] } else { &[] };
        let has_timeouts = u8::from(self.with_timeouts);
        let has_actions = Opcode::family(self.opcode).next().map(|it| it.has_action);
        match (self.options, has_actions) {
            (Self::ALL, _) => {
                let descriptor = |it: &Opcode| {
                    let action = it.action().unwrap_or(0).to_be_bytes();
                    let flags = has_timeouts << 1 | u8::from(it.has_action);
                    [&[it.usage[0], 0][..], &action, &[0, flags], &it.cdb_len(), timeouts].concat()
                };
                let list: Vec<_> = OPCODES.iter().flat_map(descriptor).collect();
                return Ok([&(list.len() as u32).to_be_bytes()[..], &list].concat());
            }
            (Self::WITHOUT_ACTION, None | Some(false))
            | (Self::WITH_ACTION, None | Some(true))
            | (Self::EITHER, _) => {}
            _ => return Err(Sense::BAD_CDB_FIELD),
        }
        let is_meant = |it: &&Opcode| {
            self.options == Self::WITHOUT_ACTION || it.action().unwrap_or(0) == self.action
        };
        Ok(match Opcode::family(self.opcode).find(is_meant) {
            Some(it) => {
                let header = [0, has_timeouts << 7 | STANDARD];
                [&header[..], &it.cdb_len(), it.usage, &[NACA], timeouts].concat()
            }
            None => vec![0, UNSUPPORTED, 0, 0],
        })
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;
    use crate::scsi::padded;

    /// A CDB for each command, with its operation code and service action alone.
    pub fn bare_cdbs() -> impl Iterator<Item = Cdb> {
        OPCODES.iter().map(|it| padded(&[it.usage[0], it.action().unwrap_or(0) as u8]))
    }

    #[test]
    fn the_table_is_sorted_and_each_cdb_has_the_length_of_its_group() {
        assert!(OPCODES.is_sorted_by(|a, b| (a.usage[0], a.action()) < (b.usage[0], b.action())));
        for it in OPCODES {
            // Linux's scsi_command_size_tbl.
            let len = [6, 10, 10, 12, 16, 12, 10, 10][usize::from(it.usage[0] >> 5)];
            assert_eq!(it.cdb_len(), [0, len], "{it:?}");
        }
    }

    #[test]
    fn one_command_is_asked_for_with_a_service_action_only_if_it_has_one() {
        let ask = |options, opcode, action| {
            OpcodeQuery { with_timeouts: false, options, opcode, action }.answer()
        };
        assert_eq!(ask(1, 0x12, 9), Ok(vec![0, 3, 0, 6, 0x12, 1, 0xff, 0xff, 0xff, 4]));
        assert_eq!(ask(2, 0x9e, 0x12).unwrap()[..6], [0, 3, 0, 16, 0x9e, 0x12]);
        for unsupported in [ask(1, 0x04, 0), ask(2, 0x9e, 0x13), ask(3, 0x12, 1)] {
            assert_eq!(unsupported, Ok(vec![0, 1, 0, 0]));
        }
        for wrong in [ask(1, 0x9e, 0x10), ask(2, 0x12, 0), ask(4, 0x12, 0)] {
            assert_eq!(wrong, Err(Sense::BAD_CDB_FIELD));
        }
    }
}
