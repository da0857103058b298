//! What a target is to serve, whether its options or a file say so.

use std::collections::BTreeMap;
use std::path::PathBuf;

use ferrib::DeviceName;
use ferrib::srp::internal::Acl;

use crate::common::{Error, units};

pub const DEFAULT_BLOCK_SIZE: u32 = 512;
pub const DEFAULT_MAX_CHANNELS: u16 = 256;

#[derive(Debug, PartialEq)]
pub struct Config {
    pub devices: Vec<DeviceName>,
    pub ip_port: Option<u16>,
    pub max_channels: u16,
    pub luns: Vec<Lun>,
    pub places: Places,
}

#[derive(Debug, PartialEq)]
pub struct Lun {
    pub number: u8,
    pub path: PathBuf,
    pub acl: Acl,
    pub block_size: u32,
    pub serial: Option<String>,
    pub read_only: bool,
    pub places: Places,
}

/// Where each key of a table stands, as `FILE:LINE`. Under the empty key is the table itself.
///
/// Options have no places.
#[derive(Debug, Default, PartialEq)]
pub struct Places(pub BTreeMap<String, String>);

impl Places {
    pub fn is_file(&self) -> bool {
        !self.0.is_empty()
    }

    /// Puts the place of `key`, or else of its table, in front of an error.
    pub fn blame(&self, key: &str, error: impl Into<Error>) -> Error {
        match self.0.get(key).or_else(|| self.0.get("")) {
            Some(place) => format!("{place}: {}", error.into()).into(),
            None => error.into(),
        }
    }
}

pub fn block_size(text: &str) -> Result<u32, String> {
    let size = u32::try_from(units::size(text)?).ok();
    let size = size.filter(|size| size.is_power_of_two() && (512..=65_536).contains(size));
    size.ok_or_else(|| "give a power of two from 512 to 65536".to_owned())
}
