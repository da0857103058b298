//! The data that only block devices exchange: capacity, limits, and lists of blocks to unmap.

use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, IntoBytes};

use super::inquiry::{emit_page, page, page_body};
use super::{clip, padded, wire_structs};

wire_structs! {
    struct Capacity10 {
        last_block: U32,
        block_size: U32,
    }

    struct Capacity16 {
        last_block: U64,
        block_size: U32,
        protection: u8,
        exponents: u8,
        provisioning: u8,
        rest: [u8; 17],
    }

    struct LimitsPage {
        flags: u8,
        max_compare_and_write: u8,
        optimal_granularity: U16,
        max_transfer: U32,
        optimal_transfer: U32,
        max_prefetch: U32,
        max_unmap_blocks: U32,
        max_unmap_extents: U32,
        unmap_granularity: U32,
        unmap_alignment: U32,
        max_write_same: U64,
        atomic: [u8; 20],
    }

    struct UnmapHeader {
        data_len: U16,
        extents_len: U16,
        reserved: U32,
    }

    struct UnmapExtent {
        first: U64,
        count: U32,
        reserved: U32,
    }
}

/// A run of logical blocks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Blocks {
    pub first: u64,
    pub count: u32,
}

/// The answer to READ CAPACITY.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Capacity {
    pub blocks: u64,
    pub block_size: u32,
    /// Whether blocks can be unmapped.
    pub thin: bool,
    /// Whether unmapped blocks read as zeros.
    pub reads_zeros: bool,
}

impl Capacity {
    pub const LEN_10: usize = size_of::<Capacity10>();
    pub const LEN_16: usize = size_of::<Capacity16>();
    const THIN: u8 = 0x80;
    const READS_ZEROS: u8 = 0x40;

    /// Reads the short form, unless it says that only the long form can hold the size.
    pub fn parse_10(data: &[u8]) -> Option<Self> {
        let (wire, _) = Capacity10::read_from_prefix(data).ok()?;
        Self::checked(wire.last_block.get().checked_add(1)?.into(), wire.block_size.get(), 0)
    }

    pub fn parse_16(data: &[u8]) -> Option<Self> {
        let wire: Capacity16 = padded(Some(data).filter(|data| data.len() >= 12)?);
        Self::checked(
            wire.last_block.get().checked_add(1)?,
            wire.block_size.get(),
            wire.provisioning,
        )
    }

    fn checked(blocks: u64, block_size: u32, provisioning: u8) -> Option<Self> {
        let thin = provisioning & Self::THIN != 0;
        let reads_zeros = thin && provisioning & Self::READS_ZEROS != 0;
        blocks.checked_mul(block_size.into())?;
        Self::is_block_size(block_size).then_some(Self { blocks, block_size, thin, reads_zeros })
    }

    pub fn is_block_size(size: u32) -> bool {
        size.is_power_of_two() && (512..=65536).contains(&size)
    }

    pub fn emit_10(self) -> Vec<u8> {
        let last_block = u32::try_from(self.blocks - 1).unwrap_or(u32::MAX).into();
        Capacity10 { last_block, block_size: self.block_size.into() }.as_bytes().to_vec()
    }

    pub fn emit_16(self) -> Vec<u8> {
        let wire = Capacity16 {
            last_block: (self.blocks - 1).into(),
            block_size: self.block_size.into(),
            provisioning: u8::from(self.thin) * Self::THIN
                + u8::from(self.reads_zeros) * Self::READS_ZEROS,
            ..Capacity16::default()
        };
        wire.as_bytes().to_vec()
    }

    pub fn bytes(self) -> u64 {
        self.blocks * u64::from(self.block_size)
    }
}

/// How much a disk takes in one command, in blocks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct BlockLimits(LimitsPage);

impl BlockLimits {
    /// The longest WRITE SAME, if the disk states one.
    pub fn max_write_same(&self) -> Option<u64> {
        Some(self.0.max_write_same.get()).filter(|&blocks| blocks != 0)
    }

    /// Reads the block limits page (0xb0).
    pub fn parse(data: &[u8]) -> Option<Self> {
        Some(Self(padded(page_body(data, page::BLOCK_LIMITS)?)))
    }

    /// The longest read or write, if the disk states one.
    pub fn max_transfer(&self) -> Option<u32> {
        Some(self.0.max_transfer.get()).filter(|&blocks| blocks != 0)
    }

    /// The longest UNMAP, if the disk has that command.
    pub fn max_unmap(&self) -> Option<u32> {
        let blocks = self.0.max_unmap_blocks.get();
        (blocks != 0 && self.0.max_unmap_extents.get() != 0).then_some(blocks)
    }
}

/// What our target states in the block limits page, in blocks.
pub(crate) struct Limits {
    pub transfer: u32,
    pub compare_and_write: u8,
    pub write_same: u32,
    /// Blocks and extents.
    pub unmap: Option<(u32, u32)>,
    /// Of transfers that need no read, and of holes.
    pub granularity: u16,
}

impl Limits {
    pub fn emit(&self) -> Vec<u8> {
        /// WSNZ.
        const REFUSES_EMPTY_WRITE_SAME: u8 = 0x01;
        const ALIGNED_AT_ZERO: u32 = 1 << 31;
        let (unmap_blocks, unmap_extents) = self.unmap.unwrap_or_default();
        let page = LimitsPage {
            flags: REFUSES_EMPTY_WRITE_SAME,
            max_compare_and_write: self.compare_and_write,
            optimal_granularity: self.granularity.into(),
            max_transfer: self.transfer.into(),
            max_unmap_blocks: unmap_blocks.into(),
            max_unmap_extents: unmap_extents.into(),
            unmap_granularity: u32::from(self.granularity).into(),
            unmap_alignment: ALIGNED_AT_ZERO.into(),
            max_write_same: u64::from(self.write_same).into(),
            ..LimitsPage::default()
        };
        emit_page(page::BLOCK_LIMITS, page.as_bytes())
    }
}

