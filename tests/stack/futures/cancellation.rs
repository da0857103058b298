//! Futures that are dropped, forgotten or unwound at each point.

use std::sync::Arc;
use std::time::Duration;

use ferrib::verbs::*;

use super::{DEPTH, Scene, cancel_after, executor, poll_times, receive, run, send, until};
use crate::rig::Rig;

/// More than any future here needs on a fabric that loses nothing.
const POLLS: usize = 12;

#[test]
fn a_dropped_receive_loses_no_message() {
    run(&Rig::new().late(), async |rig| {
        let (client, server) = Scene::new(rig).endpoints().await;
        let (mut received, mut dropped) = (Vec::new(), 0);
        for number in 0..POLLS as u8 {
            client.qp.reserve().await.post(SendRequest::send_inline(&[number])).unwrap();
            match cancel_after(number.into(), server.qp.receive()).await {
                Some(message) => received.push(message.unwrap().unwrap().bytes()[0]),
                None => dropped += 1,
            }
        }
        assert!(dropped > 1 && !received.is_empty());
        for _ in 0..dropped {
            received.push(receive(&server).await[0]);
        }
        assert!(received.into_iter().eq(0..POLLS as u8));
    });
}

#[test]
fn a_dropped_send_arrives_whole_or_was_never_posted_and_its_buffer_returns() {
    run(&Rig::new().late(), async |rig| {
        let (client, server) = Scene::new(rig).endpoints().await;
        let pool = client.pd.pool(64, POLLS).unwrap();
        for polls in 0..POLLS {
            let mut buffer = pool.take().unwrap();
            buffer.fill(polls as u8);
            drop(cancel_after(polls, client.qp.execute(SendRequest::send(buffer))).await);
        }
        // The first was never polled, and the last ones found both queues full.
        for expected in 1..=2 * DEPTH as u8 {
            assert_eq!(*receive(&server).await, [expected; 64]);
        }
        until(|| pool.available() == POLLS).await;
        send(&client, b"end").await;
        assert_eq!(*receive(&server).await, *b"end");
    });
}

#[test]
fn the_memory_of_a_dropped_read_is_free_only_once_the_device_has_finished() {
    run(&Rig::new().late(), async |rig| {
        let (client, server) = Scene::new(rig).endpoints().await;
        let source = server.pd.shared_region(9000, Access::REMOTE_READ).unwrap();
        source.write(0, &[7; 9000]).unwrap();
        let mut memory = UserMemory::new(vec![0_u8; 9000]);
        let buffer = client.pd.buffer_in(&mut memory).unwrap();
        rig.testbed.fabric().drop_packets(|_| true);
        let read = client.qp.execute(SendRequest::read(buffer, source.remote()));
        assert!(cancel_after(POLLS, read).await.is_none());
        assert!(memory.get_mut().is_none());

        rig.testbed.fabric().drop_packets(|_| false);
        while memory.get_mut().is_none() {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        assert_eq!(memory.into_inner().unwrap(), [7; 9000]);
    });
}

#[test]
fn a_request_that_outlives_its_queue_pair_is_flushed() {
    run(&Rig::new(), async |rig| {
        let (client, _server) = Scene::new(rig).endpoints().await;
        rig.testbed.fabric().drop_packets(|_| true);
        let request = SendRequest::send(client.pd.buffer(5).unwrap());
        let pending = client.qp.reserve().await.post(request).unwrap();
        drop(client);
        let failed = pending.await.unwrap_err();
        assert_eq!(failed.error().kind(), ErrorKind::Work(WorkError::Flushed));
        assert_eq!(failed.into_buffer().unwrap().len(), 5);
    });
}

#[test]
fn a_forgotten_receive_forgotten_requests_and_a_panic_hold_up_nobody() {
    run(&Rig::new().late(), async |rig| {
        let (client, server) = Scene::new(rig).endpoints().await;
        let mut forgotten = Box::pin(server.qp.receive());
        assert!(poll_times(forgotten.as_mut(), 1).await.is_none());
        std::mem::forget(forgotten);
        for number in 0..2 * DEPTH as u8 {
            let permit = client.qp.reserve().await;
            std::mem::forget(permit.post(SendRequest::send_inline(&[number])).unwrap());
            assert_eq!(*receive(&server).await, [number]);
        }

        let (client, pool) = (Arc::new(client), server.pd.pool(1, 1).unwrap());
        let server = Arc::new(server);
        let (sender, buffer) = (server.clone(), pool.take().unwrap());
        let panicking = tokio::spawn(async move {
            let _pending = sender.qp.reserve().await.post(SendRequest::send(buffer)).unwrap();
            let _permit = sender.qp.reserve().await;
            std::panic::resume_unwind(Box::new("on purpose"));
        });
        assert!(panicking.await.unwrap_err().is_panic());
        assert_eq!(receive(&client).await.len(), 1);
        until(|| pool.available() == 1).await;
    });
}

#[test]
fn an_executor_that_shuts_down_under_requests_frees_their_buffers() {
    let rig = Rig::new();
    let (scene, executor) = (Scene::new(&rig), executor(&rig));
    let (client, _server) = executor.block_on(scene.endpoints());
    let pool = client.pd.pool(8, 1).unwrap();
    let request = SendRequest::send(pool.take().unwrap());
    rig.testbed.fabric().drop_packets(|_| true);
    executor.spawn(async move { client.qp.execute(request).await });
    executor.block_on(async { tokio::time::sleep(Duration::from_millis(5)).await });
    assert_eq!(pool.available(), 0);
    drop(executor);
    assert_eq!(pool.available(), 1);
}

#[test]
fn a_dropped_wait_loses_no_request_and_a_dropped_attempt_leaves_no_connection() {
    run(&Rig::new(), async |rig| {
        let scene = Scene::new(rig);
        drop(scene.endpoints().await);
        let mut outcomes = [0; 2];
        for polls in 1..3 * POLLS {
            let connecting = cancel_after(polls, scene.connector.open_async(1, 1));
            let accepting = async {
                for _ in 0..10 {
                    let briefly = Duration::from_millis(1);
                    if let Ok(request) =
                        tokio::time::timeout(briefly, scene.listener.wait_async()).await
                    {
                        return request.unwrap().open_async(1, 1).await.ok();
                    }
                }
                None
            };
            let (client, server) = tokio::join!(connecting, accepting);
            outcomes[usize::from(client.is_some())] += 1;
            assert!(client.is_none() || server.is_some());
            drop(client);
            if let Some(server) = server {
                server.connection.wait_for_end_async().await.unwrap();
            }
        }
        assert!(!outcomes.contains(&0), "{outcomes:?}");
    });
}
