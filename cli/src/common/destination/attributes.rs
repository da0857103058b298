//! Giving a new file what an old one has beside its bytes.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString};
use std::fs::File;
use std::io;
use std::os::unix::fs::{MetadataExt, fchown};

use rustix::fs::{XattrFlags, fgetxattr, flistxattr, fremovexattr, fsetxattr, ioctl_getflags};
use rustix::io::Errno;

/// Linux's limit on an extended attribute, and on the list of their names.
const MAX_XATTR: usize = 64 << 10;
/// These vouch for the bytes, and Linux drops or renews them when a file is written.
const CONTENT_XATTRS: [&CStr; 3] = [c"security.capability", c"security.ima", c"security.evm"];

/// Copies the owner, group, extended attributes (ACLs among them) and mode.
///
/// # Errors
///
/// If `new` cannot be made to equal `old` in all of those, and in the flags that `chattr` sets.
pub fn copy(old: &File, new: &File) -> io::Result<()> {
    if ioctl_getflags(old) != ioctl_getflags(new) {
        return Err(io::ErrorKind::Unsupported.into());
    }
    let metadata = old.metadata()?;
    fchown(new, Some(metadata.uid()), Some(metadata.gid()))?;
    let wanted = xattrs(old)?;
    let inherited = xattrs(new)?;
    for name in inherited.keys().filter(|name| !wanted.contains_key(*name)) {
        fremovexattr(new, name)?;
    }
    for (name, value) in wanted.iter().filter(|(name, value)| inherited.get(*name) != Some(value)) {
        fsetxattr(new, name, value, XattrFlags::empty())?;
    }
    // Last, since a change of owner clears the set-ID bits.
    new.set_permissions(metadata.permissions())?;
    // Some filesystems ignore what they cannot do.
    let result = new.metadata()?;
    let is_equal = (result.uid(), result.gid(), result.mode())
        == (metadata.uid(), metadata.gid(), metadata.mode());
    if is_equal { Ok(()) } else { Err(io::ErrorKind::Unsupported.into()) }
}

fn xattrs(file: &File) -> io::Result<BTreeMap<CString, Vec<u8>>> {
    let (mut list, mut value) = ([0; MAX_XATTR], [0; MAX_XATTR]);
    let len = match flistxattr(file, &mut list) {
        Err(Errno::NOTSUP) => 0,
        outcome => outcome?,
    };
    let names = list[..len].split_inclusive(|&byte| byte == 0).flat_map(CStr::from_bytes_with_nul);
    let read = |name: &CStr| {
        let len = fgetxattr(file, name, &mut value)?;
        Ok((name.to_owned(), value[..len].to_vec()))
    };
    names.filter(|name| !CONTENT_XATTRS.contains(name)).map(read).collect()
}
