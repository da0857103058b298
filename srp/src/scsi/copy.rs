//! EXTENDED COPY (LID1) from blocks to blocks: its parameter list, and our limits on that.

use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, IntoBytes};

use super::inquiry::{emit_page, page};
use super::{Identifier, Sense, wire_structs};

const MAX_DEVICES: u16 = 8;
const MAX_SEGMENTS: u16 = 8;
const MAX_DESCRIPTORS_LEN: u32 = 1024;
pub(crate) const MAX_LIST_LEN: u32 = size_of::<Header>() as u32 + MAX_DESCRIPTORS_LEN;
pub(crate) const MAX_SEGMENT_LEN: u32 = 32 << 20;
/// Any number are taken, and this is the most that every field for it can state.
const CONCURRENT_COPIES: u8 = 255;

const BLOCK_TO_BLOCK: u8 = 0x02;
const BY_IDENTIFIER: u8 = 0xe4;
/// In place of an index: the unit that the command was sent to.
const ADDRESSED_UNIT: u16 = 0xffff;

wire_structs! {
    struct Header {
        list_id: u8,
        flags: u8,
        devices_len: U16,
        reserved: U32,
        segments_len: U32,
        inline_len: U32,
    }

    /// A CSCD descriptor.
    struct DeviceDescriptor {
        kind: u8,
        device_type: u8,
        initiator_port: U16,
        designator: [u8; 24],
        /// The block length, under a byte of flags.
        block_size: U32,
    }

    struct SegmentDescriptor {
        kind: u8,
        flags: u8,
        len: U16,
        source: U16,
        destination: U16,
        reserved: U16,
        count: U16,
        source_block: U64,
        destination_block: U64,
    }

    struct OperatingParameters {
        data_len: U32,
        takes_no_list_id: u8,
        reserved: [u8; 3],
        max_devices: U16,
        max_segments: U16,
        max_descriptors_len: U32,
        max_segment_len: U32,
        inline_held_and_stream_limits: [u8; 14],
        total_concurrent_copies: U16,
        max_concurrent_copies: u8,
        granularities: [u8; 6],
        kinds_len: u8,
        kinds: [u8; 2],
    }
}

/// One end of a segment.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct CopyEnd {
    /// `None` is the unit that the command was sent to.
    pub unit: Option<Identifier>,
    /// What the sender takes the block size for, if it says.
    pub block_size: Option<u32>,
    pub first: u64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct CopySegment {
    pub source: CopyEnd,
    pub destination: CopyEnd,
    pub count: u16,
    /// DC: whether `count` is in the destination's blocks, and not the source's.
    pub counts_destination: bool,
}

pub(crate) fn parse_list(list: &[u8]) -> Result<Vec<CopySegment>, Sense> {
    const NO_LIST_ID: u8 = 3;
    let (header, rest) = Header::read_from_prefix(list).or(Err(Sense::BAD_LIST_LENGTH))?;
    let (devices, rest) =
        rest.split_at_checked(header.devices_len.get().into()).ok_or(Sense::BAD_LIST_LENGTH)?;
    let segments = rest.get(..header.segments_len.get() as usize).ok_or(Sense::BAD_LIST_LENGTH)?;
    if matches!((header.flags >> 3 & 3, header.list_id), (1, _) | (NO_LIST_ID, 1..)) {
        return Err(Sense::BAD_LIST_FIELD);
    }
    if header.inline_len != 0 {
        return Err(Sense::TOO_MUCH_INLINE_DATA);
    }
    let devices: &[DeviceDescriptor] = descriptors(devices, BY_IDENTIFIER, Sense::BAD_CSCD_TYPE)?;
    let segments: &[SegmentDescriptor] =
        descriptors(segments, BLOCK_TO_BLOCK, Sense::BAD_SEGMENT_TYPE)?;
    if devices.len() > MAX_DEVICES.into() {
        return Err(Sense::TOO_MANY_CSCDS);
    }
    if segments.len() > MAX_SEGMENTS.into() {
        return Err(Sense::TOO_MANY_SEGMENTS);
    }
    let parse = |(index, it): (usize, &SegmentDescriptor)| {
        parse_segment(it, devices).map_err(|sense| sense.in_segment(index))
    };
    segments.iter().enumerate().map(parse).collect()
}

