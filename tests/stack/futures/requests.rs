//! What an async QP does, and how it fails.

use std::sync::Arc;
use std::time::Duration;

use ferrib::cm::Cause;
use ferrib::verbs::*;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::{DEPTH, Scene, every_way, executor, receive, run, send};
use crate::rig::{End, Rig, noise};

#[test]
fn every_operation_is_a_future() {
    every_way(async |rig| {
        let (client, server) = Scene::new(rig).endpoints().await;
        send(&client, b"hello").await;
        assert_eq!(*receive(&server).await, *b"hello");

        let rights = Access::REMOTE_READ | Access::REMOTE_WRITE | Access::REMOTE_ATOMIC;
        let region = server.pd.shared_region(5000, rights).unwrap();
        let (remote, data) = (region.remote(), noise(5000, 1));
        let execute = async |request| client.qp.execute(request).await.unwrap();
        let mut buffer = client.pd.buffer(5000).unwrap();
        buffer.copy_from_slice(&data);
        drop(execute(SendRequest::write(buffer, remote).unsignalled()).await);
        let read = execute(SendRequest::read(client.pd.buffer(5000).unwrap(), remote).tag(7)).await;
        assert_eq!((read.bytes(), read.tag()), (&data[..], 7));

        region.store(0, 40).unwrap();
        let word = || client.pd.buffer(8).unwrap();
        assert_eq!(execute(SendRequest::fetch_add(word(), remote, 2)).await.fetched(), Some(40));
        let swap = SendRequest::compare_swap(word(), remote, 42, 9);
        assert_eq!((execute(swap).await.fetched(), region.load(0)), (Some(42), Ok(9)));

        client.connection.close_async().await.unwrap();
        assert!(server.qp.receive().await.unwrap().is_none());
        server.connection.wait_for_end_async().await.unwrap();
        assert!(matches!(server.connection.ended().unwrap().cause(), Cause::Disconnected));
    });
}

#[test]
fn many_tasks_share_a_short_queue_and_the_receiver_may_keep_every_message() {
    every_way(async |rig| {
        let (client, server) = Scene::new(rig).endpoints().await;
        let client = Arc::new(client);
        let mut senders = JoinSet::new();
        for task in 0..20 {
            let client = client.clone();
            senders.spawn(async move {
                for count in 0..5 {
                    send(&client, &[task, count]).await;
                }
            });
        }
        let mut messages = Vec::new();
        while messages.len() < 100 {
            messages.push(receive(&server).await);
        }
        senders.join_all().await;
        messages.sort_by_key(|message| message[0]);
        let expected = (0..20).flat_map(|task| (0..5).map(move |count| [task, count]));
        assert!(expected.eq(messages.iter().map(|message| [message[0], message[1]])));
    });
}

#[test]
fn a_receiver_that_takes_nothing_holds_the_sender_back() {
    run(&Rig::new(), async |rig| {
        let (client, server) = Scene::new(rig).endpoints().await;
        let mut posted = 0;
        while let Ok(permit) = timeout(Duration::from_millis(50), client.qp.reserve()).await {
            permit.post(SendRequest::send_inline(&[posted])).unwrap();
            posted += 1;
        }
        // Those that have arrived, and those in the send queue.
        assert_eq!(u32::from(posted), 2 * DEPTH);
        for expected in 0..posted {
            assert_eq!(*receive(&server).await, [expected]);
        }
    });
}

#[test]
fn a_refused_request_returns_its_buffer_and_its_room() {
    run(&Rig::new(), async |rig| {
        let (client, server) = Scene::new(rig).endpoints().await;
        for _ in 0..2 * DEPTH {
            let foreign = SendRequest::send(server.pd.buffer(9).unwrap());
            let failed = client.qp.execute(foreign).await.unwrap_err();
            assert_eq!(failed.error().kind(), ErrorKind::InvalidInput);
            assert_eq!(failed.into_buffer().unwrap().len(), 9);
        }
        send(&client, b"still").await;
    });
}

#[test]
fn the_failure_of_a_dropped_request_shows_in_all_that_follows() {
    every_way(async |rig| {
        let (client, server) = Scene::new(rig).endpoints().await;
        let wrong = SendRequest::write_inline(b"x", RemoteBuffer::new(0, 0x1234, 1));
        client.qp.reserve().await.post(wrong).unwrap();
        let next = SendRequest::send(client.pd.buffer(3).unwrap());
        let failed = client.qp.execute(next).await.unwrap_err();
        let cause = ErrorKind::Work(WorkError::RemoteAccess);
        assert_eq!(failed.error().kind(), cause, "{failed}");
        assert_eq!(failed.into_buffer().unwrap().len(), 3);
        assert_eq!(client.qp.receive().await.unwrap_err().kind(), cause);
        let victim = server.qp.receive().await.unwrap_err();
        assert!(victim.to_string().contains("the adapter has stopped the QP"), "{victim}");
    });
}

