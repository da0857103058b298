//! What a file or a block device is known by. Initiators store these, so they may never change.

use std::fs::{self, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;

use ferrib_wire::internal::escape;

use crate::Error;

const LONGEST_SERIAL: usize = 64;

/// `None` for a block device that has no name but the kernel's, which may be another's next time.
pub(super) fn identify(path: &Path, metadata: &Metadata) -> io::Result<Option<u64>> {
    if !metadata.is_file() {
        return Ok(of_device(&sysfs_folder(metadata.rdev())));
    }
    let name = match born(metadata) {
        Some(born) => born.to_string(),
        None => {
            let host = fs::read_to_string("/etc/machine-id").unwrap_or_default();
            format!("{} {}", host.trim(), path.canonicalize()?.display())
        }
    };
    Ok(Some(combine(&name, metadata.ino())))
}

/// From what a block device is called wherever it is plugged in.
fn of_device(folder: &Path) -> Option<u64> {
    let read = |name: &str| fs::read_to_string(folder.join(name)).ok();
    let (disk, start) = read("start").map_or((".", String::new()), |start| ("..", start));
    let read = |name: &str| read(&format!("{disk}/{name}"));
    // An MD array without a superblock has a UUID of zeros.
    let is_name = |name: &String| name.contains(|it: char| it.is_alphanumeric() && it != '0');
    let names = ["wwid", "device/wwid", "dm/uuid", "md/uuid", "serial"];
    let name = names.into_iter().filter_map(read).find(is_name).or_else(|| {
        let file = read("loop/backing_file")?;
        let is_file = fs::metadata(file.trim_end_matches('\n')).is_ok_and(|it| it.is_file());
        let offset = read("loop/offset").filter(|offset| offset.trim() != "0");
        is_file.then(|| file + &offset.unwrap_or_default())
    })?;
    Some(combine(&(name + &start), 0))
}

/// The identity that an operator's serial number stands for.
pub(super) fn of_serial(serial: &str) -> Result<u64, Error> {
    let is_printable = serial.bytes().all(|byte| byte == b' ' || byte.is_ascii_graphic());
    if !is_printable || !(1..=LONGEST_SERIAL).contains(&serial.len()) {
        return Err(Error::invalid(format_args!(
            "a serial number is 1 to {LONGEST_SERIAL} printable ASCII characters, not \"{}\"",
            escape(serial.as_bytes())
        )));
    }
    Ok(of_identifier(serial).unwrap_or_else(|| fnv(format!("serial {serial}").as_bytes())))
}

/// Reads one of our own identifiers: as `naa.3…` in sysfs, `0x3…` in lsblk, `33…` in multipath, or bare.
fn of_identifier(text: &str) -> Option<u64> {
    let text = text.to_ascii_lowercase();
    let digits = ["naa.", "0x", "3", ""].iter().find_map(|prefix| {
        text.strip_prefix(prefix).filter(|digits| digits.len() == 16 && digits.starts_with('3'))
    })?;
    u64::from_str_radix(digits, 16).ok()
}

/// When a file was created, in nanoseconds.
pub(super) fn born(metadata: &Metadata) -> Option<u128> {
    Some(metadata.created().ok()?.duration_since(UNIX_EPOCH).ok()?.as_nanos())
}

pub(super) fn sysfs_folder(device: u64) -> PathBuf {
    format!("/sys/dev/block/{}:{}", rustix::fs::major(device), rustix::fs::minor(device)).into()
}

fn combine(name: &str, inode: u64) -> u64 {
    fnv(format!("{name} {inode}").as_bytes())
}

/// FNV-1a, since the standard library's hash may change between releases.
fn fnv(bytes: &[u8]) -> u64 {
    let step = |hash: u64, &byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    bytes.iter().fold(0xcbf2_9ce4_8422_2325, step)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A device whose folder in sysfs has these files.
    fn device(files: &[(&str, &str)]) -> Option<u64> {
        let folder = tempfile::tempdir().unwrap();
        for (name, text) in files {
            let path = folder.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, format!("{text}\n")).unwrap();
        }
        of_device(folder.path())
    }

    #[test]
    fn a_file_keeps_the_identity_that_the_first_release_gave_it() {
        // From the test vectors of FNV.
        assert_eq!(fnv(b"foobar"), 0x8594_4171_f739_67e8);
        let image = tempfile::NamedTempFile::new().unwrap();
        let metadata = image.as_file().metadata().unwrap();
        let name = match metadata.created() {
            Ok(time) => time.duration_since(UNIX_EPOCH).unwrap().as_nanos().to_string(),
            Err(_) => {
                let host = fs::read_to_string("/etc/machine-id").unwrap_or_default();
                format!("{} {}", host.trim(), image.path().canonicalize().unwrap().display())
            }
        };
        let expected = fnv(format!("{name} {}", metadata.ino()).as_bytes());
        assert_eq!(identify(image.path(), &metadata).unwrap(), Some(expected));
    }

    #[test]
    fn a_device_is_known_by_its_own_name_and_never_by_the_kernels() {
        let named = device(&[("wwid", ""), ("device/wwid", "naa.5000c500a1b2c3d4")]);
        assert_eq!(named, Some(fnv(b"naa.5000c500a1b2c3d4\n 0")));
        assert_eq!(device(&[("dev", "230:0")]), None);
        assert_eq!(device(&[("md/uuid", "00000000-0000-0000-0000-000000000000")]), None);
        assert_eq!(device(&[("loop/backing_file", "/dev/null")]), None);
    }

    #[test]
    fn loop_devices_on_two_parts_of_a_file_differ() {
        let image = tempfile::NamedTempFile::new().unwrap();
        let path = image.path().to_str().unwrap();
        let at = |offset| device(&[("loop/backing_file", path), ("loop/offset", offset)]).unwrap();
        assert_eq!(at("0"), fnv(format!("{path}\n 0").as_bytes()));
        assert_ne!(at("0"), at("1048576"));
    }

    #[test]
    fn a_serial_is_hashed_unless_it_is_an_identifier() {
        assert_eq!(of_serial("db-1").unwrap(), fnv(b"serial db-1"));
        for prefix in ["naa.", "0x", "3", ""] {
            let identity = of_serial(&format!("{prefix}3123456789ABCdef")).unwrap();
            assert_eq!(identity, 0x3123_4567_89ab_cdef);
        }
        for bad in ["", "caf\u{e9}", "a\nb", &"x".repeat(65)] {
            assert!(of_serial(bad).is_err(), "{bad:?}");
        }
    }
}
