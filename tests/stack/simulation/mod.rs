//! Every protocol at once, on one thread in virtual time, while the fabric and its nodes fail.
//!
//! A seed decides everything. `FERRIB_SEEDS=200..300` or `FERRIB_SEEDS=217` chooses which to run,
//! and `RUST_LOG=info` tells the story of one.
//! Each run has three parts: a storm, in which operations may fail but never give wrong data or
//! end twice; a calm, in which every protocol must work again unaided; and a count of what is left.

mod directory;
mod messages;
mod network;
mod node;
mod storage;
mod world;

use std::ops::Range;
use std::panic::catch_unwind;

use fastrand::Rng;
use ferrib::verbs::Port;
use tracing::subscriber::DefaultGuard;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use world::World;

const SERVER: usize = 0;
const CLIENT: usize = 1;

type Outcome<T = ()> = Result<T, Box<dyn std::error::Error>>;

/// One protocol's programs, on the server and on the client. It panics when it sees a wrong result.
trait Workload {
    /// Starts the program of one side, unless it runs. After a failure it is tried again later.
    fn start(&mut self, side: usize, port: &Port) -> Outcome;

    /// Drops all that the program of one side holds.
    fn stop(&mut self, side: usize);

    /// Collects what has finished and, given `random`, starts more.
    fn step(&mut self, random: Option<&mut Rng>);

    /// How many operations have succeeded.
    fn successes(&self) -> u64;

    /// What has not ended yet, or is not yet as it should be.
    fn unsettled(&self) -> Option<String>;
}

fn seeds() -> Range<u64> {
    let Ok(text) = std::env::var("FERRIB_SEEDS") else { return 0..2 };
    let number = |text: &str| text.parse().expect("FERRIB_SEEDS is N or N..M");
    let seeds = match text.split_once("..") {
        Some((first, end)) => number(first)..number(end),
        None => number(&text)..number(&text) + 1,
    };
    assert!(!seeds.is_empty(), "FERRIB_SEEDS names no seed");
    seeds
}

fn log(filter: &str) -> DefaultGuard {
    let output = tracing_subscriber::fmt::layer().without_time().with_test_writer();
    tracing_subscriber::registry()
        .with(output)
        .with(filter.parse::<Targets>().unwrap())
        .set_default()
}

#[test]
fn every_protocol_survives_a_storm() {
    let _log = std::env::var("RUST_LOG").ok().map(|filter| log(&filter));
    let fails = |&seed: &u64| {
        let failed = catch_unwind(|| World::new(seed, false).run()).is_err();
        if failed {
            eprintln!("replay: FERRIB_SEEDS={seed} cargo test --test stack survives_a_storm");
        }
        failed
    };
    let failed: Vec<_> = seeds().filter(fails).take(10).collect();
    assert!(failed.is_empty(), "these seeds fail: {failed:?}");
}

#[test]
fn a_seed_replays_every_packet_of_a_storm() {
    let [first, second] = [3, 3].map(|seed| World::new(seed, true).run());
    assert!(first.len() > 500, "only {} packets", first.len());
    assert_eq!(first.iter().zip(&second).position(|(a, b)| a != b), None);
    assert_eq!(first.len(), second.len());
}
