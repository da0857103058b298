//! The `ferrib` program.
//!
//! `commands` has a module for each command, and `frame` what they share.

mod commands;
mod frame;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches, Parser};

use crate::commands::Command;
use crate::frame::{Context, caller, logs};

/// InfiniBand and RoCE in userspace, on a ConnectX adapter or on a software one.
#[derive(Debug, Parser)]
#[command(name = "ferrib", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,

    /// Print results as JSON
    #[arg(long, global = true)]
    json: bool,

    /// Write packets to a pcap file: all of a fabric's, or an adapter's QP0 and QP1 traffic
    #[arg(long, global = true, value_name = "FILE")]
    capture: Option<PathBuf>,

    /// Log more to standard error; repeat for more still. RUST_LOG overrides this
    #[arg(short, long, global = true, action = clap::ArgAction::Count)]
    verbose: u8,
}

fn main() -> ExitCode {
    let matches = Cli::command().get_matches();
    let cli = Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    let Ok(context) = Context::of_process(cli.json, cli.capture) else {
        eprintln!("error: cannot use the standard streams; are too many files open?");
        return ExitCode::FAILURE;
    };
    if let Ok(stderr) = context.stderr.try_clone() {
        _ = tracing::dispatcher::set_global_default(logs::to(stderr, cli.verbose, logs::filter()));
    }
    let outcome =
        caller::hand_over(&matches, &context).unwrap_or_else(|| cli.command.run(&context));
    context.conclude(outcome).into()
}
