//! `ferrib link`: pulling and plugging a software node's cable.

use crate::common::{Context, Result, device, misuse};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The running fabric
    #[arg(long, value_name = "NAME", value_parser = device::fabric_name)]
    fabric: String,

    /// The node at the cable's end: NODE or sim:NAME/NODE
    #[arg(value_parser = device::node_name)]
    node: (Option<String>, String),

    /// What to do with the cable
    #[arg(value_enum, ignore_case = true)]
    state: State,
}

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
enum State {
    /// Plug the cable in
    Up,
    /// Pull the cable
    Down,
}

pub fn run(args: Args, _: &Context) -> Result {
    let (fabric, node) = args.node;
    if let Some(other) = fabric.filter(|other| *other != args.fabric) {
        return Err(misuse(format!("sim:{other}/{node} is not on fabric {}", args.fabric)));
    }
    Ok(ferrib_sim::internal::set_cable(&args.fabric, &node, args.state == State::Up)?)
}
