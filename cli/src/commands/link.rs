//! `ferrib link`: pulling and plugging a software node's cable.

use crate::frame::{Context, Result, device};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The running fabric
    #[arg(long, value_name = "NAME", value_parser = device::software_name)]
    fabric: String,

    /// The node at the cable's end
    #[arg(value_parser = device::software_name)]
    node: String,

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
    Ok(ferrib_sim::fabric::set_cable(&args.fabric, &args.node, args.state == State::Up)?)
}
