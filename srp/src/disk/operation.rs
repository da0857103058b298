//! What a command other than a read, a write or a flush has a storage thread do.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use super::medium::first_difference;
use super::{Backend, Fault, Medium};
use crate::scsi::Sense;
use crate::scsi::block::{Blocks, Capacity};
use crate::scsi::provisioning::LbaStatus;

/// How many bytes go to or from the backend at once. It is a multiple of every block size.
const CHUNK: u64 = 256 << 10;
/// How many holes one GET LBA STATUS looks for.
const MOST_HOLES: usize = 1024;

/// All ranges are in bytes, and are whole blocks that exist.
#[derive(Debug)]
pub(crate) enum Operation {
    Discard(Vec<Range<u64>>),
    /// Fills a range with one block. With `unmap`, zeros become a hole.
    WriteSame {
        range: Range<u64>,
        block: Vec<u8>,
        unmap: bool,
    },
    /// The first half of the data is what must be there, and the second replaces it.
    CompareAndWrite {
        offset: u64,
        data: Vec<u8>,
    },
    /// The segment with this index of an EXTENDED COPY. It runs on its destination.
    Copy {
        source: Arc<Medium>,
        from: Range<u64>,
        to: u64,
        index: usize,
    },
    /// Reads a range, and compares each of its blocks with `block` unless that is empty.
    Verify {
        range: Range<u64>,
        block: Vec<u8>,
    },
    ReadAhead {
        offset: u64,
        len: u64,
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
        !matches!(self, Self::Verify { .. } | Self::ReadAhead { .. } | Self::LbaStatus { .. })
    }

    /// Returns the command's answer, which most have none of.
    pub fn run(&self, medium: &Medium) -> Result<Vec<u8>, Fault> {
        match *self {
            Self::Discard(ref ranges) => ranges.iter().try_for_each(|it| medium.discard(it))?,
            Self::WriteSame { ref range, ref block, unmap } => {
                write_same(medium, range, block, unmap)?;
            }
            Self::CompareAndWrite { offset, ref data } => {
                let (old, new) = data.split_at(data.len() / 2);
                medium.compare_and_write(old, new, offset)?;
            }
            Self::Copy { ref source, ref from, to, .. } => copy(source, from, medium, to)?,
            Self::Verify { ref range, ref block } => verify(medium, range, block)?,
            Self::ReadAhead { offset, len } => medium.backend.read_ahead(offset, len),
            Self::LbaStatus { first, capacity, len } => {
                let wanted = LbaStatus::count_within(len).max(1);
                let mut list =
                    lba_status(&*medium.backend, first, capacity, wanted).map_err(Fault::Read)?;
                list.truncate(wanted);
                let mut answer = LbaStatus::emit_list(&list);
                answer.truncate(len as usize);
                return Ok(answer);
            }
        }
        Ok(Vec::new())
    }

    /// What to tell the initiator if it fails.
    pub fn sense(&self, fault: &Fault) -> Sense {
        match self {
            Self::Copy { index, .. } => fault.sense().aborting_copy().in_segment(*index),
            _ => fault.sense(),
        }
    }
}

fn write_same(medium: &Medium, range: &Range<u64>, block: &[u8], unmap: bool) -> Result<(), Fault> {
    let len = range.end - range.start;
    if unmap && is_zeros(block) && medium.punch_hole(range.start, len)? {
        return Ok(());
    }
    let data = block.repeat(len.min(CHUNK) as usize / block.len());
    chunks(range).try_for_each(|(offset, len)| medium.write(&data[..len], offset))
}

fn verify(medium: &Medium, range: &Range<u64>, block: &[u8]) -> Result<(), Fault> {
    let mut buffer = vec![0; (range.end - range.start).min(CHUNK) as usize];
    chunks(range).try_for_each(|(offset, len)| {
        medium.read(&mut buffer[..len], offset)?;
        if block.is_empty() {
            return Ok(());
        }
        let difference =
            buffer[..len].chunks(block.len()).find_map(|it| first_difference(it, block));
        difference.map_or(Ok(()), |at| Err(Fault::Miscompare(at)))
    })
}

