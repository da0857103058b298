//! What a file or a block device is known by.

use std::fs::{self, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;

pub(super) fn identify(path: &Path, metadata: &Metadata) -> io::Result<u64> {
    let name = if metadata.is_file() {
        born(metadata).map(|born| born.to_string())
    } else {
        device_name(metadata.rdev())
    };
    let name = match name {
        Some(name) => name,
        None => {
            let host = fs::read_to_string("/etc/machine-id").unwrap_or_default();
            format!("{} {}", host.trim(), path.canonicalize()?.display())
        }
    };
    let inode = if metadata.is_file() { metadata.ino() } else { 0 };
    Ok(fnv(format!("{name} {inode}").as_bytes()))
}

/// What a block device is called wherever it is plugged in.
fn device_name(device: u64) -> Option<String> {
    let folder = sysfs_folder(device);
    let read = |name: &str| fs::read_to_string(folder.join(name)).ok();
    let (disk, start) = read("start").map_or((".", String::new()), |start| ("..", start));
    let names = ["wwid", "device/wwid", "dm/uuid", "md/uuid", "serial", "loop/backing_file"];
    let mut names = names.into_iter().filter_map(|name| read(&format!("{disk}/{name}")));
    Some(names.find(|name| !name.trim().is_empty())? + &start)
}

/// FNV-1a, since the standard library's hash may change between releases.
fn fnv(bytes: &[u8]) -> u64 {
    let step = |hash: u64, &byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    bytes.iter().fold(0xcbf2_9ce4_8422_2325, step)
}

/// When a file was created, in nanoseconds.
pub(super) fn born(metadata: &Metadata) -> Option<u128> {
    Some(metadata.created().ok()?.duration_since(UNIX_EPOCH).ok()?.as_nanos())
}

pub(super) fn sysfs_folder(device: u64) -> PathBuf {
    format!("/sys/dev/block/{}:{}", rustix::fs::major(device), rustix::fs::minor(device)).into()
}
