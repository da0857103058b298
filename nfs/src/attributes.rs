//! The attributes of files, and the entries of directories.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::time::{Duration, SystemTime};

use crate::Cause;
use crate::xdr::{Emit, Parser, require};

const TYPE: u64 = 1 << 1;
const CHANGE: u64 = 1 << 3;
const SIZE: u64 = 1 << 4;
const RDATTR_ERROR: u64 = 1 << 11;
const FILEID: u64 = 1 << 20;
const MAXREAD: u64 = 1 << 30;
const MAXWRITE: u64 = 1 << 31;
const MODE: u64 = 1 << 33;
const NUMLINKS: u64 = 1 << 35;
const OWNER: u64 = 1 << 36;
const OWNER_GROUP: u64 = 1 << 37;
const TIME_ACCESS: u64 = 1 << 47;
const TIME_METADATA: u64 = 1 << 52;
const TIME_MODIFY: u64 = 1 << 53;

const TIMES: u64 = TIME_ACCESS | TIME_METADATA | TIME_MODIFY;
const SHOWN: u64 = TYPE | CHANGE | SIZE | FILEID | MODE | NUMLINKS | OWNER | OWNER_GROUP | TIMES;
/// What GETATTR asks for.
pub const OF_FILE: u64 = SHOWN | MAXREAD | MAXWRITE;
/// What READDIR asks for. With the error, one unreadable entry does not fail the others.
pub const OF_ENTRY: u64 = SHOWN | RDATTR_ERROR;
const MODE_BITS: u32 = 0o7777;

/// What a name stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum FileKind {
    /// A regular file.
    Regular,
    /// A directory.
    Directory,
    /// A symbolic link.
    Symlink,
    /// A device, a socket or a FIFO.
    Special,
}

/// What a server knows of a file. It need not support those that are optional.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Attributes {
    /// What it is.
    pub kind: FileKind,
    /// In bytes.
    pub size: u64,
    /// A number that differs after every change to the file, and on some servers after a read. See
    /// [`is_unchanged_since`](Self::is_unchanged_since).
    pub change: u64,
    /// Its inode number.
    pub id: Option<u64>,
    /// Its permissions, as for `chmod`.
    pub mode: Option<u32>,
    /// How many names it has.
    pub links: Option<u32>,
    /// A number or `user@domain`. It is the server's text, so escape it to show it.
    pub owner: Option<String>,
    /// The same for its group.
    pub group: Option<String>,
    /// When its data last changed.
    pub modified: Option<SystemTime>,
    pub(crate) max_read: Option<u64>,
    pub(crate) max_write: Option<u64>,
    accessed: Option<SystemTime>,
    /// Its `ctime`, which nobody can set back.
    metadata_changed: Option<SystemTime>,
}

impl Attributes {
    /// Whether the file has surely not been written since it had the `earlier` attributes.
    ///
    /// XFS counts a new access time as a change, so ask for those after a first read of the file.
    pub fn is_unchanged_since(&self, earlier: &Self) -> bool {
        // A write within the clock's tick leaves the time as it is. A later access shows that it was over.
        let is_dated = earlier.metadata_changed.is_some_and(|then| earlier.accessed > Some(then));
        let has_same_time = is_dated && self.metadata_changed == earlier.metadata_changed;
        self.size == earlier.size && (self.change == earlier.change || has_same_time)
    }
}

/// A name in a directory.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Entry {
    /// Any bytes but `/` and NUL. It is never empty, `.` or `..`.
    pub name: OsString,
    /// None if the server cannot read them.
    pub attributes: Option<Attributes>,
}

pub fn emit_bitmap(out: &mut Vec<u8>, bits: u64) {
    out.words(&[2, bits as u32, (bits >> 32) as u32]);
}

pub fn parse_bitmap(parser: &mut Parser<'_>) -> Result<u64, Cause> {
    let mut bits = 0;
    for index in 0..parser.u32()? {
        match u64::from(parser.u32()?) {
            word if index < 2 => bits |= word << (32 * index),
            word => require(word == 0, "it has an attribute that was not asked for")?,
        }
    }
    Ok(bits)
}

/// A `fattr4` that sets the permissions.
pub fn emit_mode(out: &mut Vec<u8>, mode: u32) {
    emit_bitmap(out, MODE);
    out.opaque(&(mode & MODE_BITS).to_be_bytes());
}

/// A `fattr4` that sets whichever is given.
pub fn emit_owner(out: &mut Vec<u8>, owner: Option<&str>, group: Option<&str>) {
    emit_bitmap(out, owner.map_or(0, |_| OWNER) | group.map_or(0, |_| OWNER_GROUP));
    let mut values = Vec::new();
    owner.into_iter().chain(group).for_each(|name| _ = values.opaque(name.as_bytes()));
    out.opaque(&values);
}

