//! Thin provisioning: how a disk unmaps blocks, and which of them are mapped.

use zerocopy::big_endian::{U32, U64};
use zerocopy::{FromBytes, IntoBytes};

use super::block::Blocks;
use super::inquiry::{emit_page, page, page_body};
use super::{clip, padded, wire_structs};

wire_structs! {
    struct StatusHeader {
        data_len: U32,
        reserved: U32,
    }

    struct StatusDescriptor {
        first: U64,
        count: U32,
        status: u8,
        reserved: [u8; 3],
    }
}

/// The logical block provisioning page (0xb2).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Provisioning {
    /// LBPU: UNMAP unmaps.
    pub unmap: bool,
    /// LBPWS and LBPWS10: WRITE SAME of that length takes the UNMAP bit.
    pub write_same_16: bool,
    pub write_same_10: bool,
    /// LBPRZ: unmapped blocks read as zeros.
    pub reads_zeros: bool,
}

impl Provisioning {
    const LBPU: u8 = 0x80;
    const LBPWS: u8 = 0x40;
    const LBPWS10: u8 = 0x20;
    const LBPRZ: u8 = 0x04;

    pub fn parse(data: &[u8]) -> Option<Self> {
        let &[_, flags] = page_body(data, page::PROVISIONING)?.first_chunk()?;
        Some(Self {
            unmap: flags & Self::LBPU != 0,
            write_same_16: flags & Self::LBPWS != 0,
            write_same_10: flags & Self::LBPWS10 != 0,
            reads_zeros: flags & Self::LBPRZ != 0,
        })
    }

    /// The page of a thin disk.
    pub fn emit(self) -> Vec<u8> {
        const THIN: u8 = 2;
        let flags = u8::from(self.unmap) * Self::LBPU
            + u8::from(self.write_same_16) * Self::LBPWS
            + u8::from(self.write_same_10) * Self::LBPWS10
            + u8::from(self.reads_zeros) * Self::LBPRZ;
        emit_page(page::PROVISIONING, &[0, flags, THIN, 0])
    }
}

/// A descriptor in the answer to GET LBA STATUS.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct LbaStatus {
    pub blocks: Blocks,
    /// False only if they are known to be deallocated or anchored.
    pub is_mapped: bool,
}

impl LbaStatus {
    const MAPPED: u8 = 0;
    const DEALLOCATED: u8 = 1;
    const ANCHORED: u8 = 2;

    /// How many descriptors an answer of `len` bytes has room for.
    pub fn count_within(len: u32) -> usize {
        (len as usize).saturating_sub(size_of::<StatusHeader>()) / size_of::<StatusDescriptor>()
    }

    /// The whole descriptors of an answer.
    pub fn parse_list(data: &[u8]) -> Option<impl Iterator<Item = Self>> {
        let (header, rest) = StatusHeader::read_from_prefix(data).ok()?;
        let rest = clip(rest, header.data_len.get().checked_sub(4)? as usize);
        let all = rest.chunks_exact(size_of::<StatusDescriptor>()).map(padded::<StatusDescriptor>);
        Some(all.map(|it| Self {
            blocks: Blocks { first: it.first.get(), count: it.count.get() },
            is_mapped: !matches!(it.status & 0xf, Self::DEALLOCATED | Self::ANCHORED),
        }))
    }

    pub fn emit_list(list: &[Self]) -> Vec<u8> {
        let data_len = (4 + list.len() * size_of::<StatusDescriptor>()) as u32;
        let header = StatusHeader { data_len: data_len.into(), reserved: U32::ZERO };
        let descriptor = |it: &Self| StatusDescriptor {
            first: it.blocks.first.into(),
            count: it.blocks.count.into(),
            status: if it.is_mapped { Self::MAPPED } else { Self::DEALLOCATED },
            reserved: [0; 3],
        };
        let descriptors: Vec<_> = list.iter().map(descriptor).collect();
        [header.as_bytes(), descriptors.as_bytes()].concat()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_flags_are_where_linux_reads_them() {
        let page = Provisioning { write_same_16: true, reads_zeros: true, ..Default::default() };
        assert_eq!(page.emit(), [0, 0xb2, 0, 4, 0, 0x44, 2, 0]);
        assert_eq!(Provisioning::parse(&page.emit()), Some(page));
    }

    #[test]
    fn a_status_list_cut_short_yields_its_whole_descriptors() {
        let hole = LbaStatus { blocks: Blocks { first: 1 << 32, count: 9 }, is_mapped: false };
        let data = LbaStatus::emit_list(&[hole, hole]);
        assert_eq!(data[..21], [0, 0, 0, 36, 0, 0, 0, 0, 0, 0, 0, 1, 0, 0, 0, 0, 0, 0, 0, 9, 1]);
        assert!(LbaStatus::parse_list(&data[..39]).unwrap().eq([hole]));
    }
}
