//! Showing bytes that came from outside.

use std::fmt::Write;

/// Makes a peer's or a user's bytes safe to print.
///
/// Trailing NULs, which pad fixed-size fields, are dropped. Printable ASCII stays, a backslash is
/// doubled, and every other byte becomes `\xNN`, so nothing can steer a terminal or forge a line.
pub fn escape(bytes: &[u8]) -> String {
    let end = bytes.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1);
    let mut text = String::with_capacity(end);
    for &byte in &bytes[..end] {
        match byte {
            b'\\' => text.push_str("\\\\"),
            b' '..=b'~' => text.push(char::from(byte)),
            _ => _ = write!(text, "\\x{byte:02x}"),
        }
    }
    text
}

/// A link address as `ip link` prints it.
pub fn colon_hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect::<Vec<_>>().join(":")
}

#[cfg(test)]
mod tests {
    #[test]
    fn control_bytes_cannot_reach_a_terminal() {
        assert_eq!(super::escape(b"a\x1b[2J\n\\\0b\xff\0\0"), r"a\x1b[2J\x0a\\\x00b\xff");
    }
}
