//! Counts the driver's instructions under Callgrind, and fails if they have risen by over 5%, or
//! include a system call.
//!
//! ```text
//! cargo bench --bench instructions [-- PEER...]
//! ```
//!
//! It runs on `FERRIB_DEVICE`, or else on a software adapter whose doorbells are plain memory, so
//! that the path is the one that a card gets and nothing need be left out of the count. A PEER is a
//! program with the same `measured_` functions, whose counts are shown beside ours. It also fails if
//! ours are over half of any peer's.

mod callgrind;
#[path = "../../tests/steady_state/relay.rs"]
mod relay;
mod workload;

use std::path::Path;

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

/// What is reported, and the functions whose counts make it up.
const ROWS: [(&str, &[&str]); 4] = [
    ("Post a signalled RC send, and poll its completion", &["post_send", "poll_send"]),
    ("Post a receive, and poll its completion", &["post_receive", "poll_receive"]),
    ("The send, among 1,000 QPs on one CQ", &["post_among_many", "poll_among_many"]),
    ("Poll an empty CQ", &["poll_empty"]),
];
/// The same for what libibverbs does not do.
const OWN_ROWS: [(&str, &[&str]); 1] =
    [("Take a buffer from a pool, and return it", &["take", "return"])];
const RECORD: &str = include_str!("../../docs/performance.md");
const TOLERANCE: f64 = 1.05;
const MOST_RATIO: f64 = 0.5;
const WORKLOAD: &str = "--workload";

fn main() -> Result {
    let arguments: Vec<_> = std::env::args().skip(1).filter(|it| it != "--bench").collect();
    if arguments == [WORKLOAD] {
        return workload::run();
    }
    let ours = callgrind::count(&std::env::current_exe()?, &[WORKLOAD])?;
    let peers = arguments.iter().map(|peer| callgrind::count(Path::new(peer), &[]));
    let peers = peers.collect::<Result<Vec<_>>>()?;
    let mut misses = Vec::new();
    let rows =
        ROWS.map(|row| (row, &peers[..])).into_iter().chain(OWN_ROWS.map(|row| (row, &[][..])));
    for ((row, functions), peers) in rows {
        let count = ours.sum(functions)?;
        println!("{row}: {count:.0} ({})", ours.list(functions));
        for (name, peers) in arguments.iter().zip(peers) {
            let theirs = peers.sum(functions)?;
            let ratio = count / theirs;
            println!("    {name}: {theirs:.0} ({}), ratio {ratio:.2}", peers.list(functions));
            if ratio > MOST_RATIO {
                misses.push(format!("{row}: over {MOST_RATIO} of {name}"));
            }
        }
        // The record is of one architecture.
        if cfg!(target_arch = "x86_64") && count > recorded(row)? * TOLERANCE {
            misses.push(format!("{row}: over 5% above docs/performance.md"));
        }
    }
    println!("System calls: {}", ours.system_calls());
    if ours.system_calls() > 0 {
        misses.push("the datapath makes system calls".into());
    }
    if !misses.is_empty() {
        return Err(misses.join("; ").into());
    }
    Ok(())
}

/// The figure that follows `row` in the manual's table.
fn recorded(row: &str) -> Result<f64> {
    let mut cells = RECORD.split('|').map(str::trim).skip_while(|cell| *cell != row);
    Ok(cells.nth(1).ok_or(format!("docs/performance.md has no row \"{row}\""))?.parse()?)
}
