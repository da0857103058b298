//! The CDBs that our target serves, and that our initiator sends only as raw commands.

use super::Sense;
use super::block::Blocks;
use super::cdb::{Cdb, FUA, PROTECTION, blocks_of};
use super::opcodes::OpcodeQuery;

/// BYTCHK: what the blocks are compared with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ByteCheck {
    Nothing,
    Data,
    /// The data are one block, which each must equal.
    OneBlock,
}

/// `len` is the most that the answer may hold, and `list_len` the length of the parameter list.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Served {
    Verify {
        blocks: Blocks,
        check: ByteCheck,
    },
    WriteAndVerify {
        blocks: Blocks,
    },
    CompareAndWrite {
        blocks: Blocks,
        fua: bool,
    },
    Prefetch {
        blocks: Blocks,
    },
    /// SEEK and REZERO UNIT, which old systems send.
    Seek,
    ModeSelect {
        long: bool,
        list_len: u32,
    },
    Reserve,
    Release,
    ReserveIn {
        action: u8,
        len: u32,
    },
    ReserveOut {
        action: u8,
        scope_and_type: u8,
        list_len: u32,
    },
    ExtendedCopy {
        list_len: u32,
    },
    CopyParameters {
        len: u32,
    },
    ReportOpcodes {
        query: OpcodeQuery,
        len: u32,
    },
    ReportPortGroups {
        extended: bool,
        len: u32,
    },
    SetPortGroups {
        list_len: u32,
    },
}

impl Served {
    /// Reads a CDB that [`Opcode::find`](super::opcodes::Opcode::find) has found.
    pub fn parse(cdb: Cdb) -> Result<Self, Sense> {
        const PAGE_FORMAT: u8 = 0x10;
        const SAVE_PAGES: u8 = 0x01;
        /// A reservation for a third party, or of an extent.
        const OTHER_RESERVATION: u8 = 0x13;
        let [opcode, flags, ..] = cdb;
        let action = flags & 0x1f;
        let blocks = blocks_of(cdb);
        let len = blocks.count;
        let check = || match flags & (PROTECTION | 0x06) {
            0 => Ok(ByteCheck::Nothing),
            2 => Ok(ByteCheck::Data),
            6 => Ok(ByteCheck::OneBlock),
            _ => Err(Sense::BAD_CDB_FIELD),
        };
        Ok(match opcode {
            0x2f | 0x8f | 0xaf => Self::Verify { blocks, check: check()? },
            0x2e | 0x8e | 0xae if check()? != ByteCheck::OneBlock => {
                Self::WriteAndVerify { blocks }
            }
            0x89 if flags & PROTECTION == 0 => {
                let blocks = Blocks { count: cdb[13].into(), ..blocks };
                Self::CompareAndWrite { blocks, fua: flags & FUA != 0 }
            }
            0x34 | 0x90 => Self::Prefetch { blocks },
            0x01 | 0x0b | 0x2b => Self::Seek,
            0x15 | 0x55 if flags & SAVE_PAGES == 0 && (flags & PAGE_FORMAT != 0 || len == 0) => {
                Self::ModeSelect { long: opcode == 0x55, list_len: len }
            }
            0x16 | 0x56 if flags & OTHER_RESERVATION == 0 => Self::Reserve,
            0x17 | 0x57 if flags & OTHER_RESERVATION == 0 => Self::Release,
            0x5e => Self::ReserveIn { action, len },
            0x5f => {
                let list_len = u32::from_be_bytes([cdb[5], cdb[6], cdb[7], cdb[8]]);
                Self::ReserveOut { action, scope_and_type: cdb[2], list_len }
            }
            0x83 => Self::ExtendedCopy { list_len: len },
            0x84 => Self::CopyParameters { len },
            0xa3 if action == 0x0c => {
                let query = OpcodeQuery {
                    with_timeouts: cdb[2] & 0x80 != 0,
                    options: cdb[2] & 0x07,
                    opcode: cdb[3],
                    action: u16::from_be_bytes([cdb[4], cdb[5]]),
                };
                Self::ReportOpcodes { query, len }
            }
            0xa3 if flags >> 5 <= 1 => Self::ReportPortGroups { extended: flags >> 5 == 1, len },
            0xa4 => Self::SetPortGroups { list_len: len },
            _ => return Err(Sense::BAD_CDB_FIELD),
        })
    }
}
