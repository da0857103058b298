//! Moving a whole copy's bytes, and its holes, into a file that must stay the same file.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::ops::Range;

use rustix::fs::{FallocateFlags, SeekFrom, fallocate, seek};
use rustix::io::Errno;

/// How much is moved between two looks at whether to go on.
const STEP: u64 = 4 << 20;

/// Finds room in `to` for the data of `from`, so that a full disk shows before anything changes.
pub fn reserve(from: &File, to: &File) -> io::Result<()> {
    let mut at = 0;
    while let Some(data) = next_data(from, at)? {
        match fallocate(to, FallocateFlags::KEEP_SIZE, data.start, data.end - data.start) {
            Ok(()) => at = data.end,
            Err(Errno::NOTSUP) => break,
            Err(error) => {
                // This gives back what was found beyond the end.
                _ = to.set_len(to.metadata()?.len());
                return Err(error.into());
            }
        }
    }
    Ok(())
}

/// Makes the bytes of `to` those of `from`, durably. It calls `check` before each change.
pub fn copy(mut from: &File, to: &File, check: &dyn Fn()) -> io::Result<()> {
    let len = from.metadata()?.len();
    let old_len = to.metadata()?.len();
    let mut at = 0;
    while at < len {
        let data = next_data(from, at)?.unwrap_or(len..len);
        clear(to, at..data.start.min(old_len), check)?;
        from.seek(io::SeekFrom::Start(data.start))?;
        fill(to, data.clone(), from, check)?;
        at = data.end;
    }
    check();
    to.set_len(len)?;
    to.sync_all()
}

/// The first range from `start` on that is no hole.
fn next_data(file: &File, start: u64) -> io::Result<Option<Range<u64>>> {
    match seek(file, SeekFrom::Data(start)) {
        Ok(start) => Ok(Some(start..seek(file, SeekFrom::Hole(start))?)),
        Err(Errno::NXIO) => Ok(None),
        Err(error) => Err(error.into()),
    }
}

fn clear(file: &File, range: Range<u64>, check: &dyn Fn()) -> io::Result<()> {
    if range.is_empty() {
        return Ok(());
    }
    check();
    let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
    match fallocate(file, flags, range.start, range.end - range.start) {
        Err(Errno::NOTSUP) => fill(file, range, io::repeat(0), check),
        outcome => Ok(outcome?),
    }
}

fn fill(
    mut file: &File,
    range: Range<u64>,
    mut source: impl Read,
    check: &dyn Fn(),
) -> io::Result<()> {
    file.seek(io::SeekFrom::Start(range.start))?;
    for at in range.clone().step_by(STEP as usize) {
        check();
        let len = STEP.min(range.end - at);
        if io::copy(&mut source.by_ref().take(len), &mut file)? != len {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
    }
    Ok(())
}
