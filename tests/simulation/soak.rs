//! One server and one client under faults and churn, on real threads, with the process weighed.
//!
//! `FERRIB_SOAK=600 cargo test --test simulation soak -- --nocapture` runs for ten minutes. No node
//! dies and no program of the server's stops, so whatever they leak adds up. The first of
//! `FERRIB_SEEDS` chooses IPoIB's modes and SRP's options.

use std::time::Duration;

use ferrib::verbs::runtime::Runtime;

use crate::gauge::{Footprint, Gauge};
use crate::node::Node;
use crate::storm::seeds;
use crate::world::{MANAGER, World};
use crate::{CLIENT, SERVER, log_if_asked};

/// How often the process is weighed.
const PERIODS: u32 = 6;
/// Longer than time-wait, through which a closed connection keeps its QP, its CQ and that one's vector.
const QUIET: Duration = Duration::from_millis(700);
/// What two moments of rest may differ by, with tables half full.
const SLACK: Footprint =
    Footprint { heap: 128 << 10, resident: 8 << 20, mappings: 16, descriptors: 4 };

fn churn(world: &mut World) {
    match world.random.u16(..1000) {
        0..10 => world.restart_program(CLIENT),
        10..20 => world.spoil_packets(&[0.0, 0.001, 0.01]),
        20 => world.restart_manager(),
        21 => {
            let node = world.random.choice([SERVER, CLIENT, MANAGER]).unwrap();
            world.pull_cable(node);
            world.round(Duration::from_millis(20), true);
            world.mend();
        }
        _ => {}
    }
    world.round(Duration::from_millis(5), true);
    empty_logs(world);
}

/// The models log each command for the count of objects.
fn empty_logs(world: &mut World) {
    world.nodes.iter_mut().for_each(|node| _ = node.objects());
}

/// The footprint once closed connections have left time-wait.
///
/// A ring's pages become resident over minutes, up to its fixed size. So shared pages are left out,
/// and rings are counted as mappings.
fn weigh(world: &mut World, gauge: &Gauge) -> Footprint {
    world.calm();
    let runtime = world.fabric.runtime().clone();
    let deadline = runtime.deadline(Duration::from_secs(60));
    let (mut objects, mut changed) = (Vec::new(), runtime.now());
    while runtime.now() < changed + QUIET {
        assert!(runtime.now() < deadline, "the adapters' objects never come to rest");
        world.round(Duration::from_millis(5), false);
        let latest = Vec::from_iter(world.nodes.iter_mut().map(Node::objects));
        if latest != objects {
            (objects, changed) = (latest, runtime.now());
        }
    }
    let (whole, statm) = (gauge.read(), std::fs::read_to_string("/proc/self/statm").unwrap());
    let shared: usize = statm.split(' ').nth(2).unwrap().parse().unwrap();
    Footprint { resident: whole.resident - shared * rustix::param::page_size(), ..whole }
}

#[test]
fn a_soak_leaves_the_process_as_large_as_it_was() {
    let gauge = Gauge::take();
    log_if_asked();
    let seconds = std::env::var("FERRIB_SOAK").map_or(Ok(1), |text| text.parse());
    let period =
        Duration::from_secs(seconds.expect("FERRIB_SOAK is a number of seconds")) / PERIODS;
    let runtime = Runtime::system();
    let (mut world, start, mut weights) =
        (World::new(runtime.clone(), seeds().start, false), runtime.now(), Vec::new());
    world.calm();
    for _ in 0..PERIODS {
        let end = runtime.deadline(period);
        while runtime.now() < end {
            churn(&mut world);
        }
        let now = weigh(&mut world, &gauge);
        println!("after {:.0?}: {now}", runtime.now() - start);
        weights.push(now);
    }
    world.count_what_is_left();
    println!("{:#?}", world.tally());
    weights.iter().for_each(|weight| weight.assert_within(weights[0], SLACK));
}
