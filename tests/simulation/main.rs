//! Every protocol at once, while the fabric and its nodes fail.
//!
//! | Module | Job |
//! |---|---|
//! | `directory`, `messages`, `streams`, `network` | The programs for ATS, CM, streams and IPoIB |
//! | `storage`, `fencing`, `nfs` | Those for SRP's data, SRP's reservations and ACLs, and NFS |
//! | `node`, `tasks`, `world` | The machines, their futures, the fabric, and what befalls them |
//! | `storm` | Seeded runs on one thread in virtual time |
//! | `sabotage` | Runs that are broken on purpose, to see the checks fail |
//! | `soak` | One long run on real threads |
//!
//! `RUST_LOG=info` with `-- --nocapture` tells the story of a run.

#[path = "../common/gauge.rs"]
#[allow(missing_docs)]
pub mod gauge;
#[path = "../common/heap.rs"]
#[allow(missing_docs)]
pub mod heap;
#[path = "../stack/rig.rs"]
#[allow(missing_docs, clippy::new_without_default, clippy::should_implement_trait)]
pub mod rig;

mod directory;
mod fencing;
mod messages;
mod network;
mod nfs;
mod node;
mod restart;
mod sabotage;
mod soak;
mod storage;
mod storm;
mod streams;
mod tasks;
mod world;

use fastrand::Rng;
use ferrib::verbs::Port;
use tokio::runtime::Handle;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

const SERVER: usize = 0;
const CLIENT: usize = 1;

type Outcome<T = ()> = Result<T, Box<dyn std::error::Error>>;

/// A way to break exactly-once delivery on purpose.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Sabotage {
    Duplicate,
    Lose,
    Reorder,
}

/// One protocol's programs, on the server and on the client. It panics when it sees a wrong result.
trait Workload {
    /// Starts the program of one side, unless it runs. After a failure it is tried again later.
    fn start(&mut self, side: usize, port: &Port, executor: &Handle) -> Outcome;

    /// Drops all that the program of one side holds.
    fn stop(&mut self, side: usize);

    /// Collects what has finished and, given `random`, starts more.
    fn step(&mut self, random: Option<&mut Rng>);

    /// How many operations have succeeded.
    fn successes(&self) -> u64;

    /// What has not ended yet, or is not yet as it should be.
    fn unsettled(&self) -> Option<String>;
}

fn log_if_asked() {
    if let Ok(filter) = std::env::var("RUST_LOG") {
        let output = tracing_subscriber::fmt::layer().without_time().with_test_writer();
        let filter: Targets = filter.parse().unwrap();
        // An earlier test may have started it.
        _ = tracing_subscriber::registry().with(output).with(filter).try_init();
    }
}
