//! The `ferrib` program.
//!
//! `commands` has a module for each command, and `frame` what they share.

mod commands;
mod frame;

use std::process::ExitCode;

use clap::Parser;
use tracing_subscriber::EnvFilter;

use crate::commands::Command;
use crate::frame::Context;

/// InfiniBand and RoCE in userspace, on a ConnectX adapter or on a software one.
#[derive(Debug, Parser)]
#[command(name = "ferrib", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,

    /// Print results as JSON
    #[arg(long, global = true)]
    json: bool,

    /// Log more to standard error; repeat for more still. RUST_LOG overrides this
    #[arg(short, long, global = true, action = clap::ArgAction::Count)]
    verbose: u8,
}

fn main() -> ExitCode {
    let cli = Cli::parse();
    start_logging(cli.verbose);
    match Context::of_process(cli.json) {
        Ok(context) => context.conclude(cli.command.run(&context)).into(),
        Err(error) => {
            tracing::error!("cannot use the standard streams: {error}");
            ExitCode::FAILURE
        }
    }
}

fn start_logging(verbose: u8) {
    let level = ["warn", "info", "debug"].get(usize::from(verbose)).unwrap_or(&"trace");
    let filter = EnvFilter::try_from_default_env().unwrap_or_else(|_| EnvFilter::new(level));
    tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_writer(std::io::stderr)
        .with_ansi(std::io::IsTerminal::is_terminal(&std::io::stderr()))
        .log_internal_errors(false)
        .init();
}
