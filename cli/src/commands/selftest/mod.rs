//! `ferrib selftest`: from boot through loopback traffic to teardown, step by step.

mod journal;
mod loopback;
mod steps;

use std::path::PathBuf;

use ferrib::internal::DeviceNameExt;
use ferrib::verbs::Port;
use ferrib::verbs::runtime::Runtime;
use journal::Journal;
use serde_json::json;
use steps::Steps;

use crate::common::{Context, DeviceArgs, Result};

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    device: DeviceArgs,

    /// Write the steps and every firmware command to FILE, to attach to a bug
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,
}

pub fn run(args: Args, context: &Context) -> Result {
    let journal = Journal::new(args.report.as_deref())?;
    let kernel = std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
    journal.write(format_args!(
        "ferrib {} selftest of {}, on Linux {} ({}) with pages of {} bytes",
        env!("CARGO_PKG_VERSION"),
        args.device.device,
        kernel.trim(),
        std::env::consts::ARCH,
        ferrib::verbs::internal::page_size()
    ));
    let mut steps = Steps::new(context, &journal);
    // Neither shared nor served by agents, since the test needs QP1 and the teardown.
    let open = || {
        let runtime = Runtime::system();
        ferrib::verbs::internal::open(args.device.device.bus(&runtime)?, runtime)
    };
    let wait_active = |port: &Port| context.wait_active(port, args.device.wait);
    journal.record(|| steps.run_all(&args.device.device, open, wait_active));
    let passed = steps.failures.is_empty();
    let commands = journal.commands();
    let verdict =
        format!("{}, after {commands} firmware commands", if passed { "passed" } else { "FAILED" });
    journal.write(&verdict);
    let json = json!({
        "passed": passed,
        "commands": commands,
        "forced_loopback": steps.forced_loopback,
        "steps": steps.results,
    });
    let printed = steps.printed.and(context.report(verdict, &json));
    if passed {
        return journal.finish().and(printed);
    }
    let advice = match (&args.report, journal.finish()) {
        (_, Err(error)) => error.to_string(),
        (Some(path), Ok(())) => format!("The report is in {}.", path.display()),
        (None, Ok(())) => "With --report FILE, every firmware command is recorded.".to_owned(),
    };
    Err(format!("{}\n{advice}", steps.failures.join("\n")).into())
}
