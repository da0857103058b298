//! Target strings, as `ibsrpdm -c` prints them and Linux's `add_target` takes them.

use std::collections::BTreeMap;
use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;
use std::str::FromStr;

use ferrib_wire::internal::escape;
use ferrib_wire::{Gid, Guid, PKey, ServiceId};

use crate::InitiatorId;

/// The I/O class of the published standard, and that of the draft whose IDs have swapped halves.
pub(crate) const IO_CLASS: u16 = 0x0100;
const DRAFT_IO_CLASS: u16 = 0xff00;
pub(crate) const IO_CLASSES: [u16; 2] = [IO_CLASS, DRAFT_IO_CLASS];

const IDENTITY_KEYS: [&str; 9] = [
    "id_ext",
    "ioc_guid",
    "dgid",
    "pkey",
    "service_id",
    "dest",
    "src",
    "io_class",
    "initiator_ext",
];

/// What comes along when a string is pasted from a document, a script or a file with a BOM.
const WRAPPING: [char; 9] = ['"', '\'', '`', '“', '”', '‘', '’', '\\', '\u{feff}'];

/// The keys that hold a decimal number, and what it may be.
const TUNING_KEYS: [(&str, RangeInclusive<u32>); 11] = [
    ("max_sect", 1..=u32::MAX),
    ("max_cmd_per_lun", 1..=u32::MAX),
    ("target_can_queue", 1..=u32::MAX),
    ("queue_size", 1..=u32::MAX),
    ("cmd_sg_entries", 1..=255),
    ("allow_ext_sg", 0..=u32::MAX),
    ("sg_tablesize", 1..=u32::MAX),
    ("comp_vector", 0..=u32::MAX),
    ("tl_retry_count", 2..=7),
    ("ch_count", 1..=u32::MAX),
    ("max_it_iu_size", 64..=u32::MAX),
];

/// How a target is reached.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Route {
    Ib { gid: Gid, pkey: PKey, service: ServiceId },
    Ip(SocketAddr),
}

/// Where a target is and what it is called: a parsed target string.
///
/// ```
/// let target: ferrib_srp::TargetAddress = "id_ext=0002c90300001678,ioc_guid=0002c90300001678,\
///     dgid=fe800000000000000002c90300001679,pkey=ffff,service_id=0002c90300001678".parse()?;
/// assert_eq!(target.gid(), "fe80::2:c903:0:1679".parse().ok());
/// # Ok::<(), ferrib_srp::AddressError>(())
/// ```
///
/// Keys may come in any order and case, with spaces, `0x`, and colons in a GID. `dest=IP:port`
/// takes the place of `dgid`, `pkey` and `service_id`, and logs in by RDMA CM.
#[derive(Clone, PartialEq, Eq)]
pub struct TargetAddress {
    id_ext: u64,
    ioc_guid: Guid,
    pub(crate) route: Route,
    pub(crate) io_class: u16,
    initiator_ext: u64,
    pub(crate) source: Option<IpAddr>,
    tuning: BTreeMap<&'static str, u32>,
}

impl TargetAddress {
    pub(crate) fn new(id_ext: u64, ioc_guid: Guid, route: Route) -> Self {
        let tuning = BTreeMap::new();
        Self { id_ext, ioc_guid, route, io_class: IO_CLASS, initiator_ext: 0, source: None, tuning }
    }

    /// The target port, unless it is reached by IP address.
    pub fn gid(&self) -> Option<Gid> {
        match self.route {
            Route::Ib { gid, .. } => Some(gid),
            Route::Ip(_) => None,
        }
    }

    /// Where the target listens, if it is reached by RDMA CM.
    pub fn socket_address(&self) -> Option<SocketAddr> {
        match self.route {
            Route::Ib { .. } => None,
            Route::Ip(address) => Some(address),
        }
    }

    /// Sets `initiator_ext`, the upper half of the ID that we log in with.
    ///
    /// A target that knows initiators by their whole ID can then give each its own LUNs.
    #[must_use]
    pub fn with_initiator_ext(self, initiator_ext: u64) -> Self {
        Self { initiator_ext, ..self }
    }

