//! The latency of sends, writes, reads and SRP reads, on the software fabric or `FERRIB_DEVICE`.
//!
//! ```text
//! cargo bench --bench latency [-- --chart FILE.svg]
//! ```

mod chart;
#[path = "../support/mod.rs"]
mod support;

use std::time::Duration;

use ferrib_perf::Test;
use ferrib_perf::srp::Load;
use support::{Ends, Outcome, Result};

const RUN: Duration = Duration::from_millis(500);
const TESTS: [(&str, Test); 3] = [
    ("send", Test::SendLatency),
    ("RDMA write", Test::WriteLatency),
    ("RDMA read", Test::ReadLatency),
];
const SIZES: [usize; 7] = [8, 64, 512, 4096, 32_768, 262_144, 1_048_576];

fn main() -> Result {
    support::serve_if_asked()?;
    let image = support::image()?;
    let ends = Ends::start(image.path(), support::cores()?, 0)?;
    match &ends.testbed {
        Some(_) => {
            println!("Two processes on the software fabric. These times say nothing of a card.")
        }
        None => println!("{}, talking to itself.", ends.port),
    }
    println!("Sends and writes are half a round trip.\n");
    println!(
        "{:22}{:>8}{:>11}{:>11}{:>11}{:>14}",
        "", "bytes", "p50", "p99", "p99.9", "operations/s"
    );

    let mut curves = Vec::new();
    for (name, test) in TESTS {
        let mut medians = Vec::new();
        for size in SIZES {
            let outcome = ends.verbs(test, size, RUN)?;
            show(name, size, &outcome);
            medians.push((size, outcome.nanoseconds.value_at_quantile(0.5)));
        }
        curves.push((name, medians));
    }
    for depth in [1, 32] {
        let load = Load { size: 4096, depth, batched: true };
        show(&format!("SRP read, depth {depth}"), load.size, &ends.srp(load, 2 * RUN)?);
    }
    let chart = std::env::args().skip_while(|argument| argument != "--chart").nth(1);
    chart.map_or(Ok(()), |path| chart::draw(&path, &curves))
}

fn show(name: &str, size: usize, outcome: &Outcome) {
    let quantile = |quantile| Duration::from_nanos(outcome.nanoseconds.value_at_quantile(quantile));
    let ([p50, p99, p999], rate) = ([0.5, 0.99, 0.999].map(quantile), outcome.per_second);
    println!("{name:22}{size:8}{p50:>11.2?}{p99:>11.2?}{p999:>11.2?}{rate:14.0}");
}