/// A list of descriptors, all of one kind.
fn descriptors<T>(bytes: &[u8], kind: u8, other_kind: Sense) -> Result<&[T], Sense>
where
    T: FromBytes + zerocopy::Immutable + zerocopy::KnownLayout,
{
    if bytes.chunks(size_of::<T>()).any(|it| it[0] != kind) {
        return Err(other_kind);
    }
    <[T]>::ref_from_bytes(bytes).or(Err(Sense::BAD_LIST_LENGTH))
}

fn parse_segment(
    segment: &SegmentDescriptor,
    devices: &[DeviceDescriptor],
) -> Result<CopySegment, Sense> {
    const COUNTS_DESTINATION: u8 = 0x02;
    if usize::from(segment.len.get()) + 4 != size_of::<SegmentDescriptor>() {
        return Err(Sense::BAD_LIST_FIELD);
    }
    let end = |index: U16, first: U64| {
        let first = first.get();
        if index == ADDRESSED_UNIT {
            return Ok(CopyEnd { unit: None, block_size: None, first });
        }
        let device = devices.get(usize::from(index.get())).ok_or(Sense::NO_SUCH_CSCD)?;
        if device.device_type & 0x1f != 0 {
            return Err(Sense::WRONG_COPY_DEVICE);
        }
        let unit = Identifier::parse_one(&device.designator).ok_or(Sense::COPY_UNREACHABLE)?;
        let block_size = Some(device.block_size.get() & 0xff_ffff).filter(|&size| size != 0);
        Ok(CopyEnd { unit: Some(unit), block_size, first })
    };
    Ok(CopySegment {
        source: end(segment.source, segment.source_block)?,
        destination: end(segment.destination, segment.destination_block)?,
        count: segment.count.get(),
        counts_destination: segment.flags & COUNTS_DESTINATION != 0,
    })
}

/// The answer to RECEIVE COPY OPERATING PARAMETERS.
pub(crate) fn emit_parameters() -> Vec<u8> {
    let parameters = OperatingParameters {
        data_len: (size_of::<OperatingParameters>() as u32 - 4).into(),
        takes_no_list_id: 1,
        max_devices: MAX_DEVICES.into(),
        max_segments: MAX_SEGMENTS.into(),
        max_descriptors_len: MAX_DESCRIPTORS_LEN.into(),
        max_segment_len: MAX_SEGMENT_LEN.into(),
        total_concurrent_copies: u16::from(CONCURRENT_COPIES).into(),
        max_concurrent_copies: CONCURRENT_COPIES,
        kinds_len: 2,
        kinds: [BLOCK_TO_BLOCK, BY_IDENTIFIER],
        ..OperatingParameters::default()
    };
    parameters.as_bytes().to_vec()
}

/// The third-party copy page (0x8f), which says the same.
pub(crate) fn emit_copy_page() -> Vec<u8> {
    const COMMANDS: u16 = 0x0001;
    const PARAMETER_DATA: u16 = 0x0004;
    const DESCRIPTORS: u16 = 0x0008;
    const CSCD_IDS: u16 = 0x000c;
    const GENERAL: u16 = 0x8001;
    let descriptor = |kind: u16, len: u16, fields: &[&[u8]]| {
        let mut bytes = [&kind.to_be_bytes()[..], &len.to_be_bytes(), &fields.concat()].concat();
        bytes.resize(4 + usize::from(len), 0);
        bytes
    };
    let copies = u32::from(CONCURRENT_COPIES).to_be_bytes();
    let counts = [0, 0, MAX_DEVICES, MAX_SEGMENTS].map(u16::to_be_bytes);
    let body = [
        descriptor(COMMANDS, 8, &[&[6], &[0x83, 1, 0x00], &[0x84, 1, 0x03]]),
        descriptor(
            PARAMETER_DATA,
            28,
            &[counts.as_flattened(), &MAX_DESCRIPTORS_LEN.to_be_bytes()],
        ),
        descriptor(DESCRIPTORS, 4, &[&[2, BLOCK_TO_BLOCK, BY_IDENTIFIER]]),
        descriptor(CSCD_IDS, 4, &[&[0, 2], &ADDRESSED_UNIT.to_be_bytes()]),
        descriptor(GENERAL, 32, &[&copies, &copies, &MAX_SEGMENT_LEN.to_be_bytes()]),
    ];
    emit_page(page::THIRD_PARTY_COPY, &body.concat())
}