/// Whether the write cache is on, if this answer to MODE SENSE(6) has the caching page.
pub(crate) fn has_write_cache(data: &[u8]) -> Option<bool> {
    const CACHING: u8 = 0x08;
    const SAVEABLE: u8 = 0x80;
    const HAS_SUBPAGE: u8 = 0x40;
    const ENABLED: u8 = 0x04;
    let &[len, _, _, descriptors_len] = data.first_chunk()?;
    let mut pages = clip(data, usize::from(len) + 1).get(4 + usize::from(descriptors_len)..)?;
    loop {
        let len = match *pages {
            [code, 1..=u8::MAX, flags, ..] if code & !SAVEABLE == CACHING => {
                return Some(flags & ENABLED != 0);
            }
            [code, _, high, low, ..] if code & HAS_SUBPAGE != 0 => {
                4 + usize::from(u16::from_be_bytes([high, low]))
            }
            [_, len, ..] => 2 + usize::from(len),
            _ => return None,
        };
        pages = pages.get(len..)?;
    }
}

/// The length of UNMAP's parameter list with so many extents.
pub(crate) const fn unmap_list_len(extents: usize) -> usize {
    size_of::<UnmapHeader>() + extents * size_of::<UnmapExtent>()
}

/// UNMAP's parameter list for one extent.
pub(crate) fn emit_unmap_list(blocks: Blocks) -> [u8; unmap_list_len(1)] {
    let header = UnmapHeader {
        data_len: (unmap_list_len(1) as u16 - 2).into(),
        extents_len: (size_of::<UnmapExtent>() as u16).into(),
        reserved: U32::ZERO,
    };
    let extent =
        UnmapExtent { first: blocks.first.into(), count: blocks.count.into(), reserved: U32::ZERO };
    let mut list = [0; unmap_list_len(1)];
    let (head, tail) = list.split_at_mut(size_of::<UnmapHeader>());
    head.copy_from_slice(header.as_bytes());
    tail.copy_from_slice(extent.as_bytes());
    list
}

/// The whole extents of UNMAP's parameter list.
pub(crate) fn parse_unmap_list(list: &[u8]) -> Option<impl Iterator<Item = Blocks>> {
    let (header, extents) = UnmapHeader::read_from_prefix(list).ok()?;
    let extents = clip(extents, header.extents_len.get().into());
    let extents = extents.chunks_exact(size_of::<UnmapExtent>()).map(padded::<UnmapExtent>);
    Some(extents.map(|extent| Blocks { first: extent.first.get(), count: extent.count.get() }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn past_two_tebibytes_only_the_long_form_has_the_size() {
        let capacity =
            Capacity { blocks: 5 << 31, block_size: 512, thin: true, reads_zeros: false };
        assert_eq!(capacity.emit_10(), [0xff, 0xff, 0xff, 0xff, 0, 0, 2, 0]);
        assert_eq!(Capacity::parse_10(&capacity.emit_10()), None);
        let long = capacity.emit_16();
        assert_eq!(long[..15], [0, 0, 0, 2, 0x7f, 0xff, 0xff, 0xff, 0, 0, 2, 0, 0, 0, 0x80]);
        assert_eq!(Capacity::parse_16(&long), Some(capacity));
    }

    #[test]
    fn the_caching_page_is_found_behind_a_descriptor_and_other_pages() {
        let start = [&[24, 0, 0, 8][..], &[8; 8], &[0x01, 2, 8, 8], &[0x4a, 1, 0, 1, 8]].concat();
        let with = |flags| has_write_cache(&[&start[..], &[0x88, 2, flags, 0]].concat());
        assert_eq!((with(0x04), with(0xfb)), (Some(true), Some(false)));
        assert_eq!(has_write_cache(&start), None);
    }

    #[test]
    fn absurd_capacities_are_refused() {
        assert_eq!(Capacity::parse_10(&[0, 0, 0, 9, 0, 0, 0, 0]), None);
        assert_eq!(Capacity::parse_16(&[0x7f, 0, 0, 0, 0, 0, 0, 0, 0, 0, 2, 0]), None);
    }

    #[test]
    fn an_unmap_list_is_laid_out_as_linux_sends_it() {
        let blocks = Blocks { first: 0x1_0000_0002, count: 3 };
        let list = emit_unmap_list(blocks);
        assert_eq!(list[..20], [0, 22, 0, 16, 0, 0, 0, 0, 0, 0, 0, 1, 0, 0, 0, 2, 0, 0, 0, 3]);
        assert!(parse_unmap_list(&list).unwrap().eq([blocks]));
    }

    #[test]
    fn limits_are_where_linux_reads_them() {
        let unmap = Some((2, 3));
        let page =
            Limits { transfer: 1, unmap, granularity: 4, compare_and_write: 5, write_same: 6 }
                .emit();
        assert_eq!((page[5], page[43]), (5, 6));
        assert_eq!((page.len(), page[11], page[23], page[27], page[31]), (64, 1, 2, 3, 4));
    }
}
