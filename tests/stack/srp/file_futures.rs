//! A disk as a file, under tokio.

use std::io::ErrorKind;
use std::os::unix::fs::FileExt;
use std::pin::pin;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use ferrib::sim::Profile;
use ferrib::srp::{DiskFile, Initiator, Request, Target};
use ferrib::verbs::{Port, UserMemory};
use ferrib_hca::mlx5::layout::{Opcode, command};
use ferrib_sim::internal::{Fault, Monitor, ProfileExt, When};
use tokio::task::JoinSet;

use super::file::Served;
use super::memory::{Call, Memory};
use super::{SIZE, serve};
use crate::futures::{cancel_after, every_way, poll_times, run, until};
use crate::rig::{Rig, noise};

/// A client's port, the monitor of its adapter, and a target for it.
fn monitored_client(rig: &Rig) -> (Port, Monitor, Target) {
    let profile = Profile::default();
    let monitor = profile.monitor();
    let (client, server) = (rig.port_with("client", profile), rig.port("server"));
    (client, monitor, serve(&server, Memory::new(SIZE, 1)))
}

#[test]
fn more_tasks_than_the_queue_is_deep_write_and_read_at_once() {
    every_way(async |rig| {
        let Served { file, memory, target: _target, .. } = Served::new(rig);
        let data = noise(SIZE, 7);
        let tasks = data.chunks(10_007).zip((0..).step_by(10_007)).map(|(record, offset)| {
            let (file, record) = (file.clone(), record.to_vec());
            async move {
                let mut read = vec![0; record.len()];
                file.write_all_at_async(&record, offset).await.unwrap();
                file.read_exact_at_async(&mut read, offset).await.unwrap();
                assert!(read == record);
            }
        });
        JoinSet::from_iter(tasks).join_all().await;
        file.sync_all_async().await.unwrap();
        assert!(memory.state().stable == data);

        let request = Request::read(file.disk(), 4096, file.pd().buffer(512).unwrap()).tag(9);
        let read = file.execute_async(request).await.unwrap();
        assert_eq!((read.tag(), read.bytes()), (9, &data[4096..][..512]));

        let last = SIZE as u64 - 1;
        let short = file.read_exact_at_async(&mut [0; 2], last).await.unwrap_err();
        let full = file.write_all_at_async(b"xy", last).await.unwrap_err();
        assert_eq!([short.kind(), full.kind()], [ErrorKind::UnexpectedEof, ErrorKind::StorageFull]);
        assert!(memory.state().cached == data);
    });
}

#[test]
fn a_dropped_write_never_lands_on_a_later_one() {
    run(&Rig::threaded(), async |rig| {
        let Served { file, memory, target: _target, .. } = Served::new(rig);
        file.write_all_at_async(&[0; 512], 0).await.unwrap();
        memory.state().stall_next = Some(Call::Write);
        assert!(cancel_after(1, file.write_all_at_async(&[1; 512], 0)).await.is_none());
        until(|| memory.state().is_stalled).await;

        let mut later = pin!(file.write_all_at_async(&[2; 1024], 0));
        let early = tokio::time::timeout(std::time::Duration::from_millis(100), &mut later).await;
        assert!(early.is_err());
        // Neither holds up other blocks.
        file.write_all_at_async(&[3; 512], 8192).await.unwrap();
        assert!(memory.state().is_stalled);
        memory.release();
        later.await.unwrap();
        until(|| memory.state().writes == 4).await;
        assert_eq!(memory.state().cached[..1024], [2; 1024]);
    });
}

#[test]
fn futures_that_are_dropped_at_each_point_lose_no_buffer_and_no_room() {
    run(&Rig::new().late(), async |rig| {
        let Served { file, memory, target: _target, .. } = Served::new(rig);
        let pool = file.pd().pool(512, 40).unwrap();
        let mut outcomes = [0; 2];
        for polls in 0..40 {
            let request = Request::read(file.disk(), 0, pool.take().unwrap());
            let outcome = cancel_after(polls, file.execute_async(request)).await;
            outcomes[usize::from(outcome.is_some())] += 1;
            drop(cancel_after(polls, file.write_all_at_async(&[polls as u8; 700], 100)).await);
        }
        assert!(!outcomes.contains(&0), "{outcomes:?}");
        until(|| pool.available() == 40).await;
        file.write_all_at_async(&[99; 700], 100).await.unwrap();
        let mut expected = noise(SIZE, 1);
        expected[100..800].fill(99);
        assert!(memory.state().cached == expected);
    });
}

