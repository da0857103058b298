//! Keeping the process in memory, for a host that may write to its disk in order to free some.

use std::ffi::c_void;
use std::io;

/// Locks the program, its stacks and its heap. `mlockall` would also fill in and lock every ring
/// of a software fabric.
pub fn lock_own_memory() -> io::Result<()> {
    for line in std::fs::read_to_string("/proc/self/maps")?.lines() {
        let Some((start, end)) = private_range(line) else { continue };
        // SAFETY: locking reads and writes no memory, and fails on a range that has been unmapped.
        if unsafe { libc::mlock(start as *const c_void, end - start) } != 0 {
            let error = io::Error::last_os_error();
            if std::fs::read_to_string("/proc/self/maps")?.lines().any(|still| still == line) {
                return Err(error);
            }
        }
    }
    Ok(())
}

/// The addresses in a line of `maps`, if they are readable, and private or DMA memory.
fn private_range(line: &str) -> Option<(usize, usize)> {
    let (range, rest) = line.split_once(' ')?;
    let (start, end) = range.split_once('-')?;
    let address = |text| usize::from_str_radix(text, 16).ok();
    let is_private = matches!(rest.as_bytes(), [b'r', _, _, b'p', ..]) && !rest.contains("[v");
    let wanted = is_private || rest.contains("/memfd:ferrib-dma");
    wanted.then_some((address(start)?, address(end)?))
}
