//! `ferrib srp info`.

use ferrib::srp::{Disk, Error};
use indicatif::HumanBytes;
use serde_json::{Value, json};

use super::session::SessionArgs;
use crate::common::{Context, Result};

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    session: SessionArgs,
}

pub fn run(args: Args, context: &Context) -> Result {
    let mut initiator = args.session.connect(context, None)?;
    let mut lines = Vec::new();
    let mut luns = Vec::new();
    for lun in initiator.luns()? {
        let (text, value) = match initiator.open(lun) {
            Ok(disk) => (describe(&disk), to_json(&disk)),
            Err(Error::NoSuchDisk { .. }) => {
                (format!("LUN {lun}: not a disk"), json!({ "lun": lun.0, "error": "not a disk" }))
            }
            Err(error @ (Error::Check { .. } | Error::Status { .. })) => {
                (format!("LUN {lun}: {error}"), json!({ "lun": lun.0, "error": error.to_string() }))
            }
            Err(error) => return Err(error.into()),
        };
        lines.push(text);
        luns.push(value);
    }
    if lines.is_empty() {
        lines.push("the target has no LUN for this initiator".into());
    }
    context.report(lines.join("\n"), &json!({ "luns": luns }))
}

fn describe(disk: &Disk) -> String {
    let size = disk.size();
    let unmap = if disk.max_unmap().is_some() { ", can unmap" } else { "" };
    let longest = HumanBytes(disk.max_transfer() as u64);
    format!("{disk}\n    {size} bytes ({}), up to {longest} a command{unmap}", HumanBytes(size))
}

fn to_json(disk: &Disk) -> Value {
    let inquiry = disk.inquiry();
    json!({
        "lun": disk.lun().0,
        "vendor": inquiry.vendor(), "product": inquiry.product(), "revision": inquiry.revision(),
        "identifier": disk.identifier().map(ToString::to_string),
        "size": disk.size(), "blocks": disk.blocks(), "block_size": disk.block_size(),
        "read_only": disk.is_read_only(),
        "max_transfer": disk.max_transfer(), "max_unmap": disk.max_unmap(),
    })
}
