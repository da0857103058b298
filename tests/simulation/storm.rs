//! Storms on one thread in virtual time, where a seed decides everything.
//!
//! `FERRIB_SEEDS=200..300` or `FERRIB_SEEDS=217` chooses which to run. Each run has three parts: a
//! storm, in which operations may fail but never give wrong data or end twice; a calm, in which
//! every protocol must work again unaided; and a count of what is left.

use std::collections::BTreeMap;
use std::io::Write;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use ferrib::verbs::runtime::Runtime;
use ferrib::wire::packet::{ICRC_LEN, VCRC_LEN};

use crate::gauge::{Footprint, Gauge};
use crate::world::{Tally, World};
use crate::{CLIENT, SERVER, log_if_asked};

const ROUNDS: u32 = 120;

fn world(seed: u64, record: bool) -> World {
    World::new(Runtime::virtual_time(seed), seed, record)
}

fn run(world: &mut World) {
    world.calm();
    for _ in 0..ROUNDS {
        if world.random.u8(..6) == 0 {
            strike(world);
        }
        // From one packet's time to seconds, evenly on a logarithmic scale.
        let pause = Duration::from_micros(1 << world.random.u8(..22));
        world.round(pause, true);
    }
    world.calm();
    world.count_what_is_left();
}

fn strike(world: &mut World) {
    let node = world.random.usize(..world.nodes.len());
    match world.random.u8(..11) {
        0..3 => world.spoil_packets(&[0.0, 0.01, 0.05, 0.2]),
        3 => world.pull_cable(node),
        4 => world.kill(node),
        5 => world.restart_manager(),
        6 => world.restart_program([SERVER, CLIENT][node % 2]),
        _ => world.mend(),
    }
}

pub fn seeds() -> Range<u64> {
    let Ok(text) = std::env::var("FERRIB_SEEDS") else { return 0..2 };
    let number = |text: &str| text.parse().expect("FERRIB_SEEDS is N or N..M");
    let seeds = match text.split_once("..") {
        Some((first, end)) => number(first)..number(end),
        None => number(&text)..number(&text) + 1,
    };
    assert!(!seeds.is_empty(), "FERRIB_SEEDS names no seed");
    seeds
}

#[test]
fn every_protocol_survives_a_storm() {
    let gauge = Gauge::take();
    log_if_asked();
    // The allocator may keep what has been freed, so resident memory is left to the soak.
    let weigh = || Footprint { resident: 0, ..gauge.read() };
    // What is allocated once for a process is no leak.
    world(0, false).calm();
    let (mut total, mut before) = (Tally::new(), weigh());
    let mut fails = |&seed: &u64| {
        // Past the harness, so that it is there after a hang or an abort.
        _ = write!(std::io::stderr(), "seed {seed}\r");
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            let mut world = world(seed, false);
            run(&mut world);
            world.tally().into_iter().for_each(|(it, n)| *total.entry(it).or_default() += n);
            drop(world);
            weigh().assert_within(before, Footprint::NOISE);
        }));
        if outcome.is_err() {
            eprintln!("replay: FERRIB_SEEDS={seed} cargo test --test simulation survives_a_storm");
            before = weigh();
        }
        outcome.is_err()
    };
    let failed: Vec<_> = seeds().filter(&mut fails).take(10).collect();
    assert!(failed.is_empty(), "these seeds fail: {failed:?}");
    println!("seeds {:?} pass, with {total:#?}", seeds());
    // Seven kinds of blow, and seven workloads.
    assert!(seeds().count() < 20 || total.len() == 14, "a kind of blow never fell");
}

/// The packets of a storm as they reach the switch, and as they leave it, without CRCs.
fn packets(seed: u64) -> [Vec<Vec<u8>>; 2] {
    let (mut world, sent) = (world(seed, true), Arc::new(Mutex::new(Vec::new())));
    let log = Arc::clone(&sent);
    world.fabric.drop_packets(move |packet| (log.lock().unwrap().push(packet.to_vec()), false).1);
    run(&mut world);
    let bare = |packet: &[u8]| packet[..packet.len() - ICRC_LEN - VCRC_LEN].to_vec();
    let delivered = world.fabric.take_packets().iter().map(|it| bare(it.bytes())).collect();
    [std::mem::take(&mut *sent.lock().unwrap()), delivered]
}

/// Where each packet occurs, but for those of VL 15, which are spared.
fn positions(packets: &[Vec<u8>]) -> BTreeMap<&[u8], Vec<usize>> {
    let mut positions = BTreeMap::<_, Vec<_>>::new();
    for (index, packet) in packets.iter().enumerate().filter(|(_, it)| it[0] >> 4 != 15) {
        positions.entry(&packet[..]).or_default().push(index);
    }
    positions
}

#[test]
fn a_seed_replays_every_packet_and_some_are_lost_repeated_reordered_and_damaged() {
    let _gauge = Gauge::take();
    let [first, second] = [3, 3].map(packets);
    assert!(first == second, "the two runs differ");

    let (sent, delivered) = (positions(&first[0]), positions(&first[1]));
    let copies = |packet| delivered.get(packet).map_or(0, Vec::len);
    let missing = sent.iter().filter(|(packet, at)| copies(*packet) < at.len()).count();
    let repeated = sent.iter().filter(|(packet, at)| copies(*packet) > at.len()).count();
    let damaged = delivered.keys().filter(|packet| !sent.contains_key(*packet)).count();
    let unique = sent.iter().filter(|(packet, at)| at.len() == 1 && copies(*packet) == 1);
    assert!(damaged < sent.len() / 4, "the two lists have little in common");
    let source = |packet: &[u8]| [packet[6], packet[7]];
    let mut order: Vec<_> = unique.map(|(it, at)| (source(it), at[0], delivered[it][0])).collect();
    order.sort_unstable();
    let reordered = order.windows(2).filter(|it| it[0].0 == it[1].0 && it[0].2 > it[1].2).count();
    let counts = [missing.saturating_sub(damaged), repeated, reordered, damaged];
    assert!(!counts.contains(&0), "{counts:?} of {} packets", first[0].len());
}
