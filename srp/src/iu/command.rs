//! What an initiator sends once it is logged in.

use zerocopy::FromBytes;
use zerocopy::big_endian::{U32, U64};

use super::{Header, Malformed, Writer, opcode, split};
use crate::scsi::{Lun, wire_structs};

wire_structs! {
    /// A piece of the initiator's memory.
    pub struct Descriptor {
        pub address: U64,
        pub key: U32,
        pub len: U32,
    }

    struct CommandHeader {
        opcode: u8,
        flags: [u8; 4],
        /// The format of data-out in the high nibble, of data-in in the low one.
        formats: u8,
        out_count: u8,
        in_count: u8,
        tag: U64,
        reserved: U32,
        lun: [u8; 8],
        attributes: [u8; 3],
        /// In bytes, a multiple of four.
        extra_cdb_len: u8,
        cdb: [u8; 16],
    }

    struct IndirectHeader {
        table: Descriptor,
        total_len: U32,
    }

    struct TaskBody {
        reserved: U32,
        lun: [u8; 8],
        reserved_2: [u8; 2],
        function: u8,
        reserved_3: u8,
        task_tag: U64,
        reserved_4: U64,
    }
}

const DIRECT: u8 = 1;
const INDIRECT: u8 = 2;
const IMMEDIATE: u8 = 3;

/// Where a command's data are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Data<'a> {
    None,
    /// To be written to the initiator's memory.
    In(&'a [Descriptor]),
    /// To be read from the initiator's memory.
    Out(&'a [Descriptor]),
    /// In the IU itself, at the offset agreed at login.
    Immediate {
        offset: usize,
        bytes: &'a [u8],
    },
}

impl Data<'_> {
    /// The size of the initiator's buffer. Parsing has made sure that it fits.
    #[inline]
    pub fn size(&self) -> u32 {
        match self {
            Self::None => 0,
            Self::In(list) | Self::Out(list) => list.iter().map(|piece| piece.len.get()).sum(),
            Self::Immediate { bytes, .. } => bytes.len() as u32,
        }
    }
}

/// A SCSI command.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CommandIu<'a> {
    pub tag: u64,
    pub lun: Lun,
    pub cdb: [u8; 16],
    pub data: Data<'a>,
}

impl<'a> CommandIu<'a> {
    /// The least that the offset of immediate data can be.
    pub const MIN_IMMEDIATE_OFFSET: usize = size_of::<CommandHeader>() + size_of::<U32>();
    /// Where Linux's initiator puts immediate data, and so where targets are known to take them.
    pub const USUAL_IMMEDIATE_OFFSET: usize = 68;
    /// Where an indirect command's list of descriptors starts.
    pub const LIST_OFFSET: usize = size_of::<CommandHeader>() + size_of::<IndirectHeader>();

    /// The size of an indirect command.
    pub const fn len_with(descriptors: usize) -> usize {
        Self::LIST_OFFSET + descriptors * size_of::<Descriptor>()
    }

    #[inline(always)]
    pub(crate) fn parse(
        bytes: &'a [u8],
        immediate_offset: Option<usize>,
    ) -> Result<Self, Malformed> {
        let (header, rest) = split::<CommandHeader>(bytes)?;
        let rest =
            rest.get(usize::from(header.extra_cdb_len & !3)..).ok_or(Malformed::Truncated)?;
        let direct = || split(rest).map(|(piece, _)| std::slice::from_ref(piece));
        let data = match (header.formats >> 4, header.formats & 0xf, immediate_offset) {
            (0, 0, _) => Data::None,
            (0, DIRECT, _) => Data::In(direct()?),
            (DIRECT, 0, _) => Data::Out(direct()?),
            (0, INDIRECT, _) => Data::In(indirect(rest, header.in_count)?),
            (INDIRECT, 0, _) => Data::Out(indirect(rest, header.out_count)?),
            (IMMEDIATE, 0, Some(offset)) => {
                let len = split::<U32>(rest)?.0.get() as usize;
                let bytes = bytes.get(offset..).and_then(|data| data.get(..len));
                Data::Immediate { offset, bytes: bytes.ok_or(Malformed::Truncated)? }
            }
            _ => return Err(Malformed::BufferFormat(header.formats)),
        };
        Ok(Self { tag: header.tag.get(), lun: Lun::from_bytes(header.lun), cdb: header.cdb, data })
    }

