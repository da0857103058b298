//! INQUIRY: the standard data, and the pages of vital product data that say who a unit is.

use std::fmt;

use ferrib_wire::internal::escape;
use zerocopy::IntoBytes;
use zerocopy::big_endian::U16;

use super::alua::OWN_GROUP;
use super::{clip, padded, wire_structs};

/// The codes of the pages of vital product data.
pub(crate) mod page {
    pub const SUPPORTED: u8 = 0x00;
    pub const SERIAL_NUMBER: u8 = 0x80;
    pub const IDENTIFICATION: u8 = 0x83;
    pub const EXTENDED: u8 = 0x86;
    pub const THIRD_PARTY_COPY: u8 = 0x8f;
    pub const BLOCK_LIMITS: u8 = 0xb0;
    pub const CHARACTERISTICS: u8 = 0xb1;
    pub const PROVISIONING: u8 = 0xb2;
    /// Our own target's. Its body is the signature and then the verifier.
    pub const WRITE_VERIFIER: u8 = 0xc0;
}

pub(crate) const VERIFIER_SIGNATURE: &[u8] = b"FWV1";

/// The first byte of INQUIRY data for a disk, and for a LUN with nothing behind it.
pub(crate) const DISK: u8 = 0x00;
pub(crate) const NO_UNIT: u8 = 0x7f;

wire_structs! {
    struct Standard {
        peripheral: u8,
        removable: u8,
        version: u8,
        response_format: u8,
        additional_len: u8,
        features: [u8; 3],
        vendor: [u8; 8],
        product: [u8; 16],
        revision: [u8; 4],
    }

    /// What follows [`Standard`] in the data of a unit that names its standards.
    struct Versions {
        reserved: [u8; 22],
        descriptors: [U16; 8],
        reserved_2: [u8; 22],
    }

    struct PageHeader {
        peripheral: u8,
        page: u8,
        len: U16,
    }
}

/// What a logical unit says it is. Its texts come escaped.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Inquiry(Standard);

impl Inquiry {
    /// Reads standard INQUIRY data.
    pub fn parse(data: &[u8]) -> Option<Self> {
        (data.len() >= 5).then(|| Self(padded(data)))
    }

    /// The standard data of ferrib's own target, if that has so many ports.
    pub(crate) fn emit(peripheral: u8, ports: usize) -> Vec<u8> {
        /// SAM-5, SPC-4, SBC-3 and SRP, in the order that SPC recommends.
        const STANDARDS: [u16; 8] = [0x00a0, 0x0460, 0x04c0, 0x0940, 0, 0, 0, 0];
        const PORT_GROUPS: u8 = 0x30;
        const COPIES: u8 = 0x08;
        const MANY_PORTS: u8 = 0x10;
        const SPC_4: u8 = 6;
        const QUEUES_COMMANDS: u8 = 0x02;
        let standard = Standard {
            peripheral,
            removable: 0,
            version: SPC_4,
            response_format: 2,
            additional_len: (size_of::<Standard>() + size_of::<Versions>()) as u8 - 5,
            features: [
                PORT_GROUPS | COPIES,
                if ports > 1 { MANY_PORTS } else { 0 },
                QUEUES_COMMANDS,
            ],
            vendor: *b"ferrib  ",
            product: *b"SRP disk        ",
            revision: *b"1   ",
        };
        let versions = Versions { descriptors: STANDARDS.map(U16::new), ..Versions::default() };
        [standard.as_bytes(), versions.as_bytes()].concat()
    }

    /// Whether there is a unit at this LUN at all.
    pub fn is_present(&self) -> bool {
        self.0.peripheral >> 5 == 0 && self.device_type() != 0x1f
    }

    /// The peripheral device type: 0 for a disk, 1 for a tape, 5 for a CD.
    pub fn device_type(&self) -> u8 {
        self.0.peripheral & 0x1f
    }

    /// Whether it has target port groups, whose states it can be asked for.
    pub(crate) fn has_alua(&self) -> bool {
        const TARGET_PORT_GROUP_SUPPORT: u8 = 0x30;
        self.0.features[0] & TARGET_PORT_GROUP_SUPPORT != 0
    }

    /// Who made it.
    pub fn vendor(&self) -> String {
        text(&self.0.vendor)
    }

    /// What it is called.
    pub fn product(&self) -> String {
        text(&self.0.product)
    }

    /// Its version.
    pub fn revision(&self) -> String {
        text(&self.0.revision)
    }
}

impl fmt::Display for Inquiry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {} {}", self.vendor(), self.product(), self.revision())
    }
}

impl fmt::Debug for Inquiry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Inquiry({self}, peripheral {:#04x})", self.0.peripheral)
    }
}

fn text(field: &[u8]) -> String {
    escape(field).trim().to_owned()
}

/// What follows the header of a page, if `data` is that page.
pub(crate) fn page_body(data: &[u8], page: u8) -> Option<&[u8]> {
    let header: PageHeader = padded(data);
    let body = data.get(size_of::<PageHeader>()..).filter(|_| header.page == page)?;
    Some(clip(body, header.len.get().into()))
}

/// A disk's page with the given body.
pub(crate) fn emit_page(page: u8, body: &[u8]) -> Vec<u8> {
    let header = PageHeader { peripheral: DISK, page, len: (body.len() as u16).into() };
    [header.as_bytes(), body].concat()
}

/// The association, the type and the bytes of each designator of the device identification page.
fn designators(data: &[u8]) -> impl Iterator<Item = (u8, u8, &[u8])> {
    designators_in(page_body(data, page::IDENTIFICATION).unwrap_or_default())
}

