//! `ferrib selftest`: from boot through loopback traffic to teardown, step by step.

mod journal;
mod loopback;

use std::path::PathBuf;
use std::time::Instant;

use journal::Journal;
use loopback::Loopback;
use serde_json::{Value, json};

use super::info;
use crate::frame::{Context, DeviceArgs, Result};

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
        ferrib::verbs::page_size()
    ));
    let mut steps = Steps { context, journal: &journal, results: Vec::new() };
    let outcome = journal.record(|| steps.run_all(&args.device));
    let (passed, commands) = (outcome.is_ok(), journal.commands());
    let verdict =
        format!("{}, after {commands} firmware commands", if passed { "passed" } else { "FAILED" });
    journal.write(&verdict);
    let json = json!({ "passed": passed, "commands": commands, "steps": steps.results });
    let printed = context.report(verdict, &json);
    outcome.map_err(|error| match &args.report {
        Some(path) => format!("{error}\nThe report is in {}.", path.display()),
        None => format!("{error}\nWith --report FILE, every firmware command is recorded."),
    })?;
    journal.finish().and(printed)
}

struct Steps<'a> {
    context: &'a Context,
    journal: &'a Journal,
    results: Vec<Value>,
}

impl Steps<'_> {
    fn run_all(&mut self, args: &DeviceArgs) -> Result {
        let (context, journal) = (self.context, self.journal);
        // Neither shared nor served by agents, since the test needs QP1 and the teardown.
        let port = self.step("boot", || Ok(args.device.open()?))?;
        let traffic = (|| {
            self.step("queries", || {
                info::describe(port.device()).map(|(text, _)| journal.write(text))
            })?;
            self.step("link", || context.wait_active(&port, args.wait))?;
            let mut loopback = self.step("queues", || Loopback::new(&port))?;
            for (name, offered, test) in loopback::TESTS {
                if offered(port.device().attributes()) {
                    self.step(name, || test(&mut loopback))?;
                } else {
                    self.conclude(name, "not offered by the device", json!({}));
                }
            }
            Ok(port.device().check()?)
        })();
        let teardown = self.step("teardown", || {
            drop(port);
            journal.expect_last_command("DISABLE_HCA")
        });
        traffic.and(teardown)
    }

    /// A step also fails if anything warns during it.
    fn step<T>(&mut self, name: &str, work: impl FnOnce() -> Result<T>) -> Result<T> {
        self.journal.write(format_args!("== {name}"));
        let start = Instant::now();
        let (outcome, warning) = (work(), self.journal.take_warning());
        let outcome = outcome.and_then(|value| warning.map_or(Ok(value), |text| Err(text.into())));
        let error = outcome.as_ref().err().map(ToString::to_string);
        error.iter().for_each(|error| self.journal.write(error));
        let details = json!({ "seconds": start.elapsed().as_secs_f64(), "error": error });
        self.conclude(name, if outcome.is_ok() { "ok" } else { "failed" }, details);
        outcome.map_err(|error| format!("the step \"{name}\" failed: {error}").into())
    }

    fn conclude(&mut self, name: &str, result: &str, mut details: Value) {
        let line = format!("{name:24}{result}");
        self.journal.write(&line);
        if !self.context.json {
            // A closed pipe must not keep the device from its teardown; the last line reports it.
            _ = self.context.print(line);
        }
        (details["step"], details["result"]) = (json!(name), json!(result));
        self.results.push(details);
    }
}