#[test]
fn a_dead_peer_fails_requests_after_its_messages_have_been_taken() {
    run(&Rig::new(), async |rig| {
        let (client, server) = Scene::new(rig).endpoints().await;
        send(&server, b"last").await;
        rig.testbed.fabric().set_cable("server", false).unwrap();
        let failed = client.qp.execute(SendRequest::send_inline(b"x")).await.unwrap_err();
        assert_eq!(std::io::Error::from(failed).kind(), std::io::ErrorKind::TimedOut);
        assert_eq!(*receive(&client).await, *b"last");
        let kind = client.qp.receive().await.unwrap_err().kind();
        assert_eq!(kind, ErrorKind::Work(WorkError::RetriesExceeded));
    });
}

#[test]
fn a_dead_device_ends_every_future_and_returns_every_buffer() {
    run(&Rig::new(), async |rig| {
        let (scene, fail) = Scene::with_frail_client(rig);
        let (client, _server) = scene.endpoints().await;
        rig.testbed.fabric().drop_packets(|_| true);
        let pool = client.pd.pool(8, 2 * DEPTH as usize).unwrap();
        let client = Arc::new(client);
        let mut tasks = JoinSet::new();
        while let Some(buffer) = pool.take() {
            let client = client.clone();
            tasks.spawn(async move { client.qp.execute(SendRequest::send(buffer)).await });
        }
        sleep(Duration::from_millis(5)).await;
        fail();
        assert_eq!(client.qp.receive().await.unwrap_err().kind(), ErrorKind::DeviceFailed);
        for outcome in tasks.join_all().await {
            let failed = outcome.unwrap_err();
            assert_eq!(failed.error().kind(), ErrorKind::DeviceFailed, "{failed}");
            assert!(failed.into_buffer().is_some());
        }
        assert_eq!(pool.available(), pool.capacity());
        assert!(scene.connector.open_async(1, 1).await.is_err());
    });
}

#[test]
fn a_queue_pair_that_outlives_its_executor_says_so() {
    let rig = Rig::new();
    let (client, _server) = run(&rig, async |rig| Scene::new(rig).endpoints().await);
    executor(&rig).block_on(async {
        let failed = client.qp.execute(SendRequest::send(client.pd.buffer(1).unwrap())).await;
        let failed = failed.unwrap_err();
        assert!(failed.to_string().contains("has shut down"), "{failed}");
        assert!(failed.into_buffer().is_some());
        assert!(client.qp.receive().await.is_err());
    });
}

#[test]
fn a_queue_pair_built_by_hand_needs_a_cq_to_itself_and_an_executor() {
    let rig = Rig::new();
    let port = rig.port("a");
    let end = || End::new(port.clone(), |pd| pd.queue_pair(QpKind::Reliable).depth(2, 2));
    let make = |qp: QueuePair, cq| {
        let pool = qp.pd().pool(8, 2).unwrap();
        AsyncQueuePair::new(qp, cq, pool)
    };
    let refusal = |qp, cq| make(qp, cq).unwrap_err().to_string();
    let End { qp, cq, .. } = end();
    assert!(refusal(qp, cq).contains("within a tokio runtime"));

    run(&rig, async |_| {
        assert!(refusal(end().qp, end().cq).contains("all to itself"));
        let End { qp, cq, pd, .. } = end();
        let _other = pd.queue_pair(QpKind::Reliable).build(&port, &cq).unwrap();
        assert!(refusal(qp, cq).contains("all to itself"));

        let End { cq, pd, .. } = end();
        let shared = pd.shared_receive_queue(2, 1).unwrap();
        let qp = pd.queue_pair(QpKind::Reliable).shared_receives(&shared).build(&port, &cq);
        assert!(refusal(qp.unwrap(), cq).contains("receive queue of its own"));

        let (a, b) = (end(), end());
        ferrib::sim::connect(&a.qp, &b.qp).unwrap();
        let (a, b) = (make(a.qp, a.cq).unwrap(), make(b.qp, b.cq).unwrap());
        drop(a.execute(SendRequest::send_inline(b"hi")).await.unwrap());
        assert_eq!(b.receive().await.unwrap().unwrap().bytes(), b"hi");
    });
}
