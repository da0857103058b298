//! Sizes, times and keys, as people type and read them.

use std::time::Duration;

use ferrib::wire::PKey;

const PREFIXES: [&str; 7] = ["", "K", "M", "G", "T", "P", "E"];

/// Reads `4096`, `0x1000`, `4k`, `4 KiB` or `1.5M`. Every prefix is a power of 1,024.
///
/// `kB` and its kin are refused, since some tools mean 1,000 by them and others 1,024.
pub fn size(text: &str) -> Result<u64, String> {
    let text = text.trim().to_ascii_uppercase();
    let invalid = || "give a number of bytes, such as 4096, 4k or 1MiB".to_owned();
    if let Some(digits) = text.strip_prefix("0X") {
        return u64::from_str_radix(digits, 16).map_err(|_| invalid());
    }
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    if let Some(prefix) = unit.strip_suffix('B').filter(|it| PREFIXES[1..].contains(it)) {
        return Err(format!("{prefix}B is ambiguous; write {prefix}iB, or a number of bytes"));
    }
    let prefix = if unit == "B" { "" } else { unit.strip_suffix("IB").unwrap_or(unit) };
    let power = PREFIXES.iter().position(|it| *it == prefix).ok_or_else(invalid)?;
    let (whole, fraction) = number.trim().split_once('.').unwrap_or((number.trim(), ""));
    let digits: u64 = format!("{whole}{fraction}").parse().map_err(|_| invalid())?;
    let divisor = 10_u128.checked_pow(fraction.len() as u32).ok_or_else(invalid)?;
    let scaled = u128::from(digits) << (10 * power);
    if !scaled.is_multiple_of(divisor) || power == 0 && !fraction.is_empty() {
        return Err("that is no whole number of bytes".to_owned());
    }
    u64::try_from(scaled / divisor).map_err(|_| "that is too large".to_owned())
}

/// Reads a count from 1 to `MOST`.
pub fn count<const MOST: usize>(text: &str) -> Result<usize, String> {
    let count = text.trim().parse().ok().filter(|count| (1..=MOST).contains(count));
    count.ok_or_else(|| format!("give a number from 1 to {MOST}"))
}

/// Reads `60`, `0.5` or `2s`.
pub fn seconds(text: &str) -> Result<Duration, String> {
    let text = text.trim();
    let seconds = text.strip_suffix('s').unwrap_or(text).parse().ok();
    let duration = seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    let duration = duration.filter(|duration| duration.as_secs() <= u32::MAX.into());
    duration.ok_or_else(|| "give a number of seconds, such as 60 or 0.5".to_owned())
}

/// Reads a time that cannot be 0.
pub fn timeout(text: &str) -> Result<Duration, String> {
    Some(seconds(text)?).filter(|it| !it.is_zero()).ok_or_else(|| "give more than 0".to_owned())
}

/// Reads a partition key in hexadecimal.
pub fn pkey(text: &str) -> Result<PKey, &'static str> {
    let text = text.trim().to_ascii_lowercase();
    let digits = text.strip_prefix("0x").unwrap_or(&text);
    let pkey = u16::from_str_radix(digits, 16).map(PKey);
    pkey.map_err(|_| "give a partition key in hexadecimal, up to 0xffff")
}

/// Reads the key of a partition that a port can be in.
pub fn partition(text: &str) -> Result<PKey, &'static str> {
    Some(pkey(text)?).filter(|it| it.partition() != 0).ok_or("0 and 0x8000 name no partition")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_read_as_people_type_them() {
        for (text, bytes) in [
            ("4096", 4096),
            ("4k", 4096),
            (" 4 KiB ", 4096),
            ("0x1000", 4096),
            ("512B", 512),
            ("1MiB", 1 << 20),
            ("1.5g", 3 << 29),
            ("5T", 5 << 40),
            ("0", 0),
        ] {
            assert_eq!(size(text), Ok(bytes), "{text}");
        }
    }

    #[test]
    fn unclear_sizes_are_refused() {
        for text in ["", "k", "-1", "4kB", "1,024", "1.000", "0.1k", "16E", "4x", "1e3"] {
            assert!(size(text).is_err(), "{text}");
        }
    }

    #[test]
    fn times_are_finite_and_not_negative() {
        assert_eq!(seconds("0.5s"), Ok(Duration::from_millis(500)));
        assert!(["-1", "inf", "nan", "1e18", "5ms"].iter().all(|text| seconds(text).is_err()));
    }
}
