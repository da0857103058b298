//! Reads a target's configuration file.

use std::fmt::Display;
use std::fs::File;
use std::io::Read;
use std::ops::{Range, RangeInclusive};
use std::path::Path;

use ferrib::srp::internal::Acl;
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::config::{Config, DEFAULT_BLOCK_SIZE, DEFAULT_MAX_CHANNELS, Lun, Places, block_size};
use crate::common::text::printable;
use crate::common::{Error, Result, device};

/// Enough for 256 LUNs that each admit a thousand hosts. A disk image named by mistake is larger.
const LONGEST_FILE: u64 = 16 << 20;
const TARGET_KEYS: &[&str] = &["devices", "ip_port", "max_channels", "lun"];
const LUN_KEYS: &[&str] = &["number", "path", "allow", "block_size", "read_only", "serial"];

type Value<'a> = Spanned<DeValue<'a>>;

pub fn read(path: &Path) -> Result<Config> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(LONGEST_FILE + 1).read_to_end(&mut bytes))
        .map_err(|error| format!("cannot read {}: {error}", path.display()))?;
    if bytes.len() as u64 > LONGEST_FILE {
        return Err(format!("{} is too large for a configuration file", path.display()).into());
    }
    parse(path, &bytes)
}

fn parse(path: &Path, bytes: &[u8]) -> Result<Config> {
    let (text, ..) = encoding_rs::UTF_8.decode(bytes);
    let line_ends = text.match_indices('\n').map(|(offset, _)| offset).collect();
    let source = Source { path, line_ends };
    let root = DeTable::parse(&text).map_err(|error| {
        let span = error.span().unwrap_or_default();
        let line = text.lines().nth(source.line(&span) - 1).unwrap_or_default();
        let line = String::from_iter(line.trim().chars().take(100));
        // This shows up a word processor's spaces and quotes. Backslashes stay as they were typed.
        let line = printable(line.as_bytes()).replace(r"\\", r"\");
        let cure = "mend this line of TOML";
        source.error(span, format_args!("{}; {cure}: {line}", error.message()))
    })?;
    source.target(root.get_ref())
}

struct Source<'a> {
    path: &'a Path,
    line_ends: Vec<usize>,
}