/// Reads a `fattr4`. It has no attributes if the server reports an error in their place.
pub fn parse(parser: &mut Parser<'_>, asked: u64) -> Result<Option<Attributes>, Cause> {
    let present = parse_bitmap(parser)?;
    require(present & !asked == 0, "it has an attribute that was not asked for")?;
    let values = &mut Parser(parser.opaque()?);
    let has = |bit: u64| present & bit != 0;
    let kind = has(TYPE).then(|| values.u32()).transpose()?;
    let change = has(CHANGE).then(|| values.u64()).transpose()?;
    let size = has(SIZE).then(|| values.u64()).transpose()?;
    if has(RDATTR_ERROR) && values.u32()? != 0 {
        return Ok(None);
    }
    let (Some(kind), Some(change), Some(size)) = (kind, change, size) else {
        return Err(Cause::Malformed("it lacks a required attribute"));
    };
    let kind = match kind {
        1 => FileKind::Regular,
        2 => FileKind::Directory,
        5 => FileKind::Symlink,
        _ => FileKind::Special,
    };
    // The values come in the order of their bits.
    Ok(Some(Attributes {
        kind,
        size,
        change,
        id: has(FILEID).then(|| values.u64()).transpose()?,
        max_read: has(MAXREAD).then(|| values.u64()).transpose()?,
        max_write: has(MAXWRITE).then(|| values.u64()).transpose()?,
        mode: has(MODE).then(|| values.u32()).transpose()?.map(|mode| mode & MODE_BITS),
        links: has(NUMLINKS).then(|| values.u32()).transpose()?,
        owner: has(OWNER).then(|| parse_text(values)).transpose()?,
        group: has(OWNER_GROUP).then(|| parse_text(values)).transpose()?,
        accessed: has(TIME_ACCESS).then(|| parse_time(values)).transpose()?.flatten(),
        metadata_changed: has(TIME_METADATA).then(|| parse_time(values)).transpose()?.flatten(),
        modified: has(TIME_MODIFY).then(|| parse_time(values)).transpose()?.flatten(),
    }))
}

fn parse_text(parser: &mut Parser<'_>) -> Result<String, Cause> {
    Ok(String::from_utf8_lossy(parser.opaque()?).into_owned())
}

/// None if this system cannot count so far.
fn parse_time(parser: &mut Parser<'_>) -> Result<Option<SystemTime>, Cause> {
    let seconds = parser.u64()?.cast_signed();
    let nanoseconds = parser.u32()?;
    require(nanoseconds < 1_000_000_000, "a time has too many nanoseconds")?;
    let distance = Duration::from_secs(seconds.unsigned_abs());
    let whole = match seconds {
        0.. => SystemTime::UNIX_EPOCH.checked_add(distance),
        _ => SystemTime::UNIX_EPOCH.checked_sub(distance),
    };
    Ok(whole.and_then(|whole| whole.checked_add(Duration::from_nanos(nanoseconds.into()))))
}

/// Where a listing goes on.
#[derive(Clone, Copy, Debug, Default)]
pub struct Cursor {
    pub cookie: u64,
    pub verifier: [u8; 8],
}

/// Adds the entries of a READDIR result, and says where the next ones are.
pub fn parse_entries(
    parser: &mut Parser<'_>,
    entries: &mut Vec<Entry>,
) -> Result<Option<Cursor>, Cause> {
    let verifier = parser.fixed()?;
    let mut last = None;
    while parser.bool()? {
        last = Some(parser.u64()?);
        let name = parser.opaque()?;
        // A program that copies a tree joins these to its own paths.
        let is_name =
            !matches!(name, b"" | b"." | b"..") && !name.contains(&b'/') && !name.contains(&0);
        require(is_name, "a directory has an entry that is no name")?;
        let attributes = parse(parser, OF_ENTRY)?;
        entries.push(Entry { name: OsString::from_vec(name.to_vec()), attributes });
    }
    if parser.bool()? {
        return Ok(None);
    }
    let cookie = last.ok_or(Cause::Malformed("a listing neither goes on nor ends"))?;
    Ok(Some(Cursor { cookie, verifier }))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The size, the change attribute, and the seconds of the access time and of `ctime`.
    fn file([size, change, accessed, changed]: [u32; 4]) -> Attributes {
        let asked = TYPE | CHANGE | SIZE | TIME_ACCESS | TIME_METADATA;
        let (mut bytes, mut values) = (Vec::new(), Vec::new());
        values.words(&[1, 0, change, 0, size, 0, accessed, 0, 0, changed, 0]);
        emit_bitmap(&mut bytes, asked);
        bytes.opaque(&values);
        parse(&mut Parser(&bytes), asked).unwrap().unwrap()
    }

    #[test]
    fn only_a_time_that_a_write_would_have_moved_excuses_a_change() {
        for (earlier, later, is_unchanged) in [
            ([9, 1, 5, 5], [9, 1, 7, 5], true),
            ([9, 1, 6, 5], [9, 2, 7, 5], true),
            ([9, 1, 5, 5], [9, 2, 7, 5], false),
            ([9, 1, 6, 5], [9, 2, 7, 6], false),
            ([9, 1, 6, 5], [8, 1, 6, 5], false),
        ] {
            let verdict = file(later).is_unchanged_since(&file(earlier));
            assert_eq!(verdict, is_unchanged, "{earlier:?} and {later:?}");
        }
    }
}
