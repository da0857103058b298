//! `ferrib srp reload`: what SIGHUP does to a target, with its outcome.

use std::path::PathBuf;
use std::time::Duration;

use serde_json::json;

use super::control;
use crate::common::{Context, Result, units};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The socket that the target was given
    #[arg(long, value_name = "SOCKET")]
    control: PathBuf,

    /// How long to wait for the answer. LUNs that are taken out are flushed first
    #[arg(long, default_value = "600", value_name = "SECONDS", value_parser = units::timeout)]
    timeout: Duration,
}

pub fn run(args: &Args, context: &Context) -> Result {
    let outcome = control::ask(&args.control, control::RELOAD, args.timeout)?;
    context.report(&outcome, &json!({ "outcome": outcome }))
}