    /// The value of one of [`TUNING_KEYS`].
    pub(crate) fn tuning(&self, key: &str) -> Option<usize> {
        debug_assert!(TUNING_KEYS.iter().any(|(known, _)| *known == key));
        self.tuning.get(key).map(|&value| value as usize)
    }

    pub(crate) fn target_id(&self) -> [u8; 16] {
        self.join(self.id_ext, self.ioc_guid)
    }

    /// The ID under which a port logs in to this target.
    pub(crate) fn initiator_id(&self, port: Guid, node: Guid) -> InitiatorId {
        // Topspin's and Cisco's gateways accept nothing but a bare node GUID.
        match self.ioc_guid.0 >> 40 {
            0x00_05ad | 0x00_1b0d => InitiatorId::new(0, node),
            _ => InitiatorId::from_bytes(self.join(self.initiator_ext, port)),
        }
    }

    fn join(&self, extension: u64, guid: Guid) -> [u8; 16] {
        let id = u128::from(extension) << 64 | u128::from(guid.0);
        id.rotate_left(if self.io_class == DRAFT_IO_CLASS { 64 } else { 0 }).to_be_bytes()
    }
}

/// What is wrong with a target string.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("bad target string: `{key}` {problem}")]
pub struct AddressError {
    key: String,
    problem: String,
}

impl AddressError {
    fn new(key: &str, problem: impl Into<String>) -> Self {
        Self { key: escape(key.as_bytes()), problem: problem.into() }
    }

    /// The key that is wrong, unknown or missing.
    pub fn key(&self) -> &str {
        &self.key
    }
}