#[test]
fn a_future_that_is_no_longer_polled_holds_up_nobody() {
    run(&Rig::new().late(), async |rig| {
        let Served { file, memory, target: _target, .. } = Served::new(rig);
        // The first has its request under way, and the others wait behind it.
        let write = |byte: &'static [u8]| Box::pin(file.write_all_at_async(byte, 0));
        let mut writes = [write(b"a"), write(b"b"), write(b"c")];
        for write in &mut writes {
            assert!(poll_times(write.as_mut(), 1).await.is_none());
        }
        let [first, second, third] = writes;
        std::mem::forget((first, second));
        file.write_all_at(b"de", 0).unwrap();
        third.await.unwrap();
        assert_eq!(memory.state().cached[..2], *b"ce");
    });
}

#[test]
fn a_dead_device_ends_every_future_and_returns_its_buffer() {
    run(&Rig::new(), async |rig| {
        let (client, monitor, target) = monitored_client(rig);
        let file = DiskFile::open(&client, target.address(), 0).unwrap();
        let pool = file.pd().pool(512, 80).unwrap();
        rig.testbed.fabric().drop_packets(|_| true);
        let reads = std::iter::from_fn(|| pool.take()).map(|buffer| {
            let file = file.clone();
            async move { file.execute_async(Request::read(file.disk(), 0, buffer)).await }
        });
        let reads = JoinSet::from_iter(reads);
        tokio::task::yield_now().await;
        monitor.inject(Fault::Vanish, When::Now);
        for outcome in reads.join_all().await {
            assert!(outcome.unwrap_err().into_buffer().is_some());
        }
        assert_eq!(file.read_at(&mut [0], 0).unwrap_err().kind(), ErrorKind::NetworkDown);
    });
}

#[test]
fn many_callers_need_no_more_memory_than_the_queue_is_deep() {
    run(&Rig::new(), async |rig| {
        let (client, monitor, target) = monitored_client(rig);
        let mut initiator =
            Initiator::builder().path(&client, target.address()).depth(4).connect().unwrap();
        let disk = initiator.open(0).unwrap();
        let file = DiskFile::new(initiator, disk).unwrap();
        monitor.log_commands();
        let calls = (1..100).map(|block| {
            let file = file.clone();
            async move {
                file.write_all_at_async(b"ab", 1024 * block - 1).await.unwrap();
                file.read_exact_at_async(&mut vec![0; 140_000], 0).await.unwrap();
            }
        });
        JoinSet::from_iter(calls).join_all().await;
        // Each registration doubles the buffers, of which there was one.
        let commands = monitor.take_commands();
        let registrations =
            commands.iter().filter(|it| Opcode(it.opcode) == command::CREATE_MKEY.0);
        assert!((2..=3).contains(&registrations.count()));
    });
}

#[test]
fn a_destructor_that_panics_on_the_disks_thread_fails_those_who_wait() {
    static WAS_DROPPED: AtomicBool = AtomicBool::new(false);
    struct Panics(Vec<u8>);
    impl AsMut<[u8]> for Panics {
        fn as_mut(&mut self) -> &mut [u8] {
            &mut self.0
        }
    }
    impl Drop for Panics {
        fn drop(&mut self) {
            WAS_DROPPED.store(true, Relaxed);
            std::panic::resume_unwind(Box::new("on purpose"));
        }
    }
    run(&Rig::threaded(), async |rig| {
        let Served { file, memory, target: _target, .. } = Served::new(rig);
        let buffer = file.pd().buffer_in(&mut UserMemory::new(Panics(vec![0; 512]))).unwrap();
        memory.state().stall_next = Some(Call::Read);
        let read = file.execute_async(Request::read(file.disk(), 0, buffer));
        assert!(cancel_after(1, read).await.is_none());
        until(|| memory.state().is_stalled).await;
        memory.release();
        until(|| WAS_DROPPED.load(Relaxed)).await;

        rig.testbed.fabric().drop_packets(|_| true);
        let error = file.read_exact_at_async(&mut [0], 0).await.unwrap_err();
        assert!(error.to_string().contains("has panicked"), "{error}");
    });
}
