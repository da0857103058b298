//! Counts instructions under Callgrind, and fails if they have risen by over 5%, are over half of
//! a peer's, or include a system call of the verbs.
//!
//! ```text
//! cargo bench --bench instructions [-- PEER...]
//! ```
//!
//! It runs on software adapters whose doorbells are plain memory, so that the path is the one that a
//! card gets and nothing need be left out of the count. With `FERRIB_DEVICE` it counts only the verbs,
//! on that device. A PEER is a program with the same `measured_` functions as `verbs`.

mod callgrind;
#[allow(dead_code, reason = "the tests use the rest")]
#[path = "../../tests/stack/nfs/files.rs"]
mod files;
mod protocols;
#[path = "../../tests/steady_state/relay.rs"]
mod relay;
#[allow(dead_code, reason = "the tests use the rest")]
#[path = "../../tests/stack/nfs/server.rs"]
mod server;
mod verbs;

use std::path::Path;

use callgrind::Counts;
use ferrib::ipoib::Mode;
use protocols::OPERATIONS;

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

/// What is reported, and the functions whose counts make it up.
const VERBS: [(&str, &[&str]); 4] = [
    ("Post a signalled RC send, and poll its completion", &["post_send", "poll_send"]),
    ("Post a receive, and poll its completion", &["post_receive", "poll_receive"]),
    ("The send, among 1,000 QPs on one CQ", &["post_among_many", "poll_among_many"]),
    ("Poll an empty CQ", &["poll_empty"]),
];
const MOST_RATIO: f64 = 0.5;
const TARGET_TASK: &str =
    "<ferrib_srp::target::server::Server as ferrib_runtime::task::Task>::step";
const IPOIB_TASK: &str = "<ferrib_ipoib::task::InterfaceTask as ferrib_runtime::task::Task>::step";
const RECORD: &str = include_str!("../../docs/performance.md");
const TOLERANCE: f64 = 1.05;

fn main() -> Result {
    let arguments: Vec<_> = std::env::args().skip(1).filter(|it| it != "--bench").collect();
    match arguments.first().map(String::as_str) {
        Some("--verbs") => return verbs::run(),
        Some("--srp") => return protocols::srp(),
        Some("--nfs") => return protocols::nfs(),
        Some("--datagram") => return protocols::ipoib(Mode::Datagram),
        Some("--connected") => return protocols::ipoib(Mode::Connected),
        _ => {}
    }
    let mut report = Report::default();
    report.verbs(&arguments)?;
    if std::env::var_os("FERRIB_DEVICE").is_none() {
        report.srp()?;
        report.nfs()?;
        report.ipoib()?;
    }
    if !report.misses.is_empty() {
        return Err(report.misses.join("; ").into());
    }
    Ok(())
}

fn count(workload: &str) -> Result<Counts> {
    callgrind::count(&std::env::current_exe()?, &[workload])
}

#[derive(Default)]
struct Report {
    misses: Vec<String>,
}

impl Report {
    fn verbs(&mut self, peers: &[String]) -> Result {
        let ours = count("--verbs")?;
        let theirs = peers.iter().map(|peer| callgrind::count(Path::new(peer), &[]));
        let theirs = theirs.collect::<Result<Vec<_>>>()?;
        for (row, functions) in VERBS {
            let count = self.row(row, &ours.means(functions)?)?;
            for (peer, theirs) in peers.iter().zip(&theirs) {
                let parts = theirs.means(functions)?;
                let ratio = count / parts.iter().sum::<f64>();
                println!("    {peer}: {}, ratio {ratio:.2}", describe(&parts));
                if ratio > MOST_RATIO {
                    self.misses.push(format!("{row}: over {MOST_RATIO} of {peer}"));
                }
            }
        }
        println!("System calls: {}", ours.system_calls());
        if ours.system_calls() > 0 {
            self.misses.push("the datapath makes system calls".into());
        }
        Ok(())
    }

    fn srp(&mut self) -> Result {
        let counts = count("--srp")?;
        let each = |function| Result::Ok(counts.total(function)? / OPERATIONS as f64);
        let initiator = [each("measured_submit")?, each("measured_collect")?];
        self.row("One 4 KiB SRP read, initiator and driver", &initiator)?;
        let target = each(TARGET_TASK)? - each("measured_copy")?;
        self.row("The same read at the target, without its copy", &[target])?;
        Ok(())
    }

    fn nfs(&mut self) -> Result {
        let counts = count("--nfs")?;
        let each = |function| Result::Ok(counts.total(function)? / OPERATIONS as f64);
        let parts = [each("measured_start_read")?, each("measured_wait")?];
        self.row("One 4 KiB NFS read, client and driver", &parts).map(drop)
    }

    fn ipoib(&mut self) -> Result {
        for (row, workload) in [
            ("One IPoIB packet each way, by datagram", "--datagram"),
            ("The same by connection", "--connected"),
        ] {
            self.row(row, &[count(workload)?.total(IPOIB_TASK)? / OPERATIONS as f64])?;
        }
        Ok(())
    }

    /// Prints a count, holds it against the manual's, and returns it.
    fn row(&mut self, row: &str, parts: &[f64]) -> Result<f64> {
        let count = parts.iter().sum();
        println!("{row}: {}", describe(parts));
        // The record is of one architecture.
        if cfg!(target_arch = "x86_64") && count > recorded(row)? * TOLERANCE {
            self.misses.push(format!("{row}: over 5% above docs/performance.md"));
        }
        Ok(count)
    }
}

/// Such as "150 (80 + 70)".
fn describe(parts: &[f64]) -> String {
    let list: Vec<_> = parts.iter().map(|part| format!("{part:.0}")).collect();
    format!("{:.0} ({})", parts.iter().sum::<f64>(), list.join(" + "))
}

/// The figure that follows `row` in the manual's table.
fn recorded(row: &str) -> Result<f64> {
    let mut cells = RECORD.split('|').map(str::trim).skip_while(|cell| *cell != row);
    let figure = cells.nth(1).ok_or(format!("docs/performance.md has no row \"{row}\""))?;
    Ok(figure.replace(',', "").parse()?)
}
