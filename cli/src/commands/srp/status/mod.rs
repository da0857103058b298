//! `ferrib srp status`, and the three forms in which a server words its answer.

mod json;
mod prometheus;
mod table;

use std::path::PathBuf;
use std::time::Duration;

use ferrib::srp::internal::status::{Counters, Operations, PathState};
pub use json::json;
pub use prometheus::prometheus;
pub use table::table;

use super::control;
use crate::common::{Context, Result, misuse, units};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The socket that `srp target` or `srp nbd` was given
    #[arg(long, value_name = "SOCKET")]
    control: PathBuf,

    /// Print Prometheus's text format
    #[arg(long)]
    prometheus: bool,

    /// How long to wait for the answer
    #[arg(long, default_value = "60", value_name = "SECONDS", value_parser = units::timeout)]
    timeout: Duration,
}

pub fn run(args: &Args, context: &Context) -> Result {
    let request = match (context.json, args.prometheus) {
        (true, true) => return Err(misuse("give --json or --prometheus, not both")),
        (true, false) => control::JSON,
        (false, true) => control::PROMETHEUS,
        (false, false) => control::TABLE,
    };
    context.print(control::ask(&args.control, request, args.timeout)?)
}

fn kinds(counters: &Counters) -> [(&'static str, &Operations); 3] {
    [("read", &counters.read), ("write", &counters.write), ("other", &counters.other)]
}

fn state_name(state: PathState) -> &'static str {
    match state {
        PathState::Active => "active",
        PathState::Standby => "standby",
        PathState::Connecting => "connecting",
        PathState::Down => "down",
    }
}
