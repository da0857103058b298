//! `ferrib srp id`.

use ferrib::DeviceName;
use ferrib::srp::{InitiatorId, TargetAddress};
use serde_json::json;

use crate::common::{Context, Result, device};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// A PCI function (0000:03:00.0) or a software adapter (sim:FABRIC/NODE). It needs no link
    #[arg(long, env = "FERRIB_DEVICE", value_name = "DEVICE")]
    #[arg(value_parser = device::name)]
    device: DeviceName,

    /// The target string, if it has an initiator_ext or an io_class, which change the ID
    #[arg(long, value_name = "TARGET")]
    target: Option<TargetAddress>,
}

pub fn run(args: Args, context: &Context) -> Result {
    let port = context.open(&args.device)?;
    let id = match &args.target {
        Some(target) => InitiatorId::for_target(&port, target)?,
        None => InitiatorId::of(&port)?,
    };
    context.report(id, &json!({ "initiator_id": id.to_string() }))
}
