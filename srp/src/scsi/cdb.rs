//! Command descriptor blocks.

use std::fmt;

use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{IntoBytes, transmute};

use super::block::Blocks;
use super::opcodes::{NACA, Opcode};
use super::{padded, wire_structs};

mod opcode {
    pub const TEST_UNIT_READY: u8 = 0x00;
    pub const REQUEST_SENSE: u8 = 0x03;
    pub const READ_6: u8 = 0x08;
    pub const WRITE_6: u8 = 0x0a;
    pub const INQUIRY: u8 = 0x12;
    pub const MODE_SENSE_6: u8 = 0x1a;
    pub const START_STOP: u8 = 0x1b;
    pub const ALLOW_REMOVAL: u8 = 0x1e;
    pub const READ_CAPACITY_10: u8 = 0x25;
    pub const READ_10: u8 = 0x28;
    pub const WRITE_10: u8 = 0x2a;
    pub const SYNCHRONIZE_CACHE_10: u8 = 0x35;
    pub const WRITE_SAME_10: u8 = 0x41;
    pub const UNMAP: u8 = 0x42;
    pub const MODE_SENSE_10: u8 = 0x5a;
    pub const READ_16: u8 = 0x88;
    pub const WRITE_16: u8 = 0x8a;
    pub const SYNCHRONIZE_CACHE_16: u8 = 0x91;
    pub const WRITE_SAME_16: u8 = 0x93;
    pub const SERVICE_ACTION_IN: u8 = 0x9e;
    pub const REPORT_LUNS: u8 = 0xa0;
    pub const READ_12: u8 = 0xa8;
    pub const WRITE_12: u8 = 0xaa;
}
use opcode::*;

const READ_CAPACITY_16: u8 = 0x10;
const GET_LBA_STATUS: u8 = 0x12;
const UNMAP_BIT: u8 = 0x08;
pub(super) const FUA: u8 = 0x08;
pub(super) const PROTECTION: u8 = 0xe0;
const VITAL_PRODUCT_DATA: u8 = 0x01;
const NO_BLOCK_DESCRIPTOR: u8 = 0x08;

wire_structs! {
    struct Form6 {
        opcode: u8,
        flags: u8,
        page: u8,
        len: U16,
        rest: [u8; 11],
    }

    struct Form10 {
        opcode: u8,
        flags: u8,
        address: U32,
        group: u8,
        len: U16,
        rest: [u8; 7],
    }

    struct Form12 {
        opcode: u8,
        flags: u8,
        address: U32,
        len: U32,
        rest: [u8; 6],
    }

    struct Form16 {
        opcode: u8,
        flags: u8,
        address: U64,
        len: U32,
        rest: [u8; 2],
    }
}

/// A CDB, padded to the sixteen bytes that SRP always carries.
pub(crate) type Cdb = [u8; 16];

/// What MODE SENSE asks for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct ModeQuery {
    /// Whether this is the ten-byte form, whose answer has a longer header.
    pub long: bool,
    pub block_descriptor: bool,
    /// Current, changeable, default or saved values, from 0 to 3.
    pub control: u8,
    pub page: u8,
    pub subpage: u8,
}

impl ModeQuery {
    pub const ALL_PAGES: u8 = 0x3f;
    /// Flags in the header of a disk's answer.
    pub const WRITE_PROTECTED: u8 = 0x80;
    pub const HAS_FUA: u8 = 0x10;
}

/// A command, apart from the form of its CDB. `len` is the most that the answer may hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Command {
    Read {
        blocks: Blocks,
        fua: bool,
    },
    Write {
        blocks: Blocks,
        fua: bool,
    },
    SynchronizeCache,
    Unmap {
        list_len: u16,
    },
    /// Its data are one block. With `unmap`, the disk may unmap in place of writing.
    WriteSame {
        blocks: Blocks,
        unmap: bool,
    },
    GetLbaStatus {
        first: u64,
        len: u32,
    },
    TestUnitReady,
    RequestSense {
        len: u8,
    },
    Inquiry {
        page: Option<u8>,
        len: u16,
    },
    ModeSense {
        query: ModeQuery,
        len: u16,
    },
    ReadCapacity10,
    ReadCapacity16 {
        len: u32,
    },
    ReportLuns {
        select: u8,
        len: u32,
    },
    StartStop,
    AllowRemoval,
    /// A known command with a field that makes no sense here.
    Invalid(Cdb),
    Other(Cdb),
}

