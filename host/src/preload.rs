//! Whether the dynamic loader will put our library into a program.

use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use elf::ElfStream;
use elf::abi::PT_INTERP;
use elf::endian::AnyEndian;
use elf::file::Class;
use rustix::fs::{Access, Mode, StatVfsMountFlags, access, fgetxattr, fstatvfs};
use rustix::process::{getgid, getuid};

/// Why the program `name`, looked up as a shell would, cannot have the library, and the cure.
pub fn preload_obstacle(name: &OsStr) -> Option<&'static str> {
    let file = File::open(find(name)?).ok()?;
    let program = ElfStream::<AnyEndian, _>::open_stream(&file).ok()?;
    if !program.segments().iter().any(|segment| segment.p_type == PT_INTERP) {
        return Some("it is statically linked. Link it dynamically");
    }
    if program.ehdr.class != Class::ELF64 {
        return Some("it is a 32-bit program. Build it for 64 bits");
    }
    gains_privileges(&file)?.then_some(
        "it is setuid or setgid, or has file capabilities. Run a copy of it, which needs none here",
    )
}

fn find(name: &OsStr) -> Option<PathBuf> {
    if name.as_encoded_bytes().contains(&b'/') {
        return Some(name.into());
    }
    let directories = std::env::var_os("PATH")?;
    let mut paths = std::env::split_paths(&directories).map(|directory| directory.join(name));
    paths.find(|path| path.is_file() && access(path, Access::EXEC_OK).is_ok())
}

fn gains_privileges(file: &File) -> Option<bool> {
    let metadata = file.metadata().ok()?;
    let mode = Mode::from_raw_mode(metadata.mode());
    let sets_user = mode.contains(Mode::SUID) && metadata.uid() != getuid().as_raw();
    let sets_group = mode.contains(Mode::SGID) && metadata.gid() != getgid().as_raw();
    let has_capabilities =
        !getuid().is_root() && fgetxattr(file, "security.capability", &mut [0; 64]).is_ok();
    let is_allowed = !fstatvfs(file).ok()?.f_flag.contains(StatVfsMountFlags::NOSUID);
    Some(is_allowed && (sets_user || sets_group || has_capabilities))
}