/// As if all were read before any is written. Holes stay holes.
fn copy(source: &Medium, from: &Range<u64>, destination: &Medium, to: u64) -> Result<(), Fault> {
    let mut buffer = vec![0; (from.end - from.start).min(CHUNK) as usize];
    let mut pieces: Vec<_> = chunks(from).collect();
    if std::ptr::eq(source, destination) && from.contains(&to) {
        pieces.reverse();
    }
    for (start, len) in pieces {
        let data = &mut buffer[..len];
        source.read(data, start)?;
        // Looking for a hole can take as long as the data before it are.
        let has_zeros = data.chunks(512).any(is_zeros);
        // Only what was just read as zeros is taken for a hole, so a racing write does no harm.
        let mut done = 0;
        while done < len {
            let at = start + done as u64;
            let hole = if has_zeros { source.backend.next_hole(at) } else { Ok(None) };
            let hole = hole.map_err(Fault::Read)?.unwrap_or(0..0);
            let within = |offset: u64| offset.saturating_sub(start).min(len as u64) as usize;
            let hole = within(hole.start).max(done)..within(hole.end);
            let hole = if hole.is_empty() { len..len } else { hole };
            let offset = |index: usize| to + (start - from.start) + index as u64;
            let is_punched = !hole.is_empty()
                && is_zeros(&data[hole.clone()])
                && destination.punch_hole(offset(hole.start), hole.len() as u64)?;
            let end = if is_punched { hole.start } else { hole.end };
            if end > done {
                destination.write(&data[done..end], offset(done))?;
            }
            done = hole.end;
        }
    }
    Ok(())
}

fn is_zeros(data: &[u8]) -> bool {
    data.iter().all(|&byte| byte == 0)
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

    fn sparse(size: u64) -> (tempfile::NamedTempFile, Arc<Medium>) {
        let image = tempfile::NamedTempFile::new().unwrap();
        image.as_file().set_len(size).unwrap();
        let backend = FileBackend::open(&image).unwrap();
        (image, Arc::new(Medium::new(Arc::new(backend))))
    }

    fn status(medium: &Medium, block_size: u32, first: u64) -> Vec<(u64, u32, bool)> {
        let blocks = medium.backend.size() / u64::from(block_size);
        let capacity = Capacity { blocks, block_size, thin: true, reads_zeros: true };
        let answer = Operation::LbaStatus { first, capacity, len: 4096 }.run(medium).unwrap();
        let list = LbaStatus::parse_list(&answer).unwrap();
        list.map(|it| (it.blocks.first, it.blocks.count, it.is_mapped)).collect()
    }

    #[test]
    fn a_block_with_any_data_is_mapped() {
        let (_image, medium) = sparse(4 * MIB);
        for offset in [MIB + 8192, MIB + 32768, MIB + 65536] {
            medium.write(&[1; 4096], offset).unwrap();
        }
        assert_eq!(status(&medium, 65536, 3), [(3, 13, false), (16, 2, true), (18, 46, false)]);
    }

    #[test]
    fn a_hole_too_long_for_one_descriptor_takes_two() {
        let (_image, medium) = sparse(3 << 40);
        let rest = (1 << 31) + 1;
        assert_eq!(status(&medium, 512, 0), [(0, u32::MAX, false), (u32::MAX.into(), rest, false)]);
    }

    #[test]
    fn what_a_truncated_file_has_lost_is_no_hole() {
        let (image, medium) = sparse(4 * MIB);
        image.as_file().set_len(MIB).unwrap();
        assert_eq!(status(&medium, 4096, 0), [(0, 256, false), (256, 768, true)]);
    }

    #[test]
    fn a_copy_onto_itself_moves_what_was_there_and_keeps_its_holes() {
        for (from, to) in [(0, 8192), (8192, 0)] {
            let (image, medium) = sparse(2 * MIB);
            let mut random = fastrand::Rng::with_seed(from);
            for page in (0..MIB / 4096).filter(|page| page % 7 < 2) {
                let data: Vec<_> = std::iter::repeat_with(|| random.u8(..)).take(4096).collect();
                medium.write(&data, page * 4096).unwrap();
            }
            let mut expected = std::fs::read(&image).unwrap();
            expected.copy_within(from as usize..(from + MIB) as usize, to as usize);
            let source = Arc::clone(&medium);
            Operation::Copy { source, from: from..from + MIB, to, index: 0 }.run(&medium).unwrap();
            assert!(std::fs::read(&image).unwrap() == expected);
            assert!(image.as_file().metadata().unwrap().blocks() * 512 < MIB * 3 / 4);
        }
    }

    #[test]
    fn only_zeros_with_the_unmap_bit_become_a_hole() {
        let (image, medium) = sparse(2 * MIB);
        for (byte, unmap, is_hole) in [(7, true, false), (0, false, false), (0, true, true)] {
            let same = Operation::WriteSame { range: 0..MIB + 4096, block: vec![byte; 512], unmap };
            same.run(&medium).unwrap();
            let mut data = vec![9; MIB as usize + 4097];
            image.as_file().read_exact_at(&mut data, 0).unwrap();
            assert!(data.pop() == Some(0) && data.iter().all(|&it| it == byte));
            assert_eq!(image.as_file().metadata().unwrap().blocks() == 0, is_hole);
        }
    }
}
