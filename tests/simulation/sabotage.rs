//! Each check of the simulation is seen to fail when what it guards is broken.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;

use ferrib::verbs::runtime::Runtime;

use crate::Sabotage::{Duplicate, Lose, Reorder};
use crate::fencing::Fencing;
use crate::gauge::Gauge;
use crate::messages::Messages;
use crate::network::Network;
use crate::nfs::{self, Fault, Nfs};
use crate::storage::Storage;
use crate::streams::Streams;
use crate::world::World;
use crate::{CLIENT, SERVER, Workload};

/// A world with no faults, in which `workload` takes the place of the one with its name.
fn world_with(name: &str, workload: impl Workload + 'static) -> World {
    let mut world = World::new(Runtime::virtual_time(0), 0, false);
    // Those that connect by IP address find their server by ATS or IPoIB.
    let needs_addresses = ["CM", "NFS", "streams"].contains(&name);
    world
        .workloads
        .retain(|it| it.0 == name || needs_addresses && ["ATS", "IPoIB"].contains(&it.0));
    world.workloads.iter_mut().find(|it| it.0 == name).unwrap().1 = Box::new(workload);
    world
}

/// Lets the world work, with `sabotage` in between, and expects a check to say `expected`.
#[track_caller]
fn assert_caught(mut world: World, expected: &str, sabotage: impl FnOnce(&mut World)) {
    let run = AssertUnwindSafe(move || {
        world.calm();
        sabotage(&mut world);
        world.calm();
        world.count_what_is_left();
    });
    let panic = catch_unwind(run).expect_err("no check has failed");
    let formatted = panic.downcast_ref::<String>().map(String::as_str);
    let message = formatted.or(panic.downcast_ref().copied()).unwrap();
    assert!(message.contains(expected), "{message}");
}

fn keep_busy(world: &mut World) {
    (0..200).for_each(|_| world.round(Duration::from_millis(1), true));
}

#[test]
fn a_message_that_is_repeated_lost_or_overtaken_is_noticed() {
    let _gauge = Gauge::take();
    for (sabotage, expected) in [(Duplicate, "repeated"), (Lose, "lost"), (Reorder, "out of order")]
    {
        assert_caught(world_with("CM", Messages::sabotaged(sabotage)), expected, |_| {});
    }
}

#[test]
fn a_request_that_completes_twice_or_never_is_noticed() {
    let _gauge = Gauge::take();
    for (sabotage, is_flush, expected) in [
        (Duplicate, false, "a request ended twice"),
        (Duplicate, true, "a flush ended twice"),
        (Lose, false, "ended with no completion"),
        (Lose, true, "ended with no completion"),
    ] {
        let mut storage = Storage::new(0);
        storage.sabotage = Some((sabotage, is_flush));
        assert_caught(world_with("SRP", storage), expected, keep_busy);
    }
}

#[test]
fn a_write_that_is_repeated_lost_or_overtaken_is_noticed() {
    let _gauge = Gauge::take();
    for sabotage in [Duplicate, Lose, Reorder] {
        let storage = Storage::new(0);
        storage.memory.0.lock().unwrap().sabotage = Some(sabotage);
        // A read of the block may notice first, or a flush that claims to cover it.
        assert_caught(world_with("SRP", storage), "block ", keep_busy);
    }
}

#[test]
fn a_reservation_that_a_restart_forgets_is_noticed() {
    let _gauge = Gauge::take();
    let fencing = Fencing::default();
    let judge = Arc::clone(&fencing.judge);
    assert_caught(world_with("fencing", fencing), "past its fence", |world| {
        for _ in 0..5 {
            world.workloads[0].1.stop(CLIENT);
            judge.0.lock().unwrap().record.clear();
            world.calm();
        }
    });
}

#[test]
fn an_nfs_request_that_is_repeated_or_lost_is_noticed() {
    let _gauge = Gauge::take();
    for (op, fault, expected) in [
        (nfs::WRITE, Fault::Disconnect, "a write took effect twice"),
        (nfs::RENAME, Fault::Disconnect, "a change was made, and failed"),
        (nfs::COMMIT, Fault::RebootFirst, "is lost"),
    ] {
        let workload = Nfs::new(0);
        let ledger = workload.ledger.clone();
        assert_caught(world_with("NFS", workload), expected, |world| {
            ledger.server().files.repeats_retries = fault == Fault::Disconnect;
            ledger.server().files.hides_reboots = fault == Fault::RebootFirst;
            for _ in 0..200 {
                world.workloads.iter_mut().for_each(|it| it.1.step(Some(&mut world.random)));
                ledger.server().files.script = [(op, fault)].into();
                world.round(Duration::from_millis(300), false);
            }
        });
    }
}

#[test]
fn a_stream_that_repeats_bytes_or_ends_early_is_noticed() {
    let _gauge = Gauge::take();
    for (sabotage, expected) in [(Duplicate, "bytes differ"), (Lose, "ended early")] {
        assert_caught(world_with("streams", Streams::sabotaged(sabotage)), expected, |_| {});
    }
}

#[test]
fn a_packet_that_is_counted_twice_or_never_is_noticed() {
    let _gauge = Gauge::take();
    for sabotage in [Duplicate, Lose] {
        let mut network = Network::new(0);
        network.sabotage = Some(sabotage);
        assert_caught(world_with("IPoIB", network), "did not end exactly once", |_| {});
    }
}

#[test]
fn wrong_data_a_leak_and_a_protocol_that_does_not_recover_are_noticed() {
    let _gauge = Gauge::take();
    let storage = Storage::new(0);
    let disk = Arc::clone(&storage.memory);
    assert_caught(world_with("SRP", storage), "but may be", |world| {
        disk.0.lock().unwrap().cached.rotate_left(512);
        world.workloads[0].1.unsettled();
    });

    let world = || World::new(Runtime::virtual_time(0), 0, false);
    let mut kept = None;
    assert_caught(world(), "objects leak on the server", |world| {
        kept = Some(world.nodes[SERVER].port().unwrap().device().create_pd().unwrap());
    });
    assert_caught(world(), "does not work", |world| world.fabric.drop_packets(|it| it[0] < 0xf0));
}
