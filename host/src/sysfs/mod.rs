//! The files in `/sys` and `/dev` by which programs find the adapter, and read its state.
//!
//! They are real files in the owner's directory, under their usual names. Each is written when a
//! program is about to use it, so an idle owner does nothing and a reader sees the present.

mod attributes;

use std::collections::BTreeMap;
use std::os::unix::fs::{OpenOptionsExt, symlink};
use std::path::{Component, Path, PathBuf};
use std::sync::Mutex;
use std::{fs, io};

use attributes::{Attribute, Readings};
use ferrib_inet::ethernet::IpConfigExt;
use ferrib_verbs::internal::{self, OwnAddresses};
use ferrib_verbs::{LinkLayer, Port, lock};

use crate::protocol;

pub struct Tree {
    port: Port,
    directory: PathBuf,
    /// By relative path, each with what was last written to it.
    files: Mutex<BTreeMap<PathBuf, (Attribute, Option<String>)>>,
}

impl Tree {
    pub fn new(port: &Port, directory: &Path) -> io::Result<Self> {
        let devices = directory.join("dev/infiniband");
        fs::create_dir_all(&devices)?;
        for name in ["uverbs0", "rdma_cm"] {
            symlink("/dev/null", devices.join(name))?;
        }
        fs::create_dir_all(directory.join("sys/class/scsi_host"))?;
        fs::write(directory.join(protocol::ADDRESSES), addresses(port))?;
        let files = attributes::all(port).map_err(io::Error::other)?;
        let files = files.into_iter().map(|(path, attribute)| (path, (attribute, None))).collect();
        Ok(Self { port: port.clone(), directory: directory.into(), files: Mutex::new(files) })
    }

    /// Brings the file at `path` up to date, or makes the directory. A program that enters one may
    /// reach what is in it by paths that nobody sees, so all that is done too.
    pub fn refresh(&self, path: &Path, is_entered: bool) -> io::Result<()> {
        let path = relative(path);
        let readings = Readings::of(&self.port);
        let mut files = lock(&self.files);
        let within = files.range_mut(path.clone()..).take_while(|(it, _)| it.starts_with(&path));
        for (name, (attribute, written)) in within {
            if *name != path && !is_entered {
                return fs::create_dir_all(self.directory.join(path));
            }
            let value = Some(attribute(&readings).map_err(io::Error::other)? + "\n");
            if value != *written {
                self.replace(name, value.as_deref().unwrap_or_default())?;
                *written = value;
            }
        }
        Ok(())
    }

    /// No reader sees it half written.
    fn replace(&self, name: &Path, value: &str) -> io::Result<()> {
        let path = self.directory.join(name);
        let draft = self.directory.join("draft");
        fs::create_dir_all(path.parent().unwrap_or(&self.directory))?;
        _ = fs::remove_file(&draft);
        let mut file =
            fs::File::options().write(true).create(true).truncate(true).mode(0o444).open(&draft)?;
        io::Write::write_all(&mut file, value.as_bytes())?;
        fs::rename(draft, path)
    }
}

fn relative(path: &Path) -> PathBuf {
    let mut relative = PathBuf::new();
    for component in path.components() {
        match component {
            Component::Normal(name) => relative.push(name),
            Component::ParentDir => _ = relative.pop(),
            _ => {}
        }
    }
    relative
}

/// The network interface that programs see for the port: its name, and then a line for each address.
fn addresses(port: &Port) -> String {
    let name = if port.link_layer() == LinkLayer::Ethernet { "roce0" } else { "ib0" };
    let own = OwnAddresses::of(port).map(|own| own.config.clone());
    let config = own.or_else(|| internal::ip_config(port)).unwrap_or_default();
    let lines = config.networks().iter().map(|it| format!("{}/{}\n", it.address, it.prefix_len));
    format!("{name}\n{}", lines.collect::<String>())
}