impl Command {
    #[inline(always)]
    pub fn parse(cdb: Cdb) -> Self {
        let (six, ten): (Form6, Form10) = (transmute!(cdb), transmute!(cdb));
        let (twelve, sixteen): (Form12, Form16) = (transmute!(cdb), transmute!(cdb));
        let transfer = |flags: u8, first: u64, count: u32, control: u8| {
            let blocks = Blocks { first, count };
            let fua = flags & FUA != 0;
            match six.opcode {
                _ if flags & PROTECTION | control & NACA != 0 => Self::Invalid(cdb),
                READ_6 | READ_10 | READ_12 | READ_16 => Self::Read { blocks, fua },
                _ => Self::Write { blocks, fua },
            }
        };
        let write_same = |first, count| Self::WriteSame {
            blocks: Blocks { first, count },
            unmap: six.flags != 0,
        };
        let mode_sense = |long, len| {
            let block_descriptor = six.flags & NO_BLOCK_DESCRIPTOR == 0;
            let control = six.page >> 6;
            let page = six.page & 0x3f;
            let subpage = cdb[3];
            let query = ModeQuery { long, block_descriptor, control, page, subpage };
            Self::ModeSense { query, len }
        };
        match six.opcode {
            READ_10 | WRITE_10 => {
                transfer(ten.flags, ten.address.get().into(), ten.len.get().into(), cdb[9])
            }
            READ_16 | WRITE_16 => {
                transfer(sixteen.flags, sixteen.address.get(), sixteen.len.get(), cdb[15])
            }
            READ_12 | WRITE_12 => {
                transfer(twelve.flags, twelve.address.get().into(), twelve.len.get(), cdb[11])
            }
            READ_6 | WRITE_6 => {
                let first = u32::from_be_bytes(padded(&cdb)) & 0x1f_ffff;
                transfer(0, first.into(), if cdb[4] == 0 { 256 } else { cdb[4].into() }, cdb[5])
            }
            SYNCHRONIZE_CACHE_10 | SYNCHRONIZE_CACHE_16 => Self::SynchronizeCache,
            UNMAP if ten.flags == 0 => Self::Unmap { list_len: ten.len.get() },
            WRITE_SAME_10 if ten.flags & !UNMAP_BIT == 0 => {
                write_same(ten.address.get().into(), ten.len.get().into())
            }
            WRITE_SAME_16 if sixteen.flags & !UNMAP_BIT == 0 => {
                write_same(sixteen.address.get(), sixteen.len.get())
            }
            SERVICE_ACTION_IN if sixteen.flags & 0x1f == GET_LBA_STATUS && sixteen.rest[0] == 0 => {
                Self::GetLbaStatus { first: sixteen.address.get(), len: sixteen.len.get() }
            }
            TEST_UNIT_READY => Self::TestUnitReady,
            REQUEST_SENSE if six.flags == 0 => Self::RequestSense { len: cdb[4] },
            INQUIRY if six.flags & VITAL_PRODUCT_DATA != 0 => {
                Self::Inquiry { page: Some(six.page), len: six.len.get() }
            }
            INQUIRY if six.page == 0 => Self::Inquiry { page: None, len: six.len.get() },
            MODE_SENSE_6 => mode_sense(false, cdb[4].into()),
            MODE_SENSE_10 => mode_sense(true, ten.len.get()),
            READ_CAPACITY_10 => Self::ReadCapacity10,
            SERVICE_ACTION_IN if sixteen.flags & 0x1f == READ_CAPACITY_16 => {
                Self::ReadCapacity16 { len: sixteen.len.get() }
            }
            REPORT_LUNS => Self::ReportLuns { select: six.page, len: twelve.len.get() },
            START_STOP => Self::StartStop,
            ALLOW_REMOVAL => Self::AllowRemoval,
            UNMAP | WRITE_SAME_10 | WRITE_SAME_16 | REQUEST_SENSE | INQUIRY | SERVICE_ACTION_IN => {
                Self::Invalid(cdb)
            }
            _ => Self::Other(cdb),
        }
    }

