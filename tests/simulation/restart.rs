//! The fabric itself is replaced while every protocol is busy, and may give out other LIDs.

use std::time::Duration;

use ferrib::sim::Fabric;
use ferrib::verbs::runtime::Runtime;

use crate::gauge::Gauge;
use crate::node::Node;
use crate::storm::seeds;
use crate::world::{MANAGER, World};
use crate::{CLIENT, SERVER, log_if_asked};

const RESTARTS: usize = 3;

fn start_fabric(world: &mut World, outage: Duration) {
    let builder = Fabric::builder().runtime(world.fabric.runtime().clone()).ports(5);
    // A private one stands in, since the name is free only once the old fabric has gone.
    world.fabric = builder.clone().build().unwrap();
    (0..4).for_each(|_| world.round(outage / 4, true));
    world.fabric = builder.name(format!("simulation-{}", std::process::id())).build().unwrap();
}

/// Says whether the server or the client came back with another LID.
fn restart(world: &mut World) -> bool {
    let lids = |world: &World| {
        [SERVER, CLIENT].map(|side| world.nodes[side].port().unwrap().attributes().unwrap().lid)
    };
    let before = lids(world);
    (0..4).for_each(|_| world.round(Duration::from_micros(100), true));
    // As in `ferrib fabric`, the subnet manager ends and starts with the switch.
    world.stop_programs(MANAGER);
    world.nodes[MANAGER].halt();
    let outage = Duration::from_millis(1 << world.random.u8(..16));
    start_fabric(world, outage);
    world.nodes[MANAGER].boot(&world.fabric);
    world.restart_manager();
    // Newcomers that are quicker than the old nodes take their LIDs.
    let mut newcomers = ["first", "second"].map(Node::new);
    for newcomer in &mut newcomers[..world.random.usize(..3)] {
        newcomer.boot(&world.fabric);
    }
    world.round(Duration::from_secs(1), true);
    world.calm();
    newcomers.iter_mut().for_each(Node::halt);
    lids(world) != before
}

#[test]
fn every_protocol_survives_restarts_of_the_fabric() {
    let _gauge = Gauge::take();
    log_if_asked();
    let mut moves = 0;
    for seed in seeds() {
        println!("seed {seed}");
        let mut world = World::new(Runtime::virtual_time(seed), seed, false);
        start_fabric(&mut world, Duration::ZERO);
        world.calm();
        moves += (0..RESTARTS).filter(|_| restart(&mut world)).count();
        world.count_what_is_left();
    }
    assert!(seeds().count() < 2 || moves > 0, "no node ever got another LID");
}
