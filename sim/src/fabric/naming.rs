//! Which names are allowed, and what a node's name decides.

use ferrib_wire::Guid;

use super::error::Cause;

pub(super) const MAX_NAME: usize = 60;

/// Accepts a name that is safe in a path, in a device string and on a terminal.
pub(super) fn check(name: &str) -> Result<(), Cause> {
    let valid = name.len() <= MAX_NAME
        && name.starts_with(|first: char| first.is_ascii_alphanumeric())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte));
    if valid { Ok(()) } else { Err(Cause::Name(name.to_owned())) }
}

/// Fails unless a fabric or a node may be called `name`.
pub fn check_name(name: &str) -> Result<(), String> {
    check(name).map_err(|cause| cause.to_string())
}

/// The GUID of a node: Mellanox's OUI, the FNV-1a hash of its name, and a zero byte.
pub(super) fn guid(node: &str) -> Guid {
    let mix = |hash: u32, byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193);
    Guid(0x0002_c900_0000_0000 | u64::from(node.bytes().fold(0x811c_9dc5, mix)) << 8)
}

/// The permanent, locally administered MAC address of a node.
pub(super) fn mac(node: &str) -> [u8; 6] {
    let [_, _, oui, a, b, c, d, _] = guid(node).0.to_be_bytes();
    [0x02, oui, a, b, c, d]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_fixes_its_guid_and_mac() {
        // FNV-1a's published hash of "foobar" is 0xbf9cf968.
        assert_eq!(guid("foobar"), Guid(0x0002_c9bf_9cf9_6800));
        assert_eq!(mac("foobar"), [0x02, 0xc9, 0xbf, 0x9c, 0xf9, 0x68]);
    }

    #[test]
    fn a_name_cannot_leave_the_directory_or_reach_the_terminal() {
        for name in ["", "..", "a/b", "a,b", "-a", "a\x1b", &"a".repeat(MAX_NAME + 1)] {
            assert!(check(name).is_err(), "{name:?}");
        }
        assert!(check("ci-7.node_a").is_ok());
    }
}