/// The pairs of a target string, not yet interpreted.
struct Pairs(BTreeMap<&'static str, String>);

impl Pairs {
    fn split(text: &str) -> Result<Self, AddressError> {
        let text = text.replace(WRAPPING, " ").to_ascii_lowercase();
        // `ferrib srp target` prints this word first.
        let text = text.trim_start().strip_prefix("ready ").unwrap_or(&text);
        let text = text.split('=').map(str::trim).collect::<Vec<_>>().join("=");
        let known = || IDENTITY_KEYS.into_iter().chain(TUNING_KEYS.map(|(key, _)| key));
        let mut pairs = BTreeMap::new();
        let is_separator = |c: char| c == ',' || c == ';' || c.is_whitespace();
        for pair in text.split(is_separator).filter(|pair| !pair.is_empty()) {
            let Some((key, value)) = pair.split_once('=') else {
                return Err(AddressError::new(pair, "is not of the form key=value"));
            };
            let Some(key) = known().find(|known| *known == key) else {
                let keys = known().collect::<Vec<_>>().join(", ");
                return Err(AddressError::new(key, format!("is not a key; the keys are {keys}")));
            };
            if pairs.insert(key, value.to_owned()).is_some_and(|earlier| earlier != value) {
                return Err(AddressError::new(key, "is given twice; give one target at a time"));
            }
        }
        Ok(Self(pairs))
    }

    fn get<T>(
        &self,
        key: &str,
        form: &str,
        parse: impl Fn(&str) -> Option<T>,
    ) -> Result<Option<T>, AddressError> {
        let wrong = |value: &str| {
            AddressError::new(key, format!("must be {form}, not \"{}\"", escape(value.as_bytes())))
        };
        self.0.get(key).map(|value| parse(value).ok_or_else(|| wrong(value))).transpose()
    }

    fn hex<T: TryFrom<u64>>(&self, key: &str) -> Result<Option<T>, AddressError> {
        let form = format!("at most {} hexadecimal digits", 2 * size_of::<T>());
        self.get(key, &form, |value| value.parse::<Guid>().ok()?.0.try_into().ok())
    }

    fn route(&self) -> Result<Route, AddressError> {
        let gid = self.get("dgid", "a GID of 32 hexadecimal digits", |v| v.parse().ok())?;
        let pkey = self.hex("pkey")?;
        let service = self.hex("service_id")?;
        let form = "an address and a port, such as 192.0.2.1:5555 or [2001:db8::1]:5555";
        let dest = |value: &str| value.parse().ok().filter(|it: &SocketAddr| it.port() != 0);
        if let Some(address) = self.get("dest", form, dest)? {
            return Ok(Route::Ip(address));
        }
        Ok(Route::Ib {
            gid: required("dgid", gid)?,
            pkey: PKey(required("pkey", pkey)?),
            service: ServiceId(required("service_id", service)?),
        })
    }
}

fn required<T>(key: &str, value: Option<T>) -> Result<T, AddressError> {
    value.ok_or_else(|| {
        let problem = "is missing; a target needs id_ext and ioc_guid, and either dgid, pkey and \
                       service_id (as `ferrib srp discover` prints them) or dest=IP:port";
        AddressError::new(key, problem)
    })
}

/// A leading zero is refused, since it may or may not mean octal.
fn number(text: &str) -> Option<u32> {
    match text.strip_prefix("0x") {
        Some(digits) => u32::from_str_radix(digits, 16).ok(),
        None if text.len() > 1 && text.starts_with('0') => None,
        None => text.parse().ok(),
    }
}

fn source_address(text: &str) -> Option<IpAddr> {
    let with_port = text.parse().map(|address: SocketAddr| address.ip());
    with_port.or_else(|_| text.trim_matches(['[', ']']).parse()).ok()
}

impl FromStr for TargetAddress {
    type Err = AddressError;

    fn from_str(text: &str) -> Result<Self, AddressError> {
        let pairs = Pairs::split(text)?;
        let mut tuning = BTreeMap::new();
        for (key, range) in TUNING_KEYS {
            let form =
                format!("a number from {} to {} with no leading zero", range.start(), range.end());
            let number = |value: &str| number(value).filter(|value| range.contains(value));
            tuning.extend(pairs.get(key, &form, number)?.map(|value| (key, value)));
        }
        let io_class = pairs.hex("io_class")?.unwrap_or(IO_CLASS);
        if !IO_CLASSES.contains(&io_class) {
            return Err(AddressError::new("io_class", "must be 0100 or ff00"));
        }
        let id_ext = pairs.hex("id_ext")?;
        let ioc_guid = pairs.hex("ioc_guid")?;
        Ok(Self {
            initiator_ext: pairs.hex("initiator_ext")?.unwrap_or(0),
            source: pairs.get("src", "an IP address", source_address)?,
            id_ext: required("id_ext", id_ext)?,
            ioc_guid: Guid(required("ioc_guid", ioc_guid)?),
            route: pairs.route()?,
            io_class,
            tuning,
        })
    }
}

impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ib { gid, .. } => gid.fmt(f),
            Self::Ip(address) => address.fmt(f),
        }
    }
}

impl fmt::Display for TargetAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "id_ext={:016x},ioc_guid={:016x}", self.id_ext, self.ioc_guid.0)?;
        match self.route {
            Route::Ip(address) => write!(f, ",dest={address}")?,
            Route::Ib { gid, pkey, service } => {
                let gid = u128::from_be_bytes(gid.0);
                write!(f, ",dgid={gid:032x},pkey={:04x},service_id={:016x}", pkey.0, service.0)?;
            }
        }
        match self.source {
            Some(IpAddr::V4(source)) => write!(f, ",src={source}")?,
            Some(IpAddr::V6(source)) => write!(f, ",src=[{source}]")?,
            None => {}
        }
        if self.io_class != IO_CLASS {
            write!(f, ",io_class={:04x}", self.io_class)?;
        }
        if self.initiator_ext != 0 {
            write!(f, ",initiator_ext={:016x}", self.initiator_ext)?;
        }
        self.tuning.iter().try_for_each(|(key, value)| write!(f, ",{key}={value}"))
    }
}