    /// Whether it changes blocks of the unit that it is sent to.
    #[inline]
    pub fn writes(self) -> bool {
        matches!(self, Self::Write { .. } | Self::Unmap { .. } | Self::WriteSame { .. })
    }

    #[inline]
    pub fn emit(self) -> Cdb {
        let six = |opcode, flags, page, len: u16| -> Cdb {
            transmute!(Form6 { opcode, flags, page, len: len.into(), rest: [0; 11] })
        };
        match self {
            Self::Read { blocks, fua } => transfer(READ_10, READ_16, blocks, fua),
            Self::Write { blocks, fua } => transfer(WRITE_10, WRITE_16, blocks, fua),
            Self::SynchronizeCache => form_10(SYNCHRONIZE_CACHE_10, 0, 0, 0),
            Self::Unmap { list_len } => form_10(UNMAP, 0, 0, list_len),
            Self::WriteSame { blocks, unmap } => {
                let flags = if unmap { UNMAP_BIT } else { 0 };
                form_16(WRITE_SAME_16, flags, blocks.first, blocks.count)
            }
            Self::GetLbaStatus { first, len } => {
                form_16(SERVICE_ACTION_IN, GET_LBA_STATUS, first, len)
            }
            Self::TestUnitReady => padded(&[TEST_UNIT_READY]),
            Self::RequestSense { len } => six(REQUEST_SENSE, 0, 0, len.into()),
            Self::Inquiry { page: None, len } => six(INQUIRY, 0, 0, len),
            Self::Inquiry { page: Some(page), len } => six(INQUIRY, VITAL_PRODUCT_DATA, page, len),
            Self::ModeSense { query, len } => {
                let flags = if query.block_descriptor { 0 } else { NO_BLOCK_DESCRIPTOR };
                let page = query.control << 6 | query.page;
                if query.long {
                    let address = u32::from_be_bytes([page, query.subpage, 0, 0]);
                    form_10(MODE_SENSE_10, flags, address, len)
                } else {
                    padded(&[MODE_SENSE_6, flags, page, query.subpage, len as u8])
                }
            }
            Self::ReadCapacity10 => padded(&[READ_CAPACITY_10]),
            Self::ReadCapacity16 { len } => form_16(SERVICE_ACTION_IN, READ_CAPACITY_16, 0, len),
            Self::ReportLuns { select, len } => {
                let address = U32::from_bytes([select, 0, 0, 0]);
                let len = len.into();
                padded(
                    Form12 { opcode: REPORT_LUNS, flags: 0, address, len, rest: [0; 6] }.as_bytes(),
                )
            }
            Self::StartStop => six(START_STOP, 0, 0, 1),
            Self::AllowRemoval => padded(&[ALLOW_REMOVAL]),
            Self::Invalid(cdb) | Self::Other(cdb) => cdb,
        }
    }
}

/// The blocks of a READ of the two usual sizes, if it has no flag but the hint DPO.
#[inline(always)]
pub(crate) fn usual_read(cdb: Cdb) -> Option<Blocks> {
    const DPO: u8 = 0x10;
    let control = match cdb[0] {
        READ_10 => cdb[9],
        READ_16 => cdb[15],
        _ => return None,
    };
    (cdb[1] & !DPO | control == 0).then(|| blocks_of(cdb))
}

