//! Identities and units.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr};
use std::str::FromStr;

use crate::ParseError;

/// Declares an identity in which every value of the underlying integer is valid.
macro_rules! identity {
    ($(#[$doc:meta])* $name:ident($raw:ty), $format:literal) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name(pub $raw);

        identity!(@traits $name($raw), $format);
    };
    (@traits $name:ident($raw:ty), $format:literal) => {
        impl From<$raw> for $name {
            #[inline]
            fn from(raw: $raw) -> Self {
                Self::new(raw)
            }
        }

        impl From<$name> for $raw {
            #[inline]
            fn from(id: $name) -> Self {
                id.0
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(&format!($format, self.0))
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, "{}({self})", stringify!($name))
            }
        }

        impl $name {
            /// Takes the low bits of `raw` that the identity has.
            #[inline]
            pub const fn new(raw: $raw) -> Self {
                Self(raw & Self::MASK)
            }

            /// The number.
            #[inline]
            pub const fn get(self) -> $raw {
                self.0
            }
        }
    };
}

identity! {
    /// A local identifier: a port's address within its subnet.
    Lid(u16), "{}"
}

impl Lid {
    const MASK: u16 = u16::MAX;
    /// The address that directed-route SMPs use.
    pub const PERMISSIVE: Self = Self(0xffff);
    /// The first multicast address.
    pub const MULTICAST_BASE: Self = Self(0xc000);

    /// Whether this can be one port's address.
    #[inline]
    pub const fn is_unicast(self) -> bool {
        self.0 != 0 && self.0 < Self::MULTICAST_BASE.0
    }

    /// Whether this is a multicast group's address.
    #[inline]
    pub const fn is_multicast(self) -> bool {
        self.0 >= Self::MULTICAST_BASE.0 && self.0 != Self::PERMISSIVE.0
    }
}

identity! {
    /// The globally unique identifier of a node or a port.
    Guid(u64), "{:#018x}"
}

impl Guid {
    const MASK: u64 = u64::MAX;
}

impl FromStr for Guid {
    type Err = ParseError;

    /// Takes a GUID as Linux's tools print one: hexadecimal digits with or without `0x`, all 16 in
    /// groups of two or four, or ibnetdiscover's `(2c90300001235)` and `"H-0002c90300001234"`.
    fn from_str(text: &str) -> Result<Self, ParseError> {
        let bare = unquoted(text);
        let bare = bare.strip_prefix('(').and_then(|it| it.strip_suffix(')')).unwrap_or(bare);
        let bare = without_prefix(bare, &["H-", "S-", "R-"]);
        let is_grouped = has_groups(bare, 4, 4) || has_groups(bare, 8, 2);
        hex_digits(bare)
            .filter(|_| is_grouped || !bare.contains(':'))
            .and_then(|digits| u64::from_str_radix(&digits, 16).ok())
            .map(Self)
            .ok_or_else(|| ParseError::text(text, "a GUID such as 0x0002c90300001235"))
    }
}

identity! {
    /// A partition key. The top bit marks full membership.
    PKey(u16), "{:#06x}"
}

impl PKey {
    const MASK: u16 = u16::MAX;
    const FULL: u16 = 0x8000;
    /// Full membership of the default partition.
    pub const DEFAULT: Self = Self(0xffff);

    /// The partition, without the membership bit. Zero marks an unused table entry.
    #[inline]
    pub const fn partition(self) -> u16 {
        self.0 & !Self::FULL
    }

    /// Whether the holder is a full member.
    #[inline]
    pub const fn is_full(self) -> bool {
        self.0 & Self::FULL != 0
    }

    /// The same partition, with full membership.
    #[inline]
    pub const fn full(self) -> Self {
        Self(self.0 | Self::FULL)
    }

    /// Whether two ports may talk: one partition, and at least one full member.
    #[inline]
    pub const fn matches(self, other: Self) -> bool {
        self.partition() != 0
            && self.partition() == other.partition()
            && (self.is_full() || other.is_full())
    }
}

identity! {
    /// The key that admits a datagram to a queue pair.
    QKey(u32), "{:#010x}"
}

impl QKey {
    const MASK: u32 = u32::MAX;
    /// The key of every QP1.
    pub const GSI: Self = Self(0x8001_0000);
}

identity! {
    /// What a connection manager's listener is known by.
    ServiceId(u64), "{:#018x}"
}

impl ServiceId {
    const MASK: u64 = u64::MAX;
}

/// A 24-bit queue pair number.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Qpn(u32);
identity!(@traits Qpn(u32), "{:#08x}");

impl Qpn {
    const MASK: u32 = 0xff_ffff;
    /// QP0, for subnet management.
    pub const SMI: Self = Self(0);
    /// QP1, for general services.
    pub const GSI: Self = Self(1);
    /// The destination of multicast packets.
    pub const MULTICAST: Self = Self(Self::MASK);
}

