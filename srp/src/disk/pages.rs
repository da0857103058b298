//! A disk's pages of vital product data.

use super::Unit;
use super::unit::{MAX_TRANSFER, MAX_UNMAP, MAX_UNMAP_EXTENTS, MAX_WRITE_SAME};
use crate::scsi::block::Limits;
use crate::scsi::inquiry::{emit_page, page};
use crate::scsi::provisioning::Provisioning;
use crate::scsi::{Sense, clip, copy};

/// A page of the cache, and the smallest hole that file systems commonly make.
const GRANULARITY: u32 = 4096;
/// As much as an INQUIRY with a length of one byte can fetch.
const LONGEST_SERIAL_PAGE: usize = 251;

const PAGES: [u8; 9] = [
    page::SUPPORTED,
    page::SERIAL_NUMBER,
    page::IDENTIFICATION,
    page::EXTENDED,
    page::THIRD_PARTY_COPY,
    page::BLOCK_LIMITS,
    page::CHARACTERISTICS,
    page::PROVISIONING,
    page::WRITE_VERIFIER,
];

/// Any but the write verifier's, as seen through the port with this relative identifier.
pub(super) fn emit(unit: &Unit, code: u8, port: u16) -> Result<Vec<u8>, Sense> {
    let blocks = |bytes: u32| bytes.div_ceil(unit.capacity.block_size);
    let unmaps = !unit.read_only;
    Ok(match code {
        page::SUPPORTED => emit_page(code, &PAGES),
        page::SERIAL_NUMBER => {
            let serial = unit.serial.clone().unwrap_or_else(|| unit.identifier.hex());
            emit_page(code, clip(serial.as_bytes(), LONGEST_SERIAL_PAGE))
        }
        page::IDENTIFICATION => unit.identifier.emit(port),
        page::EXTENDED => {
            const SIMPLE_TASKS: u8 = 0x01;
            const VOLATILE_CACHE: u8 = 0x01;
            /// LUICLR: one unit's report of a changed list of LUNs stands for all.
            const ONE_REPORT: u8 = 0x01;
            emit_page(
                code,
                &[&[0, SIMPLE_TASKS, VOLATILE_CACHE, ONE_REPORT][..], &[0; 56]].concat(),
            )
        }
        page::THIRD_PARTY_COPY => copy::emit_copy_page(),
        page::BLOCK_LIMITS => Limits {
            transfer: blocks(MAX_TRANSFER),
            compare_and_write: unit.max_compare_and_write(),
            write_same: blocks(MAX_WRITE_SAME),
            unmap: unmaps.then(|| (blocks(MAX_UNMAP), MAX_UNMAP_EXTENTS as u32)),
            granularity: blocks(GRANULARITY) as u16,
        }
        .emit(),
        // Nothing is known of the medium's speed or shape.
        page::CHARACTERISTICS => emit_page(code, &[0; 60]),
        page::PROVISIONING => Provisioning {
            unmap: unmaps,
            write_same_16: unmaps,
            write_same_10: unmaps,
            reads_zeros: unit.capacity.reads_zeros,
        }
        .emit(),
        _ => return Err(Sense::BAD_CDB_FIELD),
    })
}
