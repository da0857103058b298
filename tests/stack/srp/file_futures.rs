//! A disk as a file, under tokio.

use std::io::ErrorKind;
use std::os::unix::fs::FileExt;
use std::pin::pin;

use ferrib::sim::Profile;
use ferrib::srp::{DiskFile, Request};
use ferrib_sim::internal::{Fault, ProfileExt, When};
use tokio::task::JoinSet;

use super::file::Served;
use super::memory::{Call, Memory};
use super::{SIZE, serve};
use crate::futures::{cancel_after, every_way, poll_times, run, until};
use crate::rig::{Rig, noise};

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
        memory.release();
        later.await.unwrap();
        until(|| memory.state().writes == 3).await;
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
        let profile = Profile::default();
        let monitor = profile.monitor();
        let (client, server) = (rig.port_with("client", profile), rig.port("server"));
        let target = serve(&server, Memory::new(SIZE, 1));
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