/// A 24-bit packet sequence number. It wraps, so it is ordered only near another.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Psn(u32);
identity!(@traits Psn(u32), "{:#08x}");

impl Psn {
    const MASK: u32 = 0xff_ffff;

    /// How far this lies ahead of `other`, the short way round; negative if behind.
    #[inline]
    pub const fn since(self, other: Self) -> i32 {
        ((self.0.wrapping_sub(other.0) << 8) as i32) >> 8
    }

    /// Whether this comes before `other`, the short way round.
    #[inline]
    pub const fn precedes(self, other: Self) -> bool {
        self.since(other) < 0
    }
}

impl std::ops::Add<u32> for Psn {
    type Output = Self;

    #[inline]
    fn add(self, packets: u32) -> Self {
        Self::new(self.0.wrapping_add(packets))
    }
}

impl std::ops::Sub<u32> for Psn {
    type Output = Self;

    #[inline]
    fn sub(self, packets: u32) -> Self {
        Self::new(self.0.wrapping_sub(packets))
    }
}

/// A global identifier: a subnet prefix and a GUID, a multicast group, or on RoCE an IP address.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Gid(pub [u8; 16]);

impl Gid {
    /// The prefix of a subnet that has been given no other.
    pub const DEFAULT_PREFIX: u64 = 0xfe80 << 48;

    /// Joins a subnet prefix and a port's GUID.
    pub const fn new(prefix: u64, guid: Guid) -> Self {
        Self(((prefix as u128) << 64 | guid.0 as u128).to_be_bytes())
    }

    /// A port's GID under the default prefix.
    pub const fn link_local(guid: Guid) -> Self {
        Self::new(Self::DEFAULT_PREFIX, guid)
    }

    /// The upper half.
    pub const fn prefix(self) -> u64 {
        (u128::from_be_bytes(self.0) >> 64) as u64
    }

    /// The lower half.
    pub const fn guid(self) -> Guid {
        Guid(u128::from_be_bytes(self.0) as u64)
    }

    /// Whether this names a multicast group.
    pub const fn is_multicast(self) -> bool {
        self.0[0] == 0xff
    }

    /// The IP address that this GID stands for on RoCE.
    pub fn to_ip(self) -> IpAddr {
        Ipv6Addr::from(self.0).to_canonical()
    }
}

impl From<IpAddr> for Gid {
    /// The RoCE GID of an address: IPv4 is mapped into `::ffff:0:0/96`.
    fn from(address: IpAddr) -> Self {
        match address {
            IpAddr::V4(v4) => Self(v4.to_ipv6_mapped().octets()),
            IpAddr::V6(v6) => Self(v6.octets()),
        }
    }
}

impl fmt::Display for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let address = Ipv6Addr::from(self.0);
        // Eight groups of two digits would be read back as a GUID.
        if address.segments().iter().all(|group| (0x10..=0xff).contains(group)) {
            return f.pad(&format!("00{address}"));
        }
        address.fmt(f)
    }
}

impl fmt::Debug for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Gid({self})")
    }
}

impl FromStr for Gid {
    type Err = ParseError;

    /// Takes a GID as Linux's tools print one: in IPv6 notation, as 32 hexadecimal digits with any
    /// colons among them, or as the end of an IPoIB interface's 20-byte address. Targetcli's `ib.`
    /// or ibsrpdm's `dgid=` may come before it, and ibv_devinfo's `, RoCE v2` after it.
    fn from_str(text: &str) -> Result<Self, ParseError> {
        let bare = unquoted(text);
        let bare = bare.split_once(", RoCE v").map_or(bare, |(gid, _)| gid);
        let bare = without_prefix(bare, &["ib.", "dgid="]);
        let digits = hex_digits(bare).unwrap_or_default();
        let number = |digits| u128::from_str_radix(digits, 16).ok();
        let value = match digits.len() {
            // A GUID, although it is also valid IPv6 notation.
            16 if has_groups(bare, 8, 2) => None,
            32 => number(&digits),
            // Flags and a QP number come first.
            40 if has_groups(bare, 20, 2) => number(&digits[8..]),
            _ => bare.parse::<Ipv6Addr>().ok().map(u128::from),
        };
        value
            .map(|value| Self(value.to_be_bytes()))
            .ok_or_else(|| ParseError::text(text, "a GID such as fe80::2:c903:0:1235"))
    }
}

/// Whether `text`, after any `0x`, is `count` groups of `len` characters between colons.
fn has_groups(text: &str, count: usize, len: usize) -> bool {
    without_prefix(text, &["0x"]).split(':').map(str::len).eq(std::iter::repeat_n(len, count))
}

fn unquoted(text: &str) -> &str {
    let text = text.trim();
    text.strip_prefix('"').and_then(|it| it.strip_suffix('"')).unwrap_or(text)
}