fn designators_in(mut rest: &[u8]) -> impl Iterator<Item = (u8, u8, &[u8])> {
    std::iter::from_fn(move || {
        let (&[_, flags, _, len], tail) = rest.split_first_chunk()?;
        let (bytes, tail) = tail.split_at_checked(len.into())?;
        rest = tail;
        Some((flags >> 4 & 3, flags & 0xf, bytes))
    })
}

/// The group of the target port that gave this device identification page.
pub(crate) fn port_group(data: &[u8]) -> Option<u16> {
    const PORT: u8 = 1;
    const GROUP: u8 = 5;
    designators(data).find_map(|designator| match designator {
        (PORT, GROUP, &[_, _, high, low]) => Some(u16::from_be_bytes([high, low])),
        _ => None,
    })
}

/// A logical unit's worldwide name, which is the same on every path to it.
///
/// It prints as Linux's `wwid` attribute does.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Identifier {
    kind: u8,
    bytes: Vec<u8>,
}

impl Identifier {
    const T10: u8 = 1;
    const EUI: u8 = 2;
    const NAA: u8 = 3;
    const NAME: u8 = 8;
    const UUID: u8 = 10;

    /// A locally assigned NAA name, from the low 60 bits of `value`.
    pub(crate) fn local(value: u64) -> Self {
        Self { kind: Self::NAA, bytes: (3 << 60 | value & u64::MAX >> 4).to_be_bytes().to_vec() }
    }

    /// All of the unit's own names in the device identification page (0x83), the best first.
    pub(crate) fn parse_all(data: &[u8]) -> Vec<Self> {
        // Other associations name a port or the target, and differ from path to path.
        let own = designators(data).filter(|(association, ..)| *association == 0);
        let names = own.map(|(_, kind, bytes)| Self { kind, bytes: bytes.to_vec() });
        let mut names: Vec<_> = names.filter(|name| name.rank().is_some()).collect();
        names.sort_by(|a, b| (b.rank(), &b.bytes).cmp(&(a.rank(), &a.bytes)));
        names.dedup();
        names
    }

    /// The unit's name in the designator at the start of `bytes`.
    pub(crate) fn parse_one(bytes: &[u8]) -> Option<Self> {
        let (association, kind, bytes) = designators_in(bytes).next()?;
        (association == 0).then(|| Self { kind, bytes: bytes.to_vec() })
    }

    fn rank(&self) -> Option<(usize, usize)> {
        const VENDOR_LEN: usize = 8;
        let worst_first = [Self::T10, Self::NAME, Self::UUID, Self::EUI, Self::NAA];
        let rank = worst_first.iter().position(|&kind| kind == self.kind)?;
        // LIO gives every disk that has no serial number its vendor's name and nothing more.
        let start = if self.kind == Self::T10 { VENDOR_LEN } else { 0 };
        let is_blank = self.bytes.iter().skip(start).all(|byte| [0, b' '].contains(byte));
        (!is_blank).then_some((rank, self.bytes.len()))
    }

    /// The device identification page of a unit with this binary name, from one of our ports.
    pub(crate) fn emit(&self, relative_port: u16) -> Vec<u8> {
        const RELATIVE_PORT: u8 = 0x14;
        const PORT_GROUP: u8 = 0x15;
        const BINARY: u8 = 1;
        let header = [BINARY, self.kind, 0, self.bytes.len() as u8];
        let number = |kind, value: u16| [[BINARY, kind, 0, 4], u32::from(value).to_be_bytes()];
        let port = [number(RELATIVE_PORT, relative_port), number(PORT_GROUP, OWN_GROUP)].concat();
        emit_page(page::IDENTIFICATION, &[&header, &self.bytes[..], port.as_flattened()].concat())
    }

    pub(crate) fn hex(&self) -> String {
        self.bytes.iter().map(|byte| format!("{byte:02x}")).collect()
    }
}

impl fmt::Display for Identifier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.kind {
            Self::NAA => write!(f, "naa.{}", self.hex()),
            Self::EUI => write!(f, "eui.{}", self.hex()),
            Self::UUID => write!(f, "uuid.{}", self.hex()),
            Self::T10 => write!(f, "t10.{}", text(&self.bytes)),
            _ => f.write_str(&text(&self.bytes)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ports_name_is_not_the_units() {
        let port = [0x61, 0x93, 0, 8, 0x5f, 1, 2, 3, 4, 5, 6, 7];
        let unit = *b"\x02\x01\0\x0cVendor  a\x1bc ";
        let page = emit_page(page::IDENTIFICATION, &[&port[..], &unit].concat());
        assert_eq!(Identifier::parse_all(&page)[0].to_string(), r"t10.Vendor  a\x1bc");
        assert_eq!(Identifier::parse_all(&emit_page(page::IDENTIFICATION, &port)), []);
    }

    #[test]
    fn the_bare_vendor_of_a_lio_disk_with_no_serial_is_no_name() {
        let page = emit_page(page::IDENTIFICATION, b"\x02\x01\0\x09LIO-ORG \0");
        assert_eq!(Identifier::parse_all(&page), []);
    }

    #[test]
    fn an_empty_lun_is_not_present() {
        assert!(Inquiry::parse(&Inquiry::emit(DISK, 1)).unwrap().is_present());
        assert!(!Inquiry::parse(&Inquiry::emit(NO_UNIT, 1)).unwrap().is_present());
    }
}
