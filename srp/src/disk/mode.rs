//! MODE SENSE: how initiators learn of write protection, the write cache and FUA.

use crate::scsi::Sense;
use crate::scsi::block::Capacity;
use crate::scsi::cdb::ModeQuery;

const CHANGEABLE: u8 = 1;
const SAVED: u8 = 3;
const ALL_SUBPAGES: u8 = 0xff;

/// Each page's code and contents.
const PAGES: [(u8, &[u8]); 2] = [
    // Caching: the write cache is on, so initiators must flush.
    (0x08, &[0x04, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0]),
    // Control: commands may be reordered, and those that another initiator aborts get a status.
    (0x0a, &[0, 0x10, 0, 0x40, 0, 0, 0xff, 0xff, 0, 0]),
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
    let blocks = u32::try_from(capacity.blocks).unwrap_or(u32::MAX);
    let descriptor = [blocks.to_be_bytes(), capacity.block_size.to_be_bytes()];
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
