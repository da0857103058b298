//! Mode pages: how initiators learn of write protection, the write cache and FUA. None can be changed.

use crate::scsi::Sense;
use crate::scsi::block::Capacity;
use crate::scsi::cdb::ModeQuery;

const CHANGEABLE: u8 = 1;
const SAVED: u8 = 3;
const ALL_SUBPAGES: u8 = 0xff;

/// Each page's code and contents.
const PAGES: [(u8, &[u8]); 4] = [
    // Error recovery is the storage's own affair.
    (0x01, &[0; 10]),
    // Caching: the write cache is on, so initiators must flush.
    (0x08, &[0x04, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0]),
    // Control: commands may be reordered, and those that another initiator aborts get a status.
    (0x0a, &[0, 0x10, 0, 0x40, 0, 0, 0xff, 0xff, 0, 0]),
    // No informational exceptions are reported.
    (0x1c, &[0; 10]),
];

pub(super) fn sense(
    query: ModeQuery,
    capacity: Capacity,
    read_only: bool,
) -> Result<Vec<u8>, Sense> {
    if query.control == SAVED {
        return Err(Sense::CANNOT_SAVE);
    }
    let mut pages = Vec::new();
    for (code, contents) in
        PAGES.into_iter().filter(|page| [page.0, ModeQuery::ALL_PAGES].contains(&query.page))
    {
        pages.extend([code, contents.len() as u8]);
        pages.extend(
            contents.iter().map(|&byte| if query.control == CHANGEABLE { 0 } else { byte }),
        );
    }
    if pages.is_empty() || ![0, ALL_SUBPAGES].contains(&query.subpage) {
        return Err(Sense::BAD_CDB_FIELD);
    }
    let descriptor = block_descriptor(capacity);
    let descriptor = if query.block_descriptor { descriptor.as_flattened() } else { &[] };
    let flags = ModeQuery::HAS_FUA | if read_only { ModeQuery::WRITE_PROTECTED } else { 0 };
    let rest = (descriptor.len() + pages.len()) as u8;
    let descriptor_len = descriptor.len() as u8;
    let header: &[u8] = if query.long {
        &[0, rest + 6, 0, flags, 0, 0, 0, descriptor_len]
    } else {
        &[rest + 3, 0, flags, descriptor_len]
    };
    Ok([header, descriptor, &pages].concat())
}

fn block_descriptor(capacity: Capacity) -> [[u8; 4]; 2] {
    [u32::try_from(capacity.blocks).unwrap_or(u32::MAX), capacity.block_size].map(u32::to_be_bytes)
}

/// Whether MODE SELECT's parameter list leaves everything as it is.
pub(super) fn select(list: &[u8], long: bool, capacity: Capacity) -> Result<(), Sense> {
    const SAVEABLE: u8 = 0x80;
    let (descriptor_len, rest) = match *list {
        [_, _, _, _, _, _, high, low, ref rest @ ..] if long => ([high, low], rest),
        [_, _, _, len, ref rest @ ..] if !long => ([0, len], rest),
        _ => return Err(Sense::BAD_LIST_LENGTH),
    };
    let (descriptor, mut pages) = rest
        .split_at_checked(u16::from_be_bytes(descriptor_len).into())
        .ok_or(Sense::BAD_LIST_LENGTH)?;
    let [blocks, block_size] = block_descriptor(capacity);
    // No blocks, and all that there can be, both leave the capacity as it is.
    let is_own = |count| descriptor == [count, block_size].as_flattened();
    if !descriptor.is_empty() && ![blocks, [0; 4], [0xff; 4]].into_iter().any(is_own) {
        return Err(Sense::BAD_LIST_FIELD);
    }
    while !pages.is_empty() {
        let (&[code, len], rest) = pages.split_first_chunk().ok_or(Sense::BAD_LIST_LENGTH)?;
        let own = PAGES.into_iter().find(|it| (it.0, it.1.len()) == (code & !SAVEABLE, len.into()));
        let (_, own) = own.ok_or(Sense::BAD_LIST_FIELD)?;
        let (contents, rest) = rest.split_at_checked(own.len()).ok_or(Sense::BAD_LIST_LENGTH)?;
        if contents != own {
            return Err(Sense::BAD_LIST_FIELD);
        }
        pages = rest;
    }
    Ok(())
}
