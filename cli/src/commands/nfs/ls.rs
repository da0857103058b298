//! `ferrib nfs ls`.

use std::ffi::OsStr;
use std::time::SystemTime;

use ferrib::nfs::{Attributes, FileKind};
use serde_json::{Value, json};

use super::url::{self, Url};
use super::{ClientArgs, lookup};
use crate::common::text::printable;
use crate::common::{Context, Result};

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    client: ClientArgs,

    /// Show each entry's kind, mode, owner, group and size too
    #[arg(short, long)]
    long: bool,

    /// A directory or a file, as `nfs://ADDRESS[:PORT]/PATH`
    #[arg(value_parser = Url::parser())]
    url: Url,
}

pub fn run(args: &Args, context: &Context) -> Result {
    let (_port, mut client) = args.client.connect(&args.url, context)?;
    let file = lookup(&mut client, &args.url.path)?;
    let mut entries: Vec<_> = if file.attributes().kind == FileKind::Directory {
        client.list(&file)?.into_iter().map(|entry| (entry.name, entry.attributes)).collect()
    } else {
        vec![(
            args.url.path.file_name().unwrap_or_default().into(),
            Some(file.attributes().clone()),
        )]
    };
    entries.sort_unstable_by(|a, b| a.0.cmp(&b.0));
    if context.json {
        let objects = entries.iter().map(|(name, attributes)| to_json(name, attributes.as_ref()));
        return context.print(ascii_json(&Value::from_iter(objects)));
    }
    entries.iter().try_for_each(|(name, attributes)| {
        let details = if args.long { details(attributes.as_ref()) } else { String::new() };
        context.print(format_args!("{details}{}", printable(name.as_encoded_bytes())))
    })
}

/// JSON leaves control characters above 0x1f as they are, and some of those steer a terminal.
fn ascii_json(value: &Value) -> String {
    let escape = |unit: u16| match u8::try_from(unit) {
        Ok(byte @ ..0x7f) => char::from(byte).into(),
        _ => format!("\\u{unit:04x}"),
    };
    value.to_string().encode_utf16().map(escape).collect()
}

fn kind(attributes: &Attributes) -> &'static str {
    match attributes.kind {
        FileKind::Regular => "file",
        FileKind::Directory => "directory",
        FileKind::Symlink => "symlink",
        _ => "special",
    }
}

fn details(attributes: Option<&Attributes>) -> String {
    let known = |text: Option<String>| text.map_or("?".into(), |text| printable(text.as_bytes()));
    format!(
        "{:9} {:4} {:8} {:8} {:>13} ",
        attributes.map_or("?", kind),
        known(attributes.and_then(|it| it.mode).map(|mode| format!("{mode:04o}"))),
        known(attributes.and_then(|it| it.owner.clone())),
        known(attributes.and_then(|it| it.group.clone())),
        known(attributes.map(|it| it.size.to_string())),
    )
}

fn to_json(name: &OsStr, attributes: Option<&Attributes>) -> Value {
    let seconds = |time: SystemTime| match time.duration_since(SystemTime::UNIX_EPOCH) {
        Ok(after) => after.as_secs_f64(),
        Err(before) => -before.duration().as_secs_f64(),
    };
    json!({
        "name": name.to_string_lossy(),
        "url_name": url::encode(name.as_encoded_bytes()),
        "kind": attributes.map(kind),
        "size": attributes.map(|it| it.size),
        "mode": attributes.and_then(|it| it.mode),
        "owner": attributes.and_then(|it| it.owner.as_deref()),
        "group": attributes.and_then(|it| it.group.as_deref()),
        "modified": attributes.and_then(|it| it.modified).map(seconds),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn json_keeps_a_name_and_sends_a_terminal_none_of_its_controls() {
        let name = json!("a\u{9b}\u{7f}\u{202e}\u{1f600}");
        assert_eq!(ascii_json(&name), r#""a\u009b\u007f\u202e\ud83d\ude00""#);
        assert_eq!(serde_json::from_str::<Value>(&ascii_json(&name)).unwrap(), name);
    }
}