/// Removes the first of `prefixes` that `text` starts with, in either case.
fn without_prefix<'a>(text: &'a str, prefixes: &[&str]) -> &'a str {
    let rest = |prefix: &&str| {
        let (start, rest) = text.split_at_checked(prefix.len())?;
        start.eq_ignore_ascii_case(prefix).then_some(rest)
    };
    prefixes.iter().find_map(rest).unwrap_or(text)
}

/// The digits of a hexadecimal number, without `0x` and colons, if it has nothing else.
fn hex_digits(text: &str) -> Option<String> {
    let digits = without_prefix(text, &["0x"]).replace(':', "");
    digits.bytes().all(|byte| byte.is_ascii_hexdigit()).then_some(digits)
}

/// An Ethernet address.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Mac(pub [u8; 6]);

impl fmt::Display for Mac {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&crate::internal::colon_hex(&self.0))
    }
}

impl fmt::Debug for Mac {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Mac({self})")
    }
}

/// What a cable carries. These are all that InfiniBand's transport runs on, so a match may list them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum LinkLayer {
    /// Native InfiniBand.
    InfiniBand,
    /// RoCE.
    Ethernet,
}

impl fmt::Display for LinkLayer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::InfiniBand => "InfiniBand",
            Self::Ethernet => "Ethernet",
        })
    }
}

/// The largest payload of one packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Mtu {
    /// 256 bytes.
    Bytes256 = 1,
    /// 512 bytes.
    Bytes512,
    /// 1,024 bytes.
    Bytes1024,
    /// 2,048 bytes.
    Bytes2048,
    /// 4,096 bytes.
    Bytes4096,
}

impl Mtu {
    const ALL: [Self; 5] =
        [Self::Bytes256, Self::Bytes512, Self::Bytes1024, Self::Bytes2048, Self::Bytes4096];

    /// Reads the code that MADs and QP contexts carry.
    pub fn from_code(code: u8) -> Option<Self> {
        Self::ALL.into_iter().find(|mtu| mtu.code() == code)
    }

    /// The largest MTU of at most `bytes`.
    pub fn within(bytes: usize) -> Option<Self> {
        Self::ALL.into_iter().rfind(|mtu| mtu.bytes() <= bytes)
    }

    /// The code that MADs and QP contexts carry.
    #[inline]
    pub const fn code(self) -> u8 {
        self as u8
    }

    /// The size.
    #[inline]
    pub const fn bytes(self) -> usize {
        128 << self.code()
    }
}

impl fmt::Display for Mtu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.bytes().fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn psns_are_ordered_across_the_wrap() {
        let last = Psn::new(0xff_ffff);
        assert_eq!(last + 2, Psn::new(1));
        assert_eq!((last + 2).since(last), 2);
        assert_eq!(Psn::new(0) - 1, last);
        assert!(last.precedes(Psn::new(0)) && !Psn::new(0).precedes(last));
    }

    #[test]
    fn limited_members_cannot_reach_each_other() {
        assert!(PKey(0x0123).matches(PKey(0x8123)));
        assert!(!PKey(0x0123).matches(PKey(0x0123)));
        assert!(!PKey(0x8000).matches(PKey(0x8000)));
    }

    #[test]
    fn gids_are_read_as_each_tool_prints_them() {
        let gid = Gid::link_local(Guid(0x0002_c903_0000_1679));
        for text in [
            "fe80::2:c903:0:1679",
            "fe80:0000:0000:0000:0002:c903:0000:1679",
            "0xFE800000000000000002C90300001679\n",
            "ib.fe800000000000000002c90300001679",
            "dgid=fe800000000000000002c90300001679",
            "fe80::2:c903:0:1679, RoCE v2",
            "80:00:02:08:fe:80:00:00:00:00:00:00:00:02:c9:03:00:00:16:79",
        ] {
            assert_eq!(text.parse(), Ok(gid), "{text}");
        }
        for text in ["fe80", "ib.", "é", "0002:c903:0000:1679", "00:02:c9:03:00:00:16:79"] {
            assert!(text.parse::<Gid>().is_err(), "{text}");
        }
    }

    #[test]
    fn guids_are_read_as_each_tool_prints_them() {
        for text in [
            "0x0002c90300001679",
            "2C90300001679",
            "0002:c903:0000:1679",
            "00:02:c9:03:00:00:16:79",
            "(2c90300001679)",
            "H-0002c90300001679",
            "\"S-0002c90300001679\"",
        ] {
            assert_eq!(text.parse(), Ok(Guid(0x0002_c903_0000_1679)), "{text}");
        }
        for text in
            ["", "+1", "()", "H-", "fe80::2:c9e7:c2d:e500", "2:c903:0:1679", "0x10002c90300001679"]
        {
            assert!(text.parse::<Guid>().is_err(), "{text}");
        }
    }

    #[test]
    fn an_mtu_fits_within_its_limit() {
        assert_eq!(Mtu::within(1500 - 96), Some(Mtu::Bytes1024));
        assert_eq!(Mtu::within(255), None);
        assert_eq!(Mtu::from_code(5).map(Mtu::bytes), Some(4096));
    }
}
