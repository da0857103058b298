//! `ferrib srp discover`.

use serde_json::json;

use crate::common::{Context, DeviceArgs, Result};

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    device: DeviceArgs,
}

pub fn run(args: Args, context: &Context) -> Result {
    let targets = ferrib::srp::discover(&args.device.open_active(context)?)?;
    let targets: Vec<String> = targets.iter().map(ToString::to_string).collect();
    if context.json {
        return context.print(json!({ "targets": targets }));
    }
    if targets.is_empty() {
        context.note("no SRP target was found in any partition of this port");
    }
    targets.iter().try_for_each(|target| context.print(target))
}
