//! The files in `/sys` and `/dev` by which programs find the adapter.

mod attributes;

use std::path::Path;
use std::{fs, io};

use ferrib_verbs::Port;

/// Makes the files, under their usual names, in `directory`.
pub fn create(port: &Port, directory: &Path) -> io::Result<()> {
    for (name, value) in attributes::all(port).map_err(io::Error::other)? {
        let path = directory.join(name);
        fs::create_dir_all(path.parent().unwrap_or(directory))?;
        fs::write(path, value + "\n")?;
    }
    let devices = directory.join("dev/infiniband");
    fs::create_dir_all(&devices)?;
    for name in ["uverbs0", "rdma_cm"] {
        std::os::unix::fs::symlink("/dev/null", devices.join(name))?;
    }
    Ok(())
}