impl Source<'_> {
    fn target(&self, table: &DeTable) -> Result<Config> {
        let places = self.check_keys(table, 0..0, TARGET_KEYS)?;
        let devices = self.list(table.get("devices"), device::name)?;
        if devices.is_empty() {
            return Err(places.blame(
                "devices",
                r#"no device is named; begin the file with devices = ["0000:03:00.0"]"#,
            ));
        }
        let number = |key| table.get(key).map(|it| self.integer(it, 1..=u16::MAX)).transpose();
        let luns = match table.get("lun").map(|it| it.get_ref().as_array()) {
            None => Vec::new(),
            Some(Some(luns)) => luns.iter().map(|lun| self.lun(lun)).collect::<Result<_>>()?,
            Some(None) => {
                return Err(places.blame("lun", "begin each LUN with [[lun]], in double brackets"));
            }
        };
        let max_channels = number("max_channels")?.unwrap_or(DEFAULT_MAX_CHANNELS);
        Ok(Config { devices, ip_port: number("ip_port")?, max_channels, luns, places })
    }

    fn lun(&self, value: &Value) -> Result<Lun> {
        let table = value.get_ref().as_table();
        let table = table.ok_or_else(|| self.error(value.span(), "begin each LUN with [[lun]]"))?;
        let places = self.check_keys(table, value.span(), LUN_KEYS)?;
        let required = |key, example| {
            table.get(key).ok_or_else(|| {
                places.blame(key, format!("this LUN has no {key}; add {key} = {example}"))
            })
        };
        let number = self.integer(required("number", "0")?, 0..=u8::MAX)?;
        let path = self.text(required("path", r#""disk.img""#)?)?;
        let hosts = self.list(table.get("allow"), |host| match host.trim() {
            any if any.eq_ignore_ascii_case("any") => Ok(None),
            id => {
                id.parse().map(Some).map_err(|error| format!(r#"{error}; or write "any""#).into())
            }
        })?;
        let block_size = table.get("block_size").map(|it| self.block_size(it)).transpose()?;
        let read_only = table.get("read_only").map(|it| {
            it.get_ref()
                .as_bool()
                .ok_or_else(|| self.error(it.span(), "write true or false, with no quotes"))
        });
        Ok(Lun {
            number,
            path: self.path.parent().unwrap_or(self.path).join(path),
            acl: Acl {
                anyone: hosts.contains(&None),
                allowed: hosts.into_iter().flatten().collect(),
            },
            block_size: block_size.unwrap_or(DEFAULT_BLOCK_SIZE),
            serial: table.get("serial").map(|it| self.text(it).map(Into::into)).transpose()?,
            read_only: read_only.transpose()?.unwrap_or(false),
            places,
        })
    }

    /// Refuses the first key that is not `known`.
    fn check_keys(&self, table: &DeTable, span: Range<usize>, known: &[&str]) -> Result<Places> {
        let unknown = table.keys().filter(|key| !known.contains(&key.get_ref().as_ref()));
        if let Some(key) = unknown.min_by_key(|key| key.span().start) {
            let name = key.get_ref();
            return Err(self.error(
                key.span(),
                format_args!("{name:?} is no key here; {}", cure(name, known)),
            ));
        }
        let keys = table.keys().map(|key| (key.get_ref().to_string(), self.place(&key.span())));
        Ok(Places(keys.chain([(String::new(), self.place(&span))]).collect()))
    }

    /// A single text stands for a list of one.
    fn list<T>(&self, value: Option<&Value>, parse: impl Fn(&str) -> Result<T>) -> Result<Vec<T>> {
        let Some(value) = value else { return Ok(Vec::new()) };
        let items = value.get_ref().as_array().map_or(std::slice::from_ref(value), |items| items);
        let item = |item| parse(self.text(item)?).map_err(|error| self.error(item.span(), error));
        items.iter().map(item).collect()
    }

    fn text<'a>(&self, value: &'a Value) -> Result<&'a str> {
        let complaint = match value.get_ref().as_str() {
            None => "write a text, in quotes",
            Some(text) if text.contains(char::REPLACEMENT_CHARACTER) => {
                "this is not UTF-8; save the file as that"
            }
            Some(text) if text.trim().is_empty() => {
                "this text is empty; fill it in, or leave it out"
            }
            Some(text) => return Ok(text),
        };
        Err(self.error(value.span(), complaint))
    }

    fn integer<T>(&self, value: &Value, range: RangeInclusive<T>) -> Result<T>
    where
        T: TryFrom<i64> + PartialOrd + Display,
    {
        let integer = value.get_ref().as_integer();
        let integer = integer.and_then(|it| i64::from_str_radix(it.as_str(), it.radix()).ok());
        integer.and_then(|it| T::try_from(it).ok()).filter(|it| range.contains(it)).ok_or_else(
            || {
                let (least, most) = range.into_inner();
                self.error(
                    value.span(),
                    format_args!("write a number from {least} to {most}, with no quotes"),
                )
            },
        )
    }

    /// `4096` or `"4k"`.
    fn block_size(&self, value: &Value) -> Result<u32> {
        let text = match value.get_ref().as_str() {
            Some(text) => text.to_owned(),
            None => self.integer(value, 0..=u32::MAX).unwrap_or(0).to_string(),
        };
        block_size(&text)
            .map_err(|cure| self.error(value.span(), format_args!("that is no block size; {cure}")))
    }

    fn line(&self, span: &Range<usize>) -> usize {
        1 + self.line_ends.partition_point(|&end| end < span.start)
    }

    fn place(&self, span: &Range<usize>) -> String {
        format!("{}:{}", self.path.display(), self.line(span))
    }

    fn error(&self, span: Range<usize>, problem: impl Display) -> Error {
        format!("{}: {problem}", self.place(&span)).into()
    }
}

/// What to do about a key that is not among the `known`.
fn cure(key: &str, known: &[&str]) -> String {
    const ALIKE: f64 = 0.8;
    let likeness = |other: &&&str| strsim::jaro(&key.to_lowercase(), other);
    match known.iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b))) {
        _ if TARGET_KEYS.contains(&key) => "move it above the first [[lun]]".into(),
        _ if LUN_KEYS.contains(&key) => "put it under each [[lun]] that it is for".into(),
        Some(best) if likeness(&best) >= ALIKE => format!("write {best}"),
        _ => format!("the keys are {}", known.join(", ")),
    }
}

#[cfg(test)]
mod tests;
