//! What a command other than a read, a write or a flush has a storage thread do.

use std::io;
use std::ops::Range;

use super::Backend;
use crate::scsi::block::{Blocks, Capacity};
use crate::scsi::provisioning::LbaStatus;

/// How many bytes go to or from the backend at once. It is a multiple of every block size.
const CHUNK: u64 = 256 << 10;
/// How many holes one GET LBA STATUS looks for.
const MOST_HOLES: usize = 1024;

/// All ranges are in bytes, and are whole blocks that exist.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Operation {
    Discard(Vec<Range<u64>>),
    /// Fills a range with one block. With `unmap`, zeros become a hole.
    WriteSame {
        range: Range<u64>,
        block: Vec<u8>,
        unmap: bool,
    },
    /// Finds the holes from block `first` on, for an answer of up to `len` bytes.
    LbaStatus {
        first: u64,
        capacity: Capacity,
        len: u32,
    },
}

impl Operation {
    /// Whether it may change a block.
    pub fn writes(&self) -> bool {
        !matches!(self, Self::LbaStatus { .. })
    }

    /// Returns the command's answer, which most have none of.
    pub fn run(&self, backend: &dyn Backend) -> io::Result<Vec<u8>> {
        match self {
            Self::Discard(ranges) => {
                ranges.iter().try_for_each(|it| backend.discard(it.start, it.end - it.start))?;
            }
            Self::WriteSame { range, block, unmap } => write_same(backend, range, block, *unmap)?,
            &Self::LbaStatus { first, capacity, len } => {
                let mut list = lba_status(backend, first, capacity, LbaStatus::count_within(len))?;
                list.truncate(LbaStatus::count_within(len).max(1));
                let mut answer = LbaStatus::emit_list(&list);
                answer.truncate(len as usize);
                return Ok(answer);
            }
        }
        Ok(Vec::new())
    }
}

fn write_same(
    backend: &dyn Backend,
    range: &Range<u64>,
    block: &[u8],
    unmap: bool,
) -> io::Result<()> {
    let len = range.end - range.start;
    if unmap && block.iter().all(|&byte| byte == 0) && backend.punch_hole(range.start, len)? {
        return Ok(());
    }
    let data = block.repeat(len.min(CHUNK) as usize / block.len());
    chunks(range).try_for_each(|(offset, len)| backend.write_at(&data[..len], offset))
}

/// The offset and length of each piece of a range.
fn chunks(range: &Range<u64>) -> impl Iterator<Item = (u64, usize)> {
    let end = range.end;
    range.clone().step_by(CHUNK as usize).map(move |at| (at, (end - at).min(CHUNK) as usize))
}

/// Describes the blocks from `first` on, until it has more than `wanted` descriptors.
fn lba_status(
    backend: &dyn Backend,
    first: u64,
    capacity: Capacity,
    wanted: usize,
) -> io::Result<Vec<LbaStatus>> {
    let block_size = u64::from(capacity.block_size);
    let mut list: Vec<LbaStatus> = Vec::new();
    let mut next = first;
    for _ in 0..MOST_HOLES {
        if next == capacity.blocks || list.len() > wanted {
            break;
        }
        let hole = backend.next_hole(next * block_size)?.unwrap_or(u64::MAX..u64::MAX);
        // A block that is a hole only in part is mapped.
        let start = hole.start.div_ceil(block_size).clamp(next, capacity.blocks);
        let end = (hole.end / block_size).clamp(start, capacity.blocks);
        let (end, is_mapped) = match start > next {
            true => (start, true),
            false if end > next => (end, false),
            false => (next + 1, true),
        };
        let count = u32::try_from(end - next).unwrap_or(u32::MAX);
        let last = list.last_mut().filter(|last| last.is_mapped == is_mapped);
        match last.and_then(|last| Some((last.blocks.count.checked_add(count)?, last))) {
            Some((sum, last)) => last.blocks.count = sum,
            None => list.push(LbaStatus { blocks: Blocks { first: next, count }, is_mapped }),
        }
        next += u64::from(count);
    }
    Ok(list)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::{FileExt, MetadataExt};

    use super::*;
    use crate::FileBackend;

    const MIB: u64 = 1 << 20;

    fn sparse(size: u64) -> (tempfile::NamedTempFile, FileBackend) {
        let image = tempfile::NamedTempFile::new().unwrap();
        image.as_file().set_len(size).unwrap();
        let backend = FileBackend::open(&image).unwrap();
        (image, backend)
    }

    fn status(backend: &FileBackend, block_size: u32, first: u64) -> Vec<(u64, u32, bool)> {
        let blocks = backend.size() / u64::from(block_size);
        let capacity = Capacity { blocks, block_size, thin: true, reads_zeros: true };
        let answer = Operation::LbaStatus { first, capacity, len: 4096 }.run(backend).unwrap();
        let list = LbaStatus::parse_list(&answer).unwrap();
        list.map(|it| (it.blocks.first, it.blocks.count, it.is_mapped)).collect()
    }

    #[test]
    fn a_block_with_any_data_is_mapped() {
        let (_image, backend) = sparse(4 * MIB);
        for offset in [MIB + 8192, MIB + 32768, MIB + 65536] {
            backend.write_at(&[1; 4096], offset).unwrap();
        }
        assert_eq!(status(&backend, 65536, 3), [(3, 13, false), (16, 2, true), (18, 46, false)]);
    }

    #[test]
    fn a_hole_too_long_for_one_descriptor_takes_two() {
        let (_image, backend) = sparse(3 << 40);
        let rest = (1 << 31) + 1;
        assert_eq!(
            status(&backend, 512, 0),
            [(0, u32::MAX, false), (u32::MAX.into(), rest, false)]
        );
    }

    #[test]
    fn what_a_truncated_file_has_lost_is_no_hole() {
        let (image, backend) = sparse(4 * MIB);
        image.as_file().set_len(MIB).unwrap();
        assert_eq!(status(&backend, 4096, 0), [(0, 256, false), (256, 768, true)]);
    }

    #[test]
    fn only_zeros_with_the_unmap_bit_become_a_hole() {
        let (image, backend) = sparse(2 * MIB);
        for (byte, unmap, is_hole) in [(7, true, false), (0, false, false), (0, true, true)] {
            let same = Operation::WriteSame { range: 0..MIB + 4096, block: vec![byte; 512], unmap };
            same.run(&backend).unwrap();
            let mut data = vec![9; MIB as usize + 4097];
            image.as_file().read_exact_at(&mut data, 0).unwrap();
            assert!(data.pop() == Some(0) && data.iter().all(|&it| it == byte));
            assert_eq!(image.as_file().metadata().unwrap().blocks() == 0, is_hole);
        }
    }
}