    /// Writes the IU, and returns its length.
    #[inline(always)]
    pub fn emit(&self, bytes: &mut [u8]) -> usize {
        let mut header = CommandHeader {
            opcode: opcode::COMMAND,
            tag: self.tag.into(),
            lun: self.lun.to_bytes(),
            cdb: self.cdb,
            ..CommandHeader::default()
        };
        (header.formats, header.out_count, header.in_count) = match self.data {
            Data::None => (0, 0, 0),
            Data::In([_]) => (DIRECT, 0, 0),
            Data::Out([_]) => (DIRECT << 4, 0, 0),
            Data::In(list) => (INDIRECT, 0, list.len() as u8),
            Data::Out(list) => (INDIRECT << 4, list.len() as u8, 0),
            Data::Immediate { .. } => (IMMEDIATE << 4, 0, 0),
        };
        let mut iu = Writer::new(bytes);
        iu.put(&header);
        match self.data {
            Data::None => &mut iu,
            Data::In([piece]) | Data::Out([piece]) => iu.put(piece),
            Data::In(list) | Data::Out(list) => {
                // The whole table is in the IU, so a target has no cause to fetch it.
                let table =
                    Descriptor { len: (size_of_val(list) as u32).into(), ..Descriptor::default() };
                iu.put(&IndirectHeader { table, total_len: self.data.size().into() }).put(list)
            }
            Data::Immediate { offset, bytes } => {
                iu.put(&U32::new(bytes.len() as u32)).pad_to(offset).put(bytes)
            }
        }
        .len
    }
}

