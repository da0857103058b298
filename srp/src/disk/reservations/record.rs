//! The text in which reservations outlast the target.
//!
//! ```text
//! ferrib reservations 1
//! disk naa.3123456789abcdef
//! key 0000000000000abc initiator 00000000000000000002c90300001234 port 0002c90300001679 holds 5
//! key 0000000000000def initiator 00000000000000000002c90300005678 port 0002c90300001679
//! crc32 0a1b2c3d
//! ```

use ferrib_wire::Guid;

use super::Registrant;
use super::table::{MAX_REGISTRATIONS, Registration, Reservation, Table};
use crate::InitiatorId;
use crate::scsi::Identifier;
use crate::scsi::persistent::Type;

const TITLE: &str = "ferrib reservations ";
const VERSION: &str = "1";
pub(in crate::disk) const LONGEST_RECORD: u64 = 128 * MAX_REGISTRATIONS as u64;

/// It is empty if there is nothing to keep.
pub(super) fn emit(table: &Table, unit: &Identifier) -> Vec<u8> {
    if !table.persists || table.registrations.is_empty() {
        return Vec::new();
    }
    emit_for(table, &unit.to_string()).into()
}

fn emit_for(table: &Table, unit: &str) -> String {
    let mut text = format!("{TITLE}{VERSION}\ndisk {unit}\n");
    for &Registration { nexus, key } in &table.registrations {
        let initiator = u128::from_be_bytes(nexus.initiator.to_bytes());
        let port = nexus.port.0;
        let holds = table.held_by(nexus).map(|kind| format!(" holds {}", kind.code()));
        let holds = holds.unwrap_or_default();
        text += &format!("key {key:016x} initiator {initiator:032x} port {port:016x}{holds}\n");
    }
    format!("{text}crc32 {:08x}\n", crc32fast::hash(text.as_bytes()))
}

/// The disk that a record is of, and its table, unless the record is empty.
pub(super) fn parse(record: &[u8]) -> Result<Option<(String, Table)>, String> {
    if record.is_empty() {
        return Ok(None);
    }
    let text = String::from_utf8_lossy(record);
    let version = text.lines().next().and_then(|line| line.strip_prefix(TITLE));
    if let Some(version) = version.filter(|it| *it != VERSION && it.parse::<u32>().is_ok()) {
        return Err(format!(
            "the record has format {version}, and this release reads only {VERSION}"
        ));
    }
    // Writing it again checks the words, the checksum and who holds what, all at once.
    let (disk, table) = parse_lines(&text)
        .filter(|(disk, table)| emit_for(table, disk).as_bytes() == record)
        .ok_or("the record is damaged")?;
    Ok(Some((disk.into(), table)))
}

fn parse_lines(text: &str) -> Option<(&str, Table)> {
    let mut lines = text.lines();
    let disk = lines.nth(1)?.strip_prefix("disk ")?;
    lines.next_back()?;
    let mut table = Table { persists: true, ..Table::default() };
    for line in lines.take(MAX_REGISTRATIONS) {
        let mut values = line.split(' ').skip(1).step_by(2).map(|it| u128::from_str_radix(it, 16));
        let mut next = || values.next()?.ok();
        let key = u64::try_from(next()?).ok().filter(|&key| key != 0)?;
        let initiator = InitiatorId::from_bytes(next()?.to_be_bytes());
        let nexus = Registrant { initiator, port: Guid(next()?.try_into().ok()?) };
        if table.key_of(nexus).is_some() {
            return None;
        }
        table.registrations.push(Registration { nexus, key });
        if let Some(code) = next() {
            table.reservation = Some(Reservation::new(Type::parse(code.try_into().ok()?)?, nexus));
        }
    }
    Some((disk, table))
}