/// The address and the length, where most CDBs of this one's size have them.
#[inline(always)]
pub(crate) fn blocks_of(cdb: Cdb) -> Blocks {
    let (ten, twelve, sixteen): (Form10, Form12, Form16) =
        (transmute!(cdb), transmute!(cdb), transmute!(cdb));
    match ten.opcode >> 5 {
        0 => Blocks { first: 0, count: cdb[4].into() },
        4 => Blocks { first: sixteen.address.get(), count: sixteen.len.get() },
        5 => Blocks { first: twelve.address.get().into(), count: twelve.len.get() },
        _ => Blocks { first: ten.address.get().into(), count: ten.len.get().into() },
    }
}

/// The ten-byte form where every block has a 32-bit address, for old targets lack the other.
#[inline]
fn transfer(short: u8, long: u8, blocks: Blocks, fua: bool) -> Cdb {
    let flags = if fua { FUA } else { 0 };
    let fits = u32::try_from(blocks.first.saturating_add(blocks.count.into())).is_ok();
    match u16::try_from(blocks.count) {
        Ok(count) if fits => form_10(short, flags, blocks.first as u32, count),
        _ => form_16(long, flags, blocks.first, blocks.count),
    }
}

fn form_10(opcode: u8, flags: u8, address: u32, len: u16) -> Cdb {
    let address = address.into();
    let len = len.into();
    transmute!(Form10 { opcode, flags, address, group: 0, len, rest: [0; 7] })
}

fn form_16(opcode: u8, flags: u8, address: u64, len: u32) -> Cdb {
    transmute!(Form16 { opcode, flags, address: address.into(), len: len.into(), rest: [0; 2] })
}

impl fmt::Display for Command {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Read { blocks: Blocks { first, count }, .. } => {
                return write!(f, "READ of {count} blocks at block {first}");
            }
            Self::Write { blocks: Blocks { first, count }, .. } => {
                return write!(f, "WRITE of {count} blocks at block {first}");
            }
            Self::WriteSame { blocks: Blocks { first, count }, .. } => {
                return write!(f, "WRITE SAME of {count} blocks at block {first}");
            }
            Self::GetLbaStatus { .. } => "GET LBA STATUS",
            Self::Invalid([opcode, ..]) => return write!(f, "command {opcode:#04x}"),
            Self::Other(cdb) => match Opcode::find(cdb) {
                Ok(opcode) => opcode.name,
                Err(_) => return write!(f, "command {:#04x}", cdb[0]),
            },
            Self::SynchronizeCache => "SYNCHRONIZE CACHE",
            Self::Unmap { .. } => "UNMAP",
            Self::TestUnitReady => "TEST UNIT READY",
            Self::RequestSense { .. } => "REQUEST SENSE",
            Self::Inquiry { .. } => "INQUIRY",
            Self::ModeSense { .. } => "MODE SENSE",
            Self::ReadCapacity10 | Self::ReadCapacity16 { .. } => "READ CAPACITY",
            Self::ReportLuns { .. } => "REPORT LUNS",
            Self::StartStop => "START STOP UNIT",
            Self::AllowRemoval => "PREVENT ALLOW MEDIUM REMOVAL",
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn write(first: u64, count: u32) -> Command {
        Command::Write { blocks: Blocks { first, count }, fua: true }
    }

    #[test]
    fn the_long_form_is_used_only_where_the_short_one_cannot_reach() {
        let short = [0x2a, 8, 0xff, 0xff, 0xff, 0xf0, 0, 0, 8, 0, 0, 0, 0, 0, 0, 0];
        assert_eq!(write(0xffff_fff0, 8).emit(), short);
        let long = [0x8a, 8, 0, 0, 0, 0, 0xff, 0xff, 0xff, 0xfc, 0, 0, 0, 8, 0, 0];
        assert_eq!(write(0xffff_fffc, 8).emit(), long);
        assert_eq!(write(0, 65536).emit()[0], 0x8a);
    }

    #[test]
    fn a_six_byte_read_of_zero_blocks_reads_256() {
        let blocks = Blocks { first: 0x1f_0203, count: 256 };
        let read = Command::parse(padded(&[0x08, 0xff, 2, 3, 0]));
        assert_eq!(read, Command::Read { blocks, fua: false });
    }
}
