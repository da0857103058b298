//! How IPoIB maps IP multicast groups to those of InfiniBand.

use std::net::{IpAddr, Ipv6Addr};

use crate::{Gid, PKey};

/// A transient group of link-local scope.
const GROUP_PREFIX: u16 = 0xff12;
const IPV4_SIGNATURE: u16 = 0x401b;
const IPV6_SIGNATURE: u16 = 0x601b;

/// The group that carries an IP group's packets. The IPv4 broadcast address is a group too.
pub fn group_gid(group: IpAddr, pkey: PKey) -> Gid {
    let (signature, id) = match group {
        IpAddr::V4(v4) if v4.is_broadcast() => (IPV4_SIGNATURE, u32::MAX.into()),
        IpAddr::V4(v4) => (IPV4_SIGNATURE, u128::from(v4.to_bits() & 0x0fff_ffff)),
        IpAddr::V6(v6) => (IPV6_SIGNATURE, v6.to_bits() & ((1 << 80) - 1)),
    };
    let prefix = Ipv6Addr::new(GROUP_PREFIX, signature, pkey.full().get(), 0, 0, 0, 0, 0);
    Gid((prefix.to_bits() | id).to_be_bytes())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn groups_map_as_in_linux() {
        for (group, gid) in [
            ("255.255.255.255", "ff12:401b:8001::ffff:ffff"),
            ("239.1.2.3", "ff12:401b:8001::f01:203"),
            ("ff02::1:ff00:14a5", "ff12:601b:8001::1:ff00:14a5"),
        ] {
            assert_eq!(group_gid(group.parse().unwrap(), PKey(0x0001)).to_string(), gid);
        }
    }
}
