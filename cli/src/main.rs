//! The `ferrib` program.
//!
//! `commands` has a module for each command, and `common` what they share.

mod commands;
mod common;
mod systemd;

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use clap::{ArgMatches, CommandFactory, FromArgMatches, Parser};

use crate::commands::Command;
use crate::common::{Context, logs};

const OVERVIEW: &str = "\
Most commands take a device, by --device or FERRIB_DEVICE. That is a PCI function that has been
given to `ferrib bind`, such as 03:00.0, or a node of a running `ferrib fabric NAME`, as
sim:NAME/NODE. Options follow after commas: port, ip, gateway, mtu, vlan and tos.

To try it with no adapter, start `ferrib fabric lab`, and run `ferrib selftest --device sim:lab/a`.

A command that serves prints a line that starts with `ready`, and stops in order on SIGINT or
SIGTERM. The exit status is 1 after a failure, and 2 if the command line is wrong.";

/// InfiniBand and RoCE in userspace, on a ConnectX adapter or on a software one.
#[derive(Debug, Parser)]
#[command(name = "ferrib", version, after_help = OVERVIEW)]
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
    let matches = match Cli::command().try_get_matches() {
        Ok(matches) => matches,
        Err(answer) => return print_answer(&answer),
    };
    let cli = Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    let context = match Context::new(cli.json, cli.capture, patience(&matches)) {
        Ok(context) => context,
        Err(error) => return fail(format_args!("cannot start: {error}")),
    };
    let logs = logs::to(context.stderr.clone(), cli.verbose);
    _ = tracing::dispatcher::set_global_default(logs);
    ferrib::verbs::runtime::polling::allow_core_changes();
    context.conclude(cli.command.run(&context)).into()
}

/// How long the owner of a held adapter has to answer: as long as the link, and 10 s at least.
fn patience(matches: &ArgMatches) -> Duration {
    let levels = std::iter::successors(Some(matches), |level| Some(level.subcommand()?.1));
    let wait = levels.filter_map(|level| level.try_get_one::<Duration>("wait").ok()?);
    wait.copied().fold(Duration::from_secs(10), Duration::max)
}

/// Prints the help, the version or a complaint. The parser's own way would ignore a failure to.
fn print_answer(answer: &clap::Error) -> ExitCode {
    match answer.print().and_then(|()| io::stdout().flush()) {
        _ if answer.use_stderr() => ExitCode::from(2),
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            fail(format_args!("cannot write to standard output: {error}"))
        }
        _ => ExitCode::SUCCESS,
    }
}

fn fail(problem: std::fmt::Arguments<'_>) -> ExitCode {
    _ = writeln!(io::stderr(), "error: {problem}");
    ExitCode::FAILURE
}
