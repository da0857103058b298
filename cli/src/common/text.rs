//! Words and names, as they are shown.

use std::fmt::Write;

/// Such as "1 key" and "2 keys".
pub fn count(number: usize, thing: &str) -> String {
    format!("{number} {thing}{}", if number == 1 { "" } else { "s" })
}

/// Keeps printable ASCII, and the letters and digits of other scripts. A backslash is doubled, and
/// every other byte becomes `\xNN`.
pub fn printable(bytes: &[u8]) -> String {
    let mut text = String::new();
    let escape = |text: &mut String, bytes: &[u8]| {
        bytes.iter().for_each(|byte| _ = write!(text, "\\x{byte:02x}"));
    };
    for chunk in bytes.utf8_chunks() {
        for character in chunk.valid().chars() {
            match character {
                '\\' => text += r"\\",
                ' '..='~' => text.push(character),
                _ if character.is_alphanumeric() => text.push(character),
                _ => escape(&mut text, character.encode_utf8(&mut [0; 4]).as_bytes()),
            }
        }
        escape(&mut text, chunk.invalid());
    }
    text
}

#[cfg(test)]
mod tests {
    #[test]
    fn letters_stay_and_no_other_byte_is_hidden() {
        let bytes = ["grüße \\x\x1b\0\u{202e}".as_bytes(), b"\xff"].concat();
        assert_eq!(super::printable(&bytes), r"grüße \\x\x1b\x00\xe2\x80\xae\xff");
    }
}