impl fmt::Debug for TargetAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "TargetAddress({self})")
    }
}

impl From<AddressError> for std::io::Error {
    fn from(error: AddressError) -> Self {
        Self::new(std::io::ErrorKind::InvalidInput, error)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PLAIN: &str = "id_ext=00000000000000a1,ioc_guid=0002c90300001678,\
                         dgid=fe800000000000000002c90300001679,pkey=ffff,service_id=0000000000000066";

    fn parse(text: &str) -> TargetAddress {
        text.parse().unwrap()
    }

    #[test]
    fn strings_are_taken_as_people_paste_them() {
        for text in [
            "\"Service_ID = 0x66, PKEY=0xFFFF, dgid=fe80::2:c903:0:1679,\n ioc_guid=0002:C903:0000:1678,id_ext=A1,\"\n",
            "id_ext=0XA1 ioc_guid=2c90300001678 dgid=fe80:0000:0000:0000:0002:c903:0000:1679 pkey=ffff service_id=66\r\n",
            &format!("\u{feff}“{}”", PLAIN.replace(',', ",\u{a0}")),
            &format!("ready {PLAIN}"),
            &PLAIN.replace(',', ",\\\n    "),
            &PLAIN.replace(',', "\"; ").replace('=', "=\""),
        ] {
            assert_eq!(parse(text).to_string(), PLAIN);
        }
    }

    #[test]
    fn every_key_of_linux_is_kept() {
        let address = parse(
            "id_ext=1,ioc_guid=2,dest=[2001:db8::1]:5555,src=[2001:db8::2],io_class=ff00,\
             initiator_ext=3,max_sect=0x80,max_cmd_per_lun=8,target_can_queue=1,queue_size=32,\
             cmd_sg_entries=12,allow_ext_sg=1,sg_tablesize=64,comp_vector=0,tl_retry_count=2,\
             ch_count=2,max_it_iu_size=8260",
        );
        assert_eq!((address.tuning.len(), address.tuning("max_sect")), (11, Some(128)));
        assert_eq!(parse(&address.to_string()), address);
    }

    #[test]
    fn a_bad_string_names_the_key() {
        for (from, to, key) in [
            ("pkey=ffff", "pkey=1ffff", "pkey"),
            ("pkey=ffff,", "", "pkey"),
            ("pkey=ffff", "pkey", "pkey"),
            ("pkey=ffff", "pkey=", "pkey"),
            ("pkey=ffff", "p\x1bkey=ffff", r"p\x1bkey"),
            ("dgid=fe8", "dgid=fe", "dgid"),
            ("id_ext=0", "id_ext=g", "id_ext"),
            ("pkey=ffff", "pkey=ffff,id_ext=2", "id_ext"),
            ("pkey=ffff", "dest=192.0.2.1", "dest"),
            ("pkey=ffff", "dest=192.0.2.1:0", "dest"),
            ("pkey=ffff", "pkey=ffff,max_sect=0100", "max_sect"),
            (PLAIN, "", "id_ext"),
            ("pkey=ffff", "pkey=ffff,io_class=1", "io_class"),
            ("pkey=ffff", "pkey=ffff,tl_retry_count=8", "tl_retry_count"),
        ] {
            let error = PLAIN.replace(from, to).parse::<TargetAddress>().unwrap_err();
            assert_eq!(error.key(), key, "{error}");
        }
    }

    #[test]
    fn old_targets_get_their_ids_the_old_way() {
        let (port, node) = (Guid(5), Guid(4));
        let id = |text: &str| parse(text).initiator_id(port, node);
        assert_eq!(id(&format!("{PLAIN},initiator_ext=9")), InitiatorId::new(9, port));
        assert_eq!(
            id(&format!("{PLAIN},initiator_ext=9,io_class=ff00")),
            InitiatorId::new(5, Guid(9))
        );
        assert_eq!(id(&PLAIN.replace("guid=0002c9", "guid=0005ad")), InitiatorId::new(0, node));
    }
}