fn indirect(bytes: &[u8], count: u8) -> Result<&[Descriptor], Malformed> {
    let (header, rest) = split::<IndirectHeader>(bytes)?;
    let (list, _) = <[Descriptor]>::ref_from_prefix_with_elems(rest, count.into())
        .map_err(|_| Malformed::Truncated)?;
    let total: u64 = list.iter().map(|piece| u64::from(piece.len.get())).sum();
    let whole = size_of_val(list) == header.table.len.get() as usize;
    (whole && total == header.total_len.get().into()).then_some(list).ok_or(Malformed::Descriptors)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TaskFunction(pub u8);

impl TaskFunction {
    pub const ABORT_TASK: Self = Self(0x01);
    pub const ABORT_TASK_SET: Self = Self(0x02);
    pub const CLEAR_TASK_SET: Self = Self(0x04);
    pub const LUN_RESET: Self = Self(0x08);
}

/// A task management request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TaskIu {
    pub tag: u64,
    pub lun: Lun,
    pub function: TaskFunction,
    /// The tag of the command to abort.
    pub task_tag: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InitiatorIu<'a> {
    Command(CommandIu<'a>),
    Task(TaskIu),
    CreditResponse { tag: u64 },
    EventResponse { tag: u64 },
    Logout { tag: u64 },
}

impl<'a> InitiatorIu<'a> {
    /// `immediate_offset` is what the login agreed on, if it allowed immediate data.
    #[inline(always)]
    pub fn parse(bytes: &'a [u8], immediate_offset: Option<usize>) -> Result<Self, Malformed> {
        let (header, rest) = split::<Header>(bytes)?;
        let tag = header.tag.get();
        Ok(match header.opcode {
            opcode::COMMAND => Self::Command(CommandIu::parse(bytes, immediate_offset)?),
            opcode::TASK => {
                let (body, _) = split::<TaskBody>(rest)?;
                let lun = Lun::from_bytes(body.lun);
                let function = TaskFunction(body.function);
                Self::Task(TaskIu { tag, lun, function, task_tag: body.task_tag.get() })
            }
            opcode::CREDIT_RESPONSE => Self::CreditResponse { tag },
            opcode::EVENT_RESPONSE => Self::EventResponse { tag },
            opcode::INITIATOR_LOGOUT => Self::Logout { tag },
            other => return Err(Malformed::Opcode(other)),
        })
    }

    /// The tag of a command that is otherwise beyond parsing, so that it can be refused.
    pub fn command_tag(bytes: &[u8]) -> Option<u64> {
        let (header, _) = split::<Header>(bytes).ok()?;
        (header.opcode == opcode::COMMAND).then(|| header.tag.get())
    }

    /// Writes the IU, and returns its length.
    #[inline]
    pub fn emit(&self, bytes: &mut [u8]) -> usize {
        let (opcode, tag) = match *self {
            Self::Command(command) => return command.emit(bytes),
            Self::Task(task) => (opcode::TASK, task.tag),
            Self::CreditResponse { tag } => (opcode::CREDIT_RESPONSE, tag),
            Self::EventResponse { tag } => (opcode::EVENT_RESPONSE, tag),
            Self::Logout { tag } => (opcode::INITIATOR_LOGOUT, tag),
        };
        let mut iu = Writer::new(bytes);
        iu.put(&Header::new(opcode, 0, tag));
        if let Self::Task(task) = self {
            let lun = task.lun.to_bytes();
            let function = task.function.0;
            let task_tag = task.task_tag.into();
            iu.put(&TaskBody { lun, function, task_tag, ..TaskBody::default() });
        }
        iu.len
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn piece(address: u64, len: u32) -> Descriptor {
        Descriptor { address: address.into(), key: 7.into(), len: len.into() }
    }

    fn emit(iu: InitiatorIu) -> Vec<u8> {
        let mut bytes = vec![0xee; 256];
        let len = iu.emit(&mut bytes);
        bytes.truncate(len);
        assert_eq!(InitiatorIu::parse(&bytes, Some(68)), Ok(iu));
        bytes
    }

    fn command(data: Data) -> InitiatorIu {
        InitiatorIu::Command(CommandIu { tag: 9, lun: Lun(1), cdb: [0x2a; 16], data })
    }

    #[test]
    fn an_indirect_list_follows_its_header_unaligned() {
        let bytes = emit(command(Data::Out(&[piece(0x1100, 512), piece(0x2200, 1024)])));
        assert_eq!((bytes.len(), bytes[5], bytes[6], bytes[7]), (100, 0x20, 2, 0));
        assert_eq!(bytes[60..76], [0, 0, 0, 32, 0, 0, 6, 0, 0, 0, 0, 0, 0, 0, 0x11, 0]);
    }

    #[test]
    fn a_table_that_is_not_all_in_the_command_is_refused() {
        let mut bytes = emit(command(Data::In(&[piece(0, 512), piece(512, 512)])));
        bytes[7] = 1;
        assert_eq!(InitiatorIu::parse(&bytes, None), Err(Malformed::Descriptors));
    }

    #[test]
    fn immediate_data_lie_at_the_offset_of_the_login() {
        let bytes = emit(command(Data::Immediate { offset: 68, bytes: b"abc" }));
        assert_eq!((bytes[5], bytes[51], &bytes[68..]), (0x30, 3, &b"abc"[..]));
        assert_eq!(InitiatorIu::parse(&bytes, None), Err(Malformed::BufferFormat(0x30)));
        assert_eq!(InitiatorIu::parse(&bytes[..70], Some(68)), Err(Malformed::Truncated));
    }

    #[test]
    fn task_management_names_its_function_and_victim() {
        let task = TaskIu { tag: 1, lun: Lun(3), function: TaskFunction::ABORT_TASK, task_tag: 5 };
        let bytes = emit(InitiatorIu::Task(task));
        assert_eq!((bytes.len(), bytes[0], bytes[21], bytes[30], bytes[39]), (48, 1, 3, 1, 5));
    }
}
